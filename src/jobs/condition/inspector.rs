//! Checks conditions with plain read commands, which a login that may only read can send.

use redis::Value;

use super::definition::{Conditions, FIELD_COUNTS, Fact, FieldReading, FieldTtls};
use crate::control::Sizer;
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::paced::{LARGEST_BATCH, PacedConnection, Slice};
use crate::jobs::round::{Item, Outcome};
use crate::keys::KeyType;
use crate::upstream::{Fault, Reply};

/// A fact's number, or what becomes of a key that has none.
type Reading = Result<i64, Outcome>;

pub struct Inspector {
    conditions: Conditions,
    /// For each command, by its name.
    sizers: Vec<(&'static str, Sizer)>,
}

impl Inspector {
    pub fn new(conditions: Conditions) -> Self {
        Self { conditions, sizers: Vec::new() }
    }

    /// How many keys it would like to be given at once.
    pub fn preferred_batch(&self, connection: &PacedConnection) -> usize {
        self.sizers.first().map_or(1, |(_, sizer)| connection.fit(sizer))
    }

    /// Each condition is asked only of the keys that have passed those before it.
    pub async fn judge(
        &mut self,
        items: &[Item],
        connection: &mut PacedConnection,
    ) -> Result<Vec<Outcome>, Interrupt> {
        let mut outcomes = vec![Outcome::Taken; items.len()];
        let conditions = self.conditions.at(connection.pace.clock.now());
        for on_one_fact in conditions.chunk_by(|one, next| one.fact == next.fact) {
            let left: Vec<usize> =
                (0..items.len()).filter(|index| outcomes[*index] == Outcome::Taken).collect();
            let keys: Vec<&[u8]> = left.iter().map(|index| &items[*index].key[..]).collect();
            let readings = match on_one_fact[0].fact {
                Fact::Fields => self.read_fields(&keys, connection).await?,
                fact => self.read(fact, &keys, connection).await?,
            };
            for (index, reading) in left.into_iter().zip(readings) {
                outcomes[index] = match reading {
                    Ok(number) => on_one_fact
                        .iter()
                        .map(|condition| condition.judge(number))
                        .find(|outcome| *outcome != Outcome::Taken)
                        .unwrap_or(Outcome::Taken),
                    Err(outcome) => outcome,
                };
            }
        }
        Ok(outcomes)
    }

    fn sizer(&mut self, command: &'static str) -> &mut Sizer {
        let found = self.sizers.iter().position(|(name, _)| *name == command);
        let place = found.unwrap_or(self.sizers.len());
        if found.is_none() {
            self.sizers.push((command, Sizer::up_to(LARGEST_BATCH)));
        }
        &mut self.sizers[place].1
    }

    async fn read(
        &mut self,
        fact: Fact,
        keys: &[&[u8]],
        connection: &mut PacedConnection,
    ) -> Result<Vec<Reading>, Interrupt> {
        let (command, after_key) = match fact {
            Fact::Exists => ("EXISTS", Vec::new()),
            Fact::Ttl => ("PTTL", Vec::new()),
            Fact::IsType(_) | Fact::Fields => ("TYPE", Vec::new()),
            Fact::IdleSeconds => ("OBJECT IDLETIME", Vec::new()),
            Fact::Owners => ("OBJECT REFCOUNT", Vec::new()),
            Fact::Memory { samples } => {
                ("MEMORY USAGE", vec!["SAMPLES".to_owned(), samples.to_string()])
            }
        };
        let before_key: Vec<&[u8]> = command.split(' ').map(str::as_bytes).collect();
        let ask = |slice: &mut Slice, key: &&[u8]| {
            let after_key = after_key.iter().map(String::as_bytes);
            slice.push(before_key.iter().copied().chain([*key]).chain(after_key));
        };
        let replies = connection.read_each(keys, self.sizer(command), ask).await?;
        let reading = |reply| {
            Ok(match (value_of(reply, command)?, fact) {
                (Err(outcome), _) => Err(outcome),
                (Ok(Value::Int(0)), Fact::Exists) | (Ok(Value::Int(-2)), Fact::Ttl) => {
                    Err(Outcome::Missing)
                }
                (Ok(Value::Int(number)), _) => Ok(number),
                (Ok(Value::SimpleString(name)), _) if name == "none" => Err(Outcome::Missing),
                (Ok(Value::SimpleString(name)), Fact::IsType(wanted)) => {
                    Ok(name.eq_ignore_ascii_case(wanted.name()).into())
                }
                _ => return Err(Fault::unexpected(command).into()),
            })
        };
        replies.into_iter().map(reading).collect()
    }

