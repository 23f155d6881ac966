//! Where a timeline's time went, and how that changed.

use gpuprof_timeline::Timeline;

use super::text::{lines, paragraphs};
use crate::diff::timeline::{Figure, TimelineChange};
use crate::figures::{change, or_dash, quantity, ratio, time};
use crate::names::one_line;
use crate::table::Table;
use crate::timeline::{explanation, name, tables};

/// How many calls, ranges and metrics a comparison shows, unless `wide`.
const MOVED_MOST: usize = 5;

/// How a figure is written.
type Show = fn(Option<f64>) -> String;

/// The headline comes last, where a terminal shows it.
pub(super) fn of_timeline(timeline: &Timeline, wide: bool) -> String {
    let tables = tables(timeline, wide).map(|(_, table)| table.text());
    let explanation = explanation(timeline)
        .into_iter()
        .map(|it| format!("  {it}"));
    let headline = lines([one_line(&timeline.headline.text)]) + &lines(explanation);
    paragraphs(tables.into_iter().chain([headline]))
}

pub(super) fn of_change(timeline: &TimelineChange, wide: bool) -> String {
    let table = |title, rows: Vec<(String, &Figure, Show)>| {
        let mut table = Table::of(&rows);
        table.column(title, |(name, ..)| name);
        table.column("BEFORE", |(_, it, show)| show(it.before));
        table.column("AFTER", |(_, it, show)| show(it.after));
        table.column("CHANGE", |(_, it, _)| change(it.change_percent));
        table.text()
    };
    let bytes: Show = |count| or_dash(count.map(|count| quantity(count, "B")));
    let mut figures: Vec<(_, _, Show)> = vec![
        ("window".into(), &timeline.window_ns, time),
        ("longest idle gap".into(), &timeline.longest_gap_ns, time),
    ];
    for gpu in &timeline.gpus {
        for (what, figure, show) in [
            ("busy", &gpu.busy_ns, time as Show),
            ("idle", &gpu.idle_ns, time),
            ("copies", &gpu.copy_ns, time),
            ("copied", &gpu.copy_bytes, bytes),
            ("communication", &gpu.communication_ns, time),
            ("exposed communication", &gpu.exposed_communication_ns, time),
        ] {
            figures.push((one_line(&format!("{}: {what}", gpu.name)), figure, show));
        }
    }
    let tells = |value: Option<f64>| value.is_some_and(|value| value != 0.0);
    figures.retain(|(_, it, _)| wide || tells(it.before) || tells(it.after));
    let lists = [
        ("CUDA-CALL", &timeline.apis, time as Show),
        ("RANGE", &timeline.ranges, time),
        ("GPU-METRIC", &timeline.metrics, ratio),
    ];
    let lists = lists.map(|(title, list, show)| {
        let list = list.iter().take(if wide { usize::MAX } else { MOVED_MOST });
        let rows = list.map(|it| (name(&it.name, wide), &it.figure, show));
        table(title, rows.collect())
    });
    let headlines = [("Before:", &timeline.before), ("After: ", &timeline.after)];
    let headlines =
        headlines.map(|(when, it)| one_line(&format!("{when} {} {}", it.text, it.evidence)));
    paragraphs(
        [table("TIMELINE", figures)]
            .into_iter()
            .chain(lists)
            .chain([lines(headlines)]),
    )
}
