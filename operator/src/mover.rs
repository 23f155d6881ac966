//! Moves finished sessions' files from their nodes to the store, and clears out those of deleted ones.
//!
//! Moves run beside the controllers, so a slow or absent store holds up no session.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use gpuprof_crds::{Artifact, ProfilingSession};
use kube::ResourceExt;
use tokio::sync::Semaphore;

use crate::archive::Archive;
use crate::files::in_time;
use crate::fleet::{Fleet, lock};

/// Each holds a few parts in memory.
const MOVES_AT_ONCE: usize = 2;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const SWEEP_PAUSE: Duration = Duration::from_secs(10);
const SWEEP_AT_LEAST: Duration = Duration::from_secs(600);

pub struct Mover {
    /// By session UID. A move that has ended holds the files' new locations.
    moves: Mutex<HashMap<String, Option<Vec<Artifact>>>>,
    turns: Semaphore,
}

impl Default for Mover {
    fn default() -> Self {
        Self {
            moves: Mutex::default(),
            turns: Semaphore::new(MOVES_AT_ONCE),
        }
    }
}

impl Mover {
    /// How many sessions have files that are yet to reach the store.
    pub fn backlog(&self) -> usize {
        lock(&self.moves).values().filter(|it| it.is_none()).count()
    }
}

/// The session's files, once they are moved. The first call starts the move, whose end wakes the session.
pub fn moved(fleet: &Arc<Fleet>, session: &ProfilingSession) -> Option<Vec<Artifact>> {
    let (uid, status) = session.uid().zip(session.status.as_ref())?;
    if fleet.files.archive.is_none() || !status.artifacts.iter().any(Artifact::is_on_node) {
        return None;
    }
    let mut moves = lock(&fleet.mover.moves);
    match moves.get(&uid) {
        Some(Some(_)) => return moves.remove(&uid).flatten(),
        Some(None) => return None,
        None => moves.insert(uid.clone(), None),
    };
    let job = Move {
        fleet: Arc::clone(fleet),
        namespace: session.namespace().unwrap_or_default(),
        name: session.name_any(),
        node: status.node.clone().unwrap_or_default(),
        artifacts: status.artifacts.clone(),
        uid,
    };
    tokio::spawn(job.run());
    None
}

struct Move {
    fleet: Arc<Fleet>,
    namespace: String,
    name: String,
    uid: String,
    node: String,
    artifacts: Vec<Artifact>,
}

impl Move {
    /// Until this works, the files stay on their node and can be downloaded from there.
    async fn run(mut self) {
        let mut delay = FIRST_RETRY;
        while let Err(error) = self.attempt().await {
            tracing::warn!(namespace = self.namespace, session = self.name, "{error:#}");
            tokio::time::sleep(delay).await;
            delay = LONGEST_RETRY.min(delay * 2);
        }
        let mut moves = lock(&self.fleet.mover.moves);
        if self.is_wanted() {
            moves.insert(self.uid, Some(self.artifacts));
            self.fleet.wake_session(&self.namespace, &self.name);
        } else {
            moves.remove(&self.uid);
            self.fleet.sessions_gone.notify_one();
        }
    }

    fn is_wanted(&self) -> bool {
        self.fleet.sessions_by_uid.lock().get(&self.uid).is_some()
    }

    async fn attempt(&mut self) -> Result<()> {
        let _turn = self.fleet.mover.turns.acquire().await?;
        let files = &self.fleet.files;
        let Some(archive) = files.archive.as_ref().filter(|_| self.is_wanted()) else {
            return Ok(());
        };
        for artifact in self.artifacts.iter_mut().filter(|it| it.is_on_node()) {
            // An earlier leader may have stored it. The question also spares the node while the store is down.
            let stored = in_time(archive.has(&self.uid, artifact)).await;
            if !stored.context("cannot reach the store")? {
                let Some(contents) = files.open(&self.uid, &self.node, artifact, 0).await? else {
                    continue;
                };
                (archive.put(&self.uid, artifact, contents).await)
                    .with_context(|| format!("cannot move {} to the store", artifact.name))?;
            }
            artifact.location = archive.location(&self.uid, artifact);
        }
        Ok(())
    }
}

/// Deletes the files of sessions that are gone.
pub async fn sweep(fleet: &Fleet) {
    let Some(archive) = &fleet.files.archive else {
        return;
    };
    loop {
        let swept = sweep_once(fleet, archive).await;
        tokio::time::sleep(SWEEP_PAUSE).await;
        match swept {
            Ok(()) => {
                drop(tokio::time::timeout(SWEEP_AT_LEAST, fleet.sessions_gone.notified()).await)
            }
            Err(error) => tracing::warn!("cannot clean up the store: {error:#}"),
        }
    }
}

async fn sweep_once(fleet: &Fleet, archive: &Archive) -> Result<()> {
    let exists = |uid: &str| fleet.sessions_by_uid.lock().get(uid).is_some();
    lock(&fleet.mover.moves).retain(|uid, moved| moved.is_none() || exists(uid));
    // Listed first, so that every session in the listing is older than the cache's answer.
    for uid in archive.sessions().await? {
        if !exists(&uid) {
            archive.delete(&uid).await?;
        }
    }
    Ok(())
}
