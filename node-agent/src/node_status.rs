//! Joins the tasks' statuses into the `ProfilingNode`'s.

use std::sync::Arc;

use gpuprof_crds::{BudgetSpent, ProfilingNodeStatus, StoreStatus, is_offered};
use gpuprof_diagnosis::{Code, Finding, GpuReadiness, Readiness, State};
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;

use crate::config::Config;
use crate::sharing;
use crate::status::{self, HoldsStatus, MembersStatus, ProbeStatus, StoreListing};
use crate::view::{self, View};

/// Reads every task's status, and can write none.
#[derive(Clone)]
pub struct NodeStatus {
    pub config: Arc<Config>,
    pub view: View,
    pub probe: watch::Receiver<Option<ProbeStatus>>,
    pub holds: watch::Receiver<HoldsStatus>,
    pub members: watch::Receiver<MembersStatus>,
    pub store: watch::Receiver<StoreListing>,
    /// Why every member must stop, once the agent is stopped and no new one will come.
    pub removal: watch::Receiver<Option<Finding>>,
    pub certificate_sha256: String,
}

impl NodeStatus {
    /// None before the first probe.
    pub fn current(&self) -> Option<ProfilingNodeStatus> {
        let status = join(
            &self.view.node().unwrap_or_default(),
            self.probe.borrow().clone()?,
            self.holds.borrow().clone(),
            self.members.borrow().clone(),
            self.store.borrow().clone(),
            self.config.allow_shared_gpus,
        );
        Some(ProfilingNodeStatus {
            certificate_sha256: Some(self.certificate_sha256.clone()),
            ..status
        })
    }

    pub fn is_quiet(&self) -> bool {
        status::is_quiet(&self.holds.borrow(), &self.members.borrow())
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            _ = self.probe.changed() => {}
            _ = self.holds.changed() => {}
            _ = self.members.changed() => {}
            _ = self.store.changed() => {}
        }
    }
}

fn join(
    node: &Node,
    probe: ProbeStatus,
    holds: HoldsStatus,
    members: MembersStatus,
    store: StoreListing,
    allow_shared_gpus: bool,
) -> ProfilingNodeStatus {
    let (mut readiness, enabled) = (probe.readiness, view::is_enabled(node));
    if let Some(store) = &store.status {
        add_store_findings(store, enabled, &mut readiness);
    }
    if let Some(cause) = holds.not_restored {
        readiness.block(cause);
    }
    readiness.findings.extend(holds.unreadable_records);
    readiness.findings.extend(holds.locked_clocks);
    let rules = sharing::Rules {
        labels: kube::ResourceExt::labels(node),
        allow_shared_gpus,
    };
    let is_full = store.status.iter().any(|it| it.full.is_some());
    let is_open = enabled && !is_full && gpuprof_cluster::under_maintenance(node).is_none();
    for gpu in &mut readiness.gpus {
        let is_open = is_open && is_offered(node, gpu);
        rules.apply(gpu, is_open);
    }

    let best: Option<&GpuReadiness> = readiness
        .gpus
        .iter()
        .filter(|gpu| is_offered(node, gpu))
        .min_by_key(|gpu| gpu.state);
    let cause = match best {
        Some(gpu) if gpu.state <= State::Pausable => None,
        Some(gpu) => gpu.findings.first().or(readiness.findings.first()).cloned(),
        None if readiness.gpus.is_empty() => readiness.findings.first().cloned(),
        None => Some(
            Finding::new(
                Code::GPU_NOT_SELECTABLE,
                "The node's gpuprof.dev/gpus annotation names none of its GPUs.",
            )
            .with_fix("List GPU UUIDs or device minors there, with commas between, or remove it."),
        ),
    };
    let may_need_pause = probe.during_hold
        || (readiness.gpus.iter()).any(|gpu| {
            is_offered(node, gpu) && matches!(gpu.state, State::Pausable | State::Unknown)
        });
    let budget_spent = holds.budget_spent.filter(|_| enabled && may_need_pause);
    (readiness.findings).extend(budget_spent.iter().map(BudgetSpent::finding));
    let mut runs = members.runs;
    for (uid, paused) in holds.paused_for {
        runs.entry(uid)
            .and_modify(|run| status::add_pauses(&mut run.paused, &paused));
    }
    ProfilingNodeStatus {
        enabled,
        state: best.map_or(State::Blocked, |gpu| gpu.state),
        driver: probe.driver,
        architecture: Some(gpuprof_crds::ARCHITECTURE.into()),
        image_volumes: view::has_image_volumes(node),
        findings: readiness.findings,
        gpus: readiness.gpus,
        hold: holds.hold,
        pause_request: holds.pause_request,
        budget_spent,
        store: store.status,
        stored: store.sessions,
        certificate_sha256: None,
        cause,
        runs,
    }
}

