//! A session's log: from its pod while that runs, and then from its stored file.

mod printed;

use std::io;
use std::time::Duration;

use anyhow::Result;
use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use gpuprof_crds::ProfilingSessionStatus;
use gpuprof_session::wire::FileKind;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::LogParams;

use super::watch::Live;
use super::{Session, Sessions, describe, files, status};
use crate::cluster;
use crate::screen::Screen;
use printed::PrintedLines;

/// The rest of a longer line from the pod is left out.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// Whether the pod has written all that it ever will.
pub fn is_complete(status: &ProfilingSessionStatus) -> bool {
    status.phase.is_final() || !status.artifacts.is_empty()
}

/// Prints each line once, until the run is over. Returns whether there was a log.
pub async fn follow(
    sessions: &Sessions,
    mut live: Live,
    screen: &Screen,
    mut print: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<bool> {
    let complete = |session: &Session| session.status.as_ref().is_some_and(is_complete);
    if live.borrow().spec["attach"].is_object() {
        let session = live.wait_for(complete).await?.clone();
        return of_members(sessions, &session, screen, print).await;
    }
    let begun = |session: &Session| complete(session) || status(session).has_begun();
    live.wait_for(begun).await?;
    let (mut printed, latest) = (PrintedLines::default(), live.clone());
    let stream = async {
        let mut is_first = true;
        loop {
            // It may have another pod by now.
            let session = latest.borrow().clone();
            // The session's watch reports a lost connection, so here that only means a retry.
            match open(sessions, &session, true, printed.resume()).await {
                Ok(mut log) => {
                    while let Ok(Some(line)) = next_line(&mut log).await {
                        if let Some(Err(error)) = printed.admit(&line).map(&mut print) {
                            return error;
                        }
                    }
                }
                Err(kube::Error::Api(refusal)) if is_first && refusal.is_forbidden() => {
                    screen.say("You may not read pods/log, so the log comes when the run is over.");
                }
                Err(_) => {}
            }
            is_first = false;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    let session = tokio::select! {
        biased;
        session = live.wait_for(complete) => session?.clone(),
        error = stream => return Err(error.into()),
    };

    // A short run's pod can be gone before its log is read.
    let Some(stored) = files::read(sessions, &session, FileKind::Log, screen).await? else {
        return Ok(!printed.is_empty());
    };
    printed.missed(&stored).into_iter().try_for_each(print)?;
    Ok(true)
}

/// The profiler's log in each member. With several, a line begins with its pod's name.
async fn of_members(
    sessions: &Sessions,
    session: &Session,
    screen: &Screen,
    mut print: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<bool> {
    let (members, mut any) = (status(session).members, false);
    let stored = files::all(sessions, session, screen).unwrap_or_default();
    for member in &members {
        let name = member.file_prefix(members.len()) + FileKind::Log.file_name();
        let Some(file) = stored.iter().find(|it| it.artifact.name == name) else {
            continue;
        };
        let tag = if members.len() > 1 {
            format!("[{}] ", member.pod)
        } else {
            String::new()
        };
        for line in file.contents().await?.split_inclusive(|it| *it == b'\n') {
            let line = line.strip_suffix(b"\n").unwrap_or(line);
            print(&[tag.as_bytes(), line, b"\n"].concat())?;
        }
        any = true;
    }
    Ok(any)
}

/// What a running session has written so far.
pub async fn so_far(
    sessions: &Sessions,
    session: &Session,
    mut print: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<()> {
    let mut printed = PrintedLines::default();
    let mut log = (open(sessions, session, false, None).await).map_err(cluster::explain)?;
    let broken = |error| cluster::explain(kube::Error::ReadEvents(error));
    while let Some(line) = next_line(&mut log).await.map_err(broken)? {
        printed.admit(&line).map(&mut print).transpose()?;
    }
    Ok(())
}

/// The pod's log, with the kubelet's time before each line.
async fn open(
    sessions: &Sessions,
    session: &Session,
    follow: bool,
    since_time: Option<Timestamp>,
) -> kube::Result<impl AsyncBufRead + Unpin> {
    let status = status(session);
    let of_template = describe::container(&session.spec)["name"].as_str();
    let params = LogParams {
        container: (status.copy.map(|copy| copy.container)).or(of_template.map(str::to_owned)),
        follow,
        timestamps: true,
        since_time,
        ..LogParams::default()
    };
    let pod = status.pod.and_then(|pod| pod.name).unwrap_or_default();
    let pods = Api::<Pod>::default_namespaced(sessions.client.clone());
    pods.log_stream(&pod, &params).await.map(Box::pin)
}

/// Drops a last line that is cut off: the next connection sends it again, whole.
async fn next_line(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<Vec<u8>>> {
    let mut first = None;
    loop {
        let mut piece = Vec::new();
        let mut bounded = (&mut *stream).take(MAX_LINE_BYTES);
        if bounded.read_until(b'\n', &mut piece).await? == 0 {
            return Ok(None);
        }
        let ends = piece.ends_with(b"\n");
        let line = first.get_or_insert(piece);
        if ends {
            line.pop();
            line.push(b'\n');
            return Ok(first);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_line_is_bounded_and_a_cut_one_is_held_back() {
        let text = format!("{}\nnext\ncut", "x".repeat(3 * MAX_LINE_BYTES as usize));
        let mut stream = text.as_bytes();
        let long = next_line(&mut stream).await.unwrap().unwrap();
        assert!(long.len() as u64 == MAX_LINE_BYTES && long.ends_with(b"x\n"));
        assert_eq!(next_line(&mut stream).await.unwrap().unwrap(), b"next\n");
        assert_eq!(next_line(&mut stream).await.unwrap(), None);
    }
}
