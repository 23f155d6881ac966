//! Chooses a copy's labels. It keeps the original's, since policies and webhooks select by them, except
//! those that would make a Service or a controller treat the copy as one of the original's pods.

use std::cmp::Reverse;

use gpuprof_crds::collector::Labels;
use gpuprof_crds::{CopyOf, WorkloadKind};
use gpuprof_diagnosis::{Code, Finding};
use kube::core::{Expression, Selector, SelectorExt};
use serde_json::{Value, json};

use super::draft::{Draft, Original, controller, dropped, overrides_of};
use super::isolation::{Isolation, in_session, selector, title};
use crate::session::json::{fields, invalid, items, take, text};

/// A readiness gate that nothing sets, so that the copy never becomes ready.
const GATE: &str = "gpuprof.dev/serving";
/// An annotation of the template: the session is to own the pod without being its controller.
pub const UNMANAGED: &str = "gpuprof.dev/unmanaged";

/// Labels that put a pod in a batch queue. Kueue's are on the workload, not on its template.
const QUEUE_LABELS: [&str; 7] = [
    "kueue.x-k8s.io/queue-name",
    "kueue.x-k8s.io/priority-class",
    "kai.scheduler/queue",
    "runai/queue",
    "volcano.sh/queue-name",
    "yunikorn.apache.org/queue",
    "queue",
];

/// Labels that ask a webhook for a mesh's proxy, a cloud identity or a model.
const INJECTION_LABELS: [&str; 6] = [
    "sidecar.istio.io/inject",
    "istio.io/rev",
    "istio.io/dataplane-mode",
    "kuma.io/sidecar-injection",
    "azure.workload.identity/use",
    "serving.kserve.io/inferenceservice",
];

/// Prefixes of the labels by which a controller counts, ends or routes to any pod, whoever owns it.
const MEMBERSHIP: [&str; 17] = [
    "airflow-worker",
    "applicationId",
    "batch.kubernetes.io/controller-uid",
    "controller-revision-hash",
    "controller-uid",
    "gpuprof.dev/",
    "kubernetes_pod_operator",
    "kueue.x-k8s.io/",
    "leaderworkerset.sigs.k8s.io/",
    "pod-group.scheduling.sigs.k8s.io",
    "pod-template-hash",
    "ray.io/",
    "rollouts-pod-template-hash",
    "scheduling.x-k8s.io/pod-group",
    "serving.knative.dev/revision",
    "spark-app-selector",
    "workflows.argoproj.io/",
];

/// Prefixes of the labels that only identify a pod within its workload.
const IDENTITY: [&str; 7] = [
    "apps.kubernetes.io/",
    "batch.kubernetes.io/",
    "job-name",
    "jobset.sigs.k8s.io/",
    "statefulset.kubernetes.io/",
    "training.kubeflow.org/",
    "volcano.sh/",
];

/// The pods that a Service, a controller or a budget selects by their labels.
struct Selection {
    pods: Selector,
    /// What it would do with the copy, if that is harmful even while the copy is not ready.
    harm: Option<String>,
}

/// Whether `pods` would select a copy that is given these labels.
fn selects(pods: &Selector, labels: &Labels) -> bool {
    pods.matches(&in_session(labels))
}

pub fn is_gated(spec: &Value) -> bool {
    items(&spec["readinessGates"]).any(|gate| gate["conditionType"] == GATE)
}

/// The changes to labels that come before the overrides, so that those can undo them.
pub fn prepare(draft: &mut Draft, workload: &Value) {
    draft.template["spec"]["readinessGates"] = json!([{"conditionType": GATE}]);
    (draft.changes).push("added a readiness gate that never opens".into());
    let labels = &mut draft.template["metadata"]["labels"];
    for key in QUEUE_LABELS {
        if labels.get(key).is_none()
            && let Some(queue) = workload["metadata"]["labels"].get(key)
        {
            labels[key] = queue.clone();
            (draft.changes).push(format!("added the workload's label {key}"));
        }
    }
}

