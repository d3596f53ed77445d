//! Carries out a `RUN`, in a sandbox of its own.

use std::path::PathBuf;

use cofferdam_image::set_up;
use cofferdam_image::store::{Steps, UnpackedImage};
use cofferdam_process::ProcessBackend;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Command, Error, Result};
use serde::Serialize;

use crate::accounts;
use crate::dockerfile::Program;
use crate::settings::Settings;
use crate::words::Variables;

/// A sandbox has values of its own for these, whatever its image says.
const NOT_INHERITED: [&str; 6] = ["HOME", "USER", "LOGNAME", "SHELL", "CARGO_HOME", "GOPATH"];
/// This is in the sandbox's workspace, which is no part of the image.
const SCRIPT: &str = "script";

/// All that decides what a `RUN` does to the files beneath it.
#[derive(Serialize)]
pub(crate) struct Run {
    argv: Vec<String>,
    script: Option<String>,
    variables: Variables,
    directory: PathBuf,
    user: String,
    /// Without a range of ids, a change of owner is lost.
    has_real_ids: bool,
}

impl Run {
    pub(crate) fn new(
        program: &Program,
        settings: &Settings,
        base: &UnpackedImage,
    ) -> Result<Self, String> {
        let (uid, gid) = accounts::owner(base, settings.user())?;
        let has_group = settings.user().contains(':');
        Ok(Self {
            argv: settings.argv(program),
            script: if let Program::Script(text) = program { Some(text.clone()) } else { None },
            variables: settings.variables(),
            directory: settings.locate(".")?,
            user: if has_group { format!("{uid}:{gid}") } else { uid.to_string() },
            has_real_ids: cofferdam_image::ids::available().is_some(),
        })
    }

    /// Returns the new image, and the files that were left out of it because they hold a secret.
    pub(crate) async fn carry_out(
        &self,
        (steps, key): (&Steps, &str),
        spec: &Spec,
        base: UnpackedImage,
    ) -> Result<(UnpackedImage, Vec<PathBuf>)> {
        let backend = ProcessBackend::new().defer_removal(true);
        let sandbox = backend.create_on_image(&spec.for_build(), base.clone()).await?;
        let make = async {
            let mut command = Command::new(self.argv.first().map_or("", String::as_str));
            command = command.args(self.argv.iter().skip(1));
            if let Some(text) = &self.script {
                let path = sandbox.workspace().join(SCRIPT);
                sandbox.write(&path, text).await?;
                sandbox.set_mode(&path, 0o755).await?;
                command = Command::new(path);
            }
            set_up::execute(&*sandbox, self.surround(command, &base), steps.observer()).await?;
            sandbox.stop().await?;
            steps.add_changes(key, base.clone(), &*sandbox).await
        };
        let made = make.await;
        let destroyed = sandbox.destroy().await;
        let (image, saved) = made.map_err(|error| match error {
            Error::Invalid { reason, .. } => Error::other(reason),
            other => other,
        })?;
        destroyed.map(|_| (image, saved.left_out))
    }

    /// What the image has already is left to the sandbox, where it yields to the gateway's variables.
    fn surround(&self, mut command: Command, base: &UnpackedImage) -> Command {
        for (name, value) in &self.variables {
            let is_inherited =
                base.env().get(std::ffi::OsStr::new(name)).is_some_and(|own| *own == **value);
            if !is_inherited || NOT_INHERITED.contains(&name.as_str()) {
                command = command.env(name, value);
            }
        }
        command.current_dir(&self.directory).user(&self.user)
    }
}
