//! Reads the workload that `copyOf` names, and what surrounds it.

use anyhow::Result;
use gpuprof_crds::{Copied, CopyOf, ProfilingSession, WorkloadKind};
use gpuprof_diagnosis::{Code, Finding};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ApiResource, DynamicObject, ListParams, PostParams};
use kube::discovery::{Discovery, Scope};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::draft::{Original, workload_of};
use super::{guards, make, overrides, remote};
use crate::objects::last_applied;

/// The policies of network plugins and meshes that select pods by label. The chart lets us list these.
const OTHER_POLICIES: [(&str, &str); 11] = [
    ("cilium.io", "ciliumnetworkpolicies"),
    ("cilium.io", "ciliumclusterwidenetworkpolicies"),
    ("crd.projectcalico.org", "networkpolicies"),
    ("crd.projectcalico.org", "globalnetworkpolicies"),
    ("crd.antrea.io", "networkpolicies"),
    ("crd.antrea.io", "clusternetworkpolicies"),
    ("policy.networking.k8s.io", "adminnetworkpolicies"),
    ("policy.networking.k8s.io", "baselineadminnetworkpolicies"),
    ("policy.networking.k8s.io", "clusternetworkpolicies"),
    (ISTIO, "authorizationpolicies"),
    (ISTIO, "peerauthentications"),
];
const ISTIO: &str = "security.istio.io";
/// Istio's policies in this namespace apply to the whole mesh.
const ISTIO_ROOT: &str = "istio-system";

/// The copy's template and what was changed in it, or the reason why the workload cannot be copied.
pub async fn copy_workload(
    client: &Client,
    session: &ProfilingSession,
    mut of: CopyOf,
) -> Result<Result<(Value, Copied), Finding>> {
    let namespace = session.namespace().unwrap_or_default();
    let Some(original) = get(client, &namespace, of.kind, &of.name).await? else {
        let summary = format!("The namespace {namespace} has no {} {}.", of.kind, of.name);
        return Ok(Err(Finding::new(Code::WORKLOAD_NOT_FOUND, summary)));
    };
    let original = surroundings(client, &namespace, serde_json::to_value(original)?).await?;
    overrides::restore_nulls(&mut of, &last_applied(session));
    let made = make(&session.spec, &of, &original);
    if let Ok((template, _)) = &made
        && let Some(pod) = admitted(client, &namespace, template).await?
    {
        let remote = remote::check_admitted(&of, template, &pod);
        return Ok(guards::check_admitted(template, &pod).and(remote).and(made));
    }
    Ok(made)
}

async fn get(
    client: &Client,
    namespace: &str,
    kind: WorkloadKind,
    name: &str,
) -> Result<Option<DynamicObject>> {
    let resource = match kind {
        WorkloadKind::Pod => ApiResource::erase::<Pod>(&()),
        WorkloadKind::Deployment => ApiResource::erase::<Deployment>(&()),
        WorkloadKind::StatefulSet => ApiResource::erase::<StatefulSet>(&()),
        WorkloadKind::Job => ApiResource::erase::<Job>(&()),
    };
    let api: Api<DynamicObject> = Api::namespaced_with(client.clone(), namespace, &resource);
    Ok(api.get_opt(name).await?)
}

async fn surroundings(client: &Client, namespace: &str, object: Value) -> Result<Original> {
    let workload = match workload_of(&object) {
        Some((kind, name)) => get(client, namespace, kind, name).await?,
        None => None,
    };
    let here = |resource| list(client, Some(namespace), resource);
    let (services, budgets, network_policies, other_policies) = tokio::try_join!(
        here(ApiResource::erase::<Service>(&())),
        here(ApiResource::erase::<PodDisruptionBudget>(&())),
        here(ApiResource::erase::<NetworkPolicy>(&())),
        other_policies(client, namespace),
    )?;
    Ok(Original {
        object,
        workload: json!(workload),
        services,
        budgets,
        network_policies,
        other_policies,
    })
}

async fn other_policies(client: &Client, namespace: &str) -> Result<Vec<Value>> {
    let groups = OTHER_POLICIES.map(|(group, _)| group);
    let served = Discovery::new(client.clone()).filter(&groups).run().await?;
    let (served, mut policies) = (served.groups_alphabetical(), Vec::new());
    let resources: Vec<_> = served
        .iter()
        .flat_map(|it| it.resources_by_stability())
        .collect();
    for (resource, capabilities) in resources {
        let places = match capabilities.scope {
            _ if !OTHER_POLICIES.contains(&(&resource.group, &resource.plural)) => vec![],
            Scope::Cluster => vec![None],
            Scope::Namespaced if resource.group == ISTIO => vec![Some(namespace), Some(ISTIO_ROOT)],
            Scope::Namespaced => vec![Some(namespace)],
        };
        for place in places {
            policies.extend(list(client, place, resource.clone()).await?);
        }
    }
    Ok(policies)
}

async fn list(client: &Client, namespace: Option<&str>, of: ApiResource) -> Result<Vec<Value>> {
    let api: Api<DynamicObject> = match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &of),
        None => Api::all_with(client.clone(), &of),
    };
    let objects = api.list(&ListParams::default()).await?.into_iter();
    let as_json = |object| {
        let mut object = json!(object);
        // The items of a list may lack their kind.
        object["kind"] = json!(of.kind);
        object
    };
    Ok(objects.map(as_json).collect())
}

/// The copy as webhooks would leave it. None if it is refused: the real request then tells why.
async fn admitted(client: &Client, namespace: &str, template: &Value) -> Result<Option<Value>> {
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"]});
    pod["metadata"]["generateName"] = json!("copy-");
    let Ok(pod) = serde_json::from_value(pod) else {
        return Ok(None);
    };
    let pods: Api<DynamicObject> =
        Api::namespaced_with(client.clone(), namespace, &ApiResource::erase::<Pod>(&()));
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    match pods.create(&dry_run, &pod).await {
        Ok(pod) => Ok(Some(json!(pod))),
        Err(kube::Error::Api(_)) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
