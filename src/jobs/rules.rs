//! What the config imposes on every job.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use super::spec::Spec;
use super::state::Record;
use crate::keys::{Glob, Selection};

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Rules {
    pub protect: Vec<Glob>,
    pub max_rate: Option<NonZeroU32>,
    /// Each policy's job, by the policy's name.
    pub policies: BTreeMap<String, Spec>,
}

impl Rules {
    /// Why a job that a policy started may change no more keys, if it may not.
    pub(super) fn revocation(&self, record: &Record) -> Option<String> {
        let name = &record.report.policy.as_ref().filter(|_| record.spec.execute)?.name;
        let what = match self.policies.get(name) {
            None => "has been removed",
            Some(policy) if !policy.execute => "is now a dry run",
            Some(policy) if !allows(policy, record) => "has been changed",
            Some(_) => return None,
        };
        Some(format!(
            "the policy {name} {what}; resume the job to finish it as it began, \
             or cancel it"
        ))
    }
}

/// Whether `policy` still asks for the changes that the job makes. Its pace may differ.
fn allows(policy: &Spec, record: &Record) -> bool {
    let job = &record.spec;
    let db = policy.select.db.unwrap_or(record.access.address.db);
    let in_any_db = |spec: &Spec| Selection { db: None, ..spec.select.clone() };
    let guards =
        |spec: &Spec| (spec.limits.limit, spec.limits.if_unused, spec.limits.accept_unseen);
    let files = |spec: &Spec| (spec.backup.is_some(), spec.log.is_some());
    policy.task == job.task
        && in_any_db(policy) == in_any_db(job)
        && db == job.select.db.unwrap_or(0)
        && policy.expire == job.expire
        && guards(policy) == guards(job)
        && files(policy) == files(job)
        && policy.protect.iter().all(|glob| job.protect.contains(glob))
}
