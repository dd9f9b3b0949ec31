//! From observed keys to a picture of the keyspace, with error bars. No sockets and no clock.

mod estimate;
mod findings;
mod options;
mod prefixes;
mod ranges;
mod report;
mod stats;
mod survey;
mod words;

pub use estimate::{Design, Interval};
pub use options::{SampleOptions, SizeKind};
pub use report::{Band, Finding, LargeKey, Memory, PrefixRow, SampleReport};
pub use stats::{Observation, Usage};
pub use survey::Survey;
