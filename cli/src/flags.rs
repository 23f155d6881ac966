//! The flags that describe a session.

use std::path::PathBuf;

use clap::{Args, ValueEnum, ValueHint, value_parser};
use gpuprof_crds::WaitFor;
use serde::Serialize;
use serde_json::Value;

use crate::workload::Workload;
use crate::{completion, values, yaml};

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct SubjectFlags {
    /// Profile a copy of this Deployment, StatefulSet, Job or Pod
    #[arg(value_name = "TYPE/NAME", value_parser = Workload::parse, add = completion::workloads())]
    pub workload: Option<Workload>,
    /// Profile a program of this image
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub image: Option<String>,
    /// Run the ProfilingSessions in this file, or - for standard input; other flags change them
    #[arg(
        long,
        short = 'f',
        value_name = "MANIFEST",
        conflicts_with = "overrides"
    )]
    pub filename: Option<PathBuf>,
}

#[derive(Args)]
pub struct SpecFlags {
    #[command(flatten)]
    pub program: ProgramFlags,
    #[command(flatten)]
    pub place: PlaceFlags,
    #[command(flatten)]
    pub copy: CopyFlags,
    #[command(flatten)]
    pub ncu: NcuFlags,
    #[command(flatten)]
    pub nsys: NsysFlags,
    #[command(flatten)]
    pub capture: CaptureFlags,
    #[command(flatten)]
    pub session: SessionFlags,
}

#[derive(Args)]
pub struct ProgramFlags {
    /// Catches a command that was given without `--` before it.
    #[arg(hide = true, value_name = "WORD", value_parser = |_: &str| Err::<String, _>("a command follows --"))]
    _stray: Vec<String>,
    /// The program and its arguments, taken literally [default: the container's own]
    #[arg(last = true)]
    pub command: Vec<String>,
    /// Take COMMAND as the arguments of the container's own command or entrypoint
    #[arg(long, requires = "command", help_heading = "Program")]
    pub args: bool,
    /// Add this to the program's own arguments; can be repeated
    #[arg(
        long = "append-arg",
        value_name = "ARG",
        allow_hyphen_values = true,
        help_heading = "Program"
    )]
    pub append_args: Vec<String>,
    /// Ship a small file or folder, to the working directory or to PATH; can be repeated
    #[arg(long, value_name = "LOCAL[:PATH]", value_hint = ValueHint::AnyPath, help_heading = "Program")]
    pub file: Vec<String>,
    /// Set an environment variable; can be repeated
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = values::key_value, help_heading = "Program")]
    pub env: Vec<(String, String)>,
    /// The working directory
    #[arg(long, value_name = "PATH", value_parser = absolute, help_heading = "Program")]
    pub workdir: Option<String>,
    /// The container to profile [default: in a copy, the first with a GPU]
    #[arg(long, short, value_name = "NAME", help_heading = "Program")]
    pub container: Option<String>,
    /// Start as root, then switch to the program's user and keep the capability that the counters need
    #[arg(long, help_heading = "Program")]
    pub start_as_root: bool,
    /// Any other part of the pod template, in JSON or YAML
    #[arg(long, value_name = "TEMPLATE", value_parser = template, help_heading = "Program")]
    pub overrides: Option<Value>,
}

