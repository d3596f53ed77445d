//! What a pod's status means. No I/O.

use cofferdam_runtime::{Error, PlatformProblem};
use serde_json::Value;

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["status"]["initContainerStatuses"])
        .iter()
        .chain(items(&pod["status"]["containerStatuses"]))
}

fn condition<'a>(pod: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    items(&pod["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == kind && condition["status"] == status)
}

fn words(state: &Value) -> String {
    ["reason", "message"]
        .iter()
        .filter_map(|key| state[key].as_str())
        .collect::<Vec<_>>()
        .join(": ")
}

pub(crate) fn is_running(pod: &Value, container: &str) -> bool {
    containers(pod)
        .any(|status| status["name"] == container && status["state"]["running"].is_object())
}

pub(crate) fn has_ended(pod: &Value) -> bool {
    ["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
}

/// The platform's problem, if that is the cause, and the reason in words for the user.
pub(crate) type Loss = (Option<PlatformProblem>, String);

/// Why the pod is over, if it is.
pub(crate) fn end(pod: &Value) -> Option<Loss> {
    let status = &pod["status"];
    let evicted = condition(pod, "DisruptionTarget", "True")
        .or((status["reason"] == "Evicted").then_some(status));
    if let Some(cause) = evicted {
        return Some((Some(PlatformProblem::Evicted), words(cause)));
    } else if pod["metadata"]["deletionTimestamp"].is_string() {
        return Some((None, "its pod was deleted from outside; create a new one".into()));
    } else if status["reason"].is_string() && has_ended(pod) {
        return Some((None, format!("its node has ended its pod ({})", words(status))));
    }
    let mut ended = containers(pod).map(|status| &status["state"]["terminated"]);
    let failed = ended.find(|state| state["exitCode"].as_i64().is_some_and(|code| code != 0))?;
    let code = &failed["exitCode"];
    Some((None, format!("its container has stopped with code {code} ({})", words(failed))))
}

/// The kubelet reports its own limit on pulls as a failed pull, and tries again. Before 1.32, it does
/// not say why it backs off, so only its next attempt tells.
fn may_be_throttled(waiting: &Value) -> bool {
    let message = waiting["message"].as_str().unwrap_or_default();
    message.contains("pull QPS exceeded")
        || (waiting["reason"] == "ImagePullBackOff" && !message.contains("ErrImagePull"))
}

/// Why a pod that is starting never will.
pub(crate) fn obstacle(pod: &Value) -> Option<Error> {
    let stuck = containers(pod).find_map(|status| {
        let waiting = &status["state"]["waiting"];
        let problem = match waiting["reason"].as_str()? {
            _ if may_be_throttled(waiting) => return None,
            "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => {
                PlatformProblem::ImagePull
            }
            "CreateContainerConfigError" | "CreateContainerError" => PlatformProblem::Refused,
            _ => return None,
        };
        Some(Error::Platform {
            problem,
            reason: format!("{}: {}", status["image"].as_str().unwrap_or_default(), words(waiting)),
        })
    });
    stuck.or_else(|| {
        let (problem, reason) = end(pod)?;
        Some(Error::Platform { problem: problem.unwrap_or(PlatformProblem::Refused), reason })
    })
}

/// What a pod that has not started in time is waiting for.
pub(crate) fn delay(pod: &Value) -> Error {
    let waiting = || {
        containers(pod)
            .map(|status| words(&status["state"]["waiting"]))
            .find(|words| !words.is_empty())
    };
    let reason = condition(pod, "PodScheduled", "False")
        .map(words)
        .or_else(|| Some(format!("its node is still at {}", waiting()?)));
    let is_pulling = containers(pod).any(|status| may_be_throttled(&status["state"]["waiting"]));
    let problem =
        if is_pulling { PlatformProblem::ImagePull } else { PlatformProblem::Unschedulable };
    Error::Platform { problem, reason: reason.unwrap_or("no scheduler has answered".into()) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_throttled_pull_is_waited_for_and_a_failed_one_is_not() {
        for (reason, message, is_final) in [
            ("ErrImagePull", "pull QPS exceeded", false),
            (
                "ImagePullBackOff",
                "Back-off pulling image \"a\": ErrImagePull: pull QPS exceeded",
                false,
            ),
            ("ImagePullBackOff", "Back-off pulling image \"a\"", false),
            ("ErrImagePull", "not found", true),
            ("ImagePullBackOff", "Back-off pulling image \"a\": ErrImagePull: not found", true),
        ] {
            let state = json!({ "waiting": { "reason": reason, "message": message } });
            let pod = json!({ "status": { "containerStatuses": [{ "state": state }] } });
            assert_eq!(obstacle(&pod).is_some(), is_final, "{message}");
            let late = delay(&pod);
            assert!(
                is_final
                    || matches!(late, Error::Platform { problem: PlatformProblem::ImagePull, .. })
            );
        }
    }
}
