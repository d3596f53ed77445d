//! What becomes of the work when a sandbox ends. It is secured first, so no later failure costs anything.

use std::io::{self, Write};
use std::path::Path;

use cofferdam::config::Mode;
use cofferdam::storage::Store;
use cofferdam::text::printable;
use cofferdam::{ApplyOptions, Change, Changes, Error, Result, Sandbox, TerminalFilter};
use rustix::termios::isatty;

use super::RunOptions;
use super::prompt::{self, Choice};
use crate::output::say;
use crate::terminal;
use crate::work::summary::{self, count};
use crate::work::watch::Watcher;
use crate::work::{self, apply_command, report_applied, short_id};

pub(crate) struct Review<'a> {
    sandbox: &'a dyn Sandbox,
    options: &'a RunOptions,
    /// This is `None` if the work is not saved.
    store: Option<&'a Store>,
    watcher: &'a mut Watcher,
    id: String,
    /// The changes, if they had to be collected before the sandbox was destroyed.
    collected: Option<Result<Changes>>,
    /// The failure to destroy the sandbox cleanly, which is reported last.
    destroyed: Result<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Intent {
    /// The work is patched or applied if the options say so, and otherwise the user is asked.
    Ask,
    /// The same, but nobody is there to ask.
    #[cfg(feature = "mcp")]
    Unattended,
    /// The same as `Ask`, but a file may be half written, so only a person can have the work applied.
    CutOff,
    /// The work is only listed, whatever the options say.
    Leave,
}

impl<'a> Review<'a> {
    /// Ends the sandbox, and makes its work durable. Nothing has been printed or asked by then.
    pub(crate) async fn secure(
        sandbox: &'a dyn Sandbox,
        options: &'a RunOptions,
        store: Option<&'a Store>,
        watcher: &'a mut Watcher,
    ) -> Self {
        let is_saved = store.is_some() && !options.discard && options.mode() == Mode::Cow;
        // Only a worktree or a submodule has commits to carry back, and so anything to warn of.
        let may_warn = options.mode() == Mode::Rw
            && options.config.directory().is_some_and(|it| it.join(".git").is_file());
        let is_wanted = options.patch.is_some() || !options.config.quiet || may_warn;
        let mut collected = None;
        let mut destroyed = Ok(());
        if !is_saved && is_wanted && options.mode() != Mode::Ro {
            destroyed = watcher.finish(sandbox.stop()).await.map(drop);
            collected = Some(watcher.run(sandbox.changes()).await);
        }
        destroyed = destroyed.and(watcher.finish(sandbox.destroy()).await.map(drop));
        let store = if is_saved { store } else { None };
        Self {
            sandbox,
            options,
            store,
            watcher,
            id: sandbox.work_id().map_or_else(|| sandbox.id().to_string(), Into::into),
            collected,
            destroyed,
        }
    }

    /// Lists the work, and does with it what `intent` allows. Returns the exit status of a failure.
    pub(crate) async fn conclude(mut self, intent: Intent) -> Option<u8> {
        let destroyed = std::mem::replace(&mut self.destroyed, Ok(()));
        let handled = self.handle(intent).await;
        let mut errors: Vec<&Error> =
            [&destroyed, &handled].into_iter().filter_map(|result| result.as_ref().err()).collect();
        errors.dedup_by_key(|error| error.to_string());
        for error in errors.iter() {
            say(error);
        }
        if let Err(error) = &handled {
            self.say_how_to_go_on(error);
        }
        errors.last().map(|error| self.watcher.status_of(error))
    }

    fn tell(&self, message: impl std::fmt::Display) {
        if !self.options.config.quiet {
            say(message);
        }
    }

    fn apply_command(&self) -> String {
        apply_command(&self.id, self.options.config.directory().is_some())
    }

