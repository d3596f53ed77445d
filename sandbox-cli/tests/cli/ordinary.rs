//! Ordinary tools work inside as they do outside, or a hint says why not.

use crate::http::{Server, free_port, of_type};
use crate::named::REPOSITORY;
use crate::tmux::Tmux;
use crate::{Place, is_installed};

/// Draws its name on the alternate screen, at the start and at each change of size.
const FULL_SCREEN: &str = r#"cat > full <<'END'
draw() { printf '\033[2J\033[Hdrawing %s' $((count += 1)); }
die() { kill -9 $$; }
printf '\033[?1049h\033[?1000h\033[?25l'; trap draw WINCH; draw
while :; do if read -t 0.1 part; then $line$part; line=; else line+=$part; fi; done
END"#;
const MODES: &str = "#{alternate_on} #{mouse_any_flag} #{cursor_flag}";

#[test]
fn installed_programs_find_their_packaged_configuration_and_nothing_about_the_hosts_users() {
    if !is_installed("man") || !is_installed("chromium") {
        return;
    }
    let place =
        Place::new("mkdir -p man/man1; printf '.TH a 1\n.SH NAME\na page\n' > man/man1/a.1");
    place
        .sh("cofferdam run -- sh -c 'manpath; man -M man a'")
        .expect(0)
        .shows("/usr/share/man")
        .shows("a page");
    place
        .sh("cofferdam run -- chromium --headless --no-sandbox --dump-dom about:blank")
        .expect(0)
        .shows("<html>");
    place.sh("cofferdam run -- sh -c 'cd /etc; ls -d shadow sudoers ssh/sshd_config ssh/*key* pam.d'").prints("");
}

#[test]
fn chromium_trusts_the_gateway_with_no_flag() {
    if !is_installed("chromium") {
        return;
    }
    let port = free_port();
    let place = Place::new(&format!(
        r#"echo secret page > ../page; cd ..
        openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=site.test -addext subjectAltName=DNS:site.test -addext basicConstraints=CA:FALSE
        printf '[network]\nallow = ["GET site.test:{port}/page"]\nca = ["cert"]\nhosts."site.test" = "127.0.0.1"' > policy.toml"#
    ));
    let script = format!(
        "(cd ..; exec openssl s_server -quiet -WWW -accept 127.0.0.1:{port} -cert cert -key key) & trap 'kill $!' EXIT
        until curl -ks https://127.0.0.1:{port}/page > /dev/null; do sleep 0.1; done
        cofferdam run --policy ../policy.toml -- chromium --headless --no-sandbox --dump-dom https://site.test:{port}/page"
    );
    place.sh(&script).shows("secret page");
}

#[test]
fn a_commit_has_the_identity_that_git_would_use_there_and_is_unsigned() {
    let place = Place::new(&format!(
        "{REPOSITORY}; git config commit.gpgsign true; git config --global includeIf.gitdir:~/work/.path ~/own
        git config -f ~/own user.name 'At Work'; git config -f ~/own user.email work@example.test; git config -f ~/own core.sshCommand HUSH"
    ));
    let script = "git commit -q --allow-empty -m a; git log -1 --format='%an %ae'; git config -l | grep HUSH || :";
    place
        .sh(&format!("cofferdam run -- sh -ec \"{script}\""))
        .prints("At Work work@example.test\n")
        .says("made unsigned");
}

#[test]
fn git_lfs_works_as_on_the_host_and_its_objects_come_home() {
    if !is_installed("git-lfs") {
        return;
    }
    let place = Place::new(
        "git init -q; git lfs install --skip-repo; git lfs track '*.bin'; echo large > a.bin; git add -A; git commit -qm first; touch a.bin",
    );
    let script = "git status -s; echo larger > b.bin; git add b.bin; git commit -qm second; git show HEAD:b.bin | cut -c-7 | head -1";
    place.sh(&format!("cofferdam run --apply -- sh -ec '{script}'")).expect(0).prints("version\n");
    place
        .sh("git log -1 --format=%s; git status -s; git lfs fsck > /dev/null; cat b.bin")
        .expect(0)
        .prints("second\nlarger\n");
}

#[test]
fn git_works_beside_a_tracked_and_modified_secret_in_read_write_mode() {
    let place = Place::new(
        "git init -q; echo a | tee a > .env.local; touch -d yesterday a .env.local; git add -Af; git commit -qm first; echo TOKEN=HUSH-1234 > .env.local",
    );
    let script = "echo b > a; git diff --name-only; git stash -q; git stash pop -q; git add -A; git commit -qm second; ! cat .env.local";
    place.sh(&format!("cofferdam run --mode rw -- sh -ec '{script}'")).expect(0).prints("a\n");
    place
        .sh("cat .env.local; git show HEAD:.env.local; git status -s")
        .prints("TOKEN=HUSH-1234\na\n M .env.local\n");
}

#[test]
fn a_python_environment_works_on_both_sides_whichever_made_it() {
    const MAKE: &str = r#"python3 -m venv --without-pip .venv; printf '#!%s\nprint("ran")' $PWD/.venv/bin/python > .venv/bin/tool; chmod +x .venv/bin/tool"#;
    Place::new(MAKE).sh("cofferdam run -- .venv/bin/tool").prints("ran\n");
    let place = Place::new("");
    std::fs::write(place.path("home/work/make"), MAKE).unwrap();
    place.sh("cofferdam run --at host --apply -- sh -e make; .venv/bin/tool").prints("ran\n");
}

