//! Keeps a pod off the nodes whose hourly budget is spent.

use std::collections::BTreeMap;

use gpuprof_crds::BudgetSpent;
use gpuprof_diagnosis::Finding;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::candidates::Candidate;
use super::fit::Requirements;
use crate::caches::digest::HOSTNAME;
use crate::session::json::object;
use crate::session::pod::draft::PodDraft;

/// On a pod that avoids such nodes: the one whose budget is back first.
const AWAITS_ANNOTATION: &str = "gpuprof.dev/awaits-budget";

/// By node.
pub type Spent = BTreeMap<String, BudgetSpent>;

/// Why the session cannot start on this node yet, unless it can.
pub fn cause(requirements: &Requirements, node: &str, spent: &BudgetSpent) -> Option<Finding> {
    let cause = spent.cause_for(requirements.session.spec.timeout_seconds)?;
    (requirements.needs.counters).then(|| cause.with_evidence(format!("the node is {node}")))
}

/// The node for whose budget the pod would have to be made again.
pub fn awaited(pod: &Pod) -> Option<&str> {
    pod.annotations().get(AWAITS_ANNOTATION).map(String::as_str)
}

/// `would_do` says whether some nodes are enough for the session. The error is what it waits for.
pub fn avoid(
    pod: &mut PodDraft,
    requirements: &Requirements,
    nodes: &[&Candidate],
    spent: &Spent,
    would_do: impl Fn(&[Candidate]) -> bool,
) -> Result<(), Finding> {
    let needed = BudgetSpent::needed_for(requirements.session.spec.timeout_seconds);
    let short = |it: &Candidate| {
        let spent = spent.get(&it.node.name)?;
        (requirements.needs.counters && spent.remaining_seconds < needed).then_some(spent)
    };
    let avoided: Vec<_> = (nodes.iter())
        .filter_map(|it| Some((*it, short(it)?)))
        .filter(|(it, _)| would_do(std::slice::from_ref(it)))
        .map(|(it, spent)| (&it.node, spent))
        .collect();
    let Some((first, budget)) = avoided.iter().min_by_key(|(_, budget)| budget.until.0) else {
        return Ok(());
    };
    let others = nodes
        .iter()
        .filter(|it| short(it).is_none() && it.gpus.is_some());
    let others: Vec<Candidate> = others.map(|it| (*it).clone()).collect();
    if others.is_empty() || !would_do(&others) {
        return cause(requirements, &first.name, budget).map_or(Ok(()), Err);
    }
    let hostnames = (avoided.iter()).map(|(node, _)| node.hostname.as_ref().unwrap_or(&node.name));
    let rule = json!({"key": HOSTNAME, "operator": "NotIn", "values": Vec::from_iter(hostnames)});
    pod.require("matchExpressions", &[rule])?;
    object(&mut pod.metadata, &["annotations"])?
        .insert(AWAITS_ANNOTATION.into(), json!(first.name));
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, from_value};

    use super::*;
    use crate::caches::digest::{EnabledNode, Gpus};
    use crate::session::tests::{at, config, draft, plain};

    #[test]
    fn a_pod_goes_where_budget_remains_and_is_not_made_if_that_is_nowhere() {
        let nodes = ["a", "b"].map(|name| Candidate {
            node: Arc::new(EnabledNode {
                name: name.into(),
                ..EnabledNode::default()
            }),
            gpus: Some(Gpus {
                hardware: Arc::default(),
                ids: [].into(),
            }),
        });
        let left = |seconds: u32, until| json!({"remainingSeconds": seconds, "until": at(until)});
        let both = json!({"a": left(30, 9), "b": left(0, 5)});
        for (spent, timeout, is_trace, expected) in [
            (
                json!({"elsewhere": left(0, 5)}),
                600,
                false,
                Ok(Value::Null),
            ),
            (json!({"a": left(0, 5)}), 600, false, Ok(json!(["a"]))),
            (both.clone(), 30, false, Ok(json!(["b"]))),
            (both.clone(), 600, true, Ok(Value::Null)),
            (both, 600, false, Err("needs 60 s to start\nthe node is b")),
        ] {
            let (mut session, config) = (plain(Value::Null), config());
            let mut pod = draft(&session).unwrap();
            session.spec.timeout_seconds = timeout;
            session.spec.nsys = is_trace.then(|| from_value(json!({})).unwrap());
            let (needs, spent) = (
                Requirements::of(&session, &config.catalogue),
                from_value(spent).unwrap(),
            );
            let result = avoid(&mut pod, &needs, &nodes.each_ref(), &spent, |_| true);
            let required = &pod.spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
            let avoided = &required["nodeSelectorTerms"][0]["matchExpressions"][0]["values"];
            match expected {
                Ok(names) => assert_eq!((result, avoided), (Ok(()), &names)),
                Err(words) => assert!(result.unwrap_err().evidence.ends_with(words)),
            }
        }
    }
}
