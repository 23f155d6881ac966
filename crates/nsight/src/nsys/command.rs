//! Command lines for nsys.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use gpuprof_crds::options::{Capture, CaptureStart, CudaGraphs, InvalidOptions, NsysOptions};

use crate::error::excerpt;
use crate::invoke::{check_program, or_status, path_flag, run};
use crate::search::children;
use crate::{Error, Nsys, Release, Secrets};

const DISCARD_ENVIRONMENT: &str = "--discard-environment";
const FOLLOW_FORKS: &str = "trace-fork-before-exec";
/// A variable whose value must not be found in a rehearsal's report.
const CANARY: &str = "GPUPROF_CANARY";
pub(super) const SESSION_PREFIX: &str = "gpuprof-";
/// Of the flags of `profile`, `start` takes those that begin so, and `launch` the others.
const OF_START: [&str; 5] = [
    "--backtrace",
    "--cpuctxsw",
    "--flush-on-",
    "--gpu-metrics",
    "--sampl",
];

/// `profile` does what the other two do together.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Profile,
    Launch,
    Start,
}

impl Verb {
    fn word(self) -> &'static str {
        match self {
            Self::Profile => "profile",
            Self::Launch => "launch",
            Self::Start => "start",
        }
    }
}

impl Nsys {
    /// What nsys exits with when it has ended the program itself.
    pub const ENDED_THE_PROGRAM: i32 = 128 + 9;

    /// Asks the binary for its release.
    pub fn release(&self) -> Result<Release, Error> {
        let (_, banner) = run(Command::new(self.path()).arg("--version"))?;
        let number = banner.split_once("Systems version ").map(|(_, rest)| rest);
        let number = number.and_then(|rest| rest.split(['-', ' ', '\n']).next());
        let release = number.and_then(|number| number.parse().ok());
        release.ok_or_else(|| Error::broken(self.path(), &banner))
    }

    /// The command that records `program` into `report`. Both `tmp` and `/tmp` must be writable.
    ///
    /// The exit code is the program's, and says nothing of the report. Signals are only passed on
    /// to the program, so use [`Nsys::stop`] to end a recording early.
    ///
    /// For a capture that starts with the load it only launches the program: see [`Nsys::standby`].
    pub fn profile(
        &self,
        options: &NsysOptions,
        capture: &Capture,
        report: &Path,
        tmp: &Path,
        program: &[OsString],
    ) -> Result<Command, Error> {
        check_program(program, b"-")?;
        let verb = if capture.starts_with_load() {
            Verb::Launch
        } else {
            Verb::Profile
        };
        let mut command = self.command(verb.word(), tmp);
        command
            .args(self.flags(verb, options, capture)?)
            .arg(format!("--session-new={}", session(report)));
        if verb == Verb::Profile {
            command.args(output_flags(report));
        }
        command.args(program);
        if capture.nvtx_range.is_some() {
            // Otherwise only ranges with registered names start a capture, and few frameworks use those.
            command.env("NSYS_NVTX_PROFILER_REGISTER_ONLY", "0");
        }
        Ok(command)
    }

    /// The command that ends a recording of this process's [`Nsys::profile`], and writes its report.
    /// The program runs on. A signal would lose what the program has not flushed yet, and
    /// everything if the program is slow to exit.
    pub fn stop(&self, report: &Path, tmp: &Path) -> Command {
        let mut command = self.command("stop", tmp);
        command.arg(format!("--session={}", session(report)));
        command
    }

    pub(super) fn command(&self, verb: &str, tmp: &Path) -> Command {
        let mut command = Command::new(self.path());
        command.env("TMPDIR", tmp).arg(verb);
        command
    }

    /// Records and reads back a trivial program, which shows that the flags, the temporary folders,
    /// the importer and [`Nsys::redact`] all work. It takes no counters, so the flags for GPU metrics are not checked.
    pub fn rehearse(
        &self,
        options: &NsysOptions,
        capture: &Capture,
        tmp: &Path,
    ) -> Result<(), Error> {
        options.validate(capture)?;
        let extra = options.extra()?.into_iter();
        let extra = extra.filter(|arg| !arg.name.starts_with("gpu-metrics"));
        let options = NsysOptions {
            trace: options.trace.clone(),
            cuda_graphs: options.cuda_graphs,
            extra_args: extra.map(|arg| arg.to_string()).collect(),
            ..NsysOptions::default()
        };
        let tmp = tmp.join("rehearsal");
        let attempt = || {
            std::fs::create_dir_all(&tmp).map_err(Error::unusable(&tmp))?;
            let result = self.rehearse_in(&options, &tmp);
            // A recording that is left here must not pass for the real run's.
            std::fs::remove_dir_all(&tmp).map_err(Error::unusable(&tmp))?;
            result
        };
        match attempt() {
            // On a busy machine, a sound nsys can lose its daemon: "Connection reset by peer".
            Err(Error::Broken { .. }) => attempt(),
            result => result,
        }
    }

