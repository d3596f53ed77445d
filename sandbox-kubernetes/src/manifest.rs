//! All that the cluster is asked for. Nothing from the caller reaches it but through these fields.

use std::path::Path;
use std::time::Duration;

use cofferdam_host::contained::empty_directories;
use cofferdam_host::wire::NAME_SERVER;
use cofferdam_host::wire::contained::{CPU_DIRECTORY, CPU_FILES};
use cofferdam_host::wire::namespaces::SANDBOX_ID;
use cofferdam_host::wire::pod::{ARGUMENT, COPY, DIRECTORY, FILE, LINK, NODE_ADDRESS, SERVE};
use cofferdam_image::GUEST_PATH;
use cofferdam_image::etc::{self, Etc, HOSTNAME, User};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Access, Error, Result, WORKSPACE};
use cofferdam_workspace::placement::{Method, Placement, overlaps};
use serde_json::{Value, json};

use crate::KubernetesBackend;

pub(crate) const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "cofferdam");
pub(crate) const OWNER: &str = "cofferdam/owner";
pub(crate) const LOADER: &str = "prepare";
pub(crate) const SANDBOX: &str = "sandbox";
/// Where the first container has the pod's one volume on disk, of which the second sees only parts.
const FILES: &str = "/files";
pub(crate) const SEALED: &str = "/files/sealed";
/// The node logs the channel, and counts its logs as the pod's storage.
const ROOM_FOR_LOGS: u64 = 4 << 30;

pub(crate) struct PodPlan<'a> {
    pub(crate) backend: &'a KubernetesBackend,
    pub(crate) spec: &'a Spec,
    pub(crate) placement: &'a Placement,
    pub(crate) size: u64,
    pub(crate) deadline: Duration,
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::invalid("path", format!("a pod cannot mount {}, which is not UTF-8", path.display()))
    })
}

/// The kubelet would expand `$(NAME)`.
fn command(words: &[String]) -> Vec<String> {
    [GUEST_PATH, ARGUMENT]
        .into_iter()
        .chain(words.iter().map(String::as_str))
        .map(|word| word.replace('$', "$$"))
        .collect()
}

