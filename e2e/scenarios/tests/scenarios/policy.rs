//! Sessions take turns. One that is over a budget or a quota waits, says for what, and blocks no other.

use gpuprof_testbed::images::WORKLOAD;
use gpuprof_testbed::{GPUPROF_API, wait_until};
use serde_json::{Value, json};

use crate::bed::Bed;

/// Has the node's next agent believe that a pause of this length has just ended.
fn spend_budget(bed: &Bed, node: &str, seconds: u64) {
    let node = bed.cluster.node(node);
    let boot_id = node.sh("cat /proc/sys/kernel/random/boot_id").unwrap();
    let uptime = node.sh("cut -d. -f1 /proc/uptime").unwrap();
    let time = |seconds: u64| json!({"secs": seconds, "nanos": 0});
    let began = uptime
        .trim()
        .parse::<u64>()
        .unwrap()
        .saturating_sub(seconds);
    let start =
        json!({"bootId": boot_id.trim(), "sinceBoot": time(began), "wall": "2026-01-01T00:00:00Z"});
    let file =
        json!({"format": 1, "holds": [{"id": "h", "start": start, "length": time(seconds)}]});
    let write = format!("echo '{file}' >/var/lib/gpuprof/paused-time.json");
    node.sh(&write).unwrap();
}

#[test]
fn a_session_waits_for_its_nodes_budget_and_turn() {
    let bed = Bed::for_own_chart();
    spend_budget(&bed, "node1", 0);
    spend_budget(&bed, "node2", 941);
    bed.install_chart(&["--set=policy.maxPausedSecondsPerHour=1000"]);
    bed.afterwards(|bed| {
        bed.try_kubectl("label node node2 gpuprof.dev/profiling-")
            .map(drop)
    });
    bed.kubectl("label node node2 gpuprof.dev/profiling=enabled");
    let on = |name: &str, node: &str| {
        bed.draft(name)
            .pod("nodeSelector", json!({"kubernetes.io/hostname": node}))
    };
    let exporter_of = |node| bed.lives("app=nvidia-dcgm-exporter", node);

    bed.wait_for("profilingnode/node2", "has 59 s left", 90, |node| {
        let status = &node["status"];
        status["state"] == "Pausable" && status["budgetSpent"]["remainingSeconds"] == 59
    });
    let dry_run = format!("run --dry-run --image {WORKLOAD}");
    for line in ["nodes", &dry_run] {
        let (_, text) = bed.gpuprof(line);
        let is_shown = |row: &str| row.contains("node2") && row.contains("HourlyBudgetSpent");
        assert!(text.lines().any(is_shown), "{text}");
    }
    let big = on("big", "node2").start();
    big.wait("says why", |it| it["cause"]["code"] == "HourlyBudgetSpent");
    assert_eq!(bed.get("pods")["items"], json!([]));

    // One that may use either node goes where budget remains, and is cut to that.
    let untouched = exporter_of("node2");
    let first = (bed.draft("first").spec("timeoutSeconds", json!(1800)))
        .env("RUN_SECONDS", "600")
        .start_holding();
    let status = first.wait("is cut", |status| status["budgetSeconds"].is_number());
    assert_eq!(status["node"], "node1");
    assert!(status["budgetSeconds"].as_u64() < Some(1000), "{status}");

    // A short one passes the big one. Of two nodes, the default of 10% allows one to be paused.
    // Its pause and its capture must fit into that minute on a busy machine, so it takes one pass.
    let one_pass = json!({"metrics": ["gpu__time_duration.sum"], "launchCount": 1});
    let second = on("second", "node2")
        .spec("ncu", one_pass)
        .spec("timeoutSeconds", json!(55))
        .start();
    let waiting = second.wait("waits for node1", |status| {
        status["cause"]["evidence"] == "the limit is 1; paused now: node1"
            || status["finishedAt"].is_string()
    });
    assert_eq!(waiting["cause"]["code"], "TooManyNodesPaused", "{waiting}");
    assert_eq!(exporter_of("node2"), untouched);
    first.patch(&json!({"cancel": true})).unwrap();
    let (first, second) = (first.finished(), second.succeeds());
    assert!(
        first["paused"][0]["until"].as_str().unwrap()
            <= second["paused"][0]["from"].as_str().unwrap()
    );
    big.patch(&json!({"cancel": true})).unwrap();
    assert!(big.finished()["pod"].is_null());
    let node2 = bed.cluster.node("node2");
    node2.wait_for_profiling_metrics().unwrap();
    node2.wait_until_released(90).unwrap();
    node2.ensure_no_traces().unwrap();

    bed.assert_node_is_whole();
}

#[test]
fn sessions_get_the_one_free_gpu_in_turn_and_wait_under_a_quota() {
    let bed = Bed::new();
    let other = format!("{}-b", bed.namespace);
    bed.cluster.create_namespace(&other).unwrap();
    let removal = format!("delete namespace {other} --wait=false");
    bed.afterwards(move |bed| bed.try_kubectl(&removal).map(drop));
    bed.kubectl("create quota one --hard=requests.nvidia.com/gpu=1");
    bed.wait_for("quota/one", "is counted", 60, |it| {
        it["status"]["used"].is_object()
    });

    let namespace_of = |name: &str| {
        if name.starts_with('a') {
            &bed.namespace
        } else {
            &other
        }
    };
    let sessions = |name: &str| {
        format!(
            "{GPUPROF_API}/namespaces/{}/profilingsessions",
            namespace_of(name)
        )
    };
    let until = |name: &str, wanted: &dyn Fn(&Value) -> bool| {
        let is_so = || {
            let session = bed.cluster.session(namespace_of(name), name)?;
            anyhow::ensure!(wanted(&session["status"]), "{}", session["status"]);
            Ok(())
        };
        wait_until(&format!("{name} advances"), 90, is_so).unwrap();
    };
    let waits = |name, code: &str| until(name, &|status| status["cause"]["code"] == code);

    // Each pod keeps its GPU and never starts, for want of a volume. The names sort against the order of arrival.
    let volumes = json!([{"name": "v", "configMap": {"name": "absent"}}]);
    let main = json!({"name": "main", "image": WORKLOAD, "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let pod = json!({"containers": [main], "volumes": volumes});
    for name in ["a3", "a2", "a1", "b2", "b1"] {
        let session = json!({
            "apiVersion": "gpuprof.dev/v1alpha1", "kind": "ProfilingSession",
            "metadata": {"name": name}, "spec": {"template": {"spec": pod}},
        });
        bed.cluster.call("POST", &sessions(name), &session).unwrap();
    }
    waits("a2", "WaitingForQuota");
    waits("a1", "WaitingForQuota");
    waits("b1", "WaitingForTurn");
    for turns in ["a3", "b2", "a2", "b1", "a1"].windows(2) {
        until(turns[0], &|status| status["node"] == "node1");
        waits(turns[1], "Unschedulable");
        let (path, cancel) = (
            format!("{}/{}", sessions(turns[0]), turns[0]),
            json!({"spec": {"cancel": true}}),
        );
        bed.cluster.call("PATCH", &path, &cancel).unwrap();
    }
    until("a1", &|status| status["node"] == "node1");
}
