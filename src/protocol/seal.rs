//! What two nodes say to each other inside a seal, beneath the line protocol.

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::name::Name;

/// The application at which a seal's path ends. A released relay routes it, and it is too long for
/// any network file to have taken it.
pub(crate) const SEAL_APPLICATION: &str =
    "seal-of-a-session-between-its-first-and-its-last-node-version-01";

/// The application at which the members of a fleet and their owner talk about views.
pub(crate) const FLEET_APPLICATION: &str =
    "talk-between-the-owner-of-a-fleet-and-one-of-its-members-version-01";

/// The application at which a node's own clients put their pushes in order.
pub(crate) const PUSHES_APPLICATION: &str =
    "order-of-the-pushes-that-start-at-this-node-or-wait-there-version-01";

const _: () = assert!(PUSHES_APPLICATION.len() > Name::LONGEST);
const _: () = assert!(SEAL_APPLICATION.len() > Name::LONGEST);
const _: () = assert!(FLEET_APPLICATION.len() > Name::LONGEST);

/// The first words on each path of a seal, from its first node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    /// Changes when the first node restarts.
    pub(crate) run: u64,
    pub(crate) id: u64,
    /// 0 for a new seal, and higher with each try to resume it.
    pub(crate) generation: u64,
    /// Both ends keep the first node's.
    pub(crate) heartbeat: Duration,
    /// The heartbeat while the seal is idle, if that is longer.
    pub(crate) idle: Option<Duration>,
}

impl Hello {
    pub(crate) const LENGTH: usize = 40;

    pub(crate) fn encode(&self) -> Vec<u8> {
        let [heartbeat, idle] =
            [self.heartbeat, self.idle.unwrap_or_default()].map(|time| time.as_millis() as u64);
        let numbers = [self.run, self.id, self.generation, heartbeat, idle];
        numbers.map(u64::to_be_bytes).concat()
    }

    pub(crate) fn decode(bytes: &[u8; Self::LENGTH]) -> Self {
        let mut rest = &bytes[..];
        Self {
            run: rest.get_u64(),
            id: rest.get_u64(),
            generation: rest.get_u64(),
            heartbeat: Duration::from_millis(rest.get_u64()),
            idle: Some(Duration::from_millis(rest.get_u64())).filter(|idle| !idle.is_zero()),
        }
    }
}

/// One unit of a resumable stream: a byte for its kind, and then its numbers, high byte first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Segment {
    /// So many bytes of the stream follow.
    Data(u32),
    Ack(Ack),
    /// The clean end of the sender's direction. It counts as one byte.
    Finish,
    Reset,
    /// From the last node: both directions have finished, and both ends know it.
    Done,
    /// Asks for an acknowledgement at once.
    Ping,
    /// The sender has used all its credit.
    Blocked,
    /// The sender gives back the credit that it does not need.
    Idle,
}

/// What a receiver has, and what it has room for. Both count from the start of the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ack {
    pub(crate) received: u64,
    pub(crate) credit: u64,
    /// How many [`Segment::Idle`] have come on this path. Credit from before the last is void.
    pub(crate) epoch: u8,
}

/// A first byte that starts no [`Segment`].
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UnknownSegment;

impl Segment {
    /// The most bytes that one takes, without its data.
    pub(crate) const LONGEST: usize = 18;

    pub(crate) fn encode(self, out: &mut impl BufMut) {
        match self {
            Self::Data(length) => {
                out.put_u8(b'D');
                out.put_u32(length);
            }
            Self::Ack(Ack { received, credit, epoch }) => {
                out.put_u8(b'A');
                out.put_u64(received);
                out.put_u64(credit);
                out.put_u8(epoch);
            }
            Self::Finish => out.put_u8(b'F'),
            Self::Reset => out.put_u8(b'R'),
            Self::Done => out.put_u8(b'Z'),
            Self::Ping => out.put_u8(b'P'),
            Self::Blocked => out.put_u8(b'B'),
            Self::Idle => out.put_u8(b'I'),
        }
    }

    /// Reads one from the front of `input`, and gives its length. `None` asks for more bytes.
    pub(crate) fn decode(input: &[u8]) -> Result<Option<(Self, usize)>, UnknownSegment> {
        let Some((kind, mut rest)) = input.split_first() else { return Ok(None) };
        let segment = match kind {
            b'D' if rest.len() < 4 => return Ok(None),
            b'D' => Self::Data(rest.get_u32()),
            b'A' if rest.len() < 17 => return Ok(None),
            b'A' => Self::Ack(Ack {
                received: rest.get_u64(),
                credit: rest.get_u64(),
                epoch: rest.get_u8(),
            }),
            b'F' => Self::Finish,
            b'R' => Self::Reset,
            b'Z' => Self::Done,
            b'P' => Self::Ping,
            b'B' => Self::Blocked,
            b'I' => Self::Idle,
            _ => return Err(UnknownSegment),
        };
        Ok(Some((segment, input.len() - rest.len())))
    }
}
