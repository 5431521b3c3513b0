//! What the kernel knows about a connection, and does not wake its task for.

use std::time::Duration;

use system::tcp_info;
use tokio::net::TcpStream;

/// Linux's `tcp_info`, as far as it is read here.
struct TcpInfo([u8; 160]);

impl TcpInfo {
    // The offsets of its fields.
    const STATE: usize = 0;
    const RETRANSMITS: usize = 2;
    const LAST_ACK_RECV: usize = 56;
    const BYTES_ACKED: usize = 120;
    const DATA_SEGS_IN: usize = 152;

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }
}

#[cfg(target_os = "linux")]
mod system {
    use nix::{getsockopt_impl, libc, setsockopt_impl, sockopt_impl, sys::socket};

    use super::{TcpInfo, TcpStream};

    sockopt_impl!(Info, GetOnly, libc::IPPROTO_TCP, libc::TCP_INFO, [u8; 160]);
    sockopt_impl!(ReceiveLowWater, SetOnly, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize);

    pub(super) fn tcp_info(socket: &TcpStream) -> Option<TcpInfo> {
        socket::getsockopt(socket, Info).ok().map(TcpInfo)
    }

    pub(super) fn set_low_water(socket: &TcpStream) {
        _ = socket::setsockopt(socket, ReceiveLowWater, &1);
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{TcpInfo, TcpStream};

    pub(super) fn tcp_info(_: &TcpStream) -> Option<TcpInfo> {
        None
    }

    pub(super) fn set_low_water(_: &TcpStream) {}
}

/// The bytes that the other side has acknowledged.
///
/// A writer is woken only once a third of its buffer is free, which can take a slow reader minutes.
pub(super) fn acknowledged(socket: &TcpStream) -> Option<u64> {
    Some(u64::from_ne_bytes(tcp_info(socket)?.field(TcpInfo::BYTES_ACKED)))
}

/// Whether bytes are being sent again. A reader that is only slow causes none of that.
pub(super) fn is_retransmitting(socket: &TcpStream) -> bool {
    tcp_info(socket).is_some_and(|info| info.field(TcpInfo::RETRANSMITS) != [0])
}

/// How many segments with data have arrived, in order or not, and how long ago any segment did.
pub(super) fn arrivals(socket: &TcpStream) -> Option<(u32, Duration)> {
    let info = tcp_info(socket)?;
    let [segments, ago] = [TcpInfo::DATA_SEGS_IN, TcpInfo::LAST_ACK_RECV]
        .map(|offset| u32::from_ne_bytes(info.field(offset)));
    Some((segments, Duration::from_millis(ago.into())))
}

/// Whether this side has shut down, and the other has acknowledged every byte and the end.
pub(super) fn has_delivered_all(socket: &TcpStream) -> bool {
    const FIN_WAIT2: u8 = 5;
    tcp_info(socket).is_some_and(|info| info.field(TcpInfo::STATE) == [FIN_WAIT2])
}

/// Wakes the reader if there is input.
///
/// A read stops short at urgent data. tokio takes a short read for the end of what has arrived, and
/// waits for more. Setting the low-water mark has the kernel report what is left.
pub(super) fn report_input(socket: &TcpStream) {
    system::set_low_water(socket);
}

/// Takes the failure that has cut the input short. A reset after the input's end is `EPIPE`.
pub(super) fn take_input_error(socket: &TcpStream) -> Option<std::io::Error> {
    socket.take_error().ok()?.filter(|error| error.kind() != std::io::ErrorKind::BrokenPipe)
}

/// Whether the connection has been reset. Input that came before that can still be read.
pub(super) fn is_reset(socket: &TcpStream) -> bool {
    socket.peer_addr().is_err()
}
