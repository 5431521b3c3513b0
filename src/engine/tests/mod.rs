mod downstream;
mod handshake;
mod heartbeat;
mod seal;
mod session;
mod timeouts;
mod tunnel;
mod upstream;
mod verdict;

use super::Ingress;
use crate::{
    Network,
    protocol::{Caller, Capabilities, Port, Reply},
};

/// RED alone, where `BACK` is behind port 1 and `ON` behind port 2.
fn red() -> Network {
    let file = r#"
        limits.hops = 2
        [nodes.RED]
        address = "127.0.0.1:7100"
        terminals = [1, 2]
        routes = [{ to = "BACK", port = 1 }, { to = "ON", port = 2 }]
    "#;
    Network::parse(file).unwrap()
}

fn port_1(capabilities: Capabilities) -> Ingress {
    Ingress { port: Port::new(1).unwrap(), capabilities, caller: Caller::Client }
}

fn reply(line: &str) -> Reply {
    Capabilities::ALL.decode(&mut format!("{line}\n").as_bytes(), 999).unwrap().unwrap()
}
