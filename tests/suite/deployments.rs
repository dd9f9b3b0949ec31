//! Sentinel, TLS, credentials, replicas and two sidecars.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::Signal;
use slacktide::demo::{Server, Sidecar};

use crate::support::{
    Ask, Home, Raw, Running, Stack, await_in_sync, eventually, replica_of, server, try_call,
};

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

/// Writes `ca.pem` and `stranger.pem`, and `NAME.pem` with `NAME.key` for `server` and `client`.
fn write_certificates(home: &Home) {
    let authority = |name: &str| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        home.write(&format!("{name}.pem"), issuer.pem());
        issuer
    };
    let (ca, _) = (authority("ca"), authority("stranger"));
    for name in ["server", "client"] {
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &ca).unwrap();
        home.write(&format!("{name}.pem"), certificate.pem());
        home.write(&format!("{name}.key"), key.serialize_pem());
    }
}

/// With its TLS port.
fn tls_server(home: &Home, config: &str) -> (Server, u16) {
    write_certificates(home);
    let [cert, key, ca] =
        ["server.pem", "server.key", "ca.pem"].map(|name| home.path(name).display().to_string());
    let port = slacktide::demo::free_port();
    let files = format!("tls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {ca}");
    (server(&format!("tls-port {port}\n{files}\n{config}")), port)
}

/// Connects to the sidecar's TLS listener, with or without a certificate of its own.
fn tls_client(
    home: &Home,
    sidecar: &Sidecar,
    identity: Option<&str>,
) -> redis::RedisResult<redis::Connection> {
    let read = |name: &str| std::fs::read(home.path(name)).unwrap();
    let client_tls = identity.map(|name| redis::ClientTlsConfig {
        client_cert: read(&format!("{name}.pem")),
        client_key: read(&format!("{name}.key")),
    });
    let files = redis::TlsCertificates { client_tls, root_cert: Some(read("ca.pem")) };
    redis::Client::build_with_tls(format!("rediss://{}", sidecar.presence.listen), files)?
        .get_connection()
}

