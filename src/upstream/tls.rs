//! Certificates and keys, for connections to the server and for the listener.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};

/// PEM files for one side of a connection.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TlsFiles {
    /// Who may vouch for the other side.
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl TlsFiles {
    fn identity(&self) -> Result<Option<(&Path, &Path)>> {
        match (&self.cert, &self.key) {
            (Some(cert), Some(key)) => Ok(Some((cert, key))),
            (None, None) => Ok(None),
            _ => bail!("a TLS certificate and its key must be given together"),
        }
    }

    pub(super) fn client_config(&self) -> Result<ClientConfig> {
        let roots = match &self.ca {
            Some(ca) => roots(certificates(ca)?),
            None => roots(rustls_native_certs::load_native_certs().certs),
        };
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        Ok(match self.identity()? {
            Some((cert, key)) => builder
                .with_client_auth_cert(certificates(cert)?, private_key(key)?)
                .context("the client certificate and its key are not usable together")?,
            None => builder.with_no_client_auth(),
        })
    }
}

/// `None` if `files` has no certificate to serve with.
pub fn server_config(files: &TlsFiles) -> Result<Option<Arc<ServerConfig>>> {
    let Some((cert, key)) = files.identity()? else {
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
    let config = builder.with_single_cert(certificates(cert)?, private_key(key)?);
    Ok(Some(config.context("the listener's certificate and key are not usable together")?.into()))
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
