//! Makes ncu give the counters back after each launch, also when one pass is enough.
//!
//! With one pass, a lone process keeps the counters and [the lock](crate::lock) until it ends. It does not
//! if ncu has a second process by the time of the first launch. So a preloaded library forks one, which
//! calls CUDA once, opens no GPU, and sleeps until the program and all that it started have ended.

// The build script compiles it. Here it is only formatted and linted.
#[cfg(test)]
#[allow(dead_code, clippy::duplicate_mod)]
#[path = "../library/companion.rs"]
mod preloaded;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use crate::library;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/companion.so"));
const CONNECTED: &[u8] = b"==PROF== Connected to process ";

#[derive(Clone)]
pub struct Companion {
    library: PathBuf,
}

impl Companion {
    /// Replaces `folder`, an absolute path with no space or colon. It is for an ncu that follows every
    /// process: one that is told to leave some out would leave the companion waiting.
    pub fn install(folder: &Path) -> io::Result<Self> {
        let library = library::install(folder, "libgpuprof-companion.so", LIBRARY)?;
        Ok(Self { library })
    }

    pub fn ncu_flag(&self) -> OsString {
        let mut flag = OsString::from("--preload-library=");
        flag.push(&self.library);
        flag
    }

    /// A piece of ncu's output without its line on the companion, which would pass for proof that ncu has
    /// reached the program.
    pub fn hidden_from(&self, output: &[u8]) -> Vec<u8> {
        let is_about_it = |line: &[u8]| {
            let rest = line.strip_prefix(CONNECTED).unwrap_or_default();
            let pid = rest.split(|byte| *byte == b' ').next().unwrap_or_default();
            let pid = String::from_utf8_lossy(pid).parse::<u32>();
            pid.is_ok_and(|pid| self.library.with_extension(format!("so.{pid}")).exists())
        };
        let lines = output.split_inclusive(|byte| *byte == b'\n');
        lines
            .filter(|line| !is_about_it(line))
            .flatten()
            .copied()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_the_line_on_the_companion_is_hidden() {
        let folder = tempfile::tempdir().unwrap();
        let companion = Companion::install(&folder.path().join("it")).unwrap();
        fs::write(folder.path().join("it/libgpuprof-companion.so.12"), "").unwrap();
        let (ours, rest) = (
            "==PROF== Connected to process 12 (/app)\n",
            "==PROF== Connected to process 121 (/app)\n==PROF== Profiling",
        );
        let output = format!("12\n{ours}{rest}");
        assert_eq!(
            companion.hidden_from(output.as_bytes()),
            format!("12\n{rest}").as_bytes()
        );
    }

    #[test]
    fn the_library_asks_nothing_of_an_image_that_ncu_does_not() {
        library::assert_portable(LIBRARY, ["libdl.so.2", "cuDriverGetVersion"]);
    }
}
