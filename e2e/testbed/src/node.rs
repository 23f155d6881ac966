//! One node of the local cluster.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{Cluster, Run, SimulatedDriver, wait_until};

const AT_BOOT: &str = "/etc/systemd/system/multi-user.target.wants";

pub struct Node<'a> {
    pub name: String,
    pub driver: SimulatedDriver,
    pub(crate) cluster: &'a Cluster,
}

impl<'a> Node<'a> {
    /// The unit that [`Node::start_exporter_unit`] starts.
    pub const EXPORTER_UNIT: &'static str = "nvidia-dcgm-exporter.service";
    /// The unit that [`Node::start_unknown_holder`] starts. Its process is `mystery-monitor`.
    pub const UNKNOWN_HOLDER_UNIT: &'static str = "mystery-monitor.service";

    pub(crate) fn new(cluster: &'a Cluster, name: &str) -> Self {
        let state = cluster.state.join(name).join("gpu");
        Self {
            name: name.into(),
            driver: SimulatedDriver { state },
            cluster,
        }
    }

    /// A program and its arguments, to run on the node as root.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = self.cluster.script("node.sh");
        command.arg(&self.name).args(words);
        command
    }

    /// The output of a shell script that must succeed.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.command(&["sh", "-ec", script]).text()
    }

    /// The pods of the exporter's DaemonSet on this node, terminating ones included.
    pub fn exporter_pods(&self) -> Result<Vec<Value>> {
        self.pods("gpu-operator", "app=nvidia-dcgm-exporter")
    }

    /// The pods on this node that have a label, terminating ones included.
    pub fn pods(&self, namespace: &str, label: &str) -> Result<Vec<Value>> {
        self.cluster.list(&format!(
            "/api/v1/namespaces/{namespace}/pods?labelSelector={label}&fieldSelector=spec.nodeName={}",
            self.name
        ))
    }

    /// What the node's exporter serves: its pod's page, or with no pod, that of the node's port 9400.
    pub fn scrape_exporter(&self) -> Result<String> {
        let pods = self.exporter_pods()?;
        let (enter, address) = match pods.iter().find_map(|pod| pod["status"]["podIP"].as_str()) {
            Some(address) => ("", address),
            None if pods.is_empty() => ("", "127.0.0.1"),
            // A new pod serves before the kubelet has published its address.
            None => ("nsenter -n -t \"$(pgrep -nx dcgm-exporter)\"", "127.0.0.1"),
        };
        let get = format!("timeout 5 busybox wget -qO- http://{address}:9400/metrics");
        self.command(&["sh", "-ec", &format!("{enter} {get}")])
            .text()
    }

    /// Waits until the exporter serves profiling metrics, which it does only with the counters.
    pub fn wait_for_profiling_metrics(&self) -> Result<()> {
        wait_until(&format!("{}'s exporter collects", self.name), 90, || {
            let page = self.scrape_exporter()?;
            ensure!(page.contains("DCGM_FI_PROF_"), "it serves only:\n{page}");
            Ok(())
        })
    }

    /// Switches the exporter's pod on or off by the node's label, as an admin would, and waits
    /// until it collects or is gone.
    pub fn set_exporter_pod(&self, on: bool) -> Result<()> {
        let labels = json!({"nvidia.com/gpu.deploy.dcgm-exporter": on.to_string()});
        let path = format!("/api/v1/nodes/{}", self.name);
        let patch = json!({"metadata": {"labels": labels}});
        self.cluster.call("PATCH", &path, &patch)?;
        if on {
            return self.wait_for_profiling_metrics();
        }
        wait_until(&format!("{}'s exporter pod is gone", self.name), 90, || {
            ensure!(self.exporter_pods()?.is_empty(), "it is still there");
            Ok(())
        })
    }

    /// It gets the counters only if they are free, so switch the exporter's pod off first.
    pub fn start_exporter_unit(&self) -> Result<()> {
        self.start_unit(Self::EXPORTER_UNIT, "dcgm-exporter")
    }

    /// Fails unless the counters are free.
    pub fn start_unknown_holder(&self) -> Result<()> {
        self.start_unit(
            Self::UNKNOWN_HOLDER_UNIT,
            "mystery-monitor daemon --map libnvperf_host.so --hold",
        )
    }

    /// Runs a simulated program as a systemd unit, and waits until it has what it wants of the GPUs.
    /// The line's first word is the process's name, and the rest are `gpu-sim`'s arguments.
    pub fn start_unit(&self, unit: &str, line: &str) -> Result<()> {
        let log = self
            .cluster
            .state
            .join(&self.name)
            .join(format!("log/{unit}.log"));
        fs::write(&log, "")?;
        let name = line.split(' ').next().unwrap_or(line);
        let script = format!(
            "ln -f /opt/bin/gpu-sim /opt/bin/{name}; cat >/etc/systemd/system/{unit}; \
             mkdir -p {AT_BOOT}; ln -sf ../{unit} {AT_BOOT}; \
             systemctl daemon-reload; systemctl restart {unit}"
        );
        self.command(&["sh", "-ec", &script]).text_with(format!(
            "[Unit]\nStartLimitIntervalSec=0\n[Service]\nExecStart=/opt/bin/{line}\n\
             Restart=always\nRestartSec=1\nStandardOutput=append:/var/log/{unit}.log\n"
        ))?;
        wait_until(&format!("{unit} is ready on {}", self.name), 60, || {
            let text = fs::read_to_string(&log)?;
            ensure!(text.lines().any(|line| line == "ready"), "it says:\n{text}");
            Ok(())
        })
    }

    /// Stops and removes a unit. Harmless if there is none.
    pub fn remove_unit(&self, unit: &str) -> Result<()> {
        let file = format!("/etc/systemd/system/{unit}");
        if !fs::exists(self.cluster.state.join(format!("{}/root{file}", self.name)))? {
            return Ok(());
        }
        self.sh(&format!(
            "systemctl stop {unit}; rm -f {file} {AT_BOOT}/{unit}; systemctl daemon-reload"
        ))
        .map(drop)
    }
}
