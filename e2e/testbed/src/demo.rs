//! Brings up the demo's cluster: two shared GPU nodes whose counters an exporter holds.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};
use gpuprof_simulator_model::Machine;

use crate::build::Profile;
use crate::oci::{self, Image};
use crate::{Cluster, Run, images, side_by_side};

/// What the GPU Operator puts on such a node.
const GPU_LABELS: [&str; 7] = [
    "nvidia.com/gpu.present=true",
    "nvidia.com/gpu.deploy.dcgm-exporter=true",
    "nvidia.com/gpu.product=NVIDIA-L20",
    "nvidia.com/gpu.count=2",
    "nvidia.com/gpu.compute.major=8",
    "nvidia.com/gpu.compute.minor=9",
    "nvidia.com/cuda.driver-version.full=580.82.07",
];

/// They have node1's GPUs open, and some map suspicious libraries, but none holds a counter.
const HARMLESS_DAEMONS: [(&str, &str); 5] = [
    ("nvidia-persistenced", ""),
    ("gpud", ""),
    ("fleet-inventory", ""),
    ("otelopscol", "--map libdcgm.so.4"),
    ("trace-agent", "--map libcupti.so.13"),
];

/// Helm installs this folder but never upgrades it.
const DEFINITIONS: &str = "charts/gpuprof/crds";

/// The note that holds the tag of the image in use.
const TAG: &str = "gpuprof.loaded";

/// The note that says whether the release has the demo's values, and is whole.
const CHART: &str = "chart";
const USUAL: &str = "usual";

impl Cluster {
    /// Starts the cluster, or brings a running one up to date with the checkout.
    pub fn up(&self) -> Result<()> {
        Self::build()?;
        Self::up_as_built(std::slice::from_ref(self))
    }

    /// Installs and builds what a cluster needs.
    pub fn build() -> Result<()> {
        Self::require_root()?;
        gpuprof_tools::install(gpuprof_tools::Purpose::Cluster)?;
        Profile::Dev.build()
    }

    /// Starts or updates several, for a caller that has the tools and has just built the workspace.
    pub fn up_as_built(clusters: &[Self]) -> Result<()> {
        let start = |cluster: &Self| {
            let started = cluster.start(Profile::Dev, "");
            started.inspect_err(|_| eprint!("{}", cluster.diagnostics()))
        };
        side_by_side(clusters, start).map(drop)
    }

    /// Starts it with release builds that are there already, and more flags for the API server.
    pub fn up_released(&self, api_server_flags: &str) -> Result<()> {
        self.start(Profile::Release, api_server_flags)
    }

    /// Starts only etcd and an API server, on loopback, with gpuprof's CRDs.
    pub fn up_api_alone(&self) -> Result<()> {
        let mut start = self.script("up.sh");
        start.env("NODES", "0").env("API_ALONE", "1");
        start.env(
            "APISERVER_ARGS",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        );
        start.text()?;
        self.kubectl(&["create", "-f", DEFINITIONS]).text()?;
        self.kubectl(&["wait", "-f", DEFINITIONS, "--for=condition=Established"])
            .text()?;
        crate::wait_until("the API's proxy answers", 60, || {
            self.read("/version").map(drop)
        })
    }

    fn start(&self, profile: Profile, api_server_flags: &str) -> Result<()> {
        let mut start = self.script("up.sh");
        start
            .env("APISERVER_ARGS", api_server_flags)
            .env("NODES", "2")
            .env("GPU_SIM", Profile::Dev.program("gpu-sim")?);
        start.stdout(std::process::Stdio::null()).show()?;

        let simulated = images::simulated()?;
        self.load(
            "simulated.loaded",
            &simulated,
            &oci::fingerprint(&simulated)?,
        )?;
        if self.note("populated").is_none() {
            self.populate()?;
            self.set_note("populated", "")?;
        }

        // A tag of its own for each build makes Helm roll the pods.
        let mut image = [images::gpuprof(profile, images::GPUPROF)?];
        let tag = format!("build-{}", oci::fingerprint(&image)?);
        image[0].names.push(format!("localhost/gpuprof:{tag}"));
        self.load(TAG, &image, &tag)?;
        eprintln!("Installing the chart");
        if self.note("installed").is_some() {
            self.kubectl(&[
                "apply",
                "--server-side",
                "--force-conflicts",
                "-f",
                DEFINITIONS,
            ])
            .text()?;
        }
        self.set_note("installed", "")?;
        self.install_chart(&[])?;
        for name in Self::NODES {
            self.node(name).sh(&format!(
                "ctr -n k8s.io images list -q | grep '^localhost/gpuprof:build-' | grep -v {tag} |
                 xargs -r ctr -n k8s.io images remove"
            ))?;
        }
        Ok(())
    }

