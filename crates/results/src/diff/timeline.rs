//! Two timelines, figure by figure.

use gpuprof_timeline::{Gpu, Headline, Tally, Timeline};
use itertools::Itertools;
use serde::Serialize;

use super::change::growth;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TimelineChange {
    pub before: Headline,
    pub after: Headline,
    pub window_ns: Figure,
    pub longest_gap_ns: Figure,
    pub gpus: Vec<GpuChange>,
    /// These have what moved most first. A name that only one run lists has no figure in the other.
    pub apis: Vec<Named>,
    pub ranges: Vec<Named>,
    /// Means over all GPUs.
    pub metrics: Vec<Named>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figure {
    pub before: Option<f64>,
    pub after: Option<f64>,
    pub change_percent: Option<f64>,
}

impl Figure {
    fn new([before, after]: [Option<f64>; 2]) -> Self {
        Self {
            before,
            after,
            change_percent: growth(before, after),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub figure: Figure,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuChange {
    pub name: String,
    pub busy_ns: Figure,
    pub idle_ns: Figure,
    pub copy_ns: Figure,
    pub copy_bytes: Figure,
    pub communication_ns: Figure,
    pub exposed_communication_ns: Figure,
}

impl GpuChange {
    fn of(sides: [Option<&Gpu>; 2]) -> Self {
        let of =
            |part: fn(&Gpu) -> u64| Figure::new(sides.map(|gpu| gpu.map(|gpu| part(gpu) as f64)));
        let latest = sides[1].or(sides[0]);
        Self {
            name: latest.map(|gpu| gpu.place.to_string()).unwrap_or_default(),
            busy_ns: of(|it| it.busy_ns),
            idle_ns: of(|it| it.idle.total_ns()),
            copy_ns: of(|it| it.copy_ns),
            copy_bytes: of(|it| it.copy_bytes),
            communication_ns: of(|it| it.communication_ns),
            exposed_communication_ns: of(|it| it.exposed_communication_ns),
        }
    }
}

impl TimelineChange {
    pub(super) fn of(before: &Timeline, after: &Timeline) -> Self {
        let sides = [before, after];
        let ns = |part: fn(&Timeline) -> u64| Figure::new(sides.map(|it| Some(part(it) as f64)));
        let times = |list: fn(&Timeline) -> &[Tally]| {
            let sides = sides.map(|it| list(it).iter().map(|it| (&*it.name, it.total_ns as f64)));
            let moved = |it: &Figure| it.after.unwrap_or(0.0) - it.before.unwrap_or(0.0);
            by_name(sides.map(Vec::from_iter), moved)
        };
        let means = sides.map(|it| it.metrics.iter().map(|it| (&*it.name, it.mean)).collect());
        Self {
            before: before.headline.clone(),
            after: after.headline.clone(),
            window_ns: ns(|it| it.window_ns),
            longest_gap_ns: ns(|it| it.gaps.first().map_or(0, |gap| gap.duration_ns)),
            gpus: paired(sides).into_iter().map(GpuChange::of).collect(),
            apis: times(|it| &it.apis),
            ranges: times(|it| &it.ranges),
            metrics: by_name(means, |it| it.change_percent.unwrap_or(0.0)),
        }
    }
}

/// Pods and device numbers change from run to run. So GPUs go by rank, or else by their order.
fn paired(sides: [&Timeline; 2]) -> Vec<[Option<&Gpu>; 2]> {
    let ranks = sides.map(|it| {
        it.gpus
            .iter()
            .map(|gpu| gpu.place.rank)
            .collect::<Option<Vec<_>>>()
    });
    let keys = match ranks {
        [Some(old), Some(new)]
            if old.iter().all_unique()
                && new.iter().all_unique()
                && old.iter().any(|rank| new.contains(rank)) =>
        {
            [old, new]
        }
        _ => sides.map(|it| (0..it.gpus.len() as u32).collect()),
    };
    let find =
        |side: usize, key| Some(&sides[side].gpus[keys[side].iter().position(|it| it == key)?]);
    let all = keys.iter().flatten().unique();
    all.map(|key| [find(0, key), find(1, key)]).collect()
}

/// A name that comes several times on one side has their mean.
fn by_name(sides: [Vec<(&str, f64)>; 2], moved: fn(&Figure) -> f64) -> Vec<Named> {
    let names = sides.iter().flatten().map(|(name, _)| *name).unique();
    let named = names.map(|name| {
        let means = sides.each_ref().map(|side| {
            let values = side.iter().filter(|it| it.0 == name).map(|it| it.1);
            let count = values.clone().count() as f64;
            values.sum1::<f64>().map(|sum| sum / count)
        });
        Named {
            name: name.into(),
            figure: Figure::new(means),
        }
    });
    let size = |it: &Named| moved(&it.figure).abs();
    named
        .sorted_by(|a, b| size(b).total_cmp(&size(a)))
        .collect()
}
