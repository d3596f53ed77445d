//! The host against a guest that lies. The guest here is a script of frames.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cofferdam::backend::Spec;
use cofferdam::{
    Backend, Command, Error, Level, Restriction, Result, Safeguard, Sandbox, SandboxBuilder,
    async_trait,
};
use cofferdam_host::wire::{self, CONTROL, Entry, EntryKind, Event, Lane, OsBytes};
use cofferdam_host::{Isolation, Launch, LaunchError, connect};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{eventually, on_host};

/// The stream of the first request.
const FIRST: u32 = 1;

#[derive(Clone)]
struct Liar {
    version: u32,
    level: Level,
    answer: Vec<u8>,
    is_torn_down: Arc<AtomicBool>,
}

fn liar(answer: Vec<u8>) -> Liar {
    Liar { version: wire::VERSION, level: Level::Kernel, answer, is_torn_down: Arc::default() }
}

#[async_trait]
impl Isolation for Liar {
    async fn tear_down(&mut self) -> Result<()> {
        self.is_torn_down.store(true, SeqCst);
        Ok(())
    }
}

#[async_trait]
impl Backend for Liar {
    fn name(&self) -> &str {
        "liar"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        let (ours, mut theirs) = tokio::io::duplex(8 << 20);
        let Self { version, answer, .. } = self.clone();
        tokio::spawn(async move {
            for reply in [
                [event(CONTROL, Event::Hello(version)), event(CONTROL, Event::Ready)].concat(),
                answer,
                Vec::new(),
            ] {
                if theirs.read(&mut [0; 4096]).await? > 0 {
                    theirs.write_all(&reply).await?;
                }
            }
            std::io::Result::Ok(())
        });
        let enforcement = Restriction::all()
            .map(|restriction| Safeguard::new(restriction, self.level, "a claim"))
            .collect();
        let launch = Launch { enforcement, ..Launch::default() };
        connect(spec, launch, tokio::io::split(ours), self.clone()).await.map_err(|error| {
            match error {
                LaunchError::Other(error) => error,
                LaunchError::Isolation(failure) => panic!("{failure:?}"),
            }
        })
    }
}

fn event(stream: u32, event: Event) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::encode_message(&mut bytes, stream, &event).unwrap();
    bytes
}

fn data(lane: Lane, data: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::encode_data(&mut bytes, FIRST, lane, data).unwrap();
    bytes
}

fn tree(entries: &[(&str, EntryKind)]) -> Vec<u8> {
    let frame = |(path, kind): &(&str, EntryKind)| {
        let entry = Entry {
            path: OsBytes::new(path),
            kind: kind.clone(),
            mode: 0o755,
            size: 0,
            modified: (i64::MAX, u32::MAX),
            owner: (0, 0),
        };
        data(Lane::Entry, &wire::encode(&entry).unwrap())
    };
    entries.iter().flat_map(frame).chain(event(FIRST, Event::Done)).collect()
}

#[tokio::test]
async fn a_bad_frame_is_a_typed_error_and_ends_the_sandbox() {
    for (answer, cause) in [
        (vec![0xff, 0xff, 0xff, 0xff, 1, 0, 0, 0, 0], "over the limit"),
        (vec![0, 0, 0, 0, 1, 0, 0, 0, 77], "unknown kind"),
        (vec![1, 0, 0, 0, 1, 0, 0, 0, 0, 99], "malformed"),
        (event(FIRST, Event::Credit(1)), "flow-control"),
        (event(CONTROL, Event::Started), "out of place"),
        (event(FIRST, Event::Done), "does not fit"),
        (
            [event(FIRST, Event::Started), data(Lane::Content, &[0; 1 << 16]).repeat(40)].concat(),
            "flow-control",
        ),
    ] {
        let backend = liar(answer);
        let sandbox =
            SandboxBuilder::new(backend.clone()).git_settings(false).create().await.unwrap();
        let unread = sandbox.spawn(Command::new("true")).await;
        eventually(cause, || backend.is_torn_down.load(SeqCst)).await;
        drop(unread);
        let error = sandbox.exec(Command::new("true")).await.unwrap_err();
        assert!(matches!(&error, Error::Protocol(what) if what.contains(cause)), "{error}");
    }
}

#[tokio::test]
async fn a_guest_of_another_version_is_refused() {
    let error =
        SandboxBuilder::new(Liar { version: 999, ..liar(Vec::new()) }).create().await.unwrap_err();
    assert!(matches!(&error, Error::Protocol(what) if what.contains("999")), "{error}");
}

#[tokio::test]
async fn a_backend_that_skips_the_check_of_its_enforcement_is_still_refused() {
    let backend = Liar { level: Level::Absent, ..liar(Vec::new()) };
    let error =
        SandboxBuilder::new(backend.clone()).git_settings(false).create().await.unwrap_err();
    assert!(matches!(error, Error::Unenforceable { .. }) && backend.is_torn_down.load(SeqCst));
}

#[tokio::test]
async fn no_entry_is_written_outside_the_destination() {
    use EntryKind::{Directory, File, Symlink};
    let root = ("", Directory);
    for (entries, is_honest) in [
        (vec![root.clone(), ("a", Directory), ("a/b", File)], true),
        (vec![root.clone(), ("../escaped", File)], false),
        (vec![root.clone(), ("a/../../escaped", File)], false),
        (
            vec![
                root.clone(),
                ("real", Directory),
                ("a", Symlink(OsBytes::new("real"))),
                ("a/escaped", File),
            ],
            false,
        ),
        (vec![("", File), ("escaped", File)], false),
        (vec![("escaped", File)], false),
    ] {
        let host = tempfile::tempdir().unwrap();
        let sandbox =
            SandboxBuilder::new(liar(tree(&entries))).git_settings(false).create().await.unwrap();
        assert_eq!(
            sandbox.copy_out("tree", host.path().join("out")).await.is_ok(),
            is_honest,
            "{entries:?}"
        );
        assert_eq!(on_host(host.path(), "find . -name escaped -o -name '.cofferdam*'"), "");
    }
}

#[tokio::test]
async fn changes_beneath_a_link_are_refused() {
    let entries = [
        ("", EntryKind::Directory),
        ("a", EntryKind::Symlink(OsBytes::new(".git"))),
        ("a/config", EntryKind::File),
    ];
    let sandbox =
        SandboxBuilder::new(liar(tree(&entries))).git_settings(false).create().await.unwrap();
    assert!(
        matches!(sandbox.changes().await, Err(Error::Protocol(what)) if what.contains("a/config"))
    );
}
