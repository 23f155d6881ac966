//! What `gpuprof diff` says of two runs as wholes.

use gpuprof_nsight::{Kernel, Summary};
use gpuprof_results::diff::{Percent, Rules, compare_with};
use gpuprof_results::terminal;

use crate::made_up::{summary, timed};

/// Such as `gemm:2x1500 fill:1x1000`, for each kernel's launches and their nanoseconds. They run in a loop,
/// in that order.
fn run(text: &str) -> Summary {
    let mut kernels = Vec::from_iter(text.split(' ').map(|kernel| {
        let (name, rest) = kernel.split_once(':').unwrap();
        let (launches, ns) = rest.split_once('x').unwrap();
        timed(name, &vec![ns.parse().unwrap(); launches.parse().unwrap()])
    }));
    let mut names = Vec::from_iter(kernels.iter().map(|it| it.name.clone()));
    names.rotate_right(1);
    for (kernel, before) in kernels.iter_mut().zip(names) {
        kernel.follows = Some(before).filter(|it| *it != kernel.name);
    }
    summary(kernels)
}

fn cut(text: &str) -> Summary {
    Summary {
        truncated: Some(true),
        ..run(text)
    }
}

const PASS: &str = "No regression";
const WHOLE: &str = "Regression: the whole run";
const KERNEL: &str = "Regression: 1 kernel";
const LOST: &str = "No verdict: the second run lacks";
const CUT: &str = "No verdict: the limit cut";

/// Returns all that is printed.
#[track_caller]
fn assert_verdict(before: &Summary, after: &Summary, start: &str) -> String {
    let rules = Rules {
        threshold: Percent::DEFAULT_THRESHOLD,
        ignore_under: "0".parse().unwrap(),
    };
    let comparison = compare_with(before, after, &[], rules);
    let text = terminal::of_comparison(&comparison, false);
    assert!(
        text.lines().last().unwrap().starts_with(start),
        "{start}:\n{text}"
    );
    let regression = (!start.starts_with("No verdict")).then_some(start != PASS);
    assert_eq!(comparison.regression, regression, "{text}");
    text
}

#[test]
fn whatever_makes_the_run_slower_fails_and_fusing_passes() {
    for (before, after, verdict) in [
        ("a:2x32", "a:3x32 b:2x1400 c:2x900", WHOLE),
        ("a:2x100", "a:6x100", WHOLE),
        (
            "gemm:2x1500 fill:1x1000",
            "gemm2:2x15000 fill:2x1000",
            WHOLE,
        ),
        ("a:1x1000", "a:1x1000 b:1x40", PASS),
        // Renamed and slower, behind a kernel that got faster.
        ("a:1x1000 b:1x10", "a:1x800 b2:1x100", KERNEL),
        // Fused into a new kernel, into an old one, and in some places only.
        ("a:5x100 b:5x100 c:5x100", "abc:5x120", PASS),
        ("gemm:5x100 bias:5x30", "gemm:5x110", PASS),
        ("gemm:5x30 softmax:5x100", "gemm:5x60", PASS),
        ("gemm:9x100 bias:5x30", "gemm:4x100 both:5x110", PASS),
        ("a:5x100 b:5x100", "ab:5x220", WHOLE),
        ("a:5x100 b:5x100 c:5x10", "ab:5x120 c:5x20", KERNEL),
        ("a:1x900 b:1x100 c:1x10", "a:1x500 b:1x200", KERNEL),
        ("a:5x100 c:5x30 b:3x100 d:3x30", "a:5x110 b:3x110", PASS),
        // A kernel went, and one that is launched at other times got slower.
        ("a:5x100 init:1x900", "a:5x150", KERNEL),
        ("a:5x100 b:3x100 c:5x90", "a:5x110 b:3x130", KERNEL),
        // It lost more than the kernel that is launched with it took.
        ("a:5x100 b:5x10 init:1x400", "a:5x130", KERNEL),
        // Only one of the two can have taken the work.
        (
            "a:5x100 b:5x100 c:5x90",
            "a:5x110 b:5x130",
            "Regression: 2 kernels",
        ),
        // Rewritten, and a needless copy dropped.
        ("double:1x628", "float:1x32", PASS),
        ("a:5x100 copy:5x60", "a:5x100", PASS),
        ("a:6x100", "a:2x100", PASS),
        // The program stopped early.
        ("a:2x1420 b:2x90 c:2x32", "c:1x32", LOST),
        ("a:2x1420 b:2x90 c:2x32", "c:2x33 cleanup:1x5", LOST),
        ("a:1x400 b:1x300 c:1x300", "b:1x300 c:1x300", LOST),
        ("a:50x100 b:50x10", "a:2x100 b:1x10", LOST),
    ] {
        assert_verdict(&run(before), &run(after), verdict);
    }
}

