//! Behind Sentinel.

use rustix::process::Signal;
use slacktide::demo::{Server, Sidecar};
use slacktide::upstream::Info;

use crate::support::{Ask, Home, Raw, connect, eventually, replica_of, server, try_call};
use crate::takeover::take_over;

fn sentinel_of(primary: &Server, config: &str) -> Server {
    let config = format!("sentinel monitor main 127.0.0.1 {} 1\n{config}", primary.port);
    Server::start_with(&config, &["--sentinel"]).unwrap()
}

fn upstream(sentinels: &[&Server]) -> String {
    let addresses: Vec<String> = sentinels.iter().map(|it| it.address()).collect();
    format!("--upstream redis+sentinel://{}/main", addresses.join(","))
}

fn port_behind(sidecar: &Sidecar) -> Option<u16> {
    let mut app = redis::Client::open(format!("redis://{}", sidecar.presence.listen))
        .ok()?
        .get_connection()
        .ok()?;
    Info::from(try_call::<String>(&mut app, "INFO server").ok()?).number("tcp_port")
}

fn fail_over(sentinel: &Server) {
    eventually("a failover", || {
        try_call::<()>(&mut sentinel.connect().unwrap(), "SENTINEL FAILOVER main").is_ok()
    });
}

#[test]
fn after_a_sentinel_failover_clients_and_jobs_reach_the_new_primary() {
    let (primary, home) = (server(""), Home::new());
    primary.fill("dead:", 20_000).unwrap();
    primary.fill("live:", 100).unwrap();
    let replica = replica_of(&primary, "");
    let sentinel = Server::start_with(
        &format!("sentinel monitor main 127.0.0.1 {} 1", primary.port),
        &["--sentinel"],
    )
    .unwrap();
    let url = format!(
        "redis+sentinel://127.0.0.1:{},{}",
        slacktide::demo::free_port(),
        sentinel.address()
    );
    home.run(&format!("purge --all --upstream {url}/other"))
        .exits(1)
        .says("knows no primary other");
    home.run(&format!("purge --all --upstream {}", sentinel.address()))
        .exits(1)
        .says("this is a sentinel");
    let sidecar = home.serve(&format!("--upstream {url}/main"));
    let proxy = sidecar.presence.listen.to_string();
    let mut before = Raw::to(&proxy);
    before.send("INFO server\n").until(&format!("tcp_port:{}", primary.port));
    home.job("purge --prefix dead: --execute --max-rate 5000 --detach");
    home.await_changes(1, 1);
    eventually("a failover", || {
        try_call::<()>(&mut sentinel.connect().unwrap(), "SENTINEL FAILOVER main").is_ok()
    });
    before.rest();
    Raw::to(&proxy).send("INFO server\n").until(&format!("tcp_port:{}", replica.port));
    home.job("watch 1");
    assert_eq!(replica.size(), 100);
}

#[test]
fn a_sentinel_that_asks_for_a_password_gets_the_servers() {
    let (primary, home) = (server(""), Home::new());
    primary.fill("dead:", 100).unwrap();
    primary.run("CONFIG SET requirepass pw");
    let config = format!(
        "requirepass pw\nsentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main pw",
        primary.port
    );
    let sentinel = Server::start_with(&config, &["--sentinel"]).unwrap();
    let purge = |login| {
        format!(
            "purge --all --execute --upstream redis+sentinel://{login}{}/main",
            sentinel.address()
        )
    };
    home.run(&purge("")).exits(1).says("password");
    assert_eq!(home.job(&purge(":pw@"))["changed"], 100);
}
#[test]
fn clients_leave_the_old_primary_while_the_leader_still_lists_it() {
    let (old, home) = (server(""), Home::new());
    let new = replica_of(&old, "");
    // It never follows the new primary, so the failover stays in progress.
    let _stubborn = replica_of(
        &old,
        "replica-priority 0\nrename-command SLAVEOF ''\nrename-command REPLICAOF ''",
    );
    let (frozen, leader) = (sentinel_of(&old, ""), sentinel_of(&old, ""));
    let sidecar = home.serve(&upstream(&[&frozen, &leader]));
    frozen.process.signal(Signal::STOP).unwrap();
    fail_over(&leader);
    eventually("the new primary", || port_behind(&sidecar) == Some(new.port));
    let listed: std::collections::HashMap<String, String> = leader.call("SENTINEL MASTER main");
    assert_eq!(listed["port"], old.port.to_string());
}

