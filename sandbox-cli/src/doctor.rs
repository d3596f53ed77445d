//! `cofferdam doctor`: builds real sandboxes, and reports how they are enforced.

use std::fmt::Write as _;
use std::io::Write as _;
use std::sync::Arc;

use cofferdam::config::{BackendKind as Kind, Config, Plan};
use cofferdam::text::printable;
use cofferdam::{
    Backend, Command, Enforcement, Error, Level, Restriction, Result, Safeguard, SandboxBuilder,
    apparmor,
};
use serde_json::json;

use crate::status;

/// One backend's state. With no enforcement, no sandbox could be tried.
struct Finding {
    name: &'static str,
    enforcement: Enforcement,
    notes: Vec<String>,
    error: Option<String>,
}

/// Returns success if `cofferdam run`, with the same backend and image, works here with no waiver.
pub(crate) async fn report(as_json: bool, config: Config) -> Result<u8> {
    let config = config.over_users_file()?;
    let kind = config.backend_kind()?;
    let has_image = config.image.is_some();
    let chosen = || Plan::new(config.clone()).backend();
    let findings = match kind {
        #[cfg(feature = "kubernetes")]
        Kind::Kubernetes => vec![examine_cluster(&config).await?],
        #[cfg(not(feature = "kubernetes"))]
        Kind::Kubernetes => vec![examine("kubernetes", chosen()?).await],
        Kind::Vm => vec![examine("vm", chosen()?).await],
        Kind::Process if has_image => vec![examine("process", chosen()?).await],
        _ => {
            let mut on_host = Config::default();
            on_host.tier = config.tier;
            let mut in_docker = config.clone();
            in_docker.backend = Some(Kind::Docker);
            let docker = has_image.then(|| Plan::new(in_docker).backend()).transpose()?;
            let process = Plan::new(on_host).backend()?;
            <[Finding; 2]>::from(tokio::join!(examine("process", process), examine_docker(docker)))
                .into()
        }
    };
    let is_ready = match kind {
        Kind::Docker => findings[1].is_ready(),
        Kind::Auto if has_image => findings.iter().any(Finding::is_ready),
        _ => findings[0].is_ready(),
    };
    let text = if as_json {
        let describe = |it: &Finding| json!({ "name": it.name, "ready": it.is_ready(), "error": it.error, "enforcement": it.enforcement, "notes": it.notes });
        let backends: Vec<_> = findings.iter().map(describe).collect();
        format!("{:#}\n", json!({ "version": 1, "ready": is_ready, "backends": backends }))
    } else {
        let verdict = if is_ready {
            "Ready.\n"
        } else {
            "Not ready: fix what is named above; --waive RESTRICTION runs without an absent one.\n"
        };
        findings.iter().map(Finding::table).collect::<String>()
            + &apparmor_profile(&findings[0]).unwrap_or_default()
            + verdict
    };
    // If the output is closed, the exit status still tells the result.
    std::io::stdout().write_all(text.as_bytes()).ok();
    Ok(if is_ready { 0 } else { status::FAILED })
}

/// The profile to suggest on a host that refuses user namespaces to programs that have none.
fn apparmor_profile(finding: &Finding) -> Option<String> {
    let mut fixes = finding
        .enforcement
        .iter()
        .filter_map(|safeguard| safeguard.fix.as_ref())
        .chain(&finding.error);
    fixes.find(|fix| fix.contains("AppArmor profile with"))?;
    let program = std::env::current_exe().ok()?;
    Some(format!(
        "To restore the full tier, run \"cofferdam doctor --install-apparmor-profile\" as root. It loads this, and saves it as {}:\n\n{}\n",
        apparmor::PROFILE_FILE,
        apparmor::profile(&program)
    ))
}

