//! Builds the guest as a static executable, for the library to embed.
//!
//! Cargo cannot yet depend on another package's binary, so this writes a small package around the
//! guest crate and builds it. `COFFERDAM_GUEST` names a prebuilt guest to embed instead, and
//! `COFFERDAM_GUEST_LINKER` a linker for it, if the outer build's cannot link statically.
//!
//! An engine or a cluster may have another architecture than the host. The guest for that is embedded
//! too, if its musl target is installed or `COFFERDAM_GUEST_X86_64` or `_AARCH64` names it.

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

/// Rust ships this linker, and a musl target brings its own C library. So no C toolchain is needed.
const CROSS_LINKER: &str = "rust-lld";

const PROFILE: &str = r#"
[profile.release]
codegen-units = 1
lto = true
opt-level = "s"
panic = "abort"
strip = true
"#;

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let native = env::var("CARGO_CFG_TARGET_ARCH")?;
    let other = if native == "aarch64" { "x86_64" } else { "aarch64" };
    let mut native_guest = prebuilt("COFFERDAM_GUEST", &native)?;
    let mut other_guest = prebuilt(&variable_for(other), other)?;
    if native_guest.is_none() {
        native_guest = prebuilt(&variable_for(&native), &native)?;
    }
    if native_guest.is_none() && env::var_os("DOCS_RS").is_none() {
        native_guest = build_native(&out, &native)?;
        if other_guest.is_none() {
            other_guest = build_other(&out, other)?;
        }
    }
    fs::write(out.join("guest"), native_guest.unwrap_or_default())?;
    fs::write(out.join("other-guest"), other_guest.unwrap_or_default())?;
    Ok(())
}

fn variable_for(architecture: &str) -> String {
    format!("COFFERDAM_GUEST_{}", architecture.to_uppercase())
}

fn musl_target(architecture: &str) -> String {
    format!("{architecture}-unknown-linux-musl")
}

/// The backends that run the guest on another machine all have this feature.
fn has_container_backend() -> bool {
    env::var_os("CARGO_FEATURE_NAMES").is_some()
}

/// Reads the guest that a variable names. An empty file will do for a build that is never run.
fn prebuilt(variable: &str, architecture: &str) -> Result<Option<Vec<u8>>> {
    println!("cargo::rerun-if-env-changed={variable}");
    let Some(path) = env::var_os(variable) else { return Ok(None) };
    watch(path.as_ref());
    let guest = fs::read(&path).map_err(|error| format!("{variable}={path:?}: {error}"))?;
    let machine: u16 = if architecture == "aarch64" { 183 } else { 62 };
    let fits = guest.starts_with(b"\x7fELF") && guest.get(18..20) == Some(&machine.to_le_bytes());
    if !guest.is_empty() && !fits {
        return Err(format!("{variable}={path:?} is no Linux executable for {architecture}").into());
    }
    Ok(Some(guest))
}

fn build_native(out: &Path, architecture: &str) -> Result<Option<Vec<u8>>> {
    if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        println!("cargo::rerun-if-env-changed=COFFERDAM_GUEST_LINKER");
        let linker = env::var("COFFERDAM_GUEST_LINKER").or_else(|_| env::var("RUSTC_LINKER"));
        return build(out, &env::var("TARGET")?, linker.ok()).map(Some);
    }
    let target = musl_target(architecture);
    if is_installed(&target)? {
        return build(out, &target, Some(CROSS_LINKER.into())).map(Some);
    }
    if has_container_backend() {
        println!(
            "cargo::error=the guest runs on Linux, and Rust's target for that is not installed; \
             run \"rustup target add {target}\", or set COFFERDAM_GUEST to a prebuilt guest"
        );
    }
    Ok(None)
}

/// Most builds never need this guest, so a failure to make it must not stop them.
fn build_other(out: &Path, architecture: &str) -> Result<Option<Vec<u8>>> {
    let target = musl_target(architecture);
    if !has_container_backend() || !is_installed(&target)? {
        return Ok(None);
    }
    let built = build(out, &target, Some(CROSS_LINKER.into()));
    Ok(built.inspect_err(|error| println!("cargo::warning={target}: {error}")).ok())
}

fn is_installed(target: &str) -> Result<bool> {
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    let targets = Path::new(String::from_utf8(sysroot)?.trim_end()).join("lib/rustlib");
    // rustup changes this file when it adds a target.
    if targets.join("components").exists() {
        watch(&targets.join("components"));
    }
    Ok(targets.join(target).exists())
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

fn build(out: &Path, target: &str, linker: Option<String>) -> Result<Vec<u8>> {
    // Each profile and each choice of features has an `out` of its own, and the guest is the same for all.
    let target_directory = out.ancestors().find(|above| above.join(".rustc_info.json").exists());
    let package = target_directory.unwrap_or(out).join("guest-package");
    fs::create_dir_all(&package)?;
    let turn = fs::File::open(&package)?;
    turn.lock()?;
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
    flags.extend(linker.map(|linker| format!("-Clinker={linker}")));
    let status = cargo
        .args(["build", "--quiet", "--release", "--target-dir=target", "--target", target])
        // The outer build has downloaded what the guest needs only if it is for Linux too.
        .args((env::var("CARGO_CFG_TARGET_OS")? == "linux").then_some("--offline"))
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_BUILD_BUILD_DIR", "target")
        .current_dir(&package)
        .status()?;
    if !status.success() {
        let fix = "install the static C library (glibc-static), or set COFFERDAM_GUEST to a prebuilt guest";
        return Err(format!("cannot build the guest; {fix}").into());
    }
    Ok(fs::read(package.join("target").join(target).join("release/guest"))?)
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
    update(&package.join("Cargo.toml"), &manifest)?;
    update(
        &package.join("src/main.rs"),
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

/// Cargo would take a file that is written again for a change.
fn update(file: &Path, content: &str) -> Result<()> {
    if fs::read_to_string(file).ok().as_deref() != Some(content) {
        fs::write(file, content)?;
    }
    Ok(())
}
