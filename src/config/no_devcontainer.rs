//! Stands in for `devcontainer.json` in a program that cannot build images.

use std::sync::Arc;

use super::Config;
use super::backends::Observer;
use crate::{Backend, Error, Result};

pub(super) fn backend(_: &Config, _: &Observer, _: bool) -> Result<Arc<dyn Backend>> {
    Err(Error::Unavailable {
        reason: "this program cannot read devcontainer.json".into(),
        fix: "use --image, or build it on Linux with the feature \"build\"".into(),
    })
}

pub(super) fn note(_: &Config) -> Option<String> {
    None
}
