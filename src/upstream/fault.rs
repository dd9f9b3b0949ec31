//! What can go wrong with a command, sorted by what to do about it.

use std::io;

use redis::ServerError;

use crate::keys::printable;

/// Errors that pass without anyone's doing.
const TRANSIENT: [&str; 10] = [
    "BUSY",
    "NOREPLICAS",
    "MISCONF",
    "CLUSTERDOWN",
    "OOM",
    "UNBLOCKED",
    "THROTTLED",
    "NOGOODSLAVE",
    "ERR_IAM_EXHAUSTED",
    "ERR_IAM_OTHER",
];
/// Errors that pass too, but meanwhile the data may be replaced.
const REPLACING: [&str; 4] = ["LOADING", "READONLY", "MASTERDOWN", "REDIRECT"];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The connection failed. A command in flight may or may not have run.
    #[error("{0}")]
    Lost(String),
    /// No reply in time. The command may still run.
    #[error("the server did not answer in time")]
    Silent,
    #[error(
        "the server needs a password: put it in the URL or SLACKTIDE_PASSWORD, or give --password-file or --password-command"
    )]
    NeedsPassword,
    /// `--password-command` has failed, and may work again.
    #[error("{0}")]
    NoToken(String),
    /// The password, certificate or db is wrong. Trying again cannot help.
    #[error("{0}")]
    Rejected(String),
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    Replacing(String),
    /// The server has no such command.
    #[error("{0}")]
    UnknownCommand(String),
    /// This user may not use the command.
    #[error("{0}")]
    Forbidden(String),
    /// This user may not touch one of the keys.
    #[error("{0}")]
    KeyForbidden(String),
    #[error("the keys are in different slots")]
    CrossSlot,
    #[error("the slot has moved or is moving")]
    Moved,
    #[error("the script is not loaded")]
    NoScript,
    /// One of our scripts has called a command that this user or this server lacks.
    #[error("{0}")]
    ForbiddenInScript(String),
    /// The server has all the clients that it allows.
    #[error("{0}")]
    TooManyClients(String),
    #[error("the key exists")]
    KeyExists,
    /// RESTORE cannot read the value.
    #[error("{0}")]
    BadPayload(String),
    /// Under an LFU policy the server keeps no idle times.
    #[error("{0}")]
    NoIdleTimes(String),
    #[error("the key has another type")]
    WrongType,
    #[error("{0}")]
    Other(String),
}

impl Fault {
    pub fn unexpected(command: &str) -> Self {
        Self::Other(format!("the server's reply to {command} has an unexpected form"))
    }

    /// The only place that reads the wording of an error.
    pub(crate) fn from_reply(code: &str, details: &str) -> Self {
        let text = printable(format!("{code} {details}").trim_end());
        let says = |phrase| details.contains(phrase);
        match code {
            "NOAUTH" => Self::NeedsPassword,
            "DENIED" => Self::Rejected(text),
            "NOPERM" if says("to access") => Self::KeyForbidden(text),
            "NOPERM" => Self::Forbidden(text),
            // The rest of the message repeats the arguments.
            "ERR" if says("unknown command") => {
                Self::UnknownCommand(text.split(", with args").next().unwrap_or_default().into())
            }
            "ERR" if says("nknown subcommand") => Self::UnknownCommand(text),
            "ERR" if says("max number of clients") => Self::TooManyClients(text),
            "ERR" if says("without any password configured") => {
                Self::Rejected("a password is given, but the server has none".into())
            }
            "ERR" if says("DUMP payload") || says("Bad data") || says("invalid payload") => {
                Self::BadPayload(text)
            }
            "ERR" if says("LFU maxmemory policy is selected") => Self::NoIdleTimes(text),
            "SLACKTIDE_NEEDS" => Self::ForbiddenInScript(printable(details)),
            "BUSYKEY" => Self::KeyExists,
            "WRONGTYPE" => Self::WrongType,
            "CROSSSLOT" => Self::CrossSlot,
            "MOVED" | "ASK" | "TRYAGAIN" => Self::Moved,
            "NOSCRIPT" => Self::NoScript,
            _ if TRANSIENT.contains(&code) => Self::Transient(text),
            _ if REPLACING.contains(&code) => Self::Replacing(text),
            _ => Self::Other(text),
        }
    }
}

impl Fault {
    fn from_tls(error: &rustls::Error) -> Self {
        use rustls::AlertDescription::{
            HandshakeFailure, InternalError, ProtocolVersion, UnrecognisedName,
        };
        use rustls::Error::{
            AlertReceived, InvalidCertificate, InvalidMessage, Other, PeerIncompatible,
        };

        let text = printable(&error.to_string());
        Self::Rejected(match error {
            // The verifier's own words.
            Other(refusal) => printable(&refusal.to_string()),
            InvalidCertificate(_) => format!("the server's certificate cannot be used ({text}): renew it with an RSA, P-256 or P-384 key"),
            AlertReceived(ProtocolVersion) | PeerIncompatible(_) => {
                format!("the server must offer TLS 1.2 or 1.3, with ECDHE and AES-GCM or ChaCha20 ({text})")
            }
            AlertReceived(HandshakeFailure) => format!(
                "the server has ended the handshake ({text}). It may need a client certificate: give \
                 --tls-cert and --tls-key. Or its own key is none of plain RSA, P-256, P-384 and Ed25519"
            ),
            AlertReceived(UnrecognisedName) => {
                "the server does not know the host that was asked for: give its own with --tls-server-name".into()
            }
            AlertReceived(alert) if *alert != InternalError => format!(
                "the server refuses our client certificate, or needs one ({text}): give one from \
                 its CA with --tls-cert and --tls-key"
            ),
            InvalidMessage(_) => return Self::Lost("the server's answer is not TLS: if this port has none, write redis://".into()),
            _ => return Self::Lost(text),
        })
    }
}

impl From<&ServerError> for Fault {
    fn from(error: &ServerError) -> Self {
        Self::from_reply(error.code(), error.details().unwrap_or_default())
    }
}

impl From<&io::Error> for Fault {
    fn from(error: &io::Error) -> Self {
        let text = printable(&error.to_string());
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(tls) => Self::from_tls(tls),
            _ if matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock) => {
                Self::Silent
            }
            _ => Self::Lost(text),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forbidden_key_is_told_from_a_forbidden_command_in_every_wording() {
        for details in [
            "this user has no permissions to access one of the keys used as arguments",
            "No permissions to access a key",
            "User ops has no permissions to access the 'k' key",
        ] {
            assert!(matches!(Fault::from_reply("NOPERM", details), Fault::KeyForbidden(_)));
        }
        let command =
            Fault::from_reply("NOPERM", "User ops has no permissions to run the 'eval' command");
        assert!(matches!(command, Fault::Forbidden(_)));
    }

    #[test]
    fn an_unknown_command_does_not_echo_its_arguments() {
        let fault =
            Fault::from_reply("ERR", "unknown command 'AUTH', with args beginning with: 'pw'");
        assert_eq!(fault.to_string(), "ERR unknown command 'AUTH'");
    }
}
