//! From settings to a builder. Every front end goes this way, so all have the same defaults and checks.

use std::path::Path;
use std::sync::Arc;

use cofferdam_runtime::passes_through;
use cofferdam_workspace::{AUDIT_LABELS, open_log};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::collectors::{self, Collectors};
use super::limits::written_out;
use super::rules::WithoutLimits;
use super::{Agent, AmendedPolicy, Amendments, Config, Machine, Purpose, Questions, usage};
use crate::audit::FanOut;
use crate::images::Progress;
use crate::storage::{Shelf, Store};
use crate::{
    Access, Approver, AuditSink, Backend, ByteSize, Error, ForwardedPort, Limits, Narrowed, Policy,
    Result, Rules, Sandbox, SandboxBuilder, Workspace,
};

/// A [`Config`], with all that a sandbox needs and no file can hold.
#[derive(Clone)]
#[non_exhaustive]
pub struct Plan {
    /// The settings.
    pub config: Config,
    /// What the sandbox is for.
    pub purpose: Purpose,
    /// What no setting can loosen. By default there is nothing; [`Machine::read`] has this machine's.
    pub machine: Machine,
    /// Where the work is saved, and homes and volumes are kept. Without one, nothing is.
    pub store: Option<Store>,
    /// Whether to save no work, though there is a store.
    pub discards_work: bool,
    /// A workspace, such as a snapshot, in place of the one that the settings name.
    pub start: Option<Workspace>,
    /// Rules that are combined with those that the settings name.
    pub rules: Vec<Rules>,
    /// A ceiling beside the one that the settings name.
    pub ceiling: Option<Rules>,
    /// Who is asked, unless the settings name Slack or a webhook.
    pub approver: Option<Arc<dyn Approver>>,
    /// A sink beside the log that the settings name.
    pub sink: Option<Arc<dyn AuditSink>>,
    /// Is told of pulls and other slow steps. It must not block.
    pub observer: Arc<dyn Fn(&Progress) + Send + Sync>,
    pub(crate) agent: Option<Agent>,
    /// A named sandbox has a home of its own, and the defaults of the day that it was made.
    pub(crate) named: Option<(String, Limits)>,
    /// It takes the place of the policy that the settings name.
    amended: Option<AmendedPolicy>,
}

