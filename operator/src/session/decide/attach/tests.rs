//! Whole sessions against simulated nodes, whose agents are played by hand.

use gpuprof_crds::{Artifact, MAX_MEMBERS, ProfilingSession, ProfilingSessionStatus, Release};
use serde_json::{Value, from_value, json};

use super::*;
use crate::session::decide::earlier::Earlier;
use crate::session::decide::observed::{Attached, Observed};
use crate::session::members::Candidate;
use crate::session::members::tests::pod;
use crate::session::status::with_conditions;
use crate::session::tests::{at, config};

struct World {
    session: ProfilingSession,
    observed: Observed,
    second: i64,
}

impl World {
    /// Pod `p0` has rank 0 and is on node `n0`, and so on.
    fn new(count: usize, mut spec: Value) -> Self {
        spec["attach"] = json!({"selector": {}});
        let metadata =
            json!({"name": "s", "namespace": "team", "uid": "session", "creationTimestamp": at(0)});
        let candidate = |rank: usize| {
            let env = json!([{"name": "RANK", "value": rank.to_string()}]);
            let mut pod = pod(&format!("p{rank}"), json!({}), env);
            pod["spec"]["nodeName"] = json!(format!("n{rank}"));
            Candidate::of(&from_value(pod).unwrap(), None)
        };
        let node = |name: String| {
            let status = json!({"enabled": true, "state": "Pausable"});
            let node = json!({"metadata": {"name": name}, "spec": {}, "status": status});
            (name, from_value(node).unwrap())
        };
        let names = || (0..count).map(|it| format!("n{it}"));
        let attached = Attached {
            pods: Some(Ok((0..count).rev().map(candidate).collect())),
            nodes: names().map(node).collect(),
            enabled: names().collect(),
            earlier: Vec::new(),
            max_paused_nodes: 2,
        };
        Self {
            session: from_value(json!({"metadata": metadata, "spec": spec})).unwrap(),
            observed: Observed {
                attached,
                ..Observed::default()
            },
            second: 0,
        }
    }

    fn trace(count: usize) -> Self {
        Self::new(count, json!({"nsys": {"durationSeconds": 10}}))
    }

    fn gpu_metrics(count: usize) -> Self {
        Self::new(
            count,
            json!({"nsys": {"durationSeconds": 10, "gpuMetrics": true}}),
        )
    }

    /// Reconciles until nothing changes. Each decision starts from the stored objects alone, as after a restart.
    fn settle(&mut self) -> &ProfilingSessionStatus {
        let config = config();
        for _ in 0..10 {
            let mut decision =
                Decision::new(&self.session, &self.observed, &config, at(self.second));
            let mut writes = Vec::new();
            match decision.advance() {
                Some(Action::Grants(grants)) => writes = grants,
                Some(Action::Summarise { is_last_try, .. }) => {
                    decision.after_summary(Ok(file("summary.json")), is_last_try);
                }
                other => assert_eq!(other, None),
            }
            let status = Some(decision.conclude(false));
            if writes.is_empty() && status == self.session.status {
                return self.session.status.as_ref().unwrap();
            }
            self.session.status = status;
            for (node, uid, grant) in writes {
                self.observed
                    .attached
                    .nodes
                    .get_mut(&node)
                    .unwrap()
                    .spec
                    .grants
                    .insert(uid, grant);
            }
        }
        panic!("it does not settle");
    }

    fn outline(&mut self) -> String {
        let status = self.settle();
        let word = |phase: Phase, cause: &Option<Finding>| match cause {
            Some(cause) => format!("{phase}:{}", cause.code),
            None => phase.to_string(),
        };
        let members = Vec::from_iter(status.members.iter().map(|it| word(it.phase, &it.cause)));
        format!(
            "{} [{}]",
            word(status.phase, &status.cause),
            members.join(" ")
        )
    }

    fn node(&mut self, rank: usize) -> &mut ProfilingNode {
        self.observed
            .attached
            .nodes
            .get_mut(&format!("n{rank}"))
            .unwrap()
    }

