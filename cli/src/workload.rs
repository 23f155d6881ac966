//! The workloads that `TYPE/NAME` names, such as the one that `run` copies.

use anyhow::{Result, anyhow};
use gpuprof_crds::{WorkloadKind, default_container};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{cluster, values};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workload {
    kind: WorkloadKind,
    name: String,
}

impl Workload {
    pub const PREFIXES: [&str; 4] = ["deployment/", "job/", "pod/", "statefulset/"];

    pub fn parse(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').unwrap_or_default();
        let kind = Self::kind(kind).ok_or(
            "give deploy/NAME, sts/NAME, job/NAME or pod/NAME. An image follows --image, and a command follows --",
        )?;
        let name = values::object_name(name)?;
        Ok(Self { kind, name })
    }

    /// By any of kubectl's names for it.
    pub fn kind(word: &str) -> Option<WorkloadKind> {
        let word = word.to_lowercase();
        let (word, group) = word.split_once('.').unwrap_or((&word, ""));
        let kind = kind_called(word)?;
        (group.is_empty() || group == Self::resource(kind).group).then_some(kind)
    }

    pub fn resource(kind: WorkloadKind) -> ApiResource {
        match kind {
            WorkloadKind::Deployment => ApiResource::erase::<Deployment>(&()),
            WorkloadKind::StatefulSet => ApiResource::erase::<StatefulSet>(&()),
            WorkloadKind::Job => ApiResource::erase::<Job>(&()),
            WorkloadKind::Pod => ApiResource::erase::<Pod>(&()),
        }
    }

    /// The container that a session profiles by default.
    pub async fn container(&self, client: Client) -> Result<String> {
        let object = get(client, &Self::resource(self.kind), &self.name).await?;
        Ok(default_container(self.kind.template(&object)))
    }
}

fn kind_called(word: &str) -> Option<WorkloadKind> {
    match word {
        "deploy" | "deployment" | "deployments" => Some(WorkloadKind::Deployment),
        "sts" | "statefulset" | "statefulsets" => Some(WorkloadKind::StatefulSet),
        "job" | "jobs" => Some(WorkloadKind::Job),
        "po" | "pod" | "pods" => Some(WorkloadKind::Pod),
        _ => None,
    }
}

/// By kubectl's names, in lower case and with no group. It also knows a DaemonSet, which is never copied.
pub fn resource_called(word: &str) -> Option<ApiResource> {
    match word {
        "ds" | "daemonset" | "daemonsets" => Some(ApiResource::erase::<DaemonSet>(&())),
        _ => kind_called(word).map(Workload::resource),
    }
}

pub async fn get(client: Client, resource: &ApiResource, name: &str) -> Result<Value> {
    let api = Api::<DynamicObject>::default_namespaced_with(client.clone(), resource);
    let explain = |error| explain(&format!("{} {name}", resource.kind), &client, error);
    Ok(json!(api.get(name).await.map_err(explain)?))
}

pub fn explain(title: &str, client: &Client, error: kube::Error) -> anyhow::Error {
    if cluster::is_gone(&error) {
        let namespace = client.default_namespace();
        anyhow!("{title} was not found in namespace {namespace}: check its name, and -n")
    } else {
        cluster::explain(error)
    }
}