    async fn read_fields(
        &mut self,
        keys: &[&[u8]],
        connection: &mut PacedConnection,
    ) -> Result<Vec<Reading>, Interrupt> {
        const LASTS: Reading = Ok(FieldReading::Lasts as i64);
        const CANNOT_TELL: Reading = Ok(FieldReading::CannotTell as i64);
        if keys.is_empty() || self.has_no_field_ttls(connection).await? {
            return Ok(vec![LASTS; keys.len()]);
        }
        let are_hashes = self.read(Fact::IsType(KeyType::Hash), keys, connection).await?;
        let first_reading = |is_hash: Reading| if is_hash? == 1 { CANNOT_TELL } else { LASTS };
        let mut readings: Vec<Reading> = are_hashes.into_iter().map(first_reading).collect();
        for (count, label) in FIELD_COUNTS.into_iter().zip(["few fields", "many fields"]) {
            let open = (0..keys.len()).filter(|index| readings[*index] == CANNOT_TELL);
            let open: Vec<usize> = open.collect();
            // A few hashes at a time, since their fields are held in memory.
            for indexes in open.chunks(LARGEST_BATCH.div_ceil(count)) {
                let hashes: Vec<&[u8]> = indexes.iter().map(|index| keys[*index]).collect();
                let found = read_field_ttls(&hashes, count, self.sizer(label), connection).await?;
                for (index, reading) in indexes.iter().zip(found) {
                    readings[*index] = reading;
                }
            }
        }
        Ok(readings)
    }

    async fn has_no_field_ttls(&self, connection: &mut PacedConnection) -> Result<bool, Fault> {
        if self.conditions.field_ttls != FieldTtls::Counted {
            return Ok(false);
        }
        let keyspace = connection.unpaced.info(&["keyspace"]).await?;
        Ok(keyspace.hashes_with_field_ttls(self.conditions.db) == Some(0))
    }
}

/// Looks at up to `count` fields of each hash.
async fn read_field_ttls(
    hashes: &[&[u8]],
    count: usize,
    sizer: &mut Sizer,
    connection: &mut PacedConnection,
) -> Result<Vec<Reading>, Interrupt> {
    let count_text = count.to_string();
    let ask = |slice: &mut Slice, key: &&[u8]| {
        slice.push([b"HRANDFIELD", *key, count_text.as_bytes()]);
    };
    let mut readings = Vec::new();
    let mut questions = Vec::new();
    for (key, reply) in hashes.iter().zip(connection.read_each(hashes, sizer, ask).await?) {
        let fields = value_of(reply, "HRANDFIELD")?.map(redis::from_redis_value::<Vec<Vec<u8>>>);
        readings.push(match fields {
            Ok(Ok(fields)) if !fields.is_empty() => {
                questions.push((readings.len(), *key, fields));
                Ok(FieldReading::CannotTell as i64)
            }
            Ok(_) => Err(Outcome::Missing),
            Err(outcome) => Err(outcome),
        });
    }
    let ask = |slice: &mut Slice, (_, key, fields): &(usize, &[u8], Vec<Vec<u8>>)| {
        let number = fields.len().to_string();
        let start = [b"HPTTL", *key, b"FIELDS", number.as_bytes()];
        slice.push(start.into_iter().chain(fields.iter().map(Vec::as_slice)));
    };
    let replies = connection.read_each(&questions, sizer, ask).await?;
    for ((index, _, fields), reply) in questions.into_iter().zip(replies) {
        readings[index] = value_of(reply, "HPTTL")?.map(|ttls| {
            let reading = if ttls.as_sequence().is_some_and(|all| all.contains(&Value::Int(-1))) {
                FieldReading::Lasts
            } else if fields.len() < count {
                FieldReading::Expires
            } else {
                FieldReading::CannotTell
            };
            reading as i64
        });
    }
    Ok(readings)
}

/// Tells what concerns one key from what stops the job.
fn value_of(reply: Reply, command: &str) -> Result<Result<Value, Outcome>, Interrupt> {
    match reply {
        Ok(Value::Nil) | Err(Fault::WrongType) => Ok(Err(Outcome::Missing)),
        Ok(value) => Ok(Ok(value)),
        Err(Fault::Moved) => Ok(Err(Outcome::Moved)),
        Err(Fault::KeyForbidden(why)) => Ok(Err(Outcome::Refused(why.into()))),
        Err(Fault::Forbidden(why) | Fault::UnknownCommand(why)) => Err(Failure::Unsupported(
            format!("this job needs {command}, which the server forbids: {why}"),
        )
        .into()),
        Err(Fault::Other(why)) => Err(Failure::Unsupported(format!(
            "this job needs {command}, which the server refuses: {why}"
        ))
        .into()),
        Err(fault) => Err(fault.into()),
    }
}
