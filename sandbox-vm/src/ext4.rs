//! Makes file systems with the host's `mkfs.ext4`. It blocks.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cofferdam_host::wire::root::Ownership;
use cofferdam_leftovers::temporary_directory;
use cofferdam_runtime::{Error, Result};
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

    pub(crate) fn format_empty(&self, file: &File) -> Result<()> {
        self.format(file, &[])
    }

    pub(crate) fn pack(&self, tree: &Path, disk: &Path) -> Result<()> {
        let file = File::create(disk).map_err(|error| Error::io("create", disk, error))?;
        make_room(&file, size_of_tree(tree) / 8 * 9)?;
        self.format(&file, &["-d".as_ref(), tree.as_ref()])
    }

    /// Gives all on a disk to root, but for what `owners` names. `tree` is what the disk was made from.
    pub(crate) fn set_owners(&self, disk: &Path, tree: &Path, owners: &[Ownership]) -> Result<()> {
        let debugfs = programs::find("debugfs".as_ref(), "install e2fsprogs")?;
        let failed = |error| Error::io("set the owners on", disk, error);
        let mut script = tempfile::tempfile_in(disk.parent().unwrap_or(disk)).map_err(failed)?;
        write_script(&mut BufWriter::new(&script), tree, owners).map_err(failed)?;
        script.rewind().map_err(failed)?;
        let mut command = Command::new(debugfs);
        let output =
            command.args(["-w", "-f", "-"]).arg(disk).stdin(script).stdout(Stdio::null()).output();
        let output = output.map_err(failed)?;
        // It exits with success whatever has happened. Its first line is only its version.
        let said = String::from_utf8_lossy(&output.stderr);
        match said.lines().nth(1) {
            None if output.status.success() => Ok(()),
            complaint => Err(failed(io::Error::other(complaint.unwrap_or(&said)))),
        }
    }

    fn format(&self, file: &File, more: &[&OsStr]) -> Result<()> {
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

/// A sparse file with no name, which will hold this many bytes and little more.
pub(crate) fn blank_disk(bytes: u64) -> Result<File> {
    let parent = temporary_directory();
    let file = tempfile::tempfile_in(&parent)
        .map_err(|error| Error::io("make a scratch disk in", parent, error))?;
    make_room(&file, bytes)?;
    Ok(file)
}

fn make_room(file: &File, bytes: u64) -> Result<()> {
    // The extra room is for the file system's own tables, and lets the monitor name the limit
    // before the disk is full.
    let size = (bytes + bytes / 24 + (4 << 20)).next_multiple_of(1 << 20);
    file.set_len(size).map_err(|error| Error::io("set the size of", "a disk", error))
}

fn write_script(script: &mut impl Write, tree: &Path, owners: &[Ownership]) -> io::Result<()> {
    let owners: BTreeMap<_, _> = owners.iter().map(|it| (it.path.as_path(), it)).collect();
    for entry in walkdir::WalkDir::new(tree).min_depth(1) {
        let entry = entry?;
        let path = entry.path().strip_prefix(tree).map_err(io::Error::other)?;
        let metadata = entry.metadata()?;
        let ownership = owners.get(path);
        let (uid, gid) = ownership.map_or((0, 0), |it| it.owner);
        let kind = metadata.mode() & !0o7777;
        let mode = ownership.and_then(|it| it.mode).map_or(metadata.mode(), |mode| kind | mode);
        let fields = [
            ("uid", uid, metadata.uid()),
            ("gid", gid, metadata.gid()),
            ("mode", mode, metadata.mode()),
        ];
        for (field, wanted, _) in fields.into_iter().filter(|(_, wanted, now)| wanted != now) {
            script.write_all(b"sif \"/")?;
            script.write_all(&quoted(path)?)?;
            writeln!(script, "\" {field} {wanted}")?;
        }
    }
    script.flush()
}

/// The path as it stands between quotes for `debugfs`, which has no way to write a line break.
fn quoted(path: &Path) -> io::Result<Vec<u8>> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.contains(&b'\n') || bytes.contains(&b'\r') || bytes.len() > 3000 {
        return Err(io::Error::other(format!(
            "the name {path:?} has a line break, or is too long"
        )));
    }
    Ok(bytes.split(|byte| *byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]))
}
