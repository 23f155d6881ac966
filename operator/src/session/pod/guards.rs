//! What a copy's pod has so that it does no harm. Its checks come before any container of the original's.

use gpuprof_crds::CopyOf;
use gpuprof_diagnosis::Finding;
use serde_json::{Value, json};

use super::draft::{PodDraft, RUNNER};
use crate::session::copy::guards::{CHECK_CONTAINER, CHECK_FOLDER, mounts_to_check};
use crate::session::copy::labels::is_gated;
use crate::session::copy::remote;
use crate::session::json::{containers, items, list, name, named};

/// The start of the names of the init containers that look for remote data.
pub const REMOTE_CONTAINERS: &str = "gpuprof-remote-";

pub fn add(pod: &mut PodDraft, of: &CopyOf) -> Result<(), Finding> {
    if is_gated(&pod.spec) {
        // Some routers go by the containers' readiness, and not the pod's. This probe is never due.
        pod.main()["readinessProbe"] =
            json!({"exec": {"command": [RUNNER]}, "initialDelaySeconds": 365 * 86_400});
    }
    let mut checks = remote_checks(pod, of)?;
    let mounts = mounts_to_check(&pod.spec);
    if !mounts.is_empty() {
        let mut check = pod.init_container(CHECK_CONTAINER, &["check-read-only", CHECK_FOLDER]);
        list(&mut check, &["volumeMounts"])?.extend(mounts);
        checks.push(check);
    }
    pod.init.splice(..0, checks);
    Ok(())
}

/// One for each container that the runner is not in, such as a migration or a sidecar that uploads.
fn remote_checks(pod: &mut PodDraft, of: &CopyOf) -> Result<Vec<Value>, Finding> {
    let profiled = name(pod.main()).to_owned();
    let others = containers(&pod.spec).filter(|it| name(it) != profiled);
    let guarded = others.filter_map(|it| Some((it, remote::guard(of, name(it))?)));
    let check = |(index, (container, guard))| {
        let (title, guard) = (format!("{REMOTE_CONTAINERS}{index}"), json!(guard));
        let mut check = pod.in_place_of(container, &title, &["check-remote", &guard.to_string()]);
        let mounts = items(&container["volumeMounts"]);
        let mounts = mounts.filter(|it| holds_settings(named(&pod.spec["volumes"], name(it))));
        list(&mut check, &["volumeMounts"])?.extend(mounts.cloned());
        Ok(check)
    };
    guarded.enumerate().map(check).collect()
}

/// Another volume may need an earlier container to fill or serve it.
fn holds_settings(volume: &Value) -> bool {
    let is_kind = |kind: &&str| volume[kind].is_object();
    ["secret", "configMap", "projected"].iter().any(is_kind)
        || volume["csi"]["driver"] == "secrets-store.csi.k8s.io"
}
