//! A process in the model: the clock, the servers and the disk that its job is given.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};
use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::deployment::Node;
use super::world::{SharedWorld, Socket, World};
use crate::control::{Allowance, Answer, Cost, Extras, Request, Work};
use crate::disk::{Disk, DiskFile, Opening};
use crate::jobs::host::{
    Budget, Clock, Host, LargeValues, PartSizes, RehashHelp, Servers, Task, Turn,
};
use crate::upstream::{
    Connection, Counters, Endpoint, Fault, Reading, Reply, Seat, Seats, Topology,
};

const REPLY_TIMEOUT: Duration = Duration::from_secs(6);
const POLL: Duration = Duration::from_millis(50);
const SLICE: Duration = Duration::from_millis(1);
/// The real disk is asked for much more than is needed, where it has that. This one never has.
const LARGEST_ALLOCATION: u64 = 64 << 10;

#[derive(Clone)]
pub struct Process {
    world: SharedWorld,
    number: u64,
    depth: usize,
    tasks: Arc<Mutex<Vec<AbortHandle>>>,
    sockets: Arc<Mutex<Vec<usize>>>,
    counters: Arc<Counters>,
}

impl Process {
    pub fn start(world: &SharedWorld) -> Self {
        let mut state = world.lock();
        Self {
            world: world.clone(),
            number: state.process,
            depth: state.random.usize(1..8),
            tasks: Arc::default(),
            sockets: Arc::default(),
            counters: Arc::default(),
        }
    }

    pub fn host(&self) -> Host {
        let process = Arc::new(self.clone());
        Host {
            clock: process.clone(),
            servers: process.clone(),
            disk: process,
            part_sizes: PartSizes { keys: 3, file_bytes: 150 },
            large_values: LargeValues::up_to(u64::MAX),
        }
    }

    pub fn is_alive(&self) -> bool {
        self.world.lock().process == self.number
    }

    pub fn kill(&self) {
        self.world.lock().process = self.number + 1;
        self.tasks.lock().drain(..).for_each(|task| task.abort());
    }

    /// The world, for a call that does nothing if the process is dead or dies now.
    fn call(&self) -> io::Result<MutexGuard<'_, World>> {
        let mut world = self.world.lock();
        if world.step(self.number) { Ok(world) } else { Err(io::Error::other("killed")) }
    }
}

#[async_trait]
impl Clock for Process {
    fn now(&self) -> Instant {
        tokio::time::Instant::now().into_std()
    }

    async fn sleep(&self, time: Duration) {
        sleep(time).await;
    }

    fn spawn(&self, task: Task) -> io::Result<()> {
        self.tasks.lock().push(tokio::spawn(task).abort_handle());
        Ok(())
    }
}

#[async_trait]
impl Servers for Process {
    async fn discover(&self) -> Result<Topology, Fault> {
        let (primary, is_cluster) = {
            let deployment = &self.world.lock().deployment;
            (deployment.primary(0).endpoint(), deployment.is_cluster)
        };
        if !is_cluster {
            return Ok(Topology::single(primary));
        }
        Topology::of_cluster(&mut *self.connect(&primary, 0).await?, &primary).await
    }

    fn admit(&self) -> Option<Seat> {
        Seats::default().take(1)
    }

    fn has_too_many_jobs(&self) -> bool {
        self.world.lock().random.u8(..) < 4
    }

    async fn connect(&self, server: &Endpoint, _: u32) -> Result<Box<dyn Connection>, Fault> {
        let mut world = self.world.lock();
        let socket = world.sockets.len();
        world.sockets.push(Socket { node: Node::at(server), is_open: true, replies: [].into() });
        self.sockets.lock().push(socket);
        let answered = tokio::time::Instant::now();
        Ok(Box::new(ModelConnection { process: self.clone(), socket, answered }))
    }

