//! Measures speed and size. `docs/performance.md` has the method.

mod captures;
mod cost;
mod explain;
mod fleet;
mod node;
mod report;
mod sessions;
mod standby;
mod timeline;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use gpuprof_testbed::Cluster;
use gpuprof_testbed::build::Profile;
use gpuprof_tools::Purpose;
use serde_json::{Map, Value, json};

/// The most that each figure may be.
const TARGETS: &[(&str, f64)] = &[
    ("blind_of_run", 0.05),
    ("blind_vs_floor", 1.1),
    ("dcgm_blind_ms", 50.0),
    ("start_vs_pod", 1.3),
    ("capture_skew_ms", 500.0),
    ("scan_vs_fuser", 0.5),
    ("agent_rss_mib", 16.0),
    ("idle_writes", 0.0),
    ("operator_rss_mib", 128.0),
    ("scale_10x", 1.5),
    ("members_rss_mib", 128.0),
    ("members_status_kib", 512.0),
    ("standby_launch_us", NO_TARGET),
    ("standby_rss_mib", NO_TARGET),
    ("standby_pod_mib", NO_TARGET),
    ("standby_start_ms", NO_TARGET),
    ("timeline_vs_nsys", 0.2),
    ("timeline_rss_mib", 256.0),
    ("timeline_10x", 1.2),
    ("explain_vs_rg", 2.0),
    ("explain_near_vs_rg", 5.0),
    ("report_vs_ncu", 0.1),
    // Ten times the input, and a fifth more for the noise of a short run.
    ("report_time_10x", 12.0),
    ("report_rss_10x", 1.5),
];
const NO_TARGET: f64 = f64::INFINITY;

#[derive(Args)]
pub struct Options {
    /// Print one object, with a number for each key. Progress goes to standard error.
    #[arg(long)]
    json: bool,
    /// Measure only these.
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Group>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Group {
    /// blind_of_run, blind_vs_floor and dcgm_blind_ms
    Blind,
    /// start_vs_pod
    Start,
    /// capture_skew_ms
    Capture,
    /// idle_writes
    Idle,
    /// scan_vs_fuser and agent_rss_mib
    Node,
    /// operator_rss_mib and scale_10x
    Fleet,
    /// members_rss_mib and members_status_kib
    Members,
    /// standby_launch_us, standby_rss_mib, standby_pod_mib and standby_start_ms
    Standby,
    /// timeline_vs_nsys, timeline_rss_mib and timeline_10x
    Timeline,
    /// explain_vs_rg and explain_near_vs_rg
    Explain,
    /// report_vs_ncu, report_time_10x and report_rss_10x
    Report,
}

type Measure = fn(&Cluster) -> Result<Vec<Figure>>;

struct Figure {
    key: &'static str,
    value: f64,
    /// What it was made from.
    parts: String,
}

impl Figure {
    fn new(key: &'static str, value: f64, parts: String) -> Self {
        eprintln!("{key} = {value:.3}: {parts}");
        Self { key, value, parts }
    }

    fn ratio(key: &'static str, ours: f64, baseline: f64) -> Self {
        Self::new(
            key,
            ours / baseline,
            format!("{ours:.1} ms over {baseline:.1} ms"),
        )
    }
}

pub fn run(cluster: &Cluster, options: &Options) -> Result<()> {
    gpuprof_tools::install(Purpose::Tests)?;
    Cluster::build()?;
    Profile::Release.build()?;
    let wanted = |group: &Group| options.only.is_empty() || options.only.contains(group);
    let mut figures = Vec::new();
    let on_nodes: [(Group, Measure); 5] = [
        (Group::Idle, node::idle_writes),
        (Group::Blind, sessions::blind),
        (Group::Start, sessions::start),
        (Group::Capture, captures::skew),
        (Group::Node, node::crowded),
    ];
    if on_nodes.iter().any(|(group, _)| wanted(group)) {
        cluster.up_released(&node::audit_flags(cluster))?;
        cluster.install_chart(&[node::FREQUENT_PROBES])?;
        for (_, measure) in on_nodes.iter().filter(|(group, _)| wanted(group)) {
            figures.extend(measure(cluster).inspect_err(|_| eprint!("{}", cluster.diagnostics()))?);
        }
        cluster.down()?;
    }
    let on_objects: [(Group, Measure); 2] = [
        (Group::Fleet, fleet::measure),
        (Group::Members, fleet::members::measure),
    ];
    for (_, measure) in on_objects.iter().filter(|(group, _)| wanted(group)) {
        cluster.up_api_alone()?;
        figures.extend(measure(cluster)?);
        cluster.down()?;
    }
    if wanted(&Group::Timeline) {
        figures.extend(timeline::measure()?);
    }
    if wanted(&Group::Explain) {
        figures.extend(explain::measure()?);
    }
    if wanted(&Group::Standby) {
        figures.extend(standby::measure()?);
    }
    if wanted(&Group::Report) {
        figures.extend(report::measure()?);
    }
    print(&figures, options.json);
    let missed = missed(&figures);
    ensure!(missed.is_empty(), "missed: {}", missed.join(", "));
    Ok(())
}

/// A figure that is no number misses its target too.
fn missed(figures: &[Figure]) -> Vec<&'static str> {
    let holds =
        |it: &Figure| (TARGETS.iter()).any(|&(key, most)| key == it.key && it.value <= most);
    let missed = figures.iter().filter(|it| !holds(it));
    missed.map(|it| it.key).collect()
}

fn print(figures: &[Figure], as_json: bool) {
    let mut object = Map::new();
    for &(key, target) in TARGETS {
        for Figure { value, parts, .. } in figures.iter().filter(|it| it.key == key) {
            object.insert(key.to_owned(), json!((value * 1000.0).round() / 1000.0));
            let verdict = if *value <= target { "holds" } else { "MISSED" };
            if !as_json && target == NO_TARGET {
                println!("{key:<18}{value:>9.2}  {:<21} {parts}", "no target");
            } else if !as_json {
                println!("{key:<18}{value:>9.2}  at most {target:<5} {verdict:<7} {parts}");
            }
        }
    }
    if as_json {
        println!("{}", Value::Object(object));
    }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied().unwrap_or(f64::NAN)
}

/// The medians of two measurements that take turns, so that both meet the same disturbances.
fn in_turns(
    rounds: usize,
    mut ours: impl FnMut() -> Result<f64>,
    mut baseline: impl FnMut() -> Result<f64>,
) -> Result<(f64, f64)> {
    let round = |_| Ok((ours()?, baseline()?));
    let samples: Vec<(f64, f64)> = (0..rounds).map(round).collect::<Result<_>>()?;
    eprintln!("  samples, in ms: {samples:.0?}");
    let (ours, baseline) = samples.into_iter().unzip();
    Ok((median(ours), median(baseline)))
}

/// A field of `/proc/PID/status`, such as `VmRSS`.
fn mebibytes(status: &str, field: &str) -> Result<f64> {
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kibibytes: f64 = line
        .unwrap_or_default()
        .trim_end_matches("kB")
        .trim()
        .parse()?;
    Ok(kibibytes / 1024.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_above_its_target_or_no_number_is_missed() {
        for (value, holds) in [(1.3, true), (1.31, false), (f64::NAN, false)] {
            let figures = [Figure::new("start_vs_pod", value, String::new())];
            assert_eq!(missed(&figures).is_empty(), holds, "{value}");
        }
    }
}
