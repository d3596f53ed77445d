//! Has a backend create a sandbox, checks what it made, and records both.

use serde_json::{Value, json};

use super::Permit;
use crate::backend::Spec;
use crate::text::printable;
use crate::{Backend, Error, Outcome, Result, Sandbox, SandboxId, WorkspaceSource};

/// This also returns the permit whose end is the sandbox's.
pub(crate) async fn create(
    backend: &dyn Backend,
    spec: &Spec,
    parent: Option<SandboxId>,
) -> Result<(Box<dyn Sandbox>, Permit)> {
    let journal = &spec.gate.0.journal;
    // Even with no sink, a later subscriber needs this record's second half to learn of the end.
    let mut record = journal.record("sandbox", Outcome::Started);
    if journal.is_kept() {
        let parent = json!({ "forked_from": parent.map(|parent| parent.to_string()) });
        record = record.with(describe(backend, spec)).with(parent);
    }
    let life = Permit::open(journal, Some(record)).await?;
    let inner = match create_checked(backend, spec).await {
        Ok(inner) => inner,
        Err(error) => {
            let failed = life.conclude(Err(error), |_| Value::Null).await;
            // The creation's own error is the one to report.
            journal.flush().await.ok();
            return failed;
        }
    };
    if journal.is_kept() {
        let hidden: Vec<_> = inner.hidden().iter().map(printable).collect();
        let details = json!({ "backend": inner.backend(), "enforcement": inner.enforcement(), "hidden": hidden, "image": inner.image() });
        journal.write(journal.record("enforcement", Outcome::Success).with(details)).await?;
    }
    Ok((inner, life))
}

pub(crate) async fn create_checked(backend: &dyn Backend, spec: &Spec) -> Result<Box<dyn Sandbox>> {
    let sandbox = backend.create(spec).await?;
    if let Err(error) = check(spec, &*sandbox) {
        // The refusal is the error to report.
        sandbox.destroy().await.ok();
        return Err(error);
    }
    Ok(sandbox)
}

/// A backend that has passed over a part of the request must not be taken to have done it.
fn check(spec: &Spec, sandbox: &dyn Sandbox) -> Result<()> {
    spec.accepts(sandbox.enforcement())?;
    let info = sandbox.info();
    let backend = sandbox.backend();
    let lacks = |what: &str| Error::Unavailable {
        reason: format!("the {backend} backend has no {what}"),
        fix: "use another backend".into(),
    };
    if spec.gate.has_network() && !info.has_gateway {
        return Err(Error::Unavailable {
            reason: format!("the policy has a network, and the {backend} backend no gateway"),
            fix: "turn on cofferdam's \"egress\" feature".into(),
        });
    }
    if !spec.volumes.is_empty() && !info.has_volumes {
        return Err(lacks("volumes"));
    }
    if spec.asked.work.store.is_some() && !info.saves_work {
        return Err(lacks("saved work"));
    }
    Ok(())
}

fn describe(backend: &dyn Backend, spec: &Spec) -> Value {
    let (mode, source) = match spec.asked.workspace.source() {
        WorkspaceSource::Empty => ("empty", None),
        WorkspaceSource::CopyOnWrite(directory) => ("cow", Some(printable(directory))),
        WorkspaceSource::ReadOnly(directory) => ("ro", Some(printable(directory))),
        WorkspaceSource::ReadWrite(directory) => ("rw", Some(printable(directory))),
        WorkspaceSource::Git(source) => ("git", Some(source.url().into())),
    };
    let limits = &spec.asked.limits;
    let volumes: Vec<_> = spec.volumes.iter().map(|volume| {
        json!({ "name": volume.name, "path": printable(&volume.path), "access": volume.access.to_string() })
    }).collect();
    json!({
        "backend": backend.name(),
        "policy": spec.gate.policy().and_then(|policy| policy.fingerprint()),
        "workspace": { "mode": mode, "source": source, "path": printable(spec.asked.workspace.path()) },
        "limits": {
            "cpus": limits.cpus(),
            "memory": limits.memory().as_u64(),
            "disk": limits.disk().as_u64(),
            "processes": limits.processes(),
            "lifetime_ms": limits.lifetime().map(|lifetime| lifetime.as_millis() as u64),
            "idle_ms": limits.idle_timeout().map(|timeout| timeout.as_millis() as u64),
        },
        "from_snapshot": spec.asked.workspace.snapshot.as_ref().map(|_| true),
        "volumes": (!volumes.is_empty()).then_some(volumes),
    })
}
