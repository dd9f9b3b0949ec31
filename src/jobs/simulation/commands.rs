//! The commands of a model server. Its scripts are the product's own, run by a real Lua 5.1.

use std::cell::RefCell;
use std::collections::HashMap;

use mlua::{Function, Lua, Variadic};
use redis::Value;

use super::deployment::{Deployment, Node, Shard, memory_of};
use super::table::{Scan, Stored};
use crate::backup::Dump;
use crate::keys::{Glob, Key, Name};
use crate::upstream::{Fault, Reply};

/// The model's servers take it to be this time, in Unix milliseconds, throughout.
pub const NOW: u64 = 1_800_000_000_000;
/// The RDB version and the checksum that end a payload.
const PAYLOAD_END: [u8; 10] = [9, 0, 0, 0, 0, 0, 0, 0, 0, 0];

thread_local! {
    static LUA: Lua = Lua::new();
    /// By their SHA-1.
    static SCRIPTS: RefCell<HashMap<String, Function>> = RefCell::default();
}

/// One key that a job has changed.
#[derive(Debug, Clone)]
pub struct Change {
    pub key: Key,
    pub before: Option<Stored>,
    pub after: Option<Stored>,
}

pub struct Execution<'a> {
    pub deployment: &'a mut Deployment,
    pub node: Node,
    pub changes: Vec<Change>,
}

fn bulk(bytes: impl Into<Vec<u8>>) -> Value {
    Value::BulkString(bytes.into())
}

fn number(word: &[u8]) -> u64 {
    str::from_utf8(word).unwrap().parse().unwrap()
}

fn type_name(stored: &Stored) -> &'static str {
    if stored.is_hash { "hash" } else { "string" }
}

