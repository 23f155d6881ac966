//! A session in pods that are already running: its members take their turn together, start together,
//! and end each by itself. Their pods are only ever read.

mod member;
mod result;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use gpuprof_crds::{Attachment, Grant, Member, Phase, ProfilingNode, RunStatus};
use gpuprof_diagnosis::{Code, Finding, State};
use kube::ResourceExt;

use super::Decision;
use super::ending::finish;
use super::observed::{Action, GrantWrite};
use crate::objects::{first_turn, run_of};
use crate::session::members;

/// How far ahead the start is set, so that every agent learns of it in time.
const LEAD_MS: i64 = 1000;
const LEAD_MS_PER_MEMBER: i64 = 10;

impl<'a> Decision<'a> {
    pub(super) fn attach(&mut self) -> Option<Action> {
        if self.status.members.is_empty() {
            // They are stored before any is granted, so that a restart cannot choose others.
            if !self.status.phase.is_final()
                && let Err(cause) = self.choose_members()
            {
                finish(&mut self.status, Some(cause));
            }
            return None;
        }
        let stop = self.reason_to_stop().or_else(|| self.too_many_pauses());
        let (mut all, mut writes) = (self.status.members.clone(), Vec::new());
        for member in &mut all {
            if let Some(cause) = self.follow_member(member, stop.as_ref()) {
                writes.extend(self.change_grant(member, |grant| grant.revoked = Some(cause)));
            }
        }
        members::sort(&mut all);
        self.status.members = all;
        if writes.is_empty() && stop.is_none() {
            let any_waits = self.unfinished().any(|it| it.phase == Phase::Pending);
            writes = match any_waits {
                true => self.take_turn(),
                false => self.open_barrier(),
            };
        }
        let summarise = self.describe_members();
        match writes.is_empty() {
            true => summarise,
            false => Some(Action::Grants(writes)),
        }
    }

    fn choose_members(&mut self) -> Result<(), Finding> {
        self.check_may_start()?;
        let (spec, needs) = (&self.session.spec, &self.requirements.needs);
        let invalid = |summary: String| Err(Finding::new(Code::INVALID_SESSION, summary));
        if let Some(error) = &needs.invalid {
            return invalid(error.to_string());
        }
        if needs.least_seconds >= spec.timeout_seconds {
            return invalid(format!(
                "timeoutSeconds ({}) must be more than {}.durationSeconds ({}).",
                spec.timeout_seconds, needs.tool, needs.least_seconds
            ));
        }
        if let Some(most) = self.config.max_pause_seconds
            && needs.counters
            && needs.least_seconds >= most
        {
            return invalid(format!(
                "{}.durationSeconds ({}) must be less than the longest pause that the cluster allows ({most}).",
                needs.tool, needs.least_seconds
            ));
        }
        let pods = self.observed.attached.pods.clone();
        self.status.members = members::choose(&pods.unwrap_or(Ok(Vec::new()))?)?;
        self.status.turn = Some(first_turn(self.session));
        Ok(())
    }