#[test]
fn a_kernel_that_does_the_same_work_is_a_successor_however_fast_it_is() {
    let working = |text, flops| {
        let mut run = run(text);
        run.kernels[0].flops.fp32 = Some(flops);
        run
    };
    let naive = working("naive:10x9000", 1e9);
    assert_verdict(&naive, &working("tiled:10x90", 1e9), PASS);
    assert_verdict(&naive, &working("fill:10x90", 1e3), LOST);
    // One launch for the whole batch, or fewer and slower launches.
    assert_verdict(&naive, &working("naive:1x20000", 1e9), PASS);
    assert_verdict(&naive, &working("naive:8x10000", 8e8), KERNEL);
}

#[test]
fn a_slower_kernel_is_fused_only_if_it_gained_the_removed_kernels_work() {
    let working = |text, work: &[(f64, f64)]| {
        let mut run = run(text);
        for (kernel, &(flops, bytes)) in run.kernels.iter_mut().zip(work) {
            (kernel.flops.fp32, kernel.dram_bytes) = (Some(flops), Some(bytes));
        }
        run
    };
    let before = working("gemm(int):5x100 bias:5x30", &[(1e9, 1e6), (1e5, 4e5)]);
    for (after, flops, bytes, verdict) in [
        ("gemm(int):5x110", 1e9 + 1e5, 1e6, PASS),
        ("gemm(int):5x110", 1e9, 1.2e6, PASS),
        ("gemm(int,float):5x110", 1e9, 1e6, PASS),
        ("gemm(int):5x110", 1e9, 1e6, KERNEL),
        ("gemm(int):5x110", 1e9, 1.02e6, KERNEL),
        // Far more work than was removed.
        ("gemm(int):5x110", 1.1e9, 1e6, KERNEL),
    ] {
        let text = assert_verdict(&before, &working(after, &[(flops, bytes)]), verdict);
        assert_eq!(text.contains("fused"), verdict == PASS, "{text}");
    }

    // One kernel took the work, and its neighbour regressed.
    let work = [(1e9, 1e6), (1e9, 1e6), (1e5, 4e5)];
    let before = working("gemm:5x100 norm:5x100 bias:5x60", &work);
    let after = working("gemm:5x110 norm:5x120", &[(1e9 + 1e5, 1e6), work[1]]);
    assert_verdict(&before, &after, KERNEL);
}

#[test]
fn with_times_alone_only_a_removed_kernels_neighbour_is_fused() {
    let in_a_loop = |names: &str| run(&(names.replace(' ', ":5x100 ") + ":5x100"));
    let after = run("gemm:5x150 a:5x100 b:5x100");
    for (before, verdict) in [
        ("gemm gone a b", PASS),
        ("a gone gemm b", PASS),
        ("gemm a gone b", KERNEL),
        ("gemm a gone too b", KERNEL),
    ] {
        assert_verdict(&in_a_loop(before), &after, verdict);
    }
    // It lost more time than its direct neighbour took.
    let after = run("gemm:5x250 a:5x100 b:5x100");
    assert_verdict(&in_a_loop("gemm gone too a b"), &after, PASS);
    assert_verdict(&in_a_loop("gemm gone a too b"), &after, KERNEL);
}

#[test]
fn a_summary_with_no_order_gets_no_verdict_where_only_the_order_would_tell() {
    let stored = |text| {
        let mut run = run(text);
        run.kernels.iter_mut().for_each(|it| it.follows = None);
        run
    };
    let in_doubt = "No verdict: gemm is slower";
    let before = stored("gemm:5x100 a:5x100 gone:5x90 b:3x100");
    for (after, verdict) in [
        ("gemm:5x150 a:5x100 b:3x100", in_doubt),
        // No order would excuse these.
        ("gemm:5x195 a:5x50 b:3x100", KERNEL),
        ("gemm:5x150 a:5x100 b:3x120", KERNEL),
        ("gemm:5x120 a:5x120 b:3x100", "Regression: 2 kernels"),
        // And these need none.
        ("gemm:5x100 a:5x100 b:3x100", PASS),
        ("both:5x150 a:5x100 b:3x100", PASS),
        ("gemm:5x100 a:5x100 b:8x110", WHOLE),
    ] {
        let text = assert_verdict(&before, &run(after), verdict);
        assert_eq!(text.contains("give its report"), verdict == in_doubt);
        assert!(!text.contains("is not known for both runs"), "{text}");
        assert!(!text.contains("fused"), "{text}");
    }
    assert_verdict(&run("gemm:5x100 bias:5x30"), &stored("gemm:5x110"), PASS);

    for (after, flops, verdict) in [
        ("gemm(int):5x110", 1.1e6, PASS),
        ("gemm(int):5x110", 1e6, KERNEL),
        ("gemm(int,float):5x110", 1e6, in_doubt),
    ] {
        let (mut before, mut after) = (stored("gemm(int):5x100 bias:5x30"), run(after));
        before.kernels[0].flops.fp32 = Some(1e6);
        before.kernels[1].flops.fp32 = Some(1e5);
        after.kernels[0].flops.fp32 = Some(flops);
        assert_verdict(&before, &after, verdict);
    }
}

