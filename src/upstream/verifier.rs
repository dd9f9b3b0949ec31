//! Decides whether a server's certificate is accepted, and says what to do where it is not.
//!
//! The web's rules hold. With a CA file of the user's own, so do the looser ones that OpenSSL, and
//! so every Redis client, applies: a self-signed certificate, X.509 version 1, and a host in the CN.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use rustls::CertificateError::{
    InvalidPurpose, InvalidPurposeContext, UnsupportedSignatureAlgorithmContext,
    UnsupportedSignatureAlgorithmForPublicKeyContext,
};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
};
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Version};

use crate::units::serde_as_text;

const UNUSUAL_SIGNATURE: &str =
    "a signature that is none of plain RSA, Ed25519, and P-256 or P-384 with SHA-256 or SHA-384";

/// The SHA-256 of a certificate.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pin([u8; 32]);

impl Pin {
    fn of(certificate: &[u8]) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, certificate);
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

/// Also takes the whole line that `openssl x509 -fingerprint -sha256` prints.
impl FromStr for Pin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.rsplit('=').next().unwrap_or_default().trim().replace(':', "");
        let wrong = "expected the 64 hex digits that `openssl x509 -fingerprint -sha256` prints";
        hex::FromHex::from_hex(digits).map(Self).map_err(|_| wrong)
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&hex::encode(self.0))
    }
}

serde_as_text!(Pin);

/// Who may vouch for a server.
#[derive(Debug)]
pub(super) struct Authorities {
    pub roots: RootCertStore,
    /// The certificates of `--tls-ca`. Empty with the system's roots.
    pub private: Vec<CertificateDer<'static>>,
}

/// With no authorities and no pins, it accepts any certificate.
#[derive(Debug)]
pub(super) struct Verifier {
    pub authorities: Option<Arc<Authorities>>,
    pub pins: Vec<Pin>,
    /// The certificate must be for one of these.
    pub names: Vec<ServerName<'static>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug, thiserror::Error)]
#[error("the server's certificate is not accepted: {0}")]
struct Refusal(String);

struct Leaf<'a> {
    der: &'a CertificateDer<'a>,
    fields: X509Certificate<'a>,
    intermediates: &'a [CertificateDer<'a>],
}

impl Leaf<'_> {
    /// Of a kind that OpenSSL accepts and rustls does not.
    fn is_unusual(&self) -> bool {
        self.fields.version() == X509Version::V1 || self.fields.is_ca()
    }
}

fn parse<'a>(der: &'a CertificateDer) -> Result<X509Certificate<'a>, Error> {
    Ok(X509Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?.1)
}

impl Verifier {
    fn check(&self, leaf: &Leaf, now: UnixTime) -> Result<(), String> {
        let pin = Pin::of(leaf.der);
        if !self.pins.is_empty() && !self.pins.contains(&pin) {
            return Err(format!(
                "its SHA-256 is {pin}, which is no --tls-pin. If the certificate was renewed, pin the new one"
            ));
        }
        let Some(authorities) = &self.authorities else { return Ok(()) };
        check_dates(&leaf.fields, now)?;
        if !authorities.vouch_by_themselves(leaf, now) {
            self.check_chain(leaf, &authorities.roots, now)?;
        }
        self.check_name(leaf, authorities)
    }

    fn check_chain(&self, leaf: &Leaf, roots: &RootCertStore, now: UnixTime) -> Result<(), String> {
        let verified = ParsedCertificate::try_from(leaf.der).and_then(|parsed| {
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                leaf.intermediates,
                now,
                algorithms,
            )
        });
        let Err(error) = verified else { return Ok(()) };
        let instead = format!(
            "pass --tls-pin {} once you have checked that, or --tls-insecure",
            Pin::of(leaf.der)
        );
        let why = match error {
            _ if leaf.fields.issuer() == leaf.fields.subject() => "it is self-signed".into(),
            _ if leaf.is_unusual() => {
                format!("UnknownIssuer, or {UNUSUAL_SIGNATURE}")
            }
            Error::InvalidCertificate(
                UnsupportedSignatureAlgorithmContext { .. }
                | UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
            ) => {
                return Err(format!(
                    "its chain has {UNUSUAL_SIGNATURE}. Have it signed anew, or {instead}"
                ));
            }
            Error::InvalidCertificate(InvalidPurpose | InvalidPurposeContext { .. }) => {
                return Err(format!(
                    "it is not meant for a server. Have it issued with serverAuth, or {instead}"
                ));
            }
            Error::InvalidCertificate(why) => why.to_string(),
            other => other.to_string(),
        };
        Err(format!(
            "no trusted CA vouches for it ({why}). It was issued by \"{}\". Give that CA, or a \
             self-signed certificate itself, with --tls-ca. If there is none to be had, {instead}",
            leaf.fields.issuer()
        ))
    }

    fn check_name(&self, leaf: &Leaf, authorities: &Authorities) -> Result<(), String> {
        let parsed = ParsedCertificate::try_from(leaf.der);
        let alternatives = alternative_names(&leaf.fields);
        let common = leaf.fields.subject().iter_common_name().filter_map(|it| it.as_str().ok());
        let is_private = authorities.set_no_limits_on_names(leaf);
        let reads_common = is_private && alternatives.is_empty();
        let common: Vec<String> = common.filter(|_| reads_common).map(String::from).collect();
        let is_named = |name: &ServerName| {
            parsed.as_ref().is_ok_and(|parsed| verify_server_name(parsed, name).is_ok())
                // An address is often written as a DNS name.
                || (is_private && alternatives.iter().any(|it| *it == name.to_str()))
                || common.iter().any(|common| covers(common, &name.to_str()))
        };
        if self.names.iter().any(is_named) {
            return Ok(());
        }
        let wanted: Vec<_> = self.names.iter().map(ServerName::to_str).collect();
        let advice = match &[alternatives, common].concat()[..] {
            [] => format!("It names no host, so pass --tls-pin {}", Pin::of(leaf.der)),
            names => format!(
                "It is for {}. Put that host in the URL, or give it with --tls-server-name",
                names.join(", ")
            ),
        };
        Err(format!("it is not valid for name {}. {advice}", wanted.join(" or ")))
    }
}

