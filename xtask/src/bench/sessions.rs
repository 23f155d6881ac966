//! What a session costs: time without monitoring, and time until the program starts.
//!
//! The simulated driver's ledger says when a collector had the counters, and the simulated profiler
//! and program print when they start and end.

use std::thread::sleep;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use gpuprof_testbed::images::{BUSYBOX, NSIGHT, WORKLOAD};
use gpuprof_testbed::{Action, Cluster, GPUPROF_API, HostCollector, Run, wait_until};
use serde_json::{Value, json};

use super::{Figure, in_turns, median};

const PODS: &str = "/api/v1/namespaces/default/pods";
const EXPORTER: &str = "dcgm-exporter";
/// An agent leaves a young collector alone for 5 s.
const SETTLED: Duration = Duration::from_secs(6);
/// Long enough for the exporter's old pod to go. Until then its DaemonSet starts no other.
const RUN_SECONDS: &str = "2";
const ROUNDS: usize = 7;

pub(super) fn blind(cluster: &Cluster) -> Result<Vec<Figure>> {
    eprintln!("Timing the gaps in monitoring");
    let node = cluster.node("node1");
    let slow = json!([{"name": "slow", "image": BUSYBOX, "command": ["sleep", "20"]}]);
    let by_session = || {
        gap(cluster, EXPORTER, || {
            profiled_for(&session(cluster, &slow)?.log)
        })
    };
    let restart = || {
        gap(cluster, EXPORTER, || {
            set_exporter_label(cluster, false)?;
            soon("the exporter lets go", || {
                Ok(node.driver.held()?.is_empty())
            })?;
            set_exporter_label(cluster, true).map(|()| 0.0)
        })
    };
    let (ours, floor) = in_turns(ROUNDS, by_session, restart)?;
    let by_hand = |_| gap(cluster, EXPORTER, || runbook(cluster, &slow));
    let runbook = median((0..3).map(by_hand).collect::<Result<_>>()?);

    node.set_exporter_pod(false)?;
    let engine = HostCollector::Engine;
    node.start_collector(engine, "")?;
    let in_place = |_| {
        gap(cluster, engine.process(), || {
            profiled_for(&session(cluster, &json!([]))?.log)
        })
    };
    let gaps: Vec<f64> = (0..ROUNDS).map(in_place).collect::<Result<_>>()?;
    node.remove_unit(engine.unit())?;
    Ok(vec![
        Figure::ratio("blind_vs_floor", ours, floor),
        Figure::ratio("blind_vs_runbook", ours, runbook),
        Figure::new(
            "dcgm_blind_ms",
            median(gaps.clone()),
            format!("the median of {gaps:?}"),
        ),
    ])
}

pub(super) fn start(cluster: &Cluster) -> Result<Vec<Figure>> {
    eprintln!("Timing starts");
    cluster.node("node1").set_exporter_pod(false)?;
    let mut plain = session(cluster, &json!([]))?.pod;
    let ncu = "/.gpuprof/tool/target/linux-desktop-glibc_2_11_3-x64/ncu";
    plain["containers"][0]["command"] = json!([ncu, "--export", "/tmp/report", "workload"]);
    plain["nodeName"].take();
    let timed = |run: &dyn Fn() -> Result<String>| {
        sleep(Duration::from_secs(2));
        let applied = UNIX_EPOCH.elapsed()?.as_secs_f64() * 1000.0;
        Ok(stamp(&run()?, "program-starts")? - applied)
    };
    let (ours, pod) = in_turns(
        ROUNDS,
        || timed(&|| Ok(session(cluster, &json!([]))?.log)),
        || timed(&|| run_pod(cluster, &plain, || Ok(()))),
    )?;
    Ok(vec![Figure::ratio("start_vs_pod", ours, pod)])
}

/// How long the collector goes without the counters, less the milliseconds that `work` returns.
fn gap(cluster: &Cluster, collector: &str, work: impl FnOnce() -> Result<f64>) -> Result<f64> {
    sleep(SETTLED);
    let driver = cluster.node("node1").driver;
    let known = driver.ledger()?.len();
    let profiled = work()?;
    wait_until(&format!("{collector} is back"), 90, || {
        let mut entries = driver.ledger_after(known)?;
        entries.retain(|entry| entry.process == collector);
        let count = |action: Action| entries.iter().filter(|it| it.action == action).count();
        ensure!(count(Action::Take) == count(Action::Release), "{entries:?}");
        let (first, last) = entries
            .first()
            .zip(entries.last())
            .context("it never let go")?;
        Ok((last.unix_millis - first.unix_millis) as f64 - profiled)
    })
}