/// `live` is the template of the original's pods.
pub fn choose(
    draft: &mut Draft,
    of: &CopyOf,
    original: &Original,
    live: &Value,
) -> Result<(), Finding> {
    let (before, mut labels) = (labels_of(live)?, labels_of(&draft.template)?);
    let isolation = Isolation::of(&before, original);
    let spec = &draft.template["spec"];
    let leaves_pod_network = spec["hostNetwork"] == true && live["spec"]["hostNetwork"] != true;
    let on_host = isolation.any_binding().filter(|_| leaves_pod_network);
    let on_host = on_host.map(|policy| format!("{policy} would not bind it on the host's network"));
    if let Some(loss) = on_host.or_else(|| isolation.loss(&labels)) {
        let summary = "The copy would be less isolated than its original.";
        let fix = "Leave the original's labels and hostNetwork as they are in the overrides. If they are, change the podSelector of the policy that the evidence names. Every session's pod has the label gpuprof.dev/session, so a policy for one workload's copies must also select by a label that only they have.";
        return Err(Finding::new(Code::COPY_NOT_ISOLATED, summary)
            .with_evidence(loss)
            .with_fix(fix));
    }

    let asked = &overrides_of(of)["metadata"]["labels"];
    let rules = Rules { isolation, asked };
    let mut selections = of_labels(&labels, of.kind, original, asked);
    selections.extend(of_objects(original, live, is_gated(spec)));
    selections.sort_by_key(|selection| selection.harm.is_none());
    for selection in &selections {
        labels = rules
            .escape(selection, &selections, &labels)
            .unwrap_or(labels);
    }
    for Selection { pods, harm } in &selections {
        if let Some(harm) = harm.as_ref().filter(|_| selects(pods, &labels)) {
            return Err(rules.refusal(harm, pods, &labels));
        }
    }

    // Such a budget adds up the scales of its pods' controllers, and allows no disruption at all if one
    // has no scale. It ignores a pod that has no controller.
    let by_scale = |budget: &&Value| {
        !budget["spec"]["maxUnavailable"].is_null() || budget["spec"]["minAvailable"].is_string()
    };
    for budget in original.budgets.iter().filter(by_scale) {
        let pods = selector(&budget["spec"]["selector"]);
        let Some(pods) = pods.filter(|pods| selects(pods, &labels)) else {
            continue;
        };
        let budget = title(budget);
        if would_be_adopted(of.kind, &original.object, &labels) {
            let harm =
                format!("{budget} would count it, or else the original's controller adopt it");
            return Err(rules.refusal(&harm, &pods, &labels));
        }
        draft.template["metadata"]["annotations"][UNMANAGED] = json!("true");
        let change = format!("left it with no controller, so that {budget} does not count it");
        draft.changes.push(change);
    }
    let all = &mut draft.template["metadata"]["labels"];
    let gone = take(all, |key| !labels.contains_key(key));
    draft.changes.extend(dropped("labels", &gone));
    Ok(())
}

fn labels_of(template: &Value) -> Result<Labels, Finding> {
    let pair = |(key, value): (&String, &Value)| match value.as_str() {
        Some(value) => Ok((key.clone(), value.to_owned())),
        None => Err(invalid(format!(
            "In copyOf.overrides, the label {key} must be a string: put {value} in quotes."
        ))),
    };
    fields(&template["metadata"]["labels"]).map(pair).collect()
}

fn is_needed(key: &str) -> bool {
    QUEUE_LABELS.contains(&key) || INJECTION_LABELS.contains(&key)
}

/// The controllers that we know by their labels.
fn of_labels(
    labels: &Labels,
    kind: WorkloadKind,
    original: &Original,
    asked: &Value,
) -> Vec<Selection> {
    // An operator that makes its own pods may look for them by any label. So may the autoscaler of a ReplicaSet
    // whose selector we cannot read.
    let owner = controller(&original.object);
    let is_unread = owner["kind"] == "ReplicaSet" && original.workload.is_null();
    let is_foreign =
        (owner["apiVersion"].as_str()).is_some_and(|api| !["apps/v1", "batch/v1"].contains(&api));
    let has_operator = kind == WorkloadKind::Pod && (is_foreign || is_unread);
    let keys = (labels.keys()).filter(|key| !is_needed(key) && !asked[key].is_string());
    keys.filter_map(|key| {
        let starts = |starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
        let harm = starts(&MEMBERSHIP)
            .then(|| "the original's controller would take it for its own".to_owned());
        let pods = Expression::Equal(key.clone(), labels[key].clone()).into();
        (harm.is_some() || has_operator || starts(&IDENTITY)).then_some(Selection { pods, harm })
    })
    .collect()
}

