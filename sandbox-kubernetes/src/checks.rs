//! What a namespace needs, and whether it has that.

use cofferdam_runtime::Result;
use hyper::Method;
use serde_json::{Value, json};

use crate::api::{Api, check_name};
use crate::manifest::LABEL;
use crate::network_policy;
use crate::status::items;

/// The YAML of a namespace for sandboxes: its Pod Security labels, RBAC, a NetworkPolicy that denies
/// all, a ResourceQuota, a LimitRange and a ValidatingAdmissionPolicy. It needs Kubernetes 1.30.
pub fn manifests(namespace: &str) -> Result<String> {
    check_name("namespace", namespace)?;
    Ok(include_str!("namespace.yaml").replace("$NAMESPACE", namespace))
}

/// The YAML of `cofferdam serve` in the cluster, for sandboxes in this namespace. `image` has the command, and
/// `options` are further ones of the server.
pub fn server_manifests(namespace: &str, image: &str, options: &[String]) -> Result<String> {
    check_name("namespace", &format!("{namespace}-server"))?;
    let text = include_str!("server.yaml").replace("$NAMESPACE", namespace);
    // JSON is YAML too, and keeps any text a value. Kubernetes itself would expand a `$(NAME)`.
    let options: Vec<_> = options.iter().map(|option| option.replace('$', "$$")).collect();
    let parts: Vec<_> = text
        .split("$IMAGE")
        .map(|part| part.replace("$OPTIONS", &json!(options).to_string()))
        .collect();
    Ok(parts.join(&json!(image).to_string()))
}

/// One thing that a namespace should have.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Check {
    /// What was looked at, such as `permissions`.
    pub name: &'static str,
    /// What is wrong, if anything is.
    pub problem: Option<String>,
}

const NEEDED: [(&str, &str, &str, &str); 7] = [
    ("create", "", "pods", ""),
    ("list", "", "pods", ""),
    ("watch", "", "pods", ""),
    ("delete", "", "pods", ""),
    ("get", "", "pods", "attach"),
    ("create", "", "pods", "attach"),
    ("list", "networking.k8s.io", "networkpolicies", ""),
];

pub(crate) async fn run(api: &Api) -> Result<Vec<Check>> {
    let mut missing = Vec::new();
    for (verb, group, resource, part) in NEEDED {
        let asked = json!({ "namespace": api.namespace, "verb": verb, "group": group, "resource": resource, "subresource": part });
        let review = json!({ "spec": { "resourceAttributes": asked } });
        let answer = api
            .call(Method::POST, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &review)
            .await;
        if answer.map_err(|refusal| api.explain(refusal))?["status"]["allowed"] != true {
            missing.push(format!("{verb} {resource} {part}").trim_end().to_owned());
        }
    }
    let has = async |kind: &str| match api.get(&api.core(kind)).await {
        Ok(list) => items(&list["items"]).is_empty().then(|| "the namespace has none".into()),
        Err(refusal) => Some(refusal.message),
    };
    let network = network_policy::gap(api, &json!({ LABEL.0: LABEL.1 })).await;
    let problems = [
        (
            "permissions",
            (!missing.is_empty()).then(|| format!("we may not {}", missing.join(", "))),
        ),
        ("Pod Security", refuses(api, json!({ "runAsNonRoot": false }), "restricted:").await),
        (
            "admission policy",
            refuses(api, json!({ "runAsNonRoot": true }), "service-account token").await,
        ),
        (
            "NetworkPolicy",
            network
                .map_or_else(|error| Some(error.to_string()), |gap| gap.map(|gap| gap.mechanism)),
        ),
        ("ResourceQuota", has("resourcequotas").await),
        ("LimitRange", has("limitranges").await),
    ];
    Ok(problems.into_iter().map(|(name, problem)| Check { name, problem }).collect())
}

/// Offers a pod with a token in a dry run, which the guard that says these words must turn down.
async fn refuses(api: &Api, mut security: Value, words: &str) -> Option<String> {
    security["allowPrivilegeEscalation"] = false.into();
    security["capabilities"] = json!({ "drop": ["ALL"] });
    security["seccompProfile"] = json!({ "type": "RuntimeDefault" });
    let container =
        json!({ "name": "check", "image": "localhost/none", "securityContext": security });
    let pod = json!({ "metadata": { "generateName": "cofferdam-check-" }, "spec": { "automountServiceAccountToken": true, "containers": [container] } });
    match api.call(Method::POST, &api.core("pods?dryRun=All"), &pod).await {
        Ok(_) => Some("a pod that it should refuse is admitted".into()),
        Err(refusal) => (!refusal.message.contains(words))
            .then(|| format!("it has not answered first: {}", refusal.message)),
    }
}
