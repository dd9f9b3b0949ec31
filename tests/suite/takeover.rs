//! An upgrade keeps every connection, and a drain loses nothing.

use std::io::Read;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use slacktide::admin::Presence;
use slacktide::demo::{Sidecar, free_port};

use crate::cluster_support::Cluster;
use crate::support::{Ask, Home, Raw, Stack, eventually, server, try_call};

/// Returns once the old sidecar has ended well. Gives its log.
pub fn take_over(home: &Home, sidecar: &mut Sidecar, flags: &str) -> String {
    let mut old = std::mem::replace(sidecar, home.serve(&format!("--takeover {flags}")));
    assert!(old.process.await_exit().unwrap().success());
    old.log()
}

fn upgrade(stack: &mut Stack) {
    let log = take_over(
        &stack.home,
        &mut stack.sidecar,
        &format!("--upstream {}", stack.server.address()),
    );
    assert!(!log.contains("WARN") && !log.contains("drained"), "{log}");
}

fn await_blocked(stack: &Stack, count: u64) {
    eventually("blocked clients", || {
        stack.server.info("clients").number("blocked_clients") == Some(count)
    });
}

#[test]
fn ten_takeovers_lose_and_double_no_message_and_no_queue_item() {
    let mut stack = Stack::new();
    let (is_over, sent) = (AtomicBool::new(false), AtomicU64::new(0));
    let [mut producer, subscribers @ .., first, second] = [(); 5].map(|()| stack.client());
    let (heard, mut taken) = std::thread::scope(|scope| {
        let subscribers = subscribers.map(|mut connection| {
            scope.spawn(move || {
                let mut news = connection.as_pubsub();
                news.subscribe("news").unwrap();
                let messages =
                    std::iter::repeat_with(|| news.get_message().unwrap().get_payload().unwrap());
                messages.take_while(|number| *number != 0).collect::<Vec<u64>>()
            })
        });
        let workers = [first, second].map(|mut connection| {
            scope.spawn(move || {
                let items = std::iter::repeat_with(|| {
                    try_call::<(String, u64)>(&mut connection, "BRPOP queue 0").unwrap().1
                });
                items.take_while(|number| *number != 0).collect::<Vec<u64>>()
            })
        });
        eventually("subscribers", || {
            stack.server.call::<(String, u64)>("PUBSUB NUMSUB news").1 == 2
        });
        scope.spawn(|| {
            let mut send = |number| {
                redis::pipe()
                    .atomic()
                    .publish("news", number)
                    .lpush("queue", number)
                    .exec(&mut producer)
                    .unwrap()
            };
            while !is_over.load(SeqCst) {
                send(sent.fetch_add(1, SeqCst) + 1);
            }
            send(0);
            send(0);
        });
        for _ in 0..10 {
            let before = sent.load(SeqCst);
            upgrade(&mut stack);
            eventually("traffic", || sent.load(SeqCst) > before + 200);
        }
        is_over.store(true, SeqCst);
        (subscribers.map(|it| it.join().unwrap()), workers.map(|it| it.join().unwrap()).concat())
    });
    taken.sort_unstable();
    let all: Vec<u64> = (1..=sent.into_inner()).collect();
    assert!(taken == all && heard.iter().all(|heard| *heard == all));
}

#[test]
fn a_connection_goes_on_from_any_state() {
    let mut stack = Stack::new();
    stack.server.run("SETRANGE big 29999999 x");
    let [mut blocked, mut in_multi, mut half_sent, mut half_read, mut half_closed] =
        [(); 5].map(|()| Raw::to(&stack.proxy()));
    blocked.send("BLPOP queue 0\nPING\n");
    in_multi.send("SELECT 3\nMULTI\nINCR n\n").until("+QUEUED\r\n");
    half_sent.send("PING\r\n*2\r\n$4\r\nECHO\r\n$4\r\nab").until("+PONG\r\n");
    half_read.send("GET big\n").until("$30000000\r\n");
    half_closed.send("SETRANGE small 99999 x\nGET small\n").until(":100000\r\n");
    // A server drops what it has not yet written when its client closes.
    eventually("the whole reply to leave the server", || {
        let clients = stack.server.call::<String>("CLIENT LIST");
        clients.lines().any(|it| it.contains(" obl=0 oll=0 ") && it.contains(" cmd=get "))
    });
    half_closed.0.shutdown(std::net::Shutdown::Write).unwrap();
    await_blocked(&stack, 1);
    upgrade(&mut stack);
    upgrade(&mut stack);

    stack.server.run("LPUSH queue item");
    blocked.until("item\r\n+PONG\r\n");
    in_multi.send("EXEC\nCLIENT INFO\n").until("*1\r\n:1\r\n");
    in_multi.until(" db=3 ");
    assert_eq!(half_sent.send("cd\r\n").until("cd\r\n"), "$4\r\nabcd\r\n");
    let mut value = vec![1; 30_000_002];
    half_read.0.read_exact(&mut value).unwrap();
    assert!(value.ends_with(b"x\r\n") && value[..29_999_999].iter().all(|byte| *byte == 0));
    assert!(half_closed.rest().ends_with("x\r\n"));
    let clients = stack.job("clients");
    assert!(clients.as_array().unwrap().iter().all(|it| it["measured"] == true), "{clients}");
}

