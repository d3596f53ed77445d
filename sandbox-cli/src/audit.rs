//! `cofferdam audit`.

use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use cofferdam::audit::{self, HtmlReport, Verification};
use cofferdam::text::printable;
use cofferdam::{AuditRecord, Error, Result};

use crate::output::{print, say};
use crate::status;

#[derive(Subcommand)]
pub(crate) enum AuditCommand {
    /// Check that no record was edited, removed or moved, and that the log has its end
    #[command(
        after_help = "Exit status: 0 whole; 1 tampered with; 2 intact but torn or unfinished; 125 unreadable."
    )]
    Verify {
        #[command(flatten)]
        log: Log,
        /// Require the log to end in this digest, from an earlier verify
        #[arg(long, value_name = "DIGEST")]
        head: Option<String>,
    },
    /// Print a timeline
    Show(Show),
    /// Print a self-contained HTML page
    Report {
        #[command(flatten)]
        log: Log,
        /// Write it to this file instead
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(Args)]
pub(crate) struct Log {
    file: PathBuf,
    /// The file that holds the log's key
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Show {
    file: PathBuf,
    /// Only the sandbox whose id starts with this
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
    /// Only this agent
    #[arg(long)]
    agent: Option<String>,
    /// Only this task
    #[arg(long)]
    task: Option<String>,
    /// Only events that start with this, such as exec, approval or file
    #[arg(long)]
    event: Option<String>,
    /// Only this result
    #[arg(long, ignore_case = true, value_parser = ["started", "success", "failure", "denied", "timeout"])]
    result: Option<String>,
    /// Only from this time in UTC, such as 2026-05-01T14:00
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Keep running, and print each new record
    #[arg(short, long)]
    follow: bool,
}

fn open(file: &Path) -> Result<BufReader<File>> {
    File::open(file)
        .map(|log| BufReader::with_capacity(128 << 10, log))
        .map_err(|error| Error::io("read", file, error))
}

/// A damaged line gets a warning. A file with nothing else is an error.
pub(crate) fn each_record(
    file: &Path,
    mut take: impl FnMut(AuditRecord) -> Result<()>,
) -> Result<()> {
    let mut records = 0u64;
    let mut damaged = 0u64;
    let mut first_damage = None;
    for record in audit::read(open(file)?) {
        match record {
            Ok(record) => records += take(record).map(|()| 1)?,
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                damaged += 1;
                first_damage = first_damage.or(Some(error));
            }
            Err(error) => return Err(Error::io("read", file, error)),
        }
    }
    match first_damage {
        Some(error) if records == 0 => return Err(Error::io("read", file, error)),
        Some(error) => {
            say(format_args!("lines passed over: {damaged}; {}", printable(error.to_string())))
        }
        None => {}
    }
    Ok(())
}

impl Log {
    fn verify(&self) -> Result<Verification> {
        let key = self.key.as_deref().map(audit::read_key).transpose()?;
        audit::verify(open(&self.file)?, key.as_ref())
            .map_err(|error| Error::io("verify", &self.file, error))
    }
}

impl Show {
    fn wants(&self, record: &AuditRecord) -> bool {
        self.sandbox.as_ref().is_none_or(|id| record.sandbox.starts_with(id))
            && self.agent.as_ref().is_none_or(|agent| *agent == record.agent)
            && self.task.as_ref().is_none_or(|task| *task == record.task_id)
            && self.event.as_ref().is_none_or(|event| record.event.starts_with(event))
            && self
                .result
                .as_ref()
                .is_none_or(|result| result.eq_ignore_ascii_case(&record.result.to_string()))
            && self.since.as_ref().is_none_or(|since| {
                *record.timestamp >= *since.replace(' ', "T").trim_end_matches('Z')
            })
    }

    fn run(&self) -> Result<()> {
        let shape = "0000-00-00T00:00:00.000000".bytes();
        let fits = |(given, wanted): (u8, u8)| {
            if wanted == b'0' { given.is_ascii_digit() } else { given == wanted || given == b' ' }
        };
        if self.since.as_ref().is_some_and(|since| {
            since.len() < 10 || !since.trim_end_matches('Z').bytes().zip(shape).all(fits)
        }) {
            return Err(Error::invalid(
                "time",
                "write it in UTC, as in 2026-05-01 or 2026-05-01T14:00",
            ));
        }
        let show = |record: AuditRecord| {
            if self.wants(&record) { print(audit::describe(&record) + "\n") } else { Ok(()) }
        };
        if !self.follow {
            return each_record(&self.file, show);
        }
        for record in audit::read(BufReader::new(audit::Growing(open(&self.file)?))) {
            match record {
                Ok(record) => show(record)?,
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    say(printable(error.to_string()))
                }
                Err(error) => return Err(Error::io("read", &self.file, error)),
            }
        }
        Ok(())
    }
}

pub(crate) fn run(command: &AuditCommand) -> Result<u8> {
    match command {
        AuditCommand::Verify { log, head } => return conclude(&log.verify()?, head.as_deref()),
        AuditCommand::Show(show) => show.run()?,
        AuditCommand::Report { log, output } => {
            let mut report = HtmlReport::new(log.verify()?);
            each_record(&log.file, |record| {
                report.add(record);
                Ok(())
            })?;
            match output {
                Some(file) if file.canonicalize().ok() == log.file.canonicalize().ok() => {
                    return Err(Error::invalid("usage", "the report would overwrite the log"));
                }
                Some(file) => std::fs::write(file, report.to_string())
                    .map_err(|error| Error::io("write", file, error))?,
                None => print(report)?,
            }
        }
    }
    Ok(0)
}

fn conclude(found: &Verification, head: Option<&str>) -> Result<u8> {
    for finding in &found.findings {
        print(format_args!("{finding}\n"))?;
    }
    let (verdict, status) = if !found.is_intact() {
        ("tampered with", status::REJECTED)
    } else if head.is_some_and(|head| !head.eq_ignore_ascii_case(&found.head)) {
        ("not the expected end", status::REJECTED)
    } else if !found.findings.is_empty() {
        ("incomplete", status::INCOMPLETE)
    } else {
        ("ok", 0)
    };
    print(format_args!("{verdict}: {} records, head {}\n", found.records, printable(&found.head)))
        .map(|()| status)
}
