//! A synthetic `/etc`: what programs need of the host's, and nothing about its users or services.

use std::fs;
use std::path::Path;

use cofferdam_image::etc::{Etc, name_files};

use crate::layout::Layout;

pub(crate) const GIT_IGNORE: &str = "/etc/gitignore";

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

pub(crate) fn add(layout: &mut Layout, has_gateway: bool) {
    let generator = Etc { git_ignore: GIT_IGNORE, ..Etc::default() };
    for (path, content) in generator.own_account_files().into_iter().chain(name_files(has_gateway))
    {
        layout.file(path, content);
    }
    layout.link("/etc/mtab", "/proc/self/mounts");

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
