//! Kills while a named sandbox that holds work is applied, stopped or started.

use std::process::Stdio;
use std::time::{Duration, Instant};

use super::{LOOK, TREE, WORK, first_born, kill, rounds, wait_for_end};
use crate::named::supervisor;
use crate::{Dice, Place};

const STEPS: [&str; 3] = ["apply", "stop", "start"];
const REMOVE: &str = "cofferdam rm dev; cofferdam rm $(ls ~/.local/state/cofferdam/work)";
const NO_ENGINE: &str = "export DOCKER_HOST=unix:///none";

/// Makes the sandbox `dev` with all of the work done, ready for this step.
fn prepare(place: &Place, step: &str) {
    let work = WORK.replace("4711", "47119");
    place
        .sh(&format!("{TREE}; cofferdam create dev; cofferdam exec dev -- sh -c '{work}'"))
        .expect(0);
    if step == "start" {
        place.sh("cofferdam stop dev").expect(0);
    }
}

fn duration_of(place: &Place, step: &str) -> Duration {
    prepare(place, step);
    let began = Instant::now();
    place.sh(&format!("cofferdam {step} dev")).expect(0);
    let took = began.elapsed();
    place.sh(&format!("cofferdam apply dev; {REMOVE}")).expect(0);
    took
}

#[test]
fn no_kill_costs_a_named_sandbox_its_work() {
    let place = Place::new("");
    let before = place.sh(&format!("{TREE}; {LOOK}")).stdout;
    let durations = STEPS.map(|step| duration_of(&place, step));
    let after = place.sh(LOOK).stdout;
    assert_ne!(before, after);

    let mut dice = Dice(9);
    for round in 0..rounds(15) {
        let step = dice.below(3) as usize;
        // The client, the named sandbox's supervisor, the backend's supervisor, or the guest.
        let victim = dice.below(4) as usize;
        let round = format!("round {round}: victim {victim} during {}", STEPS[step]);
        prepare(&place, STEPS[step]);
        let mut client = place.shell(&format!("exec cofferdam {} dev", STEPS[step]));
        let mut client = client.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(durations[step].mul_f64(dice.below(1000) as f64 / 900.0));
        let served_by = supervisor(&place).map(|pid| pid.as_raw_pid() as u32);
        [client.id()]
            .into_iter()
            .chain(first_born(served_by))
            .nth(victim)
            .into_iter()
            .for_each(kill);
        assert_ne!(wait_for_end(&mut client, &round).code(), Some(101), "{round}");

        // A start whose client was killed may still be under way, so this is tried until it holds.
        place.wait_until(&format!(
            "{NO_ENGINE}; cofferdam stop dev; cofferdam gc; cofferdam ls | grep '^dev *stopped'"
        ));
        let state = place.sh(LOOK).stdout;
        assert!(state == before || state == after, "{round}: it is half applied");
        let listed = place.sh("cofferdam ls --json | grep -c '\"id\"'").stdout;
        assert_eq!(listed, "1\n", "{round}: there is half-made work");
        let finished = place.sh(&format!("cofferdam start dev; cofferdam apply dev; {REMOVE}"));
        assert_eq!(finished.code, 0, "{round}: {}", finished.stderr);
        assert_eq!(place.sh(LOOK).stdout, after, "{round}: work is lost");
        place.wait_until(&format!(
            "{NO_ENGINE}; cofferdam gc; test -z \"$(ls -A $TMPDIR; grep -las '^sleep.47119.$' /proc/[0-9]*/cmdline)\""
        ));
    }
}
