//! Images that are made here, and a registry to put them in.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cofferdam::ProcessBackend;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::servers::{Daemon, free_port, programs};
use crate::support::on_host;

pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// Something that `scripts/tools` builds as root. In CI, the test fails without it.
pub(crate) fn fetched(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("COFFERDAM_TOOLS").map(|tools| Path::new(&tools).join(name));
    let path = path.filter(|path| path.exists());
    if path.is_none() {
        assert!(std::env::var_os("CI").is_none(), "there is no {name}");
        let test = std::thread::current();
        writeln!(
            std::io::stderr(),
            "NOT RUN: {} needs {name}, which scripts/test builds as root",
            test.name().unwrap()
        )
        .ok();
    }
    path
}

/// A large image is unpacked once for all tests, with the tools or else in this user's home.
pub(crate) fn on_debian(archive: &str) -> Option<ProcessBackend> {
    static BACKENDS: std::sync::Mutex<Vec<(String, ProcessBackend)>> =
        std::sync::Mutex::new(Vec::new());
    let path = fetched(archive)?;
    let mut backends = BACKENDS.lock().unwrap();
    if backends.iter().all(|(known, _)| known != archive) {
        backends
            .push((archive.into(), ProcessBackend::new().image(&path).cache_dir(shared_cache())));
    }
    backends.iter().find(|(known, _)| known == archive).map(|(_, backend)| backend.clone())
}

fn shared_cache() -> PathBuf {
    let tools = PathBuf::from(std::env::var_os("COFFERDAM_TOOLS").unwrap());
    let is_ours = tools.metadata().unwrap().uid() == rustix::process::geteuid().as_raw();
    if is_ours {
        tools.join("image-cache")
    } else {
        std::env::home_dir().unwrap().join(".cache/cofferdam-tests")
    }
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// A layer of files, each with its content. A content that starts with `->` or `=>` is a symbolic or a
/// hard link. Names are written as they are, however wrong.
pub(crate) fn layer(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let (kind, content) = match content {
            [b'-', b'>', target @ ..] => (
                tar::EntryType::Symlink,
                header.set_link_name_literal(target).map(|()| &[][..]).unwrap(),
            ),
            [b'=', b'>', target @ ..] => (
                tar::EntryType::Link,
                header.set_link_name_literal(target).map(|()| &[][..]).unwrap(),
            ),
            content => (tar::EntryType::Regular, *content),
        };
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_mtime(1);
        header.set_cksum();
        archive.append(&header, content).unwrap();
    }
    archive.into_inner().unwrap()
}

pub(crate) fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(3));
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn zstd(plain: &[u8]) -> Vec<u8> {
    zstd::encode_all(plain, 1).unwrap()
}

/// An image's documents and layers.
pub(crate) struct Built {
    pub(crate) manifest: Vec<u8>,
    /// The configuration, and then the layers.
    pub(crate) blobs: Vec<Vec<u8>>,
}

/// Each layer is given as it is stored, and in its plain form.
pub(crate) fn build(layers: &[(&[u8], &[u8])], env: &[&str]) -> Built {
    let diff_ids: Vec<_> = layers.iter().map(|(_, plain)| digest(plain)).collect();
    let config = json!({ "os": "linux", "architecture": ARCHITECTURE, "config": { "Env": env }, "rootfs": { "type": "layers", "diff_ids": diff_ids } });
    let config = config.to_string().into_bytes();
    let describe_layer = |(stored, _): &(&[u8], &[u8])| {
        let ending = match stored[0] {
            0x1f => "+gzip",
            0x28 => "+zstd",
            _ => "",
        };
        describe(&format!("application/vnd.oci.image.layer.v1.tar{ending}"), stored)
    };
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": describe("application/vnd.oci.image.config.v1+json", &config),
        "layers": layers.iter().map(describe_layer).collect::<Vec<_>>(),
    });
    let blobs =
        [config].into_iter().chain(layers.iter().map(|(stored, _)| stored.to_vec())).collect();
    Built { manifest: manifest.to_string().into(), blobs }
}

fn describe(kind: &str, blob: &[u8]) -> Value {
    json!({ "mediaType": kind, "digest": digest(blob), "size": blob.len() })
}

