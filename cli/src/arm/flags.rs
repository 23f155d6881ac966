//! The flags of `arm` and `disarm`.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use gpuprof_session::arming::Choices;

use super::target::Target;
use crate::cluster::ClusterFlags;
use crate::flags::CudaGraphs;
use crate::values;

#[derive(clap::Args)]
pub struct Subject {
    /// The Deployment, StatefulSet or DaemonSet to change, which restarts its pods
    #[arg(index = 1, value_name = "TYPE/NAME", value_parser = Target::parse)]
    #[arg(required_unless_present = "filename")]
    pub workload: Option<Target>,
    /// Change nothing, and print the changed manifests of this file, or - for standard input
    #[arg(long, short, value_name = "MANIFEST", conflicts_with_all = ["workload", "yes", "timeout"])]
    pub filename: Option<PathBuf>,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
    /// How long to follow the rollout
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = values::seconds)]
    pub timeout: u32,
    #[command(flatten)]
    pub connection: ClusterFlags,
}

#[derive(clap::Args)]
pub struct How {
    /// For a container with no command: its image's entrypoint, taken literally
    #[arg(index = 2, last = true)]
    pub command: Vec<String>,
    /// The container to arm, even if it asks for no GPU [default: the first with a GPU]
    #[arg(long, short, value_name = "NAME", value_parser = NonEmpty::new())]
    pub container: Option<String>,
    /// How captures show a CUDA graph; kernels slows the program more while it is recorded [default: whole]
    #[arg(long, value_enum, value_name = "HOW", ignore_case = true)]
    pub cuda_graphs: Option<CudaGraphs>,
    /// nsys's release [default: the one that most of the pod's nodes need]
    #[arg(long, value_name = "VERSION", conflicts_with = "tool_image")]
    pub tool_version: Option<String>,
    /// Take nsys from this image [default: the chart's]
    #[arg(long, value_name = "IMAGE", value_parser = NonEmpty::new())]
    pub tool_image: Option<String>,
    /// gpuprof's own image [default: the chart's]. With --tool-image too, -f needs no cluster
    #[arg(long, value_name = "IMAGE", value_parser = NonEmpty::new())]
    pub runner_image: Option<String>,
    /// A Secret to pull those images with; can be repeated [default: the chart's]
    #[arg(long, value_name = "NAME", value_parser = values::object_name)]
    pub pull_secret: Vec<String>,
    /// Leave the added containers' user to OpenShift [default: if the cluster is one]
    #[arg(long)]
    pub openshift: bool,
}

impl How {
    /// These flags, and where they are silent those that a template was armed with.
    pub fn over(&self, earlier: Choices) -> Choices {
        let (tool_version, tool_image) = match (&self.tool_version, &self.tool_image) {
            (None, None) => (earlier.tool_version, earlier.tool_image),
            (version, image) => (version.clone(), image.clone()),
        };
        let shows_kernels = |it| matches!(it, CudaGraphs::Kernels);
        Choices {
            graph_kernels: (self.cuda_graphs).map_or(earlier.graph_kernels, shows_kernels),
            tool_version,
            tool_image,
            runner_image: self.runner_image.clone().or(earlier.runner_image),
            pull_secrets: match &self.pull_secret[..] {
                [] => earlier.pull_secrets,
                given => given.into(),
            },
            openshift: self.openshift || earlier.openshift,
        }
    }

    /// Whether any flag says how to arm.
    pub fn is_given(&self) -> bool {
        let lists = [&self.command, &self.pull_secret];
        let texts = [
            &self.container,
            &self.tool_version,
            &self.tool_image,
            &self.runner_image,
        ];
        self.openshift
            || self.cuda_graphs.is_some()
            || lists.iter().any(|it| !it.is_empty())
            || texts.iter().any(|it| it.is_some())
    }
}
