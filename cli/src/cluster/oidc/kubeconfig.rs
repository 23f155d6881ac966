//! A user's OIDC settings in their kubeconfig file.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::yaml;

pub type Settings = HashMap<String, String>;

/// While it exists, no other gpuprof refreshes a token of this file.
pub struct LockedKubeconfig {
    file: File,
    path: PathBuf,
    user: String,
    /// As the file had them once it was locked.
    pub settings: Settings,
}

impl LockedKubeconfig {
    pub async fn lock(path: &Path, user: &str) -> Result<Self> {
        // A pipe, as from `--kubeconfig <(...)`, cannot be read again.
        ensure!(path.is_file(), "it is no plain file");
        let file = File::options().write(true).open(path)?;
        // The holder may have been stopped, so the wait has an end.
        for _ in 0..300 {
            let Err(TryLockError::WouldBlock) = file.try_lock() else {
                break;
            };
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let settings = settings_in(&mut read(path)?, user)?.take();
        Ok(Self {
            file,
            path: path.to_owned(),
            user: user.to_owned(),
            settings: serde_json::from_value(settings)?,
        })
    }

    /// In place, as kubectl does, so that the file keeps its owner, its mode and any link to it.
    pub fn save(self, settings: &Settings) -> Result<()> {
        // Read again, since kubectl does not heed the lock and the issuer may have been slow.
        let mut kubeconfig = read(&self.path)?;
        *settings_in(&mut kubeconfig, &self.user)? = json!(settings);
        let text = serde_saphyr::to_string(&kubeconfig)?;
        self.file.write_all_at(text.as_bytes(), 0)?;
        Ok(self.file.set_len(text.len() as u64)?)
    }
}

fn read(path: &Path) -> Result<Value> {
    match <[Value; 1]>::try_from(yaml::read(File::open(path)?)?) {
        Ok([kubeconfig]) => Ok(kubeconfig),
        Err(all) => bail!("it holds {} documents", all.len()),
    }
}

fn settings_in<'a>(kubeconfig: &'a mut Value, user: &str) -> Result<&'a mut Value> {
    let users = kubeconfig.get_mut("users").and_then(Value::as_array_mut);
    let entry = users.into_iter().flatten().find(|it| it["name"] == user);
    let settings = entry.and_then(|it| it.pointer_mut("/user/auth-provider/config"));
    settings.with_context(|| format!("it no longer has the user {user}"))
}
