//! What a sidecar leaves in the state directory, so that commands need no address and no token.

use std::fs::File;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::disk::files;
use crate::upstream::{Address, Endpoint};

const LOCK: &str = "sidecar.lock";
const NOTICE: &str = "sidecar.json";
const TOKEN: &str = "token";
const TOKEN_BYTES: usize = 32;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Presence {
    pub pid: u32,
    pub listen: Endpoint,
    pub admin: Endpoint,
    pub upstream: Address,
}

impl Presence {
    /// Makes the directory this process's. `None` if another sidecar has it.
    pub fn claim(state_dir: &Path) -> io::Result<Option<File>> {
        files::create_private_dirs(state_dir)?;
        let lock = files::lock(&state_dir.join(LOCK))?;
        if lock.is_some() {
            // The port in an old notice may be a stranger's by now, who must not get the token.
            std::fs::remove_file(state_dir.join(NOTICE)).ok();
        }
        Ok(lock)
    }

    pub fn announce(&self, state_dir: &Path) -> io::Result<()> {
        files::replace(&state_dir.join(NOTICE), &serde_json::to_vec(self)?)
    }

    /// The sidecar that runs now, if one does.
    pub fn find(state_dir: &Path) -> Option<Self> {
        let notice = files::is_locked(&state_dir.join(LOCK))
            .then(|| std::fs::read(state_dir.join(NOTICE)))?;
        serde_json::from_slice(&notice.ok()?).ok()
    }

    pub fn token(state_dir: &Path) -> Result<String> {
        let path = state_dir.join(TOKEN);
        let token = std::fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let token = token.trim_start_matches('\u{feff}').trim();
        ensure!(
            token.len() >= TOKEN_BYTES,
            "{} is too short: remove it, and a new token is made",
            path.display()
        );
        Ok(token.into())
    }

    pub fn make_token_once(state_dir: &Path) -> Result<String> {
        let path = state_dir.join(TOKEN);
        if path.exists() {
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).ok();
        } else {
            files::replace(&path, random_token()?.as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Self::token(state_dir)
    }
}

pub(super) fn random_token() -> Result<String> {
    let mut bytes = [0; TOKEN_BYTES];
    getrandom::fill(&mut bytes).context("the system gives no random bytes")?;
    Ok(hex::encode(bytes))
}
