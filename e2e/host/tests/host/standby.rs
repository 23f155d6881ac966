//! The inside of an armed pod, with the real nsys of each release.

use std::fs;
use std::io::Write;
use std::process::Command;

use anyhow::{Result, ensure};
use gpuprof_diagnosis::{Code, Finding, GpuProcess};
use gpuprof_session::arming::{self, Arming, Choices};
use gpuprof_session::json::{items, name};
use gpuprof_session::secrets::SecretVariables;
use gpuprof_session::wire::{Request, Stage, Window};
use gpuprof_testbed::build::{self, Profile};
use gpuprof_testbed::standby::{ArmedPod, Container};
use gpuprof_testbed::{Host, Machine, MemoryCgroup, Run, wait_until};
use serde_json::{Value, json};

const SECRETS: [&str; 2] = ["hf_Zq81xWv0Kp", "pw.Lc5Ne3Gd6H"];
const ENDLESS: [&str; 2] = ["KERNELS=1000000000", "GAP_SECONDS=0.002"];

fn pod(release: Option<&str>) -> Result<(Host, ArmedPod)> {
    let host = Host::start(&Machine::two_l20s())?;
    Ok((
        host,
        ArmedPod::new(&Profile::Dev.program("gpuprof-runner")?, release)?,
    ))
}

fn serve(host: &Host, pod: &ArmedPod) -> Result<Container> {
    let (token, key) = (
        format!("TOKEN={}", SECRETS[0]),
        format!("--key={}", SECRETS[1]),
    );
    let variables = [ENDLESS[0], ENDLESS[1], &token, "TMPDIR=/nowhere"];
    let mut server = pod.start(host, &variables, true, &["workload", &key])?;
    server.await_line("running on")?;
    Ok(server)
}

fn refusal(pod: &ArmedPod, session: &str, server: &Container) -> Result<Finding> {
    Ok(pod
        .capture(session, server)?
        .map(|(launches, _)| launches)
        .unwrap_err())
}

/// The files in the pod's volume, and the KiB that they take on the disk.
fn disk(pod: &ArmedPod) -> Result<(Vec<String>, u64)> {
    let mut find = Command::new("find");
    let files = find
        .arg(pod.path())
        .args(["-type", "f", "-printf", "%k %P\n"])
        .text()?;
    let sizes = files
        .lines()
        .flat_map(|line| line.split(' ').next()?.parse::<u64>().ok());
    Ok((files.lines().map(Into::into).collect(), sizes.sum()))
}

fn await_disk(pod: &ArmedPod, (names, kib): &(Vec<String>, u64)) -> Result<()> {
    wait_until("the volume is as it was", 60, || {
        let now = disk(pod)?;
        ensure!(
            now.0.len() <= names.len() && now.1 <= *kib,
            "{now:#?} after {names:#?}"
        );
        Ok(())
    })
}

fn await_no_capture(pod: &ArmedPod) -> Result<()> {
    wait_until("the capture's files are gone", 60, || {
        ensure!(
            !pod.path().join("standby/capture").exists(),
            "they are there"
        );
        Ok(())
    })
}

fn is_captured_again_and_again_and_outlives_all_else(release: &str) -> Result<()> {
    let (host, pod) = pod(Some(release))?;
    let server = serve(&host, &pod)?;
    let listeners = host.command("ss").arg("-Hltn").text()?;
    let is_private = |line: &str| line.contains(" 127.0.0.1:");
    assert!(
        listeners.lines().count() == 1 && is_private(&listeners),
        "{listeners}"
    );

    let (launches, files) = pod.capture("first", &server)?.unwrap();
    assert!(launches > 0 && files.len() == 3);
    // LZ4 leaves text that it has not met before as it is, so a secret shows even in a block.
    for secret in SECRETS.map(|it| &it.as_bytes()[3..11]) {
        assert!(!files.concat().windows(secret.len()).any(|it| it == secret));
    }
    await_no_capture(&pod)?;
    let idle = disk(&pod)?;

    // Our helper dies while nsys records. The next one stops that.
    let (mut gate, _) = pod.attach("second", 3600, false)?;
    assert!(matches!(gate.record()?, Stage::Profiling { .. }));
    assert!(server.signal(Some("serve-standby"), "KILL")?);
    assert!(gate.listen().is_err());
    for victim in [" launch --", "nsys-tee"] {
        assert!(server.signal(Some(victim), "KILL")?, "{victim}");
        server.await_launches(20)?;
    }
    assert!(pod.capture("third", &server)?.unwrap().0 > 0);
    await_disk(&pod, &idle)?;

    let (mut gate, _) = pod.attach("fourth", 3600, false)?;
    assert!(matches!(gate.record()?, Stage::Profiling { .. }));
    assert!(server.signal(Some("--start-agent"), "KILL")?);
    server.await_launches(200)?;
    let stage = gate.ask(&Request::Stop)?;
    for cause in [
        gate.finish(stage)?.unwrap_err(),
        refusal(&pod, "fifth", &server)?,
    ] {
        assert_eq!(cause.code, Code::NOT_ARMED, "{cause:?}");
    }
    await_no_capture(&pod)?;
    let abandoned = disk(&pod)?;
    server.await_launches(200)?;
    await_disk(&pod, &abandoned)?;

    for victim in [
        "nsys-launcher",
        "hold-place",
        " standby --",
        "serve-standby",
    ] {
        server.signal(Some(victim), "KILL")?;
        server.await_launches(20)?;
    }
    assert_eq!(server.processes().len(), 1, "{:?}", server.processes());
    server.signal(None, "TERM")?;
    let output = server.0.wait_with_output()?;
    assert_eq!(
        (output.status.code(), output.stdout, output.stderr),
        (Some(143), vec![], vec![])
    );
    Ok(())
}

