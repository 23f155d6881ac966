//! A handle on the local Kubernetes cluster.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Node, Run, build, oci};

#[derive(Clone)]
pub struct Cluster {
    pub(crate) state: PathBuf,
    /// A `PATH` that has the Kubernetes tools first.
    path: OsString,
}

impl Cluster {
    /// Names the folder of the cluster that `cargo xtask cluster` and [`Cluster::attach`] mean.
    pub const VARIABLE: &str = "GPUPROF_CLUSTER";
    /// Lists, as `PATH` does, the folders of several clusters for [`Cluster::pool`].
    pub const POOL_VARIABLE: &str = "GPUPROF_CLUSTER_POOL";
    pub const NODES: [&str; 2] = ["node1", "node2"];
    /// For a capture that must hold kernels. A busy machine has stalled an armed pod for 11 s.
    pub const WINDOW_SECONDS: u32 = 20;

    /// The running cluster.
    pub fn attach() -> Result<Self> {
        let cluster = Self::usual()?;
        ensure!(
            cluster.state.join("ready").exists(),
            "no cluster runs in {}: run `cargo xtask cluster up`",
            cluster.state.display()
        );
        Ok(cluster)
    }

    /// The running clusters among which tests may spread.
    pub fn pool() -> Result<Vec<Self>> {
        match std::env::var_os(Self::POOL_VARIABLE) {
            Some(folders) => std::env::split_paths(&folders).map(Self::at).collect(),
            None => Ok(vec![Self::attach()?]),
        }
    }

    /// The cluster that [`Cluster::attach`] means, running or not.
    pub fn usual() -> Result<Self> {
        match std::env::var_os(Self::VARIABLE) {
            Some(state) => Self::at(std::path::absolute(state)?),
            None => Self::named("dev"),
        }
    }

    /// A cluster of this checkout, running or not. Several can run side by side.
    pub fn named(name: &str) -> Result<Self> {
        let checkout = oci::sha256(build::root().as_os_str().as_encoded_bytes());
        let folder = format!("clusters/{name}-{}", &checkout[..8]);
        Self::at(gpuprof_tools::cache()?.join(folder))
    }

    fn at(state: PathBuf) -> Result<Self> {
        let mut path = gpuprof_tools::cache()?
            .join("kubernetes/bin:")
            .into_os_string();
        path.push(std::env::var_os("PATH").unwrap_or_default());
        Ok(Self { state, path })
    }

    /// Tells `cargo xtask test` that the scenarios have no more use for it.
    pub fn mark_spare(&self) -> Result<()> {
        self.set_note("spare", "")
    }

    pub fn is_spare(&self) -> bool {
        self.note("spare").is_some()
    }

    pub fn folder(&self) -> &Path {
        &self.state
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.state.join("kubeconfig")
    }

    /// A program that finds this cluster and its tools, run in the checkout's root.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(build::root());
        command
            .env("PATH", &self.path)
            .env("KUBECONFIG", self.kubeconfig());
        command.env("KUBECACHEDIR", self.state.join("cp/cache"));
        // kubectl and Helm would spend much of their short lives collecting garbage.
        command.env("GOGC", "400").env("GOMAXPROCS", "1");
        // The cluster is on a private link that no proxy can reach.
        for proxy in ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"] {
            command.env_remove(proxy);
        }
        command
    }

    /// Finish it with [`Run`]: `cluster.kubectl(&["get", "nodes"]).text()`.
    pub fn kubectl(&self, arguments: &[&str]) -> Command {
        self.with_arguments("kubectl", arguments)
    }

    pub fn helm(&self, arguments: &[&str]) -> Command {
        self.with_arguments("helm", arguments)
    }

    pub fn gpuprof(&self, arguments: &[&str]) -> Result<Command> {
        Ok(self.with_arguments(build::cli()?, arguments))
    }

    /// `kubectl get ARGUMENTS -o json`.
    pub fn get(&self, arguments: &[&str]) -> Result<Value> {
        self.kubectl(&["get", "--output=json"])
            .args(arguments)
            .json()
    }

    /// Applies YAML or JSON.
    pub fn apply(&self, namespace: &str, manifest: &str) -> Result<()> {
        let mut apply = self.kubectl(&["apply", "--namespace", namespace, "--filename=-"]);
        apply.text_with(manifest).map(drop)
    }

    pub fn node(&self, name: &str) -> Node<'_> {
        Node::new(self, name)
    }

    /// The address at which nodes and pods reach a server started by [`Cluster::beside_control_plane`].
    pub fn control_plane_address(&self) -> Result<String> {
        let node = self.node("node1").object()?;
        let address = node["status"]["addresses"][0]["address"].as_str();
        let (subnet, _) = address
            .and_then(|it| it.rsplit_once('.'))
            .context("node1 has no address")?;
        Ok(format!("{subnet}.1"))
    }

    /// A Go server of this machine, to run in the control plane's network with none of our variables.
    pub fn beside_control_plane(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let record = self.note("cp/pid").context("no control plane runs")?;
        let pid = record.split(' ').next().unwrap_or_default();
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", pid]).arg(program);
        command.env_clear().env("GOMAXPROCS", "1");
        Ok(command)
    }

    /// Ends every process of the cluster and removes its files. Harmless if it does not run.
    pub fn down(&self) -> Result<()> {
        // In a process group of its own, out of reach of a second Ctrl-C.
        let mut down = self.script("down.sh");
        down.arg(&self.state).process_group(0).text().map(drop)
    }

    /// The state of gpuprof's objects and the logs of its pods, for a reader of a failure.
    pub fn diagnostics(&self) -> String {
        let mut commands = vec![
            self.kubectl(&["get", "pods", "-A", "-owide"]),
            self.kubectl(&["get", "profilingnodes,profilingsessions", "-A", "-oyaml"]),
            self.kubectl(&["get", "events", "-A", "--field-selector=type=Warning"]),
        ];
        let pods = self.kubectl(&["get", "pods", "-ngpuprof", "-oname"]).text();
        for pod in pods.unwrap_or_default().lines() {
            for which in ["--previous", "--tail=300"] {
                let logs = [
                    "logs",
                    "-ngpuprof",
                    "--all-containers",
                    "--timestamps",
                    which,
                    pod,
                ];
                commands.push(self.kubectl(&logs));
            }
        }
        let sections = commands.iter_mut().filter_map(|command| {
            let title: Vec<_> = command
                .get_args()
                .map(|word| word.to_string_lossy())
                .collect();
            let title = title.join(" ");
            let text = command.arg("--request-timeout=20s").text().ok()?;
            Some(format!("---- kubectl {title}\n{text}"))
        });
        sections.collect()
    }

    pub(crate) fn script(&self, name: &str) -> Command {
        let mut script = self.command(build::root().join("e2e/cluster").join(name));
        script.env("CLUSTER_STATE", &self.state);
        script
    }

    fn with_arguments(&self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
        let mut command = self.command(program);
        command.args(arguments);
        command
    }

    pub(crate) fn note(&self, name: &str) -> Option<String> {
        std::fs::read_to_string(self.state.join(name)).ok()
    }

    /// Remembers something for as long as the cluster runs.
    pub(crate) fn set_note(&self, name: &str, text: &str) -> Result<()> {
        std::fs::write(self.state.join(name), text).with_context(|| format!("cannot note {name}"))
    }
}
