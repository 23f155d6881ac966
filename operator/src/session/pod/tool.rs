//! Brings the profiler into the pod: as an image volume, or by init containers that copy it.

use std::path::{Path, PathBuf};

use gpuprof_crds::{ProfilingSessionSpec, SessionPod};
use gpuprof_diagnosis::Finding;
use gpuprof_session::profiler::Needs;
use serde_json::{Value, json};

use super::draft::PodDraft;
use super::storage;
use crate::config::Config;
use crate::session::json::list;

pub const TOOL_CONTAINER: &str = "gpuprof-tool";
pub const OWN_TOOL_CONTAINER: &str = "gpuprof-own-tool";
pub const TOOL_VOLUME: &str = "gpuprof-tool";
const TOOL_MOUNT: &str = "/.gpuprof-tool";

/// Mounts the tool's image if the pod is to, and returns where the profiler then is.
pub fn mount(
    pod: &mut PodDraft,
    needs: &Needs,
    wanted: &SessionPod,
    config: &Config,
) -> Result<Option<PathBuf>, Finding> {
    // containerd mounts no image into a user namespace.
    let may_mount = wanted.tool_mounted && pod.spec["hostUsers"] != false;
    let image = wanted.tool_image.as_deref().filter(|_| may_mount);
    let Some(path) = image.and_then(|it| config.catalogue.path_in(needs.tool, it)) else {
        return Ok(None);
    };
    list(&mut pod.spec, &["volumes"])?
        .push(json!({"name": TOOL_VOLUME, "image": {"reference": image}}));
    list(pod.main(), &["volumeMounts"])?
        .push(json!({"name": TOOL_VOLUME, "mountPath": TOOL_MOUNT, "readOnly": true}));
    Ok(Some(
        Path::new(TOOL_MOUNT).join(path.trim_start_matches('/')),
    ))
}

/// The kubelet pulls an image only when its container is due. So a check that finds the same release in the
/// program's image ends the first pod before that pull, and the next pod, with no tool image, copies it from there.
pub fn copy(
    pod: &mut PodDraft,
    needs: &Needs,
    spec: &ProfilingSessionSpec,
    wanted: &SessionPod,
    config: &Config,
) {
    let (tool, asked) = (needs.tool, spec.tool.clone().unwrap_or_default());
    let mut stager = match &wanted.tool_image {
        Some(image) => {
            let may_choose = config.prefer_own_tool && asked.version.or(asked.image).is_none();
            let release = config.catalogue.version_in(tool, image);
            if let Some(release) = release.filter(|_| may_choose) {
                let verb = ["check-own", tool, release];
                let check = pod.in_programs_image(OWN_TOOL_CONTAINER, &verb);
                pod.init.push(check);
            }
            let mut stager = pod.init_container(TOOL_CONTAINER, &["stage", tool]);
            (stager["image"], stager["imagePullPolicy"]) = (json!(image), Value::Null);
            stager
        }
        None if asked.path.is_some() => return,
        None => pod.in_programs_image(TOOL_CONTAINER, &["stage", tool]),
    };
    if config.request_storage {
        storage::request(&mut stager, needs.copy_mib, &pod.metadata, &pod.spec);
    }
    pod.init.push(stager);
}

#[cfg(test)]
mod tests {
    use gpuprof_session::profiler::Profiler;
    use serde_json::from_value;

    use super::*;
    use crate::session::pod::template::Template;
    use crate::session::tests::{config, first_pod, session};

    #[test]
    fn a_mounted_profiler_is_run_in_place_and_not_copied() {
        let wanted = SessionPod {
            tool_mounted: true,
            ..first_pod()
        };
        let pod = |host_users: bool| {
            let pod = json!({"hostUsers": host_users, "containers": [{"name": "main"}]});
            let session = session(pod, Value::Null);
            let template = Template::of(&session.spec, None);
            let pod = crate::session::pod::build(&session, &template, &wanted, None, &config());
            pod.unwrap().into_pod().unwrap()["spec"].take()
        };
        let (mounted, copied) = (pod(true), pod(false));
        assert_eq!(mounted["volumes"][1]["image"]["reference"], "new");
        let main = &mounted["containers"][0];
        assert_eq!(main["volumeMounts"][0]["mountPath"], TOOL_MOUNT);
        assert!(
            main["command"]
                .to_string()
                .contains("/.gpuprof-tool/opt/ncu")
        );
        assert!(mounted["initContainers"][1].is_null() && copied["volumes"][1].is_null());
        assert_eq!(copied["initContainers"][1]["name"], TOOL_CONTAINER);
    }

    #[test]
    fn the_programs_image_is_asked_first_unless_the_session_or_the_chart_has_chosen() {
        let init = |prefer_own_tool, tool: Value, image: Option<&str>| {
            let pod = json!({"containers": [{"name": "main", "image": "app"}]});
            let mut spec = session(pod, Value::Null).spec;
            spec.tool = from_value(tool).unwrap();
            let config = Config {
                prefer_own_tool,
                ..config()
            };
            let wanted = SessionPod {
                tool_image: image.map(Into::into),
                ..first_pod()
            };
            let mut pod = PodDraft::new(&Template::of(&spec, None), &config).unwrap();
            let needs = Profiler::default().needs(&Default::default());
            copy(&mut pod, &needs, &spec, &wanted, &config);
            let brief = |it: &Value| json!([it["image"], it["command"].as_array().unwrap()[3..]]);
            Vec::from_iter(pod.init.iter().map(brief))
        };
        let stage = |image: &str| json!([image, ["stage", "ncu"]]);
        let check = json!(["app", ["check-own", "ncu", "2024.3.2"]]);
        assert_eq!(init(true, Value::Null, Some("old")), [check, stage("old")]);
        assert_eq!(init(true, Value::Null, None), [stage("app")]);
        assert_eq!(init(false, Value::Null, Some("old")), [stage("old")]);
        let named = json!({"image": "old"});
        assert_eq!(init(true, named, Some("old")), [stage("old")]);
        assert!(init(true, json!({"path": "/ncu"}), None).is_empty());
    }
}
