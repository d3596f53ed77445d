//! Starting, feeding, reading and ending commands.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use super::harness::{
    Harness, attempt, noise, processes_with, run, unique_seconds, until, wait_for,
};
use crate::{ByteSize, Command, Error, Event, Limit, Signal, TerminalSize};

const SECOND: Duration = Duration::from_secs(1);

pub(super) async fn outputs_and_the_exit_code_are_kept_apart(harness: &Harness) {
    let output = attempt(&*harness.empty().await, "echo out; echo err >&2; exit 3").await;
    assert_eq!((output.stdout().bytes(), output.stderr().bytes()), (&b"out\n"[..], &b"err\n"[..]));
    assert_eq!((output.code(), output.success(), output.truncated()), (Some(3), false, false));
}

pub(super) async fn a_background_child_that_holds_the_pipe_does_not_hold_up_the_result(
    harness: &Harness,
) {
    let sandbox = harness.empty().await;
    let long = unique_seconds(3000);
    assert_eq!(run(&*sandbox, &format!("(sleep {long} &); echo hi")).await, "hi\n");
    until(async || processes_with(&*sandbox, &long).await == 1).await;

    run(&*sandbox, "(until [ -e go ]; do sleep 0.02; done; echo late; touch survived) &").await;
    run(&*sandbox, "touch go; until [ -e survived ]; do sleep 0.02; done").await;
}

pub(super) async fn timeout_kills_a_child_that_left_the_session(harness: &Harness) {
    let sandbox = harness.empty().await;
    let [killed, spared] = [300, 3000].map(unique_seconds);
    let _bystander = sandbox.spawn(Command::new("sleep").arg(&spared)).await.unwrap();
    let script =
        format!("echo so far; setsid sleep {killed} & (setsid sleep {killed} &); sleep {killed}");
    let output = sandbox.exec(Command::shell(script).timeout(SECOND)).await.unwrap();
    assert!(output.timed_out() && output.limit() == Some(Limit::Time), "{output:?}");
    assert_eq!(output.stdout().bytes(), b"so far\n");
    assert_eq!(processes_with(&*sandbox, &killed).await, 0);
    assert_eq!(processes_with(&*sandbox, &spared).await, 1);
}

pub(super) async fn timeout_gives_a_grace_and_then_kills(harness: &Harness) {
    let sandbox = harness.empty().await;
    let with_trap = async |trap| {
        let script = format!("trap '{trap}' TERM; while :; do sleep 300 & wait; done");
        sandbox.exec(Command::shell(script).timeout(SECOND)).await.unwrap()
    };
    let (deaf, polite) = tokio::join!(with_trap(""), with_trap("echo bye; exit 0"));
    assert!(deaf.timed_out() && deaf.signal() == Some(9), "{deaf:?}");
    assert!(
        polite.timed_out() && !polite.success() && polite.stdout().bytes() == b"bye\n",
        "{polite:?}"
    );
}

pub(super) async fn a_command_given_no_input_reads_end_of_file(harness: &Harness) {
    assert_eq!(run(&*harness.empty().await, "cat; echo end").await, "end\n");
}

pub(super) async fn a_kill_or_exit_124_is_not_taken_for_a_limit(harness: &Harness) {
    let sandbox = harness.empty().await;
    let killed = attempt(&*sandbox, "kill -9 $$").await;
    let exited = attempt(&*sandbox, "exit 124").await;
    assert_eq!((killed.signal(), killed.code(), killed.limit()), (Some(9), None, None));
    assert_eq!((exited.signal(), exited.code(), exited.limit()), (None, Some(124), None));
}

pub(super) async fn endless_output_keeps_its_head_and_tail(harness: &Harness) {
    let sandbox = harness.empty().await;
    let script = "echo first; yes | head -c 20000000; echo last";
    let output =
        sandbox.exec(Command::shell(script).capture_limit(ByteSize::kib(1))).await.unwrap();
    let kept = output.stdout().bytes();
    assert!(output.truncated() && kept.starts_with(b"first\ny\n") && kept.ends_with(b"y\nlast\n"));
    let mark = "\n[19998987 bytes omitted]\n";
    assert!(String::from_utf8_lossy(kept).contains(mark));
    assert_eq!((kept.len() - mark.len(), output.stdout().omitted()), (1024, 20_000_011 - 1024));

    let endless = sandbox.exec(Command::new("yes").timeout(SECOND)).await.unwrap();
    assert!(endless.timed_out() && endless.stdout().bytes().len() <= (8 << 20) + 2 * mark.len());
}

