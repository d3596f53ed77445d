//! Removes directories when this process ends, however it does. A library has no other way to run then.

use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::owner;

/// The shell leaves a child behind, which waits for the end of its input. Only directories are opened
/// up, because a file may be a hard link to one of the user's.
const SCRIPT: &str = r#"exec 3<&0
{ read -r _ <&3; find "$1"* -type d -exec chmod u+rwx {} +; rm -rf "$1"*; } &"#;

/// A shell that waits for this value to be dropped, or for this process to end.
#[derive(Debug)]
pub struct Janitor {
    _input: PipeWriter,
}

impl Janitor {
    /// It then removes each of this process's [`OwnedDirectory`](crate::OwnedDirectory) with this label.
    pub fn start(parent: &Path, label: &str) -> io::Result<Self> {
        let prefix = parent.canonicalize()?.join(format!("cofferdam-{label}-{}-", owner()));
        let (reader, writer) = io::pipe()?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", SCRIPT, "cofferdam-janitor"]).arg(prefix);
        shell.env_clear().env("PATH", "/usr/bin:/bin").current_dir("/").process_group(0);
        shell.stdin(reader).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        Ok(Self { _input: writer })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::OwnedDirectory;

    #[test]
    fn only_directories_with_its_label_go_and_only_once_it_is_dropped() {
        let parent = tempfile::Builder::new().prefix("odd *'$ name").tempdir().unwrap();
        let [own, other] =
            ["own", "other"].map(|label| OwnedDirectory::new(parent.path(), label).unwrap().keep());
        let janitor = Janitor::start(parent.path(), "own").unwrap();
        std::thread::sleep(Duration::from_millis(100));
        assert!(own.exists());
        drop(janitor);
        let is_gone = |_| {
            std::thread::sleep(Duration::from_millis(10));
            !own.exists()
        };
        assert!((0..3000).any(is_gone) && other.exists());
    }
}
