use std::time::Duration;

use gpuprof_crds::SessionPod;
use gpuprof_diagnosis::Access;
use serde_json::{Value, from_value, json};

use super::cleanup::{Next, next, unneeded_pods};
use super::observed::{Creation, GrantWrite};
use super::*;
use crate::caches::digest::Hardware;
use crate::session::tests::{at, config, eligible, first_pod, hardware, plain};

pub fn decide(
    session: &ProfilingSession,
    observed: &Observed,
    second: i64,
) -> (ProfilingSessionStatus, Option<Action>) {
    let config = config();
    let mut decision = Decision::new(session, observed, &config, at(second));
    let action = decision.advance();
    (decision.conclude(false), action)
}

fn only(writes: Vec<GrantWrite>) -> Grant {
    let [(.., grant)] = writes.try_into().unwrap();
    grant
}

#[test]
fn a_session_whose_result_is_in_keeps_it_when_its_node_goes() {
    let file = json!({"name": "r", "bytes": 1, "sha256": "", "location": "node://n/session/r"});
    let phase = |files: Value| {
        let session = plain(json!({"phase": "Releasing", "node": "n", "artifacts": files}));
        decide(&session, &Observed::default(), 0).0.phase
    };
    assert_eq!(
        [json!([file]), json!([])].map(phase),
        [Phase::Succeeded, Phase::Failed]
    );
}

#[test]
fn the_first_pod_fits_most_of_the_eligible_nodes() {
    let old = hardware("550.1", "8.0", "SysAdmin");
    let observed = Observed {
        eligible: eligible(&[(hardware("580.1", "8.9", "Open"), 1), (old, 2)]),
        ..Observed::default()
    };
    let wanted = SessionPod {
        access: Access::SysAdmin,
        tool_image: Some("old".into()),
        ..first_pod()
    };
    assert_eq!(
        decide(&plain(Value::Null), &observed, 0).1,
        Some(Action::CreatePod(wanted))
    );
}

#[test]
fn a_pod_that_the_status_does_not_record_is_never_granted_or_doubled() {
    let forged = from_value(
        json!({"metadata": {"uid": "forged"}, "spec": {"nodeName": "node1", "containers": []}}),
    )
    .unwrap();
    let observed = Observed {
        other_pods: vec![forged],
        ..Observed::default()
    };
    assert_eq!(decide(&plain(Value::Null), &observed, 0).1, None);
}

#[test]
fn a_session_whose_node_goes_mid_run_fails() {
    let running = plain(
        json!({"phase": "Profiling", "node": "node1", "pod": {"uid": "p", "attempt": 1, "access": "Open"}}),
    );
    let (status, action) = decide(&running, &Observed::default(), 0);
    assert_eq!(
        (status.phase, status.cause.unwrap().code, action),
        (Phase::Failed, Code::POD_LOST, None)
    );
}

#[test]
fn a_run_that_waits_at_the_gate_past_its_start_timeout_is_revoked_with_what_it_waited_for() {
    let waiting =
        plain(json!({"phase": "Starting", "pod": {"uid": "p", "attempt": 1, "access": "Open"}}));
    let run = json!({"phase": "Waiting", "cause": Finding::from(Code::NODE_BUSY)});
    let spec = json!({"grants": {"p": Grant::default()}});
    let node = json!({"metadata": {"name": "node1"}, "spec": spec, "status": {"enabled": true, "state": "Ready", "runs": {"p": run}}});
    let observed = Observed {
        node: Some(from_value(node).unwrap()),
        ..Observed::default()
    };
    assert_eq!(decide(&waiting, &observed, 1800).1, None);
    let Some(Action::Grants(writes)) = decide(&waiting, &observed, 1801).1 else {
        panic!("not revoked")
    };
    assert_eq!(only(writes).revoked.unwrap().code, Code::NODE_BUSY);
}

#[test]
fn loading_counts_towards_the_start_timeout_and_the_wait_for_a_later_hold_does_not() {
    let session =
        plain(json!({"phase": "Starting", "pod": {"uid": "p", "attempt": 1, "access": "Open"}}));
    let revoked = |phase: &str, stage: &str, second| {
        let run = json!({"phase": phase, "progress": {"stage": stage}});
        let node = json!({"metadata": {}, "spec": {"grants": {"p": Grant::default()}}, "status": {"enabled": true, "state": "Ready", "runs": {"p": run}}});
        let observed = Observed {
            node: Some(from_value(node).unwrap()),
            ..Observed::default()
        };
        match decide(&session, &observed, second).1? {
            Action::Grants(writes) => only(writes).revoked,
            _ => None,
        }
    };
    assert_eq!(revoked("Checking", "Loading", 1800), None);
    let cause = revoked("Checking", "Loading", 1801).unwrap();
    assert!(cause.code == Code::TIMED_OUT && cause.fix.contains("still loading"));
    assert_eq!(revoked("Profiling", "WaitingForCounters", 1801), None);
}