#[test]
fn a_program_under_nsys_2024_3_is_captured_and_outlives_all_else() -> Result<()> {
    is_captured_again_and_again_and_outlives_all_else("2024.3")
}

#[test]
fn a_program_under_nsys_2025_1_is_captured_and_outlives_all_else() -> Result<()> {
    is_captured_again_and_again_and_outlives_all_else("2025.1")
}

#[test]
fn a_program_under_nsys_2025_3_is_captured_and_outlives_all_else() -> Result<()> {
    is_captured_again_and_again_and_outlives_all_else("2025.3")
}

#[test]
fn a_program_under_nsys_2026_1_is_captured_and_outlives_all_else() -> Result<()> {
    is_captured_again_and_again_and_outlives_all_else("2026.1")
}

/// CUPTI has three buffers on the GPU, and each capture's end takes one. A later capture must reuse them.
#[test]
fn a_program_that_launches_seldom_outlives_capture_after_capture() -> Result<()> {
    let (host, pod) = pod(Some("2025.3"))?;
    let mut server = pod.start(&host, &[ENDLESS[0], "GAP_SECONDS=0.1"], true, &["workload"])?;
    server.await_line("running on")?;
    for number in 1..=6 {
        let (launches, _) = pod.capture_of(20, &number.to_string(), &server)?.unwrap();
        assert!(launches > 0, "capture {number}");
    }
    server.await_launches(5)
}

#[test]
fn the_kernels_of_a_graph_show_only_if_the_pod_was_armed_for_that() -> Result<()> {
    let host = Host::start(&Machine::two_l20s().with_gpus(|gpu| gpu.compute_capability = (9, 0)))?;
    let pod = ArmedPod::new(&Profile::Dev.program("gpuprof-runner")?, None)?;
    for (graph_kernels, names) in [(false, &["fill"][..]), (true, &["fill", "scale", "shift"])] {
        let template = json!({"spec": {"containers": [{"name": "main", "command": ["workload"]}]}});
        let how = Arming {
            container: "main",
            choices: Choices {
                graph_kernels,
                ..Choices::default()
            },
            ..Arming::default()
        };
        let armed = arming::arm(&template, &how).unwrap();
        let variables = items(&armed["spec"]["initContainers"][1]["env"]);
        let mut stage = Command::new(pod.path().join("runner"));
        stage.envs(variables.map(|it| (name(it), it["value"].as_str().unwrap())));
        stage.env("PATH", host.nsys()?.parent().unwrap());
        stage
            .arg("--dir")
            .arg(pod.path())
            .arg("stage-standby")
            .text()?;

        let variables = [&ENDLESS[..], &["GRAPH=1"]].concat();
        let mut server = pod.start(&host, &variables, true, &["workload"])?;
        server.await_line("running on")?;
        let (_, files) = pod.capture("any", &server)?.unwrap();
        let summary = files
            .iter()
            .find_map(|it| serde_json::from_slice::<Value>(it).ok());
        let summary = summary.unwrap();
        let mut found = Vec::from_iter(items(&summary["kernels"]).map(name));
        found.sort();
        assert_eq!(found, names);
        server.await_launches(20)?;
        server.signal(None, "TERM")?;
        server.0.wait()?;
    }
    Ok(())
}

#[test]
fn an_agent_that_returns_as_the_window_ends_hears_each_stage_once() -> Result<()> {
    let (host, pod) = pod(Some("2025.1"))?;
    let server = serve(&host, &pod)?;
    let (mut gate, _) = pod.attach("any", 3600, false)?;
    gate.record()?;
    server.await_launches(500)?;
    gate.send(&Request::Stop)?;
    let mut gate = pod.connect()?;
    await_report(&pod)?;
    let (session, seconds, gpu_metrics) = ("any".into(), 3600, false);
    let stage = gate.ask(&Request::Attach(Window {
        session,
        seconds,
        gpu_metrics,
    }))?;
    assert!(matches!(stage, Stage::Ended { .. }), "{stage:?}");
    let stage = gate.ask(&Request::Pack)?;
    assert!(matches!(stage, Stage::Packed { .. }), "{stage:?}");
    Ok(())
}

