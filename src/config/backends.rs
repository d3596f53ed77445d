//! What the settings say that a sandbox is made of.

use std::sync::Arc;

use super::{BackendKind, Config, PullWhen, usage};
use crate::images::{Progress, Pull};
use crate::{AutoBackend, Backend, Error, ProcessBackend, Result};

/// Is told of pulls and other slow steps.
pub(super) type Observer = Arc<dyn Fn(&Progress) + Send + Sync>;

/// This file exists once the user has agreed to the Landlock tier.
fn agreement_file() -> Option<std::path::PathBuf> {
    Some(cofferdam_workspace::users_store()?.join("landlock-accepted"))
}

/// Remembers that the user accepts the Landlock tier wherever the host refuses namespaces. Returns the file
/// whose removal takes that back.
pub fn accept_weaker_tier() -> Result<std::path::PathBuf> {
    let file =
        agreement_file().ok_or_else(|| usage("there is no home directory to remember that in"))?;
    let store = file.parent().unwrap_or(&file);
    let written = cofferdam_leftovers::make_private(store).and_then(|()| std::fs::write(&file, ""));
    written.map_err(|error| Error::io("write", &file, error))?;
    Ok(file)
}

impl Config {
    /// The backend that the settings mean. A setting of another backend is an error.
    pub fn backend_kind(&self) -> Result<BackendKind> {
        use BackendKind::*;
        let for_docker = self.runtime.is_some()
            || self.seccomp_profile.is_some()
            || self.apparmor_profile.is_some();
        let for_kubernetes =
            [&self.namespace, &self.context, &self.guest_image, &self.runtime_class]
                .iter()
                .any(|it| it.is_some())
                || [
                    &self.node_selector,
                    &self.tolerate,
                    &self.pull_secret,
                    &self.resource,
                    &self.claim,
                ]
                .iter()
                .any(|it| !it.is_empty());
        let for_vm =
            self.kernel.is_some() || self.modules.is_some() || self.qemu.is_some() || self.emulate;
        let prepares_image = self.pull.is_some() || self.set_up.is_some();

        let needs_an_engine = for_docker || (self.image.is_some() && !cfg!(target_os = "linux"));
        let kind = self.backend.unwrap_or(if needs_an_engine { Docker } else { Process });
        let problems = [
            (self.image.as_deref() == Some(""), "--image is empty"),
            (
                self.image.is_some() && self.devcontainer,
                "--devcontainer takes the place of --image",
            ),
            (
                self.image.is_none()
                    && !self.devcontainer
                    && (prepares_image || for_docker || self.root),
                "--pull, --set-up, --root and the options for Docker need --image",
            ),
            (
                prepares_image && kind == Kubernetes,
                "a cluster pulls its own images, so --pull and --set-up do not apply; push an image that has it all",
            ),
            (
                for_docker && !matches!(kind, Docker | Auto),
                "an option for Docker needs --backend docker",
            ),
            (
                for_kubernetes && kind != Kubernetes,
                "an option for Kubernetes needs --backend kubernetes",
            ),
            (self.tier.is_some() && kind != Process, "--tier needs --backend process"),
            (for_vm && kind != Vm, "an option for a virtual machine needs --backend vm"),
        ];
        match problems.into_iter().find(|(applies, _)| *applies) {
            Some((_, problem)) => Err(usage(problem)),
            None => Ok(kind),
        }
    }

