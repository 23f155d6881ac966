//! The real runner captures a server's load, under the real ncu and nsys. The test stands in for the agent.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use gpuprof_nsight::Summary;
use gpuprof_session::wire::{
    FileKind, Order, Outcome, Request, SOCKET, Stage, Status, decode, encode,
};
use gpuprof_testbed::{Host, Machine, Run, build, side_by_side, wait_until};
use serde_json::{Value, json};

const SECRET: &str = "hf_8c1d2f7e4b9a0356";
const MOUNTED_SECRET: &str = "sk-Zq81xWv0Kp";
/// As the kubelet mounts a Secret.
const MOUNT: &str = "mkdir /run/key; mount -t tmpfs key /run/key; cd /run/key; mkdir ..1; ln -s ..1 ..data; ln -s ..data/key .; echo $0 >key";
/// Start scripts that leave a daemon. The second leaves the server behind too.
const BESIDE_A_DAEMON: &str = r#"(setsid sleep 987 &); exec "$@""#;
const AS_A_DAEMON: &str = r#"(setsid sleep 987 &); setsid "$@" &"#;
const BENCH: &str = "vllm bench serve --model=/run/llm --num-prompts=2";
/// Of [`BENCH`] on two GPUs. Its first request tunes.
const INFERENCE: [(&str, u64); 3] = [("fill", 2), ("scale", 3), ("shift", 1)];

struct Captured {
    outcome: Outcome,
    summary: Summary,
}

impl Captured {
    fn launches(&self) -> Vec<(&str, u64)> {
        let kernels = self.summary.kernels.iter();
        let mut launches: Vec<_> = kernels.map(|it| (&*it.name, it.launches)).collect();
        launches.sort();
        launches
    }
}

/// The server has a forked and a spawned worker, on a GPU each, and each moves its temporary directory. A
/// collector has the counters until the runner asks for them, which it must not do while the server loads.
///
/// Nothing outlives the run, and no file has a secret, though the server puts them in its ranges' names.
fn capture(release: &str, profiler: Value, script: &str, load: &str) -> Result<Captured> {
    let (host, folder) = (Host::start(&Machine::two_l20s())?, tempfile::tempdir()?);
    let mut exporter = Some(host.spawn("dcgm-exporter", &[])?);
    let (vllm, file) = (host.program("vllm")?, |name| folder.path().join(name));
    let mount = ["-ec", MOUNT, MOUNTED_SECRET];
    host.command("sh").args(mount).text()?;
    let load = load.replace("vllm", &vllm.to_string_lossy());
    let plan = json!({
        "profiler": profiler,
        "capture": {"start": "Load"},
        "toolPath": gpuprof_tools::nsight_root(release)?,
        "appendArgs": ["--tensor-parallel-size=2", "--key-file=/run/key/key"],
        "load": {"command": ["sh", "-c", load, SECRET], "waitFor": {"port": 8000, "path": "/health"}},
    });
    let mut runner = host.command(build::Profile::Dev.program("gpuprof-runner")?);
    runner.arg("--dir").arg(folder.path()).env("TOKEN", SECRET);
    runner.env("OWN_TMPDIR", "1");
    runner.args(["run", "--plan", &plan.to_string(), "--"]);
    runner.args(["sh", "-c", script, "sh"]);
    // Its start script clears ncu's lock away, and sets `LD_PRELOAD` afresh, as for an allocator.
    if profiler["ncu"].is_object() {
        let script = r#"rm -r $TMPDIR/nvidia $TMPDIR/*-lock; LD_PRELOAD=libm.so.6 exec "$@""#;
        runner.args(["sh", "-c", script, "sh"]);
    }
    runner.arg(&vllm).args(["serve", "/run/llm"]);
    let mut runner = runner.stdout(Stdio::null()).spawn()?;

    let mut gate = wait_until("the runner listens", 60, || {
        Ok(UnixStream::connect(file(SOCKET))?)
    })?;
    let log = || fs::read_to_string(file(FileKind::Log.file_name())).unwrap_or_default();
    let open = || Request::Open { seconds: 300 };
    let mut lines = BufReader::new(gate.try_clone()?).lines();
    let outcome = loop {
        let line = lines.next().context("the runner has gone")?? + "\n";
        let request = match decode::<Status>(line.as_bytes())?.stage {
            Stage::Waiting => Request::Prepare {
                prefix: Vec::new(),
                image: None,
                gpus: Vec::new(),
                secrets: Default::default(),
            },
            Stage::Ready {
                order: Order::PauseLate,
                ..
            } => Request::Begin { seconds: 300 },
            Stage::Parked { wanted: true, .. } => {
                ensure!(log().contains("loaded the weights"), "{}", log());
                exporter.take().map(|it| it.stop()).transpose()?;
                open()
            }
            Stage::Parked { .. } | Stage::Profiling { .. } => continue,
            Stage::Ended { .. } => Request::Pack,
            Stage::Packed { outcome, .. } => break outcome,
            other => bail!("{release}: {other:?}\n{}", log()),
        };
        gate.write_all(&encode(&request)?)?;
    };
    gate.write_all(&encode(&Request::Dismiss)?)?;
    runner.wait()?;
    let summary = fs::read(file(FileKind::Summary.file_name()));
    let summary: Summary = serde_json::from_slice(&summary.with_context(log)?)?;
    ensure!(summary.failure.is_none(), "{outcome:?}\n{}", log());
    let left = "pgrep -af '^sleep 987|vllm [sr]' || :";
    let left = host.command("sh").args(["-c", left]).text()?;
    ensure!(left.is_empty(), "{release} left {left}");
    let text = |kind: FileKind| fs::read(file(kind.file_name())).unwrap_or_default();
    let all = String::from_utf8_lossy(&FileKind::ALL.map(text).concat()).into_owned();
    let erased = "*".repeat(MOUNTED_SECRET.len()) + " " + &"*".repeat(SECRET.len());
    ensure!(all.contains(&format!("request {erased}")), "{release}");
    for secret in [SECRET, MOUNTED_SECRET] {
        ensure!(!all.contains(&secret[3..11]), "{release} kept {secret}");
    }
    Ok(Captured { outcome, summary })
}