fn await_report(pod: &ArmedPod) -> Result<()> {
    wait_until("nsys has written its report", 120, || {
        let log = fs::read_to_string(pod.path().join("standby/command.log"))?;
        ensure!(log.contains("Generated:"), "{log}");
        Ok(())
    })
}

#[test]
fn workers_that_come_and_go_leave_nothing_on_the_disk() -> Result<()> {
    let (host, pod) = pod(Some("2025.3"))?;
    let script = "workload; echo waiting; read line; workload; workload; echo done; exec sleep 600";
    let mut server = pod.start(&host, &["RUN_SECONDS=0"], true, &["sh", "-c", script])?;
    server.await_line("waiting")?;
    let idle = disk(&pod)?;
    drop(server.0.stdin.take());
    server.await_line("done")?;
    await_disk(&pod, &idle)
}

#[test]
fn a_capture_is_given_up_before_the_container_runs_out_of_memory() -> Result<()> {
    let cgroup = MemoryCgroup::new()?;
    let (host, mut pod) = pod(Some("2025.3"))?;
    pod.user = 0;
    let script = format!(
        "{} && exec /mnt/runner --dir /mnt standby -- workload",
        cgroup.entry()
    );
    let mut server = pod.start(&host, &ENDLESS, false, &["sh", "-c", &script])?;
    server.await_line("running on")?;

    cgroup.leave_mib(200)?;
    assert_eq!(refusal(&pod, "first", &server)?.code, Code::OUT_OF_MEMORY);
    cgroup.leave_mib(4000)?;
    let (mut gate, _) = pod.attach("second", 3600, false)?;
    gate.record()?;
    server.await_launches(500)?;
    let stage = gate.ask(&Request::Stop)?;
    await_report(&pod)?;
    cgroup.leave_mib(80)?;
    assert_eq!(gate.finish(stage)?.unwrap_err().code, Code::OUT_OF_MEMORY);
    cgroup.leave_mib(4000)?;
    assert!(pod.capture("third", &server)?.unwrap().0 > 0);
    Ok(())
}

#[test]
fn a_short_secret_that_came_after_arming_or_with_a_restart_is_erased_from_a_range() -> Result<()> {
    let (host, pod) = pod(Some("2026.1"))?;
    let mut variables = [&ENDLESS[..], &["PLAIN=Ab3", "PIN=Jx7", "DB_PIN=qwv"]].concat();
    let mut first = pod.start(&host, &variables, true, &["workload"])?;
    first.await_line("running on")?;
    pod.attach("first", 1, false)?;
    first.signal(None, "TERM")?;
    first.0.wait()?;

    variables.push("GAINED=Zk9");
    let script = r#"echo waiting; read line; RANGE="$PLAIN $PIN my$DB_PIN $GAINED" exec workload"#;
    let mut second = pod.start(&host, &variables, true, &["sh", "-c", script])?;
    second.await_line("waiting")?;
    let (mut gate, _) = pod.attach("second", 3600, false)?;
    gate.record_without(SecretVariables {
        names: vec!["PIN".into()],
        prefixes: vec!["DB_".into()],
    })?;
    drop(second.0.stdin.take());
    second.await_line("running on")?;
    second.await_launches(20)?;
    let stage = gate.ask(&Request::Stop)?;
    let files = gate.finish(stage)?.unwrap().1;
    let report = files.iter().find(|it| it.starts_with(b"NVIDIA")).unwrap();
    let export = gpuprof_testbed::export_timeline(report, "2026.1")?;
    assert!(export.contains("Ab3 *** ***** ***") && !export.contains("Ab3 Jx7"));
    Ok(())
}

#[test]
fn cuda_starts_after_any_of_nsys_has_died() -> Result<()> {
    ["2024.3", "2025.1", "2025.3", "2026.1"]
        .into_iter()
        .try_for_each(starts_late)
}

fn starts_late(release: &str) -> Result<()> {
    let (host, pod) = pod(Some(release))?;
    // Each start is a restart of the container, in the volume that the last one left.
    for victim in ["--start-agent", "nsys-launcher", "hold-place"] {
        let script = "echo waiting; read line; exec workload";
        let mut late = pod.start(
            &host,
            &["RUN_SECONDS=0", "EXIT_CODE=7"],
            true,
            &["sh", "-c", script],
        )?;
        late.await_line("waiting")?;
        assert!(late.signal(Some(victim), "KILL")?, "{victim}");
        drop(late.0.stdin.take());
        assert_eq!(
            late.0.wait_with_output()?.status.code(),
            Some(7),
            "{release}: {victim}"
        );
    }
    Ok(())
}

