//! A job's state file.

use std::collections::BTreeSet;
use std::io;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::folder::Folder;
use super::journal::JournalMark;
use super::ledger::Ledger;
use super::log::LogMark;
use super::pass::{Pass, Passes};
use super::version_1;
use crate::backup::Header;
use crate::control::Target;
use crate::jobs::host::LARGEST_IN_A_SIDECAR;
use crate::jobs::report::{Report, State};
use crate::jobs::spec::{Spec, Task};
use crate::keys::CommandLine;
use crate::upstream::Access;

const VERSION: u32 = 2;
const MOST_NOTES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runner {
    Sidecar,
    /// The command's own process, as with `--upstream`.
    Command,
}

impl Runner {
    /// The largest value that its jobs hold in memory.
    pub(in crate::jobs) fn largest_value(self) -> u64 {
        if self == Self::Sidecar { LARGEST_IN_A_SIDECAR } else { u64::MAX }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub spec: Spec,
    pub runner: Runner,
    pub access: Access,
    pub target: Target,
    pub report: Report,
    /// Of the backup that the job writes or restores.
    pub(in crate::jobs) backup: Option<Header>,
    /// How much of that backup is known to be on disk. For a restore, 0 is unknown.
    pub(in crate::jobs) backup_length: u64,
    /// The number of keys in the list or backup that the job reads.
    pub(in crate::jobs) listed: Option<u64>,
    pub(in crate::jobs) passes: Passes,
    /// The run ids and replication ids of the passes that were dropped when the job ended.
    #[serde(default)]
    past_servers: BTreeSet<String>,
    /// A sample has no checkpoint: taken up again, it starts over.
    #[serde(skip)]
    pub(in crate::jobs) sample_passes: Passes,
    pub(in crate::jobs) ledger: Ledger,
    pub(super) journal: JournalMark,
    pub(super) log: LogMark,
    /// A run has begun and has not been closed. Found so on disk, its process has crashed.
    #[serde(default)]
    pub(in crate::jobs) is_open: bool,
    /// Since an operator last started it.
    #[serde(default)]
    pub(in crate::jobs) crashes: u32,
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
    pub(in crate::jobs) fn new(
        spec: Spec,
        runner: Runner,
        access: Access,
        target: Target,
        report: Report,
    ) -> Self {
        Self {
            spec,
            runner,
            access,
            target,
            report,
            backup: None,
            backup_length: 0,
            listed: None,
            passes: Passes::default(),
            past_servers: BTreeSet::new(),
            sample_passes: Passes::default(),
            ledger: Ledger::default(),
            journal: JournalMark::default(),
            log: LogMark { length: Some(0), pending: String::new() },
            is_open: false,
            crashes: 0,
        }
    }

    pub(in crate::jobs) fn save(&self, folder: &Folder) -> io::Result<()> {
        let job = serde_json::value::to_raw_value(self)?;
        let crc32 = crc32fast::hash(job.get().as_bytes());
        let bytes = serde_json::to_vec(&Envelope { version: VERSION, crc32, job: &job })?;
        folder.disk.replace(&folder.record(), &bytes)?;
        if self.report.state.has_ended() {
            for path in folder.journals() {
                folder.disk.remove(&path);
            }
            // A dry run's list stays for `apply`.
            if !self.is_dry_run() {
                folder.forget_list();
            }
        }
        Ok(())
    }

    /// `None` if the folder holds no job.
    pub(in crate::jobs) fn load(folder: &Folder) -> anyhow::Result<Option<Self>> {
        let path = folder.record();
        let record = match folder.disk.read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(Into::into).and_then(|bytes| Self::decode(&bytes)),
        };
        record.map(Some).with_context(|| format!("cannot read job state {}", path.display()))
    }

    fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        const DAMAGED: &str = "it is damaged";
        let Versioned { version } = serde_json::from_slice(bytes).context(DAMAGED)?;
        ensure!(
            (1..=VERSION).contains(&version),
            "it has format version {version}, and this slacktide reads up to {VERSION}"
        );
        let Envelope { crc32, job, .. } = serde_json::from_slice(bytes).context(DAMAGED)?;
        let is_sound = crc32fast::hash(job.get().as_bytes()) == crc32;
        ensure!(is_sound, "it is damaged: the checksum is wrong");
        if version == 1 {
            let migrated = version_1::migrate(job.get()).context(DAMAGED)?;
            return serde_json::from_value(migrated).context(DAMAGED);
        }
        serde_json::from_str(job.get()).context(DAMAGED)
    }

    pub(in crate::jobs) fn is_dry_run(&self) -> bool {
        !self.spec.execute && self.spec.task != Task::Sample
    }

    /// The run ids and replication ids of the servers that it has walked.
    pub(in crate::jobs) fn servers_seen(&self) -> BTreeSet<String> {
        let processes = self.passes.iter().filter_map(|pass| pass.process.as_deref());
        let ids = processes.flat_map(|process| process.split('/')).filter(|id| !id.is_empty());
        ids.map(String::from).chain(self.past_servers.iter().cloned()).collect()
    }

    /// The flags that lead another command to this job's server. A sidecar's job needs none.
    pub fn server_flags(&self) -> CommandLine {
        if self.runner == Runner::Sidecar {
            return CommandLine::default();
        }
        let target = Some(self.target).filter(|target| *target != Target::Auto);
        self.access.flags().option("target", target)
    }

    pub(in crate::jobs) fn note(&mut self, note: String) {
        if !self.report.notes.contains(&note) && self.report.notes.len() < MOST_NOTES {
            self.report.notes.push(note);
        }
    }

    pub(in crate::jobs) fn warn(&mut self, warning: String) {
        if !self.report.warnings.contains(&warning) && self.report.warnings.len() < MOST_NOTES {
            self.report.warnings.push(warning);
        }
    }

    /// After a power cut the ledger may not know of every change.
    pub(in crate::jobs) fn may_have_changed_keys(&self) -> bool {
        let was_taken_up_again = self.journal.generation > 0;
        let counted = self.ledger.changed() + self.ledger.unconfirmed();
        self.spec.execute && (counted > 0 || was_taken_up_again)
    }

    /// Brings the report's counts up to date with the passes and the ledger.
    pub(in crate::jobs) fn count(&mut self) {
        let is_sample = self.spec.task == Task::Sample;
        let passes = if is_sample { &self.sample_passes } else { &self.passes };
        let tally = passes.tally();
        let report = &mut self.report;
        report.changed = self.ledger.changed();
        report.unconfirmed = self.ledger.unconfirmed();
        report.refused = tally.refused;
        report.missing = tally.missing;
        report.protected = tally.protected;
        report.existing = tally.existing;
        report.expired = tally.expired;
        report.in_doubt = tally.in_doubt;
        report.matched = tally.previewed + report.changed + report.unconfirmed + tally.refused;
        if self.spec.task == Task::Expire {
            // A key that is met again has the TTL that this job gave it.
            let met_again = (report.changed + report.unconfirmed).saturating_sub(tally.changed);
            report.with_ttl = tally.with_ttl.saturating_sub(met_again);
        }
        let remaining: Option<f64> = passes.iter().map(|pass| pass.remaining(self.listed)).sum();
        let has_begun = passes.iter().next().is_some() && !is_sample;
        if let Some(remaining) = remaining.filter(|_| has_begun) {
            report.remaining = Some(remaining.round() as u64);
        }
        report.progress = passes.progress(|_| true);
        let scanned = match self.listed.zip(report.progress) {
            Some((listed, progress)) => (listed as f64 * progress) as u64,
            None => passes.iter().map(Pass::scanned).sum(),
        };
        report.scanned = scanned.max(report.matched);
    }

    /// The job stops here, for now or for good.
    pub(in crate::jobs) fn stop_as(&mut self, state: State) {
        self.is_open = false;
        if state.has_ended() {
            self.ledger.write_off_all();
            self.past_servers = self.servers_seen();
            self.passes = Passes::default();
        }
        let report = &mut self.report;
        report.stopped_as(state);
        report.paused_because.take_if(|_| state != State::Paused);
        report.unlogged = self.log.pending.lines().count() as u64;
    }
}
