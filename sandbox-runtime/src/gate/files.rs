//! File operations, on their way through the gate.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::file_streams::Recorded;
use super::{Admission, paths};
use crate::backend::{FileAnswer, FileOperation};
use crate::text::printable;
use crate::workspace::normalize;
use crate::{Access, Error, Result, Sandbox};

/// `sandbox` is the backend's own.
pub(super) async fn perform(
    sandbox: &dyn Sandbox,
    named: &Path,
    mut operation: FileOperation,
) -> Result<FileAnswer> {
    check(&operation)?;
    let gate = sandbox.gate();
    let (name, access) = operation.kind();
    let in_use = match gate.in_use() {
        // Reading is still allowed once the idle time-out has ended the sandbox.
        Err(_) if access == Access::Read => None,
        in_use => Some(in_use?),
    };
    let resolved = resolve(sandbox, named, &operation).await;
    // A path that leads nowhere is still decided and recorded, as far as its text tells.
    let judged = normalize(sandbox.workspace(), resolved.as_deref().unwrap_or(named))?;
    let admission = Admission::with_details(json!({ "operation": name }));
    let permit = gate.permit(&gate.file_action(access, &judged), admission).await?;

    let mut details = Value::Null;
    let attempt = async {
        let path = resolved?;
        if let FileOperation::Rename(to) = &mut operation {
            *to = paths::resolve_renamed(sandbox, &path, to).await?;
            gate.admit_file(Access::Write, to).await?;
        }
        details = describe(&mut operation);
        sandbox.file(&path, operation).await
    };
    match attempt.await {
        // The record of a stream ends when the stream does.
        Ok(FileAnswer::Source(source)) => {
            Ok(FileAnswer::Source(Box::new(Recorded::new(source, permit, in_use))))
        }
        Ok(FileAnswer::Sink(sink)) => {
            Ok(FileAnswer::Sink(Box::new(Recorded::new(sink, permit, in_use))))
        }
        result => permit.conclude(result, |answer| with_answer(details, answer)).await,
    }
}

fn check(operation: &FileOperation) -> Result<()> {
    match operation {
        FileOperation::SetMode(mode) if *mode > 0o1777 => {
            Err(Error::invalid("mode", format!("{mode:#o} has bits beyond 0o1777")))
        }
        FileOperation::FindProgram(command) => command.validate(),
        _ => Ok(()),
    }
}

async fn resolve(sandbox: &dyn Sandbox, path: &Path, operation: &FileOperation) -> Result<PathBuf> {
    use FileOperation::*;
    match operation {
        Read { .. } | OpenReader | Stat | List | SetMode(_) | CopyOut(_) => {
            paths::resolve_existing(sandbox, path).await
        }
        Write(_) | Append(_) | OpenWriter => paths::resolve_written(sandbox, path).await,
        Remove => paths::resolve_removed(sandbox, "remove", path).await,
        Rename(_) => paths::resolve_removed(sandbox, "rename", path).await,
        CreateDirectory | CopyIn(_) | Collect(..) | FindProgram(_) | ResolveDirectory => {
            paths::resolve(sandbox, path).await
        }
        // The backend gets the path with its `..`, and puts where that leads to the policy too.
        RealPath => paths::absolute(sandbox, path),
    }
}

fn describe(operation: &mut FileOperation) -> Value {
    match operation {
        FileOperation::Write(content) | FileOperation::Append(content) => {
            json!({ "bytes": content.len() })
        }
        FileOperation::Rename(to) => json!({ "to": printable(to) }),
        FileOperation::SetMode(mode) => json!({ "mode": format!("{mode:o}") }),
        other => json!({ "host": other.host_path().map(printable) }),
    }
}

fn with_answer(mut details: Value, answer: &FileAnswer) -> Value {
    match answer {
        FileAnswer::Content(content) => details["bytes"] = content.len().into(),
        FileAnswer::Transfer(transfer) => {
            details["files"] = transfer.files.len().into();
            details["bytes"] = transfer.size.as_u64().into();
        }
        _ => {}
    }
    details
}
