//! A record in words.

use cofferdam_core::text::printable;
use cofferdam_core::{AuditRecord, ByteSize, Outcome};
use serde_json::Value;

pub(crate) fn detail(record: &AuditRecord, key: &str) -> Option<String> {
    record
        .details
        .get(key)
        .map(|value| value.as_str().map_or_else(|| value.to_string(), Into::into))
}

pub(crate) fn subject(record: &AuditRecord) -> String {
    let method = detail(record, "method").map(|method| method + " ").unwrap_or_default();
    method + record.command.as_deref().or(record.resource.as_deref()).unwrap_or_default()
}

pub(crate) fn usage(record: &AuditRecord) -> Option<String> {
    let number = |key| record.details.get("usage")?.get(key).and_then(Value::as_u64);
    let memory = ByteSize::bytes(number("peak_memory")?);
    let written = ByteSize::bytes(number("written")?);
    Some(format!(
        "{} ms, {} ms CPU, {memory} memory, {written} written",
        number("duration_ms")?,
        number("cpu_ms")?
    ))
}

/// All that a record says beyond its event, result and subject.
pub(crate) fn remarks(record: &AuditRecord) -> String {
    let is_start = record.event == "sandbox" && record.result == Outcome::Started;
    let rule = record.rule.as_ref().filter(|_| {
        record.result != Outcome::Started || record.approver.is_some() || record.event == "approval"
    });
    let named =
        |key| detail(record, key).map(|value| format!("{} {value}", str::replace(key, '_', " ")));
    let remarks = [
        is_start.then(|| format!("agent {}, task {}", record.agent, record.task_id)),
        rule.map(|rule| format!("rule {rule}")),
        record.approver.as_ref().map(|by| format!("by {by}")),
    ]
    .into_iter()
    .chain(["backend", "policy", "scope", "exit_code", "signal", "limit"].map(named))
    .chain(
        [
            "operation",
            "package",
            "status",
            "address",
            "sent",
            "received",
            "duration_ms",
            "expires",
            "at_provider",
        ]
        .map(named),
    )
    .chain(["kind", "withheld", "reason", "error"].map(|key| detail(record, key)))
    .chain([usage(record)]);
    remarks.flatten().collect::<Vec<_>>().join("; ")
}

/// One line of a timeline, safe to print on a terminal.
pub fn describe(record: &AuditRecord) -> String {
    let remarks = Some(remarks(record))
        .filter(|remarks| !remarks.is_empty())
        .map(|remarks| format!("  ({remarks})"));
    let AuditRecord { timestamp, sandbox, event, result, .. } = record;
    printable(
        format!(
            "{timestamp} {sandbox:.8} {event:<11} {result:<7} {}{}",
            subject(record),
            remarks.unwrap_or_default()
        )
        .trim_end(),
    )
}
