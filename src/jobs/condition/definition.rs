//! Each condition is a number that can be read of a key, and the readings that rule the key out.

use std::ops::RangeInclusive;
use std::time::Instant;

use super::idle::IdleClock;
use crate::backup::{Dump, Encoding};
use crate::jobs::plan::{Plan, Source, TtlRule};
use crate::jobs::round::Outcome;
use crate::keys::KeyType;
use crate::upstream::{Connection, Fault};

/// No element of a collection takes less memory.
const SMALLEST_ELEMENT: u64 = 8;
/// The server marks an object that it shares between keys with a huge reference count.
const SHARED: i64 = 1001;
/// A hash is asked for so many fields, and then for more. The last is about a millisecond's work.
pub(super) const FIELD_COUNTS: [usize; 2] = [4, 1001];

const SHARED_CLOCK: &str = "its value is a small integer, which has no idle time of its own";
const MAYBE_LFU: &str = "its idle time may be what a switch away from an LFU policy has left of \
                         a recent use";
const MANY_FIELDS: &str =
    "it may expire by the TTLs of its fields, and it has too many, or is only in a backup, to tell";
const UNKNOWN_TYPE: &str =
    "its type cannot be told, since a module or a newer server has dumped it";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fact {
    Exists,
    /// In milliseconds, or -1.
    Ttl,
    /// 1 or 0.
    IsType(KeyType),
    IdleSeconds,
    /// In bytes, from this many elements.
    Memory {
        samples: u64,
    },
    /// How many keys share the value.
    Owners,
    /// One of `FieldReading`.
    Fields,
}

/// conditions.lua has the same numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FieldReading {
    /// It is no hash, or it has a field with no TTL.
    Lasts = 0,
    Expires = 1,
    CannotTell = 2,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Condition {
    pub(super) fact: Fact,
    rules_out: RangeInclusive<i64>,
    /// Why a key that is ruled out may match all the same, and so counts as refused.
    doubt: Option<&'static str>,
}

/// Whether the fields of a hash can have TTLs on a server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FieldTtls {
    Impossible,
    Possible,
    /// Possible, and `INFO keyspace` counts the hashes that have some.
    Counted,
}

/// A plan's conditions on one server.
#[derive(Debug, Clone)]
pub struct Conditions {
    fixed: Vec<Condition>,
    /// The threshold in seconds, where the idle clock may hold LFU data.
    lfu_check: Option<(u64, IdleClock)>,
    pub(super) field_ttls: FieldTtls,
    pub(super) db: u32,
}

/// How many elements MEMORY USAGE must look at to be right about `threshold`: with fewer the size
/// is exact, and with more it is over.
pub fn exact_samples(threshold: u64) -> u64 {
    threshold / SMALLEST_ELEMENT + 1
}

impl FieldTtls {
    /// Asks the server only if `plan` cares.
    pub async fn ask(plan: &Plan, connection: &mut dyn Connection) -> Result<Self, Fault> {
        if plan.ttl != TtlRule::None {
            return Ok(Self::Impossible);
        }
        if matches!(plan.source, Source::Backup { .. }) {
            return Ok(Self::Possible);
        }
        let keyspace = connection.info(&["keyspace"]).await?;
        if keyspace.hashes_with_field_ttls(plan.db).is_some() {
            return Ok(Self::Counted);
        }
        // With no arguments it fails before any ACL is checked, and touches no key.
        match connection.call::<()>(&["HPTTL"]).await {
            Err(Fault::UnknownCommand(_)) => Ok(Self::Impossible),
            Err(fault @ (Fault::Lost(_) | Fault::Silent)) => Err(fault),
            _ => Ok(Self::Possible),
        }
    }
}

impl Condition {
    fn unfit(fact: Fact, rules_out: RangeInclusive<i64>) -> Self {
        Self { fact, rules_out, doubt: None }
    }

    fn refused(fact: Fact, rules_out: RangeInclusive<i64>, doubt: &'static str) -> Self {
        Self { fact, rules_out, doubt: Some(doubt) }
    }

    fn up_to(fact: Fact, most: u64) -> Self {
        Self::unfit(fact, 0..=most.try_into().unwrap_or(i64::MAX))
    }

    fn larger_than(bytes: u64) -> Self {
        Self::up_to(Fact::Memory { samples: exact_samples(bytes) }, bytes)
    }

    /// What becomes of a key that it rules out.
    pub fn rejection(&self) -> Outcome {
        match (self.doubt, self.fact) {
            (Some(why), _) => Outcome::Refused(why.into()),
            (None, Fact::Ttl | Fact::Fields) => Outcome::HasTtl,
            (None, _) => Outcome::Unfit,
        }
    }

    pub(super) fn judge(&self, reading: i64) -> Outcome {
        if self.rules_out.contains(&reading) { self.rejection() } else { Outcome::Taken }
    }

    /// As conditions.lua reads it.
    fn argument(&self) -> String {
        let (name, detail) = match self.fact {
            Fact::Exists => ("exists", String::new()),
            Fact::Ttl => ("ttl", String::new()),
            Fact::IsType(key_type) => ("type", key_type.name().into()),
            Fact::IdleSeconds => ("idle", String::new()),
            Fact::Memory { samples } => ("memory", samples.to_string()),
            Fact::Owners => ("owners", String::new()),
            Fact::Fields => ("fields", FIELD_COUNTS.map(|count| count.to_string()).join(",")),
        };
        format!("{name}({detail}) {} {}", self.rules_out.start(), self.rules_out.end())
    }
}

