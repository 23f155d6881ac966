//! A session's status. Only the operator writes it.

use gpuprof_diagnosis::{Access, Code, Finding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::{RELEASED, reason};
use crate::{Artifact, Copied, Paused, Phase, Progress, RunSummary};

/// What the session is doing, or what came of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProfilingSessionStatus {
    /// Pending, Starting, Profiling, Releasing, then Succeeded, Failed or Cancelled.
    pub phase: Phase,
    /// Scheduled, CountersFree, Profiled, Released and Succeeded.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// What the session waits for, or why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Finding>,
    /// Its place among the sessions that ask for the same GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<Turn>,
    /// The pod that was made for it. It is deleted when the run ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<SessionPod>,
    /// The pods that attach chose, by rank and then by name. node, gpus, tool and summary describe the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<crate::Member>,
    /// What became of the workload that copyOf names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy: Option<Copied>,
    /// The node that it runs on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The UUIDs of its GPUs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<String>,
    /// The profiler's release, or manual.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    /// How far the capture has come, once Nsight Compute has started the program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// Waiting or Pausing before the capture begins. From then on Free, Untested or NotNeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counters: Option<CounterCheck>,
    /// Whether monitoring is back: Paused, SharedPause, Restoring, NotRestored, Unconfirmed, AgentUnavailable or Complete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<Release>,
    /// The collectors that were paused for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paused: Vec<Paused>,
    /// The longest pause that the policy allows, if timeoutSeconds is more. A run that needs a pause is stopped by then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_pause_seconds: Option<u32>,
    /// How long the capture may last, if it was cut to what remained of its node's hourly budget.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget_seconds: Option<u32>,
    /// Its files: the report, the log and the summary. Fetch them with `gpuprof download`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub artifacts: Vec<Artifact>,
    /// Where those files are, until they are in the bucket at the chart's storage.url.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<crate::Kept>,
    /// How `gpuprof download` reaches the files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub download: Option<Download>,
    /// For a dry run: where the session could run, and what it would pause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preview: Option<crate::Preview>,
    /// The report's top kernels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<RunSummary>,
    /// When the capture began: for Nsight Compute, at the first launch to profile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// When the session reached its last phase.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
}

impl ProfilingSessionStatus {
    /// The value of `tool` where the user runs the profiler.
    pub const MANUAL: &str = "manual";

    pub fn is_manual(&self) -> bool {
        self.tool.as_deref() == Some(Self::MANUAL)
    }

    /// Whether the program has been started, though it may still be loading.
    pub fn has_begun(&self) -> bool {
        self.started_at.is_some() || self.progress.is_some()
    }

    /// Whether the run is over, and every collector that was paused for it is known to be back.
    pub fn is_released(&self) -> bool {
        self.phase >= Phase::Releasing
            && self.paused.iter().all(Paused::is_over)
            && self.stored_release() != Some(Release::AgentUnavailable)
    }

    /// `release`, also of a status that was stored without it: by an older operator, or under CRDs
    /// that were not upgraded. The same value is then the reason of its `Released` condition.
    pub fn stored_release(&self) -> Option<Release> {
        if self.release.is_some() {
            return self.release;
        }
        Some(match self.condition(RELEASED)?.reason.as_str() {
            reason::PAUSED => Release::Paused,
            reason::SHARED_PAUSE => Release::SharedPause,
            reason::RESTORING => Release::Restoring,
            reason::UNCONFIRMED => Release::Unconfirmed,
            reason::RESTORED | reason::NOTHING_PAUSED => Release::Complete,
            code if code == Code::COLLECTOR_NOT_RESTORED.as_str() => Release::NotRestored,
            code if code == Code::AGENT_UNAVAILABLE.as_str() => Release::AgentUnavailable,
            _ => return None,
        })
    }

    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|it| it.type_ == type_)
    }

    pub fn is_true(&self, type_: &str) -> bool {
        self.condition(type_).is_some_and(|it| it.status == "True")
    }
}

// Variants have no doc comments: with them the schema is a `oneOf`, which a CRD cannot hold.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CounterCheck {
    Waiting,
    Pausing,
    Free,
    Untested,
    NotNeeded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Release {
    Paused,
    // The session's own run is over, and other sessions keep the hold up.
    SharedPause,
    Restoring,
    NotRestored,
    // The agent has no record of the hold.
    Unconfirmed,
    AgentUnavailable,
    Complete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SessionPod {
    /// The pod's name. Absent while it is being made again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Its UID. No other pod is ever granted the node for this session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// Counts from 1. A pod is made again if its node needs another capability or profiler, or its image lacks a shell or has the profiler.
    pub attempt: u32,
    /// The privilege that it was given: Open, Perfmon or SysAdmin.
    pub access: Access,
    /// The image that its profiler comes from. Absent if that is the program's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_image: Option<String>,
    /// Whether that image is mounted as a volume. Otherwise the profiler is copied out of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tool_mounted: bool,
    /// Whether it gets a /bin/sh that runs nothing. Nsight Systems needs one, and the image has none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stand_in_shell: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Turn {
    /// Lower rounds go first. A namespace has one session in each.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub round: Option<u32>,
    /// Orders the sessions that were created in the same second.
    pub arrival: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Download {
    /// The operator's namespace.
    pub namespace: String,
    /// Its Service with scheme and port, as the API server's proxy names them.
    pub service: String,
    /// Whoever can read this may download the files.
    pub token: String,
}
