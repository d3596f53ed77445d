//! File operations.

use std::io::ErrorKind;
use std::path::PathBuf;

use super::harness::{FINGERPRINT, Harness, changed, has_namespaces, noise, on_host, run, until};
use crate::{ByteSize, Error, FileType, Limit, Limits, Workspace};

pub(super) async fn files_are_written_read_listed_and_removed(harness: &Harness) {
    let sandbox = harness.empty().await;
    let content = noise(3 << 20);
    sandbox.write("a/b/data", &content).await.unwrap();
    sandbox.write("a/empty", "").await.unwrap();
    run(&*sandbox, "ln -s b/data a/link; chmod 750 a/b/data").await;
    assert!(sandbox.read(sandbox.workspace().join("a/link")).await.unwrap() == content);
    assert_eq!(sandbox.read_range("a/b/data", 10, 5).await.unwrap(), content[10..15]);

    let data = sandbox.stat("a/b/data").await.unwrap();
    assert_eq!((data.file_type, data.size, data.mode), (FileType::File, 3 << 20, 0o750));
    let listed = sandbox.list("a").await.unwrap();
    assert_eq!(
        listed.iter().map(|entry| entry.file_type).collect::<Vec<_>>(),
        [FileType::Directory, FileType::File, FileType::Symlink]
    );
    assert_eq!(
        (&listed[2].path, &listed[2].link_target),
        (&sandbox.workspace().join("a/link"), &Some("b/data".into()))
    );

    sandbox.remove("a").await.unwrap();
    assert_eq!(run(&*sandbox, "ls -A").await, "");
}

pub(super) async fn a_failed_file_operation_names_its_cause(harness: &Harness) {
    let sandbox = harness.empty().await;
    run(&*sandbox, "mkdir directory; touch file; mkfifo pipe").await;
    for (error, kind) in [
        (sandbox.read("missing").await.unwrap_err(), ErrorKind::NotFound),
        (sandbox.remove("missing").await.unwrap_err(), ErrorKind::NotFound),
        (
            sandbox.copy_in(harness.directory("host", "").join("missing"), "x").await.unwrap_err(),
            ErrorKind::NotFound,
        ),
        (sandbox.read("directory").await.unwrap_err(), ErrorKind::IsADirectory),
        (sandbox.list("file").await.unwrap_err(), ErrorKind::NotADirectory),
        (sandbox.read("pipe").await.unwrap_err(), ErrorKind::InvalidInput),
        (sandbox.read("/dev/zero").await.unwrap_err(), ErrorKind::InvalidInput),
    ] {
        assert_eq!(error.io_kind(), Some(kind), "{error}");
    }
    let error = sandbox.write("/etc/new", noise(4 << 20)).await.unwrap_err();
    let expected = match has_namespaces(&*sandbox) {
        true => ErrorKind::ReadOnlyFilesystem,
        false => ErrorKind::PermissionDenied,
    };
    assert_eq!(error.io_kind(), Some(expected), "{error}");
}

pub(super) async fn a_tree_is_the_same_after_a_round_trip(harness: &Harness) {
    let tree = harness.directory(
        "tree",
        "mkdir -p a/b empty; seq 99999 > a/b/c; : > 'e e'; chmod 755 a/b/c; ln -s a/b/c link",
    );
    let sandbox = harness.empty().await;
    let back = harness.directory("back", "");
    let sent = sandbox.copy_in(&tree, "deep/copy").await.unwrap();
    assert_eq!(
        run(&*sandbox, &format!("cd deep/copy; {FINGERPRINT}")).await,
        on_host(&tree, FINGERPRINT)
    );
    assert_eq!(sandbox.copy_out("deep/copy", &back).await.unwrap(), sent);
    assert_eq!(on_host(&back, FINGERPRINT), on_host(&tree, FINGERPRINT));

    let temporary = run(&*sandbox, "printf %s ${TMPDIR:-/tmp}/one").await;
    sandbox.copy_in(tree.join("a/b/c"), &temporary).await.unwrap();
    sandbox.copy_out(&temporary, back.join("new/one")).await.unwrap();
    on_host(&back, "cmp new/one a/b/c");
    assert_eq!(sandbox.report().await.unwrap().bytes_in.as_u64(), 2 * sent.size.as_u64());
}

pub(super) async fn artifacts_are_collected_by_glob(harness: &Harness) {
    let sandbox = harness.empty().await;
    let out = harness.directory("out", "").join("new");
    run(&*sandbox, "mkdir -p r/x; touch a.xml a.log r/b.xml r/x/c.xml r/x/d.txt r/e.log; ln -s /etc/passwd r/link.xml").await;
    let collected = sandbox.collect(["r/**/*.xml", "./*.log", "none/*"], &out).await.unwrap();
    assert_eq!(collected.files, ["a.log", "r/b.xml", "r/x/c.xml"].map(PathBuf::from));
    assert_eq!(on_host(&out, "find . ! -type d | sort"), "./a.log\n./r/b.xml\n./r/x/c.xml\n");
    for pattern in ["../*", "/etc/*", "a[", ""] {
        assert!(
            matches!(sandbox.collect([pattern], &out).await, Err(Error::Invalid { .. })),
            "{pattern}"
        );
    }
}

