//! The latency target, as an operator gives it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::{Span, serde_as_text};

/// What an automatic target adds to the baseline.
pub(super) const AUTO_MARGIN: Duration = Duration::from_millis(1);
/// The part of all requests that a p99 lets be late.
pub(super) const ALLOWED_LATE_RATE: f64 = 0.01;

/// The p99 that clients may see.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Target {
    /// The measured baseline plus 1 ms.
    #[default]
    Auto,
    Fixed(Span),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "auto" { Ok(Self::Auto) } else { text.parse().map(Self::Fixed) }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => out.write_str("auto"),
            Self::Fixed(span) => span.fmt(out),
        }
    }
}

serde_as_text!(Target);
