//! Writes the `ProfilingNode`'s status and the Node's readiness label, only when they change.

use std::time::Duration;

use gpuprof_crds::{ProfilingNode, ProfilingNodeSpec, ProfilingNodeStatus, READINESS_LABEL};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::node_status::NodeStatus;

const RETRY_DELAY: Duration = Duration::from_secs(1);
const CALM: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_millis(500);
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn run(client: &Client, mut status: NodeStatus) {
    let mut cluster = status.view.changes();
    loop {
        let error = match timeout(WRITE_TIMEOUT, publish(client, &status)).await {
            Ok(Ok(())) => {
                tokio::select! {
                    () = status.changed() => {}
                    _ = cluster.changed() => {}
                }
                if status.holds.borrow().hold.is_some() {
                    await_calm(&mut status).await;
                }
                continue;
            }
            Ok(Err(error)) => gpuprof_cluster::describe(&error),
            Err(elapsed) => elapsed.to_string(),
        };
        tracing::warn!(error, "cannot publish the node's status");
        sleep(RETRY_DELAY).await;
    }
}

/// A hold's steps come in bursts while monitoring waits. A write for each would take the processor from them.
async fn await_calm(status: &mut NodeStatus) {
    let calm = async { while timeout(CALM, status.changed()).await.is_ok() {} };
    timeout(LONGEST_DELAY, calm).await.ok();
}

async fn publish(client: &Client, source: &NodeStatus) -> kube::Result<()> {
    let Some((node, mut status)) = source.view.node().zip(source.current()) else {
        return Ok(());
    };
    let (name, published) = (&node.name_any(), source.view.profiling_node());
    if published.is_none() {
        let mut fresh = ProfilingNode::new(name, ProfilingNodeSpec::default());
        fresh.metadata.owner_references = node.owner_ref(&()).map(|owner| vec![owner]);
        let api: Api<ProfilingNode> = Api::all(client.clone());
        match api.create(&PostParams::default(), &fresh).await {
            Err(kube::Error::Api(refusal)) if refusal.is_already_exists() => {}
            other => drop(other?),
        }
    }
    // An agent that is being removed must not leave its GPUs on offer.
    let removed = source.removal.borrow().is_some();
    let leaving = removed || published.as_ref().is_some_and(|node| node.spec.stale);
    if leaving {
        status.mark_stale();
    }
    if published.is_none_or(|published| published.status.as_ref() != Some(&status)) {
        put_status(client, name, &status).await?;
    }

    // The label stays as it is during a session, whose pause and profiler say nothing about the next one's chances.
    let settled = leaving || source.is_quiet() || source.holds.borrow().not_restored.is_some();
    let label = node.labels().get(READINESS_LABEL);
    if settled && label.is_none_or(|label| label != status.state.as_str()) {
        gpuprof_cluster::set_readiness(client, name, status.state).await?;
    }
    Ok(())
}

/// Replaces the status as a whole, and cannot conflict with the operator's writes to the spec.
pub async fn put_status(
    client: &Client,
    node: &str,
    status: &ProfilingNodeStatus,
) -> kube::Result<()> {
    let patch = serde_json::from_value(json!([{"op": "add", "path": "/status", "value": status}]));
    let patch = Patch::<()>::Json(patch.map_err(kube::Error::SerdeError)?);
    Api::<ProfilingNode>::all(client.clone())
        .patch_status(node, &PatchParams::default(), &patch)
        .await
        .map(drop)
}
