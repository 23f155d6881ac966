//! The I/O of a session with `attach`: it reads the members' pods and nodes, and the sessions before it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use gpuprof_crds::{Attach, MAX_MEMBERS, Member, Phase, ProfilingNode, ProfilingSession};
use gpuprof_diagnosis::{Code, Finding};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};

use super::decide::earlier::{self, Earlier};
use super::decide::observed::Attached;
use super::members::Candidate;
use crate::api::PARALLEL_REQUESTS;
use crate::caches::Caches;
use crate::config::Config;

/// With `afresh`, nothing that a grant depends on comes from a cache.
pub async fn observe(
    client: &Client,
    caches: &Caches,
    config: &Config,
    session: &ProfilingSession,
    attach: &Attach,
    afresh: bool,
) -> Result<Attached> {
    let (phase, members) = match &session.status {
        Some(status) => (status.phase, &status.members[..]),
        None => (Phase::Pending, &[][..]),
    };
    let is_under_way = |it: &Member| it.phase > Phase::Pending && !it.phase.is_final();
    let reads_pods = afresh || members.is_empty() || members.iter().any(is_under_way);
    let pods = match reads_pods && !phase.is_final() {
        true => Some(read_pods(client, session, attach, members).await?),
        false => None,
    };

    let (mut nodes, mut to_read) = (BTreeMap::new(), BTreeSet::new());
    for (member, name) in members.iter().filter_map(|it| Some((it, it.node.clone()?))) {
        let cached = caches.profiling_node(&name);
        let grant = cached
            .as_ref()
            .and_then(|it| it.spec.grants.get(&member.uid));
        // The cache may not have our own last write yet.
        let lacks_grant = grant.map(|it| &it.session_uid) != session.metadata.uid.as_ref();
        if afresh || lacks_grant && is_under_way(member) {
            to_read.insert(name);
        } else {
            nodes.extend(cached.map(|node| (name, node)));
        }
    }
    nodes.retain(|name, _| !to_read.contains(name));
    let api = Api::<ProfilingNode>::all(client.clone());
    let reads = stream::iter(to_read).map(|name| {
        let api = api.clone();
        async move { api.get_opt(&name).await }
    });
    let read: Vec<_> = reads
        .buffer_unordered(PARALLEL_REQUESTS)
        .try_collect()
        .await?;
    nodes.extend(read.into_iter().flatten().map(|it| (it.name_any(), it)));

    let indexes = &caches.indexes;
    let is_enabled = |name: &String| indexes.enabled.lock().get(name).is_some();
    let gpu_nodes = indexes.gpus.lock().iter().len();
    Ok(Attached {
        enabled: members
            .iter()
            .filter_map(|it| it.node.clone())
            .filter(is_enabled)
            .collect(),
        max_paused_nodes: config.max_paused_nodes.of(gpu_nodes),
        earlier: if phase == Phase::Pending {
            earlier(caches, session)
        } else {
            Vec::new()
        },
        pods,
        nodes,
    })
}

/// The pods to choose from or, once there are members, those of them that still exist.
async fn read_pods(
    client: &Client,
    session: &ProfilingSession,
    attach: &Attach,
    members: &[Member],
) -> Result<Result<Vec<Candidate>, Finding>> {
    let api = Api::<Pod>::namespaced(client.clone(), &session.namespace().unwrap_or_default());
    let candidate = |pod: &Pod| Candidate::of(pod, session.spec.container.as_deref());
    let is_wanted = |pod: &Candidate| match members {
        [] => pod.is_selectable(),
        _ => members.iter().any(|it| it.uid == pod.uid),
    };
    let invalid = |why: &dyn ToString| {
        let summary = format!("attach.selector is not valid: {}", why.to_string());
        Ok(Err(Finding::new(Code::INVALID_SESSION, summary)))
    };
    let mut found = Vec::new();
    if let Some(selector) = attach.selector.clone() {
        let selector = match Selector::try_from(selector) {
            Ok(selector) => selector,
            Err(error) => return invalid(&error),
        };
        let mut pages =
            gpuprof_cluster::pages(api.clone(), ListParams::default().labels_from(&selector));
        // One more than the limit is enough to refuse.
        while found.len() <= MAX_MEMBERS {
            match pages.try_next().await {
                Ok(Some(page)) => found.extend(page.iter().map(candidate).filter(is_wanted)),
                Ok(None) => break,
                Err(kube::Error::Api(refusal)) if refusal.code == 400 => {
                    return invalid(&refusal.message);
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
    // A member stays one if its labels change.
    let unlisted = members
        .iter()
        .filter(|it| !it.phase.is_final() && found.iter().all(|pod| pod.uid != it.uid));
    let names: BTreeSet<String> = unlisted
        .map(|it| &it.pod)
        .chain(&attach.pod)
        .cloned()
        .collect();
    for name in names {
        found.extend(api.get_opt(&name).await?.as_ref().map(candidate));
    }
    Ok(Ok(found))
}

/// The sessions that came before this one, and still wait for their turn.
fn earlier(caches: &Caches, session: &ProfilingSession) -> Vec<Earlier> {
    let waits = |it: &ProfilingSession| earlier::waits_before(it, session);
    let found = (caches.sessions).state_filter(|it| it.0.as_ref().is_ok_and(waits));
    found.iter().flat_map(|it| &it.0).map(Earlier::of).collect()
}