    /// `defers_removal` suits a program that is about to exit.
    pub(super) fn build_backend(
        &self,
        observer: &Observer,
        defers_removal: bool,
    ) -> Result<Arc<dyn Backend>> {
        if self.devcontainer {
            return super::devcontainer::backend(self, observer, defers_removal);
        }
        let image = |name| {
            self.image.as_deref().ok_or_else(|| usage(format!("--backend {name} needs --image")))
        };
        let process =
            |config: &Self, image| config.process(image, observer.clone(), defers_removal);
        Ok(match self.backend_kind()? {
            BackendKind::Process => Arc::new(process(self, self.image.as_deref())),
            BackendKind::Docker => {
                self.docker(image("docker")?, observer.clone(), defers_removal)?
            }
            BackendKind::Kubernetes => self.pods(image("kubernetes")?)?,
            BackendKind::Vm => self.vm(image("vm")?, observer.clone())?,
            BackendKind::Auto => {
                let namespaces =
                    Self { tier: Some(super::TierKind::Namespaces), ..Self::default() };
                let mut auto = AutoBackend::new(process(&namespaces, None));
                if let Some(image) = &self.image {
                    auto = auto.or(self.docker(image, observer.clone(), defers_removal)?);
                }
                Arc::new(auto.or(process(self, None)))
            }
        })
    }

    /// Only the settings that the build of an image heeds: its rules, its limits, what it hides and where it is
    /// recorded. The user's file may have others, which are meant for sandboxes.
    #[must_use]
    pub fn for_a_build(self) -> Self {
        macro_rules! keep {
            ($($field:ident)*) => { Self { $($field: self.$field,)* ..Self::default() } };
        }
        keep!(
            policy allow ask credential quiet hide reveal cpus memory disk processes lifetime waive require_kernel
            ceiling audit audit_key collector otlp slack_channel slack_approver webhook approval_timeout
        )
    }

    /// Removes what dead processes have left here, or in the cluster that the settings name. Describes each.
    pub async fn collect_garbage(&self) -> Result<Vec<String>> {
        if self.backend_kind()? == BackendKind::Kubernetes {
            return self.pods("")?.collect_garbage().await;
        }
        let silent: Observer = Arc::new(|_| {});
        let mut local = AutoBackend::new(ProcessBackend::new());
        // A backend that this build lacks has left nothing.
        for backend in
            [self.docker("", silent.clone(), false), self.vm("", silent)].into_iter().flatten()
        {
            local = local.or(backend);
        }
        local.collect_garbage().await
    }

    /// When to pull an image.
    pub fn pull(&self) -> Pull {
        match self.pull {
            None | Some(PullWhen::Missing) => Pull::Missing,
            Some(PullWhen::Always) => Pull::Always,
            Some(PullWhen::Never) => Pull::Never,
        }
    }

    #[cfg(target_os = "linux")]
    fn process(
        &self,
        image: Option<&str>,
        observer: Observer,
        defers_removal: bool,
    ) -> ProcessBackend {
        // Settings are read anew for each sandbox, and only the clones of one backend share its spare.
        static SHARED: std::sync::LazyLock<ProcessBackend> =
            std::sync::LazyLock::new(ProcessBackend::new);
        let mut backend = SHARED.clone().defer_removal(defers_removal).tier(match self.tier {
            None if agreement_file().is_some_and(|file| file.exists()) => {
                crate::Tier::BestAvailable
            }
            None => crate::Tier::Automatic,
            Some(super::TierKind::Namespaces) => crate::Tier::Namespaces,
            Some(super::TierKind::Landlock) => crate::Tier::Landlock,
        });
        let Some(image) = image else { return backend };
        if let Some(script) = &self.set_up {
            backend = backend.set_up(script);
        }
        backend.image(image).pull(self.pull()).on_progress(move |progress| observer(progress))
    }

    /// It says why it makes no sandbox here.
    #[cfg(not(target_os = "linux"))]
    fn process(&self, _: Option<&str>, _: Observer, _: bool) -> ProcessBackend {
        ProcessBackend::new()
    }

    #[cfg(feature = "docker")]
    fn docker(
        &self,
        image: &str,
        observer: Observer,
        defers_removal: bool,
    ) -> Result<Arc<dyn Backend>> {
        let mut backend =
            crate::DockerBackend::new(image).defer_removal(defers_removal).pull(self.pull());
        if let Some(script) = &self.set_up {
            backend = backend.set_up(script);
        }
        if let Some(runtime) = &self.runtime {
            backend = backend.runtime(runtime);
        }
        if let Some(profile) = &self.seccomp_profile {
            backend = backend.seccomp_profile(profile);
        }
        if let Some(profile) = &self.apparmor_profile {
            backend = backend.apparmor_profile(profile);
        }
        Ok(Arc::new(backend.on_progress(move |progress| observer(progress))))
    }