/// Serialises as fields of `spec.copyOf`.
#[derive(Args, Serialize)]
#[command(next_help_heading = "A copy")]
#[group(id = "copy", multiple = true, conflicts_with = "image")]
pub struct CopyFlags {
    /// Give the copy an empty folder in place of the original's read-only data; can be repeated
    #[arg(long, value_name = "VOLUME|PATH")]
    scratch: Vec<String>,
    /// Let the copy write the original's data there; can be repeated
    #[arg(long, value_name = "VOLUME|PATH")]
    writable: Vec<String>,
    /// Run one rank of a job with several pods as a job of its own
    #[arg(long)]
    alone: bool,
    /// Let the copy use its original's buckets, databases and queues
    #[arg(long)]
    #[serde(rename = "remoteData")]
    remote_data: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Where")]
pub struct PlaceFlags {
    /// Run on this node
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Run on a node with these labels
    #[arg(long, value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = values::key_value)]
    pub node_selector: Vec<(String, String)>,
    /// How many GPUs [default: what the pod asks for, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub gpus: Option<u32>,
    /// Accept only these GPUs
    #[arg(long, value_name = "UUID,...", value_delimiter = ',')]
    pub gpu_uuid: Vec<String>,
    /// Accept a GPU that others use too, if the cluster's policy does
    #[arg(long)]
    pub allow_shared: bool,
}

/// Serialises as `spec.ncu`.
#[derive(Args, Serialize)]
#[command(next_help_heading = "Nsight Compute")]
#[group(id = "ncu", multiple = true)]
#[serde(rename_all = "camelCase")]
pub struct NcuFlags {
    /// What to measure [default: roofline]
    #[arg(long, alias = "set", value_enum, ignore_case = true)]
    preset: Option<Preset>,
    /// Only kernels with this name, as a table prints it, or that match regex:EXPRESSION
    #[arg(long, short, value_name = "NAME")]
    kernel_name: Option<String>,
    /// Skip this many launches first
    #[arg(long, value_name = "N")]
    launch_skip: Option<u32>,
    /// Profile this many launches [default: 20]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    launch_count: Option<u32>,
    /// Collect this section; can be repeated
    #[arg(long = "section", value_name = "NAME")]
    sections: Vec<String>,
    /// Collect these metrics
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    metrics: Vec<String>,
    /// What is run again when the metrics need several passes [default: kernel]
    #[arg(long, value_enum, value_name = "MODE", ignore_case = true)]
    replay_mode: Option<ReplayMode>,
    /// Lock the GPU's clocks [default: none]
    #[arg(long, value_enum, value_name = "CLOCK", ignore_case = true)]
    clock_control: Option<ClockControl>,
    /// Another flag of ncu's, such as --cache-control=none; can be repeated
    #[arg(long = "ncu-arg", value_name = "FLAG", allow_hyphen_values = true)]
    extra_args: Vec<String>,
}

/// Serialises as `spec.nsys`.
#[derive(Args, Serialize)]
#[command(next_help_heading = "Nsight Systems")]
#[group(id = "timeline", multiple = true, requires = "tracing")]
#[serde(rename_all = "camelCase")]
pub struct NsysFlags {
    /// Record a timeline instead; without --gpu-metrics it pauses nothing
    #[arg(long, group = "tracing", conflicts_with = "ncu")]
    #[serde(skip)]
    pub nsys: bool,
    /// The APIs to trace [default: cuda,nvtx,osrt]
    #[arg(long, value_name = "API,...", value_delimiter = ',')]
    trace: Vec<String>,
    /// Start recording this long after the program, or after its load
    #[arg(long = "delay", value_name = "DURATION", value_parser = values::seconds)]
    delay_seconds: Option<u32>,
    /// Record for this long, then end the program
    #[arg(long = "duration", value_name = "DURATION", value_parser = values::seconds)]
    duration_seconds: Option<u32>,
    /// Sample the GPU's utilisation too, which needs the performance counters
    #[arg(long)]
    gpu_metrics: bool,
    /// How to show a CUDA graph [default: kernels]
    #[arg(long, value_enum, value_name = "HOW", ignore_case = true)]
    cuda_graphs: Option<CudaGraphs>,
    /// Another flag of nsys profile's, such as --pytorch=autograd-nvtx; can be repeated
    #[arg(
        id = "nsys_arg",
        long = "nsys-arg",
        value_name = "FLAG",
        allow_hyphen_values = true
    )]
    extra_args: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "When")]
pub struct CaptureFlags {
    /// Where profiling starts [default: load with --load, or else launch]
    #[arg(long, value_enum, value_name = "AT", ignore_case = true)]
    pub start: Option<Start>,
    /// Profile inside this NVTX range
    #[arg(long, value_name = "[DOMAIN@]NAME")]
    pub nvtx_range: Option<String>,
    /// What becomes of the program afterwards [default: stop]
    #[arg(long, value_enum, value_name = "WHAT", ignore_case = true)]
    pub then: Option<Then>,
    /// Bring monitoring back after this long with no launch to profile [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    pub idle: Option<u32>,
    /// Drive a server with this command, in its container; split as a shell would, but not run by one
    #[arg(long, value_name = "COMMAND", value_parser = words)]
    pub load: Option<Words>,
    /// What must answer before the load starts [default: the readiness probe's target]
    #[arg(long, value_name = "PORT[/PATH]", value_parser = wait_for, requires = "load")]
    pub wait_for: Option<WaitFor>,
}

