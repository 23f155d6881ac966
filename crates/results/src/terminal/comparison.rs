//! Two runs, compared.

use itertools::Itertools;

use super::text::{lines, names, paragraphs};
use super::timeline::of_change;
use crate::diff::{Comparison, KernelChange, Timing, Verdict};
use crate::figures::{change, counted, percent, time};
use crate::names::one_line;
use crate::table::Table;

const EXPLAINED_KERNELS: usize = 5;

/// A row for each kernel of either run, the total, the warnings, and last the verdict.
pub fn of_comparison(comparison: &Comparison, wide: bool) -> String {
    let kept = comparison.kernels.iter().map(|kernel| {
        let verdict = match kernel.verdict {
            Verdict::Slower => "SLOWER".into(),
            other => format!("{other:?}").to_lowercase(),
        };
        let timings = (Some(&kernel.before), Some(&kernel.after));
        (&kernel.after, timings, kernel.change_percent, verdict)
    });
    let added = (comparison.added.iter()).map(|new| (new, (None, Some(new)), None, "added".into()));
    let removed =
        (comparison.removed.iter()).map(|old| (old, (Some(old), None), None, "removed".into()));
    let all: Vec<_> = kept.chain(added).chain(removed).collect();
    let names = names(all.iter().map(|(latest, ..)| latest.name.as_str()), wide);
    let mut table = Table::of(&all);
    let moves = moves(comparison, &names, wide);
    table.cells("KERNEL", names);
    table.column("LAUNCHES", |(latest, (before, _), ..)| {
        let launches = before.iter().chain([latest]).map(|it| it.launches);
        launches.dedup().join(" -> ")
    });
    table.column("SHARE", |(latest, ..)| percent(latest.time_percent));
    let mean = |timing: &Option<&Timing>| time(timing.and_then(|it| it.mean_ns));
    table.column("BEFORE", |(_, (before, _), ..)| mean(before));
    table.column("AFTER", |(_, (_, after), ..)| mean(after));
    table.column("CHANGE", |(.., growth, _)| change(*growth));
    table.column("VERDICT", |(.., verdict)| verdict);
    let warnings = comparison.warnings.iter();
    paragraphs([
        table.text(),
        moves,
        (comparison.timeline.as_ref()).map_or(String::new(), |it| of_change(it, wide)),
        lines(warnings.map(|warning| format!("Warning: {}", warning.message))),
        lines([total(comparison), conclusion(comparison)]),
    ])
}

/// What else changed in the kernels whose time changed most. `shown` starts with the paired kernels' names.
fn moves(comparison: &Comparison, shown: &[String], wide: bool) -> String {
    let renamed = comparison.renamed.iter();
    let all = comparison.kernels.iter().chain(renamed).zip(shown);
    let by_weight =
        all.sorted_by(|(a, _), (b, _)| b.time_lost().abs().total_cmp(&a.time_lost().abs()));
    let describe = |(change, name): (&KernelChange, &String)| {
        let both = [&change.before.name, &change.after.name];
        let was = (both[0] != both[1])
            .then(|| names(both.into_iter().map(String::as_str), wide).remove(0));
        let was = was.map(|old| format!(", which was {old}"));
        let moved = change
            .moved
            .iter()
            .map(|it| format!("  {}", one_line(&it.words)));
        (was.is_some() || !change.moved.is_empty())
            .then(|| lines([format!("{name}{}", was.unwrap_or_default())]) + &lines(moved))
    };
    let mut parts = by_weight.filter_map(describe).collect_vec();
    if !wide && parts.len() > EXPLAINED_KERNELS {
        let more = counted(parts.drain(EXPLAINED_KERNELS..).len() as u64, "more kernel");
        parts.push(format!("-o wide shows what moved in {more}.\n"));
    }
    paragraphs(parts)
}

fn total(comparison: &Comparison) -> String {
    let total = &comparison.total;
    let plain = (total.before_ns.zip(total.after_ns)).map(|(old, new)| 100.0 * (new / old - 1.0));
    let growth = total.change_percent.map(|percent| {
        // Runs that a limit cut at different lengths are scaled to each other.
        let is_scaled = comparison.truncated && plain.is_some_and(|it| (it - percent).abs() > 0.1);
        let of = if is_scaled {
            " for as many launches"
        } else {
            ""
        };
        format!(" ({}{of})", change(Some(percent)))
    });
    format!(
        "Times are means of a launch. All launches: {} before, {} after{}.",
        time(total.before_ns),
        time(total.after_ns),
        growth.unwrap_or_default()
    )
}

fn conclusion(comparison: &Comparison) -> String {
    let threshold = comparison.threshold_percent;
    if let Some(reason) = &comparison.no_verdict {
        return format!("No verdict: {reason}.");
    }
    let kernels = comparison.kernels.iter().chain(&comparison.renamed);
    let slower = kernels.filter(|kernel| kernel.verdict == Verdict::Slower);
    let renamed = (comparison.renamed.as_ref()).filter(|it| it.verdict == Verdict::Slower);
    let which = renamed.map_or("", |_| " (counting the added one against the removed)");
    let kernels = counted(slower.clone().count() as u64, "kernel") + which;
    let slowed = [
        (comparison.total.verdict == Some(Verdict::Slower)).then(|| "the whole run".to_owned()),
        (slower.count() > 0).then_some(kernels),
    ];
    let window = (comparison.timeline.as_ref()).and_then(|it| it.window_ns.change_percent);
    match slowed.iter().flatten().join(" and ").as_str() {
        "" if window > Some(threshold) => format!(
            "No regression of over {threshold}% in the kernels, but the window is longer ({}).",
            change(window)
        ),
        "" if comparison.truncated => {
            format!("No regression of over {threshold}% in the launches before the limit.")
        }
        "" => format!("No regression of over {threshold}%."),
        what => format!("Regression: {what} slowed by over {threshold}%."),
    }
}
