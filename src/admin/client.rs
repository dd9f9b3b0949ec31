//! Calls the API of the sidecar that a state directory names.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::anyhow;
use serde::Serialize;
use serde::de::DeserializeOwned;
use ureq::http::{Method, Request, StatusCode};

use super::api::{ApplyOptions, ErrorBody, NewTarget, Verb};
use super::{Presence, Status};
use crate::control::Target;
use crate::jobs::{InvalidRequest, JobError, JobId, Report, Spec};
use crate::proxy::ClientInfo;

/// Long enough for a large key list to be read and copied.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(3600);
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("cannot reach the sidecar: {0}")]
    Unreachable(String),
    #[error(transparent)]
    Refused(#[from] JobError),
}

pub struct Client {
    pub presence: Presence,
    token: String,
    agent: ureq::Agent,
}

impl Client {
    /// `None` if no sidecar runs on `state_dir`.
    pub fn find(state_dir: &Path) -> anyhow::Result<Option<Self>> {
        let Some(presence) = Presence::find(state_dir) else { return Ok(None) };
        // The token must not go to whatever HTTP_PROXY names.
        let config =
            ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        Ok(Some(Self {
            presence,
            token: Presence::token(state_dir)?,
            agent: config.build().into(),
        }))
    }

    pub fn status(&self) -> Result<Status, CallError> {
        self.call(Method::GET, "status", None::<()>, TIMEOUT)
    }

    pub fn set_target(&self, target: Target) -> Result<Status, CallError> {
        self.call(Method::PUT, "target", Some(NewTarget { target }), TIMEOUT)
    }

    pub fn clients(&self) -> Result<Vec<ClientInfo>, CallError> {
        self.call(Method::GET, "clients", None::<()>, TIMEOUT)
    }

    pub fn submit(&self, spec: &Spec) -> Result<Report, CallError> {
        self.call(Method::POST, "jobs", Some(spec), SUBMIT_TIMEOUT)
    }

    pub fn apply(&self, dry_run: JobId, log: Option<PathBuf>) -> Result<Report, CallError> {
        let route = format!("jobs/{dry_run}/apply");
        self.call(Method::POST, &route, Some(ApplyOptions { log }), SUBMIT_TIMEOUT)
    }

    pub fn reports(&self) -> Result<Vec<Report>, CallError> {
        self.call(Method::GET, "jobs", None::<()>, TIMEOUT)
    }

    pub fn report(&self, id: JobId, patience: Duration) -> Result<Report, CallError> {
        self.call(
            Method::GET,
            &format!("jobs/{id}?wait_ms={}", patience.as_millis()),
            None::<()>,
            TIMEOUT,
        )
    }

    pub fn control(&self, id: JobId, verb: Verb) -> Result<Report, CallError> {
        let route = format!("jobs/{id}/{verb:?}").to_lowercase();
        self.call(Method::POST, &route, None::<()>, TIMEOUT)
    }

    fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        body: Option<impl Serialize>,
        timeout: Duration,
    ) -> Result<T, CallError> {
        let body = body.map(|body| serde_json::to_vec(&body)).transpose();
        let body = body
            .map_err(|error| JobError::from(InvalidRequest(error.to_string())))?
            .unwrap_or_default();
        let exchange = || -> Result<_, ureq::Error> {
            let request = Request::builder()
                .method(method)
                .uri(format!("http://{}/v1/{route}", self.presence.admin))
                .header("Authorization", format!("Bearer {}", self.token))
                .header("Content-Type", "application/json")
                .body(body)?;
            let mut response = self
                .agent
                .run(self.agent.configure_request(request).timeout_global(Some(timeout)).build())?;
            Ok((response.status(), response.body_mut().with_config().limit(1 << 28).read_to_vec()?))
        };
        let (status, body) =
            exchange().map_err(|error| CallError::Unreachable(error.to_string()))?;
        let garbled = |error| {
            JobError::Failed(anyhow!("the sidecar's reply ({status}) cannot be read: {error}"))
        };
        if status.is_success() {
            return Ok(serde_json::from_slice(&body).map_err(garbled)?);
        }
        let ErrorBody { error } = serde_json::from_slice(&body).map_err(garbled)?;
        Err(if status == StatusCode::BAD_REQUEST {
            JobError::from(InvalidRequest(error))
        } else {
            anyhow!(error).into()
        }
        .into())
    }
}
