//! The gate has judged the path that was named. This puts the files behind it to the policy too:
//! what a link leads to, and what is in a tree.

use std::path::{Path, PathBuf};

use cofferdam_runtime::{Access, Result};
use cofferdam_wire::{EntryKind, Request, Walk};

use super::{GuestFiles, join, listing};

impl GuestFiles {
    /// Returns the path with its links resolved, or nothing if there is no policy.
    pub(super) async fn check_target(
        &self,
        access: Access,
        path: &Path,
        follow: bool,
    ) -> Result<Option<PathBuf>> {
        if !self.gate.has_policy() {
            return Ok(None);
        }
        let (start, name) = path.parent().zip(path.file_name()).filter(|_| !follow).unzip();
        let mut resolved = self.resolve_with(Request::Resolve, start.unwrap_or(path)).await?;
        resolved.extend(name);
        if resolved != path {
            self.gate.admit_file(access, &resolved).await?;
        }
        Ok(Some(resolved))
    }

    pub(super) async fn check_tree(&self, access: Access, path: &Path, follow: bool) -> Result<()> {
        let Some(root) = self.check_target(access, path, follow).await? else { return Ok(()) };
        for entry in listing(self.walk("list", &root, Walk::default())?).await?.iter().skip(1) {
            if entry.kind != EntryKind::Directory {
                self.gate.admit_file(access, &join(&root, entry)).await?;
            }
        }
        Ok(())
    }

    /// A move removes each file of a tree and writes it under a new name. It counts as reading the
    /// file too, since the new name may be open to reading.
    pub(super) async fn check_move(&self, from: &Path, to: &Path) -> Result<()> {
        let Some(from) = self.check_target(Access::Write, from, false).await? else {
            return Ok(());
        };
        let Some(to) = self.check_target(Access::Write, to, false).await? else { return Ok(()) };
        for entry in listing(self.walk("rename", &from, Walk::default())?).await? {
            if entry.kind == EntryKind::Directory {
                continue;
            }
            self.gate.admit_file(Access::Read, &join(&from, &entry)).await?;
            // The two names of the top have been checked above.
            if !entry.path.0.is_empty() {
                self.gate.admit_file(Access::Write, &join(&from, &entry)).await?;
                self.gate.admit_file(Access::Write, &join(&to, &entry)).await?;
            }
        }
        Ok(())
    }

    /// Checks files that are sent by name, which may pass through links that exist already.
    pub(super) async fn check_arrivals(&self, root: &Path, host: &Path) -> Result<()> {
        if !self.gate.has_policy() {
            return Ok(());
        }
        let mut pending = vec![(host.to_owned(), root.to_owned(), host.is_dir())];
        while let Some((source, target, is_directory)) = pending.pop() {
            if is_directory {
                for entry in source.read_dir().into_iter().flatten().flatten() {
                    pending.push((
                        entry.path(),
                        target.join(entry.file_name()),
                        entry.file_type().is_ok_and(|kind| kind.is_dir()),
                    ));
                }
                continue;
            }
            if target != root {
                self.gate.admit_file(Access::Write, &target).await?;
            }
            self.check_target(Access::Write, &target, false).await?;
        }
        Ok(())
    }
}
