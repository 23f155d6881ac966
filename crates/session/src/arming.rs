//! Arms a pod template, and gives it back exactly. [`crate::armed`] says what an armed pod runs.
//!
//! A template is JSON with a `spec`, and perhaps `metadata`. A Pod is one too.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use gpuprof_crds::options::nested_profiler;
use gpuprof_crds::{ARCH_LABEL, quantity};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::armed::{self, INIT_CONTAINERS, MOUNT};
use crate::json::{append, items, name, words};
use crate::wire::VOLUME;

/// The Cluster Autoscaler keeps a node whose pod has an emptyDir that is not listed here.
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
/// The variable of the last init container that holds the [`Record`]. Not every template can have annotations.
pub const RECORD: &str = "GPUPROF_ARMED";
const MIB: f64 = (1 << 20) as f64;
/// nsys on standby takes about 600 MB of the container's memory, most of it in each process that uses CUDA.
const LEAST_MEMORY_MIB: f64 = 1024.0;
/// For nsys and a capture's files.
const ROOM_MIB: f64 = 2048.0;

#[derive(Default)]
pub struct Arming<'a> {
    pub container: &'a str,
    pub runner_image: &'a str,
    pub tool_image: &'a str,
    pub pull_secrets: &'a [String],
    /// What to put before the container's own command, or in place of one that it lacks.
    pub words: Vec<String>,
    pub choices: Choices,
    /// The template's pod as admission would leave it, with the limits and secrets that it gains there.
    pub admitted: Option<&'a Value>,
    /// See [`armed::init_security`].
    pub openshift: bool,
    /// That of `runner_image`, if it is known to have only one.
    pub architecture: Option<&'a str>,
}

/// What the armed template does not tell by itself. Later releases must read it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub container: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub words: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub choices: Choices,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pull_secrets: Vec<String>,
    /// The fields that we added to which were null or empty, as opposed to absent.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    blanks: BTreeMap<String, Value>,
}

/// What the user has asked for. Arming anew keeps each until another is given.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Choices {
    /// Whether captures show each kernel of a CUDA graph, which slows a server more.
    #[serde(skip_serializing_if = "is_default")]
    pub graph_kernels: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub tool_version: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub tool_image: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub runner_image: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub pull_secrets: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub openshift: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn is_armed(template: &Value) -> bool {
    let spec = &template["spec"];
    stager(spec).is_some() && items(&spec["containers"]).any(|it| prefix_length(it).is_some())
}

/// Takes a template that is not armed. An error says why it cannot be, and what to do.
pub fn arm(template: &Value, how: &Arming) -> Result<Value, String> {
    let spec = &template["spec"];
    let Some(index) = items(&spec["containers"]).position(|it| name(it) == how.container) else {
        let all: Vec<_> = items(&spec["containers"]).map(name).collect();
        let all = all.join(", ");
        return Err(format!("it has no container {}, only {all}", how.container));
    };
    let container = &spec["containers"][index];
    let as_run = how.admitted.map_or(spec, |pod| &pod["spec"]);
    check_shape(template, container)?;
    check_names(spec, container)?;
    let asked = spec["nodeSelector"][ARCH_LABEL].as_str();
    if let Some((asked, ours)) = asked.zip(how.architecture).filter(|(a, b)| a != b) {
        return Err(format!(
            "it runs on {asked} nodes, and gpuprof's image only on {ours}"
        ));
    }
    check_program(container, how)?;
    check_memory(as_run, how.container)?;

    let mut record = Record {
        container: how.container.into(),
        words: how.words.clone(),
        choices: how.choices.clone(),
        pull_secrets: missing_secrets(spec, as_run, how.pull_secrets),
        blanks: BTreeMap::new(),
    };
    let mut armed = template.clone();
    let metadata = record.open(&mut armed, "metadata");
    let evictable = &mut record.open(metadata, "annotations")[SAFE_TO_EVICT];
    let volumes = Vec::from_iter(evictable.as_str().into_iter().chain([VOLUME]));
    *evictable = json!(volumes.join(","));

    let own = &mut armed["spec"]["containers"][index];
    let prefix = [armed::command_prefix(), how.words.clone()].concat();
    prepend(
        record.open(own, "command"),
        prefix.into_iter().map(Value::from),
    );
    append(record.open(own, "volumeMounts"), armed::mounts(container));

    let pod = &mut armed["spec"];
    append(record.open(pod, "volumes"), [armed::volume()]);
    let secrets = Vec::from_iter(record.pull_secrets.iter().map(|it| json!({"name": it})));
    if !secrets.is_empty() {
        append(record.open(pod, "imagePullSecrets"), secrets);
    }
    let init = record.open(pod, "initContainers");
    let [install, mut stage] = armed::init_containers(
        spec,
        container,
        how.runner_image,
        how.tool_image,
        how.openshift,
    );
    make_room(&mut stage, as_run);
    let note = json!({"name": RECORD, "value": json!(record).to_string()});
    append(&mut stage["env"], [note]);
    prepend(init, [install, stage]);
    Ok(armed)
}