impl PodPlan<'_> {
    /// Each sandbox has a user of its own, so that the kernel's limit for a user can cap its threads.
    fn user(&self) -> u32 {
        1_100_000_000 + (self.spec.identity().sandbox().as_u64() % 700_000_000) as u32
    }

    pub(crate) fn pod(&self) -> Result<Value> {
        let Self { backend, spec, .. } = self;
        let (steps, mounts) = self.files()?;
        let mut loader = self.container(LOADER, &backend.guest_reference()?, &steps)?;
        loader["volumeMounts"] = json!([{ "name": "files", "mountPath": FILES }]);
        let mut sandbox = self.container(SANDBOX, &backend.image, &[SERVE.into()])?;
        sandbox["volumeMounts"] = mounts.into();
        for (name, count) in &backend.resources {
            if !name.contains('/') {
                return Err(Error::invalid(
                    "resource",
                    format!("\"{name}\" is no extended resource, such as nvidia.com/gpu"),
                ));
            }
            sandbox["resources"]["limits"][name] = count.to_string().into();
        }
        let mut volumes = vec![
            json!({ "name": "files", "emptyDir": {} }),
            json!({ "name": "shm", "emptyDir": { "medium": "Memory", "sizeLimit": (spec.limits().memory().as_u64() / 2).to_string() } }),
        ];
        volumes.extend(backend.claims.iter().enumerate().map(|(number, (name, _, access))| {
            json!({ "name": format!("claim-{number}"), "persistentVolumeClaim": { "claimName": name, "readOnly": *access != Access::Write } })
        }));
        let tolerations = backend.tolerations.iter().map(|(key, value)| {
            json!({ "key": key, "value": value, "operator": if value.is_some() { "Equal" } else { "Exists" } })
        });
        let identity = spec.identity();
        let low_ports = spec
            .traffic()
            .map(|_| json!([{ "name": "net.ipv4.ip_unprivileged_port_start", "value": "0" }]));
        Ok(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": format!("cofferdam-{}", identity.sandbox()),
                // A service mesh would add a container with a network of its own.
                "labels": { LABEL.0: LABEL.1, "sidecar.istio.io/inject": "false" },
                "annotations": {
                    OWNER: cofferdam_leftovers::owner(), "cofferdam/agent": identity.agent(), "cofferdam/task": identity.task(), "linkerd.io/inject": "disabled",
                },
            },
            "spec": {
                "initContainers": [loader],
                "containers": [sandbox],
                "volumes": volumes,
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 0,
                "activeDeadlineSeconds": self.deadline.as_secs(),
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "hostname": HOSTNAME,
                "dnsPolicy": "None",
                "dnsConfig": { "nameservers": [NAME_SERVER] },
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": self.user(),
                    "runAsGroup": SANDBOX_ID,
                    "fsGroup": (!backend.claims.is_empty()).then_some(SANDBOX_ID),
                    "seccompProfile": { "type": "RuntimeDefault" },
                    "sysctls": low_ports,
                },
                "runtimeClassName": backend.runtime_class,
                "nodeSelector": backend.node_labels(),
                "tolerations": tolerations.collect::<Vec<_>>(),
                "imagePullSecrets": backend.pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
            },
        }))
    }

    fn container(&self, name: &str, image: &str, steps: &[String]) -> Result<Value> {
        if image.trim().is_empty() {
            return Err(Error::invalid("image", "it has no name"));
        }
        let cpus = self.spec.limits().cpus();
        let memory = self.spec.limits().memory().as_u64();
        let wanted = self
            .backend
            .requests
            .map_or((cpus / 10.0, memory / 4), |(cpus, memory)| (cpus, memory.as_u64()));
        let amounts = |cpus: f64, memory: u64, storage: u64| json!({ "cpu": format!("{}m", (cpus * 1000.0).round()), "memory": memory.to_string(), "ephemeral-storage": storage.to_string() });
        Ok(json!({
            "name": name,
            "image": image.trim(),
            "command": command(steps),
            "workingDir": "/",
            // The guest ends with its input, and that with our one attachment.
            "stdin": true,
            "stdinOnce": true,
            "terminationMessagePolicy": "File",
            "env": [{ "name": NODE_ADDRESS, "valueFrom": { "fieldRef": { "fieldPath": "status.hostIP" } } }],
            "securityContext": { "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] } },
            "resources": {
                "limits": amounts(cpus, memory, self.size + ROOM_FOR_LOGS),
                "requests": amounts(wanted.0.min(cpus), wanted.1.min(memory), self.size / 10),
            },
        }))
    }

    /// What the first container does, and how the second sees the result.
    fn files(&self) -> Result<(Vec<String>, Vec<Value>)> {
        let part = |source: &str, path: &str, is_read_only: bool| json!({ "name": "files", "subPath": source[FILES.len() + 1..], "mountPath": path, "readOnly": is_read_only });
        let guest = format!("{FILES}/guest");
        let mut mounts =
            vec![part(&guest, GUEST_PATH, true), json!({ "name": "shm", "mountPath": "/dev/shm" })];
        let mut steps = vec![COPY.into(), guest];
        let generator = Etc { user: User { uid: self.user(), gid: SANDBOX_ID }, ..Etc::default() };
        // The kubelet's `/etc/hosts` gives the host name the pod's address, which a guest that makes the sockets refuses.
        for (path, content) in generator.own_account_files().into_iter().chain([etc::hosts()]) {
            let source = path.replace("/etc", FILES);
            mounts.push(part(&source, path, true));
            steps.extend([FILE.into(), source, content]);
        }
        let mut taken = empty_directories(self.placement);
        for (number, path) in taken.iter().chain([&Path::new(CPU_DIRECTORY)]).enumerate() {
            let source = format!("{FILES}/{number}");
            mounts.push(part(&source, text(path)?, false));
            steps.extend([DIRECTORY.into(), source]);
        }
        for (name, target) in CPU_FILES {
            steps.extend([LINK.into(), target.into(), format!("{FILES}/{}/{name}", taken.len())]);
        }
        let read_only: Vec<_> = self.placement.with_method(Method::ReadOnlyCopy).collect();
        for placed in &read_only {
            mounts.push(part(text(&placed.target_beneath(SEALED))?, text(&placed.target)?, true));
            taken.push(&placed.target);
        }
        // A pod's root takes no link, so the usual path is a second mount.
        if self.spec.needs_workspace_link() {
            for mut mount in mounts.clone() {
                let path = Path::new(mount["mountPath"].as_str().unwrap_or_default());
                let Ok(within) = path.strip_prefix(self.spec.workspace().path()) else { continue };
                let second: std::path::PathBuf =
                    Path::new(WORKSPACE).iter().chain(within).collect();
                mount["mountPath"] = json!(text(&second)?);
                mounts.push(mount);
            }
            taken.push(WORKSPACE.as_ref());
        }
        if !read_only.is_empty() {
            steps.push(SERVE.into());
        }
        for (number, (_, path, access)) in self.backend.claims.iter().enumerate() {
            if !path.has_root() || taken.iter().any(|other| overlaps(other, path)) {
                return Err(Error::invalid(
                    "claim's path",
                    format!("{} is not absolute, or overlaps another", path.display()),
                ));
            }
            mounts.push(json!({ "name": format!("claim-{number}"), "mountPath": text(path)?, "readOnly": *access != Access::Write }));
        }
        Ok((steps, mounts))
    }
}
