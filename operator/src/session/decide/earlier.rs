//! The order in which sessions in running pods take their turn.

use std::collections::BTreeSet;

use gpuprof_crds::{Phase, ProfilingSession};
use kube::ResourceExt;

use crate::session::placement::fit::needs_of;

/// A session that came first, and also waits for its turn.
pub struct Earlier {
    pub name: String,
    /// The UIDs of its pods.
    pub pods: BTreeSet<String>,
    /// Its nodes, if it has several members that need the counters.
    pub paused_together: BTreeSet<String>,
}

/// Whether `other` came first, has chosen its members, and still waits.
pub fn waits_before(other: &ProfilingSession, session: &ProfilingSession) -> bool {
    let place = |it: &ProfilingSession| {
        let turn = it.status.as_ref().and_then(|it| it.turn);
        (it.creation_timestamp(), turn.map(|it| it.arrival), it.uid())
    };
    let waits =
        (other.status.iter()).any(|it| it.phase == Phase::Pending && !it.members.is_empty());
    waits && place(other) < place(session)
}

impl Earlier {
    pub fn of(other: &ProfilingSession) -> Self {
        let members = Vec::from_iter(other.status.iter().flat_map(|it| &it.members));
        let together = members.len() > 1 && needs_of(&other.spec).counters;
        let waiting = || members.iter().filter(|it| it.phase == Phase::Pending);
        let nodes = waiting().filter_map(|it| it.node.clone());
        Self {
            name: other.name_any(),
            pods: waiting().map(|it| it.uid.clone()).collect(),
            paused_together: nodes.filter(|_| together).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::session::tests::at;

    fn session(second: i64, arrival: i64, phase: &str, pods: &[&str]) -> ProfilingSession {
        let member = |pod: &&str| json!({"pod": pod, "uid": pod, "node": format!("of-{pod}"), "container": "main", "phase": "Pending"});
        let members = Vec::from_iter(pods.iter().map(member));
        from_value(json!({
            "metadata": {"name": "s", "creationTimestamp": at(second)},
            "spec": {"attach": {"selector": {}}, "nsys": {"gpuMetrics": true}},
            "status": {"phase": phase, "turn": {"arrival": arrival}, "members": members},
        }))
        .unwrap()
    }

    #[test]
    fn only_an_older_session_that_waits_with_members_goes_first() {
        let own = session(5, 50, "Pending", &["a"]);
        for (other, goes_first) in [
            (session(4, 60, "Pending", &["a"]), true),
            (session(5, 49, "Pending", &["a"]), true),
            (session(5, 51, "Pending", &["a"]), false),
            (session(6, 40, "Pending", &["a"]), false),
            (session(4, 40, "Pending", &[]), false),
            (session(4, 40, "Starting", &["a"]), false),
            (own.clone(), false),
        ] {
            assert_eq!(waits_before(&other, &own), goes_first, "{other:?}");
        }
    }

    #[test]
    fn nodes_pause_together_only_for_several_members_that_need_the_counters() {
        let nodes = |it: &ProfilingSession| Vec::from_iter(Earlier::of(it).paused_together);
        let mut pair = session(0, 0, "Pending", &["a", "b"]);
        assert_eq!(nodes(&pair), ["of-a", "of-b"]);
        assert_eq!(nodes(&session(0, 0, "Pending", &["a"])), [""; 0]);
        pair.spec.nsys = Some(Default::default());
        assert_eq!(nodes(&pair), [""; 0]);
    }
}
