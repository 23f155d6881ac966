//! Builds, tests and demonstrates gpuprof.

mod bench;
mod cross;
mod demo;
mod dist;
mod hardware;
mod soak;
mod test;
mod tidy;

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use gpuprof_testbed::build::Profile;
use gpuprof_testbed::{Cluster, images};

/// Builds, tests and demonstrates gpuprof.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show a blocked profiler, and gpuprof unblocking it, on a local cluster with simulated GPUs.
    Demo,
    /// Run the tests, the cluster scenarios included.
    Test {
        /// Only tests whose names contain this, slow or not.
        filter: Option<String>,
        /// Also the tests that are marked as slow.
        #[arg(long)]
        all: bool,
        /// How many clusters share the scenarios.
        #[arg(long, default_value = "4")]
        clusters: NonZeroU8,
    },
    /// Run sessions under random faults, and fail if a node is left paused.
    Soak(soak::Options),
    /// Measure speed and size, each beside its baseline, with release builds and simulated GPUs.
    Bench(bench::Options),
    /// Make a release in dist/: the image, the chart's package, and the CLI's archives with a krew manifest.
    Dist(dist::Options),
    /// Check the code for another platform.
    #[command(subcommand)]
    Cross(cross::Check),
    /// Write the CRDs, the values' schema, the plain manifests and the reference pages.
    Generate,
    /// Start or stop the demo's cluster. GPUPROF_CLUSTER chooses the folder for its state.
    #[command(subcommand)]
    Cluster(ClusterTask),
    /// Build the container image as an OCI archive, with no daemon.
    Image {
        #[arg(long, default_value = "release", value_parser = ["release", "dev"])]
        profile: String,
        /// The image's full name.
        #[arg(long, value_parser = image_name)]
        #[arg(default_value = concat!("localhost/gpuprof:", env!("CARGO_PKG_VERSION")))]
        tag: String,
        #[arg(long, short, default_value = "dist/gpuprof.tar")]
        output: PathBuf,
    },
    /// Pack the checks for a real GPU into a folder that needs no network, Rust or Kubernetes, or review their result.
    Hardware(hardware::Options),
}

#[derive(Subcommand)]
enum ClusterTask {
    /// Start it with the chart installed, or update a running one. Prints the kubeconfig's path.
    Up,
    /// End its processes and remove its files.
    Down,
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Demo => {
            return tidy::with_clusters("demo", NonZeroU8::MIN, |clusters| {
                demo::run(&clusters[0]).inspect_err(|_| eprint!("{}", clusters[0].diagnostics()))
            });
        }
        Task::Test {
            filter,
            all,
            clusters,
        } => {
            return tidy::with_clusters("test", clusters, |pool| {
                test::run(pool, filter.as_deref(), all)
            });
        }
        Task::Soak(options) => {
            return tidy::with_clusters("soak", options.clusters, |pool| soak::run(pool, &options));
        }
        Task::Bench(options) => {
            return tidy::with_clusters("bench", NonZeroU8::MIN, |pool| {
                bench::run(&pool[0], &options)
            });
        }
        Task::Dist(options) if options.verify => {
            return tidy::with_clusters("dist", NonZeroU8::MIN, |pool| {
                dist::verify::run(&pool[0], &dist::make(&options)?)
            });
        }
        Task::Dist(options) => drop(dist::make(&options)?),
        Task::Cross(check) => check.run()?,
        Task::Generate => {
            let cargo = std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
            let arguments = ["run", "--quiet", "--package", "gpuprof-generate"];
            let status = std::process::Command::new(cargo).args(arguments).status()?;
            anyhow::ensure!(status.success(), "the generator failed");
        }
        Task::Cluster(ClusterTask::Up) => {
            let cluster = Cluster::usual()?;
            cluster.up()?;
            println!("{}", cluster.kubeconfig().display());
        }
        Task::Cluster(ClusterTask::Down) => Cluster::usual()?.down()?,
        Task::Hardware(options) => return hardware::run(&options),
        Task::Image {
            profile,
            tag,
            output,
        } => {
            std::fs::create_dir_all(output.parent().unwrap_or(Path::new("")))?;
            images::write_gpuprof(profile_named(&profile), &tag, &output)?;
            println!("{}", output.display());
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn profile_named(name: &str) -> Profile {
    if name == "dev" {
        Profile::Dev
    } else {
        Profile::Release
    }
}

/// A bare tag is taken as one of `localhost/gpuprof`.
fn image_name(text: &str) -> Result<String, String> {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let (repository, tag) = text.rsplit_once(':').unwrap_or(("localhost/gpuprof", text));
    let lower_case = repository == repository.to_lowercase();
    if is_word(tag) && lower_case && repository.split(['/', ':']).all(is_word) {
        return Ok(format!("{repository}:{tag}"));
    }
    Err("expected TAG or REPOSITORY:TAG, such as registry.example.com/gpuprof:0.1.0".into())
}

#[cfg(test)]
mod tests {
    use super::image_name;

    #[test]
    fn an_image_needs_a_tag_and_may_have_a_repository() {
        assert_eq!(image_name("v1").unwrap(), "localhost/gpuprof:v1");
        assert_eq!(image_name("host:5000/a/b:v1").unwrap(), "host:5000/a/b:v1");
        for bad in ["", "a/b", "host:5000/b", "a:", "A/b:1", "a b:1"] {
            assert!(image_name(bad).is_err(), "{bad}");
        }
    }
}
