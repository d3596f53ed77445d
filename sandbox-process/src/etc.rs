//! A synthetic `/etc`: what programs need of the host's, and nothing about its users or services.

use std::fs;
use std::path::Path;

use cofferdam_host::wire::namespaces::{Node, Tree};
use cofferdam_image::etc::{Etc, HOME, name_files};
use cofferdam_runtime::backend::Spec;

use crate::layout::Layout;
use crate::packaged;

pub(crate) const GIT_IGNORE: &str = "/etc/gitignore";

/// Where the packaged files are mounted.
const PACKAGED: &str = "/run/packaged-etc";

/// The gateway writes this file, which makes Chromium trust it.
const CHROMIUM_POLICY: &str = "/dev/shm/.cofferdam/chromium.json";
const CHROMIUM_DIRECTORIES: [&str; 3] =
    ["/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing"];

const SHARED: [&str; 27] = [
    "R",
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "debian_version",
    "fonts",
    "groff",
    "java",
    "ld.so.cache",
    "localtime",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "mono",
    "os-release",
    "perl",
    "php",
    "pki/ca-trust",
    "pki/java",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "protocols",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
];

/// Directories that carry a version in their name.
const SHARED_PREFIXES: [&str; 3] = ["java-", "ld-musl-", "python3."];

/// Debian's tools for PostgreSQL expect the directories that its package has made.
const POSTGRESQL_LOGS: &str = "/var/log/postgresql";
const POSTGRESQL_SOCKETS: &str = "/run/postgresql";

pub(crate) fn add(layout: &mut Layout, has_gateway: bool, home: Option<&Path>) {
    let generator = Etc { git_ignore: GIT_IGNORE, ..Etc::default() };
    for (path, content) in generator.own_account_files().into_iter().chain(name_files(has_gateway))
    {
        // Java and ssh take the home from the list of users.
        layout.file(path, content.replace(HOME, home.and_then(Path::to_str).unwrap_or(HOME)));
    }
    layout.link("/etc/mtab", "/proc/self/mounts");
    if Path::new(POSTGRESQL_LOGS).is_dir() {
        layout.add(POSTGRESQL_LOGS, Node::Directory);
        layout.link(POSTGRESQL_SOCKETS, "/tmp");
    }
    let etc = Path::new("/etc");
    for entry in fs::read_dir(etc).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(name) = name.to_str() else { continue };
        let within = SHARED.iter().filter(|shared| shared.split('/').next() == Some(name));
        for shared in within {
            layout.mirror(&etc.join(shared));
        }
        if SHARED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            layout.mirror(&entry.path());
        } else if name == "maven" {
            // Maven insists on this file, and the host's may hold passwords.
            layout.file("/etc/maven/settings.xml", "<settings/>\n");
        }
    }
}

/// Makes Chromium trust the gateway. Only a sandbox with mounts of its own can have that.
pub(crate) fn add_browser_policy(layout: &mut Layout, spec: &Spec) {
    for directory in CHROMIUM_DIRECTORIES.iter().filter(|_| spec.traffic().is_some()) {
        let policy = Path::new(directory).join("policies/managed/cofferdam.json");
        if !layout.shows(&policy) {
            layout.link(policy, CHROMIUM_POLICY);
        }
    }
}

/// Adds the host's files that are as their packages installed them. All else in `/etc` must be planned by now.
pub(crate) fn add_packaged(layout: &mut Layout, spec: &Spec) {
    let Some(cache) = spec.cache() else { return };
    let copy = match packaged::verified_copy(cache) {
        Ok(Some(copy)) => copy,
        Ok(None) => return,
        Err(error) => return tracing::warn!(%error, "cannot copy the packaged files of /etc"),
    };
    // One mount and some links cost far less than a mount for each name.
    layout.add(PACKAGED, Node::Tree(Tree::read_only(&copy)));
    link_packaged(layout, &copy, Path::new(""));
}

fn link_packaged(layout: &mut Layout, copy: &Path, directory: &Path) {
    for entry in fs::read_dir(copy.join(directory)).into_iter().flatten().flatten() {
        let relative = directory.join(entry.file_name());
        let inside = Path::new("/etc").join(&relative);
        if layout.has(&inside) {
            continue;
        }
        if layout.has_beneath(&inside) {
            link_packaged(layout, copy, &relative);
        } else {
            layout.link(inside, Path::new(PACKAGED).join(relative));
        }
    }
}
