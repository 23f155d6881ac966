//! Drives one member's state machine: carries out its effects, and feeds it events.

mod armed;
mod claims;
mod daemon;
mod files;
mod gate;
mod inspect;
mod jobs;
mod loan;
pub mod pod;

use std::pin::pin;

use futures::FutureExt;
use gpuprof_crds::{RunPhase, RunStatus};
use gpuprof_diagnosis::Finding;
use gpuprof_pause::hold::Claim;
use gpuprof_session::claim::Answer;
use gpuprof_session::member::Member;
use gpuprof_session::member::protocol::{Effect, Event};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::hold_client::Message;
use crate::status::{self, MembersStatus};
use jobs::Jobs;
use pod::MemberPod;

/// Returns once the member has finished and its runner is dismissed. `earlier` is what the previous
/// agent had published of it. It writes only its own entry of `members`.
pub async fn run(
    pod: &MemberPod,
    earlier: Option<RunStatus>,
    revoked: impl Future<Output = Finding>,
    members: watch::Sender<MembersStatus>,
) {
    let (node, uid, grant) = (&pod.node, &pod.uid, &pod.grant);
    tracing::info!(
        namespace = grant.namespace,
        session = grant.session,
        resumed = earlier.is_some(),
        "run begins"
    );
    if earlier.is_none() {
        node.holds.send(Message::Begin(uid.clone()));
    }
    let (mut member, first) = Member::new(grant.clone(), node.config.max_report_mib, earlier);
    let run = || members.borrow().runs.get(uid).cloned();
    let mut daemon = pin!(daemon::keep_private(node.probe.host.clone(), uid.clone(), run).fuse());
    let mut revoked = pin!(revoked.fuse());
    // This channel is closed. A claim replaces it.
    let mut answers = watch::channel(Answer::Looking).1;
    let (start, mut jobs, mut next) = (Instant::now(), Jobs::default(), Some((first, None)));

    while let Some((job, deadline)) = next.take() {
        let mut job = pin!(jobs.run(pod, job).fuse());
        let mut timeout = pin!(sleep_until(start + deadline.unwrap_or_default()).fuse());
        while next.is_none() {
            let event = tokio::select! {
                biased;
                cause = &mut revoked => Event::Revoked(cause),
                Ok(()) = answers.changed() => Event::Answer(answers.borrow_and_update().clone()),
                result = &mut job => result.unwrap_or_else(Event::Failed),
                () = &mut timeout, if deadline.is_some() => Event::Timeout,
                cause = &mut daemon, if member.guards_daemon() => Event::Exposed(cause),
            };
            let effects = member.step(event, start.elapsed());
            status::update(&members, |members| write_status(pod, &member, members));
            for effect in effects {
                let (holds, run) = (&node.holds, uid.clone());
                match effect {
                    Effect::Start { job, deadline } => next = Some((job, deadline)),
                    Effect::Claim { gpus, limit } => {
                        answers = holds.ask(|answers| Message::Claim {
                            claim: Claim { run, gpus, limit },
                            tenant: grant.namespace.clone(),
                            answers,
                        });
                    }
                    Effect::Resume { gpus } => {
                        answers = holds.ask(|answers| Message::Resume { run, gpus, answers });
                    }
                    Effect::Park { gpus } => {
                        answers = holds.ask(|answers| Message::Park { run, gpus, answers });
                    }
                    Effect::RememberPauseFirst(release) => {
                        if let Err(error) = node.pause_first.add(release) {
                            tracing::warn!(%error, "cannot note that a release needs the pause first");
                        }
                    }
                    Effect::Leave { ended } => holds.send(Message::Leave { run, ended }),
                    Effect::Exit => return,
                }
            }
        }
    }
}

fn write_status(pod: &MemberPod, member: &Member, members: &mut MembersStatus) {
    let old = members.runs.entry(pod.uid.clone()).or_default();
    let new = member.status();
    if new.phase == RunPhase::Finished && old.phase != RunPhase::Finished {
        tracing::info!(
            namespace = pod.grant.namespace,
            session = pod.grant.session,
            code = new.cause.as_ref().map_or("", |it| it.code.as_str()),
            "run ends"
        );
    }
    let started_at = old.started_at.take();
    old.clone_from(new);
    old.started_at = started_at.or(member.has_captured().then(status::now));
}