impl Authorities {
    /// The certificate is itself in the CA file, or is of a kind that rustls refuses and leads to one
    /// that is.
    fn vouch_by_themselves(&self, leaf: &Leaf, now: UnixTime) -> bool {
        let may_serve = leaf
            .fields
            .extended_key_usage()
            .is_ok_and(|usage| usage.is_none_or(|it| it.value.server_auth));
        self.private.iter().any(|der| der[..] == leaf.der[..])
            || (leaf.is_unusual()
                && may_serve
                && self.set_no_limits_on_names(leaf)
                && self.end_the_chain_of(leaf, now))
    }

    /// Follows the intermediates in the order in which TLS sends them.
    fn end_the_chain_of(&self, leaf: &Leaf, now: UnixTime) -> bool {
        let mut below = leaf.fields.clone();
        for depth in 0.. {
            if self.private.iter().any(|der| parse(der).is_ok_and(|root| has_signed(&root, &below)))
            {
                return true;
            }
            let next = leaf.intermediates.get(depth).and_then(|der| parse(der).ok());
            match next.filter(|it| {
                may_issue(it, depth) && check_dates(it, now).is_ok() && has_signed(it, &below)
            }) {
                Some(issuer) => below = issuer,
                None => break,
            }
        }
        false
    }

    /// They are the user's own, and have no name constraints, which only rustls can check.
    fn set_no_limits_on_names(&self, leaf: &Leaf) -> bool {
        let limits_names =
            |der| parse(der).is_ok_and(|it| !matches!(it.name_constraints(), Ok(None)));
        !self.private.is_empty() && !self.private.iter().chain(leaf.intermediates).any(limits_names)
    }
}

fn has_signed(issuer: &X509Certificate, subject: &X509Certificate) -> bool {
    issuer.subject() == subject.issuer()
        && subject.verify_signature(Some(issuer.public_key())).is_ok()
}

/// `depth` is the number of intermediates below it.
fn may_issue(certificate: &X509Certificate, depth: usize) -> bool {
    let constraints = certificate.basic_constraints().ok().flatten().map(|it| it.value);
    constraints
        .is_some_and(|it| it.ca && it.path_len_constraint.is_none_or(|most| depth <= most as usize))
        && certificate
            .key_usage()
            .is_ok_and(|usage| usage.is_none_or(|it| it.value.key_cert_sign()))
}

fn check_dates(certificate: &X509Certificate, now: UnixTime) -> Result<(), String> {
    let (from, until) = (certificate.validity().not_before, certificate.validity().not_after);
    if (from.timestamp()..=until.timestamp()).contains(&(now.as_secs() as i64)) {
        return Ok(());
    }
    Err(format!("it is valid only from {from} to {until}. Renew it, or set this machine's clock"))
}

fn alternative_names(certificate: &X509Certificate) -> Vec<String> {
    let text = |name: &GeneralName| match *name {
        GeneralName::DNSName(host) => Some(host.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let four = <[u8; 4]>::try_from(bytes).map(std::net::IpAddr::from);
            Some(four.or(<[u8; 16]>::try_from(bytes).map(Into::into)).ok()?.to_string())
        }
        _ => None,
    };
    let extension = certificate.subject_alternative_name().ok().flatten();
    extension.iter().flat_map(|it| &it.value.general_names).filter_map(text).collect()
}

/// A `*` stands for a whole first label.
fn covers(common_name: &str, host: &str) -> bool {
    match (common_name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest),
        _ => common_name.eq_ignore_ascii_case(host),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.check(&Leaf { der, fields: parse(der)?, intermediates }, now) {
            Ok(()) => Ok(ServerCertVerified::assertion()),
            Err(why) => Err(Error::Other(OtherError(Arc::new(Refusal(why))))),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let certificate = parse(der)?;
        if certificate.version() != X509Version::V1 {
            return verify_tls12_signature(message, der, signature, &self.algorithms);
        }
        let key = &certificate.public_key().subject_public_key.data;
        let of_scheme =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| *algorithms);
        if algorithms.any(|it| it.verify_signature(key, message, signature.signature()).is_ok()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    /// By the bare key, since rustls cannot read a certificate of version 1.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(der)?.public_key().raw.to_vec().into();
        verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
