//! All that is needed to reach a deployment.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Address, Secret, TlsFiles, TlsOptions};
use crate::keys::CommandLine;

/// It is stored without the password, and without the command that prints one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub address: Address,
    pub password_file: Option<PathBuf>,
    #[serde(skip)]
    pub password_command: Option<Secret>,
    pub sentinel_password_file: Option<PathBuf>,
    pub tls: TlsOptions,
}

impl From<Address> for Access {
    fn from(address: Address) -> Self {
        Self {
            address,
            password_file: None,
            password_command: None,
            sentinel_password_file: None,
            tls: TlsOptions::default(),
        }
    }
}

impl Access {
    /// The flags that give it, less the password and its command.
    pub fn flags(&self) -> CommandLine {
        let Self { address, password_file, password_command: _, sentinel_password_file, tls } =
            self;
        let TlsOptions { files: TlsFiles { ca, cert, key }, server_name, pins, is_insecure } = tls;
        let line = CommandLine::default()
            .option("upstream", Some(address))
            .path("password-file", password_file.as_deref())
            .path("sentinel-password-file", sentinel_password_file.as_deref())
            .path("tls-ca", ca.as_deref())
            .path("tls-cert", cert.as_deref())
            .path("tls-key", key.as_deref())
            .option("tls-server-name", server_name.as_ref())
            .switch("tls-insecure", *is_insecure);
        pins.iter().fold(line, |line, pin| line.option("tls-pin", Some(pin)))
    }
}