/// An index whose first image is for another processor.
pub(crate) fn index(foreign: &Built, own: &Built) -> Vec<u8> {
    let entries = [("s390x", foreign), (ARCHITECTURE, own)].map(|(architecture, image)| {
        let mut entry = describe(MANIFEST, &image.manifest);
        entry["platform"] = json!({ "os": "linux", "architecture": architecture });
        entry
    });
    json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": entries }).to_string().into()
}

impl Built {
    pub(crate) fn write_layout(&self, directory: &Path) {
        std::fs::create_dir_all(directory.join("blobs/sha256")).unwrap();
        for blob in self.blobs.iter().chain([&self.manifest]) {
            std::fs::write(directory.join("blobs").join(digest(blob).replace(':', "/")), blob)
                .unwrap();
        }
        let index =
            json!({ "schemaVersion": 2, "manifests": [describe(MANIFEST, &self.manifest)] });
        std::fs::write(directory.join("index.json"), index.to_string()).unwrap();
        std::fs::write(directory.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
    }
}

/// Debian's docker-registry. With a login, the user is `me` and the password `word`.
pub(crate) struct Registry {
    pub(crate) port: u16,
    _daemon: Daemon,
    pub(crate) directory: TempDir,
}

impl Registry {
    pub(crate) fn start(needs_login: bool) -> Option<Self> {
        let [program] = programs(["docker-registry"])?;
        let directory = TempDir::new().unwrap();
        let port = free_port();
        // The bcrypt of "word", as the registry wants it.
        on_host(
            directory.path(),
            r#"perl -e 'print "me:", crypt("word", q($2b$04$abcdefghijklmnopqrstuu)), "\n"' > users"#,
        );
        let mut config = json!({ "version": 0.1, "http": { "addr": format!("127.0.0.1:{port}") }, "storage": { "filesystem": { "rootdirectory": "data" } } });
        if needs_login {
            config["auth"] = json!({ "htpasswd": { "realm": "test", "path": "users" } });
        }
        std::fs::write(directory.path().join("registry.yml"), config.to_string()).unwrap();
        let _daemon = Daemon::start(&program, "serve registry.yml", directory.path(), port);
        Some(Self { port, _daemon, directory })
    }

    /// Returns the image's name.
    pub(crate) async fn push(&self, repository: &str, tag: &str, image: &Built) -> String {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        for blob in &image.blobs {
            let url = format!("http://127.0.0.1:{}/v2/{repository}/blobs/uploads/", self.port);
            let begun = client.post(url).basic_auth("me", Some("word")).send().await.unwrap();
            let url = format!(
                "{}&digest={}",
                begun.headers()["location"].to_str().unwrap(),
                digest(blob)
            );
            let request = client.put(url).basic_auth("me", Some("word")).body(blob.clone());
            request.send().await.unwrap().error_for_status().unwrap();
        }
        self.push_manifest(repository, tag, MANIFEST, &image.manifest).await
    }

    pub(crate) async fn push_manifest(
        &self,
        repository: &str,
        tag: &str,
        kind: &str,
        manifest: &[u8],
    ) -> String {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let url = format!("http://127.0.0.1:{}/v2/{repository}/manifests/{tag}", self.port);
        let request = client.put(url).basic_auth("me", Some("word")).header("content-type", kind);
        request.body(manifest.to_vec()).send().await.unwrap().error_for_status().unwrap();
        format!("127.0.0.1:{}/{repository}:{tag}", self.port)
    }

    /// Where the registry keeps a blob.
    pub(crate) fn file_of(&self, blob: &[u8]) -> PathBuf {
        let digits = &digest(blob)["sha256:".len()..];
        self.directory
            .path()
            .join(format!("data/docker/registry/v2/blobs/sha256/{}/{digits}/data", &digits[..2]))
    }
}

/// Serves the Debian packages that `scripts/tools` has fetched. Returns the server and its URL.
pub(crate) fn package_repository(logs: &Path) -> Option<(Daemon, String)> {
    let packages = fetched("repository")?;
    let [python] = programs(["python3"])?;
    let port = free_port();
    let arguments =
        format!("-m http.server --bind 127.0.0.1 --directory {} {port}", packages.display());
    Some((Daemon::start(&python, &arguments, logs, port), format!("http://127.0.0.1:{port}")))
}
