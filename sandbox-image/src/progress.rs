//! When to pull an image, and what a creation that takes a while is busy with.

use std::fmt;
use std::sync::Arc;

use cofferdam_runtime::text::printable;
use cofferdam_runtime::{ByteSize, Bytes};

/// When to pull the image.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pull {
    /// If the engine or the store does not have it.
    #[default]
    Missing,
    /// The image is pulled for every sandbox.
    Always,
    /// The image is never pulled.
    Never,
}

/// A step of a creation. It displays as one line that is safe for a terminal.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// The image is being pulled.
    #[non_exhaustive]
    Pulling {
        /// How much has arrived.
        done: ByteSize,
        /// How much is known to be coming.
        total: ByteSize,
    },
    /// The image is being unpacked or given the guest, which happens once.
    Preparing,
    /// A build has come to this instruction of its Dockerfile.
    #[non_exhaustive]
    Building {
        /// The number of its line.
        line: usize,
        /// Its first line.
        text: String,
        /// Whether its result is taken from an earlier build.
        is_cached: bool,
    },
    /// The set-up script, or a step of a build, has printed this.
    SettingUp(Bytes),
    /// The workspace is being copied in.
    #[non_exhaustive]
    Copying {
        /// How many files have gone.
        files: u64,
        /// The size of those files.
        size: ByteSize,
    },
}

impl fmt::Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let megabytes = |size: &ByteSize| size.as_u64() >> 20;
        match self {
            Self::Pulling { done, total } => write!(
                formatter,
                "pulling the image: {} of {} MiB",
                megabytes(done),
                megabytes(total)
            ),
            Self::Preparing => formatter.write_str("preparing the image, this once"),
            Self::Building { line, text, is_cached } => {
                let remark = if *is_cached { " (cached)" } else { "" };
                write!(formatter, "line {line}{remark}: {}", printable(text))
            }
            Self::SettingUp(output) => {
                let output = String::from_utf8_lossy(output);
                write!(
                    formatter,
                    "setting up: {}",
                    printable(output.trim_end().rsplit(['\n', '\r']).next().unwrap_or_default())
                )
            }
            Self::Copying { files, size } => {
                write!(formatter, "copying the workspace: {files} files, {} MiB", megabytes(size))
            }
        }
    }
}

type Callback = dyn Fn(&Progress) + Send + Sync;

/// Whoever is told of progress, if anybody is.
#[derive(Clone, Default)]
pub struct Observer(Option<Arc<Callback>>);

impl Observer {
    /// An observer that calls this.
    pub fn new(callback: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(callback)))
    }

    /// Tells of a step.
    pub fn report(&self, progress: Progress) {
        if let Some(callback) = &self.0 {
            callback(&progress);
        }
    }

    /// Tells how many bytes of an image have arrived.
    pub fn pulling(&self, done: u64, total: u64) {
        self.report(Progress::Pulling {
            done: ByteSize::bytes(done),
            total: ByteSize::bytes(total),
        });
    }

    /// Tells of an instruction of a Dockerfile.
    pub fn building(&self, line: usize, text: &str, is_cached: bool) {
        self.report(Progress::Building { line, text: text.into(), is_cached });
    }

    /// Tells how much of the workspace has been copied in.
    pub fn copying(&self, files: u64, bytes: u64) {
        self.report(Progress::Copying { files, size: ByteSize::bytes(bytes) });
    }
}

cofferdam_runtime::debug_shows!(Observer);