#[test]
fn another_kernels_jitter_is_no_successor() {
    let (mut before, mut after) = (run("main:1x980 fill:1x20"), run("fill:1x20"));
    before.kernels[0].dram_bytes = Some(4096.0);
    before.kernels[1].dram_bytes = Some(8_000_000.0);
    after.kernels[0].dram_bytes = Some(8_000_512.0);
    assert_verdict(&before, &after, LOST);
}

#[test]
fn runs_that_a_limit_cut_are_judged_only_where_they_show_the_same_work() {
    let usual = "a:10x100 b:10x50";
    for (before, after, verdict) in [
        (cut(usual), cut(usual), PASS),
        (cut(usual), cut("a:9x100 b:11x50"), PASS),
        (cut(usual), cut("a:25x100 b:25x50"), PASS),
        (cut(usual), cut("a:10x100 b2:10x500"), WHOLE),
        (cut(usual), cut("a:5x200 b:5x50 c:10x1"), KERNEL),
        // Twenty launches now cover more steps of the program, or fewer.
        (cut(usual), cut("ab:20x120 a:1x100"), CUT),
        (cut(usual), cut("a:7x100 b:7x50 c:6x40"), CUT),
        (cut("ab:20x100"), cut("a:10x90 b:10x90"), CUT),
        (cut("a:10x90 b:10x90"), cut("ab:20x100"), CUT),
        (run("a:2x100"), cut("a:20x100"), WHOLE),
        (run("a:10x100"), cut("a:20x10"), CUT),
        (run(usual), cut("a:10x100"), CUT),
        (cut(usual), run("a:8x100 b:8x50"), PASS),
        (cut("a:1x100"), run("a:1x100 b:1x900"), CUT),
    ] {
        let text = assert_verdict(&before, &after, verdict);
        assert!(text.contains("stopped at the launch limit"), "{text}");
    }
}

#[test]
fn a_timeline_is_cut_by_its_time_limit() {
    let mut timeline = cut("a:10x100");
    timeline.environment.tool = Some("nsys 2025.3.2".into());
    let text = assert_verdict(&timeline, &timeline, PASS);
    assert!(
        text.contains("Both runs stopped at the recording's time limit"),
        "{text}"
    );
    assert!(!text.contains("as many"), "{text}");
    let busier = assert_verdict(&timeline, &cut("a:15x100"), PASS);
    assert!(busier.contains("0.0% for as many launches)"), "{busier}");
}

#[test]
fn a_failed_run_gets_no_verdict_whatever_its_times() {
    for text in ["a:1x100", "a:1x900"] {
        let failed = Summary {
            failure: Some("the exit code was 139".into()),
            ..run(text)
        };
        let good = run("a:1x100");
        assert_verdict(
            &good,
            &failed,
            "No verdict: the second run failed: the exit code was 139",
        );
        assert_verdict(&failed, &good, "No verdict: the first run failed");
    }
}

#[test]
fn failed_launches_take_the_verdict_away_only_if_too_few_are_left() {
    let failing = |text, launches| {
        let mut run = run(text);
        let kernel = &mut run.kernels[0];
        (kernel.measured_launches, kernel.launches) = (Some(kernel.launches), launches);
        run
    };
    let whole = run("a:4x100 b:1x100");
    assert_verdict(&whole, &failing("a:3x100 b:1x100", 4), PASS);
    assert_verdict(&failing("a:3x100 b:1x100", 4), &whole, PASS);
    assert_verdict(&whole, &failing("a:3x120 b:1x100", 4), WHOLE);
    let few = "No verdict: the second run has a time for 1 of 4 launches of a";
    assert_verdict(&whole, &failing("a:1x100 b:1x100", 4), few);

    let mut lost = whole.clone();
    lost.kernels[1] = Kernel {
        name: "b".into(),
        launches: 1,
        measured_launches: Some(0),
        ..Kernel::default()
    };
    assert_verdict(
        &whole,
        &lost,
        "No verdict: the second run has a time for 0 of 1 launch of b",
    );
}
