//! Gathers the page that shows a reviewer all steps of some work.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;
use std::sync::Arc;

use cofferdam_audit::HtmlReport;
use cofferdam_runtime::{Changes, Error, Result};
use parking_lot::Mutex;

use crate::blocking::run_blocking;
use crate::{AUDIT_LABELS, SavedWork};

/// How much of one step's patch a page shows, and of all patches. More would not open in a browser.
const LONGEST_PATCH: usize = 256 << 10;
const ALL_PATCHES: usize = 16 << 20;

/// Takes the start of a patch, and then fails, so that the rest is never worked out.
#[derive(Clone)]
struct Start {
    taken: Arc<Mutex<Vec<u8>>>,
    room: usize,
}

impl Write for Start {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let mut taken = self.taken.lock();
        let count = data.len().min(self.room - taken.len());
        taken.extend(&data[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Also returns whether that is all of it.
async fn start_of_patch(changes: &Changes, room: usize) -> Result<(Vec<u8>, bool)> {
    let start = Start { taken: Arc::default(), room };
    let is_whole = match changes.write_patch(start.clone()).await {
        Err(error) if error.io_kind() == Some(io::ErrorKind::WriteZero) => false,
        written => written.map(|()| true)?,
    };
    Ok((std::mem::take(&mut *start.taken.lock()), is_whole))
}

impl SavedWork {
    /// One self-contained page with its steps, and the audit report of its sandboxes if they had a log.
    pub async fn report(&self) -> Result<HtmlReport> {
        let (steps, notes) = self.steps_with_changes().await?;
        let mut sandboxes = vec![self.id().to_owned()];
        sandboxes.extend(steps.iter().filter_map(|(step, _)| Some(step.audit.clone()?.sandbox)));
        let title = format!("Task {}, by agent {}", self.task(), self.agent());
        let mut report = HtmlReport::of_steps(title, notes);
        let mut room = ALL_PATCHES;
        for (step, changes) in steps {
            let (patch, is_whole) = start_of_patch(&changes, room.min(LONGEST_PATCH)).await?;
            room -= patch.len();
            report.add_step(step, &patch, is_whole);
        }
        let [log, key] = AUDIT_LABELS.map(|label| self.label(label).map(String::from));
        let Some(log) = log else { return Ok(report) };
        run_blocking(move || {
            if let Err(error) = add_log(&mut report, (log.as_ref(), key.as_deref()), &sandboxes) {
                report.add_note(error.to_string());
            }
            Ok(report)
        })
        .await
    }
}

fn add_log(
    report: &mut HtmlReport,
    (log, key): (&Path, Option<&str>),
    sandboxes: &[String],
) -> Result<()> {
    let failed = |error| Error::io("read the audit log", log, error);
    let open = || File::open(log).map(BufReader::new).map_err(failed);
    let key = key.map(|key| cofferdam_audit::read_key(key.as_ref())).transpose()?;
    report.set_verification(cofferdam_audit::verify(open()?, key.as_ref()).map_err(failed)?);
    for record in cofferdam_audit::read(open()?) {
        match record {
            Ok(record) if sandboxes.contains(&record.sandbox) => report.add(record),
            Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(failed(error)),
            // The verification names each line that is damaged.
            _ => {}
        }
    }
    Ok(())
}
