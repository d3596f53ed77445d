//! A run that was cut off is not taken for finished, and one that was not loses no output.

use crate::Place;

#[test]
fn work_that_was_cut_off_is_saved_and_not_applied() {
    let place = Place::new("seq 3 > data");
    for (options, rest, status) in [
        ("--timeout 500ms", "sleep 30", 124),
        ("--disk 20MiB", "head -c 50M /dev/zero > /tmp/dump; true", 123),
        ("", "kill -9 $$", 137),
    ] {
        let run = format!("cofferdam run --apply {options} -- sh -c 'echo half > data; {rest}'");
        place.sh(&run).expect(status).says("nothing is applied, because the command was cut off");
        place.sh("cat data").prints("1\n2\n3\n");
        place.sh("cofferdam diff").shows("+half");
    }
    place
        .sh("cofferdam run --apply -- sh -c 'echo whole > data; exit 3' || cat data")
        .prints("whole\n");
}

#[test]
fn a_filter_is_waited_for_and_a_server_is_not() {
    let place = Place::new("");
    place.sh("cofferdam run -- bash -c 'exec > >(sort -n | { sleep 0.5; cat; }); seq 200000' | wc -l").prints("200000\n");
    place
        .sh("timeout 8 cofferdam run -- sh -c 'sleep 60 & echo started'")
        .expect(0)
        .prints("started\n");
    place
        .sh("echo | timeout 8 cofferdam run -- sh -c 'exec 3<&0; sleep 60 <&3 & echo started'")
        .expect(0);
}
