//! What a tenant or an agent cannot do. `gate` has the pod's side, and `refusals` malformed sessions.

use gpuprof_testbed::images::WORKLOAD;
use gpuprof_testbed::{Run, wait_until};
use serde_json::json;

use crate::bed::Bed;
use crate::history;

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

#[test]
fn one_tenant_cannot_read_cancel_or_learn_of_anothers_session() {
    let bed = Bed::new();
    let (ours, theirs) = (&bed.namespace, format!("other-{}", std::process::id()));
    bed.cluster.create_namespace(&theirs).unwrap();
    let removal = format!("delete namespace {theirs} --wait=false");
    bed.afterwards(move |bed| bed.try_kubectl(&removal).map(drop));
    let other = bed.cluster.tenant(&theirs).unwrap();
    let refusal = |line: String| {
        format!(
            "{:#}",
            other
                .command("kubectl")
                .args(words(&line))
                .text()
                .unwrap_err()
        )
    };

    // Each tenant needs a GPU.
    bed.free_second_gpu();
    let finished = bed.draft("hush-done").start();
    finished.succeeds();
    let draft = bed.draft("hush-live").env("RUN_SECONDS", "600");
    let running = draft
        .container("args", json!(["--password=hush"]))
        .start_holding();
    for line in [
        format!("get profilingsession hush-live -n {ours}"),
        format!("delete profilingsession hush-live -n {ours}"),
        format!("gpuprof cancel hush-live -n {ours}"),
        format!("gpuprof download hush-done -n {ours}"),
        "get profilingsessions -A".into(),
        "get profilingnodes".into(),
        "get profilingholds".into(),
        "gpuprof history".into(),
    ] {
        assert!(refusal(line.clone()).contains("forbidden"), "{line}");
    }

    // Its own session has to wait for ours, and is not told whose that is.
    let run = format!("run --name own --image {WORKLOAD} --timeout 20m");
    let mut seen = other
        .plugin(&words(&format!("{run} --dry-run -o json -- workload")))
        .output()
        .map(|it| String::from_utf8(it.stdout).unwrap())
        .unwrap();
    assert!(seen.contains("NodeBusy"), "{seen}");
    let nodes = other.plugin(&["nodes", "-ojson"]).json().unwrap();
    let node = &nodes["nodes"][0];
    assert!(
        node["name"] == "node1" && node["ncu"]["cause"]["code"] == "NodeBusy",
        "{nodes}"
    );
    seen += &nodes.to_string();
    other
        .plugin(&words(&format!("{run} --detach -- workload")))
        .text()
        .unwrap();
    let own = |wanted: &str| {
        wait_until(&format!("the other session shows {wanted}"), 120, || {
            let session = bed.cluster.session(&theirs, "own")?;
            anyhow::ensure!(session["status"].to_string().contains(wanted), "{session}");
            Ok(session)
        })
        .unwrap()
    };
    seen += &own("NodeBusy").to_string();
    // Metrics are open to every pod, unless a NetworkPolicy closes them.
    for pod in bed
        .kubectl("get pods -n gpuprof -o jsonpath={..metadata.name}")
        .split_whitespace()
    {
        seen += &bed.kubectl(&format!(
            "get --raw /api/v1/namespaces/gpuprof/pods/{pod}:9464/proxy/metrics"
        ));
    }
    assert!(
        !bed.get("profilingnode/node1")
            .to_string()
            .contains("password")
    );
    running.patch(&json!({"cancel": true})).unwrap();
    let own = own("finishedAt");
    assert_eq!(own["status"]["phase"], "Succeeded", "{own}");
    seen += &own.to_string();
    seen += &other
        .command("kubectl")
        .args(["get", "events", "-ojson"])
        .text()
        .unwrap();
    seen += &history::names_its_user_and_leaves_events(&bed, &theirs);
    assert!(!seen.contains("hush") && !seen.contains(ours), "{seen}");

    // Its own token opens its own files, and gets one answer for ours and for none.
    let token = own["status"]["download"]["token"].as_str().unwrap();
    let fetch = |namespace: &str, session: &str| {
        let path = format!("/v1/namespaces/{namespace}/sessions/{session}/files/summary.json");
        let operator = "pods -n gpuprof -l app.kubernetes.io/component=operator";
        let address = bed.kubectl(&format!(
            "get {operator} -o jsonpath={{.items[0].status.podIP}}"
        ));
        https_get(
            &bed,
            &format!("{address}:10250"),
            &path,
            &format!("x-gpuprof-token: {token}"),
        )
    };
    assert!(fetch(&theirs, "own").starts_with("200"));
    assert!(fetch(ours, "hush-done").starts_with("403"));
    assert_eq!(fetch(ours, "hush-done"), fetch(ours, "absent"));
    other
        .command("kubectl")
        .args(["delete", "profilingsession", "own"])
        .text()
        .unwrap();
    bed.assert_node_is_whole();
}

