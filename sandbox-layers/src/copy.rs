//! Copies the content of files, and keeps their holes.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::Status;

/// The size in which file systems leave holes.
const BLOCK: usize = 4096;

/// Copies as much as the source had at `status` into an empty file. The standard library makes that a
/// reflink where the file system has them.
pub fn copy_content(source: &File, status: &Status, mut copy: &File) -> io::Result<()> {
    let is_sparse = status.size > status.allocated + BLOCK as u64;
    if !is_sparse {
        return io::copy(&mut source.take(status.size), &mut copy).map(drop);
    }
    let mut end = 0;
    while end < status.size {
        let start = match seek(source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            found => found?,
        };
        end = seek(source, SeekFrom::Hole(start))?;
        seek(source, SeekFrom::Start(start))?;
        copy.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut copy)?;
    }
    copy.set_len(status.size)
}

/// Fills a file, and leaves a hole for each block of zeros.
#[derive(Debug)]
pub struct SparseWriter {
    file: File,
    offset: u64,
    ends_in_hole: bool,
}

impl SparseWriter {
    /// The file must be empty.
    pub fn new(file: File) -> Self {
        Self { file, offset: 0, ends_in_hole: false }
    }

    /// Adds the next piece.
    pub fn write(&mut self, mut data: &[u8]) -> io::Result<()> {
        let is_hole = |block: &[u8]| block == [0; BLOCK];
        while let Some(first) = data.chunks(BLOCK).next() {
            self.ends_in_hole = is_hole(first);
            let alike = data.chunks(BLOCK).take_while(|block| is_hole(block) == self.ends_in_hole);
            let run;
            (run, data) = data.split_at(alike.map(<[u8]>::len).sum());
            if !self.ends_in_hole {
                self.file.write_all_at(run, self.offset)?;
            }
            self.offset += run.len() as u64;
        }
        Ok(())
    }

    /// Returns the file, with all of its length.
    pub fn finish(self) -> io::Result<File> {
        if self.ends_in_hole {
            self.file.set_len(self.offset)?;
        }
        Ok(self.file)
    }
}
