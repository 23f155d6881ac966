//! Finds and installs the real tools that the tests use.

mod install;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

pub use install::{Purpose, install};

/// Where installed tools live: `GPUPROF_CACHE`, or `~/.cache/gpuprof`.
pub fn cache() -> Result<PathBuf> {
    if let Some(dir) = std::env::var_os("GPUPROF_CACHE") {
        return Ok(dir.into());
    }
    let home = std::env::home_dir().context("set HOME or GPUPROF_CACHE")?;
    Ok(home.join(".cache/gpuprof"))
}

/// The install root of one Nsight Compute release, such as `2025.3`.
pub fn nsight_root(release: &str) -> Result<PathBuf> {
    let prefix = cache()?.join(format!("ncu-{release}"));
    std::fs::read_dir(&prefix)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .find(|path| path.join("sections").is_dir())
        .with_context(|| format!("Nsight Compute {release} is missing: run `cargo setup`"))
}

pub const LIBCUDA_RELEASE: &str = "595.45.04";

/// The folder with NVIDIA's libcuda and its PTX compiler.
pub fn libcuda() -> Result<PathBuf> {
    let folder = cache()?.join("libcuda/cuda-compat");
    ensure!(folder.is_dir(), "libcuda is missing: run `cargo setup`");
    Ok(folder)
}

/// The real `ncu` binary of one release.
pub fn ncu(release: &str) -> Result<PathBuf> {
    Ok(nsight_root(release)?.join("target/linux-desktop-glibc_2_11_3-x64/ncu"))
}

/// A program on the `PATH` or in `sbin`, or a file by its absolute path.
pub fn system(program: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
        .with_context(|| format!("{program} is missing: run `cargo setup`"))
}

/// `prometheus`, `promtool`, `prometheus-alertmanager` or `amtool`.
pub fn prometheus(program: &str) -> Result<PathBuf> {
    unpacked("prometheus", program)
}

/// The CNCF's image registry.
pub fn registry() -> Result<PathBuf> {
    unpacked("registry", "docker-registry")
}

fn unpacked(folder: &str, program: &str) -> Result<PathBuf> {
    let unpacked = cache()?.join(folder).join("usr/bin").join(program);
    if unpacked.is_file() {
        return Ok(unpacked);
    }
    system(program)
}

/// A program of the Kubernetes tool set, such as `kubectl` or `helm`.
pub fn kubernetes(program: &str) -> Result<PathBuf> {
    installed("kubernetes", program)
}

/// `weed`, `cargo-deny` or `rg`.
pub fn helper(program: &str) -> Result<PathBuf> {
    installed("helpers", program)
}

/// What a release has Linux programs for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    /// As images and Kubernetes have it.
    pub fn name(self) -> &'static str {
        self.pick("amd64", "arm64")
    }

    pub fn rust_target(self) -> &'static str {
        self.pick("x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu")
    }

    /// Where its programs look for their loader, below the root.
    pub fn loader(self) -> &'static str {
        self.pick("lib64/ld-linux-x86-64.so.2", "lib/ld-linux-aarch64.so.1")
    }

    /// A program of its tool chain for glibc 2.28, such as `gcc`.
    pub fn for_old_glibc(self, program: &str) -> Result<PathBuf> {
        let (folder, triple) = self.tool_chain();
        installed(folder, &format!("{triple}-{program}"))
    }

    /// The root that has glibc 2.28's loader and libraries.
    pub fn old_glibc(self) -> Result<PathBuf> {
        let (folder, triple) = self.tool_chain();
        Ok(cache()?.join(folder).join(triple).join("sysroot"))
    }

    fn tool_chain(self) -> (&'static str, &'static str) {
        self.pick(
            ("glibc-2.28", "x86_64-conda-linux-gnu"),
            ("glibc-2.28-arm64", "aarch64-conda-linux-gnu"),
        )
    }

    fn pick<T>(self, amd64: T, arm64: T) -> T {
        match self {
            Self::Amd64 => amd64,
            Self::Arm64 => arm64,
        }
    }
}

/// The folder of `cargo` and `rustc` in the Rust that has the library for `macos` or `arm64`.
pub fn rust_for(platform: &str) -> Result<PathBuf> {
    Ok(installed(&format!("rust-{platform}"), "cargo")?.with_file_name(""))
}

fn installed(folder: &str, program: &str) -> Result<PathBuf> {
    let path = cache()?.join(folder).join("bin").join(program);
    ensure!(path.is_file(), "{program} is missing: run `cargo setup`");
    Ok(path)
}
