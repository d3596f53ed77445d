//! The profile that lets a program make user namespaces where AppArmor restricts those, as on Ubuntu.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::text::printable;
use crate::{Error, Result};

/// Where the profile is kept, so that it is loaded at each boot.
pub const PROFILE_FILE: &str = "/etc/apparmor.d/cofferdam";

/// The text of the profile for the program at this path.
pub fn profile(program: &Path) -> String {
    let mut pattern = String::new();
    for letter in printable(program).chars() {
        pattern.extend("\"*?[]{}^".contains(letter).then_some('\\'));
        pattern.push(letter);
    }
    format!(
        "abi <abi/4.0>,\ninclude <tunables/global>\nprofile cofferdam \"{pattern}\" flags=(unconfined) {{\n  userns,\n}}\n"
    )
}

/// Loads the profile, and then keeps it in [`PROFILE_FILE`]. Only root can.
pub fn install(program: &Path) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::Unavailable {
            reason: "only root can install an AppArmor profile".into(),
            fix: "run this with sudo".into(),
        });
    }
    let text = profile(program);
    let cannot_write = |error| Error::io("write", PROFILE_FILE, error);
    let load = || {
        let (input, mut writer) = std::io::pipe()?;
        std::io::Write::write_all(&mut writer, text.as_bytes())?;
        drop(writer);
        Command::new("apparmor_parser").arg("--replace").stdin(input).stdout(Stdio::null()).output()
    };
    let loaded = load().map_err(|error| Error::io("run", "apparmor_parser", error))?;
    if !loaded.status.success() {
        return Err(Error::Unavailable {
            reason: format!(
                "AppArmor refuses the profile: {}",
                String::from_utf8_lossy(&loaded.stderr).trim()
            ),
            fix: "only AppArmor 4 restricts user namespaces, and needs it".into(),
        });
    }
    std::fs::write(PROFILE_FILE, text).map_err(cannot_write)
}