    fn say_how_to_go_on(&self, error: &Error) {
        let is_saved = self.store.is_some_and(|store| store.work().contains(&self.id));
        let command = self.apply_command();
        match error {
            _ if !is_saved => {}
            Error::Conflict { .. } => say(format_args!(
                "the work is saved; \"{command}\" takes -- PATH... for a part of it, and --branch NAME puts it on a branch"
            )),
            Error::Denied(_) => say(format_args!(
                "the work is saved; \"{command}\" applies it if the policy only asks, and with --overrule-policy if it denies"
            )),
            _ => say(format_args!("the work is saved; \"{command}\" applies it")),
        }
    }

    async fn handle(&mut self, intent: Intent) -> Result<()> {
        let options = self.options;
        let patch = if intent == Intent::Leave { None } else { options.patch.as_deref() };
        let applies = options.apply && !matches!(intent, Intent::Leave | Intent::CutOff);
        if options.apply && intent == Intent::CutOff {
            say("nothing is applied, because the command was cut off");
        }
        let was_asked_for_more =
            options.apply != applies || (options.patch.is_some() && patch.is_none());
        if was_asked_for_more
            && options.config.quiet
            && self.store.is_some_and(|store| store.work().contains(&self.id))
        {
            say(format_args!("the work is saved; \"{}\" applies it", self.apply_command()));
        }
        let is_needed = applies || patch.is_some();
        let changes = match (self.collected.take(), self.store) {
            (None, Some(_)) if is_needed || !options.config.quiet => {
                self.watcher.run(self.sandbox.changes()).await?
            }
            // Nothing depends on this list, so its failure must not replace the command's status.
            (Some(Err(error)), _) if !is_needed && self.watcher.interruption().is_none() => {
                say(error);
                return Ok(());
            }
            (Some(collected), _) => collected?,
            (None, _) => return self.prune().await,
        };
        let selection = ApplyOptions::new()
            .include_git_control_files(options.apply_git_control_files)
            .include_ignored(options.ignored);
        let has_changes = changes.iter().chain(changes.withheld()).next().is_some();
        let has_selected =
            changes.iter().chain(changes.withheld()).any(|change| selection.selects(change));
        self.list(&changes, &selection);

        if let Some(file) = patch {
            self.save_patch(&changes, &selection, file).await?;
        }
        if !has_changes {
            return Ok(());
        }
        let choice = if applies && has_selected {
            Choice::Apply(selection)
        } else if matches!(intent, Intent::Ask | Intent::CutOff) && has_selected && self.can_ask() {
            let can_apply = options.config.directory().is_some();
            prompt::ask(&changes, &selection, can_apply, &mut self.watcher.signals).await?
        } else {
            Choice::Later
        };
        self.act(&changes, choice, patch.is_some()).await?;
        self.prune().await
    }

    fn can_ask(&self) -> bool {
        let options = self.options;
        let is_decided = options.apply
            || options.patch.is_some()
            || options.config.quiet
            || self.store.is_none();
        !is_decided && terminal::is_foreground() && isatty(rustix::stdio::stderr())
    }

    fn list(&self, changes: &Changes, selection: &ApplyOptions) {
        let mut all: Vec<&Change> = changes.iter().chain(changes.withheld()).collect();
        all.sort_by(|first, second| first.path.cmp(&second.path));
        if !all.is_empty() && isatty(rustix::stdio::stderr()) {
            // If the terminal is closed, there is nothing to reset.
            io::stderr().write_all(TerminalFilter::RESET.as_bytes()).ok();
        }
        let (kept, left_out): (Vec<&Change>, Vec<&Change>) =
            all.into_iter().partition(|change| selection.applies(change.withheld));
        let files = summary::without_commits(kept.into_iter(), changes.refs());
        let whole_list = match self.store {
            Some(_) => format!(
                "; \"cofferdam diff {} --stat --ignored\" lists them all",
                short_id(&self.id)
            ),
            None => String::new(),
        };
        if !files.is_empty() {
            self.tell(summary::table(&count(files.len(), "change"), &files, &whole_list));
        }
        for changed in changes.refs() {
            self.tell(summary::commits(changed, changes));
        }
        if !left_out.is_empty() {
            say(summary::table("left out", &left_out, ""));
        }
        for note in changes.notes().iter() {
            say(note);
        }
    }

