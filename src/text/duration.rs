//! Times as people write them, such as `1h 30m`.

use std::time::Duration;

use humantime::DurationError;

/// The terms are first added up here, because humantime panics if they make exactly 2^64 seconds.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    let (mut total, mut rest) = (Duration::ZERO, text);
    loop {
        let unit = rest.find(char::is_alphabetic).unwrap_or(rest.len());
        let next_number = rest[unit..].find(|c: char| c.is_ascii_digit());
        let term;
        (term, rest) = rest.split_at(next_number.map_or(rest.len(), |at| unit + at));
        let time = humantime::parse_duration(term)?;
        total = total.checked_add(time).ok_or(DurationError::NumberOverflow)?;
        if rest.is_empty() {
            // Only the whole text shows whether a term may lack its unit.
            return humantime::parse_duration(text);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_terms_of_a_time_are_added_up() {
        for (text, seconds) in [("0", 0), ("3d", 259_200), ("1h30m", 5400), (" 1.5 h 2 sec ", 5402)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for text in ["", "soon", "5", "1h30", "1h0", "1h-3m", "1é2s"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_that_just_overflows_is_an_error() {
        for rest in ["1000ms", "500ms 0.5s", "1000000000.5ns", "1s"] {
            let text = format!("{}s{rest}", u64::MAX);
            assert_eq!(parse_duration(&text), Err(DurationError::NumberOverflow), "{text}");
        }
    }
}
