//! The parts of a session that profile a workload as it is deployed.

use kube_derive::KubeSchema;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Program;

pub(crate) fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CopyOf {
    /// Pod, Deployment, StatefulSet or Job.
    pub kind: WorkloadKind,
    /// Its name, in the session's namespace. The session's creator must be allowed to get it.
    #[schemars(length(max = 253), pattern(r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub name: String,
    /// Merged into the copy's pod template, after gpuprof's own changes. Containers, env, volumes and the like merge by name, other lists are replaced, and null or `$patch: delete` removes. One that cannot be carried out fails the session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub overrides: Option<Value>,
    /// Volumes, or absolute paths in them, where the copy gets an empty folder of its own in place of the original's read-only data.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 1024)))]
    pub scratch: Vec<String>,
    /// Volumes, or absolute paths in them, where the copy may write the original's data.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 1024)))]
    pub writable: Vec<String>,
    /// Runs one rank of a job with several pods as a job of its own, by rewriting its rendezvous variables and its launcher's flags. Without it, such a rank is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alone: Option<bool>,
    /// Lets the copy use its original's buckets, databases and queues. Without it, a copy that has an address or credentials for one is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote_data: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WorkloadKind {
    Pod,
    Deployment,
    StatefulSet,
    Job,
}

impl WorkloadKind {
    /// The part of such an object that describes its pods.
    pub fn template(self, object: &Value) -> &Value {
        match self {
            Self::Pod => object,
            _ => &object["spec"]["template"],
        }
    }
}

/// The container that a copy profiles: the first that asks for a GPU, or else the one that kubectl would pick.
pub fn default_container(template: &Value) -> String {
    let containers = template["spec"]["containers"].as_array();
    let containers = || containers.into_iter().flatten();
    let asks_for_gpu = |container: &&Value| {
        let resources = &container["resources"];
        let mut limits = resources["limits"].as_object().into_iter().flatten();
        limits.any(|(name, amount)| crate::is_gpu_resource(name) && amount != "0")
            || !resources["claims"][0].is_null()
    };
    let annotated = &template["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"];
    let found = containers()
        .find(asks_for_gpu)
        .or_else(|| containers().find(|it| it["name"] == *annotated))
        .or_else(|| containers().next());
    let name = found.and_then(|container| container["name"].as_str());
    name.unwrap_or_default().to_owned()
}

impl std::fmt::Display for WorkloadKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

/// What was copied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Copied {
    /// The container that is profiled.
    pub container: String,
    /// Command (the copy has a command), Entrypoint (it has only args) or EntrypointAndCmd (it has neither).
    #[serde(default)]
    pub program: Program,
    /// Each way in which the copy differs from the original, beyond what is done to every session's pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<String>,
    /// The paths that the original can write and the copy cannot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read_only: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[x_kube(validation = Rule::new("size(self.command) == 0 || size(self.command[0]) > 0")
    .message("command must begin with a program"))]
#[serde(rename_all = "camelCase")]
pub struct Load {
    /// A program of the profiled container's image, and its arguments, taken literally. The run ends when it does.
    #[schemars(length(min = 1, max = 256), inner(length(max = 16384)))]
    pub command: Vec<String>,
    /// What must answer before the command starts. By default the target of the container's readiness, startup or liveness probe; with none, the command starts at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_for: Option<WaitFor>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WaitFor {
    /// A TCP port that the server opens on the pod's loopback address.
    #[schemars(range(min = 1, max = 65535))]
    pub port: u32,
    /// A path whose HTTP GET must give a status from 200 to 399. Without it, a connection is enough.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), pattern(r"^/[!-~]*$"))]
    pub path: Option<String>,
}
