//! The `[limits]` table: its keys, their defaults and their ranges.

use std::{fmt, ops::RangeInclusive, time::Duration};

use bytesize::{ByteSize, GIB, KIB, MIB};
use serde::{
    Deserialize, Deserializer,
    de::{self, Error as _, Visitor},
};

use crate::{engine::Heartbeat, protocol::Name, text::parse_duration};

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of limits")]
pub(crate) struct Limits {
    #[serde(deserialize_with = "line")]
    pub(crate) line: usize,
    #[serde(deserialize_with = "size")]
    pub(crate) message: u64,
    #[serde(deserialize_with = "size")]
    pub(crate) held_message: u64,
    #[serde(deserialize_with = "size")]
    pub(crate) held_total: u64,
    #[serde(deserialize_with = "count")]
    pub(crate) connections: usize,
    #[serde(deserialize_with = "count")]
    pub(crate) hops: usize,
    #[serde(deserialize_with = "duration")]
    pub(crate) connect_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) answer_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) delivery_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) exec_timeout: Duration,
    #[serde(deserialize_with = "count")]
    pub(crate) exec_concurrency: usize,
    #[serde(deserialize_with = "duration")]
    pub(crate) stall_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) drain_timeout: Duration,
    #[serde(deserialize_with = "heartbeat")]
    pub(crate) heartbeat: Duration,
    #[serde(deserialize_with = "idle_heartbeat")]
    pub(crate) idle_heartbeat: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub(crate) link_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) resume_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) hold: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) remember: Duration,
    #[serde(deserialize_with = "size")]
    pub(crate) queue: u64,
}

impl Limits {
    /// Checks the limits against each other.
    pub(super) fn check(&self) -> Result<(), String> {
        let [hold, remember] = [self.hold, self.remember].map(humantime::format_duration);
        match self.remember > self.hold {
            true => Ok(()),
            false => Err(format!(
                "`remember` ({remember}) must be longer than `hold` ({hold}), or a retry could deliver a message twice"
            )),
        }
    }

    /// `link_timeout`, but never less than it takes heartbeats to show that a link is down.
    pub(crate) fn longest_silence(&self) -> Duration {
        self.link_timeout.max(Heartbeat::silence(self.heartbeat))
    }

    /// The time between the beats of a link or a seal that is idle, if that is any longer.
    pub(crate) fn idle_beat(&self) -> Option<Duration> {
        self.idle_heartbeat.filter(|idle| *idle > self.heartbeat)
    }

    /// With the defaults of a fleet.
    pub(super) fn for_fleet(self) -> Self {
        Self { idle_heartbeat: self.idle_heartbeat.or(Some(Duration::from_secs(60))), ..self }
    }

    /// The longest reply to read from a peer: a path through every hop, and a reason.
    pub(crate) fn reply_line(&self) -> usize {
        let path = self.hops.saturating_mul(Name::LONGEST + 9);
        self.line.saturating_add(path).saturating_add(1024)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            line: 8 * KIB as usize,
            message: 16 * GIB,
            held_message: 16 * MIB,
            held_total: 32 * MIB,
            connections: 10_000,
            hops: 64,
            connect_timeout: Duration::from_secs(3),
            answer_timeout: Duration::from_secs(10),
            delivery_timeout: Duration::from_secs(10 * 60),
            exec_timeout: Duration::from_secs(5 * 60),
            exec_concurrency: 16,
            stall_timeout: Duration::from_secs(5 * 60),
            drain_timeout: Duration::from_secs(8),
            heartbeat: Duration::from_secs(1),
            idle_heartbeat: None,
            link_timeout: Duration::from_secs(30),
            resume_timeout: Duration::from_secs(5 * 60),
            hold: 5 * DAY,
            remember: 14 * DAY,
            queue: 10 * GIB,
        }
    }
}

pub(super) fn size<'de, D: Deserializer<'de>>(value: D) -> Result<u64, D::Error> {
    struct Size;

    impl Visitor<'_> for Size {
        type Value = u64;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a size, such as \"16MiB\" or a number of bytes")
        }

        fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<u64, E> {
            bytes.try_into().map_err(|_| E::invalid_value(de::Unexpected::Signed(bytes), &self))
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<u64, E> {
            let size = text.parse::<ByteSize>().map(|size| size.as_u64());
            size.map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
        }
    }

    value.deserialize_any(Size)
}

fn line<'de, D: Deserializer<'de>>(value: D) -> Result<usize, D::Error> {
    match size(value)? {
        bytes @ 16..=MIB => Ok(bytes as usize),
        _ => Err(D::Error::custom("`line` must be from 16 bytes to 1MiB")),
    }
}

fn count<'de, D: Deserializer<'de>>(value: D) -> Result<usize, D::Error> {
    match i64::deserialize(value)? {
        count @ 1..=100_000_000 => Ok(count as usize),
        _ => Err(D::Error::custom("this limit must be from 1 to 100000000")),
    }
}

fn heartbeat<'de, D: Deserializer<'de>>(value: D) -> Result<Duration, D::Error> {
    match duration(value)? {
        interval if (Heartbeat::SHORTEST..=Heartbeat::LONGEST).contains(&interval) => Ok(interval),
        _ => Err(D::Error::custom("`heartbeat` must be from 10ms to 1h")),
    }
}

fn idle_heartbeat<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    let expected = "a time from 10ms to 1h, in quotes, such as \"60s\"";
    duration_in(value, Heartbeat::SHORTEST..=Heartbeat::LONGEST, expected).map(Some)
}

fn duration<'de, D: Deserializer<'de>>(value: D) -> Result<Duration, D::Error> {
    const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);
    let expected = "a time from 1ms to a year, in quotes, such as \"3s\" or \"5m\"";
    duration_in(value, Duration::from_millis(1)..=YEAR, expected)
}

pub(super) fn duration_in<'de, D: Deserializer<'de>>(
    value: D,
    range: RangeInclusive<Duration>,
    expected: &str,
) -> Result<Duration, D::Error> {
    let text = String::deserialize(value).ok();
    let duration = text.and_then(|text| parse_duration(&text).ok());
    let wrong = || D::Error::custom(format_args!("expected {expected}"));
    duration.filter(|duration| range.contains(duration)).ok_or_else(wrong)
}
