//! Errors, by exit status.

use std::process::ExitCode;

use super::output;
use super::redact::without_passwords;
use crate::admin::CallError;
use crate::jobs::JobError;

#[derive(Debug)]
pub(super) enum Failure {
    Usage(String),
    Failed(anyhow::Error),
}

pub(super) type Outcome<T = ExitCode> = Result<T, Failure>;

impl Failure {
    pub(super) fn report(self) -> ExitCode {
        let (message, status) = match self {
            Self::Usage(message) => (message, 2),
            Self::Failed(error) => (format!("{error:#}"), 1),
        };
        // Read here, since the arguments may be what could not be parsed.
        let arguments: Vec<String> =
            std::env::args_os().map(|it| it.to_string_lossy().into()).collect();
        let message = without_passwords(message, &arguments);
        if arguments.iter().any(|argument| argument == "--json") {
            output::result(serde_json::json!({ "error": message }));
        }
        output::aside(format!("error: {message}"));
        status.into()
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl From<JobError> for Failure {
    fn from(error: JobError) -> Self {
        match error {
            JobError::Invalid(invalid) => Self::Usage(invalid.0),
            other => Self::Failed(other.into()),
        }
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused(error) => error.into(),
            unreachable => Self::Failed(unreachable.into()),
        }
    }
}
