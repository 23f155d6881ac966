//! One timeline for a job whose members were recorded apart.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::figures::{MOST_GAPS, MOST_NAMES, Place, Tally, Timeline};
use crate::text::label;
use crate::{headline, straggler};

/// A pod of a session, or one file of a job.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    /// It is used if the member has one GPU. With several, it numbers a node and not a process.
    pub rank: Option<u32>,
}

impl Timeline {
    /// Members are placed by their nodes' clocks. Unless all have one, they are taken to start together.
    pub fn of_members(mut members: Vec<(Member, Self)>) -> Self {
        let starts: Option<Vec<_>> = members.iter().map(|(_, it)| it.window_start).collect();
        let mut whole = Self {
            window_start: starts.and_then(|all| all.into_iter().min_by_key(|it| it.ns())),
            ..Self::default()
        };
        for (member, timeline) in &mut members {
            let rank = member.rank.filter(|_| timeline.gpus.len() == 1);
            let claim = |place: &mut Place| {
                place.member = Some(label(&member.name));
                place.rank = place.rank.or(rank);
            };
            let both = timeline.window_start.zip(whole.window_start);
            let offset = both.map_or(0, |(own, first)| own.ns() - first.ns());
            whole.window_ns = (whole.window_ns).max(offset.saturating_add(timeline.window_ns));
            timeline.gpus.iter_mut().for_each(|it| claim(&mut it.place));
            (timeline.metrics.iter_mut()).for_each(|it| claim(&mut it.place));
            for gap in &mut timeline.gaps {
                claim(&mut gap.place);
                gap.start_ns = gap.start_ns.saturating_add(offset);
            }
            whole.gpus.append(&mut timeline.gpus);
            whole.gaps.append(&mut timeline.gaps);
            whole.apis.append(&mut timeline.apis);
            whole.ranges.append(&mut timeline.ranges);
            whole.metrics.append(&mut timeline.metrics);
        }
        if whole.gpus.iter().all(|gpu| gpu.place.rank.is_some()) {
            whole.gpus.sort_by_key(|gpu| gpu.place.rank);
        }
        whole.gaps.sort_by_key(|gap| Reverse(gap.duration_ns));
        whole.gaps.truncate(MOST_GAPS);
        (whole.apis, whole.ranges) = (by_name(whole.apis), by_name(whole.ranges));
        whole.straggler = straggler::find(&whole.gpus);
        whole.headline = headline::of(&whole);
        whole
    }

    /// Whether there was a moment at which all were being recorded, and no rank comes twice.
    /// Without clocks, ranks must show it.
    pub fn ran_together(members: &[&Self]) -> bool {
        let mut ranks = members.iter().flat_map(|it| it.ranks());
        let mut seen = BTreeSet::new();
        if members.len() < 2 || !ranks.all(|rank| seen.insert(rank)) {
            return false;
        }
        let span = |it: &&Self| {
            let start = it.window_start?.ns();
            Some((start, start.saturating_add(it.window_ns)))
        };
        match members.iter().map(span).collect::<Option<Vec<_>>>() {
            Some(spans) => spans.iter().map(|it| it.0).max() <= spans.iter().map(|it| it.1).min(),
            None => members.iter().all(|it| !it.ranks().is_empty()),
        }
    }

    /// The same, with a sign that they are no separate runs side by side: each has a rank, or each
    /// communicates.
    pub fn are_one_job(members: &[&Self]) -> bool {
        let all = |holds: fn(&Self) -> bool| members.iter().all(|it| holds(it));
        let communicate = all(|it| it.gpus.iter().any(|gpu| gpu.collectives.count > 0));
        let are_copies = members.windows(2).all(|pair| pair[0] == pair[1]);
        Self::ran_together(members)
            && (all(|it| !it.ranks().is_empty()) || communicate && !are_copies)
    }

    fn ranks(&self) -> BTreeSet<u32> {
        self.gpus.iter().filter_map(|gpu| gpu.place.rank).collect()
    }
}

fn by_name(tallies: Vec<Tally>) -> Vec<Tally> {
    let mut sums = BTreeMap::<String, Tally>::new();
    for tally in tallies {
        let sum = sums.entry(tally.name.clone()).or_default();
        let count = sum.count.saturating_add(tally.count);
        let total_ns = sum.total_ns.saturating_add(tally.total_ns);
        if tally.max_ns >= sum.max_ns {
            *sum = tally;
        }
        (sum.count, sum.total_ns) = (count, total_ns);
    }
    let mut sums = Vec::from_iter(sums.into_values());
    sums.sort_by_key(|sum| Reverse(sum.total_ns));
    sums.truncate(MOST_NAMES);
    sums
}
