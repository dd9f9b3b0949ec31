//! The files of a job, behind a trait, so that a model can fill the disk or cut its power.

mod appender;
mod contract;
pub mod files;
mod system;

pub use appender::Appender;
pub use contract::{Disk, DiskFile, FileReader, FileWriter, Opening};
pub use system::SystemDisk;
