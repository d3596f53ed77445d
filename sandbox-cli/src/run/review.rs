//! What becomes of the work when a sandbox ends. It is secured first, so no later failure costs anything.

use std::io::{self, Write};
use std::path::Path;

use cofferdam::storage::WorkStore;
use cofferdam::text::printable;
use cofferdam::{ApplyOptions, Change, Changes, Error, Result, Sandbox};
use rustix::termios::isatty;

use super::prompt::{self, Choice};
use crate::options::{Mode, RunOptions};
use crate::output::say;
use crate::terminal;
use crate::work::summary::{self, count};
use crate::work::watch::Watcher;
use crate::work::{self, apply_command, report_applied, short_id};

/// Undoes colours and character sets that the command may have left on, to disguise our list.
const RESET: &str = "\x1b[0m\x1b(B\x0f\x1b[?25h\x1b[?7h";

pub(crate) struct Review<'a> {
    sandbox: &'a dyn Sandbox,
    options: &'a RunOptions,
    /// This is `None` if the work is not saved.
    store: Option<&'a WorkStore>,
    watcher: &'a mut Watcher,
    id: String,
    /// The changes, if they had to be collected before the sandbox was destroyed.
    collected: Option<Result<Changes>>,
    /// The failure to destroy the sandbox cleanly, which is reported last.
    destroyed: Result<()>,
}

/// Where to write a patch.
#[derive(Clone, Copy)]
pub(crate) enum PatchFile<'a> {
    None,
    Always(&'a Path),
    IfChanged(&'a Path),
}

struct Intent<'a> {
    patch: PatchFile<'a>,
    applies: bool,
    may_ask: bool,
}

impl<'a> Review<'a> {
    /// Ends the sandbox, and makes its work durable. Nothing has been printed or asked by then.
    pub(crate) async fn secure(
        sandbox: &'a dyn Sandbox,
        options: &'a RunOptions,
        store: Option<&'a WorkStore>,
        watcher: &'a mut Watcher,
    ) -> Self {
        let is_saved = store.is_some() && options.mode == Mode::Cow;
        // Only a worktree or a submodule has commits to carry back, and so anything to warn of.
        let may_warn = options.mode == Mode::Rw && options.directory().join(".git").is_file();
        let is_wanted = options.patch.is_some() || !options.quiet || may_warn;
        let mut collected = None;
        let mut destroyed = Ok(());
        if !is_saved && is_wanted && options.mode != Mode::Ro {
            destroyed = watcher.finish(sandbox.stop()).await.map(drop);
            collected = Some(watcher.run(sandbox.changes()).await);
        }
        destroyed = destroyed.and(watcher.finish(sandbox.destroy()).await.map(drop));
        let store = store.filter(|_| is_saved);
        Self {
            sandbox,
            options,
            store,
            watcher,
            id: sandbox.id().to_string(),
            collected,
            destroyed,
        }
    }

    /// Lists the work, and patches, applies or asks. Returns the exit status of a failure.
    pub(crate) async fn conclude(self, patch: PatchFile<'_>, may_ask: bool) -> Option<u8> {
        let intent = Intent { patch, applies: self.options.apply, may_ask };
        self.carry_out(intent).await
    }

    /// Lists the work and says how to apply it, without asking anything.
    pub(crate) async fn leave_for_later(self) -> Option<u8> {
        self.carry_out(Intent { patch: PatchFile::None, applies: false, may_ask: false }).await
    }

    async fn carry_out(mut self, intent: Intent<'_>) -> Option<u8> {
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
        if !self.options.quiet {
            say(message);
        }
    }

    fn apply_command(&self) -> String {
        apply_command(&self.id, self.options.repository().is_none())
    }

    fn say_how_to_go_on(&self, error: &Error) {
        let is_saved = self.store.is_some_and(|store| store.contains(&self.id));
        let command = self.apply_command();
        match error {
            _ if !is_saved => {}
            Error::Conflict { .. } => say(format_args!(
                "the work is saved; \"{command}\" merges the edits that do not overlap, and takes -- PATH... for a part"
            )),
            Error::Denied(_) => say(format_args!(
                "the work is saved; \"{command}\" applies it if the policy only asks, and with --overrule-policy if it denies"
            )),
            _ => say(format_args!("the work is saved; \"{command}\" applies it")),
        }
    }

