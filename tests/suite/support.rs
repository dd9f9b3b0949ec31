//! A server, a state directory and the binary.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use redis::FromRedisValue;
use serde_json::Value;
use slacktide::demo::{Process, Server, Sidecar, await_condition};
use slacktide::upstream::Info;
use tempfile::TempDir;

/// Tests share a busy machine, and must not be held by its noise.
pub const LAX: &str = "2s";

pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    await_condition(what, || Ok(is_so().then_some(()))).unwrap();
}

pub fn words(text: &str) -> Vec<String> {
    shlex::split(text).unwrap()
}

pub fn try_call<T: FromRedisValue>(
    connection: &mut redis::Connection,
    text: &str,
) -> redis::RedisResult<T> {
    redis::Cmd::new().arg(words(text)).query(connection)
}

pub fn connect(url: &str) -> redis::Connection {
    redis::Client::open(url).unwrap().get_connection().unwrap()
}

pub trait Ask {
    fn call<T: FromRedisValue>(&self, text: &str) -> T;

    fn run(&self, text: &str) {
        self.call::<redis::Value>(text);
    }

    fn size(&self) -> u64 {
        self.call("DBSIZE")
    }

    fn info(&self, section: &str) -> Info {
        self.call::<String>(&format!("INFO {section}")).into()
    }

    /// Runs the Lua `body` for each `i` below `count`.
    fn for_each(&self, count: u64, body: &str) {
        self.run(&format!("EVAL \"for i = 0, {count} - 1 do {body} end\" 0"));
    }

    /// Makes a lone cluster node a whole cluster.
    fn serve_all_slots(&self) {
        let slots: Vec<String> = (0..16384).map(|slot| slot.to_string()).collect();
        self.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        eventually("the cluster", || {
            self.call::<String>("CLUSTER INFO").contains("cluster_state:ok")
        });
    }

    fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.call("KEYS *");
        keys.sort();
        keys
    }
}

impl Ask for Server {
    fn call<T: FromRedisValue>(&self, text: &str) -> T {
        try_call(&mut self.connect().unwrap(), text)
            .unwrap_or_else(|error| panic!("{text}: {error}"))
    }
}

/// A server on which DEBUG works. Before 7.0 it always does, and the setting is unknown.
pub fn server(config: &str) -> Server {
    let config = format!("repl-diskless-sync-delay 0\n{config}");
    Server::start(&format!("enable-debug-command yes\n{config}"))
        .or_else(|_| Server::start(&config))
        .unwrap()
}

pub fn replica_of(primary: &Server, config: &str) -> Server {
    let replica = server(&format!("replicaof 127.0.0.1 {}\n{config}", primary.port));
    await_in_sync(primary, &replica);
    replica
}

pub fn await_in_sync(primary: &Server, replica: &Server) {
    let port = replica.port.to_string();
    eventually("a replica to catch up", || {
        let info = primary.info("replication");
        let head = info.text("master_repl_offset").unwrap();
        info.numbered("slave").any(|(_, it)| {
            it.is("port", &port) && it.is("state", "online") && it.is("offset", head)
        }) && replica.info("replication").is("master_link_status", "up")
    });
}

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "stdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let said = format!("{}{}", self.stdout, self.stderr);
        assert!(said.contains(text), "{text:?} is not in: {said}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|_| panic!("no JSON: {}{}", self.stdout, self.stderr))
    }
}

/// A command that runs in the background.
pub struct Running {
    pub process: Process,
    output: TempDir,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = tempfile::tempdir().unwrap();
        let file = |name| std::fs::File::create(output.path().join(name)).unwrap();
        Self {
            process: Process::spawn(command.stdout(file("out")).stderr(file("err"))).unwrap(),
            output,
        }
    }

    pub fn stderr(&self) -> String {
        std::fs::read_to_string(self.output.path().join("err")).unwrap()
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let status =
            self.process.await_exit().unwrap_or_else(|error| panic!("{error}: {}", self.stderr()));
        let stdout = std::fs::read_to_string(self.output.path().join("out")).unwrap();
        Outcome { status: status.code().unwrap_or(-1), stdout, stderr: self.stderr() }
    }
}

/// A state directory, in which commands also run.
pub struct Home(TempDir);

impl Home {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.path("state")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn sorted_lines(&self, name: &str) -> Vec<String> {
        let mut lines: Vec<String> =
            std::fs::read_to_string(self.path(name)).unwrap().lines().map(Into::into).collect();
        lines.sort();
        lines
    }

