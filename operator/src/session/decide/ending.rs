//! The ways in which a session ends, and the fields that every status ends with.

use gpuprof_crds::{
    CounterCheck, Phase, ProfilingNode, ProfilingSession, ProfilingSessionStatus, RunPhase,
    RunStatus, whole_seconds,
};
use gpuprof_diagnosis::{Code, Finding};
use jiff::Timestamp;

use super::observed::Observed;
use super::release;
use crate::objects::locate_on_node;
use crate::session::copy::blame::blame_volumes;

pub fn phase_during(run: &RunStatus) -> Phase {
    match run.phase {
        RunPhase::Checking | RunPhase::Waiting | RunPhase::Pausing => Phase::Starting,
        RunPhase::Profiling => Phase::Profiling,
        RunPhase::Collecting | RunPhase::Finished => Phase::Releasing,
    }
}

pub fn phase_after(cause: Option<&Finding>) -> Phase {
    match cause {
        None => Phase::Succeeded,
        Some(cause) if cause.code == Code::CANCELLED => Phase::Cancelled,
        Some(_) => Phase::Failed,
    }
}

pub fn finish(status: &mut ProfilingSessionStatus, cause: Option<Finding>) {
    status.phase = phase_after(cause.as_ref());
    for member in status.members.iter_mut().filter(|it| !it.phase.is_final()) {
        (member.phase, member.cause) = (status.phase, cause.clone());
    }
    status.cause = cause.map(|cause| blame_volumes(cause, status.copy.as_ref()));
}

pub fn take_result(
    status: &mut ProfilingSessionStatus,
    run: &RunStatus,
    session: &ProfilingSession,
) {
    (status.artifacts, status.summary) = (run.artifacts.clone(), run.summary.clone());
    locate_on_node(status, session.metadata.uid.as_deref().unwrap_or_default());
}

/// Sets the fields that follow from the others, and that conditions and Events are made from.
pub fn summarise(
    mut status: ProfilingSessionStatus,
    observed: &Observed,
    now: Timestamp,
) -> ProfilingSessionStatus {
    if status.phase.is_final() {
        status.finished_at.get_or_insert(whole_seconds(now));
    }
    if let Some(run) = observed.run(&status) {
        status.budget_seconds = run.limit_seconds.filter(|_| run.cut_by_budget);
    }
    // With members, the rest has been folded from theirs.
    if !observed.attached.nodes.is_empty() {
        return status;
    }
    status.release = release::progress(&status, observed);
    status.counters = match (observed.run(&status), status.started_at.is_some()) {
        // The agent's record of the run is removed with its grant.
        (None, true) => status.counters,
        (Some(run), true) if run.trace_only => Some(CounterCheck::NotNeeded),
        (Some(run), true) if run.counters_tested => Some(CounterCheck::Free),
        (Some(_), true) => Some(CounterCheck::Untested),
        (Some(run), false) if run.phase == RunPhase::Waiting => Some(CounterCheck::Waiting),
        (Some(run), false) if run.phase == RunPhase::Pausing => Some(CounterCheck::Pausing),
        (_, false) => None,
    };
    status
}

/// The status of a session that cannot be parsed.
pub fn unreadable(error: &str, now: Timestamp) -> ProfilingSessionStatus {
    let mut status = ProfilingSessionStatus::default();
    let summary = format!("The session cannot be read: {error}");
    finish(
        &mut status,
        Some(Finding::new(Code::INVALID_SESSION, summary)),
    );
    summarise(status, &Observed::default(), now)
}

/// Ends a session with what is known now, since no operator will reconcile it again.
pub fn abandoned(
    session: &ProfilingSession,
    mut node: Option<ProfilingNode>,
    cause: &Finding,
    now: Timestamp,
) -> ProfilingSessionStatus {
    // No agent will report the end of a pause that still stands.
    node.iter_mut().for_each(|node| node.spec.stale = true);
    let observed = Observed {
        node,
        ..Observed::default()
    };
    let mut status = session.status.clone().unwrap_or_default();
    release::update_pauses(&mut status, &observed, now);
    if !status.phase.is_final() {
        let run = observed.run(&status);
        if let Some(run) = run {
            status.started_at.clone_from(&run.started_at);
            take_result(&mut status, run, session);
        }
        let finished = run.filter(|run| run.phase == RunPhase::Finished);
        finish(
            &mut status,
            finished.map_or(Some(cause.clone()), |run| run.cause.clone()),
        );
    }
    summarise(status, &observed, now)
}
