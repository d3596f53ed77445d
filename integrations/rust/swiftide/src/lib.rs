//! A cofferdam sandbox as a `ToolExecutor` of swiftide.
//!
//! ```no_run
//! # async fn example() -> cofferdam::Result<()> {
//! use cofferdam::{ProcessBackend, SandboxBuilder, Workspace};
//! use cofferdam_swiftide::CofferdamExecutor;
//!
//! let builder = SandboxBuilder::new(ProcessBackend::new()).workspace(Workspace::copy_on_write("."));
//! let executor = CofferdamExecutor::new(builder.create().await?);
//! let context = swiftide_agents::DefaultContext::from_executor(executor.clone());
//! # Ok(()) }
//! ```

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cofferdam::{Error, FileType, Output, Sandbox, async_trait};
use swiftide_core::indexing::{IndexingStream, Node};
use swiftide_core::{Command, CommandError, CommandOutput, ToolExecutor};
use tokio::sync::mpsc;

/// Runs an agent's commands and file operations in one sandbox. Clones share it.
#[derive(Debug, Clone)]
pub struct CofferdamExecutor(Arc<dyn Sandbox>);

impl CofferdamExecutor {
    /// An executor on this sandbox, which may be boxed or shared.
    pub fn new(sandbox: impl Into<Arc<dyn Sandbox>>) -> Self {
        Self(sandbox.into())
    }

    /// The sandbox, to collect its changes and destroy it.
    pub fn sandbox(&self) -> &dyn Sandbox {
        &*self.0
    }

    async fn run(
        &self,
        script: &str,
        directory: &Path,
        timeout: Option<Duration>,
    ) -> Result<CommandOutput, CommandError> {
        // As in swiftide's own executor, a first line such as `#!/usr/bin/env python3` names what reads the rest.
        let mut command = match script.strip_prefix("#!").and_then(|rest| rest.split_once('\n')) {
            Some((interpreter, body)) => {
                cofferdam::Command::shell(format!("exec {interpreter}")).stdin(body.to_owned())
            }
            None => cofferdam::Command::shell(script),
        };
        command = command.current_dir(directory);
        if let Some(timeout) = timeout {
            command = command.timeout(timeout);
        }
        let output = self.0.exec(command).await.map_err(convert)?;
        let text = text_of(&output).into();
        if output.timed_out() {
            let timeout = timeout.unwrap_or(output.usage().duration);
            return Err(CommandError::TimedOut { timeout, output: text });
        }
        if output.success() { Ok(text) } else { Err(CommandError::NonZeroExit(text)) }
    }

    async fn read(&self, path: &Path) -> cofferdam::Result<CommandOutput> {
        let content = self.0.read(path).await?;
        let text = String::from_utf8_lossy(&content).into_owned();
        Ok(self.0.gate().redact(text).await?.into())
    }

    /// Sends each text file beneath `root`. It passes over hidden entries, links and denied files.
    async fn send_files(
        &self,
        root: PathBuf,
        extensions: Option<Vec<String>>,
        nodes: &mpsc::Sender<anyhow::Result<Node<String>>>,
    ) -> anyhow::Result<()> {
        let is_wanted = |path: &Path| {
            let has = |wanted: &String| path.extension().is_some_and(|own| own == wanted.as_str());
            extensions.as_ref().is_none_or(|wanted| wanted.iter().any(has))
        };
        let mut pending = vec![root];
        while let Some(directory) = pending.pop() {
            for entry in self.0.list(&directory).await? {
                let name = entry.path.file_name().unwrap_or_default();
                let path = directory.join(name);
                match entry.file_type {
                    _ if name.as_encoded_bytes().starts_with(b".") => {}
                    FileType::Directory => pending.push(path),
                    FileType::File if is_wanted(&path) => {
                        if let Some(node) = self.node_of(path).await? {
                            nodes.send(Ok(node)).await?;
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    async fn node_of(&self, path: PathBuf) -> anyhow::Result<Option<Node<String>>> {
        let content = match self.0.read(&path).await {
            Err(Error::Denied(_)) => return Ok(None),
            Err(error) if error.io_kind() == Some(ErrorKind::PermissionDenied) => return Ok(None),
            other => other?,
        };
        let Ok(text) = String::from_utf8(content) else { return Ok(None) };
        let mut node = Node::<String>::new(self.0.gate().redact(text).await?);
        node.path = path;
        Ok(Some(node))
    }
}

/// This is what `DefaultContext::from_executor` takes.
impl From<CofferdamExecutor> for Arc<dyn ToolExecutor> {
    fn from(executor: CofferdamExecutor) -> Self {
        Arc::new(executor)
    }
}

#[async_trait]
impl ToolExecutor for CofferdamExecutor {
    async fn exec_cmd(&self, command: &Command) -> Result<CommandOutput, CommandError> {
        let directory = command.current_dir_path().unwrap_or(Path::new("."));
        let timeout = command.timeout_duration().copied();
        let on_file = async {
            match command {
                Command::ReadFile { path, .. } => self.read(&directory.join(path)).await,
                Command::WriteFile { path, content, .. } => self
                    .0
                    .write(directory.join(path), content)
                    .await
                    .map(|()| CommandOutput::empty()),
                other => Err(Error::invalid("command", format!("{other:?} is not supported"))),
            }
        };
        match (command, timeout) {
            (Command::Shell { command, .. }, _) => self.run(command, directory, timeout).await,
            (_, None) => on_file.await.map_err(convert),
            (_, Some(timeout)) => match tokio::time::timeout(timeout, on_file).await {
                Ok(result) => result.map_err(convert),
                Err(_) => Err(CommandError::TimedOut { timeout, output: CommandOutput::empty() }),
            },
        }
    }

    async fn stream_files(
        &self,
        path: &Path,
        extensions: Option<Vec<String>>,
    ) -> anyhow::Result<IndexingStream<String>> {
        let (sender, receiver) = mpsc::channel(16);
        let executor = self.clone();
        let root = path.to_owned();
        tokio::spawn(async move {
            if let Err(error) = executor.send_files(root, extensions, &sender).await {
                // If this fails too, the stream has been dropped.
                sender.send(Err(error)).await.ok();
            }
        });
        Ok(receiver.into())
    }
}

/// What the model can act on is a failed command, which swiftide shows it. The rest ends the run.
fn convert(error: Error) -> CommandError {
    match error {
        Error::Denied(_) | Error::Io { .. } | Error::Invalid { .. } | Error::LimitReached(_) => {
            CommandError::NonZeroExit(error.to_string().into())
        }
        other => CommandError::ExecutorError(other.into()),
    }
}

fn text_of(output: &Output) -> String {
    let mut parts = vec![output.stdout().to_string(), output.stderr().to_string()];
    parts.extend(output.denials().iter().map(|denial| format!("[{denial}]")));
    parts.extend(output.limit().map(|limit| format!("[the sandbox's {limit} limit was reached]")));
    let parts =
        parts.iter().map(|part| part.trim_end_matches('\n')).filter(|part| !part.is_empty());
    parts.collect::<Vec<_>>().join("\n")
}