    pub fn prepare(&self, mut command: Command) -> Command {
        command.env_clear().envs(
            std::env::vars().filter(|(name, _)| matches!(&name[..], "PATH" | "REDIS_SERVER")),
        );
        command.env("SLACKTIDE_STATE_DIR", self.state_dir()).env("SLACKTIDE_TARGET", LAX);
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    pub fn command(&self, text: &str) -> Command {
        let mut command = self.prepare(Command::new(env!("CARGO_BIN_EXE_slacktide")));
        command.args(words(text));
        command
    }

    /// The command under a shell's `ulimit` flags.
    pub fn limited(&self, limit: &str, text: &str) -> Command {
        let mut command = self.prepare(Command::new("bash"));
        let script = format!("ulimit {limit}; exec \"$@\"");
        command.args(["-c", &script, "-", env!("CARGO_BIN_EXE_slacktide")]).args(words(text));
        command
    }

    pub fn spawn(&self, text: &str) -> Running {
        Running::start(&mut self.command(text))
    }

    #[track_caller]
    pub fn run(&self, text: &str) -> Outcome {
        self.spawn(text).finish()
    }

    /// The report of a command that succeeds.
    #[track_caller]
    pub fn job(&self, text: &str) -> Value {
        self.run(&format!("{text} --json")).exits(0).json()
    }

    pub fn serve(&self, flags: &str) -> Sidecar {
        Sidecar::start(&mut self.command(&format!("serve {flags}")), &self.state_dir()).unwrap()
    }

    /// Resumes a job that a new sidecar has paused for having crashed too often.
    pub fn keep_going(&self, id: usize) {
        let report = self.await_job(id, "it to be taken up", |job| job["state"] != "interrupted");
        if report["state"] != "done" {
            eventually("a resume", || {
                self.run(&format!("resume {id} --detach")).status == 0
                    || self.report(id)["state"] == "done"
            });
        }
    }

    pub fn report(&self, id: usize) -> Value {
        self.job("jobs")
            .as_array()
            .unwrap()
            .iter()
            .find(|job| job["id"] == id)
            .cloned()
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn await_job(&self, id: usize, what: &str, is_so: impl Fn(&Value) -> bool) -> Value {
        let found = await_condition(what, || Ok(Some(self.report(id)).filter(&is_so)));
        found.unwrap_or_else(|error| panic!("{error}: {}", self.report(id)))
    }

    #[track_caller]
    pub fn await_changes(&self, id: usize, at_least: u64) {
        self.await_job(id, "changes", |job| job["changed"].as_u64() >= Some(at_least));
    }

    /// Waits for a hold whose JSON contains `text`.
    #[track_caller]
    pub fn await_hold(&self, id: usize, text: &str) -> Value {
        self.await_job(id, text, |job| job["hold"].to_string().contains(text))
    }
}

/// One server behind one sidecar.
pub struct Stack {
    pub sidecar: Sidecar,
    pub server: Server,
    pub home: Home,
}

impl Stack {
    pub fn new() -> Self {
        Self::over(server(""), "")
    }

    pub fn over(server: Server, flags: &str) -> Self {
        let home = Home::new();
        Self {
            sidecar: home.serve(&format!("--upstream {} {flags}", server.address())),
            server,
            home,
        }
    }

    /// With `dead` keys under `dead:`, and 100 under `live:`.
    pub fn filled(dead: u64) -> Self {
        let stack = Self::new();
        stack.server.fill("dead:", dead).unwrap();
        stack.server.fill("live:", 100).unwrap();
        stack
    }

    pub fn proxy(&self) -> String {
        self.sidecar.presence.listen.to_string()
    }

    pub fn client(&self) -> redis::Connection {
        connect(&format!("redis://{}", self.proxy()))
    }

    /// Kills the sidecar and starts another.
    pub fn restart_sidecar(&mut self) {
        self.sidecar.process.kill();
        self.sidecar = self.home.serve(&format!("--upstream {}", self.server.address()));
    }
}

impl std::ops::Deref for Stack {
    type Target = Home;

    fn deref(&self) -> &Home {
        &self.home
    }
}

/// A client that deals in bytes.
pub struct Raw(pub TcpStream);

impl Raw {
    pub fn to(address: &str) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.write_all(bytes.as_ref()).unwrap();
        self
    }

    /// Reads up to and including `end`.
    pub fn until(&mut self, end: &str) -> String {
        let (mut read, mut byte) = (Vec::new(), [0]);
        while !read.ends_with(end.as_bytes()) {
            let length = self.0.read(&mut byte).unwrap();
            assert_eq!(length, 1, "closed before {end:?}, after {}", read.escape_ascii());
            read.push(byte[0]);
        }
        String::from_utf8_lossy(&read).into()
    }

    pub fn rest(&mut self) -> String {
        let mut rest = Vec::new();
        self.0.read_to_end(&mut rest).unwrap();
        String::from_utf8_lossy(&rest).into()
    }
}

pub fn mode(path: &Path) -> u32 {
    std::os::unix::fs::PermissionsExt::mode(&path.metadata().unwrap().permissions()) & 0o777
}

/// Resident memory in kB.
pub fn memory(pid: u32) -> u64 {
    let output = Command::new("ps").args(["-o", "rss=", "-p", &pid.to_string()]).output().unwrap();
    String::from_utf8_lossy(&output.stdout).trim().parse().unwrap()
}

pub fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}
