//! One file that holds the content of many, so that their size is not held in memory.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::blocking::Job;
use crate::format::damaged;

/// The size in which file systems leave holes.
const BLOCK: usize = 4096;
pub(crate) const BUFFER_SIZE: usize = 32 << 10;

/// A SHA-256.
pub(crate) type Digest = [u8; 32];

/// The content of one file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) place: Place,
    pub(crate) length: u64,
    /// This is `None` if nobody has had to read the content yet.
    pub(crate) digest: Option<Digest>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Place {
    /// The content is at this offset of the spool.
    Spool(u64),
    /// The content is in the saved layer, under the file's own path.
    Layer,
    /// Still in the sandbox.
    Unfetched,
}

impl Blob {
    pub(crate) fn unfetched(length: u64) -> Self {
        Self { place: Place::Unfetched, length, digest: None }
    }
}

/// A spool only grows, so that a blob stays valid for as long as the spool lives.
#[derive(Debug)]
pub(crate) struct Spool {
    /// Where to make the file, if it has no name and has not been needed yet.
    directory: PathBuf,
    file: OnceLock<File>,
    end: Mutex<u64>,
}

impl Spool {
    /// A spool that leaves nothing behind.
    pub(crate) fn nameless(directory: &Path) -> Self {
        Self { directory: directory.into(), file: OnceLock::new(), end: Mutex::new(0) }
    }

    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        Self::of_file(options.read(true).write(true).create_new(true).mode(0o600).open(path)?)
    }

    pub(crate) fn of_file(file: File) -> io::Result<Self> {
        let end = Mutex::new(file.metadata()?.len());
        Ok(Self { directory: PathBuf::new(), file: file.into(), end })
    }

    fn lock(&self) -> MutexGuard<'_, u64> {
        self.end.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn length(&self) -> u64 {
        *self.lock()
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.file.get().map_or(Ok(()), File::sync_data)
    }

    /// Begins a blob. Others wait until it is finished.
    pub(crate) fn writer(&self) -> io::Result<BlobWriter<'_>> {
        let end = self.lock();
        let file = match self.file.get() {
            Some(file) => file,
            None => {
                let created = tempfile::tempfile_in(&self.directory)?;
                self.file.get_or_init(|| created)
            }
        };
        Ok(BlobWriter {
            out: SparseWriter::new(file, *end),
            start: *end,
            end,
            hasher: Sha256::new(),
        })
    }

    pub(crate) fn store(&self, mut source: impl Read, job: &Job) -> io::Result<Blob> {
        let mut writer = self.writer()?;
        let mut buffer = [0; BUFFER_SIZE];
        while let count @ 1.. = source.read(&mut buffer)? {
            job.check()?;
            writer.write(&buffer[..count])?;
        }
        writer.finish()
    }

    pub(crate) fn reader(&self, blob: Blob) -> Verified<Section<'_>> {
        Verified::new(self.unverified_reader(blob), blob)
    }

    pub(crate) fn unverified_reader(&self, blob: Blob) -> Section<'_> {
        let offset = match blob.place {
            Place::Spool(offset) => Some(offset),
            Place::Layer | Place::Unfetched => None,
        };
        Section { file: self.file.get().zip(offset), left: blob.length }
    }
}

pub(crate) struct BlobWriter<'a> {
    out: SparseWriter<'a>,
    start: u64,
    end: MutexGuard<'a, u64>,
    hasher: Sha256,
}

impl BlobWriter<'_> {
    pub(crate) fn write(&mut self, data: &[u8]) -> io::Result<()> {
        // Counted first, so that no later blob has a failed write's bytes in its holes.
        *self.end += data.len() as u64;
        self.hasher.update(data);
        self.out.write(data)
    }

    pub(crate) fn finish(self) -> io::Result<Blob> {
        self.out.finish()?;
        let digest = Some(self.hasher.finalize().into());
        Ok(Blob { place: Place::Spool(self.start), length: *self.end - self.start, digest })
    }
}

/// Writes at the end of a file, and leaves a hole for each block of zeros.
pub(crate) struct SparseWriter<'a> {
    file: &'a File,
    offset: u64,
    ends_in_hole: bool,
}

impl<'a> SparseWriter<'a> {
    pub(crate) fn new(file: &'a File, offset: u64) -> Self {
        Self { file, offset, ends_in_hole: false }
    }

    pub(crate) fn write(&mut self, mut data: &[u8]) -> io::Result<()> {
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

    pub(crate) fn finish(self) -> io::Result<()> {
        if self.ends_in_hole { self.file.set_len(self.offset) } else { Ok(()) }
    }
}

/// A stretch of a spool.
pub(crate) struct Section<'a> {
    file: Option<(&'a File, u64)>,
    left: u64,
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(self.left.try_into().unwrap_or(usize::MAX));
        if wanted == 0 {
            return Ok(0);
        }
        let (file, offset) = self.file.as_mut().ok_or(ErrorKind::UnexpectedEof)?;
        let count = file.read_at(&mut buffer[..wanted], *offset)?;
        *offset += count as u64;
        self.left -= count as u64;
        Ok(count)
    }
}

/// Fails at the end of the content if that is not what the blob describes.
pub(crate) struct Verified<R> {
    source: R,
    expected: Blob,
    length: u64,
    hasher: Sha256,
}

impl<R: Read> Verified<R> {
    pub(crate) fn new(source: R, expected: Blob) -> Self {
        Self { source, expected, length: 0, hasher: Sha256::new() }
    }

    /// The digest of what has been read so far.
    pub(crate) fn digest(&self) -> Digest {
        self.hasher.clone().finalize().into()
    }
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        self.length += count as u64;
        let is_at_end = count == 0 && !buffer.is_empty();
        let is_whole = || {
            self.length == self.expected.length
                && self.expected.digest.is_none_or(|expected| expected == self.digest())
        };
        if self.length > self.expected.length || (is_at_end && !is_whole()) {
            return Err(damaged("the saved content does not match its checksum"));
        }
        Ok(count)
    }
}

pub(crate) fn digest_of(mut content: impl Read, job: &Job) -> io::Result<Digest> {
    let mut hasher = Sha256::new();
    let mut buffer = [0; BUFFER_SIZE];
    while let count @ 1.. = content.read(&mut buffer)? {
        job.check()?;
        hasher.update(&buffer[..count]);
    }
    Ok(hasher.finalize().into())
}
