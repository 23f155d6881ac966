//! Captures in armed pods on both nodes, under the real Nsight Systems. Their kernels are simulated.

use gpuprof_testbed::Cluster;
use serde_json::{Value, json};

use crate::bed::Bed;
use crate::session::{Session, assert_failed_with};

fn label_node2(bed: &Bed, change: &str) -> anyhow::Result<()> {
    bed.try_kubectl(&format!(
        "label node node2 --overwrite gpuprof.dev/profiling{change}"
    ))?;
    let is_enabled = change != "-";
    bed.wait_for("profilingnode/node2", "has seen its label", 60, |node| {
        node["status"]["enabled"] == is_enabled
            && (!is_enabled || node["status"]["state"] == "Pausable")
    });
    Ok(())
}

/// Arms and starts the workload, and returns the lives of its pods once they all launch kernels.
fn start(bed: &Bed, workload: &Value, pods: usize) -> Vec<Value> {
    bed.afterwards(|bed| label_node2(bed, "-"));
    label_node2(bed, "=enabled").unwrap();
    bed.cluster
        .start_armed(&bed.namespace, workload, pods)
        .unwrap();
    lives(bed)
}

fn lives(bed: &Bed) -> Vec<Value> {
    Cluster::NODES
        .iter()
        .flat_map(|node| bed.lives("app=server", node))
        .collect()
}

fn capture<'a>(bed: &'a Bed, name: &str, nsys: Value) -> Session<'a> {
    let selector = json!({"selector": {"matchLabels": {"app": "server"}}});
    bed.draft(name).attach(selector).spec("nsys", nsys).start()
}

fn window(gpu_metrics: bool) -> Value {
    json!({"durationSeconds": Cluster::WINDOW_SECONDS, "gpuMetrics": gpu_metrics})
}

fn all_record(status: &Value) -> bool {
    let members = status["members"].as_array();
    members.is_some_and(|all| all.iter().all(|it| it["phase"] == "Profiling"))
        || status["finishedAt"].is_string()
}

fn each(list: &Value, field: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|it| it[field].clone())
        .collect()
}

#[test]
#[ignore = "slow"]
fn a_live_server_is_captured_again_and_again_and_never_restarts() {
    let bed = Bed::long();
    let (exporter, before) = (
        bed.exporter_life(),
        start(&bed, &Cluster::server(2).unwrap(), 2),
    );

    let dir = tempfile::tempdir().unwrap();
    let line = format!(
        "capture deploy/server --name first --duration {}s --dir {}",
        Cluster::WINDOW_SECONDS,
        dir.path().display()
    );
    let (code, output) = bed.gpuprof(&line);
    assert_eq!(code, 0, "{output}");
    let summary: Value =
        serde_json::from_slice(&std::fs::read(dir.path().join("summary.json")).unwrap()).unwrap();
    let members = summary["members"].as_array().unwrap();
    assert_ne!(members[0]["node"], members[1]["node"]);
    let status = bed.gpuprof("status first").1;
    for member in members {
        let pod = member["pod"].as_str().unwrap();
        let report = std::fs::read(dir.path().join(format!("{pod}.report.nsys-rep"))).unwrap();
        assert!(
            report.starts_with(b"NVIDIA") && member["launches"].as_u64() > Some(0),
            "{member}"
        );
        assert!(
            output.contains(pod) && status.contains(pod),
            "{output}{status}"
        );
    }
    let (code, log) = bed.gpuprof("logs first");
    assert!(code == 0 && log.starts_with("[server-"), "{log}");
    bed.wait_for(
        "profilingsession/first",
        "is whole on both nodes",
        60,
        |it| {
            it["status"]["kept"]["nodes"]
                .as_array()
                .is_some_and(|nodes| nodes.len() == 2)
        },
    );

    // The second waits for the first, through a restart of the operator and the agents, until that is cancelled.
    let long = capture(&bed, "long", json!({"durationSeconds": 300}));
    assert_eq!(long.wait("records", all_record)["phase"], "Profiling");
    let next = capture(&bed, "next", window(false));
    next.wait("waits", |status| status["cause"]["code"] == "PodBusy");
    let impatient = bed
        .draft("impatient")
        .attach(json!({"pod": members[0]["pod"]}));
    let impatient = impatient.spec("startTimeoutSeconds", json!(1)).start();
    bed.cluster.renew_pods().unwrap();
    assert_eq!(long.wait("records", all_record)["phase"], "Profiling");
    impatient.fails_early_with("PodBusy");
    long.patch(&json!({"cancel": true})).unwrap();
    assert_eq!(long.finished()["phase"], "Cancelled");
    next.succeeds();

    label_node2(&bed, "-").unwrap();
    let half = capture(&bed, "half", window(false));
    let status = half.fails_with("NodeNotEnabled");
    let mut members = status["members"].as_array().unwrap().iter();
    let kept = members.find(|it| it["phase"] == "Succeeded").unwrap()["pod"]
        .as_str()
        .unwrap();
    assert!(
        half.file(&format!("{kept}.report.nsys-rep"))
            .starts_with(b"NVIDIA")
    );

    let powerless = bed.draft("powerless").attach(json!({"pod": kept}));
    let powerless = powerless.spec("nsys", json!({"durationSeconds": 1, "gpuMetrics": true}));
    powerless.start().fails_early_with("CapabilityNotEffective");
    let copy = bed.draft("copy").copy_of("Pod", kept).start();
    copy.wait("finds no spare GPU", |it| {
        it["cause"]["fix"].to_string().contains("gpuprof capture")
    });
    assert_eq!((bed.exporter_life(), lives(&bed)), (exporter, before));
    bed.kubectl("delete deployment server");
}

