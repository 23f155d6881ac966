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
    let shared = containers(spec).filter(|it| name(it) != DOWNLOADER);
    let mut shared = shared.filter_map(|container| {
        let leads = leads_of(container).filter(|it| originals.contains(it));
        let labels = leads.map(|it| it.label).unique().join(", ");
        (!labels.is_empty()).then(|| format!("container {} has {labels}", name(container)))
    });
    match shared.join("; ") {
        places if places.is_empty() || of.remote_data == Some(true) => Ok(()),
        places => Err(refusal(places)),
    }
}

/// What the runner is to check in the profiled container.
pub fn guard(of: &CopyOf, profiled: &str) -> Option<Guard> {
    let given = named(&overrides_of(of)["spec"]["containers"], profiled);
    let chosen = items(&given["env"]).map(|it| name(it).into()).collect();
    (of.remote_data != Some(true)).then_some(Guard { chosen })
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
