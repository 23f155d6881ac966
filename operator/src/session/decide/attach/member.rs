//! One member's status, from its pod, its grant and the run that its agent reports.

use gpuprof_crds::{
    Member, Phase, ProfilingSessionStatus, Release, RunPhase, RunStatus, SessionPod, whole_seconds,
};
use gpuprof_diagnosis::{Access, Code, Finding};
use gpuprof_session::outcome::cut;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use crate::session::decide::ending::{phase_after, phase_during, summarise};
use crate::session::decide::follow::SILENT_AGENT_SECONDS;
use crate::session::decide::observed::Observed;
use crate::session::decide::{Decision, release};

/// For each text of a member's cause, so that the most members fit one status.
const CAUSE_BYTES: usize = 400;

pub fn end(member: &mut Member, cause: Option<Finding>) {
    (member.phase, member.cause) = (phase_after(cause.as_ref()), cause.map(shortened));
}

fn shortened(mut cause: Finding) -> Finding {
    for text in [&mut cause.summary, &mut cause.evidence, &mut cause.fix] {
        *text = cut(text, CAUSE_BYTES);
    }
    cause
}

impl Decision<'_> {
    /// Returns the cause to revoke the member's grant with, if that is due.
    pub(super) fn follow_member(
        &self,
        member: &mut Member,
        stop: Option<&Finding>,
    ) -> Option<Finding> {
        // A collector can come back long after its member has finished.
        let (mut alone, observed) = self.alone(member);
        release::update_pauses(&mut alone, &observed, self.now);
        member.paused.clone_from(&alone.paused);

        let (grant, run) = (self.grant_of(member), self.run_of(member));
        let is_over = run.is_some_and(|run| run.phase == RunPhase::Finished);
        let may_revoke = !is_over && grant.is_some_and(|it| it.revoked.is_none());
        // Until the session lists the files, only the run says where they are.
        let has_files =
            member.phase == Phase::Succeeded && self.requirements.needs.report.is_some();
        if has_files
            && run.is_none()
            && self.status.artifacts.is_empty()
            && !self.status.phase.is_final()
        {
            end(member, Some(Code::REPORT_LOST.into()));
        }
        if member.phase.is_final() {
            return member.cause.clone().filter(|_| may_revoke);
        }
        let Some(grant) = grant else {
            let cause = match member.phase {
                Phase::Pending => stop.cloned().or_else(|| self.reason_to_leave_out(member)),
                _ => Some(gpuprof_cluster::grant_lost()),
            };
            if cause.is_some() {
                end(member, cause);
            }
            return None;
        };
        take_progress(member, run.unwrap_or(&RunStatus::default()));
        if let Some(run) = run.filter(|_| is_over) {
            member.cause = self.fault_of(member, run).map(shortened);
            if !release::waits(&alone, &observed) {
                end(member, self.verdict(member, run));
            }
            return None;
        }
        // A runner that is already handing over its files gets the chance to finish.
        let lost = self
            .loss_of(member)
            .filter(|_| member.phase < Phase::Releasing);
        let stop = (grant.revoked.clone().or(lost)).or(stop.cloned());
        if self.node_of(member).is_some_and(|node| node.spec.stale) {
            let cause = (stop.clone()).unwrap_or_else(|| Code::AGENT_UNAVAILABLE.into());
            let limit = i64::from(self.session.spec.timeout_seconds) + SILENT_AGENT_SECONDS;
            // The others must not wait at the barrier for it.
            if stop.is_some() || member.started_at.is_none() || self.has_run_for(member, limit) {
                end(member, Some(cause.clone()));
                return may_revoke.then_some(cause);
            }
            member.cause = Some(cause);
        }
        stop.filter(|_| may_revoke)
    }

    pub(super) fn has_run_for(&self, member: &Member, seconds: i64) -> bool {
        let started = member.started_at.as_ref().map(|it| whole_seconds(it.0));
        self.is_older(started.as_ref(), seconds)
    }

    fn reason_to_leave_out(&self, member: &Member) -> Option<Finding> {
        let name = member.node.as_deref().unwrap_or_default();
        let node = self.node_of(member).filter(|it| !it.spec.stale);
        let on_node =
            |code: Code| Some(Finding::from(code).with_evidence(format!("its node is {name}")));
        if !self.observed.attached.enabled.contains(name) {
            on_node(Code::NODE_NOT_ENABLED)
        } else if node.is_none_or(|it| it.status.is_none()) {
            on_node(Code::AGENT_UNAVAILABLE)
        } else {
            self.loss_of(member)
        }
    }

    fn loss_of(&self, member: &Member) -> Option<Finding> {
        let mut pods = self.observed.attached.pods.as_ref()?.as_ref().ok()?.iter();
        let summary = match pods.find(|it| it.uid == member.uid) {
            Some(pod) if !pod.has_ended => return None,
            Some(_) => "The pod ended during the session.",
            None => "The pod was deleted during the session.",
        };
        Some(Finding::new(Code::POD_LOST, summary).with_fix("Find what ended it, and try again."))
    }

    /// Why a finished run failed, if it did.
    fn fault_of(&self, member: &Member, run: &RunStatus) -> Option<Finding> {
        // With no report to make, to cancel is how the user says that they are done with the counters.
        let may_be_done = self.requirements.needs.report.is_none() && member.started_at.is_some();
        (run.cause.clone()).filter(|it| !(may_be_done && it.code == Code::CANCELLED))
    }

    /// Why a finished run's member failed, if it did.
    fn verdict(&self, member: &Member, run: &RunStatus) -> Option<Finding> {
        if self.requirements.needs.report.is_some() {
            return run.cause.clone();
        }
        self.fault_of(member, run)
            .or_else(|| match self.summarised(member).release? {
                Release::Complete | Release::SharedPause => None,
                Release::AgentUnavailable => Some(Code::AGENT_UNAVAILABLE.into()),
                _ => Some(Code::COLLECTOR_NOT_RESTORED.into()),
            })
    }

    /// The status that the member would have as a session of its own, with `counters` and `release`.
    pub(super) fn summarised(&self, member: &Member) -> ProfilingSessionStatus {
        let (alone, observed) = self.alone(member);
        summarise(alone, &observed, self.now)
    }

    /// The member as a session of its own, for the rules about pauses that all sessions share.
    fn alone(&self, member: &Member) -> (ProfilingSessionStatus, Observed) {
        let pod = self.grant_of(member).map(|_| SessionPod {
            name: None,
            uid: Some(member.uid.clone()),
            attempt: 1,
            access: Access::Open,
            tool_image: None,
            tool_mounted: false,
            stand_in_shell: false,
        });
        let status = ProfilingSessionStatus {
            phase: member.phase,
            paused: member.paused.clone(),
            started_at: member.started_at.as_ref().map(|it| whole_seconds(it.0)),
            release: self.status.release,
            pod,
            ..ProfilingSessionStatus::default()
        };
        let observed = Observed {
            node: self.node_of(member).cloned(),
            ..Observed::default()
        };
        (status, observed)
    }
}

fn take_progress(member: &mut Member, run: &RunStatus) {
    let attached = run.attached.clone().unwrap_or_default();
    let exact = (attached.recording_since_ms).and_then(|it| Timestamp::from_millisecond(it).ok());
    let started = exact.or(run.started_at.as_ref().map(|it| it.0));
    member.started_at = started.map(MicroTime).or(member.started_at.take());
    member.rank = member.rank.or(attached.rank);
    member.cause = run.cause.clone().map(shortened);
    // The cache can be behind a node that was read afresh.
    member.phase = member.phase.max(phase_during(run));
}
