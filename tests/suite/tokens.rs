//! `--password-command`.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::stand_ins::answering;
use crate::support::{Ask, Home, Raw, server};

const COMMAND: &str = "--user ops --password-command 'echo >> runs; cat token'";

#[test]
fn a_job_outlives_its_token_and_no_token_is_shown_or_stored() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 6000).unwrap();
    server.run("ACL SETUSER ops on >first-t0ken ~* +@all");
    home.write("token", "first-t0ken\n");
    home.job(&format!(
        "purge --all --execute --max-rate 2000 --detach --upstream {} {COMMAND}",
        server.address()
    ));
    home.await_changes(1, 1);
    assert_eq!(home.sorted_lines("runs").len(), 2, "once for the command, and once for its job");

    std::fs::remove_file(home.path("token")).unwrap();
    server.run("ACL SETUSER ops resetpass >second-t0ken");
    server.run("CLIENT KILL USER ops");
    home.await_hold(1, "--password-command failed");
    home.write("token", "first-t0ken");
    home.await_hold(1, "is refused");
    home.write("token", "second-t0ken");
    let said = home.run("watch 1 --json").exits(0).stdout;
    assert_eq!(server.size(), 0);
    let stored = std::fs::read_to_string(home.path("state/jobs/1/state.json")).unwrap();
    assert!(
        ![said, stored].iter().any(|text| text.contains("t0ken") || text.contains("cat token"))
    );
}

#[test]
fn a_command_that_gives_no_token_says_why_and_keeps_no_client_out() {
    let (server, home) = (server("requirepass s3cret"), Home::new());
    let upstream = format!("--upstream {}", server.address());
    for (command, cause) in [
        ("echo s3cret >&2; exit 3", "exit status: 3"),
        ("no-such-program s3cret", "not on PATH"),
        ("true", "printed nothing"),
        ("echo s3cret; echo more", "several lines"),
        ("echo s3cret2", "wrong password"),
    ] {
        let outcome = home.run(&format!("sample {upstream} --password-command '{command}'"));
        assert!(!outcome.exits(1).says(cause).stderr.contains("s3cret"));
    }
    home.run(&format!("sample {upstream} --password-command true --password-file f")).exits(2);
    for command in ["false", "while echo; do sleep 1; done"] {
        let sidecar = home.serve(&format!("{upstream} --password-command '{command}'"));
        Raw::to(&sidecar.presence.listen.to_string()).send("AUTH s3cret\n").until("+OK");
        assert!(!sidecar.log().contains("did not end within"));
    }
}

/// A stand-in gives Memorystore's errors.
#[test]
fn a_login_that_fails_for_the_moment_is_tried_again() {
    let (server, home) = (server(""), Home::new());
    server.run("ACL SETUSER ops on >token ~* +@all");
    server.run("SET a 1");
    home.write("token", "token");
    let (behind, logins) = (server.address(), AtomicUsize::new(0));
    let address = answering(
        move || behind.clone(),
        move |words, behind| match (words[0] == b"AUTH").then(|| logins.fetch_add(1, SeqCst) % 4) {
            Some(0) => Ok(b"-ERR_IAM_EXHAUSTED quota exceeded\r\n".into()),
            Some(1) => Ok(b"-ERR_IAM_OTHER backend error\r\n".into()),
            _ => behind.ask(words),
        },
    );
    let purge = format!("purge --all --execute --upstream {} {COMMAND}", address.unwrap());
    assert_eq!(home.job(&purge)["changed"], 1);
}
