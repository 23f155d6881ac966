//! Keeps a session up to date, through lost connections.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use kube::ResourceExt;
use kube::api::{WatchEvent, WatchParams};
use tokio::sync::watch;

use super::{Session, Sessions, is_over};
use crate::outage::Outage;
use crate::screen::Screen;
use crate::{cluster, operator};

/// Below the default --request-timeout, so that silence means a lost connection.
const WATCH_SECONDS: u32 = 50;

pub type Live = watch::Receiver<Session>;

/// Runs `work` with the latest session. Fails if that is deleted, or the cluster or the operator stays away.
pub async fn watching<T>(
    sessions: &Sessions,
    session: Session,
    screen: &Screen,
    work: impl AsyncFnOnce(Live) -> Result<T>,
) -> Result<T> {
    let (sender, live) = watch::channel(session);
    let fed = async {
        tokio::select! {
            biased;
            result = work(live) => result,
            Err(error) = feed(sessions, &sender, screen) => Err(error),
        }
    };
    operator::while_present(&sessions.client, screen, fed).await
}

/// Returns the session as it ended.
pub async fn until_over(sessions: &Sessions, session: Session, screen: &Screen) -> Result<Session> {
    let ended = async |mut live: Live| Ok(live.wait_for(is_over).await?.clone());
    watching(sessions, session, screen, ended).await
}

/// Replaces each with the session as it ended. All are watched at once, since one with a short
/// --ttl may be gone by the time another ends.
pub async fn until_all_over(
    sessions: &Sessions,
    all: &mut [Session],
    screen: &Screen,
) -> Result<()> {
    // Each watch takes a socket, and a Mac allows 256 files unless it is asked for more.
    rlimit::increase_nofile_limit(u64::MAX).ok();
    let unfinished = all.iter_mut().filter(|it| !is_over(it));
    let each = unfinished.map(async |session| {
        *session = until_over(sessions, session.clone(), screen).await?;
        anyhow::Ok(())
    });
    futures::future::try_join_all(each).await.map(drop)
}

async fn feed(
    sessions: &Sessions,
    sender: &watch::Sender<Session>,
    screen: &Screen,
) -> Result<Infallible> {
    let (name, uid) = (sender.borrow().name_any(), sender.borrow().uid());
    let params = WatchParams::default()
        .fields(&format!("metadata.name={name}"))
        .timeout(WATCH_SECONDS);
    let mut outage = Outage::new(screen);
    loop {
        match sessions.api.get(&name).await {
            Ok(session) if session.uid() == uid => drop(sender.send_replace(session)),
            Err(error) if !cluster::is_gone(&error) => {
                let resume = sessions.command(&format!("status {name} --watch"));
                (outage.wait(error).await)
                    .with_context(|| format!("{name} goes on, and `{resume}` follows it"))?;
                continue;
            }
            _ => bail!("session {name} was deleted, which also ends any pause that it caused"),
        }
        outage.end();
        // With no version, a watch starts from the present state. If it fails, this loop polls.
        if let Ok(events) = sessions.api.watch(&params, "").await {
            let mut events = pin!(events);
            while let Some(Ok(event)) = events.next().await {
                match event {
                    WatchEvent::Added(new) | WatchEvent::Modified(new) if new.uid() == uid => {
                        sender.send_replace(new);
                    }
                    WatchEvent::Bookmark(_) => {}
                    _ => break,
                }
            }
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
