//! Builds the guest as a static executable, for the library to embed.
//!
//! Cargo cannot yet depend on another package's binary, so this writes a small package around the
//! guest crate and builds it. `COFFERDAM_GUEST` names a prebuilt guest to embed instead.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The outer build's settings, which could make the guest dynamic, instrumented or unoptimized.
const NOT_INHERITED: [&str; 7] = [
    "CARGO_BUILD_",
    "CARGO_ENCODED_RUSTFLAGS",
    "CARGO_PROFILE_",
    "CARGO_TARGET_DIR",
    "RUSTC_WORKSPACE_WRAPPER",
    "RUSTC_WRAPPER",
    "RUSTFLAGS",
];

const PROFILE: &str = r#"
[profile.release]
codegen-units = 1
lto = true
opt-level = "s"
panic = "abort"
strip = true
"#;

fn main() -> Result<()> {
    println!("cargo::rerun-if-env-changed=COFFERDAM_GUEST");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let guest = match env::var_os("COFFERDAM_GUEST") {
        Some(prebuilt) => {
            watch(prebuilt.as_ref());
            fs::read(&prebuilt).map_err(|error| format!("COFFERDAM_GUEST={prebuilt:?}: {error}"))?
        }
        None if env::var_os("DOCS_RS").is_some() => Vec::new(),
        None => fs::read(build(&out)?)?,
    };
    Ok(fs::write(out.join("guest"), guest)?)
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

fn build(out: &Path) -> Result<PathBuf> {
    let package = out.join("package");
    let target = env::var("TARGET")?;
    write_package(&package, out)?;

    let mut cargo = Command::new(env::var("CARGO")?);
    for (name, _) in env::vars_os() {
        if NOT_INHERITED.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    // Without relocations, the guest starts sooner and shares its pages between sandboxes.
    let mut flags =
        vec!["-Ctarget-feature=+crt-static".to_owned(), "-Crelocation-model=static".to_owned()];
    flags.extend(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let status = cargo
        .args([
            "build",
            "--quiet",
            "--release",
            "--offline",
            "--target-dir=target",
            "--target",
            &target,
        ])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_BUILD_BUILD_DIR", "target")
        .current_dir(&package)
        .status()?;
    if !status.success() {
        let fix = "install the static C library (glibc-static), or set COFFERDAM_GUEST to a prebuilt guest";
        return Err(format!("cannot build the guest; {fix}").into());
    }
    Ok(package.join("target").join(target).join("release/guest"))
}

fn write_package(package: &Path, out: &Path) -> Result<()> {
    let guest = env::var("DEP_COFFERDAM_GUEST_DIR")?;
    let wire = env::var("DEP_COFFERDAM_WIRE_DIR")?;
    for source in [&guest, &wire] {
        watch(&Path::new(source).join("src"));
        watch(&Path::new(source).join("Cargo.toml"));
    }
    let manifest = format!(
        "[workspace]\n[package]\nname = \"guest\"\nedition = \"2024\"\n\
         [dependencies]\ncofferdam-guest = {{ path = {guest:?} }}\n\
         [patch.crates-io]\ncofferdam-wire = {{ path = {wire:?} }}\n{PROFILE}"
    );
    fs::create_dir_all(package.join("src"))?;
    fs::write(package.join("Cargo.toml"), manifest)?;
    fs::write(
        package.join("src/main.rs"),
        "fn main() { std::process::exit(cofferdam_guest::main()) }",
    )?;
    // The outer build's lock file names versions that are certain to have been downloaded.
    if let Some(lock) =
        out.ancestors().map(|above| above.join("Cargo.lock")).find(|lock| lock.is_file())
    {
        fs::write(package.join("Cargo.lock"), fs::read(lock)?)?;
    }
    Ok(())
}
