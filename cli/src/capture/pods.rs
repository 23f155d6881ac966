//! Turns `TYPE/NAME`, or labels as kubectl takes them, into a session's `attach`.

use std::collections::BTreeSet;

use anyhow::Result;
use gpuprof_session::arming::is_armed;
use gpuprof_session::json::items;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, ListParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::arm::change::asks_for_gpu;
use crate::{cluster, values, workload};

#[derive(Clone, Debug)]
pub struct Target {
    kind: Kind,
    pub name: String,
}

#[derive(Clone, Debug)]
enum Kind {
    Pod,
    /// Its pods are those that its `spec.selector` matches.
    Selects(ApiResource),
    /// Its pods have its name in the first label, and in the second their part of it.
    Labels(&'static str, &'static str),
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').unwrap_or_default();
        let kind = kind.split('.').next().unwrap_or_default().to_lowercase();
        let kind = match &*kind {
            "po" | "pod" | "pods" => Kind::Pod,
            word if let Some(resource) = workload::resource_called(word) => Kind::Selects(resource),
            // A TrainJob makes a JobSet of its own name.
            "jobset" | "jobsets" | "trainjob" | "trainjobs" => Kind::Labels("jobset.sigs.k8s.io/jobset-name", "jobset.sigs.k8s.io/replicatedjob-name"),
            "lws" | "leaderworkerset" | "leaderworkersets" => Kind::Labels("leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/worker-index"),
            "raycluster" | "rayclusters" => Kind::Labels("ray.io/cluster", "ray.io/group"),
            _ => return Err("give pod/NAME, deploy/NAME, sts/NAME, ds/NAME, job/NAME, jobset/NAME, trainjob/NAME, lws/NAME or raycluster/NAME. -l chooses any other pods by their labels".into()),
        };
        let name = values::object_name(name)?;
        Ok(Self { kind, name })
    }

    pub async fn attach(&self, client: Client) -> Result<Value> {
        let name = &self.name;
        let selector = match &self.kind {
            Kind::Pod => return Ok(json!({"pod": name})),
            Kind::Selects(resource) => {
                workload::get(client, resource, name).await?["spec"]["selector"].clone()
            }
            Kind::Labels(key, part) => {
                let params = ListParams::default().labels(&format!("{key}={name}"));
                let pods = Api::<Pod>::default_namespaced(client).list(&params).await;
                let pods = json!(pods.map_err(cluster::explain)?.items);
                let mut selector = json!({"matchLabels": {*key: name}});
                if let Some(term) = without_idle_parts(&pods, part) {
                    selector["matchExpressions"] = json!([term]);
                }
                selector
            }
        };
        Ok(json!({"selector": selector}))
    }
}

/// Leaves out the parts of a job that have no GPU, such as Ray's head. They could only fail as not armed.
fn without_idle_parts(pods: &Value, label: &str) -> Option<Value> {
    let has_gpu = |pod: &Value| {
        is_armed(pod) || items(&pod["spec"]["containers"]).any(|it| asks_for_gpu(&it["resources"]))
    };
    let parts = |with_gpu: bool| -> BTreeSet<&str> {
        let these = items(pods).filter(|pod| has_gpu(pod) == with_gpu);
        these
            .filter_map(|pod| pod["metadata"]["labels"][label].as_str())
            .collect()
    };
    let (busy, others) = (parts(true), parts(false));
    let idle = &others - &busy;
    (!busy.is_empty() && !idle.is_empty())
        .then(|| json!({"key": label, "operator": "NotIn", "values": idle}))
}

/// Reads `a=b,c!=d,e in (f,g),h notin (i),j,!k`.
pub fn selector(text: &str) -> Result<Value, String> {
    let mut is_in_list = false;
    let terms = text.split(|c| {
        is_in_list = c == '(' || is_in_list && c != ')';
        c == ',' && !is_in_list
    });
    let terms: Option<Vec<Value>> = terms.map(|it| requirement(it.trim())).collect();
    let terms =
        terms.ok_or("give labels as kubectl takes them, such as app=train or 'role in (a,b)'")?;
    Ok(json!({"matchExpressions": terms}))
}

fn requirement(term: &str) -> Option<Value> {
    let (key, operator, values) = if let Some((head, list)) = term.split_once('(') {
        let (key, operator) = match head.split_whitespace().collect::<Vec<_>>()[..] {
            [key, "in"] => (key, "In"),
            [key, "notin"] => (key, "NotIn"),
            _ => return None,
        };
        (key, operator, list.strip_suffix(')')?.split(',').collect())
    } else if let Some((key, value)) = term.split_once("!=") {
        (key, "NotIn", vec![value])
    } else if let Some((key, value)) = term.split_once("==").or(term.split_once('=')) {
        (key, "In", vec![value])
    } else if let Some(key) = term.strip_prefix('!') {
        (key, "DoesNotExist", Vec::new())
    } else {
        (term, "Exists", Vec::new())
    };
    let (key, values) = (
        key.trim(),
        Vec::from_iter(values.into_iter().map(str::trim)),
    );
    let is_plain = |word: &&str| {
        word.chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
    };
    (!key.is_empty() && values.iter().chain([&key]).all(is_plain))
        .then(|| json!({"key": key, "operator": operator, "values": values}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_read_as_kubectl_reads_them() {
        let read = selector("a.io/b=c, d==,e != f,g in (h, i),j notin (k),l,!m").unwrap();
        let terms = read["matchExpressions"].as_array().unwrap().iter();
        let terms =
            Vec::from_iter(terms.map(|it| json!([it["key"], it["operator"], it["values"]])));
        let expected = json!([
            ["a.io/b", "In", ["c"]],
            ["d", "In", [""]],
            ["e", "NotIn", ["f"]],
            ["g", "In", ["h", "i"]],
            ["j", "NotIn", ["k"]],
            ["l", "Exists", []],
            ["m", "DoesNotExist", []],
        ]);
        assert_eq!(json!(terms), expected);
        for text in [
            "",
            "a=b,",
            "=b",
            "a=b=c",
            "a in (b",
            "a has (b)",
            "a>1",
            "a b",
        ] {
            assert!(selector(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_part_with_no_gpu_in_any_pod_is_left_out() {
        let pod = |part: &str, gpus: u32| {
            let container = json!({"resources": {"limits": {"nvidia.com/gpu": gpus}}});
            json!({"metadata": {"labels": {"part": part}}, "spec": {"containers": [container]}})
        };
        for (pods, left_out) in [
            (
                json!([pod("head", 0), pod("work", 1), pod("work", 0)]),
                Some(json!(["head"])),
            ),
            (json!([pod("head", 1), pod("work", 1)]), None),
            (json!([pod("head", 0)]), None),
        ] {
            let values = without_idle_parts(&pods, "part").map(|it| it["values"].clone());
            assert_eq!(values, left_out, "{pods}");
        }
    }

    #[test]
    fn a_target_needs_a_known_kind_and_a_name() {
        assert_eq!(Target::parse("Deployment.apps/a").unwrap().name, "a");
        for text in ["a", "svc/a", "pod/", "pod/../a"] {
            assert!(Target::parse(text).is_err(), "{text}");
        }
    }
}
