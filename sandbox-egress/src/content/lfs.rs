//! Tells Git LFS's downloads from its uploads, which differ only in the body of the request.

use hyper::Method;
use hyper::http::request::Parts;

use super::json::Json;
use crate::body::Body;
use crate::refusal::Refusal;

/// Whether the request is a batch that no server could take for anything but downloads.
pub(crate) async fn is_download(head: &Parts, body: &mut Option<Body>) -> Result<bool, Refusal> {
    let is_plain_batch = head.method == Method::POST
        && head.uri.path().ends_with("/info/lfs/objects/batch")
        && head.uri.query().is_none()
        && super::is_plainly(head, "application/vnd.git-lfs+json");
    Ok(is_plain_batch && only_downloads(&super::peek(body).await?))
}

pub(crate) fn only_downloads(content: &[u8]) -> bool {
    Json::parse(content)
        .is_ok_and(|batch| batch.values("operation").map(Json::text).eq([Some("download")]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_a_download_only_if_it_can_be_read_in_no_other_way() {
        assert!(only_downloads(br#"{"objects": [{"oid": "a"}], "operation": "download"}"#));
        for other in [
            r#"{"operation": "upload"}"#,
            r#"{"objects": [{"operation": "download"}]}"#,
            r#"{"operation": "download", "operation": "upload"}"#,
            r#"{"operation": "download", "\u004fperation": "upload"}"#,
            r#"{"operation": "download"} {"operation": "upload"}"#,
        ] {
            assert!(!only_downloads(other.as_bytes()), "{other}");
        }
    }
}
