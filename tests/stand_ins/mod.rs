//! What cannot be had on one machine: a long round trip, a reply that no server gives, and managed
//! services.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use redis::Value;
use slacktide::resp::ReplyFramer;
use slacktide::upstream::{Slots, pack};

fn listen(
    serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<String> {
    let (listener, serve) = (TcpListener::bind("127.0.0.1:0")?, Arc::new(serve));
    let address = listener.local_addr()?.to_string();
    thread::Builder::new().name("stand-in".into()).spawn(move || {
        for client in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || client.set_nodelay(true).and_then(|()| serve(client)));
        }
    })?;
    Ok(address)
}

/// Relays to `server`, holding each reply back for `round_trip`. Gives its own address.
pub fn delayed(server: String, round_trip: Duration) -> io::Result<String> {
    delayed_after(server, "", round_trip)
}

/// As `delayed`, but only for the replies to a pipeline that has `word` in it.
pub fn delayed_after(server: String, word: &'static str, delay: Duration) -> io::Result<String> {
    listen(move |client| {
        let (has_word, is_answered) = (AtomicBool::new(false), AtomicBool::new(false));
        let server = TcpStream::connect(&server)?;
        server.set_nodelay(true)?;
        let (hold, held) = mpsc::channel::<(Instant, Vec<u8>)>();
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(length @ 1..) = (&client).read(&mut buffer) {
                    let bytes = &buffer[..length];
                    let had_word = !is_answered.swap(false, SeqCst) && has_word.load(SeqCst);
                    let is_found = memchr::memmem::find(bytes, word.as_bytes()).is_some();
                    has_word.store(had_word || is_found, SeqCst);
                    if (&server).write_all(bytes).is_err() {
                        break;
                    }
                }
                server.shutdown(Shutdown::Both)
            });
            scope.spawn(|| {
                let sent = held.into_iter().try_for_each(|(due, bytes)| {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    (&client).write_all(&bytes)
                });
                client.shutdown(Shutdown::Both).and(sent)
            });
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = (&server).read(&mut buffer) {
                is_answered.store(true, SeqCst);
                let wait = if has_word.load(SeqCst) { delay } else { Duration::ZERO };
                hold.send((Instant::now() + wait, buffer[..length].to_vec())).ok();
            }
            drop(hold);
        });
        Ok(())
    })
}

/// Relays to `server`, but itself answers `request` with a `reply` that no server would give.
pub fn canned(server: String, request: &'static str, reply: String) -> io::Result<String> {
    listen(move |client| {
        let server = TcpStream::connect(&server)?;
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &server, &mut &client));
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = (&client).read(&mut buffer) {
                match &buffer[..length] {
                    bytes if bytes == request.as_bytes() => {
                        (&client).write_all(reply.as_bytes())?
                    }
                    bytes => (&server).write_all(bytes)?,
                }
            }
            server.shutdown(Shutdown::Both)
        })
    })
}

/// A client's own connection to the server behind a stand-in.
pub struct Behind {
    stream: TcpStream,
}

impl Behind {
    /// Gives the server's reply as bytes.
    pub fn ask(&mut self, words: &[Vec<u8>]) -> io::Result<Vec<u8>> {
        let mut packed = Vec::new();
        pack(&mut packed, words.iter().map(Vec::as_slice));
        self.stream.write_all(&packed)?;
        Ok(read_replies(&mut self.stream, 1)?.remove(0))
    }

    /// As `ask`, for a reply that is text, less the lines that start with one of `hidden`.
    pub fn ask_without(&mut self, words: &[Vec<u8>], hidden: &[&str]) -> io::Result<Vec<u8>> {
        let is_shown = |line: &&str| !hidden.iter().any(|start| line.starts_with(start));
        self.ask_edited(words, |text| text.split_inclusive('\n').filter(is_shown).collect())
    }

    /// As `ask`, with `edit` applied to a reply that is text.
    pub fn ask_edited(
        &mut self,
        words: &[Vec<u8>],
        edit: impl FnOnce(&str) -> String,
    ) -> io::Result<Vec<u8>> {
        let reply = self.ask(words)?;
        let Ok(Value::BulkString(text)) = redis::parse_redis_value(&reply) else {
            return Ok(reply);
        };
        Ok(bulk(&edit(&String::from_utf8_lossy(&text))))
    }
}