/// The status code and the body, asked for from node1.
fn https_get(bed: &Bed, address: &str, path: &str, header: &str) -> String {
    let mut client = bed.node1().command(&[
        "openssl",
        "s_client",
        "-quiet",
        "-ignore_unexpected_eof",
        "-connect",
        address,
    ]);
    let answer = client
        .text_with(format!("GET {path} HTTP/1.0\r\n{header}\r\n\r\n"))
        .unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    format!(
        "{} {}",
        head.split(' ').nth(1).unwrap(),
        body.chars().take(200).collect::<String>()
    )
}

fn an_agent_serves_files_only_to_the_operators_token_for_its_own_node(bed: &Bed) {
    let agent = bed
        .node1()
        .pods("gpuprof", "app.kubernetes.io/component=agent")
        .unwrap();
    let address = format!("{}:9465", agent[0]["status"]["podIP"].as_str().unwrap());
    for (account, audience, code) in [
        ("operator", "gpuprof-agent/node1", "404"),
        ("operator", "gpuprof-agent/node2", "403"),
        ("operator", "https://kubernetes.default.svc", "403"),
        ("agent", "gpuprof-agent/node1", "403"),
    ] {
        let token = bed.kubectl(&format!(
            "create token gpuprof-{account} -n gpuprof --audience {audience}"
        ));
        let header = format!("Authorization: Bearer {}", token.trim());
        let answer = https_get(bed, &address, "/v1/files/none/none/from/0", &header);
        assert!(
            answer.starts_with(code),
            "{account} for {audience}: {answer}"
        );
    }
}

#[test]
fn a_forged_pod_or_status_gets_no_grant_and_no_files() {
    let bed = Bed::new();
    let tenant = bed.cluster.tenant(&bed.namespace).unwrap();
    let exporter = bed.exporter_life();
    let nowhere = bed
        .draft("waiting")
        .pod("nodeSelector", json!({"pool": "none"}));
    let session = nowhere.start();
    let recorded =
        session.wait("has a pod", |status| status["pod"]["uid"].is_string())["pod"].take();

    let real = bed.get(&format!("pod/{}", recorded["name"].as_str().unwrap()));
    let (metadata, mut spec) = (&real["metadata"], real["spec"].clone());
    spec["nodeSelector"].as_object_mut().unwrap().remove("pool");
    let metadata = json!({"name": "forged", "labels": metadata["labels"], "ownerReferences": metadata["ownerReferences"]});
    let forged = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    let mut create = tenant.command("kubectl");
    create
        .args(["create", "-f-"])
        .text_with(forged.to_string())
        .unwrap();
    bed.wait_for("pods", "lose the forged one", 90, |pods| {
        pods["items"][1].is_null()
    });
    assert_eq!(session.wait("is as before", |_| true)["pod"], recorded);
    let grants = bed.get("profilingnode/node1")["spec"]["grants"].take();
    assert!(grants.is_null() || grants == json!({}), "{grants}");

    let patch = r#"patch profilingsession waiting --subresource status --type merge -p {"status":{"node":"node1"}}"#;
    let refusal = tenant
        .command("kubectl")
        .args(words(patch))
        .text()
        .unwrap_err();
    assert!(format!("{refusal:#}").contains("forbidden"));
    let download = json!({"namespace": "gpuprof", "service": "s", "token": "mine"});
    let born = bed
        .draft("born")
        .with_status(json!({"phase": "Succeeded", "download": download}));
    let born = born.pod("nodeSelector", json!({"pool": "none"})).start();
    assert!(born.wait("is seen", |status| status["phase"] == "Pending")["download"].is_null());

    assert_eq!(bed.exporter_life(), exporter);
    bed.kubectl("delete profilingsessions --all");
    bed.assert_node_is_whole();
}

