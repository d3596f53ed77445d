//! Gives git in a sandbox the user's identity and settings.

use std::ffi::OsStr;
use std::mem::take;
use std::path::PathBuf;

use cofferdam_image::etc::{GIT_SETTINGS, HOME, SETTINGS_DIRECTORY};
use cofferdam_runtime::WorkspaceSource;
use cofferdam_runtime::backend::Spec;
use cofferdam_workspace::GitSettings;
use cofferdam_workspace::placement::{Covers, Method};

use crate::Launch;

/// Asks the host's git, if the caller wants that. The result borrows nothing, so it can run beside the start.
pub(crate) fn read(spec: &Spec, launch: &Launch) -> impl Future<Output = GitSettings> + use<> {
    let is_wanted = spec.uses_git_settings() && launch.is_for_the_caller();
    let directory = launch.placement.workspace().root().map(PathBuf::from);
    async move {
        if is_wanted { GitSettings::of(directory.as_deref()).await } else { GitSettings::default() }
    }
}

/// Adds the variables and the note, and returns the files to write.
pub(crate) fn apply(
    spec: &Spec,
    mut settings: GitSettings,
    launch: &mut Launch,
) -> Vec<(PathBuf, Vec<u8>)> {
    // Only variables overrule a repository's own configuration. The caller may be using them already.
    if !settings.signing.is_empty() && !launch.env.contains_key(OsStr::new("GIT_CONFIG_COUNT")) {
        launch.env.insert("GIT_CONFIG_COUNT".into(), settings.signing.len().to_string().into());
        for (number, key) in settings.signing.iter().enumerate() {
            launch.env.insert(format!("GIT_CONFIG_KEY_{number}").into(), key.into());
            launch.env.insert(format!("GIT_CONFIG_VALUE_{number}").into(), "false".into());
        }
        launch
            .notes
            .push("commits and tags are made unsigned, because no key enters the sandbox".into());
    }
    // The user's own files have another owner inside, for which each side's git would read them all again.
    if launch.placement.workspace_method() == Method::Bind {
        settings.file += "[core]\n\tcheckStat = minimal\n";
    }

    // Git LFS writes each file to its store even to compare it.
    if matches!(spec.workspace().source(), WorkspaceSource::ReadOnly(_))
        && settings.file.contains("[filter \"lfs\"]")
    {
        settings.add(
            "lfs.storage",
            &spec.gate().real_path(HOME).join(".cache/git-lfs").to_string_lossy(),
        );
    }
    // git reads only one file of ignore rules, and a mounted directory has its own.
    if let Some(live) = launch.placement.workspace().live()
        && !settings.ignore_rules.is_empty()
    {
        settings.ignore_rules.push(b'\n');
        settings.ignore_rules.extend(Covers::of(live).git_ignore);
    }
    let mut files = Vec::new();
    for (key, content) in [
        ("core.excludesfile", take(&mut settings.ignore_rules)),
        ("core.attributesfile", take(&mut settings.attributes)),
    ] {
        if !content.is_empty() {
            let path = spec.gate().real_path(SETTINGS_DIRECTORY).join(key);
            settings.add(key, &path.to_string_lossy());
            files.push((path, content));
        }
    }
    if !settings.file.is_empty() {
        files.push((spec.gate().real_path(GIT_SETTINGS), settings.file.into_bytes()));
    }
    files
}
