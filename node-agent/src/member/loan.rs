//! The jobs that only a `manual` session's member has.

use std::time::Duration;

use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::member::protocol::Event;
use k8s_openapi::api::core::v1::Pod;

use super::pod::{MemberPod, cannot_write, started};

pub async fn container(member: &MemberPod, pod: &Pod) -> Result<Event, Finding> {
    member.spare()?;
    let id = started(pod, &member.grant.container).and_then(|it| it.container_id.as_ref());
    let (_runtime, id) = id
        .and_then(|it| it.split_once("://"))
        .ok_or(Code::POD_LOST)?;
    let found = member.node.host.container(&member.uid, id).await;
    Ok(Event::Container(found.ok_or(Code::POD_LOST)?))
}

pub async fn lend(pod: &MemberPod, mut gpus: Vec<String>, limit: Duration) -> Result<(), Finding> {
    // Such a node is never tested, and has paused nothing that could want the counters back.
    if pod.node.config.observe_only {
        gpus.clear();
    }
    let lent = pod.node.host.lend(&pod.uid, gpus, limit).await;
    if let Err(error) = lent.map_err(cannot_write)? {
        tracing::warn!("no timer would end the pod's profiler in the agent's place: {error:#}");
    }
    Ok(())
}

/// A loan does not outlive a reboot, and neither does the pod's container.
pub fn recall(pod: &MemberPod) -> Result<Event, Finding> {
    let left = pod.node.host.time_left(&pod.uid);
    Ok(Event::TimeLeft(left.ok_or(Code::POD_LOST)?))
}

pub async fn end_loan(pod: &MemberPod) -> Result<(), Finding> {
    pod.node.host.end_loan(&pod.uid).await.map_or(Ok(()), Err)
}
