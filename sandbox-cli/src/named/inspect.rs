//! `cofferdam inspect`.

use cofferdam::Result;
use cofferdam::text::printable;
use serde_json::{Value, json};

use crate::output::print;

/// Of a stopped sandbox, only what is stored is known.
pub(crate) async fn inspect(name: &str, as_json: bool) -> Result<u8> {
    let named = super::open(name)?;
    let record = named.record()?;
    let is_running = named.is_running();
    let mut facts = vec![
        ("name", json!(name)),
        ("state", json!(if is_running { "running" } else { "stopped" })),
        ("workspace", json!(record.config.workspace.as_ref().map(printable))),
        ("policy", json!(Vec::from_iter(record.config.policy.iter().map(printable)))),
        ("allowed", json!(record.amendments.allowed)),
        ("denied", json!(record.amendments.denied)),
        ("revoked", json!(record.amendments.revoked)),
        ("ports", json!(if is_running { &record.ports } else { &record.config.publish })),
    ];
    if is_running {
        let sandbox = named.connect().await?;
        let limits = sandbox.limits();
        let levels =
            sandbox.enforcement().iter().map(|it| format!("{} {}", it.restriction, it.level));
        facts.extend([
            ("hosts", json!(sandbox.gate().allowed_hosts())),
            ("hidden", json!(Vec::from_iter(sandbox.hidden().iter().map(printable)))),
            ("backend", json!(sandbox.backend())),
            ("cpus", json!(limits.cpus())),
            ("memory", json!(limits.memory().to_string())),
            ("disk", json!(limits.disk().to_string())),
            ("processes", json!(limits.processes())),
            ("enforcement", json!(Vec::from_iter(levels))),
        ]);
    }

    if as_json {
        return print(format_args!("{:#}\n", Value::from_iter(facts))).map(|()| 0);
    }
    for (label, value) in facts {
        print(format_args!("{label:<13}{}\n", in_words(&value)))?;
    }
    Ok(0)
}

fn in_words(value: &Value) -> String {
    match value {
        Value::Array(list) if list.is_empty() => "none".into(),
        Value::Array(list) => Vec::from_iter(list.iter().map(in_words)).join(", "),
        Value::String(text) => printable(text),
        other => other.to_string(),
    }
}