    fn rehearse_in(&self, options: &NsysOptions, tmp: &Path) -> Result<(), Error> {
        let report = tmp.join("rehearsal.nsys-rep");
        let program = [self.sqlite().into(), "-version".into()];
        let mut command = self.profile(options, &Capture::default(), &report, tmp, &program)?;
        // A random value repeats nothing else in the report, so compression would leave it findable.
        let canary = format!("{:X}", RandomState::new().hash_one(tmp));
        command.env(CANARY, &canary);
        // Not a pipe: an nsys that fails can leave its daemon behind, which would keep one open.
        let log = tmp.join("rehearsal.log");
        let mut record = || {
            let file = std::fs::File::create(&log)?;
            command.stdin(Stdio::null()).stdout(file.try_clone()?);
            let status = command.stderr(file).status()?;
            std::fs::read(&log).map(|it| or_status(String::from_utf8_lossy(&it).into(), status))
        };
        let output = record().map_err(Error::unusable(self.path()))?;
        if let Some((reason, _)) = output.split_once("usage: nsys") {
            return Err(Error::Refused {
                tool: "nsys".into(),
                output: excerpt(reason),
            });
        }
        self.salvage(&report, tmp)?;
        if !report.exists() {
            return Err(Error::broken(self.path(), &output));
        }
        let environment = [(CANARY.into(), canary.clone().into())];
        self.redact(&report, environment, &Secrets::default())?;
        let bytes = std::fs::read(&report).map_err(Error::unusable(&report))?;
        if memchr::memmem::find(&bytes, canary.as_bytes()).is_some() {
            return Err(Error::NotRedacted("a test value stayed in".into()));
        }
        match self.summarise(&report, tmp) {
            Ok(_) | Err(Error::Timeline(gpuprof_timeline::Error::NoKernels(_))) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Makes `report` from a recording that is still in `tmp`. nsys leaves one there if it is killed
    /// while it writes the report, which can take much longer than the run.
    pub fn salvage(&self, report: &Path, tmp: &Path) -> Result<(), Error> {
        let mut left = children(tmp, "nsys-report-");
        left.push(report.with_extension("qdstrm"));
        left.retain(|path| path.is_file() && path.extension() == Some("qdstrm".as_ref()));
        let Some(recording) = left.first() else {
            return Ok(());
        };
        let mut import = Command::new(self.require_importer()?);
        import.env("TMPDIR", tmp).arg("--force-overwrite");
        import.arg("--input-file").arg(recording);
        match run(import.arg("--output-file").arg(report))? {
            (true, _) => Ok(()),
            (false, output)
                if output.contains("loading shared libraries") || output.contains("GLIBC") =>
            {
                Err(Error::NoImporter(excerpt(&output)))
            }
            (false, output) => Err(Error::Damaged(excerpt(&output))),
        }
    }

    /// The help tells which flags exist. The release does not, since builds of one release differ.
    pub(super) fn flags(
        &self,
        verb: Verb,
        options: &NsysOptions,
        capture: &Capture,
    ) -> Result<Vec<String>, Error> {
        let (_, help) = run(Command::new(self.path()).args([verb.word(), "--help"]))?;
        if !help.contains("--session") {
            return Err(Error::broken(self.path(), &help));
        }
        Ok(flags(verb, &help, options, capture)?)
    }
}

pub(super) fn output_flags(report: &Path) -> [OsString; 2] {
    [
        "--force-overwrite=true".into(),
        path_flag("--output=", report),
    ]
}

/// A name that no other recording has, even in another pod on the host's network.
fn session(report: &Path) -> String {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    format!("{SESSION_PREFIX}{:x}", KEY.hash_one(report))
}

fn flags(
    verb: Verb,
    help: &str,
    options: &NsysOptions,
    capture: &Capture,
) -> Result<Vec<String>, InvalidOptions> {
    options.validate(capture)?;
    let extra = options.extra()?;
    let granularity = match options.cuda_graphs.unwrap_or_default() {
        CudaGraphs::Kernels => "node",
        CudaGraphs::Whole => "graph",
    };
    let mut flags = vec![
        format!("--trace={}", apis(options, capture).join(",")),
        format!("--cuda-graph-trace={granularity}"),
    ];
    if verb == Verb::Profile {
        // As with ncu. nsys would wait for ever for a program that ignores SIGTERM.
        flags.push("--kill=sigkill".into());
        if options.delay() > 0 {
            flags.push(format!("--delay={}", options.delay()));
        }
        flags.extend(options.duration_seconds.map(|n| format!("--duration={n}")));
    }
    // Both need perf_event_open, which a container's seccomp profile refuses.
    for name in ["sample", "cpuctxsw"] {
        if extra.iter().all(|arg| arg.name != name) {
            flags.push(format!("--{name}=none"));
        }
    }
    // Servers fork their workers, and nsys otherwise follows a child only from its `exec`.
    if capture.starts_with_load() && extra.iter().all(|arg| arg.name != FOLLOW_FORKS) {
        flags.push(format!("--{FOLLOW_FORKS}=true"));
    }
    if options.needs_counters() {
        flags.push(gpu_metrics(help).into());
    }
    flags.extend(capture_range(capture));
    flags.extend(extra.iter().map(ToString::to_string));
    let is_of_start = |flag: &String| OF_START.iter().any(|it| flag.starts_with(it));
    flags.retain(|flag| verb == Verb::Profile || is_of_start(flag) == (verb == Verb::Start));
    if help.contains(DISCARD_ENVIRONMENT) {
        flags.push(format!("{DISCARD_ENVIRONMENT}=true"));
    }
    Ok(flags)
}

fn apis<'a>(options: &'a NsysOptions, capture: &Capture) -> Vec<&'a str> {
    let mut apis: Vec<&str> = options.trace.iter().map(String::as_str).collect();
    if apis.is_empty() {
        return vec!["cuda", "nvtx", "osrt"];
    }
    // `cuda-hw` and `cuda-sw` are ways to trace it too.
    if !apis.iter().any(|api| api.split('-').next() == Some("cuda")) {
        apis.push("cuda");
    }
    if capture.nvtx_range.is_some() && !apis.contains(&"nvtx") {
        apis.push("nvtx");
    }
    apis
}

