//! A job's state file.

use std::io;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::KeyLog;
use crate::control::Target;
use crate::jobs::ledger::Ledger;
use crate::jobs::pass::Pass;
use crate::jobs::{Report, Spec, State};

use crate::upstream::Access;

const VERSION: u32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runner {
    Sidecar,
    /// The command's own process, as with `--upstream`.
    Command,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub spec: Spec,
    pub runner: Runner,
    pub access: Access,
    pub target: Target,

    pub report: Report,
    /// Of the backup that the job writes or restores.
    pub(in crate::jobs) backup: Option<crate::backup::Header>,
    /// The number of keys in the list or backup that the job reads.
    pub(in crate::jobs) listed: Option<u64>,
    pub(in crate::jobs) passes: Vec<Pass>,
    pub(in crate::jobs) ledger: Ledger,
}

/// The checksum catches damage that is still valid JSON, such as one changed byte in a prefix.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    version: u32,
    crc32: u32,
    #[serde(borrow)]
    job: &'a RawValue,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Record {
    pub(super) fn encode(&self) -> serde_json::Result<Vec<u8>> {
        let job = serde_json::value::to_raw_value(self)?;
        serde_json::to_vec(&Envelope {
            version: VERSION,
            crc32: crc32fast::hash(job.get().as_bytes()),
            job: &job,
        })
    }

    pub(super) fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        let Versioned { version } = serde_json::from_slice(bytes).context("it is damaged")?;
        ensure!(
            version == VERSION,
            "it has format version {version}, and this slacktide reads {VERSION}"
        );
        let Envelope { crc32, job, .. } = serde_json::from_slice(bytes).context("it is damaged")?;
        ensure!(
            crc32fast::hash(job.get().as_bytes()) == crc32,
            "it is damaged: the checksum is wrong"
        );
        let mut record: Self = serde_json::from_str(job.get()).context("it is damaged")?;
        // Not every file of this version has the field.
        record.report.is_from_list = record.spec.select.keys_from.is_some();
        Ok(record)
    }

    /// Opens the ledger for another run, and says what a crash has cost.
    pub(in crate::jobs) fn reopen(&mut self) {
        if self.ledger.is_open && !self.report.dry_run {
            self.note(
                "the process was killed once, so `changed` lacks up to its last second".into(),
            );
        }
        let forfeited = self.ledger.reopen();
        if forfeited > 0 {
            self.note(format!(
                "{} of --limit may have been changed in a crash, and count as spent",
                crate::units::keys(forfeited)
            ));
        }
    }

    pub(in crate::jobs) fn note(&mut self, note: String) {
        if !self.report.notes.contains(&note) && self.report.notes.len() < 10 {
            self.report.notes.push(note);
        }
    }

    /// Doubts that will never be tried again count as unconfirmed. They are logged, with any keys
    /// that could not be before.
    pub(in crate::jobs) fn write_off_doubts(&mut self, log: Option<&KeyLog>) -> io::Result<()> {
        if let Some(log) = log {
            log.append(self.ledger.unlogged.iter().chain(&self.ledger.doubts).map(|name| &name.0))?;
        }
        self.ledger.unlogged.clear();
        self.ledger.unconfirmed += std::mem::take(&mut self.ledger.doubts).len() as u64;
        Ok(())
    }

    pub(in crate::jobs) fn end(&mut self, state: State) {
        let report = &mut self.report;
        (report.state, report.hold, report.rate, report.eta_seconds) = (state, None, 0.0, None);
        report.unconfirmed = self.ledger.unconfirmed + self.ledger.doubts.len() as u64;
        report.shards.iter_mut().for_each(|shard| shard.hold = None);
        if state.has_ended() {
            self.passes.clear();
        }
    }
}