/// Removes all that [`arm`] added, and keeps what others have changed since. None if nothing was ours.
///
/// A part may be gone already: `kubectl apply` of the old manifest puts back the command alone.
pub fn disarm(template: &mut Value) -> Option<Record> {
    let spec = &template["spec"];
    if stager(spec).is_none() && items(&spec["containers"]).all(|it| prefix_length(it).is_none()) {
        return None;
    }
    let note = stager(spec).and_then(|it| items(&it["env"]).find(|it| name(it) == RECORD));
    let record = note.and_then(|note| serde_json::from_str(note["value"].as_str()?).ok());
    let record: Record = record.unwrap_or_default();

    let spec = &mut template["spec"];
    let containers = spec.get_mut("containers").and_then(Value::as_array_mut);
    for container in containers.into_iter().flatten() {
        if let Some(length) = prefix_length(container) {
            let written = record.words.len();
            let rest = words(&container["command"]).skip(length);
            let is_intact = rest.take(written).eq(&record.words);
            let ours = length + if is_intact { written } else { 0 };
            container["command"] = items(&container["command"]).skip(ours).cloned().collect();
            record.close(container, "command");
        }
        record.remove(container, "volumeMounts", &[VOLUME]);
    }
    record.remove(spec, "initContainers", &INIT_CONTAINERS);
    record.remove(spec, "volumes", &[VOLUME]);
    record.remove(spec, "imagePullSecrets", &record.pull_secrets);

    let listed = template["metadata"]["annotations"][SAFE_TO_EVICT].as_str();
    let mut volumes = Vec::from_iter(listed.into_iter().flat_map(|it| it.split(',')));
    if let Some(ours) = volumes.iter().rposition(|it| *it == VOLUME) {
        volumes.remove(ours);
        let others = (!volumes.is_empty()).then(|| json!(volumes.join(",")));
        let annotations = &mut template["metadata"]["annotations"];
        set(annotations, SAFE_TO_EVICT, others);
        record.close(&mut template["metadata"], "annotations");
        record.close(template, "metadata");
    }
    Some(record)
}

impl Record {
    /// A field to add to.
    fn open<'a>(&mut self, owner: &'a mut Value, field: &str) -> &'a mut Value {
        if let Some(blank) = owner.get(field).filter(|it| is_blank(it)) {
            self.blanks.insert(field.into(), blank.clone());
        }
        &mut owner[field]
    }

    /// Leaves a field that has become empty as it was before [`Self::open`].
    fn close(&self, owner: &mut Value, field: &str) {
        if is_blank(&owner[field]) {
            set(owner, field, self.blanks.get(field).cloned());
        }
    }

    fn remove(&self, owner: &mut Value, field: &str, names: &[impl AsRef<str>]) {
        let is_ours = |entry: &Value| names.iter().any(|it| it.as_ref() == name(entry));
        if items(&owner[field]).any(is_ours) {
            let others = items(&owner[field]).filter(|it| !is_ours(it));
            owner[field] = others.cloned().collect();
            self.close(owner, field);
        }
    }
}

/// Our last init container. A session's pod has one of the same name, with another command.
fn stager(spec: &Value) -> Option<&Value> {
    let [_, ours] = armed::init_containers(&Value::Null, &Value::Null, "", "", false);
    let is_ours = |it: &&Value| it["name"] == ours["name"] && it["command"] == ours["command"];
    items(&spec["initContainers"]).find(is_ours)
}

/// How many words of an armed container's command start the runner.
fn prefix_length(container: &Value) -> Option<usize> {
    let command = Vec::from_iter(words(&container["command"]));
    Some(command.len() - armed::own_command(&command)?.len())
}

/// A manifest has not been through the API server.
fn check_shape(template: &Value, container: &Value) -> Result<(), String> {
    let (spec, metadata) = (&template["spec"], &template["metadata"]);
    let check = |owner: &Value, field: &str, what: &str, fits: fn(&Value) -> bool| {
        let is_fine = owner[field].is_null() || fits(&owner[field]);
        (is_fine.then_some(())).ok_or_else(|| format!("its {field} must be {what}"))
    };
    check(spec, "containers", "a list of maps", |it| {
        items(it).all(Value::is_object)
    })?;
    check(template, "metadata", "a map", Value::is_object)?;
    check(metadata, "annotations", "a map", Value::is_object)?;
    if (metadata["annotations"].get(SAFE_TO_EVICT)).is_some_and(|it| !it.is_string()) {
        return Err(format!("its {SAFE_TO_EVICT} must be text"));
    }
    for field in ["initContainers", "volumes", "imagePullSecrets"] {
        check(spec, field, "a list", Value::is_array)?;
    }
    check(container, "command", "a list", Value::is_array)?;
    check(container, "volumeMounts", "a list", Value::is_array)
}

