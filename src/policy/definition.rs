//! A policy as the config file gives it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Context;
use chrono::{DateTime, Utc};
use croner::Cron;
use serde::Deserialize;

use crate::disk::files::own_descriptor;
use crate::jobs::{CALLER, Spec, Task};
use crate::units::{Percent, Span};

pub type Policies = BTreeMap<String, Policy>;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Written")]
pub struct Policy {
    pub(super) trigger: Trigger,
    pub job: Spec,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Trigger {
    Every(Span),
    Cron(Box<Cron>),
    MemoryOver(Percent),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    every: Option<Span>,
    cron: Option<String>,
    memory_over: Option<Percent>,
    job: Spec,
}

impl TryFrom<Written> for Policy {
    type Error = String;

    fn try_from(Written { every, cron, memory_over, mut job }: Written) -> Result<Self, String> {
        let trigger = match (every, cron, memory_over) {
            (Some(every), None, None) if every.get().as_secs() == 0 => {
                return Err("every must be at least 1s".into());
            }
            (Some(every), None, None) => Trigger::Every(every),
            (None, Some(cron), None) => {
                Trigger::Cron(Box::new(cron.parse().map_err(|error| format!("cron: {error}"))?))
            }
            (None, None, Some(share)) => Trigger::MemoryOver(share),
            _ => return Err("a policy needs exactly one of every, cron and memory_over".into()),
        };
        if matches!(trigger, Trigger::Cron(_)) && trigger.due_after(SystemTime::now()).is_none() {
            return Err("cron: that time never comes".into());
        }
        if job.task == Task::Restore {
            return Err("a policy cannot restore".into());
        }
        job.complete_and_check().map_err(|invalid| invalid.0)?;
        let is_stream = |path: &Path| path == Path::new(CALLER) || own_descriptor(path).is_some();
        if [&job.log, &job.backup, &job.select.keys_from]
            .into_iter()
            .flatten()
            .any(|it| is_stream(it))
        {
            return Err("a policy has no stdin or stdout: name a file".into());
        }
        Ok(Self { trigger, job })
    }
}

impl Policy {
    /// Neither a log nor a backup is ever overwritten, so each run needs its own.
    pub(super) fn job_at(&self, time: SystemTime) -> Spec {
        let mut job = self.job.clone();
        for path in job.paths() {
            path.as_mut_os_string().push(format!(".{}", humantime::format_rfc3339_seconds(time)));
        }
        job
    }

    /// Whether a run that began now could read and make its files.
    pub fn check_files(&self) -> anyhow::Result<()> {
        if let Some(list) = &self.job.select.keys_from {
            File::open(list)
                .with_context(|| format!("cannot read the key list {}", list.display()))?;
        }
        self.job_at(SystemTime::now()).check_files()
    }
}

impl Trigger {
    /// The first scheduled time after `last`. Cron times are in UTC.
    pub(super) fn due_after(&self, last: SystemTime) -> Option<SystemTime> {
        match self {
            Self::Every(every) => Some(last + every.get()),
            Self::Cron(cron) => {
                cron.find_next_occurrence(&DateTime::<Utc>::from(last), false).ok().map(Into::into)
            }
            Self::MemoryOver(_) => None,
        }
    }
}