    #[cfg(not(feature = "docker"))]
    fn docker(&self, _: &str, _: Observer, _: bool) -> Result<Arc<dyn Backend>> {
        Err(not_built("docker"))
    }

    #[cfg(all(feature = "vm", target_os = "linux"))]
    fn vm(&self, image: &str, observer: Observer) -> Result<Arc<dyn Backend>> {
        use crate::vm::Accelerator;
        let accelerator = if self.emulate { Accelerator::Emulation } else { Accelerator::Kvm };
        let mut backend = crate::VmBackend::new(image).accelerator(accelerator).pull(self.pull());
        if let Some(script) = &self.set_up {
            backend = backend.set_up(script);
        }
        if let Some(kernel) = &self.kernel {
            backend = backend.kernel(kernel);
        }
        if let Some(modules) = &self.modules {
            backend = backend.modules(modules);
        }
        if let Some(qemu) = &self.qemu {
            backend = backend.qemu(qemu);
        }
        Ok(Arc::new(backend.on_progress(move |progress| observer(progress))))
    }

    #[cfg(not(all(feature = "vm", target_os = "linux")))]
    fn vm(&self, _: &str, _: Observer) -> Result<Arc<dyn Backend>> {
        Err(not_built("vm"))
    }

    #[cfg(feature = "kubernetes-own-api")]
    fn pods(&self, image: &str) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.kubernetes(image)?))
    }

    #[cfg(not(feature = "kubernetes-own-api"))]
    fn pods(&self, _: &str) -> Result<Arc<dyn Backend>> {
        Err(not_built("kubernetes"))
    }

    /// The backend on the cluster that the settings name.
    #[cfg(feature = "kubernetes-own-api")]
    pub fn kubernetes(&self, image: &str) -> Result<crate::KubernetesBackend> {
        use crate::{Access, KubernetesBackend};
        fn pair<'a>(flag: &str, text: &'a str) -> Result<(&'a str, &'a str)> {
            text.split_once('=').ok_or_else(|| usage(format!("--{flag} {text} has no \"=\"")))
        }
        let mut backend = KubernetesBackend::new(image);
        if let Some(namespace) = &self.namespace {
            backend = backend.namespace(namespace);
        }
        if let Some(context) = &self.context {
            backend = backend.context(context);
        }
        if let Some(guest_image) = &self.guest_image {
            backend = backend.guest_image(guest_image);
        }
        if let Some(runtime_class) = &self.runtime_class {
            backend = backend.runtime_class(runtime_class);
        }
        for pull_secret in &self.pull_secret {
            backend = backend.pull_secret(pull_secret);
        }
        for text in &self.node_selector {
            let (label, value) = pair("node-selector", text)?;
            backend = backend.node_selector(label, value);
        }
        for text in &self.tolerate {
            let (key, value) = text.split_once('=').unzip();
            backend = backend.tolerate(key.unwrap_or(text), value);
        }
        for text in &self.resource {
            let (name, count) = pair("resource", text)?;
            let count = count
                .parse()
                .map_err(|_| usage(format!("--resource {text} has no whole number")))?;
            backend = backend.resource(name, count);
        }
        for text in &self.claim {
            let (name, path) = pair("claim", text)?;
            let (path, access) =
                path.strip_suffix(":ro").map_or((path, Access::Write), |path| (path, Access::Read));
            backend = backend.claim(name, path, access);
        }
        Ok(backend)
    }
}

#[allow(dead_code, reason = "a build may have every backend")]
fn not_built(name: &str) -> Error {
    Error::Unavailable {
        reason: format!("this build has no {name} backend"),
        fix: format!("build it with the feature, as by \"cargo install --features {name}\""),
    }
}
