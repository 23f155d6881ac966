//! What a session's status is, and what to do next. No I/O.

mod attach;
pub mod cleanup;
pub mod earlier;
pub mod ending;
mod follow;
pub mod observed;
mod quota;
mod release;
pub mod restore;
mod start;
mod startup;
mod turn;
pub mod waiting;

use gpuprof_crds::{
    CaptureStage, Grant, Phase, Preview, PreviewImages, ProfilingSession, ProfilingSessionStatus,
};
use gpuprof_diagnosis::{Code, Finding};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::placement::fit::Requirements;
use super::pod::template::Template;
use crate::config::Config;
use ending::{finish, summarise};
use observed::{Action, Observed};

/// One reconcile's decision: [`Self::advance`], then [`Self::after_creation`] for each pod that it
/// asks for, then [`Self::conclude`].
pub struct Decision<'a> {
    pub session: &'a ProfilingSession,
    pub requirements: Requirements<'a>,
    /// The new status, as far as it has been decided.
    pub status: ProfilingSessionStatus,
    /// The pod that was created or tried in this reconcile.
    new_pod: Option<Box<Pod>>,
    observed: &'a Observed,
    config: &'a Config,
    now: Timestamp,
}

impl<'a> Decision<'a> {
    pub fn new(
        session: &'a ProfilingSession,
        observed: &'a Observed,
        config: &'a Config,
        now: Timestamp,
    ) -> Self {
        Self {
            requirements: Requirements::of(session, &config.catalogue),
            status: session.status.clone().unwrap_or_default(),
            new_pod: None,
            session,
            observed,
            config,
            now,
        }
    }

    pub fn template(&self) -> Template<'a> {
        let copy = self.observed.copy.iter().flatten().next();
        Template::of(&self.session.spec, copy)
    }

    pub fn advance(&mut self) -> Option<Action> {
        let mut action = None;
        match &self.observed.search {
            Some(search) => self.status = restore::status(self.session, search, self.now),
            None if self.session.spec.attach.is_some() => action = self.attach(),
            None => action = self.run(),
        }
        if self.status.started_at.is_none() && !self.status.phase.is_final() {
            let timeout = self.session.spec.timeout_seconds;
            let cuts_short = |most: &u32| self.requirements.needs.counters && timeout > *most;
            self.status.max_pause_seconds = self.config.max_pause_seconds.filter(cuts_short);
        }
        action
    }

    fn run(&mut self) -> Option<Action> {
        self.status.turn = self.observed.place.turn.or(self.status.turn);
        // A collector can come back long after its session has finished.
        release::update_pauses(&mut self.status, self.observed, self.now);
        if let Some((node, grant)) = self.observed.grant(&self.status) {
            if self.retry_for_budget(grant) {
                return None;
            }
            let revoked = Grant {
                revoked: Some(self.follow(node, grant)?),
                ..grant.clone()
            };
            let pod_uid = self.status.pod.as_ref()?.uid.clone()?;
            return Some(Action::Grants(vec![(node.name_any(), pod_uid, revoked)]));
        }
        if self.status.phase.is_final() {
            return None;
        }
        if self.status.phase >= Phase::Profiling || self.observed.run(&self.status).is_some() {
            self.follow_without_grant();
            return None;
        }
        self.start().unwrap_or_else(|cause| {
            finish(&mut self.status, Some(cause));
            None
        })
    }

    /// Whether the status has files that the agent has reported, and the session had not finished.
    pub fn has_fresh_files(&self) -> bool {
        let was_final = self.session.status.iter().any(|it| it.phase.is_final());
        let has_run = |member| self.run_of(member).is_some();
        let is_reported =
            self.observed.run(&self.status).is_some() || self.status.members.iter().any(has_run);
        !was_final && !self.status.artifacts.is_empty() && is_reported
    }

    /// `awaits_copy` says that its files are on their way to a second node or to the bucket.
    pub fn conclude(self, awaits_copy: bool) -> ProfilingSessionStatus {
        let mut status = self.status;
        if awaits_copy {
            status.phase = Phase::Releasing;
        }
        // A dry run ends as soon as it has a preview, or a cause that a real session would have met.
        if self.session.spec.is_dry_run() && (status.preview.is_some() || status.cause.is_some()) {
            let cause = status.cause.take();
            let preview = status.preview.get_or_insert(Preview {
                cause,
                ..Preview::default()
            });
            let pod = self.requirements.first_pod(&self.observed.eligible);
            preview.images.get_or_insert(PreviewImages {
                runner: self.config.image.clone(),
                architecture: self.config.architecture.clone(),
                tool: pod.ok().and_then(|pod| pod.tool_image),
                pull_secrets: self.config.pull_secret.clone(),
            });
            let done = Finding::new(Code::CANCELLED, "This was a dry run, so nothing started.");
            finish(&mut status, Some(done.with_fix("Read status.preview.")));
        }
        summarise(status, self.observed, self.now)
    }

    /// What every grant of the session has.
    fn grant_for(&self, pod: String, container: String) -> Grant {
        self.requirements.needs.write_to(Grant {
            namespace: self.session.namespace().unwrap_or_default(),
            session: self.session.name_any(),
            session_uid: self.session.uid().unwrap_or_default(),
            user: self.session.user().map(str::to_owned),
            pod,
            container,
            timeout_seconds: self.session.spec.timeout_seconds,
            allow_shared: self.config.allow_shared_gpus && self.requirements.accepts_sharing(),
            ..Grant::default()
        })
    }

    /// A cancellation, or the start timeout.
    fn reason_to_stop(&self) -> Option<Finding> {
        let spec = &self.session.spec;
        if spec.cancel == Some(true) && !spec.is_dry_run() {
            return Some(Code::CANCELLED.into());
        }
        let created = self.session.creation_timestamp();
        let limit = spec.start_timeout_seconds;
        if self.status.phase >= Phase::Profiling || !self.is_older(created.as_ref(), limit.into()) {
            return None;
        }
        let is_loading = (self.status.progress).is_some_and(|it| it.stage == CaptureStage::Loading);
        let cause = self.status.cause.clone().unwrap_or_else(|| {
            if is_loading {
                let summary =
                    "The program came to no launch to profile in time, so nothing was paused.";
                return Finding::new(Code::TIMED_OUT, summary)
                    .with_fix("If it was still loading, raise startTimeoutSeconds.");
            }
            Finding::new(Code::TIMED_OUT, "The session did not start in time.")
                .with_fix("Raise startTimeoutSeconds.")
        });
        Some(cause.with_evidence(format!(
            "it waited for all of its start timeout ({limit} s)"
        )))
    }

    fn is_older(&self, since: Option<&Time>, seconds: i64) -> bool {
        since.is_some_and(|since| self.now.as_second() - since.0.as_second() > seconds)
    }
}

#[cfg(test)]
pub mod tests;
