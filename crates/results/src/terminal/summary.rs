//! One summary.

use gpuprof_nsight::{Environment, Kernel, Summary, Totals};
use itertools::Itertools;

use super::text::{lines, names, paragraphs};
use super::timeline::of_timeline;
use crate::figures::{amount, counted, or_dash, percent, ratio, time};
use crate::names::one_line;
use crate::notes;
use crate::table::{Column, Table};
use crate::timeline::members;

const ADVISED_KERNELS: usize = 3;

const COLUMNS: [Column<Kernel>; 12] = [
    ("LAUNCHES", |k| launches(k.measured_launches, k.launches)),
    ("TIME", |k| time(k.duration_ns)),
    ("SHARE", |k| percent(k.time_percent)),
    ("MEDIAN", median),
    ("SM", |k| percent(k.sm_percent)),
    ("MEMORY", |k| percent(k.memory_percent)),
    ("OCCUPANCY", |k| percent(k.occupancy_percent)),
    ("TENSOR-PIPE", |k| percent(k.tensor_pipe_percent)),
    ("FLOP", |k| amount(k.flop_total())),
    ("FLOP/BYTE", |k| ratio(k.intensity)),
    ("ROOF", |k| percent(k.roof_percent)),
    ("BOUND", |k| or_dash(k.bound)),
];

const WIDE_COLUMNS: [Column<Kernel>; 8] = [
    ("MIN", |k| time(k.min_ns)),
    ("MAX", |k| time(k.max_ns)),
    ("FP16", |k| amount(k.flops.fp16)),
    ("FP32", |k| amount(k.flops.fp32)),
    ("FP64", |k| amount(k.flops.fp64)),
    ("TENSOR", |k| amount(k.flops.tensor_total())),
    ("FLOP/S", |k| amount(k.flop_rate())),
    ("DRAM-BYTES", |k| amount(k.dram_bytes)),
];

/// Where it ran, a row for each kernel, the totals, and ncu's advice.
pub fn of_summary(summary: &Summary, wide: bool) -> String {
    let kernels = &summary.kernels;
    let names = names(kernels.iter().map(|kernel| kernel.name.as_str()), wide);
    let mut table = Table::of(kernels);
    table.cells("KERNEL", names.clone());
    for (title, cell) in columns(kernels.iter(), wide) {
        table.measured(title, cell);
    }
    let mut parts = vec![
        heading(&summary.environment),
        table.text(),
        lines([totals(&summary.totals)]) + &lines(notes::gaps(summary)),
        members(summary).text(),
    ];
    let advised =
        (kernels.iter().zip(&names)).take(if wide { usize::MAX } else { ADVISED_KERNELS });
    parts.extend(advised.filter_map(|(kernel, name)| advice(kernel, name)));
    parts.extend((summary.timeline.as_ref()).map(|it| of_timeline(it, wide)));
    paragraphs(parts)
}

pub(super) fn advice(kernel: &Kernel, name: &str) -> Option<String> {
    let advice = kernel.useful_advice()?;
    let gain = (advice.speedup_percent).map(|gain| format!(" (estimated speedup {gain:.0}%)"));
    let (gain, text) = (gain.unwrap_or_default(), one_line(&advice.text));
    Some(format!("ncu on {name}{gain}:\n  {text}\n"))
}

/// Where it ran, or nothing if that is not known.
pub(super) fn heading(environment: &Environment) -> String {
    lines(Some(notes::environment(environment).join(", ")).filter(|line| !line.is_empty()))
}

/// Unless `wide`, it leaves out a median that only repeats the time, and an idle tensor pipe.
pub(super) fn columns<'a>(
    kernels: impl Iterator<Item = &'a Kernel>,
    wide: bool,
) -> Vec<Column<Kernel>> {
    if wide {
        return [&COLUMNS[..], &WIDE_COLUMNS].concat();
    }
    let kernels = kernels.collect_vec();
    let tells = |(title, _): &Column<Kernel>| match *title {
        "MEDIAN" => (kernels.iter()).any(|k| k.launches > 1 && k.median_ns.is_some()),
        "TENSOR-PIPE" => kernels.iter().any(|k| k.tensor_pipe_percent > Some(0.0)),
        _ => true,
    };
    COLUMNS.into_iter().filter(tells).collect()
}

/// Such as `44 of 45`, where some have no figures.
pub(super) fn launches(measured: Option<u64>, all: u64) -> String {
    match measured {
        Some(measured) if measured < all => format!("{measured} of {all}"),
        _ => all.to_string(),
    }
}

fn median(kernel: &Kernel) -> String {
    match kernel.median_ns.and(kernel.stddev_ns) {
        Some(deviation) => format!("{}±{}", time(kernel.median_ns), time(Some(deviation))),
        None => time(kernel.median_ns),
    }
}

fn totals(totals: &Totals) -> String {
    let amount = |count: Option<f64>, unit| count.map(|_| amount(count) + unit);
    let parts = [
        Some(counted(totals.launches, "launch")),
        totals.duration_ns.map(|ns| time(Some(ns))),
        amount(totals.flops.total(), " FLOP"),
        amount(totals.dram_bytes, " DRAM bytes"),
    ];
    format!("Total: {}", parts.iter().flatten().join(", "))
}
