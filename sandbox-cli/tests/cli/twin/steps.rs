//! What either side does in its own directory. Each line, commit and stash has a word that no other has.

use crate::Dice;

const FILES: [&str; 6] = ["a", "b", "c", "d/a", "d/b", "new"];
const BRANCHES: [&str; 3] = ["main", "main", "side"];

/// With these fixed, the same steps make the same commits in the sandbox and in its twin.
const SAME_COMMITS: &str = "export LC_ALL=C GIT_EDITOR=true GIT_AUTHOR_NAME=test GIT_COMMITTER_NAME=test \
    GIT_AUTHOR_EMAIL=test@example.test GIT_COMMITTER_EMAIL=test@example.test; umask 022";

pub(super) const SET_UP: &str = "umask 022; mkdir d
    for file in a b c d/a d/b; do seq -f \"${file/\\//}%g-line\" 12 > $file; done
    git init -q -b main --template=; git config maintenance.auto false; git add -A; git commit -qm first";

fn pick(dice: &mut Dice, choices: &[&'static str]) -> &'static str {
    choices[dice.below(choices.len() as u64) as usize]
}

fn edit(dice: &mut Dice, word: &str) -> String {
    let [file, other] = [(); 2].map(|()| pick(dice, &FILES));
    let line = 1 + dice.below(12);
    match dice.below(20) {
        0..4 => format!("mkdir -p d; echo {word}-line >> {file}"),
        4..10 => format!("sed -i '{line}i {word}-line' {file}"),
        10..12 => format!("sed -i {line}d {file}"),
        12 => format!("mv {file} {other}"),
        13 => format!("rm {file}"),
        14 => format!("chmod +x {file}"),
        _ => "true".into(),
    }
}

fn git(dice: &mut Dice, word: &str) -> String {
    let branch = pick(dice, &BRANCHES);
    // Each side also takes in what the other has sent beside its own branches.
    let sent = "$(git for-each-ref --count=1 --format='%(refname)' refs/remotes/host refs/heads/cofferdam | grep . || echo main)";
    let other = pick(dice, &["main", "side", sent, sent]);
    let is_left_unfinished = dice.below(4) == 0;
    let or_abort = |operation: &str| match is_left_unfinished {
        true => format!("git {operation} {other}"),
        false => format!("git {operation} {other} || git {operation} --abort"),
    };
    match dice.below(24) {
        0..5 => format!("git add -A; git commit -m {word}-commit"),
        5 => format!("git add {}", pick(dice, &FILES)),
        6..8 => format!("git checkout {branch} || git checkout -b {branch}"),
        8..10 => format!("git stash push -m {word}-stash"),
        10..12 => "git stash pop".into(),
        12..14 => or_abort("merge"),
        14..16 => or_abort("rebase"),
        16 => "git gc --prune=now".into(),
        17 => "git merge --abort || git rebase --abort".into(),
        _ => "true".into(),
    }
}

/// An edit, and then a use of git. Either may fail.
pub(super) fn draw(dice: &mut Dice, side: &str, round: u64) -> [String; 2] {
    let word = format!("{side}{round}");
    let time = 1_700_000_000 + round;
    let dates = format!("export GIT_AUTHOR_DATE='{time} +0000' GIT_COMMITTER_DATE='{time} +0000'");
    [edit(dice, &word), format!("{dates}; {}", git(dice, &word))]
}

/// A script that runs a step, and prints only whether it succeeded.
pub(super) fn script(step: &str) -> String {
    format!("{SAME_COMMITS}; ({step}) >/dev/null 2>&1 && echo done || echo failed")
}
