//! What the approvers on HTTP share.

use std::time::Duration;

use cofferdam_core::{BoxError, Error, Result};
use cofferdam_service::Service;
use reqwest::{Client, StatusCode};

pub(crate) const SERVICE: Service<'static> = Service {
    name: "the approval service",
    retries: 4,
    longest_pause: Duration::from_secs(300),
    is_busy: |answer| answer.status == StatusCode::TOO_MANY_REQUESTS,
    takes_repeats: false,
};

pub(crate) fn client() -> Result<Client> {
    let builder = cofferdam_service::client().connect_timeout(Duration::from_secs(10));
    builder.http1_only().build().map_err(Error::other)
}

pub(crate) fn unique_id() -> Result<String, BoxError> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| error.to_string())?;
    Ok(hex::encode(bytes))
}