pub(super) async fn a_slow_reader_slows_its_own_command_and_no_other(harness: &Harness) {
    let sandbox = harness.empty().await;
    let mut flood =
        sandbox.spawn(Command::shell("yes | head -c 30000000; touch finished")).await.unwrap();
    assert_eq!(run(&*sandbox, "sleep 0.5; yes | head -c 5000000; ls").await.len(), 5_000_000);
    assert!(flood.wait().await.unwrap().success());
    assert_eq!(run(&*sandbox, "ls").await, "finished\n");
}

pub(super) async fn fifty_megabytes_pass_through_cat_unchanged(harness: &Harness) {
    let sandbox = harness.empty().await;
    let input = noise(50_000_000);
    let cat = Command::new("cat").stdin(input.clone()).capture_limit(ByteSize::mib(64));
    assert!(sandbox.exec(cat).await.unwrap().stdout().bytes() == input);

    let head = sandbox.exec(Command::new("head").arg("-c4").stdin(input.clone())).await.unwrap();
    assert_eq!(head.stdout().bytes(), &input[..4]);
}

pub(super) async fn odd_arguments_names_and_variables_arrive_unchanged(harness: &Harness) {
    let sandbox = harness.empty().await;
    for odd in [&b"a b"[..], b"'\"$x`", b"two\nlines", b"-n", b"\xff\xfe"] {
        let word = OsStr::from_bytes(odd);
        sandbox.write(word, odd).await.unwrap();
        let script = Command::shell(r#"printf %s "$1" "$ODD"; cat "./$1""#);
        let output = sandbox.exec(script.arg("sh").arg(word).env("ODD", word)).await.unwrap();
        assert_eq!(output.stdout().bytes(), odd.repeat(3));
        assert!(sandbox.list(".").await.unwrap().iter().any(|entry| entry.path.ends_with(word)));
    }
}

pub(super) async fn killing_every_process_leaves_the_sandbox_answering(harness: &Harness) {
    let sandbox = harness.empty().await;
    let mut victim = sandbox.spawn(Command::new("sleep").arg("300")).await.unwrap();
    attempt(&*sandbox, "for signal in STOP TERM SEGV KILL; do kill -$signal 1; done; kill -9 -1")
        .await;
    assert_eq!(victim.wait().await.unwrap().signal(), Some(9));
    assert_eq!(run(&*sandbox, "echo alive").await, "alive\n");
}

pub(super) async fn directory_and_environment_are_as_given(harness: &Harness) {
    let builder = harness.builder().workspace(crate::Workspace::empty().at("/srv/app"));
    let sandbox = builder.env("A", "sandbox").env("B", "sandbox").create().await.unwrap();
    assert_eq!(run(&*sandbox, "mkdir sub; pwd").await, "/srv/app\n");
    let command = Command::shell("echo $PWD $A $B").current_dir("sub").env("B", "command");
    assert_eq!(
        sandbox.exec(command).await.unwrap().stdout().bytes(),
        b"/srv/app/sub sandbox command\n"
    );
}

pub(super) async fn input_and_output_stream_while_the_command_runs(harness: &Harness) {
    let sandbox = harness.empty().await;
    let mut child = sandbox
        .spawn(Command::shell("while read -r line; do echo got $line; done").stdin_piped())
        .await
        .unwrap();
    let handle = child.handle();
    for word in ["one", "two"] {
        handle.write(format!("{word}\n")).await.unwrap();
        wait_for(&mut child, &format!("got {word}\n")).await;
    }
    handle.close_stdin();
    assert!(matches!(child.next_event().await.unwrap(), Event::Exit(exit) if exit.success()));
    assert_eq!(handle.write("more").await.unwrap_err().io_kind(), Some(ErrorKind::BrokenPipe));
}

pub(super) async fn a_signal_reaches_the_command(harness: &Harness) {
    let sandbox = harness.empty().await;
    let mut child = sandbox
        .spawn(Command::shell("trap 'exit 7' USR1; echo ready; sleep 300 & wait"))
        .await
        .unwrap();
    wait_for(&mut child, "ready").await;
    child.handle().signal(Signal::USER_1);
    assert_eq!(child.wait().await.unwrap().code(), Some(7));
}

pub(super) async fn dropping_a_command_kills_it_and_detaching_does_not(harness: &Harness) {
    let sandbox = harness.empty().await;
    let [kept, killed] = [3000, 3000].map(unique_seconds);
    let detached = sandbox
        .spawn(Command::shell(format!("yes | head -c 9000000; exec sleep {kept}")))
        .await
        .unwrap()
        .detach();
    let dropped = sandbox
        .spawn(Command::shell(format!("setsid sleep {killed} & sleep {killed}")))
        .await
        .unwrap();
    let count =
        async || (processes_with(&*sandbox, &kept).await, processes_with(&*sandbox, &killed).await);
    until(async || count().await == (1, 2)).await;
    drop(dropped);
    until(async || count().await == (1, 0)).await;
    detached.kill();
    until(async || count().await == (0, 0)).await;
}

pub(super) async fn many_commands_run_at_once(harness: &Harness) {
    let sandbox = harness.empty().await;
    let mut children = Vec::new();
    for _ in 0..60 {
        children.push(sandbox.spawn(Command::new("cat").stdin_piped()).await.unwrap());
    }
    for (number, child) in children.into_iter().enumerate().rev() {
        child.handle().write(number.to_string()).await.unwrap();
        child.handle().close_stdin();
        assert_eq!(
            child.wait_with_output().await.unwrap().stdout().to_string(),
            number.to_string()
        );
    }
    assert_eq!(sandbox.destroy().await.unwrap().commands, 60);
}

pub(super) async fn a_terminal_is_real_and_can_be_resized(harness: &Harness) {
    let sandbox = harness.empty().await;
    assert!(!attempt(&*sandbox, "test -t 1").await.success());
    let script = "stty size </dev/tty; read line; stty size >&2; exec sleep 300";
    let mut child =
        sandbox.spawn(Command::shell(script).terminal(TerminalSize::new(30, 100))).await.unwrap();
    wait_for(&mut child, "30 100\r\n").await;
    child.handle().resize(TerminalSize::new(40, 120));
    child.handle().write("\n").await.unwrap();
    wait_for(&mut child, "40 120\r\n").await;
    child.handle().write("\x03").await.unwrap();
    assert_eq!(child.wait().await.unwrap().signal(), Some(2));
}

pub(super) async fn a_command_that_cannot_start_is_a_typed_error(harness: &Harness) {
    let sandbox = harness.empty().await;
    run(&*sandbox, "echo : > plain; echo '#!/no/such' > orphan; chmod +x orphan").await;
    let error = async |command| sandbox.exec(command).await.unwrap_err();
    assert!(
        matches!(error(Command::new("no-such")).await, Error::ProgramNotFound { program, .. } if program == *"no-such")
    );
    assert!(matches!(error(Command::new("./orphan")).await, Error::ProgramNotFound { .. }));
    assert!(matches!(error(Command::new("./plain")).await, Error::NotExecutable { .. }));
    assert!(
        error(Command::new("true").current_dir("nowhere")).await.to_string().contains("nowhere")
    );
    let invalid = [
        Command::new(""),
        Command::shell("a\0"),
        Command::shell(":").env("A=", ""),
        Command::shell(":").timeout(Duration::ZERO),
    ];
    for command in invalid.into_iter().chain([Command::shell("x".repeat(200_000))]) {
        assert!(matches!(error(command).await, Error::Invalid { .. }));
    }
    run(&*sandbox, "true").await;
}

pub(super) async fn a_destroyed_sandbox_says_so(harness: &Harness) {
    let sandbox = harness.empty().await;
    let mut child = sandbox.spawn(Command::new("sleep").arg("300")).await.unwrap();
    let report = sandbox.destroy().await.unwrap();
    assert!(
        child
            .wait()
            .await
            .map_or_else(|error| matches!(error, Error::Ended(_)), |exit| exit.signal() == Some(9))
    );
    assert!(matches!(sandbox.exec(Command::new("true")).await, Err(Error::Ended(_))));
    assert_eq!(sandbox.destroy().await.unwrap(), report);
}

pub(super) async fn a_detached_command_keeps_its_exit_and_recent_output(harness: &Harness) {
    let sandbox = harness.empty().await;
    let script = "head -c 300000 /dev/zero; echo waiting; read line; exit 3";
    let handle = sandbox.spawn(Command::shell(script).stdin_piped()).await.unwrap().detach();
    super::harness::until(async || handle.recent_output().ends_with(b"waiting\n")).await;
    assert_eq!((handle.recent_output().len(), handle.exit()), (256 << 10, None));
    handle.write("go\n").await.unwrap();
    assert_eq!(handle.wait().await.unwrap().code(), Some(3));
    assert_eq!(handle.exit().unwrap().code(), Some(3));

    let dropped = sandbox.spawn(Command::shell("sleep 60")).await.unwrap().handle();
    assert!(dropped.wait().await.is_err());
}

pub(super) async fn events_are_streamed_until_the_sandbox_ends(harness: &Harness) {
    let sandbox = harness.empty().await;
    run(&*sandbox, "echo unseen").await;
    let mut events = sandbox.events().await.unwrap();
    sandbox.write("file", "").await.unwrap();
    attempt(&*sandbox, "exit 1").await;
    sandbox.destroy().await.unwrap();
    let mut story = Vec::new();
    while let Some(event) = events.next().await {
        let event = event.unwrap();
        story.push(format!("{} {}", event.event, event.result));
    }
    let expected = [
        "file.write started",
        "file.write success",
        "command started",
        "command failure",
        "sandbox success",
    ];
    assert_eq!(story, expected);
}
