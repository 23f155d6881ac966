//! A session after its grant: its status follows the run that the agent reports.

use gpuprof_crds::{Grant, Phase, ProfilingNode, RunPhase, RunStatus};
use gpuprof_diagnosis::{Code, Finding};

use super::ending::{finish, phase_during, take_result};
use super::{Decision, release, startup};

/// This long after a run's own timeout, a last resort has undone its hold.
pub const SILENT_AGENT_SECONDS: i64 = 120;

impl Decision<'_> {
    /// Returns the cause to revoke the grant with, if that is due.
    pub(super) fn follow(&mut self, node: &ProfilingNode, grant: &Grant) -> Option<Finding> {
        let run = self.observed.run(&self.status).cloned().unwrap_or_default();
        let status = &mut self.status;
        if status.phase.is_final() {
            let is_due = grant.revoked.is_none() && run.phase != RunPhase::Finished;
            return status.cause.clone().filter(|_| is_due);
        }
        (status.gpus, status.tool, status.started_at) =
            (run.gpus.clone(), run.tool.clone(), run.started_at.clone());
        (status.cause, status.progress) = (run.cause.clone(), run.progress);
        status.phase = phase_during(&run);

        if run.phase == RunPhase::Finished {
            self.end_with(&run, &grant.container);
            return None;
        }
        let failed = self.check_container(&run, grant).err();
        let stop = (grant.revoked.clone().or(failed)).or_else(|| self.reason_to_stop());
        if node.spec.stale {
            let cause = (stop.clone()).unwrap_or_else(|| Code::AGENT_UNAVAILABLE.into());
            if stop.is_some() || self.observed.pod.is_none() || self.is_overdue() {
                finish(&mut self.status, Some(cause.clone()));
                return grant.revoked.is_none().then_some(cause);
            }
            self.status.cause = Some(cause);
        }
        stop.filter(|_| grant.revoked.is_none())
    }

    /// The grant was deleted with its `ProfilingNode`. The agent then stops the run, creates that
    /// object again, and reports the run's end there.
    pub(super) fn follow_without_grant(&mut self) {
        let (observed, lost) = (self.observed, gpuprof_cluster::grant_lost());
        self.status.phase = Phase::Releasing;
        let run = observed.run(&self.status);
        if let Some(run) = run.filter(|run| run.phase == RunPhase::Finished) {
            self.status.cause.clone_from(&run.cause);
            return self.end_with(run, "");
        }
        // The status has the run's result already, and its files may have outlived the node.
        if !self.status.artifacts.is_empty() {
            let cause = self.status.cause.take();
            return finish(&mut self.status, cause);
        }
        let agent_will_report = match &observed.node {
            Some(node) if node.spec.stale => false,
            Some(node) if node.status.is_some() => run.is_some(),
            _ => (observed.pod.as_ref()).is_some_and(|pod| !gpuprof_cluster::has_ended(pod)),
        };
        if agent_will_report && !self.is_overdue() {
            self.status.cause = Some(lost);
        } else {
            finish(&mut self.status, Some(lost));
        }
    }

    /// Takes a finished run's result, and finishes unless its collectors are still to come back.
    fn end_with(&mut self, run: &RunStatus, container: &str) {
        take_result(&mut self.status, run, self.session);
        if !release::waits(&self.status, self.observed) {
            let explain = |cause| startup::with_exit(cause, self.observed.pod.as_ref(), container);
            finish(&mut self.status, run.cause.clone().map(explain));
        }
    }

    fn is_overdue(&self) -> bool {
        let limit = i64::from(self.session.spec.timeout_seconds) + SILENT_AGENT_SECONDS;
        self.is_older(self.status.started_at.as_ref(), limit)
    }

    /// A grant can be written before its container runs, and that may yet fail to start.
    fn check_container(&mut self, run: &RunStatus, grant: &Grant) -> Result<(), Finding> {
        if let Some(pod) = &self.observed.pod
            && run.phase == RunPhase::Checking
            && run.progress.is_none()
            && !startup::is_running(pod, &grant.container)
            && let Some(problem) = startup::problem(pod, &grant.container)
        {
            self.status.cause = Some(problem.or_fail()?);
        }
        Ok(())
    }
}
