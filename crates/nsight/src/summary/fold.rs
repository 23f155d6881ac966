//! Folds the summaries of a session's members into one. They come one at a time, since there can be hundreds.

use std::collections::BTreeMap;

use gpuprof_timeline::{Member, Timeline};

use super::times::{longest_first, ratio, summary_of};
use super::traced::listed;
use super::{Environment, Kernel, MemberSummary, Summary, Totals};

/// Bounds what is kept, since each summary comes from a tenant's pod. The shortest kernels go first.
const MAX_KERNELS: usize = 4096;
const MAX_NAME_BYTES: usize = 4096;
/// As JSON. That of eight GPUs with their metrics has about 50 KiB.
const MAX_TIMELINE_BYTES: usize = 256 << 10;

/// A trace has only counts and times, so only those are folded.
#[derive(Default)]
pub struct Fold {
    members: Vec<MemberSummary>,
    environment: Option<Environment>,
    totals: Option<Totals>,
    kernels: BTreeMap<String, Kernel>,
    timelines: Vec<(Member, Timeline)>,
    truncated: Option<bool>,
}

impl Fold {
    /// For a window in running pods. Their programs go on, so its totals are those of a part.
    pub fn of_pods() -> Self {
        Self {
            truncated: Some(true),
            ..Self::default()
        }
    }

    pub fn add(&mut self, mut member: MemberSummary, summary: Option<Summary>) {
        let Some(summary) = summary else {
            (member.failure).get_or_insert_with(|| "its summary could not be read".into());
            return self.members.push(member);
        };
        (member.launches, member.duration_ns) =
            (Some(summary.totals.launches), summary.totals.duration_ns);
        let (name, rank) = (member.pod.clone(), member.rank);
        let fits =
            |it: &Timeline| serde_json::to_vec(it).is_ok_and(|it| it.len() <= MAX_TIMELINE_BYTES);
        (self.timelines).extend(
            summary
                .timeline
                .filter(fits)
                .map(|it| (Member { name, rank }, it)),
        );
        self.members.push(member);
        self.truncated = self.truncated.max(summary.truncated);
        match &mut self.environment {
            Some(all) => add_environment(all, summary.environment),
            none => *none = Some(summary.environment),
        }
        if summary.totals.launches > 0 {
            let more = summary.totals;
            self.totals = Some(match self.totals.take() {
                None => more,
                Some(all) => Totals {
                    launches: all.launches.saturating_add(more.launches),
                    measured_launches: both(
                        all.measured_launches,
                        more.measured_launches,
                        u64::saturating_add,
                    ),
                    duration_ns: both(all.duration_ns, more.duration_ns, |a, b| a + b),
                    ..Totals::default()
                },
            });
        }
        for mut kernel in summary.kernels {
            for name in (kernel.follows.iter_mut().chain(&mut kernel.mangled_name))
                .chain([&mut kernel.name])
            {
                *name = name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned();
            }
            let kernel = match self.kernels.remove(&kernel.name) {
                Some(so_far) => add_kernel(so_far, &kernel),
                None => Kernel {
                    measured_launches: kernel.measured_launches,
                    median_ns: kernel.median_ns,
                    min_ns: kernel.min_ns,
                    max_ns: kernel.max_ns,
                    stddev_ns: kernel.stddev_ns,
                    duration_ns: kernel.duration_ns,
                    launches: kernel.launches,
                    name: kernel.name,
                    mangled_name: kernel.mangled_name,
                    follows: kernel.follows,
                    ..Kernel::default()
                },
            };
            self.kernels.insert(kernel.name.clone(), kernel);
        }
        if self.kernels.len() > MAX_KERNELS {
            let all = std::mem::take(&mut self.kernels).into_values().collect();
            let longest = longest_first(all).into_iter().take(MAX_KERNELS);
            self.kernels = longest.map(|it| (it.name.clone(), it)).collect();
        }
    }

    pub fn finish(self) -> Summary {
        let totals = self.totals.unwrap_or_default();
        let mut kernels = Vec::from_iter(self.kernels.into_values());
        for kernel in &mut kernels {
            kernel.stddev_ns = ratio(kernel.stddev_ns, Some(1.0));
        }
        let failed = self
            .members
            .iter()
            .filter(|it| it.failure.is_some())
            .count();
        Summary {
            truncated: self.truncated,
            failure: (failed > 0)
                .then(|| format!("{failed} of {} members failed", self.members.len())),
            members: self.members,
            timeline: (!self.timelines.is_empty()).then(|| Timeline::of_members(self.timelines)),
            ..summary_of(self.environment.unwrap_or_default(), totals, kernels)
        }
    }
}

fn both<T>(a: Option<T>, b: Option<T>, combine: impl FnOnce(T, T) -> T) -> Option<T> {
    Some(combine(a?, b?))
}

/// Lists what the members differ in.
fn add_environment(all: &mut Environment, more: Environment) {
    let counts = all.gpu_count.into_iter().chain(more.gpu_count);
    all.gpu_count = counts.reduce(u64::saturating_add);
    for (list, own) in [
        (&mut all.gpu, more.gpu),
        (&mut all.compute_capability, more.compute_capability),
        (&mut all.driver, more.driver),
        (&mut all.cuda, more.cuda),
        (&mut all.tool, more.tool),
        (&mut all.image, more.image),
    ] {
        if list.iter().chain(&own).map(String::len).sum::<usize>() < MAX_NAME_BYTES {
            *list = listed(list.iter().chain(&own).flat_map(|it| it.split(", ")));
        }
    }
}

