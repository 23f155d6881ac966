//! Gathers what a member's checks need to know of the node and the pod.

use gpuprof_crds::is_offered;
use gpuprof_diagnosis::Finding;
use gpuprof_probe::Depth;
use gpuprof_session::member::gpus::Allocation;
use k8s_openapi::api::core::v1::Pod;

use super::claims;
use super::pod::MemberPod;
use crate::{kubelet, view};

/// Fails only if the pod cannot be read.
pub async fn inspect(member: &MemberPod) -> Result<(Pod, Allocation), Finding> {
    let (node, grant) = (&member.node, &member.grant);
    // The kubelet's answer goes by name, so the name must still be this pod's.
    let pod = member.read().await?;

    let mut probed = node.status.probe.clone();
    probed.wait_for(Option::is_some).await.ok();
    let known = probed.borrow().clone().unwrap_or_default().readiness;
    let from_plugin = kubelet::devices(&node.config, grant).await;
    let got_none = from_plugin.as_ref().is_ok_and(Vec::is_empty);
    let (name, container) = (&node.config.node, &grant.container);
    let claimed = claims::devices(&node.client, name, &pod, container, got_none).await;
    let lookup_error = claimed.as_ref().err().or(from_plugin.as_ref().err());
    let no_room = node.store.refusal(&grant.namespace).await;

    let seen = node.probe.observe(Depth::Passive, None).await;
    let cluster = node.view.snapshot();
    let assessor = node.probe.assessor(&cluster);
    let offered = known
        .gpus
        .iter()
        .filter(|gpu| is_offered(&cluster.node, gpu));
    let modes = seen.gpus.iter().flat_map(|gpu| &gpu.modes);
    let pids = modes.flat_map(|modes| modes.compute_pids.iter().flatten());
    let allocation = Allocation {
        enabled: view::is_enabled(&cluster.node),
        no_room,
        pause_first: node.pause_first.releases(),
        maintenance: node.view.maintenance(),
        node_findings: known.findings,
        lookup_error: lookup_error.map(|error| format!("{error:#}")),
        pod_uid: member.uid.clone(),
        own_user_namespace: pod.spec.as_ref().and_then(|it| it.host_users) == Some(false),
        claimed: claimed.unwrap_or_default(),
        from_plugin: from_plugin.unwrap_or_default(),
        offered: offered.map(|gpu| gpu.uuid.clone()).collect(),
        known: known.gpus,
        assessed: assessor.readiness(&seen, Some(&grant.namespace)).gpus,
        owners: pids
            .filter_map(|&pid| Some((pid, node.probe.host.owner_of(pid)?)))
            .collect(),
        seen: seen.gpus,
    };
    Ok((pod, allocation))
}
