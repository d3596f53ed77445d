//! Medians, and the table's rows.

use std::time::Instant;

/// A time, or `None` for a peer that is not installed or that failed.
pub(crate) type Seconds = Option<f64>;

#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtMost(f64),
    SpeedAtLeast(f64),
    None,
}

pub(crate) fn timed(work: impl FnOnce()) -> Seconds {
    let began = Instant::now();
    work();
    Some(began.elapsed().as_secs_f64())
}

/// One more round than asked for comes first, to warm caches. Each round starts with another
/// contender, because one leaves the kernel with clean-up that the next one pays for.
pub(crate) fn medians<const N: usize>(
    rounds: usize,
    contenders: [&mut dyn FnMut() -> Seconds; N],
) -> [Seconds; N] {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..=rounds {
        for turn in 0..N {
            let index = if (round / N).is_multiple_of(2) {
                (round + turn) % N
            } else {
                (round + N - turn) % N
            };
            samples[index].extend(contenders[index]().filter(|_| round > 0));
        }
    }
    samples.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times.get(times.len() / 2).copied()
    })
}

fn show(time: Seconds) -> String {
    match time.map(|seconds| seconds * 1000.0) {
        Some(millis) if millis < 0.5 => format!("{:.0} µs", millis * 1000.0),
        Some(millis) if millis < 10.0 => format!("{millis:.2} ms"),
        Some(millis) => format!("{millis:.0} ms"),
        None => "not measured".into(),
    }
}

pub(crate) fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

pub(crate) fn compare(
    measure: &str,
    ours: Seconds,
    (peer, theirs): (&str, Seconds),
    target: Target,
    others: &[(&str, Seconds)],
) {
    let ratio = ours.unwrap() / theirs.unwrap();
    let (ratio, target) = match target {
        Target::AtMost(most) => {
            (format!("{ratio:.3}×"), format!("at most {most}×: {}", verdict(ratio <= most)))
        }
        Target::None => (format!("{ratio:.3}×"), "none".into()),
        Target::SpeedAtLeast(least) => (
            format!("{:.2}× the speed", 1.0 / ratio),
            format!("at least {least}×: {}", verdict(1.0 / ratio >= least)),
        ),
    };
    let others: Vec<_> =
        others.iter().map(|(name, time)| format!("{name} {}", show(*time))).collect();
    println!(
        "| {measure} | {} | {peer} {} | {ratio} | {target} | {} |",
        show(ours),
        show(theirs),
        others.join(", ")
    );
}
