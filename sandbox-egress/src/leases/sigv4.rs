//! Signs a request for AWS anew, with the real key.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    self, PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode,
};
use aws_sigv4::sign::v4::SigningParams;
use cofferdam_runtime::{BoxError, ExposeSecret, Lease};
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;

use super::Slot;
use crate::aws::AwsRequest;

const CONTENT_HASH: &str = "x-amz-content-sha256";

pub(super) fn sign(
    slot: &Slot,
    lease: &Lease,
    head: &mut Parts,
    aws: &AwsRequest,
) -> Result<(), BoxError> {
    let (region, service) = aws.scope.as_ref().ok_or("the client must sign the request with its placeholder key, to name the region and the service")?;
    let key_id = slot.user(lease).ok_or("it needs \"user\", the id of its access key")?;
    let claimed =
        head.headers.get(CONTENT_HASH).and_then(|hash| hash.to_str().ok()).map(String::from);
    if claimed.as_ref().is_some_and(|hash| hash.starts_with("STREAMING-AWS4")) {
        return Err(
            "its chunks are signed one by one; turn off chunked encoding in the client".into()
        );
    }
    for name in ["authorization", "x-amz-date", "x-amz-security-token", CONTENT_HASH] {
        head.headers.remove(name);
    }

    let mut settings = SigningSettings::default();
    if claimed.is_some() {
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    }
    if service.starts_with("s3") {
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
    }
    let token = lease.session_token.as_ref().map(|token| token.expose_secret().into());
    let identity =
        Credentials::new(key_id, lease.secret.expose_secret(), token, None, "cofferdam").into();
    let parameters = SigningParams::builder().identity(&identity).region(region).name(service);
    let parameters = parameters.time(SystemTime::now()).settings(settings).build()?;

    let is_signed = |name: &str| {
        name.starts_with("x-amz-") || ["host", "content-type", "content-md5"].contains(&name)
    };
    let headers = head.headers.iter().filter(|(name, _)| is_signed(name.as_str()));
    let headers = headers
        .map(|(name, value)| Ok((name.as_str(), value.to_str()?)))
        .collect::<Result<Vec<_>, BoxError>>()?;
    let body = claimed.map_or_else(
        || SignableBody::Bytes(aws.body.as_deref().unwrap_or_default()),
        SignableBody::Precomputed,
    );
    let unsigned = SignableRequest::new(
        head.method.as_str(),
        head.uri.to_string(),
        headers.into_iter(),
        body,
    )?;
    let (signature, _) = http_request::sign(unsigned, &parameters.into())?.into_parts();
    for (name, value) in signature.headers() {
        head.headers.insert(name.parse::<HeaderName>()?, HeaderValue::try_from(value)?);
    }
    Ok(())
}
