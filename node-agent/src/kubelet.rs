//! Questions over gRPC: which devices a container got, and what its image is and would run.
//!
//! The messages declare only the fields that are read, with the tags of the kubelet's pod-resources
//! v1 API and of CRI v1.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpuprof_crds::Grant;
use prost::Message;
use serde_json::Value;
use tokio::time::timeout;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use crate::config::Config;

const LIMIT: Duration = Duration::from_secs(10);

#[derive(Message)]
struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<PodResources>,
}

#[derive(Message)]
struct PodResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ContainerResources>,
}

#[derive(Message)]
struct ContainerResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    devices: Vec<ContainerDevices>,
}

#[derive(Message)]
struct ContainerDevices {
    #[prost(string, tag = "1")]
    resource: String,
    #[prost(string, repeated, tag = "2")]
    ids: Vec<String>,
}

#[derive(Message)]
struct ListSandboxesRequest {
    #[prost(message, optional, tag = "1")]
    filter: Option<SandboxFilter>,
}

#[derive(Message)]
struct SandboxFilter {
    /// An empty state means "ready".
    #[prost(message, optional, tag = "2")]
    state: Option<()>,
}

#[derive(Message)]
struct ListSandboxesResponse {
    #[prost(message, repeated, tag = "1")]
    sandboxes: Vec<()>,
}

#[derive(Message)]
struct ImageStatusRequest {
    #[prost(message, optional, tag = "1")]
    image: Option<ImageSpec>,
    #[prost(bool, tag = "2")]
    verbose: bool,
}

#[derive(Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    image: String,
}

#[derive(Message)]
struct Image {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, repeated, tag = "3")]
    repo_digests: Vec<String>,
}

#[derive(Message)]
struct ImageStatusResponse {
    #[prost(message, optional, tag = "1")]
    image: Option<Image>,
    #[prost(map = "string, string", tag = "2")]
    info: HashMap<String, String>,
}

/// The ids of the GPU devices that the kubelet gave to the grant's container.
pub async fn devices(config: &Config, grant: &Grant) -> Result<Vec<String>> {
    let socket = config.on_host(config.kubelet_dir.join("pod-resources/kubelet.sock"));
    let list: ListResponse = call(&socket, "/v1.PodResourcesLister/List", ()).await?;
    let gpus = list
        .pods
        .into_iter()
        .filter(|pod| pod.namespace == grant.namespace && pod.name == grant.pod)
        .flat_map(|pod| pod.containers)
        .filter(|container| container.name == grant.container)
        .flat_map(|container| container.devices)
        .filter(|devices| gpuprof_crds::is_gpu_resource(&devices.resource));
    Ok(gpus.flat_map(|devices| devices.ids).collect())
}

async fn running_pods(socket: &Path) -> Result<usize> {
    let filter = Some(SandboxFilter { state: Some(()) });
    let method = "/runtime.v1.RuntimeService/ListPodSandbox";
    let list: ListSandboxesResponse = call(socket, method, ListSandboxesRequest { filter }).await?;
    Ok(list.sandboxes.len())
}

/// The kubelet's runtime runs at least the agent. Docker's containerd, or a socket that was left behind, runs no pod.
async fn kubelets_runtime<F: Future<Output = Result<usize>>>(
    sockets: Vec<PathBuf>,
    pods: impl Fn(PathBuf) -> F,
) -> Result<PathBuf> {
    ensure!(
        !sockets.is_empty(),
        "the node has no socket at the chart's agent.criSockets"
    );
    if let [only] = &sockets[..] {
        return Ok(only.clone());
    }
    let mut reasons = Vec::new();
    for socket in sockets {
        reasons.push(match pods(socket.clone()).await {
            Ok(0) => format!("{} runs no pod", socket.display()),
            Ok(_) => return Ok(socket),
            Err(error) => format!("{error:#}"),
        });
    }
    let reasons = reasons.join("; ");
    bail!("no socket at the chart's agent.criSockets is the kubelet's runtime: {reasons}")
}

async fn image_status(config: &Config, image: &str) -> Result<ImageStatusResponse> {
    let sockets = config.cri_socket.iter().map(|it| config.on_host(it));
    let sockets = sockets.filter(|socket| socket.exists()).collect();
    let pods = |socket: PathBuf| async move { running_pods(&socket).await };
    let socket = kubelets_runtime(sockets, pods).await?;
    let request = ImageStatusRequest {
        image: Some(ImageSpec {
            image: image.to_owned(),
        }),
        verbose: true,
    };
    call(&socket, "/runtime.v1.ImageService/ImageStatus", request).await
}

/// What a container's status would call the image of this name.
pub async fn image_id(config: &Config, name: &str) -> Result<String> {
    let image = image_status(config, name).await?.image;
    let image = image.context("the runtime has no such image")?;
    Ok(image.repo_digests.into_iter().next().unwrap_or(image.id))
}

/// An image's ENTRYPOINT and CMD.
pub async fn image_config(config: &Config, image: &str) -> Result<(Vec<String>, Vec<String>)> {
    let status = image_status(config, image).await?;
    let info = status.info.get("info");
    let info: Value =
        serde_json::from_str(info.context("the runtime gave no details of the image")?)?;
    let words = |key: &str| {
        let words = serde_json::from_value::<Option<_>>(info["imageSpec"]["config"][key].clone());
        words.map(Option::unwrap_or_default)
    };
    Ok((words("Entrypoint")?, words("Cmd")?))
}

async fn call<Q, A>(socket: &Path, method: &str, question: Q) -> Result<A>
where
    Q: Message + 'static,
    A: Message + Default + 'static,
{
    let ask = async {
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?;
        let mut client = tonic::client::Grpc::new(endpoint.connect().await?);
        client.ready().await?;
        let request = tonic::Request::new(question);
        let answer = client.unary(request, method.parse()?, ProstCodec::default());
        anyhow::Ok(answer.await?.into_inner())
    };
    let answer = timeout(LIMIT, ask).await.context("no answer in time");
    let answer = answer.flatten();
    answer.with_context(|| format!("cannot ask {}", socket.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_several_runtimes_the_one_that_runs_pods_is_asked() {
        let chosen = |sockets: &[&str]| {
            let pods = |socket: PathBuf| async move {
                ensure!(socket != Path::new("stale"), "connection refused");
                Ok(usize::from(socket == Path::new("crio")))
            };
            let sockets = sockets.iter().map(PathBuf::from).collect();
            let chosen = futures::executor::block_on(kubelets_runtime(sockets, pods));
            chosen.map_or_else(|error| error.to_string(), |it| it.display().to_string())
        };
        assert_eq!(chosen(&["stale", "docker", "crio"]), "crio");
        assert!(chosen(&["stale", "docker"]).ends_with("connection refused; docker runs no pod"));
        assert!(chosen(&[]).contains("has no socket"));
    }
}
