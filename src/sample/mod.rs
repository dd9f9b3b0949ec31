//! From observed keys to a picture of the keyspace, with error bars. No sockets and no clock.

mod estimate;
mod findings;
mod giants;
mod options;
mod pattern;
mod prefixes;
mod ranges;
mod report;
mod rows;
mod stats;
mod survey;
mod words;

pub use estimate::{Design, Interval};
pub use findings::Subject;
pub use options::{SampleOptions, SizeKind};
pub use report::{Band, Finding, LargeKey, Memory, OtherDb, PrefixRow, SampleReport, ShardMemory};
pub use stats::{Observation, Usage};
pub use survey::Survey;
