//! Audit records that go to a server.

use serde_json::Value;

use crate::Place;
use crate::http::{Server, of_type, with_status};

#[test]
fn a_collector_gets_the_run_and_the_later_apply_with_their_user_and_machine() {
    let collector = Server::start(|_| of_type("application/json", "{}"));
    let place = Place::new("");
    let run =
        format!("cofferdam run --collector http://127.0.0.1:{}/in -- touch made", collector.port);
    place
        .sh(&format!(
            "export COFFERDAM_COLLECTOR_TOKEN=made-up USER=pretended; {run}; cofferdam apply"
        ))
        .expect(0);

    let requests = collector.requests();
    assert!(requests.iter().all(|request| request.head.contains("bearer made-up")));
    let lines = requests.iter().flat_map(|request| request.body.lines());
    let records: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    let [user, machine] =
        ["id -un || :", "uname -n"].map(|line| place.sh(line).stdout.trim().to_owned());
    let has_account = place.sh("id -un").code == 0;
    for record in &records {
        assert_eq!(record["user"].as_str(), has_account.then_some(&*user));
        assert_eq!(record["machine"], machine);
    }
    assert!(
        ["command", "apply"]
            .iter()
            .all(|event| records.iter().any(|record| record["event"] == *event))
    );
}

#[test]
fn a_receiver_of_opentelemetry_gets_log_records() {
    let receiver = Server::start(|_| of_type("application/json", r#"{"partialSuccess": {}}"#));
    Place::new(&format!("cofferdam run --otlp http://127.0.0.1:{} -- echo word", receiver.port));
    let requests = receiver.requests();
    assert!(requests.iter().all(|request| request.head.starts_with("post /v1/logs ")));
    let bodies: Vec<Value> =
        requests.iter().map(|request| serde_json::from_str(&request.body).unwrap()).collect();
    let mut records = bodies
        .iter()
        .flat_map(|body| body["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array().unwrap());
    let command = records.find(|record| record["eventName"] == "cofferdam.command").unwrap();
    let attribute =
        serde_json::json!({ "key": "command", "value": { "stringValue": "echo word" } });
    assert!(command["attributes"].as_array().unwrap().contains(&attribute), "{command}");
    assert!(command["timeUnixNano"].as_str().unwrap().parse::<u64>().unwrap() > 0);
}

#[test]
fn nothing_runs_whose_record_is_not_taken() {
    let refusing = Server::start(|_| with_status("403 Forbidden"));
    let dropping = Server::start(|_| {
        of_type("application/json", r#"{"partialSuccess": {"rejectedLogRecords": "1"}}"#)
    });
    let place = Place::new("");
    for (option, cause) in [
        (format!("--collector http://127.0.0.1:{}", refusing.port), "answered 403"),
        (format!("--otlp http://127.0.0.1:{}", dropping.port), "rejected a record"),
        ("--otlp http://me:secret@127.0.0.1:1".into(), "holds a login"),
    ] {
        place.sh(&format!("cofferdam run {option} -- echo ran")).expect(125).prints("").says(cause);
    }
}
