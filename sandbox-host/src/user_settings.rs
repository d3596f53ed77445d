//! Gives a sandbox the user's time zone, and the description of the user's terminal.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use cofferdam_image::etc::SETTINGS_DIRECTORY;
use cofferdam_runtime::backend::Spec;

use crate::Launch;

const SYSTEM_DESCRIPTIONS: [&str; 3] = ["/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo"];

/// Every system has these.
const USUAL_TERMINALS: [&str; 6] =
    ["dumb", "linux", "screen", "screen-256color", "xterm", "xterm-256color"];

/// A compiled description starts with one of these.
const MAGIC_NUMBERS: [[u8; 2]; 2] = [[0x1a, 0x01], [0x1e, 0x02]];

pub(crate) fn add(spec: &Spec, launch: &mut Launch, has_image: bool) {
    if !launch.is_for_the_caller() {
        return;
    }
    // With no image, the sandbox has the host's `/etc/localtime`.
    if let Some(zone) = env::var_os("TZ").or_else(|| has_image.then(machines_zone).flatten()) {
        launch.env.insert("TZ".into(), zone);
    }
    if let Some((name, description)) = terminal_description(has_image) {
        let directory = spec.gate().real_path(SETTINGS_DIRECTORY).join("terminfo");
        launch.files.push((directory.join(&name[..1]).join(&name), description));
        // The empty entry at the end stands for the system's own.
        launch.env.insert("TERMINFO_DIRS".into(), format!("{}:", directory.display()).into());
    }
}

/// Returns `None` for UTC, which leaves an image as it is.
fn machines_zone() -> Option<OsString> {
    let target = fs::read_link("/etc/localtime").ok()?;
    let (_, zone) = target.to_str()?.split_once("zoneinfo/")?;
    (!zone.ends_with("UTC")).then(|| zone.into())
}

/// The name and the description of the terminal, if the sandbox may lack that.
fn terminal_description(has_image: bool) -> Option<(String, Vec<u8>)> {
    let name = env::var("TERM").ok()?;
    let first = *name.as_bytes().first()?;
    if !first.is_ascii_alphanumeric() || name.contains('/') || USUAL_TERMINALS.contains(&&*name) {
        return None;
    }
    let mut places = Vec::from_iter(env::var_os("TERMINFO").map(PathBuf::from));
    places.extend(env::home_dir().map(|home| home.join(".terminfo")));
    places.extend(env::split_paths(&env::var_os("TERMINFO_DIRS").unwrap_or_default()));
    if has_image {
        places.extend(SYSTEM_DESCRIPTIONS.map(PathBuf::from));
    }
    // macOS names the shelf by the letter's code.
    let shelves = [name[..1].to_owned(), format!("{first:02x}")];
    let read = |place: &Path| {
        shelves.iter().find_map(|shelf| fs::read(place.join(shelf).join(&name)).ok())
    };
    let description =
        places.iter().filter(|place| place.is_absolute()).find_map(|place| read(place))?;
    MAGIC_NUMBERS.iter().any(|magic| description.starts_with(magic)).then_some((name, description))
}