pub(super) async fn copying_out_follows_no_link_and_drops_set_id_bits(harness: &Harness) {
    let outside = harness.directory("outside", "echo planted > key");
    let sandbox = harness.empty().await;
    let out = harness.directory("out", "");
    run(
        &*sandbox,
        &format!(
            "ln -s {}/key absolute; ln -s ../outside up; : > tool; chmod 6755 tool",
            outside.display()
        ),
    )
    .await;
    let expected =
        if has_namespaces(&*sandbox) { ErrorKind::NotFound } else { ErrorKind::PermissionDenied };
    assert_eq!(sandbox.read("absolute").await.unwrap_err().io_kind(), Some(expected));
    assert_eq!(
        sandbox.copy_out(".", &out).await.unwrap().skipped,
        ["absolute", "up"].map(PathBuf::from)
    );
    assert_eq!(on_host(&out, "ls; stat -c %a tool"), "tool\n755\n");

    run(&*sandbox, "mkdir trap; echo overwritten > trap/key").await;
    on_host(&out, "ln -s ../outside trap");
    assert!(
        sandbox.copy_out(".", &out).await.is_err()
            && sandbox.collect(["trap/*"], &out).await.is_err()
    );
    assert_eq!(on_host(&outside, "ls -A; cat key"), "key\nplanted\n");
}

pub(super) async fn a_write_is_whole_or_not_at_all(harness: &Harness) {
    for mode in [Workspace::copy_on_write, Workspace::read_write] {
        let work = harness.directory("work", "rm -f *; echo old > a; chmod 750 a; ln -s a link");
        let builder = harness.builder().limits(Limits::new().with_disk(ByteSize::mib(5)));
        let sandbox = builder.workspace(mode(work.clone())).create().await.unwrap();
        let too_large = sandbox.write("a", noise(6 << 20)).await;
        assert!(matches!(too_large, Err(Error::LimitReached(Limit::Disk))), "{too_large:?}");
        assert_eq!(sandbox.read("a").await.unwrap(), b"old\n");

        // This is more than the channel takes at once, so it is nearly always dropped halfway. If the
        // guest has kept up, the write must be whole, and it is tried again.
        let large = noise(2 << 20);
        loop {
            let mut dropped = Box::pin(sandbox.write("a", &large));
            let first_step = std::future::poll_fn(|context| {
                std::task::Poll::Ready(dropped.as_mut().poll(context))
            });
            if let std::task::Poll::Ready(written) = first_step.await {
                written.unwrap();
            }
            drop(dropped);
            until(async || sandbox.list(".").await.unwrap().len() == 2).await;
            let found = sandbox.read("a").await.unwrap();
            if found == b"old\n" {
                break;
            }
            assert!(found == large, "a part of the write has landed");
            sandbox.write("a", "old\n").await.unwrap();
        }
        assert_eq!(on_host(&work, "ls -A; cat a"), "a\nlink\nold\n");

        let contents = [vec![b'1'; 1500 << 10], vec![b'2'; 1200 << 10]];
        tokio::try_join!(sandbox.write("a", &contents[0]), sandbox.write("link", &contents[1]))
            .unwrap();
        assert!(contents.contains(&sandbox.read("a").await.unwrap()));
        run(&*sandbox, "ln a twin").await;
        sandbox.write("a", "new\n").await.unwrap();
        assert_eq!(run(&*sandbox, "cat twin; readlink link; stat -c %a a").await, "new\na\n750\n");
        sandbox.destroy().await.unwrap();
    }
}

pub(super) async fn dots_and_slashes_mean_what_the_kernel_makes_of_them(harness: &Harness) {
    let sandbox = harness.empty().await;
    run(&*sandbox, "mkdir -p a/b; ln -s a/b l; echo inner > a/x; echo outer > x").await;
    assert_eq!(sandbox.read("l/../x").await.unwrap(), b"inner\n");
    assert_eq!(sandbox.stat("l/").await.unwrap().file_type, FileType::Directory);
    let listing = sandbox.exec(crate::Command::new("ls").current_dir("l/..")).await.unwrap();
    assert_eq!(listing.stdout().bytes(), b"b\nx\n");

    let before = run(&*sandbox, FINGERPRINT).await;
    for (result, kind) in [
        (sandbox.remove("l/..").await, ErrorKind::InvalidInput),
        (sandbox.remove("l/").await, ErrorKind::NotADirectory),
        (sandbox.write("new/", "").await, ErrorKind::IsADirectory),
        (sandbox.write("missing/../y", "").await, ErrorKind::NotFound),
        (sandbox.read("x/").await.map(drop), ErrorKind::NotADirectory),
    ] {
        assert_eq!(result.unwrap_err().io_kind(), Some(kind));
    }
    assert_eq!(run(&*sandbox, FINGERPRINT).await, before);
    sandbox.remove("l/../x").await.unwrap();
    assert_eq!(run(&*sandbox, "cat x; ls a").await, "outer\nb\n");
}

pub(super) async fn a_file_call_is_denied_where_a_command_would_be(harness: &Harness) {
    let sandbox = harness.empty().await;
    run(&*sandbox, "mkdir closed; echo a | tee closed/a file; chmod 0 closed file").await;
    for result in [
        sandbox.read("file").await.map(drop),
        sandbox.write("file", "").await,
        sandbox.read("closed/a").await.map(drop),
        sandbox.stat("closed/a").await.map(drop),
        sandbox.list("closed").await.map(drop),
        sandbox.remove("closed/a").await,
        sandbox.remove("closed").await,
    ] {
        assert_eq!(result.unwrap_err().io_kind(), Some(ErrorKind::PermissionDenied));
    }
    assert_eq!(changed(&*sandbox).await, ["A closed/a", "A file"]);
    run(&*sandbox, "chmod 700 closed").await;
    sandbox.remove("closed").await.unwrap();
}
