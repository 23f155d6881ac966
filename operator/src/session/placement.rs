//! Which nodes and GPUs a session can use, and how its pod asks for them. No I/O.

pub mod budget;
pub mod candidates;
mod choice;
pub mod fit;
pub mod preview;
pub mod scheduler;

use std::collections::BTreeMap;

use gpuprof_cluster::dra::Device;
use gpuprof_crds::ProfilingSession;
use gpuprof_diagnosis::Finding;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::json::{list, object};
use super::pod::draft::{GPU_RESOURCE, PodDraft};
use candidates::Candidate;
use choice::{DeviceClaim, MOST_NAMES, choose};
use fit::Requirements;

/// On a session's pod: the nodes that it avoids and why, which the scheduler's message leaves out.
pub const AVOIDS_ANNOTATION: &str = "gpuprof.dev/avoids";
/// The claim's name within the pod.
const CLAIM: &str = "gpuprof-gpus";

/// Restricts the pod to those of `nodes` that it can use. Returns the DRA claim that it then needs, if any.
///
/// `no_room` has the nodes that could not store its report, each with the reason.
pub fn place(
    pod: &mut PodDraft,
    requirements: &Requirements,
    nodes: &[Candidate],
    devices: &[Device],
    no_room: &BTreeMap<String, Finding>,
    spent: &budget::Spent,
) -> Result<Option<DeviceClaim>, Finding> {
    let count = pod.whole_gpus();
    // A dry run shows the nodes without room or budget, each with its cause.
    if !requirements.session.spec.is_dry_run() {
        let would_do = |nodes: &[Candidate]| choose(requirements, count, nodes, &[]).is_ok();
        avoid(pod, nodes, no_room, would_do)?;
        if !spent.is_empty() {
            let has_room = |it: &&Candidate| !no_room.contains_key(&it.node.name);
            let with_room: Vec<_> = nodes.iter().filter(has_room).collect();
            budget::avoid(pod, requirements, &with_room, spent, would_do)?;
        }
    }
    let choice = choose(requirements, count, nodes, devices)?;
    if let Some(rule) = &choice.nodes {
        pod.require("matchExpressions", &[json!(rule)])?;
    }
    if choice.claim.is_some() {
        for amounts in ["limits", "requests"] {
            object(pod.main(), &["resources", amounts])?.remove(GPU_RESOURCE);
        }
        list(pod.main(), &["resources", "claims"])?.push(json!({"name": CLAIM}));
        let claim = json!({"name": CLAIM, "resourceClaimTemplateName": template_name(requirements.session)});
        list(&mut pod.spec, &["resourceClaims"])?.push(claim);
    }
    Ok(choice.claim)
}

/// Keeps the pod off the nodes in `no_room`. Fails unless `would_do` accepts the others.
fn avoid(
    pod: &mut PodDraft,
    nodes: &[Candidate],
    no_room: &BTreeMap<String, Finding>,
    would_do: impl Fn(&[Candidate]) -> bool,
) -> Result<(), Finding> {
    let reason = |it: &Candidate| no_room.get_key_value(&it.node.name);
    let avoided: BTreeMap<_, _> = nodes.iter().filter_map(reason).collect();
    let Some((_, &cause)) = avoided.first_key_value() else {
        return Ok(());
    };
    let names: Vec<&str> = avoided.keys().take(MOST_NAMES).map(|it| &***it).collect();
    let others = nodes.iter().filter(|it| reason(it).is_none());
    let others: Vec<Candidate> = others.cloned().collect();
    if others.is_empty() || !would_do(&others) {
        let evidence = format!("there is no room on {}", names.join(", "));
        return Err(cause.clone().with_evidence(evidence));
    }
    // A rule on a field takes only one value.
    let rule = |name| json!({"key": "metadata.name", "operator": "NotIn", "values": [name]});
    pod.require("matchFields", &Vec::from_iter(names.iter().map(rule)))?;
    let note = format!("it avoids {}. {}", names.join(", "), cause.summary);
    object(&mut pod.metadata, &["annotations"])?.insert(AVOIDS_ANNOTATION.into(), note.into());
    Ok(())
}

fn template_name(session: &ProfilingSession) -> String {
    format!("gpuprof-{}", session.uid().unwrap_or_default())
}

/// A template and not a claim, so that the GPUs are freed with the pod. It is deleted with the session.
pub fn claim_template(
    session: &ProfilingSession,
    claim: &DeviceClaim,
    class: &str,
    version: &str,
) -> Value {
    let selectors = (claim.selector.iter()).map(|cel| json!({"cel": {"expression": cel}}));
    let mut request = json!({
        "deviceClassName": class, "allocationMode": "ExactCount", "count": claim.count, "selectors": Value::from_iter(selectors),
    });
    if version != "v1beta1" {
        request = json!({"exactly": request});
    }
    request["name"] = json!("gpus");
    json!({
        "apiVersion": format!("resource.k8s.io/{version}"),
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": template_name(session), "ownerReferences": [session.controller_owner_ref(&())]},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    })
}

#[cfg(test)]
mod tests {
    use gpuprof_crds::share_spent;

    use super::*;
    use crate::caches::digest::EnabledNode;
    use crate::session::tests::{draft, plain};

    #[test]
    fn a_request_has_the_shape_of_its_api_version() {
        let claim = DeviceClaim {
            count: 2,
            selector: None,
        };
        let request = |version| {
            let mut template = claim_template(&plain(Value::Null), &claim, "c", version);
            template["spec"]["spec"]["devices"]["requests"][0].take()
        };
        assert_eq!(request("v1")["exactly"]["count"], 2);
        assert_eq!(request("v1beta1")["count"], 2);
    }

    #[test]
    fn a_pod_avoids_nodes_without_room_and_is_refused_if_no_other_would_do() {
        let nodes = ["a", "b"].map(|name| Candidate {
            node: EnabledNode {
                name: name.into(),
                ..EnabledNode::default()
            }
            .into(),
            gpus: None,
        });
        let rules = |no_room: &[&str], would_do| {
            let no_room = no_room.iter().map(|it| (it.to_string(), share_spent()));
            let mut pod = draft(&plain(Value::Null)).unwrap();
            avoid(&mut pod, &nodes, &no_room.collect(), |_| would_do).map_err(|it| it.evidence)?;
            let required = &pod.spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
            Ok::<_, String>(required["nodeSelectorTerms"].clone())
        };
        assert_eq!(rules(&["elsewhere"], true), Ok(Value::Null));
        let not_a = json!({"key": "metadata.name", "operator": "NotIn", "values": ["a"]});
        assert_eq!(rules(&["a"], true), Ok(json!([{"matchFields": [not_a]}])));
        assert_eq!(rules(&["a"], false), Err("there is no room on a".into()));
        assert_eq!(
            rules(&["a", "b"], true),
            Err("there is no room on a, b".into())
        );
    }
}
