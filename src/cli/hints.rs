//! The commands that slacktide suggests about a job.

use crate::config::PlaceFlags;
use crate::jobs::JobId;
use crate::keys::CommandLine;

/// The flags that lead to the same state directory and config as the command that was typed.
#[derive(Debug, Default, Clone)]
pub(super) struct Hints {
    pub place: CommandLine,
}

impl Hints {
    pub(super) fn new(place: &PlaceFlags) -> Self {
        let PlaceFlags { state_dir, config } = place;
        let place = CommandLine::default()
            .path("state-dir", state_dir.as_deref())
            .path("config", config.as_deref());
        Self { place }
    }

    pub(super) fn about_job(&self, verb: &str, id: JobId) -> CommandLine {
        CommandLine::slacktide().word(verb).word(id).then(&self.place)
    }
}
