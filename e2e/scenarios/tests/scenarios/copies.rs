//! A copy does no harm to its original. The test cluster enforces no NetworkPolicy, so only what each selects is seen.

use gpuprof_testbed::{Cluster, Run, images};
use serde_json::{Value, json};

use crate::bed::Bed;

/// One rank of two that keeps checkpoints on its node, with all that a hardened chart puts around a pod.
const TRAINER: &str = include_str!("trainer.yaml");

fn with_trainer() -> (Bed, String) {
    let bed = Bed::new();
    let folder = format!("/var/lib/{}", bed.namespace);
    for node in Cluster::NODES {
        let script = format!("mkdir -p {folder}/inner; echo original >{folder}/latest");
        bed.cluster.node(node).sh(&script).unwrap();
    }
    bed.afterwards(|bed| bed.try_kubectl("delete deployment trainer").map(drop));
    let objects = TRAINER
        .replace("FOLDER", &folder)
        .replace("IMAGE", images::WORKLOAD);
    bed.cluster.apply(&bed.namespace, &objects).unwrap();
    (bed, folder)
}

fn copy_of(mut fields: Value) -> Value {
    (fields["kind"], fields["name"]) = (json!("Deployment"), json!("trainer"));
    fields
}

#[test]
fn a_copy_keeps_its_policy_and_touches_neither_data_nor_traffic_nor_budget() {
    let (bed, folder) = with_trainer();
    let draft = |name: &str, of: Value| {
        let draft = bed.draft(name).copy_of("Deployment", "trainer");
        draft.spec("copyOf", copy_of(of))
    };
    let start = |name, of| draft(name, of).start();
    let rank = start("rank", json!({})).fails_early_with("OneRankOfMany");
    assert!(
        rank.contains("--nnodes=2") && rank.contains("--alone"),
        "{rank}"
    );

    let failed = start("closed", json!({"alone": true})).fails_with("VolumeReadOnly");
    assert!(
        failed["cause"]["fix"]
            .as_str()
            .unwrap()
            .starts_with("--scratch /ckpt "),
        "{failed}"
    );

    let waits = json!({"spec": {"containers": [{"name": "main", "env": [{"name": "RUN_UNTIL", "value": "/ckpt/stop"}]}]}});
    let session = draft(
        "scratch",
        json!({"alone": true, "scratch": ["/ckpt"], "overrides": waits}),
    )
    .start();
    let pod =
        session.wait("profiles", |status| status["phase"] == "Profiling")["pod"]["name"].take();
    let pod = pod.as_str().unwrap();
    let bound = bed.kubectl("get pods -l app=trainer -o name");
    assert!(bound.contains(pod), "{bound}");
    let ready = |slices: &Value, wanted: bool| {
        let mut endpoints = slices["items"][0]["endpoints"]
            .as_array()
            .into_iter()
            .flatten();
        endpoints.any(|it| {
            (it["targetRef"]["name"] == pod) != wanted && it["conditions"]["ready"] == wanted
        })
    };
    bed.wait_for("endpointslices", "serve by the original alone", 60, |it| {
        ready(it, true) && ready(it, false)
    });
    bed.wait_for("pdb/trainer", "lets the original be evicted", 30, |it| {
        it["status"]["disruptionsAllowed"] == 1
    });
    let running = bed.get(&format!("pod/{pod}"));
    assert_eq!(running["status"]["containerStatuses"][0]["ready"], false);
    assert_eq!(
        running["metadata"]["ownerReferences"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    bed.kubectl(&format!("exec {pod} -- touch /ckpt/stop"));
    session.succeeds();
    let log = session.log();
    assert!(
        log.contains("--nnodes=1") && log.contains("app=trainer token=canary"),
        "{log}"
    );
    assert_eq!(
        bed.node1()
            .sh(&format!("cat {folder}/latest"))
            .unwrap()
            .trim(),
        "original"
    );

    // This containerd makes only the top of a mount read-only.
    bed.node1()
        .sh(&format!("mount -t tmpfs none {folder}/inner"))
        .unwrap();
    bed.afterwards(move |bed| {
        bed.node1()
            .sh(&format!("umount -l {folder}/inner"))
            .map(drop)
    });
    let nested = start("nested", json!({"alone": true})).fails_early_with("VolumeNotProtected");
    assert!(nested.contains("ckpt/inner"), "{nested}");

    a_dry_run_shows_each_override_carried_out_or_refused_however_it_is_sent(&bed);
}

#[test]
fn a_copy_is_refused_for_remote_data_that_only_its_containers_see() {
    let bed = Bed::new();
    let (command, url) = (
        "echo started; exec workload",
        "postgres://me:canary@db/main",
    );
    let container = json!({
        "name": "main", "image": images::WORKLOAD, "command": ["sh", "-c", command],
        "envFrom": [{"secretRef": {"name": "worker"}}],
        "volumeMounts": [{"name": "config", "mountPath": "/config"}, {"name": "config", "mountPath": "/one.yaml", "subPath": "run.yaml"}],
    });
    let pod = json!({"restartPolicy": "Never", "containers": [container], "volumes": [{"name": "config", "configMap": {"name": "worker"}}]});
    let (mut with_init, mut migrate) = (pod.clone(), container.clone());
    // If it ran, the cause would be its failure.
    (migrate["name"], migrate["command"]) = (json!("migrate"), json!(["false"]));
    with_init["initContainers"] = json!([migrate]);
    let spec = json!({"suspend": true, "template": {"spec": with_init}});
    bed.apply(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "migrating"}, "spec": spec}));
    for (version, kind, field, content) in [
        (
            "v1",
            "Secret",
            "stringData",
            json!({"TARGET": url, "JOBS": "redis://jobs", "HF_TOKEN": "hf_x"}),
        ),
        (
            "v1",
            "ConfigMap",
            "data",
            json!({"run.yaml": "out: s3://team/run", "model.yaml": "layers: 2"}),
        ),
        (
            "batch/v1",
            "Job",
            "spec",
            json!({"suspend": true, "template": {"spec": pod}}),
        ),
    ] {
        bed.apply(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": "worker"}, field: content}));
    }
    let (code, output) = bed.gpuprof("run job/worker -e JOBS=redis://test");
    let has = |words: &&str| output.contains(words);
    let named = [
        "RemoteData",
        "TARGET",
        "/config/run.yaml",
        "/one.yaml",
        "--remote-data",
    ];
    let unnamed = ["canary", "JOBS", "HF_TOKEN", "model.yaml", "started\n"];
    assert!(
        code == 1 && named.iter().all(has) && !unnamed.iter().any(has),
        "{output}"
    );

    let (code, output) = bed.gpuprof("run job/migrating");
    let has = |words: &&str| output.contains(words);
    assert!(
        code == 1 && named.iter().all(has) && has(&"container migrate has") && !has(&"canary"),
        "{output}"
    );

    let allowed = json!({"kind": "Job", "name": "worker", "remoteData": true});
    let draft = bed.draft("allowed").copy_of("Job", "worker");
    draft.spec("copyOf", allowed).start().succeeds();
}

