//! The commands that slacktide suggests about a job.

use std::path::PathBuf;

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
        // From another folder, a relative path can lead to another job with the same id.
        let absolute = |path: &Option<PathBuf>| std::path::absolute(path.as_ref()?).ok();
        let place = CommandLine::default()
            .path("state-dir", absolute(state_dir).as_deref())
            .path("config", absolute(config).as_deref());
        Self { place }
    }

    pub(super) fn about_job(&self, verb: &str, id: JobId) -> CommandLine {
        CommandLine::slacktide().word(verb).word(id).then(&self.place)
    }
}
