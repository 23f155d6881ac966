//! Keeps [ncu's lock](crate::lock) in one directory, wherever the program moves its temporary one.
//!
//! ncu reads `TMPDIR` inside the program, which may have changed it by then, as Python's `os.environ` does.
//! Nothing outside the process shows that in time. So a preloaded library has ncu lock our files instead.
//! It also keeps itself and gpuprof's other libraries in the `LD_PRELOAD` of all that the program starts.

// The build script compiles it. Here it is only formatted and linted.
#[allow(dead_code, clippy::duplicate_mod)]
#[path = "../library/anchor/names.rs"]
mod names;
#[cfg(test)]
#[allow(dead_code, clippy::duplicate_mod)]
#[path = "../library/anchor.rs"]
mod preloaded;

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::libcuda::appended;
use crate::library;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/anchor.so"));

pub struct Anchor {
    library: PathBuf,
}

impl Anchor {
    /// Replaces `folder`, an absolute path with no space or colon. The lock will be taken in `directory`.
    pub fn install(folder: &Path, directory: &Path) -> io::Result<Self> {
        let library = library::install(folder, "libgpuprof-anchor.so", LIBRARY)?;
        let mut link = library.clone().into_os_string();
        link.push(names::DIRECTORY);
        // The library compares it with the kernel's name for a file.
        symlink(directory.canonicalize()?, link)?;
        Ok(Self { library })
    }

    /// Our `LD_PRELOAD` with the library in it. Unlike a flag of ncu's, that also reaches an ncu in a script.
    pub fn variable(&self) -> (&'static str, OsString) {
        const NAME: &str = "LD_PRELOAD";
        let own = std::env::var_os(NAME);
        (NAME, appended(own.as_deref(), &self.library))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ncus_lock_files_are_turned() {
        for (directory, name, end, is_turned) in [
            ("/own", "/nsight-compute-lock", "", true),
            ("", "/nvidia/nsight_compute/lock", "", true),
            ("/a/b", "/nvidia/nsight_compute/lock.51a0", "", true),
            ("/own", "/nvidia/nsight_compute/lock", " (deleted)", true),
            ("/own", "/my-nsight-compute-lock", "", false),
            ("/own", "/nvidia/nsight_compute/locks", "", false),
            ("/own", "/nsight_compute/lock", "", false),
            ("", "pipe:[12]", "", false),
        ] {
            let path = format!("{directory}{name}{end}");
            let found = names::below_the_directory(path.as_bytes());
            assert_eq!(found, is_turned.then_some(name.as_bytes()), "{path}");
        }
    }

    #[test]
    fn only_our_own_libraries_are_put_back() {
        let first = b"/a/libgpuprof-anchor.so libmine.so:/b/libgpuprof-loading.so";
        let lost =
            |now: &'static str| Vec::from_iter(names::lost(first, now.as_bytes())).join(&b' ');
        assert_eq!(
            lost(""),
            b"/a/libgpuprof-anchor.so /b/libgpuprof-loading.so"
        );
        assert_eq!(
            lost("libm.so:/a/libgpuprof-anchor.so"),
            b"/b/libgpuprof-loading.so"
        );
        assert_eq!(
            lost("/b/libgpuprof-loading.so /a/libgpuprof-anchor.so"),
            b""
        );
    }

    #[test]
    fn the_library_asks_nothing_of_an_image_that_ncu_does_not() {
        library::assert_portable(LIBRARY, ["libdl.so.2", "fcntl"]);
    }
}
