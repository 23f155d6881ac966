//! Tries an armed pod out before its workload changes. A workload is stored even if its pods cannot start.

use std::time::Duration;

use anyhow::{Result, bail};
use gpuprof_session::armed;
use gpuprof_session::json::{items, name};
use kube::Client;
use kube::api::{DeleteParams, PostParams};
use serde_json::{Value, json};

use super::change::Images;
use super::{rollout, target};
use crate::cluster;

/// For pulling both images.
const MOST_SECONDS: u32 = 600;
const POLL: Duration = Duration::from_millis(500);

/// The pod as it would be stored, or why it is refused.
pub async fn try_pod(
    client: &Client,
    workload: &Value,
    template: &Value,
) -> Result<Result<Value, String>> {
    let given = &template["metadata"];
    // Always the same name, so that two refusals can be compared.
    let metadata = json!({"name": "gpuprof-arm-check", "labels": given["labels"], "annotations": given["annotations"]});
    let mut spec = template["spec"].clone();
    // As a StatefulSet's controller would.
    let claims = items(&workload["spec"]["volumeClaimTemplates"]).map(|it| name(&it["metadata"]));
    for claim in claims {
        let volume = json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}});
        let others = items(&spec["volumes"]).filter(|it| name(it) != claim);
        spec["volumes"] = others.cloned().chain([volume]).collect();
    }
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    match target::pods(client)
        .create(&dry_run, &serde_json::from_value(pod)?)
        .await
    {
        Ok(pod) => Ok(Ok(json!(pod))),
        Err(kube::Error::Api(status)) => Ok(Err(status.message)),
        Err(error) => Err(cluster::explain(error)),
    }
}

/// Starts both images on a node that the workload could have, and returns why they do not start. A rollout can stop
/// every pod before it finds that out. Fails if there is no answer, as under a full quota.
pub async fn try_images(
    client: &Client,
    workload: &Value,
    template: &Value,
    node: Option<&Value>,
    images: &Images,
    seconds: u32,
) -> Result<Result<(), String>> {
    let (pods, seconds) = (target::pods(client), seconds.min(MOST_SECONDS));
    let pod = serde_json::from_value(trial(workload, &template["spec"], node, images, seconds))?;
    let made = pods.create(&PostParams::default(), &pod).await;
    let name = made
        .map_err(cluster::explain)?
        .metadata
        .name
        .unwrap_or_default();
    let watch = async {
        loop {
            let pod = json!(pods.get(&name).await.map_err(cluster::explain)?);
            if let Some(verdict) = verdict(&pod)? {
                return Ok(verdict);
            }
            tokio::time::sleep(POLL).await;
        }
    };
    let verdict = tokio::time::timeout(Duration::from_secs(seconds.into()), watch).await;
    // Otherwise it ends by itself, and goes with the workload.
    pods.delete(&name, &DeleteParams::default()).await.ok();
    verdict.unwrap_or_else(|_| bail!("they had not started after {seconds} s"))
}

/// It has no GPU, no credentials and none of the workload's labels.
fn trial(
    workload: &Value,
    spec: &Value,
    node: Option<&Value>,
    images: &Images,
    seconds: u32,
) -> Value {
    let small = json!({"cpu": "100m", "memory": "128Mi"});
    let container = json!({"resources": {"requests": small, "limits": small}});
    let [install, mut tool] = armed::init_containers(
        spec,
        &container,
        &images.runner,
        &images.tool,
        images.openshift,
    );
    tool["command"] = json!([armed::RUNNER, "--version"]);
    let mut own = json!({
        "restartPolicy": "Never",
        "activeDeadlineSeconds": seconds + 60,
        "automountServiceAccountToken": false,
        "initContainers": [install],
        "containers": [tool],
        "volumes": [armed::volume()],
        "nodeName": node.unwrap_or(&spec["nodeName"]),
        "affinity": {"nodeAffinity": spec["affinity"]["nodeAffinity"]},
    });
    for field in [
        "nodeSelector",
        "tolerations",
        "securityContext",
        "serviceAccountName",
        "imagePullSecrets",
    ] {
        own[field] = spec[field].clone();
    }
    let metadata = &workload["metadata"];
    let owner = json!({"apiVersion": workload["apiVersion"], "kind": workload["kind"], "name": metadata["name"], "uid": metadata["uid"]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "gpuprof-arm-check-", "ownerReferences": [owner]}, "spec": own})
}

/// None while it is too early to say.
fn verdict(pod: &Value) -> Result<Option<Result<(), String>>> {
    if let Some(why) = rollout::backs_off(pod) {
        return Ok(Some(Err(why)));
    }
    let status = &pod["status"];
    for container in rollout::our_statuses(pod) {
        let (ended, name) = (&container["state"]["terminated"], name(container));
        match ended["exitCode"].as_i64() {
            Some(0) if name == armed::INIT_CONTAINERS[1] => return Ok(Some(Ok(()))),
            Some(0) | None => {}
            Some(code) => {
                let message = ended["message"].as_str().unwrap_or_default();
                return Ok(Some(Err(format!(
                    "container {name} exited with {code}: {message}"
                ))));
            }
        }
    }
    let waits = items(&status["conditions"]).find(|it| it["reason"] == "Unschedulable");
    match waits.or((status["phase"] == "Failed").then_some(status)) {
        Some(why) => bail!("{}", why["message"].as_str().unwrap_or_default()),
        None => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_containers_decide_a_trial_and_a_pod_with_no_node_decides_nothing() {
        let one = |name: &str, state: Value| json!({"containerStatuses": [{"name": name, "state": state}]});
        let exit = |code: i32| json!({"terminated": {"exitCode": code, "message": "why"}});
        let waits = |reason: &str| json!({"waiting": {"reason": reason, "message": "why"}});
        for (status, expected) in [
            (one("gpuprof-tool", exit(0)), "Ok(Some(Ok"),
            (one("gpuprof-runner", exit(0)), "Ok(None"),
            (one("gpuprof-runner", exit(1)), "Ok(Some(Err"),
            (one("gpuprof-tool", waits("ErrImagePull")), "Ok(None"),
            (
                one("gpuprof-tool", waits("ImagePullBackOff")),
                "Ok(Some(Err",
            ),
            (one("sidecar", exit(1)), "Ok(None"),
            (json!({"conditions": [{"reason": "Unschedulable"}]}), "Err"),
            (json!({"phase": "Failed"}), "Err"),
        ] {
            let found = format!("{:?}", verdict(&json!({"status": status})));
            assert!(found.starts_with(expected), "{found}: {status}");
        }
    }
}
