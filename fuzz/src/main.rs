//! One fuzzer for the parsers that we wrote. `PARSER` says which; `scripts/fuzz` runs them all.
#![no_main]

use std::fmt::Debug;
use std::sync::LazyLock;

use cofferdam::{Action, ByteSize, Policy, Rules, audit, parse_duration, storage};
use cofferdam_wire::{Decoder, Entry, Event, Payload, Request, decode, encode};

type Parser = fn(&[u8]);

static PARSER: LazyLock<Parser> = LazyLock::new(|| match std::env::var("PARSER").as_deref() {
    Ok("requests") => frames::<Request>,
    Ok("events") => frames::<Event>,
    Ok("rules") => rules,
    Ok("sizes") => sizes,
    Ok("hello") => cofferdam_egress::fuzz::preface,
    Ok("dns") => cofferdam_egress::fuzz::dns,
    Ok("snapshots") => snapshot,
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

fn snapshot(bytes: &[u8]) {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Builder::new_current_thread().build().unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    // With right sums in its headers, so that the fuzzer gets past them.
    let mut bytes = bytes.to_vec();
    for header in bytes.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        header[148..156].fill(b' ');
        let sum = format!("{:07o}\0", header.iter().map(|byte| u32::from(*byte)).sum::<u32>());
        header[148..156].copy_from_slice(sum.as_bytes());
    }
    std::fs::write(&file, bytes).unwrap();
    _ = RUNTIME.block_on(storage::open_snapshot(&file));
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
