//! TLS to the server and to clients.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use slacktide::demo::{Server, Sidecar};

use crate::support::{Ask, Home, server, try_call};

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
    serve_certificate(home, config)
}

/// A server with `server.pem`, and its TLS port.
fn serve_certificate(home: &Home, config: &str) -> (Server, u16) {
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
    node.serve_all_slots();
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
    let serve = format!(
        "{url} {identity} --tls-ca ca.pem --listen-cert server.pem --listen-key server.key"
    );
    home.run(&format!("serve {serve} --listen 127.0.0.1:0 --admin 127.0.0.1:0"))
        .exits(1)
        .says("the sidecar's client certificate");
    let serve = format!("{serve} --allow-public");
    let mut sidecar = home.serve(&serve);
    let log = crate::takeover::take_over(&home, &mut sidecar, &serve);
    assert!(log.contains("drained"), "{log}");
    assert_eq!(home.job("purge --all --execute")["changed"], 3000);

    let (mut connection, value) = (tls_client(&home, &sidecar, None).unwrap(), vec![7u8; 20 << 20]);
    redis::cmd("SET").arg("large").arg(&value).exec(&mut connection).unwrap();
    assert!(redis::cmd("GET").arg("large").query::<Vec<u8>>(&mut connection).unwrap() == value);
}
/// Runs OpenSSL as guides to Redis do. `KEY` stands for the flags that make a key.
fn openssl(home: &Home, script: &str) -> String {
    let script = script.replace("KEY", "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes");
    let mut shell = home.prepare(std::process::Command::new("sh"));
    crate::support::Running::start(shell.args(["-ec", &script])).finish().exits(0).stdout
}

/// Writes `ca.pem`, and a `server.pem` from it with this CN and these extensions.
fn issue(home: &Home, common_name: &str, extensions: &str) {
    home.write("extensions", extensions);
    let flag = if extensions.is_empty() { "" } else { "-extfile extensions" };
    openssl(
        home,
        &format!(
            "openssl req -x509 KEY -keyout ca.key -out ca.pem -subj /CN=ca
         openssl req -x509 KEY -keyout impostor.key -out impostor.pem -subj /CN=ca
         openssl req -new KEY -keyout server.key -subj /CN={common_name} |
           openssl x509 -req -CA ca.pem -CAkey ca.key -set_serial 1 {flag} -out server.pem"
        ),
    );
}

fn purge(home: &Home, port: u16, flags: &str) -> crate::support::Outcome {
    home.run(&format!("purge --all --upstream rediss://localhost:{port} {flags}"))
}

#[test]
fn a_private_ca_may_name_the_host_in_the_cn_alone() {
    for (extensions, protocol) in
        [("", "TLSv1.2"), ("", "TLSv1.3"), ("keyUsage=digitalSignature", "TLSv1.3")]
    {
        let home = Home::new();
        issue(&home, "localhost", extensions);
        let (_server, port) = serve_certificate(&home, &format!("tls-protocols {protocol}"));
        let purge = |flags| {
            purge(&home, port, &format!("--tls-cert server.pem --tls-key server.key {flags}"))
        };
        purge("--tls-ca ca.pem").exits(0);
        purge("--tls-ca ca.pem --tls-server-name other").exits(1).says("It is for localhost");
        purge("--tls-ca impostor.pem").exits(1).says("--tls-ca");
        purge("").exits(1).says("--tls-ca");
    }
}

#[test]
fn a_cn_counts_for_nothing_beside_alternative_names() {
    let home = Home::new();
    issue(&home, "localhost", "subjectAltName=DNS:db.example");
    let (_server, port) = serve_certificate(&home, "tls-auth-clients no");
    purge(&home, port, "--tls-ca ca.pem")
        .exits(1)
        .says("It is for db.example")
        .says("--tls-server-name");
    purge(&home, port, "--tls-ca ca.pem --tls-server-name db.example").exits(0);
}

