//! What the agent does when it is told to stop.

use std::sync::Arc;
use std::time::Duration;

use gpuprof_cluster::{DELETION_LAG, is_locked_out, is_removed, is_removed_after_lag};
use gpuprof_crds::RunPhase;
use gpuprof_diagnosis::{Code, Finding, State};
use gpuprof_pause::host::HostMethods;
use kube::Client;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::hold_client::{HoldClient, Message};
use crate::node_status::NodeStatus;
use crate::{publish, rights};

const API_TIMEOUT: Duration = Duration::from_secs(3);
/// With the steps around it, this fits the pod's grace period of 60 s.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(40);

pub struct Shutdown {
    pub client: Client,
    pub host_methods: Arc<HostMethods>,
    pub holds: HoldClient,
    pub status: NodeStatus,
    pub removal: watch::Sender<Option<Finding>>,
}

impl Shutdown {
    /// The next agent adopts the hold and the members, so that an upgrade costs no profile. If none
    /// will come, they end now.
    pub async fn run(mut self) {
        if !self.is_the_last_agent().await {
            return;
        }
        tracing::info!("no other agent will come; releasing the node");
        let cause = Finding::new(
            Code::AGENT_UNAVAILABLE,
            "The node's agent was removed during the run.",
        );
        self.holds.send(Message::Close(cause.clone()));
        self.removal.send_replace(Some(cause));
        let released = async {
            while self.has_hold() || self.has_unfinished_member() {
                self.status.changed().await;
            }
        };
        if timeout(RELEASE_TIMEOUT, released).await.is_err() {
            tracing::warn!("stopping before every collector was back and every run had finished");
        }

        let node = &self.status.config.node;
        if let Some(mut status) = self.status.current() {
            status.mark_stale();
            // Without the agent's own rights this fails, and only the label can be corrected.
            let put = publish::put_status(&self.client, node, &status);
            timeout(API_TIMEOUT, put).await.ok();
        }
        // A runner that nobody dismisses would keep its pod, and with it a GPU, for ever.
        let runs = self.status.members.borrow().runs.clone();
        for (pod, _) in runs.into_iter().filter(|(_, run)| run.attached.is_none()) {
            self.host_methods.end_processes(&pod, true).await;
        }
        let unlabel = async |client: &Client| {
            let labelled = gpuprof_cluster::set_readiness(client, node, State::Unknown);
            Ok(timeout(API_TIMEOUT, labelled).await??)
        };
        if let Err(error) =
            rights::or_the_kubelets(&self.client, &self.status.config, unlabel).await
        {
            tracing::warn!("cannot take back the readiness label: {error:#}");
        }
    }

    async fn is_the_last_agent(&self) -> bool {
        let (client, agents) = (&self.client, &self.status.config.daemon_set);
        let ask = timeout(API_TIMEOUT, is_removed(client, agents));
        let again = is_removed_after_lag(client, agents);
        let ask_again = || timeout(DELETION_LAG + API_TIMEOUT, again);
        must_release(ask.await.ok(), self.has_hold())
            || self.has_hold() && must_release(ask_again().await.ok(), self.has_hold())
    }

    fn has_hold(&self) -> bool {
        self.status.holds.borrow().hold.is_some()
    }

    fn has_unfinished_member(&self) -> bool {
        let runs = &self.status.members.borrow().runs;
        runs.values().any(|run| run.phase != RunPhase::Finished)
    }
}

/// `removed` is the API server's answer, if it gave one. In doubt, monitoring comes first.
fn must_release(removed: Option<kube::Result<bool>>, has_hold: bool) -> bool {
    match removed {
        Some(Ok(removed)) => removed,
        Some(Err(error)) if is_locked_out(&error) => true,
        Some(Err(_)) | None => has_hold,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_hold_is_left_only_to_a_successor_that_is_sure_to_come() {
        let refused = |code: u16| {
            let status = from_value(json!({"code": code})).unwrap();
            Some(Err(kube::Error::Api(status)))
        };
        for (row, (answer, has_hold, releases)) in [
            (Some(Ok(false)), true, false),
            (Some(Ok(true)), false, true),
            (refused(401), false, true),
            (refused(403), false, true),
            (refused(503), false, false),
            (refused(503), true, true),
            (None, false, false),
            (None, true, true),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(must_release(answer, has_hold), releases, "row {row}");
        }
    }
}