impl Execution<'_> {
    fn shard(&mut self) -> &mut Shard {
        &mut self.deployment.shards[self.node.shard]
    }

    fn is_primary(&self) -> bool {
        self.node == self.deployment.primary(self.node.shard)
    }

    fn get(&mut self, key: &Key) -> Result<Option<Stored>, Fault> {
        self.deployment.route(self.node, std::slice::from_ref(key))?;
        Ok(self.shard().table.get(key).cloned())
    }

    fn write(&mut self, key: &Key, after: Option<Stored>) -> Result<(), Fault> {
        if !self.is_primary() {
            return Err(Fault::from_reply("READONLY", "it is a replica"));
        }
        let before = self.shard().table.get(key).cloned();
        self.shard().write(key, after.clone(), true);
        self.changes.push(Change { key: key.clone(), before, after });
        Ok(())
    }

    pub fn run(&mut self, words: &[Key]) -> Reply {
        let text: Vec<&str> =
            words.iter().take(2).map(|it| str::from_utf8(it).unwrap_or("")).collect();
        Ok(match (&text[..], &words[1..]) {
            (["INFO", section], _) => bulk(self.info(section)),
            (["CLUSTER", "NODES"], _) => bulk(self.deployment.cluster_nodes(self.node)),
            (["DBSIZE"], _) => Value::Int(self.shard().table.len() as i64),
            (["TIME"], _) => Value::Array(vec![bulk((NOW / 1000).to_string()), bulk("0")]),
            (["SCAN", _], [cursor, options @ ..]) => self.scan(number(cursor), options),
            (["EVAL" | "EVALSHA", _], [script, keys, rest @ ..]) => {
                let (keys, arguments) = rest.split_at(number(keys) as usize);
                return self.evaluate(text[0] == "EVAL", script, keys, arguments);
            }
            (["UNLINK", _], keys) => {
                self.deployment.route(self.node, keys)?;
                let before = self.changes.len();
                for key in keys {
                    if self.shard().table.get(key).is_some() {
                        self.write(key, None)?;
                    }
                }
                Value::Int((self.changes.len() - before) as i64)
            }
            (["PEXPIRE", _], [key, ttl]) => {
                let expires_at = Some(NOW + number(ttl));
                let Some(stored) = self.get(key)? else { return Ok(Value::Int(0)) };
                self.write(key, Some(Stored { expires_at, ..stored }))?;
                Value::Int(1)
            }
            (["RESTORE", _], [key, expiry, payload, options @ ..]) => {
                let exists = self.get(key)?.is_some();
                if exists && !options.contains(&b"REPLACE".into()) {
                    return Err(Fault::KeyExists);
                }
                self.write(key, Some(undump(payload, number(expiry))?))?;
                Value::Okay
            }
            (["MGET", _], keys) => {
                let string = |key| self.get(key).map(|it| it.filter(|stored| !stored.is_hash));
                let values: Vec<_> = keys.iter().map(string).collect::<Result<_, _>>()?;
                Value::Array(
                    values
                        .into_iter()
                        .map(|it| it.map_or(Value::Nil, |it| bulk(it.bytes)))
                        .collect(),
                )
            }
            (["MEMORY", "USAGE"], [_, key, ..]) => {
                self.get(key)?.map_or(Value::Nil, |it| Value::Int(memory_of(key, &it) as i64))
            }
            ([command, _], [key]) if words[0] != b"MEMORY" => return read(command, self.get(key)?),
            _ => return Err(Fault::UnknownCommand(format!("ERR unknown command {text:?}"))),
        })
    }

    fn info(&mut self, section: &str) -> String {
        let is_primary = self.is_primary();
        let replica = Node { side: self.node.side ^ 1, ..self.node }.endpoint().to_string();
        let Deployment { scan, is_cluster, has_replicas, maxmemory, .. } = *self.deployment;
        let shard = self.shard();
        match section {
            "server" if scan == Scan::Skipping => "kvrocks_version:2.14.0".into(),
            "server" => {
                shard.revived_unseen.clear();
                let version = if scan == Scan::BySlot { "8.0.0" } else { "7.0.0" };
                // Its mode is the same in a cluster, as some services have it.
                let rest = "redis_mode:standalone\nmultiplexing_api:model";
                format!("run_id:{}\nredis_version:{version}\n{rest}", shard.run_id)
            }
            "cluster" => format!("cluster_enabled:{}", u8::from(is_cluster)),
            "replication" if !is_primary => "role:slave".into(),
            "replication" => {
                let link = format!("port={},state=online", replica.trim_start_matches("model:"));
                let link = format!("slave0:ip=model,{link},offset={}", shard.acknowledged());
                let link = if has_replicas { &link } else { "" };
                format!("role:master\nmaster_repl_offset:{}\n{link}", shard.offset)
            }
            "memory" => format!(
                "used_memory:{}\nmaxmemory:{}\nmaxmemory_policy:allkeys-lru",
                shard.used_memory(),
                maxmemory.unwrap_or(0)
            ),
            _ => String::new(),
        }
    }

    fn scan(&mut self, cursor: u64, options: &[Key]) -> Value {
        let option =
            |name: &str| options.chunks(2).find(|it| it[0] == name.as_bytes()).map(|it| &it[1]);
        let table = &mut self.shard().table;
        let (cursor, mut keys) = table.scan(cursor, number(option("COUNT").unwrap()) as usize);
        if let Some(pattern) = option("MATCH") {
            let glob = Glob::try_from(Name(pattern.clone()));
            keys.retain(|key| glob.as_ref().is_ok_and(|glob| glob.matches(key)));
        }
        if let Some(wanted) = option("TYPE") {
            keys.retain(|key| type_name(table.get(key).unwrap()).as_bytes() == wanted);
        }
        let keys = Value::Array(keys.into_iter().map(bulk).collect());
        Value::Array(vec![bulk(cursor.to_string()), keys])
    }

    fn evaluate(
        &mut self,
        is_source: bool,
        script: &Key,
        keys: &[Key],
        arguments: &[Key],
    ) -> Reply {
        self.deployment.route(self.node, keys)?;
        let text = str::from_utf8(script).unwrap();
        let hash =
            if is_source { redis::Script::new(text).get_hash().into() } else { text.to_owned() };
        if is_source {
            self.shard().scripts.insert(hash.clone());
        } else if !self.shard().scripts.contains(&hash) {
            return Err(Fault::NoScript);
        }
        let result = LUA.with(|lua| {
            let compile = || lua.load(text).into_function().unwrap();
            let function =
                SCRIPTS.with_borrow_mut(|all| all.entry(hash).or_insert_with(compile).clone());
            for (name, words) in [("KEYS", keys), ("ARGV", arguments)] {
                let words = words.iter().map(|word| lua.create_string(word).unwrap());
                lua.globals().set(name, lua.create_sequence_from(words)?)?;
            }
            lua.scope(|scope| {
                let call = scope.create_function_mut(|lua, words: Variadic<mlua::BString>| {
                    let words: Vec<Key> = words.iter().map(|word| word.to_vec()).collect();
                    to_lua(lua, self.run(&words))
                })?;
                lua.globals().set("redis", lua.create_table_from([("pcall", call)])?)?;
                function.call(()).map(from_lua)
            })
        });
        result.unwrap()
    }
}

