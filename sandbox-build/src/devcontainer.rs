//! Takes an image, or the build of one, from `devcontainer.json`. That file is the project's and not the user's, so
//! nothing in it runs on the host, reads the host's variables or names a path outside the project.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::{ImageBuild, text};

const PLACES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];
/// These are for an editor, so a sandbox lacks nothing without them.
const FOR_EDITORS: [&str; 7] = [
    "$schema",
    "customizations",
    "extensions",
    "name",
    "portsAttributes",
    "settings",
    "shutdownAction",
];

/// What a project's `devcontainer.json` says about its image.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Devcontainer {
    /// Where the image comes from.
    pub image: DevcontainerImage,
    /// A sentence that names the settings which are not used, if there are any.
    pub note: Option<String>,
}

/// The image of a [`Devcontainer`].
#[derive(Debug, Clone)]
pub enum DevcontainerImage {
    /// It has this name, which is no path.
    Named(String),
    /// It is to be built.
    Build(ImageBuild),
}

#[derive(Deserialize)]
struct Written {
    image: Option<String>,
    #[serde(default)]
    build: WrittenBuild,
    /// Older files have this and the context outside `build`.
    #[serde(rename = "dockerFile")]
    dockerfile: Option<PathBuf>,
    context: Option<PathBuf>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
struct WrittenBuild {
    dockerfile: Option<PathBuf>,
    context: Option<PathBuf>,
    target: Option<String>,
    #[serde(default)]
    args: BTreeMap<String, String>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Devcontainer {
    /// Reads `.devcontainer/devcontainer.json` or `.devcontainer.json` in a project's directory.
    pub fn read(project: impl AsRef<Path>) -> Result<Self> {
        let project = project.as_ref();
        let project = project.canonicalize().map_err(|error| Error::io("read", project, error))?;
        let found = PLACES.iter().map(|place| project.join(place)).find(|file| file.exists());
        let file =
            found.ok_or_else(|| refusal(&project, format!("it has no {}", PLACES.join(" or "))))?;
        let text = text::read(&within(&project, &file)?)?;
        let written = jsonc_parser::parse_to_serde_value(&text, &Default::default());
        let written: Written = written.map_err(|error| refusal(&file, error))?;
        Ok(Self { note: written.note(), image: written.into_image(&project, &file)? })
    }
}

impl Written {
    fn note(&self) -> Option<String> {
        let is_empty = |value: &Value| value.as_object().is_some_and(|table| table.is_empty());
        let mut unused = Vec::new();
        for (name, value) in self.others.iter().chain(&self.build.others) {
            if !FOR_EDITORS.contains(&name.as_str()) && !is_empty(value) {
                unused.push(printable(name));
            }
        }
        let names = unused.join(", ");
        (!names.is_empty())
            .then(|| format!("of devcontainer.json, only the image is used, and not {names}"))
    }

    fn into_image(self, project: &Path, file: &Path) -> Result<DevcontainerImage> {
        let mut values = self.image.iter().chain(self.build.args.values());
        if let Some(value) = values.find(|value| value.contains("${")) {
            return Err(refusal(file, format!("{value} has a variable, which is not supported")));
        }
        let Some(dockerfile) = self.build.dockerfile.or(self.dockerfile) else {
            return match self.image {
                Some(name) if !cofferdam_image::name::is_path(name.as_ref()) => {
                    Ok(DevcontainerImage::Named(name))
                }
                Some(name) => {
                    Err(refusal(file, format!("the image {name} is a path, and no name")))
                }
                None => Err(refusal(
                    file,
                    "it has neither image nor build.dockerfile; Compose is not supported",
                )),
            };
        };
        let beside = file.parent().unwrap_or(project);
        let context = beside.join(self.build.context.or(self.context).unwrap_or_default());
        let mut build = ImageBuild::new(within(project, &context)?);
        build = build.file(within(project, &beside.join(dockerfile))?);
        build.target = self.build.target;
        build.arguments = self.build.args;
        Ok(DevcontainerImage::Build(build))
    }
}

fn within(project: &Path, path: &Path) -> Result<PathBuf> {
    let real = path.canonicalize().map_err(|error| Error::io("read", path, error))?;
    if !real.starts_with(project) {
        return Err(refusal(path, "it leads out of the project"));
    }
    Ok(real)
}

fn refusal(path: &Path, reason: impl std::fmt::Display) -> Error {
    Error::invalid("devcontainer", format!("{}: {reason}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Devcontainer> {
        let outside = tempfile::tempdir().unwrap();
        let own = outside.path().join("project/.devcontainer");
        std::fs::create_dir_all(&own).unwrap();
        std::fs::write(own.join("devcontainer.json"), text).unwrap();
        std::fs::write(own.join("Dockerfile"), "").unwrap();
        std::os::unix::fs::symlink(outside.path(), own.join("link")).unwrap();
        Devcontainer::read(outside.path().join("project"))
    }

    #[test]
    fn a_file_with_comments_is_read_and_what_is_not_used_is_named() {
        let text = "\u{feff}{\r\n// the image\r\n\"image\": \"python:3\", \"name\": \"a\", \"features\": {},\r\n\
                    \"initializeCommand\": \"touch x\", /* and */ \"mounts\": [\"/:/host\"],}";
        let found = read(text).unwrap();
        assert!(matches!(&found.image, DevcontainerImage::Named(name) if name == "python:3"));
        assert!(found.note.unwrap().ends_with("and not initializeCommand, mounts"));
        let built = read(r#"{"build": {"dockerfile": "Dockerfile", "context": ".."}}"#).unwrap();
        assert!(
            matches!(built.image, DevcontainerImage::Build(it) if it.context.ends_with("project"))
        );
        assert_eq!(built.note, None);
    }

    #[test]
    fn nothing_of_the_host_can_be_named() {
        for (text, cause) in [
            (r#"{"image": "/"}"#, "is a path"),
            (
                r#"{"build": {"dockerfile": "Dockerfile", "context": "../.."}}"#,
                "out of the project",
            ),
            (r#"{"build": {"dockerfile": "Dockerfile", "context": "link"}}"#, "out of the project"),
            (r#"{"build": {"dockerfile": "/etc/passwd"}}"#, "out of the project"),
            (
                r#"{"dockerFile": "Dockerfile", "build": {"args": {"A": "${localEnv:HOME}"}}}"#,
                "has a variable",
            ),
            (r#"{"dockerComposeFile": "compose.yml"}"#, "Compose is not supported"),
            ("{\n\"image\": 3}", "line 2"),
            (&"[".repeat(100_000), "devcontainer.json"),
        ] {
            let error = read(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
