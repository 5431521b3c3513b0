//! The start of a SOCKS5 connection, which is answered only once its exit has dialled.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use fast_socks5::{
    ReplyError, Socks5Command, server::Socks5ServerProtocol, util::target_addr::TargetAddr,
};
use tokio::{net::TcpStream, time::timeout};

use super::exits::{Exits, Opened};
use crate::{
    protocol::{Endpoint, Obstacle},
    text::printable,
    transport::BufferedStream,
};

const FOR_THE_REQUEST: Duration = Duration::from_secs(30);

/// Gives the stream to the target that `client` asks for.
pub(super) async fn connect(
    client: &mut TcpStream,
    exits: &Exits,
    exit: Option<&str>,
) -> Result<BufferedStream, String> {
    let request =
        async { Socks5ServerProtocol::accept_no_auth(client).await?.read_command().await };
    let request = timeout(FOR_THE_REQUEST, request)
        .await
        .map_err(|_| "a client has made no SOCKS request")?;
    let (socks, command, target) = request.map_err(|error| {
        format!(
            "a client has made no SOCKS5 request that needs no password: {}",
            printable(error.to_string().as_bytes(), 200)
        )
    })?;
    // A client that has gone needs no answer.
    if command != Socks5Command::TCPConnect {
        _ = socks.reply_error(&ReplyError::CommandNotSupported).await;
        return Err("a client has asked for UDP or BIND, and only CONNECT is served".into());
    }
    match open(target, exits, exit).await {
        Ok(far) => {
            _ = socks.reply_success(SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))).await;
            Ok(far)
        }
        Err(refusal) => {
            _ = socks.reply_error(&code_for(refusal.obstacle)).await;
            Err(refusal.reason)
        }
    }
}

async fn open(target: TargetAddr, exits: &Exits, exit: Option<&str>) -> Opened {
    let target = match target {
        TargetAddr::Ip(address) => address.into(),
        // Browsers send addresses in this form too.
        TargetAddr::Domain(host, port) => {
            Endpoint { host: host.parse().map_err(|why| Obstacle::NoHost.because(why))?, port }
        }
    };
    match exit {
        Some(exit) => exits.connect(exit, &target).await,
        None => exits.connect(&exits.choose(&target).await?, &target).await,
    }
}

fn code_for(obstacle: Obstacle) -> ReplyError {
    match obstacle {
        Obstacle::Forbidden => ReplyError::ConnectionNotAllowed,
        Obstacle::Refused => ReplyError::ConnectionRefused,
        Obstacle::NoHost => ReplyError::HostUnreachable,
        Obstacle::NoNetwork => ReplyError::NetworkUnreachable,
        Obstacle::Failed => ReplyError::GeneralFailure,
    }
}
