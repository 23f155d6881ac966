//! Compares two summaries, as wholes and kernel by kernel. `docs/results.md` states the rules.

mod change;
mod fusion;
mod moved;
pub mod pairs;
mod threshold;
pub mod timeline;
mod warnings;
mod whole;

use gpuprof_nsight::{Environment, Kernel, Summary};
use serde::Serialize;

pub use change::{KernelChange, Rules, Timing, Verdict};
pub use moved::Moved;
use pairs::{Pair, Runs};
pub use threshold::{InvalidPercent, Percent};
use timeline::TimelineChange;
pub use warnings::Warning;
pub use whole::Total;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub threshold_percent: f64,
    /// Whether a kernel or the total is `Slower`. None if the runs cannot be compared.
    pub regression: Option<bool>,
    /// Why they cannot.
    pub no_verdict: Option<String>,
    /// Whether a limit cut either run, so that the verdict is about a part of the program.
    pub truncated: bool,
    pub before: Environment,
    pub after: Environment,
    pub total: Total,
    /// Those in both runs, the most time lost first.
    pub kernels: Vec<KernelChange>,
    pub added: Vec<Timing>,
    pub removed: Vec<Timing>,
    /// The only added kernel against the only removed one, if it is launched as often.
    pub renamed: Option<KernelChange>,
    pub warnings: Vec<Warning>,
    /// If both runs have one. It has no part in the verdict.
    pub timeline: Option<TimelineChange>,
}

/// `named` are the kernels that the user has paired.
pub fn compare_with(before: &Summary, after: &Summary, named: &[Pair], rules: Rules) -> Comparison {
    let runs = Runs::paired(before, after, named);
    let change =
        |(old, new): (&Kernel, &Kernel)| KernelChange::of(old, new, [before, after], rules);
    let mut kernels: Vec<_> = runs.pairs.iter().copied().map(change).collect();
    let renamed = runs.renamed().map(change);
    let mut total = runs.total(&kernels, rules);
    let lost = total.verdict.and_then(|_| runs.lost_kernels());
    let broken = runs.failure().or(lost);
    let unmeasured = runs.unmeasured(&kernels);
    if broken.is_some() || unmeasured.is_some() {
        (total.change_percent, total.verdict) = (None, None);
    }
    let is_faster = total.change_percent.is_some_and(|change| change < 0.0);
    let maybe_fused = is_faster.then(|| fusion::excuse(&runs, &mut kernels, rules));
    kernels.sort_by(|a, b| b.time_lost().total_cmp(&a.time_lost()));

    let verdicts = kernels.iter().chain(&renamed).map(|change| change.verdict);
    let is_slower = (verdicts.chain(total.verdict)).any(|verdict| verdict == Verdict::Slower);
    let doubt = match total.verdict {
        // A slower kernel is a regression, whatever is unknown of the rest.
        _ if is_slower => None,
        Some(_) => maybe_fused.flatten(),
        None => unmeasured.or_else(|| Some(runs.different_work())),
    };
    let no_verdict = broken.or(doubt);
    let timings = |kernels: &[&Kernel], run| kernels.iter().map(|k| Timing::of(k, run)).collect();
    Comparison {
        threshold_percent: rules.threshold.get(),
        regression: no_verdict.is_none().then_some(is_slower),
        no_verdict,
        truncated: [before, after].into_iter().any(whole::is_cut),
        before: before.environment.clone(),
        after: after.environment.clone(),
        warnings: warnings::of(before, after, &kernels),
        total,
        kernels,
        added: timings(&runs.added, after),
        removed: timings(&runs.removed, before),
        renamed,
        timeline: (before.timeline.as_ref().zip(after.timeline.as_ref()))
            .map(|(before, after)| TimelineChange::of(before, after)),
    }
}
