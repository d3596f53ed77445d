//! What is added to an image: the guest, and a user with a name, a home and a workspace.

use std::io::{self, Read};

use bollard::query_parameters::{
    DownloadFromContainerOptionsBuilder, UploadToContainerOptionsBuilder,
};
use cofferdam_host::wire::contained::{CPU_DIRECTORY, CPU_FILES};
use cofferdam_image::etc::{self, ACCOUNT_FILES, Etc, HOME, User};
use cofferdam_image::{GUEST_PATH, SUDO_PATH};
use cofferdam_runtime::{Error, Result, WORKSPACE};
use cofferdam_workspace::{LINKED_GIT, tar_header};
use futures_util::StreamExt;
use tar::EntryType;

use crate::engine::{Engine, status};

const LARGEST_FILE: usize = 4 << 20;

#[derive(Debug)]
pub(super) enum Layer {
    GuestOnly,
    /// The workspace is the first of the directories.
    Whole {
        user: Option<User>,
        directories: Vec<String>,
        links_workspace: bool,
        has_gateway: bool,
    },
}

impl Layer {
    /// Where volumes go. A new one takes the owner and the content of the image's directory.
    fn directories(&self) -> Vec<(&str, u32)> {
        match self {
            Self::GuestOnly => Vec::new(),
            Self::Whole { directories, .. } => {
                let owned =
                    [HOME, LINKED_GIT].into_iter().chain(directories.iter().map(String::as_str));
                [("/tmp", 0o1777)].into_iter().chain(owned.map(|path| (path, 0o755))).collect()
            }
        }
    }

    /// Puts a file in place of each of those that is not empty, and says whether there was any. That
    /// needs a layer of its own: within one, not every storage driver hides the old content.
    pub(super) async fn clear(&self, engine: &Engine, container: &str) -> Result<bool> {
        let mut archive = Archive(tar::Builder::new(Vec::new()));
        let mut is_changed = false;
        for (path, mode) in self.directories() {
            let start = download(engine, container, path, 16 << 10).await?;
            if tar::Archive::new(&start[..])
                .entries()
                .is_ok_and(|mut entries| entries.nth(1).is_some())
            {
                archive.add(path, mode, User::ROOT, Some(b""))?;
                is_changed = true;
            }
        }
        if is_changed { archive.upload(engine, container).await.map(|()| true) } else { Ok(false) }
    }

    /// Writes it into a container that is not running. Returns the user that it was made for.
    pub(super) async fn write(
        &self,
        engine: &Engine,
        container: &str,
        named_user: &str,
    ) -> Result<Option<User>> {
        let mut archive = Archive(tar::Builder::new(Vec::new()));
        archive.add(GUEST_PATH, 0o755, User::ROOT, Some(engine.guest()?.executable()))?;
        // Docker mounts its own over it. Podman does not, where there is no network.
        let (path, content) = etc::resolv_conf();
        archive.add(path, 0o644, User::ROOT, Some(content.as_bytes()))?;
        for (name, target) in CPU_FILES {
            archive.add_link(&format!("{CPU_DIRECTORY}/{name}"), target)?;
        }
        let mut chosen = None;
        if let Self::Whole { user, directories, links_workspace, has_gateway } = self {
            let [users, groups, git] = ACCOUNT_FILES.map(|path| read_file(engine, container, path));
            let (users, groups, git) = tokio::try_join!(users, groups, git)?;
            let user = user.unwrap_or_else(|| unprivileged(named_user, &users, &groups));
            chosen = Some(user);
            let generator = Etc { user, ..Etc::default() };
            let files = generator.account_files([&users, &groups, &git]);
            archive.add_link(SUDO_PATH, GUEST_PATH)?;
            if *links_workspace {
                archive.add_link(WORKSPACE, &directories[0])?;
            }
            for (path, content) in files.into_iter().chain([etc::roots_apt_settings(*has_gateway)])
            {
                archive.add(path, 0o644, User::ROOT, Some(content.as_bytes()))?;
            }
            for (path, mode) in self.directories() {
                archive.add(path, mode, user, None)?;
            }
        }
        archive.upload(engine, container).await.map(|()| chosen)
    }
}

