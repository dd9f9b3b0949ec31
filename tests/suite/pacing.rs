//! Jobs keep clients under the target and within their share. Stand-ins make the lateness, and the
//! tests count requests, so that none depends on the machine's speed.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::Signal;
use slacktide::demo::Server;

use crate::stand_ins::{answering, delayed, delayed_after, streaming};
use crate::support::{Ask, Home, Raw, Stack, eventually, server};

const TARGET: &str = "--target 100ms";
const AFTERMATH: Duration = Duration::from_millis(15);
const LATE: Duration = Duration::from_millis(120);

fn filled(keys: u64) -> Server {
    let server = server("");
    server.fill("dead:", keys).unwrap();
    server
}

/// In front of it, a `command` that comes within `AFTERMATH` of an UNLINK is late.
struct Touchy {
    address: String,
    is_touchy: Arc<AtomicBool>,
    late: Arc<AtomicU64>,
}

impl Touchy {
    fn before(server: &Server, command: &'static str) -> Self {
        let (is_touchy, late) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicU64::new(0)));
        let (minds, count, worked) = (is_touchy.clone(), late.clone(), Mutex::new(None));
        let behind = server.address();
        let address = answering(
            move || behind.clone(),
            move |words, server| {
                if words[0] == b"UNLINK" && minds.load(SeqCst) {
                    *worked.lock() = Some(Instant::now());
                }
                let has_worked = worked.lock().is_some_and(|then| then.elapsed() < AFTERMATH);
                if words[0] == command.as_bytes() && has_worked {
                    count.fetch_add(1, SeqCst);
                    sleep(LATE);
                }
                server.ask(words)
            },
        );
        Self { address: address.unwrap(), is_touchy, late }
    }
}

#[test]
fn a_job_that_makes_clients_late_backs_off_and_then_finishes() {
    let (server, home) = (filled(250_000), Home::new());
    let touchy = Touchy::before(&server, "GET");
    home.write("config.toml", "max_rate = 2000");
    let sidecar =
        home.serve(&format!("--config config.toml --upstream {} {TARGET}", touchy.address));
    let mut client = Raw::to(&sidecar.presence.listen.to_string());
    // At this pace, a job that did not back off would make one request in 30 late.
    let mut get = || {
        sleep(Duration::from_millis(1));
        client.send("*2\r\n$3\r\nGET\r\n$1\r\nk\r\n").until("\r\n");
    };
    home.job("purge --prefix dead: --execute --detach");
    // The first rests are short.
    eventually("late requests", || {
        (0..10).for_each(|_| get());
        touchy.late.load(SeqCst) >= 8
    });
    let (late_before, left_before) = (touchy.late.load(SeqCst), server.size());
    let mut requests = 0;
    eventually("more work, with 99 of 100 requests on time", || {
        (0..50).for_each(|_| get());
        requests += 50;
        let late = touchy.late.load(SeqCst) - late_before;
        late >= 3 && late * 100 <= requests
    });
    assert!((1..left_before).contains(&server.size()));
    touchy.is_touchy.store(false, SeqCst);
    home.write("config.toml", "");
    sidecar.process.signal(Signal::HUP).unwrap();
    home.job("watch 1");
    assert_eq!(server.size(), 0);
}

#[test]
fn with_the_probe_alone_a_job_backs_off_says_why_and_then_finishes() {
    let (server, home) = (filled(10_000), Home::new());
    let touchy = Touchy::before(&server, "PING");
    let flags = format!("--max-rate 2000 --upstream {} {TARGET}", touchy.address);
    let purge = home.spawn(&format!("purge --prefix dead: --execute {flags}"));
    home.await_hold(1, "backing_off");
    touchy.is_touchy.store(false, SeqCst);
    purge.finish().exits(0);
    assert_eq!(server.size(), 0);
}

#[test]
fn a_share_bounds_the_time_that_a_job_takes_of_the_server() {
    const BATCH: Duration = Duration::from_millis(20);
    for (config, flag) in [("", "--max-share 10%"), ("max_share = '10%'", "")] {
        let (server, home) = (filled(30), Home::new());
        let batches = Arc::new(Mutex::new(0));
        let (behind, main_thread) = (server.address(), batches.clone());
        let slow = answering(
            move || behind.clone(),
            move |words, server| {
                let mut batches = main_thread.lock();
                if words[0] == b"UNLINK" {
                    *batches += 1;
                    sleep(BATCH);
                }
                server.ask(words)
            },
        );
        home.write("config.toml", config);
        let flags = format!("{flag} --config config.toml --upstream {}", slow.unwrap());
        let purge = home.spawn(&format!("purge --prefix dead: --execute --json {flags}"));
        let limited = home.await_job(1, "its limit", |job| job["limited_by"] == "max_share");
        assert!(limited["advice"].as_str().unwrap().contains("--max-share"));
        let report = purge.finish().exits(0).json();
        // The last batch is not waited out.
        let taken = BATCH * (*batches.lock() - 1);
        assert!(taken.as_secs_f64() <= 0.11 * report["seconds"].as_f64().unwrap(), "{report}");
        assert_eq!((server.size(), &report["limited_by"]), (0, &serde_json::Value::Null));
    }
}

#[test]
fn a_slow_job_says_what_limits_it_and_what_to_do() {
    let (server, home) = (filled(1000), Home::new());
    let flags = format!("--max-rate 10 --upstream {}", server.address());
    let purge = home.spawn(&format!("purge --prefix dead: --execute {flags}"));
    eventually("advice", || purge.stderr().contains("To go faster, raise --max-rate"));
    assert!(purge.stderr().contains("limited by its maximum rate"));
    home.await_job(1, "its limit", |job| job["limited_by"] == "max_rate");
    home.run("jobs").says("limited by its maximum rate").says("To go faster");
}

