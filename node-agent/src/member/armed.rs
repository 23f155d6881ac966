//! The jobs that only an armed pod's member has.

use std::time::Duration;

use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::armed::own_command;
use gpuprof_session::wire::{Request, STANDBY_SOCKET, Window};
use jiff::Timestamp;

use super::gate::Gate;
use super::pod::MemberPod;

const DEFAULT_SECONDS: u32 = 10;
/// A node whose clock is behind waits no longer than this for the start.
const MOST_LEAD: Duration = Duration::from_secs(10);

/// Connects to the pod's gate, and names the session. With `retry`, a helper that is starting gets time.
pub async fn attach(pod: &MemberPod, retry: bool) -> Result<Gate, Finding> {
    pod.spare()?;
    if retry {
        let found = pod.read().await?;
        let command = pod.container(&found).and_then(|it| it.command.as_deref());
        command.and_then(own_command).ok_or(Code::NOT_ARMED)?;
    }
    let mut gate = Gate::connect(pod, STANDBY_SOCKET, retry).await?;
    let options = pod.grant.attach.as_ref().and_then(|it| it.nsys.as_ref());
    let window = Window {
        session: pod.grant.session_uid.clone(),
        seconds: options
            .and_then(|it| it.duration_seconds)
            .unwrap_or(DEFAULT_SECONDS),
        gpu_metrics: !pod.grant.trace_only,
    };
    gate.send(&Request::Attach(window)).await?;
    Ok(gate)
}

/// The operator revokes the grant if the others take too long.
pub async fn await_barrier(pod: &MemberPod) {
    let view = &pod.node.view;
    let start = || {
        let node = view.profiling_node()?;
        node.spec.grants.get(&pod.uid)?.attach.as_ref()?.start_at_ms
    };
    let mut at = None;
    let is_set = |(): &()| {
        at = start();
        at.is_some()
    };
    view.changes().wait_for(is_set).await.ok();
    let ahead = at
        .unwrap_or(0)
        .saturating_sub(Timestamp::now().as_millisecond());
    tokio::time::sleep(Duration::from_millis(ahead.try_into().unwrap_or(0)).min(MOST_LEAD)).await;
}
