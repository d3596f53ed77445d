//! One repository, its sandbox and that sandbox's twin.

use std::process::Stdio;
use std::time::Duration;

use cofferdam::Command;
use cofferdam::remote::Registry;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::sight::{LOOK, Side, Sight, Words, merged, words_in};
use super::steps;
use crate::{Dice, Place, Ran};

pub(super) struct Game {
    place: Place,
    dice: Dice,
    user: Side,
    /// What the twin shows, and so what the sandbox must show.
    twin: Side,
    /// The lines that both sides last had in common. They are not known once a part of the work has
    /// gone to a branch of its own.
    common: Option<Words>,
    /// A release without `sync` has no `--branch` either, and speaks another protocol.
    has_sync: bool,
    events: Vec<&'static str>,
    /// Each step since the last sync or apply that a round has left, with what the twin showed then. A copy of
    /// that twin is named after it.
    steps: Vec<(u64, Sight)>,
    history: Vec<String>,
}

impl Game {
    pub(super) fn new(seed: u64) -> Self {
        let place =
            Place::new(&format!("{}; cp -a . ../twin; cofferdam create dev -q", steps::SET_UP));
        let mut game = Self {
            has_sync: place.sh("cofferdam sync --help").code == 0,
            place,
            dice: Dice(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)),
            user: Side::default(),
            twin: Side::default(),
            common: None,
            events: Vec::new(),
            steps: Vec::new(),
            history: Vec::new(),
        };
        game.user.see(game.look_at_user());
        game.twin.see(game.user.now.clone());
        game.common = Some(game.user.now.lines());
        game
    }

    pub(super) fn end(mut self) -> Vec<&'static str> {
        self.compare_with_twin();
        let fsck = "git fsck --no-dangling";
        for checked in [self.place.sh(fsck), self.in_sandbox(fsck)] {
            self.check(checked.code == 0, format_args!("{}{}", checked.stdout, checked.stderr));
        }
        self.events
    }

    #[track_caller]
    fn check(&self, is_right: bool, problem: impl std::fmt::Display) {
        assert!(is_right, "{}\n{problem}", self.history.join("\n"));
    }

    #[track_caller]
    fn check_same(&self, what: &str, found: &str, expected: &str) {
        let only_in = |one: &str, other: &str| -> Vec<String> {
            one.lines()
                .filter(|line| !other.lines().any(|it| it == *line))
                .map(Into::into)
                .collect()
        };
        let extra = only_in(found, expected);
        let missing = only_in(expected, found);
        self.check(found == expected, format_args!("{what} has {extra:#?} and lacks {missing:#?}"));
    }

    #[track_caller]
    fn check_none(&self, what: &str, words: &Words) {
        self.check(words.is_empty(), format_args!("{what}: {words:?}"));
    }

    fn cofferdam(&mut self, arguments: &str) -> Ran {
        let ran = self.place.sh(&format!("cofferdam {arguments}"));
        self.history.push(format!("cofferdam {arguments}: {}", ran.stderr.trim_end()));
        ran
    }

    fn in_sandbox(&self, script: &str) -> Ran {
        let mut shell = self.place.shell(r#"cofferdam exec dev -- sh -c "$SCRIPT""#);
        shell.env("SCRIPT", script).output().unwrap().into()
    }

    fn look_at_user(&self) -> Sight {
        Sight(self.place.sh(LOOK).stdout)
    }

    fn compare_with_twin(&mut self) {
        self.check_same("the sandbox", &self.in_sandbox(LOOK).stdout, &self.twin.now.0);
    }

    fn check_user_untouched(&self) {
        self.check_same("the user's directory", &self.look_at_user().0, &self.user.now.0);
    }

    pub(super) fn play_round(&mut self, round: u64) {
        let [of_user, of_sandbox] =
            ["user", "sandbox"].map(|side| steps::draw(&mut self.dice, side, round));
        self.history.push(format!("round {round}\nuser: {of_user:?}\nsandbox: {of_sandbox:?}"));
        let script = |[edit, git]: &[String; 2]| {
            format!("{}\n{}\n{LOOK}", steps::script(edit), steps::script(git))
        };
        let sight = |output: &str| Sight(output.splitn(3, '\n').last().unwrap().into());
        self.user.see(sight(&self.place.sh(&script(&of_user)).stdout));
        let in_twin = self.place.sh(&format!("cd ../twin; {}", script(&of_sandbox))).stdout;
        self.check_same("the sandbox", &self.in_sandbox(&script(&of_sandbox)).stdout, &in_twin);
        self.twin.see(sight(&in_twin));

        let event = self.dice.below(24);
        match event {
            0..5 if self.has_sync => self.sync(),
            5..9 => self.apply(),
            9 => self.while_stopped(Self::apply),
            10 => self.while_stopped(|_| {}),
            11 if self.has_sync => self.apply_to_a_branch(round),
            12 if self.has_sync => self.fork(),
            13 => self.kill_during("stop dev"),
            14 => self.kill_during("apply dev"),
            15 if self.has_sync => self.kill_during("sync dev"),
            16..19 if self.has_sync => self.rewind(),
            19 if self.has_sync => self.while_stopped(Self::rewind),
            20 | 21 if self.has_sync => self.fork_from_a_step(),
            _ => {}
        }
        // The model does not follow what the two sides have in common back through these.
        if event < 10 || [11, 14, 15].contains(&event) {
            self.steps.clear();
        }
        if self.has_sync && self.steps.is_empty() {
            self.remember_step();
        }
    }

    fn remember_step(&mut self) {
        let history = self.place.sh("cofferdam history dev --json").expect(0).stdout;
        let step = serde_json::from_str::<Vec<serde_json::Value>>(&history).unwrap().len() as u64;
        self.place.sh(&format!("rm -rf ../twin-{step}; cp -a ../twin ../twin-{step}")).expect(0);
        self.steps.push((step, self.twin.now.clone()));
    }

    fn draw_step(&mut self) -> Option<(u64, Sight)> {
        self.steps.get(self.dice.below(self.steps.len().max(1) as u64) as usize).cloned()
    }

    fn rewind(&mut self) {
        let Some((step, sight)) = self.draw_step() else { return };
        self.remember_step();
        let ran = self.cofferdam(&format!("rewind dev {step}"));
        self.check(ran.code == 0, "it cannot be rewound");
        self.place.sh(&format!("rm -rf ../twin; cp -a ../twin-{step} ../twin")).expect(0);
        self.twin.see(sight);
        self.events.push("rewind");
    }

    fn fork_from_a_step(&mut self) {
        let Some((step, sight)) = self.draw_step() else { return };
        self.cofferdam(&format!("fork dev fork --step {step} -q")).expect(0);
        let mut look = self.place.shell(r#"cofferdam exec fork -- sh -c "$SCRIPT""#);
        let seen =
            Ran::from(look.env("SCRIPT", format!("{LOOK}; rm -r .git/objects")).output().unwrap());
        self.cofferdam("rm fork").expect(0);
        self.check_same("the fork", &seen.stdout, &sight.0);
        self.events.push("fork from a step");
    }

    fn while_stopped(&mut self, act: impl FnOnce(&mut Self)) {
        self.cofferdam("stop dev").expect(0);
        act(self);
        let started = self.cofferdam("start dev");
        self.check(started.code == 0, "it does not start");
        self.events.push("restart");
    }

    /// Only a conflict and an unfinished operation are reasons to refuse.
    fn check_refusal(&self, ran: &Ran) {
        let is_unfinished = self.user.now.is_unfinished() || self.twin.now.is_unfinished();
        let is_sound =
            ran.stderr.contains("conflict") || (is_unfinished && ran.stderr.contains("middle of"));
        self.check(is_sound, "it was refused for no good reason");
    }

    /// Returns whether the lines are known that a merge must give.
    fn check_merged(&mut self, ran: &Ran, after: &Sight, [ours, theirs]: [Words; 2]) -> bool {
        let is_partial = ["cofferdam/", "host/", "of its own", "not written"]
            .iter()
            .any(|it| ran.stderr.contains(it));
        let Some(common) = self.common.take().filter(|_| !is_partial) else { return false };
        let expected = merged(&common, &ours, &theirs);
        self.check_none("the merge has too much", &(&after.lines() - &expected));
        self.check_none("the merge has too little", &(&expected - &after.lines()));
        self.common = Some(theirs);
        true
    }

    fn apply(&mut self) {
        let ran = self.cofferdam("apply dev");
        if ran.code != 0 {
            self.check_refusal(&ran);
            self.events.push("apply refused");
            return self.check_user_untouched();
        }
        let after = self.look_at_user();
        self.check_none("the user has lost", &self.user.lost(&after, &self.twin));
        let missed = self.user.missed(&after, &self.twin);
        if !missed.is_empty() {
            let history = self.place.sh("git log --all --patch --cc").stdout;
            self.check_none("the user has not got", &(&missed - &words_in(&history, &["-line"])));
        }
        let common_before = self.common.clone();
        if self.check_merged(&ran, &after, [self.user.now.lines(), self.twin.now.lines()]) {
            self.events.push("apply checked exactly");
        }
        self.events.push("apply");
        if after != self.user.now && self.dice.below(3) == 0 {
            let undone = self.cofferdam("apply dev --undo");
            self.check(undone.code == 0, "it cannot be undone");
            // An undo leaves the branches that only hold what was set aside.
            let [now, before] =
                [&self.look_at_user(), &self.user.now].map(|it| it.without_branches("cofferdam/"));
            self.check_same("the user's directory, after the undo,", &now, &before);
            self.common = common_before;
            self.events.push("undo");
            self.user.see(self.look_at_user());
        } else {
            self.user.see(after);
        }
    }

    fn apply_to_a_branch(&mut self, round: u64) {
        let branch = format!("review{round}");
        let ran = self.cofferdam(&format!("apply dev --branch {branch}"));
        let own = Sight(Vec::from_iter(self.twin.now.lines()).join("\n")).words();
        let has_no_work = ran.stderr.contains("no change") && own.is_subset(&self.user.ever);
        self.check(ran.code == 0 || has_no_work, "a branch never conflicts");
        let after = self.look_at_user();
        let [now, before] = [&after, &self.user.now].map(|it| it.without_branches(&branch));
        self.check_same("the user's checkout", &now, &before);
        if !has_no_work {
            let on_branch =
                self.place.sh(&format!("git grep -e -line {branch} | sed 's|^{branch}:|file ./|'"));
            let on_branch = Sight(on_branch.stdout).words();
            self.check_none("the branch lacks", &(&(&own - &on_branch) - &self.user.ever));
            self.events.push("branch");
        }
        self.user.see(after);
    }

    fn sync(&mut self) {
        let ran = self.cofferdam("sync dev");
        self.check_user_untouched();
        if ran.code != 0 {
            self.check_refusal(&ran);
            return self.events.push("sync refused");
        }
        let after = self.renew_twin();
        let mut missed = self.twin.missed(&after, &self.user);
        // A stash is its owner's own.
        missed.retain(|word| !word.ends_with("-stash"));
        if !missed.is_empty() {
            let history = self.in_sandbox("git log --all --patch --cc").stdout;
            let on_branches = self.place.sh("git log --branches --format=%s").stdout;
            missed.retain(|word| word.ends_with("-line") || on_branches.contains(word));
            // A file of a commit that waits beside the sandbox's branch comes when that is taken in.
            let waits = after.0.contains("refs/remotes/host/")
                || self.common.is_none()
                || ran.stderr.contains("of its own");
            missed.retain(|word| !(waits && word.ends_with("-line")));
            self.check_none(
                "the sandbox has not got",
                &(&missed - &words_in(&history, &["-line"])),
            );
        }
        self.check_merged(&ran, &after, [self.twin.now.lines(), self.user.now.lines()]);
        self.twin.see(after);
        self.events.push("sync");
    }

    /// No plain command does what a sync does, so the twin becomes a copy of the sandbox.
    fn renew_twin(&mut self) -> Sight {
        let copy = "rm -rf ../twin; mkdir ../twin; cofferdam exec dev -- tar -c . | tar -xp --no-same-owner -C ../twin";
        let after = Sight(self.place.sh(&format!("{copy}; cd ../twin; {LOOK}")).stdout);
        self.check_none("the sandbox has lost", &self.twin.lost(&after, &self.user));
        after
    }

    fn registry(&self) -> Registry {
        Registry::open(self.place.path("home/.local/state/cofferdam/sandboxes")).unwrap()
    }

    fn fork(&mut self) {
        self.history.push("fork".into());
        let seen = block_on(async {
            let fork = self.registry().connect("dev").await?.fork().await?;
            let seen = fork
                .exec(Command::shell(format!("{LOOK}; rm -r .git/objects; echo fork > a")))
                .await?;
            fork.destroy().await.map(|_| seen)
        });
        self.check_same("the fork", &seen.unwrap().stdout().to_string(), &self.twin.now.0);
        self.events.push("fork");
    }

    /// Kills the supervisor at some moment of a command, or just after it.
    fn kill_during(&mut self, arguments: &str) {
        let supervisor = block_on(self.registry().server_process("dev")).unwrap();
        let supervisor =
            pidfd_open(Pid::from_raw(supervisor as i32).unwrap(), PidfdFlags::empty()).unwrap();
        let mut command = self.place.shell(&format!("exec cofferdam {arguments}"));
        let mut client = command.stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(self.dice.below(150)));
        // It may have ended already.
        pidfd_send_signal(&supervisor, Signal::KILL).ok();
        client.wait().unwrap();
        self.history.push(format!("killed during {arguments}"));
        self.place.wait_until("cofferdam stop dev && ! cofferdam ls --json | grep '\"running\"'");
        let started = self.cofferdam("start dev");
        self.check(started.code == 0, "it does not start");

        if arguments.starts_with("sync") {
            let after = self.renew_twin();
            self.twin.see(after);
        }
        let after = self.look_at_user();
        self.check_none("the user has lost", &self.user.lost(&after, &self.twin));
        self.common.take_if(|_| arguments != "stop dev");
        self.user.see(after);
        self.events.push("kill");
    }
}

fn block_on<T>(call: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(call)
}
