//! Writes sessions' statuses, Events and grants to the API server.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use gpuprof_crds::{ProfilingNode, ProfilingSession, ProfilingSessionStatus};
use gpuprof_diagnosis::Finding;
use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, ListParams, ObjectMeta, Patch, PatchParams};
use kube::runtime::events::Recorder;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Map, json};

use super::decide::ending;
use super::decide::observed::GrantWrite;
use super::status::{events, with_conditions};
use crate::api::{PARALLEL_REQUESTS, patch_spec};
use crate::config::NAME;
use crate::metrics::Finished;
use crate::objects::{Session, is_settled};

pub struct StatusWriter {
    client: Client,
    /// It remembers the recent Events, and counts a repeat in the first.
    recorder: Recorder,
    finished: Finished,
}

impl StatusWriter {
    pub fn new(client: &Client, finished: Finished) -> Self {
        Self {
            client: client.clone(),
            recorder: Recorder::new(client.clone(), NAME.into()),
            finished,
        }
    }

    /// Returns the session with its new status.
    pub async fn write(
        &self,
        mut session: ProfilingSession,
        status: ProfilingSessionStatus,
    ) -> Result<ProfilingSession> {
        let status = with_conditions(status, session.metadata.generation, Timestamp::now());
        let before = session.status.replace(status.clone()).unwrap_or_default();
        if before == status {
            return Ok(session);
        }
        put_status(&self.client, &session.metadata, &status).await?;
        if session.spec.is_dry_run() {
            return Ok(session);
        }
        if status.phase.is_final() && !before.phase.is_final() {
            self.finished.count(&status);
        }
        for event in events(&before, &status) {
            if let Err(error) = self
                .recorder
                .publish(&event, &session.object_ref(&()))
                .await
            {
                let error = gpuprof_cluster::describe(&error);
                tracing::warn!(error, "cannot publish an Event");
            }
        }
        Ok(session)
    }
}

/// One patch for each node, so that its members arrive together.
pub async fn write_grants(client: &Client, writes: Vec<GrantWrite>) -> kube::Result<()> {
    let mut by_node: BTreeMap<String, Map<_, _>> = BTreeMap::new();
    for (node, pod_uid, grant) in writes {
        by_node
            .entry(node)
            .or_default()
            .insert(pod_uid, json!(grant));
    }
    let patches = stream::iter(by_node).map(|(node, grants)| {
        let client = client.clone();
        async move { patch_spec(&client, &node, json!({"grants": grants})).await }
    });
    // One node that refuses must not keep the others from being told.
    let results: Vec<_> = patches.buffer_unordered(PARALLEL_REQUESTS).collect().await;
    results.into_iter().collect()
}

fn untyped_api(client: &Client, session: &ObjectMeta) -> Api<DynamicObject> {
    let namespace = session.namespace.as_deref().unwrap_or_default();
    let resource = ApiResource::erase::<ProfilingSession>(&());
    Api::namespaced_with(client.clone(), namespace, &resource)
}

/// The operator is the only writer, so the patch need only rule out another session of the same name.
async fn put_status(
    client: &Client,
    session: &ObjectMeta,
    status: &ProfilingSessionStatus,
) -> Result<()> {
    let patch = Patch::<()>::Json(serde_json::from_value(json!([
        {"op": "test", "path": "/metadata/uid", "value": session.uid},
        {"op": "add", "path": "/status", "value": status},
    ]))?);
    let (api, name) = (untyped_api(client, session), session.name.as_deref());
    (api.patch_status(name.unwrap_or_default(), &PatchParams::default(), &patch)).await?;
    Ok(())
}

/// Fails a session that the CRD's schema admits, and that we cannot parse.
pub async fn refuse_unreadable(client: &Client, session: &ObjectMeta, error: &str) -> Result<()> {
    let name = session.name.as_deref().unwrap_or_default();
    // One with a status comes from a later release, and its result must not be overwritten.
    if untyped_api(client, session).get(name).await?.data["status"].is_null() {
        let now = Timestamp::now();
        let status = with_conditions(ending::unreadable(error, now), session.generation, now);
        put_status(client, session, &status).await?;
    }
    Ok(())
}

/// Gives every session its last status, as gpuprof is removed.
pub async fn abandon_all(client: &Client, cause: &Finding) -> Result<()> {
    let mut pages =
        gpuprof_cluster::pages(Api::<Session>::all(client.clone()), ListParams::default());
    while let Some(page) = pages.try_next().await? {
        for session in page.iter().flat_map(|session| &session.0) {
            if let Err(error) = abandon(client, session, cause).await {
                tracing::warn!(session = session.name_any(), "cannot end it: {error:#}");
            }
        }
    }
    Ok(())
}

async fn abandon(client: &Client, session: &ProfilingSession, cause: &Finding) -> Result<()> {
    let (status, now) = (session.status.as_ref(), Timestamp::now());
    if status.is_some_and(is_settled) {
        return Ok(());
    }
    let node = match status.and_then(|it| it.node.as_ref()) {
        Some(name) => (Api::<ProfilingNode>::all(client.clone()).get_opt(name)).await?,
        None => None,
    };
    let status = ending::abandoned(session, node, cause, now);
    let status = with_conditions(status, session.metadata.generation, now);
    put_status(client, &session.metadata, &status).await
}
