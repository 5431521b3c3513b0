//! What a store answers to a message with an id, and how much of its queue one destination gets.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path, time::Duration};

use bytesize::ByteSize;

use super::upstream::Answer;
use crate::{
    protocol::{Code, FailureKind, History, Label, Name, Reply, Timestamp, Verb},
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

/// Reads the words after `DATA`. `makes_ids`: a message without one is given one. `keeps_names`:
/// its name becomes a path.
pub(crate) fn read_label(
    words: &[u8],
    makes_ids: bool,
    keeps_names: bool,
    remember: Duration,
) -> Result<Label, Reply> {
    let label = Label::parse(words).map_err(bad_message)?;
    if label.verb == Verb::Dropped {
        return Ok(label);
    }
    if label.id.is_none() && !makes_ids {
        return Err(bad_message("with `once`, a message needs an id: write DATA id=ID"));
    }
    if keeps_names && let Some(name) = &label.name {
        relative_path(name)?;
    }
    time_left(label.age, remember)?;
    Ok(label)
}

/// For `ask` and `dropped`, which bring no message.
pub(crate) fn check_no_body(size: u64) -> Result<(), Reply> {
    if size == 0 { Ok(()) } else { Err(bad_message("`ask` and `dropped` take an empty body")) }
}

/// Their answer, where `offset` bytes of the message are here. An `ask` for a message that has an
/// [outcome](Memory::outcome) gets that instead.
pub(crate) fn noted(offset: u64) -> Answer {
    let mut reply = Reply::from(Code::Noted);
    reply.offset = offset;
    Answer::Stored(reply)
}

/// Any neighbour can send a report, so a store takes only those that it can expect. `earlier` counts
/// the reports on a message that it may have handed on, and is `None` for any other.
pub(crate) fn check_report(earlier: Option<i64>) -> Result<(), Reply> {
    /// A message can fail again after each retry, but one id must not bring reports without end.
    const MOST_FOR_ONE_MESSAGE: i64 = 16;
    match earlier {
        Some(..MOST_FOR_ONE_MESSAGE) => Ok(()),
        _ => Err(bad_message("this store expects no report on that message")),
    }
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
    /// Those from the origin's node, unless that is this one.
    pub(crate) origin: Option<u64>,
}

impl Usage {
    /// What a message costs beside its body, id and name.
    pub(crate) const OVERHEAD: u64 = 256;
    const EIGHTHS_FOR_ONE: u64 = 6;

    /// Counts `bytes` more, if they fit. A destination gets three quarters of what the others have
    /// left, and all those at one node seven eighths, so some room always stays for the living.
    /// Another node's senders get fifteen sixteenths, so some always stays for its neighbours.
    pub(crate) fn add(&mut self, bytes: u64, limit: u64) -> Result<(), Reply> {
        let left_for = |own: u64| limit.saturating_sub(self.total.saturating_sub(own));
        let fits =
            |own: u64, eighths: u64| own.saturating_add(bytes) <= left_for(own) / 8 * eighths;
        if !fits(self.destination, Self::EIGHTHS_FOR_ONE) || !fits(self.end, 7) {
            return Err(queue_full(bytes, limit));
        }
        if self.origin.is_some_and(|own| own.saturating_add(bytes) > left_for(own) / 16 * 15) {
            return Err(Reply::from(Code::OverLimit).of_kind(FailureKind::Temporary).because(
                format_args!(
                    "this origin's share of the queue limit of {} has no room for the message",
                    ByteSize(limit)
                ),
            ));
        }
        self.total += bytes;
        self.end += bytes;
        self.destination += bytes;
        self.origin = self.origin.map(|own| own + bytes);
        Ok(())
    }
}

/// How many queues a store has: in all, for one end node, from one other node, and with both.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueCount {
    pub(crate) total: u64,
    pub(crate) end: u64,
    pub(crate) origin: u64,
    pub(crate) origin_to_end: u64,
}

impl QueueCount {
    /// Each has a task in the forwarder.
    const MOST: u64 = 1024;
    const MOST_FOR_ONE_END: u64 = 256;

    /// Whether there may be one more. Another node gets three quarters of what the rest have left.
    pub(crate) fn admit(self) -> Result<(), Reply> {
        let has_room =
            |all: u64, own: u64, most: u64| all < most && 4 * own < 3 * (most - (all - own));
        if has_room(self.total, self.origin, Self::MOST)
            && has_room(self.end, self.origin_to_end, Self::MOST_FOR_ONE_END)
        {
            return Ok(());
        }
        Err(Reply::from(Code::OverLimit)
            .because("the queue holds messages for too many destinations"))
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
    fn one_origin_leaves_room_for_others() {
        let mut usage = Usage { origin: Some(0), ..Usage::default() };
        while usage.add(100, 8000).is_ok() {
            (usage.end, usage.destination) = (0, 0);
        }
        assert_eq!(usage.total, 7500);
        assert!(Usage { origin: Some(0), ..usage }.add(300, 8000).is_ok());

        let from_one =
            |queues| QueueCount { total: queues, origin: queues, ..QueueCount::default() };
        assert!(from_one(767).admit().is_ok() && from_one(768).admit().is_err());
        assert!(QueueCount { origin: 0, ..from_one(1023) }.admit().is_ok());
        assert!(QueueCount { origin: 0, ..from_one(1024) }.admit().is_err());
    }

    #[test]
    fn only_dropped_goes_without_an_id_and_neither_it_nor_ask_has_a_body() {
        let is_taken =
            |words: &str| read_label(words.as_bytes(), false, true, Duration::MAX).is_ok();
        let ask = format!("ask id=1 hash={}", blake3::hash(b""));
        assert!(is_taken("dropped") && is_taken(&ask) && is_taken("id=1 name=a/b"));
        assert!(!is_taken("ask") && !is_taken("name=a") && !is_taken("id=1 name=../a"));
        assert!(check_no_body(0).is_ok() && check_no_body(1).is_err());
    }

    #[test]
    fn a_report_is_taken_only_for_a_message_that_was_handed_on_and_not_without_end() {
        let taken =
            [None, Some(0), Some(15), Some(16)].map(|earlier| check_report(earlier).is_ok());
        assert_eq!(taken, [false, true, true, false]);
    }

    #[test]
    fn a_name_cannot_leave_its_folder() {
        for name in ["/etc/passwd", "../a", "a/../../b", "a//b", "a/", ".", "a/./b"] {
            assert!(relative_path(name.as_bytes()).is_err(), "{name}");
        }
        assert_eq!(relative_path(b"a/.b/..c"), Ok(Path::new("a/.b/..c")));
    }
}
