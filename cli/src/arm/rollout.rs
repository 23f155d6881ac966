//! How far a workload's rollout is. No I/O.

use gpuprof_session::armed::INIT_CONTAINERS;
use gpuprof_session::arming;
use gpuprof_session::json::{items, name};
use serde_json::Value;

#[derive(Debug, PartialEq)]
pub enum Progress {
    Waiting(String),
    Done,
    /// The workload replaces no more pods by itself, for this reason.
    Held(String),
    Failed(String),
    /// A new pod cannot get past our init containers, for this reason.
    Stuck(String),
}

pub fn is_observed(workload: &Value) -> bool {
    workload["status"]["observedGeneration"].as_u64() >= workload["metadata"]["generation"].as_u64()
}

pub fn progress(workload: &Value) -> Progress {
    let (spec, status) = (&workload["spec"], &workload["status"]);
    let count = |field: &str| status[field].as_u64().unwrap_or(0);
    let replicas = spec["replicas"].as_u64().unwrap_or(1);
    let (wanted, updated, ready, all) = if workload["kind"] == "DaemonSet" {
        let updated = count("updatedNumberScheduled");
        (
            count("desiredNumberScheduled"),
            updated,
            count("numberAvailable"),
            updated,
        )
    } else {
        (
            replicas,
            count("updatedReplicas"),
            count("availableReplicas"),
            count("replicas"),
        )
    };
    let strategy = &spec["updateStrategy"];
    let partition = strategy["rollingUpdate"]["partition"].as_u64().unwrap_or(0);
    let stalled =
        items(&status["conditions"]).find(|it| it["reason"] == "ProgressDeadlineExceeded");
    if !is_observed(workload) {
        Progress::Waiting("for its controller".into())
    } else if updated >= wanted && all <= updated && ready >= wanted {
        Progress::Done
    } else if spec["paused"] == true {
        Progress::Held("its rollout is paused".into())
    } else if strategy["type"] == "OnDelete" && updated < wanted {
        Progress::Held("it replaces a pod only when that is deleted".into())
    } else if partition > 0 && updated + partition >= wanted && ready >= wanted {
        Progress::Held(format!(
            "its partition keeps the pods below {partition} as they are"
        ))
    } else if let Some(condition) = stalled {
        Progress::Failed(condition["message"].as_str().unwrap_or_default().into())
    } else {
        Progress::Waiting(format!(
            "{updated} of {wanted} pods updated, {ready} available"
        ))
    }
}

/// Why an armed pod cannot get past one of our init containers, once the kubelet has begun to back off.
pub fn stuck(pod: &Value) -> Option<String> {
    let counts = arming::is_armed(pod) && pod["metadata"]["deletionTimestamp"].is_null();
    counts.then(|| backs_off(pod))?
}

/// The same for any pod that has containers by those names.
pub fn backs_off(pod: &Value) -> Option<String> {
    const LASTING: [&str; 7] = [
        "ImagePullBackOff",
        "ErrImageNeverPull",
        "InvalidImageName",
        "ImageInspectError",
        "CreateContainerConfigError",
        "CreateContainerError",
        "CrashLoopBackOff",
    ];
    our_statuses(pod).find_map(|status| {
        let waiting = &status["state"]["waiting"];
        let reason = waiting["reason"]
            .as_str()
            .filter(|it| LASTING.contains(it))?;
        let message = status["lastState"]["terminated"]["message"].as_str();
        let message = message.or(waiting["message"].as_str()).unwrap_or_default();
        let (container, pod) = (name(status), name(&pod["metadata"]));
        Some(format!(
            "container {container} of pod {pod} is in {reason}: {message}"
        ))
    })
}

/// Those of the containers that arming adds.
pub fn our_statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    let status = &pod["status"];
    let all = items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
    all.filter(|it| INIT_CONTAINERS.contains(&name(it)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rollout_is_done_only_when_no_old_pod_is_left_and_one_that_cannot_end_says_why() {
        let pods = |all, updated, ready| json!({"replicas": all, "updatedReplicas": updated, "availableReplicas": ready});
        let partition = json!({"updateStrategy": {"rollingUpdate": {"partition": 1}}});
        let stalled = json!({"conditions": [{"reason": "ProgressDeadlineExceeded"}]});
        let daemons = |updated| json!({"desiredNumberScheduled": 3, "updatedNumberScheduled": updated, "numberAvailable": 3});
        for (kind, spec, status, expected) in [
            ("Deployment", json!({}), pods(2, 2, 2), "Done"),
            ("Deployment", json!({}), pods(3, 2, 2), "Waiting"),
            ("Deployment", json!({}), pods(2, 2, 1), "Waiting"),
            ("Deployment", json!({"replicas": 0}), json!({}), "Done"),
            (
                "Deployment",
                json!({"replicas": 0}),
                json!({"observedGeneration": 1}),
                "Waiting",
            ),
            ("Deployment", json!({"paused": true}), pods(2, 0, 2), "Held"),
            ("Deployment", json!({}), stalled, "Failed"),
            (
                "StatefulSet",
                json!({"updateStrategy": {"type": "OnDelete"}}),
                pods(2, 0, 2),
                "Held",
            ),
            ("StatefulSet", partition.clone(), pods(2, 0, 2), "Waiting"),
            ("StatefulSet", partition, pods(2, 1, 2), "Held"),
            ("DaemonSet", json!({}), daemons(2), "Waiting"),
            ("DaemonSet", json!({}), daemons(3), "Done"),
        ] {
            let mut workload = json!({"kind": kind, "metadata": {"generation": 2}, "spec": {"replicas": 2}, "status": {"observedGeneration": 2}});
            json_patch::merge(&mut workload, &json!({"spec": spec, "status": status}));
            let found = format!("{:?}", progress(&workload));
            assert!(found.starts_with(expected), "{found}: {workload}");
        }
    }

    #[test]
    fn only_a_lasting_failure_of_our_own_containers_counts() {
        let plain = json!({"spec": {"containers": [{"name": "", "command": ["serve"]}]}});
        let mut pod = arming::arm(&plain, &arming::Arming::default()).unwrap();
        for (container, reason, counts) in [
            ("gpuprof-tool", "ImagePullBackOff", true),
            ("gpuprof-runner", "CrashLoopBackOff", true),
            ("gpuprof-runner", "ImageInspectError", true),
            ("gpuprof-tool", "ErrImagePull", false),
            ("fetch", "ImagePullBackOff", false),
        ] {
            let status = json!({"name": container, "state": {"waiting": {"reason": reason}}});
            pod["status"] = json!({"initContainerStatuses": [status]});
            assert_eq!(stuck(&pod).is_some(), counts, "{container} {reason}");
        }
    }
}