#[test]
fn a_self_signed_certificate_works_as_its_own_ca_by_a_pin_or_unverified() {
    let home = Home::new();
    let fingerprint = openssl(
        &home,
        "openssl req -x509 KEY -keyout ca.key -out ca.pem -subj /CN=localhost
         openssl req -x509 KEY -keyout server.key -out server.pem -subj /CN=localhost
         openssl x509 -in server.pem -noout -fingerprint -sha256",
    );
    let (server, port) = serve_certificate(&home, "tls-auth-clients no");
    let (pin, wrong) =
        (format!("--tls-pin '{}'", fingerprint.trim()), format!("--tls-pin {}", "0".repeat(64)));
    for flags in ["--tls-ca server.pem", &pin, &format!("{wrong} {pin}"), "--tls-insecure"] {
        let dry_run = purge(&home, port, &format!("{flags} --json")).exits(0).json();
        home.job(&format!("apply {} --detach", dry_run["id"]));
        home.job(&format!("watch {}", dry_run["id"].as_u64().unwrap() + 1));
    }
    purge(&home, port, "").exits(1).says("self-signed").says("--tls-insecure");
    purge(&home, port, "--tls-ca ca.pem").exits(1).says("self-signed");
    purge(&home, port, &wrong).exits(1).says("which is no --tls-pin");
    purge(&home, port, &format!("{pin} --tls-ca ca.pem")).exits(1);
    purge(&home, port, &format!("{pin} --tls-insecure")).exits(1).says("cannot go with");
    purge(&home, server.port, "--tls-insecure").exits(1).says("write redis://");
    home.run(&format!("purge --all --upstream 127.0.0.1:{port}")).exits(1).says("write rediss://");
}

#[test]
fn an_expired_certificate_is_refused_even_as_its_own_ca() {
    let home = Home::new();
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let certificate = params.self_signed(&key).unwrap().pem();
    home.write("server.key", key.serialize_pem());
    ["server.pem", "ca.pem"].iter().for_each(|name| home.write(name, &certificate));
    let (_server, port) = serve_certificate(&home, "tls-auth-clients no");
    purge(&home, port, "--tls-ca ca.pem").exits(1).says("Renew it");
}

#[test]
fn nodes_that_are_listed_by_address_are_verified_against_the_urls_host() {
    let home = Home::new();
    issue(&home, "node", "subjectAltName=DNS:localhost");
    let config =
        "cluster-enabled yes\ntls-cluster yes\ntls-auth-clients no\ncluster-announce-ip 127.0.0.1";
    let (node, port) = serve_certificate(&home, config);
    node.serve_all_slots();
    let sidecar = home.serve(&format!("--upstream rediss://localhost:{port} --tls-ca ca.pem"));
    crate::support::Raw::to(&sidecar.presence.listen.to_string()).send("SET a 1\n").until("+OK");
    assert_eq!(home.job("purge --all --execute")["changed"], 1);
}

#[test]
fn an_unusual_certificate_is_followed_through_intermediates_that_are_cas() {
    for (middle, leaf, status) in [
        ("CA:TRUE", "", 0),
        ("CA:TRUE", "-extfile leaf", 0),
        ("CA:FALSE", "", 1),
        ("CA:FALSE", "-extfile leaf", 1),
    ] {
        let home = Home::new();
        issue(&home, "middle", &format!("basicConstraints={middle}"));
        home.write("leaf", "basicConstraints=CA:TRUE");
        openssl(&home, &format!(
            "mv server.pem middle.pem; mv server.key middle.key
             openssl req -new KEY -keyout server.key -subj /CN=localhost |
               openssl x509 -req -CA middle.pem -CAkey middle.key -set_serial 2 {leaf} -out server.pem
             cat middle.pem >> server.pem"
        ));
        let (_server, port) = serve_certificate(&home, "tls-auth-clients no");
        purge(&home, port, "--tls-ca ca.pem").exits(status);
        purge(&home, port, "--tls-ca impostor.pem").exits(1);
    }
}

#[test]
fn an_address_may_be_written_as_a_dns_name_and_a_clients_certificate_is_named_as_such() {
    for (extensions, status, text) in [
        ("subjectAltName=DNS:127.0.0.1", 0, "keys"),
        ("subjectAltName=IP:127.0.0.1\nextendedKeyUsage=clientAuth", 1, "not meant for a server"),
    ] {
        let home = Home::new();
        issue(&home, "node", extensions);
        let (_server, port) = serve_certificate(&home, "tls-auth-clients no");
        home.run(&format!("purge --all --upstream rediss://127.0.0.1:{port} --tls-ca ca.pem"))
            .exits(status)
            .says(text);
    }
}