#[test]
fn a_program_sees_no_difference_but_nsys_s_variables() -> Result<()> {
    let (host, pod) = pod(Some("2025.3"))?;
    let script = r#"echo $$ $PWD; umask; ls /proc/$$/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status
        echo "$LD_PRELOAD,$HOME,$TMPDIR"; env | grep -vE '^(NSYS|QUADD|CUDA_INJ|NVTX_INJ|CUPTI|TRACE)' | sort
        echo error >&2; read line; echo "$line"
        exec perl -e '$| = 1; $SIG{HUP} = sub { exit 7 }; print wait, "\nready\n"; sleep 600'"#;
    let [plain, armed] = [false, true].map(|is_armed| {
        let mut shell = pod.start(
            &host,
            &["LD_PRELOAD=libm.so.6"],
            is_armed,
            &["sh", "-c", script],
        )?;
        writeln!(shell.0.stdin.as_ref().unwrap(), "input")?;
        let lines = shell.await_line("ready")?;
        assert_eq!(shell.processes().len() > 1, is_armed);
        shell.signal(None, "HUP")?;
        anyhow::Ok((lines, shell.0.wait_with_output()?))
    });
    let (plain, armed) = (plain?, armed?);
    assert_eq!((&*plain.0[0], plain.1.status.code()), ("1 /mnt", Some(7)));
    assert_eq!(armed, plain);

    let missing = pod
        .start(&host, &[], true, &["nothing"])?
        .0
        .wait_with_output()?;
    assert_eq!(missing.status.code(), Some(127));
    Ok(())
}

#[test]
fn the_program_runs_with_no_nsys_or_an_unfit_one_and_a_capture_says_why() -> Result<()> {
    let (host, pod) = pod(None)?;
    let nsys = pod
        .path()
        .join(GpuProcess::STANDBY_FOLDER)
        .join("target-linux-x64/nsys");
    let check = |why: &str| {
        let server = serve(&host, &pod)?;
        let cause = refusal(&pod, "any", &server)?;
        assert!(
            cause.code == Code::TOOL_NOT_FOUND && cause.evidence.contains(why),
            "{cause:?}"
        );
        server.await_launches(20)?;
        server.signal(None, "TERM")?;
        anyhow::Ok(server.0.wait_with_output()?.stderr)
    };
    assert_eq!(check("is no Nsight Systems")?, b"");

    fs::create_dir(nsys.parent().unwrap())?;
    Command::new("cp").arg("/bin/false").arg(&nsys).text()?;
    check("does not work here")?;

    let hangs = "int pause(void); int main(void) { pause(); }";
    Command::new("cc")
        .args(["-xc", "-", "-o"])
        .arg(&nsys)
        .text_with(hangs)?;
    check("had not started after 20 s")?;

    let mut stage = Command::new(pod.path().join("runner"));
    stage
        .env_clear()
        .arg("--dir")
        .arg(pod.path())
        .arg("stage-standby")
        .text()?;
    check("in the tool's image")?;
    Ok(())
}

#[test]
fn gpu_metrics_have_the_counters_only_for_the_window_and_standby_puts_off_no_test() -> Result<()> {
    let (host, mut pod) = pod(Some("2025.3"))?;
    pod.user = 0;
    let server = serve(&host, &pod)?;
    let holds = || anyhow::Ok(!host.driver.held()?.is_empty());

    let (mut gate, _) = pod.attach("first", 3600, true)?;
    assert!(!holds()? && matches!(gate.record()?, Stage::Profiling { .. }) && holds()?);
    server.await_launches(50)?;
    // The agent restarts.
    let (mut gate, stage) = pod.attach("first", 3600, true)?;
    assert!(matches!(stage, Stage::Profiling { .. }));
    let stage = gate.ask(&Request::Stop)?;
    assert!(matches!(stage, Stage::Ended { .. }) && !holds()?);
    gate.finish(stage)?.unwrap();

    let tests = host.driver.ledger()?.len();
    host.command(build::cli()?)
        .args(["doctor", "--prove"])
        .output()?;
    assert!(
        host.driver.ledger()?.len() > tests,
        "the counters were not tested"
    );

    let exporter = host.spawn("dcgm-exporter", &[])?;
    let (mut gate, _) = pod.attach("busy", 1, true)?;
    let stage = gate.record()?;
    assert_eq!(gate.finish(stage)?.unwrap_err().code, Code::COUNTERS_BUSY);
    exporter.stop()?;
    pod.capture("after", &server)?.unwrap();

    host.command("rm").arg("/dev/nvidia-uvm-tools").text()?;
    assert_eq!(
        refusal(&pod, "last", &server)?.code,
        Code::GPU_DEVICES_MISSING
    );
    server.await_launches(20)
}
