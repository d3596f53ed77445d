//! The guest's end of the byte stream.

use crate::sys::{process, signals};
use rustix::fs::Mode;
use std::fs::File;
use std::io::{IoSlice, Read};
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cofferdam_wire::namespaces::MAX_PLAN;
use cofferdam_wire::pod::OutputCipher;
use cofferdam_wire::{
    CONTROL, Event, Failure, Fault, Lane, MAX_DATA, VERSION, data_header, decode, encode_message,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, write, writev};

use crate::error::{Context, Result, bad_frame, failure};

/// From this size, writing a frame by itself costs less than copying it.
const SMALLEST_UNBUFFERED_FRAME: usize = 16 << 10;

static HAS_OWN_OUTPUT: AtomicBool = AtomicBool::new(false);
static OUTPUT_CIPHER: Mutex<Option<OutputCipher>> = Mutex::new(None);
static IS_OPEN: AtomicBool = AtomicBool::new(true);

/// The channel arrives as standard input, which carries both directions if it is a socket of ours.
pub(crate) fn descriptor() -> BorrowedFd<'static> {
    rustix::stdio::stdin()
}

pub(crate) fn output() -> BorrowedFd<'static> {
    if HAS_OWN_OUTPUT.load(Relaxed) { rustix::stdio::stdout() } else { descriptor() }
}

pub(crate) fn write_to_standard_output() {
    HAS_OWN_OUTPUT.store(true, Relaxed);
}

pub(crate) fn wait_for_input(silence_timeout: Duration) -> Result<()> {
    match poll(
        &mut [PollFd::from_borrowed_fd(descriptor(), PollFlags::IN)],
        silence_timeout.try_into().ok().as_ref(),
    ) {
        Ok(0) => Err(Errno::TIMEDOUT).cannot("hear from the host"),
        other => other.map(drop).bare(),
    }
}

/// Says whether anybody reads frames. While nobody does, a failure goes to standard error as text.
pub(crate) fn set_open(is_open: bool) {
    IS_OPEN.store(is_open, Relaxed);
}

/// Reads a key, and encrypts all output with it.
pub(crate) fn encrypt_output() -> Result<()> {
    let mut key = [0; 32];
    input()?.read_exact(&mut key).cannot("read the key")?;
    if let Ok(mut cipher) = OUTPUT_CIPHER.lock() {
        *cipher = Some(OutputCipher::new(key));
    }
    Ok(())
}

fn input() -> Result<File> {
    descriptor().try_clone_to_owned().map(File::from).bare()
}

/// A supervisor's first step. It sheds what it has inherited, greets the host, and reads its plan.
pub(crate) fn greet<T: cofferdam_wire::DeserializeOwned>() -> Result<T> {
    process::close_inherited().cannot("close inherited descriptors (Linux 5.14 is needed)")?;
    signals::reset_and_block();
    rustix::process::umask(Mode::WGRP | Mode::WOTH);
    send_now(&Event::Hello(VERSION))?;
    decode(&read_part()?).map_err(bad_frame)
}

/// Reads what precedes the frames, after its length.
pub(crate) fn read_part() -> Result<Vec<u8>> {
    let mut channel = input()?;
    let mut length = [0; 4];
    channel.read_exact(&mut length).cannot("read the plan")?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_PLAN {
        return Err(failure(Fault::Other, format!("a plan of {length} bytes is too large")));
    }
    let mut bytes = vec![0; length];
    channel.read_exact(&mut bytes).cannot("read the plan").map(|()| bytes)
}

/// Frames that wait to be written.
#[derive(Default)]
pub(crate) struct Outbox {
    bytes: Vec<u8>,
    sent: usize,
    veiled: usize,
}

impl Outbox {
    pub(crate) fn event(&mut self, stream: u32, event: &Event) {
        // Only the size limit can fail, and events hold at most one path.
        encode_message(&mut self.bytes, stream, event).ok();
    }

    pub(crate) fn data(&mut self, stream: u32, lane: Lane, data: &[u8]) {
        // Callers read into buffers of at most MAX_DATA bytes.
        let Ok(header) = data_header(stream, lane, data.len()) else { return };
        let parts = [&header[..], data];
        let is_plain = || OUTPUT_CIPHER.lock().is_ok_and(|cipher| cipher.is_none());
        // A failure shows again when the rest is flushed.
        let mut written =
            if data.len() >= SMALLEST_UNBUFFERED_FRAME && self.is_empty() && is_plain() {
                writev(output(), &parts.map(IoSlice::new)).unwrap_or(0)
            } else {
                0
            };
        for part in parts {
            let (gone, rest) = part.split_at(written.min(part.len()));
            written -= gone.len();
            self.bytes.extend_from_slice(rest);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Whether to produce more bulk data. Bounds our memory, however many streams are open.
    pub(crate) fn has_room(&self) -> bool {
        self.bytes.len() < MAX_DATA
    }

    /// Writes as much as the channel takes without blocking.
    pub(crate) fn flush(&mut self) -> Result<()> {
        if let Ok(Some(cipher)) = OUTPUT_CIPHER.lock().as_deref_mut() {
            cipher.apply(&mut self.bytes[self.veiled..]);
            self.veiled = self.bytes.len();
        }
        while self.sent < self.bytes.len() {
            match write(output(), &self.bytes[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error).cannot("write to the host"),
            }
        }
        self.bytes.clear();
        self.sent = 0;
        self.veiled = 0;
        Ok(())
    }

    pub(crate) fn flush_all(&mut self) -> Result<()> {
        self.flush()?;
        while !self.is_empty() {
            poll(&mut [PollFd::from_borrowed_fd(output(), PollFlags::OUT)], None).bare()?;
            self.flush()?;
        }
        Ok(())
    }
}

pub(crate) fn send_now(event: &Event) -> Result<()> {
    let mut outbox = Outbox::default();
    outbox.event(CONTROL, event);
    outbox.flush_all()
}

pub(crate) fn report_fatal(failure: Failure) {
    if !IS_OPEN.load(Relaxed) {
        // This is the last way to report anything.
        write(rustix::stdio::stderr(), format!("{}\n", failure.message).as_bytes()).ok();
        return;
    }
    // If the host is gone, nobody is left to tell.
    send_now(&Event::Failed(failure)).ok();
}
