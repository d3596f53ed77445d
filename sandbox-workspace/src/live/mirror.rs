//! Carries a sandbox's writes back to a directory that it could not mount.

use std::io;

use std::path::PathBuf;

use cofferdam_layers::{Content, LayerStore, Node, RegularFile, Snapshot};
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Applied, ApplyOptions, Error, Result, Withheld};

use super::{Collector, Detail, Session};
use crate::blocking::{Job, run_blocking};
use crate::changes::{ChangesHandle, edit};
use crate::state::{Part, State};

impl Collector {
    /// Applies what is new since the last call to the directory that the tree came from. It finishes
    /// even if the future is dropped.
    pub async fn carry_back(&self, options: ApplyOptions) -> Result<Applied> {
        let collector = self.clone();
        run_blocking(move || collector.carry_back_now(collector.turn().session()?, &options)).await
    }

    fn carry_back_now(&self, session: &mut Session, options: &ApplyOptions) -> Result<Applied> {
        let job = Job::uncancellable(&self.options.progress);
        let changes = self.collect(session, Detail::Content, &job)?;
        let Some(root) = changes.original.as_ref().map(|directory| directory.path()) else {
            return Ok(Applied::default());
        };
        let dropped = changes.changeset.differences.iter().find_map(|found| {
            let reason =
                found.withheld.filter(|it| matches!(it, Withheld::TooDeep | Withheld::TooLarge))?;
            Some(Error::io(
                "carry back",
                root.join(&found.path),
                io::Error::other(reason.to_string()),
            ))
        });
        let applied = if changes.changeset.is_empty() {
            Ok(Applied::default())
        } else {
            changes.apply_now(&root, options, &job)
        };
        let applied = match applied {
            Err(Error::Conflict { paths }) => Err(set_aside(&changes, options, &paths, &job)?),
            other => Ok(other?),
        };
        // A conflict's work is in its patch, and must not fail every later command too.
        let carried = changes.changeset.differences.iter().map(|found| &found.path);
        forget(session, carried).map_err(|error| Error::io("carry back", &root, error))?;
        dropped.map_or(applied, Err)
    }
}

/// Nothing else keeps the work of a mirrored directory, so it goes into a patch. Returns the error that
/// names that.
fn set_aside(
    changes: &ChangesHandle,
    options: &ApplyOptions,
    paths: &[PathBuf],
    job: &Job,
) -> Result<Error> {
    let save = || {
        let file = tempfile::Builder::new().prefix("cofferdam-").suffix(".patch").tempfile()?;
        crate::patch::write(&changes.changeset, options, file.as_file(), job)?;
        std::io::Result::Ok(file.keep()?.1)
    };
    let patch =
        save().map_err(|error| Error::io("save a patch after a conflict in", &paths[0], error))?;
    let conflict = Error::Conflict { paths: paths.into() };
    Ok(Error::Other(
        format!("{conflict}; the sandbox's work is saved in {}", printable(patch)).into(),
    ))
}

/// Counts these paths as seen, so that they do not undo a later edit on the host. Their content is in
/// the directory now, and is let go of.
fn forget<'a>(session: &mut Session, paths: impl Iterator<Item = &'a PathBuf>) -> io::Result<()> {
    let mut last = session.last[Part::Workspace].tree().clone();
    let without_content = |node: &Node| match node {
        Node::File(file) => Node::File(RegularFile { content: Content::Unread, ..file.clone() }),
        other => other.clone(),
    };
    let repositories = &session.start.state.origin.repositories;
    let paths = paths.filter(|path| !repositories.iter().any(|it| it.is_bookkeeping(path)));
    let seen: Vec<_> = paths.map(|path| (path, last.get(path).map(without_content))).collect();
    let edits = seen.iter().map(|(path, node)| (path.as_path(), node.as_ref()));
    edit(&mut last, edits.clone());
    session.last[Part::Workspace] = Snapshot::unstacked(last);
    let note = |state: &mut State, _: &LayerStore| {
        let mut merge_base = state.merge_base[Part::Workspace].tree().clone();
        edit(&mut merge_base, edits);
        state.merge_base[Part::Workspace] = Snapshot::unstacked(merge_base);
        Ok(())
    };
    session.ledger.update(note).map(drop)
}
