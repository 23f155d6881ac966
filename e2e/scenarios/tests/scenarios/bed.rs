//! One scenario's turn on a cluster. It starts from the demo's state and, but for the chart, puts that state back.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use gpuprof_testbed::{Action, Cluster, GPUPROF_API, Machine, Node, Run, wait_until};
use serde_json::{Value, json};

use crate::pool::{Group, Turn};

pub const EXPORTER_LABEL: &str = "nvidia.com/gpu.deploy.dcgm-exporter";

static COUNT: AtomicU32 = AtomicU32::new(0);

type Undo = Box<dyn FnOnce(&Bed) -> Result<()>>;

pub struct Bed {
    pub cluster: Cluster,
    pub namespace: String,
    ledger_start: usize,
    undo: std::cell::RefCell<Vec<Undo>>,
    _turn: Turn,
}

impl Bed {
    pub fn new() -> Self {
        Self::with_usual_chart(Group::Rest)
    }

    /// For a scenario of many steps, which should start early.
    pub fn long() -> Self {
        Self::with_usual_chart(Group::Long)
    }

    /// For a scenario that begins with [`Bed::install_chart`]. Until then, gpuprof is as the last one left it.
    pub fn for_own_chart() -> Self {
        Self::take(Group::OwnChart)
    }

    fn with_usual_chart(group: Group) -> Self {
        let bed = Self::take(group);
        if !bed.cluster.has_usual_chart() {
            bed.install_chart(&[]);
            bed.wait_until_node1_is_usual().unwrap();
        }
        bed
    }

    fn take(group: Group) -> Self {
        let turn = Turn::take(group);
        let cluster = turn.cluster.clone();
        let namespace = format!(
            "scenario-{}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        cluster.create_namespace(&namespace).unwrap();
        let ledger_start = cluster.node("node1").driver.ledger().unwrap().len();
        Self {
            cluster,
            namespace,
            ledger_start,
            undo: Default::default(),
            _turn: turn,
        }
    }

    pub fn node1(&self) -> Node<'_> {
        self.cluster.node("node1")
    }

    pub fn sessions_path(&self) -> String {
        format!(
            "{GPUPROF_API}/namespaces/{}/profilingsessions",
            self.namespace
        )
    }

    /// kubectl in the scenario's namespace, with words that hold no space.
    pub fn try_kubectl(&self, line: &str) -> Result<String> {
        let words: Vec<&str> = ["-n", &self.namespace]
            .into_iter()
            .chain(line.split(' '))
            .collect();
        self.cluster.kubectl(&words).text()
    }

    pub fn kubectl(&self, line: &str) -> String {
        self.try_kubectl(line).unwrap()
    }

    pub fn get(&self, line: &str) -> Value {
        self.try_get(line).unwrap()
    }

    /// `kubectl get`. What scenarios poll most is read without starting kubectl.
    pub fn try_get(&self, line: &str) -> Result<Value> {
        let (cluster, namespace) = (&self.cluster, &self.namespace);
        match line.split_once('/').filter(|_| !line.contains(' ')) {
            Some(("node", name)) => cluster.node(name).object(),
            Some(("profilingnode", name)) => cluster.node(name).profiling_node(),
            Some(("profilingsession", name)) => cluster.session(namespace, name),
            Some(("pod", name)) => {
                cluster.read(&format!("/api/v1/namespaces/{namespace}/pods/{name}"))
            }
            None if line == "pods" => cluster.read(&format!("/api/v1/namespaces/{namespace}/pods")),
            _ => Ok(serde_json::from_str(
                &self.try_kubectl(&format!("get {line} -o json"))?,
            )?),
        }
    }

