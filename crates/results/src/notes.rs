//! What a reader must know beside a summary's figures.

use gpuprof_nsight::{Cutoff, Environment, Kernel, Summary};
use itertools::Itertools;

use crate::figures::counted;
use crate::names::one_line;
use crate::sweep::{Run, Sweep};

/// Where it ran, as far as that is known.
pub fn environment(environment: &Environment) -> Vec<String> {
    let clock = environment.sm_clock_hz;
    let facts = [
        match (environment.gpu.clone(), environment.gpu_count) {
            (Some(model), Some(count @ 2..)) => Some(format!("{count} GPUs: {model}")),
            (model, _) => model,
        },
        clock.map(|hz| format!("SM clock {}", megahertz(hz))),
        (environment.driver.as_ref()).map(|driver| format!("driver {driver}")),
        environment.tool.clone(),
        environment.image.as_deref().map(short_digest),
    ];
    facts.iter().flatten().map(|fact| one_line(fact)).collect()
}

/// Twelve digits of a digest, as container tools show it.
fn short_digest(image: &str) -> String {
    match image.split_once("sha256:") {
        Some((name, digits)) => format!("{name}sha256:{digits:.12}"),
        None => image.into(),
    }
}

pub(crate) fn megahertz(hz: f64) -> String {
    format!("{:.0} MHz", hz / 1e6)
}

/// What the totals leave out.
pub fn gaps(summary: &Summary) -> Vec<String> {
    let flops = &summary.totals.flops;
    let kinds = [
        ("FP16", flops.fp16),
        ("FP32", flops.fp32),
        ("FP64", flops.fp64),
        ("tensor", flops.tensor_total()),
    ];
    let missing = kinds.iter().filter(|(_, count)| count.is_none());
    let missing = missing.map(|(kind, _)| kind).join(", ");
    let mut gaps = Vec::new();
    if flops.total().is_some() && !missing.is_empty() {
        gaps.push(format!(
            "Not measured, so not counted: {missing} operations."
        ));
    }
    let kernels = || summary.kernels.iter();
    let uncounted = kernels()
        .filter(|kernel| kernel.has_uncounted_tensor_work())
        .count();
    if uncounted > 0 {
        gaps.push(format!(
            "No FLOP total: the report does not count the tensor work of {}. The preset Roofline does.",
            counted(uncounted as u64, "kernel")
        ));
    }
    gaps.extend(failed_launches(summary));
    if let Some(count @ 2..) = summary.environment.gpu_count {
        gaps.push(format!(
            "Times are sums over {count} GPUs, which may have run at once."
        ));
    }
    if kernels().any(|kernel| kernel.name == Kernel::WHOLE_GRAPHS) {
        gaps.push(format!(
            "{} were traced whole, which hides their kernels: run or arm with --cuda-graphs kernels, or nsys's --cuda-graph-trace=node.",
            Kernel::WHOLE_GRAPHS
        ));
    }
    if let Some(why) = &summary.failure {
        let why = one_line(why);
        gaps.push(format!(
            "The run failed, so this may be only a part of the program: {why}."
        ));
    }
    gaps.extend(summary.cut_by().map(|limit| match limit {
        Cutoff::Time => "The recording ended before the program did.".into(),
        Cutoff::Launches => "Profiling stopped at the launch limit: raise --launch-count (ncu.launchCount) to see more, or use `gpuprof run --hot 5` for the kernels that take most time.".into(),
    }));
    gaps
}

pub(crate) fn failed_launches(summary: &Summary) -> Option<String> {
    let launches = summary.totals.launches;
    let measured = (summary.totals.measured_launches).filter(|measured| *measured < launches)?;
    Some(format!(
        "{measured} of {} had figures, and the rest are left out of sums and medians.",
        counted(launches, "launch")
    ))
}

pub fn unfinished(run: &Run) -> Option<String> {
    let phase = run.phase.as_ref().filter(|phase| *phase != "Succeeded")?;
    Some(format!(
        "The session is {phase}, so this may be only a part of the program."
    ))
}

pub(crate) fn of_run(run: &Run) -> Vec<String> {
    unfinished(run)
        .filter(|_| run.summary.failure.is_none())
        .into_iter()
        .chain(gaps(&run.summary))
        .collect()
}

/// Each note once, with the runs that it is about unless that is all of them.
pub(crate) fn of_sweep(sweep: &Sweep) -> Vec<String> {
    let of_runs = (sweep.items.iter()).flat_map(|run| {
        of_run(run)
            .into_iter()
            .map(|note| (note, one_line(&run.name)))
    });
    let notes = of_runs
        .into_group_map()
        .into_iter()
        .sorted()
        .map(|(note, names)| {
            if names.len() == sweep.items.len() {
                note
            } else {
                format!("{}: {note}", names.join(", "))
            }
        });
    let gpus = (sweep.items.iter()).filter_map(|run| run.summary.environment.gpu.as_deref());
    let gpus = gpus.map(one_line).sorted().dedup().collect_vec();
    let mixed = (gpus.len() > 1).then(|| format!("The runs' GPUs differ: {}.", gpus.join(", ")));
    mixed.into_iter().chain(notes).collect()
}
