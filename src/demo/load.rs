//! An open-loop load generator. Requests go out at Poisson times whether or not earlier ones are
//! answered, and each is timed from when it should have gone, so a stall counts in full.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::control::Latencies;
use crate::resp::ReplyFramer;
use crate::upstream::pack;

const CONNECTIONS: usize = 4;
/// Bounds a run that nobody stops.
const LONGEST_RUN: Duration = Duration::from_secs(3600);

pub struct Load {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<io::Result<Samples>>,
}

/// When each request was due, and how long after that it was answered.
#[derive(Debug, Default)]
pub struct Samples(Vec<(Instant, Duration)>);

struct Connection {
    stream: TcpStream,
    framer: ReplyFramer,
    due: VecDeque<Instant>,
}

impl Load {
    /// GETs of random keys from `PREFIX0` to `PREFIX<keys - 1>`.
    pub fn gets(address: &str, per_second: f64, prefix: &str, keys: u64) -> Result<Self> {
        let prefix = prefix.to_owned();
        Self::start(address, per_second, move |out| {
            pack(out, [b"GET", format!("{prefix}{}", fastrand::u64(..keys)).as_bytes()]);
        })
    }

    /// `request` appends one command.
    pub fn start(
        address: &str,
        per_second: f64,
        request: impl Fn(&mut Vec<u8>) + Send + 'static,
    ) -> Result<Self> {
        let connect = |_| {
            let stream = TcpStream::connect(address)?;
            stream.set_nodelay(true)?;
            Ok(Connection { stream, framer: ReplyFramer::default(), due: VecDeque::new() })
        };
        let connections = (0..CONNECTIONS).map(connect).collect::<io::Result<_>>()?;
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = std::thread::Builder::new().name("load".into());
        Ok(Self {
            stop,
            thread: thread.spawn(move || run(connections, per_second, request, &stopped))?,
        })
    }

    pub fn finish(self) -> Result<Samples> {
        self.stop.store(true, Relaxed);
        Ok(self.thread.join().map_err(|_| anyhow!("the load generator panicked"))??)
    }
}

fn run(
    mut connections: Vec<Connection>,
    per_second: f64,
    request: impl Fn(&mut Vec<u8>),
    stop: &AtomicBool,
) -> io::Result<Samples> {
    #[cfg(target_os = "linux")]
    rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000))?;
    let (mut samples, mut packed, mut buffer) = (Vec::new(), Vec::new(), vec![0; 1 << 16]);
    let (mut next, mut turn) = (Instant::now(), 0);
    let end = next + LONGEST_RUN;
    loop {
        let is_sending = !stop.load(Relaxed) && next < end;
        while is_sending && next <= Instant::now() {
            turn = (turn + 1) % CONNECTIONS;
            packed.clear();
            request(&mut packed);
            connections[turn].stream.write_all(&packed)?;
            connections[turn].due.push_back(next);
            next += Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / per_second);
        }
        let awaiting: Vec<usize> =
            (0..CONNECTIONS).filter(|index| !connections[*index].due.is_empty()).collect();
        if awaiting.is_empty() && !is_sending {
            return Ok(Samples(samples));
        }
        let wait = if is_sending {
            next.saturating_duration_since(Instant::now())
        } else {
            Duration::from_secs(1)
        };
        let mut polled: Vec<_> = awaiting
            .iter()
            .map(|index| PollFd::new(&connections[*index].stream, PollFlags::IN))
            .collect();
        match poll(&mut polled, Timespec::try_from(wait).ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let ready = awaiting.iter().zip(&polled).filter(|(_, polled)| !polled.revents().is_empty());
        for index in ready.map(|(index, _)| *index).collect::<Vec<_>>() {
            connections[index].receive(&mut buffer, &mut samples)?;
        }
    }
}

impl Connection {
    fn receive(
        &mut self,
        buffer: &mut [u8],
        samples: &mut Vec<(Instant, Duration)>,
    ) -> io::Result<()> {
        let length = self.stream.read(buffer)?;
        let (mut bytes, now) = (&buffer[..length], Instant::now());
        if bytes.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        while self.framer.next(&mut bytes).map_err(|_| io::ErrorKind::InvalidData)?.is_some() {
            let due = self.due.pop_front().ok_or(io::ErrorKind::InvalidData)?;
            samples.push((due, now - due));
        }
        Ok(())
    }
}

impl Samples {
    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// Of the requests that were due within `span`.
    pub fn within(&self, span: &Range<Instant>) -> Latencies {
        let mut latencies = Latencies::default();
        self.0
            .iter()
            .filter(|(due, _)| span.contains(due))
            .for_each(|(_, latency)| latencies.record(*latency));
        latencies
    }

    pub fn p99(&self, span: &Range<Instant>) -> Duration {
        self.within(span).quantile(0.99)
    }

    pub fn p99_by(&self, step: Duration, span: &Range<Instant>) -> Vec<Duration> {
        self.by(step, span).iter().map(|latencies| latencies.quantile(0.99)).collect()
    }

    /// Of each `step` of `span`. The last takes in what is left over.
    pub fn by(&self, step: Duration, span: &Range<Instant>) -> Vec<Latencies> {
        let index = |at: Instant| (at - span.start).div_duration_f64(step) as usize;
        let length = (span.end - span.start).div_duration_f64(step).round().max(1.0) as usize;
        let mut steps = vec![Latencies::default(); length];
        for (due, latency) in self.0.iter().filter(|(due, _)| span.contains(due)) {
            steps[index(*due).min(length - 1)].record(*latency);
        }
        steps
    }
}
