//! What a store answers to a message with an id, and how much of its queue one destination gets.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path, time::Duration};

use bytesize::ByteSize;

use crate::{
    protocol::{Code, FailureKind, History, Name, Reply, Timestamp},
    text::quoted,
};

/// What the destination remembers of an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    Nothing,
    Delivered,
    /// An application got the message, and the outcome was never noted.
    Started,
    OtherContent,
}

impl Memory {
    /// The outcome of a copy, or `None` if it is to be delivered.
    pub(crate) fn outcome(self) -> Option<Result<(), Reply>> {
        match self {
            Self::Nothing => None,
            Self::Delivered => Some(Ok(())),
            Self::Started => {
                Some(Err(Reply::from(Code::Unconfirmed).of_kind(FailureKind::Unknown).because(
                    "an earlier copy was started and never seen to end, so nothing runs again",
                )))
            }
            Self::OtherContent => Some(Err(bad_message("this id was used for other content"))),
        }
    }
}

/// The refusal of a message that no retry can mend.
pub(crate) fn bad_message(why: impl std::fmt::Display) -> Reply {
    Reply::from(Code::ApplicationFailed).of_kind(FailureKind::Final).because(why)
}

/// What is left of `remember` for a retry of this `age`. With nothing left, the destination may
/// have delivered the message and forgotten it.
pub(crate) fn time_left(age: Option<Duration>, remember: Duration) -> Result<Duration, Reply> {
    remember.checked_sub(age.unwrap_or_default()).ok_or_else(|| {
        Reply::from(Code::Unconfirmed)
            .of_kind(FailureKind::Unknown)
            .because("an earlier try may have arrived, longer ago than ids are remembered")
    })
}

/// A sender's `name` as a path that stays inside the folder it is joined to.
pub(crate) fn relative_path(name: &[u8]) -> Result<&Path, Reply> {
    let is_sound = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && part.len() <= 255;
    match name.split(|&byte| byte == b'/').all(is_sound) {
        true => Ok(Path::new(OsStr::from_bytes(name))),
        false => Err(bad_message(format_args!(
            "the name {} is no relative path: each part needs 1 to 255 bytes, and cannot be . or ..",
            quoted(name)
        ))),
    }
}

/// `time` later, or the last moment that there is.
pub(crate) fn after(moment: Timestamp, time: Duration) -> Timestamp {
    moment.saturating_add(time.as_millis().try_into().unwrap_or(Timestamp::MAX))
}

/// The history of a message that `node` queues `now`. A holder's stands, but cannot make a message
/// stay for more than the `longest` time.
pub(crate) fn history(
    node: &Name,
    now: Timestamp,
    [asked, longest]: [Duration; 2],
    holders: Option<History>,
) -> History {
    let expires = after(now, asked.min(longest));
    match holders {
        Some(history) => History {
            since: history.since.clamp(0, now.max(0)),
            expires: history.expires.min(after(now, longest)),
            ..history
        },
        None => History { first_store: node.clone(), since: now, expires },
    }
}

/// The bytes in a node's queue: all of them, those for one end node, and those for one destination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub(crate) total: u64,
    pub(crate) end: u64,
    pub(crate) destination: u64,
}

impl Usage {
    /// What a message costs beside its body, id and name.
    pub(crate) const OVERHEAD: u64 = 256;
    const EIGHTHS_FOR_ONE: u64 = 6;

    /// Counts `bytes` more, if they fit. A destination gets three quarters of what the others have
    /// left, and all those at one node seven eighths, so some room always stays for the living.
    pub(crate) fn add(&mut self, bytes: u64, limit: u64) -> Result<(), Reply> {
        let fits = |own: u64, eighths: u64| {
            own.saturating_add(bytes) <= limit.saturating_sub(self.total - own) / 8 * eighths
        };
        if !fits(self.destination, Self::EIGHTHS_FOR_ONE) || !fits(self.end, 7) {
            return Err(queue_full(bytes, limit));
        }
        (self.total, self.end, self.destination) =
            (self.total + bytes, self.end + bytes, self.destination + bytes);
        Ok(())
    }
}

/// The refusal of `bytes` that do not fit. It is final if an empty queue would not take them.
pub(crate) fn queue_full(bytes: u64, limit: u64) -> Reply {
    let kind = if bytes > limit / 8 * Usage::EIGHTHS_FOR_ONE {
        FailureKind::Final
    } else {
        FailureKind::Temporary
    };
    Reply::from(Code::OverLimit).of_kind(kind).because(format_args!(
        "this destination's share of the queue limit of {} has no room for the message",
        ByteSize(limit)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_destination_leaves_room_for_others() {
        let mut usage = Usage::default();
        while usage.add(100, 8000).is_ok() {}
        assert_eq!(usage.total, 6000);
        let mut same_node = Usage { destination: 0, ..usage };
        while same_node.add(100, 8000).is_ok() {}
        assert_eq!(same_node.total, 7000);
        assert!(Usage { end: 0, destination: 0, ..same_node }.add(700, 8000).is_ok());
        assert!(Usage::default().add(1, 0).is_err());
    }

    #[test]
    fn a_name_cannot_leave_its_folder() {
        for name in ["/etc/passwd", "../a", "a/../../b", "a//b", "a/", ".", "a/./b"] {
            assert!(relative_path(name.as_bytes()).is_err(), "{name}");
        }
        assert_eq!(relative_path(b"a/.b/..c"), Ok(Path::new("a/.b/..c")));
    }
}
