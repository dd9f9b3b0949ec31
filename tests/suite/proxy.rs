//! Traffic first, and no new way in.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use slacktide::demo::Sidecar;

use crate::support::{Ask, Home, Raw, Stack, descriptors, eventually, memory, server, try_call};

fn ping(address: &str) -> String {
    Raw::to(address).send("PING\r\n").until("\r\n")
}

#[test]
fn with_the_server_down_clients_get_an_error_and_later_service() {
    let mut stack = Stack::new();
    let mut before = Raw::to(&stack.proxy());
    before.send("PING\r\n").until("+PONG\r\n");
    stack.server.process.kill();
    assert_eq!(before.rest(), "");
    let refusal = Raw::to(&stack.proxy()).send("PING\r\n").rest();
    assert!(
        refusal.starts_with("-ERR slacktide: cannot reach the server") && refusal.ends_with("\r\n"),
        "{refusal}"
    );
    stack.server.restart().unwrap();
    assert_eq!(ping(&stack.proxy()), "+PONG\r\n");
}

#[test]
fn running_out_of_descriptors_does_not_end_the_process() {
    let (server, home) = (server(""), Home::new());
    let mut command =
        home.limited("-n 64", &format!("serve --threads 1 --upstream {}", server.address()));
    let sidecar = Sidecar::start(&mut command, &home.state_dir()).unwrap();
    let address = sidecar.presence.listen.to_string();
    let crowd: Vec<_> = (0..300).map(|_| TcpStream::connect(&address).unwrap()).collect();
    eventually("descriptors to run out", || sidecar.log().contains("cannot accept a client"));
    drop(crowd);
    eventually("service", || ping(&address) == "+PONG\r\n");
}

#[test]
fn a_client_that_never_reads_costs_no_memory_and_disturbs_nobody() {
    let stack = Stack::new();
    stack.server.run("SETRANGE big 999999 x");
    let mut greedy = Raw::to(&stack.proxy());
    greedy.send("GET big\n".repeat(300)).send("SET asked 1\n");
    eventually("the server to have answered", || stack.server.size() == 2);
    assert_eq!(ping(&stack.proxy()), "+PONG\r\n");
    assert!(memory(stack.sidecar.presence.pid) < 60_000);
}

#[test]
fn a_header_that_claims_two_billion_elements_costs_no_memory() {
    let stack = Stack::new();
    // The server waits for the elements of the first, and refuses the second.
    let mut waiting = Raw::to(&stack.proxy());
    waiting.send("*1000000\r\n$4\r\nMGET\r\n");
    let [direct, proxied] = [stack.server.address(), stack.proxy()]
        .map(|address| Raw::to(&address).send("*2147483648\r\n").rest());
    assert!(proxied == direct && direct.contains("invalid multibulk length"), "{proxied}");
    assert_eq!(ping(&stack.proxy()), "+PONG\r\n");
    assert!(memory(stack.sidecar.presence.pid) < 60_000);
}

/// No real server nests so deep, so a stand-in answers.
#[test]
fn a_reply_nested_10_000_deep_passes_and_is_still_measured() {
    let (real, home, reply) = (server(""), Home::new(), "*1\r\n".repeat(10_000) + ":7\r\n");
    let address = crate::stand_ins::canned(real.address(), "NEST\n", reply.clone()).unwrap();
    let sidecar = home.serve(&format!("--upstream {address}"));
    let mut client = Raw::to(&sidecar.presence.listen.to_string());
    assert_eq!(client.send("NEST\n").until(":7\r\n"), reply);
    assert_eq!(client.send("PING\n").until("\r\n"), "+PONG\r\n");
    assert_eq!(home.job("clients")[0]["measured"], true);
}

#[test]
fn connections_that_come_and_go_leave_nothing_behind() {
    let stack = Stack::new();
    let (address, pid) = (stack.proxy(), stack.sidecar.presence.pid);
    let before = descriptors(pid);
    for request in
        ["PING\r\n", "", "*2\r\n$3\r\nGET", "BLPOP never 0\r\n"].iter().cycle().take(1000)
    {
        Raw::to(&address).send(request);
    }
    assert_eq!(ping(&address), "+PONG\r\n");
    eventually("every connection to be closed", || {
        stack.job("clients") == serde_json::json!([]) && descriptors(pid) <= before + 2
    });
}

#[test]
fn unix_sockets_work_on_both_sides() {
    let home = Home::new();
    let (inner, outer) = (home.path("server.sock"), home.path("proxy.sock"));
    let server = server(&format!("unixsocket {}", inner.display()));
    let _sidecar = home.serve(&format!(
        "--upstream unix://{} --listen unix://{}",
        inner.display(),
        outer.display()
    ));
    let (mut client, mut reply) = (UnixStream::connect(outer).unwrap(), String::new());
    client.write_all(b"SET dead:1 x\nQUIT\n").unwrap();
    client.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "+OK\r\n+OK\r\n");
    assert_eq!(home.job("purge --prefix dead: --execute")["changed"], 1);
    assert_eq!(server.size(), 0);
}

#[test]
fn clients_never_get_the_sidecars_login() {
    let (server, home) = (server("requirepass s3cret"), Home::new());
    let sidecar = home.serve(&format!("--upstream redis://:s3cret@{}/2", server.address()));
    let mut client = Raw::to(&sidecar.presence.listen.to_string());
    assert!(client.send("GET a\n").until("\r\n").starts_with("-NOAUTH"));
    assert!(client.send("AUTH s3cret\nCLIENT INFO\nQUIT\n").rest().contains(" db=0 "));
}

