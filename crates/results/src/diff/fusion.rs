//! Tells a kernel that is slower because it took over other kernels' work from one that regressed.

use std::iter::successors;

use gpuprof_nsight::Kernel;

use super::change::{KernelChange, Rules, Verdict, growth};
use super::pairs::Runs;
use super::whole::{Amount, JITTER, short_name, time, total_ns};

/// Each measure of work, with the share by which it varies between runs. Operations are counted exactly.
const WORK: [(Amount, f64); 2] = [(Kernel::flop_total, 0.0), (|it| it.dram_bytes, JITTER)];
/// A kernel that took over a removed one's work gained at least this share of it: several may split it.
const LEAST_GAIN: f64 = 0.25;
/// It gained at most this many times the work of all removed kernels: fusing may recompute some.
const MOST_GAIN: f64 = 2.0;

/// A slower kernel's verdict, and the kernel in each run.
type Suspect<'a> = (&'a mut KernelChange, &'a Kernel, &'a Kernel);

/// Marks `Slower` kernels as `Fused` where there is evidence for it, and as `Unknown` where that would
/// take an order of launches which the first run lacks. Returns why, if it has marked one so.
///
/// Only for runs whose whole got faster. `changes` go with `runs.pairs`.
pub(super) fn excuse(runs: &Runs, changes: &mut [KernelChange], rules: Rules) -> Option<String> {
    let mut slower = Vec::new();
    for (change, &(old, new)) in changes.iter_mut().zip(&runs.pairs) {
        match change.verdict {
            Verdict::Slower if is_batched(old, new, rules) => change.verdict = Verdict::Fused,
            Verdict::Slower => slower.push((change, old, new)),
            _ => {}
        }
    }
    // Where a kernel was added, the removed work went there.
    if !runs.added.is_empty() {
        return None;
    }
    let lacks_order = runs.before.kernels.iter().all(|it| it.follows.is_none());
    let shown = are_fused(&slower, runs, false);
    let possible = are_fused(&slower, runs, lacks_order);
    let mut in_doubt = None;
    for (place, (change, _, new)) in slower.into_iter().enumerate() {
        if shown[place] {
            change.verdict = Verdict::Fused;
        } else if possible[place] {
            change.verdict = Verdict::Unknown;
            in_doubt.get_or_insert(new);
        }
    }
    Some(format!(
        "{} is slower, and the first run lacks the order of launches that would show whether it took over a removed kernel's work. If that run is a stored summary, give its report instead",
        short_name(in_doubt?)
    ))
}

/// With `all_are_beside`, every removed kernel counts as a neighbour of each.
fn are_fused(slower: &[Suspect], runs: &Runs, all_are_beside: bool) -> Vec<bool> {
    let sources: Vec<_> = (slower.iter())
        .map(|(_, old, new)| sources(old, new, runs, all_are_beside))
        .collect();
    let is_fused = |((_, old, new), own): (&Suspect, &Vec<&Kernel>)| {
        // Kernels that point to the same removed ones share the time that those took.
        let shares_a_source = |other: &[&Kernel]| other.iter().any(|it| own.contains(it));
        let claims = sources.iter().zip(slower);
        let claims = claims.filter(|(other, _)| shares_a_source(other));
        let claimed: f64 = claims.clone().map(|(_, (it, ..))| it.time_lost()).sum();
        // Equal launch counts do not say which of several kernels took the work.
        let is_ambiguous = !has_work_figures(old, new) && claims.count() > own.len();
        claimed < time(own.iter().copied()) && !is_ambiguous
    };
    slower.iter().zip(&sources).map(is_fused).collect()
}

/// Whether it does the same work in fewer launches and less time.
fn is_batched(old: &Kernel, new: &Kernel, rules: Rules) -> bool {
    let is_kept = |(amount, _): (Amount, f64)| {
        growth(amount(old), amount(new)).is_some_and(|it| it >= -rules.threshold.get())
    };
    new.launches < old.launches && total_ns(new) < total_ns(old) && WORK.into_iter().any(is_kept)
}

fn has_work_figures(old: &Kernel, new: &Kernel) -> bool {
    (WORK.iter()).any(|(amount, _)| amount(old).and(amount(new)).is_some())
}

/// The removed kernels whose work this one may have taken over.
fn sources<'a>(
    old: &Kernel,
    new: &Kernel,
    runs: &Runs<'a>,
    all_are_beside: bool,
) -> Vec<&'a Kernel> {
    let removed = &runs.removed;
    let gained_work = |gone: &Kernel, (amount, jitter): (Amount, f64)| {
        let gain = amount(new)? - amount(old)?;
        let all: f64 = removed.iter().filter_map(|it| amount(it)).sum();
        let least = LEAST_GAIN * amount(gone).filter(|it| *it > 0.0)?;
        Some(gain > jitter * amount(old)? && (least..=MOST_GAIN * all).contains(&gain))
    };
    // The names of a pair differ if its parameters changed, as they do to take another's inputs.
    let goes_by_launches = old.name != new.name || !has_work_figures(old, new);
    // Fusing joins neighbours.
    let is_beside = |gone: &Kernel| follows(gone, old, removed) || follows(old, gone, removed);
    let took_launches = |gone: &Kernel| {
        gone.launches == new.launches.saturating_sub(old.launches)
            || gone.launches == new.launches && (all_are_beside || is_beside(gone))
    };
    let took_over = |gone: &&Kernel| {
        goes_by_launches && took_launches(gone)
            || WORK
                .into_iter()
                .any(|it| gained_work(gone, it) == Some(true))
    };
    removed.iter().copied().filter(took_over).collect()
}

/// Whether `later` ran after `earlier` with only removed kernels between them.
fn follows(later: &Kernel, earlier: &Kernel, removed: &[&Kernel]) -> bool {
    let before = |it: &&Kernel| {
        (removed.iter().copied()).find(|gone| it.follows.as_ref() == Some(&gone.name))
    };
    let mut chain = successors(Some(later), before).take(removed.len() + 1);
    chain.any(|it| it.follows.as_ref() == Some(&earlier.name))
}
