//! Sizes and durations, as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A number of bytes.
///
/// In text, every unit is a power of 1024, in any letter case: `4g`, `4 GB`, `4Gi` and `4GiB` are
/// the same. A number without a unit is an error.
///
/// ```
/// # use cofferdam_core::ByteSize;
/// assert_eq!("1.5 GB".parse::<ByteSize>()?, ByteSize::mib(1536));
/// # Ok::<(), cofferdam_core::Error>(())
/// ```
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ByteSize(u64);

const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

impl ByteSize {
    /// This many bytes.
    pub const fn bytes(count: u64) -> Self {
        Self(count)
    }

    /// This many times 1024 bytes.
    pub const fn kib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    /// This many times 1024 KiB.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// This many times 1024 MiB.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// The number of bytes.
    pub const fn as_u64(self) -> u64 {
        self.0
    }
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |cause: &str| Error::invalid("size", format!("\"{text}\" {cause}"));
        let (number, unit) =
            split_number(text.trim()).ok_or_else(|| bad("is not like \"512MiB\" or \"4GiB\""))?;
        let power = match unit.trim().to_ascii_lowercase().as_str() {
            "" => {
                return Err(bad(&format!("has no unit; write \"{number}GiB\" or \"{number}MiB\"")));
            }
            "b" | "byte" | "bytes" => 0,
            "k" | "kb" | "ki" | "kib" => 1,
            "m" | "mb" | "mi" | "mib" => 2,
            "g" | "gb" | "gi" | "gib" => 3,
            "t" | "tb" | "ti" | "tib" => 4,
            "p" | "pb" | "pi" | "pib" => 5,
            _ => {
                return Err(bad(
                    "has an unknown unit; use B, KiB, MiB, GiB or TiB, and a point for fractions",
                ));
            }
        };
        let bytes = number * 1024f64.powi(power);
        if bytes >= u64::MAX as f64 { Err(bad("is too large")) } else { Ok(Self(bytes as u64)) }
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let value = self.0 as f64 / 1024f64.powi(power as i32);
        formatter.pad(&format!("{} {}", (value * 10.0).round() / 10.0, UNITS[power]))
    }
}

/// Reads a duration such as `90s`, `15 min`, `1.5h` or `1h 30m`, in any letter case.
///
/// The units are milliseconds, seconds, minutes, hours and days. A number without one is an error.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let bad = |cause: &str| Error::invalid("duration", format!("\"{text}\" {cause}"));
    let mut rest = text.trim();
    let mut seconds = 0.0;
    loop {
        let (number, after) =
            split_number(rest).ok_or_else(|| bad("is not like \"30s\" or \"15m\""))?;
        let after = after.trim_start();
        let (unit, after) =
            after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
        seconds += number
            * match unit.to_ascii_lowercase().as_str() {
                "" => {
                    return Err(bad(&format!("has no unit; write \"{number}s\" or \"{number}m\"")));
                }
                "ms" | "msec" | "millisecond" | "milliseconds" => 0.001,
                "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
                "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
                "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
                "d" | "day" | "days" => 86400.0,
                _ => return Err(bad("has an unknown unit; use ms, s, m, h or d")),
            };
        rest = after.trim_start();
        if rest.is_empty() {
            return Duration::try_from_secs_f64(seconds).map_err(|_| bad("is too long"));
        }
    }
}

fn split_number(text: &str) -> Option<(f64, &str)> {
    let (number, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, rest))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for text in ["4g", "4 GB", "4Gi", "4GiB", " 4gib ", "4096M", "4.0G", "4\u{a0}GB"] {
            assert_eq!(text.parse::<ByteSize>().unwrap(), ByteSize::gib(4), "{text}");
        }
        for (text, cause) in
            [("4", "no unit"), ("-4G", "not like"), ("4,5G", "a point"), ("99999999P", "too large")]
        {
            let message = text.parse::<ByteSize>().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn durations_read_as_people_write_them() {
        for text in ["15m", "15 min", "15M", "900s", "0.25h", "14m 60s", "15 Minutes"] {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_secs(900), "{text}");
        }
        for (text, cause) in
            [("15", "no unit"), ("", "not like"), ("1 month", "unknown unit"), ("1h30", "no unit")]
        {
            let message = parse_duration(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_shown_size_reads_back_within_its_rounding(bytes in any::<u64>(), shift in 1u32..64) {
            let size = ByteSize::bytes(bytes >> shift);
            let back: ByteSize = size.to_string().parse().unwrap();
            prop_assert!(back.0.abs_diff(size.0) <= size.0 / 19);
        }

        #[test]
        fn any_text_is_read_or_quoted_in_the_error(text in "[0-9.gGiBms é-]{0,8}") {
            for error in [text.parse::<ByteSize>().err(), parse_duration(&text).err()].into_iter().flatten() {
                prop_assert!(error.to_string().contains(&text));
            }
        }
    }
}
