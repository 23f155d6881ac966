//! `startAsRoot`: Kubernetes gives only root an effective capability.
//!
//! An init container runs as the program would have, and notes who that is. So the user, its groups and its
//! HOME are the container runtime's own answer. The runner starts as root and becomes that user.

use gpuprof_diagnosis::Finding;
use serde_json::{Value, json};

use super::draft::{MOUNT, PodDraft, RUNNER, user_of};
use crate::session::json::{list, object};

/// The profiled container's command must already start the runner.
pub fn start_as_root(pod: &mut PodDraft, capability: &str) -> Result<(), Finding> {
    let container = pod.main().clone();
    if user_of(&container, &pod.spec) == Some(0) {
        return Ok(());
    }

    // HOME may be set in its variables, and in terms of the others.
    let note_user = pod.in_place_of(&container, "gpuprof-user", &["note-user"]);
    pod.init.insert(0, note_user);

    let container = pod.main();
    let security = object(container, &["securityContext"])?;
    security.insert("runAsUser".into(), json!(0));
    security.insert("runAsNonRoot".into(), json!(false));
    list(container, &["securityContext", "capabilities", "add"])?
        .extend(["SETUID", "SETGID"].map(Value::from));
    let prefix = [RUNNER, "--dir", MOUNT, "become-user", capability, "--"];
    list(container, &["command"])?.splice(..0, prefix.map(Value::from));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::tests::{draft, session};

    fn pod(user: u32) -> PodDraft {
        let env = json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, {"name": "HOME"}]);
        let main = json!({"name": "main", "image": "app", "command": ["run"]});
        let spec = json!({"securityContext": {"runAsUser": user}, "containers": [main]});
        let mut pod = draft(&session(spec, Value::Null)).unwrap();
        (pod.main()["env"], pod.install_args) = (env, vec![json!("--file")]);
        pod
    }

    #[test]
    fn the_user_is_noted_with_the_programs_image_user_and_home_but_no_gpu() {
        let mut pod = pod(1000);
        start_as_root(&mut pod, "PERFMON").unwrap();
        let spec = pod.into_pod().unwrap()["spec"].take();
        let init = &spec["initContainers"][1];
        assert_eq!(init["image"], "app");
        assert!(init["args"].is_null() && init["securityContext"]["runAsUser"].is_null());
        assert_eq!(
            init["env"],
            json!([{"name": "HOME"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}])
        );
        assert_eq!(spec["containers"][0]["securityContext"]["runAsUser"], 0);
    }

    #[test]
    fn a_pod_that_is_root_already_gets_nothing_more() {
        let mut root = pod(0);
        start_as_root(&mut root, "PERFMON").unwrap();
        assert_eq!(root.into_pod(), pod(0).into_pod());
    }
}
