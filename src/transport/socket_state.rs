//! What the kernel knows about a connection, and does not wake its task for.

use std::time::Duration;

use tokio::net::TcpStream;

#[cfg(target_os = "linux")]
mod options {
    use nix::{getsockopt_impl, libc, setsockopt_impl, sockopt_impl};

    /// The start of `tcp_info`, whose last field here is `tcpi_bytes_acked`.
    pub(super) type Info = [u64; 16];

    sockopt_impl!(TcpInfo, GetOnly, libc::IPPROTO_TCP, libc::TCP_INFO, Info);
    // As far as `tcpi_data_segs_in` and the field after it.
    sockopt_impl!(TcpInfoWords, GetOnly, libc::IPPROTO_TCP, libc::TCP_INFO, [u32; 40]);
    sockopt_impl!(ReceiveLowWater, SetOnly, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize);
}

/// The bytes that the other side has acknowledged.
///
/// A writer is woken only once a third of its buffer is free, which can take a slow reader minutes.
#[cfg(target_os = "linux")]
pub(super) fn acknowledged(socket: &TcpStream) -> Option<u64> {
    let [.., acknowledged] = nix::sys::socket::getsockopt(socket, options::TcpInfo).ok()?;
    Some(acknowledged)
}

/// Whether bytes are being sent again. A reader that is only slow causes none of that.
#[cfg(target_os = "linux")]
pub(super) fn is_retransmitting(socket: &TcpStream) -> bool {
    let info = nix::sys::socket::getsockopt(socket, options::TcpInfo);
    // The third byte is `tcpi_retransmits`.
    info.is_ok_and(|[first, ..]| first.to_ne_bytes()[2] > 0)
}

/// How many segments with data have arrived, in order or not, and how long ago any segment did.
#[cfg(target_os = "linux")]
pub(super) fn arrivals(socket: &TcpStream) -> Option<(u32, Duration)> {
    const LAST_ACK_RECV: usize = 14;
    const DATA_SEGS_IN: usize = 38;
    let info = nix::sys::socket::getsockopt(socket, options::TcpInfoWords).ok()?;
    Some((info[DATA_SEGS_IN], Duration::from_millis(info[LAST_ACK_RECV].into())))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn arrivals(_: &TcpStream) -> Option<(u32, Duration)> {
    None
}

/// Whether this side has shut down, and the other has acknowledged every byte and the end.
#[cfg(target_os = "linux")]
pub(super) fn has_delivered_all(socket: &TcpStream) -> bool {
    const FIN_WAIT2: u8 = 5;
    let info = nix::sys::socket::getsockopt(socket, options::TcpInfo);
    // The first byte is `tcpi_state`.
    info.is_ok_and(|[first, ..]| first.to_ne_bytes()[0] == FIN_WAIT2)
}

/// Wakes the reader if there is input.
///
/// A read stops short at urgent data. tokio takes a short read for the end of what has arrived, and
/// waits for more. Setting the low-water mark has the kernel report what is left.
#[cfg(target_os = "linux")]
pub(super) fn report_input(socket: &TcpStream) {
    _ = nix::sys::socket::setsockopt(socket, options::ReceiveLowWater, &1);
}

#[cfg(not(target_os = "linux"))]
pub(super) fn acknowledged(_: &TcpStream) -> Option<u64> {
    None
}

#[cfg(not(target_os = "linux"))]
pub(super) fn report_input(_: &TcpStream) {}

#[cfg(not(target_os = "linux"))]
pub(super) fn is_retransmitting(_: &TcpStream) -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
pub(super) fn has_delivered_all(_: &TcpStream) -> bool {
    false
}

/// Takes the failure that has cut the input short. A reset after the input's end is `EPIPE`.
pub(super) fn take_input_error(socket: &TcpStream) -> Option<std::io::Error> {
    socket.take_error().ok()?.filter(|error| error.kind() != std::io::ErrorKind::BrokenPipe)
}

/// Whether the connection has been reset. Input that came before that can still be read.
pub(super) fn is_reset(socket: &TcpStream) -> bool {
    socket.peer_addr().is_err()
}
