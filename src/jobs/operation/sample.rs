//! Observes keys for a sample, with commands that reset no idle time.

use async_trait::async_trait;
use redis::Value;

use super::contract::{Operation, leave_untouched};
use crate::control::Sizer;
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::paced::{PacedConnection, Slice};
use crate::jobs::round::{Item, Outcome, Round};
use crate::keys::{Key, printable};
use crate::sample::{Observation, SizeKind, Usage};
use crate::upstream::{Fault, Reply};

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
    fn pack(self, slice: &mut Slice, key: &[u8]) {
        match self {
            Self::Type => slice.push([b"TYPE", key]),
            // Enough elements to even out most skew, and few enough to take microseconds.
            Self::Memory => slice.push([b"MEMORY", &b"USAGE"[..], key, b"SAMPLES", b"512"]),
            Self::Idle => slice.push([b"OBJECT", &b"IDLETIME"[..], key]),
            Self::Frequency => slice.push([b"OBJECT", &b"FREQ"[..], key]),
            Self::Ttl => slice.push([b"PTTL", key]),
        }
    }
}

enum Answer {
    Seen(Observation),
    Missing,
    Unseen(Question, Fault),
}

pub(super) struct Sample {
    questions: Vec<Question>,
    wants_length: bool,
    sizer: Sizer,
    length_sizer: Sizer,
}

impl Sample {
    pub(super) async fn start(
        size: SizeKind,
        connection: &mut PacedConnection,
    ) -> Result<Self, Interrupt> {
        let wants_length = size == SizeKind::Length;
        if wants_length && !leave_untouched(connection).await? {
            let why = "--size length needs CLIENT NO-TOUCH (Redis 7.2 or Valkey): without it, \
                       STRLEN resets idle times";
            return Err(Failure::Unsupported(why.into()).into());
        }
        Ok(Self {
            questions: vec![Question::Type, Question::Memory, Question::Idle, Question::Ttl],
            wants_length,
            sizer: Sizer::up_to(LARGEST_BATCH),
            length_sizer: Sizer::up_to(LARGEST_BATCH),
        })
    }

    async fn ask(
        &mut self,
        keys: &[&Key],
        connection: &mut PacedConnection,
    ) -> Result<Vec<Answer>, Interrupt> {
        let questions = &self.questions;
        let ask = |slice: &mut Slice, key: &&Key| {
            for question in questions {
                question.pack(slice, key);
            }
        };
        let mut replies = connection.read_each(keys, &mut self.sizer, ask).await?.into_iter();
        let answer =
            |key: &&Key| answer(key, questions.iter().copied().zip(&mut replies).collect());
        Ok(keys.iter().map(answer).collect())
    }

    /// Changes the questions so that the next try can succeed.
    fn adapt(&mut self, question: Question, fault: Fault, round: &mut Round) -> Result<(), Fault> {
        let Some(place) = self.questions.iter().position(|asked| *asked == question) else {
            return Ok(());
        };
        let column = match question {
            Question::Memory => "sizes",
            Question::Idle | Question::Frequency => "idle times",
            Question::Type | Question::Ttl => return Err(fault),
        };
        match fault {
            Fault::NoIdleTimes(_) => self.questions[place] = Question::Frequency,
            Fault::Forbidden(why) | Fault::UnknownCommand(why) | Fault::Other(why) => {
                self.questions.remove(place);
                round.notes.push(format!("{column} are left out: {why}"));
            }
            fault => return Err(fault),
        }
        Ok(())
    }

    async fn measure_strings(
        &mut self,
        keys: &mut [Observation],
        connection: &mut PacedConnection,
    ) -> Result<(), Interrupt> {
        let strings: Vec<&mut Observation> =
            keys.iter_mut().filter(|key| key.key_type == "string").collect();
        let ask = |slice: &mut Slice, string: &&mut Observation| {
            slice.push([b"STRLEN", &string.key[..]]);
        };
        let replies = connection.read_each(&strings, &mut self.length_sizer, ask).await?;
        for (string, reply) in strings.into_iter().zip(replies) {
            match reply {
                Ok(Value::Int(length)) => string.length = Some(length as u64),
                Err(fault @ (Fault::Forbidden(_) | Fault::UnknownCommand(_))) => {
                    return Err(fault.into());
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Any sign that the key has gone counts, so that one that vanishes midway is not half observed.
fn answer(key: &Key, replies: Vec<(Question, Reply)>) -> Answer {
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
            (_, Ok(_)) => {
                return Answer::Unseen(question, Fault::unexpected("a question about a key"));
            }
        }
    }
    Answer::Seen(seen)
}

#[async_trait]
impl Operation for Sample {
    fn preferred_batch(&self, connection: &PacedConnection) -> Option<usize> {
        Some(connection.fit(&self.sizer))
    }

    async fn preview(
        &mut self,
        items: &[Item],
        connection: &mut PacedConnection,
        round: &mut Round,
    ) -> Result<Vec<Outcome>, Interrupt> {
        let mut outcomes = vec![Outcome::Taken; items.len()];
        let mut observations = Vec::new();
        let mut waiting: Vec<usize> = (0..items.len()).collect();
        while !waiting.is_empty() {
            let batch =
                waiting.split_off(waiting.len().saturating_sub(connection.fit(&self.sizer)));
            let keys: Vec<&Key> = batch.iter().map(|index| &items[*index].key).collect();
            for (index, answer) in batch.into_iter().zip(self.ask(&keys, connection).await?) {
                match answer {
                    Answer::Seen(seen) => observations.push(seen),
                    Answer::Missing => outcomes[index] = Outcome::Missing,
                    Answer::Unseen(_, Fault::Moved) => outcomes[index] = Outcome::Moved,
                    Answer::Unseen(_, Fault::KeyForbidden(why)) => {
                        outcomes[index] = Outcome::Refused(why.into());
                    }
                    Answer::Unseen(question, fault) => {
                        self.adapt(question, fault, round)?;
                        waiting.push(index);
                    }
                }
            }
        }
        if self.wants_length {
            self.measure_strings(&mut observations, connection).await?;
        }
        round.observations.append(&mut observations);
        Ok(outcomes)
    }
}
