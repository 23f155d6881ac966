//! The Kubernetes objects that several controllers read. No I/O.

use gpuprof_crds::{
    Artifact, PauseRequest, ProfilingNode, ProfilingSession, ProfilingSessionStatus, RunStatus,
    Turn,
};
use k8s_openapi::api::core::v1::{Node, Pod, PodCondition};
use kube::ResourceExt;
use kube::api::PartialObjectMeta;
use kube::core::DeserializeGuard;
use serde_json::Value;

pub const AGENT_SELECTOR: &str = "app.kubernetes.io/name=gpuprof,app.kubernetes.io/component=agent";
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

// The guard keeps one object that cannot be parsed from stalling a whole watch.
pub type Session = DeserializeGuard<ProfilingSession>;
pub type PublishedNode = DeserializeGuard<ProfilingNode>;
pub type NodeMeta = PartialObjectMeta<Node>;

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn pod_condition<'a>(pod: &'a Pod, type_: &str) -> Option<&'a PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|it| it.type_ == type_)
}

pub fn is_ready(pod: &Pod) -> bool {
    pod_condition(pod, "Ready").is_some_and(|it| it.status == "True")
}

pub fn status_of(session: &Session) -> Option<&ProfilingSessionStatus> {
    session.0.as_ref().ok()?.status.as_ref()
}

pub fn is_settled(status: &ProfilingSessionStatus) -> bool {
    status.phase.is_final() && status.is_released()
}

/// Overwrites the locations that an agent gave: it must not be able to point a session at another's files.
pub fn locate_on_node(status: &mut ProfilingSessionStatus, folder: &str) {
    let first = status.node.as_deref().unwrap_or_default();
    for file in &mut status.artifacts {
        let mut members = status.members.iter().filter_map(|it| it.node.as_deref());
        let node = members.find(|it| file.node() == Some(it)).unwrap_or(first);
        file.location = Artifact::node_location(node, folder, &file.name);
    }
}

pub fn run_of<'a>(node: &'a ProfilingNode, pod_uid: &str) -> Option<&'a RunStatus> {
    node.status.as_ref()?.runs.get(pod_uid)
}

pub fn request_of(node: &ProfilingNode) -> Option<&PauseRequest> {
    node.status.as_ref()?.pause_request.as_ref()
}

/// Until its first change, a session has the version of its creation, and versions only grow.
pub fn first_turn(session: &ProfilingSession) -> Turn {
    let version = session.metadata.resource_version.as_ref();
    Turn {
        round: None,
        arrival: version.and_then(|it| it.parse().ok()).unwrap_or_default(),
    }
}

/// The manifest as `kubectl apply` was given it, or null.
pub fn last_applied(session: &ProfilingSession) -> Value {
    let text = session.annotations().get(LAST_APPLIED);
    (text.and_then(|it| serde_json::from_str(it).ok())).unwrap_or_default()
}