#[test]
fn a_tools_image_is_mounted_only_if_it_has_a_path_and_every_node_can() {
    let node = |driver, image_volumes| Hardware {
        image_volumes,
        ..hardware(driver, "8.0", "Open")
    };
    for (kinds, expected) in [
        (vec![(node("580.1", true), 1)], true),
        (
            vec![(node("580.1", true), 9), (node("580.1", false), 1)],
            false,
        ),
        (vec![(node("550.1", true), 1)], false),
        (vec![], false),
    ] {
        let observed = Observed {
            eligible: eligible(&kinds),
            ..Observed::default()
        };
        let Some(Action::CreatePod(pod)) = decide(&plain(Value::Null), &observed, 0).1 else {
            panic!("no pod")
        };
        assert_eq!(pod.tool_mounted, expected, "{kinds:?}");
    }
}

#[test]
fn the_profiler_is_copied_if_its_volume_is_refused_or_dropped_or_the_node_has_none() {
    let mounted = SessionPod {
        tool_mounted: true,
        ..first_pod()
    };
    let (session, observed, config) = (plain(Value::Null), Observed::default(), config());
    let refusal = from_value(json!({"code": 403, "message": "only some volume types are allowed"}));
    let mut decision = Decision::new(&session, &observed, &config, at(0));
    let next = decision.after_creation(mounted, Creation::PodRefused(refusal.unwrap()));
    assert_eq!(next, Some(Action::CreatePod(first_pod())));

    let volume = json!([{"name": "gpuprof-tool", "image": {"reference": "new"}}]);
    for (volumes, node_can, expected) in [
        (volume.clone(), true, (1, true)),
        (volume, false, (2, false)),
        (json!([]), true, (2, false)),
    ] {
        let pod = json!({"metadata": {"uid": "p"}, "spec": {"nodeName": "node1", "containers": [{"name": "main"}], "volumes": volumes}});
        let status = json!({"enabled": true, "state": "Ready", "imageVolumes": node_can});
        let node = json!({"metadata": {"name": "node1"}, "spec": {}, "status": status});
        let observed = Observed {
            pod: Some(from_value(pod).unwrap()),
            node: Some(from_value(node).unwrap()),
            ..Observed::default()
        };
        let recorded = json!({"uid": "p", "attempt": 1, "access": "Open", "toolImage": "new", "toolMounted": true});
        let session = plain(json!({"phase": "Starting", "pod": recorded}));
        let pod = decide(&session, &observed, 0).0.pod.unwrap();
        assert_eq!((pod.attempt, pod.tool_mounted), expected);
    }
}

#[test]
fn an_images_own_profiler_is_used_only_if_it_is_the_release_for_the_node() {
    let next = |attempt: u32, tool_image: Value, exit_code: u8, driver: &str| {
        let recorded =
            json!({"uid": "p", "attempt": attempt, "access": "Open", "toolImage": tool_image});
        let check = json!({"name": "gpuprof-own-tool", "image": "app", "imageID": "", "ready": false, "restartCount": 0, "state": {"terminated": {"exitCode": exit_code}}});
        let pod = json!({"metadata": {"uid": "p"}, "spec": {"nodeName": "node1", "containers": [{"name": "main"}]}, "status": {"initContainerStatuses": [check]}});
        let gpu = json!({"uuid": "GPU-a", "state": "Ready", "computeCapability": "8.9", "access": "Open"});
        let status = json!({"enabled": true, "state": "Ready", "driver": driver, "gpus": [gpu]});
        let node = json!({"metadata": {"name": "node1"}, "spec": {}, "status": status});
        let observed = Observed {
            pod: Some(from_value(pod).unwrap()),
            node: Some(from_value(node).unwrap()),
            ..Observed::default()
        };
        let session = plain(json!({"phase": "Starting", "pod": recorded}));
        let pod = decide(&session, &observed, 0).0.pod.unwrap();
        json!([pod.attempt, pod.tool_image])
    };
    assert_eq!(next(1, json!("new"), 0, "580.1"), json!([1, "new"]));
    assert_eq!(next(1, json!("new"), 4, "580.1"), json!([2, null]));
    assert_eq!(next(1, json!("new"), 4, "550.1"), json!([2, "old"]));
    assert_eq!(next(2, Value::Null, 0, "580.1"), json!([2, null]));
}