    pub fn require_root() -> Result<()> {
        ensure!(
            fs::metadata("/proc/self")?.uid() == 0,
            "the test bed makes namespaces and cgroups, so it needs root: run this in a virtual \
             machine of its own, or under `sudo -E env \"PATH=$PATH\"`"
        );
        Ok(())
    }

    /// Installs or upgrades the release `gpuprof` with the demo's values, and waits for its pods.
    /// `more` is for Helm, such as `["--set", "policy.observeOnly=true"]`.
    pub fn install_chart(&self, more: &[&str]) -> Result<()> {
        self.mark_chart_changed()?;
        let tag = format!("--set=image.tag={}", self.note(TAG).unwrap_or_default());
        self.helm(&["upgrade", "--install", "gpuprof", "charts/gpuprof"])
            .args([
                "--namespace=gpuprof",
                "--create-namespace",
                "--force-conflicts",
            ])
            .args([
                "--values=e2e/demo/values.yaml",
                &tag,
                "--wait",
                "--timeout=120s",
            ])
            .args(more)
            .text()?;
        if more.is_empty() {
            self.set_note(CHART, USUAL)?;
        }
        Ok(())
    }

    /// For a caller that changes or removes the release's objects by other means.
    pub fn mark_chart_changed(&self) -> Result<()> {
        self.set_note(CHART, "changed")
    }

    /// Whether the release is as `install_chart(&[])` leaves it.
    pub fn has_usual_chart(&self) -> bool {
        self.note(CHART).as_deref() == Some(USUAL)
    }

    /// The machine that a node has in the demo, for a test that has changed it.
    pub fn demo_machine(node: &str) -> Machine {
        Machine::two_l20s_of(node.trim_start_matches("node").parse().unwrap_or(0))
    }

    /// Imports images on every node, unless `note` says that this `version` is there already.
    fn load(&self, note: &str, images: &[Image], version: &str) -> Result<()> {
        if self.note(note).as_deref() == Some(version) {
            return Ok(());
        }
        let names: Vec<&str> = images.iter().map(|image| image.names[0].as_str()).collect();
        eprintln!("Loading {}", names.join(", "));
        let archive = self.state.join("images.tar");
        oci::write(images, &archive)?;
        self.on_each_node(|name| {
            let import = ["ctr", "-n", "k8s.io", "images", "import", "-"];
            self.node(name)
                .command(&import)
                .stdin(File::open(&archive)?)
                .text()
                .map(drop)
        })?;
        fs::remove_file(archive)?;
        self.set_note(note, version)
    }

    fn populate(&self) -> Result<()> {
        eprintln!("Starting the simulated GPUs, their daemons and the production pod");
        self.kubectl(&["apply", "-f", "e2e/demo/exporter.yaml"])
            .text()?;
        self.on_each_node(|name| {
            let node = self.node(name);
            node.driver.set_machine(&Self::demo_machine(name))?;
            self.kubectl(&["label", "--overwrite", "node", name])
                .args(GPU_LABELS)
                .text()?;
            node.start_unit(
                "nvidia-device-plugin.service",
                "nvidia-device-plugin device-plugin",
            )
        })?;
        for (name, flags) in HARMLESS_DAEMONS {
            let (unit, line) = (format!("{name}.service"), format!("{name} daemon {flags}"));
            self.node("node1").start_unit(&unit, &line)?;
        }
        self.kubectl(&["label", "node", "node1", "gpuprof.dev/profiling=enabled"])
            .text()?;
        self.on_each_node(|name| self.node(name).wait_for_profiling_metrics())?;

        let offered = r"--for=jsonpath={.status.allocatable.nvidia\.com/gpu}=2";
        self.kubectl(&["wait", "nodes", "--all", offered, "--timeout=90s"])
            .text()?;
        self.start_production_pod()
    }

    /// Makes the production pod, and waits until it runs.
    pub fn start_production_pod(&self) -> Result<()> {
        let production = "--filename=e2e/demo/production.yaml";
        self.kubectl(&["apply", production]).text()?;
        self.kubectl(&["wait", production, "--for=condition=Ready", "--timeout=90s"])
            .text()?;
        Ok(())
    }

    fn on_each_node(&self, work: impl Fn(&str) -> Result<()> + Sync) -> Result<()> {
        side_by_side(&Self::NODES, |name| work(name)).map(drop)
    }
}