impl Plan {
    /// A task with these settings, which saves nothing.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            purpose: Purpose::Task,
            machine: Machine::default(),
            store: None,
            discards_work: false,
            start: None,
            rules: Vec::new(),
            ceiling: None,
            approver: None,
            sink: None,
            observer: Arc::new(|_| {}),
            agent: None,
            named: None,
            amended: None,
        }
    }

    /// The backend that the settings name.
    pub fn backend(&self) -> Result<Arc<dyn Backend>> {
        // The other purposes are those of a whole process, which need not wait for its sandbox's removal.
        self.config.build_backend(&self.observer, self.purpose != Purpose::Task)
    }

    /// The limits that it asks for. A ceiling may lower them.
    pub fn limits(&self) -> Result<Limits> {
        self.limits_under(self.policy()?.as_ref())
    }

    /// Checks it all, reads the files that it names, and sets up a builder.
    pub fn builder(&self) -> Result<SandboxBuilder> {
        let config = &self.config;
        let workspace = config.build_workspace(self.start.clone())?;
        let mut builder = SandboxBuilder::new(self.backend()?).workspace(workspace);
        for variable in &config.env {
            builder = builder.env(&variable.name, variable.resolve()?);
        }
        for path in &config.read {
            builder = builder.readable(path);
        }
        for restriction in &config.waive {
            builder = builder.waive(*restriction);
        }
        for restriction in &config.require_kernel {
            builder = builder.require_kernel(*restriction);
        }
        if let Some(budget) = config.step_budget {
            builder = builder.step_budget(budget);
        }
        if let Some(agent) = &config.agent {
            builder = builder.agent(agent);
        }
        if let Some(task) = &config.task {
            builder = builder.task(task);
        }
        if let Some(approver) = config.approver()?.or_else(|| self.approver.clone()) {
            builder = builder.approver(approver);
        }
        if let Some(time) = config.approval_timeout {
            builder = builder
                .approval_timeout(time.0.ok_or_else(|| usage("--approval-timeout needs a time"))?);
        }
        let (builder, disk) = self.add_rules(builder)?;
        self.add_logs(self.add_store(builder, disk)?)
    }

    /// Makes a new sandbox ready for its first command, or destroys it. The ports of `publish` stay open for
    /// as long as the result is held. `notes` hears what the user should know.
    pub async fn prepare(
        &self,
        sandbox: &dyn Sandbox,
        mut notes: impl FnMut(String) + Send,
    ) -> Result<Vec<ForwardedPort>> {
        super::devcontainer::note(&self.config).into_iter().for_each(&mut notes);
        if let Some(agent) = &self.agent
            && let Err(error) = agent.write_first_settings(sandbox).await
        {
            notes(format!("the agent starts without its profile's settings: {error}"));
        }
        if let Some(agent) = &self.agent {
            agent.carried.note().into_iter().for_each(&mut notes);
            // The user's settings may forbid the agent something, so it does not start without them.
            if let Err(error) = agent.carried.write(sandbox).await {
                return sandbox.destroy().await.and(Err(error));
            }
        }
        let mut ports = Vec::new();
        for port in &self.config.publish {
            match sandbox.forward_port(port.inside, port.on_host).await {
                Ok(forwarded) => ports.push(forwarded),
                Err(error) => {
                    sandbox.destroy().await?;
                    return Err(port.is_taken(error));
                }
            }
        }
        Ok(ports)
    }

    pub(super) fn policy(&self) -> Result<Option<Rules>> {
        self.config.rules(&self.rules, self.config.ceiling.is_some() || self.ceiling.is_some())
    }

    /// Reads the rules now, and gives the sandbox a policy that can be amended.
    pub(crate) fn amend(
        &mut self,
        amendments: Amendments,
        questions: Arc<Questions>,
    ) -> Result<AmendedPolicy> {
        let ceilings = self.own_ceilings()?;
        // A ceiling with no policy is the policy.
        let original = self.policy()?.or_else(|| ceilings.first().cloned());
        let mut ceiling =
            ceilings.into_iter().fold(None, |other, rules| Some(beneath(rules, other)));
        if let Some(rules) = self.machine.rules.clone() {
            ceiling = Some(beneath(rules, ceiling));
        }
        // Watching for addresses needs seccomp's notifications, which a runtime such as gVisor lacks.
        let may_gain_addresses =
            self.config.runtime.is_none() && self.config.runtime_class.is_none();
        let amended =
            AmendedPolicy::new(original, ceiling, may_gain_addresses, amendments, questions)?;
        Ok(self.amended.insert(amended).clone())
    }

    /// The ceilings apart from the machine's.
    fn own_ceilings(&self) -> Result<Vec<Rules>> {
        let named = self.config.ceiling.as_ref().map(Rules::load).transpose()?;
        Ok(self.ceiling.iter().cloned().chain(named).collect())
    }

    fn limits_under(&self, policy: Option<&Rules>) -> Result<Limits> {
        let defaults =
            self.named.as_ref().map_or_else(|| self.purpose.limits(), |(_, defaults)| *defaults);
        self.config.limits(policy.map(Policy::limits).unwrap_or_default(), defaults, self.purpose)
    }

    /// Also returns the limit on the disk that will be in force.
    fn add_rules(&self, mut builder: SandboxBuilder) -> Result<(SandboxBuilder, ByteSize)> {
        let policy = self.policy()?;
        let mut limits = self.limits_under(policy.as_ref())?;
        if let Some(policy) = &policy {
            self.config.check_credentials_have_a_use(policy)?;
        }
        let mut policy = policy.map(|policy| Arc::new(WithoutLimits(policy)) as Arc<dyn Policy>);
        if let Some(amended) = &self.amended {
            policy = Some(Arc::new(amended.clone()));
        }
        let mut ceiling = None;
        for rules in self.own_ceilings()? {
            ceiling = Some(beneath(rules, ceiling));
        }
        limits = limits.min(ceiling.as_ref().map(|it| it.limits()).unwrap_or_default());

        // The machine's ceiling only takes away. It must not become the policy, or raise a default.
        if let Some(rules) = self.machine.rules.clone() {
            limits = written_out(limits).min(rules.limits());
            if policy.is_none() {
                policy = Some(ceiling.clone().unwrap_or(Arc::new(Rules::builder().build()?)));
            }
            ceiling = Some(beneath(rules, ceiling));
        }
        if policy.iter().chain(&ceiling).any(|rules| rules.network().is_some()) {
            make_room_for_connections();
        }
        if let Some(policy) = policy {
            builder = builder.policy(policy);
        }
        if let Some(ceiling) = ceiling {
            builder = builder.ceiling(ceiling);
        }
        Ok((builder.limits(limits), limits.disk()))
    }

    /// Each home and volume may hold as much as the sandbox may write.
    fn add_store(&self, mut builder: SandboxBuilder, limit: ByteSize) -> Result<SandboxBuilder> {
        let config = &self.config;
        let own_home = self.named.as_ref().map(|(name, _)| (Shelf::SandboxHomes, &**name));
        let home = config.home.as_deref().map(|name| (Shelf::Homes, name)).or(own_home);
        let store = || {
            self.store
                .as_ref()
                .ok_or_else(|| usage("a home and a volume need a store to be kept in"))
        };
        // Several sandboxes can use one home at once, as several shells use the user's own.
        if let Some(home) = home {
            builder = builder.home(store()?.volume(home, Access::Write, true, limit)?);
        }
        for named in &config.volume {
            let place = (Shelf::Volumes, &*named.name);
            let volume = store()?.volume(place, named.access, named.is_shared, limit)?;
            builder = builder.volume(volume, &named.path, named.access);
        }
        Ok(match &self.store {
            Some(store) if self.discards_work => builder.freeze_in(store.work()),
            Some(store) => builder.save_work_in(store.work()),
            None => builder,
        })
    }

    fn add_logs(&self, mut builder: SandboxBuilder) -> Result<SandboxBuilder> {
        let config = &self.config;
        if config.audit_key.is_some() && config.audit.is_none() {
            return Err(usage("--audit-key needs --audit"));
        }
        let shown: Vec<&Path> =
            config.read.iter().map(|path| &**path).chain(config.directory()).collect();
        for key in config.audit_key.iter().chain(self.machine.secrets()) {
            if shown.iter().any(|path| passes_through(key, path)) {
                return Err(usage(
                    "the sandbox could read the audit key; keep it outside the workspace",
                ));
            }
        }
        let mut sinks: Vec<Arc<dyn AuditSink>> = self.sink.iter().cloned().collect();
        if let Some(log) = &config.audit {
            sinks.push(Arc::new(open_log(log, config.audit_key.as_deref())?));
        }
        let addresses = [config.collector.as_deref(), config.otlp.as_deref()];
        sinks.extend(Collectors::of_user(addresses[0], addresses[1]).sinks()?);
        sinks.extend(self.machine.sinks()?);
        // A later apply of the work goes into the same log, from whatever directory it is made.
        for (label, file) in AUDIT_LABELS.into_iter().zip([&config.audit, &config.audit_key]) {
            let Some(file) = file else { continue };
            let file = std::path::absolute(file).map_err(|error| Error::io("find", file, error))?;
            builder = builder.work_label(label, file.to_string_lossy());
        }
        for (label, address) in collectors::LABELS.into_iter().zip(addresses) {
            if let Some(address) = address {
                builder = builder.work_label(label, address);
            }
        }
        if sinks.is_empty() {
            return Ok(builder);
        }
        Ok(builder.audit(sinks.into_iter().fold(FanOut::new(), FanOut::with)))
    }
}

fn beneath(ceiling: impl Policy + 'static, other: Option<Arc<dyn Policy>>) -> Arc<dyn Policy> {
    match other {
        Some(other) => Arc::new(Narrowed::new(ceiling, other)),
        None => Arc::new(ceiling),
    }
}

/// Each connection takes a descriptor in this process, and the usual soft limit is 1,024.
fn make_room_for_connections() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(8192);
    let current = limit.current.map(|now| now.max(wanted));
    // If the limit cannot be raised, fewer connections can be open at once.
    setrlimit(Resource::Nofile, Rlimit { current, ..limit }).ok();
}

cofferdam_runtime::debug_shows!(Plan, purpose);