#[test]
fn a_jobs_ranks_are_captured_together_and_one_that_fails_is_named() {
    let bed = Bed::long();
    let mut template = Cluster::server(3).unwrap()["spec"]["template"].take();
    let pod = &mut template["spec"];
    (pod["restartPolicy"], pod["securityContext"]) = (json!("Never"), json!({}));
    pod["containers"][0]["securityContext"] = json!({"capabilities": {"add": ["SYS_ADMIN"]}});
    let spec = json!({"completionMode": "Indexed", "completions": 3, "parallelism": 3, "backoffLimitPerIndex": 0, "template": template});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": spec});
    let before = start(&bed, &job, 3);

    let refusal = capture(&bed, "refused", window(true)).fails_early_with("TooManyNodesPaused");
    assert!(refusal.contains("needs 2 nodes"), "{refusal}");

    // The policy allows one paused node. The soak pauses both.
    bed.afterwards(|bed| bed.cluster.node("node2").set_exporter_pod(true));
    bed.cluster.node("node2").set_exporter_pod(false).unwrap();
    bed.wait_for("profilingnode/node2", "is free", 60, |it| {
        it["status"]["state"] == "Ready"
    });
    let sampled = capture(&bed, "sampled", window(true));
    let status = sampled.succeeds();
    for member in status["members"].as_array().unwrap() {
        let was_paused = member["paused"][0]["until"].is_string();
        assert_eq!(was_paused, member["node"] == "node1", "{status}");
    }
    let summary: Value = serde_json::from_slice(&sampled.file("summary.json")).unwrap();
    assert_eq!(each(&summary["members"], "rank"), json!([0, 1, 2]));
    assert_eq!(
        each(&summary["members"], "node"),
        each(&status["members"], "node")
    );
    let nsys = gpuprof_tools::nsight_root("2026.1").unwrap();
    let (_, trace) = bed.gpuprof(&format!(
        "report sampled -o perfetto --nsys {}",
        nsys.display()
    ));
    assert!(trace.contains("rank 2 (train-2-"), "{trace:.2000}");
    assert_eq!(lives(&bed), before);

    // A pod with the job's label that is not armed, and a rank that dies in the window.
    let container = json!({"name": "main", "image": gpuprof_testbed::images::BUSYBOX, "command": ["sleep", "600"]});
    let spec =
        json!({"nodeName": "node1", "terminationGracePeriodSeconds": 0, "containers": [container]});
    let plain = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "plain", "labels": {"app": "server"}}, "spec": spec});
    bed.cluster
        .apply(&bed.namespace, &plain.to_string())
        .unwrap();
    bed.wait_for("pod/plain", "runs", 60, |it| {
        it["status"]["phase"] == "Running"
    });
    let torn = capture(&bed, "torn", window(false));
    let status = torn.wait("records", |it| {
        it["members"][1]["phase"] == "Profiling" || it["finishedAt"].is_string()
    });
    let victim = status["members"][1]["pod"].as_str().unwrap();
    bed.kubectl(&format!(
        "delete pod {victim} --grace-period 1 --wait=false"
    ));
    let status = torn.finished();
    assert_failed_with(&status, "PodLost");
    assert!(
        status["cause"]["summary"]
            .as_str()
            .unwrap()
            .contains(victim),
        "{status}"
    );
    assert_eq!(
        each(&status["members"], "phase"),
        json!(["Succeeded", "Failed", "Succeeded", "Failed"])
    );
    assert_eq!(status["members"][3]["cause"]["code"], "NotArmed");
    let (_, report) = bed.gpuprof("report torn");
    assert!(
        report.contains("PodLost") && report.contains("RANK"),
        "{report}"
    );

    bed.kubectl("delete job/train pod/plain");
    bed.assert_node_is_whole();
}
