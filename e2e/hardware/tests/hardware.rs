//! The three commands, on the simulated driver. Nothing here confirms anything.
#![cfg(test)]

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

use anyhow::ensure;
use gpuprof_hardware::archive::{Archive, Writer};
use gpuprof_hardware::assumption::Assumption::{self, *};
use gpuprof_hardware::record::Source;
use gpuprof_hardware::{checks, review};
use gpuprof_testbed::build::{self, Profile};
use gpuprof_testbed::{Host, Machine, Run, side_by_side, wait_until};
use serde_json::Value;
use tempfile::TempDir;

const MANUAL: &str = include_str!("../../../docs/hardware.md");

static PACK: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpuprof-hardware");
    let mut pack = xtask();
    pack.args(["--profile=dev", "--output"]).arg(&folder);
    pack.text().unwrap();
    folder
});

fn xtask() -> Command {
    let mut command = match std::env::var_os(build::ALREADY_BUILT) {
        Some(_) => Command::new(Profile::Dev.program("xtask").unwrap()),
        None => {
            let mut cargo = build::cargo();
            cargo.arg("xtask");
            cargo
        }
    };
    command.arg("hardware");
    command
}

struct Visit {
    host: Host,
    folder: TempDir,
    gpu: Option<String>,
}

impl Visit {
    fn to(machine: &Machine) -> Self {
        Self {
            host: review::host(machine).unwrap(),
            folder: tempfile::tempdir().unwrap(),
            gpu: machine.gpus.first().map(|gpu| gpu.uuid.clone()),
        }
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("visit.tar.gz")
    }