fn check_names(spec: &Value, container: &Value) -> Result<(), String> {
    let containers = || items(&spec["initContainers"]).chain(items(&spec["containers"]));
    if let Some(taken) = containers()
        .map(name)
        .find(|it| INIT_CONTAINERS.contains(it))
    {
        return Err(format!("arming adds a container {taken}: rename yours"));
    }
    // A StatefulSet's claims show only as mounts.
    let mounts = containers().flat_map(|it| items(&it["volumeMounts"]));
    if mounts
        .chain(items(&spec["volumes"]))
        .any(|it| name(it) == VOLUME)
    {
        return Err(format!("arming adds a volume {VOLUME}: rename yours"));
    }
    let mut paths = items(&container["volumeMounts"]).filter_map(|it| it["mountPath"].as_str());
    match paths.find(|path| std::path::Path::new(path).starts_with(MOUNT)) {
        Some(path) => Err(format!("arming mounts {MOUNT}: move your mount at {path}")),
        None => Ok(()),
    }
}

fn check_program(container: &Value, how: &Arming) -> Result<(), String> {
    let written = how.words.iter().map(String::as_str);
    let mut command = Vec::from_iter(written.chain(words(&container["command"])));
    if command.is_empty() {
        let what = match container["image"].as_str() {
            None => "the command that its controller would".into(),
            Some(image) if is_blank(&container["args"]) => {
                format!("the Entrypoint and Cmd that `docker inspect {image}` shows")
            }
            Some(image) => format!("the Entrypoint that `docker inspect {image}` shows"),
        };
        return Err(format!(
            "it has no command, which nsys needs in order to start the program. After --, or as the container's command, give {what}"
        ));
    }
    command.extend(words(&container["args"]));
    match nested_profiler(&command) {
        Some(_) => Err("its command already starts a profiler: remove that first".into()),
        None => Ok(()),
    }
}

fn check_memory(spec: &Value, container: &str) -> Result<(), String> {
    let own = items(&spec["containers"]).filter(|it| name(it) == container);
    let mut limits = own
        .chain([spec])
        .filter_map(|it| mib(it, "limits", "memory"));
    match limits.find(|limit| (1.0..LEAST_MEMORY_MIB).contains(limit)) {
        Some(limit) => Err(format!(
            "its memory limit is {limit:.0}Mi, and nsys would take about 600 MB for each process that uses CUDA: raise it by as much, to {LEAST_MEMORY_MIB}Mi or more"
        )),
        None => Ok(()),
    }
}

/// A pod is evicted when its emptyDirs outgrow its limit, which is the larger of its containers' sum and any init
/// container's. So ours can raise it, and leave the program's limit and the pod's request alone.
fn make_room(init: &mut Value, spec: &Value) {
    const STORAGE: &str = "ephemeral-storage";
    let all = items(&spec["containers"]).chain(items(&spec["initContainers"]));
    let limit: f64 = all.filter_map(|it| mib(it, "limits", STORAGE)).sum();
    if limit > 0.0 {
        let request = |it| mib(it, "requests", STORAGE).or(mib(it, "limits", STORAGE));
        let request = items(&spec["containers"])
            .filter_map(request)
            .fold(0.0, f64::max);
        let amount = |mib: f64| json!(format!("{}Mi", mib.floor()));
        init["resources"]["limits"][STORAGE] = amount(limit + ROOM_MIB);
        init["resources"]["requests"][STORAGE] = amount(request);
    }
}

/// A pod gets its service account's secrets only while it lists none itself, so those must come along.
fn missing_secrets(spec: &Value, as_run: &Value, wanted: &[String]) -> Vec<String> {
    let listed = |spec| items(spec).map(name);
    let mut missing: Vec<String> = Vec::new();
    if !wanted
        .iter()
        .all(|it| listed(&as_run["imagePullSecrets"]).any(|has| has == it))
    {
        for secret in listed(&as_run["imagePullSecrets"]).chain(wanted.iter().map(|it| &**it)) {
            let is_listed = listed(&spec["imagePullSecrets"]).any(|has| has == secret);
            if !is_listed && !missing.iter().any(|it| it == secret) {
                missing.push(secret.to_owned());
            }
        }
    }
    missing
}

fn mib(owner: &Value, kind: &str, resource: &str) -> Option<f64> {
    let amount = &owner["resources"][kind][resource];
    Some(amount.as_f64().or_else(|| quantity(amount.as_str()?))? / MIB)
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || *value == json!([]) || *value == json!({})
}

fn set(owner: &mut Value, field: &str, value: Option<Value>) {
    if let Some(fields) = owner.as_object_mut() {
        fields.remove(field);
        fields.extend(value.map(|value| (field.to_owned(), value)));
    }
}

fn prepend(list: &mut Value, added: impl IntoIterator<Item = Value>) {
    *list = added.into_iter().chain(items(list).cloned()).collect();
}
