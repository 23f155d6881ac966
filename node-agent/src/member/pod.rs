//! A member's pod, and its profiled container, whose start and end the kubelet reports only a second later.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpuprof_crds::{Grant, ProfilingNode, Program, RunPhase};
use gpuprof_diagnosis::{Code, Finding};
use gpuprof_pause::host::HostMethods;
use gpuprof_session::wire::{SOCKET, VOLUME};
use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod};
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

use crate::clocks::Clocks;
use crate::config::Config;
use crate::hold_client::HoldClient;
use crate::kubelet;
use crate::node_status::NodeStatus;
use crate::pause_first::PauseFirstList;
use crate::probe::Probe;
use crate::store::Store;
use crate::view::View;

const SOCKET_POLL: Duration = Duration::from_millis(20);
const STATUS_POLL: Duration = Duration::from_secs(1);
const STATUS_TIMEOUT: Duration = Duration::from_secs(30);

/// What the members' tasks read and call.
pub struct MemberInputs {
    pub config: Arc<Config>,
    pub client: Client,
    pub view: View,
    pub status: NodeStatus,
    pub probe: Probe,
    pub clocks: Clocks,
    pub store: Store,
    pub pause_first: PauseFirstList,
    pub holds: HoldClient,
    pub host: Arc<HostMethods>,
}

pub struct MemberPod {
    pub node: Arc<MemberInputs>,
    pub uid: String,
    pub grant: Grant,
}

impl MemberPod {
    /// The pod's shared volume, as the agent sees it.
    pub fn volume(&self) -> PathBuf {
        let pod = self.node.config.pod_dir(&self.uid);
        pod.join("volumes/kubernetes.io~empty-dir").join(VOLUME)
    }

    /// None once the pod is gone, even if another has taken its name.
    async fn get(&self) -> kube::Result<Option<Pod>> {
        let pods = Api::<Pod>::namespaced(self.node.client.clone(), &self.grant.namespace);
        let pod = pods.get_opt(&self.grant.pod).await?;
        Ok(pod.filter(|pod| pod.metadata.uid.as_ref() == Some(&self.uid)))
    }

    /// Fails if the pod is gone or cannot be read.
    pub async fn read(&self) -> Result<Pod, Finding> {
        let pod = self.get().await.map_err(|error| {
            Finding::from(Code::AGENT_UNAVAILABLE).with_evidence(gpuprof_cluster::describe(&error))
        })?;
        Ok(pod.ok_or(Code::POD_LOST)?)
    }

    pub fn container<'a>(&self, pod: &'a Pod) -> Option<&'a Container> {
        let mut containers = pod.spec.as_ref()?.containers.iter();
        containers.find(|it| it.name == self.grant.container)
    }

    /// Keeps every last resort from ending the pod's processes, for as long as the kubelet has the pod.
    pub fn spare(&self) -> Result<(), Finding> {
        let (config, spared) = (&self.node.config, &self.node.host.spared);
        spared.forget(|uid| matches!(config.pod_dir(uid).try_exists(), Ok(false)));
        spared.add(&self.uid).map_err(cannot_write)
    }

    /// Waits while the pod has its volume and no gate. The operator revokes the grant of a pod that is late.
    pub async fn await_start(&self) -> Result<(), Finding> {
        let volume = self.volume();
        let has_gate = async {
            while volume.exists() && volume.join(SOCKET).symlink_metadata().is_err() {
                sleep(SOCKET_POLL).await;
            }
        };
        tokio::select! {
            biased;
            () = has_gate => Ok(()),
            status = self.reported() => status.map(drop),
        }
    }

    /// The id of the container's image, and the words that the image puts before the pod's arguments.
    pub async fn program(&self, pod: &Pod) -> Result<(Option<String>, Vec<String>), Finding> {
        let image = self.image(pod).await;
        if self.grant.program == Program::Command {
            return Ok((image, Vec::new()));
        }
        let config = kubelet::image_config(&self.node.config, image.as_deref().unwrap_or_default());
        let (mut prefix, cmd) = (config.await).map_err(|error| {
            Finding::from(Code::COMMAND_REQUIRED).with_evidence(format!("{error:#}"))
        })?;
        if self.grant.program == Program::EntrypointAndCmd {
            prefix.extend(cmd);
        }
        Ok((image, prefix))
    }

    async fn image(&self, pod: &Pod) -> Option<String> {
        let id =
            |status: &ContainerStatus| Some(status.image_id.clone()).filter(|id| !id.is_empty());
        if let Some(status) = started(pod, &self.grant.container) {
            return id(status);
        }
        let name = self.container(pod)?.image.as_ref()?;
        match kubelet::image_id(&self.node.config, name).await {
            Ok(id) => Some(id),
            Err(_) => id(&timeout(STATUS_TIMEOUT, self.reported()).await.ok()?.ok()?),
        }
    }

    /// Waits until the kubelet says that the container has started.
    async fn reported(&self) -> Result<ContainerStatus, Finding> {
        loop {
            if let Ok(pod) = self.get().await {
                let pod = pod.filter(stays).ok_or(Code::POD_LOST)?;
                if let Some(status) = started(&pod, &self.grant.container) {
                    return Ok(status.clone());
                }
            }
            sleep(STATUS_POLL).await;
        }
    }

    /// Waits until the kubelet has seen the container's end.
    pub async fn ran_out_of_memory(&self) -> bool {
        while let Some(pod) = self.get().await.ok().flatten().filter(stays) {
            let status = started(&pod, &self.grant.container);
            if let Some(ended) = status.and_then(|it| it.state.as_ref()?.terminated.as_ref()) {
                return ended.reason.as_deref() == Some("OOMKilled");
            }
            sleep(STATUS_POLL).await;
        }
        false
    }

    /// Waits until the API server shows the member as finished, or has no grant for it.
    pub async fn await_published(&self) {
        let is_pending = |node: Arc<ProfilingNode>| {
            let run = node.status.as_ref().and_then(|it| it.runs.get(&self.uid));
            node.spec.grants.contains_key(&self.uid)
                && run.is_none_or(|run| run.phase != RunPhase::Finished)
        };
        let published = |(): &()| !self.node.view.profiling_node().is_some_and(is_pending);
        self.node.view.changes().wait_for(published).await.ok();
    }

    pub async fn await_deleted(&self) {
        let gone = |(): &()| !self.node.view.snapshot().pod(&self.uid).is_some_and(stays);
        self.node.view.changes().wait_for(gone).await.ok();
    }
}

pub fn cannot_write(error: impl std::fmt::Display) -> Finding {
    let evidence = format!("it cannot write to its folder: {error}");
    Finding::from(Code::AGENT_UNAVAILABLE).with_evidence(evidence)
}

fn stays(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
}

pub fn started<'a>(pod: &'a Pod, container: &str) -> Option<&'a ContainerStatus> {
    let mut statuses = pod.status.as_ref()?.container_statuses.iter().flatten();
    let status = statuses.find(|status| status.name == container)?;
    status.state.as_ref()?.waiting.is_none().then_some(status)
}
