//! Writes a file, whole or in part.

use memchr::memmem;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{explain_hidden, inside};
use crate::reply::{Answer, fail};
use crate::tool::Tool;
use crate::toolbox::Context;

const LARGEST_EDITED: usize = 16 << 20;
const TOO_LARGE: &str = "Files beyond 16 MiB cannot be edited. Use a command such as sed.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct WriteFile {
    /// Absolute, or relative to the workspace.
    path: String,
    /// All of the new content.
    content: String,
}

impl Tool for WriteFile {
    const NAME: &'static str = "write_file";
    const DESCRIPTION: &'static str = "Creates or replaces a file, making its parent directories.";

    async fn run(self, Context { sandbox, editing, .. }: Context<'_>) -> Answer {
        let _alone = editing.lock().await;
        sandbox.write(inside(sandbox, &self.path), &self.content).await?;
        Ok(format!("Wrote {} bytes.", self.content.len()))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct EditFile {
    /// Absolute, or relative to the workspace.
    path: String,
    /// Exactly as it stands in the file, indentation included.
    old_text: String,
    /// What to put in its place.
    new_text: String,
    /// Whether to replace every occurrence. Otherwise there must be only one.
    #[serde(default)]
    replace_all: bool,
}

impl Tool for EditFile {
    const NAME: &'static str = "edit_file";
    const DESCRIPTION: &'static str = "Replaces an exact piece of text in a file.";

    async fn run(self, Context { sandbox, editing, .. }: Context<'_>) -> Answer {
        let Self { path, mut old_text, mut new_text, replace_all } = self;
        if old_text.is_empty() {
            return fail("old_text is empty. To create a file, use write_file.");
        }
        let _alone = editing.lock().await;
        let path = inside(sandbox, &path);
        let content = sandbox.read_range(&path, 0, LARGEST_EDITED as u64 + 1).await;
        let content = content.map_err(|error| explain_hidden(sandbox, &path, error))?;
        if content.len() > LARGEST_EDITED {
            return fail(TOO_LARGE);
        }
        // read_file shows no carriage returns, so a model writes none.
        let count = |text: &str| memmem::find_iter(&content, text).count();
        let is_all_crlf = count("\r\n") > 0 && count("\r\n") == count("\n");
        if is_all_crlf || count(&old_text) == 0 {
            let with_crlf = |text: String| text.replace("\r\n", "\n").replace('\n', "\r\n");
            old_text = with_crlf(old_text);
            new_text = with_crlf(new_text);
        }
        let found = count(&old_text);
        if found == 0 {
            return fail("old_text is not in the file. Read it again, and copy the text exactly.");
        } else if found > 1 && !replace_all {
            return fail(format!(
                "old_text occurs {found} times. Add the lines around it, or set replace_all."
            ));
        }
        let mut edited = Vec::new();
        let mut done = 0;
        for start in memmem::find_iter(&content, &old_text) {
            edited.extend_from_slice(&content[done..start]);
            edited.extend_from_slice(new_text.as_bytes());
            done = start + old_text.len();
            if edited.len() > LARGEST_EDITED {
                return fail(TOO_LARGE);
            }
        }
        edited.extend_from_slice(&content[done..]);
        sandbox.write(&path, edited).await?;
        Ok(format!("Replaced {found} occurrence{}.", if found == 1 { "" } else { "s" }))
    }
}