fn read(command: &str, stored: Option<Stored>) -> Reply {
    Ok(match (command, stored) {
        ("EXISTS", stored) => Value::Int(stored.is_some().into()),
        ("TYPE", stored) => Value::SimpleString(stored.as_ref().map_or("none", type_name).into()),
        ("PTTL" | "PEXPIRETIME", None) => Value::Int(-2),
        ("PTTL", Some(it)) => Value::Int(it.expires_at.map_or(-1, |at| (at - NOW) as i64)),
        ("PEXPIRETIME", Some(it)) => Value::Int(it.expires_at.map_or(-1, |at| at as i64)),
        ("STRLEN", Some(it)) if it.is_hash => return Err(Fault::WrongType),
        ("STRLEN", stored) => Value::Int(stored.map_or(0, |it| it.bytes.len() as i64)),
        ("DUMP", None) => Value::Nil,
        ("DUMP", Some(it)) => {
            bulk([&[if it.is_hash { 4 } else { 0 }][..], &it.bytes, &PAYLOAD_END].concat())
        }
        _ => return Err(Fault::UnknownCommand(format!("ERR unknown command {command}"))),
    })
}

pub fn undump(payload: &[u8], expiry: u64) -> Result<Stored, Fault> {
    let expires_at = Some(expiry).filter(|at| *at > 0);
    let dump = Dump { payload: payload.into(), expires_at, memory: None };
    match (dump.plain(), payload.strip_suffix(&PAYLOAD_END)) {
        (Some(value), _) => Ok(Stored { is_hash: false, bytes: value.into(), expires_at }),
        (_, Some([kind, bytes @ ..])) => {
            Ok(Stored { is_hash: *kind == 4, bytes: bytes.into(), expires_at })
        }
        _ => Err(Fault::BadPayload("ERR DUMP payload version or checksum are wrong".into())),
    }
}

fn to_lua(lua: &Lua, reply: Reply) -> mlua::Result<mlua::Value> {
    let table =
        |field, text: String| lua.create_table_from([(field, text)]).map(mlua::Value::Table);
    match reply {
        Ok(Value::Nil) => Ok(mlua::Value::Boolean(false)),
        Ok(Value::Int(number)) => Ok(mlua::Value::Number(number as f64)),
        Ok(Value::BulkString(bytes)) => lua.create_string(bytes).map(mlua::Value::String),
        Ok(Value::SimpleString(text)) => table("ok", text),
        Ok(Value::Array(values)) => {
            let values = values.into_iter().map(|value| to_lua(lua, Ok(value)).unwrap());
            lua.create_sequence_from(values).map(mlua::Value::Table)
        }
        Ok(other) => panic!("no script gets {other:?}"),
        Err(fault) => table("err", fault.to_string()),
    }
}

fn from_lua(value: mlua::Value) -> Reply {
    Ok(match value {
        mlua::Value::String(bytes) => bulk(&*bytes.as_bytes()),
        mlua::Value::Integer(number) => Value::Int(number),
        mlua::Value::Number(number) => Value::Int(number as i64),
        mlua::Value::Table(table) => {
            if let Some(error) = table.get::<Option<String>>("err").unwrap() {
                let (code, details) = error.split_once(' ').unwrap();
                return Err(Fault::from_reply(code, details));
            }
            let values = table.sequence_values().map(|value| from_lua(value.unwrap()));
            Value::Array(values.collect::<Result<_, _>>()?)
        }
        _ => Value::Nil,
    })
}
