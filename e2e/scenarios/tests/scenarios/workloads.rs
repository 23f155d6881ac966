//! The jobs in `deploy/examples`, under the real ncu, on small CUDA programs that stand in for theirs.

use gpuprof_testbed::{Cluster, Run, images, wait_until};
use serde_json::{Value, json};

use crate::bed::Bed;

const SERVER: &str = include_str!("../../../../deploy/examples/inference-server.yaml");
const STEP: &str = include_str!("../../../../deploy/examples/training-step.yaml");
const MULTI_GPU: &str = include_str!("../../../../deploy/examples/multi-gpu.yaml");

const ONLY_SYS_ADMIN: &str = "CapEff: 0000000000200000";

impl Bed {
    /// A claim, and a volume for it with this source.
    pub fn claim(&self, name: &str, mode: &str, mut source: Value) {
        let volume = format!("{}-{name}", self.namespace);
        source["capacity"] = json!({"storage": "1Mi"});
        source["accessModes"] = json!([mode]);
        let claim = json!({"volumeName": volume, "accessModes": [mode], "resources": {"requests": {"storage": "1Mi"}}});
        let items = json!([
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": source},
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": claim},
        ]);
        self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
        self.afterwards(move |bed| {
            bed.try_kubectl(&format!("delete pv {volume} --wait=false"))
                .map(drop)
        });
    }

    pub fn apply(&self, object: &Value) {
        self.cluster
            .apply(&self.namespace, &object.to_string())
            .unwrap();
    }
}

