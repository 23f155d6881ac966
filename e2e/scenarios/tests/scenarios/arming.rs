//! `arm` and `disarm` in place, by a tenant under `restricted` Pod Security.

use gpuprof_testbed::Cluster;
use serde_json::{Value, json};

use crate::bed::Bed;

/// Only this kind does not replace a stuck pod by itself.
#[test]
fn a_statefulset_is_armed_once_and_gets_its_template_back_even_if_our_image_is_wrong() {
    is_armed_and_disarmed("StatefulSet", json!({"replicas": 1}));
}

#[test]
#[ignore = "slow"]
fn a_deployment_that_stops_all_its_pods_first_is_armed_and_disarmed() {
    is_armed_and_disarmed("Deployment", json!({"strategy": {"type": "Recreate"}}));
}

#[test]
#[ignore = "slow"]
fn a_daemonset_is_armed_and_disarmed() {
    is_armed_and_disarmed("DaemonSet", json!({}));
}

fn is_armed_and_disarmed(kind: &str, mut spec: Value) {
    let bed = Bed::new();
    bed.cluster.load_nsight_systems("node1").unwrap();
    let namespace = &bed.namespace;
    bed.kubectl(&format!(
        "label namespace {namespace} pod-security.kubernetes.io/enforce=restricted"
    ));
    bed.kubectl("create rolebinding tenant --clusterrole=edit --user=tenant");
    let mut workload = Cluster::server(1).unwrap();
    for field in ["selector", "template"] {
        spec[field] = workload["spec"][field].take();
    }
    let pod = &mut spec["template"];
    pod["metadata"]["labels"]["rank"] = json!("7");
    pod["spec"]["terminationGracePeriodSeconds"] = json!(1);
    let main = &mut pod["spec"]["containers"][0];
    let is_first = ["grep", "-qx", "workload", "/proc/1/comm"];
    main["readinessProbe"] =
        json!({"exec": {"command": is_first}, "periodSeconds": 2, "timeoutSeconds": 20});
    let rank = json!({"fieldRef": {"fieldPath": "metadata.labels['rank']"}});
    let variables = main["env"].as_array_mut().unwrap();
    variables.push(json!({"name": "RANK", "valueFrom": rank}));
    (workload["kind"], workload["spec"]) = (json!(kind), spec);
    bed.cluster.apply(namespace, &workload.to_string()).unwrap();
    let server = format!("{}/server", kind.to_lowercase());
    bed.kubectl(&format!("rollout status {server} --timeout=60s"));

    let template = || bed.get(&server)["spec"]["template"].take();
    let pod = || {
        let pods = bed.wait_for("pods", "are one", 60, |it| it["items"][1].is_null());
        pods["items"][0].clone()
    };
    let run = |verb: &str, flags: &str, code: i32, words: &str| {
        let line = format!("{verb} {server} {flags} --as=tenant --timeout=2m");
        let (found, output) = bed.gpuprof(&line);
        assert!(
            found == code && output.contains(words),
            "{line}: {found}: {output}"
        );
        let pod = pod();
        assert_eq!(pod["status"]["phase"], "Running", "{line}");
        let command = |it: &Value| it["spec"]["containers"][0]["command"].clone();
        assert_eq!(command(&pod), command(&template()), "{line}");
        (template(), pod["metadata"]["uid"].clone())
    };
    let plain = run("arm", "-c main", 2, "pass --yes");
    assert_eq!(
        run("arm", "-y --tool-image WRONG", 2, "InvalidImageName"),
        plain
    );
    let armed = run("arm", "-y", 0, "both start");
    assert_ne!(armed.0, plain.0);
    assert_eq!(run("arm", "-c main", 0, "armed already"), armed);

    // Only the running container knows this rank. So short a window may hold no kernel.
    let attach = json!({"pod": pod()["metadata"]["name"]});
    let capture = bed.draft("ranked").attach(attach);
    let capture = capture.spec("nsys", json!({"durationSeconds": 1})).start();
    assert_eq!(capture.finished()["members"][0]["rank"], 7);

    // With no room to try the images first, the rollout finds the fault.
    bed.kubectl("create quota full --hard=pods=1");
    bed.wait_for("quota/full", "counts", 60, |it| {
        it["status"]["used"]["pods"] == "1"
    });
    assert_eq!(
        run("arm", "-y --runner-image WRONG", 1, "InvalidImageName").0,
        armed.0
    );
    assert_eq!(run("disarm", "-y", 0, "all pods are updated").0, plain.0);
}
