//! Many runs.

use super::summary::{columns, heading, launches};
use super::text::{lines, names, paragraphs};
use super::timeline::of_timeline;
use crate::figures::{amount, or_dash, percent, ratio, time};
use crate::names::one_line;
use crate::notes;
use crate::sweep::{Run, Sweep};
use crate::table::Table;

/// A row for each run's totals, or if `wide`, for each of its kernels.
pub fn of_sweep(sweep: &Sweep, wide: bool) -> String {
    paragraphs([
        heading(&sweep.shared_environment()),
        if wide { kernels(sweep) } else { totals(sweep) },
        lines(notes::of_sweep(sweep)),
        (sweep.timeline.as_ref()).map_or(String::new(), |it| of_timeline(it, wide)),
    ])
}

/// A table whose rows start with their run's name and labels.
fn by_run<'a, T: Copy>(sweep: &Sweep, rows: Vec<(&'a Run, T)>) -> Table<(&'a Run, T)> {
    let mut table = Table::of(rows);
    table.column("NAME", |(run, _)| one_line(&run.name));
    for key in &sweep.label_columns {
        let title = one_line(key).to_uppercase();
        table.column(&title, |(run, _)| or_dash(run.label(key).map(one_line)));
    }
    table
}

fn totals(sweep: &Sweep) -> String {
    let rows = sweep.items.iter().map(|run| (run, &run.summary.totals));
    let mut table = by_run(sweep, rows.collect());
    table.column("LAUNCHES", |(_, t)| {
        launches(t.measured_launches, t.launches)
    });
    table.measured("TIME", |(_, t)| time(t.duration_ns));
    table.measured("FLOP", |(_, t)| amount(t.flops.total()));
    table.measured("FLOP/S", |(_, t)| amount(t.flops.per_second(t.duration_ns)));
    table.measured("DRAM-BYTES", |(_, t)| amount(t.dram_bytes));
    table.measured("FLOP/BYTE", |(_, t)| ratio(t.intensity));
    table.measured("TOP-KERNEL", |(run, _)| {
        or_dash(names(run.summary.kernels.iter().map(|k| k.name.as_str()), false).first())
    });
    table.measured("SHARE", |(run, _)| {
        percent(run.summary.kernels.first().and_then(|top| top.time_percent))
    });
    table.text()
}

fn kernels(sweep: &Sweep) -> String {
    let mut table = by_run(sweep, sweep.kernels().collect());
    table.column("KERNEL", |(_, kernel)| one_line(&kernel.name));
    for (title, cell) in columns(sweep.kernels().map(|(_, kernel)| kernel), false) {
        table.measured(title, |(_, kernel)| cell(kernel));
    }
    table.text()
}
