//! The collectors of a host with no Kubernetes: the known ones, with an admin's file merged over them.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use gpuprof_crds::collector::{Collector, Collectors, Labels, recognise};
use gpuprof_diagnosis::{
    Code, CollectorMatch, Context, Finding, GpuProcess, Observation, Readiness, Subject, assess,
};
use gpuprof_pause::collector::{self};
use gpuprof_pause::record::Pause;
use itertools::Itertools;
use json_patch::PatchOperation;
use serde_json::{Map, Value};

pub const FILE: &str = "/etc/gpuprof/collectors.yaml";

pub struct HostCollectors(Collectors);

impl HostCollectors {
    pub fn known() -> Result<Self> {
        let known = collector::known().context("the built-in list of collectors is malformed")?;
        Ok(Self(known))
    }

    /// With no `file`, reads [`FILE`] if there is one.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let path = file.unwrap_or(Path::new(FILE));
        let merged = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound && file.is_none() => {
                return Self::known();
            }
            Err(error) => Err(error.into()),
            Ok(file) => Self::known()?.with(file),
        };
        merged.with_context(|| format!("cannot use the collectors in {}", path.display()))
    }

    fn with(mut self, yaml: impl Read) -> Result<Self> {
        for document in crate::yaml::read(yaml)? {
            for (name, changes) in by_name(document)? {
                let merged = merged(self.0.get(&name), changes);
                let collector = merged.with_context(|| format!("the collector {name}"))?;
                self.0.insert(name, collector);
            }
        }
        Ok(self)
    }

    /// Without Kubernetes, collectors are known by their process or unit alone.
    pub fn of(&self, process: &GpuProcess) -> Option<(&str, &Collector)> {
        recognise(&self.0, process, None, &Labels::new())
    }

    /// The pauses that could be made for this process, gentlest first.
    pub fn pauses(&self, process: &GpuProcess) -> Option<Vec<Pause>> {
        let (name, collector) = self.of(process).filter(|(_, found)| found.enabled)?;
        let methods = collector.methods.iter();
        let changes = methods
            .filter_map(|method| collector::host_change(method, &collector.matcher, process));
        let pause = |change| Pause {
            collector: name.to_owned(),
            change,
            process: (process.pid, process.start_ticks),
            served: collector.confirm.clone(),
        };
        Some(changes.map(pause).collect()).filter(|pauses: &Vec<Pause>| !pauses.is_empty())
    }

    pub fn assess(&self, seen: &Observation, subject: Subject) -> Readiness {
        let matched = seen.processes.iter().filter_map(|it| self.matched(it));
        let context = Context {
            collectors: matched.collect(),
            subject,
            ..Context::default()
        };
        assess(seen, &context)
    }

    fn matched(&self, process: &GpuProcess) -> Option<(u32, CollectorMatch)> {
        let (name, collector) = self.of(process)?;
        let obstacle = self.pauses(process).is_none().then(|| {
            if !collector.enabled && !collector.methods.is_empty() {
                let summary = format!("The collector {name} is switched off for pausing.");
                return Finding::new(Code::PAUSE_NOT_ALLOWED, summary)
                    .with_fix(format!("Add `{name}: {{enabled: true}}` to {FILE}."));
            }
            let summary = format!("gpuprof knows no way to pause the collector {name}.");
            let finding = Finding::new(Code::NO_PAUSE_METHOD, summary);
            match &collector.advice {
                Some(advice) => finding.with_fix(advice),
                None => finding,
            }
        });
        let name = name.to_owned();
        Some((process.pid, CollectorMatch { name, obstacle }))
    }

    pub fn get(&self, name: &str) -> Option<&Collector> {
        self.0.get(name)
    }
}

/// Specs by name: as they are, under `collectors` as in the chart's values, or as a manifest.
fn by_name(mut document: Value) -> Result<Map<String, Value>> {
    if document["kind"] == "CounterCollector" {
        let name = document["metadata"]["name"].as_str().map(str::to_owned);
        let name = name.context("a CounterCollector needs metadata.name")?;
        return Ok(Map::from_iter([(name, document["spec"].take())]));
    }
    if let Some(kind) = document["kind"].as_str() {
        bail!("it holds a {kind}, which is no CounterCollector");
    }
    match document
        .get_mut("collectors")
        .map(Value::take)
        .unwrap_or(document)
    {
        Value::Null => Ok(Map::new()),
        Value::Object(specs) => Ok(specs),
        _ => bail!("it must map each collector's name to its spec"),
    }
}

