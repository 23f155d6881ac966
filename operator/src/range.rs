//! Lets a download go on where its connection broke.

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::files::Contents;

/// Reads `Range: bytes=N-`. HTTP lets a server answer any other range with the whole file.
pub fn start(request: &HeaderMap, size: u64) -> Option<u64> {
    let range = request.get(header::RANGE)?.to_str().ok()?;
    let start = range.strip_prefix("bytes=")?.strip_suffix('-')?;
    start.parse().ok().filter(|start| *start < size)
}

/// `contents` begin at `start`.
pub fn respond(start: Option<u64>, contents: Contents, size: u64) -> Response {
    let kind = [(header::CONTENT_TYPE, "application/octet-stream")];
    let body = Body::from_stream(contents);
    let Some(start) = start else {
        return (kind, body).into_response();
    };
    let range = format!("bytes {start}-{}/{size}", size - 1);
    let range = [(header::CONTENT_RANGE, range)];
    (StatusCode::PARTIAL_CONTENT, kind, range, body).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_open_range_within_the_file_is_honoured() {
        for (range, expected) in [
            ("bytes=4-", Some(4)),
            ("bytes=0-", Some(0)),
            ("bytes=8-", None),
            ("bytes=1-2", None),
        ] {
            let request = HeaderMap::from_iter([(header::RANGE, range.parse().unwrap())]);
            assert_eq!(start(&request, 8), expected, "{range}");
        }
    }
}
