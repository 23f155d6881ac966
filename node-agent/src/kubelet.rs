//! Questions over gRPC: which devices a container got, and what its image is and would run.
//!
//! The messages declare only the fields that are read, with the tags of the kubelet's pod-resources
//! v1 API and of CRI v1.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use gpuprof_crds::Grant;
use prost::Message;
use tonic::transport::Endpoint;

use crate::config::Config;

const LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Message)]
struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<PodResources>,
}

#[derive(Clone, PartialEq, Message)]
struct PodResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ContainerResources>,
}

#[derive(Clone, PartialEq, Message)]
struct ContainerResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    devices: Vec<ContainerDevices>,
}

#[derive(Clone, PartialEq, Message)]
struct ContainerDevices {
    #[prost(string, tag = "1")]
    resource: String,
    #[prost(string, repeated, tag = "2")]
    ids: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
struct ImageStatusRequest {
    #[prost(message, optional, tag = "1")]
    image: Option<ImageSpec>,
    #[prost(bool, tag = "2")]
    verbose: bool,
}

#[derive(Clone, PartialEq, Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    image: String,
}

#[derive(Clone, PartialEq, Message)]
struct Image {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, repeated, tag = "3")]
    repo_digests: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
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
    let pods = list
        .pods
        .into_iter()
        .filter(|pod| pod.namespace == grant.namespace && pod.name == grant.pod);
    let containers = pods
        .flat_map(|pod| pod.containers)
        .filter(|container| container.name == grant.container);
    let gpus = containers
        .flat_map(|container| container.devices)
        .filter(|devices| gpuprof_crds::is_gpu_resource(&devices.resource));
    Ok(gpus.flat_map(|devices| devices.ids).collect())
}

async fn image_status(config: &Config, image: &str) -> Result<ImageStatusResponse> {
    let mut sockets = config
        .cri_socket
        .iter()
        .map(|socket| config.on_host(socket));
    let socket = sockets
        .find(|socket| socket.exists())
        .context("the node has no socket at the chart's agent.criSockets")?;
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
    let info: serde_json::Value = serde_json::from_str(
        status
            .info
            .get("info")
            .context("the runtime gave no details of the image")?,
    )?;
    let words = |key: &str| {
        serde_json::from_value::<Option<Vec<String>>>(info["imageSpec"]["config"][key].clone())
    };
    Ok((
        words("Entrypoint")?.unwrap_or_default(),
        words("Cmd")?.unwrap_or_default(),
    ))
}

async fn call<Q, A>(socket: &Path, method: &'static str, question: Q) -> Result<A>
where
    Q: Message + 'static,
    A: Message + Default + 'static,
{
    let ask = async {
        let channel = Endpoint::from_shared(format!("unix://{}", socket.display()))?
            .connect()
            .await?;
        let mut client = tonic::client::Grpc::new(channel);
        client.ready().await?;
        let path = tonic::codegen::http::uri::PathAndQuery::from_static(method);
        let answer = client
            .unary(
                tonic::Request::new(question),
                path,
                tonic_prost::ProstCodec::default(),
            )
            .await?;
        anyhow::Ok(answer.into_inner())
    };
    let answer = tokio::time::timeout(LIMIT, ask)
        .await
        .context("no answer in time")
        .flatten();
    answer.with_context(|| format!("cannot ask {}", socket.display()))
}
