//! Who may call the API.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::Api;
use super::api::Problem;

pub(super) async fn require_token(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Response {
    let offered = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    if offered.is_some_and(|offered| offered.ct_eq(api.token.as_bytes()).into()) {
        return next.run(request).await;
    }
    let why = "send the token from the state directory as `Authorization: Bearer TOKEN`";
    Problem(StatusCode::UNAUTHORIZED, why.into()).into_response()
}
