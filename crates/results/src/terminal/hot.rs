//! The kernels that took most of a trace's time, beside ncu's figures for them.

use gpuprof_nsight::{Kernel, Summary};

use super::summary::{advice, columns, heading};
use super::text::{lines, names, paragraphs};
use crate::figures::{UNKNOWN, counted, percent};
use crate::table::Table;
use crate::{hot, notes};

pub fn of_hot(trace: &Summary, count: usize, profiles: &[Summary], wide: bool) -> String {
    let traced = hot::choose(trace, count);
    let names = names(traced.iter().map(|kernel| kernel.name.as_str()), wide);
    let found = |traced: &Kernel| hot::find(traced, profiles);
    let mut table = Table::of(traced.iter().copied());
    table.cells("KERNEL", names.clone());
    table.column("RUN-SHARE", |it| percent(it.time_percent));
    table.column("RUN-LAUNCHES", |it| it.launches);
    // A share of the few profiled launches would pass for the run's.
    let columns = columns(traced.iter().filter_map(|it| found(it)), wide);
    for (title, cell) in columns.into_iter().filter(|(title, _)| *title != "SHARE") {
        table.measured(title, |it| found(it).map_or(UNKNOWN.into(), cell));
    }

    let share: Option<f64> = traced.iter().map(|it| it.time_percent).sum();
    let mut notes = vec![format!(
        "RUN columns are from the trace, where these kernels took {} of the time of {}. The rest are from ncu.",
        percent(share),
        counted(trace.totals.launches, "launch")
    )];
    notes.extend(notes::gaps(trace).iter().map(|gap| format!("Trace: {gap}")));
    notes.extend(hot::sign_of_start_up(trace).map(|sign| format!("Trace: {sign}.")));
    notes.extend(profiles.iter().filter_map(notes::failed_launches));
    let rows = || traced.iter().map(|it| found(it)).zip(&names);
    let missed = rows().filter(|(kernel, _)| kernel.is_none());
    notes.extend(missed.map(|(_, name)| format!("ncu profiled no launch of {name}.")));

    let heading = profiles.first().map(|it| heading(&it.environment));
    let advice = rows().filter_map(|(kernel, name)| advice(kernel?, name));
    paragraphs((heading.into_iter().chain([table.text(), lines(notes)])).chain(advice))
}
