//! From a trace's events to its figures.

mod host;

use std::cmp::Reverse;

use crate::figures::{Gap, Gpu, MOST_GAPS, MOST_NAMES, Metric, Place, Tally, Timeline, WallClock};
use crate::text::label;
use crate::trace::{Device, Event, Kind, Map, Thread, Trace};
use crate::{headline, straggler};
use host::{Hole, Host};

impl Timeline {
    pub fn of(trace: &Trace) -> Self {
        let (window, host) = (trace.window(), Host::of(trace));
        let mut longest = Vec::new();
        let gpus = Vec::from_iter(trace.devices.iter().enumerate().map(|(place, device)| {
            let mut gpu = busy_times(device);
            gpu.place.rank = trace.rank_on(device);
            holes(device, window, |hole, is_between| {
                host.explain(hole, &mut gpu.idle);
                if is_between {
                    keep_longest(&mut longest, hole, place);
                }
            });
            gpu
        }));
        let name_of = |event: &Event| label(trace.name(event));
        let gaps = longest.into_iter().map(|(hole, place)| {
            let (range, call) = host.under(hole);
            Gap {
                place: gpus[place].place.clone(),
                start_ns: hole.start.abs_diff(window.0),
                duration_ns: hole.duration(),
                range: range.map(name_of),
                call: call.map(name_of),
                call_ns: call.map(|call| call.overlap(hole.start, hole.end)),
            }
        });
        let metrics = trace.series.iter().filter_map(|series| {
            let gpu = gpus.iter().find(|gpu| gpu.place.device == series.device);
            Some(Metric {
                place: Place {
                    member: None,
                    device: series.device,
                    rank: gpu.and_then(|gpu| gpu.place.rank),
                },
                name: series.name.clone(),
                mean: (series.mean()? * 100.0).round() / 100.0,
                max: series.max,
            })
        });
        let mut timeline = Self {
            window_ns: window.1.abs_diff(window.0),
            window_start: (trace.epoch_ns).and_then(|it| WallClock::at(it.checked_add(window.0)?)),
            last_third_percent: last_third_percent(trace),
            gaps: gaps.collect(),
            apis: tallies(trace, |it| &it.calls),
            ranges: tallies(trace, |it| &it.ranges),
            metrics: metrics.collect(),
            straggler: straggler::find(&gpus),
            gpus,
            ..Self::default()
        };
        timeline.headline = headline::of(&timeline);
        timeline
    }
}

/// The length of a union of events that come in the order of their starts.
#[derive(Clone, Copy)]
struct Union {
    reached: i64,
    ns: u64,
}

impl Union {
    const EMPTY: Self = Self {
        reached: i64::MIN,
        ns: 0,
    };

    fn add(&mut self, event: &Event) {
        self.ns += event.overlap(self.reached, event.end);
        self.reached = self.reached.max(event.end);
    }
}

fn last_third_percent(trace: &Trace) -> Option<f64> {
    let end = trace.end?;
    let start = end / 3 * 2;
    let busy = |device: &Device| {
        let mut kernels = Union {
            reached: start,
            ns: 0,
        };
        let launches = device.operations.iter().filter(|it| it.kind.is_launch());
        launches.for_each(|it| kernels.add(&it.event));
        kernels.ns
    };
    let share = trace.devices.iter().map(busy).max()? as f64 / (end - start) as f64;
    Some((share.min(1.0) * 1e4).round() / 100.0)
}

fn busy_times(device: &Device) -> Gpu {
    let [
        mut busy,
        mut launches,
        mut compute,
        mut communication,
        mut copies,
    ] = [Union::EMPTY; 5];
    let mut gpu = Gpu::default();
    for it in &device.operations {
        busy.add(&it.event);
        if it.kind.is_launch() {
            launches.add(&it.event);
        }
        match it.kind {
            Kind::Kernel | Kind::Graph => compute.add(&it.event),
            Kind::Copy => copies.add(&it.event),
            Kind::Memset => {}
            Kind::Communication => {
                communication.add(&it.event);
                let all = &mut gpu.collectives;
                all.count += 1;
                all.total_ns = all.total_ns.saturating_add(it.event.duration());
                all.max_ns = all.max_ns.max(it.event.duration());
            }
        }
    }
    gpu.place.device = device.id;
    Gpu {
        busy_ns: busy.ns,
        compute_ns: compute.ns,
        copy_ns: copies.ns,
        copy_bytes: device.copy_bytes,
        communication_ns: communication.ns,
        exposed_communication_ns: launches.ns - compute.ns,
        ..gpu
    }
}

/// Visits all of the window in which the GPU runs nothing, and says whether that is between two operations.
fn holes<'a>(device: &'a Device, window: (i64, i64), mut visit: impl FnMut(Hole<'a>, bool)) {
    let mut visit = |start, end, operation, is_between| {
        let hole = Hole {
            start,
            end,
            operation,
        };
        if start < end {
            visit(hole, is_between);
        }
    };
    let mut reached = window.0;
    for (place, operation) in device.operations.iter().enumerate() {
        visit(reached, operation.event.start, operation, place > 0);
        reached = reached.max(operation.event.end);
    }
    if let Some(last) = device.operations.last() {
        visit(reached, window.1, last, false);
    }
}

fn keep_longest<'a>(longest: &mut Vec<(Hole<'a>, usize)>, hole: Hole<'a>, gpu: usize) {
    let place = longest.partition_point(|(kept, _)| kept.duration() >= hole.duration());
    if place < MOST_GAPS {
        longest.insert(place, (hole, gpu));
        longest.truncate(MOST_GAPS);
    }
}

fn tallies(trace: &Trace, events: fn(&Thread) -> &[Event]) -> Vec<Tally> {
    let mut sums = Map::default();
    for thread in &trace.threads {
        for event in events(thread) {
            let (count, total_ns, longest) =
                sums.entry(event.name).or_insert((0, 0u64, (event, thread)));
            (*count, *total_ns) = (*count + 1, total_ns.saturating_add(event.duration()));
            if event.duration() > longest.0.duration() {
                *longest = (event, thread);
            }
        }
    }
    let mut sums = Vec::from_iter(sums.into_values());
    sums.sort_unstable_by_key(|(_, total_ns, (event, _))| (Reverse(*total_ns), event.name));
    let tally = |(count, total_ns, (longest, thread)): (u64, u64, (&Event, &Thread))| {
        let begun = (thread.ranges).partition_point(|range| range.start <= longest.start);
        let around = (thread.ranges[..begun].iter().rev())
            .find(|range| range.end >= longest.end && range.name != longest.name);
        Tally {
            name: label(trace.name(longest)),
            count,
            total_ns,
            max_ns: longest.duration(),
            longest_in: around.map(|range| label(trace.name(range))),
        }
    };
    sums.into_iter().take(MOST_NAMES).map(tally).collect()
}
