//! From the name of a template to a sandbox, under the server's plan.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cofferdam::config::{BackendKind, Config, Machine, Plan, PullWhen, Purpose, TierKind};
use cofferdam::images::ImageStore;
use cofferdam::{
    ByteSize, Error, Limits, Pool, Result, Sandbox, SandboxBuilder, Snapshot, Workspace,
};
use cofferdam_image::name;
use cofferdam_runtime::{leaves, passes_through};
use parking_lot::Mutex;

use crate::inside::HOME;
use crate::record::Record;
use crate::refusal::{Answer, Refusal};
use crate::{Notes, ServerOptions};

/// The SDKs ask for these when a program names no template.
const DEFAULTS: [&str; 2] = ["base", "code-interpreter-v1"];
/// A sandbox with no image sees these of the host.
const SYSTEM: [&str; 2] = ["/usr", "/nix/store"];

pub(crate) struct Templates {
    plan: Plan,
    named: BTreeMap<String, String>,
    warm: usize,
    /// By image. Each is made when it is first needed, and again when the machine's ceiling has changed.
    ready: Mutex<HashMap<Option<String>, Arc<Template>>>,
    notes: Notes,
}

struct Template {
    builder: SandboxBuilder,
    limits: Limits,
    machine: Machine,
    pool: Option<Pool>,
}

impl Templates {
    pub(crate) async fn new(mut plan: Plan, options: &ServerOptions, notes: Notes) -> Result<Self> {
        check_settings(&plan.config)?;
        plan.purpose = Purpose::Session;
        plan.discards_work = true;
        if plan.config.backend_kind()? == BackendKind::Process {
            // The Landlock tier can put no directory at the path that the SDKs expect.
            plan.config.tier = Some(TierKind::Namespaces);
        }
        plan.config.step_budget = Some(ByteSize::bytes(0));
        let named = options.templates.clone();
        let templates = Self { plan, named, warm: options.warm, ready: Mutex::default(), notes };

        // This is the only time that an image is pulled, and a mistake shows before any client has come.
        let mut images: Vec<_> = templates.named.values().cloned().map(Some).collect();
        images.push(templates.default_image());
        images.dedup();
        for image in images {
            let mut plan = templates.plan.clone();
            plan.config.image = image;
            let builder = builder_of(&plan)?.task("start-up");
            check_out_of_sight(&builder, plan.config.image.is_some(), options)?;
            let trial = builder.create().await?;
            trial.notes().iter().for_each(|note| (templates.notes)(note.clone()));
            trial.destroy().await?;
        }
        templates.prepare(templates.default_image())?;
        Ok(templates)
    }

    fn default_image(&self) -> Option<String> {
        self.plan.config.image.clone().or_else(|| self.named.get(DEFAULTS[0]).cloned())
    }

    /// The image of a template, or `None` for this machine's own programs.
    async fn image_of(&self, template: &str) -> Answer<Option<String>> {
        if let Some(image) = self.named.get(template) {
            return Ok(Some(image.clone()));
        }
        if DEFAULTS.contains(&template) {
            return Ok(self.default_image());
        }
        // A cluster would pull whatever is named, and an engine has images that were not meant for clients.
        let kind = self.plan.config.backend_kind()?;
        let has_store = matches!(kind, BackendKind::Process | BackendKind::Vm);
        let is_a_name = name::parse(template).is_ok() && !name::is_path(template.as_ref());
        if has_store && is_a_name && ImageStore::open_default()?.find(template).await?.is_some() {
            return Ok(Some(template.into()));
        }
        Err(Refusal::missing(format!(
            "this server has no template or snapshot named {template:.200}"
        )))
    }

    fn prepare(&self, image: Option<String>) -> Result<Arc<Template>> {
        let mut ready = self.ready.lock();
        let known = ready.get(&image);
        let machine = known.map_or(&self.plan.machine, |known| &known.machine);
        let machine = match (machine.renewed()?, known) {
            (None, Some(known)) => return Ok(known.clone()),
            (renewed, _) => renewed.unwrap_or_else(|| machine.clone()),
        };
        let mut plan = self.plan.clone();
        plan.machine = machine.clone();
        plan.config.image.clone_from(&image);
        if image.is_some() && plan.config.backend_kind()? != BackendKind::Kubernetes {
            plan.config.pull = Some(PullWhen::Never);
        }
        let builder = builder_of(&plan)?;
        let limits = *leaves::spec_of(&builder)?.limits();
        let is_kept_warm = self.warm > 0 && image == self.default_image();
        let pool = is_kept_warm.then(|| Pool::new(builder.clone(), self.warm)).transpose()?;
        let template = Arc::new(Template { builder, limits, machine, pool });
        ready.insert(image, template.clone());
        Ok(template)
    }

