//! `gpuprof doctor`: whether this machine's GPUs can be profiled, and if not, why.

mod canary;
mod render;
mod tools;

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuprof_diagnosis::{
    Code, Finding, GpuReadiness, Observation, Readiness, State, Subject, injection,
};
use gpuprof_probe::{Depth, Host, Prober, bug_report};

use self::tools::Tools;
use crate::answer::Answer;
use crate::collectors::HostCollectors;
use crate::in_pod;
use crate::output::{self, OutputFormat};

const CANARY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo gpuprof doctor
  sudo gpuprof doctor --prove
  gpuprof doctor -- python train.py
  gpuprof doctor --root nvidia-bug-report.log.gz
  gpuprof doctor --root ./bundle -o json")]
pub struct Args {
    /// Read only a copy of a machine's files, or its nvidia-bug-report.log, gzipped or not
    #[arg(long, value_name = "PATH", conflicts_with_all = ["prove", "ncu", "program"])]
    root: Option<PathBuf>,

    /// Also take and release the counters, then profile a test kernel if ncu is installed
    #[arg(long)]
    prove: bool,

    /// Prove only this GPU. The test kernel briefly needs some hundred MB of its memory
    #[arg(long, value_name = "UUID", requires = "prove")]
    gpu: Vec<String>,

    /// The Nsight Compute to check [default: the one in PATH, or else the newest installed]
    #[arg(long, value_name = "PATH")]
    ncu: Option<PathBuf>,

    /// How long the driver may take to answer [default: 10, or 60 if a GPU may have to start]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: Option<u64>,

    /// Output format
    #[arg(short, long, value_enum, default_value_t)]
    output: OutputFormat,

