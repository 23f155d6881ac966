//! Turns a deployed workload into a pod template that is safe to run beside it. Only [`source`] does I/O.

pub mod blame;
mod downward;
mod draft;
pub mod guards;
mod isolation;
pub mod labels;
mod merge;
mod overrides;
mod queue;
pub mod ranks;
mod registry;
pub mod remote;
pub mod source;
#[cfg(test)]
mod tests;
mod volumes;

use gpuprof_crds::{Copied, CopyOf, ProfilingSessionSpec, WorkloadKind, default_container};
use gpuprof_diagnosis::Finding;
use gpuprof_session::arming;
use itertools::Itertools;
use serde_json::{Value, json};

use super::json::{
    PROBES_AND_HOOKS, containers_mut, fields, invalid, items, items_mut, name, program_of, push,
    put, put_first, take, take_items,
};
use draft::{Draft, Original, dropped, overrides_of};

const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// Prefixes of the annotations that describe one running pod, or have it scraped or gang-scheduled.
const OWN_ANNOTATIONS: [&str; 15] = [
    "alpha.jobset.sigs.k8s.io/exclusive-topology",
    "cni.projectcalico.org/",
    "gpuprof.dev/",
    "k8s.ovn.org/",
    "k8s.v1.cni.cncf.io/network-status",
    "k8s.v1.cni.cncf.io/networks-status",
    "kubectl.kubernetes.io/last-applied-configuration",
    "kubernetes.io/config.",
    "kueue.x-k8s.io/pod-group-",
    "kueue.x-k8s.io/role-hash",
    "kueue.x-k8s.io/workload",
    "leaderworkerset.sigs.k8s.io/",
    "pod-group-name",
    "prometheus.io/scrape",
    "scheduling.k8s.io/group-name",
];

const DROPPED_FIELDS: [&str; 13] = [
    // The original's place and addresses.
    "nodeName",
    "hostNetwork",
    "hostname",
    "subdomain",
    // A copy must not preempt anything.
    "priorityClassName",
    // Admission works these out again.
    "priority",
    "preemptionPolicy",
    "overhead",
    // These are about replicas, or about serving.
    "topologySpreadConstraints",
    "readinessGates",
    "terminationGracePeriodSeconds",
    // The session has its own limits.
    "activeDeadlineSeconds",
    "ephemeralContainers",
];

/// The copy's template, and its record for the status.
fn make(
    spec: &ProfilingSessionSpec,
    of: &CopyOf,
    original: &Original,
) -> Result<(Value, Copied), Finding> {
    let mut source = of.kind.template(&original.object).clone();
    let was_armed = arming::disarm(&mut source).is_some();
    let source = &source;
    let field = |name: &str| {
        let map = source["metadata"][name].as_object();
        map.cloned().unwrap_or_default()
    };
    let mut draft = Draft {
        template: json!({
            "metadata": {"labels": field("labels"), "annotations": field("annotations")},
            "spec": source["spec"],
        }),
        changes: Vec::from_iter(was_armed.then(|| "disarmed it".into())),
    };
    let container = (spec.container.clone()).unwrap_or_else(|| default_container(source));

    match of.kind {
        WorkloadKind::StatefulSet => draft.become_first_replica(&original.object),
        WorkloadKind::Job if original.object["spec"]["completionMode"] == "Indexed" => {
            draft.become_first_index();
        }
        _ => {}
    }
    let live = draft.template.clone();
    draft.drop_own_annotations();
    draft.detach();
    draft.drop_probes_and_ports(&container);
    draft.leave_shared_devices();
    draft.prefer_claims_node(&source["metadata"]["labels"]);
    volumes::leave_hosts_ipc(&mut draft, &container);
    labels::prepare(&mut draft, &original.object);

    // The steps that follow judge the pod as it will run, and leave alone what the overrides ask for.
    let overrides = overrides_of(of);
    if !overrides.is_null() {
        let changes = overrides::check(overrides, spec, &container)
            .and_then(|()| merge::apply(&mut draft.template, overrides))
            .map_err(|why| invalid(format!("In copyOf.overrides, {why}.")))?;
        draft.changes.extend(changes);
    }
    let containers = || items(&draft.template["spec"]["containers"]);
    let Some(profiled) = containers().find(|it| name(it) == container) else {
        return Err(invalid(format!(
            "The copy of {} {} has no container {container}. It has: {}.",
            of.kind,
            of.name,
            containers().map(name).join(", ")
        )));
    };
    let program = program_of(profiled);

    let gpus = spec.gpu.as_ref().and_then(|gpu| gpu.count);
    ranks::separate(&mut draft, of, original, &container, gpus)?;
    queue::check(of, original, &live, &container)?;
    registry::check(&draft.template["spec"], &live["spec"])?;
    remote::check(of, &draft.template["spec"], &live["spec"])?;
    let read_only = volumes::protect(&mut draft, of, &live)?;
    let readable = draft.template["metadata"].clone();
    labels::choose(&mut draft, of, original, &live)?;
    downward::keep_values(&mut draft, &readable, &live["metadata"]);

    let copied = Copied {
        program,
        container,
        changes: draft.changes,
        read_only,
    };
    Ok((draft.template, copied))
}