    fn hang_up(&self) {
        let mut world = self.world.lock();
        for socket in self.sockets.lock().drain(..) {
            world.sockets[socket].is_open = false;
        }
    }

    fn budget(&self, _: &Endpoint) -> Arc<dyn Budget> {
        Arc::new(self.clone())
    }

    fn reading(&self, _: &Endpoint, _: Work) -> Option<Reading> {
        None
    }

    fn uses_tls(&self) -> bool {
        false
    }

    fn replica_patience(&self) -> Duration {
        Duration::from_secs(300)
    }
}

struct ModelConnection {
    process: Process,
    socket: usize,
    /// When the replies to the last commands are back, if the server is not frozen.
    answered: tokio::time::Instant,
}

fn lost() -> Fault {
    Fault::Lost("the connection is closed".into())
}

#[async_trait]
impl Connection for ModelConnection {
    async fn send(&mut self, mut packed: &[u8]) -> Result<(), Fault> {
        let mut commands = Vec::new();
        while !packed.is_empty() {
            let words = (0..take_length(&mut packed)).map(|_| {
                let length = take_length(&mut packed);
                packed.split_off(..length + 2).unwrap()[..length].to_vec()
            });
            commands.push(words.collect());
        }
        let mut world = self.process.call().map_err(|_| lost())?;
        if !world.sockets[self.socket].is_open {
            return Err(lost());
        }
        self.answered = world.send(self.socket, commands) + world.delay();
        Ok(())
    }

    async fn receive(&mut self, commands: usize) -> Result<Vec<Reply>, Fault> {
        self.await_replies(commands).await?;
        Ok(self.process.world.lock().sockets[self.socket].replies.drain(..commands).collect())
    }

    async fn peek_lines(&mut self, _: usize) -> Result<bool, Fault> {
        self.await_replies(1).await.map(|()| true)
    }
}

impl ModelConnection {
    async fn await_replies(&self, commands: usize) -> Result<(), Fault> {
        let began = tokio::time::Instant::now();
        while began.elapsed() < REPLY_TIMEOUT {
            let left = self.answered.saturating_duration_since(tokio::time::Instant::now());
            if commands > 0 {
                sleep(if left.is_zero() { POLL } else { left.min(POLL) }).await;
            }
            let mut world = self.process.world.lock();
            world.deliver();
            let socket = &world.sockets[self.socket];
            if !socket.is_open {
                return Err(lost());
            }
            if socket.replies.len() >= commands {
                return Ok(());
            }
        }
        Err(Fault::Silent)
    }
}

/// The number in a RESP header.
fn take_length(packed: &mut &[u8]) -> usize {
    let line = packed.split_off(..=packed.iter().position(|byte| *byte == b'\n').unwrap()).unwrap();
    str::from_utf8(&line[1..]).unwrap().trim().parse().unwrap()
}

#[async_trait]
impl Budget for Process {
    fn allowance(&self) -> Allowance {
        let depth = self.depth;
        Allowance {
            slice: SLICE,
            share: 1.0,
            transit: Duration::ZERO,
            target: SLICE,
            depth,
            held_writes: 0,
            most_changes: usize::MAX,
            most_deletes: usize::MAX,
        }
    }

    /// Now and then a turn is long in coming, as in a hold.
    async fn await_turn<'a>(
        &'a self,
        request: &Request,
        _: &mut dyn Connection,
        is_halted: &(dyn Fn() -> bool + Sync),
    ) -> Result<Option<Box<dyn Turn + 'a>>, Fault> {
        let polls = match self.world.lock().random.u8(..) {
            0 => 30,
            1..30 => 1,
            _ => 0,
        };
        for _ in 0..polls {
            if !is_halted() {
                sleep(POLL).await;
            }
        }
        Ok((!is_halted()).then(|| Box::new(ModelTurn { process: self, work: request.work }) as _))
    }

    async fn await_room(
        &self,
        _: &Request,
        _: &mut dyn Connection,
        _: &(dyn Fn() -> bool + Sync),
    ) -> Result<bool, Fault> {
        Ok(true)
    }

    fn further_lane(&self) -> Option<Seat> {
        Seats::default().take(1)
    }

    fn has_too_many_lanes(&self) -> bool {
        false
    }

    fn take_rehash_check(&self) -> bool {
        false
    }

    fn help_rehash(&self, _: u64) -> Option<Box<dyn RehashHelp + '_>> {
        None
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }
}

