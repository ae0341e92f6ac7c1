//! Serves the board's static files, which are embedded in the binary.

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse as _};

use crate::http::reply::{HttpError, Reply};

macro_rules! files {
    ($($media_type:literal: $($name:literal),+;)+) => {
        &[$($(($name, $media_type, include_str!(concat!("board/", $name)))),+),+]
    };
}

const FILES: &[(&str, &str, &str)] = files! {
    "text/javascript; charset=utf-8":
        "api.js", "changes.js", "chat.js", "compare.js", "confirm.js", "conversation.js", "dom.js", "format.js",
        "main.js", "manifest.js", "markdown.js", "requests.js", "run.js", "stream.js", "timeline.js", "tree.js";
    "text/css; charset=utf-8": "base.css", "changes.css", "chat.css", "panes.css";
    "image/svg+xml": "icon.svg";
};

pub(crate) async fn page() -> Html<&'static str> {
    Html(include_str!("board/index.html"))
}

pub(crate) async fn asset(Path(requested): Path<String>) -> Reply {
    let found = FILES.iter().find(|(name, ..)| *name == requested);
    let &(_, media_type, text) =
        found.ok_or_else(|| HttpError(StatusCode::NOT_FOUND, "there is no such file".into()))?;
    Ok(([(header::CONTENT_TYPE, media_type)], text).into_response())
}