impl Draft {
    fn drop_own_annotations(&mut self) {
        let annotations = &mut self.template["metadata"]["annotations"];
        let is_own = |key: &str| OWN_ANNOTATIONS.iter().any(|start| key.starts_with(start));
        (self.changes).extend(dropped("annotations", &take(annotations, is_own)));

        // Kubeflow's webhook has already changed this pod. Run again, it would find its mounts changed and refuse it.
        const POD_DEFAULT: &str = "poddefault.admission.kubeflow.org";
        if fields(annotations).any(|(key, _)| key.starts_with(POD_DEFAULT)) {
            annotations[format!("{POD_DEFAULT}/exclude")] = json!("true");
            self.changes
                .push("kept its PodDefaults from being applied twice".into());
        }
    }

    fn detach(&mut self) {
        let spec = &mut self.template["spec"];
        let mut gone = take(spec, |field| DROPPED_FIELDS.contains(&field));
        if let Some(affinity) = spec.get_mut("affinity") {
            gone.extend(take(affinity, |field| field == "podAntiAffinity"));
        }
        self.changes.extend(dropped("from the pod", &gone));
        if spec["restartPolicy"] != "Never" {
            spec["restartPolicy"] = json!("Never");
            self.changes.push("set restartPolicy to Never".into());
        }
    }

    /// A sidecar's probe may test the server, and its hook may enrol the pod with a load balancer.
    fn drop_probes_and_ports(&mut self, profiled: &str) {
        for list in ["initContainers", "containers"] {
            for container in items_mut(&mut self.template["spec"], list) {
                // A native sidecar's startup probe is what makes the program wait for it.
                let unwanted = |field: &str| {
                    PROBES_AND_HOOKS.contains(&field)
                        && (list, field) != ("initContainers", "startupProbe")
                };
                let mut gone = if name(container) == profiled {
                    // `pod::build` drops these, once `load` has learnt from them what to wait for.
                    take(&mut container.clone(), unwanted)
                } else {
                    take(container, unwanted)
                };
                // So that the cause can quote a container that fails.
                container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
                for port in items_mut(container, "ports") {
                    if let Some(number) = port.get("hostPort").cloned() {
                        take(port, |field| field == "hostPort" || field == "hostIP");
                        gone.push(format!("hostPort {number}"));
                    }
                }
                let what = format!("from container {}", name(container));
                self.changes.extend(dropped(&what, &gone));
            }
        }
    }

    /// As the StatefulSet's controller would: a claim takes the place of a volume of its name.
    fn become_first_replica(&mut self, set: &Value) {
        let ordinal = set["spec"]["ordinals"]["start"].as_u64().unwrap_or(0);
        let labels = &mut self.template["metadata"]["labels"];
        labels["apps.kubernetes.io/pod-index"] = json!(ordinal.to_string());
        labels["statefulset.kubernetes.io/pod-name"] =
            json!(format!("{}-{ordinal}", name(&set["metadata"])));
        for template in items(&set["spec"]["volumeClaimTemplates"]) {
            let volume = name(&template["metadata"]);
            let claim = format!("{volume}-{}-{ordinal}", name(&set["metadata"]));
            put(
                &mut self.template["spec"]["volumes"],
                json!({"name": volume, "persistentVolumeClaim": {"claimName": claim}}),
            );
            self.changes
                .push(format!("added volume {volume}, from the claim {claim}"));
        }
    }

    /// As the Job's controller would.
    fn become_first_index(&mut self) {
        const INDEX: &str = "JOB_COMPLETION_INDEX";
        for map in ["labels", "annotations"] {
            self.template["metadata"][map][COMPLETION_INDEX] = json!("0");
        }
        for container in containers_mut(&mut self.template["spec"]) {
            // First, since other variables may be given in terms of it.
            put_first(&mut container["env"], json!({"name": INDEX, "value": "0"}));
        }
        self.changes.push(format!("set {INDEX} to 0"));
    }

    /// A ReadWriteOnce volume can be shared only on the node that has it.
    fn prefer_claims_node(&mut self, labels: &Value) {
        let spec = &mut self.template["spec"];
        let has_claim = items(&spec["volumes"]).any(|it| it["persistentVolumeClaim"].is_object());
        if !has_claim || fields(labels).next().is_none() {
            return;
        }
        let term = json!({"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"});
        let terms =
            &mut spec["affinity"]["podAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
        push(terms, json!({"weight": 100, "podAffinityTerm": term}));
        self.changes
            .push("added a preference for the original's node, which has its claims".into());
    }

    /// A ResourceClaim that is named outright stands for the original's very GPU.
    fn leave_shared_devices(&mut self) {
        let spec = &mut self.template["spec"];
        let shared = take_items(spec, "/resourceClaims", |it| {
            it["resourceClaimName"].is_string()
        });
        let is_shared = |claim: &Value| shared.iter().any(|it| it == name(claim));
        for container in containers_mut(spec) {
            take_items(container, "/resources/claims", is_shared);
        }
        (self.changes).extend(dropped("resourceClaims that the original shares", &shared));
    }
}