#[test]
fn a_pod_is_granted_while_its_container_starts_and_revoked_if_that_fails() {
    let recorded = json!({"uid": "p", "attempt": 1, "access": "Perfmon", "toolImage": "new"});
    let starting = plain(json!({"phase": "Starting", "pod": recorded}));
    let decision = |reason: &str, grants: Value| {
        let main = json!({"name": "main", "image": "app", "imageID": "", "ready": false, "restartCount": 0, "state": {"waiting": {"reason": reason}}});
        let status = json!({"conditions": [{"type": "Initialized", "status": "True"}], "containerStatuses": [main]});
        let pod = json!({"metadata": {"uid": "p"}, "spec": {"nodeName": "node1", "containers": [{"name": "main"}]}, "status": status});
        let gpu = json!({"uuid": "GPU-a", "state": "Ready", "computeCapability": "8.9", "access": "Perfmon"});
        let status = json!({"enabled": true, "state": "Ready", "driver": "580.1", "gpus": [gpu]});
        let node =
            json!({"metadata": {"name": "node1"}, "spec": {"grants": grants}, "status": status});
        let observed = Observed {
            pod: Some(from_value(pod).unwrap()),
            node: Some(from_value(node).unwrap()),
            ..Observed::default()
        };
        decide(&starting, &observed, 0)
    };
    let Some(Action::Grants(writes)) = decision("PodInitializing", json!({})).1 else {
        panic!("not granted")
    };
    let grant = only(writes);
    let granted = |reason| decision(reason, json!({"p": grant}));
    let (status, action) = granted("ErrImagePull");
    assert_eq!(
        (status.cause.unwrap().code, action),
        (Code::IMAGE_PULL_FAILED, None)
    );
    let Some(Action::Grants(writes)) = granted("InvalidImageName").1 else {
        panic!("not revoked")
    };
    assert_eq!(only(writes).revoked.unwrap().code, Code::IMAGE_PULL_FAILED);
}

#[test]
fn a_pull_is_waited_for_unless_the_registry_or_the_runtime_says_no() {
    for (reason, message, fatal) in [
        ("ErrImagePull", "dial tcp: i/o timeout", false),
        ("ImagePullBackOff", "Back-off pulling image", false),
        ("ErrImagePull", "a/b:1: not found", true),
        ("ImagePullBackOff", "ErrImagePull: 401 Unauthorized", true),
        ("InvalidImageName", "", true),
        ("ImageInspectError", "short name mode is enforcing", true),
        ("ErrImagePull", "short-name \"a/b:1\" did not resolve", true),
        ("ImageInspectError", "context deadline exceeded", false),
    ] {
        let state = json!({"waiting": {"reason": reason, "message": message}});
        let status = json!({"name": "main", "image": "a/b:1", "imageID": "", "ready": false, "restartCount": 0, "state": state});
        let pod = from_value(json!({"status": {"containerStatuses": [status]}})).unwrap();
        let problem = startup::problem(&pod, "main").unwrap().or_fail();
        assert_eq!(problem.is_err(), fatal, "{reason}: {message}");
        let (Ok(cause) | Err(cause)) = problem;
        assert_eq!(cause.code, Code::IMAGE_PULL_FAILED);
    }
}

#[test]
fn a_pod_that_a_broken_webhook_turns_away_waits_with_the_servers_words() {
    for code in [404, 409, 429, 500, 503] {
        let status = json!({"code": code, "message": "failed calling webhook"});
        let cause = startup::refusal(&from_value(status).unwrap()).or_fail();
        let cause = cause.unwrap();
        assert_eq!(cause.evidence, "failed calling webhook");
        assert!(cause.summary.contains(&code.to_string()), "{cause:?}");
    }
}

#[test]
fn a_refused_pod_is_retried_without_its_capability_or_later_or_fails_the_session() {
    let [strict, open] = ["Perfmon", "Open"].map(|access| hardware("580.1", "8.9", access));
    let (mixed, config) = ([(strict, 2), (open, 1)], config());
    let security = (403, "violates PodSecurity");
    for (nodes, (code, message), tries, phase, cause) in [
        (
            &mixed[..],
            security,
            2,
            Phase::Failed,
            Code::POD_SECURITY_REFUSED,
        ),
        (
            &mixed[..1],
            security,
            1,
            Phase::Failed,
            Code::POD_SECURITY_REFUSED,
        ),
        (
            &mixed,
            (
                403,
                "unable to validate against any security context constraint",
            ),
            2,
            Phase::Failed,
            Code::POD_SECURITY_REFUSED,
        ),
        (
            &mixed,
            (403, "exceeded quota"),
            1,
            Phase::Pending,
            Code::WAITING_FOR_QUOTA,
        ),
        (
            &mixed,
            (500, "webhook"),
            1,
            Phase::Pending,
            Code::POD_REFUSED,
        ),
    ] {
        let session = plain(Value::Null);
        let observed = Observed {
            eligible: eligible(nodes),
            ..Observed::default()
        };
        let mut decision = Decision::new(&session, &observed, &config, at(0));
        let (mut action, mut asked) = (decision.advance(), Vec::new());
        while let Some(Action::CreatePod(wanted)) = action {
            asked.push(wanted.access);
            let refusal = from_value(json!({"code": code, "message": message})).unwrap();
            action = decision.after_creation(wanted, Creation::PodRefused(refusal));
        }
        assert_eq!(asked, [Access::Perfmon, Access::Open][..tries], "{message}");
        let status = decision.conclude(false);
        assert_eq!((status.phase, status.cause.unwrap().code), (phase, cause));
    }
}