    /// Also check that a profiler can load itself into this program, which is not run
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<Answer> {
    let program = args.program.first();
    let program = program
        .map(|name| gpuprof_injection::observe(name))
        .transpose()?;
    let (observation, tools, mut readiness) = match &args.root {
        Some(path) => examine_copy(path)?,
        None => examine_machine(args)?,
    };
    let obstacles = program
        .as_ref()
        .map(injection::findings)
        .unwrap_or_default();
    readiness.findings.extend(obstacles.iter().cloned());
    let doubt = program.as_ref().and_then(injection::doubt);
    readiness.findings.extend(doubt.clone());
    output::print(args.output, &readiness, || {
        let wide = args.output == OutputFormat::Wide;
        let mut text = render::report(&observation, &tools, &readiness, wide);
        if let Some(program) = program.filter(|_| obstacles.is_empty() && doubt.is_none()) {
            text += &format!(
                "\nNothing keeps a profiler out of {}.\n",
                program.path.display()
            );
        }
        text
    })?;
    Ok(match answer(&observation, &readiness) {
        _ if !obstacles.is_empty() => Answer::Bad,
        Answer::Fine if doubt.is_some() => Answer::Undecided,
        answer => answer,
    })
}

fn examine_copy(path: &Path) -> Result<(Observation, Tools, Readiness)> {
    let (observation, is_whole) = if path.is_dir() {
        (observe_files(path)?, true)
    } else {
        let file = File::open(path).map_err(bug_report::Error::from);
        (file.and_then(bug_report::observe))
            .with_context(|| format!("cannot read {}", path.display()))?
    };
    let mut readiness = judge(&observation, Subject::Unknown, &HostCollectors::known()?);
    if !is_whole {
        let summary = "The bug report is cut short, so GPUs and faults may be missing.";
        let finding = Finding::new(Code::PARTIAL_VIEW, summary).with_fix(
            "Copy it again. If the script hung, run `sudo nvidia-bug-report.sh --safe-mode`.",
        );
        readiness.findings.push(finding);
    }
    Ok((observation, Tools::default(), readiness))
}

fn observe_files(root: &Path) -> Result<Observation> {
    std::fs::read_dir(root)
        .with_context(|| format!("cannot read the directory {}", root.display()))?;
    let parts = ["proc", "etc", "usr", "lib", "run", "var"];
    ensure!(
        parts
            .iter()
            .any(|part| root.join(part).symlink_metadata().is_ok()),
        "{} is not the root of a machine's files: it has no proc/ or etc/",
        root.display()
    );
    Ok(Prober::new(Host::files(root)).observe(Depth::Files))
}

fn examine_machine(args: &Args) -> Result<(Observation, Tools, Readiness)> {
    let tools = Tools::find(args.ncu.as_deref())?;
    // Only root may be able to read the file, and the machine is worth examining without it.
    let collectors = HostCollectors::load(None).or_else(|error| {
        output::warn(&format!("gpuprof: {error:#}"));
        HostCollectors::known()
    })?;
    let mut caller = gpuprof_probe::caller();
    caller.ncu_release = tools.ncu.as_ref().map(|(_, release)| release.to_string());
    caller.nsys_release = tools.nsys_release.map(|release| release.to_string());

    let timeout = args.timeout.map(Duration::from_secs);
    let mut prober = Prober::new(Host::live("/"));
    if let Some(timeout) = timeout {
        prober = prober.with_deadline(timeout);
    }
    let mut observation = prober.observe(Depth::Passive);
    let disturbs =
        observation.test_could_disturb(&args.gpu, |process| collectors.of(process).is_some());
    for uuid in &args.gpu {
        let known = observation.gpus.iter().any(|gpu| gpu.id() == *uuid);
        ensure!(known, "this machine has no GPU {uuid}");
    }
    let proves = args.prove && !disturbs;
    if proves {
        observation = match &args.gpu[..] {
            [] => prober.observe(Depth::Active),
            some => prober.observe_gpus(Depth::Active, some),
        };
    }
    let mut readiness = judge(&observation, Subject::Caller(caller), &collectors);
    if proves {
        let timeout = timeout.unwrap_or(CANARY_TIMEOUT);
        canary::prove(&mut readiness, &tools, &args.gpu, timeout);
    } else if args.prove {
        let summary = "Nothing was proved: a profiler is running, and a test could make it fail.";
        let finding = Finding::new(Code::PROBE_INCONCLUSIVE, summary)
            .with_fix("Try again when it has ended.");
        for gpu in in_state(&mut readiness, State::Ready) {
            gpu.state = State::Unknown;
            gpu.findings.insert(0, finding.clone());
        }
        readiness.findings.push(finding);
    }
    let of_gpus = readiness.gpus.iter_mut().flat_map(|gpu| &mut gpu.findings);
    in_pod::point_to_hold(readiness.findings.iter_mut().chain(of_gpus));
    Ok((observation, tools, readiness))
}

fn in_state(readiness: &mut Readiness, state: State) -> impl Iterator<Item = &mut GpuReadiness> {
    (readiness.gpus.iter_mut()).filter(move |gpu| gpu.state == state)
}

fn judge(observation: &Observation, subject: Subject, collectors: &HostCollectors) -> Readiness {
    let mut readiness = collectors.assess(observation, subject);
    for gpu in in_state(&mut readiness, State::Pausable) {
        let mut names = gpu.holders.iter().flat_map(|holder| &holder.collector);
        let collector = names.find_map(|name| collectors.get(name));
        let advice = collector.and_then(|collector| collector.advice.as_ref());
        let is_busy = |finding: &&mut Finding| finding.code == Code::COUNTERS_BUSY;
        for busy in gpu.findings.iter_mut().filter(is_busy) {
            busy.fix = format!(
                "Run the profiler under `sudo gpuprof exec --`, which pauses it for that run.\nOr by hand: {}",
                advice.unwrap_or(&busy.fix)
            );
        }
    }
    readiness
}

/// Fine if every GPU is ready. Undecided if the only complaint is what could not be seen.
fn answer(observation: &Observation, readiness: &Readiness) -> Answer {
    const FAULTS: [Code; 5] = [
        Code::NO_DRIVER,
        Code::DRIVER_LIBRARY_MISMATCH,
        Code::COUNTERS_ADMIN_ONLY,
        Code::MODULE_OPTION_INEFFECTIVE,
        Code::COUNTERS_BUSY,
    ];
    let states = || readiness.gpus.iter().map(|gpu| gpu.state);
    let of_gpus = readiness.gpus.iter().flat_map(|gpu| &gpu.findings);
    let mut findings = readiness.findings.iter().chain(of_gpus);
    let has = |code| readiness.findings.iter().any(|it| it.code == code);
    // The driver may have dropped a lost GPU from its list, and a copy may just lack the list.
    let lacks_one = has(Code::GPU_UNHEALTHY) || has(Code::NO_GPU) && !observation.files_only;
    if lacks_one {
        Answer::Bad
    } else if !readiness.gpus.is_empty() && states().all(|state| state == State::Ready) {
        Answer::Fine
    } else if states().any(|state| matches!(state, State::Blocked | State::Pausable))
        || findings.any(|finding| FAULTS.contains(&finding.code))
    {
        Answer::Bad
    } else {
        Answer::Undecided
    }
}
