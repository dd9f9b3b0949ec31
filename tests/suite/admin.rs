//! The admin port.

use crate::support::{Ask, Raw, Stack, mode};

/// The whole response.
pub fn http(stack: &Stack, request: &str, token: &str, body: &str) -> String {
    let address = stack.sidecar.presence.admin.to_string();
    let head = format!(
        "{request} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\nConnection: close\r\n"
    );
    Raw::to(&address)
        .send(format!(
            "{head}Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ))
        .rest()
}

pub fn token(stack: &Stack) -> String {
    std::fs::read_to_string(stack.path("state/token")).unwrap()
}

#[test]
fn only_health_and_metrics_go_without_the_token() {
    let mut stack = Stack::filled(5);
    let (token, purge) =
        (token(&stack), r#"{"task": "purge", "select": {"prefix": ["dead:"]}, "execute": true}"#);
    assert_eq!(mode(&stack.path("state/token")), 0o600);
    for request in [
        "GET /",
        "GET /v1/status",
        "GET /v1/jobs",
        "POST /v1/jobs",
        "PUT /v1/target",
        "POST /v1/jobs/1/cancel",
    ] {
        for wrong in ["", &token[1..]] {
            assert!(http(&stack, request, wrong, purge).starts_with("HTTP/1.1 401"), "{request}");
        }
    }
    for request in ["GET /healthz", "GET /readyz"] {
        assert!(http(&stack, request, "", "").starts_with("HTTP/1.1 200"), "{request}");
    }
    assert_eq!(stack.server.size(), 105);
    stack.restart_sidecar();
    assert!(http(&stack, "POST /v1/jobs", &token, purge).starts_with("HTTP/1.1 200"));
    assert!(http(&stack, "GET /v1/jobs/1?wait_ms=10000", &token, "").contains(r#""changed":5"#));
}

#[test]
fn the_api_refuses_what_the_flags_refuse() {
    let stack = Stack::filled(5);
    for (select, cause) in [
        (r#"{"prefix": [""]}"#, "prefix is empty"),
        (r#"{"match": ["[!a]"]}"#, "no negation"),
        (r#"{"all": true, "nottl": true}"#, "unknown field"),
    ] {
        let response = http(
            &stack,
            "POST /v1/jobs",
            &token(&stack),
            &format!(r#"{{"task": "purge", "execute": true, "select": {select}}}"#),
        );
        assert!(response.starts_with("HTTP/1.1 400") && response.contains(cause), "{response}");
    }
    assert_eq!(stack.server.size(), 105);
}
