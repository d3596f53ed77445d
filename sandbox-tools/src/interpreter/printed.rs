//! What a cell prints, while it runs.

use tokio::sync::mpsc::UnboundedSender;

/// One or more lines from a cell. Only the last of a cell may lack its line end.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Printed {
    /// They come from `sys.stdout`, or from a program that the cell has started.
    Stdout(String),
    /// They come from `sys.stderr`.
    Stderr(String),
}

pub(super) struct Listener {
    sender: UnboundedSender<Printed>,
    /// How much more is passed on. It bounds the memory that a slow receiver takes.
    room: Option<usize>,
    /// The unfinished line of each output.
    unfinished: [Vec<u8>; 2],
}

impl Listener {
    pub(super) fn new(sender: UnboundedSender<Printed>, room: usize) -> Self {
        Self { sender, room: Some(room), unfinished: Default::default() }
    }

    pub(super) fn push(&mut self, is_stderr: bool, data: &[u8]) {
        let Some(room) = self.room else { return };
        self.room = room.checked_sub(data.len());
        if self.room.is_none() {
            self.finish();
            self.send(true, b"[The rest of the output is left out, as it is too long.]\n");
            return;
        }
        let whole = memchr::memrchr(b'\n', data).map_or(0, |at| at + 1);
        if whole > 0 {
            let start = std::mem::take(&mut self.unfinished[usize::from(is_stderr)]);
            self.send(is_stderr, &[&start, &data[..whole]].concat());
        }
        self.unfinished[usize::from(is_stderr)].extend_from_slice(&data[whole..]);
    }

    pub(super) fn finish(&mut self) {
        let [stdout, stderr] = std::mem::take(&mut self.unfinished);
        self.send(false, &stdout);
        self.send(true, &stderr);
    }

    fn send(&self, is_stderr: bool, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let text = String::from_utf8_lossy(bytes).into();
        // A receiver that has gone wants no more.
        self.sender
            .send(if is_stderr { Printed::Stderr(text) } else { Printed::Stdout(text) })
            .ok();
    }
}
