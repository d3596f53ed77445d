//! One D-Bus method call to a peer. A D-Bus library would outweigh the rest of this crate.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

const METHOD_CALL: u8 = 1;
const METHOD_RETURN: u8 = 2;
const ERROR: u8 = 3;
const LARGEST_REPLY: usize = 1 << 20;

pub(super) struct Call {
    pub(super) destination: &'static str,
    pub(super) path: &'static str,
    pub(super) interface: &'static str,
    pub(super) member: &'static str,
    pub(super) signature: &'static str,
}

/// Marshals values, little-endian.
#[derive(Default)]
pub(super) struct Writer(Vec<u8>);

impl Writer {
    pub(super) fn align(&mut self, to: usize) -> &mut Self {
        self.0.resize(self.0.len().next_multiple_of(to), 0);
        self
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    pub(super) fn number(&mut self, value: u32) -> &mut Self {
        self.align(4).bytes(&value.to_le_bytes())
    }

    pub(super) fn string(&mut self, text: &str) -> &mut Self {
        self.number(text.len() as u32).bytes(text.as_bytes()).bytes(&[0])
    }

    pub(super) fn signature(&mut self, text: &str) -> &mut Self {
        self.bytes(&[text.len() as u8]).bytes(text.as_bytes()).bytes(&[0])
    }

    pub(super) fn array(
        &mut self,
        alignment: usize,
        elements: impl FnOnce(&mut Self),
    ) -> &mut Self {
        let length_at = self.number(0).0.len() - 4;
        let start = self.align(alignment).0.len();
        elements(self);
        let length = (self.0.len() - start) as u32;
        self.0[length_at..length_at + 4].copy_from_slice(&length.to_le_bytes());
        self
    }
}

pub(super) fn call(
    socket: &Path,
    call: &Call,
    body: &Writer,
    patience: Duration,
) -> io::Result<()> {
    let mut peer = BufReader::new(UnixStream::connect(socket)?);
    peer.get_ref().set_read_timeout(Some(patience))?;
    let uid = hex::encode(rustix::process::geteuid().as_raw().to_string());
    // With BEGIN in the same write, systemd has left authentication before our call can arrive.
    peer.get_mut().write_all(format!("\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n").as_bytes())?;
    let mut answer = String::new();
    peer.by_ref().take(512).read_line(&mut answer)?;
    if !answer.starts_with("OK") {
        return Err(io::ErrorKind::PermissionDenied.into());
    }

    let mut message = Writer::default();
    message.bytes(&[b'l', METHOD_CALL, 0, 1]).number(body.0.len() as u32).number(1).array(
        8,
        |fields| {
            for (code, kind, value) in [
                (1, "o", call.path),
                (2, "s", call.interface),
                (3, "s", call.member),
                (6, "s", call.destination),
            ] {
                fields.align(8).bytes(&[code]).signature(kind).string(value);
            }
            fields.align(8).bytes(&[8]).signature("g").signature(call.signature);
        },
    );
    peer.get_mut().write_all(&message.align(8).bytes(&body.0).0)?;
    read_reply(&mut peer)
}

/// Passes over signals. We made one call, so any reply is to that.
fn read_reply(peer: &mut impl Read) -> io::Result<()> {
    loop {
        let mut header = [0; 16];
        peer.read_exact(&mut header)?;
        let number = |at: usize| {
            u32::from_le_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]])
                as usize
        };
        let fields = number(12).next_multiple_of(8);
        let body = number(4);
        if header[0] != b'l' || fields + body > LARGEST_REPLY {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut rest = vec![0; fields + body];
        peer.read_exact(&mut rest)?;
        match header[1] {
            METHOD_RETURN => return Ok(()),
            ERROR => {
                let text = String::from_utf8_lossy(rest.get(fields + 4..).unwrap_or_default());
                return Err(io::Error::other(text.trim_end_matches('\0').to_owned()));
            }
            _ => {}
        }
    }
}
