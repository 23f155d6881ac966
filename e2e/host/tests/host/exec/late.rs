//! Collectors are paused only from ncu's first launch to profile until it has no more.

use std::process::Child;

use anyhow::{Result, ensure};
use gpuprof_testbed::HostCollector::Engine;
use gpuprof_testbed::wait_until;

use super::{Bench, ONE_PASS, SETTINGS};

/// The workload launches two kernels in each of two steps, and ends when it is told to.
const IN_STEPS: &str = "KERNELS=4 LAUNCH_ON=/run RUN_UNTIL=/run/launch-none";
const STEPS: [&str; 2] = [
    "touch /run/launch-2 /run/launch-1",
    "touch /run/launch-4 /run/launch-3",
];

impl Bench {
    /// Starts a line that logs to /run/log, and returns once its workload is loading.
    fn loading(&self, line: &str) -> Result<Child> {
        self.sh("rm -f /run/launch-* /run/log")?;
        let line = format!("{SETTINGS} {IN_STEPS} {} >/run/log 2>&1", self.expand(line));
        let child = self.host.command("sh").args(["-c", &line]).spawn()?;
        self.logged("running on", 1).map(|_| child)
    }

    fn logged(&self, words: &str, times: usize) -> Result<String> {
        wait_until(words, 90, || {
            let log = self.sh("cat /run/log")?;
            ensure!(log.matches(words).count() >= times, "{log}");
            Ok(log)
        })
    }

    /// Lets the workload go on, and waits until monitoring is back from the pause for that step.
    fn step(&self, number: usize) -> Result<String> {
        self.sh(STEPS[number - 1])?;
        let log = self.logged("collects again", number)?;
        ensure!(self.host.driver.is_collecting(Engine)?, "{log}");
        ensure!(self.sh("pgrep -x workload").is_ok(), "it has ended: {log}");
        Ok(log)
    }

    fn exit_code(&self, mut exec: Child) -> Result<Option<i32>> {
        self.sh(&format!("{}; touch /run/launch-none", STEPS.join(";")))?;
        Ok(exec.wait()?.code())
    }
}

#[test]
fn in_every_release_monitoring_runs_before_between_and_after_the_launches_of_one_pass() -> Result<()>
{
    let bench = Bench::new()?;
    let _engine = bench.start(Engine, &[])?;
    for release in ["2024.3", "2025.1", "2025.3", "2026.1"] {
        let ncu = gpuprof_tools::ncu(release)?.display().to_string();
        let held = bench.host.driver.held()?;
        // The program moves its temporary directory, where ncu would take a lock that is not ours.
        let line = format!("OWN_TMPDIR=1 exec --idle 1 {ncu} {ONE_PASS} -s1 -c2 workload");
        let exec = bench.loading(&line)?;
        assert_eq!(bench.host.driver.held()?, held, "{release}");
        bench.step(1)?;
        let log = bench.step(2)?;
        assert_eq!(log.matches("Connected to process").count(), 1, "{log}");
        assert_eq!(bench.exit_code(exec)?, Some(0), "{release}");
        bench.logged("==PROF== Profiling", 2)?;
        bench.logged("Report: /run/report.ncu-rep", 1)?;
    }
    bench.assert_whole(&[Engine])
}

/// With a short idle limit, a slow launch could end the pause before ncu has reported it.
#[test]
fn the_launch_count_ends_a_pause_without_waiting_for_the_idle_limit() -> Result<()> {
    let bench = Bench::new()?;
    let _engine = bench.start(Engine, &[])?;
    let exec = bench.loading(&format!("exec --idle 200 ncu {ONE_PASS} -s1 -c1 workload"))?;
    let log = bench.step(1)?;
    assert!(log.contains("the launch count is reached"), "{log}");
    assert_eq!(bench.exit_code(exec)?, Some(0));
    bench.assert_whole(&[Engine])
}

#[test]
fn a_script_with_a_temporary_directory_of_its_own_is_followed_and_a_stranger_is_let_by()
-> Result<()> {
    let bench = Bench::new()?;
    let _engine = bench.start(Engine, &[])?;
    let script = "#!/bin/sh\nmkdir /run/own\nTMPDIR=/run/own LD_PRELOAD=libm.so.6 ncu -c2 -f -o /run/report \"$@\"\nexit 7";
    bench.sh(&format!(
        "echo '{script}' >/run/bin/mine; chmod +x /run/bin/mine"
    ))?;
    let held = bench.host.driver.held()?;
    let exec = bench.loading("OWN_TMPDIR=1 exec --idle 1 mine workload")?;
    // The stranger meets the collector, as it would without us.
    let stranger = format!("ncu {ONE_PASS} workload");
    let (code, output) = bench.run(&stranger)?;
    assert!(code == 9 && output.contains("unavailable"), "{output}");
    assert_eq!(bench.host.driver.held()?, held);
    bench.step(1)?;
    assert_eq!(bench.exit_code(exec)?, Some(7));
    assert_eq!(bench.profiled()?, ["fill", "scale"]);
    bench.assert_whole(&[Engine])
}

