//! From observed keys to a picture of the keyspace, with error bars. No sockets and no clock.

mod estimate;
mod findings;
mod prefixes;
mod report;
mod stats;
mod survey;
mod words;

pub use estimate::{Design, Interval};
pub use report::{Band, Finding, LargeKey, Memory, PrefixRow, SampleReport};
pub use stats::{Observation, Usage};
pub use survey::{SampleOptions, SizeKind, Survey};
