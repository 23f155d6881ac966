//! An armed pod on each node, which is captured in every round and must live through all of its faults.

use anyhow::{Result, ensure};
use gpuprof_session::armed;
use gpuprof_testbed::{Cluster, Gpu, Run, images, wait_until};
use serde_json::{Value, json};

use super::collector::PATIENCE_SECONDS;
use super::fault::Fault;
use super::plan::Plan;

const NAMESPACE: &str = "soak-armed";

/// Gives each node a third GPU, so that two sessions can still share a hold.
pub fn deploy(cluster: &Cluster) -> Result<()> {
    for (number, name) in (1..).zip(Cluster::NODES) {
        let (node, mut machine) = (cluster.node(name), Cluster::demo_machine(name));
        machine.gpus.push(Gpu::l20(number, 2));
        // An exporter takes only the GPUs that it finds at its start.
        node.set_exporter_pod(false)?;
        node.driver.set_machine(&machine)?;
        cluster.load_nsight_systems(name)?;
    }
    let mut command = armed::command_prefix();
    command.push("workload".into());
    let mut main = json!({
        "name": "main",
        "image": images::WORKLOAD,
        "command": command,
        "env": [{"name": "KERNELS", "value": "1000000000"}, {"name": "GAP_SECONDS", "value": "0.05"}],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}},
    });
    main["volumeMounts"] = armed::mounts(&main).into();
    let init = armed::init_containers(
        &Value::Null,
        &main,
        images::GPUPROF,
        images::NSIGHT_SYSTEMS,
        false,
    );
    let pod = json!({"initContainers": init, "containers": [main], "volumes": [armed::volume()]});
    let labels = json!({"app": "armed"});
    let items = json!([
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "armed"}, "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }},
    ]);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    cluster.apply(NAMESPACE, &list.to_string())?;
    Ok(())
}

/// One round's capture.
pub struct Capture<'a> {
    cluster: &'a Cluster,
    /// The ids of the pods' containers when it began.
    containers: Vec<Value>,
}

impl<'a> Capture<'a> {
    pub fn begin(cluster: &'a Cluster, plan: &Plan) -> Result<Self> {
        let containers = wait_until("the armed pods run", PATIENCE_SECONDS, || running(cluster))?;
        // A helper that is frozen cannot give the counters back, and nobody may kill it.
        let is_frozen = plan.blows.iter().any(|it| it.fault == Fault::RunnerFrozen);
        // Only a round with no fault must record kernels.
        let seconds = match plan.blows[..] {
            [] => Cluster::WINDOW_SECONDS,
            _ => 4,
        };
        let session = json!({
            "apiVersion": "gpuprof.dev/v1alpha1",
            "kind": "ProfilingSession",
            "metadata": {"name": format!("round-{}", plan.round)},
            "spec": {
                "attach": {"selector": {"matchLabels": {"app": "armed"}}},
                "nsys": {"durationSeconds": seconds, "gpuMetrics": plan.round % 2 == 1 && !is_frozen},
                "timeoutSeconds": seconds + 36,
                "startTimeoutSeconds": 200,
            },
        });
        cluster.apply(NAMESPACE, &session.to_string())?;
        Ok(Self {
            cluster,
            containers,
        })
    }

    /// Fails if a program has ended. Only a reboot may do that, and with no fault the capture must succeed.
    pub fn check(self, faults: &[Fault]) -> Result<()> {
        use Fault::*;
        let kubectl = |words: &[&str]| self.cluster.kubectl(words).args(["-n", NAMESPACE]).text();
        let lives_on = || {
            let now = wait_until("the armed pods run", PATIENCE_SECONDS, || {
                running(self.cluster)
            })?;
            ensure!(
                now == self.containers || faults.contains(&NodeRebooted),
                "an armed pod has restarted"
            );
            Ok(())
        };
        let ends_standby = |it: &Fault| matches!(it, RunnerKilled | RunnerFrozen | ProfilerKilled);
        let replaces = faults.iter().any(ends_standby);
        if replaces {
            lives_on()?;
            kubectl(&["delete", "pods", "--all"])?;
        }
        let status = wait_until("the capture finishes", PATIENCE_SECONDS, || {
            let status =
                self.cluster.sessions(NAMESPACE)?.pop().unwrap_or_default()["status"].take();
            ensure!(status["finishedAt"].is_string(), "it has {status}");
            Ok(status)
        })?;
        ensure!(
            status["phase"] == "Succeeded" || !faults.is_empty(),
            "the capture ended with {status}"
        );
        if !replaces {
            lives_on()?;
        }
        kubectl(&["delete", "profilingsessions", "--all"]).map(drop)
    }
}

/// The id of each node's container, once its program has taken the runner's place.
fn running(cluster: &Cluster) -> Result<Vec<Value>> {
    let mut containers = Vec::new();
    for pod in cluster.list(&format!("/api/v1/namespaces/{NAMESPACE}/pods"))? {
        let container = &pod["status"]["containerStatuses"][0];
        ensure!(
            container["state"]["running"].is_object(),
            "one has {container}"
        );
        let name = pod["metadata"]["name"].as_str().unwrap_or_default();
        let log = cluster.log(NAMESPACE, name)?;
        ensure!(log.contains("running on"), "{name} has printed {log:?}");
        containers.push(container["containerID"].clone());
    }
    ensure!(
        containers.len() == Cluster::NODES.len(),
        "there are {containers:?}"
    );
    Ok(containers)
}