impl Conditions {
    /// `idle` is the server's idle clock, unless that is taken on trust.
    pub fn new(plan: &Plan, field_ttls: FieldTtls, idle: Option<IdleClock>) -> Self {
        let mut fixed = Vec::new();
        match plan.ttl {
            TtlRule::Any => {}
            TtlRule::None => fixed.push(Condition::up_to(Fact::Ttl, u64::MAX)),
            TtlRule::NoneOrOver(millis) => fixed.push(Condition::up_to(Fact::Ttl, millis)),
        }
        if let Some(key_type) = plan.select.key_type {
            fixed.push(Condition::unfit(Fact::IsType(key_type), 0..=0));
        }
        if let Some(seconds) = plan.select.idle_seconds() {
            fixed.push(Condition::up_to(Fact::IdleSeconds, seconds));
        }
        if let Some(size) = plan.select.larger_than {
            fixed.push(Condition::larger_than(size.0));
        }
        let may_be_hash = plan.select.key_type.is_none_or(|key_type| key_type == KeyType::Hash);
        if plan.ttl == TtlRule::None && may_be_hash && field_ttls != FieldTtls::Impossible {
            let only = |reading: FieldReading| reading as i64..=reading as i64;
            fixed.push(Condition::unfit(Fact::Fields, only(FieldReading::Expires)));
            fixed.push(Condition::refused(
                Fact::Fields,
                only(FieldReading::CannotTell),
                MANY_FIELDS,
            ));
        }
        Self::with_idle_guards(fixed, plan, field_ttls, idle)
    }

    pub fn larger_than(bytes: u64, plan: &Plan) -> Self {
        Self::with_idle_guards(
            vec![Condition::larger_than(bytes)],
            plan,
            FieldTtls::Impossible,
            None,
        )
    }

    /// What a replica must agree to: all else about a key is the same as on its primary.
    pub fn on_replica(plan: &Plan, idle: Option<IdleClock>) -> Self {
        let seconds = plan.select.idle_seconds();
        let fixed = seconds.map(|seconds| Condition::up_to(Fact::IdleSeconds, seconds));
        Self::with_idle_guards(fixed.into_iter().collect(), plan, FieldTtls::Impossible, idle)
    }

    fn with_idle_guards(
        mut fixed: Vec<Condition>,
        plan: &Plan,
        field_ttls: FieldTtls,
        idle: Option<IdleClock>,
    ) -> Self {
        if idle.is_some() {
            fixed.push(Condition::refused(Fact::Owners, SHARED..=i64::MAX, SHARED_CLOCK));
        }
        Self { fixed, lfu_check: plan.select.idle_seconds().zip(idle), field_ttls, db: plan.db }
    }

    /// For keys that no scan has shown to exist.
    #[must_use]
    pub fn at_least_existence(mut self) -> Self {
        if self.fixed.is_empty() {
            self.fixed.push(Condition::unfit(Fact::Exists, 0..=0));
        }
        self
    }

    /// For after a command of ours that has reset the idle time.
    #[must_use]
    pub fn without_idle_time(mut self) -> Self {
        self.fixed.retain(|condition| condition.fact != Fact::IdleSeconds);
        self.lfu_check = None;
        self
    }

    pub fn is_empty(&self) -> bool {
        self.fixed.is_empty()
    }

    /// Whether checking them may reset the idle time of a hash, unless CLIENT NO-TOUCH is on.
    pub fn reads_values(&self) -> bool {
        self.fixed.iter().any(|condition| condition.fact == Fact::Fields)
    }

    /// In the order in which they are checked.
    pub fn at(&self, now: Instant) -> Vec<Condition> {
        let mut conditions = self.fixed.clone();
        if let Some((threshold, clock)) = &self.lfu_check {
            let ranges = clock.ambiguous(*threshold, now).into_iter();
            conditions
                .extend(ranges.map(|it| Condition::refused(Fact::IdleSeconds, it, MAYBE_LFU)));
        }
        conditions
    }

    /// The named arguments that tell a script of `conditions`, which came from `at`.
    pub fn arguments(&self, conditions: &[Condition]) -> Vec<(&'static str, String)> {
        let unless = conditions.iter().map(|condition| ("unless", condition.argument()));
        let is_counted = self.reads_values() && self.field_ttls == FieldTtls::Counted;
        unless.chain(is_counted.then(|| ("counted_db", self.db.to_string()))).collect()
    }

    /// Judges a key as it was when it was dumped.
    pub fn judge_dump(&self, dump: &Dump) -> Outcome {
        for condition in &self.fixed {
            let reading = match (condition.fact, dump.encoding()) {
                (Fact::Ttl, _) => dump.expires_at.map_or(-1, |_| i64::MAX),
                (Fact::IsType(wanted), Encoding::Of(found)) => (wanted == found).into(),
                (Fact::IsType(wanted), Encoding::HashWithFieldTtls) => {
                    (wanted == KeyType::Hash).into()
                }
                (Fact::IsType(wanted), Encoding::Module) if wanted.is_classic() => 0,
                (Fact::IsType(_), Encoding::Module | Encoding::Unknown) => {
                    return Outcome::Refused(UNKNOWN_TYPE.into());
                }
                (Fact::Fields, Encoding::HashWithFieldTtls) => FieldReading::CannotTell as i64,
                (Fact::Fields, _) => FieldReading::Lasts as i64,
                // A plan that restores has none of these.
                (Fact::Exists | Fact::IdleSeconds | Fact::Memory { .. } | Fact::Owners, _) => {
                    continue;
                }
            };
            if condition.rules_out.contains(&reading) {
                return condition.rejection();
            }
        }
        Outcome::Taken
    }
}