fn a_dry_run_shows_each_override_carried_out_or_refused_however_it_is_sent(bed: &Bed) {
    let mut count = 0;
    let mut send = |verb: &[&str], container: Value| {
        count += 1;
        let name = format!("s{count}");
        let of =
            copy_of(json!({"alone": true, "overrides": {"spec": {"containers": [container]}}}));
        let session = json!({
            "apiVersion": "gpuprof.dev/v1alpha1", "kind": "ProfilingSession", "metadata": {"name": name},
            "spec": {"dryRun": true, "copyOf": of},
        });
        let words = [verb, &["-n", &bed.namespace, "-f", "-"]].concat();
        bed.cluster
            .kubectl(&words)
            .text_with(session.to_string())
            .unwrap();
        let ended = |it: &Value| it["status"]["finishedAt"].is_string();
        bed.wait_for(&format!("profilingsession/{name}"), "ends", 60, ended)["status"].to_string()
    };
    for verb in [&["apply"][..], &["apply", "--server-side"], &["create"]] {
        let status = send(verb, json!({"name": "main", "envFrom": null}));
        assert!(
            status.contains("removed spec.containers[main].envFrom"),
            "{verb:?}: {status}"
        );
        let status = send(verb, json!({"name": "main", "envFron": null}));
        assert!(
            status.contains("InvalidSession") && status.contains("envFron"),
            "{verb:?}: {status}"
        );
    }

    let (code, output) = bed.gpuprof("run deploy/trainer --alone --writable /ckpt/inner --dry-run");
    let listed = [
        "left /ckpt/inner writable",
        "made volume ckpt read-only, at /ckpt",
    ];
    assert!(
        code == 0 && listed.iter().all(|line| output.contains(line)),
        "{output}"
    );

    bed.kubectl(r#"patch service trainer -p {"spec":{"publishNotReadyAddresses":true}}"#);
    let (code, output) = bed.gpuprof("run deploy/trainer --alone --dry-run");
    assert!(
        code == 1 && output.contains("NetworkPolicy trainer (selecting app=trainer)"),
        "{output}"
    );

    // A network plugin's policy needs the label just as well.
    bed.kubectl("delete networkpolicy trainer");
    let (group, plural) = ("cilium.io", "ciliumnetworkpolicies");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    bed.afterwards(move |bed| {
        bed.try_kubectl(&format!("delete crd {plural}.{group}"))
            .map(drop)
    });
    bed.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": "CiliumNetworkPolicy"},
            "versions": [{"name": "v2", "served": true, "storage": true, "schema": schema}],
        },
    }));
    bed.kubectl(&format!(
        "wait crd/{plural}.{group} --for=condition=Established"
    ));
    let spec = json!({"endpointSelector": {"matchLabels": {"app": "trainer"}}});
    bed.apply(&json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"name": "deny"}, "spec": spec}));
    let (code, output) = bed.gpuprof("run deploy/trainer --alone --dry-run");
    assert!(
        code == 1 && output.contains("CiliumNetworkPolicy deny names the label app"),
        "{output}"
    );
}
