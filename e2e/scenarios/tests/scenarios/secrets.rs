//! What the real Nsight Systems would give away: the pod's Secrets, and a port.

use gpuprof_testbed::wait_until;
use serde_json::json;

use crate::bed::Bed;

const CANARY: &str = "Zq81xWv0Kp";

#[test]
fn a_timeline_holds_no_secret_and_its_daemon_is_out_of_reach() {
    let bed = Bed::new();
    bed.cluster.load_nsight_systems("node1").unwrap();
    bed.kubectl(&format!(
        "create secret generic token --from-literal=HF_TOKEN=hf_{CANARY} --from-literal=PIN=Jx7"
    ));
    // The script's variable is one that neither the pod's spec nor nsys's own environment has.
    let script = r#"nc -ll -p 8000 -e true & KEY=$(cat /token/HF_TOKEN) RANGE="pin $PIN my$DB 600" workload"#;
    bed.kubectl("create secret generic db --from-literal=name=qwv");
    let by_key =
        json!({"name": "DB", "valueFrom": {"secretKeyRef": {"name": "db", "key": "name"}}});
    let session = bed
        .draft("secret")
        .spec("nsys", json!({}))
        .container("env", json!([{"name": "RUN_SECONDS", "value": "600"}, by_key]))
        .container("command", json!(["sh", "-c", script]))
        .container("envFrom", json!([{"secretRef": {"name": "token"}}]))
        .container(
            "volumeMounts",
            json!([{"name": "token", "mountPath": "/token"}]),
        )
        .pod(
            "volumes",
            json!([{"name": "token", "secret": {"secretName": "token", "items": [{"key": "HF_TOKEN", "path": "HF_TOKEN"}]}}]),
        )
        .start();
    let status = session.wait("profiles", |status| status["phase"] == "Profiling");
    let pod = status["pod"]["name"].as_str().unwrap();
    wait_until("its kernel has run", 60, || {
        let log = bed.cluster.log(&bed.namespace, pod)?;
        anyhow::ensure!(log.contains("ready"), "{log}");
        Ok(())
    })
    .unwrap();

    let (node, pod) = (bed.node1(), bed.get(&format!("pod/{pod}")));
    let in_pod = "nsenter -n -t $(pgrep -f '[n]sys --start-agent')";
    let listeners = node.sh(&format!("{in_pod} ss -Hltnp | grep nsys")).unwrap();
    let address = listeners.split_whitespace().nth(3).unwrap();
    let port = address.rsplit_once(':').unwrap().1;
    let reaches = |from: &str, host: &str, port: &str| {
        let connect = format!("{from} bash -c ': </dev/tcp/{host}/{port}'");
        node.sh(&connect).is_ok()
    };
    let ip = pod["status"]["podIP"].as_str().unwrap();
    assert!(reaches("", ip, "8000") && reaches(in_pod, "127.0.0.1", port));
    assert!(!reaches("", ip, port), "{listeners}");

    session.patch(&json!({"cancel": true})).unwrap();
    let status = session.finished();
    assert_eq!(status["summary"]["launches"], 1, "{status}");
    let report = session.file("report.nsys-rep");
    let export = gpuprof_testbed::export_timeline(&report, "2025.3").unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    assert!(export.contains("HF_TOKEN=\"*"), "the variable was recorded");
    assert!(export.contains("pin *** ***** 600") && !export.contains("pin Jx7"));
    for (name, text) in [
        ("export", export),
        ("report", text(&report)),
        ("summary", text(&session.file("summary.json"))),
        ("log", session.log()),
        ("status", status.to_string()),
    ] {
        assert!(!text.contains(CANARY), "{name}");
    }
}
