//! The two runs as wholes: whether they can be compared, and how their time changed.

use gpuprof_nsight::{Kernel, Summary};
use serde::Serialize;

use super::change::{KernelChange, Rules, Verdict, growth, mean_ns};
use super::pairs::Runs;
use crate::figures::{counted, percent};
use crate::names::{one_line, shortened};

/// Kernels with over this share of the time are a run's main ones. So is the longest.
const MAIN: f64 = 0.5;
/// With this share of its time gone in fewer launches, a run is taken to have stopped early.
const MOST: f64 = 0.75;
/// What takes the place of kernels has at least this share of their time, FLOPs or DRAM bytes.
const SUCCESSOR: f64 = 0.05;
/// A kernel that grows by less than this share has taken over no work.
pub(super) const JITTER: f64 = 0.05;
const NAME_WIDTH: usize = 48;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Total {
    pub before_ns: Option<f64>,
    pub after_ns: Option<f64>,
    /// None unless the runs cover the same work. Where a limit cut them at different lengths, it
    /// is that of an equal number of launches.
    pub change_percent: Option<f64>,
    pub verdict: Option<Verdict>,
}

pub(super) type Amount = fn(&Kernel) -> Option<f64>;

impl Runs<'_> {
    /// Says which run failed, if one did.
    pub fn failure(&self) -> Option<String> {
        self.sides().into_iter().find_map(|(side, run)| {
            let why = one_line(run.failure.as_ref()?);
            Some(format!("the {side} run failed: {why}"))
        })
    }

    /// Why a kernel's time is not known well enough. One failed launch among others is no reason.
    pub fn unmeasured(&self, changes: &[KernelChange]) -> Option<String> {
        let is_ignored = |kernel: &Kernel| {
            (changes.iter()).any(|change| {
                change.verdict == Verdict::Ignored
                    && [&change.before.name, &change.after.name].contains(&&kernel.name)
            })
        };
        self.sides().into_iter().find_map(|(side, run)| {
            let timed = |kernel: &Kernel| mean_ns(kernel).map_or(0, |_| kernel.measured());
            let kernel = (run.kernels.iter()).find(|kernel| {
                timed(kernel) < kernel.launches.div_ceil(2) && !is_ignored(kernel)
            })?;
            Some(format!(
                "the {side} run has a time for {} of {} of {}",
                timed(kernel),
                counted(kernel.launches, "launch"),
                short_name(kernel)
            ))
        })
    }

    /// The total has no verdict where a limit keeps the runs from covering the same work.
    /// `changes` go with `pairs`.
    pub fn total(&self, changes: &[KernelChange], rules: Rules) -> Total {
        let (before, after) = (time(&self.before.kernels), time(&self.after.kernels));
        let noise: f64 = (changes.iter())
            .filter(|change| change.verdict == Verdict::Noise)
            .map(KernelChange::time_lost)
            .sum();
        let judge = |scale: f64| {
            let change = |after: f64| growth(Some(before * scale), Some(after));
            let verdict = match Verdict::of(change(after)?, rules.threshold) {
                Verdict::Same => Verdict::Same,
                plain if Verdict::of(change(after - noise)?, rules.threshold) == plain => plain,
                _ => Verdict::Noise,
            };
            Some((change(after)?, verdict))
        };
        let is_slower = |judged: &(f64, Verdict)| judged.1 == Verdict::Slower;
        let scale = launches(&self.after.kernels) / launches(&self.before.kernels);
        let are_the_same_launches = scale == 1.0
            && changes.iter().all(KernelChange::has_equal_launches)
            && (self.removed.len() + self.added.len() == 0 || self.renamed().is_some());
        let judged = match [self.before, self.after].map(is_cut) {
            [false, false] => judge(1.0),
            // A part of one run already takes longer than all of the other, or as long.
            [false, true] => judge(1.0).filter(is_slower),
            [true, false] if !judge(1.0).as_ref().is_some_and(is_slower) => judge(1.0),
            _ if are_the_same_launches => judge(1.0),
            // A slower total may only come from where the limit fell, so it is no verdict.
            _ if self.has_the_same_mix(scale, rules) => judge(scale).filter(|it| !is_slower(it)),
            _ => None,
        };
        let shown = |run: &Summary, sum: f64| run.totals.duration_ns.or((sum > 0.0).then_some(sum));
        Total {
            before_ns: shown(self.before, before),
            after_ns: shown(self.after, after),
            change_percent: judged.map(|(change, _)| change),
            verdict: judged.map(|(_, verdict)| verdict),
        }
    }

    /// Whether the launches that do not fit the first run's proportions take too little time to matter.
    fn has_the_same_mix(&self, scale: f64, rules: Rules) -> bool {
        let shifted = self.pairs.iter().map(|(old, new)| {
            let off = (new.launches as f64 - scale * old.launches as f64).abs();
            // The limit can fall anywhere within a step of the program.
            (off - scale.max(1.0)).max(0.0) * mean_ns(new).unwrap_or(0.0)
        });
        let misfit = shifted.sum::<f64>()
            + scale * time(self.removed.iter().copied())
            + time(self.added.iter().copied());
        100.0 * misfit <= rules.threshold.get() * time(&self.after.kernels)
    }

    /// Why the total has no verdict.
    pub fn different_work(&self) -> String {
        if [self.before, self.after].into_iter().any(is_cut) {
            "the limit cut the runs at different work, so raise it until both programs end, or capture the same range of each".into()
        } else {
            "the first run took no time".into()
        }
    }

    /// Why the second run seems to have stopped early: main kernels are gone, and unlike after
    /// fusing or rewriting them, nothing took their place.
    pub fn lost_kernels(&self) -> Option<String> {
        let whole = time(&self.before.kernels);
        let by_time = |a: &&Kernel, b: &&Kernel| time([*a]).total_cmp(&time([*b]));
        let longest = self.before.kernels.iter().max_by(by_time)?;
        let gone = time(self.removed.iter().copied()) / whole;
        let lost_main = gone > MAIN || self.removed.iter().any(|it| std::ptr::eq(*it, longest));
        let missing = self.missing(total_ns)? / whole;
        let stopped_early = missing >= MOST && !is_cut(self.after);

        let amounts: [Amount; 3] = [total_ns, Kernel::flop_total, |kernel| kernel.dram_bytes];
        let is_replaced = amounts.into_iter().any(|amount| {
            (self.missing(amount).zip(self.gained(amount)))
                .is_some_and(|(missing, gained)| missing > 0.0 && gained >= SUCCESSOR * missing)
        });
        if is_replaced {
            return None;
        }
        let lacks = |what: String, share: f64| {
            let share = percent(Some(100.0 * share));
            format!(
                "the second run lacks {what}, with {share} of the first run's time, and has nothing in their place"
            )
        };
        match self.removed.iter().copied().max_by(by_time) {
            Some(top) if lost_main => Some(lacks(
                format!("main kernels such as {}", short_name(top)),
                gone,
            )),
            _ => stopped_early.then(|| lacks("launches".into(), missing)),
        }
    }

    /// The amount that went with removed kernels, and with the launches that other kernels lost.
    fn missing(&self, amount: Amount) -> Option<f64> {
        let fewer = self.pairs.iter().map(|(old, new)| {
            let share =
                old.launches.saturating_sub(new.launches) as f64 / old.launches.max(1) as f64;
            if share > 0.0 {
                Some(share * amount(old)?)
            } else {
                Some(0.0)
            }
        });
        self.removed
            .iter()
            .map(|old| amount(old))
            .chain(fewer)
            .sum()
    }

    /// The amount that came with added kernels, and by which other kernels grew.
    fn gained(&self, amount: Amount) -> Option<f64> {
        let more = self.pairs.iter().map(|(old, new)| {
            let kept = (new.launches as f64 / old.launches.max(1) as f64).min(1.0);
            let both = amount(old).zip(amount(new));
            let grown = both.filter(|(old, new)| *new > (1.0 + JITTER) * kept * old);
            Some(grown.map_or(0.0, |(old, new)| new - kept * old))
        });
        self.added.iter().map(|new| amount(new)).chain(more).sum()
    }

    /// The one kernel that went and the one that came, if all else is launched as before.
    pub fn renamed(&self) -> Option<(&Kernel, &Kernel)> {
        let ([old], [new]) = (&self.removed[..], &self.added[..]) else {
            return None;
        };
        let took_over = self
            .pairs
            .iter()
            .any(|(old, new)| new.launches < old.launches);
        (old.launches == new.launches && !took_over).then_some((*old, *new))
    }

    fn sides(&self) -> [(&'static str, &Summary); 2] {
        [("first", self.before), ("second", self.after)]
    }
}

pub(super) fn is_cut(run: &Summary) -> bool {
    run.truncated == Some(true)
}

/// A launch that failed is taken to last as long as the others.
pub(super) fn total_ns(kernel: &Kernel) -> Option<f64> {
    Some(mean_ns(kernel)? * kernel.launches as f64)
}

pub(super) fn time<'a>(kernels: impl IntoIterator<Item = &'a Kernel>) -> f64 {
    kernels.into_iter().filter_map(total_ns).sum()
}

fn launches(kernels: &[Kernel]) -> f64 {
    kernels.iter().map(|kernel| kernel.launches as f64).sum()
}

pub(super) fn short_name(kernel: &Kernel) -> String {
    shortened([kernel.name.as_str()], NAME_WIDTH).concat()
}
