//! Quantities as people type and read them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use num_format::{Locale, ToFormattedString};
use serde::{Deserialize, Serialize};

/// A duration above zero, written with its unit: `500us`, `1.5ms`, `7d`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(Duration);

impl Span {
    /// Keeps every sum of a span and a time far from overflow.
    const LONGEST: Duration = Duration::from_secs(100 * 366 * 86_400);

    pub fn get(self) -> Duration {
        self.0
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text) {
            Ok(Duration::ZERO) => Err("must be more than zero".into()),
            Ok(duration) if duration > Self::LONGEST => Err("must be at most 100 years".into()),
            Ok(duration) => Ok(Self(duration)),
            Err(error) => Err(error.to_string()),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NANOS: [(u128, &str); 6] = [
            (86_400_000_000_000, "d"),
            (3_600_000_000_000, "h"),
            (60_000_000_000, "m"),
            (1_000_000_000, "s"),
            (1_000_000, "ms"),
            (1_000, "us"),
        ];
        let nanos = self.0.as_nanos();
        let whole = NANOS.into_iter().find(|(size, _)| nanos.is_multiple_of(*size));
        let (size, unit) = whole.unwrap_or((1, "ns"));
        write!(out, "{}{unit}", nanos / size)
    }
}

/// From 0% to 100%, written with its sign.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Percent(f64);

impl Percent {
    pub fn fraction(self) -> f64 {
        self.0 / 100.0
    }
}

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix('%').map(|number| number.trim().parse()) {
            Some(Ok(percent)) if (0.0..=100.0).contains(&percent) => Ok(Self(percent)),
            _ => Err("expected a percentage from 0% to 100%, such as 25%".into()),
        }
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}%", self.0)
    }
}

/// A number of bytes: `1300`, `50kB`, `1MiB`. Unlike `ByteSize`, it is written without rounding.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "bytesize::ByteSize")]
pub struct Size(pub u64);

impl From<bytesize::ByteSize> for Size {
    fn from(size: bytesize::ByteSize) -> Self {
        Self(size.0)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<bytesize::ByteSize>().map(Self::from)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1_000_000, "MB"), (1000, "kB")];
        let (size, unit) =
            units.into_iter().find(|(size, _)| self.0.is_multiple_of(*size)).unwrap_or((1, "B"));
        write!(out, "{}{unit}", self.0 / size)
    }
}

/// Lets serde use a type's `FromStr` and `Display`, through `try_from` and `into`.
macro_rules! serde_as_text {
    ($($name:ty),+) => {$(
        impl TryFrom<String> for $name {
            type Error = <$name as std::str::FromStr>::Err;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> String {
                value.to_string()
            }
        }
    )+};
}
pub(crate) use serde_as_text;

serde_as_text!(Span, Percent);

/// `1,204`
pub fn count(number: u64) -> String {
    number.to_formatted_string(&Locale::en)
}

/// Three digits at most: `950`, `1.20k`, `498M`.
pub fn short_count(number: u64) -> String {
    let fitting = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(size, _)| number as f64 >= 0.9995 * size);
    let Some((size, unit)) = fitting else { return number.to_string() };
    let value = number as f64 / size;
    format!("{value:.*}{unit}", usize::from(value < 9.995) + usize::from(value < 99.95))
}

/// `1 key`, `1,204 keys`
pub fn keys(number: u64) -> String {
    format!("{} key{}", count(number), if number == 1 { "" } else { "s" })
}

/// `1.2 MB`
pub fn bytes(number: u64) -> String {
    bytesize::ByteSize(number).display().si().to_string()
}

/// `0.84 ms`
pub fn latency(milliseconds: f64) -> String {
    format!("{milliseconds:.2} ms")
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// A length of time in the one unit that suits it: `4.2 s`, `12 min`, `3.5 d`.
pub fn roughly(seconds: f64) -> String {
    const UNITS: [(f64, &str); 3] = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")];
    let fitting = UNITS.into_iter().find(|(size, _)| seconds >= 1.5 * size);
    let (size, unit) = fitting.unwrap_or((1.0, "s"));
    let value = seconds / size;
    format!("{value:.*} {unit}", usize::from(value < 10.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_needs_a_unit_and_a_size() {
        for wrong in ["30", "0", "0s", "-1s", "", "5000years"] {
            assert!(wrong.parse::<Span>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_span_prints_as_it_can_be_typed() {
        for (typed, printed) in [("1.5ms", "1500us"), ("60days", "60d"), ("1h 30m", "90m")] {
            assert_eq!(typed.parse::<Span>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn a_percentage_needs_its_sign() {
        assert_eq!("12.5%".parse::<Percent>().unwrap().fraction(), 0.125);
        for wrong in ["0.5", "50", "101%", "-1%", "NaN%"] {
            assert!(wrong.parse::<Percent>().is_err(), "{wrong}");
        }
    }
}