    fn grant(&mut self, rank: usize) -> Option<Grant> {
        self.node(rank)
            .spec
            .grants
            .get(&format!("uid-p{rank}"))
            .cloned()
    }

    fn start_at(&mut self, rank: usize) -> Option<i64> {
        self.grant(rank)?.attach?.start_at_ms
    }

    fn reports(&mut self, rank: usize, run: Value) {
        let runs = &mut self.node(rank).status.as_mut().unwrap().runs;
        runs.insert(format!("uid-p{rank}"), from_value(run).unwrap());
    }

    fn is_ready(&mut self, rank: usize) {
        self.reports(
            rank,
            json!({"phase": "Checking", "attached": {"ready": true}}),
        );
    }

    fn records(&mut self, rank: usize) {
        self.reports(
            rank,
            json!({"phase": "Profiling", "attached": {"recordingSinceMs": 1234}}),
        );
    }

    fn succeeds(&mut self, rank: usize) {
        let prefix = self.grant(rank).unwrap().attach.unwrap().file_prefix;
        let files = ["profiler.log", "report.nsys-rep", "summary.json"]
            .map(|it| file(&format!("{prefix}{it}")));
        let attached = json!({"recordingSinceMs": 1234});
        self.reports(rank, json!({"phase": "Finished", "artifacts": files, "summary": {"launches": rank + 1}, "attached": attached}));
    }

    fn fails(&mut self, rank: usize, code: Code) {
        self.reports(
            rank,
            json!({"phase": "Finished", "cause": Finding::from(code)}),
        );
    }
}

fn file(name: &str) -> Artifact {
    Artifact {
        name: name.into(),
        bytes: 100 << 20,
        sha256: "0".repeat(64),
        location: format!("node://elsewhere/another/{name}"),
    }
}

#[test]
fn members_start_together_and_each_leaves_a_report() {
    let mut world = World::trace(2);
    assert_eq!(world.outline(), "Starting [Starting Starting]");
    world.is_ready(1);
    world.settle();
    assert_eq!(world.start_at(1), None);
    world.is_ready(0);
    world.settle();
    assert_eq!([0, 1].map(|it| world.start_at(it)), [Some(1020); 2]);

    // An operator that died between two writes tells the other member the same time.
    let grant = world.node(1).spec.grants.get_mut("uid-p1").unwrap();
    (grant.attach.as_mut().unwrap().start_at_ms, world.second) = (None, 5);
    world.records(0);
    assert_eq!(world.outline(), "Profiling [Profiling Starting]");
    assert_eq!(world.start_at(1), Some(1020));

    world.succeeds(1);
    assert_eq!(world.outline(), "Profiling [Profiling Succeeded]");
    world.succeeds(0);
    assert_eq!(world.outline(), "Succeeded [Succeeded Succeeded]");
    let status = world.settle();
    assert_eq!(
        (
            status.node.as_deref(),
            status.summary.as_ref().unwrap().launches
        ),
        (Some("n0"), 1)
    );
    assert_eq!(
        (status.artifacts.len(), status.release),
        (7, Some(Release::Complete))
    );
    assert_eq!(
        status.artifacts[4].location,
        "node://n1/session/p1.report.nsys-rep"
    );
    assert_eq!(
        status.members[1]
            .started_at
            .as_ref()
            .unwrap()
            .0
            .as_millisecond(),
        1234
    );
}

#[test]
fn an_only_member_has_the_usual_file_names() {
    let mut world = World::trace(1);
    world.settle();
    world.succeeds(0);
    let names = Vec::from_iter(world.settle().artifacts.iter().map(|it| &*it.name));
    assert_eq!(names, ["profiler.log", "report.nsys-rep", "summary.json"]);
}

