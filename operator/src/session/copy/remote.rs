//! Refuses a copy whose template leads to its original's remote data, which no mount can make read-only.

use gpuprof_crds::CopyOf;
use gpuprof_diagnosis::Finding;
use gpuprof_session::remote::{Guard, Lead, leads, refusal};
use itertools::Itertools;
use serde_json::Value;

use super::draft::overrides_of;
use crate::session::json::{containers, items, name, named, words};

/// KServe's init container, which only downloads the model.
const DOWNLOADER: &str = "storage-initializer";

/// `spec` is the copy's, with its overrides, and `live` the original's.
pub fn check(of: &CopyOf, spec: &Value, live: &Value) -> Result<(), Finding> {
    let originals: Vec<Lead> = containers(live).flat_map(leads_of).collect();
    refuse(of, spec, |container| {
        let leads = leads_of(container).filter(|it| originals.contains(it));
        leads.map(|it| it.label).collect()
    })
}

/// Judges the containers that a webhook adds. Nothing can read their Secrets before they start, so any counts.
pub fn check_admitted(of: &CopyOf, template: &Value, admitted: &Value) -> Result<(), Finding> {
    let spec = &admitted["spec"];
    refuse(of, spec, |container| {
        if containers(&template["spec"]).any(|it| name(it) == name(container)) {
            return Vec::new();
        }
        let volumes = items(&container["volumeMounts"]).map(|it| named(&spec["volumes"], name(it)));
        let secrets = (volumes.map(|it| &it["secret"]["secretName"]))
            .chain(items(&container["envFrom"]).map(|it| &it["secretRef"]["name"]))
            .filter_map(|it| Some(format!("the Secret {}", it.as_str()?)));
        leads_of(container)
            .map(|it| it.label)
            .chain(secrets)
            .collect()
    })
}

fn refuse(
    of: &CopyOf,
    spec: &Value,
    labels: impl Fn(&Value) -> Vec<String>,
) -> Result<(), Finding> {
    let guarded = containers(spec).filter(|it| is_guarded(of, name(it)));
    let mut places = guarded.filter_map(|container| {
        let labels = labels(container).iter().unique().join(", ");
        (!labels.is_empty()).then(|| format!("container {} has {labels}", name(container)))
    });
    match places.join("; ") {
        places if places.is_empty() => Ok(()),
        places => Err(refusal(places)),
    }
}

fn is_guarded(of: &CopyOf, container: &str) -> bool {
    of.remote_data != Some(true) && container != DOWNLOADER
}

/// What the runner is to check in that container.
pub fn guard(of: &CopyOf, container: &str) -> Option<Guard> {
    let given = containers(&overrides_of(of)["spec"]).filter(|it| name(it) == container);
    let chosen = given.flat_map(|it| items(&it["env"]));
    is_guarded(of, container).then(|| Guard {
        container: container.into(),
        chosen: chosen.map(|it| name(it).into()).collect(),
    })
}

fn leads_of(container: &Value) -> impl Iterator<Item = Lead> {
    let variable = |it: &Value| {
        let source = &it["valueFrom"];
        let key = (source.get("secretKeyRef")).or(source.get("configMapKeyRef"));
        let reference = key.map(|key| format!("{}.{}", name(key), key["key"]));
        let value = reference.as_deref().or(it["value"].as_str());
        format!("{}={}", name(it), value.unwrap_or_default())
    };
    let texts = items(&container["env"]).map(variable);
    (texts.chain([words(container).join(" ")])).flat_map(|text| leads(&text))
}
