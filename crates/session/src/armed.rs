//! What arming adds to a pod template, and how to tell an armed pod.
//!
//! One container of a pod is armed. Its command is the only mark, so no label can disagree with it. A template
//! outlives the release that armed it: later runners must take these words, and later agents this volume.

use serde_json::{Map, Value, json};

use crate::wire::VOLUME;

/// Where the pod's containers have its volume, and the runner in it.
pub const MOUNT: &str = "/.gpuprof";
pub const RUNNER: &str = "/.gpuprof/runner";
/// The init containers. The first copies the runner into the volume, and the second nsys.
pub const INIT_CONTAINERS: [&str; 2] = ["gpuprof-runner", "gpuprof-tool"];

const STAND_BY: [&str; 5] = [RUNNER, "--dir", MOUNT, "standby", "--"];
const UNPRIVILEGED_UID: u64 = 65532;

/// The words that go before the container's own `command`, which it must have. Its `args` stay.
pub fn command_prefix() -> Vec<String> {
    STAND_BY.map(Into::into).into()
}

/// The container's own command, if this one is armed.
pub fn own_command<T: AsRef<str>>(command: &[T]) -> Option<&[T]> {
    let (prefix, own) = command.split_at_checked(STAND_BY.len())?;
    prefix.iter().map(AsRef::as_ref).eq(STAND_BY).then_some(own)
}

pub fn volume() -> Value {
    json!({"name": VOLUME, "emptyDir": {}})
}

/// What the armed container mounts besides its own. nsys writes to `/tmp` whatever `TMPDIR` says.
pub fn mounts(container: &Value) -> Vec<Value> {
    let mut own = container["volumeMounts"].as_array().into_iter().flatten();
    let has_tmp = own.any(|it| matches!(it["mountPath"].as_str(), Some("/tmp" | "/tmp/")));
    let mut mounts = vec![json!({"name": VOLUME, "mountPath": MOUNT})];
    if container["securityContext"]["readOnlyRootFilesystem"] == true && !has_tmp {
        mounts.push(json!({"name": VOLUME, "mountPath": "/tmp", "subPath": "root-tmp"}));
    }
    mounts
}

/// The init containers for this `container` of a pod's `spec`, from gpuprof's image and one that has nsys.
///
/// They pass the `restricted` Pod Security level, and leave the pod's quota and QoS class as they are. A node that
/// has the images needs no registry. The second succeeds even if its image has no nsys.
pub fn init_containers(
    spec: &Value,
    container: &Value,
    image: &str,
    tool: &str,
    openshift: bool,
) -> [Value; 2] {
    let amounts = |kind: &str| -> Map<String, Value> {
        let amount = |it: &str| (it.to_owned(), container["resources"][kind][it].clone());
        let both = ["cpu", "memory"].map(amount).into_iter();
        both.filter(|(_, amount)| !amount.is_null()).collect()
    };
    let init = |name: &str, image: &str, runner: &str, verb: &str| {
        json!({
            "name": name,
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "command": [runner, "--dir", MOUNT, verb],
            // CUDA images ask NVIDIA's runtime for every GPU.
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            "volumeMounts": [{"name": VOLUME, "mountPath": MOUNT}],
            "resources": {"requests": amounts("requests"), "limits": amounts("limits")},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": init_security(spec, container, openshift),
        })
    };
    let [first, second] = INIT_CONTAINERS;
    let mut install = init(first, image, "/usr/local/bin/gpuprof-runner", "install");
    crate::secrets::mirror(container, &mut install);
    [install, init(second, tool, RUNNER, "stage-standby")]
}

/// The `securityContext` of an init container of ours, beside this `container` of a pod's `spec`.
///
/// OpenShift puts a whole pod under the first SCC that admits all its containers, so ours must rule none out:
/// `restricted-v2` refuses a user outside the namespace's range, and sets one, and `anyuid` refuses a seccomp profile.
pub fn init_security(spec: &Value, container: &Value, openshift: bool) -> Value {
    let user = |owner: &Value| owner["securityContext"]["runAsUser"].as_u64();
    let user = user(container).or(user(spec));
    let mut context = json!({
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
    });
    if user.is_some() || !openshift {
        context["runAsUser"] = json!(user.filter(|it| *it != 0).unwrap_or(UNPRIVILEGED_UID));
        context["runAsNonRoot"] = json!(true);
    }
    if !openshift {
        context["seccompProfile"] = json!({"type": "RuntimeDefault"});
    }
    context
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_openshift_an_init_container_names_a_user_only_if_the_pod_does() {
        for (openshift, own, expected) in [
            (false, None, Some(UNPRIVILEGED_UID)),
            (false, Some(0), Some(UNPRIVILEGED_UID)),
            (false, Some(1000), Some(1000)),
            (true, None, None),
            (true, Some(0), Some(UNPRIVILEGED_UID)),
            (true, Some(1_000_680_000), Some(1_000_680_000)),
        ] {
            let spec = json!({"securityContext": {"runAsUser": own}});
            let context = init_security(&spec, &Value::Null, openshift);
            assert_eq!(context["runAsUser"].as_u64(), expected, "{context}");
            assert_eq!(context["runAsNonRoot"] == true, expected.is_some());
            assert_eq!(context["seccompProfile"].is_null(), openshift);
        }
    }

    #[test]
    fn an_armed_command_gives_back_its_own_and_no_other_is_armed() {
        let own = ["serve", "--", "$(PORT)"].map(String::from);
        let armed = [command_prefix(), own.to_vec()].concat();
        assert_eq!(own_command(&armed), Some(&own[..]));
        assert_eq!(own_command(&own), None);
        assert_eq!(own_command(&[RUNNER, "--dir", MOUNT, "run", "--"]), None);
    }

    #[test]
    fn only_a_read_only_root_with_no_tmp_of_its_own_gets_one() {
        for (read_only, path, count) in
            [(true, "/data", 2), (true, "/tmp/", 1), (false, "/data", 1)]
        {
            let context = json!({"readOnlyRootFilesystem": read_only});
            let container =
                json!({"securityContext": context, "volumeMounts": [{"mountPath": path}]});
            assert_eq!(mounts(&container).len(), count, "{container}");
        }
    }
}
