//! Whether the driver's `libcuda` loads. A static program cannot try, so the system's own loader is asked.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpuprof_diagnosis::injection::Format;
use gpuprof_diagnosis::{Code, Finding};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{Endianness, ReadCache, elf};

const NAME: &str = "libcuda.so.1";

/// Fails only if the loader says that none of `executables` would get the driver's library, with this
/// `LD_LIBRARY_PATH`. Each is tried, since each can have a search path of its own. None of them is run.
pub fn check(executables: &[&Path], library_path: Option<&OsStr>) -> Result<(), Finding> {
    let mut first = None;
    for executable in executables {
        let Some(fault) = fault(executable, library_path) else {
            return Ok(());
        };
        first.get_or_insert(fault);
    }
    first.map_or(Ok(()), |fault| {
        Err(Finding::from(Code::CUDA_LIBRARY_MISSING).with_evidence(fault))
    })
}

/// One of the loader's lists, with one more entry at its end. An empty entry would stand for the working directory.
pub fn appended(list: Option<&OsStr>, entry: impl AsRef<OsStr>) -> OsString {
    let mut list = list.unwrap_or_default().to_owned();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(entry);
    list
}

fn fault(executable: &Path, library_path: Option<&OsStr>) -> Option<String> {
    let Ok(Format::Dynamic(loader)) = crate::format(executable) else {
        return None;
    };
    // Any loader but glibc's would ignore the variable below, and run the program.
    let name = Path::new(&loader).file_name()?.to_str()?;
    if !name.starts_with("ld-linux") {
        return None;
    }
    let preload = appended(env::var_os("LD_PRELOAD").as_deref(), NAME);
    let listing = Command::new(&loader)
        .arg(executable.canonicalize().ok()?)
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .env("LD_PRELOAD", preload)
        .env("LD_LIBRARY_PATH", library_path.unwrap_or_default())
        .stdin(Stdio::null())
        .output()
        .ok()?;
    match listed(&String::from_utf8_lossy(&listing.stdout)) {
        Some(library) => is_stub(&library).then(|| {
            let library = library.display();
            format!("{library} is the CUDA toolkit's stub, which is only for linking")
        }),
        None => refusal(&String::from_utf8_lossy(&listing.stderr)),
    }
}

/// Lines read `NAME => PATH (ADDRESS)`, or `PATH (ADDRESS)` for what was named by its path.
fn listed(listing: &str) -> Option<PathBuf> {
    listing.lines().find_map(|line| {
        let (names, _) = line.trim().rsplit_once(" (0x")?;
        let path = Path::new(names.split_once(" => ").map_or(names, |(_, path)| path));
        let name = path.file_name()?.to_str()?;
        name.starts_with("libcuda.so").then(|| path.to_owned())
    })
}

fn refusal(complaints: &str) -> Option<String> {
    let (_, rest) = complaints.split_once(&format!("'{NAME}' from LD_PRELOAD"))?;
    let (_, reason) = rest.lines().next()?.split_once('(')?;
    let (reason, _) = reason.rsplit_once(')')?;
    Some(format!("the loader says of {NAME}: {reason}"))
}

/// The toolkit keeps its stub in `stubs`. A copy is known by needing no library, not even the C library.
fn is_stub(library: &Path) -> bool {
    let real = library.canonicalize().unwrap_or_default();
    real.parent().is_some_and(|dir| dir.ends_with("stubs")) || needs_any(library) == Some(false)
}

fn needs_any(library: &Path) -> Option<bool> {
    let file = ReadCache::new(File::open(library).ok()?);
    let header = elf::FileHeader64::<Endianness>::parse(&file).ok()?;
    let endian = header.endian().ok()?;
    let mut segments = header.program_headers(endian, &file).ok()?.iter();
    let entries = segments.find_map(|segment| segment.dynamic(endian, &file).ok()?)?;
    Some((entries.iter()).any(|entry| entry.d_tag(endian) == elf::DT_NEEDED))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Compiles one line of C to `name` in `folder`.
    fn compile(folder: &Path, name: &str, source: &str, flags: &[&str]) -> PathBuf {
        let (output, file) = (folder.join(name), folder.join("source.c"));
        fs::create_dir_all(output.parent().unwrap()).unwrap();
        fs::write(&file, source).unwrap();
        let mut cc = Command::new("cc");
        let status = cc.arg(file).args(flags).arg("-o").arg(&output).status();
        assert!(status.unwrap().success());
        output
    }

    #[test]
    fn only_a_library_that_loads_and_is_no_stub_counts_and_nothing_is_run() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let calls_libc = "int getpid(void); int cuInit(void) { return getpid(); }";
        let shared = ["-shared", "-fPIC", "-nostdlib", "-lc"];
        compile(root, "driver/libcuda.so.1", calls_libc, &shared);
        compile(root, "stubs/libcuda.so.1", calls_libc, &shared);
        let does_nothing = "int cuInit(void) { return 34; }";
        compile(root, "copy/libcuda.so.1", does_nothing, &shared[..3]);
        fs::create_dir(root.join("empty")).unwrap();
        fs::write(root.join("empty").join(NAME), "").unwrap();
        let mark = root.join("ran");
        let main =
            format!("int creat(const char *, unsigned); int main() {{ creat({mark:?}, 0); }}");
        let plain = compile(root, "plain", &main, &[]);
        let own_path = ["-Wl,--disable-new-dtags,-rpath,$ORIGIN/driver"];
        let with_own_path = compile(root, "own", &main, &own_path);

        let evidence = |executables: &[&Path], folders: &[&str]| {
            let path = env::join_paths(folders.iter().map(|name| root.join(name))).unwrap();
            check(executables, Some(&path)).map_err(|cause| cause.evidence)
        };
        assert_eq!(evidence(&[&plain], &["driver", "stubs"]), Ok(()));
        assert_eq!(evidence(&[&plain, &with_own_path], &["stubs"]), Ok(()));
        for (first, words) in [("stubs", "stub"), ("copy", "stub"), ("empty", "too short")] {
            let said = evidence(&[&plain], &[first, "driver"]).unwrap_err();
            assert!(said.contains(words), "{said}");
        }
        assert!(!mark.exists());
    }

    #[test]
    fn no_empty_entry_is_added_to_a_search_path() {
        assert_eq!(appended(None, "/b"), "/b");
        assert_eq!(appended(Some("".as_ref()), "/b"), "/b");
        assert_eq!(appended(Some("/a".as_ref()), "/b"), "/a:/b");
    }
}