/// The image's own user, who owns its files, unless that is root.
fn unprivileged(named: &str, users: &str, groups: &str) -> User {
    let (user, group) = named.split_once(':').unwrap_or((named, ""));
    let field = |table: &str, name: &str, index: usize| {
        let mut entries = table.lines().map(|line| line.split(':').collect::<Vec<_>>());
        entries
            .find(|fields| fields[0] == name || fields.get(2) == Some(&name))?
            .get(index)?
            .parse::<u32>()
            .ok()
    };
    let Some(uid) = user.parse().ok().or(field(users, user, 2)).filter(|uid| *uid != 0) else {
        return User::SANDBOX;
    };
    let gid = group.parse().ok().or(field(groups, group, 2)).or(field(users, user, 3));
    User { uid, gid: gid.filter(|gid| *gid != 0).unwrap_or(uid) }
}

/// The archive of a path, or more than `enough` of its start. Empty if there is no such path.
async fn download(engine: &Engine, container: &str, path: &str, enough: usize) -> Result<Vec<u8>> {
    let options = DownloadFromContainerOptionsBuilder::new().path(path).build();
    let mut stream = std::pin::pin!(engine.api.download_from_container(container, Some(options)));
    let mut packed = Vec::new();
    while packed.len() <= enough
        && let Some(piece) = stream.next().await
    {
        match piece {
            Err(error) if status(&error) == Some(404) => break,
            piece => packed.extend(piece.map_err(engine.failed("read the image"))?),
        }
    }
    Ok(packed)
}

/// Returns an empty string unless the path is a regular file.
async fn read_file(engine: &Engine, container: &str, path: &str) -> Result<String> {
    let packed = download(engine, container, path, LARGEST_FILE).await?;
    if packed.len() > LARGEST_FILE {
        return Err(Error::invalid("image", format!("its {path} exceeds 4 MiB")));
    }
    let mut archive = tar::Archive::new(&packed[..]);
    let mut content = Vec::new();
    let first = archive.entries().ok().and_then(|mut entries| entries.next()?.ok());
    first
        .filter(|entry| entry.header().entry_type().is_file())
        .map(|mut entry| entry.read_to_end(&mut content));
    Ok(String::from_utf8_lossy(&content).into())
}

struct Archive(tar::Builder<Vec<u8>>);

impl Archive {
    async fn upload(self, engine: &Engine, container: &str) -> Result<()> {
        let bytes = self.0.into_inner().map_err(cannot_pack)?;
        let options = UploadToContainerOptionsBuilder::new().path("/").build();
        let uploading = engine.api.upload_to_container(
            container,
            Some(options),
            bollard::body_full(bytes.into()),
        );
        uploading.await.map_err(engine.failed("add the guest to the image"))
    }

    fn add_link(&mut self, path: &str, target: &str) -> Result<()> {
        let mut header = tar_header(EntryType::Symlink, 0o777, (0, 0), 0);
        self.0.append_link(&mut header, path.trim_start_matches('/'), target).map_err(cannot_pack)
    }

    /// Adds a file or, if there is no content, a directory.
    fn add(&mut self, path: &str, mode: u32, owner: User, content: Option<&[u8]>) -> Result<()> {
        let kind = if content.is_some() { EntryType::Regular } else { EntryType::Directory };
        let content = content.unwrap_or_default();
        let mut header = tar_header(kind, mode, (owner.uid, owner.gid), content.len() as u64);
        self.0.append_data(&mut header, path.trim_start_matches('/'), content).map_err(cannot_pack)
    }
}

fn cannot_pack(error: io::Error) -> Error {
    Error::io("pack", "the image's new layer", error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_user_is_taken_unless_it_is_root_under_any_name() {
        let users = "root:x:0:0::/:\ntoor:x:0:0::/:\napp:x:501:20::/:\n\nodd";
        let groups = "staff:x:50:\nwheel:x:0:";
        for (named, expected) in [
            ("", "1000:1000"),
            ("root", "1000:1000"),
            ("0:0", "1000:1000"),
            ("toor", "1000:1000"),
            ("unknown", "1000:1000"),
            ("odd", "1000:1000"),
            ("app", "501:20"),
            ("501", "501:20"),
            ("app:staff", "501:50"),
            ("app:wheel", "501:501"),
            ("7", "7:7"),
        ] {
            assert_eq!(unprivileged(named, users, groups).to_string(), expected, "{named}");
        }
    }
}