#[test]
fn a_clusters_clients_keep_their_connections_and_their_redirects() {
    let (mut cluster, home) = (Cluster::with("cluster-require-full-coverage no"), Home::new());
    let mut sidecar = home.serve(&cluster.upstream());
    let mut client = Raw::to(&sidecar.presence.listen.to_string());
    let before = client.send("GET a\n").until("\r\n");
    let door = before.trim().rsplit(' ').next().unwrap();
    let mut redirected = Raw::to(door);
    redirected.send("SET a 1\n").until("+OK\r\n");
    take_over(&home, &mut sidecar, &cluster.upstream());
    assert_eq!(client.send("GET a\n").until("\r\n"), before);
    // The URL names this node.
    cluster.nodes[1].process.kill();
    take_over(&home, &mut sidecar, &cluster.upstream());
    redirected.send("GET a\n").until("1\r\n1\r\n");
}

#[test]
fn a_successor_that_cannot_reach_its_upstream_displaces_nobody() {
    let stack = Stack::new();
    let mut client = stack.client();
    let flags = "--listen 127.0.0.1:0 --admin 127.0.0.1:0";
    for upstream in ["127.0.0.1:PORT", "redis+sentinel://127.0.0.1:PORT/main"] {
        let upstream = upstream.replace("PORT", &free_port().to_string());
        stack
            .run(&format!("serve --takeover {flags} --upstream {upstream}"))
            .exits(1)
            .says("the running sidecar stays");
    }
    assert_eq!(try_call(&mut client, "INCR n"), Ok(1));
    assert_eq!(try_call(&mut stack.client(), "INCR n"), Ok(2));
    assert_eq!(stack.job("status")["is_stopping"], false);
}

#[test]
fn a_successor_with_no_login_or_too_few_descriptors_displaces_nobody() {
    let (server, home) = (server("requirepass pw"), Home::new());
    let sidecar = home.serve(&format!("--upstream redis://:pw@{}", server.address()));
    let mut clients = [(); 40].map(|()| Raw::to(&sidecar.presence.listen.to_string()));
    clients.iter_mut().for_each(|client| drop(client.send("AUTH pw\n").until("+OK\r\n")));
    let serve = "serve --takeover --listen 127.0.0.1:0 --admin 127.0.0.1:0 --upstream";
    home.run(&format!("{serve} {}", server.address())).exits(1).says("needs a password");
    let mut limited = home.limited("-n 64", &format!("{serve} redis://:pw@{}", server.address()));
    crate::support::Running::start(&mut limited).finish().exits(1).says("descriptors");
    clients.iter_mut().for_each(|client| drop(client.send("PING\n").until("+PONG\r\n")));
}

#[test]
fn clients_do_not_stay_on_a_server_that_the_successor_does_not_name() {
    let (mut stack, other) = (Stack::new(), server(""));
    let mut client = Raw::to(&stack.proxy());
    client.send("PING\n").until("+PONG\r\n");
    let log =
        take_over(&stack.home, &mut stack.sidecar, &format!("--upstream {}", other.address()));
    assert!(log.contains("drained") && client.rest().is_empty(), "{log}");
    assert_eq!(try_call(&mut stack.client(), "INCR n"), Ok(1));
    assert_eq!(other.size(), 1);
}

#[test]
fn a_blocked_client_that_leaves_a_drain_swallows_no_item() {
    let stack = Stack::new();
    let [mut leaving, mut staying] = [(); 2].map(|()| Raw::to(&stack.proxy()));
    leaving.send("BRPOP queue 0\n");
    staying.send("BRPOP other 0\n");
    await_blocked(&stack, 2);
    stack.sidecar.process.signal(Signal::TERM).unwrap();
    eventually("the drain", || stack.sidecar.log().contains("stopping"));
    leaving.send("PING\n");
    drop(leaving);
    await_blocked(&stack, 1);
    stack.server.run("LPUSH queue item");
    assert_eq!(stack.server.call::<u64>("LLEN queue"), 1);
    stack.server.run("LPUSH other item");
    assert!(staying.rest().ends_with("item\r\n"));
}

/// Ends a sidecar that is no child of the test.
struct Grandchild(Pid);

impl Drop for Grandchild {
    fn drop(&mut self) {
        kill_process(self.0, Signal::KILL).ok();
    }
}

/// A socket stands in for systemd.
#[test]
fn sigusr2_starts_a_successor_that_tells_systemd_before_the_old_process_ends() {
    let (server, home) = (server(""), Home::new());
    let systemd = UnixDatagram::bind(home.path("notify")).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let told = || {
        let mut message = [0; 100];
        let length = systemd.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    let mut serve = home.command(&format!("serve --upstream {}", server.address()));
    let mut old =
        Sidecar::start(serve.env("NOTIFY_SOCKET", home.path("notify")), &home.state_dir()).unwrap();
    assert_eq!(told(), format!("MAINPID={}\nREADY=1\n", old.presence.pid));
    let mut client = Raw::to(&old.presence.listen.to_string());
    client.send("MULTI\n").until("+OK\r\n");

    old.process.signal(Signal::USR2).unwrap();
    assert!(old.process.await_exit().unwrap().success());
    let pid = Presence::find(&home.state_dir()).unwrap().pid;
    let _successor = Grandchild(Pid::from_raw(pid as i32).unwrap());
    systemd.set_nonblocking(true).unwrap();
    assert_eq!(told(), format!("MAINPID={pid}\nREADY=1\n"));
    client.send("EXEC\n").until("*0\r\n");
}
