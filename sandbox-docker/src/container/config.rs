//! All that the engine is asked for. Nothing from the caller reaches it but through these fields.

use std::path::{Path, PathBuf};

use cofferdam_host::wire::NAME_SERVER;
use cofferdam_host::wire::contained::{ARGUMENT, CPU_DIRECTORY};
use cofferdam_image::GUEST_PATH;
use cofferdam_image::etc::HOSTNAME;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, Result};
use cofferdam_workspace::placement::Bind;
use encoding_rs::UTF_8;
use serde_json::{Value, json};

use crate::engine::Engine;
use crate::options::Options;

/// What a package manager needs, to own files and to run its scripts.
const SET_UP_CAPABILITIES: [&str; 7] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"];

/// With root inside, the guest also needs these, to watch other users' processes and to take
/// capabilities away from them. No command gets them.
const GUEST_CAPABILITIES: [&str; 4] = ["DAC_READ_SEARCH", "SETPCAP", "SYS_NICE", "SYS_PTRACE"];

/// Who is root in a container. If anybody is, its root file system is writable.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Privileges {
    #[default]
    None,
    /// The guest and the set-up script are root.
    SetUp,
    /// The guest starts as root, and the policy decides on each command.
    RootInside,
}

pub(crate) enum Mount {
    /// A volume of the container's own at this path, which starts as the image's directory.
    Volume(PathBuf),
    Bind(Bind),
}

impl Mount {
    pub(crate) fn target(&self) -> &Path {
        match self {
            Self::Volume(target) | Self::Bind(Bind { target, .. }) => target,
        }
    }
}

#[derive(Default)]
pub(crate) struct ContainerPlan {
    pub(crate) image_id: String,
    pub(crate) user: String,
    pub(crate) mounts: Vec<Mount>,
    /// A container whose volumes appear too, read-only.
    pub(crate) loader: Option<String>,
    pub(crate) privileges: Privileges,
    /// Whether its removal is left to the engine, once its processes have ended.
    pub(crate) defers_removal: bool,
}

impl ContainerPlan {
    pub(super) fn config(&self, options: &Options, engine: &Engine, spec: &Spec) -> Result<Value> {
        let limits = spec.limits();
        let has_root = self.privileges != Privileges::None;
        let user = if has_root { "0:0" } else { &self.user };
        let capabilities = match self.privileges {
            Privileges::None => None,
            Privileges::SetUp => Some(SET_UP_CAPABILITIES.to_vec()),
            Privileges::RootInside => {
                Some([&SET_UP_CAPABILITIES[..], &GUEST_CAPABILITIES].concat())
            }
        };
        let processors = engine.info.ncpu.unwrap_or(i64::MAX) as f64;
        // An engine refuses a quota that it cannot set. The guest then finds none, and says so.
        let has_cpu_quota = engine.info.cpu_cfs_quota != Some(false);
        // A loader's volumes have this one among them.
        let cpu_files = Mount::Volume(CPU_DIRECTORY.into());
        let own = self.loader.is_none().then_some(&cpu_files);
        let mounts = self.mounts.iter().chain(own).map(describe);
        let mut config = json!({
            "Image": self.image_id,
            "Entrypoint": [GUEST_PATH, ARGUMENT],
            "Cmd": [],
            "User": user,
            "WorkingDir": "/",
            "Hostname": HOSTNAME,
            "Healthcheck": { "Test": ["NONE"] },
            "StopSignal": "SIGKILL",
            // The guest ends with its input, and that with our one attachment.
            "OpenStdin": true, "StdinOnce": true, "AttachStdin": true, "AttachStdout": true, "AttachStderr": true, "Tty": false,
        });
        config["HostConfig"] = json!({
            "AutoRemove": true,
            "Init": false,
            // A log driver would copy the whole channel to the engine's disk.
            "LogConfig": { "Type": "none" },
            "Runtime": options.runtime,
            "ReadonlyRootfs": !has_root,
            "CapDrop": ["ALL"],
            "CapAdd": capabilities,
            "SecurityOpt": security_options(options, engine)?,
            "NetworkMode": "none",
            "IpcMode": "private",
            "CgroupnsMode": "private",
            "CgroupParent": options.cgroup_parent,
            "Sysctls": spec.traffic().map(|_| json!({ "net.ipv4.ip_unprivileged_port_start": "0" })),
            "ExtraHosts": [format!("{HOSTNAME}:127.0.1.1")],
            "Dns": (!engine.is_podman).then_some([NAME_SERVER]),
            "DnsSearch": (!engine.is_podman).then_some(["."]),
            "NanoCpus": has_cpu_quota.then_some((limits.cpus().min(processors) * 1e9) as i64),
            "Memory": limits.memory().as_u64(),
            "MemorySwap": limits.memory().as_u64(),
            "ShmSize": limits.memory().as_u64() / 2,
            "PidsLimit": limits.threads(),
            "Mounts": mounts.collect::<Result<Vec<_>>>()?,
            "VolumesFrom": self.loader.as_ref().map(|loader| [format!("{loader}:ro")]),
        });
        Ok(config)
    }
}

fn describe(mount: &Mount) -> Result<Value> {
    let text = |path: &Path| {
        path.to_str().map(String::from).ok_or_else(|| {
            Error::invalid(
                "path",
                format!("a container engine cannot mount {}, which is not UTF-8", path.display()),
            )
        })
    };
    Ok(match mount {
        Mount::Volume(target) => json!({ "Type": "volume", "Target": text(target)? }),
        // What is mounted beneath the source would be writable, and was never looked at.
        Mount::Bind(Bind { source, target, is_writable }) => json!({
            "Type": "bind", "Source": text(source)?, "Target": text(target)?, "ReadOnly": !is_writable, "BindOptions": { "NonRecursive": true },
        }),
    })
}

/// An engine ignores a profile for a mechanism that it does not have.
fn security_options(options: &Options, engine: &Engine) -> Result<Vec<String>> {
    let seccomp = options.seccomp_profile.as_ref().map(|file| {
        let bytes = std::fs::read(file)
            .map_err(|error| Error::io("read the seccomp profile", file, error))?;
        let profile = serde_json::from_str::<serde_json::Map<_, _>>(&UTF_8.decode(&bytes).0);
        let profile = profile.map_err(|error| {
            Error::invalid("seccomp profile", format!("{}: {error}", file.display()))
        })?;
        // Podman reads the file itself.
        Result::<_>::Ok(if engine.is_podman {
            file.canonicalize().unwrap_or(file.clone()).display().to_string()
        } else {
            Value::Object(profile).to_string()
        })
    });
    let mut chosen = vec!["no-new-privileges".to_owned()];
    for (mechanism, key, value) in [
        ("seccomp", "seccomp=", seccomp.transpose()?),
        ("apparmor", "apparmor=", options.apparmor_profile.clone()),
        ("selinux", "label=type:", options.selinux_type.clone()),
    ] {
        match value {
            Some(value) if value.starts_with("unconfined") || value == "spc_t" => {
                return Err(Error::invalid(
                    "security profile",
                    format!("\"{value}\" would turn {mechanism} off"),
                ));
            }
            Some(_) if !engine.has(mechanism) => {
                let reason = format!("the engine has no {mechanism}, and would ignore the profile");
                let fix = "turn it on there, or name no profile".into();
                return Err(Error::Unavailable { reason, fix });
            }
            value => chosen.extend(value.map(|value| format!("{key}{value}"))),
        }
    }
    Ok(chosen)
}
