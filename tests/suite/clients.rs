//! Other people's clients, and a browser. `scripts/test-clients` installs them and runs these.

use std::process::Command;

use crate::cluster_support::Cluster;
use crate::support::{Ask, Home, Outcome, Running, Stack, eventually};

/// Runs `script` in the folder of the client programs, with `$PORT` set to the proxy's.
fn shell(script: &str, proxy: &str) -> Outcome {
    let mut command = Command::new("bash");
    command
        .args(["-euo", "pipefail", "-c", script])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients"));
    Running::start(command.env("PORT", proxy.rsplit(':').next().unwrap())).finish().exits(0)
}

#[test]
#[ignore = "run by scripts/test-clients"]
fn libraries_and_a_job_queue_work_during_a_purge() {
    let stack = Stack::filled(100_000);
    stack.job("purge --prefix dead: --execute --max-rate 500 --detach");
    shell(
        "python3 python_clients.py plain $PORT; python3 python_clients.py queue $PORT; node node_clients.js $PORT",
        &stack.proxy(),
    );
    assert_eq!(stack.report(1)["state"], "running");
}

#[test]
#[ignore = "run by scripts/test-clients"]
fn redis_cli_and_redis_benchmark_work() {
    let stack = Stack::new();
    shell("seq -f 'SET k%g v' 20000 | redis-cli -p $PORT --pipe", &stack.proxy())
        .says("errors: 0, replies: 20000");
    stack.server.run("CONFIG SET repl-diskless-sync-delay 0");
    let dump = stack.path("copy.rdb").display().to_string();
    shell(&format!("redis-cli -p $PORT --rdb {dump} && redis-check-rdb {dump}"), &stack.proxy())
        .says("20000 keys read");
    shell("redis-benchmark -p $PORT -n 1000 -P 5 -q; redis-cli -3 -p $PORT GET k1", &stack.proxy())
        .says("LRANGE_600");
}

#[test]
#[ignore = "run by scripts/test-clients"]
fn cluster_clients_stay_on_the_proxy() {
    let (cluster, home) = (Cluster::new(), Home::new());
    let sidecar = home.serve(&cluster.upstream());
    let script = "python3 python_clients.py cluster $PORT; printf 'SET a 1\\nSET b 1\\nSET c 1\\n' | redis-cli -c -p $PORT";
    let said =
        shell(script, &sidecar.presence.listen.to_string()).says("Redirected to slot").stdout;
    let numbers: Vec<u16> =
        said.split([' ', ':', '\n']).filter_map(|word| word.parse().ok()).collect();
    assert!(
        numbers.len() > 6 && cluster.nodes.iter().all(|node| !numbers.contains(&node.port)),
        "{said}"
    );
    assert_eq!(cluster.size(), 103);
}

#[test]
#[ignore = "run by scripts/test-clients"]
fn the_live_page_shows_text_controls_jobs_and_serves_no_other_site() {
    let stack = Stack::filled(50_000);
    stack.server.fill("<img src=x>:", 5000).unwrap();
    stack.job("sample");
    stack.job("purge --prefix dead: --execute --max-rate 300 --detach");
    eventually("history", || stack.job("status")["servers"][0]["probe_p99_ms"].is_number());
    let link = stack.job("status")["page"].as_str().unwrap().to_owned();
    shell(
        &format!("node page.js {link} \"$(command -v chromium)\" {}", env!("CARGO_TARGET_TMPDIR")),
        &stack.proxy(),
    );
    assert_eq!(stack.report(2)["state"], "cancelled");
}
