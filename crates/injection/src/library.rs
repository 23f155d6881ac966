//! Puts an embedded library where ncu and its program can load it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::StatVfsMountFlags;

/// Replaces `folder`, an absolute path with no space or colon, and returns the library's path.
pub(crate) fn install(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<PathBuf> {
    let library = folder.join(name);
    let write = || {
        // A process may still have the old library mapped, so that file is not written to.
        fs::remove_dir_all(folder).ok();
        fs::create_dir(folder)?;
        if (rustix::fs::statvfs(folder)?.f_flag).contains(StatVfsMountFlags::NOEXEC) {
            return Err(io::Error::other("it is mounted noexec"));
        }
        fs::write(&library, bytes)?;
        // The program may turn into another user.
        [folder, &library]
            .iter()
            .try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))
    };
    write().map_err(|error| {
        let text = format!("cannot use {}: {error}", folder.display());
        io::Error::new(error.kind(), text)
    })?;
    Ok(library)
}

/// Checks that it has these names, and asks nothing of an image that ncu does not.
#[cfg(test)]
pub(crate) fn assert_portable(library: &[u8], names: [&str; 2]) {
    // Linked against a glibc before 2.34, it names the first version that arm64 had.
    let text = String::from_utf8_lossy(library).replace("GLIBC_2.17\0", "");
    assert!(names.into_iter().all(|name| text.contains(name)));
    for unwanted in ["GLIBC_", "libgcc", "rust_eh_personality"] {
        assert!(!text.contains(unwanted), "{unwanted}");
    }
}
