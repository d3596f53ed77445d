//! The files that an editor, an agent, git or a build service acts on without being asked.

use std::path::{Component, Path};

#[rustfmt::skip]
const NAMES: [&str; 36] = [
    ".aider.conf.yml", ".cursorrules", ".devcontainer.json", ".dir-locals.el", ".envrc", ".exrc",
    ".gitattributes", ".gitlab-ci.yml", ".gitmodules", ".lazy.lua", ".lefthook.yml", ".lfsconfig", ".mcp.json",
    ".mise.toml", ".npmrc", ".nvim.lua", ".nvimrc", ".pnpmfile.cjs", ".pre-commit-config.yaml", ".vimrc",
    ".yarnrc", ".yarnrc.yml", "agents.md", "build.rs", "claude.local.md", "claude.md", "conftest.py",
    "gemini.md", "jenkinsfile", "lefthook.yml", "mise.toml", "opencode.json", "rust-toolchain",
    "rust-toolchain.toml", "sitecustomize.py", "skill.md",
];

/// All that is in one of these counts, but for prose.
#[rustfmt::skip]
const DIRECTORIES: [&str; 16] = [
    ".cargo", ".circleci", ".claude", ".codex", ".cursor", ".devcontainer", ".gemini", ".githooks", ".github",
    ".husky", ".idea", ".mvn", ".opencode", ".vscode", ".windsurf", ".zed",
];

/// An agent takes the prose in these for its instructions.
const INSTRUCTIONS: [&str; 3] = ["agents", "commands", "rules"];

/// No tool looks for a project's settings in these.
const DEPENDENCIES: [&str; 3] = ["node_modules", "site-packages", "vendor"];

/// Letter case is ignored, as some file systems do.
pub(crate) fn runs_by_itself(path: &Path) -> bool {
    let path = path.to_string_lossy().to_lowercase();
    let (directory, name) = path.rsplit_once('/').unwrap_or(("", &path));
    let is_within = |wanted: &[&str]| directory.split('/').any(|above| wanted.contains(&above));
    let is_prose = name.ends_with(".md") && !is_within(&INSTRUCTIONS);
    let is_known =
        NAMES.contains(&name) || DIRECTORIES.contains(&name) || name.ends_with(".code-workspace");
    !is_within(&DEPENDENCIES) && (is_known || (is_within(&DIRECTORIES) && !is_prose))
}

/// Whether a link at this path could lead out of the work tree.
pub(crate) fn leads_out(link: &Path, target: &Path) -> bool {
    let mut depth = link.iter().count().saturating_sub(1);
    let mut has_descended = false;
    for part in target.components() {
        match part {
            Component::CurDir => {}
            Component::Normal(name) if !name.eq_ignore_ascii_case(".git") => has_descended = true,
            // A name before this may be a link itself, and then nobody can tell where it leads.
            Component::ParentDir if depth > 0 && !has_descended => depth -= 1,
            _ => return true,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_run_are_told_from_prose_and_from_dependencies() {
        for path in [
            ".claude/settings.json",
            "web/.VSCode/tasks.json",
            ".claude/commands/x.md",
            "a/.envrc",
            ".claude",
        ] {
            assert!(runs_by_itself(path.as_ref()), "{path}");
        }
        for path in [".claude/docs/1.md", "src/main.rs", "node_modules/a/.github/workflows/ci.yml"]
        {
            assert!(!runs_by_itself(path.as_ref()), "{path}");
        }
    }

    #[test]
    fn a_link_leads_out_unless_it_plainly_stays_in() {
        let leads = |link: &str, target: &str| leads_out(link.as_ref(), target.as_ref());
        assert!(
            leads("a", "../b")
                && leads("d/a", "/etc")
                && leads("a", "b/../c")
                && leads("a", ".git/config")
        );
        assert!(!leads("d/a", "../b") && !leads("a", "./d/b"));
    }
}
