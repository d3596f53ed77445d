//! Reads a range of lines.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{explain_hidden, inside, is_binary, one};
use crate::excerpt::start_of;
use crate::reply::{Answer, fail, with_status};
use crate::tool::Tool;
use crate::toolbox::Context;

const CHUNK: u64 = 1 << 20;
const LARGEST_OFFSET: u64 = 256 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReadFile {
    /// Absolute, or relative to the workspace.
    path: String,
    /// The first line to show. The file's first is 1.
    #[serde(default = "one")]
    #[schemars(range(min = 1))]
    start_line: u32,
    /// The most lines to show.
    #[serde(default = "default_line_count")]
    #[schemars(range(min = 1))]
    line_count: u32,
}

fn default_line_count() -> u32 {
    2000
}

impl Tool for ReadFile {
    const NAME: &'static str = "read_file";
    const DESCRIPTION: &'static str = "Shows lines of a text file. Each starts with its number and a tab, which are not in the file.";
    const IS_READ_ONLY: bool = true;

    async fn run(self, context: Context<'_>) -> Answer {
        if self.start_line == 0 || self.line_count == 0 {
            return fail("start_line and line_count must be at least 1");
        }
        let content = self.content_from_start_line(context).await?;
        let mut shown = String::new();
        for (index, line) in content.lines().enumerate() {
            let number = self.start_line as usize + index;
            let line = format!("{number}\t{line}\n");
            if index == 0 && line.len() > context.budget {
                let status = format!("this line is cut; continue with start_line {}", number + 1);
                return Ok(with_status(start_of(&line, context.budget), &status));
            } else if index == self.line_count as usize || shown.len() + line.len() > context.budget
            {
                return Ok(with_status(&shown, &format!("continue with start_line {number}")));
            }
            shown.push_str(&line);
        }
        Ok(if shown.is_empty() { "The file is empty.".into() } else { shown })
    }
}

impl ReadFile {
    /// More than the budget, unless the file ends first.
    async fn content_from_start_line(&self, context: Context<'_>) -> Answer {
        let path = inside(context.sandbox, &self.path);
        let mut content = Vec::new();
        let mut offset = 0;
        let mut line = 1;
        let mut is_mid_line = false;
        while content.len() <= context.budget {
            if offset >= LARGEST_OFFSET {
                return fail(
                    "That line lies beyond the first 256 MiB. Use a command such as tail.",
                );
            }
            let chunk = context.sandbox.read_range(&path, offset, CHUNK).await;
            let chunk = chunk.map_err(|error| explain_hidden(context.sandbox, &path, error))?;
            if offset == 0 && is_binary(&chunk) {
                return fail("This is not UTF-8 text. Use a command such as file, iconv or xxd.");
            }
            let mut rest = &chunk[..];
            while line < self.start_line && !rest.is_empty() {
                let end = memchr::memchr(b'\n', rest);
                line += u32::from(end.is_some());
                is_mid_line = end.is_none();
                rest = end.map_or(&[], |end| &rest[end + 1..]);
            }
            content.extend_from_slice(rest);
            offset += CHUNK;
            if (chunk.len() as u64) < CHUNK {
                break;
            }
        }
        if content.is_empty() && self.start_line > 1 {
            return fail(format!("The file ends at line {}.", line - 1 + u32::from(is_mid_line)));
        }
        // A secret of several lines could no longer be found once they are numbered.
        Ok(context.sandbox.gate().redact(String::from_utf8_lossy(&content).into()).await?)
    }
}
