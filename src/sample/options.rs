//! What a sample is asked for. One definition serves the flags, the API and the state files.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::ranges::{Range, doubling};
use crate::keys::CommandLine;
use crate::units::Size;

const DEFAULT_SAMPLES: u64 = 10_000;
const DEFAULT_STEPS: u64 = 26;
const MOST_STEPS: u64 = 1000;

#[derive(Debug, Default, Clone, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Sample")]
#[serde(default, deny_unknown_fields)]
pub struct SampleOptions {
    /// About how many keys to look at [default: 10000]
    #[arg(long, value_name = "N")]
    pub samples: Option<NonZeroU64>,
    /// Look at every key, for exact figures
    #[arg(long)]
    pub full: bool,
    /// What size ranges go by
    #[arg(long, value_name = "KIND", default_value = "memory")]
    pub size: SizeKind,
    /// Size ranges of this width, such as 50, in place of ranges that double
    #[arg(long, value_name = "SIZE")]
    pub size_step: Option<Size>,
    /// Where those ranges end, such as 1300 [default: after 26 steps]
    #[arg(long, value_name = "SIZE")]
    pub size_max: Option<Size>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SizeKind {
    /// What MEMORY USAGE gives: name, value and overhead
    #[default]
    Memory,
    /// The length of each string's value. Needs Redis 7.2 or Valkey, to reset no idle time
    Length,
}

impl SampleOptions {
    /// `None` for every key.
    pub fn wanted(&self) -> Option<u64> {
        (!self.full).then(|| self.samples.map_or(DEFAULT_SAMPLES, u64::from))
    }

    pub fn check(&self) -> Result<(), String> {
        match (self.size_step, self.size_max) {
            (Some(Size(0)), _) => Err("--size-step must be at least one byte".into()),
            (Some(Size(step)), Some(Size(max))) if max / step > MOST_STEPS => {
                Err(format!("--size-max may be at most {MOST_STEPS} steps"))
            }
            _ => Ok(()),
        }
    }

    pub fn flags(&self) -> CommandLine {
        let Self { samples, full, size, size_step, size_max } = *self;
        CommandLine::default()
            .option("samples", samples)
            .switch("full", full)
            .option("size", (size == SizeKind::Length).then_some("length"))
            .option("size-step", size_step)
            .option("size-max", size_max)
    }

    pub(super) fn size_range(&self, size: u64) -> Range {
        let Some(Size(step)) = self.size_step else { return doubling(size) };
        let max = self.size_max.map_or(step.saturating_mul(DEFAULT_STEPS), |max| max.0);
        let from = size / step * step;
        if size >= max { (max, None) } else { (from, Some(from.saturating_add(step).min(max))) }
    }
}
