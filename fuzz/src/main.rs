//! One fuzzer for the parsers that we wrote. `PARSER` says which; `scripts/fuzz` runs them all.
#![no_main]

#[allow(dead_code, reason = "only the parser is used")]
#[path = "../../sandbox-guest/src/network/sockets/address.rs"]
mod address;
#[allow(dead_code, reason = "only the parser is used")]
#[path = "../../sandbox-guest/src/sudo/arguments.rs"]
mod arguments;
#[allow(dead_code, reason = "only the parser is used")]
#[path = "../../sandbox-cli/src/foreground/modes.rs"]
mod modes;
mod stored;

use std::ffi::OsStr;
use std::fmt::Debug;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use cofferdam::network::{Endpoint, HttpRequest};
use cofferdam::{Action, ByteSize, Policy, Rules, Verdict, audit, parse_duration};
use cofferdam_wire::{Decoder, Entry, Event, Payload, Request, decode, encode};

type Parser = fn(&[u8]);

static PARSER: LazyLock<Parser> = LazyLock::new(|| match std::env::var("PARSER").as_deref() {
    Ok("requests") => frames::<Request>,
    Ok("events") => frames::<Event>,
    Ok("rules") => rules,
    Ok("sizes") => sizes,
    Ok("hello") => cofferdam_egress::fuzz::preface,
    Ok("dns") => cofferdam_egress::fuzz::dns,
    Ok("snapshots") => stored::snapshot,
    Ok("work") => stored::saved_work,
    Ok("layers") => stored::layer,
    Ok("origin") => cofferdam_workspace::fuzz::origin,
    Ok("index") => cofferdam_workspace::fuzz::git_index,
    Ok("manifests") => cofferdam_image::fuzz::documents,
    Ok("remote") => cofferdam_remote::fuzz,
    Ok("lfs") => cofferdam_egress::fuzz::lfs_batch,
    Ok("aws") => aws_request,
    Ok("accounts") => |bytes| cofferdam_guest::fuzz_accounts(&String::from_utf8_lossy(bytes)),
    Ok("sudo") => sudo_arguments,
    Ok("addresses") => socket_address,
    Ok("modes") => terminal_modes,
    Ok("audit") => audit_log,
    other => panic!("PARSER is {other:?}"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSER(bytes));

/// What decodes must encode, and then stay the same.
fn message<T: serde::Serialize + serde::de::DeserializeOwned + Debug>(bytes: &[u8]) {
    if let Ok(message) = decode::<T>(bytes) {
        let encoded = encode(&message).unwrap();
        assert_eq!(encode(&decode::<T>(&encoded).unwrap()).unwrap(), encoded, "{message:?}");
    }
}

fn frames<T: serde::Serialize + serde::de::DeserializeOwned + Debug>(bytes: &[u8]) {
    message::<T>(bytes);
    let mut decoder = Decoder::new();
    for piece in bytes.chunks(7) {
        for byte in piece {
            decoder.space()[0] = *byte;
            decoder.filled(1);
        }
        loop {
            match decoder.next_frame().map(|frame| frame.map(|frame| frame.payload)) {
                Ok(Some(Payload::Message(bytes))) => message::<T>(bytes),
                Ok(Some(Payload::Data(_, bytes))) => _ = decode::<Entry>(bytes).map(|entry| entry.has_safe_path()),
                Ok(None) => break,
                Err(_) => return,
            }
        }
    }
}

fn rules(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    // A path here would have it read the machine's own files.
    if let Ok(rules) = Rules::from_toml(&text.replace("extends", "#")) {
        for line in text.lines().take(8) { rules.decide(&Action::run("kubectl", line.split([' ', '"']))); }
        assert!(rules.fingerprint().is_some() && rules.limits().validate().is_ok());
    }
}

fn sizes(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    _ = (text.parse::<ByteSize>().map(|size| size.to_string()), parse_duration(&text));
}

/// No way to write a `DELETE` may make it pass for a read.
fn aws_request(bytes: &[u8]) {
    static RULES: LazyLock<Rules> = LazyLock::new(|| Rules::preset("aws-readonly").unwrap());
    let text = String::from_utf8_lossy(bytes);
    let Some((service, target)) = text.split_once(' ') else { return };
    let endpoint = Endpoint::new("any.us-east-1.amazonaws.com".parse().unwrap(), 443);
    for method in ["GET", "POST", "DELETE"] {
        let mut request = HttpRequest::new(method, endpoint.clone(), target);
        request.aws_service = Some(service.into());
        let verdict = RULES.decide(&Action::Request(request)).verdict();
        assert!(method != "DELETE" || verdict != Verdict::Allow);
    }
}

fn sudo_arguments(bytes: &[u8]) {
    let words = bytes.split(|byte| *byte == b' ').map(|word| OsStr::from_bytes(word).to_owned());
    if let Ok(parsed) = arguments::Arguments::parse(words.clone()) {
        assert!(words.collect::<Vec<_>>().ends_with(&parsed.argv));
    }
}

fn socket_address(bytes: &[u8]) {
    if let Ok(parsed) = address::Address::parse(bytes) {
        assert!(parsed.encode().len() <= address::LONGEST);
    }
}

/// What undoes the modes must leave none of them set.
fn terminal_modes(bytes: &[u8]) {
    let mut tracker = modes::ModeTracker::default();
    tracker.observe(bytes);
    let mut terminal = modes::ModeTracker::default();
    terminal.observe(tracker.redo(modes::Scope::All).as_bytes());
    terminal.observe(tracker.undo(modes::Scope::All).as_bytes());
    assert_eq!(terminal.undo(modes::Scope::All), "");
}

fn audit_log(bytes: &[u8]) {
    let Ok(verification) = audit::verify(bytes, None) else { return };
    let mut report = audit::HtmlReport::new(verification);
    for record in audit::read(bytes).flatten() {
        assert!(!audit::describe(&record).contains('\x1b'));
        report.add(record);
    }
    assert!(!report.to_string().contains("<script"));
}
