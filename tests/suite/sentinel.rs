//! Behind Sentinel.

use slacktide::demo::Server;

use crate::support::{Ask, Home, Raw, eventually, replica_of, server, try_call};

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
