//! What `report` and `diff` say of a job's members, from real nsys reports. The kernels' times are simulated.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use gpuprof_nsight::{Fold, MemberSummary};
use gpuprof_session::wire::Request;
use gpuprof_testbed::build::{self, Profile};
use gpuprof_testbed::standby::ArmedPod;
use gpuprof_testbed::{Host, Machine, Run};
use serde_json::{Value, from_slice, json};

const RELEASE: &str = "2025.3";
/// The microseconds of a step's `gemm` and of its collective. A rank that is early waits in the latter.
const EARLY: &str = "BLOCKS=10000 90000";
const LATE: &str = "BLOCKS=99000 1000";

/// The log, the report and the summary of four steps in an armed pod.
fn capture(host: &Host, pod: &ArmedPod, times: &str) -> Result<Vec<Vec<u8>>> {
    let steps = [
        "NAMES=gemm ncclAllReduce",
        "KERNELS=8",
        "GAP_SECONDS=0.1",
        "RUN_SECONDS=600",
        times,
    ];
    let script = ["sh", "-c", "echo waiting; read line; exec workload"];
    let mut rank = pod.start(host, &steps, true, &script)?;
    rank.await_line("waiting")?;
    let (mut gate, _) = pod.attach("job", 3600, false)?;
    gate.record()?;
    drop(rank.0.stdin.take());
    rank.await_line("ready")?;
    let stage = gate.ask(&Request::Stop)?;
    let (_, files) = gate.finish(stage)?.unwrap();
    rank.signal(None, "KILL")?;
    rank.0.wait()?;
    Ok(files)
}

/// A session's download, with the summary that the operator would make. Ranks go against the pods' names.
fn download(folder: &Path, members: &[Vec<Vec<u8>>]) -> Result<()> {
    fs::create_dir(folder)?;
    let mut fold = Fold::of_pods();
    for ((rank, pod), files) in (0..).zip(["z", "y", "x"]).zip(members) {
        fs::write(folder.join(format!("{pod}.report.nsys-rep")), &files[1])?;
        let member = MemberSummary {
            pod: pod.into(),
            rank: Some(rank),
            node: Some(format!("node-{pod}")),
            ..MemberSummary::default()
        };
        fold.add(member, Some(from_slice(&files[2])?));
    }
    Ok(fs::write(
        folder.join("summary.json"),
        serde_json::to_vec(&fold.finish())?,
    )?)
}

#[test]
fn a_slow_rank_is_named_and_all_members_are_drawn_on_one_clock() -> Result<()> {
    let host = Host::start(&Machine::two_l20s())?;
    let pod = ArmedPod::new(&Profile::Dev.program("gpuprof-runner")?, Some(RELEASE))?;
    // One after the other, which only a common clock can show.
    let members = [EARLY, EARLY, LATE].map(|times| capture(&host, &pod, times).unwrap());
    let dir = tempfile::tempdir()?;
    download(&dir.path().join("even"), &members[..2])?;
    download(&dir.path().join("slow"), &members)?;
    let (cli, nsys) = (build::cli()?, gpuprof_tools::nsight_root(RELEASE)?);
    let gpuprof = |line: &str| {
        let mut command = Command::new(&cli);
        command
            .current_dir(&dir)
            .args(line.split(' '))
            .arg("--nsys")
            .arg(&nsys);
        command
    };

    let text = gpuprof("report slow/").text()?;
    assert!(
        text.contains("\nWaiting for rank 2 (x, GPU 0).\n"),
        "{text}"
    );
    let straggler = |line| anyhow::Ok(gpuprof(line).json()?["timeline"]["straggler"].take());
    assert_eq!(straggler("report slow/ -o json")?["member"], "x");
    assert_eq!(straggler("report even/ -o json")?, Value::Null);

    let change = gpuprof("diff even/ slow/ -o json").json()?;
    let timeline = &change["timeline"];
    assert_ne!(timeline["before"]["bound"], "Straggler");
    assert_eq!(
        [
            &timeline["after"]["bound"],
            &timeline["gpus"][1]["name"],
            &change["truncated"]
        ],
        [
            &json!("Straggler"),
            &json!("rank 1 (y, GPU 0)"),
            &json!(true)
        ]
    );

    let trace = gpuprof("report slow/ -o perfetto").json()?;
    let events = || trace["traceEvents"].as_array().unwrap().iter();
    let titles = events().filter_map(|it| it["args"]["name"].as_str());
    assert_eq!(
        Vec::from_iter(titles.filter(|it| it.contains("GPU"))),
        [
            "rank 0 (z, GPU 0), group",
            "rank 1 (y, GPU 0), group",
            "rank 2 (x, GPU 0), group"
        ]
    );
    let starts = events()
        .filter(|it| it["cat"] == "kernel")
        .map(|it| it["ts"].as_f64());
    let starts = Vec::from_iter(starts);
    assert!(starts.len() == 24 && starts.is_sorted(), "{starts:?}");

    // A member that fails can leave a damaged report.
    fs::write(
        dir.path().join("even/z.report.nsys-rep"),
        &members[0][1][..1000],
    )?;
    let page = gpuprof("report even/ --html -").text()?;
    let (_, lanes) = page.split_once(r#"id="events""#).unwrap();
    assert!(lanes.contains("&quot;rank 1 (y, GPU 0)&quot;") && page.contains("node-z"));
    Ok(())
}