#[test]
fn every_replay_mode_waits_for_the_counters() -> Result<()> {
    let bench = Bench::new()?;
    let _engine = bench.start(Engine, &[])?;
    for mode in ["application", "range", "app-range"] {
        let line = format!("PROFILER_API=1 exec ncu {ONE_PASS} --replay-mode={mode} workload");
        let output = bench.expect(&line, 0, "Report: /run/report.ncu-rep")?;
        let (loading, _) = output.split_once("pausing").unwrap_or_default();
        assert!(loading.contains("running on"), "{output}");
    }
    bench.assert_whole(&[Engine])
}

#[test]
fn nothing_is_paused_for_a_filter_that_matches_nothing_or_for_a_killed_exec() -> Result<()> {
    let bench = Bench::new()?;
    let _engine = bench.start(Engine, &[])?;
    let held = bench.host.driver.held()?;
    // With a second process, ncu can leave a kernel out of its list if the program ends right after it.
    let line = format!("RUN_SECONDS=2 exec ncu {ONE_PASS} -k absent workload");
    let output = bench.expect(&line, 0, "0 launches matched")?;
    assert!(output.contains("fill"), "{output}");

    // It is stopped, so the program comes to the lock and stays there.
    let mut exec = bench.loading("exec NCU")?;
    bench.sh("kill -STOP $(pgrep -x gpuprof); touch /run/launch-1")?;
    wait_until("the program waits", 60, || {
        bench.sh("grep -- \"->.* $(pgrep -x workload) \" /proc/locks")
    })?;
    bench.sh("kill -KILL $(pgrep -x gpuprof)")?;
    exec.wait()?;
    bench.assert_whole(&[Engine])?;
    assert_eq!(bench.host.driver.held()?, held);
    Ok(())
}

#[test]
fn an_ncu_that_gets_past_the_lock_runs_again_if_its_input_can_be_read_again() -> Result<()> {
    let bench = Bench::new()?;
    let _engine = bench.start(Engine, &[])?;
    bench.sh("echo typed >/run/input")?;
    let program = "sh -c 'cat; rm -rf $TMPDIR/nvidia $TMPDIR/nsight-compute-lock; workload'";
    for release in ["2024.3", "2026.1"] {
        let ncu = gpuprof_tools::ncu(release)?.display().to_string();
        let line = format!("exec {ncu} {ONE_PASS} {program} </run/input");
        let output = bench.expect(&line, 0, "once more, with the pause first")?;
        assert_eq!(output.matches("typed").count(), 2, "{output}");
    }
    let line = format!("echo typed | exec ncu {ONE_PASS} {program}");
    let (code, output) = bench.run(&line)?;
    assert!(code != 0 && output.contains("--pause-first"), "{output}");
    assert!(!output.contains("pausing"), "{output}");
    bench.assert_whole(&[Engine])
}

#[test]
fn the_longest_pause_counts_no_loading_and_ends_only_a_program_that_needs_more() -> Result<()> {
    let bench = Bench::new()?;
    let _engine = bench.start(Engine, &[])?;
    // That leaves 30 s to capture, in which a busy machine must finish the first two launches.
    let exec = bench.loading("LOAD_SECONDS=31 exec --max-pause 40 --idle 600 NCU")?;
    assert!(bench.step(1)?.contains("--max-pause is used up"));
    bench.sh(STEPS[1])?;
    bench.logged("Raise --max-pause", 1)?;
    assert_eq!(bench.exit_code(exec)?, Some(124));
    assert_eq!(bench.profiled()?, ["fill", "scale"]);
    bench.assert_whole(&[Engine])
}

/// It sleeps through the two minutes that a replay is given.
#[test]
#[ignore = "slow"]
fn a_replay_that_makes_no_progress_is_ended_with_its_cause() -> Result<()> {
    let bench = Bench::new()?;
    let _engine = bench.start(Engine, &[])?;
    // A lone process keeps the counters after its first launch, however long the test takes to go on.
    let line = format!("exec ncu --target-processes=application-only {ONE_PASS} workload");
    let mut exec = bench.loading(&line)?;
    bench.sh("touch /run/launch-1")?;
    bench.logged("100%", 1)?;
    let driver = &bench.host.driver;
    let working = driver.machine()?;
    driver.set_machine(&working.clone().with_gpus(|gpu| gpu.hung = true))?;
    bench.sh("touch /run/launch-2")?;
    bench.sh("for _ in $(seq 300); do grep -q 'no progress' /run/log && break; sleep 1; done")?;
    bench.logged("no progress for 120 s", 1)?;
    bench.logged("Profiling \"scale\"", 1)?;
    driver.set_machine(&working)?;
    assert_eq!(exec.wait()?.code(), Some(124));
    assert_eq!(bench.profiled()?, ["fill"]);
    bench.assert_whole(&[Engine])
}
