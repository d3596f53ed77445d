//! Commands and files in a live workspace.

use std::sync::Arc;

use adk_sandbox::SandboxError;
use adk_sandbox::workspace::{
    DirEntry, EntryType, ExecOutput, SandboxSession, validate_relative_path,
};
use cofferdam::{Command, FileType, Sandbox, async_trait};

use crate::{convert, status_of, stderr_of};

pub(crate) struct Session(pub(crate) Arc<dyn Sandbox>);

/// The trait's paths are relative, and an empty one is the workspace.
fn relative(path: &str) -> Result<&str, SandboxError> {
    match path {
        "" | "." => Ok("."),
        _ => validate_relative_path(path).map(|()| path),
    }
}

#[async_trait]
impl SandboxSession for Session {
    async fn exec_command(
        &self,
        command: &str,
        working_dir: Option<&str>,
    ) -> Result<ExecOutput, SandboxError> {
        let directory = relative(working_dir.unwrap_or_default())?;
        let command = Command::shell(command).current_dir(directory);
        let output = self.0.exec(command).await.map_err(convert)?;
        Ok(ExecOutput::new(
            output.stdout().to_string(),
            stderr_of(&output),
            status_of(&output),
            output.usage().duration,
            output.timed_out(),
        ))
    }

    async fn read_file(&self, path: &str) -> Result<Vec<u8>, SandboxError> {
        self.0.read(relative(path)?).await.map_err(convert)
    }

    async fn write_file(&self, path: &str, content: &[u8]) -> Result<(), SandboxError> {
        self.0.write(relative(path)?, content).await.map_err(convert)
    }

    async fn list_dir(&self, path: &str) -> Result<Vec<DirEntry>, SandboxError> {
        let entries = self.0.list(relative(path)?).await.map_err(convert)?;
        let describe = |entry: &cofferdam::Metadata| {
            let is_directory = entry.file_type == FileType::Directory;
            let name = entry.path.file_name().unwrap_or_default().to_string_lossy();
            DirEntry::new(name, if is_directory { EntryType::Directory } else { EntryType::File })
        };
        Ok(entries.iter().map(describe).collect())
    }

    /// It uses git, which applies all of a patch or none of it.
    async fn apply_patch(&self, patch: &str) -> Result<(), SandboxError> {
        let has_prefixes =
            patch.lines().any(|line| line.starts_with("+++ b/") || line.starts_with("--- a/"));
        let strip = if has_prefixes { "-p1" } else { "-p0" };
        let command = Command::new("git").args(["apply", strip]).stdin(patch.to_owned());
        match self.0.exec(command).await.map_err(convert)? {
            output if output.success() => Ok(()),
            output => Err(SandboxError::ExecutionFailed(stderr_of(&output))),
        }
    }
}
