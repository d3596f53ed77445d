//! Runs a virtual machine's monitor on the host, so that one that is taken over finds nothing.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use cofferdam_wire::machine::{CHANNEL_DESCRIPTOR, Confinement, SCRATCH_DESCRIPTOR};
use cofferdam_wire::{Fault, decode};
use landlock::{
    ABI, Access, AccessFs, PathBeneath, RestrictionStatus, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, path_beneath_rules,
};
use rustix::process::{self, Signal};
use rustix::stdio::{dup2_stdin, dup2_stdout, stderr, stdin, stdout};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::child::Child;
use crate::error::{Context, Result, bad_frame, failure};
use crate::namespaces::identity;
use crate::{channel, seccomp, sys};

pub(crate) fn run() -> Result<()> {
    channel::set_open(false);
    sys::process::close_inherited().cannot("close inherited descriptors")?;
    sys::signals::reset_and_block();
    let plan: Confinement = decode(&channel::read_part()?).map_err(bad_frame)?;
    let jailer = process::getpid();
    if let Some(monitor) = sys::process::fork().bare()? {
        return Child(monitor).wait_for_the_end();
    }
    drop_root(plan.user)?;
    process::set_parent_process_death_signal(Some(Signal::KILL)).bare()?;
    if process::getppid() != Some(jailer) {
        return Err(failure(Fault::Other, "the sandbox was abandoned"));
    }
    let null = File::open("/dev/null").bare()?;
    crate::landlock_tier::rules::check_enforced(restrict_files(&plan))?;
    sys::process::inherit_as(stdin(), CHANNEL_DESCRIPTOR)
        .and(sys::process::inherit_as(stdout(), SCRATCH_DESCRIPTOR))
        .and(dup2_stdin(null))
        .and(dup2_stdout(stderr()))
        .bare()?;
    seccomp::monitor::install()?;
    sys::signals::set_mask(0);
    let mut argv = plan.argv.iter().map(|word| word.as_path());
    let program = argv.next().unwrap_or("".as_ref());
    Err(Command::new(program).args(argv).exec()).cannot(format_args!("run {}", program.display()))
}

/// Root's monitor owns nothing. It keeps the right to open what Landlock shows it, such as `/dev/kvm`.
fn drop_root(user: u32) -> Result<()> {
    crate::limits::forbid_core_dumps()?;
    thread::set_no_new_privs(true).bare()?;
    if !process::geteuid().is_root() {
        return thread::clear_ambient_capability_set().bare();
    }
    thread::set_thread_groups(&[])
        .and(thread::set_keep_capabilities(true))
        .cannot("drop root's groups")?;
    identity::become_user(user)?;
    let kept = CapabilitySet::DAC_OVERRIDE;
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
    )
    .and_then(|()| thread::configure_capability_in_ambient_set(kept, true))
    .cannot("drop capabilities")
}

fn restrict_files(plan: &Confinement) -> std::result::Result<RestrictionStatus, RulesetError> {
    let abi = ABI::V5;
    let use_file = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev;
    let readable = plan.readable.iter().map(|path| path.as_path());
    Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::from_read(abi)))?
        .add_rules(path_beneath_rules(plan.devices.iter().map(|path| path.as_path()), use_file))?
        .add_rule(PathBeneath::new(stdout().as_fd(), use_file))?
        .restrict_self()
}