#[test]
fn a_failure_that_comes_of_the_sandbox_gets_a_hint() {
    let place = Place::new(&format!("{REPOSITORY}; mkdir sub ~/tools; cp /bin/true ~/tools/tool"));
    place.sh("cd sub; cofferdam run -- git status").says("/work --workdir sub");
    place.sh("cd sub; cofferdam run --workspace .. --workdir sub -- git status").expect(0);
    place
        .sh("cd sub; cofferdam create dev; cofferdam exec dev -- git rev-parse --show-prefix")
        .prints("sub/\n");
    place.sh("cofferdam run -- ~/tools/tool").expect(127).says("/tools shows it");
    place.sh("cofferdam run --read ~/tools -- ~/tools/tool").expect(0);
    place.sh("cofferdam run -- unshare -r true").says("cannot start another inside itself");
    place.sh("cofferdam exec dev -- sh -c 'apt-get install jq'").says("--set-up");
    assert_eq!(place.sh("cofferdam run -- false").stderr, "");
}

#[test]
fn ctrl_z_stops_the_job_and_fg_resumes_it_and_a_killed_program_leaves_a_sound_terminal() {
    if !is_installed("tmux") {
        return;
    }
    let place = Place::new(FULL_SCREEN);
    let tmux = Tmux::start(&place);
    let window = tmux.open("a");
    window.enters("cofferdam run -- bash full").shows("drawing 1").has(MODES, "1 1 0");
    window.presses("C-z").shows("Stopped").has(MODES, "0 0 1");
    window.enters("fg").shows("drawing [2-9]").has(MODES, "1 1 0");
    window.enters("die").has(MODES, "0 0 1");
    window.enters("echo status $?").shows("status 137");

    // A shell inside has jobs of its own, so there the key is that shell's.
    window.enters("clear; cofferdam run -e PS1=inner: -- bash --norc").shows("^inner:");
    window
        .enters("echo begun; sleep 100")
        .shows("^begun")
        .presses("C-z")
        .shows("Stopped +sleep 100");
}

#[test]
fn a_full_screen_program_redraws_after_an_approval() {
    if !is_installed("tmux") {
        return;
    }
    let place =
        Place::new(&format!("echo 'commands.ask = [\"uname\"]' > ../ask.toml; {FULL_SCREEN}"));
    let tmux = Tmux::start(&place);
    let window = tmux.open("a");
    window.enters("cofferdam run --policy ../ask.toml -- bash full").shows("drawing 1");
    window.enters("uname").shows("Allow it").has(MODES, "1 0 1");
    window.enters("y").shows("drawing [2-9]").has(MODES, "1 1 0");
}

#[test]
fn a_server_of_the_host_that_listens_only_on_the_ipv6_loopback_is_reached() {
    let server = Server::start_on("[::1]:0", |_| of_type("text/plain", "reached"));
    let host = format!("localhost:{}", server.port);
    Place::new("")
        .sh(&format!("cofferdam run --allow {host} -- curl -sS {host}"))
        .prints("reached");
}

#[test]
fn fallocate_cannot_pass_the_disk_limit() {
    let script =
        "for n in $(seq 40); do (fallocate -l 90MiB $n 2> /dev/null && echo taken) & done; wait";
    Place::new("")
        .sh(&format!("cofferdam run --discard --disk 100MiB -- sh -c '{script}'"))
        .prints("taken\n");
}

#[test]
fn connections_past_the_hosts_limit_on_descriptors_are_refused_with_that_cause() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    // The server closes each connection, which stays open in the gateway until its client closes too.
    std::thread::spawn(move || server.incoming().count());
    let place = Place::new(&format!(
        "cat > crowd.py <<END
import socket, time
held = [socket.create_connection(('localhost', {port})) for _ in range(400)]
time.sleep(4)
END"
    ));
    let script = "for n in 1 2 3; do python3 crowd.py & done; wait; echo survived";
    let ran = place
        .sh(&format!("ulimit -n 1024; cofferdam run --allow localhost:{port} -- sh -c '{script}'"));
    assert!(!ran.prints("survived\n").says("(ulimit -n)").stderr.contains("disk"));
}

#[test]
fn cargo_rebuilds_nothing_that_the_host_has_built() {
    // The test's home has no Rust, so it borrows that of whoever runs the tests.
    let own_home = std::env::home_dir().unwrap();
    let rustup = std::env::var_os("RUSTUP_HOME").unwrap_or(own_home.join(".rustup").into());
    let place = Place::new("");
    let script = r#"PATH=$PATH:$OWN_PATH; unset CARGO_TARGET_DIR; cargo init -q --vcs none; cargo build -q
        cofferdam run --at host --discard -- cargo build --verbose"#;
    let mut shell = place.shell(script);
    shell.env("RUSTUP_HOME", rustup).env("OWN_PATH", std::env::var_os("PATH").unwrap());
    for variable in ["CARGO_INCREMENTAL", "CARGO_PROFILE_DEV_DEBUG", "RUSTFLAGS"] {
        shell.env_remove(variable);
    }
    crate::Ran::from(shell.output().unwrap()).expect(0).says("Fresh work");
}