/// Each kernel's name up to its arguments, with its launches.
fn kernels(status: &Value) -> Vec<(&str, u64)> {
    let kernels = status["summary"]["kernels"].as_array().unwrap().iter();
    let mut kernels: Vec<_> = kernels
        .map(|kernel| {
            let name = kernel["name"].as_str().unwrap().trim_start_matches("void ");
            (
                name.split(['<', '(']).next().unwrap(),
                kernel["launches"].as_u64().unwrap(),
            )
        })
        .collect();
    kernels.sort();
    kernels
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[test]
fn a_copy_of_a_server_is_profiled_under_load_and_gets_no_traffic() {
    let bed = Bed::new();
    let folder = format!("/var/lib/{}", bed.namespace);
    for node in Cluster::NODES {
        bed.cluster
            .node(node)
            .sh(&format!("mkdir -m 777 {folder}"))
            .unwrap();
    }
    bed.claim(
        "models",
        "ReadWriteMany",
        json!({"hostPath": {"path": folder}}),
    );
    bed.afterwards(|bed| {
        bed.try_kubectl("delete deployment vllm --cascade=foreground")
            .map(drop)
    });
    bed.cluster
        .apply(&bed.namespace, include_str!("vllm.yaml"))
        .unwrap();
    bed.kubectl("rollout status deployment/vllm --timeout=90s");
    let original = bed.lives("app=vllm", "node2");

    let session = bed.example(SERVER).start();
    let running = session.wait("has a pod", |status| status["pod"]["name"].is_string());
    let copy = format!("pod/{}", running["pod"]["name"].as_str().unwrap());
    bed.wait_for(&copy, "runs", 90, |pod| pod["status"]["phase"] == "Running");
    let pod_of_original =
        bed.kubectl("get pods -l tier=serving -o jsonpath={.items[*].metadata.name}");
    let endpoints =
        bed.kubectl("get endpointslices -o jsonpath={.items[*].endpoints[*].targetRef.name}");
    assert!(
        endpoints == pod_of_original && endpoints.starts_with("vllm-") && !endpoints.contains(' '),
        "{endpoints}"
    );

    let status = session.succeeds();
    assert_eq!(
        kernels(&status),
        [("fill", 2), ("shift", 1)],
        "the loading is left out"
    );
    assert_eq!(status["copy"]["container"], "server");
    assert!(!session.log().contains("==ERROR=="), "{}", session.log());
    assert_has(
        &status["copy"]["changes"].to_string(),
        &[
            "labels: app, tier",
            "nodeName",
            "livenessProbe",
            "models read-only",
        ],
    );
    // The copy is the very user that the runtime made of the original, with one capability more.
    let of_original = bed.kubectl("logs deployment/vllm -c server");
    let user = "Uid: 1000 1000 1000 1000 Gid: 1000 1000 1000 1000 Groups: 44 1000 2000";
    let plain = format!("{user} CapEff: 0000000000000000 HOME=/home/app");
    assert_has(&of_original, &[&plain, "locked the model"]);
    assert!(!of_original.contains("served"), "{of_original}");
    assert_has(
        &session.log(),
        &[
            &format!("server: {user} {ONLY_SYS_ADMIN} HOME=/home/app"),
            &format!("client: {plain} profiled=false"),
            "Read-only file system",
            r#"loaded the weights, with ["--max-model-len=4096"]"#,
        ],
    );

    let wrong = json!({"command": ["vllm", "bench", "serve", "--model=other"]});
    let failing = bed
        .example(SERVER)
        .named("failing")
        .spec("load", wrong)
        .start();
    failing.fails_with("LoadFailed");
    assert_has(&failing.log(), &["model=other gave HTTP/1.1 404"]);
    assert_eq!(bed.lives("app=vllm", "node2"), original);
    bed.wait_for(
        "pods",
        "are the original alone, though the copies' sidecars never end",
        60,
        |pods| pods["items"].as_array().unwrap().len() == 1,
    );
    bed.node1().wait_for_profiling_metrics().unwrap();
}

#[test]
#[ignore = "slow"]
fn a_marked_step_alone_is_profiled_in_a_distroless_image() {
    let bed = Bed::new();
    let session = bed.example(STEP).start();
    let status = session.succeeds();
    assert_eq!(kernels(&status), [("fill", 1), ("scale", 1)]);
    let summary: Value = serde_json::from_slice(&session.file("summary.json")).unwrap();
    assert_eq!(summary["truncated"], false);
    assert_has(
        &session.log(),
        &["Uid: 65532 65532 65532 65532", ONLY_SYS_ADMIN],
    );

    // The same from a suspended Job, by the profiler API.
    let words = ["", "--", "a b", "@file", "$HOME;`id`*\n'\"\\", "é"];
    let container =
        json!({"name": "main", "image": images::TRAINER, "command": ["python"], "args": words});
    let template = json!({"spec": {"restartPolicy": "Never", "containers": [container]}});
    bed.apply(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": {"suspend": true, "template": template}}));
    let session = bed
        .example(STEP)
        .named("job")
        .copy_of("Job", "train")
        .spec("capture", json!({"start": "ProfilerApi"}))
        .spec("tool", json!({"image": images::NSIGHT}))
        .start();
    assert_eq!(kernels(&session.succeeds()), kernels(&status));
    assert_has(
        &session.log(),
        &[&format!("arguments: {words:?}"), ONLY_SYS_ADMIN],
    );
    bed.assert_node_is_whole();
}

#[test]
#[ignore = "slow"]
fn a_stateful_set_and_its_pod_are_copied_with_the_first_replicas_data() {
    let bed = Bed::new();
    let folder = format!("/var/lib/{}", bed.namespace);
    for node in Cluster::NODES {
        let script = format!("mkdir {folder}; echo weights of db-0 >{folder}/model");
        bed.cluster.node(node).sh(&script).unwrap();
    }
    let source = json!({"hostPath": {"path": folder}});
    bed.claim("data-db-0", "ReadWriteMany", source);
    let script = "cat /data/model; workload; trap exit TERM; sleep $IDLE & wait";
    let container = json!({
        "name": "main", "image": images::WORKLOAD, "command": ["sh", "-c", script],
        "env": [{"name": "IDLE", "value": "86400"}], "resources": {"limits": {"nvidia.com/gpu": 1}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let (labels, storage) = (json!({"app": "db"}), json!({"storage": "1Mi"}));
    bed.afterwards(|bed| {
        bed.try_kubectl("delete statefulset db --cascade=foreground")
            .map(drop)
    });
    bed.apply(&json!({
        "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"nodeName": "node2", "containers": [container]}},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": storage}}}],
        },
    }));
    bed.kubectl("rollout status statefulset/db --timeout=90s");
    let original = bed.lives("app=db", "node2");

    let brief = json!({"spec": {"containers": [{"name": "main", "env": [{"name": "IDLE", "value": "0"}]}]}});
    for (kind, name) in [("StatefulSet", "db"), ("Pod", "db-0")] {
        let copy = json!({"kind": kind, "name": name, "overrides": brief});
        let draft = bed.draft(name).copy_of(kind, name).spec("copyOf", copy);
        let session = draft.start();
        assert_eq!(kernels(&session.succeeds()), [("fill", 1)]);
        assert_has(&session.log(), &["weights of db-0"]);
    }
    assert_eq!(bed.lives("app=db", "node2"), original);
}