fn merged(known: Option<&Collector>, changes: Value) -> Result<Collector> {
    ensure!(changes.is_object(), "its spec must be a map");
    let mut spec = serde_json::to_value(known)?;
    json_patch::merge(&mut spec, &changes);
    let collector: Collector = serde_json::from_value(spec.clone()).map_err(|error| {
        let is_unquoted = error.to_string().ends_with("expected a string");
        let hint = is_unquoted.then_some("; put it in quotes");
        anyhow!("{error}{}", hint.unwrap_or_default())
    })?;
    // A misspelt criterion would widen the match, and a misspelt `enabled` allow a pause.
    if let Some(field) = unknown_field(&spec, &serde_json::to_value(&collector)?) {
        bail!("it has the unknown field {field}");
    }
    collector.validate().map_err(anyhow::Error::msg)?;
    Ok(collector)
}

fn unknown_field(given: &Value, understood: &Value) -> Option<String> {
    let is_empty = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null() || other == "",
    };
    let differences = json_patch::diff(understood, given);
    differences.iter().find_map(|difference| match difference {
        PatchOperation::Add(field) if !is_empty(&field.value) => {
            Some(field.path.tokens().join("."))
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ACME: &str = "{match: {units: [acme.service]}, methods: [{systemdUnit: {}}]}";

    fn with(yaml: &str) -> Result<HostCollectors> {
        HostCollectors::known()?.with(yaml.as_bytes())
    }

    #[test]
    fn a_collector_reads_the_same_as_a_spec_as_chart_values_and_as_a_manifest() {
        let plain = with(&format!("acme: {ACME}")).unwrap().0;
        assert_eq!(plain["acme"].matcher.units, ["acme.service"]);
        for yaml in [
            format!("logLevel: info\ncollectors:\n  acme: {ACME}"),
            format!("---\nkind: CounterCollector\nmetadata: {{name: acme}}\nspec: {ACME}\n---\n"),
            format!(
                "kind: List\nitems: [{{kind: CounterCollector, metadata: {{name: acme}}, spec: {ACME}}}]"
            ),
        ] {
            assert_eq!(with(&yaml).unwrap().0, plain, "{yaml}");
        }
        assert_eq!(with("# none\n").unwrap().0, collector::known().unwrap());
    }

    #[test]
    fn a_change_to_a_known_collector_keeps_the_rest_of_it() {
        let mut wanted = collector::known().unwrap().remove("dynolog").unwrap();
        wanted.enabled = false;
        assert_eq!(with("dynolog: {enabled: no}").unwrap().0["dynolog"], wanted);
    }

    #[test]
    fn a_mistake_is_named() {
        let command = |text| format!("a: {{match: {{processes: [a]}}, methods: [{text}]}}");
        for (yaml, why) in [
            ("dynolog: {enable: false}".into(), "unknown field enable"),
            ("dynolog: {match: {unit: [a]}}".into(), "field match.unit"),
            ("dynlog: {enabled: false}".into(), "missing field `match`"),
            ("kind: Pod".into(), "a Pod, which is no CounterCollector"),
            ("- a".into(), "each collector's name"),
            ("a: {match: {}}".into(), "match needs processes"),
            ("a: {match: {units: [a]}}".into(), "a.service"),
            (command("{systemdUnit: {}}"), "match.units names"),
            (
                command("{command: {pause: [/a, 600], resume: [/b]}}"),
                "`600`, expected a string; put",
            ),
            (command("{dcmg: {}}"), "exactly one of"),
            (command("{command: {pause: [a], resume: [/b]}}"), "absolute"),
            (
                command("{command: {pause: /a -b, resume: [/b]}}"),
                "sequence",
            ),
        ] {
            let error = format!("{:#}", with(&yaml).err().expect(&yaml));
            assert!(error.contains(why), "{yaml}: {error}");
        }
    }
}