    async fn save_patch(
        &mut self,
        changes: &Changes,
        selection: &ApplyOptions,
        file: &Path,
    ) -> Result<()> {
        self.watcher.run(changes.select(selection).save_patch(file)).await?;
        self.tell(format_args!("patch saved in {}", printable(file)));
        let ignored = changes.iter().filter(|change| change.is_ignored).count();
        if ignored > 0 && !self.options.ignored {
            self.tell(format_args!(
                "it lacks {}, which --ignored adds",
                count(ignored, "ignored file")
            ));
        }
        if !changes.refs().is_empty() && !self.options.apply {
            match self.store {
                Some(_) => say(format_args!(
                    "a patch does not hold commits; \"{}\" brings them",
                    self.apply_command()
                )),
                None => say("a patch does not hold commits, so they are discarded"),
            }
        }
        Ok(())
    }

    async fn act(&mut self, changes: &Changes, choice: Choice, has_patch: bool) -> Result<()> {
        let Some(store) = self.store else {
            match self.options.mode() {
                Mode::Rw => self.tell("written directly"),
                _ if has_patch => {}
                _ => self.tell("discarded"),
            }
            return Ok(());
        };
        let command = self.apply_command();
        let ignored = changes.iter().filter(|change| change.is_ignored).count();
        match &choice {
            Choice::Apply(selection) | Choice::ApplyPart(selection) => {
                let none = || Error::invalid("usage", "there is no directory to apply to");
                let directory = self.options.config.directory().ok_or_else(none)?;
                report_applied(&self.watcher.run(changes.apply(directory, selection)).await?);
                self.tell(format_args!("applied; \"{command} --undo\" takes it back"));
                if matches!(choice, Choice::ApplyPart(_)) {
                    self.tell(format_args!("the rest is saved; \"{command}\" applies it"));
                } else if !self.options.ignored && ignored > 0 {
                    self.tell(format_args!(
                        "{} left out; \"{command} --ignored\" applies them too",
                        count(ignored, "ignored file")
                    ));
                }
            }
            Choice::Discard => {
                if let Some(saved) = store.work().find(&self.id).await? {
                    saved.remove().await?;
                }
                self.tell("discarded");
            }
            Choice::Later if changes.is_empty() => {
                self.tell(format_args!(
                    "saved as {}, with nothing that \"{command}\" would apply",
                    short_id(&self.id)
                ));
            }
            Choice::Later if ignored == 0 => {
                self.tell(format_args!("saved; \"{command}\" applies it"))
            }
            Choice::Later if ignored == changes.iter().count() => {
                self.tell(format_args!("saved; \"{command} --ignored\" applies it"))
            }
            Choice::Later => self.tell(format_args!(
                "saved; \"{command}\" applies it, and --ignored adds the ignored files"
            )),
        }
        Ok(())
    }

    /// The store grows only here, so this is where old work goes.
    async fn prune(&mut self) -> Result<()> {
        let Some(store) = self.store.filter(|store| store.work().contains(&self.id)) else {
            return Ok(());
        };
        // The run itself has succeeded, whatever happens to older work.
        let prune = async {
            Ok((cofferdam::named::prune(store).await?, work::size_warning(store.work()).await?))
        };
        match self.watcher.run(prune).await {
            Ok((removed, warning)) => {
                for what in removed.iter() {
                    self.tell(format_args!("removed {what}"));
                }
                warning.into_iter().for_each(|warning| self.tell(warning));
            }
            Err(error) => say(error),
        }
        Ok(())
    }
}
