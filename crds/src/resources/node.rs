use std::collections::BTreeMap;

use gpuprof_diagnosis::{Code, Counters, Finding, GpuReadiness, State};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube_derive::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Artifact, CaptureStage, Grant, HoldState, Progress, RunPhase, RunSummary};

/// What the operator asks of the node's agent. Only the operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpuprof.dev",
    version = "v1alpha1",
    kind = "ProfilingNode",
    shortname = "pnode",
    category = "gpuprof",
    status = "ProfilingNodeStatus",
    doc = "Whether one node's GPUs can be profiled, and what is paused there. It is named after its Node.",
    printcolumn(name = "Enabled", type_ = "boolean", json_path = ".status.enabled"),
    printcolumn(name = "State", type_ = "string", json_path = ".status.state"),
    printcolumn(name = "Cause", type_ = "string", json_path = ".status.cause.code"),
    printcolumn(
        name = "Holder",
        type_ = "string",
        json_path = ".status.gpus[*].holders[*].process"
    ),
    printcolumn(name = "Hold", type_ = "string", json_path = ".status.hold.state"),
    printcolumn(name = "Stale", type_ = "boolean", json_path = ".spec.stale"),
    printcolumn(
        name = "Driver",
        type_ = "string",
        json_path = ".status.driver",
        priority = 1
    ),
    printcolumn(
        name = "Age",
        type_ = "date",
        json_path = ".metadata.creationTimestamp"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct ProfilingNodeSpec {
    /// The pods that may profile here, by pod UID. A grant stays until the node is released.
    #[x_kube(validation = Rule::new("size(self) <= 256").message("a node takes at most 256 grants"))]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub grants: BTreeMap<String, Grant>,
    /// The UIDs of sessions whose files the agent is to delete.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub discard: Vec<String>,
    /// True while the node's reports have nowhere else to go: no storage.url, and no other node with room.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_second_copy: bool,
    /// True while the node's agent is not running, so that the status is out of date.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
    /// The answer to status.pauseRequest, by the chart's policy.maxPausedNodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause_permit: Option<PausePermit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PausePermit {
    /// The id of the request that this answers.
    pub request: String,
    /// When it was given.
    pub at: Time,
    /// Why the node may not pause yet. Absent once it may.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub withheld: Option<Finding>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PauseRequest {
    /// Never used twice.
    pub id: String,
    /// When the agent first asked.
    pub since: Time,
    /// The UID of the pod that is first in the node's queue. Namespaces take turns, each with its earliest session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The longest that the hold could last.
    pub seconds: u32,
}

/// What the node's agent sees and does, written only when it changes. While that agent is away, the operator sets its states to Unknown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProfilingNodeStatus {
    /// Whether the Node has the label gpuprof.dev/profiling=enabled.
    pub enabled: bool,
    /// The best state of the GPUs on offer.
    pub state: State,
    /// The root cause, when no GPU on offer is Ready or Pausable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Finding>,
    /// The driver's version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// The processors' architecture: amd64 or arm64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub architecture: Option<String>,
    /// Whether a pod here can run a profiler from an image volume, and so needs no copy of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub image_volumes: bool,
    /// What concerns the whole node.
    #[serde(default)]
    pub findings: Vec<Finding>,
    /// Every GPU.
    #[serde(default)]
    pub gpus: Vec<GpuReadiness>,
    /// The pause in force, until its collectors are confirmed to be back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<HoldStatus>,
    /// The agent's wish to start a hold, from when a session needs one until that hold is over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause_request: Option<PauseRequest>,
    /// Set while a session would need a pause here, and less than a minute of the hourly budget remains.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget_spent: Option<crate::BudgetSpent>,
    /// The progress of each grant, by pod UID.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub runs: BTreeMap<String, RunStatus>,
    /// How full its store for reports is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub store: Option<crate::StoreStatus>,
    /// The UIDs of the sessions whose files are on this node, at most 100.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stored: Vec<String>,
    /// The SHA-256, in hex, of the TLS certificate with which the agent serves those files. It changes when the agent starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate_sha256: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HoldStatus {
    /// Names the hold in its undo records.
    pub id: String,
    /// Pausing, Paused, Restoring or NotRestored; Unknown while the agent is away.
    pub state: HoldState,
    /// When the collectors are restored at the latest.
    pub deadline: Time,
    /// The collectors that it has paused.
    pub paused: Vec<Paused>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunStatus {
    /// Checking, Waiting, Pausing, Profiling, Collecting or Finished.
    pub phase: RunPhase,
    /// The GPUs that the pod was given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<String>,
    /// The profiler's release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    /// How far its capture has come, once Nsight Compute has started the program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// When the capture began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// How long the profiler may run from then: the grant's timeout, or what the hold had left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit_seconds: Option<u32>,
    /// Whether that is less than it asked, because no more of the node's hourly budget remained.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cut_by_budget: bool,
    /// Whether the driver showed the counters to be free just before that.
    #[serde(default)]
    pub counters_tested: bool,
    /// Whether it leaves the counters alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trace_only: bool,
    /// What it waits for, or why it failed. A finished run with no cause succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Finding>,
    /// The collectors that were paused for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paused: Vec<Paused>,
    /// How far it has come, if its pod was running before the session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attached: Option<crate::Attached>,
    /// Its files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub artifacts: Vec<Artifact>,
    /// Its top kernels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<RunSummary>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Paused {
    /// The CounterCollector's name.
    pub collector: String,
    /// The pause method.
    pub method: String,
    /// When the pause began.
    pub from: Time,
    /// When the agent began to undo it. From then to `until` is the collector's return time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undone: Option<Time>,
    /// When the collector was seen to collect again. Absent until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
}

impl ProfilingNodeStatus {
    /// Sets to Unknown all that only a running agent can know. The hardware and the runs' records stay.
    pub fn mark_stale(&mut self) {
        let cause = Finding::from(Code::AGENT_UNAVAILABLE);
        (self.state, self.findings, self.cause) =
            (State::Unknown, vec![cause.clone()], Some(cause));
        for gpu in &mut self.gpus {
            (gpu.state, gpu.counters) = (State::Unknown, Counters::default());
            (gpu.holders, gpu.findings, gpu.allows) = (Vec::new(), Vec::new(), None);
        }
        self.budget_spent = None;
        if let Some(hold) = &mut self.hold {
            hold.state = HoldState::Unknown;
        }
    }

    pub fn is_marked_stale(&self) -> bool {
        (self.findings.first()).is_some_and(|finding| finding.code == Code::AGENT_UNAVAILABLE)
    }
}

impl RunStatus {
    /// Whether its program is held behind ncu's lock, where it may run but cannot take the counters.
    pub fn is_behind_lock(&self) -> bool {
        self.phase <= RunPhase::Profiling
            && (self.progress).is_some_and(|it| it.stage != CaptureStage::Capturing)
    }

    /// Whether its profiler has been given the counters, and has not given them back.
    pub fn has_counters(&self) -> bool {
        self.phase == RunPhase::Profiling && !self.trace_only && !self.is_behind_lock()
    }
}

impl Paused {
    /// Whether the collector was seen to collect again.
    pub fn is_over(&self) -> bool {
        self.until.is_some()
    }
}

/// The API keeps whole seconds, and a time must read back as it was written.
pub fn whole_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}
