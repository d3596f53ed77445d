//! `cofferdam apply`.

use std::path::{Path, PathBuf};

use clap::Args;
use cofferdam::remote::RemoteSandbox;
use cofferdam::storage::SavedWork;
use cofferdam::text::printable;
use cofferdam::{Action, Applied, Change, Error, Result, WorkProgress};

use super::lookup::{Found, Selection, directory_around_us};
use super::store::{open_store, short_id};
use super::summary::{self, count};
use super::watch::Watcher;
use crate::governance::{approval_by_typing, govern_saved};
use crate::named::answer_approvals;
use crate::output::say;

const MOST_NAMED: usize = 10;

#[derive(Args)]
pub(crate) struct ApplyCommand {
    /// Take back the last apply of this work
    #[arg(long)]
    undo: bool,
    /// Apply to this directory, and not to the one that the sandbox started on
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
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
    let store = open_store()?.with_progress(watcher.progress.clone());
    let find = async {
        if !command.undo {
            return command.selection.find(&store).await;
        }
        let work = command.selection.find_applied(&store).await?;
        Ok(Some(Found { word: short_id(work.id()).into(), work, live: None }))
    };
    let found = match watcher.run(find).await {
        Ok(Some(found)) => found,
        Ok(None) => return Ok(0),
        Err(error) => {
            say(&error);
            return Ok(watcher.status_of(&error));
        }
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
            "\"cofferdam diff {id}\" shows the work, and \"cofferdam apply {id} -- PATH...\" applies a part of it"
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
        let mut changes = watcher.run(found.changes()).await?;
        if found.live.is_none() {
            changes = govern_saved(work, changes, self.overrule_policy)?;
        }
        self.selection.check_paths(work, &changes)?;
        let options = self
            .selection
            .options(work)?
            .merge(true)
            .include_git_control_files(self.apply_git_control_files);
        let is_named = |change: &&Change| options.selects_path(&change.path, false);
        let named = changes.iter().chain(changes.withheld()).filter(is_named);
        let (taken, left): (Vec<&Change>, Vec<&Change>) =
            named.partition(|change| options.selects(change));
        let (ignored, withheld): (Vec<&Change>, Vec<&Change>) =
            left.into_iter().partition(|change| options.applies(change.withheld));

        let id = &found.word;
        if !taken.is_empty() {
            let applying = changes.apply(target, &options);
            let applied = match &found.live {
                // The supervisor finishes an apply that it has begun, whatever happens to us.
                Some(sandbox) => watcher.finish(approved_by_typing(sandbox, applying)).await?,
                None => watcher.run(applying).await?,
            };
            let mut files = summary::without_commits(taken.into_iter(), changes.refs());
            files.retain(|change| applied.kept.binary_search(&change.path).is_err());
            if !files.is_empty() {
                let whole_list = format!("; \"cofferdam diff {id} --stat\" lists them all");
                say(summary::table(&count(files.len(), "change"), &files, &whole_list));
            }
            for line in changes.refs().iter().map(summary::commits) {
                say(line);
            }
            report_applied(&applied);
            say(format_args!(
                "applied to {}; \"cofferdam apply {id} --undo\" takes it back",
                printable(target)
            ));
        } else {
            say("nothing was applied");
        }
        if !withheld.is_empty() {
            say(summary::table("left out", &withheld, ""));
        }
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
        let options = self.selection.options(work)?.include_ignored(true);
        let undone = watcher.run(work.undo(target, &options)).await?;
        for note in &undone.notes {
            say(note);
        }
        say(format_args!("undone; \"cofferdam apply {}\" applies the work again", found.word));
        Ok(())
    }
}

/// Where the sandbox's rules ask about an apply, the person who typed the command has answered.
async fn approved_by_typing(
    sandbox: &RemoteSandbox,
    applying: impl Future<Output = Result<Applied>>,
) -> Result<Applied> {
    let approver = cofferdam::approval::from_fn(|request| async move {
        match request.action {
            Action::Apply(_) => Ok(approval_by_typing()),
            _ => Err("it is for somebody else to answer".into()),
        }
    });
    tokio::select! {
        applied = applying => applied,
        () = answer_approvals(sandbox, &approver) => Err(Error::Other("the apply was not answered".into())),
    }
}

/// What an apply did other than it was asked to is a warning, which even one who wants quiet gets.
pub(crate) fn report_applied(applied: &Applied) {
    let names = |paths: &[PathBuf]| {
        let shown: Vec<String> = paths.iter().take(MOST_NAMED).map(printable).collect();
        match paths.len() - shown.len() {
            0 => shown.join(", "),
            more => format!("{} and {more} more", shown.join(", ")),
        }
    };
    if !applied.merged.is_empty() {
        say(format_args!("merged with your own edits: {}", names(&applied.merged)));
    }
    if !applied.kept.is_empty() {
        say(format_args!(
            "the host's version stays of these ignored files: {}",
            names(&applied.kept)
        ));
    }
    for note in &applied.notes {
        say(note);
    }
}
