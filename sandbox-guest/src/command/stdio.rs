//! A command's pipes or terminal.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use cofferdam_wire::{Event, Lane, MAX_DATA, TerminalSize, Window};
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags, fcntl_setfl};
use rustix::io::{self, Errno, read, write};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcgetpgrp, tcsetwinsize};

use crate::channel::Outbox;
use crate::error::{Result, bad_frame};

/// What a pipe holds by default. One that is this full has a writer that deserves a larger one.
const FULL_PIPE: usize = 64 << 10;
const END_OF_TRANSMISSION: u8 = 4;

/// Our ends.
#[derive(Default)]
pub(crate) struct Stdio {
    input: Option<OwnedFd>,
    /// Frames for the command, and how much of the first one it has taken.
    queue: (VecDeque<Vec<u8>>, usize),
    input_ended: bool,
    input_window: Window,
    outputs: Vec<Output>,
    output_window: Window,
    is_terminal: bool,
    /// Nobody listens any more. We read on, so that a background process gets no SIGPIPE.
    discarding: bool,
    pub(super) last_output: Option<Instant>,
    pub(super) input_inode: u64,
    pub(crate) output_inode: u64,
}

struct Output {
    pipe: OwnedFd,
    lane: Lane,
    enlarged: bool,
}

/// Returns our ends, and the command's standard input, output and error.
pub(super) fn open(
    terminal: Option<TerminalSize>,
    has_input: bool,
) -> io::Result<(Stdio, [OwnedFd; 3])> {
    let (input, outputs, inside) = if let Some(size) = terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        tcsetwinsize(&master, winsize(size))?;
        let slave = crate::sys::exempt::terminal_peer(&master, flags)?;
        let copy = |descriptor| io::fcntl_dupfd_cloexec(descriptor, 3);
        (
            Some(copy(&master)?),
            vec![(copy(&master)?, Lane::Content)],
            [copy(&slave)?, copy(&slave)?, copy(&slave)?],
        )
    } else {
        let (stdin, input) = if has_input {
            pipe_with(PipeFlags::CLOEXEC).map(|(stdin, input)| (stdin, Some(input)))?
        } else {
            (rustix::fs::open(c"/dev/null", OFlags::CLOEXEC, Mode::empty())?, None)
        };
        let (out, stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (err, stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        (input, vec![(out, Lane::Content), (err, Lane::Stderr)], [stdin, stdout, stderr])
    };
    for ours in input.iter().chain(outputs.iter().map(|(pipe, _)| pipe)) {
        fcntl_setfl(ours, OFlags::NONBLOCK)?;
    }
    let outputs = outputs.into_iter().map(|(pipe, lane)| Output { pipe, lane, enlarged: false });
    let mut stdio = Stdio {
        input,

        outputs: outputs.collect(),
        is_terminal: terminal.is_some(),
        input_inode: rustix::fs::fstat(&inside[0])?.st_ino,
        output_inode: rustix::fs::fstat(&inside[1])?.st_ino,
        ..Stdio::default()
    };
    if !has_input {
        stdio.end_input();
    }
    Ok((stdio, inside))
}

fn winsize(size: TerminalSize) -> Winsize {
    Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 }
}

impl Stdio {
    pub(crate) fn resize(&self, size: TerminalSize) {
        // The call fails on a pipe, where there is nothing to resize.
        self.outputs.first().map(|output| tcsetwinsize(&output.pipe, winsize(size)));
    }

    /// The process group that has the terminal, if there is one.
    pub(super) fn foreground_group(&self) -> Option<i32> {
        Some(tcgetpgrp(&self.outputs.first()?.pipe).ok()?.as_raw_pid())
    }

    pub(crate) fn queue_input(&mut self, data: &[u8]) -> Result<()> {
        self.input_window.spend(data.len()).map_err(bad_frame)?;
        self.queue.0.push_back(data.into());
        Ok(())
    }

    pub(crate) fn end_input(&mut self) {
        if !std::mem::replace(&mut self.input_ended, true) && self.is_terminal {
            // A terminal cannot be half closed. Twice, in case a line is unfinished.
            self.queue.0.push_back(vec![END_OF_TRANSMISSION; 2]);
        }
    }

    pub(crate) fn refund(&mut self, credit: u32) -> Result<()> {
        self.output_window.refund(credit).map_err(bad_frame)
    }

    pub(super) fn discard(&mut self) {
        self.discarding = true;
        self.input = None;
        self.queue = Default::default();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.outputs.is_empty()
    }

    pub(super) fn can_send(&self, outbox: &Outbox) -> bool {
        self.discarding || (self.output_window.is_open() && outbox.has_room())
    }

    /// The descriptors on which [`pump`](Self::pump) could make progress.
    pub(crate) fn waits_on(
        &self,
        outbox: &Outbox,
    ) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let input = self.input.iter().filter(|_| !self.queue.0.is_empty());
        let can_send = self.can_send(outbox);
        let outputs = self.outputs.iter().filter(move |_| can_send);
        (input.map(|input| (input.as_fd(), PollFlags::OUT)))
            .chain(outputs.map(|output| (output.pipe.as_fd(), PollFlags::IN)))
    }

    /// Moves what can be moved without blocking. Returns how many bytes of output there were, or
    /// nothing if there was no room to look at every pipe.
    pub(crate) fn pump(
        &mut self,
        stream: u32,
        outbox: &mut Outbox,
        buffer: &mut [u8],
    ) -> Option<usize> {
        self.feed(stream, outbox);
        let mut total = 0;
        for _ in 0..self.outputs.len() {
            if !self.can_send(outbox) {
                return None;
            }
            // The pipes are read in turns, so that a flood on one cannot starve the other.
            let mut output = self.outputs.remove(0);
            match read(&output.pipe, &mut *buffer) {
                Err(Errno::AGAIN) => {}
                Ok(0) | Err(_) => continue,
                Ok(count) => {
                    total += count;
                    self.last_output = Some(Instant::now());
                    if count >= FULL_PIPE && !std::mem::replace(&mut output.enlarged, true) {
                        // With a smaller pipe, output is only slower.
                        fcntl_setpipe_size(&output.pipe, 4 * MAX_DATA).ok();
                    }
                    if !self.discarding && self.output_window.spend(count).is_ok() {
                        outbox.data(stream, output.lane, &buffer[..count]);
                    }
                }
            }
            self.outputs.push(output);
        }
        Some(total)
    }

    pub(crate) fn feed(&mut self, stream: u32, outbox: &mut Outbox) {
        let (frames, taken) = &mut self.queue;
        while let Some(frame) = frames.front() {
            match self.input.as_ref().map(|input| write(input, &frame[*taken..])) {
                Some(Err(Errno::AGAIN)) => return,
                Some(Ok(count)) if *taken + count < frame.len() => {
                    *taken += count;
                    continue;
                }
                Some(Ok(_)) => {}
                // The command has closed its input. The rest is dropped, as a shell's pipe would.
                Some(Err(_)) | None => self.input = None,
            }
            if let Some(credit) =
                self.input_window.consume(frame.len()).filter(|_| !self.input_ended)
            {
                outbox.event(stream, &Event::Credit(credit));
            }
            frames.pop_front();
            *taken = 0;
        }
        if self.input_ended {
            self.input = None;
        }
    }
}
