//! When certificates run out, and the notice that is given. Times are seconds since 1970.

use std::time::{Duration, UNIX_EPOCH};

use rustls::pki_types::{CertificateDer, UnixTime};
use x509_parser::parse_x509_certificate;

const DAY: u64 = 24 * 3600;
const NOTICE: u64 = 30 * DAY;

/// The end of the year 9999, which X.509 uses for "never".
const NEVER: u64 = 253_402_300_799;

pub(crate) fn unix_now() -> u64 {
    UnixTime::now().as_secs()
}

/// `2030-01-31T12:00:00Z`.
pub(super) fn date(time: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.min(NEVER))).to_string()
}

/// The last second in which a certificate is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Expiry(pub(crate) u64);

impl Expiry {
    pub(super) fn has_passed(self, now: u64) -> bool {
        now > self.0
    }

    /// Whether it is at most 30 days off, or has passed.
    pub(crate) fn is_near(self, now: u64) -> bool {
        now + NOTICE >= self.0
    }

    /// When there is next something new to say: the notice begins, or the certificate has expired.
    pub(super) fn next_change(self, now: u64) -> Option<u64> {
        [self.0.saturating_sub(NOTICE), self.0 + 1].into_iter().find(|&time| time > now)
    }

    /// `expires on DATE, in 3 days` or `expired on DATE`.
    pub(crate) fn describe(self, now: u64) -> String {
        let date = date(self.0);
        match self.0.checked_sub(now).map(|left| left.div_ceil(DAY)) {
            None => format!("expired on {date}"),
            Some(0 | 1) => format!("expires on {date}, within a day"),
            Some(days) => format!("expires on {date}, within {days} days"),
        }
    }
}

/// The time in which every certificate of a chain is valid.
#[derive(Clone, Copy, Debug)]
pub(super) struct Validity {
    pub(super) start: u64,
    pub(super) expiry: Expiry,
}

impl Validity {
    /// A certificate that cannot be parsed sets no bound here. Whether it is sound is rustls's call.
    pub(super) fn of(chain: &[CertificateDer<'_>]) -> Self {
        let (mut start, mut end) = (0, NEVER);
        for (_, parsed) in chain.iter().filter_map(|der| parse_x509_certificate(der).ok()) {
            let validity = parsed.validity();
            start = start.max(validity.not_before.timestamp().try_into().unwrap_or(0));
            end = end.min(validity.not_after.timestamp().try_into().unwrap_or(0));
        }
        Self { start, expiry: Expiry(end) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notice_begins_30_days_before_and_the_last_second_is_valid() {
        let expiry = Expiry(100 * DAY);
        assert!(!expiry.is_near(70 * DAY - 1) && expiry.is_near(70 * DAY));
        assert!(!expiry.has_passed(100 * DAY) && expiry.has_passed(100 * DAY + 1));
        assert_eq!(
            [0, 70 * DAY, 100 * DAY + 1].map(|now| expiry.next_change(now)),
            [Some(70 * DAY), Some(100 * DAY + 1), None]
        );
        assert_eq!(expiry.describe(70 * DAY), "expires on 1970-04-11T00:00:00Z, within 30 days");
        assert_eq!(date(u64::MAX), "9999-12-31T23:59:59Z");
    }
}