/// A full store blocks a node where sessions could otherwise run.
fn add_store_findings(store: &StoreStatus, enabled: bool, readiness: &mut Readiness) {
    if let Some(why) = &store.full {
        let summary = format!("The node has no room for more reports: {why}.");
        let full = Finding::new(Code::STORE_FULL, summary);
        if enabled && !readiness.gpus.is_empty() {
            readiness.block(full);
        } else {
            readiness.findings.push(full);
        }
    }
    if !store.spent_shares.is_empty() {
        let summary = format!(
            "These namespaces have filled their share of the node's store: {}.",
            store.spent_shares.join(", ")
        );
        readiness.findings.push(Finding {
            summary,
            ..gpuprof_crds::share_spent()
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn joined(gpus: Value, metadata: Value, holds: HoldsStatus, full: bool) -> ProfilingNodeStatus {
        let findings = json!([{"code": "NodeBusy", "summary": ""}]);
        let probe = ProbeStatus {
            readiness: from_value(json!({"findings": findings, "gpus": gpus})).unwrap(),
            during_hold: holds.hold.is_some(),
            ..ProbeStatus::default()
        };
        let members = MembersStatus {
            recovered: true,
            runs: [("pod".to_owned(), Default::default())].into(),
        };
        let store = StoreListing {
            status: Some(StoreStatus {
                full: full.then(String::new),
                ..StoreStatus::default()
            }),
            sessions: Vec::new(),
        };
        let node = from_value(json!({"metadata": metadata})).unwrap();
        join(&node, probe, holds, members, store, false)
    }

    #[test]
    fn the_node_has_the_state_and_cause_of_its_best_gpu_on_offer() {
        let gpus = json!([
            {"uuid": "GPU-a", "state": "Blocked", "findings": [{"code": "GpuUnhealthy", "summary": ""}]},
            {"uuid": "GPU-b", "state": "Pausable", "findings": [{"code": "CountersBusy", "summary": ""}]},
        ]);
        let enabled = json!({"labels": {"gpuprof.dev/profiling": "enabled"}});
        let offers = |uuid| json!({"annotations": {"gpuprof.dev/gpus": uuid}});
        let sliced = json!({"labels": {"nvidia.com/gpu.sharing-strategy": "mps"}, "annotations": {"gpuprof.dev/gpus": "GPU-b"}});
        for (gpus, metadata, full, stuck, cause) in [
            (&gpus, enabled.clone(), false, false, None),
            (
                &gpus,
                offers("GPU-a"),
                false,
                false,
                Some(Code::GPU_UNHEALTHY),
            ),
            (
                &gpus,
                offers("GPU-z"),
                false,
                false,
                Some(Code::GPU_NOT_SELECTABLE),
            ),
            (&gpus, sliced, false, false, Some(Code::GPU_SHARED)),
            (
                &json!([]),
                enabled.clone(),
                true,
                false,
                Some(Code::NODE_BUSY),
            ),
            (
                &json!([gpus[1]]),
                enabled.clone(),
                true,
                false,
                Some(Code::STORE_FULL),
            ),
            (&gpus, json!({}), true, false, None),
            (
                &json!([gpus[1]]),
                enabled,
                false,
                true,
                Some(Code::COLLECTOR_NOT_RESTORED),
            ),
        ] {
            let holds = HoldsStatus {
                not_restored: stuck.then(|| Code::COLLECTOR_NOT_RESTORED.into()),
                ..HoldsStatus::default()
            };
            let status = joined(gpus.clone(), metadata.clone(), holds, full);
            let state = if cause.is_some() {
                State::Blocked
            } else {
                State::Pausable
            };
            assert_eq!(
                (status.state, status.cause.map(|it| it.code)),
                (state, cause),
                "{metadata}"
            );
        }
    }

    #[test]
    fn a_gpu_allows_nothing_where_the_node_would_refuse_every_session() {
        let enabled = json!({"gpuprof.dev/profiling": "enabled"});
        let changing =
            json!({"gpuprof.dev/profiling": "enabled", "nvidia.com/mig.config.state": "pending"});
        for (labels, offer, full, expected) in [
            (&enabled, "GPU-a", false, "trace,counters"),
            (&enabled, "GPU-b", false, "nothing"),
            (&enabled, "GPU-a", true, "nothing"),
            (&changing, "GPU-a", false, "nothing"),
            (&json!({}), "GPU-a", false, "nothing"),
        ] {
            let gpus = json!([{"uuid": "GPU-a", "state": "Ready"}]);
            let metadata = json!({"labels": labels, "annotations": {"gpuprof.dev/gpus": offer}});
            let status = joined(gpus, metadata, HoldsStatus::default(), full);
            assert_eq!(status.gpus[0].allows.unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_spent_budget_is_shown_only_where_a_pause_is_needed_and_blocks_nothing() {
        let hold =
            json!({"id": "h", "state": "Paused", "deadline": "2026-01-01T00:00:00Z", "paused": []});
        let cases = [
            ("Pausable", false, true),
            ("Ready", false, false),
            ("Ready", true, true),
        ];
        for (state, during_hold, is_shown) in cases {
            let spent = json!({"remainingSeconds": 5, "until": "2026-01-01T00:00:00Z"});
            let holds = HoldsStatus {
                budget_spent: from_value(spent).unwrap(),
                hold: during_hold.then(|| from_value(hold.clone()).unwrap()),
                ..HoldsStatus::default()
            };
            let enabled = json!({"labels": {"gpuprof.dev/profiling": "enabled"}});
            let status = joined(
                json!([{"uuid": "GPU-a", "state": state}]),
                enabled,
                holds,
                false,
            );
            let is_found = (status.findings.iter()).any(|it| it.code == Code::HOURLY_BUDGET_SPENT);
            assert_eq!([status.budget_spent.is_some(), is_found], [is_shown; 2]);
            assert_eq!((status.state.as_str(), status.cause), (state, None));
        }
    }

    #[test]
    fn a_member_shows_what_was_paused_for_it_and_a_former_one_does_not_return() {
        let paused =
            json!([{"collector": "dcgm", "method": "nodeLabel", "from": "2026-01-01T00:00:00Z"}]);
        let holds = HoldsStatus {
            paused_for: from_value(json!({"pod": paused, "gone": paused})).unwrap(),
            ..HoldsStatus::default()
        };
        let runs = joined(json!([]), json!({}), holds, false).runs;
        assert_eq!((runs.len(), runs["pod"].paused.len()), (1, 1));
    }
}
