//! The routes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router, middleware};
use serde::{Deserialize, Serialize};

use super::presence::random_token;
use super::view::View;
use super::{Status, access, metrics, page};
use crate::control::Target;
use crate::jobs::{JobError, JobId, Manager, Report, Request, Spec, Stop};
use crate::policy::Warnings;
use crate::proxy::{ClientInfo, Proxy};
use crate::upstream::Endpoint;

const LARGEST_REQUEST: usize = 1 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub struct Api {
    pub(super) token: String,
    pub(super) page_key: String,
    address: Endpoint,
    pub(super) proxy: Arc<Proxy>,
    pub(super) manager: Arc<Manager>,
    warnings: Warnings,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NewTarget {
    pub target: Target,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ApplyOptions {
    pub log: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ErrorBody {
    pub error: String,
}

pub(super) struct Problem(pub StatusCode, pub String);

type Reply<T> = Result<Json<T>, Problem>;
type Shared = State<Arc<Api>>;

impl Api {
    /// `address` is the one that the API listens on.
    pub fn new(
        token: String,
        address: Endpoint,
        proxy: Arc<Proxy>,
        manager: Arc<Manager>,
        warnings: Warnings,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { token, page_key: random_token()?, address, proxy, manager, warnings }))
    }

    pub(super) fn is_on_loopback(&self) -> bool {
        !self.address.is_public()
    }

    pub(super) fn status(&self) -> Status {
        let deployment = self.manager.deployment();
        let mut warnings = self.warnings.lock().clone();
        warnings
            .extend(self.proxy.refusal().map(|why| format!("new clients are turned away: {why}")));
        warnings.extend(deployment.trouble());
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            upstream: deployment.dialer().access().address.to_string(),
            listen: self.proxy.address().clone(),
            node_listeners: self.proxy.node_doors(),
            page: format!("http://{}/?key={}", self.address.reachable(), self.page_key),
            connections: self.proxy.traffic().open,
            is_stopping: self.proxy.is_draining(),
            target: deployment.tuning().budget.target,
            servers: deployment.readings(),
            jobs: self.manager.running(),
            warnings,
        }
    }

    fn check_not_stopping(&self) -> Result<(), JobError> {
        if self.proxy.is_draining() {
            Err(JobError::Conflict("the sidecar is stopping".into()))
        } else {
            Ok(())
        }
    }
}

pub(super) fn router(api: Arc<Api>) -> Router {
    let guarded = Router::new()
        .route("/", get(live_page))
        .route(
            "/v1/view",
            get(async |State(api): Shared| blocking(move || Ok(View::of(&api))).await),
        )
        .route("/v1/status", get(status))
        .route("/v1/target", put(set_target))
        .route("/v1/clients", get(clients))
        .route("/v1/jobs", get(jobs).post(submit))
        .route("/v1/jobs/{id}", get(job))
        .route("/v1/jobs/{id}/apply", post(apply))
        .route("/v1/jobs/{id}/{verb}", post(control))
        .fallback(async || Problem(StatusCode::NOT_FOUND, "no such route".into()))
        .layer(middleware::from_fn_with_state(api.clone(), access::require_token));
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route(
            "/metrics",
            get(async |State(api): Shared| {
                ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(api))
            }),
        )
        .merge(guarded)
        .layer(middleware::from_fn_with_state(api.clone(), access::refuse_foreign_names))
        .layer(DefaultBodyLimit::max(LARGEST_REQUEST))
        .with_state(api)
}

async fn live_page() -> Result<impl IntoResponse, Problem> {
    Ok(page::render(&random_token().map_err(JobError::Failed)?))
}

async fn ready(State(api): Shared) -> (StatusCode, &'static str) {
    if api.proxy.is_draining() {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
    } else if !api.manager.deployment().nodes().iter().any(|node| node.is_reachable()) {
        (StatusCode::SERVICE_UNAVAILABLE, "no server is reachable\n")
    } else if api.proxy.refusal().is_some() {
        (StatusCode::SERVICE_UNAVAILABLE, "clients are turned away\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

async fn status(State(api): Shared) -> Json<Status> {
    Json(api.status())
}

async fn set_target(
    State(api): Shared,
    body: Result<Json<NewTarget>, JsonRejection>,
) -> Reply<Status> {
    let deployment = api.manager.deployment();
    let mut tuning = deployment.tuning();
    tuning.budget.target = body?.target;
    deployment.tune(tuning);
    Ok(Json(api.status()))
}

async fn clients(State(api): Shared) -> Json<Vec<ClientInfo>> {
    Json(api.proxy.clients())
}

async fn jobs(State(api): Shared) -> Reply<Vec<Report>> {
    blocking(move || Ok(api.manager.reports())).await
}

async fn submit(State(api): Shared, body: Result<Json<Spec>, JsonRejection>) -> Reply<Report> {
    let Json(spec) = body?;
    start(api, Request::New(spec.into(), None)).await
}

async fn apply(State(api): Shared, Path(dry_run): Path<JobId>, body: Bytes) -> Reply<Report> {
    let options = if body.is_empty() { Json::default() } else { Json::from_bytes(&body)? };
    let Json(ApplyOptions { log }) = options;
    start(api, Request::Apply { dry_run, log }).await
}

async fn start(api: Arc<Api>, request: Request) -> Reply<Report> {
    blocking(move || api.check_not_stopping().and_then(|()| api.manager.submit(request))).await
}

#[derive(Deserialize)]
struct Wait {
    #[serde(default)]
    wait_ms: u64,
}

async fn job(State(api): Shared, Path(id): Path<JobId>, Query(wait): Query<Wait>) -> Reply<Report> {
    blocking(move || api.manager.report(id, Duration::from_millis(wait.wait_ms).min(LONGEST_WAIT)))
        .await
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Pause,
    Resume,
    Cancel,
}

async fn control(State(api): Shared, Path((id, verb)): Path<(JobId, Verb)>) -> Reply<Report> {
    blocking(move || match verb {
        Verb::Pause => api.manager.stop(id, Stop::Pause),
        Verb::Cancel => api.manager.stop(id, Stop::Cancel),
        Verb::Resume => api.check_not_stopping().and_then(|()| api.manager.resume(id)),
    })
    .await
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
) -> Reply<T> {
    let outcome =
        tokio::task::spawn_blocking(work).await.map_err(|panic| JobError::Failed(panic.into()))?;
    Ok(Json(outcome?))
}

impl From<JobError> for Problem {
    fn from(error: JobError) -> Self {
        let status = match error {
            JobError::Invalid(_) => StatusCode::BAD_REQUEST,
            JobError::NoSuchJob(_) => StatusCode::NOT_FOUND,
            JobError::Claimed(_) | JobError::Conflict(_) => StatusCode::CONFLICT,
            JobError::Failed(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl From<JsonRejection> for Problem {
    fn from(rejection: JsonRejection) -> Self {
        let is_wrong_content = rejection.status() == StatusCode::UNPROCESSABLE_ENTITY;
        Self(
            if is_wrong_content { StatusCode::BAD_REQUEST } else { rejection.status() },
            rejection.body_text(),
        )
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, Json(ErrorBody { error: self.1 })).into_response()
    }
}