    /// It prints its PID first.
    fn command(&self, flags: &[&str]) -> Command {
        let mut command = self.host.command("sh");
        command.args(["-c", r#"echo $$; exec "$@""#, "sh"]);
        command.arg(PACK.join("gpuprof-hardware")).args(flags);
        command.args(self.gpu.iter().flat_map(|uuid| ["--gpu", uuid]));
        command.arg("--ncu").arg(self.host.ncu().unwrap());
        command.arg("--output").arg(self.path());
        command
    }

    fn run(&self, flags: &[&str]) -> (Output, Archive) {
        let output = self.command(flags).output().unwrap();
        println!("{}", String::from_utf8_lossy(&output.stdout));
        let archive = Archive::read(&self.path());
        let archive = archive.unwrap_or_else(|error| panic!("{error:#}: {output:?}"));
        (output, archive)
    }

    /// Returns its exit code, what it printed, and what it made of the manual.
    fn review(&self) -> (Option<i32>, String, String) {
        let manual = self.folder.path().join("hardware.md");
        fs::write(&manual, MANUAL).unwrap();
        let mut review = xtask();
        review
            .arg("review")
            .arg(self.path())
            .arg("--manual")
            .arg(&manual);
        let output = review.stderr(Stdio::inherit()).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        (
            output.status.code(),
            printed,
            fs::read_to_string(manual).unwrap(),
        )
    }
}

fn with_result(archive: &Archive, holds: Option<bool>) -> Vec<Assumption> {
    let all = archive.visit.conclusions().into_values();
    all.filter(|it| it.holds == holds)
        .map(|it| it.assumption)
        // How that comes out depends on this machine's timing.
        .filter(|name| holds.is_none() || *name != ProbeIsQuick)
        .collect()
}

fn lines(archive: &Archive, file: &str) -> Vec<Value> {
    let text = std::str::from_utf8(&archive.files[file]).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
#[ignore = "slow"]
fn on_the_simulator_every_check_runs_and_none_counts_as_hardware() {
    // Two free hosts share most checks, for speed. On a third, DCGM holds the counters.
    let names = checks::ALL.iter().map(|check| check.name);
    let names: Vec<_> = names
        .filter(|name| !["exec", "dcgm"].contains(name))
        .collect();
    let half = |first| Vec::from_iter(names.iter().copied().skip(first).step_by(2)).join(",");
    let visits = [half(0), half(1), "exec,gate,dcgm".into()];
    let visits = visits.map(|names| (Visit::to(&Machine::two_l20s()), names));
    let engine = visits[2].0.host.spawn("nv-hostengine", &[]).unwrap();
    side_by_side(&visits, |(visit, names)| {
        let (output, archive) = visit.run(&["--only", names]);
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains("This driver is simulated.") && !printed.contains("Confirmed"));
        assert_eq!(archive.visit.source, Source::Simulated);
        Ok(())
    })
    .unwrap();
    let holder = |visit: &Visit| visit.host.driver.held().unwrap().first().map(|it| it.pid);
    assert_eq!(
        visits.each_ref().map(|it| holder(&it.0)),
        [None, None, Some(engine.pid)]
    );

    let [mut archive, other, beside_dcgm] = visits
        .each_ref()
        .map(|it| Archive::read(&it.0.path()).unwrap());
    assert!(with_result(&beside_dcgm, None).contains(&LockGates));
    for other in [other, beside_dcgm] {
        archive.visit.checks.extend(other.visit.checks);
        archive.files.extend(other.files);
    }

    // No kernel runs there, and its holder query sees no profiler.
    assert_eq!(
        with_result(&archive, Some(false)),
        [RooflineMetrics, FlopCounts, HolderIsNamed]
    );
    let needs_more = [
        TensorCounts,
        GpmIsFree,
        CuptiTracingIsFree,
        DcgmWithGpmIsFree,
    ];
    assert_eq!(with_result(&archive, None), needs_more);
    for file in [
        "machine/proc-driver-nvidia.txt",
        "exec/exec.ncu-rep",
        "exec/exec-raw.csv",
        "exec/exec-details.csv",
        "exec/exec-summary.json",
        "holder-pma/kernel.log",
        "ncu-idle/timings.tsv",
        "ncu-idle/target-maps.txt",
        "ncu-busy/looks.jsonl",
        "speed/launches.log",
    ] {
        assert!(
            archive.files.get(file).is_some_and(|it| !it.is_empty()),
            "{file}"
        );
    }
    let probes = lines(&archive, "probe/trace.jsonl");
    assert!(
        probes
            .iter()
            .any(|it| it["program"] == "gpuprof-probe" && it["call"] == "control 0xb0cc0101")
    );
    let calls =
        ["exec", "full", "runner"].map(|check| lines(&archive, &format!("{check}/trace.jsonl")));
    assert!(
        calls
            .iter()
            .all(|calls| calls.iter().any(|it| it["call"] == "control 0xb0cc0105"))
    );
    assert!(
        !calls
            .iter()
            .flatten()
            .any(|it| it["call"] == "control 0x2080206f"),
        "a clock was set"
    );

    // So the manual calls "shown" just what this has shown.
    let visit = &visits[0].0;
    Writer::new(&visit.path()).save(&archive.visit).unwrap();
    let (_, printed, manual) = visit.review();
    assert!(
        printed.contains("confirms nothing") && !printed.contains("Confirmed"),
        "{printed}"
    );
    assert_eq!(manual, MANUAL);
}

#[test]
fn a_killed_run_leaves_an_archive_that_can_be_reviewed() {
    let visit = Visit::to(&Machine::two_l20s());
    let mut command = visit.command(&["--only", "machine,holder-smpc,ncu-idle"]);
    let mut run = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut printed = BufReader::new(run.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let pid = printed.next().unwrap();
    assert!(printed.any(|line| line.starts_with("holder-smpc")));
    let counters_are = |held| {
        wait_until("the counters change hands", 60, || {
            ensure!(
                visit.host.driver.held()?.is_empty() != held,
                "they have not"
            );
            Ok(())
        })
    };
    counters_are(true).unwrap();
    visit
        .host
        .command("sh")
        .args(["-c", &format!("kill -9 {pid}")])
        .text()
        .unwrap();
    run.wait().unwrap();
    counters_are(false).unwrap();
    let listed = Command::new("tar")
        .arg("-tzf")
        .arg(visit.path())
        .text()
        .unwrap();
    assert!(listed.contains("holder-smpc/trace.jsonl") && !listed.contains("ncu-idle"));

    // Doctored, as if a GPU had refused to tell its clock requests.
    let mut archive = Archive::read(&visit.path()).unwrap();
    archive.visit.source = Source::Hardware;
    let results = archive
        .visit
        .checks
        .iter_mut()
        .flat_map(|check| &mut check.results);
    results
        .filter(|it| it.assumption == ClockQuery)
        .for_each(|it| it.holds = Some(false));
    let refuse = |mut call: Value| {
        if call["call"] == "control 0x2080206e" {
            call["status"] = 0x1B.into();
        }
        format!("{call}\n")
    };
    let trace: String = lines(&archive, "machine/trace.jsonl")
        .into_iter()
        .map(refuse)
        .collect();
    archive
        .files
        .insert("machine/trace.jsonl".into(), trace.into());
    let mut writer = Writer::new(&visit.path());
    for (name, content) in &archive.files {
        assert!(writer.add(name, content).unwrap());
    }
    writer.save(&archive.visit).unwrap();

    let (code, printed, manual) = visit.review();
    let wrong: Vec<_> = printed
        .lines()
        .filter(|line| line.starts_with("- "))
        .collect();
    let expected = [
        "- ClockQuery held on the simulator, and not on the GPU",
        "- control 0x2080206e: the GPU gave status 0x1b, the simulator status 0x0 or status 0x56 (machine)",
    ];
    assert_eq!((code, wrong), (Some(1), expected.into()), "{printed}");
    let row = manual
        .lines()
        .find(|line| line.starts_with("| `ProcFiles`"));
    assert!(row.unwrap().ends_with("| Confirmed on a GPU |"));
    assert!(
        manual.contains("1 confirmed. **Refuted: `ClockQuery`.**"),
        "{manual}"
    );
    assert!(!manual.contains("has not run on a GPU"));
}

#[test]
fn a_gpu_that_hangs_cannot_keep_the_run_past_its_deadline() {
    let visit = Visit::to(&Machine::two_l20s().with_gpus(|gpu| gpu.hung = true));
    let (output, archive) = visit.run(&["--seconds", "1"]);
    let stopped = archive.visit.checks[0].stopped.as_ref().unwrap();
    assert!(stopped.starts_with("it did not end in"), "{stopped}");
    assert_eq!(
        (output.status.code(), archive.visit.checks.len()),
        (Some(2), 1)
    );
}

#[test]
fn with_no_gpu_nothing_is_testable() {
    let (output, archive) = Visit::to(&Machine::default()).run(&[]);
    assert_eq!(
        (output.status.code(), archive.visit.source),
        (Some(2), Source::NoDriver)
    );
    assert!(archive.files.contains_key("machine/system.txt"));
}

#[test]
fn among_several_gpus_none_is_reserved_until_one_is_chosen() {
    let visit = Visit {
        gpu: None,
        ..Visit::to(&Machine::two_l20s())
    };
    let (output, _) = visit.run(&[]);
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        said.contains("choose an idle GPU with --gpu: GPU-"),
        "{said}"
    );
    assert_eq!(output.status.code(), Some(2));
    assert_eq!(visit.host.driver.ledger().unwrap(), []);
}