    /// The key's name becomes the sandbox's task, so that every record of the audit trail has it.
    pub(crate) async fn create(
        &self,
        record: &Record,
        saved: Option<&Snapshot>,
    ) -> Answer<Arc<dyn Sandbox>> {
        let image = self.image_of(&record.template).await?;
        let template = self.prepare(image).map_err(|error| self.failure(error))?;
        let limits = narrowed(template.limits, record)?;
        let mut builder = template.builder.clone().task(&record.owner).limits(limits);
        if let Some(saved) = saved {
            builder = builder.workspace(Workspace::from_snapshot(saved).at(HOME));
        }
        let created = match &template.pool {
            Some(pool) if saved.is_none() && limits == template.limits => {
                pool.take(&record.owner).await
            }
            _ => builder.create().await,
        };
        let sandbox: Arc<dyn Sandbox> = created.map_err(|error| self.failure(error))?.into();
        let notes = self.notes.clone();
        template.machine.follow(&sandbox, move |note| notes(note));
        Ok(sandbox)
    }

    /// A failure on the host's side names the host's paths, so only the server's own output has that.
    pub(crate) fn failure(&self, error: Error) -> Refusal {
        if !matches!(error, Error::Io { .. } | Error::Audit(_) | Error::Other(_)) {
            return error.into();
        }
        (self.notes)(error.to_string());
        let status = axum::http::StatusCode::INTERNAL_SERVER_ERROR;
        Refusal::new(status, "the server has failed, and its own output says why")
    }

    pub(crate) fn warm(&self) -> usize {
        self.ready
            .lock()
            .values()
            .filter_map(|template| template.pool.as_ref())
            .map(Pool::ready)
            .sum()
    }

    pub(crate) async fn collect_garbage(&self) {
        let mut plan = self.plan.clone();
        plan.config.image = self.default_image();
        let collected = async { plan.backend()?.collect_garbage().await };
        if let Err(error) = collected.await {
            (self.notes)(format!("cannot remove what an earlier server has left: {error}"));
        }
    }

    /// Ends the sandboxes that are kept ready.
    pub(crate) async fn close(&self) -> Result<()> {
        let ready = std::mem::take(&mut *self.ready.lock());
        // One that is still in use ends its pool when it is dropped.
        for pool in ready.into_values().filter_map(|template| Arc::into_inner(template)?.pool) {
            pool.close().await?;
        }
        Ok(())
    }
}

/// Programs for E2B expect to start in their home, and to find that at this path.
fn builder_of(plan: &Plan) -> Result<SandboxBuilder> {
    let builder = plan.builder()?.git_settings(false);
    Ok(builder.workspace(Workspace::empty().at(HOME)).env("HOME", HOME))
}

fn narrowed(mut limits: Limits, record: &Record) -> Answer<Limits> {
    let most = limits;
    if let Some(cpus) = record.size.cpus {
        limits = limits.with_cpus(cpus.into());
    }
    if let Some(memory) = record.size.memory_mib {
        limits = limits.with_memory(ByteSize::mib(memory.into()));
    }
    if limits.cpus() > most.cpus() || limits.memory() > most.memory() {
        let message =
            format!("this server grants at most {} CPUs and {}", most.cpus(), most.memory());
        return Err(Refusal::invalid(message));
    }
    Ok(limits)
}

/// Every client's sandbox starts empty, and shares nothing with another's.
fn check_settings(config: &Config) -> Result<()> {
    let given = [
        ("workspace", config.workspace.is_some()),
        ("mode", config.mode.is_some()),
        ("at", config.at.is_some()),
        ("workdir", config.workdir.is_some()),
        ("home", config.home.is_some()),
        ("volume", !config.volume.is_empty()),
        ("claim", config.claim.iter().any(|claim| !claim.ends_with(":ro"))),
        ("publish", !config.publish.is_empty()),
        ("remote", !config.remote.is_empty()),
        ("devcontainer", config.devcontainer),
        ("step-budget", config.step_budget.is_some()),
        ("tier", config.tier == Some(TierKind::Landlock)),
        ("backend auto", config.backend == Some(BackendKind::Auto)),
        ("user", config.user.is_some()),
        ("task", config.task.is_some()),
    ];
    let Some((flag, _)) = given.into_iter().find(|(_, is_given)| *is_given) else { return Ok(()) };
    let reason = format!(
        "--{flag} does not suit a server, whose sandboxes start empty and each belong to one client"
    );
    Err(Error::invalid("usage", reason))
}

fn check_out_of_sight(
    builder: &SandboxBuilder,
    has_image: bool,
    options: &ServerOptions,
) -> Result<()> {
    let mut shown = leaves::spec_of(builder)?.readable().to_vec();
    if !has_image {
        shown.extend(SYSTEM.map(Into::into));
    }
    let tls_key = options.tls.as_ref().map(|(_, key)| key);
    for secret in [&options.key_file, &options.state].into_iter().chain(tls_key) {
        if let Some(path) = shown.iter().find(|path| passes_through(secret, path)) {
            let reason = format!(
                "sandboxes could read {}, as they see {}",
                secret.display(),
                path.display()
            );
            return Err(Error::invalid("usage", reason));
        }
    }
    Ok(())
}
