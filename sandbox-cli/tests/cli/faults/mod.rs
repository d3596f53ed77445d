//! Kills, full disks and a lack of descriptors, at seeded moments. `COFFERDAM_ROUNDS` makes it longer.

mod named;

use std::process::{Child, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::backends::{IMAGE, with_docker};
use crate::hosts::is_root;
use crate::images::with_image;
use crate::vault::{self, Vault};
use crate::{Dice, Place, is_installed};

const TREE: &str = "rm -rf ../work/* ../log ../ran; for n in $(seq 40); do mkdir d$n; echo old > d$n/a; echo old > d$n/b; done";
const LOOK: &str = "find . | sort | cksum; cat */* | cksum";
const WORK: &str =
    "sleep 4711 & for d in d*; do echo new > $d/a; echo new > $d/c; done; rm d*/b; /bin/echo ran";
/// Far more than a run takes, even in an emulated machine on a busy host. It must also outlast a pod's
/// `start_timeout` of five minutes: a pod whose pause container is killed early stays pending until then.
const LONGEST_RUN: Duration = Duration::from_secs(420);

pub(crate) fn children(pid: u32) -> Vec<u32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = threads
        .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Isolation {
    Namespaces,
    Landlock,
    Docker,
    Image,
    Machine,
    Pod,
}

impl Isolation {
    fn options(self) -> String {
        match self {
            Self::Namespaces => "--tier namespaces".into(),
            Self::Landlock => "--tier landlock".into(),
            Self::Docker => format!("--backend docker --image {IMAGE}"),
            Self::Image => "--backend process --image small --root".into(),
            Self::Machine => "--backend vm --image small --emulate --qemu $COFFERDAM_TOOLS/debian/usr/bin/test-qemu \
                              --kernel $(ls $COFFERDAM_TOOLS/debian/boot/vmlinuz-* | tail -n 1)".into(),
            Self::Pod => format!("{CLUSTER} --image localhost/busybox:test"),
        }
    }
}

/// The start of a script that uses the tools which `scripts/tools` has fetched.
const WITH_TOOLS: &str =
    "PATH=$PATH:/usr/sbin:$COFFERDAM_TOOLS/conda/bin:$COFFERDAM_TOOLS/debian/usr/bin; ";
const CLUSTER: &str = "--backend kubernetes --namespace faults";

fn rounds(usual: u32) -> u32 {
    std::env::var("COFFERDAM_ROUNDS").map_or(usual, |rounds| rounds.parse().unwrap())
}

/// A process, its first child, that one's first child, and so on.
fn first_born(top: Option<u32>) -> impl Iterator<Item = u32> {
    std::iter::successors(top, |pid| children(*pid).first().copied())
}

fn kill(pid: u32) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).ok();
}

