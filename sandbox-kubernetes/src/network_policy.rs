//! Whether the namespace's policies shut a pod in. That they are enforced is the guest's to find out.

use std::collections::BTreeMap;

use cofferdam_runtime::{Level, Restriction, Result, Safeguard};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde_json::Value;

use crate::api::Api;
use crate::status::items;

/// Returns `None` if the namespace's policies leave no gap.
pub(crate) async fn gap(api: &Api, labels: &Value) -> Result<Option<Safeguard>> {
    let path = format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", api.namespace);
    let list = api.get(&path).await.map_err(|refusal| api.explain(refusal))?;
    let fix = "apply what \"cofferdam kubernetes manifests\" prints, and no other NetworkPolicy";
    Ok(judge(items(&list["items"]), labels)
        .map(|lack| Safeguard::new(Restriction::Network, Level::Absent, lack).with_fix(fix)))
}

/// Policies only ever add to what is allowed.
fn judge(policies: &[Value], labels: &Value) -> Option<String> {
    let labels: BTreeMap<String, String> =
        serde_json::from_value(labels.clone()).unwrap_or_default();
    let selects = |policy: &Value| {
        let selector =
            serde_json::from_value::<Option<LabelSelector>>(policy["spec"]["podSelector"].clone())
                .ok()?;
        Some(Selector::try_from(selector.unwrap_or_default()).ok()?.matches(&labels))
    };
    [("Egress", "egress"), ("Ingress", "ingress")].into_iter().find_map(|(kind, rules)| {
        let about = || {
            policies
                .iter()
                .filter(|policy| items(&policy["spec"]["policyTypes"]).iter().any(|it| it == kind))
        };
        if let Some(open) = about().find(|policy| {
            selects(policy) != Some(false) && !items(&policy["spec"][rules]).is_empty()
        }) {
            return Some(format!(
                "the NetworkPolicy {} allows some {rules}",
                open["metadata"]["name"]
            ));
        }
        (!about().any(|policy| selects(policy) == Some(true)))
            .then(|| format!("no NetworkPolicy denies the pod's {rules}"))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_directions_must_be_denied_and_nothing_allowed() {
        let policy = |selector: Value, kinds: &[&str], egress: Value| json!({ "spec": { "podSelector": selector, "policyTypes": kinds, "egress": egress } });
        let ours = json!({ "matchLabels": { "a": "b" } });
        let others = json!({ "matchExpressions": [{ "key": "a", "operator": "DoesNotExist" }] });
        let both = ["Ingress", "Egress"];
        let judged = |policies: &[Value]| judge(policies, &json!({ "a": "b" })).unwrap_or_default();
        let deny = policy(json!({}), &both, json!([]));
        assert_eq!(judged(&[deny.clone(), policy(others.clone(), &both, json!([{}]))]), "");
        assert!(
            judged(&[deny, policy(ours.clone(), &both, json!([{}]))])
                .contains("allows some egress")
        );
        assert!(judged(&[policy(others, &both, json!([]))]).contains("denies the pod's egress"));
        assert!(
            judged(&[policy(ours, &["Egress"], json!([]))]).contains("denies the pod's ingress")
        );
    }
}
