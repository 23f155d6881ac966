//! A session up to its grant: its pod is created, scheduled, fitted to its node and started.

use gpuprof_crds::{Grant, Phase, SessionPod};
use gpuprof_diagnosis::{Code, Finding};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::ending::finish;
use super::observed::{Action, Creation};
use super::startup::{self, Problem};
use super::{Decision, waiting};
use crate::caches::digest::Hardware;
use crate::objects::node_of;
use crate::session::json::{name, program_of};
use crate::session::placement::budget;
use crate::session::placement::fit::without_capability;
use crate::session::pod::tool::TOOL_VOLUME;
use crate::session::queue::Verdict;
use crate::session::restricted::offer_timeline;

const MAX_ATTEMPTS: u32 = 3;

impl Decision<'_> {
    /// An error is the cause that the session fails with.
    pub(super) fn start(&mut self) -> Result<Option<Action>, Finding> {
        let observed = self.observed;
        self.check_may_start()?;
        if let Some(copy) = &observed.copy {
            self.status.copy = Some(copy.as_ref().map_err(Finding::clone)?.1.clone());
        }
        let wanted = match &self.status.pod {
            Some(recorded) => recorded.clone(),
            None => self.requirements.first_pod(&observed.eligible)?,
        };
        if wanted.uid.is_none() {
            return Ok(self.ask_for_pod(wanted));
        }
        let pod = (observed.pod.as_ref()).filter(|pod| pod.metadata.deletion_timestamp.is_none());
        let Some(pod) = pod else {
            let summary = "The session's pod was deleted before it could run.";
            return Err(Finding::new(Code::POD_LOST, summary));
        };
        if let Some(node) = node_of(pod) {
            (self.status.phase, self.status.node) = (Phase::Starting, Some(node.to_owned()));
            return self.start_on_node(pod, node, wanted);
        }
        let problem = waiting::unscheduled(pod, observed.eligible.any, wanted.attempt > 1);
        let explain = |cause| {
            self.requirements
                .explain_size(cause, pod, &observed.eligible)
        };
        self.status.cause = problem.map(Problem::or_fail).transpose()?.map(explain);
        if let Some(cause) = &mut self.status.cause
            && cause.code == Code::UNSCHEDULABLE
            && self.session.spec.copy_of.is_some()
            && waiting::finds_no_free_gpu(pod)
        {
            cause.fix += " A copy needs a spare GPU. With none, `gpuprof arm` and `gpuprof capture` trace the running pod itself.";
        }
        self.review_waiting_pod(pod);
        Ok(None)
    }

    pub(super) fn check_may_start(&self) -> Result<(), Finding> {
        if let Some(cause) = self.reason_to_stop() {
            return Err(cause);
        }
        let allowed = &self.config.allowed_namespace;
        if !allowed.is_empty() && !allowed.contains(&self.session.namespace().unwrap_or_default()) {
            return Err(Code::NAMESPACE_NOT_ALLOWED.into());
        }
        let kept_mib = self.observed.bytes_kept >> 20;
        let quota_mib = self.config.max_namespace_mib;
        if quota_mib > 0 && kept_mib >= quota_mib && self.requirements.needs.report.is_some() {
            let evidence = format!("they keep {kept_mib} MiB, and the limit is {quota_mib}");
            return Err(Finding::from(Code::STORAGE_QUOTA_EXCEEDED).with_evidence(evidence));
        }
        Ok(())
    }

    /// Records what came of [`Action::CreatePod`], and may ask for another pod in its place.
    pub fn after_creation(&mut self, wanted: SessionPod, creation: Creation) -> Option<Action> {
        let status = &mut self.status;
        let problem = match creation {
            Creation::Created(pod) => {
                let (name, uid) = (pod.metadata.name.clone(), pod.uid());
                self.new_pod = Some(pod);
                status.cause = None;
                status.pod = Some(SessionPod {
                    name,
                    uid,
                    ..wanted
                });
                return None;
            }
            Creation::Admitted(pod) => {
                if let Verdict::Behind(reason) = &self.observed.place.verdict {
                    status.cause = Some(Finding::clone(reason));
                }
                self.new_pod = Some(pod);
                return None;
            }
            Creation::Previewed(preview) => {
                status.preview = Some(preview);
                return None;
            }
            Creation::Impossible(cause) if cause.code == Code::HOURLY_BUDGET_SPENT => {
                // A pod that was to be made again is no longer tied to its node.
                self.give_up_pod(Some(cause));
                return None;
            }
            Creation::Impossible(cause) => Problem::Fatal(cause),
            Creation::ClaimRefused(refusal) => startup::refusal(&refusal),
            Creation::PodRefused(refusal) => match startup::refusal(&refusal) {
                // A policy may not allow that kind of volume.
                Problem::Fatal(_) if wanted.tool_mounted => {
                    return Some(Action::CreatePod(SessionPod {
                        tool_mounted: false,
                        ..wanted
                    }));
                }
                problem => problem,
            },
        };
        match problem {
            Problem::Fatal(cause) => match without_capability(&wanted, &self.observed.eligible) {
                Some(plain) if cause.code == Code::POD_SECURITY_REFUSED => {
                    return Some(Action::CreatePod(plain));
                }
                _ => finish(status, Some(offer_timeline(cause, wanted.access))),
            },
            Problem::Retry(cause) if cause.code == Code::WAITING_FOR_QUOTA => {
                status.cause = Some(cause)
            }
            // The evidence may differ at each retry, and each new status would trigger the next at once.
            Problem::Retry(cause) => {
                let same = |old: &Finding| cause.code == old.code && cause.summary == old.summary;
                status.cause = status.cause.take().filter(same).or(Some(cause));
            }
        }
        None
    }

    fn start_on_node(
        &mut self,
        pod: &Pod,
        node_name: &str,
        recorded: SessionPod,
    ) -> Result<Option<Action>, Finding> {
        let node = self.observed.node.as_ref().filter(|node| !node.spec.stale);
        let node = node.and_then(|node| node.status.as_ref());
        let spent = node.and_then(|node| node.budget_spent.as_ref());
        if let Some(cause) = spent.and_then(|it| budget::cause(&self.requirements, node_name, it)) {
            self.give_up_pod(Some(cause));
            return Ok(None);
        }
        let mut needed = match node {
            Some(node) => self.requirements.on_node(&Hardware::of(node), &recorded)?,
            None => recorded.clone(),
        };
        // What the check found counts only if this node gets the release that it looked for.
        let has_own_tool = startup::has_own_tool(pod);
        if has_own_tool && needed.tool_image == recorded.tool_image
            || recorded.attempt > 1 && recorded.tool_image.is_none()
        {
            needed.tool_image = None;
        }
        // An API server that has image volumes turned off drops them in silence.
        let mut volumes = pod.spec.iter().flat_map(|it| it.volumes.iter().flatten());
        needed.tool_mounted &= volumes.any(|it| it.name == TOOL_VOLUME && it.image.is_some());
        let lacks_shell = !recorded.stand_in_shell && startup::lacks_shell(pod);
        if lacks_shell || has_own_tool || needed != recorded && recorded.attempt < MAX_ATTEMPTS {
            // Without its UID in the status, this pod is deleted and the next is created.
            self.status.pod = Some(SessionPod {
                name: None,
                uid: None,
                attempt: recorded.attempt + 1,
                stand_in_shell: recorded.stand_in_shell || lacks_shell,
                ..needed
            });
            return Ok(None);
        }
        let grant = self.grant(pod)?;
        let problem = startup::problem(pod, &grant.container)
            .or_else(|| waiting::unmounted(&self.observed.warnings));
        self.status.cause = match (problem, node) {
            (Some(problem), _) => Some(problem.or_fail()?),
            (None, Some(node)) => waiting::new_node(pod, node, self.now),
            (None, None) => Some(Code::AGENT_UNAVAILABLE.into()),
        };
        // The kubelet takes a second to report a start, so the agent gets the grant early and waits for it.
        let due = startup::is_running(pod, &grant.container) || startup::has_one_left(pod);
        let write = (node_name.to_owned(), pod.uid().unwrap_or_default(), grant);
        Ok((due && self.status.cause.is_none()).then(|| Action::Grants(vec![write])))
    }

    fn grant(&self, pod: &Pod) -> Result<Grant, Finding> {
        let (container, program) = match &self.status.copy {
            Some(copy) => (copy.container.clone(), copy.program),
            None => {
                let (_, container) = self.template().profiled()?;
                (name(container).to_owned(), program_of(container))
            }
        };
        Ok(Grant {
            program,
            uuids: self.requirements.uuids().to_vec(),
            stops_program: self.session.spec.effective_capture().stops_program(),
            ..self.grant_for(pod.name_any(), container)
        })
    }
}
