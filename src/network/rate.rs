//! The speed and the loss of a link, as people write them.

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error as _};

/// Bytes a second.
#[derive(Clone, Copy)]
pub(super) struct Rate {
    pub(super) bytes: u64,
    /// It has a unit such as `Mb`, which many write for bits.
    pub(super) is_ambiguous: bool,
}

impl Rate {
    fn parse(text: &str) -> Option<Self> {
        let amount = text.trim().trim_end_matches("/s");
        let bits = ["bits", "bit", "bps"].iter().find_map(|unit| amount.strip_suffix(unit));
        let size = |text: &str| text.trim().parse::<ByteSize>().ok().map(|size| size.as_u64());
        Some(match bits {
            Some(bits) => Self { bytes: size(bits)? / 8, is_ambiguous: false },
            None => Self { bytes: size(amount)?, is_ambiguous: amount.ends_with('b') },
        })
    }
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        let rate = match toml::Value::deserialize(value)? {
            toml::Value::String(text) => Self::parse(&text),
            toml::Value::Integer(bytes) => {
                bytes.try_into().ok().map(|bytes| Self { bytes, is_ambiguous: false })
            }
            _ => None,
        };
        match rate {
            None => Err(D::Error::custom("expected a rate, such as \"1MiB/s\" or \"10Mbit\"")),
            Some(Self { bytes: 0, .. }) => Err(D::Error::custom(AT_LEAST_A_BYTE)),
            Some(rate) => Ok(rate),
        }
    }
}

pub(super) const AT_LEAST_A_BYTE: &str =
    "this needs at least 1 byte; for none, write `silent` or `cut`";

/// Reads a percentage as millionths.
pub(super) fn loss<'de, D: Deserializer<'de>>(value: D) -> Result<u32, D::Error> {
    let value = toml::Value::deserialize(value)?;
    let percent =
        value.as_str().and_then(|text| text.strip_suffix('%')?.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.0..=50.0).contains(percent));
    let expected = || D::Error::custom("expected a share of up to half, in quotes, such as \"2%\"");
    Ok((percent.ok_or_else(expected)? * 10_000.0).round() as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_are_told_from_bytes() {
        for (text, bytes, is_ambiguous) in [
            ("1MiB", 1 << 20, false),
            ("1MiB/s", 1 << 20, false),
            ("10Mbit", 1_250_000, false),
            ("10 Mbit/s", 1_250_000, false),
            ("64kbps", 8000, false),
            ("1Mb", 1_000_000, true),
        ] {
            let rate = Rate::parse(text).unwrap();
            assert_eq!((rate.bytes, rate.is_ambiguous), (bytes, is_ambiguous), "{text}");
        }
        assert!(Rate::parse("1MiB/h").is_none());
    }
}
