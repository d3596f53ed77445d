//! A live sandbox no longer lists the changes that have been applied. So each such apply is saved as a
//! piece of work of its own, from which it can be undone and made again.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use cofferdam_core::Identity;

use super::WorkDirectory;
use super::directory::RECORD_FILE;
use super::record::{Record, Summary};
use crate::blocking::Job;
use crate::changes::changeset::{Changeset, Content, Manifest};
use crate::changes::node::Difference;
use crate::format::{self, Durability, damaged};

/// The label of such a copy, which holds the id of its sandbox.
pub(super) const APPLIED_FROM: &str = "cofferdam.applied-from";

impl WorkDirectory {
    /// Saves a live sandbox's changes beside its own work. The ones that are not `chosen` come along if
    /// they are plain files, because commits move a branch only together with all of those.
    pub(crate) fn save_applied_copy(
        &self,
        changeset: &Changeset,
        chosen: &[&Difference],
        job: &Job,
    ) -> io::Result<Self> {
        let id = Identity::new("copy", "copy").map_err(io::Error::other)?.sandbox();
        let copy = Self::new(self.store(), &id.to_string());
        copy.create()?;
        // What is left if the removal fails too has no record, and is pruned.
        self.fill(&copy, changeset, chosen, job).inspect_err(|_| drop(copy.remove()))?;
        Ok(copy)
    }

    fn fill(
        &self,
        copy: &Self,
        changeset: &Changeset,
        chosen: &[&Difference],
        job: &Job,
    ) -> io::Result<()> {
        let chosen: HashSet<&Path> = chosen.iter().map(|difference| &*difference.path).collect();
        let is_kept = |found: &&Difference| {
            chosen.contains(&*found.path) || (!found.is_ignored && found.withheld.is_none())
        };
        let live = &changeset.manifest;
        let mut manifest = Manifest {
            differences: live.differences.iter().filter(is_kept).cloned().collect(),
            repositories: live.repositories.clone(),
            notes: Vec::new(),
            patch_prefix: live.patch_prefix.clone(),
            is_sha256: live.is_sha256,
        };
        let (spool, number) = copy.new_spool()?;
        for blob in manifest.blobs() {
            *blob = spool.store(changeset.content.spool.reader(*blob), job)?;
        }
        let content = Content { spool: Arc::new(spool), layer: None };
        let copied =
            Changeset { manifest, content, states: Vec::new(), spool_number: Some(number) };
        copy.write_changes(&copied, &Summary::of(&copied, false))?;

        // The record comes last, because no reader looks at work that has none.
        let own = self.record()?.ok_or_else(|| damaged("its record is missing"))?;
        let mut record = Record { clone: None, layers: Vec::new(), ..own };
        record.labels.insert(APPLIED_FROM.into(), self.id().into());
        format::write(copy.path(), RECORD_FILE, &record, Durability::Synced)
    }

    /// The id of the sandbox that did the work, which names the branches that cannot move.
    pub(crate) fn sandbox_id(&self) -> String {
        let record = self.record().ok().flatten();
        let is_id = |id: &String| id.parse::<cofferdam_core::SandboxId>().is_ok();
        record
            .and_then(|mut record| record.labels.remove(APPLIED_FROM))
            .filter(is_id)
            .unwrap_or_else(|| self.id().into())
    }

    /// Removes a copy whose apply has failed, unless that has left files of the user's in it.
    pub(crate) fn discard_applied_copy(&self) {
        if !self.has_displaced_files() {
            // A copy that stays is only listed, until it expires.
            self.remove().ok();
        }
    }
}
