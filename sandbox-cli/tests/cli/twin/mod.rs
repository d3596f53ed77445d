//! A user and a named sandbox both edit, check out, stash, merge, rebase, commit and collect garbage. The
//! sandbox's steps also run in a twin, which is a plain copy of the directory, and the two must always show
//! the same. In between come syncs, applies, undos, rewinds, forks, stops and kills.
//!
//! A round is a step by each side and one such event, and a game is ten rounds on one repository.
//! `COFFERDAM_ROUNDS` sets how many rounds there are, and `COFFERDAM_FIRST_ROUND` where they start.

mod game;
mod sight;
mod steps;

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use game::Game;

use crate::setting;

const USUAL_ROUNDS: u64 = 300;
const ROUNDS_IN_A_GAME: u64 = 10;
const PLAYERS: usize = 4;

/// What must have happened, for the usual rounds to prove anything.
const EVENTS: [&str; 12] = [
    "apply",
    "apply refused",
    "apply checked exactly",
    "branch",
    "fork",
    "fork from a step",
    "kill",
    "restart",
    "rewind",
    "sync",
    "sync refused",
    "undo",
];

const FAILURE: &str = "failure";

fn play_game(seed: u64) -> Vec<&'static str> {
    let mut game = Game::new(seed);
    for round in 0..ROUNDS_IN_A_GAME {
        game.play_round(seed * ROUNDS_IN_A_GAME + round);
    }
    game.end()
}

#[test]
fn a_sandbox_shows_what_its_twin_shows_and_neither_side_loses_anything() {
    let first = setting("COFFERDAM_FIRST_ROUND", 0);
    let rounds = setting("COFFERDAM_ROUNDS", USUAL_ROUNDS);
    let next_game = AtomicU64::new(first / ROUNDS_IN_A_GAME);
    let tally = Mutex::new(BTreeMap::<&str, u32>::new());
    let play = || {
        loop {
            let seed = next_game.fetch_add(1, Relaxed);
            if seed * ROUNDS_IN_A_GAME >= first + rounds {
                return;
            }
            // A long run is to show all that is wrong, so one lost game does not end it.
            for event in catch_unwind(|| play_game(seed)).unwrap_or_else(|_| vec![FAILURE]) {
                *tally.lock().unwrap().entry(event).or_default() += 1;
            }
        }
    };
    std::thread::scope(|scope| (0..PLAYERS).for_each(|_| drop(scope.spawn(play))));
    let tally = tally.into_inner().unwrap();
    println!("{rounds} rounds: {tally:?}");
    assert!(!tally.contains_key(FAILURE), "{tally:?}");
    assert!(rounds < USUAL_ROUNDS || EVENTS.iter().all(|it| tally.contains_key(it)), "{tally:?}");
}
