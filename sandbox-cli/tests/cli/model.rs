//! A user and a sandbox edit, rename, remove and commit at random, the user also during the apply, and the
//! application is killed at any moment. Nothing that either last wrote may be lost.
//!
//! Every write adds a line that no other write has. `COFFERDAM_ROUNDS` sets how many rounds there are,
//! and `COFFERDAM_FIRST_ROUND` the first seed.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::{Dice, Place, setting};

const FILES: [&str; 6] = ["a", "b", "c", "d/a", "d/b", "new"];
const USUAL_ROUNDS: u64 = 200;

#[derive(Debug, Clone, Copy)]
enum Step {
    Append(&'static str),
    /// As an editor saves: a new file takes the old one's name.
    Prepend(&'static str),
    Rename(&'static str, &'static str),
    Remove(&'static str),
    Commit,
    Branch,
}

impl Step {
    fn draw(dice: &mut Dice, has_git: bool) -> Self {
        let [file, other] = [(); 2].map(|()| FILES[dice.below(FILES.len() as u64) as usize]);
        match dice.below(if has_git { 11 } else { 8 }) {
            0..3 => Self::Append(file),
            3..6 => Self::Prepend(file),
            6 if file != other => Self::Rename(file, other),
            6 | 7 => Self::Remove(file),
            8 | 9 => Self::Commit,
            _ => Self::Branch,
        }
    }

    fn script(self, word: &str) -> String {
        match self {
            Self::Append(file) => format!("echo {word} >> {file}"),
            Self::Prepend(file) => {
                format!("{{ echo {word}; cat {file} || :; }} > {word} && mv {word} {file}")
            }
            Self::Rename(from, to) => format!("mv {from} {to}"),
            Self::Remove(file) => format!("rm {file}"),
            Self::Commit => {
                format!("git add -A -- . ':!.cofferdam*' && git commit -q --allow-empty -m {word}")
            }
            Self::Branch => format!("git checkout -qb {word}"),
        }
    }
}

/// What one side has written, and has not itself removed since.
#[derive(Debug, Default)]
struct Ledger {
    lines: BTreeMap<&'static str, Vec<String>>,
    commits: Vec<String>,
}

impl Ledger {
    fn note(&mut self, step: Step, word: String) {
        match step {
            Step::Append(file) | Step::Prepend(file) => {
                self.lines.entry(file).or_default().push(word)
            }
            Step::Rename(from, to) => {
                let moved = self.lines.remove(from).unwrap_or_default();
                self.lines.insert(to, moved);
            }
            Step::Remove(file) => drop(self.lines.remove(file)),
            Step::Commit => self.commits.push(word),
            Step::Branch => {}
        }
    }

    /// For a step that may or may not have been taken.
    fn note_uncertain(&mut self, step: Step) {
        if let Step::Rename(_, file) | Step::Remove(file) = step {
            self.lines.remove(file);
        }
    }
}

#[derive(Debug, Default)]
struct Tally {
    runs_killed: u32,
    applies_killed: u32,
    steps_during_applies: u32,
    applied: u32,
    merged: u32,
    conflicts: u32,
}

struct Round<'a> {
    place: &'a Place,
    work: PathBuf,
    dice: Dice,
    has_git: bool,
    words: u32,
    user: Ledger,
    sandbox: Ledger,
    /// Lines that the user wrote to a file that had just been displaced. The saved work may have those.
    late_lines: Vec<String>,
    history: Vec<String>,
    tally: &'a mut Tally,
}

impl Round<'_> {
    fn next_step(&mut self, side: &str) -> (Step, String) {
        self.words += 1;
        let step = Step::draw(&mut self.dice, self.has_git);
        let word = format!("{side}-{}-word", self.words);
        self.history.push(format!("{word}: {step:?}"));
        (step, word)
    }

    /// A program with the place's environment, and with no shell to start first.
    fn command(&self, program: &str, args: &[&str]) -> Command {
        let shell = self.place.shell("");
        let mut command = Command::new(program);
        for (name, value) in shell.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.args(args).current_dir(&self.work).stdin(Stdio::null());
        command
    }

    fn output(&mut self, program: &str, args: &[&str]) -> crate::Ran {
        let ran = crate::Ran::from(self.command(program, args).output().unwrap());
        assert_ne!(ran.code, 101, "{}", ran.stderr);
        self.history.push(format!("{program} {args:?}: {}", ran.stderr));
        ran
    }

    /// Files are changed from this process, so that the change lands inside an apply's short steps.
    fn user_acts(&mut self) {
        let (step, word) = self.next_step("user");
        let line = format!("{word}\n");
        let path = |file: &str| self.work.join(file);
        let result = match step {
            Step::Append(file) => (|| {
                let mut opened = fs::File::options().append(true).create(true).open(path(file))?;
                opened.write_all(line.as_bytes())?;
                if fs::metadata(path(file)).ok().map(|now| now.ino())
                    != Some(opened.metadata()?.ino())
                {
                    self.late_lines.push(word.clone());
                }
                Ok(())
            })(),
            Step::Prepend(file) => {
                let draft = self.place.path("home/draft");
                fs::write(&draft, line + &fs::read_to_string(path(file)).unwrap_or_default())
                    .unwrap();
                fs::rename(draft, path(file))
            }
            Step::Rename(from, to) => fs::rename(path(from), path(to)),
            Step::Remove(file) => fs::remove_file(path(file)),
            Step::Commit | Step::Branch => {
                match self.output("sh", &["-c", &step.script(&word)]).code {
                    0 => Ok(()),
                    _ => Err(std::io::ErrorKind::Other.into()),
                }
            }
        };
        if result.is_ok() {
            self.user.note(step, word);
        }
    }

    fn run(&mut self) {
        let mut arguments = vec!["run", "-q", "--", "sh"];
        if self.dice.below(2) == 0 {
            arguments.insert(1, "--apply");
        }
        let mut command = self.command("cofferdam", &arguments);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut input = child.stdin.take().unwrap();
        let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
        writeln!(input, "echo ready").unwrap();
        answers.next().unwrap().unwrap();

        for _ in 0..1 + self.dice.below(6) {
            if self.dice.below(4) == 0 {
                self.user_acts();
            }
            let (step, word) = self.next_step("sandbox");
            writeln!(input, "{}; echo $?", step.script(&word)).unwrap();
            if self.dice.below(20) == 0 {
                std::thread::sleep(Duration::from_micros(self.dice.below(5000)));
                self.sandbox.note_uncertain(step);
                self.tally.runs_killed += 1;
                return self.kill(child);
            }
            if answers.next().unwrap().unwrap() == "0" {
                self.sandbox.note(step, word);
            }
        }
        drop(input);
        if self.dice.below(6) == 0 {
            std::thread::sleep(Duration::from_micros(self.dice.below(40_000)));
            self.tally.runs_killed += 1;
            return self.kill(child);
        }
        self.disturb(child);
    }

    fn kill(&mut self, mut child: Child) {
        self.history.push("killed".into());
        child.kill().unwrap();
        child.wait().unwrap();

        // A program that it was just starting shares its locks, and so keeps its work running, until the exec.
        let began = Instant::now();
        let all_work = fs::read_dir(self.place.path("home/.local/state/cofferdam/work"));
        for work in all_work.unwrap().flatten() {
            let Ok(live) = fs::File::open(work.path().join("live")) else { continue };
            while live.try_lock_shared().is_err() {
                assert!(began.elapsed().as_secs() < 30, "it stays running: {:#?}", self.history);
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Once the apply has made its plan, the user acts, and it may be killed.
    fn disturb(&mut self, mut child: Child) {
        let began = Instant::now();
        while !is_staging(&self.work) {
            if child.try_wait().unwrap().is_some() {
                return;
            }
            assert!(began.elapsed() < Duration::from_secs(120), "it hangs: {:#?}", self.history);
            std::thread::sleep(Duration::from_micros(300));
        }
        for _ in 0..self.dice.below(3) {
            std::thread::sleep(Duration::from_micros(self.dice.below(1500)));
            self.user_acts();
            self.tally.steps_during_applies += 1;
        }
        if self.dice.below(3) == 0 {
            std::thread::sleep(Duration::from_micros(self.dice.below(4000)));
            self.tally.applies_killed += 1;
            return self.kill(child);
        }
        assert_ne!(child.wait().unwrap().code(), Some(101));
    }

    fn play(&mut self) {
        self.run();
        if self.dice.below(2) == 0 {
            let child =
                self.command("cofferdam", &["apply"]).stderr(Stdio::null()).spawn().unwrap();
            self.disturb(child);
        }
        // This also settles an apply that was killed.
        let last = self.output("cofferdam", &["apply"]);
        self.tally.applied += u32::from(last.code == 0);
        self.tally.merged += u32::from(last.stderr.contains("merged"));
        self.tally.conflicts += u32::from(last.stderr.contains("conflict"));
    }

    /// Returns what is wrong.
    fn check(&mut self) -> Vec<String> {
        let mut wrong = Vec::new();
        let mut found = text_beneath(&self.work);
        let mut subjects = String::new();
        if self.has_git {
            let checked = self.output("git", &["fsck", "--no-dangling"]);
            if checked.code != 0 {
                wrong.push(format!("git fsck: {}{}", checked.stdout, checked.stderr));
            }
            subjects = self.output("git", &["log", "--all", "--format=%s"]).stdout;
        }
        let missing = |words: &[&String], text: &str| -> Vec<String> {
            words
                .iter()
                .filter(|word| !text.contains(word.as_str()))
                .map(|word| word.to_string())
                .collect()
        };
        let lines_of =
            |ledger: &Ledger| -> Vec<String> { ledger.lines.values().flatten().cloned().collect() };

        // The saved work is no place for a line of the user's: an apply must notice it, and stop.
        let (late, own): (Vec<_>, Vec<_>) =
            lines_of(&self.user).into_iter().partition(|word| self.late_lines.contains(word));
        wrong.extend(missing(&own.iter().collect::<Vec<_>>(), &found));
        wrong.extend(missing(&self.user.commits.iter().collect::<Vec<_>>(), &subjects));
        if !late.is_empty() {
            let store = text_beneath(&self.place.path("home/.local"));
            wrong.extend(missing(&late.iter().collect::<Vec<_>>(), &(store + &found)));
        }

        let sandboxs = lines_of(&self.sandbox);
        if !missing(&sandboxs.iter().collect::<Vec<_>>(), &found).is_empty() {
            found += &self.output("cofferdam", &["diff"]).stdout;
        }
        if self.has_git && !missing(&sandboxs.iter().collect::<Vec<_>>(), &found).is_empty() {
            found += &self.output("git", &["log", "--all", "-p", "--format="]).stdout;
        }
        wrong.extend(missing(&sandboxs.iter().collect::<Vec<_>>(), &found));
        if !missing(&self.sandbox.commits.iter().collect::<Vec<_>>(), &subjects).is_empty() {
            subjects += &self.output("cofferdam", &["diff", "--stat"]).stdout;
        }
        wrong.extend(missing(&self.sandbox.commits.iter().collect::<Vec<_>>(), &subjects));
        if is_staging(&self.work) {
            wrong.push("an apply is left unfinished".into());
        }
        wrong
    }
}

fn is_staging(work: &Path) -> bool {
    let mut entries = fs::read_dir(work).unwrap().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().starts_with(".cofferdam-apply-"))
}

/// The content of every file outside `.git`.
fn text_beneath(directory: &Path) -> String {
    let entries =
        fs::read_dir(directory).unwrap().flatten().filter(|entry| entry.file_name() != ".git");
    let text_of = |entry: fs::DirEntry| match entry.file_type().unwrap() {
        kind if kind.is_dir() => text_beneath(&entry.path()),
        kind if kind.is_file() => String::from_utf8_lossy(&fs::read(entry.path()).unwrap()).into(),
        _ => String::new(),
    };
    entries.map(text_of).collect()
}

#[test]
fn nothing_that_either_side_last_wrote_is_ever_lost() {
    let first = setting("COFFERDAM_FIRST_ROUND", 0);
    let rounds = setting("COFFERDAM_ROUNDS", USUAL_ROUNDS);
    let place = Place::new(
        "mkdir d; for file in a b c d/a d/b; do seq 12 | sed \"s|^|$file |\" > $file; done; cp -a . ../plain
        git init -q -b main --template=; git config maintenance.auto false; git add -A; git commit -qm first; cp -a . ../git",
    );
    let mut tally = Tally::default();
    for seed in first..first + rounds {
        let mut dice = Dice(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let has_git = dice.below(2) == 0;
        let template = if has_git { "git" } else { "plain" };
        place.sh(&format!("cd ..; rm -rf work .local; cp -a {template} work")).expect(0);
        let mut round = Round {
            place: &place,
            work: place.path("home/work"),
            dice,
            has_git,
            words: 0,
            user: Ledger::default(),
            sandbox: Ledger::default(),
            late_lines: Vec::new(),
            history: Vec::new(),
            tally: &mut tally,
        };
        round.play();
        let wrong = round.check();
        assert!(wrong.is_empty(), "round {seed} lost {wrong:?}\n{}", round.history.join("\n"));
    }
    println!("{rounds} rounds: {tally:?}");
    let Tally { runs_killed, applies_killed, steps_during_applies, applied, merged, conflicts } =
        tally;
    let has_done_all =
        ![runs_killed, applies_killed, steps_during_applies, applied, merged, conflicts]
            .contains(&0);
    assert!(has_done_all || rounds < USUAL_ROUNDS, "{tally:?}");
    place.sh("DOCKER_HOST=unix:///none cofferdam gc").expect(0);
    place.wait_until_clean();
}