/// Has `answer` reply to each request. `server` names the server for each new connection.
pub fn answering(
    server: impl Fn() -> String + Send + Sync + 'static,
    answer: impl Fn(&[Vec<u8>], &mut Behind) -> io::Result<Vec<u8>> + Send + Sync + 'static,
) -> io::Result<String> {
    streaming(server, move |words, behind, mut client| client.write_all(&answer(words, behind)?))
}

/// As `answering`, where `answer` writes to the client itself.
pub fn streaming(
    server: impl Fn() -> String + Send + Sync + 'static,
    answer: impl Fn(&[Vec<u8>], &mut Behind, &TcpStream) -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<String> {
    listen(move |client| {
        let mut behind = Behind { stream: TcpStream::connect(server())? };
        behind.stream.set_nodelay(true)?;
        let (mut parser, mut requests) = (redis::Parser::new(), &client);
        while let Ok(Ok(words)) =
            parser.parse_value(&mut requests).map(redis::from_redis_value::<Vec<Vec<u8>>>)
        {
            answer(&words, &mut behind, &client)?;
        }
        Ok(())
    })
}

fn read_replies(server: &mut TcpStream, count: usize) -> io::Result<Vec<Vec<u8>>> {
    let (mut framer, mut replies, mut buffer) =
        (ReplyFramer::default(), vec![Vec::new()], [0; 1 << 15]);
    while replies.len() <= count {
        let length = Some(server.read(&mut buffer)?)
            .filter(|length| *length > 0)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let (before, is_whole) =
                (rest, framer.next(&mut rest).is_ok_and(|frame| frame.is_some()));
            replies.last_mut().unwrap().extend(&before[..before.len() - rest.len()]);
            replies.extend(is_whole.then(Vec::new));
        }
    }
    Ok(replies)
}

/// Looks like GeminiDB: one address, `INFO ROUTE`, `SCAN ... PARTITION i` with large cursors that
/// suit only their partition, and CROSSSLOT if `is_strict`. Partition `i` is db `i` of `server`, and
/// a key's partition is its slot modulo `partitions`.
pub fn partitioned(server: String, partitions: usize, is_strict: bool) -> io::Result<String> {
    listen(move |client| {
        let mut router = Router { server: TcpStream::connect(&server)?, partitions, is_strict };
        router.server.set_nodelay(true)?;
        let (mut parser, mut requests) = (redis::Parser::new(), &client);
        while let Ok(words) =
            parser.parse_value(&mut requests).map(redis::from_redis_value::<Vec<Vec<u8>>>)
        {
            (&client).write_all(&router.answer(words.map_err(io::Error::other)?)?)?;
        }
        Ok(())
    })
}

pub fn partition_of(key: &[u8], partitions: usize) -> usize {
    usize::from(Slots::of_key(key)) % partitions
}

struct Router {
    server: TcpStream,
    partitions: usize,
    is_strict: bool,
}

const CURSOR_BASE: u64 = 1 << 50;

fn bulk(text: &str) -> Vec<u8> {
    format!("${}\r\n{text}\r\n", text.len()).into()
}

impl Router {
    /// Sends each command to its partition in one write, and gives their replies as bytes.
    fn send(&mut self, commands: &[(usize, Vec<&[u8]>)]) -> io::Result<Vec<Vec<u8>>> {
        let mut packed = Vec::new();
        for (partition, words) in commands {
            pack(&mut packed, [b"SELECT", partition.to_string().as_bytes()]);
            pack(&mut packed, words.iter().copied());
        }
        self.server.write_all(&packed)?;
        let replies = read_replies(&mut self.server, 2 * commands.len())?;
        Ok(replies.into_iter().skip(1).step_by(2).collect())
    }

    fn sum(&mut self, commands: &[(usize, Vec<&[u8]>)]) -> io::Result<Vec<u8>> {
        let number = |reply: Vec<u8>| {
            if let Ok(Value::Int(number)) = redis::parse_redis_value(&reply) { number } else { 0 }
        };
        Ok(format!(":{}\r\n", self.send(commands)?.into_iter().map(number).sum::<i64>()).into())
    }

