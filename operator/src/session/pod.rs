//! Turns a session's template into its pod. No I/O.

pub mod draft;
mod files;
pub mod guards;
mod load;
mod privilege;
pub mod shell;
mod storage;
pub mod template;
pub mod tool;

use gpuprof_crds::options::swallows_arguments;
use gpuprof_crds::{
    ARCH_LABEL, ENABLED, PROFILING_LABEL, ProfilingSession, ProfilingSessionSpec, READINESS_LABEL,
    SESSION_LABEL, SessionPod, is_gpu_resource,
};
use gpuprof_diagnosis::{Finding, State};
use gpuprof_session::plan::Plan;
use gpuprof_session::profiler::{Needs, Profiler};
use gpuprof_session::wire::VOLUME;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::copy::labels::UNMANAGED;
use super::copy::ranks::unseen_addresses;
use super::copy::remote;
use super::json::{
    PROBES_AND_HOOKS, fields, invalid, list, name, object, session_annotations, take, take_items,
    words,
};
use crate::config::Config;
use draft::{GPU_RESOURCE, MOUNT, PodDraft, RUNNER};
use template::Template;

/// `pin` keeps a pod that is made again on the node that it was fitted to.
pub fn build(
    session: &ProfilingSession,
    template: &Template,
    wanted: &SessionPod,
    pin: Option<&str>,
    config: &Config,
) -> Result<PodDraft, Finding> {
    let (spec, mut pod) = (&session.spec, PodDraft::new(template, config)?);
    let mut plan = plan(spec, pod.main());
    let needs = plan.profiler.needs(&plan.capture);
    check(spec, template, &needs)?;
    check_appending(&plan, pod.main())?;

    describe(&mut pod, session, template)?;
    pod.spec["restartPolicy"] = json!("Never");
    list(&mut pod.spec, &["volumes"])?.push(json!({"name": VOLUME, "emptyDir": {}}));
    list(&mut pod.spec, &["imagePullSecrets"])?
        .extend(config.pull_secret.iter().map(|name| json!({"name": name})));
    match tool::mount(&mut pod, &needs, wanted, config)? {
        Some(path) => plan.tool_path = Some(path),
        None => tool::copy(&mut pod, &needs, spec, wanted, config),
    }
    require_enabled_node(&mut pod, pin)?;
    if let Some(ours) = &config.architecture {
        require_architecture(&mut pod, ours)?;
    }
    // A copy keeps the runtime under which its original works.
    if let Some(class) = &config.runtime_class
        && spec.copy_of.is_none()
        && pod.spec["runtimeClassName"].is_null()
    {
        pod.spec["runtimeClassName"] = json!(class);
    }
    wrap(pod.main(), &plan, wanted)?;
    ask_for_gpus(pod.main(), spec.gpu.as_ref().and_then(|gpu| gpu.count))?;
    if let Some(of) = &spec.copy_of {
        guards::add(&mut pod, of)?;
    }
    if needs.shell_and_tmp {
        shell::provide_tmp(pod.main())?;
        shell::provide_shell(&mut pod, wanted.stand_in_shell)?;
    }
    if let (Some(true), Some(capability)) = (spec.start_as_root, wanted.access.capability()) {
        privilege::start_as_root(&mut pod, capability)?;
    }
    pod.install_args = files::mount(pod.main(), &spec.files)?;
    Ok(pod)
}

/// `container` is the profiled one, with its probes still in place.
fn plan(spec: &ProfilingSessionSpec, container: &Value) -> Plan {
    Plan {
        profiler: Profiler::chosen(spec.ncu.as_ref(), spec.nsys.as_ref(), spec.manual.is_some()),
        capture: spec.effective_capture(),
        tool_path: (spec.tool.as_ref()).and_then(|tool| Some(tool.path.as_ref()?.into())),
        load: spec.load.as_ref().map(|it| load::plan(it, container)),
        append_args: spec.append_args.clone(),
        own_addresses: (spec.copy_of.as_ref()).map_or(Vec::new(), |_| unseen_addresses(container)),
        remote_guard: (spec.copy_of.as_ref()).and_then(|of| remote::guard(of, name(container))),
    }
}

/// What the CRD's schema cannot check.
fn check(spec: &ProfilingSessionSpec, template: &Template, needs: &Needs) -> Result<(), Finding> {
    let mut keys = fields(template.json).map(|(key, _)| key);
    let why = if let Some(key) = keys.find(|key| !["metadata", "spec"].contains(&key.as_str())) {
        format!("spec.template has metadata and spec, but no field {key}.")
    } else if let Some(error) = &needs.invalid {
        error.to_string()
    } else if needs.least_seconds >= spec.timeout_seconds {
        format!(
            "timeoutSeconds ({}) must be more than {tool}.delaySeconds and {tool}.durationSeconds together ({}).",
            spec.timeout_seconds,
            needs.least_seconds,
            tool = needs.tool
        )
    } else {
        return Ok(());
    };
    Err(invalid(why))
}

