//! A session whose members start together. Its nodes get their permits at once, so that none is
//! without monitoring while it waits for another. No I/O.

use std::collections::BTreeSet;

use gpuprof_crds::{Member, ProfilingNode, RunPhase};
use gpuprof_diagnosis::{Code, Finding};

use crate::objects::{request_of, run_of};

#[derive(Debug, Default)]
pub struct Gang {
    /// The nodes that ask to pause for it.
    pub asking: BTreeSet<String>,
    /// Set while a member lacks something other than a permit.
    pub waits_for: Option<Finding>,
}

impl Gang {
    pub fn of(
        session_uid: &str,
        members: &[Member],
        node: impl Fn(&str) -> Option<ProfilingNode>,
    ) -> Self {
        let mut gang = Self::default();
        for member in members.iter().filter(|it| !it.phase.is_final()) {
            let name = member.node.clone().unwrap_or_default();
            let node = node(&name).unwrap_or_else(|| ProfilingNode::new(&name, Default::default()));
            let is_own = |pod: &String| {
                node.spec
                    .grants
                    .get(pod)
                    .is_some_and(|it| it.session_uid == session_uid)
            };
            let asker = request_of(&node).and_then(|it| it.pod.as_ref());
            let asks = asker.is_some_and(is_own);
            let run = run_of(&node, &member.uid).filter(|_| is_own(&member.uid));
            let is_in_place = run.is_some_and(|run| {
                run.phase >= RunPhase::Profiling
                    || run.attached.iter().any(|it| it.ready)
                    || asks && run.phase >= RunPhase::Waiting
            });
            if !is_in_place {
                let summary =
                    "The nodes of a capture are paused together, and another is not ready.";
                let cause = Finding::new(Code::NODE_BUSY, summary);
                gang.waits_for
                    .get_or_insert(cause.with_evidence(format!("it waits for {name}")));
            }
            gang.asking.extend(asks.then_some(name));
        }
        gang
    }
}

#[cfg(test)]
mod tests {
    use gpuprof_crds::Grant;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_gang_waits_until_each_member_lacks_only_a_permit() {
        for (run, first_in_queue, asks, waits) in [
            (json!({"phase": "Waiting"}), Some("own"), true, false),
            (json!({"phase": "Checking"}), Some("own"), true, true),
            (json!({"phase": "Waiting"}), Some("other"), false, true),
            (json!({"phase": "Waiting"}), None, false, true),
            (
                json!({"phase": "Checking", "attached": {"ready": true}}),
                None,
                false,
                false,
            ),
            (json!({"phase": "Finished"}), None, false, false),
        ] {
            let grant = |uid: &str| Grant {
                session_uid: uid.into(),
                ..Grant::default()
            };
            let request = first_in_queue.map(
                |pod| json!({"id": "r", "since": "2026-01-01T00:00:00Z", "pod": pod, "seconds": 1}),
            );
            let node = json!({
                "metadata": {},
                "spec": {"grants": {"own": grant("gang"), "other": grant("another")}},
                "status": {"enabled": true, "state": "Pausable", "pauseRequest": request, "runs": {"own": run}},
            });
            let member = Member {
                uid: "own".into(),
                node: Some("n".into()),
                ..Member::default()
            };
            let gang = Gang::of("gang", &[member], |_| from_value(node.clone()).ok());
            assert_eq!(
                (gang.asking.contains("n"), gang.waits_for.is_some()),
                (asks, waits),
                "{node}"
            );
        }
    }
}