#[derive(Args)]
#[command(next_help_heading = "Session")]
pub struct SessionFlags {
    /// Its name [default: the workload's or image's, and five letters]
    #[arg(long, value_parser = values::object_name)]
    pub name: Option<String>,
    /// Its labels
    #[arg(long, short, value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = values::key_value)]
    pub labels: Vec<(String, String)>,
    /// How long the profiler may run [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    pub timeout: Option<u32>,
    /// How long to wait for a node, for images, and behind other sessions [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    pub start_timeout: Option<u32>,
    /// Delete it and its files this long after it ends [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    pub ttl: Option<u32>,
    /// The profiler's release [default: one that fits the node]
    #[arg(long, value_name = "VERSION", group = "tool")]
    pub tool_version: Option<String>,
    /// Take the profiler from this image
    #[arg(long, value_name = "IMAGE", group = "tool")]
    pub tool_image: Option<String>,
    /// Use the profiler at this path of the program's own image
    #[arg(long, value_name = "PATH", value_parser = absolute, group = "tool")]
    pub tool_path: Option<String>,
}

/// Each is typed in kebab case, and serialises as the resource spells it.
macro_rules! choices {
    ($($name:ident: $($value:ident)+;)+) => {$(
        #[derive(Clone, Copy, ValueEnum, Serialize)]
        pub enum $name {
            $(#[value(alias = stringify!($value))] $value),+
        }
    )+};
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
pub enum Preset {
    // ncu's name for the same sections.
    #[value(alias = "basic")]
    Quick,
    Roofline,
    Full,
}

choices! {
    ReplayMode: Kernel Application Range AppRange;
    ClockControl: None Base Boost;
    CudaGraphs: Kernels Whole;
    Start: Launch Load ProfilerApi Nvtx;
    Then: Stop Continue;
}

/// A command's words. clap would take a bare `Vec` for a repeated flag.
#[derive(Clone, Serialize)]
pub struct Words(Vec<String>);

fn words(text: &str) -> Result<Words, &'static str> {
    let words = shlex::split(text).ok_or("a quote is not closed")?;
    if words.is_empty() {
        return Err("give a program");
    }
    if words
        .iter()
        .any(|word| ["&&", "||", "|", ";", ">", "<"].contains(&word.as_str()))
    {
        return Err("no shell runs it: write sh -c '...'");
    }
    Ok(Words(words))
}

fn wait_for(text: &str) -> Result<WaitFor, &'static str> {
    let (port, path) = text.split_at(text.find('/').unwrap_or(text.len()));
    let port = port.trim_start_matches(':').parse::<std::num::NonZeroU16>();
    let port = port.map_err(|_| "give a port, or a port and a path such as 8000/health")?;
    Ok(WaitFor {
        port: port.get().into(),
        path: (!path.is_empty()).then(|| path.to_owned()),
    })
}

fn absolute(text: &str) -> Result<String, &'static str> {
    (text.starts_with('/').then(|| text.to_owned())).ok_or("give an absolute path in the container")
}

fn template(text: &str) -> Result<Value, String> {
    let documents = yaml::parse(text).map_err(|error| format!("{error:#}"))?;
    let [mut template] = <[Value; 1]>::try_from(documents).unwrap_or_default();
    let fields = template.as_object_mut();
    let fields = fields.ok_or(r#"give one map, such as {"spec": {"serviceAccountName": "ml"}}"#)?;
    // `kubectl run --overrides` is usually given these too.
    fields.retain(|field, _| !["apiVersion", "kind"].contains(&field.as_str()));
    match fields
        .keys()
        .find(|field| !["metadata", "spec"].contains(&field.as_str()))
    {
        Some(field) => Err(format!(
            "a pod template has metadata and spec, so {field} belongs under one of them"
        )),
        None => Ok(template),
    }
}