/// The median of all the launches does not follow from each member's, so it is left out.
fn add_kernel(a: Kernel, b: &Kernel) -> Kernel {
    let measured = a.measured().saturating_add(b.measured());
    let duration_ns = both(a.duration_ns, b.duration_ns, |a, b| a + b);
    let mean = duration_ns.map(|it| it / measured as f64);
    // A part's squared distances from the mean of the whole.
    let squares = |part: &Kernel| {
        let count = part.measured() as f64;
        let spread = if count > 1.0 { part.stddev_ns? } else { 0.0 };
        Some(spread.powi(2) * (count - 1.0) + count * (part.duration_ns? / count - mean?).powi(2))
    };
    let variance = both(squares(&a), squares(b), |a, b| {
        (a + b) / (measured as f64 - 1.0)
    });
    Kernel {
        launches: a.launches.saturating_add(b.launches),
        measured_launches: Some(measured),
        min_ns: both(a.min_ns, b.min_ns, f64::min),
        max_ns: both(a.max_ns, b.max_ns, f64::max),
        stddev_ns: variance.map(f64::sqrt).filter(|it| it.is_finite()),
        duration_ns,
        name: a.name,
        mangled_name: a.mangled_name,
        follows: a.follows,
        ..Kernel::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::LaunchFigures;
    use crate::summary::tally::Tally;

    fn trace(launches: &[(&str, f64)]) -> Summary {
        let mut tally = Tally::default();
        for (name, ns) in launches {
            let figures = LaunchFigures {
                duration_ns: Some(*ns),
                ..LaunchFigures::default()
            };
            tally.add(name, &figures);
        }
        tally.finish(Environment {
            gpu: Some("L20".into()),
            gpu_count: Some(1),
            ..Environment::default()
        })
    }

    fn fold(summaries: impl IntoIterator<Item = Option<Summary>>) -> Summary {
        let mut fold = Fold::default();
        for summary in summaries {
            fold.add(MemberSummary::default(), summary);
        }
        fold.finish()
    }

    #[test]
    fn the_fold_is_the_summary_of_all_the_launches_but_for_medians() {
        let parts: [&[_]; 4] = [
            &[("gemm", 10.0), ("gemm", 30.0), ("add", 1.0)],
            &[],
            &[("gemm", 80.0)],
            &[("gemm", 7.0), ("copy", 200.0)],
        ];
        let (folded, mut whole) = (
            fold(parts.map(|it| Some(trace(it)))),
            trace(&parts.concat()),
        );
        assert_eq!(folded.totals, whole.totals);
        let spread = (
            folded.kernels[1].stddev_ns.unwrap(),
            whole.kernels[1].stddev_ns.unwrap(),
        );
        assert!((spread.0 - spread.1).abs() < 1e-3, "{spread:?}");
        (whole.kernels[1].median_ns, whole.kernels[1].stddev_ns) = (None, Some(spread.0));
        assert_eq!(folded.kernels, whole.kernels);
        let environment = (
            folded.environment.gpu.as_deref(),
            folded.environment.gpu_count,
        );
        assert_eq!(
            (environment, folded.failure),
            ((Some("L20"), Some(4)), None)
        );
    }

    #[test]
    fn a_member_with_no_summary_is_listed_and_the_rest_are_kept() {
        let folded = fold([None, Some(trace(&[("gemm", 5.0)]))]);
        let launches = Vec::from_iter(folded.members.iter().map(|it| it.launches));
        assert_eq!((launches, folded.totals.launches), (vec![None, Some(1)], 1));
        assert_eq!(folded.failure.as_deref(), Some("1 of 2 members failed"));
    }

    #[test]
    fn a_timeline_goes_under_its_own_members_name_and_one_that_is_too_large_is_left_out() {
        let mut fold = Fold::default();
        for (pod, claimed) in [("a", "b".into()), ("b", "b".repeat(MAX_TIMELINE_BYTES))] {
            let timeline = serde_json::json!({"gpus": [{"member": claimed}]});
            let summary = Summary {
                timeline: serde_json::from_value(timeline).unwrap(),
                ..trace(&[])
            };
            let member = MemberSummary {
                pod: pod.into(),
                ..MemberSummary::default()
            };
            fold.add(member, Some(summary));
        }
        let gpus = fold.finish().timeline.unwrap().gpus;
        assert_eq!(
            Vec::from_iter(gpus.iter().map(|it| it.place.member.as_deref())),
            [Some("a")]
        );
    }

    #[test]
    fn an_only_members_summary_can_be_folded_again() {
        let once = fold([Some(trace(&[("gemm", 5.0), ("gemm", 6.0)]))]);
        assert_eq!(
            (fold([Some(once.clone())]), once.kernels[0].median_ns),
            (once.clone(), Some(5.5))
        );
    }

    #[test]
    fn of_too_many_kernels_the_longest_are_kept() {
        let one = |at: usize| Some(trace(&[(&at.to_string(), at as f64)]));
        let folded = fold((1..=MAX_KERNELS + 2).map(one));
        assert_eq!(
            (folded.kernels.len(), &*folded.kernels[MAX_KERNELS - 1].name),
            (MAX_KERNELS, "3")
        );
    }
}
