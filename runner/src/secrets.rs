//! The values that may come from the pod's Secrets.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use gpuprof_nsight::Secrets;
use gpuprof_session::secrets::{PREFIX, SecretVariables};
use procfs::process::{MountInfo, Process};

/// Kubernetes allows no larger Secret.
const MOST_BYTES: u64 = 1 << 20;

/// In the pod's volume: the names of the variables that come from Secrets, a line each.
const NAMES: &str = "secret-variables";
/// The same for all the variables of the container's first start.
const FIRST_NAMES: &str = "first-variables";

/// Runs in the init container that [`gpuprof_session::secrets::mirror`] was applied to.
pub fn note_variables(volume: &Path) -> io::Result<()> {
    fs::write(volume.join(NAMES), names_after(PREFIX))
}

fn names_after(prefix: &str) -> String {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    (names.filter_map(|it| Some(it.strip_prefix(prefix)?.to_owned() + "\n"))).collect()
}

/// The variables that the agent has named.
pub fn add_variables(secrets: &mut Secrets, told: &SecretVariables) {
    let variables = std::env::vars_os().filter(|(name, _)| told.contains(&name.to_string_lossy()));
    variables.for_each(|(_, value)| secrets.add_file(&value.into_vec()));
}

/// The variables that were noted, every file that is mounted as a Secret's are, and every other long value of a
/// variable, since a wrapper may have fetched it from a vault.
pub fn gather(secrets: &mut Secrets, volume: &Path) {
    let names = fs::read_to_string(volume.join(NAMES)).unwrap_or_default();
    let first = fs::read_to_string(volume.join(FIRST_NAMES)).unwrap_or_else(|_| {
        let all = names_after("");
        fs::write(volume.join(FIRST_NAMES), &all).ok();
        all
    });
    for (name, value) in std::env::vars_os() {
        let is_in = |list: &str| list.lines().any(|it| name == it);
        // A container that restarts gets the keys that a Secret has gained, and no init container runs.
        match is_in(&names) || !is_in(&first) {
            true => secrets.add_file(&value.into_vec()),
            false => secrets.add_unless_short(&value.into_vec()),
        }
    }
    let mounts = Process::myself().and_then(|process| process.mountinfo());
    for folder in mounts.iter().flatten().filter_map(secret_volume) {
        add_files(secrets, &folder);
    }
}

/// The kubelet and the Secrets Store CSI driver keep such a volume in memory, unlike a ConfigMap. Its files
/// are in a folder `..DATE`, to which `..data` links, and a `subPath` is mounted from inside that.
fn secret_volume(mount: &MountInfo) -> Option<PathBuf> {
    let path = PathBuf::from(mount.mount_point.to_str()?.replace(r"\040", " "));
    match mount.fs_type.as_str() {
        "tmpfs" if mount.root.starts_with("/..") => Some(path),
        "tmpfs" => Some(path.join("..data/")),
        _ => None,
    }
}

/// What cannot be read here, the program cannot read either.
fn add_files(secrets: &mut Secrets, path: &Path) {
    match fs::symlink_metadata(path) {
        Ok(it) if it.is_dir() => {
            let entries = fs::read_dir(path).into_iter().flatten().flatten();
            entries.for_each(|entry| add_files(secrets, &entry.path()));
        }
        // It lies beside every pod's token, and may well be the name of a range.
        _ if path.ends_with("serviceaccount/..data/namespace") => {}
        Ok(it) if it.is_file() && it.len() <= MOST_BYTES => {
            secrets.add_file(&fs::read(path).unwrap_or_default());
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_volumes_and_sub_paths_are_read_and_config_maps_are_not() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        for (file, text) in [
            ("my secret/..2027/a/b", "whole-volume"),
            ("serviceaccount/..2027/namespace", "train"),
            ("one", "by-sub-path"),
            ("config/..2027/a", "config-map"),
            ("shm/a", "shared-memory"),
        ] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), text).unwrap();
        }
        for volume in ["my secret", "config", "serviceaccount"] {
            std::os::unix::fs::symlink("..2027", root.join(volume).join("..data")).unwrap();
        }
        let mut secrets = Secrets::default();
        for (inside, place, kind) in [
            ("/", r"my\040secret", "tmpfs"),
            ("/..2027/key//deleted", "one", "tmpfs"),
            ("/pods/1/config", "config", "ext4"),
            ("/", "shm", "tmpfs"),
            ("/", "serviceaccount", "tmpfs"),
        ] {
            let line = format!(
                "1 0 0:9 {inside} {}/{place} ro - {kind} a rw",
                root.display()
            );
            let folder = secret_volume(&MountInfo::from_line(&line).unwrap());
            folder.inspect(|it| add_files(&mut secrets, it));
        }
        let mut expected = Secrets::default();
        expected.add(b"by-sub-path");
        expected.add(b"whole-volume");
        assert!(secrets == expected);
    }
}
