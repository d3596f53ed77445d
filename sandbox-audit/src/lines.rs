//! Reads a log a line at a time, in bounded memory.

use std::io::{self, BufRead, Read};

use cofferdam_core::AuditRecord;
use encoding_rs::{Encoding, UTF_8};

/// The limit is above the longest command that Linux can run, fully escaped.
pub(crate) const LONGEST_LINE: usize = 24 << 20;

pub(crate) struct Lines<R> {
    log: R,
    buffer: Vec<u8>,
    number: u64,
}

pub(crate) struct Line<'a> {
    pub(crate) number: u64,
    /// The line, without a byte-order mark or the space around it.
    pub(crate) text: &'a [u8],
    pub(crate) is_terminated: bool,
}

impl<R: BufRead> Lines<R> {
    pub(crate) fn new(log: R) -> Self {
        Self { log, buffer: Vec::new(), number: 0 }
    }

    /// The next line that is not blank.
    pub(crate) fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        loop {
            self.buffer.clear();
            self.number += 1;
            match self.log.by_ref().take(LONGEST_LINE as u64).read_until(b'\n', &mut self.buffer)? {
                0 => return Ok(None),
                LONGEST_LINE => return Err(invalid(self.number, "it exceeds 24 MiB")),
                _ if Encoding::for_bom(&self.buffer).is_some_and(|(found, _)| found != UTF_8) => {
                    return Err(invalid(
                        self.number,
                        "it is in UTF-16; convert the log back to UTF-8",
                    ));
                }
                _ if clean(&self.buffer).is_empty() => {}
                _ => {
                    return Ok(Some(Line {
                        number: self.number,
                        text: clean(&self.buffer),
                        is_terminated: self.buffer.ends_with(b"\n"),
                    }));
                }
            }
        }
    }
}

/// The chain of hashes covers the bytes of a line, so a line is trimmed, and never decoded.
pub(crate) fn clean(line: &[u8]) -> &[u8] {
    match Encoding::for_bom(line) {
        Some((found, length)) if found == UTF_8 => line[length..].trim_ascii(),
        _ => line.trim_ascii(),
    }
}

fn invalid(line: u64, cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("line {line} is no audit record: {cause}"))
}

/// The records of a log, unverified. A damaged line is an `InvalidData` error, and reading goes on.
pub fn read(log: impl BufRead) -> impl Iterator<Item = io::Result<AuditRecord>> {
    let mut lines = Some(Lines::new(log));
    std::iter::from_fn(move || match lines.as_mut()?.next() {
        Ok(line) => line.map(|line| match serde_json::from_slice::<AuditRecord>(line.text) {
            Ok(record) if record.v > AuditRecord::VERSION => {
                Err(invalid(line.number, "it needs a newer cofferdam"))
            }
            other => other.map_err(|error| invalid(line.number, error)),
        }),
        Err(error) => {
            lines = None;
            Some(Err(error))
        }
    })
}

/// A log that is still being written. At its end, reading waits for more.
#[derive(Debug)]
pub struct Growing<R>(pub R);

impl<R: Read> Read for Growing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer)? {
                0 if !buffer.is_empty() => std::thread::sleep(std::time::Duration::from_millis(50)),
                count => return Ok(count),
            }
        }
    }
}