    /// The exit code, and both streams together.
    pub fn gpuprof(&self, line: &str) -> (i32, String) {
        let words: Vec<&str> = line.split(' ').chain(["-n", &self.namespace]).collect();
        let output = self.cluster.gpuprof(&words).unwrap().output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    /// Takes back a change to the cluster when the scenario ends, however it ends. The last comes first.
    pub fn afterwards(&self, undo: impl FnOnce(&Self) -> Result<()> + 'static) {
        self.undo.borrow_mut().push(Box::new(undo));
    }

    /// The demo's values return when a later scenario needs them.
    pub fn install_chart(&self, settings: &[&str]) {
        self.cluster.install_chart(settings).unwrap();
    }

    /// For a scenario that changes or removes the release's objects by other means.
    pub fn will_damage_chart(&self) {
        self.afterwards(|bed| bed.cluster.mark_chart_changed());
    }

    /// Takes the production pod off node1's other GPU.
    pub fn free_second_gpu(&self) {
        self.afterwards(|bed| bed.cluster.start_production_pod());
        self.kubectl("delete pod production -n default --grace-period 1");
    }

    /// Gives node1 a driver of another release, with its NVML.
    pub fn reload_driver(&self, machine: &Machine) {
        let node = self.node1();
        let version = |machine: &Machine| machine.driver.clone().unwrap().version;
        let (old, new) = (version(&node.driver.machine().unwrap()), version(machine));
        let rename = |bed: &Self, from: &str, to: &str| {
            let nvml = "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so";
            let script =
                format!("mv {nvml}.{from} {nvml}.{to}; ln -sf libnvidia-ml.so.{to} {nvml}.1");
            bed.node1().sh(&script).map(drop)
        };
        rename(self, &old, &new).unwrap();
        self.afterwards(move |bed| rename(bed, &new, &old));
        node.driver.set_machine(machine).unwrap();
    }

    /// Waits until an object is as `wanted` says, and returns it.
    pub fn wait_for(
        &self,
        object: &str,
        what: &str,
        seconds: u64,
        wanted: impl Fn(&Value) -> bool,
    ) -> Value {
        wait_until(&format!("{object} {what}"), seconds, || {
            let seen = self.try_get(object)?;
            ensure!(
                wanted(&seen),
                "it has spec {} and status {}",
                seen["spec"],
                seen["status"]
            );
            Ok(seen)
        })
        .unwrap()
    }

    pub fn wait_for_node1(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        self.wait_for("profilingnode/node1", what, 90, |node| {
            wanted(&node["status"])
        })["status"]
            .take()
    }

    pub fn exporter_label(&self) -> Value {
        self.get("node/node1")["metadata"]["labels"][EXPORTER_LABEL].take()
    }

    /// The UID, restart count and phase of each pod that the selector finds on a node. It waits
    /// for the kubelet's report on any that an earlier step replaced.
    pub fn lives(&self, selector: &str, node: &str) -> Vec<Value> {
        let life = |pod: &Value| {
            let (metadata, status) = (&pod["metadata"], &pod["status"]);
            let settled = status["phase"] != "Pending" && metadata["deletionTimestamp"].is_null();
            ensure!(settled, "{} has {status}", metadata["name"]);
            Ok(json!([
                metadata["uid"],
                status["containerStatuses"][0]["restartCount"],
                status["phase"]
            ]))
        };
        let path =
            format!("/api/v1/pods?labelSelector={selector}&fieldSelector=spec.nodeName={node}");
        let lives: Vec<Value> = wait_until(&format!("{path} settle"), 60, || {
            self.cluster.list(&path)?.iter().map(life).collect()
        })
        .unwrap();
        assert!(!lives.is_empty(), "no pod has {selector} on {node}");
        lives
    }

    pub fn exporter_life(&self) -> Vec<Value> {
        self.lives("app=nvidia-dcgm-exporter", "node1")
    }

    /// The exporter collects, no profiler was in its way, and nothing of the scenario's sessions remains.
    pub fn assert_node_is_whole(&self) {
        self.node1().wait_for_profiling_metrics().unwrap();
        self.assert_nothing_remains();
        self.assert_exporter_was_never_refused();
    }

    pub fn assert_exporter_was_never_refused(&self) {
        let ledger = self
            .node1()
            .driver
            .ledger()
            .unwrap()
            .split_off(self.ledger_start);
        let refused = ledger
            .iter()
            .find(|entry| entry.process == "dcgm-exporter" && entry.action == Action::Refuse);
        assert!(
            refused.is_none(),
            "the exporter came back too early: {refused:?}"
        );
    }

    pub fn assert_nothing_remains(&self) {
        self.node1().wait_until_released(90).unwrap();
        self.wait_for("pods", "are gone", 60, |pods| pods["items"] == json!([]));
        self.node1().ensure_no_traces().unwrap();
    }

    fn reset(&self) -> Result<()> {
        self.cluster.start_api_server()?;
        self.cluster.delete_all(&self.sessions_path())?;
        let namespace = format!("/api/v1/namespaces/{}", self.namespace);
        match self.cluster.call("DELETE", &namespace, &Value::Null) {
            // A scenario may have deleted it already.
            Err(error) if !error.to_string().contains("gave 404") => return Err(error),
            _ => {}
        }
        // Only now can no controller replace them.
        self.cluster.delete_all(&format!("{namespace}/pods"))?;
        let node = self.node1();
        for unit in [Node::EXPORTER_UNIT, Node::UNKNOWN_HOLDER_UNIT] {
            node.remove_unit(unit)?;
        }
        node.driver.set_machine(&Cluster::demo_machine("node1"))?;
        let undone: Vec<Result<()>> = self
            .undo
            .take()
            .into_iter()
            .rev()
            .map(|undo| undo(self))
            .collect();
        undone.into_iter().collect::<Result<()>>()?;
        let usual = json!({"metadata": {"labels": {"gpuprof.dev/profiling": "enabled"}, "annotations": {"gpuprof.dev/gpus": null}}});
        self.cluster.call("PATCH", "/api/v1/nodes/node1", &usual)?;
        node.set_exporter_pod(true)?;
        if self.cluster.has_usual_chart() {
            self.wait_until_node1_is_usual()?;
        }
        Ok(())
    }

    fn wait_until_node1_is_usual(&self) -> Result<()> {
        wait_until("node1 is as in the demo", 90, || {
            let node = self.node1().profiling_node()?;
            let status = &node["status"];
            let usual = status["state"] == "Pausable"
                && status["gpus"][0]["access"] == "SysAdmin"
                && status["hold"].is_null();
            ensure!(usual && node["spec"]["stale"].is_null(), "{node}");
            Ok(())
        })
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.will_damage_chart();
            eprintln!("{}", self.cluster.diagnostics());
            self.reset().ok();
        } else {
            self.reset().unwrap();
        }
    }
}
