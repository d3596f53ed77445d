//! Shows a patch on a terminal: in colour, through a pager, and with nothing in it that a terminal obeys.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::{Child, Command, Stdio};

use cofferdam::text::printable;
use cofferdam::{ApplyOptions, Changes, Error, Result};

use super::summary;

const BOLD: &str = "\x1b[1m";
const RED: &str = "\x1b[31m";
const GREEN: &str = "\x1b[32m";
const CYAN: &str = "\x1b[36m";
const PLAIN: &str = "\x1b[0m";

/// What a page is of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shown {
    Files,
    Commits,
}

/// `terminal` is where the pager, or else the text itself, goes.
pub(crate) async fn page<T>(
    changes: &Changes,
    options: &ApplyOptions,
    shown: Shown,
    terminal: fn() -> T,
) -> Result<()>
where
    T: Write + Into<Stdio> + Send + 'static,
{
    let mut pager = start_pager(terminal().into());
    let out: Box<dyn Write + Send> = match pager.as_mut().and_then(|pager| pager.stdin.take()) {
        Some(input) => Box::new(input),
        None => Box::new(terminal()),
    };
    let mut out = BufWriter::new(out);
    if options.includes_commits() && shown == Shown::Files {
        for changed in changes.refs() {
            // If the pager has gone already, the patch meets the same error.
            writeln!(out, "{}\n", summary::commits(changed, changes)).ok();
        }
    }
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let painter = Painter { out, has_colour, line: Vec::new(), part: Part::Heading };
    let selected = changes.select(options);
    let written = match shown {
        Shown::Files => selected.write_patch(painter).await,
        Shown::Commits => selected.write_commits(painter).await,
    };
    if let Some(mut pager) = pager {
        let waited = tokio::task::spawn_blocking(move || pager.wait()).await;
        waited.map_err(Error::other)?.map_err(|error| Error::io("wait for", "the pager", error))?;
    }
    match written {
        // The reader has seen enough.
        Err(error) if error.io_kind() == Some(ErrorKind::BrokenPipe) => Ok(()),
        other => other,
    }
}

/// Returns `None` if there is no pager to be had.
fn start_pager(terminal: Stdio) -> Option<Child> {
    let mut pager = match std::env::var_os("PAGER") {
        Some(line) if line.is_empty() => return None,
        Some(line) => {
            let mut shell = Command::new("sh");
            shell.arg("-c").arg(line);
            shell
        }
        None => Command::new("less"),
    };
    if std::env::var_os("LESS").is_none() {
        // Pass colours, and leave at once if it all fits the screen.
        pager.env("LESS", "FRX");
    }
    pager.stdin(Stdio::piped()).stdout(terminal).spawn().ok()
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Heading,
    Hunks,
    Binary,
}

struct Painter<W> {
    out: W,
    has_colour: bool,
    /// The start of a line whose end has not come yet.
    line: Vec<u8>,
    part: Part,
}

impl<W: Write> Painter<W> {
    fn paint_line(&mut self) -> io::Result<()> {
        let line = String::from_utf8_lossy(&self.line);
        let line = line.trim_end_matches('\n');
        // A line of content starts with a mark, so it cannot pass for one of these.
        let part = match self.part {
            _ if line.starts_with("diff --") || line.starts_with("commit ") => Part::Heading,
            Part::Binary => return Ok(()),
            _ if line.starts_with("@@") => Part::Hunks,
            same => same,
        };
        self.part = if line == "GIT binary patch" { Part::Binary } else { part };
        let colour = match (part, line.as_bytes().first()) {
            (Part::Heading, _) => BOLD,
            (_, Some(b'@')) => CYAN,
            (_, Some(b'+')) => GREEN,
            (_, Some(b'-')) => RED,
            _ => "",
        };
        let text = line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
        if self.has_colour && !colour.is_empty() {
            writeln!(self.out, "{colour}{text}{PLAIN}")
        } else {
            writeln!(self.out, "{text}")
        }
    }
}

impl<W: Write> Write for Painter<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        for piece in data.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                self.paint_line()?;
                self.line.clear();
            }
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
