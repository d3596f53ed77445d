//! The refs and the index of a tree, as a git directory that has our configuration alone. So the host's
//! git can read and move them, and neither the sandbox nor the user's repository needs to be touched.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::{join, parent_of};
use cofferdam_layers::{Directory, Draft, Node, RegularFile, Timestamp};

use super::Git;
use super::quarantine::Quarantine;
use super::repository::Repository;
use super::standing::{Moves, update_index};
use crate::private::temporary_layers;

pub(crate) struct View {
    pub(crate) git: Git,
    repository: Repository,
    /// Stands for the common directory.
    common: PathBuf,
    /// The files that it was made of, by path in the tree.
    files: BTreeMap<PathBuf, RegularFile>,
}

impl View {
    /// `holder` is a tree that holds the repository's git directory.
    pub(crate) fn new(quarantine: &Quarantine, holder: &Directory) -> io::Result<Self> {
        let repository = quarantine.repository.clone();
        let place = quarantine.new_directory()?;
        let common = place.join("git");
        let work_tree = place.join("empty");
        let git_directory = join(&common, &repository.own);
        for directory in [&work_tree, &common.join("refs"), &git_directory.join("refs")] {
            fs::create_dir_all(directory)?;
        }
        if git_directory != common {
            fs::write(git_directory.join("commondir"), "../..\n")?;
        }
        let mut settings = "[core]\nrepositoryformatversion = 1\n[extensions]\n".to_owned();
        if repository.is_sha256 {
            settings += "objectformat = sha256\n";
        }
        if repository.has_reftable {
            settings += "refstorage = reftable\n";
        }
        fs::write(common.join("config"), settings)?;

        let git = Git::isolated(&git_directory, &work_tree, repository.is_sha256);
        let git = git.with("GIT_OBJECT_DIRECTORY", quarantine.path("objects"));
        let files = repository.state_files(holder).into_iter();
        let files = files.map(|(path, file)| (path, file.clone())).collect();
        let view = Self { git, repository, common, files };
        for (path, file) in &view.files {
            let place = view.place_of(path);
            fs::create_dir_all(parent_of(&place))?;
            io::copy(&mut file.open(path)?, &mut File::create(place)?)?;
        }
        Ok(view)
    }

    /// A view in which commits can be read only by their ids.
    pub(crate) fn without_refs(quarantine: &Quarantine) -> io::Result<Self> {
        let view = Self::new(quarantine, &Directory::default())?;
        fs::write(view.git.directory().join("HEAD"), "ref: refs/heads/none\n")?;
        if view.repository.has_reftable {
            fs::create_dir_all(view.common.join("reftable"))?;
        }
        Ok(view)
    }

    fn place_of(&self, path: &Path) -> PathBuf {
        self.common.join(path.strip_prefix(&self.repository.common).unwrap_or(path))
    }

    /// Makes the moves, and gives the tree the files that come of them.
    pub(crate) fn move_into(&self, moves: &Moves, holder: &mut Directory) -> io::Result<()> {
        let draft = &temporary_layers().draft();
        self.move_refs(moves)?;
        for (path, staged) in &moves.index {
            if staged.as_ref().is_some_and(|staged| staged.flags.intent_to_add) {
                let stand_in = self.git.work_tree().join(path);
                fs::create_dir_all(parent_of(&stand_in))?;
                File::create(stand_in)?;
            }
        }
        update_index(&self.git, &moves.index)?;

        for path in self.files.keys().filter(|path| !self.place_of(path).is_file()) {
            holder.graft(path, None);
        }
        for entry in walkdir::WalkDir::new(&self.common) {
            let entry = entry?;
            let relative = entry.path().strip_prefix(&self.common).map_err(io::Error::other)?;
            let path = self.repository.common.join(relative);
            if !entry.file_type().is_dir() && self.repository.is_state_file(&path) {
                self.take_if_changed(&path, holder, draft)?;
            }
        }
        Ok(())
    }

    fn move_refs(&self, moves: &Moves) -> io::Result<()> {
        // One transaction cannot delete `a` and create `a/b`.
        for is_deletion in [true, false] {
            let meant = moves.refs.iter().filter(|(_, id)| id.is_none() == is_deletion);
            let line = |(name, id): (&String, &Option<String>)| match id {
                Some(id) => format!("update {name} {id}\n"),
                None => format!("delete {name}\n"),
            };
            let lines: String = meant.map(line).collect();
            if !lines.is_empty() {
                self.git.bytes(&["update-ref", "--no-deref", "--stdin"], lines.as_bytes())?;
            }
        }
        match moves.head.as_ref().map(|head| (&head.branch, &head.commit)) {
            Some((Some(branch), _)) => self.git.text(&["symbolic-ref", "HEAD", branch]).map(drop),
            Some((None, Some(id))) => {
                self.git.text(&["update-ref", "--no-deref", "HEAD", id]).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn take_if_changed(
        &self,
        path: &Path,
        holder: &mut Directory,
        draft: &Draft,
    ) -> io::Result<()> {
        let content = fs::read(self.place_of(path))?;
        let before = self.files.get(path);
        if before.map(|file| file.read(path)).transpose()?.as_ref() == Some(&content) {
            return Ok(());
        }
        // git trusts an entry's time only if the index is newer, and our git has looked at no file.
        let old_index = before.filter(|_| path == self.repository.index_path());
        let modified = old_index.map_or_else(Timestamp::now, |index| index.modified);
        let file = draft.add_version(path, 0o644, modified, None, &content[..])?;
        holder.put(path, Some(Node::File(file)));
        Ok(())
    }
}
