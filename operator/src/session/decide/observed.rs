//! What a decision is made from, and what it can ask for.

use std::collections::{BTreeMap, BTreeSet};

use gpuprof_crds::{
    Artifact, BudgetSpent, Copied, Grant, Member, Preview, ProfilingNode, ProfilingSessionStatus,
    RunStatus, SessionPod,
};
use gpuprof_diagnosis::Finding;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::core::Status;
use serde_json::Value;

use super::earlier::Earlier;
use super::restore::Search;
use crate::objects::run_of;
use crate::session::members::Candidate;
use crate::session::placement::candidates::Eligible;
use crate::session::queue::Place;

#[derive(Default)]
pub struct Observed {
    /// The pod that the status records.
    pub pod: Option<Pod>,
    /// Other pods of the session: an earlier attempt, or one that a crash kept out of the status.
    pub other_pods: Vec<Pod>,
    pub node: Option<ProfilingNode>,
    /// The enabled nodes that fit the template's nodeSelector. Filled only while the pod has no node.
    pub eligible: Eligible,
    /// The size of the files of the namespace's sessions. Filled only while it has a quota and there is no pod.
    pub bytes_kept: u64,
    /// The template that was made from `copyOf`. Filled only while there is no pod, so the workload
    /// may change or go while the session runs.
    pub copy: Option<Result<(Value, Copied), Finding>>,
    /// The pod's warning Events. Filled only while it has no sandbox.
    pub warnings: Vec<Event>,
    /// All of the pod's Events. Filled only while the scheduler has no node for it.
    pub scheduling: Vec<Event>,
    /// That of the node whose budget the pod awaits, while it is spent.
    pub awaited_budget: Option<BudgetSpent>,
    /// Filled unless the session has finished or is a dry run.
    pub place: Place,
    /// Filled only for a session that was restored from a backup.
    pub search: Option<Search>,
    /// Filled only for a session with `attach`, which has no pod or node of its own.
    pub attached: Attached,
}

#[derive(Default)]
pub struct Attached {
    /// The pods to choose from, or the members' pods. None if they were not read.
    pub pods: Option<Result<Vec<Candidate>, Finding>>,
    /// The members' nodes, by name.
    pub nodes: BTreeMap<String, ProfilingNode>,
    /// The names of those that are enabled.
    pub enabled: BTreeSet<String>,
    /// Filled only while the session waits for its turn.
    pub earlier: Vec<Earlier>,
    pub max_paused_nodes: usize,
}

/// A node, a pod's UID, and that pod's grant.
pub type GrantWrite = (String, String, Grant);

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Writes new or changed grants. Those of `attach` only if a fresh look at their nodes asks for the same.
    Grants(Vec<GrantWrite>),
    /// Folds the members' summaries into one, and stores it.
    Summarise {
        summaries: Vec<(Member, Option<Artifact>)>,
        is_last_try: bool,
    },
    CreatePod(SessionPod),
}

/// What came of [`Action::CreatePod`].
pub enum Creation {
    Created(Box<Pod>),
    /// The pod of a session that waits for its turn would have been admitted.
    Admitted(Box<Pod>),
    /// A dry run's pod was admitted.
    Previewed(Preview),
    /// The session makes no valid pod, or no node could take it, or none before its budget is back.
    Impossible(Finding),
    ClaimRefused(Box<Status>),
    PodRefused(Box<Status>),
}

impl Observed {
    pub fn run(&self, status: &ProfilingSessionStatus) -> Option<&RunStatus> {
        run_of(self.node.as_ref()?, status.pod.as_ref()?.uid.as_ref()?)
    }

    pub fn grant(&self, status: &ProfilingSessionStatus) -> Option<(&ProfilingNode, &Grant)> {
        let (node, uid) = (self.node.as_ref()?, status.pod.as_ref()?.uid.as_ref()?);
        Some((node, node.spec.grants.get(uid)?))
    }
}
