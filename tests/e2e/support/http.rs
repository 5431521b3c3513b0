//! Just enough HTTP for the admin address and for WebDriver.

use std::{
    io::{BufRead, Read},
    net::SocketAddr,
};

use super::Peer;

/// The status and the body.
pub(crate) fn request(address: SocketAddr, method: &str, path: &str, body: &str) -> (u16, String) {
    let mut peer = Peer::connect(address);
    peer.say(format!(
        "{method} {path} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    ));
    let head: Vec<_> = (&mut peer.0)
        .lines()
        .map(|line| line.unwrap().to_lowercase())
        .take_while(|line| !line.is_empty())
        .collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length:")).unwrap();
    let mut body = vec![0; length.trim().parse().unwrap()];
    peer.0.read_exact(&mut body).unwrap();
    (head[0][9..12].parse().unwrap(), String::from_utf8(body).unwrap())
}