    fn node_of(&self, member: &Member) -> Option<&'a ProfilingNode> {
        self.observed.attached.nodes.get(member.node.as_ref()?)
    }

    /// A pod's grant and run may be those of the session before or after this one.
    fn grant_of(&self, member: &Member) -> Option<&'a Grant> {
        let grant = self.node_of(member)?.spec.grants.get(&member.uid);
        grant.filter(|it| Some(&it.session_uid) == self.session.metadata.uid.as_ref())
    }

    pub(super) fn run_of(&self, member: &Member) -> Option<&'a RunStatus> {
        self.grant_of(member)?;
        run_of(self.node_of(member)?, &member.uid)
    }

    fn unfinished(&self) -> impl Iterator<Item = &Member> {
        self.status.members.iter().filter(|it| !it.phase.is_final())
    }

    fn change_grant(&self, member: &Member, change: impl FnOnce(&mut Grant)) -> Option<GrantWrite> {
        let mut grant = self.grant_of(member)?.clone();
        change(&mut grant);
        Some((member.node.clone()?, member.uid.clone(), grant))
    }

    /// A session that could never have all its nodes paused at once must not wait for that.
    fn too_many_pauses(&self) -> Option<Finding> {
        let must_pause = |member: &&Member| {
            let status = self.node_of(member).and_then(|it| it.status.as_ref());
            status.is_some_and(|it| {
                let asker = it.pause_request.as_ref().and_then(|it| it.pod.as_ref());
                it.state == State::Pausable || asker == Some(&member.uid)
            })
        };
        let nodes: BTreeSet<_> = self
            .unfinished()
            .filter(must_pause)
            .map(|it| &it.node)
            .collect();
        let (count, limit) = (nodes.len(), self.observed.attached.max_paused_nodes);
        let is_due = self.requirements.needs.counters && self.status.phase < Phase::Profiling;
        (is_due && count > limit).then(|| {
            let summary = format!(
                "The capture needs {count} nodes paused at once, and the policy allows {limit}."
            );
            Finding::new(Code::TOO_MANY_NODES_PAUSED, summary).with_fix(
                "Capture fewer pods, or leave out nsys.gpuMetrics, which alone needs a pause. An admin can raise the chart's policy.maxPausedNodes.",
            )
        })
    }

    /// Grants all the waiting members or none, so that two sessions never wait for each other.
    fn take_turn(&mut self) -> Vec<GrantWrite> {
        let has_begun = self
            .status
            .members
            .iter()
            .any(|it| self.grant_of(it).is_some());
        let (mut obstacles, mut writes) = (BTreeMap::new(), Vec::new());
        for member in self.unfinished().filter(|it| it.phase == Phase::Pending) {
            if let Some(cause) = self.obstacle(member, has_begun) {
                obstacles.insert(member.uid.clone(), cause);
            }
            let node = member.node.clone().unwrap_or_default();
            writes.push((node, member.uid.clone(), self.new_grant(member)));
        }
        let is_free = obstacles.is_empty();
        for member in self
            .status
            .members
            .iter_mut()
            .filter(|it| it.phase == Phase::Pending)
        {
            member.cause = obstacles.remove(&member.uid);
            if is_free {
                member.phase = Phase::Starting;
            }
        }
        if is_free { writes } else { Vec::new() }
    }

    fn obstacle(&self, member: &Member, has_begun: bool) -> Option<Finding> {
        let (node, uid) = (self.node_of(member)?, self.session.uid()?);
        let mut earlier = self.observed.attached.earlier.iter().filter(|_| !has_begun);
        let busy = |session: &str| {
            Finding::from(Code::POD_BUSY).with_evidence(format!("it waits for session {session}"))
        };
        if let Some(grant) = node.spec.grants.get(&member.uid) {
            return Some(busy(&grant.session));
        }
        if let Some(other) = earlier.clone().find(|it| it.pods.contains(&member.uid)) {
            return Some(busy(&other.name));
        }
        // The agent has yet to drop the last session's run, which would pass for this one's.
        if run_of(node, &member.uid).is_some() {
            return Some(Code::POD_BUSY.into());
        }
        // Two sessions that each wait at a barrier could each be first on a node that the other needs.
        let waits_with_counters = |grant: &Grant| {
            let has_peers = grant.attach.iter().any(|it| !it.file_prefix.is_empty());
            grant.session_uid != uid && has_peers && !grant.trace_only
        };
        let is_shared = node.spec.grants.values().any(waits_with_counters)
            || earlier.any(|it| it.paused_together.contains(&node.name_any()));
        let may_block = self.requirements.needs.counters && self.status.members.len() > 1;
        (may_block && is_shared).then(|| Code::NODE_BUSY.into())
    }

    fn prefix_of(&self, member: &Member) -> String {
        member.file_prefix(self.status.members.len())
    }

    fn new_grant(&self, member: &Member) -> Grant {
        Grant {
            attach: Some(Attachment {
                nsys: self.session.spec.nsys.clone(),
                file_prefix: self.prefix_of(member),
                start_at_ms: None,
            }),
            ..self.grant_for(member.pod.clone(), member.container.clone())
        }
    }

    /// Tells every member one time to start at, once each that has not failed is ready.
    fn open_barrier(&self) -> Vec<GrantWrite> {
        let start_of = |member: &Member| self.grant_of(member)?.attach.as_ref()?.start_at_ms;
        let is_live = |it: &&Member| self.grant_of(it).is_some_and(|it| it.revoked.is_none());
        let is_ready = |member: &Member| {
            let attached = self.run_of(member).and_then(|run| run.attached.as_ref());
            attached.is_some_and(|it| it.ready)
        };
        let lead = LEAD_MS + LEAD_MS_PER_MEMBER * self.status.members.len() as i64;
        let start = match self.status.members.iter().find_map(start_of) {
            _ if self.requirements.needs.report.is_none() => return Vec::new(),
            Some(chosen) => chosen,
            None if self.unfinished().filter(is_live).all(is_ready) => {
                self.now.as_millisecond() + lead
            }
            None => return Vec::new(),
        };
        let untold = self
            .unfinished()
            .filter(is_live)
            .filter(|it| start_of(it).is_none());
        let tell =
            |grant: &mut Grant| grant.attach.get_or_insert_default().start_at_ms = Some(start);
        untold
            .filter_map(|it| self.change_grant(it, tell))
            .collect()
    }
}
