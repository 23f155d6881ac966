//! The page in a real browser.

use std::fs;
use std::process::Command;

use gpuprof_nsight::{Summary, is_communication};
use gpuprof_results::page;
use gpuprof_results::recording::Recording;
use gpuprof_timeline::trace::{Builder, Event, Kind, Stream};
use serde_json::{Value, json};

use crate::made_up::{measured, run, summary, timed};

const MARKUP: &str = r#"</title></script><img src=x onerror="window.ran=1">`|&amp;"#;

/// What `visit.js` sees.
fn visit(page: &str) -> Value {
    visit_with(page, include_str!("visit.js"))
}

fn visit_with(page: &str, script: &str) -> Value {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("page.html");
    fs::write(&file, format!("{page}<script>{script}</script>")).unwrap();
    let output = Command::new(gpuprof_tools::system("chromium").unwrap())
        .args(["--headless", "--disable-gpu", "--disable-quic"])
        .args(["--no-first-run", "--disable-background-networking"])
        .args(["--disable-component-update", "--disable-sync"])
        .args(["--window-size=1280,900", "--dump-dom"])
        .args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        )
        .arg(format!("--user-data-dir={}/profile", dir.path().display()))
        .arg(file)
        .output()
        .unwrap();
    let dom = String::from_utf8_lossy(&output.stdout);
    let seen = dom.split(['⟦', '⟧']).nth(1);
    let seen = seen.unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    let text = seen.replace("&lt;", "<").replace("&gt;", ">");
    serde_json::from_str(&text.replace("&amp;", "&")).unwrap()
}

#[test]
fn two_hundred_kernels_can_be_read_sorted_filtered_and_copied_and_names_stay_text() {
    let mut kernels: Vec<_> = (1..=200)
        .map(|rank| {
            let name = format!("void kernel_{rank}<{}int>(int)", "Tile, ".repeat(rank));
            measured(&name, 1e7 / rank as f64, 1.03f64.powi(rank as i32))
        })
        .collect();
    kernels[0] = measured(MARKUP, 1e7, 1.0);
    let mut summary = summary(kernels);
    summary.environment.image = Some(MARKUP.into());
    let seen = visit(&page::of_run(&run(MARKUP, &[], summary), &[]));
    let markdown = seen["markdown"].as_str().unwrap();
    assert!(
        markdown.starts_with("| # | Name | Launches | Time |")
            && markdown.contains("\n| 42 | `kernel_42<")
            && markdown.lines().count() == 3,
        "{markdown}"
    );
    assert_eq!(
        seen["page"],
        json!({
            "title": MARKUP, "firstName": MARKUP, "images": 0, "points": 200,
            "labelsOverlap": false, "scrollsSideways": false,
            // By number, since as text 999 µs would come before 10.0 ms.
            "byTime": [["1", "2"], ["200", "199"]], "filtered": ["42"],
        })
    );
}

#[test]
fn a_trace_has_no_roofline_and_its_table_still_sorts() {
    let trace = summary([timed("a", &[5.0, 7.0]), timed("b", &[1.0])]);
    let seen = visit(&page::of_run(&run("trace", &[], trace), &[]));
    assert_eq!(seen["page"]["points"], 0);
    assert_eq!(seen["page"]["byTime"], json!([["1", "2"], ["2", "1"]]));
    let markdown = seen["markdown"].as_str().unwrap();
    assert!(
        markdown.starts_with("| # | Name | Launches | Time | Share | Median | ± |\n"),
        "{markdown}"
    );
}

#[test]
fn a_timeline_has_a_lane_for_each_gpu_and_zooms_to_its_longest_gap() {
    let mut builder = Builder::default();
    let name = builder.name(MARKUP);
    // GPU 0 rests for one second of ten, and GPU 1 works for the first.
    for (gpu, millisecond) in (0..10_000).map(|it| (u32::from((5000..6000).contains(&it)), it)) {
        let start = (millisecond - 5000 * i64::from(gpu)) * 1_000_000;
        let event = Event::new(start, start + 1_000_000, name, 0);
        builder.operation(gpu, Stream { process: 1, id: 7 }, Kind::Kernel, event, 0);
    }
    let trace = builder.finish(is_communication);
    let run = run("trace", &[], Summary::of_trace(&trace));
    let member = None;
    let page = page::of_run(&run, &[Recording { member, trace }]);
    assert_eq!(
        visit_with(&page, include_str!("visit-timeline.js")),
        json!({
            "whole": ["GPU 0 #####.####", "GPU 1 #........."],
            "gap": ["GPU 0 ###.....##", "GPU 1 .........."],
            "zoomedOut": ["GPU 0 ####..####", "GPU 1 .........."],
            "pointed": format!("1.00 ms from 4.500 s: {MARKUP}"), "images": 0,
        })
    );
}
