//! On a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::Place;

struct Terminal {
    master: File,
    child: Child,
}

impl Terminal {
    fn start(place: &Place, arguments: &str) -> Self {
        Self::of_command(place, &format!("run {arguments}"))
    }

    fn of_command(place: &Place, command: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        tcsetwinsize(&master, size(30, 100)).unwrap();
        let slave = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut shell =
            place.shell(&format!("PAGER='sed s/^/paged:/' exec setsid --ctty cofferdam {command}"));
        let child = shell.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
        Self { master, child }
    }

    fn shows(&mut self, text: &str) -> &mut Self {
        let mut seen = Vec::new();
        let mut byte = [0];
        while !seen.ends_with(text.as_bytes()) {
            let read = self.master.read_exact(&mut byte);
            assert!(read.is_ok(), "{text:?} is not in {:?}", String::from_utf8_lossy(&seen));
            seen.extend(byte);
        }
        self
    }

    fn types(&mut self, text: &str) -> &mut Self {
        self.master.write_all(text.as_bytes()).unwrap();
        self
    }
}

fn size(ws_row: u16, ws_col: u16) -> Winsize {
    Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }
}

#[test]
fn the_command_gets_a_terminal_that_follows_ours() {
    let place = Place::new("");
    let script = "trap \"stty size\" WINCH; stty size; read line; echo got $line; while :; do sleep 0.05; done";
    let mut terminal = Terminal::start(&place, &format!("-- sh -c '{script}'"));
    terminal.shows("30 100").types("word\r").shows("got word");
    tcsetwinsize(&terminal.master, size(40, 120)).unwrap();
    terminal.shows("40 120").types("\x03");
    assert_eq!(terminal.child.wait().unwrap().code(), Some(130));
    assert!(
        tcgetattr(&terminal.master)
            .unwrap()
            .local_modes
            .contains(LocalModes::ICANON | LocalModes::ECHO)
    );
}

#[test]
fn changes_can_be_shown_and_then_applied_or_discarded() {
    let new = "new\x1b[2J\n";
    for (answer, content, later) in [
        ("a\n", new, new),
        ("d\n", "old\n", "old\n"),
        ("l\n", "old\n", new),
        ("\x03", "old\n", new),
    ] {
        let place = Place::new("echo old > a");
        let mut terminal = Terminal::start(&place, r#"-- sh -c 'printf "new\033[2J\n" > a'"#);
        terminal
            .shows("M a")
            .shows("[d]iscard? ")
            .types("s\n")
            .shows("+new\\x1b[2J")
            .shows("[d]iscard? ")
            .types(answer);
        assert!(terminal.child.wait().unwrap().success());
        place.sh("cat a").prints(content);
        place.sh("cofferdam apply || :; cat a").prints(later);
    }
}

#[test]
fn files_can_be_chosen_one_by_one_and_the_rest_is_shown_in_colour_through_the_pager() {
    let place = Place::new("");
    let mut terminal = Terminal::start(&place, "-- sh -c 'echo one > a; echo two > b'");
    terminal
        .shows("[d]iscard? ")
        .types("c\n")
        .shows("A a: ")
        .shows("[q]uit? ")
        .types("s\n")
        .shows("+one");
    terminal.shows("[q]uit? ").types("y\n").shows("A b: ").shows("[q]uit? ").types("n\n");
    terminal.shows("the rest is saved; \"cofferdam apply ");
    assert!(terminal.child.wait().unwrap().success());
    place.sh("ls").prints("a\n");

    let mut terminal = Terminal::of_command(&place, "diff -- b");
    terminal.shows("paged:\x1b[32m+two\x1b[0m");
    assert!(terminal.child.wait().unwrap().success());
}

#[test]
fn closing_the_terminal_keeps_the_work() {
    for (script, moment) in
        [("echo x > y", "[d]iscard? "), ("echo x > y; echo written; sleep 60", "written")]
    {
        let place = Place::new("");
        let mut terminal = Terminal::start(&place, &format!("-- sh -c '{script}'"));
        terminal.shows(moment);
        drop(terminal.master);
        terminal.child.wait().unwrap();
        place.sh("cofferdam apply; cat y").prints("x\n");
    }
}

#[test]
fn only_the_person_at_the_terminal_can_approve_and_the_sandbox_cannot_draw_over_the_prompt() {
    for (answer, outcome) in [("y\n", "status 0"), ("n\n", "status 126")] {
        let place = Place::new("printf '[commands]\nask = [\"mkdir\"]' > ../p.toml");
        let script = r#"echo y > /dev/tty; (sleep 0.5; echo FORGED) & mkdir "$(printf "a\033[2J")"; status=$?; wait; echo status $status"#;
        let mut terminal = Terminal::start(
            &place,
            &format!("-q --policy ../p.toml --agent fixer --audit ../log -- sh -c '{script}'"),
        );
        terminal.shows("agent    fixer").shows(r"run /usr/bin/mkdir $'a\x1b[2J'").shows("[N]o: ");
        std::thread::sleep(std::time::Duration::from_secs(1));
        // The echo of our answer comes first, so the sandbox's output was held back until then.
        terminal
            .types(answer)
            .shows(&format!("{}\r\n", answer.trim()))
            .shows("FORGED")
            .shows(outcome);
        assert!(terminal.child.wait().unwrap().success());
        assert!(
            place
                .sh("cofferdam audit show ../log --event approval")
                .stdout
                .contains("at the terminal")
        );
    }
}

#[test]
fn a_large_copy_is_asked_about_on_a_terminal_and_else_refused_with_the_options() {
    let place = Place::new("mkdir data; head -c 3M /dev/urandom > data/set");
    for command in ["run --copy-limit 1MiB -- true", "create dev --copy-limit 1MiB"] {
        place
            .sh(&format!("cofferdam {command}"))
            .expect(125)
            .says("most of it in data")
            .says("--read");
    }
    let tmux = crate::tmux::Tmux::start(&place);
    let window = tmux.open("user");
    for (command, answer, outcome) in [
        ("run --copy-limit 1MiB -- ls", "n", "nothing was copied"),
        ("run --copy-limit 1MiB -- ls data", "y", "^set"),
        ("create dev --copy-limit 1MiB --hide other", "y", "dev is running"),
    ] {
        window.enters(&format!("clear; cofferdam {command}")).shows("copy it all the same.*[?] *$");
        window.enters(answer).shows(outcome).shows("^prompt> *$");
    }
}

#[test]
fn a_slow_patch_shows_progress_and_is_whole_or_absent() {
    let place = Place::new("mkdir ../patches");
    for signal in [Signal::TERM, Signal::KILL] {
        let arguments = "--patch ../patches/p -- sh -c 'head -c 150M /dev/urandom > artifact'";
        let mut terminal = Terminal::start(&place, arguments);
        terminal.shows("writing the patch");
        kill_process(Pid::from_child(&terminal.child), signal).unwrap();
        terminal.child.wait().unwrap();
        place.sh("ls -A ../patches; cofferdam diff --stat | head -1").prints("A artifact\n");
    }
}
