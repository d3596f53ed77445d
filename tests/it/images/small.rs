//! A BusyBox image with a few users, on each backend that has root inside.

use std::sync::Arc;

use cofferdam::images::ImageStore;
use cofferdam::{
    Backend, DockerBackend, ProcessBackend, Restriction, Rules, SandboxBuilder, Verdict,
};
use tempfile::TempDir;

use crate::docker::host::{busybox, busybox_root};
use crate::support::on_host;

const FILES: &str = "mkdir -p etc root usr/local/bin opt/old/deep var/lib; echo old > opt/old/deep/file; echo a > etc/gone; chmod 700 root
    printf '#!/bin/sh\\necho tool' > root/tool; chmod 755 root/tool
    printf 'root:x:0:0::/root:/bin/sh\\napp:x:501:20::/srv:/bin/sh\\n' > etc/passwd; printf 'root:x:0:\\nstaff:x:20:\\nlogs:x:4:app\\n' > etc/group";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Process,
    Docker,
    Machine,
}

pub(super) struct Small {
    pub(super) directory: TempDir,
    pub(super) kind: Kind,
    pub(super) store: ImageStore,
    /// The name of the image on this kind of backend.
    pub(super) image: String,
}

impl Small {
    pub(super) async fn new(kind: Kind) -> Option<Self> {
        let directory = busybox_root(FILES)?;
        let store = ImageStore::open(directory.path().join("cache")).unwrap();
        store.import(directory.path().join("root.tar"), "small").await.unwrap();
        let image = if kind == Kind::Docker { busybox(FILES, &[])? } else { "small".into() };
        Some(Self { directory, kind, store, image })
    }

    pub(super) fn backend(&self, image: &str, set_up: Option<&str>) -> Arc<dyn Backend> {
        let cache = self.directory.path().join("cache");
        let script = set_up.into_iter();
        match self.kind {
            Kind::Process => {
                Arc::new(script.fold(
                    ProcessBackend::new().image(image).cache_dir(cache),
                    ProcessBackend::set_up,
                ))
            }
            Kind::Docker => Arc::new(script.fold(DockerBackend::new(image), DockerBackend::set_up)),
            Kind::Machine => Arc::new(script.fold(
                crate::vm::backend(image.as_ref(), &cache).unwrap(),
                cofferdam::VmBackend::set_up,
            )),
        }
    }

    pub(super) fn builder(&self) -> SandboxBuilder {
        let builder = SandboxBuilder::new(self.backend(&self.image, None));
        if self.kind == Kind::Docker { builder.waive(Restriction::Privileges) } else { builder }
    }

    pub(super) fn with_root(&self) -> SandboxBuilder {
        self.builder().policy(Rules::builder().root(Verdict::Allow).build().unwrap())
    }

    /// Makes a directory of the host's.
    pub(super) fn host(&self, name: &str, script: &str) -> std::path::PathBuf {
        on_host(self.directory.path(), &format!("umask 022; mkdir {name}; cd {name}; {script}"));
        self.directory.path().join(name)
    }
}

/// With subordinate ids, only the store can remove all that it has.
impl Drop for Small {
    fn drop(&mut self) {
        let store = self.store.clone();
        let cache = self.directory.path().join("cache");
        let clear = async move {
            for image in store.list().await.unwrap() {
                store.remove(image.name()).await.ok();
            }
            // A sandbox that was dropped holds its image for a moment longer.
            for _ in 0..100 {
                if on_host(&cache, "ls -d images/roots/*/owned-* 2>/dev/null || :").is_empty() {
                    break;
                }
                std::thread::sleep(std::time::Duration::from_millis(20));
                store.prune().await.ok();
            }
        };
        let runtime = || tokio::runtime::Builder::new_current_thread().build().unwrap();
        std::thread::spawn(move || runtime().block_on(clear)).join().ok();
    }
}
