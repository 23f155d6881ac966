//! Compiles each file in the crate's folder `library` into a shared library, which the crate embeds.
//!
//! They have no `std`, which would tie them to this machine's glibc and to libgcc. So Cargo cannot build them
//! as crates of their own: they must abort on a panic, and tests always unwind.

use std::env::var;
use std::error::Error;
use std::path::Path;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=library");
    // From another crate, and from the runner. With a path that is missing, Cargo would always build anew.
    for shared in [
        "../loading/library/shared",
        "../crates/loading/library/shared",
    ] {
        if Path::new(shared).exists() {
            println!("cargo::rerun-if-changed={shared}");
        }
    }
    for entry in std::fs::read_dir("library")? {
        let source = entry?.path();
        if source.extension().is_some_and(|it| it == "rs") {
            compile(&source)?;
        }
    }
    Ok(())
}

fn compile(source: &Path) -> Result<(), Box<dyn Error>> {
    let library = Path::new(&var("OUT_DIR")?).join(source.file_name().unwrap_or_default());
    let library = library.with_extension("so");
    if var("CARGO_CFG_TARGET_OS")? != "linux" {
        // Only Linux runs a profiler.
        return Ok(std::fs::write(library, "")?);
    }
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args(["--edition=2024", "--crate-type=cdylib"]);
    rustc.args(["-Cpanic=abort", "-Clto", "-Copt-level=s", "-Cstrip=symbols"]);
    // Linked against no libc, it asks for no symbol's version, and so loads under any glibc. Before 2.34
    // these two held some of its functions.
    rustc.arg("-Clink-args=-nostdlib -Wl,--no-as-needed -l:libdl.so.2 -l:libpthread.so.0");
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(["--target", &var("TARGET")?]);
    rustc.arg(source).arg("-o").arg(library);
    if !rustc.status()?.success() {
        return Err(format!("cannot compile {}", source.display()).into());
    }
    Ok(())
}