#[test]
fn a_dry_runs_cause_moves_into_the_preview_and_stays_there() {
    let mut session = plain(Value::Null);
    session.spec.dry_run = Some(true);
    assert_eq!(
        decide(&session, &Observed::default(), 0).0.phase,
        Phase::Pending
    );
    finish(
        session.status.get_or_insert_default(),
        Some(Code::POD_REFUSED.into()),
    );
    for _ in 0..2 {
        let (status, _) = decide(&session, &Observed::default(), 0);
        assert_eq!(status.phase, Phase::Cancelled);
        assert_eq!(json!(status.preview)["cause"]["code"], "PodRefused");
        let images = json!({"runner": "gpuprof", "tool": "new", "pullSecrets": ["mirror"]});
        assert_eq!(json!(status.preview)["images"], images);
        session.status = Some(status);
    }
}

#[test]
fn the_policys_limit_is_noted_only_where_it_could_cut_the_run() {
    let (mut config, observed) = (config(), Observed::default());
    config.max_pause_seconds = Some(1800);
    for (mut spec, expected) in [
        (json!({"timeoutSeconds": 7200}), Some(1800)),
        (json!({"timeoutSeconds": 1800}), None),
        (json!({"timeoutSeconds": 7200, "nsys": {}}), None),
    ] {
        spec["tool"] = json!({"image": "tool"});
        let session = from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let mut decision = Decision::new(&session, &observed, &config, at(0));
        assert!(decision.advance().is_some());
        assert_eq!(decision.status.max_pause_seconds, expected);
    }
}

#[test]
fn a_finished_session_is_deleted_after_its_own_ttl_or_else_the_default() {
    let requeue = |seconds| Next::Requeue(Duration::from_secs(seconds));
    for (own, default, created, finished, expected) in [
        (Some(100), None, 0, 950, requeue(50)),
        (Some(100), None, 0, 10, Next::Delete),
        // A restored session's begins anew.
        (Some(100), None, 990, 10, requeue(90)),
        (Some(100), None, 900, 10, Next::Delete),
        (None, Some(10), 0, 950, Next::Delete),
        (Some(100), Some(10), 0, 950, requeue(50)),
        (None, None, 0, 10, Next::AwaitChange),
    ] {
        let session = json!({
            "metadata": {"creationTimestamp": at(created)},
            "spec": {"ttlSecondsAfterFinished": own},
            "status": {"phase": "Succeeded", "finishedAt": at(finished)},
        });
        let config = Config {
            default_ttl_seconds: default,
            ..config()
        };
        let actual = next(&from_value(session).unwrap(), &config, at(1000));
        assert_eq!(actual, expected, "{own:?} {default:?} {created} {finished}");
    }
}

#[test]
fn the_pod_stays_until_its_files_are_in_and_while_they_are_copied() {
    let pod = |uid| from_value(json!({"metadata": {"uid": uid}})).unwrap();
    let observed = Observed {
        pod: Some(pod("p")),
        other_pods: vec![pod("old")],
        ..Observed::default()
    };
    let file = json!({"name": "r", "bytes": 1, "sha256": "", "location": ""});
    for (phase, files, awaits_copy, expected) in [
        ("Profiling", json!([]), false, "old"),
        ("Releasing", json!([file]), true, "old"),
        ("Releasing", json!([file]), false, "p old"),
        ("Failed", json!([]), false, "p old"),
    ] {
        let recorded = json!({"uid": "p", "attempt": 1, "access": "Open"});
        let session = plain(json!({"phase": phase, "pod": recorded, "artifacts": files}));
        let pods = unneeded_pods(&session, &observed, awaits_copy).into_iter();
        assert_eq!(
            Vec::from_iter(pods.flat_map(ResourceExt::uid)).join(" "),
            expected,
            "{phase}"
        );
    }
}
