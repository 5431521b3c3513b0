//! What the kernel knows about a connection, and does not wake its task for.

use std::time::Duration;

use system::tcp_info;
use tokio::net::TcpStream;

/// Linux's `tcp_info`, as far as it is read here.
struct TcpInfo {
    bytes: [u8; 160],
    /// How many bytes were given. An old kernel gives fewer fields, and qemu-user only four bytes.
    length: usize,
}

impl TcpInfo {
    // The offsets of its fields.
    const STATE: usize = 0;
    const RETRANSMITS: usize = 2;
    const UNACKED: usize = 24;
    const LAST_ACK_RECV: usize = 56;
    const BYTES_ACKED: usize = 120;
    const NOTSENT_BYTES: usize = 144;
    const DATA_SEGS_IN: usize = 152;

    fn field<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.bytes.get(offset..self.length.min(self.bytes.len()))?.first_chunk().copied()
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsRawFd;

    use uapi::c::{IPPROTO_TCP, SO_RCVLOWAT, SOL_SOCKET, TCP_INFO, c_int};

    use super::{TcpInfo, TcpStream};

    pub(super) fn tcp_info(socket: &TcpStream) -> Option<TcpInfo> {
        let mut bytes = [0; _];
        let length = uapi::getsockopt(socket.as_raw_fd(), IPPROTO_TCP, TCP_INFO, &mut bytes[..]);
        Some(TcpInfo { length: length.ok()?, bytes })
    }

    pub(super) fn set_low_water(socket: &TcpStream) {
        _ = uapi::setsockopt::<c_int>(socket.as_raw_fd(), SOL_SOCKET, SO_RCVLOWAT, &1);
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
    tcp_info(socket)?.field(TcpInfo::BYTES_ACKED).map(u64::from_ne_bytes)
}

/// Whether bytes that were written are yet to be sent, or to be acknowledged.
pub(super) fn has_unacknowledged(socket: &TcpStream) -> bool {
    let Some(info) = tcp_info(socket) else { return false };
    let counts = [TcpInfo::UNACKED, TcpInfo::NOTSENT_BYTES].map(|offset| info.field(offset));
    counts.into_iter().flatten().any(|count| u32::from_ne_bytes(count) > 0)
}

/// Whether bytes are being sent again. A reader that is only slow causes none of that.
pub(super) fn is_retransmitting(socket: &TcpStream) -> bool {
    matches!(tcp_info(socket).and_then(|info| info.field(TcpInfo::RETRANSMITS)), Some([1..=255]))
}

/// How many segments with data have arrived, in order or not, and how long ago any segment did.
pub(super) fn arrivals(socket: &TcpStream) -> Option<(u32, Duration)> {
    let info = tcp_info(socket)?;
    let segments = u32::from_ne_bytes(info.field(TcpInfo::DATA_SEGS_IN)?);
    let ago = u32::from_ne_bytes(info.field(TcpInfo::LAST_ACK_RECV)?);
    Some((segments, Duration::from_millis(ago.into())))
}

/// Whether this side has shut down, and the other has acknowledged every byte and the end.
pub(super) fn has_delivered_all(socket: &TcpStream) -> bool {
    const FIN_WAIT2: u8 = 5;
    tcp_info(socket).is_some_and(|info| info.field(TcpInfo::STATE) == Some([FIN_WAIT2]))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_answer_has_only_its_whole_fields() {
        for length in 0..300 {
            let info = TcpInfo { bytes: [7; _], length };
            assert_eq!(info.field(TcpInfo::STATE), (length >= 1).then_some([7]));
            assert_eq!(info.field(TcpInfo::BYTES_ACKED), (length >= 128).then_some([7; 8]));
            assert_eq!(info.field(TcpInfo::DATA_SEGS_IN), (length >= 156).then_some([7; 4]));
        }
    }
}
