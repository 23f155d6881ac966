//! Builds and checks for platforms other than this machine's: an older glibc, arm64 and macOS.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use gpuprof_testbed::{Run, build};
use gpuprof_tools::Architecture::{self, Amd64, Arm64};
use gpuprof_tools::Purpose;

#[derive(Subcommand)]
pub enum Check {
    /// Type-check the CLI for macOS.
    Macos,
    /// Run the unit tests of the driver's and DCGM's layouts, and of the preloaded libraries, under qemu.
    Arm64,
}

impl Check {
    pub fn run(&self) -> Result<()> {
        match self {
            Self::Macos => check_for_macos(),
            Self::Arm64 => test_on_arm64(),
        }
    }
}

fn check_for_macos() -> Result<()> {
    gpuprof_tools::install(Purpose::Tests)?;
    cargo_for("macos")?
        .args(["clippy", "--locked", "-pgpuprof", "--no-default-features"])
        .args(["--target=aarch64-apple-darwin", "--", "-Dwarnings"])
        // Nothing is linked, so the dependencies' C need not be compiled, which would take Apple's SDK.
        .envs(["CC", "AR"].map(|tool| (format!("{tool}_aarch64_apple_darwin"), "true")))
        .show()
}

fn test_on_arm64() -> Result<()> {
    gpuprof_tools::install(Purpose::Arm64)?;
    // It lies beside the compiler, and not in the root.
    let libgcc = Command::new(Arm64.for_old_glibc("gcc")?)
        .arg("-print-file-name=libgcc_s.so.1")
        .text()?;
    let libraries = Path::new(libgcc.trim()).with_file_name("");
    let mut cargo = cargo_for("arm64")?;
    // These packages do not depend on what needs our newer Rust.
    cargo.args(["test", "--locked", "--ignore-rust-version", "--lib"]);
    for_old_glibc(cargo, Arm64)?
        .args(["-pgpuprof-probe", "-pgpuprof-injection"])
        .args(["-pgpuprof-pause", "--features=gpuprof-pause/host"])
        .args(["--", "driver::", "dcgm::", "the_library_"])
        .env(cargo_variable(Arm64, "RUNNER"), "qemu-aarch64")
        .env("QEMU_LD_PREFIX", Arm64.old_glibc()?)
        .env(
            "QEMU_SET_ENV",
            format!("LD_LIBRARY_PATH={}", libraries.display()),
        )
        .show()
}

/// Another Rust's cargo, with a target folder of its own.
fn cargo_for(platform: &str) -> Result<Command> {
    let folder = gpuprof_tools::rust_for(platform)?;
    let path = format!("{}:{}", folder.display(), std::env::var("PATH")?);
    let mut cargo = Command::new(folder.join("cargo"));
    cargo.current_dir(build::root()).env("PATH", path);
    cargo.env("CARGO_TARGET_DIR", build::target()?.join(platform));
    for name in ["CARGO", "LD_LIBRARY_PATH", "RUSTC_WORKSPACE_WRAPPER"] {
        cargo.env_remove(name);
    }
    Ok(cargo)
}

/// Fails at once, and not after the other builds.
pub fn require_rust_for(architecture: Architecture) -> Result<()> {
    let target = architecture.rust_target();
    let folder = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--print=target-libdir", "--target", target])
        .text()?;
    ensure!(
        Path::new(folder.trim()).is_dir(),
        "Rust has no library for {target}: run `rustup target add {target}`, or pass --no-arm64"
    );
    Ok(())
}

/// Builds a package in the release profile against the old glibc, and returns the folder of its files.
pub fn build_for_old_glibc(package: &str) -> Result<PathBuf> {
    // Its linker also links the macros. In the usual folder, all that uses them would then be built again.
    let folder = build::target()?.join("old-glibc");
    for_old_glibc(build::cargo_to("build"), Amd64)?
        .args(["--locked", "--release", "-p", package, "--target-dir"])
        .arg(&folder)
        .show()?;
    Ok(folder.join(Amd64.rust_target()).join("release"))
}

/// Has a cargo subcommand build for that architecture and glibc 2.28.
pub fn for_old_glibc(mut cargo: Command, architecture: Architecture) -> Result<Command> {
    let (target, compiler) = (
        architecture.rust_target(),
        architecture.for_old_glibc("gcc")?,
    );
    drop_search_path(&compiler)?;
    let of_target = |tool: &str| format!("{tool}_{}", target.replace('-', "_"));
    // With a named target, these apply to what is shipped and not to build scripts.
    cargo
        .args(["--target", target])
        .env(of_target("CC"), &compiler)
        .env(of_target("AR"), architecture.for_old_glibc("ar")?)
        .env(cargo_variable(architecture, "LINKER"), &compiler);
    Ok(cargo)
}

fn cargo_variable(architecture: Architecture, key: &str) -> String {
    let target = architecture.rust_target().replace('-', "_");
    format!("CARGO_TARGET_{}_{key}", target.to_uppercase())
}

/// conda's compiler would have each program look for libraries in the compiler's own folder.
fn drop_search_path(compiler: &Path) -> Result<()> {
    let path = Command::new(compiler)
        .arg("-print-file-name=specs")
        .text()?;
    let (path, prefix) = (
        path.trim(),
        compiler.ancestors().nth(2).context("no prefix")?,
    );
    let specs = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    Ok(fs::write(
        path,
        specs.replace(&format!("-rpath {}/lib", prefix.display()), ""),
    )?)
}
