//! Catches Ctrl-C, so that it leaves no session running unnoticed.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::Value;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::session::{Session, Sessions};

/// How long a Ctrl-C waits to learn whether there is a session to cancel.
const CREATE_GRACE: Duration = Duration::from_secs(3);

/// Ctrl-C, and the SIGTERM with which a CI job is cancelled.
pub struct Interrupts {
    signals: [Signal; 2],
    pub came: bool,
}

impl Interrupts {
    pub fn catch() -> Result<Self> {
        let signals = [
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ];
        Ok(Self {
            signals,
            came: false,
        })
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.signals;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        self.came = true;
    }
}

/// After a Ctrl-C it still returns the session, for the caller to cancel.
pub async fn create(
    sessions: &Sessions,
    manifest: &Value,
    interrupts: &mut Interrupts,
) -> Result<Session> {
    let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
    let cancel = sessions.command(&format!("cancel {name}"));
    let mut create = pin!(sessions.create(manifest, false));
    tokio::select! {
        created = &mut create => created,
        () = interrupts.next() => match tokio::time::timeout(CREATE_GRACE, create).await {
            Ok(created) => created,
            Err(_) => bail!("the cluster has not answered: if {name} was created, `{cancel}` stops it"),
        },
    }
}
