//! The main job under other traffic and targets, over TLS, and started in other ways.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use slacktide::demo::{await_condition, free_port};
use slacktide::jobs::State;

use crate::purge::{PURGE, refill};
use crate::rig::{MILLION, Rig, TARGET, beside, call, pinned_server};
use crate::trial::{Trial, heading, timed};

const POLICY: &str = "[policy.dead]\nevery = '1s'\n\
                      job = { task = 'purge', select.prefix = ['dead:'], execute = true }";

fn purge(rig: &Rig, name: &str) -> Result<()> {
    refill(rig)?;
    let client = rig.client()?;
    let for_ten_seconds = || {
        let id = rig.job(&format!("{PURGE} --detach"))?.id;
        let report = client.report(id, Duration::from_secs(10))?;
        if report.state == State::Running {
            println!("stopped after 10 s, with the hold {:?}", report.hold);
            client.control(id, slacktide::admin::Verb::Cancel)?;
        }
        Ok(report.changed)
    };
    Trial::run(rig, name, &rig.proxy(), || timed(for_ten_seconds)).map(drop)
}

fn traffic_and_targets() -> Result<()> {
    let mut rig = Rig::start(MILLION)?;
    rig.noise_limit = TARGET;
    for per_second in [100.0, 40_000.0, 10_000.0] {
        rig.requests_per_second = per_second;
        purge(&rig, &format!("{per_second} GET/s"))?;
    }
    refill(&rig)?;
    let (mut stream, mut replies) = (TcpStream::connect(rig.proxy())?, [0; 500 * 13]);
    let pipeline = || {
        stream.write_all("GET live:1\r\n".repeat(500).as_bytes())?;
        stream.read_exact(&mut replies)?;
        std::thread::sleep(Duration::from_millis(20));
        Ok(())
    };
    beside(pipeline, || Trial::slacktide(&rig, "and 50 pipelines of 500 a second", PURGE))?;
    let client = rig.client()?;
    for (micros, per_second) in
        [(5000, 40_000.0), (5000, 10_000.0), (20_000, 10_000.0), (500, 2000.0)]
    {
        rig.requests_per_second = per_second;
        rig.target = Some(Duration::from_micros(micros));
        client.set_target(format!("{micros}us").parse().map_err(anyhow::Error::msg)?)?;
        purge(&rig, &format!("a target of {micros} µs, {per_second} GET/s"))?;
    }
    Ok(())
}

/// TLS to the server, on the clients' connections and the job's.
fn tls_then_api_and_policy() -> Result<()> {
    let (folder, port) = (tempfile::tempdir()?, free_port());
    let [cert, key, config] =
        ["cert", "key", "config"].map(|name| folder.path().join(name).display().to_string());
    let signed = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    std::fs::write(&cert, signed.cert.pem())?;
    std::fs::write(&key, signed.signing_key.serialize_pem())?;
    std::fs::write(&config, "")?;
    let start = |server_config: &str, flags: &[&str]| {
        let server = pinned_server(server_config)?;
        call::<()>(&server, "DEBUG POPULATE 1000000 live")?;
        let (address, target) = (server.address(), ["--target", "1ms"]);
        let plain = ["--upstream", &address, "--config", &config];
        Rig::in_front_of(
            server,
            &[if flags.is_empty() { &plain } else { flags }, &target].concat(),
            MILLION,
        )
    };
    let tls =
        format!("tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-auth-clients no");
    purge(
        &start(&tls, &["--upstream", &format!("rediss://127.0.0.1:{port}"), "--tls-ca", &cert])?,
        "TLS",
    )?;

    let rig = start("", &[])?;
    let client = rig.client()?;
    let await_end = |id| loop {
        let report = client.report(id, Duration::from_secs(10))?;
        if report.state != State::Running {
            return Ok(report.changed);
        }
    };
    purge(&rig, "by the CLI")?;
    refill(&rig)?;
    let spec =
        serde_json::json!({"task": "purge", "select": {"prefix": ["dead:"]}, "execute": true});
    let spec = serde_json::from_value(spec)?;
    Trial::run(&rig, "by the API", &rig.proxy(), || timed(|| await_end(client.submit(&spec)?.id)))?;
    refill(&rig)?;
    Trial::run(&rig, "by a policy", &rig.proxy(), || {
        std::fs::write(&config, POLICY)?;
        rig.sidecar.process.signal(Signal::HUP)?;
        let id = await_condition("the policy's job", || {
            Ok(client.reports()?.iter().find(|it| it.policy.is_some()).map(|it| it.id))
        })?;
        timed(|| await_end(id))
    })
    .map(drop)
}

pub fn run() -> Result<()> {
    heading();
    traffic_and_targets()?;
    tls_then_api_and_policy()
}