#[test]
fn every_rank_of_a_job_is_in_the_report_and_a_new_node_is_waited_for() {
    let bed = Bed::new();
    // node1 has only one spare GPU. node2 stands for the node that an autoscaler then brings.
    let session = bed.example(MULTI_GPU).start();
    // The scheduler's first answer may be about something that passes.
    let waiting = session.wait("lacks a GPU", |status| {
        let cause = status["cause"].to_string();
        cause.contains("Insufficient nvidia.com/gpu")
    });
    assert_eq!(waiting["cause"]["code"], "Unschedulable", "{waiting}");
    let pod = bed.get("pods")["items"][0]["metadata"].take();
    assert_eq!(
        pod["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"],
        "false"
    );
    bed.afterwards(|bed| {
        bed.try_kubectl("label node node2 gpuprof.dev/profiling-")?;
        bed.cluster.node("node2").wait_until_released(90)
    });
    bed.kubectl("label node node2 gpuprof.dev/profiling=enabled");

    let status = session.succeeds();
    assert_eq!(
        (&status["node"], status["gpus"].as_array().unwrap().len()),
        (&json!("node2"), 2)
    );
    assert_eq!(kernels(&status), [("fill", 2), ("scale", 2)]);
    let node2 = bed.cluster.node("node2");
    assert!(node2.scrape_exporter().unwrap().contains("DCGM_FI_PROF_"));
}

#[test]
#[ignore = "slow"]
fn a_run_that_is_killed_for_memory_keeps_its_log_and_report() {
    let bed = Bed::new();
    let limit = json!({"limits": {"memory": "800Mi"}});
    let alone = bed
        .example(STEP)
        .container("command", json!(["python", "--checkpoint-mib=900"]))
        .container("resources", limit.clone())
        .start();
    alone.fails_with("OutOfMemory");

    // On cgroup v2 the kernel kills the rest of the container too. On v1 the scenario does.
    let whole = bed
        .draft("whole")
        .spec("ncu", json!({"extraArgs": ["--nvtx"]}))
        .env("RANGE", "hf_Zq81xW")
        .container(
            "command",
            json!([
                "sh",
                "-c",
                "workload; dd if=/dev/zero of=/dev/null bs=900M count=1; echo killed; sleep 600"
            ]),
        )
        .container("resources", limit)
        .start();
    let pod = whole.wait("runs", |status| status["startedAt"].is_string())["pod"]["name"].take();
    wait_until("the kernel has killed", 60, || {
        let status = whole.wait("exists", |_| true);
        let log = bed.cluster.log(&bed.namespace, pod.as_str().unwrap());
        anyhow::ensure!(status["phase"] != "Profiling" || log?.contains("killed\n"));
        Ok(())
    })
    .unwrap();
    bed.node1()
        .sh("for pid in $(pidof runner); do kill -KILL $pid; done")
        .unwrap();
    whole.fails_with("OutOfMemory");

    for (session, launches) in [(alone, 2), (whole, 1)] {
        assert_has(&session.log(), &["==PROF== Profiling \"fill\""]);
        let report = tempfile::Builder::new()
            .suffix(".ncu-rep")
            .tempfile()
            .unwrap();
        std::fs::write(&report, session.file("report.ncu-rep")).unwrap();
        let mut import = std::process::Command::new(gpuprof_tools::ncu("2025.3").unwrap());
        let text = import.arg("--import").arg(report.path()).text().unwrap();
        // No runner was left to tell whether the range's name is a Secret.
        assert_eq!(text.contains("*********"), launches == 1, "{text}");
        let bytes = std::fs::read(&report).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("Zq81xW"));
        assert_eq!(
            text.matches("Context 1, Stream").count(),
            launches,
            "{text}"
        );
    }
    bed.assert_node_is_whole();
}

#[test]
fn the_ncu_of_the_workloads_own_image_is_used_and_a_static_init_is_left_out() {
    let bed = Bed::new();
    let tool = json!({"path": "/opt/nvidia/nsight-compute"});
    let without = bed.draft("without").spec("tool", tool.clone()).start();
    let cause = without.fails_early_with("ToolNotFound");
    assert_has(&cause, &["/opt/nvidia/nsight-compute"]);

    // Only the init's name and linking matter, since it never runs.
    let init = json!([{"name": "init", "hostPath": {"path": "/usr/bin/busybox"}}]);
    let own = bed
        .draft("own")
        .container("image", json!(images::NSIGHT))
        .pod("volumes", init)
        .container(
            "volumeMounts",
            json!([{"name": "init", "mountPath": "/tini"}]),
        )
        .container("command", json!(["/tini", "-g", "--", "workload"]));
    let status = own.spec("tool", tool).start().succeeds();
    assert_eq!(kernels(&status), [("fill", 1)]);
    bed.assert_node_is_whole();
}
