//! The live page, in one response.

use axum::http::header;
use axum::response::{Html, IntoResponse};

/// `nonce` must be new for each response.
pub(super) fn render(nonce: &str) -> impl IntoResponse + use<> {
    let page = include_str!("index.html")
        .replace(
            "<!-- style -->",
            &format!("<style nonce=\"{nonce}\">{}</style>", include_str!("style.css")),
        )
        .replace(
            "<!-- script -->",
            &format!(
                "<script type=\"module\" nonce=\"{nonce}\">{}</script>",
                include_str!("page.js")
            ),
        );
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let headers = [
        (header::CONTENT_SECURITY_POLICY, policy),
        (header::REFERRER_POLICY, "no-referrer".into()),
        (header::CACHE_CONTROL, "no-store".into()),
    ];
    (headers, Html(page))
}
