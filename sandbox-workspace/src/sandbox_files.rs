//! All that this crate needs from a sandbox.

use std::io::Read;
use std::path::{Path, PathBuf};

use cofferdam_runtime::{Error, Result};

use crate::Entry;
use crate::blocking::Job;

/// An entry on its way into a sandbox, with its content if it is a file.
pub type Outgoing<'a> = (Entry, Box<dyn Read + 'a>);

/// The trees of a sandbox, each named by its path inside. The calls block.
pub trait SandboxFiles: Send + Sync {
    /// Lists what may have changed since the start. The root comes first, and each directory is
    /// followed by all that is listed beneath it. Nothing need be listed beneath the skipped directories.
    fn list(&self, root: &Path, skipped: &[PathBuf], job: &Job) -> Result<Vec<Entry>>;

    /// Sends those of these paths that still exist, each file followed by its content.
    fn fetch(
        &self,
        root: &Path,
        paths: &[PathBuf],
        sink: &mut dyn EntrySink,
        job: &Job,
    ) -> Result<()>;

    /// Writes entries. `Removed` removes what is there, and `WholeDirectory` is a directory that takes
    /// the place of any file.
    fn unpack<'a>(
        &self,
        root: &Path,
        entries: &mut dyn Iterator<Item = Result<Outgoing<'a>>>,
        job: &Job,
    ) -> Result<()>;

    /// Is told that its listing was not that of a tree, and returns the error for that.
    fn breach(&self, what: String) -> Error {
        Error::Protocol(what)
    }
}

/// Takes the entries and the content of a tree. It fails with `Error::Protocol` if they are not what
/// was asked for.
pub trait EntrySink {
    /// Takes the next entry.
    fn entry(&mut self, entry: Entry) -> Result<()>;

    /// Takes the next piece of the last file.
    fn content(&mut self, data: &[u8]) -> Result<()>;
}