fn of_objects(original: &Original, live: &Value, is_gated: bool) -> Vec<Selection> {
    let services = original.services.iter().filter_map(|service| {
        let (spec, notes) = (&service["spec"], &service["metadata"]["annotations"]);
        // Google's load balancers go by a health check of their own.
        let takes_unready = spec["publishNotReadyAddresses"] == true
            || notes["cloud.google.com/neg-status"].is_string();
        let harm = format!("{} would send it traffic, ready or not", title(service));
        Some(Selection {
            pods: selector(&json!({"matchLabels": spec["selector"]}))
                .filter(|it| !it.selects_all())?,
            harm: (takes_unready && is_gated).then_some(harm),
        })
    });
    // An autoscaler averages over the workload's selector, and its other pods keep away from what these select.
    let apart = &live["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let spread = items(apart).chain(items(&live["spec"]["topologySpreadConstraints"]));
    let controllers = [&original.object, &original.workload];
    let others = (original.budgets.iter().chain(controllers))
        .map(|object| &object["spec"]["selector"])
        .chain(spread.map(|term| &term["labelSelector"]));
    let others = others
        .filter_map(selector)
        .map(|pods| Selection { pods, harm: None });
    services.chain(others).collect()
}

/// What decides whether the copy can do without a label.
struct Rules<'a> {
    isolation: Isolation<'a>,
    /// The labels in the overrides.
    asked: &'a Value,
}

impl Rules<'_> {
    /// The labels without one that `selection` needs, if there is one that can be spared.
    fn escape(&self, selection: &Selection, all: &[Selection], labels: &Labels) -> Option<Labels> {
        let Self { isolation, asked } = self;
        let choices = ways_out(&selection.pods, labels).filter_map(|(key, fewer)| {
            let is_safe = !asked[key].is_string() && isolation.loss(&fewer).is_none();
            let is_free = !is_needed(key)
                && (isolation.keeps_access(&fewer) || !isolation.keeps_access(labels));
            (is_safe && (is_free || selection.harm.is_some())).then_some((is_free, fewer))
        });
        let best = choices.min_by_key(|(is_free, fewer)| {
            let still_selected_by = all.iter().filter(|it| selects(&it.pods, fewer)).count();
            (Reverse(*is_free), still_selected_by)
        });
        best.map(|(_, fewer)| fewer)
    }

    /// For each label that `pods` selects by, the reason why the copy must keep it.
    fn refusal(&self, harm: &str, pods: &Selector, labels: &Labels) -> Finding {
        let evidence = match pods.selects_all() {
            true => format!("with any labels, {harm}"),
            false => format!("with {pods}, {harm}"),
        };
        let mut cause = Finding::from(Code::COPY_NOT_ISOLATED).with_evidence(evidence);
        let mut has_twin = false;
        for (key, fewer) in ways_out(pods, labels) {
            if self.asked[key].is_string() {
                return cause.with_fix(format!("Leave the label {key} out of the overrides."));
            }
            if let Some(loss) = self.isolation.loss(&fewer) {
                has_twin |= loss.starts_with("NetworkPolicy") && loss.ends_with("not bind it");
                cause.add_evidence(format!("without {key}, {loss}"));
            }
        }
        if has_twin {
            return cause;
        }
        cause.with_fix("Have the first that the evidence names also select by a label of the original's that no policy uses, which the copy can then do without. Or give the session a template of its own.")
    }
}

/// Each label that makes `pods` select the copy, with the labels that are left without it.
fn ways_out<'a>(pods: &Selector, labels: &'a Labels) -> impl Iterator<Item = (&'a String, Labels)> {
    let is_selected = selects(pods, labels);
    labels.keys().filter_map(move |key| {
        let mut fewer = labels.clone();
        fewer.remove(key);
        (is_selected && !selects(pods, &fewer)).then_some((key, fewer))
    })
}

/// Whether the original's controller would take a pod that has none. A Deployment's and a Job's pods have a
/// label that the copy never does, and a StatefulSet goes by the pod's name too.
fn would_be_adopted(kind: WorkloadKind, object: &Value, labels: &Labels) -> bool {
    let has = |key: &str| object["metadata"]["labels"][key].is_string();
    match (kind, text(&controller(object)["kind"])) {
        (WorkloadKind::Job, _) => {
            selector(&object["spec"]["selector"]).is_some_and(|it| it.matches(labels))
        }
        (WorkloadKind::Pod, "ReplicaSet") => {
            !has("pod-template-hash") && !has("rollouts-pod-template-hash")
        }
        (WorkloadKind::Pod, "Job") => !has("batch.kubernetes.io/controller-uid"),
        (WorkloadKind::Pod, owner) => !["", "StatefulSet"].contains(&owner),
        (WorkloadKind::Deployment | WorkloadKind::StatefulSet, _) => false,
    }
}
