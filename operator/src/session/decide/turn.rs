//! A session's side of the queue: waiting with no pod, giving a pod up, and saying where it stands.

#[cfg(test)]
mod tests;

use gpuprof_crds::{Grant, Phase, ProfilingSessionStatus, RunPhase, SessionPod};
use gpuprof_diagnosis::{Code, Finding};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::observed::Action;
use super::{Decision, quota, waiting};
use crate::objects::node_of;
use crate::session::placement::{AVOIDS_ANNOTATION, budget};
use crate::session::queue::{Lack, Report, Standing, Verdict, wants};

/// How long the others wait for the scheduler to judge a session's pod, or for its earlier pod to go.
const PATIENCE_SECONDS: i64 = 15;

impl Decision<'_> {
    /// Whether others come first. A pod that is made again for its node has had its turn.
    pub fn is_held(&self) -> bool {
        self.status.node.is_none() && self.observed.place.verdict != Verdict::Go
    }

    /// While the session [`is_held`](Self::is_held), its pod is only tried, so that it learns at
    /// once what else is in its way.
    pub(super) fn ask_for_pod(&self, wanted: SessionPod) -> Option<Action> {
        let place = &self.observed.place;
        let is_due = match &place.verdict {
            _ if !self.is_held() => true,
            Verdict::Behind(reason) => {
                !place.is_tried || self.status.cause.iter().all(|it| it.code != reason.code)
            }
            _ => false,
        };
        // An earlier pod must be gone first: it counts against the quota, and has the GPU.
        (is_due && self.observed.other_pods.is_empty()).then_some(Action::CreatePod(wanted))
    }

    /// Starts afresh, in the same place in the queue. The pod is then deleted.
    pub(super) fn give_up_pod(&mut self, cause: Option<Finding>) {
        let old = std::mem::take(&mut self.status);
        self.status = ProfilingSessionStatus {
            turn: old.turn,
            copy: old.copy,
            conditions: old.conditions,
            cause,
            ..ProfilingSessionStatus::default()
        };
    }

    /// Gives the pod up if the agent has turned it away for the budget, before it had captured anything.
    pub(super) fn retry_for_budget(&mut self, grant: &Grant) -> bool {
        let is_open = !self.status.phase.is_final() && grant.revoked.is_none();
        let run = self.observed.run(&self.status).filter(|run| {
            run.phase == RunPhase::Finished && run.paused.is_empty() && run.summary.is_none()
        });
        let cause = run.and_then(|run| run.cause.clone());
        let Some(cause) = cause.filter(|it| is_open && it.code == Code::HOURLY_BUDGET_SPENT) else {
            return false;
        };
        self.give_up_pod(Some(cause));
        true
    }

    /// For a pod that waits for a node, once the status says why.
    pub(super) fn review_waiting_pod(&mut self, pod: &Pod) {
        if let Some(node) = budget::awaited(pod) {
            let spent = self.observed.awaited_budget.as_ref();
            let Some(cause) = spent.and_then(|it| budget::cause(&self.requirements, node, it))
            else {
                // A pod's affinity cannot be changed.
                return self.give_up_pod(None);
            };
            if let Some(own) = &mut self.status.cause
                && own.code == Code::UNSCHEDULABLE
            {
                // Unless the scheduler has found another node full, the budget is all that it lacks.
                *own = match own.evidence.contains("Insufficient") {
                    true => own
                        .clone()
                        .with_evidence(format!("it avoids {node}. {}", cause.summary)),
                    false => cause.with_evidence(&own.evidence),
                };
            }
        }
        // The scheduler might serve it before the earlier session's.
        if let Verdict::Behind(reason) = &self.observed.place.verdict
            && self.is_held()
            && matches!(
                self.standing_of(pod),
                Standing::Lacks(Lack::Gpus | Lack::Budget, _)
            )
        {
            self.give_up_pod(Some(Finding::clone(reason)));
        }
    }

    /// What the queue must know, once the decision's actions are carried out.
    pub fn report(&self) -> Report {
        let (observed, status) = (self.observed, &self.status);
        let uid = status.pod.as_ref().and_then(|it| it.uid.as_ref());
        let pod = self.new_pod.as_deref().or(observed.pod.as_ref());
        let own = pod.filter(|pod| uid.is_some() && pod.metadata.uid.as_ref() == uid);
        let standing = match own {
            _ if status.phase > Phase::Starting || observed.search.is_some() => Standing::Aside,
            Some(pod) => self.standing_of(pod),
            None if uid.is_some() => Standing::Aside,
            None => self.standing_without_pod(),
        };
        Report {
            standing,
            has_pod: uid.is_some(),
            admitted: pod.and_then(wants::admitted),
        }
    }

    fn standing_of(&self, pod: &Pod) -> Standing {
        let is_late = self.is_older(pod.creation_timestamp().as_ref(), PATIENCE_SECONDS);
        match &self.status.cause {
            _ if node_of(pod).is_some() => Standing::Aside,
            None if !is_late => Standing::Ready,
            None => Standing::Aside,
            // Another queue has it, or it is tied to one node, or a node is on its way.
            Some(cause)
                if cause.code == Code::POD_QUEUED
                    || self.status.node.is_some()
                    || waiting::is_promised_a_node(pod, &self.observed.scheduling) =>
            {
                Standing::Aside
            }
            Some(cause)
                if cause.code == Code::NO_ELIGIBLE_NODE
                    || !waiting::finds_no_free_gpu(pod)
                    || pod.annotations().contains_key(AVOIDS_ANNOTATION) =>
            {
                Standing::Lacks(Lack::Own, cause.clone().into())
            }
            Some(_) if budget::awaited(pod).is_some() => Standing::first_in_line(Lack::Budget),
            Some(_) => Standing::first_in_line(Lack::Gpus),
        }
    }

    fn standing_without_pod(&self) -> Standing {
        let lingers = |pod: &Pod| {
            let end = pod.metadata.deletion_timestamp.as_ref();
            let grace = pod.metadata.deletion_grace_period_seconds.unwrap_or(0);
            self.is_older(end, PATIENCE_SECONDS.saturating_sub(grace))
        };
        let lacks = |lack, cause: &Finding| Standing::Lacks(lack, cause.clone().into());
        match &self.status.cause {
            _ if self.observed.other_pods.iter().any(lingers) => Standing::Aside,
            Some(cause) if cause.code == Code::POD_REFUSED => Standing::Aside,
            _ if self.is_held() => Standing::Ready,
            Some(cause) if cause.code == Code::HOURLY_BUDGET_SPENT => lacks(Lack::Budget, cause),
            Some(cause) if cause.code == Code::WAITING_FOR_QUOTA => match quota::is_for_gpus(cause)
            {
                true => lacks(Lack::Quota, cause),
                false => lacks(Lack::Own, cause),
            },
            // Its pod is being made again, and the next in line must not take its GPU meanwhile.
            _ if self.status.node.is_some() => Standing::first_in_line(Lack::Gpus),
            _ => Standing::Ready,
        }
    }
}
