//! What the agent costs its node and the API server.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use gpuprof_testbed::build::{self, Profile};
use gpuprof_testbed::{Cluster, Gpu, Node, Run, wait_until};
use serde_json::{Value, json};

use super::{Figure, in_turns, mebibytes};

const IDLE: Duration = Duration::from_secs(120);
const PROCESSES: usize = 5000;
/// Beyond the three standard ones.
const FILES_EACH: usize = 13;
pub const FREQUENT_PROBES: &str = "--set=agent.probeIntervalSeconds=2";
/// Thirty of those probes.
const STEADY: Duration = Duration::from_secs(60);

pub(super) fn audit_flags(cluster: &Cluster) -> String {
    let policy = build::root().join("xtask/src/bench/audit.yaml");
    let log = cluster.folder().join("cp/log/audit.log");
    format!(
        "--audit-policy-file={} --audit-log-path={}",
        policy.display(),
        log.display()
    )
}

pub(super) fn idle_writes(cluster: &Cluster) -> Result<Vec<Figure>> {
    eprintln!("Watching an idle cluster");
    wait_until("node1's counters are tested", 120, || {
        let status = &cluster.node("node1").profiling_node()?["status"];
        ensure!(status["gpus"][0]["counters"]["hwpm"] == "Held", "{status}");
        Ok(())
    })?;
    sleep(Duration::from_secs(10));
    let log = || fs::read_to_string(cluster.folder().join("cp/log/audit.log"));
    let before = log()?;
    ensure!(
        before.contains("profilingnodes"),
        "the audit log lacks the agents' first writes"
    );
    sleep(IDLE);
    let mut resources = Vec::new();
    for line in log()?[before.len()..].lines() {
        resources.push(serde_json::from_str::<Value>(line)?["objectRef"]["resource"].take());
    }
    let (renewals, writes): (Vec<Value>, Vec<Value>) =
        resources.into_iter().partition(|it| it == "leases");
    let parts = format!(
        "not counting {} renewals of the leader's Lease",
        renewals.len()
    );
    Ok(vec![Figure::new("idle_writes", writes.len() as f64, parts)])
}

/// node2 gets eight GPUs and its processes, and keeps them.
pub(super) fn crowded(cluster: &Cluster) -> Result<Vec<Figure>> {
    eprintln!("Starting {PROCESSES} processes on a node with 8 GPUs");
    let node = cluster.node("node2");
    node.set_exporter_pod(false)?;
    let mut machine = Cluster::demo_machine("node2");
    machine.gpus = (0..8).map(|index| Gpu::l20(2, index)).collect();
    node.driver.set_machine(&machine)?;
    node.start_exporter_unit()?;
    let enable = ["label", "node", "node2", "gpuprof.dev/profiling=enabled"];
    cluster.kubectl(&enable).text()?;
    let crowd = format!(
        "for f in $(seq {FILES_EACH}); do exec {{fd}}>/tmp/file$f; done; \
         for _ in $(seq {PROCESSES}); do sleep 3600 & done </dev/null >/dev/null 2>&1"
    );
    node.command(&["bash", "-ec", &crowd]).text()?;
    Ok(vec![memory(cluster, &node)?, scan(&node)?])
}

fn scan(node: &Node) -> Result<Figure> {
    node.install(&Profile::Release.program("gpuprof")?)?;
    let timed = |line: &str, wanted: &str| {
        let script = format!("s=$EPOCHREALTIME; {line} 2>&1; echo; echo $s $EPOCHREALTIME");
        let output = node.command(&["bash", "-c", &script]).text()?;
        ensure!(output.contains(wanted), "{line} printed {output}");
        let mut times = output.split_whitespace().rev().map(str::parse::<f64>);
        let mut next = || times.next().transpose().map(Option::unwrap_or_default);
        Ok((next()? - next()?) * 1000.0)
    };
    // The agent's own probes would share the cores.
    node.signal("STOP", "gpuprof-agent")?;
    let doctor = || timed("gpuprof doctor", "dcgm-exporter");
    let times = in_turns(9, doctor, || {
        timed("fuser /dev/nvidia[0-7] /dev/nvidiactl", "/dev/nvidia7")
    });
    node.signal("CONT", "gpuprof-agent")?;
    times.map(|(ours, fuser)| Figure::ratio("scan_vs_fuser", ours, fuser))
}

fn memory(cluster: &Cluster, node: &Node) -> Result<Figure> {
    let agents = |file: &str| node.sh(&format!("cat /proc/$(pgrep -ox gpuprof-agent)/{file}"));
    let steady = || {
        sleep(STEADY);
        let status = &node.profiling_node()?["status"];
        ensure!(status["gpus"][7]["state"] == "Pausable", "{status}");
        mebibytes(&agents("status")?, "VmRSS")
    };
    let plain = steady()?;

    let (folder, library) = (tempfile::tempdir()?, "many_cpus.so");
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-fPIC", "-o"])
        .arg(folder.path().join(library));
    compile
        .arg(build::root().join("xtask/src/bench/many_cpus.c"))
        .text()?;
    for name in Cluster::NODES {
        cluster.node(name).install(&folder.path().join(library))?;
    }
    // glibc counts CPUs out of a preloaded library's reach, and allows eight arenas for each.
    let variables = json!([
        {"name": "LD_PRELOAD", "value": format!("/host/opt/bin/{library}")},
        {"name": "MALLOC_ARENA_MAX", "value": (8 * 192).to_string()},
    ]);
    let variables = format!("--set-json=agent.extraEnv={variables}");
    cluster.install_chart(&[&variables, FREQUENT_PROBES])?;
    let large = steady()?;
    ensure!(
        agents("maps")?.contains(library),
        "the agent has not loaded {library}"
    );
    let parts = format!("{plain:.1} MiB, and {large:.1} MiB with 192 CPUs reported");
    Ok(Figure::new("agent_rss_mib", plain.max(large), parts))
}
