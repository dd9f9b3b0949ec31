//! Config, policies, metrics and clean stops.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::process::Signal;
use serde_json::Value;

use crate::admin::{http, token};
use crate::support::{Ask, Home, Raw, Running, Stack, eventually, server};

fn configured(server: slacktide::demo::Server, config: &str) -> Stack {
    let home = Home::new();
    home.write("config.toml", config);
    Stack {
        sidecar: home.serve(&format!("--config config.toml --upstream {}", server.address())),
        server,
        home,
    }
}

#[test]
fn the_example_is_valid_with_every_line_in_force_and_as_windows_saves_it() {
    let (home, example) = (Home::new(), include_str!("../../config/slacktide.toml"));
    let is_setting = |line: &&str| {
        line.starts_with('#')
            && !line.starts_with("# ")
            && !line.contains(".pem")
            && !line.contains("_file")
    };
    let in_force: Vec<&str> =
        example.lines().map(|line| if is_setting(&line) { &line[1..] } else { line }).collect();
    for text in
        [example.to_owned(), in_force.join("\n"), format!("\u{feff}{}", in_force.join("\r\n"))]
    {
        home.write("config.toml", text);
        home.run("check config.toml").exits(0).says("is valid");
    }
}

#[test]
fn a_bad_file_is_an_error_with_its_line_and_no_password() {
    let home = Home::new();
    for (bad, cause) in [
        ("tagret = '1ms'", "unknown field `tagret`"),
        ("target = '5'", "unit"),
        ("protect = ['[!a]']", "no negation"),
        ("upstream = 'http://u:7654321@h'", "scheme"),
        ("password = 7654321", "expected text"),
        ("password = \"7654321", "string"),
        ("[policy.p]\njob = { task = 'purge', select = { all = true } }", "exactly one of"),
        ("[policy.p]\nevery = '1h'\njob = { task = 'purge' }", "say which keys"),
    ] {
        home.write("config.toml", format!("# comment\n\n{bad}\n"));
        assert!(
            !home
                .run("check config.toml")
                .exits(2)
                .says("line 3")
                .says(cause)
                .stderr
                .contains("7654321")
        );
    }
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let (server, home) = (server(""), Home::new());
    home.write("config.toml", format!("upstream = '{}'\ntarget = '3ms'", server.address()));
    for (flags, variable, target) in
        [("", None, "3ms"), ("", Some("4ms"), "4ms"), ("--target 5ms", Some("4ms"), "5ms")]
    {
        let mut serve = home.command(&format!("serve --config config.toml {flags}"));
        serve
            .env_remove("SLACKTIDE_TARGET")
            .envs(variable.map(|value| ("SLACKTIDE_TARGET", value)));
        let _sidecar = slacktide::demo::Sidecar::start(&mut serve, &home.state_dir()).unwrap();
        assert_eq!(home.job("status")["target"], target);
    }
}

#[test]
fn sighup_reloads_for_running_jobs_and_drops_no_connection() {
    let stack = configured(server(""), "max_rate = 20");
    stack.server.fill("dead:", 5000).unwrap();
    let mut client = Raw::to(&stack.proxy());
    let purge = stack.spawn("purge --prefix dead: --execute");
    stack.await_changes(1, 1);
    let reload = |config: &str, said: &str| {
        stack.write("config.toml", config);
        stack.sidecar.process.signal(Signal::HUP).unwrap();
        eventually(said, || stack.sidecar.log().contains(said));
    };
    reload("max_rate = 'fast'", "the old settings stay in force");
    assert!(stack.server.size() > 4000);
    reload("protect = ['dead:4???']\nmax_share = '60%'", "settings reloaded");
    purge.finish().exits(0);
    let left = stack.server.keys();
    assert!(left.len() > 800 && left.iter().all(|key| key.starts_with("dead:4")));
    assert!(stack.job("status")["servers"][0]["share"].as_f64() <= Some(0.6));
    client.send("PING\n").until("+PONG\r\n");
}

fn runs_of(stack: &Stack, policy: &str) -> Vec<Value> {
    stack
        .job("jobs")
        .as_array()
        .unwrap()
        .iter()
        .filter(|job| job["policy"]["name"] == policy)
        .cloned()
        .collect()
}

