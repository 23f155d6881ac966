//! Starts a member's task for each grant, and passes revocations on.

mod roster;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use gpuprof_crds::Grant;
use gpuprof_diagnosis::Finding;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::hold_client::Message;
use crate::member;
use crate::member::pod::{MemberInputs, MemberPod};
use crate::status::{MembersStatus, update};
use roster::Roster;

/// Picks up the members where the published status left them, and tells an adopted hold of them.
pub async fn recover(node: &MemberInputs, members: &watch::Sender<MembersStatus>) {
    node.view.synced().await;
    let published = node.view.profiling_node().and_then(|it| it.status.clone());
    let grants = grants(node);
    let (recovered, ended) = roster::recover(&grants, published.unwrap_or_default().runs);
    members.send_replace(recovered);
    for run in ended {
        node.holds.send(Message::Leave { run, ended: true });
    }
    let granted = grants.into_keys().collect();
    node.holds.send(Message::KeepOnly(granted));
}

pub async fn follow(node: Arc<MemberInputs>, members: watch::Sender<MembersStatus>) {
    let (mut roster, mut tasks) = (Roster::default(), JoinSet::new());
    let mut cluster = node.view.changes();
    loop {
        let mut starts = Vec::new();
        update(&members, |members| {
            starts = roster.review(
                &grants(&node),
                members,
                &node.status.holds.borrow(),
                Instant::now(),
            )
        });
        for (uid, grant, earlier) in starts {
            let (node, members) = (Arc::clone(&node), members.clone());
            tasks.spawn(async move {
                let pod = MemberPod { node, uid, grant };
                member::run(&pod, earlier, revocation(&pod), members).await;
                pod.uid
            });
        }
        tokio::select! {
            _ = cluster.changed() => {}
            Some(ended) = tasks.join_next() => match ended {
                Ok(uid) => roster.ended(&uid),
                // The agent restarts and recovers from its journal, which is safer than going on.
                Err(error) => std::panic::resume_unwind(error.into_panic()),
            },
        }
    }
}

/// Waits until the member must stop.
async fn revocation(pod: &MemberPod) -> Finding {
    let (mut cluster, mut removal) = (pod.node.view.changes(), pod.node.status.removal.clone());
    loop {
        let cause = roster::revocation(grants(&pod.node).get(&pod.uid), removal.borrow().as_ref());
        if let Some(cause) = cause {
            return cause;
        }
        tokio::select! {
            _ = cluster.changed() => {}
            _ = removal.changed() => {}
        }
    }
}

fn grants(node: &MemberInputs) -> BTreeMap<String, Grant> {
    let node = node.view.profiling_node();
    node.map(|it| it.spec.grants.clone()).unwrap_or_default()
}
