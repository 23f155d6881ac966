//! The rules of `gpuprof diff`.

use gpuprof_nsight::{Kernel, Summary};
use gpuprof_results::diff::{Comparison, Percent, Rules, Verdict, compare_with};
use gpuprof_results::terminal;

use crate::made_up::{squeezed, summary, timed};

fn rules(ignore_under: &str) -> Rules {
    Rules {
        threshold: Percent::DEFAULT_THRESHOLD,
        ignore_under: ignore_under.parse().unwrap(),
    }
}

fn run(kernels: &[(&str, f64)]) -> Summary {
    summary(kernels.iter().map(|&(name, ns)| timed(name, &[ns])))
}

fn diff(before: &Summary, after: &Summary) -> Comparison {
    compare_with(before, after, &[], rules("0%"))
}

fn warned(comparison: &Comparison) -> Vec<&str> {
    let warnings = comparison.warnings.iter();
    warnings.map(|warning| warning.field).collect()
}

#[test]
fn a_kernels_verdict_goes_by_its_mean_and_its_spread() {
    #[rustfmt::skip]
    let cases: [(&[f64], &[f64], Verdict); 8] = [
        (&[100.], &[105.], Verdict::Same),
        (&[100.], &[105.1], Verdict::Slower),
        (&[100.], &[94.], Verdict::Faster),
        // More launches are not slower launches, though the run is slower.
        (&[100.], &[100., 100., 100.], Verdict::Same),
        // One launch was disturbed.
        (&[100., 101., 102.], &[100., 101., 160.], Verdict::Noise),
        // All moved, however wide they are spread.
        (&[100., 140., 180.], &[110., 154., 198.], Verdict::Slower),
        // The kernel runs on two sizes, and the larger got slower.
        (&[10., 10., 10., 900.], &[10., 10., 10., 1100.], Verdict::Slower),
        (&[0.], &[5.], Verdict::Unknown),
    ];
    for (before, after, verdict) in cases {
        let [old, new] = [before, after].map(|times| summary([timed("k", times)]));
        let comparison = diff(&old, &new);
        assert_eq!(comparison.kernels[0].verdict, verdict, "{after:?}");
        let is_worse = verdict == Verdict::Slower || after.len() > before.len();
        let regression = (verdict != Verdict::Unknown).then_some(is_worse);
        assert_eq!(comparison.regression, regression, "{after:?}");
    }
}

#[test]
fn one_slower_kernel_is_a_regression_though_the_total_fell_unless_it_is_ignored() {
    let before = run(&[("big", 1000.0), ("small", 5.0)]);
    let after = run(&[("big", 800.0), ("small", 7.0)]);
    let comparison = diff(&before, &after);
    assert_eq!(comparison.regression, Some(true));
    assert_eq!(comparison.kernels[0].name, "small");
    let lenient = compare_with(&before, &after, &[], rules("1%"));
    assert_eq!(lenient.kernels[0].verdict, Verdict::Ignored);
    assert_eq!(lenient.regression, Some(false));
}

#[test]
fn where_kernels_came_or_went_the_total_is_judged() {
    let before = run(&[("void old(int)", 100.0), ("same", 100.0)]);
    let after = |ns| run(&[("void new(int)", ns), ("same", 100.0)]);
    assert_eq!(diff(&before, &after(104.0)).regression, Some(false));
    let slower = diff(&before, &after(150.0));
    assert_eq!(slower.regression, Some(true));
    assert_eq!(
        squeezed(&terminal::of_comparison(&slower, false))[..4],
        [
            "KERNEL LAUNCHES SHARE BEFORE AFTER CHANGE VERDICT",
            "same 1 40.0% 100ns 100ns +0.0% same",
            "new 1 60.0% - 150ns - added",
            "old 1 50.0% 100ns - - removed",
        ]
    );
}

#[test]
fn a_kernel_that_gained_a_parameter_is_still_compared_but_overloads_are_not_guessed() {
    let after = run(&[("void k(int, bool)", 200.0)]);
    let gained = diff(&run(&[("void k(int)", 100.0)]), &after);
    assert_eq!(gained.kernels[0].change_percent, Some(100.0));
    let overloads = diff(&run(&[("k(int)", 100.0), ("k(long)", 100.0)]), &after);
    assert_eq!((overloads.kernels.len(), overloads.removed.len()), (0, 2));
}

#[test]
fn a_missing_time_is_no_pass() {
    let untimed = summary([Kernel {
        duration_ns: None,
        ..timed("k", &[1.0])
    }]);
    let comparison = diff(&run(&[("k", 1.0)]), &untimed);
    assert_eq!(comparison.regression, None);
    assert_eq!(warned(&comparison), ["durationNs"]);
}

#[test]
fn what_differs_in_the_environment_is_named_and_what_is_unknown_is_not() {
    let (mut before, mut after) = (run(&[("k", 1.0)]), run(&[("k", 1.0)]));
    assert_eq!(warned(&diff(&before, &after)), [""; 0]);
    let (old, new) = (&mut before.environment, &mut after.environment);
    new.gpu = Some("GPU B".into());
    new.driver = Some("580".into());
    (old.tool, new.tool) = (Some("ncu 1".into()), Some("nsys 1".into()));
    (old.sm_clock_hz, new.sm_clock_hz) = (Some(1e9), Some(1.1e9));
    (old.dram_clock_hz, new.dram_clock_hz) = (Some(1e9), Some(1.01e9));
    let comparison = diff(&before, &after);
    assert_eq!(warned(&comparison), ["gpu", "tool", "smClockHz"]);
    let text = terminal::of_comparison(&comparison, false);
    assert!(text.contains("Warning: The SM clock differs: 1000 MHz, then 1100 MHz."));
}
