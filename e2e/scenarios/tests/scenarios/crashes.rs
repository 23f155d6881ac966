//! Parts of gpuprof die in the middle of a run, and monitoring still comes back.

use gpuprof_testbed::wait_until;
use serde_json::json;

use crate::bed::Bed;
use crate::history;
use crate::session::condition;

#[test]
fn two_sessions_share_one_hold_and_a_restart_between_their_ends_does_not_prolong_it() {
    let bed = Bed::new();
    bed.free_second_gpu();
    let first = bed.draft("first").env("RUN_SECONDS", "600").start_holding();
    let second = bed
        .draft("second")
        .env("RUN_SECONDS", "600")
        .spec("timeoutSeconds", json!(300))
        .start_holding();
    first.patch(&json!({"cancel": true})).unwrap();
    let left = first.finished();
    assert!(
        left["artifacts"].is_array() && left["conditions"].to_string().contains("SharedPause"),
        "{left}"
    );
    assert_eq!(bed.exporter_label(), "paused-for-profiling");

    let restarts = || bed.lives("app.kubernetes.io/component=agent", "node1");
    let before = restarts();
    bed.node1().sh("kill -KILL $(pidof gpuprof-agent)").unwrap();
    wait_until("the agent restarts", 90, || {
        anyhow::ensure!(restarts() != before);
        Ok(())
    })
    .unwrap();
    second.patch(&json!({"cancel": true})).unwrap();
    let released = first.wait("is released", |it| condition(it, "Released") == "True");
    assert_eq!(
        released["paused"][0]["until"],
        second.finished()["paused"][0]["until"]
    );
    bed.kubectl("delete profilingsessions --all");
    let hold = history::hold_of(&bed, &bed.namespace, "second");
    let names = hold["sessions"].as_array().unwrap().iter();
    let names: Vec<_> = names.map(|it| &it["name"]).collect();
    assert_eq!(names, ["first", "second"]);
    assert_eq!(hold["startedAt"], left["paused"][0]["from"]);
    bed.assert_node_is_whole();
}

#[test]
fn the_node_comes_back_without_the_operator_and_its_successor_finishes_the_session() {
    let bed = Bed::new();
    let holder = || bed.get("lease/gpuprof-operator -n gpuprof")["spec"]["holderIdentity"].take();
    let first = holder();
    let session = bed.draft("orphan").env("RUN_SECONDS", "10").start_holding();
    bed.kubectl("scale -n gpuprof deployment/gpuprof-operator --replicas 0");
    let back = bed.node1().wait_for_profiling_metrics();
    let phase = bed.get("profilingsession/orphan")["status"]["phase"].take();
    bed.kubectl("scale -n gpuprof deployment/gpuprof-operator --replicas 1");
    back.unwrap();
    assert_eq!(phase, "Profiling");
    session.succeeds();
    assert_ne!(holder(), first);
    bed.assert_node_is_whole();
}

#[test]
fn with_the_agent_gone_the_operator_undoes_a_label_pause() {
    let bed = Bed::for_own_chart();
    bed.install_chart(&["--set=policy.maxHoldSeconds=30"]);
    let session = bed.long_session();
    bed.kubectl(r#"patch -n gpuprof daemonset/gpuprof-agent -p {"spec":{"template":{"spec":{"nodeSelector":{"kubernetes.io/hostname":"node2"}}}}}"#);
    let undone = wait_until("the exporter is back", 120, || {
        anyhow::ensure!(bed.node1().scrape_exporter()?.contains("DCGM_FI_PROF_"));
        Ok(())
    });
    let status = session.finished();
    let stale = bed.wait_for_node1("is marked stale", |it| it["state"] == "Unknown");
    let (nodes, label) = (
        bed.gpuprof("nodes"),
        bed.get("node/node1")["metadata"]["labels"]["gpuprof.dev/readiness"].take(),
    );
    bed.kubectl(r#"patch -n gpuprof daemonset/gpuprof-agent -p {"spec":{"template":{"spec":{"nodeSelector":{"kubernetes.io/hostname":null}}}}}"#);

    undone.unwrap();
    assert_eq!(stale["hold"]["state"], "Unknown");
    assert_eq!(
        (&status["cause"]["code"], condition(&status, "Released")),
        (&json!("AgentUnavailable"), "Unknown")
    );
    assert_eq!((nodes.0, label), (2, json!("Unknown")), "{}", nodes.1);
    session.wait("is released", |status| {
        condition(status, "Released") == "True"
    });
    bed.assert_node_is_whole();
}