struct ModelTurn<'a> {
    process: &'a Process,
    work: Work,
}

impl Turn for ModelTurn<'_> {
    fn extras(&self) -> Extras {
        let deletes = self.work == Work::Delete;
        let depth = self.process.depth;
        Extras { purges_pages: deletes && depth == 1, asks_memory: deletes && depth <= 2 }
    }

    /// Batches and pages wander between one key and a few dozen.
    fn end(self: Box<Self>, _: Answer) -> Cost {
        Cost::About(SLICE.mul_f64(0.6 + self.process.world.lock().random.f64()))
    }
}

impl Disk for Process {
    fn open(&self, path: &Path, opening: Opening) -> io::Result<Arc<dyn DiskFile>> {
        let mut world = if opening == Opening::Read { self.world.lock() } else { self.call()? };
        let inode = match (world.storage.names.get(path), opening) {
            (Some(_), Opening::New) => return Err(io::ErrorKind::AlreadyExists.into()),
            (Some(inode), _) => *inode,
            (None, Opening::New | Opening::ExistingOrNew) => world.storage.create(path, &[]),
            (None, _) => return Err(io::ErrorKind::NotFound.into()),
        };
        Ok(Arc::new(ModelFile { process: self.clone(), path: path.into(), inode }))
    }

    fn replace(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let storage = &mut self.call()?.storage;
        if content.len() > storage.free(path) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        storage.create(path, content);
        Ok(())
    }

    fn remove(&self, path: &Path) {
        if let Ok(mut world) = self.call() {
            world.storage.names.remove(path);
        }
    }

    fn list(&self, _: &Path) -> Vec<PathBuf> {
        Vec::new()
    }
}

struct ModelFile {
    process: Process,
    path: PathBuf,
    inode: usize,
}

impl DiskFile for ModelFile {
    fn length(&self) -> io::Result<u64> {
        Ok(self.process.world.lock().storage.inodes[self.inode].bytes.len() as u64)
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let world = self.process.world.lock();
        let bytes = &world.storage.inodes[self.inode].bytes;
        io::Read::read_exact(&mut bytes.get(offset as usize..).unwrap_or_default(), buffer)
    }

    /// A process that dies in a write leaves a part of it.
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let was_alive = self.process.is_alive();
        let alive = self.process.call().map(drop);
        let mut world = self.process.world.lock();
        let length = if alive.is_ok() { bytes.len() } else { world.random.usize(..=bytes.len()) };
        if was_alive {
            world.storage.write(self.inode, &self.path, &bytes[..length], offset as usize)?;
        }
        alive
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.process.call()?.storage.set_length(self.inode, length as usize);
        Ok(())
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        if range.end - range.start > LARGEST_ALLOCATION {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.process.world.lock().storage.allocate(self.inode, &self.path, range.end as usize)
    }

    fn sync(&self) -> io::Result<()> {
        let inode = &mut self.process.call()?.storage.inodes[self.inode];
        inode.synced.clone_from(&inode.bytes);
        Ok(())
    }

    fn is_in_place(&self) -> bool {
        self.process.world.lock().storage.names.get(&self.path) == Some(&self.inode)
    }

    fn is_stream(&self) -> bool {
        false
    }

    fn write_to_stream(&self, _: &[u8]) -> io::Result<usize> {
        unreachable!("the model has no pipes")
    }

    fn try_lock(&self) -> bool {
        true
    }

    fn unlock(&self) {}
}
