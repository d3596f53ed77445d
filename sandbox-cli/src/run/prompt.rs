//! Asks the person at the terminal what to do with the work.

use std::io::{self, Write};
use std::path::PathBuf;

use cofferdam::{ApplyOptions, Change, Changes, Error, Result};
use rustix::termios::{QueueSelector, tcflush};

use crate::signals::Signals;
use crate::work::show::{Shown, page};
use crate::work::summary;

pub(super) enum Choice {
    Apply(ApplyOptions),
    /// Some of the changes were chosen, and the rest stay saved.
    ApplyPart(ApplyOptions),
    Later,
    Discard,
}

pub(super) async fn ask(
    changes: &Changes,
    options: &ApplyOptions,
    can_apply: bool,
    signals: &mut Signals,
) -> Result<Choice> {
    let choices = if can_apply {
        "[s]how, [a]pply, [c]hoose files, [l]ater or [d]iscard"
    } else {
        "[s]how, [l]ater or [d]iscard"
    };
    loop {
        match read_answer(choices, signals).await?.as_deref() {
            Some("a" | "apply") if can_apply => return Ok(Choice::Apply(options.clone())),
            Some("c" | "choose") if can_apply => return choose(changes, options, signals).await,
            Some("d" | "discard") => return Ok(Choice::Discard),
            Some("l" | "later") | None => return Ok(Choice::Later),
            Some("s" | "show") => show(changes, options).await?,
            Some(_) => {}
        }
    }
}

/// The commits follow the files, if they touch any that those do not.
async fn show(changes: &Changes, options: &ApplyOptions) -> Result<()> {
    page(changes, options, Shown::Files, io::stderr).await?;
    if changes.refs().iter().any(|changed| !changed.paths_beyond(changes.all()).is_empty()) {
        page(changes, options, Shown::Commits, io::stderr).await?;
    }
    Ok(())
}

async fn choose(
    changes: &Changes,
    options: &ApplyOptions,
    signals: &mut Signals,
) -> Result<Choice> {
    let offered: Vec<&Change> =
        changes.all().iter().filter(|change| options.selects(change)).collect();
    let lines = summary::lines(&offered);
    let mut chosen: Vec<PathBuf> = Vec::new();
    'lines: for line in &lines {
        let is_repository = line.path.ends_with(".git");
        loop {
            match read_answer(&format!("{}: [y]es, [n]o, [s]how or [q]uit", line.text), signals)
                .await?
                .as_deref()
            {
                Some("y" | "yes") => break chosen.push(line.path.clone()),
                Some("n" | "no") => break,
                Some("q" | "quit") => break 'lines,
                Some("s" | "show") if is_repository => {
                    page(changes, options, Shown::Commits, io::stderr).await?
                }
                Some("s" | "show") => {
                    let only = options.clone().only([&line.path]).include_commits(false);
                    page(changes, &only, Shown::Files, io::stderr).await?;
                }
                Some(_) => {}
                None => return Ok(Choice::Later),
            }
        }
    }
    let includes_commits = chosen.iter().any(|path| path.ends_with(".git"));
    Ok(match chosen.len() {
        0 => Choice::Later,
        all if all == lines.len() => Choice::Apply(options.clone()),
        _ => Choice::ApplyPart(options.clone().only(chosen).include_commits(includes_commits)),
    })
}

/// Returns `None` at the end of the input, or at a signal.
async fn read_answer(question: &str, signals: &mut Signals) -> Result<Option<String>> {
    // A program can make a terminal answer a query, and that answer must not become ours. If the
    // terminal has been closed, these fail, and so does the reading.
    tcflush(rustix::stdio::stdin(), QueueSelector::IFlush).ok();
    write!(io::stderr(), "cofferdam: {question}? ").ok();
    let reading = tokio::task::spawn_blocking(|| io::stdin().lines().next());
    let answer = tokio::select! {
        line = reading => line.map_err(Error::other)?.and_then(io::Result::ok),
        _ = signals.interruption() => None,
    };
    if answer.is_none() {
        writeln!(io::stderr()).ok();
    }
    Ok(answer.map(|answer| answer.trim().to_lowercase()))
}