#[test]
fn a_stale_sentinel_sends_nobody_back_not_even_after_a_takeover() {
    let (old, new, home) = (server(""), server(""), Home::new());
    let stale = sentinel_of(&old, "");
    let mut current = sentinel_of(&new, "sentinel config-epoch main 1");
    let flags = upstream(&[&stale, &current]);
    let mut sidecar = home.serve(&flags);
    let mut app = connect(&format!("redis://{}", sidecar.presence.listen));
    current.process.kill();
    for count in 1..=2 {
        eventually("a warning", || sidecar.log().contains("older epoch"));
        assert_eq!(port_behind(&sidecar), Some(new.port));
        assert_eq!(try_call(&mut app, "INCR n"), Ok(count));
        take_over(&home, &mut sidecar, &flags);
    }
    assert_eq!(home.job("purge --all --execute")["changed"], 1);
    drop(stale);
    eventually("a warning", || home.run("status").stdout.contains("a failover would go unnoticed"));
    assert_eq!(port_behind(&sidecar), Some(new.port));
}

#[test]
fn a_replica_that_the_sentinels_take_for_the_primary_gets_no_client() {
    let (primary, home) = (server(""), Home::new());
    let replica = replica_of(&primary, "");
    let sentinel = sentinel_of(&replica, "");
    let sidecar = home.serve(&upstream(&[&sentinel]));
    let refusal = Raw::to(&sidecar.presence.listen.to_string()).send("PING\n").rest();
    assert!(refusal.contains("does not answer as a primary"), "{refusal}");
    replica.run("REPLICAOF NO ONE");
    eventually("service", || port_behind(&sidecar) == Some(replica.port));
}

#[test]
fn sentinels_can_have_a_password_of_their_own() {
    let (primary, home) = (server("requirepass pw"), Home::new());
    let sentinel = sentinel_of(&primary, "requirepass other\nsentinel auth-pass main pw");
    home.write("server", "pw");
    home.write("sentinels", "other\n");
    let purge = format!("purge --all {} --password-file server", upstream(&[&sentinel]));
    home.run(&purge).exits(1).says("--sentinel-password-file");
    home.run(&format!("{purge} --sentinel-password-file server"))
        .exits(1)
        .says("refuses the password");
    let dry_run = home.job(&format!("{purge} --sentinel-password-file sentinels"));
    home.job(&format!("apply {}", dry_run["id"]));
}

#[test]
fn no_write_reaches_the_old_primary_while_a_replica_is_promoted() {
    let (old, home) = (server(""), Home::new());
    // The sentinel's order is lost on it, so the promotion lasts until the test ends it.
    let new = replica_of(&old, "rename-command SLAVEOF x-SLAVEOF\nrename-command REPLICAOF ''");
    let sentinel = sentinel_of(&old, "");
    let sidecar = home.serve(&upstream(&[&sentinel]));
    let mut app = Raw::to(&sidecar.presence.listen.to_string());
    app.send("PING\n").until("+PONG\r\n");
    fail_over(&sentinel);
    assert_eq!(app.rest(), "");
    assert_eq!(sentinel.call::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").1, old.port);
    // A promotion that does not come keeps clients waiting only so long.
    assert_eq!(port_behind(&sidecar), Some(old.port));
    new.run("x-SLAVEOF NO ONE");
    eventually("the new primary", || port_behind(&sidecar) == Some(new.port));
}

#[test]
fn a_sidecar_with_no_login_of_its_own_can_be_taken_over() {
    let (primary, home) = (server("requirepass pw"), Home::new());
    let sentinel = sentinel_of(&primary, "sentinel auth-pass main pw");
    let flags = upstream(&[&sentinel]);
    let mut sidecar = home.serve(&flags);
    let mut client = Raw::to(&sidecar.presence.listen.to_string());
    client.send("AUTH pw\n").until("+OK\r\n");
    eventually("the probe", || home.job("status")["servers"][0]["error"].is_string());
    take_over(&home, &mut sidecar, &flags);
    client.send("PING\n").until("+PONG\r\n");
}
