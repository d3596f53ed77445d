//! The guest's executables, which are embedded in this crate.

use std::sync::OnceLock;

use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Error, Result};
use sha2::{Digest, Sha256};

/// The guest, as a static executable for the architecture that this library was built for.
pub static GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

/// Where a container has the guest.
pub const GUEST_PATH: &str = "/.cofferdam-guest";

/// Where a sandbox on an image has the link to the guest that is its `sudo`.
pub const SUDO_PATH: &str = "/usr/local/bin/sudo";

/// The architecture that this library was built for, as images name it.
pub const ARCHITECTURE: &str = NATIVE.in_images;

/// One architecture's two names.
#[derive(Debug, Clone, Copy)]
struct Names {
    in_images: &'static str,
    in_rust: &'static str,
}

const X86_64: Names = Names { in_images: "amd64", in_rust: "x86_64" };
const AARCH64: Names = Names { in_images: "arm64", in_rust: "aarch64" };
const NATIVE: Names = if cfg!(target_arch = "aarch64") { AARCH64 } else { X86_64 };
const OTHER: Names = if cfg!(target_arch = "aarch64") { X86_64 } else { AARCH64 };

static GUESTS: [Guest; 2] = [
    Guest { names: NATIVE, executable: GUEST, digest: OnceLock::new() },
    Guest {
        names: OTHER,
        executable: include_bytes!(concat!(env!("OUT_DIR"), "/other-guest")),
        digest: OnceLock::new(),
    },
];

/// The guest for one architecture. An engine or a cluster need not have the host's.
pub struct Guest {
    names: Names,
    /// Empty if this build has none.
    executable: &'static [u8],
    digest: OnceLock<String>,
}

impl Guest {
    /// The guest for the architecture that this library was built for.
    pub fn native() -> &'static Self {
        &GUESTS[0]
    }

    /// The guest for an architecture, under the name that an image or the kernel gives it.
    pub fn for_architecture(name: &str) -> Result<&'static Self> {
        let is_named = |guest: &&Self| [guest.names.in_images, guest.names.in_rust].contains(&name);
        match GUESTS.iter().find(is_named) {
            Some(guest) if !guest.executable.is_empty() => Ok(guest),
            Some(Self { names: Names { in_rust, .. }, .. }) => Err(Error::Unavailable {
                reason: format!(
                    "the sandbox would run on {name}, and this build has no guest for that"
                ),
                fix: format!(
                    "run \"rustup target add {in_rust}-unknown-linux-musl\" and build again, or build with COFFERDAM_GUEST_{} naming a prebuilt guest",
                    in_rust.to_uppercase()
                ),
            }),
            None => Err(Error::Unavailable {
                reason: format!(
                    "the sandbox would run on {}, for which there is no guest",
                    printable(name)
                ),
                fix: "use an engine or a node on amd64 or arm64".into(),
            }),
        }
    }

    /// Its architecture, as images name it.
    pub fn architecture(&self) -> &'static str {
        self.names.in_images
    }

    /// The static executable.
    pub fn executable(&self) -> &'static [u8] {
        self.executable
    }

    /// The executable's SHA-256, in hexadecimal.
    pub fn digest(&self) -> &str {
        self.digest.get_or_init(|| hex::encode(Sha256::digest(self.executable)))
    }
}

impl std::fmt::Debug for Guest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the guest for {}", self.architecture())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_is_found_under_both_names_and_a_missing_one_names_its_target() {
        for name in [NATIVE.in_images, NATIVE.in_rust] {
            assert!(Guest::for_architecture(name).unwrap().executable() == GUEST);
        }
        assert!(Guest::for_architecture("s390x").unwrap_err().to_string().contains("s390x"));
        match Guest::for_architecture(OTHER.in_images) {
            Ok(other) => {
                assert!(other.executable().starts_with(b"\x7fELF") && other.executable() != GUEST)
            }
            Err(error) => {
                let command = format!("rustup target add {}-unknown-linux-musl", OTHER.in_rust);
                assert!(error.to_string().contains(&command), "{error}");
            }
        }
    }
}
