//! A file of chained records, which many sandboxes and processes can share.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_core::{AuditRecord, AuditSink, BoxError, Error, Result, SecretString, async_trait};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::runtime::Handle;

use crate::chain::{Chain, unseal};
use crate::lines::{LONGEST_LINE, clean};

/// How long to wait before trying again for a lock that another process holds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Appends one JSON object a line, each with a hash that covers all before it.
///
/// A record is in the operating system's hands before its action starts, so it survives a crash of
/// this process. It is on disk when its sandbox has been destroyed.
pub struct JsonlSink {
    path: PathBuf,
    chain: Chain,
    state: Mutex<(File, Tail)>,
}

/// The end of the file, when it had this length.
#[derive(Default)]
struct Tail {
    length: u64,
    seq: u64,
    digest: String,
    /// Lines after the last record, which a crash cut short.
    torn: u64,
    lacks_newline: bool,
}

impl JsonlSink {
    /// Opens or creates a log. Its chain shows damage and careless edits.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::with_chain(path.as_ref(), Chain::default())
    }

    /// Opens or creates a log whose chain nobody can recompute without the key.
    pub fn open_keyed(path: impl AsRef<Path>, key: impl Into<SecretString>) -> Result<Self> {
        let key = key.into();
        if cofferdam_core::ExposeSecret::expose_secret(&key).len() < 16 {
            return Err(Error::invalid("audit key", "it must have at least 16 bytes"));
        }
        Self::with_chain(path.as_ref(), Chain::new(Some(&key)))
    }

    fn with_chain(path: &Path, chain: Chain) -> Result<Self> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let open = || {
            let sink = Self {
                path: path.into(),
                chain,
                state: Mutex::new((
                    options.read(true).append(true).create(true).open(path)?,
                    Tail::default(),
                )),
            };
            // If another process is writing, the first record checks the file instead.
            sink.try_locked(|_, _| Ok(())).map(|_| sink)
        };
        open().map_err(|error: io::Error| Error::io("open the audit log", path, error))
    }

    /// Returns false, and does nothing, if another process has the file locked.
    fn try_locked(
        &self,
        work: impl FnOnce(&mut File, &mut Tail) -> io::Result<()>,
    ) -> io::Result<bool> {
        let (file, tail) = &mut *self.state.lock();
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let result = file.seek(SeekFrom::End(0)).and_then(|length| {
            if length != tail.length {
                *tail = self.read_tail(file, length)?;
            }
            work(file, tail)
        });
        file.unlock().and(result).map(|()| true)
    }

    fn read_tail(&self, file: &mut File, length: u64) -> io::Result<Tail> {
        #[derive(Deserialize)]
        struct Numbered {
            seq: u64,
        }
        for window in [8 << 10, 1 << 20, 2 * LONGEST_LINE as u64] {
            let start = length.saturating_sub(window);
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(start))
                .and_then(|_| file.take(window).read_to_end(&mut bytes))?;
            let mut tail = Tail {
                length,
                lacks_newline: !bytes.is_empty() && !bytes.ends_with(b"\n"),
                ..Tail::default()
            };
            for line in
                bytes.rsplit(|&byte| byte == b'\n').map(clean).filter(|line| !line.is_empty())
            {
                match unseal(line).zip(serde_json::from_slice::<Numbered>(line).ok()) {
                    Some((sealed, _)) if sealed.is_keyed != self.chain.is_keyed() => {
                        return Err(io::Error::other(if sealed.is_keyed {
                            "it is keyed; give its key"
                        } else {
                            "it is not keyed; start a new log"
                        }));
                    }
                    Some((sealed, Numbered { seq })) => {
                        return Ok(Tail { seq, digest: sealed.digest.into(), ..tail });
                    }
                    None => tail.torn += 1,
                }
            }
            if start == 0 {
                let opening = b"{\"v\":";
                let is_ours =
                    clean(&bytes).iter().zip(opening).all(|(found, expected)| found == expected);
                return if is_ours {
                    Ok(tail)
                } else {
                    Err(io::Error::other("it is not an audit log; name another file"))
                };
            }
        }
        Err(io::Error::other("it does not end in audit records; name another file"))
    }
}

#[async_trait]
impl AuditSink for JsonlSink {
    fn files(&self) -> Vec<PathBuf> {
        vec![self.path.clone()]
    }

    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        let mut record = record.clone();
        let mut append = |file: &mut File, tail: &mut Tail| {
            record.seq = tail.seq.saturating_add(1);
            if tail.torn > 0 {
                record.details.insert("torn".into(), tail.torn.into());
            }
            let mut line = serde_json::to_vec(&record)?;
            line.pop();
            let digest = self.chain.seal(&tail.digest, &mut line);
            line.splice(..0, tail.lacks_newline.then_some(b'\n'));
            if line.len() >= LONGEST_LINE {
                return Err(io::Error::other("the record exceeds 24 MiB"));
            }
            file.write_all(&line)?;
            *tail = Tail {
                length: tail.length + line.len() as u64,
                seq: record.seq,
                digest,
                ..Tail::default()
            };
            Ok(())
        };
        let mut pause = SHORTEST_PAUSE;
        while !self
            .try_locked(&mut append)
            .map_err(|error| Error::io("append to", &self.path, error))?
        {
            // Only this record waits, and the runtime's thread stays free for all else.
            match Handle::try_current() {
                Ok(_) => tokio::time::sleep(pause).await,
                Err(_) => std::thread::sleep(pause),
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        Ok(())
    }

    async fn flush(&self) -> Result<(), BoxError> {
        let file = self.state.lock().0.try_clone()?;
        let synced = match Handle::try_current() {
            Ok(runtime) => runtime.spawn_blocking(move || file.sync_data()).await?,
            Err(_) => file.sync_data(),
        };
        Ok(synced.map_err(|error| Error::io("save", &self.path, error))?)
    }
}

cofferdam_core::debug_shows!(JsonlSink, path);
