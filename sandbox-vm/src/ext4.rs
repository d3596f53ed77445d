//! Makes file systems with the host's `mkfs.ext4`. It blocks.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cofferdam_core::{Error, Result};
use cofferdam_leftovers::temporary_directory;
use cofferdam_workspace::placement::size_of_tree;

use crate::programs;

/// Nothing here must outlive a crash, or grow. Named outright, so that the host's defaults cannot ask
/// for what the machine's kernel lacks.
const OPTIONS: &str = "-q -F -m 0 -b 4096 -I 256 -i 8192 -O none,extent,filetype,dir_index,dir_nlink,ext_attr,large_file,huge_file,flex_bg,64bit,sparse_super,sparse_super2,uninit_bg \
                       -E lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0";

#[derive(Debug, Clone)]
pub(crate) struct Ext4(PathBuf);

impl Ext4 {
    pub(crate) fn find() -> Result<Self> {
        programs::find("mkfs.ext4".as_ref(), "install e2fsprogs").map(Self)
    }

    /// A sparse file with no name, which holds this many bytes and little more.
    pub(crate) fn scratch(&self, bytes: u64) -> Result<File> {
        let parent = temporary_directory();
        let file = tempfile::tempfile_in(&parent)
            .map_err(|error| Error::io("make a scratch disk in", parent, error))?;
        self.format(&file, bytes, &[]).map(|()| file)
    }

    pub(crate) fn pack(&self, tree: &Path, disk: &Path) -> Result<()> {
        let file = File::create(disk).map_err(|error| Error::io("create", disk, error))?;
        self.format(&file, size_of_tree(tree) / 8 * 9, &["-d".as_ref(), tree.as_ref()])
    }

    fn format(&self, file: &File, bytes: u64, more: &[&OsStr]) -> Result<()> {
        // The extra room is for the file system's own tables, and lets the monitor name the limit
        // before the disk is full.
        let size = (bytes + bytes / 24 + (4 << 20)).next_multiple_of(1 << 20);
        file.set_len(size).map_err(|error| Error::io("set the size of", "a disk", error))?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        let output = Command::new(&self.0)
            .args(OPTIONS.split_whitespace())
            .args(more)
            .arg(path)
            .stdin(Stdio::null())
            .output();
        match output.map_err(|error| Error::io("run", &self.0, error))? {
            output if output.status.success() => Ok(()),
            output => Err(Error::io(
                "make a disk with",
                &self.0,
                std::io::Error::other(String::from_utf8_lossy(&output.stderr).trim()),
            )),
        }
    }
}
