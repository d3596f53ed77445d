//! What this kernel offers, and what to do when it refuses.

use cofferdam_host::LaunchError;
use std::fs;

use cofferdam_host::wire::Fault;
use cofferdam_image::ids::is_mapped_here;
use cofferdam_runtime::{Error, Result};

/// From this version on, `RLIMIT_NPROC` counts within a user namespace.
const OLDEST: (u32, u32) = (5, 14);

/// These ids are far above the ranges that distributions, systemd and container engines hand out.
const FIRST_HOST_ID: u32 = 0x7100_0000;
const NOBODY: u32 = 65534;

pub(crate) fn check_version() -> Result<()> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST {
        return Ok(());
    }
    Err(Error::Unavailable {
        reason: format!("Linux {release} is too old"),
        fix: "use Linux 5.14 or later".into(),
    })
}

/// The version of Landlock's interface, if Landlock is enabled.
#[allow(unsafe_code)]
pub(crate) fn landlock_version() -> Option<i64> {
    const ASK_FOR_VERSION: usize = 1;
    // SAFETY: with this flag and no attributes, the call touches no memory and opens nothing.
    let version = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_FOR_VERSION)
    };
    (version > 0).then_some(version)
}

/// The host user of a sandbox that root starts: its own, unless a container leaves us too few.
pub(crate) fn host_id(supervisor: u32) -> Result<Option<u32>> {
    if !rustix::process::geteuid().is_root() {
        return Ok(None);
    }
    let usable = [FIRST_HOST_ID + supervisor, NOBODY].into_iter().find(|&id| is_mapped_here(id));
    usable.map(Some).ok_or_else(|| Error::Unavailable {
        reason: "root is the only user in this user namespace, and a sandbox never runs as root"
            .into(),
        fix: "run as an ordinary user, or map more users into the namespace".into(),
    })
}

/// What would let this host make user namespaces.
pub(crate) fn way_to_namespaces() -> &'static str {
    namespace_fix(|name| {
        fs::read_to_string(format!("/proc/sys/{name}")).map(|value| value.trim().to_owned()).ok()
    })
}

pub(crate) fn explain(error: LaunchError) -> Error {
    let failure = match error {
        LaunchError::Isolation(failure) => failure,
        LaunchError::Other(error) => return error,
    };
    let fix = match failure.fault {
        Fault::Namespaces => way_to_namespaces(),
        _ => "\"cofferdam doctor\" shows what this host can do",
    };
    Error::Unavailable { reason: failure.message, fix: fix.into() }
}

fn namespace_fix(setting: impl Fn(&str) -> Option<String>) -> &'static str {
    let is = |name, value| setting(name).as_deref() == Some(value);
    if is("user/max_user_namespaces", "0") {
        "allow user namespaces with \"sysctl user.max_user_namespaces=15000\""
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "allow user namespaces with \"sysctl kernel.unprivileged_userns_clone=1\""
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "give this program an AppArmor profile with the rule \"userns,\", or run \"sysctl kernel.apparmor_restrict_unprivileged_userns=0\""
    } else {
        "a container must allow user namespaces and show all of /proc (Docker: --security-opt seccomp=unconfined \
         --security-opt apparmor=unconfined --security-opt systempaths=unconfined); elsewhere, check user.max_user_namespaces"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fix_names_the_setting_that_is_in_the_way() {
        for (name, value, expected) in [
            ("user/max_user_namespaces", "0", "max_user_namespaces=15000"),
            ("kernel/unprivileged_userns_clone", "0", "unprivileged_userns_clone=1"),
            ("kernel/apparmor_restrict_unprivileged_userns", "1", "AppArmor"),
            ("kernel/apparmor_restrict_unprivileged_userns", "0", "container"),
        ] {
            assert!(
                namespace_fix(|asked| (asked == name).then(|| value.into())).contains(expected),
                "{name}"
            );
        }
    }
}
