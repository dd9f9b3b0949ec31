//! TLS to the server and to clients.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use slacktide::demo::{Server, Sidecar};

use crate::support::{Ask, Home, eventually, server, try_call};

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
