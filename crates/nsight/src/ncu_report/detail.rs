//! What a report says of a kernel beyond its time and its work.

use std::collections::BTreeMap;

use super::messages::Launch;
use super::values::Values;
use crate::metrics::LaunchMetrics;
use crate::summary::tally::Mean;
use crate::{Advice, Kernel, MetricValue, OccupancyLimit, Stall, is_summed};

const L1_HITS: &str = "l1tex__t_sector_hit_rate.pct";
const L2_HITS: &str = "lts__t_sector_hit_rate.pct";
const THEORETICAL: &str = "sm__maximum_warps_per_active_cycle_pct";
const COUNTED_STALLS: (&str, &str) = (
    "smsp__average_warps_issue_stalled_",
    "_per_issue_active.ratio",
);
const SAMPLED_STALLS: (&str, &str) = ("smsp__pcsamp_warps_issue_stalled_", "");
/// Several times what any chip has.
const MOST_STALLS: usize = 64;
const LIMITS: [(&str, &str); 5] = [
    ("registers", "registers"),
    ("shared_mem", "sharedMemory"),
    ("warps", "warps"),
    ("blocks", "blocks"),
    ("barriers", "barriers"),
];

pub(super) fn is_read(name: &str) -> bool {
    let starts = ["launch__", COUNTED_STALLS.0, SAMPLED_STALLS.0];
    [L1_HITS, L2_HITS, THEORETICAL].contains(&name)
        || starts.iter().any(|start| name.starts_with(start))
}

/// One kernel's, over its launches.
#[derive(Default)]
pub(super) struct Detail<'a> {
    pub slowest: Option<Slowest>,
    l1: Mean,
    l2: Mean,
    stalls: BTreeMap<&'a str, Mean>,
    metrics: BTreeMap<&'a str, Asked>,
}

/// What cannot be averaged is taken from the slowest launch.
pub(super) struct Slowest {
    pub duration_ns: f64,
    findings: Vec<Advice>,
    grid: Option<[u64; 3]>,
    block: Option<[u64; 3]>,
    registers: Option<u64>,
    shared_bytes: Option<u64>,
    limit: Option<OccupancyLimit>,
}

enum Asked {
    Total(Option<f64>),
    Mean(Mean),
    Text(String),
}

impl<'a> Detail<'a> {
    /// How many of these `values` it has yet to make room for.
    pub fn growth(&self, values: &Values<'a, '_>) -> usize {
        let is_new = |name: &&&str| !self.metrics.contains_key(**name);
        values.asked.keys().filter(is_new).count()
    }

    pub fn add(&mut self, values: &Values<'a, '_>, duration_ns: f64) {
        let (numbers, weight) = (&values.numbers, duration_ns.max(1.0));
        self.l1.add(numbers.get(L1_HITS), weight);
        self.l2.add(numbers.get(L2_HITS), weight);
        for (reason, percent) in stalls(numbers) {
            if self.stalls.len() < MOST_STALLS || self.stalls.contains_key(reason) {
                (self.stalls.entry(reason).or_default()).add(Some(percent), weight);
            }
        }
        for (name, value) in &values.asked {
            let is_total = is_summed(name) || name.ends_with(".min") || name.ends_with(".max");
            let asked = self.metrics.entry(name).or_insert_with(|| match value {
                MetricValue::Text(text) => Asked::Text(text.clone()),
                MetricValue::Number(_) if is_total => Asked::Total(None),
                MetricValue::Number(_) => Asked::Mean(Mean::default()),
            });
            match (asked, value) {
                (Asked::Total(total), &MetricValue::Number(more)) => {
                    *total = Some(match (*total, name.rsplit('.').next()) {
                        (None, _) => more,
                        (Some(total), Some("min")) => total.min(more),
                        (Some(total), Some("max")) => total.max(more),
                        (Some(total), _) => total + more,
                    });
                }
                (Asked::Mean(mean), &MetricValue::Number(more)) => mean.add(Some(more), weight),
                _ => {}
            }
        }
    }

