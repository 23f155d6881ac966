//! `gpuprof capture`: one window of a timeline, in armed pods that go on running.

mod pods;

use anyhow::Result;
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::cluster::ClusterFlags;
use crate::download::Destination;
use crate::output::OutputFormat;
use crate::run::plan::NewSession;
use crate::run::{self, manifest};
use crate::values;
use pods::Target;

/// What the default `--timeout` allows beyond the window, for the pods to start and stop together.
const MARGIN_SECONDS: u32 = 60;

#[derive(clap::Args)]
#[command(
    after_help = "The pods must be armed, and are neither restarted nor paused. Ctrl-C cancels the capture, and leaves them
running. Exits 0 if every pod gave a report and monitoring is back, 1 if not, and 2 if that is unknown.

Examples:
  gpuprof capture deploy/vllm
  gpuprof capture job/train --duration 30s --gpu-metrics
  gpuprof capture -l app=train,role=worker"
)]
pub struct Args {
    /// A pod, or a deployment, statefulset, daemonset, job, jobset, trainjob, leaderworkerset or raycluster
    #[arg(value_name = "TYPE/NAME", value_parser = Target::parse, required_unless_present = "selector")]
    target: Option<Target>,
    /// The pods with these labels, such as app=train
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = pods::selector, conflicts_with = "target")]
    selector: Option<Value>,
    /// How long to record
    #[arg(long, default_value = "10s", value_parser = window)]
    duration: u32,
    /// Sample the GPUs' utilisation too; this pauses their collectors for the window, and needs the capability
    #[arg(long)]
    gpu_metrics: bool,
    /// Accept a GPU that others use too, if the cluster's policy does
    #[arg(long)]
    allow_shared: bool,
    /// The container to record [default: the armed one]
    #[arg(long, short)]
    container: Option<String>,
    /// The session's name [default: the workload's, and five letters]
    #[arg(long, value_parser = values::object_name)]
    name: Option<String>,
    /// How long the capture may take [default: a minute more than --duration]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    timeout: Option<u32>,
    /// How long to wait behind other sessions [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    start_timeout: Option<u32>,
    /// Delete the session and its files this long after it ends [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    ttl: Option<u32>,
    /// Create the session, print its name, and return
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    destination: Destination,
    /// Output format; json and yaml print the session
    #[arg(long, short, value_enum, default_value_t)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ClusterFlags,
}

fn window(text: &str) -> Result<u32, String> {
    Some(values::seconds(text)?)
        .filter(|it| (1..=3600).contains(it))
        .ok_or_else(|| "give from 1s to 1h".into())
}

pub async fn run(args: &Args) -> Result<Answer> {
    let (attach, stem) = match &args.target {
        Some(target) => (
            target.attach(args.connection.client().await?).await?,
            &*target.name,
        ),
        None => (json!({"selector": args.selector}), "capture"),
    };
    let spec = json!({
        "attach": attach,
        "container": args.container,
        "nsys": {"durationSeconds": args.duration, "gpuMetrics": args.gpu_metrics.then_some(true)},
        "gpu": args.allow_shared.then(|| json!({"allowShared": true})),
        "timeoutSeconds": args.timeout.unwrap_or(args.duration + MARGIN_SECONDS),
        "startTimeoutSeconds": args.start_timeout,
        "ttlSecondsAfterFinished": args.ttl,
    });
    let plan = NewSession {
        manifest: manifest::named(args.name.as_deref(), stem, &spec),
        connection: args.connection.clone(),
        destination: args.destination.clone(),
        from_flags: true,
    };
    run::one(&plan, args.output, args.detach).await
}
