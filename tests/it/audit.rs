//! The sinks, and verification.

use std::fs;
use std::sync::{Arc, Mutex};

use cofferdam::audit::{FanOut, FindingKind, HttpSink, MemorySink, TracingSink, read, verify};
use cofferdam::{AuditRecord, AuditSink, Error, Identity, JsonlSink, Outcome, Rules, SecretString};
use tempfile::tempdir;

use crate::mock::serve;
use crate::support::{builder, shell};

const KEY: &str = "sixteen bytes or more";

async fn audited_run(sink: JsonlSink) {
    let sandbox = builder().audit(sink).create().await.unwrap();
    shell(&*sandbox, "/bin/true one; /bin/true two; :").await;
    sandbox.destroy().await.unwrap();
}

fn findings(log: &str, key: Option<&str>) -> Vec<(u64, FindingKind)> {
    let found = verify(log.as_bytes(), key.map(SecretString::from).as_ref()).unwrap();
    found.findings.iter().map(|finding| (finding.line, finding.kind)).collect()
}

fn record() -> AuditRecord {
    AuditRecord::new(&Identity::new("agent", "task").unwrap(), "tool", Outcome::Started)
}

#[tokio::test]
async fn verify_finds_any_edit_removal_or_reordering_and_a_missing_end() {
    let file = tempdir().unwrap().keep().join("log");
    audited_run(JsonlSink::open(&file).unwrap()).await;
    let log = fs::read_to_string(&file).unwrap();
    fs::remove_dir_all(file.parent().unwrap()).unwrap();
    assert_eq!(findings(&log, None), []);
    assert_eq!(findings(&format!("\u{feff}{}\r\n", log.replace('\n', "\r\n")), None), []);
    assert_eq!(
        findings(&log.replacen("true two", "true 2", 2), None),
        [(3, FindingKind::Edited), (5, FindingKind::Edited)]
    );

    let lines: Vec<_> = log.split_inclusive('\n').collect();
    for at in 0..lines.len() - 1 {
        let mut removed = lines.clone();
        let mut swapped = lines.clone();
        removed.remove(at);
        swapped.swap(at, at + 1);
        for tampered in [removed, swapped] {
            assert_eq!(
                findings(&tampered.concat(), None)[0],
                (at as u64 + 1, FindingKind::OutOfSequence)
            );
        }
        assert_eq!(findings(&lines[..=at].concat(), None), [(1, FindingKind::Unfinished)]);
    }
    for at in (0..log.len()).step_by(7).filter(|&at| log.as_bytes()[at] != b'\n') {
        let mut bytes = log.clone().into_bytes();
        bytes[at] ^= 1;
        assert!(verify(&bytes[..], None).is_ok_and(|found| !found.is_intact()), "byte {at}");
    }
}

#[tokio::test]
async fn a_keyed_chain_cannot_be_redone_without_its_key() {
    let directory = tempdir().unwrap();
    let keyed = directory.path().join("keyed");
    let plain = directory.path().join("plain");
    tokio::join!(
        audited_run(JsonlSink::open_keyed(&keyed, KEY).unwrap()),
        audited_run(JsonlSink::open(&plain).unwrap())
    );
    let log = fs::read_to_string(&keyed).unwrap();
    assert_eq!(findings(&log, Some(KEY)), []);
    assert_eq!(findings(&log, Some("another key"))[0], (1, FindingKind::Edited));
    assert_eq!(
        findings(&fs::read_to_string(&plain).unwrap(), Some(KEY))[0],
        (1, FindingKind::Edited)
    );
    assert!(verify(log.as_bytes(), None).is_err() && JsonlSink::open(&keyed).is_err());
}

#[tokio::test]
async fn a_torn_line_is_reported_and_appending_goes_on() {
    let directory = tempdir().unwrap();
    let file = directory.path().join("log");
    audited_run(JsonlSink::open(&file).unwrap()).await;
    let whole = fs::read_to_string(&file).unwrap();
    fs::write(&file, format!("{whole}{}", &whole[..50])).unwrap();
    for _ in 0..2 {
        assert_eq!(findings(&fs::read_to_string(&file).unwrap(), None), [(8, FindingKind::Torn)]);
        audited_run(JsonlSink::open(&file).unwrap()).await;
    }
    fs::write(&file, "some other file\n").unwrap();
    assert!(JsonlSink::open(&file).unwrap_err().to_string().contains("not an audit log"));
}

#[tokio::test]
async fn the_collector_gets_batches_after_retries_and_its_refusal_stops_the_action() {
    let received = Arc::new(Mutex::new(Vec::new()));
    let seen = received.clone();
    let url = serve(move |request| {
        let mut seen = seen.lock().unwrap();
        seen.push(request.body.lines().count());
        let is_known =
            request.headers.get("authorization").is_some_and(|token| token == "Bearer token");
        let status = if !is_known {
            "401 Unauthorized"
        } else if seen.len() <= 2 {
            "503 Service Unavailable"
        } else {
            "204 No Content"
        };
        async move { (status.into(), String::new()) }
    })
    .await;
    let memory = MemorySink::new();
    let record = record();
    let sinks = FanOut::new()
        .with(HttpSink::new(&url).unwrap().with_token("token"))
        .with(memory.clone())
        .with(TracingSink::new());
    futures_util::future::try_join_all((0..20).map(|_| sinks.record(&record))).await.unwrap();
    assert_eq!((&received.lock().unwrap()[..], memory.records().len()), (&[1, 1, 1, 19][..], 20));

    let refused = builder()
        .audit(FanOut::new().with(memory).with(HttpSink::new(&url).unwrap()))
        .create()
        .await;
    assert!(matches!(refused, Err(Error::Audit(cause)) if cause.to_string().contains("401")));
}

#[test]
fn the_stored_formats_of_version_1_still_open() {
    let log = include_str!("samples/audit-v1.jsonl");
    assert_eq!(findings(log, None), []);
    assert_eq!(read(log.as_bytes()).map(Result::unwrap).count(), log.lines().count());
    assert!(Rules::from_toml(include_str!("samples/policy-v1.toml")).is_ok());
}

#[tokio::test]
async fn a_lock_on_the_log_holds_up_only_the_actions_that_need_a_record() {
    let directory = tempdir().unwrap();
    let log = directory.path().join("log");
    let audited = builder().audit(JsonlSink::open(&log).unwrap()).create().await.unwrap();
    let holder = fs::File::open(&log).unwrap();
    holder.lock().unwrap();
    // The runtime has one thread, so if a record blocked it, nothing would ever unlock the file.
    let other = async {
        let plain = builder().create().await.unwrap();
        shell(&*plain, "true").await;
        let was_recorded = fs::read_to_string(&log).unwrap().contains("waited");
        holder.unlock().unwrap();
        was_recorded
    };
    let (output, was_recorded) = tokio::join!(shell(&*audited, "echo waited"), other);
    assert!(output.success() && !was_recorded);
    assert!(fs::read_to_string(&log).unwrap().contains("waited"));
}
