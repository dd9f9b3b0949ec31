//! Looks at keys, with commands that reset no idle time.

use std::sync::atomic::Ordering::Relaxed;

use redis::Value;

use super::{Action, Round};
use crate::control::Sizer;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::wire::Wire;
use crate::keys::{Key, Selection, printable};
use crate::sample::{Observation, SizeKind, Usage};
use crate::upstream::{Fault, Slots, pack};

const LARGEST_BATCH: usize = 2000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Question {
    Type,
    Memory,
    Idle,
    Frequency,
    Ttl,
}

impl Question {
    fn pack(self, out: &mut Vec<u8>, key: &[u8]) {
        match self {
            Self::Type => pack(out, [b"TYPE", key]),
            // Enough elements to even out most skew, and few enough to take microseconds.
            Self::Memory => pack(out, [b"MEMORY", &b"USAGE"[..], key, b"SAMPLES", b"512"]),
            Self::Idle => pack(out, [b"OBJECT", &b"IDLETIME"[..], key]),
            Self::Frequency => pack(out, [b"OBJECT", &b"FREQ"[..], key]),
            Self::Ttl => pack(out, [b"PTTL", key]),
        }
    }
}

enum Answer {
    Seen(Observation),
    Missing,
    Unseen(Question, Fault),
}

pub struct Inspect<'a> {
    job: &'a Job,
    select: &'a Selection,
    questions: Vec<Question>,
    wants_length: bool,
    sizer: Sizer,
    length_sizer: Sizer,
    packed: Vec<u8>,
}

impl<'a> Inspect<'a> {
    pub(in crate::jobs) fn new(
        job: &'a Job,
        select: &'a Selection,
        size: SizeKind,
        wire: &mut Wire,
    ) -> Result<Self, Interrupt> {
        let wants_length = size == SizeKind::Length;
        if wants_length
            && wire.connection.call_if_allowed::<()>(&["CLIENT", "NO-TOUCH", "ON"])?.is_none()
        {
            let why = "--size length needs CLIENT NO-TOUCH (Redis 7.2 or Valkey): without it, STRLEN resets idle times";
            return Err(Interrupt::Fatal(why.into()));
        }
        let questions = vec![Question::Type, Question::Memory, Question::Idle, Question::Ttl];
        let sizer = Sizer::up_to(LARGEST_BATCH);
        Ok(Self {
            job,
            select,
            questions,
            wants_length,
            length_sizer: sizer.clone(),
            sizer,
            packed: Vec::new(),
        })
    }

    fn ask(&mut self, keys: &[Key], wire: &mut Wire) -> Result<Vec<Answer>, Interrupt> {
        wire.gauges.batch.store(keys.len(), Relaxed);
        self.packed.clear();
        for key in keys {
            self.questions.iter().for_each(|question| question.pack(&mut self.packed, key));
        }
        let commands = keys.len() * self.questions.len();
        let mut replies =
            wire.slice(&self.packed, commands, keys.len(), &mut self.sizer)?.into_iter();
        let answer =
            |key: &Key| answer(key, self.questions.iter().copied().zip(replies.by_ref()).collect());
        Ok(keys.iter().map(answer).collect())
    }

    /// Changes the questions so that the next try can succeed.
    fn adapt(&mut self, question: Question, fault: Fault) -> Result<(), Interrupt> {
        let Some(place) = self.questions.iter().position(|asked| *asked == question) else {
            return Ok(());
        };
        let (column, is_needed) = match question {
            Question::Memory => ("sizes", self.select.larger_than.is_some()),
            Question::Idle | Question::Frequency => ("idle times", self.select.idle_over.is_some()),
            Question::Type | Question::Ttl => ("", true),
        };
        match fault {
            Fault::NoIdleTimes(_) if !is_needed => {
                self.questions[place] = Question::Frequency;
            }
            Fault::Forbidden(why) | Fault::Other(why) if !is_needed => {
                self.questions.remove(place);
                self.job.record.lock().note(format!("{column} are left out: {why}"));
            }
            fault => return Err(fault.into()),
        }
        Ok(())
    }

