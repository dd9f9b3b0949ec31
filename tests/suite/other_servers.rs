//! Servers whose SCAN promises less. `scripts/test-clients` installs Kvrocks.

use std::process::{Command, Stdio};

use slacktide::demo::{Process, free_port};

use crate::support::{Home, eventually, try_call};

#[test]
#[ignore = "needs Kvrocks: run scripts/test-clients"]
fn kvrocks_is_walked_until_nothing_is_left() {
    let home = Home::new();
    let port = free_port().to_string();
    let mut kvrocks = Command::new("kvrocks");
    kvrocks.args(["--bind", "127.0.0.1", "--port", &port, "--dir"]).arg(home.path("data"));
    let _kvrocks = Process::spawn(kvrocks.stdout(Stdio::null())).unwrap();
    let client = redis::Client::open(format!("redis://127.0.0.1:{port}")).unwrap();
    eventually("Kvrocks to start", || client.get_connection().is_ok());
    let mut connection = client.get_connection().unwrap();
    let pairs: Vec<_> = (0..20_000).map(|number| (format!("dead:{number}"), "v")).collect();
    redis::cmd("MSET").arg(pairs).exec(&mut connection).unwrap();
    let report = home.job(&format!("purge --prefix dead: --execute --upstream 127.0.0.1:{port}"));
    assert_eq!(report["changed"], 20_000);
    assert_eq!(try_call(&mut connection, "KEYS dead:*"), Ok(Vec::<String>::new()));
}
