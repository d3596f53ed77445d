//! `cofferdam logs`.

use std::io::{IsTerminal, Write};

use anstyle_parse::{Parser, Perform};
use cofferdam::remote::BackgroundProcess;
use cofferdam::text::printable;
use cofferdam::{Error, Result};

use super::stopped_error;
use crate::output::{print, say};

pub(crate) async fn logs(name: &str, id: Option<u64>) -> Result<u8> {
    let named = super::open(name)?;
    if !named.is_running() {
        // The output went with the processes, but the supervisor may have said why it stopped.
        let file = named.log_file();
        let messages = std::fs::read(&file).map_err(|error| Error::io("read", file, error))?;
        show(&messages)?;
        say(stopped_error(name));
        return Ok(0);
    }
    let sandbox = named.connect().await?;
    if let Some(id) = id {
        return show(&sandbox.recent_output(id).await?).map(|()| 0);
    }
    let processes = sandbox.background_processes().await?;
    if processes.is_empty() {
        say(format_args!("{name} has no sessions or background processes"));
    }
    for process in processes {
        say(heading(&process));
        show(&sandbox.recent_output(process.id).await?)?;
    }
    Ok(0)
}

fn heading(process: &BackgroundProcess) -> String {
    let state = match &process.exit {
        Some(exit) => exit.to_string(),
        None if process.is_running => "running".into(),
        None => "ended".into(),
    };
    format!("process {} ({state}): {}", process.id, printable(&process.command))
}

/// A terminal gets only the text, because old output was written for another screen.
fn show(output: &[u8]) -> Result<()> {
    if !std::io::stdout().is_terminal() {
        let mut stdout = std::io::stdout();
        let written = stdout.write_all(output).and_then(|()| stdout.flush());
        return written.map_err(|error| Error::io("write to", "standard output", error));
    }
    let mut parser: Parser = Parser::default();
    let mut text = Text::default();
    for byte in output {
        parser.advance(&mut text, *byte);
    }
    print(text.0.lines().map(|line| printable(line) + "\n").collect::<String>())
}

#[derive(Default)]
struct Text(String);

impl Perform for Text {
    fn print(&mut self, letter: char) {
        self.0.push(letter);
    }

    fn execute(&mut self, control: u8) {
        match control {
            b'\n' => self.0.push('\n'),
            b'\t' => self.0.push_str("    "),
            _ => {}
        }
    }
}
