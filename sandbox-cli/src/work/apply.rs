//! `cofferdam apply`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use clap::Args;
use cofferdam::config::Machine;
use cofferdam::storage::{SavedWork, Store};
use cofferdam::text::{first_few, printable};
use cofferdam::{Applied, Change, Error, Result, WorkProgress};

use super::lookup::{Found, Selection, directory_around_us};
use super::summary::{self, count};
use super::watch::Watcher;
use crate::output::say;

#[derive(Args)]
pub(crate) struct ApplyCommand {
    /// Take back the last apply of this work
    #[arg(long)]
    undo: bool,
    /// Apply to this directory, and not to the one that the sandbox started on
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// Put the work on this branch, and touch no file. That never conflicts
    #[arg(long, value_name = "NAME", conflicts_with_all = ["undo", "apply_git_control_files"])]
    branch: Option<String>,
    /// Also apply git's hooks and configuration, which then run code on the host
    #[arg(long, conflicts_with = "undo")]
    apply_git_control_files: bool,
    /// Apply even what the run's policy denies. Its ceiling still holds
    #[arg(long, conflicts_with = "undo")]
    overrule_policy: bool,
    #[command(flatten)]
    selection: Selection,
}

pub(crate) async fn apply(command: &ApplyCommand) -> Result<u8> {
    let mut watcher = Watcher::new(WorkProgress::new(), false)?;
    let store = Store::of_user()?.with_progress(watcher.progress.clone());
    let find = async {
        if !command.undo {
            return command.selection.find(&store).await;
        }
        command.selection.find_applied(&store).await.map(Some)
    };
    let found = match watcher.run(find).await {
        Ok(Some(found)) => found,
        Ok(None) => return Ok(0),
        Err(error) => return Ok(watcher.fail(&error)),
    };
    let target = command.target(&found.work)?;
    let result = if command.undo {
        command.undo(&found, &target, &mut watcher).await
    } else {
        command.apply(&found, &target, &mut watcher).await
    };
    let Err(error) = result else { return Ok(0) };
    say(&error);
    let id = &found.word;
    match error {
        Error::Conflict { .. } => say(format_args!(
            "\"cofferdam diff {id}\" shows the work, \"cofferdam apply {id} -- PATH...\" applies a part of it, and --branch NAME puts it on a branch"
        )),
        Error::Denied(_) if !command.overrule_policy => say(format_args!(
            "\"cofferdam apply {id} -- PATH...\" applies a part, and --overrule-policy all that the ceiling allows"
        )),
        _ if watcher.interruption().is_some() && !command.undo => {
            say(format_args!("the work is still saved; \"cofferdam apply {id}\" applies it"));
        }
        _ => {}
    }
    Ok(watcher.status_of(&error))
}

impl ApplyCommand {
    fn target(&self, work: &SavedWork) -> Result<PathBuf> {
        if let Some(target) = self.to.clone().or_else(|| directory_around_us(work)) {
            return Ok(target);
        }
        let reason = match work.directory() {
            Some(directory) if directory.is_dir() => return Ok(directory.into()),
            Some(directory) => format!("its directory {} is gone", directory.display()),
            None => "it did not start on a directory of yours".into(),
        };
        Err(Error::invalid("work", format!("{reason}; --to DIR names where to apply it")))
    }

    async fn apply(&self, found: &Found, target: &Path, watcher: &mut Watcher) -> Result<()> {
        let work = &found.work;
        if self.overrule_policy && found.live.is_some() {
            let reason = format!(
                "--overrule-policy needs a stopped sandbox; run \"cofferdam stop {}\" first",
                found.word
            );
            return Err(Error::invalid("usage", reason));
        }
        let changes = match &found.live {
            // A branch also gets what has been applied already, for which git's rules may have been others.
            Some(_) => {
                watcher.run(found.changes(self.selection.ignored || self.branch.is_some())).await?
            }
            None => {
                let mut work = Machine::read()?.govern(work.clone())?;
                if self.overrule_policy {
                    work = work.overrule_policy();
                }
                watcher.run(work.changes()).await?
            }
        };
        self.selection.check_paths(work, &changes)?;
        let options =
            self.selection.options(work)?.include_git_control_files(self.apply_git_control_files);
        // Where the rules ask, the person who typed the command has answered.
        let mut options = options.approved_by("the user of cofferdam apply");
        if let Some(branch) = &self.branch {
            options = options.branch(branch);
        }
        let is_named = |change: &&Change| options.selects_path(&change.path, false);
        let named = changes.iter().chain(changes.withheld()).filter(is_named);
        let (taken, left): (Vec<&Change>, Vec<&Change>) =
            named.partition(|change| options.selects(change));
        let (ignored, withheld): (Vec<&Change>, Vec<&Change>) =
            left.into_iter().partition(|change| options.applies(change.withheld));

        let id = &found.word;
        if !taken.is_empty() || self.branch.is_some() {
            let applying = changes.apply(target, &options);
            let applied = match &found.live {
                // The supervisor finishes an apply that it has begun, whatever happens to us.
                Some(_) => watcher.finish(applying).await?,
                None => watcher.run(applying).await?,
            };
            let mut files = summary::without_commits(taken.into_iter(), changes.refs());
            let unwritten: HashSet<&PathBuf> =
                applied.kept.iter().chain(&applied.on_a_branch).collect();
            files.retain(|change| !unwritten.contains(&change.path));
            if !files.is_empty() {
                let whole_list = format!("; \"cofferdam diff {id} --stat\" lists them all");
                say(summary::table(&count(files.len(), "change"), &files, &whole_list));
            }
            for changed in changes.refs() {
                say(summary::commits(changed, &changes));
            }
            report_applied(&applied);
            let target = printable(target);
            say(match &self.branch {
                Some(branch) => {
                    format!("the work is on the branch {} in {target}", printable(branch))
                }
                None => {
                    format!("applied to {target}; \"cofferdam apply {id} --undo\" takes it back")
                }
            });
        } else {
            say("nothing was applied");
        }
        if !withheld.is_empty() {
            say(summary::table("left out", &withheld, ""));
        }
        changes.notes().iter().for_each(say);
        if !ignored.is_empty() {
            let ignored = count(ignored.len(), "ignored file");
            say(format_args!(
                "{ignored} left out; \"cofferdam apply {id} --ignored\" applies them too"
            ));
        }
        Ok(())
    }

    async fn undo(&self, found: &Found, target: &Path, watcher: &mut Watcher) -> Result<()> {
        let work = &found.work;
        let options = self.selection.options(work)?;
        let undone = watcher.run(work.undo(target, &options)).await?;
        for note in &undone.notes {
            say(note);
        }
        say(format_args!("undone; \"cofferdam apply {}\" applies the work again", found.word));
        Ok(())
    }
}

/// What an apply did other than it was asked to is a warning, which even one who wants quiet gets.
pub(crate) fn report_applied(applied: &Applied) {
    if !applied.merged.is_empty() {
        say(format_args!("merged with your own edits: {}", first_few(&applied.merged)));
    }
    if !applied.kept.is_empty() {
        say(format_args!(
            "the host's version stays of these ignored files: {}",
            first_few(&applied.kept)
        ));
    }
    for note in &applied.notes {
        say(note);
    }
}
