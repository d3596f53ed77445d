//! Takes out of a state what a stricter sandbox must not see.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_layers::format::StoredPath;
use cofferdam_layers::{LayerStore, Node};
use cofferdam_runtime::{Error, Result};

use crate::git::index;
use crate::private::temporary_layers;
use crate::scan::Patterns;
use crate::state::{Origin, Part, Stacks, State};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Hiding {
    All,
    /// What the sandbox has written itself stays, since nobody else has that work.
    Unchanged,
}

impl State {
    /// This state, for a sandbox with these patterns.
    pub(crate) fn hiding(
        &self,
        lines: &[String],
        hiding: Hiding,
        layers: &LayerStore,
    ) -> Result<Self> {
        if lines.iter().all(|line| self.origin.rules.patterns.contains(line)) {
            return Ok(self.clone());
        }
        let patterns = Patterns::new(lines)?;
        let [merge_base, current] =
            [&self.merge_base, &self.current].map(|it| it[Part::Workspace].tree());
        let changed =
            if hiding == Hiding::Unchanged { merge_base.compare(current) } else { Vec::new() };
        let spared: BTreeSet<&Path> =
            changed.iter().flat_map(|found| found.path.ancestors()).collect();
        let mut hidden: BTreeSet<PathBuf> = BTreeSet::new();
        for tree in [self.base[Part::Workspace].tree(), merge_base, current] {
            tree.walk(Path::new(""), &mut |path, node| {
                let is_hidden =
                    patterns.hides(|| path.into(), node.as_directory().is_some()) == Some(true);
                if is_hidden
                    && !spared.contains(path)
                    && !path.ancestors().any(|it| hidden.contains(it))
                {
                    hidden.insert(path.into());
                }
            });
        }

        let mut origin = Origin::clone(&self.origin);
        origin.rules.patterns = lines.into();
        origin.secrets.extend(hidden.iter().cloned().map(StoredPath));
        origin.hidden.extend(hidden.iter().cloned().map(StoredPath));
        let without = |stacks: &Stacks| without(stacks, &hidden, &origin, layers);
        let hide =
            || Ok((without(&self.base)?, without(&self.merge_base)?, without(&self.current)?));
        let (base, merge_base, current) = hide()
            .map_err(|error: io::Error| Error::io("hide files in", "the workspace", error))?;
        Ok(Self { origin: Arc::new(origin), base, merge_base, current })
    }
}

fn without(
    stacks: &Stacks,
    hidden: &BTreeSet<PathBuf>,
    origin: &Origin,
    layers: &LayerStore,
) -> io::Result<Stacks> {
    let mut trees = stacks.trees();
    for path in hidden {
        trees[Part::Workspace].graft(path, None);
    }
    // git would show a hidden file that it tracks as deleted.
    for repository in origin.repositories.iter().filter(|_| !hidden.is_empty()) {
        let holder = &mut trees[repository.part];
        let path = repository.index_path();
        let Some(file) = holder.file(&path).filter(|file| file.is_kept()).cloned() else {
            continue;
        };
        let is_hidden = |tracked: &Path| origin.hides(&repository.work_tree.join(tracked));
        if let Some(marked) = index::assume_unchanged(file.read(&path)?, true, is_hidden) {
            let draft = temporary_layers().draft();
            let new = draft.add_version(&path, file.mode, file.modified, None, &marked[..])?;
            holder.put(&path, Some(Node::File(new)));
        }
    }
    stacks.showing(&trees, layers)
}
