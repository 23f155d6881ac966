//! The workload that is armed in place.

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams};
use kube::core::Selector;
use kube::{Api, Client};
use serde_json::{Value, from_value, json};

use crate::{values, workload};

#[derive(Clone)]
pub struct Target {
    resource: ApiResource,
    name: String,
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.resource.kind.to_lowercase(), self.name)
    }
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').unwrap_or_default();
        let resource = workload::resource_called(kind.to_lowercase().trim_end_matches(".apps"));
        let resource = resource.filter(|it| it.group == "apps").ok_or(
            "give deploy/NAME, sts/NAME or ds/NAME. For any other kind, give its manifest with -f and apply what that prints",
        )?;
        let name = values::object_name(name)?;
        Ok(Self { resource, name })
    }

    fn api(&self, client: &Client) -> Api<DynamicObject> {
        Api::default_namespaced_with(client.clone(), &self.resource)
    }

    pub async fn get(&self, client: &Client) -> kube::Result<Value> {
        Ok(json!(self.api(client).get(&self.name).await?))
    }

    pub fn explain(&self, client: &Client, error: kube::Error) -> anyhow::Error {
        workload::explain(&self.to_string(), client, error)
    }

    /// Returns the stored object, or None if somebody has changed the template since `seen`.
    pub async fn replace_template(
        &self,
        client: &Client,
        seen: &Value,
        template: &Value,
        dry_run: bool,
    ) -> Result<Option<Value>> {
        // Not by resourceVersion, which every change of the status moves.
        let guarded = ["/metadata/uid", "/spec/template"];
        let test = |path| json!({"op": "test", "path": path, "value": seen.pointer(path)});
        let replace = json!({"op": "replace", "path": "/spec/template", "value": template});
        let steps = guarded.map(test).into_iter().chain([replace]).collect();
        let patch = Patch::Json::<()>(from_value(steps)?);
        let params = PatchParams {
            dry_run,
            field_manager: Some("gpuprof".into()),
            ..PatchParams::default()
        };
        match self.api(client).patch(&self.name, &params, &patch).await {
            Ok(stored) => Ok(Some(json!(stored))),
            // The server does not say that it was a test that failed.
            Err(error) => match self.get(client).await {
                Ok(now) if guarded.iter().any(|it| now.pointer(it) != seen.pointer(it)) => Ok(None),
                _ => Err(self.explain(client, error)),
            },
        }
    }
}

pub fn pods(client: &Client) -> Api<DynamicObject> {
    let resource = ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&());
    Api::default_namespaced_with(client.clone(), &resource)
}

/// What lists the workload's pods.
pub fn selection(workload: &Value) -> Result<ListParams> {
    let selector: LabelSelector = from_value(workload["spec"]["selector"].clone())?;
    Ok(ListParams::default().labels_from(&Selector::try_from(selector)?))
}