/// The runner checks again, with the image's entrypoint and its scripts.
fn check_appending(plan: &Plan, container: &Value) -> Result<(), Finding> {
    match swallows_arguments(&Vec::from_iter(words(container)), |_| None) {
        Some(cause) if !plan.append_args.is_empty() => Err(cause),
        _ => Ok(()),
    }
}

/// Sets the pod's name, owner, labels and annotations.
fn describe(
    pod: &mut PodDraft,
    session: &ProfilingSession,
    template: &Template,
) -> Result<(), Finding> {
    let stem: String = session.name_any().chars().take(50).collect();
    let stem = stem.trim_end_matches(['.', '-']);
    let (prefix, owner) = match template.json["metadata"]["annotations"][UNMANAGED].is_string() {
        // A StatefulSet adopts a pod that has no controller, if it is named as its replicas are.
        true => (format!("{stem}-copy-"), session.owner_ref(&())),
        false => (format!("{stem}-"), session.controller_owner_ref(&())),
    };
    let container = name(pod.main()).to_owned();
    let metadata = &mut pod.metadata;
    (metadata["generateName"], metadata["ownerReferences"]) = (json!(prefix), json!([owner]));
    object(metadata, &["labels"])?.insert(SESSION_LABEL.into(), json!(session.uid()));
    let ours = session_annotations(&container).map(|(key, it)| (key.into(), it.into()));
    object(metadata, &["annotations"])?.extend(ours);
    Ok(())
}

fn require_enabled_node(pod: &mut PodDraft, pin: Option<&str>) -> Result<(), Finding> {
    let spec = &mut pod.spec;
    pod.selector.insert(PROFILING_LABEL.into(), ENABLED.into());
    object(spec, &["nodeSelector"])?.insert(PROFILING_LABEL.into(), json!(ENABLED));
    list(spec, &["tolerations"])?
        .push(json!({"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}));
    // Only a preference: an autoscaler's new node has no such label yet.
    let not_blocked =
        json!({"key": READINESS_LABEL, "operator": "NotIn", "values": [State::Blocked]});
    let preferred = "preferredDuringSchedulingIgnoredDuringExecution";
    list(spec, &["affinity", "nodeAffinity", preferred])?
        .push(json!({"weight": 100, "preference": {"matchExpressions": [not_blocked]}}));

    // nodeName would bypass the scheduler, and the pod would fail instead of waiting for a GPU.
    let named = object(spec, &[])?.remove("nodeName");
    if let Some(node) = pin.map(Value::from).or(named) {
        pod.pin = node.as_str().map(str::to_owned);
        let rule = json!({"key": "metadata.name", "operator": "In", "values": [node]});
        pod.require("matchFields", &[rule])?;
    }
    Ok(())
}

fn require_architecture(pod: &mut PodDraft, ours: &str) -> Result<(), Finding> {
    let asked = pod.selector.insert(ARCH_LABEL.into(), ours.into());
    if let Some(other) = asked.filter(|it| it != ours) {
        let why =
            format!("The pod asks for an {other} node, and gpuprof's image runs only on {ours}.");
        return Err(invalid(why).with_fix(format!(
            "Profile on an {ours} node, or ask an admin to install an image for both (the chart's image.architecture)."
        )));
    }
    object(&mut pod.spec, &["nodeSelector"])?.insert(ARCH_LABEL.into(), json!(ours));
    Ok(())
}

/// Puts the runner in the program's place.
fn wrap(container: &mut Value, plan: &Plan, wanted: &SessionPod) -> Result<(), Finding> {
    // The kubelet expands $(NAME) in a command, and a regex may hold that.
    let plan = json!(plan).to_string().replace('$', "$$");
    let runner = [RUNNER, "--dir", MOUNT, "run", "--plan", &plan, "--"];
    list(container, &["command"])?.splice(..0, runner.map(Value::from));
    list(container, &["volumeMounts"])?.push(json!({"name": VOLUME, "mountPath": MOUNT}));
    if let Some(capability) = wanted.access.capability() {
        list(container, &["securityContext", "capabilities", "add"])?.push(json!(capability));
    }
    // Probes and hooks expect the program, and would kill the runner while it waits for the agent.
    take(container, |it| {
        PROBES_AND_HOOKS.contains(&it) || it == "restartPolicy"
    });
    container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    Ok(())
}

/// By default the container keeps what it asks for, or gets one GPU.
fn ask_for_gpus(container: &mut Value, count: Option<u32>) -> Result<(), Finding> {
    // It would override the device plugin's, and reach GPUs that the pod was not given.
    take_items(container, "/env", |it| name(it) == "NVIDIA_VISIBLE_DEVICES");
    let has_claims = container["resources"]["claims"][0].is_object();
    let limits = object(container, &["resources", "limits"])?;
    let (resource, count) = match (limits.keys().find(|it| is_gpu_resource(it)), count) {
        (Some(asked), Some(count)) => (asked.clone(), count),
        (None, _) if !has_claims => (GPU_RESOURCE.to_owned(), count.unwrap_or(1)),
        _ => return Ok(()),
    };
    limits.insert(resource.clone(), json!(count.to_string()));
    object(container, &["resources", "requests"])?.remove(&resource);
    Ok(())
}

#[cfg(test)]
mod tests;
