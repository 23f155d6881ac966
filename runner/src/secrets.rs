//! The values that may come from the pod's Secrets.

use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::{fs, io};

use gpuprof_nsight::Secrets;
use gpuprof_session::secrets::{PREFIX, SecretVariables};

use crate::mounted;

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
    for (_, bytes) in mounted::files(mounted::is_secret) {
        secrets.add_file(&bytes);
    }
}
