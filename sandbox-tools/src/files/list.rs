//! Lists a directory.

use cofferdam_runtime::FileType;
use cofferdam_runtime::text::printable;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{inside, is_freely_read, one, show, workspace};
use crate::reply::{Answer, with_status};
use crate::tool::Tool;
use crate::toolbox::Context;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListFiles {
    /// A directory: absolute, or relative to the workspace.
    #[serde(default = "workspace")]
    path: String,
    /// How many levels to show.
    #[serde(default = "one")]
    #[schemars(range(min = 1))]
    depth: u32,
}

impl Tool for ListFiles {
    const NAME: &'static str = "list_files";
    const DESCRIPTION: &'static str =
        "Lists a directory, the upper levels first, with each file's size. It does not enter .git.";
    const IS_READ_ONLY: bool = true;

    async fn run(self, Context { sandbox, budget, .. }: Context<'_>) -> Answer {
        let mut shown = String::new();
        let mut directories = std::collections::VecDeque::new();
        let mut entries = sandbox.list(inside(sandbox, &self.path)).await?;
        let mut level = 1;
        loop {
            for entry in entries {
                let detail = match (entry.file_type, &entry.link_target) {
                    (FileType::Directory, _) => "/".into(),
                    (_, Some(target)) => format!(" -> {}", printable(target)),
                    _ => format!(" ({} bytes)", entry.size),
                };
                let line = format!("{}{detail}\n", show(sandbox, &entry.path));
                if shown.len() + line.len() > budget {
                    return Ok(with_status(&shown, "there are more; list a subdirectory"));
                }
                shown.push_str(&line);
                if entry.file_type == FileType::Directory
                    && level < self.depth
                    && !entry.path.ends_with(".git")
                    && is_freely_read(sandbox, &entry.path).await
                {
                    directories.push_back((entry.path, level + 1));
                }
            }
            let Some((directory, its_level)) = directories.pop_front() else { break };
            level = its_level;
            entries = sandbox.list(directory).await.unwrap_or_else(|error| {
                shown.push_str(&format!("[{error}]\n"));
                Vec::new()
            });
        }
        Ok(if shown.is_empty() { "The directory is empty.".into() } else { shown })
    }
}