    fn answer(&mut self, words: Vec<Vec<u8>>) -> io::Result<Vec<u8>> {
        let words: Vec<&[u8]> = words.iter().map(Vec::as_slice).collect();
        let number = |word: &[u8]| String::from_utf8_lossy(word).parse::<u64>().unwrap_or(0);
        let keys = match words[..] {
            [b"INFO", b"route"] => {
                let ids: String =
                    (0..self.partitions).map(|index| format!("  {index:016x}\r\n")).collect();
                return Ok(bulk(&format!("# Route\r\nserver: 127.0.0.1:1\r\n{ids}")));
            }
            [b"DBSIZE"] => {
                return self.sum(
                    &(0..self.partitions).map(|index| (index, words.clone())).collect::<Vec<_>>(),
                );
            }
            [b"SCAN", cursor, ref options @ .., b"PARTITION", partition] => {
                return self.scan(number(cursor), options, number(partition));
            }
            [b"SCAN" | b"RANDOMKEY", ..] => {
                return Ok(b"-ERR unknown command without a partition\r\n".into());
            }
            [b"UNLINK" | b"EXISTS" | b"TYPE" | b"PTTL", ref keys @ ..] => keys,
            [b"MEMORY" | b"OBJECT", _, _, ..] => &words[2..3],
            [b"EVAL" | b"EVALSHA", _, count, ref rest @ ..] => &rest[..number(count) as usize],
            _ => &[],
        };
        if keys.iter().all(|key| Slots::of_key(key) == Slots::of_key(keys[0])) {
            let partition = keys.first().map_or(0, |key| partition_of(key, self.partitions));
            Ok(self.send(&[(partition, words)])?.remove(0))
        } else if self.is_strict || words[0] != b"UNLINK" {
            Ok(b"-CROSSSLOT Keys in request don't hash to the same slot\r\n".into())
        } else {
            let mut commands: Vec<_> =
                (0..self.partitions).map(|index| (index, vec![words[0]])).collect();
            keys.iter().for_each(|key| commands[partition_of(key, self.partitions)].1.push(key));
            commands.retain(|(_, words)| words.len() > 1);
            self.sum(&commands)
        }
    }

    fn scan(&mut self, cursor: u64, options: &[&[u8]], partition: u64) -> io::Result<Vec<u8>> {
        let mark = CURSOR_BASE + (partition << 32);
        if cursor != 0 && cursor >> 32 != mark >> 32 {
            return Ok(b"-ERR the cursor is not this partition's\r\n".into());
        }
        let inner = (cursor as u32).to_string();
        let reply = self
            .send(&[(partition as usize, [&[b"SCAN", inner.as_bytes()], options].concat())])?
            .remove(0);
        let [_, _, next, keys] = reply.splitn(4, |byte| *byte == b'\n').collect::<Vec<_>>()[..]
        else {
            return Ok(reply);
        };
        let next: u64 = String::from_utf8_lossy(next).trim().parse().map_err(io::Error::other)?;
        Ok([b"*2\r\n", &bulk(&if next == 0 { 0 } else { mark + next }.to_string())[..], keys]
            .concat())
    }
}

/// Spreads `PREFIX0` onwards over the dbs of `server`, as `partitioned` expects them.
pub fn fill_partitions(
    server: &slacktide::demo::Server,
    partitions: usize,
    prefix: &str,
    count: u64,
) -> anyhow::Result<()> {
    let mut pairs = vec![Vec::new(); partitions];
    for key in (0..count).map(|number| format!("{prefix}{number}")) {
        pairs[partition_of(key.as_bytes(), partitions)].push((key, "v"));
    }
    let mut connection = server.connect()?;
    for (db, pairs) in pairs.iter().enumerate().filter(|(_, pairs)| !pairs.is_empty()) {
        redis::pipe().cmd("SELECT").arg(db).cmd("MSET").arg(pairs).exec(&mut connection)?;
    }
    Ok(())
}