    pub fn fill(self, kernel: &mut Kernel) {
        (kernel.l1_hit_percent, kernel.l2_hit_percent) = (self.l1.get(), self.l2.get());
        let stall = |(reason, mean): (&str, Mean)| {
            let percent = mean.get().filter(|percent| *percent >= 0.05)?;
            let reason = reason.into();
            Some(Stall { reason, percent })
        };
        let mut stalls = Vec::from_iter(self.stalls.into_iter().filter_map(stall));
        stalls.sort_by(|a, b| b.percent.total_cmp(&a.percent));
        kernel.stalls = (!stalls.is_empty()).then_some(stalls);
        let metric = |(name, asked): (&str, Asked)| {
            let value = match asked {
                Asked::Total(total) => MetricValue::Number(total?),
                Asked::Mean(mean) => MetricValue::Number(mean.to_digits(12)?),
                Asked::Text(text) => MetricValue::Text(text),
            };
            Some((name.to_owned(), value))
        };
        let metrics = BTreeMap::from_iter(self.metrics.into_iter().filter_map(metric));
        kernel.metrics = (!metrics.is_empty()).then_some(metrics);
        if let Some(slowest) = self.slowest {
            (kernel.grid, kernel.block) = (slowest.grid, slowest.block);
            kernel.registers_per_thread = slowest.registers;
            kernel.shared_memory_bytes = slowest.shared_bytes;
            kernel.occupancy_limit = slowest.limit;
            kernel.advice = slowest.findings.first().cloned();
            kernel.findings = (!slowest.findings.is_empty()).then_some(slowest.findings);
        }
    }
}

impl Slowest {
    pub fn of(
        launch: &Launch,
        duration_ns: f64,
        metrics: &LaunchMetrics,
        findings: Vec<Advice>,
    ) -> Self {
        let whole = |name: &str| Some(metrics.get(&format!("launch__{name}"))? as u64);
        let limits = LIMITS.map(|(name, ours)| (whole(&format!("occupancy_limit_{name}")), ours));
        let fewest = limits.iter().filter_map(|(blocks, _)| *blocks).min();
        let tightest = limits.iter().filter(|(blocks, _)| *blocks == fewest);
        let hundredths = |name| Some((100.0 * metrics.get(name)?).round() / 100.0);
        let shared = |kind| whole(&format!("shared_mem_per_block_{kind}"));
        Self {
            duration_ns,
            findings,
            grid: launch.grid.map(Into::into),
            block: launch.block.map(Into::into),
            registers: whole("registers_per_thread"),
            shared_bytes: (shared("static").zip(shared("dynamic")))
                .map(|(a, b)| a.saturating_add(b)),
            limit: fewest.map(|blocks_per_sm| OccupancyLimit {
                blocks_per_sm,
                limited_by: tightest.map(|(_, ours)| (*ours).to_owned()).collect(),
                theoretical_percent: hundredths(THEORETICAL),
                waves: hundredths("launch__waves_per_multiprocessor"),
            }),
        }
    }
}

/// Each reason's share of the warps' time: counted where the report has that, and otherwise sampled.
fn stalls<'a>(metrics: &LaunchMetrics<'a>) -> Vec<(&'a str, f64)> {
    let shares = |(start, end): (&'static str, &str)| {
        let states = metrics
            .0
            .range(start..)
            .map_while(|(name, value)| Some((name.strip_prefix(start)?, *value)));
        let states = states.filter_map(|(rest, value)| Some((rest.strip_suffix(end)?, value)));
        let states =
            states.filter(|(state, _)| !state.ends_with("_not_issued") && state.len() < 64);
        // A warp that is selected is not stalled. Only a whole set of states has it, and adds up to all the time.
        states.clone().find(|(state, _)| *state == "selected")?;
        let all =
            Some(states.clone().map(|(_, value)| value).sum::<f64>()).filter(|all| *all > 0.0)?;
        let stalled = states.filter(|(state, _)| *state != "selected");
        Some(
            stalled
                .map(|(state, value)| (state, 100.0 * value / all))
                .collect(),
        )
    };
    (shares(COUNTED_STALLS).or_else(|| shares(SAMPLED_STALLS))).unwrap_or_default()
}
