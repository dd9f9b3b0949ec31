//! Who may call the API.
//!
//! There are no cookies, so another site in the same browser has nothing to ride on.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::Api;
use super::api::Problem;

/// The token allows everything. The page's key, which gets into a browser's history, lasts only as
/// long as the process, and can start no job and change no target.
pub(super) async fn require_token(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    let bearer = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    let in_link =
        request.uri().query().filter(|_| path == "/").and_then(|query| query.strip_prefix("key="));
    let offered = in_link.map(str::as_bytes).or(bearer).unwrap_or_default();
    let is = |secret: &str| bool::from(offered.ct_eq(secret.as_bytes()));
    let controls_a_job = path.starts_with("/v1/jobs/")
        && ["/pause", "/resume", "/cancel"].iter().any(|verb| path.ends_with(verb));
    let suits_the_page = request.method() == Method::GET || controls_a_job;
    if is(&api.token) || (is(&api.page_key) && suits_the_page) {
        return next.run(request).await;
    }
    let why = "open the link that `slacktide status` prints, or send the state directory's token as `Authorization: Bearer TOKEN`";
    Problem(StatusCode::UNAUTHORIZED, why.into()).into_response()
}

/// A site that points its own name at loopback could otherwise read the metrics.
pub(super) async fn refuse_foreign_names(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Response {
    let host = request
        .headers()
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_local =
        |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if api.is_on_loopback() && host.is_some_and(|host| !is_local(host.host())) {
        return Problem(StatusCode::FORBIDDEN, "use localhost or an IP address".into())
            .into_response();
    }
    next.run(request).await
}
