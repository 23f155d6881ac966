//! One GPU's figures and headline.

use gpuprof_timeline::{Bound, Timeline};
use proptest::prelude::*;

use crate::made_up::Program;

#[test]
fn each_kind_of_program_gets_its_headline() {
    type Step = fn(&mut Program, i64) -> &mut Program;
    #[rustfmt::skip]
    let cases: [(i64, Step, Option<Bound>, &str); 15] = [
        (1000, |p, t| p.launch("gemm", t, 990), Some(Bound::Kernels), "99% running kernels"),
        (1000, |p, t| p.launch("graph", t, 990), Some(Bound::Kernels), "99% running kernels"),
        (20, |p, t| p.launch("add", t, 2), Some(Bound::Launches), "90% idle between launches"),
        (1000, |p, t| p.launch("add", t, 100).run("copy", t + 50, 950), Some(Bound::Copies), "90% only copying"),
        (50, |p, t| p.launch("add", t, 5).call("cudaStreamSynchronize", t, 15), Some(Bound::Synchronisation), "90% idle around"),
        // Queued long before, and held for an event.
        (1000, |p, t| p.call("cudaLaunchKernel", -9, 1).run("add", t, 100), Some(Bound::Synchronisation), "90% idle around"),
        (9000, |p, t| p.launch("add", t, 900).call("cudaStreamSynchronize", t, 910), Some(Bound::Host), "90% idle while the host"),
        (1000, |p, t| p.launch("add", t, 100).run("nccl", t, 1000), Some(Bound::Communication), "90% only communicating"),
        (1000, |p, t| p.launch("gemm", t, 500), Some(Bound::Host), "50% running kernels"),
        (9000, |p, t| p.call("cudaLaunchKernel", t - 8000, 8000).run("add", t, 900), Some(Bound::Host), "90% idle while the host"),
        (1000, |p, t| p.launch("gemm", t, 400).run("copy", t + 400, 300), None, "no cause stands out"),
        (1000, |p, t| p.run("gemm", t, 100), None, "does not say why the GPU is idle"),
        (1000, |p, t| p.launch("add", t, 100).overhead("Buffer Flush", t + 100, 890), None, "does not say why the GPU is idle"),
        (1000, |p, t| p.launch("add", t, 100).overhead("Lazy Function Loading", t + 100, 890), Some(Bound::Host), "90% idle while the host"),
        (1000, |p, t| p.launch("add", t, 100).overhead("Unknown", t + 100, 890), Some(Bound::Host), "90% idle while the host"),
    ];
    for (period, step, bound, words) in cases {
        let mut program = Program::default();
        for nth in 0..500 {
            step(&mut program, nth * period);
        }
        let headline = program.timeline().headline;
        let said = format!("{} {}", headline.text, headline.evidence);
        assert!(
            headline.bound == bound && said.contains(words),
            "{words}: {said}"
        );
    }
}

#[test]
fn only_kernels_count_towards_the_last_third_of_a_recording() {
    for (operations, percent) in [
        (&[("init", 0, 200)][..], 0.0),
        (
            &[("cast", 210, 2), ("copy", 212, 80), ("memset", 295, 5)],
            2.0,
        ),
        (&[("gemm", 150, 100), ("nccl", 240, 20)], 60.0),
        (&[("graph", 0, 400)], 100.0),
    ] {
        let mut program = Program::default();
        for (name, start, length) in operations {
            program.run(name, *start, *length);
        }
        let mut trace = program.trace();
        assert_eq!(Timeline::of(&trace).last_third_percent, None);
        trace.end = Some(300_000);
        assert_eq!(Timeline::of(&trace).last_third_percent, Some(percent));
    }
}

#[test]
fn a_gap_names_its_innermost_range_and_its_call() {
    let mut program = Program::default();
    program
        .range("setup", -900, 500)
        .call("cudaHostAlloc", -800, 300);
    program
        .range("step", 0, 9000)
        .range("load weights\n", 50, 4000)
        .range("tiny", 200, 9);
    program
        .launch("a", 0, 100)
        .call("cudaMalloc", 500, 2000)
        .launch("b", 5100, 100)
        .launch("c", 5300, 1);
    let timeline = Timeline::of(&program.trace());
    let gaps = timeline.gaps.iter().map(|gap| {
        let (range, call) = (gap.range.as_deref().unwrap(), gap.call.as_deref().unwrap());
        (gap.start_ns / 1000, gap.duration_ns / 1000, range, call)
    });
    assert_eq!(
        Vec::from_iter(gaps),
        [
            (100, 5000, "load weights ", "cudaMalloc"),
            (5200, 100, "step", "cudaLaunchKernel")
        ]
    );
    let before = &timeline.apis[1];
    assert_eq!(
        (&*before.name, before.longest_in.as_deref()),
        ("cudaHostAlloc", Some("setup"))
    );
    assert_eq!(
        (timeline.apis[2].count, timeline.apis[2].total_ns),
        (3, 12_000)
    );
    assert!(!serde_json::to_string(&timeline).unwrap().contains("Zq81"));
}

const NAMES: [&str; 5] = ["gemm", "graph", "nccl", "copy", "memset"];
const CALLS: [&str; 4] = [
    "cudaLaunchKernel",
    "cudaMemcpy",
    "cudaDeviceSynchronize",
    "cudaFree",
];

proptest! {
    #[test]
    fn unions_agree_with_counting_each_moment_and_all_idle_time_is_explained_once(
        operations in prop::collection::vec((0..5usize, 0..2000i64, 0..200i64, 0..4usize, 0..2000i64), 1..30),
    ) {
        let mut program = Program::default();
        for &(name, start, length, call, called) in &operations {
            program.call(CALLS[call], called, length).overhead("flush", start, 30).run(NAMES[name], start, length);
        }
        let timeline = program.timeline();
        let count = |holds: fn([bool; 5]) -> bool| {
            let running = |now| std::array::from_fn(|name| {
                operations.iter().any(|it| it.0 == name && (it.1..it.1 + it.2).contains(&now))
            });
            1000 * (0..2200).filter(|now| holds(running(*now))).count() as u64
        };
        let gpu = &timeline.gpus[0];
        prop_assert_eq!(
            [gpu.busy_ns, gpu.copy_ns, gpu.communication_ns, gpu.exposed_communication_ns, gpu.window_ns()],
            [
                count(|it| it.contains(&true)),
                count(|it| it[3]),
                count(|it| it[2]),
                count(|it| it[2] && !it[0] && !it[1]),
                timeline.window_ns,
            ]
        );
    }
}
