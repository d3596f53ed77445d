//! Records as OpenTelemetry's logs, in the JSON form of its protocol.

use std::time::UNIX_EPOCH;

use cofferdam_core::{AuditRecord, Outcome};
use serde_json::{Value, json};

/// Where a receiver takes logs.
pub(crate) const PATH: &str = "/v1/logs";

const INFO: (u8, &str) = (9, "INFO");
const WARN: (u8, &str) = (13, "WARN");

/// One log record. Its body is a line of the timeline, and its attributes are the record's own keys.
pub(crate) fn log_record(record: &AuditRecord) -> Value {
    let time = humantime::parse_rfc3339(&record.timestamp)
        .ok()
        .and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    let (number, text) =
        if matches!(record.result, Outcome::Started | Outcome::Success) { INFO } else { WARN };
    json!({
        "timeUnixNano": time.unwrap_or_default().as_nanos().to_string(),
        "severityNumber": number,
        "severityText": text,
        "eventName": format!("cofferdam.{}", record.event),
        "body": { "stringValue": crate::describe(record) },
        "attributes": pairs(&json!(record)),
    })
}

/// The request that holds these log records, each of which is JSON already.
pub(crate) fn request(records: &[&str]) -> String {
    let resource = json!({ "attributes": pairs(&json!({ "service.name": "cofferdam" })) });
    let logs =
        format!(r#"{{"scope":{{"name":"cofferdam.audit"}},"logRecords":[{}]}}"#, records.join(","));
    format!(r#"{{"resourceLogs":[{{"resource":{resource},"scopeLogs":[{logs}]}}]}}"#)
}

/// A receiver that drops records still answers with success, and says so only in its body.
pub(crate) fn rejects_any(answer: &[u8]) -> bool {
    let answer: Value = serde_json::from_slice(answer).unwrap_or_default();
    let count = &answer["partialSuccess"]["rejectedLogRecords"];
    !(count.is_null() || count == 0 || count == "0")
}

fn pairs(object: &Value) -> Vec<Value> {
    let fields = object.as_object().into_iter().flatten();
    fields.map(|(key, value)| json!({ "key": key, "value": any_value(value) })).collect()
}

fn any_value(value: &Value) -> Value {
    match value {
        Value::Null => json!({}),
        Value::Bool(flag) => json!({ "boolValue": flag }),
        Value::Number(number) if number.is_i64() => json!({ "intValue": number.to_string() }),
        Value::Number(number) => json!({ "doubleValue": number }),
        Value::String(text) => json!({ "stringValue": text }),
        Value::Array(list) => {
            json!({ "arrayValue": { "values": Vec::from_iter(list.iter().map(any_value)) } })
        }
        Value::Object(_) => json!({ "kvlistValue": { "values": pairs(value) } }),
    }
}
