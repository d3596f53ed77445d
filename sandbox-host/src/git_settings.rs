//! Gives git in a sandbox the user's identity and settings.

use std::ffi::OsStr;
use std::mem::take;
use std::path::PathBuf;
use std::sync::Arc;

use cofferdam_image::etc::{GIT_SETTINGS, HOME, SETTINGS_DIRECTORY};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Result, WorkspaceSource};
use cofferdam_workspace::blocking::run_blocking;
use cofferdam_workspace::placement::{Covers, Method};
use cofferdam_workspace::{GitSettings, Remotes};

use crate::Launch;
use crate::channel::egress::Gateway;

/// The result borrows nothing, so it can run beside the start.
pub(crate) fn read(spec: &Spec, launch: &Launch) -> impl Future<Output = GitSettings> + use<> {
    let is_wanted = launch.is_for_the_caller();
    let workspace = launch.placement.workspace().clone();
    let spec = spec.clone();
    async move { if is_wanted { workspace.git_settings(&spec).await } else { GitSettings::default() } }
}

/// Lends the sandbox its repository's remotes, and returns the file that leads its git to them.
async fn lend_remotes(
    spec: &Spec,
    gateway: &Gateway,
    of_host: GitSettings,
    settings: &mut GitSettings,
    launch: &mut Launch,
) -> Result<Option<(PathBuf, Vec<u8>)>> {
    let owned = spec.clone();
    let workspace = launch.placement.workspace().clone();
    let opened = run_blocking(move || {
        let mut notes = Vec::new();
        Ok((Remotes::open(&owned, &workspace, &of_host, &mut notes)?, notes))
    });
    let (remotes, notes) = opened.await?;
    launch.notes.extend(notes);
    let Some(remotes) = remotes else { return Ok(None) };
    let path = spec.gate().real_path(SETTINGS_DIRECTORY).join("remotes");
    let content = remotes.configure(settings, &path);
    gateway.serve_remotes(Arc::new(remotes));
    Ok(Some((path, content.into())))
}

/// Adds the variables and the note, and returns the files to write.
pub(crate) async fn apply(
    spec: &Spec,
    gateway: Option<&Gateway>,
    of_host: GitSettings,
    launch: &mut Launch,
) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let mut settings =
        if spec.uses_git_settings() { of_host.clone() } else { GitSettings::default() };
    let mut files = Vec::new();
    if let Some(gateway) = gateway
        && launch.is_for_the_caller()
    {
        files.extend(lend_remotes(spec, gateway, of_host, &mut settings, launch).await?);
    }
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
    Ok(files)
}
