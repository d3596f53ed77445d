//! What Podman says about itself only in its own API.

use bollard::errors::Error as ApiError;
use bollard::models::SystemInfo;
use serde_json::Value;

use super::transport::Transport;

const ROOTLESS: &str = "name=rootless";

/// In Docker's API, Podman 4.3 does not say that it is rootless, and denies any CPU quota on cgroup v2.
pub(super) async fn correct(info: &mut SystemInfo, transport: &Transport) -> Result<(), ApiError> {
    let response = transport.get("/libpod/info").await?;
    let host = &serde_json::from_slice::<Value>(response.body())?["host"];

    let options = info.security_options.get_or_insert_default();
    if host["security"]["rootless"] == true && options.iter().all(|option| option != ROOTLESS) {
        options.push(ROOTLESS.into());
    }
    if let (Some("v2"), Some(controllers)) =
        (host["cgroupVersion"].as_str(), host["cgroupControllers"].as_array())
    {
        info.cpu_cfs_quota = Some(controllers.iter().any(|controller| controller == "cpu"));
    }
    Ok(())
}
