//! The file operations beyond reading and writing whole files.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::harness::{Harness, changed, noise, run, until};
use crate::{ByteSize, Error, FileType, Limit, Limits, Result};

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind) {
    let error = result.unwrap_err();
    assert_eq!(error.io_kind(), Some(kind), "{error}");
}

pub(super) async fn directories_are_made_and_files_appended_to(harness: &Harness) {
    let sandbox = harness.empty().await;
    for line in ["one\n", "two\n"] {
        sandbox.create_dir("a/b/").await.unwrap();
        sandbox.append("logs/log", line).await.unwrap();
    }
    run(&*sandbox, "test -d a/b; ln -s logs/log link; mkfifo pipe").await;
    sandbox.append("link", "three\n").await.unwrap();
    assert_eq!(run(&*sandbox, "cat logs/log").await, "one\ntwo\nthree\n");
    assert_fails(sandbox.create_dir("logs/log").await, ErrorKind::AlreadyExists);
    assert_fails(sandbox.create_dir("logs/log/a").await, ErrorKind::NotADirectory);
    assert_fails(sandbox.append("a", "x").await, ErrorKind::IsADirectory);
    assert!(sandbox.append("pipe", "x").await.is_err());
    assert!(sandbox.append("/etc/passwd", "").await.is_err());
    assert!(sandbox.create_dir("/usr/made-by-a-sandbox").await.is_err());

    sandbox.stop().await.unwrap();
    assert!(sandbox.append("logs/log", "late").await.is_err());
    assert!(sandbox.create_dir("late").await.is_err());
}

pub(super) async fn a_rename_moves_even_a_directory_that_was_there_before(harness: &Harness) {
    let project =
        harness.directory("project", "mkdir -p d/e full/x; echo 1 >d/e/f; echo 2 >a; echo 3 >b");
    let sandbox = harness.copy_of(&project).await;
    assert_fails(sandbox.rename("missing", "c").await, ErrorKind::NotFound);
    assert_fails(sandbox.rename("a", "full").await, ErrorKind::IsADirectory);
    assert_fails(sandbox.rename("a", "c/").await, ErrorKind::NotADirectory);
    assert_fails(sandbox.rename("d", "full").await, ErrorKind::DirectoryNotEmpty);
    assert_fails(sandbox.rename("d/..", "c").await, ErrorKind::InvalidInput);
    sandbox.rename("d", "moved").await.unwrap();
    sandbox.rename("a", "b").await.unwrap();
    assert_eq!(run(&*sandbox, "cat moved/e/f b").await, "1\n2\n");
    assert_eq!(changed(&*sandbox).await, ["D a", "M b", "D d/e/f", "A moved/e/f"]);
}

pub(super) async fn modes_and_real_paths_go_through_links(harness: &Harness) {
    let outside = harness.directory("outside", "touch file; chmod 666 file").join("file");
    let sandbox = harness.empty().await;
    let links = "ln -s a/b deep; ln -s deep/tool link; ln -s none dangling; ln -s loop loop";
    run(&*sandbox, &format!("mkdir -p a/b; echo echo ran >a/b/tool; {links}")).await;
    sandbox.set_mode("link", 0o750).await.unwrap();
    assert_eq!(run(&*sandbox, "./link").await, "ran\n");
    let target = sandbox.stat_target("link").await.unwrap();
    assert_eq!((target.file_type, target.mode), (FileType::File, 0o750));
    assert_eq!(target.path, sandbox.workspace().join("a/b/tool"));
    assert_eq!(sandbox.real_path("deep/../new").await.unwrap(), sandbox.workspace().join("a/new"));
    assert_fails(sandbox.stat_target("dangling").await, ErrorKind::NotFound);
    assert!(sandbox.real_path("loop").await.is_err());

    assert!(matches!(sandbox.set_mode("link", 0o4755).await, Err(Error::Invalid { .. })));
    assert!(sandbox.set_mode(&outside, 0o600).await.is_err());
    assert_eq!(outside.metadata().unwrap().permissions().mode() & 0o777, 0o666);
}

pub(super) async fn large_files_are_streamed_whole_or_not_at_all(harness: &Harness) {
    let sandbox = harness.limited(Limits::new().with_disk(ByteSize::mib(8))).await;
    let content = noise(3 << 20);
    sandbox.write("file", "old").await.unwrap();
    let mut writer = sandbox.writer("file").await.unwrap();
    writer.write_all(&content).await.unwrap();
    writer.flush().await.unwrap();
    assert_eq!(sandbox.read("file").await.unwrap(), b"old");
    writer.finish().await.unwrap();

    let mut abandoned = sandbox.writer("file").await.unwrap();
    abandoned.write_all(b"dropped").await.unwrap();
    abandoned.flush().await.unwrap();
    drop(abandoned);
    until(async || sandbox.list(".").await.unwrap().len() == 1).await;

    let mut too_large = sandbox.writer("file").await.unwrap();
    let mut endless = tokio::io::repeat(1).take(200 << 20);
    let error = tokio::io::copy(&mut endless, &mut too_large).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull, "{error}");
    assert!(matches!(error.downcast(), Ok(Error::LimitReached(Limit::Disk))));
    assert!(too_large.finish().await.is_err());

    let mut read = Vec::new();
    sandbox.reader("file").await.unwrap().read_to_end(&mut read).await.unwrap();
    assert!(read == content);
    assert_fails(sandbox.reader("missing").await, ErrorKind::NotFound);
    assert_fails(sandbox.reader(".").await, ErrorKind::IsADirectory);
}