#[test]
fn a_delay_in_which_the_server_is_free_does_not_shrink_batches() {
    let (server, home) = (filled(30_000), Home::new());
    let durable = delayed_after(server.address(), "UNLINK", Duration::from_millis(30)).unwrap();
    home.job(&format!("purge --prefix dead: --execute --upstream {durable}"));
    let stats = server.info("commandstats");
    let calls = stats.text("cmdstat_unlink").unwrap().split(['=', ',']).nth(1).unwrap();
    assert!(server.size() == 0 && calls.parse::<u64>().unwrap() < 1000, "{calls}");
}

/// A slice is 10 ms at most, which here is a COUNT of 200.
#[test]
fn scans_fit_in_a_slice_behind_a_proxy_that_passes_on_what_it_has() {
    const KEY: Duration = Duration::from_micros(50);
    for early_bytes in [0, "*2\r\n".len()] {
        let (server, home) = (filled(30_000), Home::new());
        let largest = Arc::new(AtomicU64::new(0));
        let (behind, seen) = (server.address(), largest.clone());
        let address = streaming(
            move || behind.clone(),
            move |words, server, mut client| {
                let mut reply = &server.ask(words)?[..];
                if let Some(place) = words.iter().position(|word| word == b"COUNT") {
                    let count: u32 = str::from_utf8(&words[place + 1]).unwrap().parse().unwrap();
                    seen.fetch_max(count.into(), SeqCst);
                    client.write_all(reply.split_off(..early_bytes).unwrap())?;
                    sleep(KEY * count);
                }
                client.write_all(reply)
            },
        );
        home.job(&format!("purge --prefix dead: --execute --upstream {}", address.unwrap()));
        assert_eq!(server.size(), 0);
        assert!(largest.load(SeqCst) <= 1000, "{largest:?} with {early_bytes} early bytes");
    }
}

#[test]
fn a_round_trip_that_outlasts_every_look_at_the_server_still_lets_a_job_finish() {
    let (server, home) = (filled(20), Home::new());
    let distant = delayed(server.address(), Duration::from_millis(250)).unwrap();
    home.job(&format!("purge --prefix dead: --execute --upstream {distant}"));
    assert_eq!(server.size(), 0);
}

/// Each stand-in puts its lines before the server's own in INFO, with N falling by a megabyte at
/// each call and M rising by 1,000.
#[test]
fn a_job_finishes_after_each_hold_that_the_servers_figures_bring() {
    let replica = "master_repl_offset:900000000\nslave0:ip=h,port=1,offset=M,state=";
    for (reason, lines) in [
        ("replica_lag", format!("{replica}online")),
        ("replica_syncing", format!("{replica}send_bulk")),
        ("lazy_free", "lazyfree_pending_objects:M".into()),
        ("reclaiming", "allocator_active:N".into()),
    ] {
        let (server, home) = (filled(5000), Home::new());
        let is_lying = Arc::new(AtomicBool::new(true));
        let (behind, lies, calls) = (server.address(), is_lying.clone(), AtomicU64::new(0));
        let address = answering(
            move || behind.clone(),
            move |words, server| match &words[0][..] {
                b"INFO" if lies.load(SeqCst) => {
                    let calls = calls.fetch_add(1, SeqCst);
                    let lines = lines.replace('N', &((1 << 40) - (calls << 20)).to_string());
                    let lines = lines.replace('M', &(calls * 1000).to_string());
                    server.ask_edited(words, |text| format!("{lines}\n{text}"))
                }
                b"MEMORY" if lies.load(SeqCst) && reason == "reclaiming" => {
                    let backlog = "Allocated: 1, active: 1, metadata: 1, resident: 900000000";
                    server.ask_edited(words, |_| format!("opt.narenas: 1\n{backlog}"))
                }
                _ => server.ask(words),
            },
        );
        let flags = format!("--max-rate 1500 --upstream {}", address.unwrap());
        let purge = home.spawn(&format!("purge --prefix dead: --execute {flags}"));
        let held = home.await_hold(1, reason);
        assert!(held["advice"].is_string() && held["limited_by"].is_null(), "{held}");
        assert!(server.size() > 0, "{reason}");
        is_lying.store(false, SeqCst);
        purge.finish().exits(0);
        assert_eq!(server.size(), 0, "{reason}");
    }
}

#[test]
fn a_requests_wait_for_the_relay_counts_in_its_latency() {
    let stack = Stack::new();
    let mut client = Raw::to(&stack.proxy());
    client.send("PING\n").until("\r\n");
    eventually("a request that has waited", || {
        stack.sidecar.process.signal(Signal::STOP).unwrap();
        client.send("PING\n");
        sleep(LATE);
        stack.sidecar.process.signal(Signal::CONT).unwrap();
        client.until("\r\n");
        stack.job("status")["servers"][0]["client_p99_ms"].as_f64() > Some(100.0)
    });
}

#[test]
fn a_job_at_its_own_share_says_so_beside_one_that_has_none() {
    let stack = Stack::filled(200_000);
    stack.server.fill("other:", 200_000).unwrap();
    stack.job("purge --prefix other: --execute --max-rate 3000 --detach");
    stack.job("purge --prefix dead: --execute --max-share 0.1% --detach");
    stack.await_job(2, "its limit", |job| job["limited_by"] == "max_share");
    stack.await_job(1, "its limit", |job| job["limited_by"] == "max_rate");
}
