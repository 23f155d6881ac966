//! `report` and `diff` on the traces of a made-up job, with no Nsight.
#![cfg(test)]

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

/// Three ranks take ten steps, and rank 1 computes for `slow` µs where the others take 1000.
/// Each rank's clock starts a second after the one before.
fn job(slow: u64) -> TempDir {
    let dir = tempdir().unwrap();
    for rank in 0..3 {
        let own = if rank == 1 { slow } else { 1000 };
        let events = (0..10).flat_map(|step| {
            let start = (3 - rank) * 1_000_000 + step * (slow + 110);
            let event = |cat, name, ts: u64, dur: u64| json!({"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": 7, "ts": ts, "dur": dur});
            [
                event("user_annotation", "step \x1b[2J", start - 5, slow + 110),
                event("cuda_runtime", "cudaLaunchKernel", start - 5, 4),
                event("kernel", "gemm", start, own),
                // It starts a little early, so the two do not nest.
                event("kernel", "ncclAllReduce", start + own - 1, slow + 101 - own),
            ]
        });
        let trace = json!({
            "baseTimeNanoseconds": (1_700_000_000 + rank) * 1_000_000_000,
            "distributedInfo": {"rank": rank},
            "traceEvents": Vec::from_iter(events),
        });
        fs::write(dir.path().join(format!("r{rank}.json")), trace.to_string()).unwrap();
    }
    fs::write(dir.path().join("train.log"), "loss 0.1").unwrap();
    dir
}

fn gpuprof(dir: &TempDir, line: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpuprof"));
    let output = command
        .current_dir(dir)
        .args(line.split(' '))
        .output()
        .unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

fn json_of(dir: &TempDir, line: &str) -> Value {
    serde_json::from_str(&gpuprof(dir, line).unwrap()).unwrap()
}

#[test]
fn a_folder_or_its_files_name_the_slow_rank_and_a_stored_summary_says_the_same() {
    let dir = job(1600);
    let text = gpuprof(&dir, "report ./").unwrap();
    assert!(
        text.contains("\nWaiting for rank 1 (r1.json, GPU 0).\n") && !text.contains('\x1b'),
        "{text}"
    );
    let summary = json_of(&dir, "report ./ -o json");
    assert_eq!(summary["timeline"]["windowNs"], 17_090_000);
    assert_eq!(
        summary["timeline"]["gpus"][0]["exposedCommunicationNs"],
        7_000_000
    );
    let gemm = &summary["kernels"][0];
    let pooled = ["launches", "durationNs", "stddevNs"].map(|field| gemm[field].as_f64().unwrap());
    assert_eq!(pooled, [30.0, 36e6, 287_678.0]);

    let files = json_of(&dir, "report r0.json r1.json r2.json -o json");
    assert_eq!(files["items"].as_array().unwrap().len(), 3);
    assert_eq!(files["timeline"], summary["timeline"]);
    assert_eq!(
        json_of(&dir, "report r0.json r0.json -o json").get("timeline"),
        None
    );
    assert_eq!(
        json_of(&job(1000), "report ./ -o json")["timeline"]["straggler"],
        Value::Null
    );

    fs::copy(dir.path().join("r0.json"), dir.path().join("again.json")).unwrap();
    assert!(
        gpuprof(&dir, "report ./")
            .unwrap_err()
            .contains("not of one job")
    );
    fs::remove_file(dir.path().join("again.json")).unwrap();

    fs::write(dir.path().join("summary.json"), summary.to_string()).unwrap();
    assert_eq!(gpuprof(&dir, "report summary.json").unwrap(), text);
    for (source, has_lanes) in [
        ("./", true),
        ("r0.json r1.json", true),
        ("summary.json", false),
    ] {
        let page = gpuprof(&dir, &format!("report {source} --html -")).unwrap();
        assert!(page.contains("Waiting for rank 1"));
        assert_eq!(page.contains(r#"id="lanes""#), has_lanes, "{source}");
    }
    assert!(
        gpuprof(&dir, "report summary.json -o perfetto")
            .unwrap_err()
            .contains("no timeline's events")
    );
}

#[test]
fn perfetto_gets_every_event_on_one_clock_and_none_that_cross_on_a_track() {
    let dir = job(1600);
    for sources in ["./", "r0.json r1.json r2.json"] {
        let trace = json_of(&dir, &format!("report {sources} -o perfetto"));
        let all = || trace["traceEvents"].as_array().unwrap().iter();
        assert_eq!(all().filter(|it| it["ph"] == "X").count(), 120);
        let named = |name| Vec::from_iter(all().filter(|it| it["name"] == name));
        let (kernels, collectives) = (named("gemm"), named("ncclAllReduce"));
        assert!([0, 10, 20].iter().all(|first| kernels[*first]["ts"] == 5.0));
        assert!(
            kernels[0]["pid"] != kernels[10]["pid"] && kernels[0]["tid"] != collectives[0]["tid"]
        );
        assert_eq!(
            named("process_name")[2]["args"]["name"],
            "rank 1 (r1.json, GPU 0), group"
        );
    }
}

#[test]
fn diff_shows_what_a_slow_rank_costs_the_others() {
    let (even, slow) = (job(1000), job(1600));
    let line = format!("diff ./ {}", slow.path().display());
    let timeline = &json_of(&even, &format!("{line} -o json"))["timeline"];
    assert_eq!(
        timeline["gpus"][0]["exposedCommunicationNs"],
        json!({"before": 1e6, "after": 7e6, "changePercent": 600.0})
    );
    assert_eq!(
        [&timeline["before"]["bound"], &timeline["after"]["bound"]],
        ["Kernels", "Straggler"]
    );
    let text = gpuprof(&even, &line).unwrap();
    let window = text
        .lines()
        .find(|line| line.starts_with("window"))
        .unwrap();
    assert_eq!(
        Vec::from_iter(window.split_whitespace()),
        ["window", "11.1ms", "17.1ms", "+54.1%"]
    );
}