/// Waits for the command that a fault has hit. One that hangs fails its round, and does not hold the suite.
fn wait_for_end(child: &mut Child, round: &str) -> ExitStatus {
    let began = Instant::now();
    while began.elapsed() < LONGEST_RUN {
        if let Some(status) = child.try_wait().unwrap() {
            return status;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    kill(child.id());
    panic!("{round}: it has not ended after {LONGEST_RUN:?}");
}

struct Trial {
    place: Place,
    isolation: Isolation,
    /// Lends each sandbox a credential.
    vault: Option<Vault>,
    /// How the workspace looks before the work, and after.
    states: [String; 2],
}

#[derive(Debug, Default)]
struct Tally {
    applies_settled: u32,
    leases_revoked_by_gc: u32,
    leases_cut_off_while_issued: u32,
}

impl Trial {
    fn new(place: Place, isolation: Isolation) -> (Self, Duration) {
        let vault = Vault::start();
        let policy = if vault.is_some() { vault::POLICY } else { "" };
        std::fs::write(place.path("home/policy.toml"), policy).unwrap();
        let mut trial = Self { place, isolation, vault, states: Default::default() };
        // The first run warms caches, and the second is timed.
        let [_, took] = [(); 2].map(|()| {
            trial.states[0] = trial.place.sh(&format!("{TREE}; {LOOK}")).stdout;
            let began = Instant::now();
            assert!(trial.start("").wait().unwrap().success());
            began.elapsed()
        });
        trial.states[1] = trial.place.sh(LOOK).stdout;
        (trial, took)
    }

    fn settings(&self) -> String {
        format!("{WITH_TOOLS}{}", self.vault.as_ref().map(Vault::settings).unwrap_or_default())
    }

    /// Tells this trial's stragglers from those of another.
    fn marker(&self) -> String {
        format!("4711{}", self.isolation as u8)
    }

    fn start(&self, before: &str) -> Child {
        let isolation = self.isolation.options();
        let settings = self.settings();
        let work = WORK.replace("4711", &self.marker());
        let run = "cofferdam run -q --apply --policy ../policy.toml --audit ../log";
        let script =
            format!("exec > ../ran; {settings}{before}\nexec {run} {isolation} -- sh -c '{work}'");
        self.place.shell(&script).stderr(Stdio::null()).spawn().unwrap()
    }

    /// The host, the supervisor, the guest and the command, as far as they exist. A container has no supervisor.
    fn lineage(&self, host: u32) -> Vec<u32> {
        let find_guest = match self.isolation {
            Isolation::Docker => {
                let own = of_owner("docker ps", "ID", host);
                format!("docker inspect -f '{{{{.State.Pid}}}}' $({own})")
            }
            // The cluster is this test's own, in its PID namespace, and runs one pod at a time.
            Isolation::Pod => format!(
                "{WITH_TOOLS}ctr -n k8s.io tasks ls | awk '/RUNNING/ {{ print $2 }}' | sort -n | tail -n 1"
            ),
            _ => return first_born(Some(host)).take(4).collect(),
        };
        let guest = self.place.sh(&find_guest).stdout.trim().parse().ok().filter(|pid| *pid != 0);
        [host].into_iter().chain(guest).chain(first_born(guest)).take(4).collect()
    }

    /// Runs `gc` until nothing of this host is left, and returns what it said.
    fn collect_garbage(&self, host: u32, round: &str) -> String {
        let mut left = format!(
            "ls -A ../../scratch; ls -A ~/.local/state/cofferdam/journals 2>/dev/null || :; find /sys/fs/cgroup -name 'cofferdam-*.{host}.*' 2>/dev/null || :; grep -F \"$TMPDIR\" /proc/self/mounts || :
            grep -las '^sleep.{}.$' /proc/[0-9]*/cmdline || :",
            self.marker()
        );
        let mut gc = self.settings();
        if self.vault.is_some() {
            left += &format!("; {gc} ls -A $XDG_RUNTIME_DIR");
        }
        if self.isolation == Isolation::Docker {
            let [containers, volumes] = [("docker ps -a", "ID"), ("docker volume ls", "Name")]
                .map(|(list, key)| of_owner(list, key, host));
            left += &format!("; {containers}; {volumes}");
        } else {
            gc += "DOCKER_HOST=unix:///none ";
        }
        let mut options = "";
        if self.isolation == Isolation::Pod {
            left += &format!("; {WITH_TOOLS}kubectl -n faults get pods -o name");
            options = CLUSTER;
        }
        let began = Instant::now();
        let mut removed = String::new();
        // A cgroup cannot be removed before the kernel has ended its processes.
        while let left = self.place.sh(&left).expect(0).stdout
            && !left.is_empty()
        {
            let collected = self.place.sh(&format!("{gc}cofferdam gc {options}"));
            removed += &collected.stdout;
            assert!(began.elapsed().as_secs() < 30, "{round}: {left}{}", collected.stderr);
        }
        removed
    }

    fn check(&self, host: u32, round: &str, tally: &mut Tally) {
        let removed = self.collect_garbage(host, round);
        let state = self.place.sh(LOOK).stdout;
        let log = self.place.sh("cat ../log || :").stdout;
        assert!(self.states.contains(&state), "{round}: {}", self.place.sh("ls -AR").stdout);
        assert!(state == self.states[0] || log.contains(r#""event":"apply""#), "{round}: {log}");
        assert!(
            self.place.sh("cat ../ran").stdout.is_empty() || log.contains("\"/bin/echo ran\""),
            "{round}: {log}"
        );
        assert_ne!(
            self.place.sh("test ! -e ../log || cofferdam audit verify ../log").code,
            1,
            "{round}"
        );
        tally.applies_settled += u32::from(removed.contains("an apply"));
        tally.leases_revoked_by_gc += u32::from(removed.contains("lease of"));
        if let Some(vault) = self.vault.as_ref().filter(|vault| vault.leases() > 0) {
            // Nobody can revoke a lease whose answer never arrived. Nobody has its secret, either.
            let issues: Vec<_> =
                log.lines().filter(|it| it.contains(r#""event":"credential""#)).collect();
            let has_arrived = issues.iter().any(|line| line.contains(r#""result":"success""#));
            assert!(!issues.is_empty() && !has_arrived, "{round}: a lease is left: {log}");
            vault.revoke_all();
            tally.leases_cut_off_while_issued += 1;
        }
    }
}

fn of_owner(list: &str, key: &str, host: u32) -> String {
    format!(
        r#"{list} --format '{{{{.{key}}}}} {{{{.Label "cofferdam.owner"}}}}' | sed -n 's/ .*\.{host}\..*//p'"#
    )
}

fn withstands_faults(place: Place, isolation: Isolation, usual_rounds: u32) {
    let rounds = rounds(usual_rounds);
    let (trial, whole) = Trial::new(place, isolation);
    let mut dice = Dice(8);
    let mut tally = Tally::default();
    let mut hosts = Vec::new();
    for round in 0..rounds {
        trial.place.sh(TREE).expect(0);
        let fault = dice.below(7) as usize;
        let moment = whole.mul_f64(dice.below(1000) as f64 / 900.0);
        let limit =
            if fault == 6 { format!("ulimit -n {}", 8 + dice.below(30)) } else { String::new() };
        let round = format!("round {round}, fault {fault} {limit}");
        let began = Instant::now();
        let mut host = trial.start(&limit);
        std::thread::sleep(moment);
        // One of them, or the host with its supervisor, or the host as soon as it applies.
        while fault == 5
            && began.elapsed() < LONGEST_RUN
            && host.try_wait().unwrap().is_none()
            && trial.place.path("home/work/d1/b").exists()
            && trial.place.path("home/work/d9/b").exists()
        {}
        let levels = [0..1, 1..2, 2..3, 3..4, 0..2, 0..1, 0..0][fault].clone();
        let lineage = match host.try_wait().unwrap() {
            Some(_) => Vec::new(),
            None if levels.end <= 1 => vec![host.id()],
            None => trial.lineage(host.id()),
        };
        levels.filter_map(|level| lineage.get(level).copied()).for_each(kill);
        assert_ne!(wait_for_end(&mut host, &round).code(), Some(101), "{round}: it panicked");
        // A command that is killed has still done a part of its work, and that part is applied.
        if fault == 3 {
            trial.place.sh(TREE).expect(0);
        }
        trial.check(host.id(), &round, &mut tally);
        hosts.push(host.id());
    }
    // An engine can finish a request after its sender has died.
    for host in
        hosts.into_iter().filter(|_| matches!(isolation, Isolation::Docker | Isolation::Pod))
    {
        trial.collect_garbage(host, "at the end");
    }
    println!("{rounds} rounds: {tally:?}");
    if rounds >= 200 {
        assert!(tally.applies_settled > 0, "no apply was ever cut off");
        assert!(tally.leases_revoked_by_gc > 0 || trial.vault.is_none(), "no lease was ever left");
    }
}

#[test]
fn no_kill_or_lack_of_descriptors_leaves_anything_half_done_or_unrecorded() {
    withstands_faults(Place::new(""), Isolation::Namespaces, 30);
}

#[test]
fn nor_on_the_landlock_tier() {
    withstands_faults(Place::new(""), Isolation::Landlock, 20);
}

/// The seeded moments seldom fall between two files of the store, so this kills before each in turn.
#[test]
fn a_kill_before_any_file_of_the_store_leaves_nothing_that_gc_cannot_remove() {
    if !is_installed("strace") {
        return;
    }
    let mut kills = 0;
    loop {
        let place = Place::new("echo old > file");
        let inject = format!("-e trace=/^rename -e inject=/^rename:signal=KILL:when={}", kills + 1);
        let run = "cofferdam run -q --tier landlock -- true";
        let ran = place.sh(&format!("strace -f -b execve -o /dev/null {inject} {run} || echo $?"));
        if ran.stdout.is_empty() {
            break;
        }
        assert_eq!(ran.stdout, "137\n", "{}", ran.stderr);
        kills += 1;
        assert!(kills < 50, "no run ever ends");
        place.wait_until(
            r#"{ DOCKER_HOST=unix:///none cofferdam gc; test -z "$(ls -A ../../scratch)"; }"#,
        );
    }
    assert!(kills > 0);
}

#[test]
fn nor_in_docker() {
    if let Some(place) = with_docker("") {
        withstands_faults(place, Isolation::Docker, 10);
    }
}

#[test]
fn nor_on_an_image_with_root_inside() {
    if let Some(place) = with_image() {
        withstands_faults(place, Isolation::Image, 15);
    }
}

#[test]
#[ignore = "scripts/test-backends runs it"]
fn nor_in_a_machine() {
    withstands_faults(with_image().unwrap(), Isolation::Machine, 20);
}

#[test]
#[ignore = "scripts/test-backends runs it, under scripts/cluster/run"]
fn nor_in_a_pod() {
    // Without this variable, kubectl would reach somebody's real cluster.
    std::env::var_os("COFFERDAM_TEST_CLUSTER").unwrap();
    let set_up = "cofferdam kubernetes manifests --namespace faults | kubectl apply -f -
        cofferdam kubernetes image ../guest.tar; ctr -n k8s.io images import ../guest.tar";
    let place = Place::new(&format!("{WITH_TOOLS}{set_up}"));
    place.wait_until(&format!("cofferdam run {} -- true", Isolation::Pod.options()));
    withstands_faults(place, Isolation::Pod, 20);
}

#[test]
fn a_full_disk_under_the_log_or_the_apply_changes_nothing_unrecorded_or_in_part() {
    if !is_root() {
        return;
    }
    let place = Place::new("mkdir ../logs");
    let script = format!(
        r#"mount -t tmpfs -o size=$1k none .; mount -t tmpfs -o size=$2k none ../logs; cd $PWD; {TREE}; before=$({LOOK})
        cofferdam run -q --apply --audit ../logs/log -- sh -c "$3" > ../ran && exit
        test "$before" = "$({LOOK})" || grep -q '"event":"apply"' ../logs/log
        test $(cat */* | sort -u | wc -l) = 1
        test ! -s ../ran || grep -q '"/bin/echo ran"' ../logs/log
        echo refused"#
    );
    std::fs::write(place.path("script"), script).unwrap();
    let outcomes = [(900, 900), (400, 900), (600, 900), (900, 4), (900, 24)].map(|(work, log)| {
        place
            .sh(&format!(
                "unshare --mount bash -e ../../script {work} {log} '{}'",
                WORK.replace("4711", "9")
            ))
            .expect(0)
            .stdout
    });
    assert_eq!(outcomes.concat(), "refused\n".repeat(4));
    place.wait_until_clean();
}