#[test]
fn a_member_that_fails_is_named_and_the_others_go_on() {
    type Fault = fn(&mut World);
    let faults: [(bool, Fault, Code); 7] = [
        (
            true,
            |it| {
                it.succeeds(0);
                it.settle();
                it.observed.attached.nodes.remove("n0");
            },
            Code::REPORT_LOST,
        ),
        (
            false,
            |it| drop(it.observed.attached.enabled.take("n0")),
            Code::NODE_NOT_ENABLED,
        ),
        (
            false,
            |it| it.node(0).spec.stale = true,
            Code::AGENT_UNAVAILABLE,
        ),
        (
            true,
            |it| it.node(0).spec.stale = true,
            Code::AGENT_UNAVAILABLE,
        ),
        (true, |it| it.fails(0, Code::NOT_ARMED), Code::NOT_ARMED),
        (
            true,
            |it| it.node(0).spec.grants.clear(),
            gpuprof_cluster::grant_lost().code,
        ),
        (
            true,
            |it| {
                it.observed
                    .attached
                    .pods
                    .iter_mut()
                    .flatten()
                    .for_each(|pods| pods[1].uid = "namesake".into());
                it.settle();
                let cause = it.grant(0).unwrap().revoked.unwrap();
                it.fails(0, cause.code);
            },
            Code::POD_LOST,
        ),
    ];
    for (is_granted, fault, code) in faults {
        let mut world = World::trace(2);
        if is_granted {
            world.settle();
        }
        fault(&mut world);
        world.settle();
        world.is_ready(1);
        world.settle();
        assert!(world.start_at(1).is_some(), "{code}");
        world.succeeds(1);
        assert_eq!(
            world.outline(),
            format!("Failed:{code} [Failed:{code} Succeeded]")
        );
        let status = world.settle();
        assert!(
            status
                .cause
                .as_ref()
                .unwrap()
                .summary
                .starts_with("Pod p0: "),
            "{status:?}"
        );
        assert_eq!(status.artifacts.len(), 4);
    }
}

#[test]
fn a_node_cannot_hand_in_another_members_file() {
    let mut world = World::trace(2);
    world.settle();
    world.reports(
        0,
        json!({"phase": "Finished", "artifacts": [file("p1.report.nsys-rep")]}),
    );
    world.fails(1, Code::NOT_ARMED);
    assert_eq!(world.settle().artifacts, []);
}

#[test]
fn a_session_takes_all_its_pods_or_none() {
    let mut world = World::trace(2);
    let other = Grant {
        session_uid: "other".into(),
        ..Grant::default()
    };
    world.node(1).spec.grants.insert("uid-p1".into(), other);
    world.fails(1, Code::NOT_ARMED);
    let waits = "Pending:PodBusy [Pending Pending:PodBusy]";
    assert_eq!((world.outline(), world.grant(0)), (waits.into(), None));
    world.node(1).spec.grants.clear();
    assert_eq!(world.outline(), waits);
    world.node(1).status.as_mut().unwrap().runs.clear();
    world.observed.attached.earlier.push(Earlier {
        name: "first".into(),
        pods: ["uid-p1".to_owned()].into(),
        paused_together: BTreeSet::new(),
    });
    assert_eq!(world.outline(), waits);
    world.observed.attached.earlier.clear();
    assert_eq!(world.outline(), "Starting [Starting Starting]");
}

#[test]
fn gangs_that_need_the_counters_of_one_node_take_turns() {
    for (mut world, expected) in [
        (World::gpu_metrics(2), Phase::Pending),
        (World::trace(2), Phase::Starting),
    ] {
        let attach = Some(Attachment {
            file_prefix: "q.".into(),
            ..Attachment::default()
        });
        world.node(1).spec.grants.insert(
            "another pod".into(),
            Grant {
                attach,
                ..Grant::default()
            },
        );
        assert_eq!(world.settle().phase, expected);
    }
}