fn a_viewer_reads_no_session_and_a_copy_needs_the_right_to_read_its_original(bed: &Bed) {
    bed.kubectl("create rolebinding viewer --clusterrole view --user viewer");
    bed.kubectl("create role pods --verb create --resource pods");
    bed.kubectl("create rolebinding pods --role pods --user blind");
    bed.kubectl("create rolebinding sessions --clusterrole gpuprof-user --user blind");
    wait_until("the roles hold", 30, || {
        bed.try_kubectl("get pods --as viewer")?;
        bed.draft("plain")
            .try_start(&["--as=blind", "--dry-run=server"])
            .map(drop)
    })
    .unwrap();
    let refusal = bed
        .try_kubectl("get profilingsessions --as viewer")
        .unwrap_err();
    assert!(format!("{refusal:#}").contains("forbidden"));
    for kind in ["Pod", "Deployment", "StatefulSet", "Job"] {
        let refusal = bed
            .draft("copy")
            .copy_of(kind, "any")
            .refusal(&["--as=blind"]);
        assert!(
            refusal.contains("you may not get that workload"),
            "{refusal}"
        );
    }

    // The right to enter one pod is the right to attach to that one, and to no other.
    bed.kubectl("create role enter --verb create --resource pods/exec --resource-name own");
    bed.kubectl("create rolebinding enter --role enter --user blind");
    let attach = |to| {
        bed.draft("attach")
            .attach(to)
            .try_start(&["--as=blind", "--dry-run=server"])
    };
    wait_until("the role holds", 30, || attach(json!({"pod": "own"}))).unwrap();
    for to in [
        json!({"pod": "other"}),
        json!({"selector": {"matchLabels": {"a": "b"}}}),
    ] {
        let refusal = format!("{:#}", attach(to).err().unwrap());
        assert!(
            refusal.contains("you may not create pods/exec"),
            "{refusal}"
        );
    }
}

fn a_user_who_may_not_create_pods_may_not_create_sessions(bed: &Bed) {
    bed.kubectl("create rolebinding tenant --clusterrole gpuprof-user --user tenant");
    wait_until("the policy refuses", 30, || {
        let refusal = bed.draft("sneaky").refusal(&["--as=tenant"]);
        anyhow::ensure!(refusal.contains("you may not create pods"), "{refusal}");
        Ok(())
    })
    .unwrap();
}

fn an_agent_may_write_only_its_own_nodes_named_fields(bed: &Bed) {
    let dir = tempfile::tempdir().unwrap();
    let config = dir.path().join("config");
    let mut kubeconfig = bed
        .cluster
        .kubectl(&["config", "view", "--raw", "-o", "json"])
        .json()
        .unwrap();
    kubeconfig["users"][0]["user"]["as"] = json!("system:serviceaccount:gpuprof:gpuprof-agent");
    kubeconfig["users"][0]["user"]["as-user-extra"] =
        json!({"authentication.kubernetes.io/node-name": ["node1"]});
    std::fs::write(&config, kubeconfig.to_string()).unwrap();
    let as_agent = |line: &str| {
        let words: Vec<&str> = line.split(' ').chain(["--dry-run=server"]).collect();
        bed.cluster
            .kubectl(&words)
            .env("KUBECONFIG", &config)
            .text()
            .map_err(|error| format!("{error:#}"))
    };
    as_agent("label node node1 gpuprof.dev/readiness=Unknown --overwrite").unwrap();
    let hold = include_str!("../../../../crds/tests/format-1/hold.json");
    let event = json!({
        "apiVersion": "events.k8s.io/v1", "kind": "Event", "metadata": {"name": "e", "namespace": "default"},
        "regarding": {"kind": "Node", "name": "gpu-7"}, "eventTime": "2026-01-01T00:00:00.000000Z", "type": "Normal",
        "reportingController": "gpuprof-agent", "reportingInstance": "i", "action": "Hold", "reason": "HoldEnded",
    });
    for object in [hold, &event.to_string()] {
        let file = dir.path().join("object.json");
        let create_for = |node| {
            std::fs::write(&file, object.replace("gpu-7", node)).unwrap();
            as_agent(&format!("create -f {}", file.display()))
        };
        create_for("node1").unwrap();
        let refusal = create_for("node2").unwrap_err();
        assert!(refusal.contains("only its own node"), "{refusal}");
    }
    for (line, words) in [
        (
            "label node node2 gpuprof.dev/readiness=Unknown --overwrite",
            "only its own node",
        ),
        (
            "label node node1 gpuprof.dev/profiling-",
            "may not change that label",
        ),
        (
            "annotate node node1 other=value",
            "only labels and its undo records",
        ),
        (
            r#"patch node node1 -p {"spec":{"unschedulable":true}}"#,
            "only labels and its undo records",
        ),
        (
            r#"patch profilingnode node1 --type merge -p {"spec":{"stale":true}}"#,
            "forbidden",
        ),
    ] {
        let refusal = as_agent(line).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn users_and_agents_have_only_their_own_rights() {
    let bed = Bed::new();
    a_viewer_reads_no_session_and_a_copy_needs_the_right_to_read_its_original(&bed);
    a_user_who_may_not_create_pods_may_not_create_sessions(&bed);
    an_agent_may_write_only_its_own_nodes_named_fields(&bed);
    history::a_session_names_only_its_own_creator_and_can_still_be_restored(&bed);
    an_agent_serves_files_only_to_the_operators_token_for_its_own_node(&bed);
}
