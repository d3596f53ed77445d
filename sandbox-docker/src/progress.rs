//! What a creation that takes a while is busy with.

use std::fmt;

use bytes::Bytes;
use cofferdam_core::ByteSize;
use cofferdam_core::text::printable;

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
    /// The guest is being added to the image, which happens once.
    Preparing,
    /// The set-up script has printed this.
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