#[test]
fn more_pauses_than_the_policy_allows_are_refused_before_any_grant() {
    let mut world = World::gpu_metrics(3);
    let cause = world.settle().cause.clone().unwrap();
    assert_eq!(
        cause.summary,
        "The capture needs 3 nodes paused at once, and the policy allows 2."
    );
    assert_eq!(
        (world.settle().phase, world.grant(0)),
        (Phase::Failed, None)
    );

    let mut world = World::gpu_metrics(3);
    world.node(2).status.as_mut().unwrap().state = State::Ready;
    assert_eq!(world.settle().phase, Phase::Starting);
    assert_eq!(World::trace(3).settle().phase, Phase::Starting);
}

#[test]
fn cancel_and_the_start_timeout_revoke_every_grant() {
    for (cancel, second, code, phase) in [
        (true, 0, Code::CANCELLED, Phase::Cancelled),
        (false, 1801, Code::TIMED_OUT, Phase::Failed),
    ] {
        let mut world = World::trace(2);
        world.settle();
        (world.session.spec.cancel, world.second) = (Some(cancel), second);
        assert!(!world.settle().phase.is_final());
        for rank in [0, 1] {
            assert_eq!(world.grant(rank).unwrap().revoked.unwrap().code, code);
            world.fails(rank, code.clone());
        }
        assert_eq!(world.settle().phase, phase);
    }
}

#[test]
fn a_manual_session_succeeds_once_it_has_had_the_counters_and_monitoring_is_back() {
    let cancelled = json!(Finding::from(Code::CANCELLED));
    for (started, cause, hold, expected) in [
        (true, json!(null), None, "Succeeded [Succeeded]"),
        (true, cancelled.clone(), None, "Succeeded [Succeeded]"),
        (
            true,
            cancelled.clone(),
            Some("Restoring"),
            "Releasing [Releasing]",
        ),
        (
            false,
            cancelled,
            None,
            "Cancelled:Cancelled [Cancelled:Cancelled]",
        ),
        (
            true,
            json!(null),
            Some("Restoring"),
            "Releasing [Releasing]",
        ),
        (
            true,
            json!(null),
            Some("NotRestored"),
            "Failed:CollectorNotRestored [Failed:CollectorNotRestored]",
        ),
    ] {
        let mut world = World::new(1, json!({"manual": {}}));
        world.settle();
        let paused = json!([{"collector": "dcgm", "method": "m", "from": at(1), "until": hold.is_none().then(|| at(9))}]);
        let hold = hold
            .map(|state| json!({"id": "h", "state": state, "deadline": at(99), "paused": paused}));
        world.node(0).status.as_mut().unwrap().hold = from_value(json!(hold)).unwrap();
        world.reports(0, json!({"phase": "Finished", "startedAt": started.then(|| at(2)), "cause": cause, "paused": paused}));
        assert_eq!(world.outline(), expected);
        assert!(world.settle().is_manual() && world.settle().artifacts.is_empty());
    }
}

#[test]
fn the_most_members_fit_one_status_with_the_longest_names_and_causes() {
    /// etcd takes 1.5 MiB by default, and the managed fields need room too.
    const LIMIT: usize = 1200 << 10;
    let mut world = World::trace(MAX_MEMBERS);
    for pod in world.observed.attached.pods.iter_mut().flatten().flatten() {
        pod.name = format!("{:x<253}", pod.name);
    }
    world.settle();
    let long = "y".repeat(60_000);
    for rank in 0..MAX_MEMBERS {
        world.succeeds(rank);
        let run = world
            .node(rank)
            .status
            .as_mut()
            .unwrap()
            .runs
            .values_mut()
            .next()
            .unwrap();
        run.cause = Some(
            Finding::new(Code::TIMED_OUT, &long)
                .with_evidence(&long)
                .with_fix(&long),
        );
    }
    let status = with_conditions(world.settle().clone(), None, at(0));
    assert_eq!(
        status
            .artifacts
            .iter()
            .filter(|it| it.name.len() < 240)
            .count(),
        3 * MAX_MEMBERS + 1
    );
    let bytes = json!(status).to_string().len();
    assert!(bytes < LIMIT, "{bytes}");
}