#[test]
fn a_public_listener_needs_a_server_with_a_password() {
    let (server, home) = (server(""), Home::new());
    let flags = format!("--upstream {} --listen 0.0.0.0:0", server.address());
    home.run(&format!("serve {flags} --admin 127.0.0.1:0")).exits(1).says("--allow-public");
    let local =
        |sidecar: &Sidecar| sidecar.presence.listen.to_string().replace("0.0.0.0", "127.0.0.1");
    assert_eq!(ping(&local(&home.serve(&format!("{flags} --allow-public")))), "+PONG\r\n");

    let mut admin = server.connect().unwrap();
    try_call::<()>(&mut admin, "CONFIG SET requirepass s3cret").unwrap();
    try_call::<()>(&mut admin, "AUTH s3cret").unwrap();
    let sidecar = home.serve(&flags);
    assert!(ping(&local(&sidecar)).starts_with("-NOAUTH"));
    try_call::<()>(&mut admin, "CONFIG SET requirepass ''").unwrap();
    eventually("the listener to shut", || ping(&local(&sidecar)).contains("needs no password"));
}

#[test]
fn without_the_password_only_clients_that_had_it_stay_and_the_check_keeps_its_connection() {
    let (server, home) = (server("requirepass s3cret"), Home::new());
    let sidecar =
        home.serve(&format!("--upstream redis://:s3cret@{} --listen 0.0.0.0:0", server.address()));
    let proxy = sidecar.presence.listen.reachable().to_string();
    let [mut stranger, mut guesser, mut app, mut modern] = [(); 4].map(|()| Raw::to(&proxy));
    stranger.send("GET a\n").until("required.\r\n");
    guesser.send("AUTH wrong\n").until("\r\n");
    app.send("AUTH s3cret\n").until("+OK\r\n");
    modern.send("HELLO 3 AUTH default s3cret\nPING\n").until("+PONG\r\n");

    let mut admin = crate::support::connect(&format!("redis://:s3cret@{}", server.address()));
    let mut stat = |name: &str| {
        let info =
            slacktide::upstream::Info::from(try_call::<String>(&mut admin, "INFO all").unwrap());
        info.text(name).unwrap().trim_start_matches("count=").parse::<u64>().unwrap()
    };
    let mut await_checks = |more| {
        let checks = stat("errorstat_NOAUTH");
        eventually("more checks", || stat("errorstat_NOAUTH") >= checks + more);
        stat("total_connections_received")
    };
    assert_eq!(await_checks(3), await_checks(5));
    // A check that times out turns nobody away.
    server.process.signal(rustix::process::Signal::STOP).unwrap();
    eventually("the probe to time out", || home.job("status")["servers"][0]["error"].is_string());
    let mut late = Raw::to(&proxy);
    late.send("AUTH s3cret\n");
    server.process.signal(rustix::process::Signal::CONT).unwrap();
    assert_eq!(late.until("\r\n"), "+OK\r\n");
    await_checks(2);

    try_call::<()>(&mut admin, "CONFIG SET requirepass ''").unwrap();
    assert_eq!((stranger.rest(), guesser.rest()), (String::new(), String::new()));
    eventually("a warning", || sidecar.log().contains("turns new clients away"));
    home.run("status").says("new clients are turned away");
    for client in [&mut app, &mut modern] {
        client.send("PING\n").until("+PONG\r\n");
    }
}

#[test]
fn a_loopback_listener_does_not_open_a_private_socket_to_every_local_user() {
    let home = Home::new();
    let socket = home.path("server.sock").display().to_string();
    let server = server(&format!("unixsocket {socket}\nunixsocketperm 700"));
    let upstream = format!("--upstream unix://{socket}");
    home.run(&format!("serve {upstream} --listen 127.0.0.1:0 --admin 127.0.0.1:0"))
        .exits(1)
        .says("private socket");
    let ping_through =
        |flags| ping(&home.serve(&format!("{upstream} {flags}")).presence.listen.to_string());
    assert_eq!(ping_through("--allow-public"), "+PONG\r\n");
    server.run("CONFIG SET requirepass s3cret");
    assert!(ping_through("").starts_with("-NOAUTH"));
}

#[test]
fn a_sidecar_is_not_its_own_upstream() {
    let port = slacktide::demo::free_port();
    let flags =
        format!("--upstream localhost:{port} --listen 127.0.0.1:{port} --admin 127.0.0.1:0");
    Home::new().run(&format!("serve {flags}")).exits(1).says("own listener");
}

#[test]
fn a_unix_listener_that_is_open_to_all_does_not_open_a_private_socket() {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let [inner, outer] =
        ["inner", "outer"].map(|name| folder.path().join(name).display().to_string());
    let _server = server(&format!("unixsocket {inner}\nunixsocketperm 700"));
    let serve =
        format!("serve --upstream unix://{inner} --listen unix://{outer} --admin 127.0.0.1:0");
    let home = Home::new();
    crate::support::Running::start(&mut home.limited("-c 0; umask 0", &serve))
        .finish()
        .exits(1)
        .says("private socket");
}

#[test]
fn a_server_with_no_ping_is_still_seen_to_need_a_password() {
    let (server, home) = (server("requirepass s3cret\nrename-command PING ''"), Home::new());
    let sidecar = home.serve(&format!("--upstream {} --listen 0.0.0.0:0", server.address()));
    Raw::to(&sidecar.presence.listen.reachable().to_string()).send("AUTH s3cret\n").until("+OK");
}
