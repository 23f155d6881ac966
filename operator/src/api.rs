//! The uses of the API server that several controllers share.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::channel::mpsc::UnboundedReceiver;
use futures::{StreamExt, TryFutureExt};
use gpuprof_crds::ProfilingNode;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::Controller;
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// How many of one session's nodes are read or patched at once.
pub const PARALLEL_REQUESTS: usize = 16;

/// kube's controller needs a `std::error::Error`, which anyhow's is not.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct ReconcileError(anyhow::Error);

/// Reconciles each object that `queue` names, and requeues it after `retry` if that fails.
pub async fn run_controller<K, F>(
    cache: Store<K>,
    queue: UnboundedReceiver<ObjectRef<K>>,
    concurrency: u16,
    retry: Duration,
    reconcile: impl Fn(Arc<K>) -> F,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    F: Future<Output = Result<Action>> + Send + 'static,
{
    let reconcile = |object, _| reconcile(object).map_err(ReconcileError);
    let on_error = |object: Arc<K>, error: &ReconcileError, _| {
        let (kind, name) = (K::kind(&()), object.name_any());
        tracing::warn!(namespace = object.namespace(), name, %error, "cannot reconcile the {kind}");
        Action::requeue(retry)
    };
    Controller::for_stream(futures::stream::pending(), cache)
        .with_config(controller::Config::default().concurrency(concurrency))
        .reconcile_on(queue)
        .run(reconcile, on_error, Arc::new(()))
        .for_each(|_| std::future::ready(()))
        .await;
}

/// Merges `changes` into a `ProfilingNode`'s spec.
pub async fn patch_spec(client: &Client, node: &str, changes: Value) -> kube::Result<()> {
    let nodes: Api<ProfilingNode> = Api::all(client.clone());
    let patch = Patch::Merge(json!({"spec": changes}));
    let params = PatchParams::default();
    nodes.patch_metadata(node, &params, &patch).await.map(drop)
}

/// A token of one of our namespace's service accounts. With no audiences it is for the API server.
pub async fn request_token(
    client: &Client,
    account: &str,
    audiences: &[String],
    seconds: u32,
) -> Result<String> {
    let spec = json!({"audiences": audiences, "expirationSeconds": seconds});
    let request = serde_json::from_value(json!({"spec": spec}))?;
    let answer = Api::<ServiceAccount>::default_namespaced(client.clone())
        .create_token_request(account, &PostParams::default(), &request)
        .await?;
    let token: Option<String> = answer.status.and_then(|status| status.token.into());
    token.context("the API server gave no token")
}