#[test]
fn every_ncu_counts_its_launches_from_the_load() -> Result<()> {
    let ncu =
        json!({"ncu": {"metrics": ["gpu__time_duration.sum"], "launchSkip": 2, "launchCount": 3}});
    let cases = [
        ("2024.3", BESIDE_A_DAEMON),
        ("2025.1", AS_A_DAEMON),
        ("2025.3", BESIDE_A_DAEMON),
        ("2026.1", AS_A_DAEMON),
    ];
    side_by_side(&cases, |(release, script)| {
        let captured = capture(release, ncu.clone(), script, BENCH)?;
        assert_eq!(
            captured.launches(),
            [("fill", 2), ("scale", 1)],
            "{release}"
        );
        Ok(())
    })
    .map(drop)
}

#[test]
fn nsys_records_the_load_alone() -> Result<()> {
    let endless = format!("{BENCH}; sleep 600");
    // The first benchmark comes before the delay is over, and the second once `nsys start` has ended.
    let starting = r#"! ls $TMPDIR/*.qdstrm || grep -qs "(nsys) [^Z] $PPID " /proc/[0-9]*/stat"#;
    let late = format!("{BENCH}; while {starting}; do sleep 0.1; done; sleep 2; {BENCH}");
    let cases = [
        (
            "2024.3",
            json!({"durationSeconds": 8}),
            BESIDE_A_DAEMON,
            &endless,
            &INFERENCE[..],
        ),
        (
            "2026.1",
            json!({"delaySeconds": 8, "gpuMetrics": true}),
            AS_A_DAEMON,
            &late,
            &[("fill", 3), ("scale", 3)],
        ),
    ];
    side_by_side(&cases, |(release, nsys, script, load, launches)| {
        let captured = capture(release, json!({"nsys": nsys}), script, load)?;
        assert_eq!(captured.launches(), *launches, "{release}");
        let was_cut = nsys["durationSeconds"].is_number();
        assert_eq!(captured.summary.truncated, Some(was_cut), "{release}");
        assert_eq!(captured.outcome.load.is_none(), was_cut, "{release}");
        Ok(())
    })
    .map(drop)
}
