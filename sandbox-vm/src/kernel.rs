//! Finds a kernel, and packs the guest and the drivers that it starts with. It blocks.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cofferdam_host::wire::machine::MODULES;
use cofferdam_image::cache::Cache;
use cofferdam_image::{GUEST, Guest};
use cofferdam_runtime::{Error, Result};

use crate::VmBackend;

/// The drivers, in the order that spares most kernels a second try. One that is not there is taken
/// to be built in.
const DRIVERS: [&str; 10] = [
    "drivers/virtio/virtio_ring",
    "drivers/virtio/virtio",
    "drivers/virtio/virtio_mmio",
    "drivers/block/virtio_blk",
    "drivers/char/virtio_console",
    "fs/overlayfs/overlay",
    "lib/crc16",
    "fs/mbcache",
    "fs/jbd2/jbd2",
    "fs/ext4/ext4",
];

#[derive(Debug)]
pub(crate) struct Kernel {
    pub(crate) image: PathBuf,
    pub(crate) initial_files: PathBuf,
}

impl Kernel {
    pub(crate) fn prepare(backend: &VmBackend, cache: &Cache) -> Result<Self> {
        let fix = "install one that you can read, such as linux-image-cloud-amd64, or name one";
        let named = backend.kernel.clone().or_else(installed);
        let named = named.ok_or_else(|| Error::Unavailable {
            reason: "/boot has no readable kernel".into(),
            fix: fix.into(),
        })?;
        let image = fs::File::open(&named).and_then(|_| named.canonicalize());
        let image = image.map_err(|error| Error::Unavailable {
            reason: format!("cannot read the kernel {} ({error})", named.display()),
            fix: fix.into(),
        })?;

        let modules = backend.modules.as_ref().map(|named| {
            named.canonicalize().map_err(|error| Error::io("read the modules in", named, error))
        });
        let modules = modules.transpose()?.or_else(|| modules_of(&image));
        let find = |driver| {
            ["ko", "ko.xz", "ko.zst", "ko.gz"].iter().find_map(|end| {
                Some(modules.as_ref()?.join(format!("kernel/{driver}.{end}")))
                    .filter(|path| path.is_file())
            })
        };
        let drivers: Vec<_> = DRIVERS.into_iter().filter_map(find).collect();
        let fill = |directory: &Path| {
            pack(&drivers, &directory.join("initial"))
                .map_err(|error| Error::io("pack the guest in", directory, error))
        };
        let entry = cache.entry(
            Guest::native().digest(),
            &drivers.iter().map(PathBuf::as_path).collect::<Vec<_>>(),
            fill,
        )?;
        Ok(Self { image, initial_files: entry.join("initial") })
    }
}

fn version(kernel: &Path) -> Option<&str> {
    kernel.file_name()?.to_str()?.strip_prefix("vmlinuz-")
}

fn installed() -> Option<PathBuf> {
    let rank = |kernel: &PathBuf| {
        let version = version(kernel).unwrap_or_default();
        let numbers = version
            .split(|letter: char| !letter.is_ascii_digit())
            .filter_map(|part| part.parse::<u64>().ok());
        (version.contains("cloud"), numbers.into_iter().collect::<Vec<_>>())
    };
    let all = fs::read_dir("/boot").ok()?.flatten().map(|entry| entry.path());
    all.filter(|path| version(path).is_some() && fs::File::open(path).is_ok()).max_by_key(rank)
}

fn modules_of(kernel: &Path) -> Option<PathBuf> {
    let top = kernel.parent()?.parent()?;
    let version = version(kernel)?;
    ["lib/modules", "usr/lib/modules"]
        .iter()
        .map(|place| top.join(place).join(version))
        .find(|path| path.is_dir())
}

/// Packs the initial files as a cpio archive in the "newc" format.
fn pack(drivers: &[PathBuf], file: &Path) -> io::Result<()> {
    let mut archive = Vec::new();
    let mut add = |name: &str, mode: usize, content: &[u8]| {
        let fields = [0, mode, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0];
        write!(archive, "070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat())?;
        for part in [content, &[]] {
            archive.resize(archive.len().next_multiple_of(4), 0);
            archive.extend(part);
        }
        io::Result::Ok(())
    };
    add("init", 0o100755, GUEST)?;
    add(MODULES, 0o40755, &[])?;
    for (number, driver) in drivers.iter().enumerate() {
        add(
            &format!("{MODULES}/{number}-{}", driver.file_name().unwrap_or_default().display()),
            0o100644,
            &fs::read(driver)?,
        )?;
    }
    add("TRAILER!!!", 0, &[])?;
    fs::write(file, archive)
}
