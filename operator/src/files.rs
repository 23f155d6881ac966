//! Reads a session's files from wherever they are: its node, or the store.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use gpuprof_crds::{Artifact, ProfilingNode, agent_audience};
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::api::{ListParams, PostParams};
use kube::{Api, Client};
use serde_json::json;

use crate::archive::Archive;
use crate::config::Config;
use crate::fleet::{AGENT_SELECTOR, is_ready};

const ANSWER_LIMIT: Duration = Duration::from_secs(15);
/// The least that the API server allows.
const TOKEN_SECONDS: u32 = 600;

pub type Contents = BoxStream<'static, io::Result<Bytes>>;

pub struct Files {
    client: Client,
    config: Arc<Config>,
    pub archive: Option<Archive>,
}

/// Gives up on a server that does not answer.
pub async fn in_time<T>(question: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(ANSWER_LIMIT, question).await;
    answer.ok().context("no answer in time")?
}

impl Files {
    pub async fn new(client: Client, config: Arc<Config>) -> Result<Self> {
        let archive = match &config.storage_url {
            Some(url) => Some(Archive::of_cluster(url, &client).await?),
            None => None,
        };
        Ok(Self {
            client,
            config,
            archive,
        })
    }

    /// None if the file is gone for good. It is found by the session's UID, never by its stated location.
    pub async fn open(
        &self,
        session_uid: &str,
        node: &str,
        artifact: &Artifact,
        offset: u64,
    ) -> Result<Option<Contents>> {
        if artifact.is_on_node() {
            let path = format!("/v1/files/{session_uid}/{}/from/{offset}", artifact.name);
            return (in_time(self.ask_agent(node, &path)).await)
                .with_context(|| format!("cannot read from the agent on {node}"));
        }
        let archive = self.archive.as_ref().context(
            "the file was moved to a store, and the chart's storage.url is no longer set",
        )?;
        (in_time(archive.get(session_uid, artifact, offset)).await)
            .context("cannot read from the store")
    }

    async fn ask_agent(&self, node: &str, path: &str) -> Result<Option<Contents>> {
        let nodes = Api::<ProfilingNode>::all(self.client.clone());
        let Some(published) = nodes.get_opt(node).await? else {
            return Ok(None);
        };
        let address = self.address_of_agent(node).await?;
        let fingerprint = published.status.and_then(|it| it.certificate_sha256);
        let fingerprint = fingerprint.context(
            "it has published no certificate: an admin must apply this release's CRDs, and let the agents' upgrade finish",
        )?;
        let stream = gpuprof_link::connect(address, &fingerprint).await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let token = self.token_for(node).await?;
        let request = Request::get(path)
            .header(header::HOST, address.to_string())
            .header(header::AUTHORIZATION, format!("Bearer {token}"))
            .body(Empty::<Bytes>::new())?;
        let response = sender.send_request(request).await?;
        match response.status() {
            StatusCode::OK => {
                let contents = response.into_body().into_data_stream();
                Ok(Some(contents.map_err(io::Error::other).boxed()))
            }
            StatusCode::NOT_FOUND => Ok(None),
            other => bail!("it answered {other}"),
        }
    }

    async fn address_of_agent(&self, node: &str) -> Result<SocketAddr> {
        let on_node = ListParams::default()
            .labels(AGENT_SELECTOR)
            .fields(&format!("spec.nodeName={node}"));
        let pods = Api::<Pod>::default_namespaced(self.client.clone());
        let mut ready = pods.list(&on_node).await?.into_iter().filter(is_ready);
        let address = ready.find_map(|pod| pod.status?.pod_ip);
        let address: IpAddr = address.context("it is not running")?.parse()?;
        Ok(SocketAddr::new(address, self.config.agent_port))
    }

    async fn token_for(&self, node: &str) -> Result<String> {
        let spec = json!({"audiences": [agent_audience(node)], "expirationSeconds": TOKEN_SECONDS});
        let request = serde_json::from_value(json!({"spec": spec}))?;
        let answer = Api::<ServiceAccount>::default_namespaced(self.client.clone())
            .create_token_request(
                &self.config.service_account,
                &PostParams::default(),
                &request,
            )
            .await?;
        let token: Option<String> = answer.status.and_then(|status| status.token.into());
        token.context("the API server gave no token")
    }
}