fn gpu_metrics(help: &str) -> &'static str {
    if help.contains("cuda-visible") {
        "--gpu-metrics-devices=cuda-visible"
    } else if help.contains("--gpu-metrics-devices") {
        "--gpu-metrics-devices=all"
    } else {
        "--gpu-metrics-device=all"
    }
}

fn capture_range(capture: &Capture) -> Vec<String> {
    let start = match capture.effective_start() {
        CaptureStart::Launch | CaptureStart::Load => return Vec::new(),
        CaptureStart::ProfilerApi => "cudaProfilerApi",
        CaptureStart::Nvtx => "nvtx",
    };
    let end = if capture.stops_program() {
        "stop-shutdown"
    } else {
        "stop"
    };
    let mut flags = vec![
        format!("--capture-range={start}"),
        format!("--capture-range-end={end}"),
    ];
    // A session names a range as ncu does, and nsys puts the domain last.
    flags.extend(capture.nvtx_range.as_deref().map(|range| {
        let range = range.strip_suffix('/').unwrap_or(range);
        match range.split_once('@') {
            Some((domain, name)) => {
                format!("--nvtx-capture={}@{domain}", name.replace('@', r"\@"))
            }
            None => format!("--nvtx-capture={range}"),
        }
    }));
    flags
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn line(help: &str, nsys: Value, capture: Value) -> String {
        let (nsys, capture) = (from_value(nsys).unwrap(), from_value(capture).unwrap());
        flags(Verb::Profile, help, &nsys, &capture)
            .unwrap()
            .join(" ")
    }

    #[test]
    fn the_default_shows_the_kernels_of_graphs_and_needs_no_privilege() {
        assert_eq!(
            line("", json!({}), json!({})),
            "--trace=cuda,nvtx,osrt --cuda-graph-trace=node --kill=sigkill --sample=none --cpuctxsw=none"
        );
    }

    #[test]
    fn launch_and_start_each_get_the_flags_that_the_real_tool_gives_them() {
        let root = gpuprof_tools::nsight_root("2026.1").unwrap();
        let nsys = Nsys::find(Some(&root)).unwrap();
        let extra = NsysOptions::EXTRA_FLAGS
            .iter()
            .map(|it| format!("--{it}=x"));
        let options = json!({"gpuMetrics": true, "delaySeconds": 1, "durationSeconds": 1, "extraArgs": Vec::from_iter(extra)});
        let (options, capture) = (from_value(options).unwrap(), json!({"start": "Load"}));
        let (capture, mut given) = (from_value(capture).unwrap(), 0);
        for verb in [Verb::Launch, Verb::Start] {
            let (_, help) = run(Command::new(nsys.path()).args([verb.word(), "--help"])).unwrap();
            for flag in nsys.flags(verb, &options, &capture).unwrap() {
                let name = flag.split_inclusive('=').next().unwrap();
                let name = name.replace("-include=", "-[").replace("-exclude=", "-[");
                assert!(help.contains(&name), "{} has no {flag}", verb.word());
                given += 1;
            }
        }
        assert_eq!(given, NsysOptions::EXTRA_FLAGS.len() + 3);
    }

    #[test]
    fn a_build_that_can_discard_the_environment_does() {
        let line = line("\t--discard-environment=\n", json!({}), json!({}));
        assert!(line.ends_with(" --discard-environment=true"), "{line}");
    }

    #[test]
    fn a_range_brings_its_api_and_puts_its_domain_last() {
        let line = line(
            "",
            json!({"trace": ["cudnn"]}),
            json!({"nvtxRange": "jax@a@b/"}),
        );
        assert!(line.starts_with("--trace=cudnn,cuda,nvtx "), "{line}");
        assert!(line.ends_with(r"--nvtx-capture=a\@b@jax"), "{line}");
    }
}
