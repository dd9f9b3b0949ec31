//! Every kind of job through each interface, over TLS, a round trip away, and on a cluster.

use anyhow::Result;
use slacktide::demo::free_port;

use crate::cluster::Cluster;
use crate::features::{Way, time_each};
use crate::rig::{Rig, call, pinned_server};
use crate::trial::heading;

const KEYS: u64 = 500_000;

fn on_one_server(rig: &Rig, label: &str, way: Way) -> Result<()> {
    time_each(rig, label, way, || rig.populate("dead", KEYS).and_then(|()| rig.finish_rehashing()))
}

pub fn interfaces() -> Result<()> {
    heading();
    let rig = Rig::start(KEYS)?;
    [Way::Cli, Way::Api, Way::Policy]
        .into_iter()
        .try_for_each(|way| on_one_server(&rig, &format!("{way:?}"), way))
}

/// TLS to the server, on the clients' connections and the job's.
fn over_tls() -> Result<Rig> {
    let (folder, port) = (tempfile::tempdir()?, free_port());
    let [cert, key] = ["cert", "key"].map(|name| folder.path().join(name).display().to_string());
    let signed = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    std::fs::write(&cert, signed.cert.pem())?;
    std::fs::write(&key, signed.signing_key.serialize_pem())?;
    let server = pinned_server(&format!(
        "tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-auth-clients no"
    ))?;
    call::<()>(&server, &format!("DEBUG POPULATE {KEYS} live"))?;
    let upstream = format!("rediss://127.0.0.1:{port}");
    Rig::in_front_of(server, &["--upstream", &upstream, "--tls-ca", &cert, "--target", "1ms"], KEYS)
}

pub fn deployments() -> Result<()> {
    heading();
    on_one_server(&over_tls()?, "TLS", Way::Cli)?;
    on_one_server(&crate::distant::a_round_trip_away(KEYS)?, "1 ms away", Way::Cli)?;
    let cluster = Cluster::start(KEYS)?;
    time_each(&cluster.rig, "cluster", Way::Cli, || cluster.fill("dead", KEYS))
}
