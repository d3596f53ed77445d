//! Compiles rules to classic BPF. Existing compilers cannot express user notification.

use libc::{BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, sock_filter};

#[cfg(target_arch = "x86_64")]
const NATIVE_ABI: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const NATIVE_ABI: u32 = 0xc000_00b7;

// Offsets in `struct seccomp_data`, on a little-endian machine.
const NUMBER: u32 = 0;
const ABI: u32 = 4;
const ARGUMENTS: u32 = 16;

#[derive(Clone, Copy)]
pub(super) enum Verdict {
    Allow,
    Fail(i32),
    Notify,
    Kill,
}

/// A test of one argument. Integers are compared by their low half, as the kernel reads them.
#[derive(Clone, Copy)]
pub(super) enum Test {
    Equals(u32, u32),
    AnyBit(u32, u32),
    NoBit(u32, u32),
    /// Each of two arguments has any of its bits.
    BitsOfBoth((u32, u32), (u32, u32)),
    NullPointer(u32),
    /// The sixth argument is the guest's pass.
    Pass(u64),
}

#[derive(Clone, Default)]
pub(super) struct Filter {
    rules: Vec<(u32, Vec<sock_filter>)>,
}

impl Filter {
    /// The first test that holds decides, and `otherwise` if none does. It replaces an earlier rule.
    pub(super) fn rule(&mut self, number: i64, tests: &[(Test, Verdict)], otherwise: Verdict) {
        let mut code = Vec::new();
        for &(test, verdict) in tests {
            let low = |argument| load(ARGUMENTS + 8 * argument);
            let whole = |argument, value: u64| {
                let high = load(ARGUMENTS + 8 * argument + 4);
                let first = value as u32;
                let second = (value >> 32) as u32;
                [low(argument), jump(BPF_JEQ, first, 0, 3), high, jump(BPF_JEQ, second, 0, 1)]
            };
            match test {
                Test::Equals(at, value) => code.extend([low(at), jump(BPF_JEQ, value, 0, 1)]),
                Test::AnyBit(at, bits) => code.extend([low(at), jump(BPF_JSET, bits, 0, 1)]),
                Test::NoBit(at, bits) => code.extend([low(at), jump(BPF_JSET, bits, 1, 0)]),
                Test::BitsOfBoth((first, first_bits), (second, second_bits)) => code.extend([
                    low(first),
                    jump(BPF_JSET, first_bits, 0, 3),
                    low(second),
                    jump(BPF_JSET, second_bits, 0, 1),
                ]),
                Test::NullPointer(at) => code.extend(whole(at, 0)),
                Test::Pass(pass) => code.extend(whole(5, pass)),
            }
            code.push(finish(verdict));
        }
        code.push(finish(otherwise));
        self.rules.retain(|(known, _)| *known != number as u32);
        self.rules.push((number as u32, code));
    }

    pub(super) fn rules(&mut self, numbers: &[i64], tests: &[(Test, Verdict)], otherwise: Verdict) {
        for &number in numbers {
            self.rule(number, tests, otherwise);
        }
    }

    /// Calls without a rule are allowed up to `newest`. That bound also shuts out the x32 ABI.
    pub(super) fn compile(mut self, newest: u32) -> Vec<sock_filter> {
        self.rules.sort_unstable_by_key(|(number, _)| *number);
        let mut code = vec![
            load(ABI),
            jump(BPF_JEQ, NATIVE_ABI, 1, 0),
            finish(Verdict::Kill),
            load(NUMBER),
            jump(BPF_JGT, newest, 0, 1),
            finish(Verdict::Fail(libc::ENOSYS)),
        ];
        code.extend(search(&self.rules));
        code
    }
}

/// A binary search, because the kernel runs the filter for every call number as it installs it.
fn search(rules: &[(u32, Vec<sock_filter>)]) -> Vec<sock_filter> {
    let mut code = Vec::new();
    if rules.len() <= 8 {
        for (number, body) in rules {
            code.push(jump(BPF_JEQ, *number, 0, body.len() as u8));
            code.extend(body);
        }
        code.push(finish(Verdict::Allow));
    } else {
        let (below, above) = rules.split_at(rules.len() / 2);
        let below = search(below);
        code.extend([jump(BPF_JGE, above[0].0, 0, 1), jump(BPF_JA, below.len() as u32, 0, 0)]);
        code.extend(below);
        code.extend(search(above));
    }
    code
}

fn load(offset: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_LD | libc::BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

fn jump(condition: u32, k: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | condition) as u16, jt: if_true, jf: if_false, k }
}

fn finish(verdict: Verdict) -> sock_filter {
    let k = match verdict {
        Verdict::Allow => libc::SECCOMP_RET_ALLOW,
        Verdict::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Verdict::Notify => libc::SECCOMP_RET_USER_NOTIF,
        Verdict::Kill => libc::SECCOMP_RET_KILL_PROCESS,
    };
    sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k }
}