#[test]
fn a_policy_is_a_dry_run_until_it_says_otherwise_and_never_overlaps() {
    let server = server("");
    server.fill("dead:", 500).unwrap();
    server.fill("live:", 50).unwrap();
    let stack = configured(
        server,
        "[policy.look]\ncron = '* * * * * *'\njob = { task = 'purge', select = { prefix = ['live:'] }, log = 'seen' }\n\
         [policy.slow]\nevery = '1s'\njob = { task = 'purge', execute = true, select = { prefix = ['dead:'] }, limits = { max_rate = 1 } }",
    );
    eventually("several runs", || {
        runs_of(&stack, "look").iter().filter(|job| job["matched"] == 50).count() >= 4
    });
    assert_eq!((runs_of(&stack, "slow").len(), stack.server.call("EXISTS live:0")), (1, 1));
}

#[test]
fn a_restart_neither_skips_nor_repeats_a_run() {
    let policy = "every = '1h'\njob = { task = 'sample' }";
    let mut stack = configured(
        server(""),
        &format!("[policy.hourly]\n{policy}\n[policy.tick]\n{}", policy.replace("1h", "1s")),
    );
    // As after a long outage, and then as after a crash just before the timetable was saved.
    for _ in 0..2 {
        stack.sidecar.process.kill();
        stack.write(
            "state/policies.json",
            r#"{"version":1,"policies":{"hourly":{"last":"2020-01-01T00:00:00Z","futile":null}}}"#,
        );
        let ticks = runs_of(&stack, "tick").len();
        stack.sidecar =
            stack.serve(&format!("--config config.toml --upstream {}", stack.server.address()));
        eventually("time to pass", || runs_of(&stack, "tick").len() >= ticks + 2);
        assert_eq!(runs_of(&stack, "hourly").len(), 1);
    }
}

#[test]
fn a_memory_trigger_fires_when_the_mark_is_passed() {
    let policy = "[policy.full]\nmemory_over = '80%'\njob = { task = 'purge', execute = true, select = { all = true } }";
    let stack = configured(server("maxmemory 100mb"), policy);
    stack.server.run("SETRANGE first 50000000 x");
    assert!(runs_of(&stack, "full").is_empty());
    stack.server.run("CONFIG SET maxmemory 55mb");
    eventually("the policy", || stack.server.size() == 0);
}

#[test]
fn metrics_count_and_name_no_key() {
    let stack = Stack::filled(700);
    let mut client = Raw::to(&stack.proxy());
    (0..5).for_each(|_| drop(client.send("PING\n").until("\r\n")));
    stack.job("purge --prefix dead: --execute");
    let server = format!("{{server=\"{}\"}}", stack.server.address());
    let scrape = || http(&stack, "GET /metrics", "", "");
    eventually("the histogram", || {
        scrape().contains(&format!("slacktide_client_latency_seconds_count{server} 5\n"))
    });
    let metrics = scrape();
    for line in [
        &format!("slacktide_keys_changed_total{server} 700"),
        &format!("slacktide_target_seconds{server} 2"),
        "slacktide_connections 1",
        "slacktide_jobs_held{reason=\"replica_lag\"} 0",
        "le=\"+Inf\"",
    ] {
        assert!(metrics.contains(line), "{line} is not in {metrics}");
    }
    assert!(!metrics.contains("dead:") && !stack.sidecar.log().contains("WARN"));
}

