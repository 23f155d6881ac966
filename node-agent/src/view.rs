//! The agent's view of the cluster: its own node's objects, and the collectors.

use std::fmt::Debug;
use std::sync::Arc;

use gpuprof_cluster::{is_daemon, object_of, observed_cache, trim_container};
use gpuprof_crds::collector::{Collector, Collectors, PodIdentity, recognise};
use gpuprof_crds::{CounterCollector, ENABLED, PROFILING_LABEL, ProfilingNode};
use gpuprof_diagnosis::{Finding, GpuProcess, Owner};
use k8s_openapi::api::core::v1::{Node, NodeStatus, Pod};
use k8s_openapi::serde::de::DeserializeOwned;
use kube::core::DeserializeGuard;
use kube::runtime::reflector::Store as Cache;
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;

use crate::affinities::Affinities;

#[derive(Clone)]
pub struct View {
    node: Cache<Node>,
    profiling_node: Cache<ProfilingNode>,
    pods: Cache<Pod>,
    collectors: Cache<DeserializeGuard<CounterCollector>>,
    affinities: watch::Sender<Affinities>,
    client: Client,
    changed: watch::Sender<()>,
}

/// What it takes to tell which collector a process is, and whether it can be paused.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub node: Arc<Node>,
    pub pods: Vec<Arc<Pod>>,
    pub collectors: Collectors,
    pub affinities: Affinities,
}

impl View {
    pub fn watch(client: &Client, node: &str) -> Self {
        let changed = watch::Sender::default();
        let named = format!("metadata.name={node}");
        Self {
            node: cache(client, &named, &changed, |node: &mut Node| {
                node.status = Some(NodeStatus {
                    node_info: node.status.take().and_then(|it| it.node_info),
                    ..NodeStatus::default()
                })
            }),
            profiling_node: cache(client, &named, &changed, |_| {}),
            pods: cache(client, &format!("spec.nodeName={node}"), &changed, trim),
            collectors: cache(client, "", &changed, |_| {}),
            affinities: watch::Sender::default(),
            client: client.clone(),
            changed,
        }
    }

    pub async fn synced(&self) {
        // These fail only if a watch task has panicked.
        let _ = tokio::join!(
            self.node.wait_until_ready(),
            self.profiling_node.wait_until_ready(),
            self.pods.wait_until_ready(),
            self.collectors.wait_until_ready(),
        );
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.node.state().pop()
    }

    pub fn profiling_node(&self) -> Option<Arc<ProfilingNode>> {
        self.profiling_node.state().pop()
    }

    pub fn is_enabled(&self) -> bool {
        self.node().is_some_and(|node| is_enabled(&node))
    }

    /// The driver upgrade or MIG change that the node is in the middle of.
    pub fn maintenance(&self) -> Option<Finding> {
        gpuprof_cluster::under_maintenance(&*self.node()?)
    }

    /// Lets later snapshots tell whether a label would pause the collectors among these processes.
    pub async fn read_affinities(&self, processes: &[GpuProcess]) {
        let cluster = self.snapshot();
        let pods = processes
            .iter()
            .filter_map(|it| cluster.pod_to_select_by_affinity(it));
        let read = cluster
            .affinities
            .for_pods(&self.client, pods.collect())
            .await;
        self.affinities.send_replace(read);
    }

    pub fn snapshot(&self) -> Snapshot {
        let collectors = self.collectors.state();
        let readable = collectors.iter().filter_map(|guard| guard.0.as_ref().ok());
        Snapshot {
            node: self.node().unwrap_or_default(),
            pods: self.pods.state(),
            affinities: self.affinities.borrow().clone(),
            collectors: readable
                .map(|collector| (collector.name_any(), collector.spec.collector.clone()))
                .collect(),
        }
    }
}

impl Snapshot {
    pub fn pod_of(&self, process: &GpuProcess) -> Option<&Pod> {
        match &process.owner {
            Owner::Pod { uid } => self.pod(uid),
            _ => None,
        }
    }

