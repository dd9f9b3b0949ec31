//! Certificates and keys, for connections to the server and for the listener.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, X509Certificate};

use super::Endpoint;
use super::verifier::{Authorities, Pin, Verifier};

/// PEM files for one side of a connection.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TlsFiles {
    /// Who may vouch for the other side.
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// How the server is told from an impostor, and how we prove ourselves to it.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TlsOptions {
    #[serde(flatten)]
    pub files: TlsFiles,
    pub server_name: Option<String>,
    pub pins: Vec<Pin>,
    pub is_insecure: bool,
}

/// All that a handshake with one server needs.
pub type Handshake = (Arc<ClientConfig>, ServerName<'static>);

pub(super) struct TlsClient {
    authorities: Option<Arc<Authorities>>,
    pins: Vec<Pin>,
    identity: Option<Arc<SingleCertAndKey>>,
    /// `--tls-server-name`, which stands for every server.
    given_name: Option<ServerName<'static>>,
    url_hosts: Vec<ServerName<'static>>,
    /// Kept, so that each server's sessions can be resumed.
    handshakes: Mutex<HashMap<Endpoint, Handshake>>,
}

impl TlsFiles {
    fn identity(&self) -> Result<Option<Arc<SingleCertAndKey>>> {
        let (cert, key) = match (&self.cert, &self.key) {
            (Some(cert), Some(key)) => (cert, key),
            (None, None) => return Ok(None),
            _ => bail!("a TLS certificate and its key must be given together"),
        };
        let chain = certificates(cert)?;
        let signer = provider().key_provider.load_private_key(private_key(key)?);
        let signer = signer.with_context(|| {
            format!(
                "{} is no usable key: use RSA of 2048 bits or more, P-256, P-384 or Ed25519",
                key.display()
            )
        })?;
        // Compared here, since rustls cannot read the version 1 that Redis's own guide makes.
        let certified =
            X509Certificate::from_der(&chain[0]).map(|(_, it)| it.public_key().raw.to_vec());
        ensure!(
            certified.ok() == signer.public_key().map(|key| key.to_vec()),
            "{} is not the key of the first certificate in {}",
            key.display(),
            cert.display()
        );
        Ok(Some(Arc::new(CertifiedKey::new(chain, signer).into())))
    }
}

impl TlsClient {
    /// `seeds` are the URL's.
    pub(super) fn new(options: &TlsOptions, seeds: &[Endpoint]) -> Result<Self> {
        let TlsOptions { files, server_name, pins, is_insecure } = options;
        ensure!(
            !is_insecure || (files.ca.is_none() && pins.is_empty()),
            "--tls-insecure checks nothing, so it cannot go with --tls-ca or --tls-pin: leave one out"
        );
        let authorities = match &files.ca {
            Some(ca) => {
                let private = certificates(ca)?;
                Some(Authorities { roots: roots(private.clone()), private })
            }
            None if *is_insecure || !pins.is_empty() => None,
            None => {
                let roots = roots(rustls_native_certs::load_native_certs().certs);
                Some(Authorities { roots, private: Vec::new() })
            }
        };
        let given_name = server_name.clone().map(ServerName::try_from).transpose();
        Ok(Self {
            authorities: authorities.map(Arc::new),
            pins: pins.clone(),
            identity: files.identity()?,
            given_name: given_name
                .ok()
                .context("--tls-server-name takes a host name, with no port and no *")?,
            url_hosts: seeds.iter().filter_map(name_of).collect(),
            handshakes: Mutex::default(),
        })
    }

    pub(super) fn handshake(&self, server: &Endpoint) -> io::Result<Handshake> {
        let mut handshakes = self.handshakes.lock();
        if let Some(known) = handshakes.get(server) {
            return Ok(known.clone());
        }
        let names = self.names_of(server);
        // Only a DNS name is sent to the server, and some services route by it.
        let sent =
            names.iter().find(|name| matches!(name, ServerName::DnsName(_))).or(names.first());
        let sent = sent.cloned().ok_or_else(|| {
            io::Error::other("no certificate can name this host: give --tls-server-name")
        })?;
        let handshake = (self.config(names).map_err(io::Error::other)?.into(), sent);
        handshakes.insert(server.clone(), handshake.clone());
        Ok(handshake)
    }

    /// Services list their nodes by address, and name only the URL's host in their certificates.
    fn names_of(&self, server: &Endpoint) -> Vec<ServerName<'static>> {
        if let Some(given) = &self.given_name {
            return vec![given.clone()];
        }
        let own = name_of(server);
        let others = self.url_hosts.iter().filter(|host| Some(*host) != own.as_ref());
        own.iter().chain(others).cloned().collect()
    }

    fn config(&self, names: Vec<ServerName<'static>>) -> Result<ClientConfig, rustls::Error> {
        let verifier = Verifier {
            authorities: self.authorities.clone(),
            pins: self.pins.clone(),
            names,
            algorithms: provider().signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(match self.identity.clone() {
            Some(identity) => builder.with_client_cert_resolver(identity),
            None => builder.with_no_client_auth(),
        })
    }
}

fn name_of(server: &Endpoint) -> Option<ServerName<'static>> {
    let Endpoint::Tcp { host, .. } = server else { return None };
    host.clone().try_into().ok()
}

/// `None` if `files` has no certificate to serve with.
pub fn server_config(files: &TlsFiles) -> Result<Option<Arc<ServerConfig>>> {
    let Some(identity) = files.identity()? else {
        ensure!(files.ca.is_none(), "--listen-ca needs --listen-cert and --listen-key");
        return Ok(None);
    };
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match &files.ca {
        Some(ca) => builder.with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(
                roots(certificates(ca)?).into(),
                provider(),
            )
            .build()?,
        ),
        None => builder.with_no_client_auth(),
    };
    Ok(Some(builder.with_cert_resolver(identity).into()))
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum algorithms, but builds with only a C compiler"
)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(path)?).collect();
    let found = found.ok().filter(|found| !found.is_empty());
    found.with_context(|| format!("{} holds no PEM certificate", path.display()))
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(&read(path)?).ok();
    key.with_context(|| format!("{} holds no unencrypted PEM private key", path.display()))
}

fn roots(certificates: Vec<CertificateDer<'static>>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    roots
}