    fn meets_conditions(&self, key: &Observation) -> bool {
        let Selection { key_type, no_ttl, idle_over, larger_than, .. } = self.select;
        let idle = if let Some(Usage::IdleSeconds(idle)) = key.usage { idle as f64 } else { 0.0 };
        key_type.is_none_or(|wanted| wanted.name() == key.key_type)
            && (!no_ttl || key.ttl_seconds.is_none())
            && idle_over.is_none_or(|over| idle > over.get().as_secs_f64().ceil())
            && larger_than.is_none_or(|over| key.memory > Some(over.0))
    }

    fn measure_strings(
        &mut self,
        keys: &mut [Observation],
        wire: &mut Wire,
    ) -> Result<(), Interrupt> {
        let strings: Vec<&mut Observation> =
            keys.iter_mut().filter(|key| key.key_type == "string").collect();
        self.packed.clear();
        strings.iter().for_each(|string| pack(&mut self.packed, [b"STRLEN", &string.key[..]]));
        let replies =
            wire.slice(&self.packed, strings.len(), strings.len(), &mut self.length_sizer)?;
        for (string, reply) in strings.into_iter().zip(replies) {
            match reply {
                Ok(Value::Int(length)) => string.length = Some(length as u64),
                Err(fault @ Fault::Forbidden(_)) => return Err(fault.into()),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Any sign that the key has gone counts, so that one that vanishes midway is not half observed.
fn answer(key: &Key, replies: Vec<(Question, Result<Value, Fault>)>) -> Answer {
    let mut seen = Observation {
        key: key.clone(),
        key_type: String::new(),
        ttl_seconds: None,
        memory: None,
        length: None,
        usage: None,
    };
    for (question, reply) in replies {
        match (question, reply) {
            (_, Err(fault)) => return Answer::Unseen(question, fault),
            (_, Ok(Value::Nil)) | (Question::Ttl, Ok(Value::Int(-2))) => return Answer::Missing,
            (Question::Type, Ok(Value::SimpleString(name))) if name == "none" => {
                return Answer::Missing;
            }
            (Question::Type, Ok(Value::SimpleString(name))) => seen.key_type = printable(&name),
            (Question::Ttl, Ok(Value::Int(millis))) => {
                seen.ttl_seconds = (millis >= 0).then(|| millis as f64 / 1e3)
            }
            (Question::Memory, Ok(Value::Int(bytes))) => seen.memory = Some(bytes as u64),
            (Question::Idle, Ok(Value::Int(idle))) => {
                seen.usage = Some(Usage::IdleSeconds(idle as u64))
            }
            (Question::Frequency, Ok(Value::Int(counter))) => {
                seen.usage = Some(Usage::Frequency(counter as u64))
            }
            (_, Ok(_)) => return Answer::Unseen(question, Fault::unexpected("a look at a key")),
        }
    }
    Answer::Seen(seen)
}

impl Action for Inspect<'_> {
    fn appetite(&self, wire: &Wire) -> usize {
        wire.fit(&self.sizer)
    }

    fn handle(
        &mut self,
        mut keys: Vec<Key>,
        wire: &mut Wire,
        round: &mut Round,
    ) -> Result<(), Interrupt> {
        while !keys.is_empty() {
            let size = self.job.pace(keys.len().min(self.appetite(wire)), wire)?;
            let batch = keys.split_off(keys.len() - size);
            let before = round.observations.len();
            for (answer, key) in self.ask(&batch, wire)?.into_iter().zip(batch) {
                match answer {
                    Answer::Seen(seen) => round
                        .observations
                        .extend(Some(seen).filter(|seen| self.meets_conditions(seen))),
                    Answer::Missing => round.tally.missing += 1,
                    Answer::Unseen(_, Fault::Moved) => round.moved.push(Slots::of_key(&key)),
                    Answer::Unseen(_, Fault::KeyForbidden(why)) => {
                        round.refuse(self.job, key, &why)
                    }
                    Answer::Unseen(question, fault) => {
                        self.adapt(question, fault)?;
                        keys.push(key);
                    }
                }
            }
            if self.wants_length {
                self.measure_strings(&mut round.observations[before..], wire)?;
            }
        }
        round.tally.rehearsed += round.observations.len() as u64;
        Ok(())
    }
}
