//! `startAsRoot`: Kubernetes gives only root an effective capability. No I/O.
//!
//! An init container runs as the program would have, and notes who that is. So the user, its groups and its
//! HOME are the container runtime's own answer. The runner starts as root and becomes that user.

use gpuprof_diagnosis::Finding;
use serde_json::{Value, json};

use super::pod::{MOUNT, RUNNER, in_programs_image, list, object};

/// `spec` is a finished pod's: its first init container installs the runner, which `main` starts.
pub fn start_as_root(spec: &mut Value, main: usize, capability: &str) -> Result<(), Finding> {
    let container = spec["containers"][main].clone();
    let user = [&container, &*spec]
        .into_iter()
        .find_map(|owner| owner["securityContext"]["runAsUser"].as_u64());
    if user == Some(0) {
        return Ok(());
    }

    let mut witness = in_programs_image(spec, main, "gpuprof-user", "note-user");
    witness["envFrom"] = container["envFrom"].clone();
    for field in ["runAsUser", "runAsGroup", "runAsNonRoot"] {
        witness["securityContext"][field] = container["securityContext"][field].clone();
    }
    // HOME may be set there, and in terms of the other variables.
    let env = container["env"].as_array().into_iter().flatten();
    let env = env.filter(|variable| variable["name"] != "NVIDIA_VISIBLE_DEVICES");
    list(&mut witness, &["env"])?.splice(..0, env.cloned());
    list(spec, &["initContainers"])?.insert(1, witness);

    let container = &mut spec["containers"][main];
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

    fn pod(user: Value) -> Value {
        let void = json!({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"});
        let all = json!({"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"});
        json!({
            "securityContext": {"runAsUser": user},
            "initContainers": [{"args": ["--file"], "env": [void], "securityContext": {"runAsUser": 65532}}],
            "containers": [{"image": "app", "command": ["run"], "env": [all, {"name": "HOME"}]}],
        })
    }

    #[test]
    fn the_witness_has_the_programs_image_user_and_home_but_no_gpu() {
        let mut spec = pod(json!(1000));
        start_as_root(&mut spec, 0, "PERFMON").unwrap();
        let witness = &spec["initContainers"][1];
        assert_eq!(witness["image"], "app");
        assert!(witness["args"].is_null() && witness["securityContext"]["runAsUser"].is_null());
        assert_eq!(
            witness["env"],
            json!([{"name": "HOME"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}])
        );
        assert_eq!(spec["containers"][0]["securityContext"]["runAsUser"], 0);
    }

    #[test]
    fn a_pod_that_is_root_already_gets_nothing_more() {
        let mut spec = pod(json!(0));
        start_as_root(&mut spec, 0, "PERFMON").unwrap();
        assert_eq!(spec, pod(json!(0)));
    }
}