#[test]
fn a_tls_cluster_is_purged_and_serves_only_clients_with_a_certificate() {
    let home = Home::new();
    let (node, port) = tls_server(&home, "cluster-enabled yes\ntls-cluster yes");
    let slots: Vec<String> = (0..16384).map(|slot| slot.to_string()).collect();
    node.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
    eventually("the cluster", || node.call::<String>("CLUSTER INFO").contains("cluster_state:ok"));
    node.fill("{dead}", 2000).unwrap();
    let sidecar = home.serve(&format!(
        "--upstream rediss://127.0.0.1:{port} --tls-cert client.pem --tls-key client.key --tls-ca ca.pem \
         --listen-cert server.pem --listen-key server.key --listen-ca ca.pem"
    ));
    let size = |identity| try_call::<u64>(&mut tls_client(&home, &sidecar, identity)?, "DBSIZE");
    assert!(size(None).is_err());
    assert_eq!(size(Some("client")), Ok(2000));
    assert_eq!(home.job("purge --all --execute")["changed"], 2000);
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
fn tls_is_verified_on_both_sides_and_each_failure_is_named() {
    let home = Home::new();
    let (server, port) = tls_server(&home, "");
    server.fill("dead:", 3000).unwrap();
    let (url, identity) = (
        format!("--upstream rediss://127.0.0.1:{port}"),
        "--tls-cert client.pem --tls-key client.key",
    );
    for (flags, cause) in [
        (format!("{url} {identity}"), "UnknownIssuer"),
        (format!("{url} {identity} --tls-ca stranger.pem"), "UnknownIssuer"),
        (
            format!("{} {identity} --tls-ca ca.pem", url.replace("127.0.0.1", "localhost")),
            "not valid for name",
        ),
        (format!("{url} --tls-ca ca.pem"), "client certificate"),
        (format!("{url} --tls-ca client.key"), "holds no PEM certificate"),
    ] {
        home.run(&format!("purge --all {flags}")).exits(1).says(cause);
    }
    let sidecar = home.serve(&format!(
        "{url} {identity} --tls-ca ca.pem --listen-cert server.pem --listen-key server.key"
    ));
    assert_eq!(home.job("purge --all --execute")["changed"], 3000);

    let (mut connection, value) = (tls_client(&home, &sidecar, None).unwrap(), vec![7u8; 20 << 20]);
    redis::cmd("SET").arg("large").arg(&value).exec(&mut connection).unwrap();
    assert!(redis::cmd("GET").arg("large").query::<Vec<u8>>(&mut connection).unwrap() == value);
}

#[test]
fn a_login_comes_from_the_url_a_variable_or_a_file_and_is_never_shown() {
    let (server, home) = (server(""), Home::new());
    server.run("ACL SETUSER ops on >s3cret ~* +@all");
    server.run("SET a 1");
    server.run("ACL SETUSER default off");
    home.write("password", "\u{feff}s3cret\r\n");
    let address = server.address();
    let from_variable = Running::start(
        home.command(&format!("purge --all --user ops --upstream {address}"))
            .env("SLACKTIDE_PASSWORD", "s3cret"),
    );
    let outcomes = [
        from_variable.finish().exits(0),
        home.run(&format!("purge --all --upstream redis://ops:s3cret@{address}"))
            .exits(0)
            .says("To do it"),
        home.run(&format!("purge --all --upstream {address} --user ops --password-file password"))
            .exits(0),
        home.run(&format!("purge --all --upstream redis://ops:s3cret2@{address}"))
            .exits(1)
            .says("wrong password for user ops"),
        home.run(&format!(
            "serve --listen 127.0.0.1:0 --admin 127.0.0.1:0 --upstream redis://x:s3cret@{address}"
        ))
        .exits(1)
        .says("wrong password"),
        home.run(&format!("purge --all --upstream {address}")).exits(1).says("needs a password"),
        home.run("purge --all --upstream http://ops:s3cret@host").exits(2).says("scheme"),
        home.run("jobs --json").exits(0),
    ];
    assert!(
        outcomes
            .iter()
            .all(|outcome| !format!("{}{}", outcome.stdout, outcome.stderr).contains("s3cret"))
    );
}

fn scans(server: &Server) -> u64 {
    let stats = server.info("commandstats");
    stats
        .text("cmdstat_scan")
        .and_then(|text| text.split(['=', ',']).nth(1)?.parse().ok())
        .unwrap_or(0)
}

#[test]
fn scan_on_replica_walks_the_replica_and_checks_on_the_primary() {
    let stack = Stack::filled(30_000);
    stack.server.run("EXPIRE dead:1 9999");
    stack.job("purge --prefix dead: --no-ttl --scan-on replica --execute --detach");
    stack.await_hold(1, "no replica to scan");
    let replica = replica_of(&stack.server, "");
    assert_eq!(stack.job("watch 1")["changed"], 29_999);
    assert!(scans(&stack.server) == 0 && scans(&replica) > 0);
}

#[test]
fn a_stale_or_resyncing_replica_never_gives_a_false_done() {
    let stack = Stack::filled(0);
    let replica = replica_of(&stack.server, "");
    // A paused replica answers, but applies nothing.
    replica.run("CLIENT PAUSE 60000 WRITE");
    stack.server.fill("dead:", 12_000).unwrap();
    stack.job("purge --prefix dead: --scan-on replica --execute --max-rate 6000 --detach");
    stack.await_hold(1, "replica_lag");
    replica.run("CLIENT UNPAUSE");
    stack.await_changes(1, 1);
    replica.run("REPLICAOF NO ONE");
    replica.run("FLUSHALL");
    stack.await_hold(1, "replica");
    replica.run(&format!("REPLICAOF 127.0.0.1 {}", stack.server.port));
    stack.job("watch 1");
    await_in_sync(&stack.server, &replica);
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn two_sidecars_on_one_server_both_finish() {
    let (stack, other) = (Stack::filled(60_000), Home::new());
    stack.server.fill("also:", 60_000).unwrap();
    let _second: Sidecar = other.serve(&format!("--upstream {}", stack.server.address()));
    let purges = [
        stack.spawn("purge --prefix dead: --execute"),
        other.spawn("purge --prefix also: --execute"),
    ];
    purges.into_iter().for_each(|purge| drop(purge.finish().exits(0).says("60,000 of")));
    stack.sidecar.process.signal(Signal::TERM).unwrap();
    assert_eq!(stack.server.size(), 100);
}
