//! The files that the pod's Secrets and ConfigMaps give the container.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::{MountInfo, Process};

/// Kubernetes allows no larger Secret or ConfigMap.
const MOST_BYTES: u64 = 1 << 20;

/// The kubelet and the Secrets Store CSI driver keep a Secret in memory, unlike a ConfigMap.
pub fn is_secret(mount: &MountInfo) -> bool {
    mount.fs_type == "tmpfs"
}

pub fn is_secret_or_config_map(mount: &MountInfo) -> bool {
    is_secret(mount) || mount.root.contains("/kubernetes.io~configmap/")
}

/// Each with its path. Other mounts are left alone, since a look into a network's file system could hang.
pub fn files(is_wanted: fn(&MountInfo) -> bool) -> Vec<(PathBuf, Vec<u8>)> {
    let mounts = Process::myself().and_then(|process| process.mountinfo());
    let wanted = mounts.iter().flatten().filter(|it| is_wanted(it));
    wanted.flat_map(files_of).collect()
}

/// Such a volume's files are in a folder `..DATE`, to which `..data` links, and a `subPath` is mounted from inside that.
fn files_of(mount: &MountInfo) -> Vec<(PathBuf, Vec<u8>)> {
    let mut path = PathBuf::from(mount.mount_point.to_string_lossy().replace(r"\040", " "));
    if !mount.root.contains("/..") {
        path.push("..data/");
    }
    read(&path)
}

/// What cannot be read here, the program cannot read either.
fn read(path: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    match fs::symlink_metadata(path) {
        Ok(it) if it.is_dir() => {
            let entries = fs::read_dir(path).into_iter().flatten().flatten();
            entries.flat_map(|it| read(&it.path())).collect()
        }
        // It lies beside every pod's token, and may well be the name of a range.
        _ if path.ends_with("serviceaccount/..data/namespace") => Vec::new(),
        Ok(it) if it.is_file() && it.len() <= MOST_BYTES => {
            let known_as = path.iter().filter(|it| *it != "..data").collect();
            vec![(known_as, fs::read(path).unwrap_or_default())]
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_volumes_and_sub_paths_are_read_and_other_mounts_are_not() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        for file in [
            "my secret/..2027/a/b",
            "serviceaccount/..2027/namespace",
            "one",
            "two",
            "config/..2027/a",
            "claim/..2027/a",
            "shm/a",
        ] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), file).unwrap();
        }
        for volume in ["my secret", "config", "claim", "serviceaccount"] {
            std::os::unix::fs::symlink("..2027", root.join(volume).join("..data")).unwrap();
        }
        let mut found = Vec::new();
        for (inside, place, kind) in [
            ("/", r"my\040secret", "tmpfs"),
            ("/..2027/key//deleted", "one", "tmpfs"),
            ("/pods/1/kubernetes.io~configmap/c", "config", "ext4"),
            ("/pods/1/kubernetes.io~configmap/c/..2027/a", "two", "ext4"),
            ("/", "claim", "nfs"),
            ("/", "shm", "tmpfs"),
            ("/", "serviceaccount", "tmpfs"),
        ] {
            let line = format!(
                "1 0 0:9 {inside} {}/{place} ro - {kind} a rw",
                root.display()
            );
            let mount = MountInfo::from_line(&line).unwrap();
            if !is_secret_or_config_map(&mount) {
                continue;
            }
            for (path, bytes) in files_of(&mount) {
                let (path, text) = (path.strip_prefix(root).unwrap(), bytes.escape_ascii());
                found.push(format!("{} {} {text}", path.display(), is_secret(&mount)));
            }
        }
        let expected = [
            "my secret/a/b true my secret/..2027/a/b",
            "one true one",
            "config/a false config/..2027/a",
            "two false two",
        ];
        assert_eq!(found, expected);
    }
}