    /// The process's pod, if it is a collector's with a pause label that its `nodeSelector` lacks.
    fn pod_to_select_by_affinity(&self, process: &GpuProcess) -> Option<&Pod> {
        let (pod, (_, collector)) = (self.pod_of(process)?, self.collector_of(process)?);
        let selector = pod.spec.as_ref()?.node_selector.as_ref();
        let mut labels = collector.methods.iter().flat_map(|it| &it.node_label);
        let lacks_one = labels.any(|label| selector.is_none_or(|it| !it.contains_key(&label.key)));
        (collector.enabled && lacks_one).then_some(pod)
    }

    /// Whether a collector with the `podImage` method names this pod.
    pub fn is_swappable(&self, pod: &Pod) -> bool {
        self.collectors.values().any(|it| {
            it.methods.iter().any(|method| method.pod_image.is_some())
                && it.matcher.allows_pod(Some(identity(pod)))
        })
    }

    pub fn collector_of(&self, process: &GpuProcess) -> Option<(&str, &Collector)> {
        let pod = self.pod_of(process).map(identity);
        recognise(&self.collectors, process, pod, self.node.labels())
    }

    /// Whether the process is in a pod that no DaemonSet owns, and so is no collector's.
    pub fn is_tenants(&self, process: &GpuProcess) -> bool {
        (self.pod_of(process)).is_some_and(|pod| !is_daemon(pod))
    }

    pub fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods
            .iter()
            .map(Arc::as_ref)
            .find(|pod| pod.metadata.uid.as_deref() == Some(uid))
    }
}

fn identity(pod: &Pod) -> PodIdentity<'_> {
    PodIdentity {
        namespace: pod.metadata.namespace.as_deref().unwrap_or_default(),
        labels: pod.labels(),
    }
}

/// An earlier kubelet has them behind a feature gate, and CRI-O may mount them `noexec`.
pub fn has_image_volumes(node: &Node) -> bool {
    let release = |text: &str, prefix: &str| -> Option<[u32; 2]> {
        let mut parts = text
            .strip_prefix(prefix)?
            .trim_start_matches('v')
            .split('.');
        Some([parts.next()?.parse().ok()?, parts.next()?.parse().ok()?])
    };
    (node.status.iter().flat_map(|it| &it.node_info)).any(|it| {
        release(&it.kubelet_version, "") >= Some([1, 35])
            && release(&it.container_runtime_version, "containerd://") >= Some([2, 1])
    })
}

pub fn is_enabled(node: &Node) -> bool {
    let label = node.labels().get(PROFILING_LABEL);
    label.is_some_and(|value| value == ENABLED)
}

/// Drops the bulk of a pod, and with it other tenants' commands and environments.
fn trim(pod: &mut Pod) {
    let is_daemon = is_daemon(pod);
    if !pod.labels().contains_key(gpuprof_cluster::PAUSED_POD_LABEL) {
        pod.metadata.annotations = None;
    }
    pod.status = None;
    if let Some(spec) = &mut pod.spec {
        (spec.init_containers, spec.volumes) = (None, None);
        spec.containers.retain(|_| is_daemon);
        spec.containers.iter_mut().for_each(trim_container);
    }
}

fn cache<K>(
    client: &Client,
    fields: &str,
    changed: &watch::Sender<()>,
    trim: fn(&mut K),
) -> Cache<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (selection, changed) = (watcher::Config::default().fields(fields), changed.clone());
    let trim = move |event: &mut watcher::Event<K>| object_of(event).into_iter().for_each(trim);
    let touched = move |_: Option<&K>| changed.send_replace(());
    observed_cache(Api::all(client.clone()), selection, trim, touched)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn image_volumes_need_a_recent_kubelet_and_containerd() {
        for (kubelet, runtime, expected) in [
            ("v1.35.0-eks-ecaa3a6", "containerd://2.1.5", true),
            ("v1.36.1+k3s1", "containerd://v2.10.0-k3s1", true),
            ("v1.34.9", "containerd://2.2.0", false),
            ("v1.35.0", "containerd://2.0.7", false),
            ("v1.35.0", "cri-o://1.35.0", false),
            ("", "", false),
        ] {
            let info = json!({"kubeletVersion": kubelet, "containerRuntimeVersion": runtime});
            let node = from_value(json!({"status": {"nodeInfo": info}})).unwrap();
            assert_eq!(has_image_volumes(&node), expected, "{info}");
        }
    }
}
