//! The addresses that this process listens on, which no exit may dial.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr, UdpSocket},
};

use parking_lot::Mutex;

static LISTENING: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());

/// Keeps an address in the list, until it is dropped.
pub(super) struct Listed(SocketAddr);

impl Listed {
    pub(super) fn new(address: SocketAddr) -> Self {
        LISTENING.lock().push(address);
        Self(address)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let mut listening = LISTENING.lock();
        if let Some(position) = listening.iter().rposition(|address| *address == self.0) {
            listening.swap_remove(position);
        }
    }
}

/// Whether a dial of `target` could end at this process.
pub(crate) fn is_own_listener(target: SocketAddr) -> bool {
    let host = target.ip().to_canonical();
    let takes = |own: IpAddr| {
        own == host || host.is_unspecified() || (own.is_unspecified() && is_local(target))
    };
    LISTENING.lock().iter().any(|own| own.port() == target.port() && takes(own.ip().to_canonical()))
}

/// Only an address of this machine can be bound. If that fails in another way, it may be one.
fn is_local(mut address: SocketAddr) -> bool {
    address.set_ip(address.ip().to_canonical());
    address.set_port(0);
    !UdpSocket::bind(address).is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}