    async fn handle(&mut self, Intent { patch, applies, may_ask }: Intent<'_>) -> Result<()> {
        let options = self.options;
        let was_asked_for_more = options.apply != applies
            || (options.patch.is_some() && matches!(patch, PatchFile::None));
        if was_asked_for_more
            && options.quiet
            && self.store.is_some_and(|store| store.contains(&self.id))
        {
            say(format_args!("the work is saved; \"{}\" applies it", self.apply_command()));
        }
        let is_needed = applies || !matches!(patch, PatchFile::None);
        let changes = match (self.collected.take(), self.store) {
            (None, Some(_)) if is_needed || !options.quiet => {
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
            .include_ignored(!options.exclude_ignored);
        let has_changes = changes.iter().chain(changes.withheld()).next().is_some();
        let has_selected =
            changes.iter().chain(changes.withheld()).any(|change| selection.selects(change));
        self.list(&changes, &selection);

        match patch {
            PatchFile::Always(file) => self.save_patch(&changes, &selection, file).await?,
            PatchFile::IfChanged(file) if has_changes => {
                self.save_patch(&changes, &selection, file).await?
            }
            _ => {}
        }
        if !has_changes {
            return Ok(());
        }
        let choice = match () {
            () if applies && has_selected => Choice::Apply(selection),
            () if may_ask && has_selected && self.can_ask() => {
                let can_apply = options.repository().is_none();
                prompt::ask(&changes, &selection, can_apply, &mut self.watcher.signals).await?
            }
            () => Choice::Later,
        };
        self.act(&changes, choice, !matches!(patch, PatchFile::None)).await?;
        self.prune().await
    }

    fn can_ask(&self) -> bool {
        let options = self.options;
        let is_decided =
            options.apply || options.patch.is_some() || options.quiet || self.store.is_none();
        !is_decided && terminal::is_foreground() && isatty(rustix::stdio::stderr())
    }

    fn list(&self, changes: &Changes, selection: &ApplyOptions) {
        let mut all: Vec<&Change> = changes.iter().chain(changes.withheld()).collect();
        all.sort_by(|first, second| first.path.cmp(&second.path));
        if !all.is_empty() && terminal::is_interactive() {
            // If the terminal is closed, there is nothing to reset.
            io::stderr().write_all(RESET.as_bytes()).ok();
        }
        let (kept, left_out): (Vec<&Change>, Vec<&Change>) =
            all.into_iter().partition(|change| selection.applies(change.withheld));
        let files = summary::without_commits(
            kept.into_iter().filter(|change| selection.selects(change)),
            changes.refs(),
        );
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
            self.tell(summary::commits(changed));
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
        self.watcher.run(changes.save_patch_with(file, selection)).await?;
        self.tell(format_args!("patch saved in {}", printable(file)));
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
            match self.options.mode {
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
                report_applied(
                    &self.watcher.run(changes.apply(self.options.directory(), selection)).await?,
                );
                self.tell(format_args!("applied; \"{command} --undo\" takes it back"));
                if matches!(choice, Choice::ApplyPart(_)) {
                    self.tell(format_args!("the rest is saved; \"{command}\" applies it"));
                } else if self.options.exclude_ignored && ignored > 0 {
                    self.tell(format_args!(
                        "{} left out; \"{command} --ignored\" applies them too",
                        count(ignored, "ignored file")
                    ));
                }
            }
            Choice::Discard => {
                if let Some(saved) = store.find(&self.id).await? {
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
        let Some(store) = self.store.filter(|store| store.contains(&self.id)) else {
            return Ok(());
        };
        // The run itself has succeeded, whatever happens to older work.
        match self.watcher.run(work::prune(store)).await {
            Ok(removed) => {
                for what in removed.iter() {
                    self.tell(format_args!("removed {what}"));
                }
            }
            Err(error) => say(error),
        }
        Ok(())
    }
}