#[test]
fn the_pages_key_and_other_sites_can_do_little() {
    let stack = Stack::new();
    let link = stack.job("status")["page"].as_str().unwrap().to_owned();
    let key = link.split("key=").nth(1).unwrap();
    assert!(!stack.run("status").says(&link).stdout.contains(&token(&stack)));
    assert!(http(&stack, &format!("GET /?key={key}"), "", "").contains("frame-ancestors 'none'"));
    assert!(
        http(&stack, "POST /v1/jobs", key, r#"{"task": "sample"}"#).starts_with("HTTP/1.1 401")
    );
    let admin = stack.sidecar.presence.admin.to_string();
    assert!(
        Raw::to(&admin)
            .send("GET /metrics HTTP/1.1\r\nHost: other.example\r\n\r\n")
            .until("\r\n")
            .contains("403")
    );
    let mut large = Raw::to(&admin);
    let head = format!(
        "POST /v1/jobs HTTP/1.1\r\nAuthorization: Bearer {}\r\nContent-Type: application/json\r\n",
        token(&stack)
    );
    large
        .0
        .write_all(
            format!("{head}Content-Length: 9999999\r\n\r\n{}", " ".repeat(1_050_000)).as_bytes(),
        )
        .ok();
    assert!(large.until("\r\n").contains("413"));
}

#[test]
fn clients_names_the_owner_of_each_upstream_port() {
    let stack = Stack::new();
    let mut client = Raw::to(&stack.proxy());
    let seen = client.send("CLIENT INFO\n").until("\n\r\n");
    let listed = &stack.job("clients")[0];
    assert!(
        listed["client"] == client.0.local_addr().unwrap().to_string()
            && seen.contains(&format!(" addr={} ", listed["seen_as"].as_str().unwrap()))
    );
    eventually("our own name", || {
        stack.server.call::<String>("CLIENT LIST").contains("name=slacktide-probe")
    });
}

#[test]
fn sigterm_waits_for_open_transactions_and_owed_replies() {
    let mut stack = Stack::filled(50_000);
    let [mut idle, mut open, mut blocked] = [(); 3].map(|()| Raw::to(&stack.proxy()));
    idle.send("PING\n").until("\r\n");
    open.send("MULTI\nINCR n\n").until("+QUEUED\r\n");
    blocked.send("BLPOP queue 0\n");
    eventually("the block", || stack.server.info("clients").is("blocked_clients", "1"));
    stack.job("purge --prefix dead: --execute --max-rate 100 --detach");
    stack.sidecar.process.signal(Signal::TERM).unwrap();
    assert_eq!(idle.rest(), "");
    assert!(http(&stack, "GET /readyz", "", "").starts_with("HTTP/1.1 503"));
    eventually("the listener to close", || TcpStream::connect(stack.proxy()).is_err());
    assert_eq!(open.send("EXEC\n").rest(), "*1\r\n:1\r\n");
    stack.server.run("RPUSH queue item");
    assert!(blocked.rest().contains("item"));
    assert!(stack.sidecar.process.await_exit().unwrap().success());
    assert_eq!(stack.report(1)["changed"], 50_101 - stack.server.size());
}

#[test]
fn a_stop_ends_at_its_deadline() {
    let mut stack = Stack::over(server(""), "--drain-timeout 200ms --log-format json");
    let mut stuck = Raw::to(&stack.proxy());
    stuck.send("MULTI\n").until("\r\n");
    stack.sidecar.process.signal(Signal::TERM).unwrap();
    assert!(stack.sidecar.process.await_exit().unwrap().success());
    assert!(
        stack.sidecar.log().lines().all(|line| serde_json::from_str::<Value>(line).is_ok())
            && stack.sidecar.log().contains("closing 1")
    );
}

#[test]
fn takeovers_under_load_refuse_no_connection_and_lose_no_reply() {
    let (mut stack, is_over, replies) =
        (Stack::filled(9000), AtomicBool::new(false), AtomicU64::new(0));
    let proxy = stack.proxy();
    let purge: Running = stack.spawn("purge --prefix dead: --execute --max-rate 3000 --json");
    std::thread::scope(|scope| {
        for depth in [1, 1, 20, 200] {
            let (proxy, is_over, replies) = (&proxy, &is_over, &replies);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    let (mut client, mut reply) = (Raw::to(proxy), vec![0; 4 * depth]);
                    for _ in 0..50 {
                        // Each reply is `:0` or `:1`, and each request counts itself.
                        let request =
                            "EVAL \"return redis.call('INCR', 'n') % 2\" 0\n".repeat(depth);
                        if client.0.write_all(request.as_bytes()).is_err()
                            || client.0.read_exact(&mut reply).is_err()
                        {
                            break;
                        }
                        replies.fetch_add(depth as u64, Relaxed);
                    }
                }
            });
        }
        for changed in [1, 2000, 4000] {
            stack.await_changes(1, changed);
            let successor =
                stack.serve(&format!("--takeover --upstream {}", stack.server.address()));
            assert!(
                std::mem::replace(&mut stack.sidecar, successor)
                    .process
                    .await_exit()
                    .unwrap()
                    .success()
            );
        }
        is_over.store(true, Relaxed);
    });
    assert_eq!((stack.proxy(), stack.server.call("GET n")), (proxy, replies.into_inner()));
    assert_eq!(purge.finish().exits(0).json()["changed"], 9000);
}

#[test]
fn completions_name_the_flags() {
    Home::new().run("completions bash").exits(0).says("--idle-over");
}