/// Returns how long the profiler ran.
fn runbook(cluster: &Cluster, init_containers: &Value) -> Result<f64> {
    set_exporter_label(cluster, false)?;
    soon("the exporter's pod is gone", || {
        Ok(cluster.node("node1").exporter_pods()?.is_empty())
    })?;
    let mut spec = pod_spec(init_containers);
    let main = &mut spec["containers"][0];
    (main["image"], main["command"]) = (
        json!(NSIGHT),
        json!(["ncu", "--export", "/tmp/report", "workload"]),
    );
    main["securityContext"] = json!({"capabilities": {"add": ["SYS_ADMIN"]}});
    profiled_for(&run_pod(cluster, &spec, || {
        set_exporter_label(cluster, true)
    })?)
}

fn pod_spec(init_containers: &Value) -> Value {
    json!({
        "restartPolicy": "Never",
        "nodeSelector": {"kubernetes.io/hostname": "node1"},
        "initContainers": init_containers,
        "containers": [{
            "name": "main", "image": WORKLOAD, "command": ["workload"],
            "env": [{"name": "GPU_SIM_STAMPS", "value": "1"}, {"name": "RUN_SECONDS", "value": RUN_SECONDS}],
            "resources": {"limits": {"nvidia.com/gpu": "1"}},
        }],
    })
}

/// Returns its log.
fn run_pod(cluster: &Cluster, spec: &Value, at_end: impl FnOnce() -> Result<()>) -> Result<String> {
    cluster.call(
        "POST",
        PODS,
        &json!({"metadata": {"name": "plain"}, "spec": spec}),
    )?;
    soon("the pod ends", || {
        let status = &cluster.read(&format!("{PODS}/plain"))?["status"];
        ensure!(status["phase"] != "Failed", "{status}");
        Ok(status["containerStatuses"][0]["state"]["terminated"].is_object())
    })?;
    at_end()?;
    let log = cluster.kubectl(&["logs", "plain", "-cmain"]).text()?;
    cluster.kubectl(&["delete", "pod", "plain"]).text()?;
    Ok(log)
}

struct Finished {
    /// The spec of its pod.
    pod: Value,
    log: String,
}

fn session(cluster: &Cluster, init_containers: &Value) -> Result<Finished> {
    let sessions = format!("{GPUPROF_API}/namespaces/default/profilingsessions");
    let manifest = json!({
        "apiVersion": "gpuprof.dev/v1alpha1", "kind": "ProfilingSession", "metadata": {"name": "timed"},
        "spec": {"template": {"spec": pod_spec(init_containers)}},
    });
    cluster.call("POST", &sessions, &manifest)?;
    let mut pod = Value::Null;
    soon("the session succeeds", || {
        let status = &cluster.session("default", "timed")?["status"];
        if let Some(name) = status["pod"]["name"].as_str().filter(|_| pod.is_null()) {
            pod = cluster.read(&format!("{PODS}/{name}"))?["spec"].take();
        }
        ensure!(status["phase"] != "Failed", "{status}");
        Ok(status["phase"] == "Succeeded")
    })?;
    let log = cluster.gpuprof(&["logs", "timed", "-ndefault"])?.text()?;
    cluster.call("DELETE", &format!("{sessions}/timed"), &Value::Null)?;
    soon("its pod is gone", || Ok(cluster.list(PODS)?.len() == 1))?;
    Ok(Finished { pod, log })
}

fn set_exporter_label(cluster: &Cluster, on: bool) -> Result<()> {
    let patch =
        json!({"metadata": {"labels": {"nvidia.com/gpu.deploy.dcgm-exporter": on.to_string()}}});
    cluster
        .call("PATCH", "/api/v1/nodes/node1", &patch)
        .map(drop)
}

/// Polls often enough to stand for a script with no delay of its own.
fn soon(what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    for _ in 0..3000 {
        if done()? {
            return Ok(());
        }
        sleep(Duration::from_millis(50));
    }
    anyhow::bail!("timed out waiting until {what}")
}

fn profiled_for(log: &str) -> Result<f64> {
    Ok(stamp(log, "profiler-ends")? - stamp(log, "profiler-starts")?)
}

fn stamp(log: &str, event: &str) -> Result<f64> {
    let time = log
        .lines()
        .find_map(|line| line.strip_prefix("stamp ")?.strip_prefix(event));
    Ok(time
        .with_context(|| format!("no {event} in {log}"))?
        .trim()
        .parse()?)
}