pub(crate) fn install_apparmor_profile() -> Result<u8> {
    let program =
        std::env::current_exe().map_err(|error| Error::io("find", "this program", error))?;
    apparmor::install(&program)?;
    crate::output::say(format_args!(
        "{} now lets {} make user namespaces",
        apparmor::PROFILE_FILE,
        printable(program)
    ));
    Ok(0)
}

async fn examine(name: &'static str, backend: impl Backend + 'static) -> Finding {
    let trial = async {
        let mut builder = SandboxBuilder::new(backend);
        for restriction in Restriction::all() {
            builder = builder.waive(restriction);
        }
        let sandbox = builder.create().await?;
        let shell = sandbox.exec(Command::shell(":")).await;
        sandbox.destroy().await?;
        let mut notes = sandbox.notes().to_vec();
        match shell {
            Err(Error::ProgramNotFound { .. }) => notes.push("there is no shell inside".into()),
            Ok(output) if !output.success() => {
                return Err(Error::Other(format!("a shell ended with {}", *output).into()));
            }
            other => drop(other?),
        }
        Ok((sandbox.enforcement().clone(), notes))
    };
    Finding::of(name, trial.await)
}

async fn examine_docker(backend: Option<Arc<dyn Backend>>) -> Finding {
    #[cfg(feature = "docker")]
    let engine = cofferdam::DockerBackend::new("").describe_engine().await;
    #[cfg(not(feature = "docker"))]
    let engine: Result<String> = Err(Error::other("this build lacks the feature \"docker\""));
    let mut finding = match (&engine, backend) {
        (Ok(_), Some(backend)) => examine("docker", backend).await,
        (Ok(_), None) => Finding::untried("docker"),
        (Err(_), _) => Finding::of("docker", Ok(Default::default())),
    };
    match engine {
        Ok(engine) => finding.notes.insert(0, engine),
        Err(error) => finding.error = Some(error.to_string()),
    }
    finding
}

#[cfg(feature = "kubernetes")]
async fn examine_cluster(config: &Config) -> Result<Finding> {
    let checks = match config.kubernetes("")?.check().await {
        Ok(checks) => checks,
        Err(error) => return Ok(Finding::of("kubernetes", Err(error))),
    };
    let mut finding = match config.image {
        Some(_) => examine("kubernetes", Plan::new(config.clone()).backend()?).await,
        None => Finding::untried("kubernetes"),
    };
    finding.notes.extend(checks.iter().map(|check| {
        format!("{}: {}", check.name, printable(check.problem.as_deref().unwrap_or("ok")))
    }));
    if checks.iter().any(|check| check.problem.is_some()) {
        finding.error.get_or_insert(
            "the namespace lacks something; apply what \"cofferdam kubernetes manifests\" prints"
                .into(),
        );
    }
    Ok(finding)
}

impl Finding {
    fn of(name: &'static str, result: Result<(Enforcement, Vec<String>)>) -> Self {
        let error = result.as_ref().err().map(Error::to_string);
        let (enforcement, notes) = result.unwrap_or_default();
        Self { name, enforcement, notes, error }
    }

    fn untried(name: &'static str) -> Self {
        let notes = vec!["--image REF tries a real container".into()];
        Self::of(name, Ok((Enforcement::default(), notes)))
    }

    fn is_ready(&self) -> bool {
        self.error.is_none()
            && self.enforcement.iter().all(|safeguard| safeguard.level != Level::Absent)
    }

    fn table(&self) -> String {
        let mut text = format!("{} backend\n", self.name);
        for safeguard in self.enforcement.iter() {
            let Safeguard { restriction, level, mechanism, .. } = safeguard;
            writeln!(text, "  {restriction:<12}{level:<11}{mechanism}").ok();
            if let Some(fix) = &safeguard.fix {
                writeln!(text, "  {:<23}fix: {fix}", "").ok();
            }
        }
        for note in &self.notes {
            writeln!(text, "  note: {note}").ok();
        }
        if let Some(error) = &self.error {
            writeln!(text, "  does not work here: {error}").ok();
        }
        text
    }
}
