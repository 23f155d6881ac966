//! Turns flags into a ProfilingSession. It stays JSON, so that the API server validates each field.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gpuprof_crds::{ProfilingSession, SessionFile};
use kube::Resource;
use serde_json::{Value, json};

use crate::flags::{ProgramFlags, SpecFlags, SubjectFlags};
use crate::session::describe;
use crate::workload::Workload;
use crate::{spelling, yaml};

const FILE_FLAGS_HINT: &str = "-f takes ProfilingSessions, and --file ships a file to the program";

/// The sessions to start from: the file's, or a bare one for the workload or the image.
pub fn bases(subject: &SubjectFlags, flags: &SpecFlags) -> Result<Vec<Value>> {
    if let Some(path) = &subject.filename {
        return read(path).with_context(|| path.display().to_string());
    }
    let name = flags.program.container.as_deref().unwrap_or("main");
    let spec = match &subject.workload {
        Some(workload) => json!({"copyOf": workload}),
        None => {
            json!({"template": {"spec": {"containers": [{"name": name, "image": subject.image}]}}})
        }
    };
    Ok(vec![with_spec(spec)])
}

/// A session with no metadata yet.
pub fn with_spec(spec: Value) -> Value {
    json!({"apiVersion": ProfilingSession::api_version(&()), "kind": ProfilingSession::kind(&()), "spec": spec})
}

/// For a verb whose flags give the whole spec. Unless `name` is given, it is named after `subject`.
pub fn named(name: Option<&str>, subject: &str, spec: &Value) -> Value {
    let mut manifest = with_spec(json!({}));
    manifest["metadata"]["name"] = json!(name.map_or_else(|| new_name(subject), Into::into));
    // A merge drops the nulls, which stand for flags that were not given.
    json_patch::merge(&mut manifest["spec"], spec);
    manifest
}

fn read(path: &Path) -> Result<Vec<Value>> {
    let is_manifest =
        |extension: &OsStr| matches!(extension.to_str(), Some("json" | "yaml" | "yml"));
    let objects = if path == "-" {
        yaml::read(std::io::stdin())
    } else {
        yaml::read(std::fs::File::open(path)?)
    };
    match objects {
        // A program's source is seldom valid YAML.
        Err(error) if path.extension().is_some_and(|it| !is_manifest(it)) => {
            Err(error.context(FILE_FLAGS_HINT))
        }
        objects => sessions_of(objects?),
    }
}

/// Refuses a file with other objects too: a session may depend on them, and `run` does not apply them.
fn sessions_of(objects: Vec<Value>) -> Result<Vec<Value>> {
    let is_session = |object: &Value| object["kind"] == *ProfilingSession::kind(&());
    let title = |object: &Value| {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        format!(
            "{} {name}",
            object["kind"].as_str().unwrap_or("an object with no kind")
        )
    };
    ensure!(
        objects.iter().any(is_session),
        "it holds no ProfilingSession: {FILE_FLAGS_HINT}"
    );
    if let Some(other) = objects.iter().find(|object| !is_session(object)) {
        bail!(
            "it also holds {}, and `run` creates only sessions: move that to a file for `kubectl apply`, or apply this whole file and follow it with `status --watch`",
            title(other).trim_end()
        );
    }
    let renew = |object: Value| {
        let title = title(&object).trim_end().to_owned();
        as_new(object).context(title)
    };
    objects.into_iter().map(renew).collect()
}

/// A session that `kubectl get` has printed runs again, as a new one.
fn as_new(mut given: Value) -> Result<Value> {
    check_shape(&given)?;
    let spec = given["spec"].as_object_mut().context("it has no spec")?;
    spec.remove("cancel");
    ensure!(
        spec.get("dryRun") != Some(&json!(true)),
        "remove spec.dryRun, and use --dry-run"
    );
    if let Some(metadata) = given["metadata"].as_object_mut() {
        let set_by_server = [
            "creationTimestamp",
            "generation",
            "managedFields",
            "resourceVersion",
            "uid",
        ];
        metadata.retain(|field, _| !set_by_server.contains(&field.as_str()));
        // These would give the new session the saved one's result, in place of a run.
        if let Some(Value::Object(notes)) = metadata.get_mut("annotations") {
            notes.remove(gpuprof_crds::RESULT_ANNOTATION);
            notes.remove("kubectl.kubernetes.io/last-applied-configuration");
            // Whoever creates the new one is its user.
            notes.remove(gpuprof_crds::USER_ANNOTATION);
        }
    }
    given.as_object_mut().map(|fields| fields.remove("status"));
    Ok(given)
}

fn changes_container(program: &ProgramFlags) -> bool {
    !program.command.is_empty() || !program.env.is_empty() || program.workdir.is_some()
}

/// A copy's container is changed by name, so that name must be looked up unless it is given.
pub fn needs_container_of(base: &Value, flags: &SpecFlags) -> Option<Workload> {
    let is_named = flags.program.container.is_some() || base["spec"]["container"].is_string();
    let workload = serde_json::from_value(base["spec"]["copyOf"].clone()).ok();
    workload.filter(|_| changes_container(&flags.program) && !is_named)
}

/// Applies the flags. `copied` is the default container of the workload from [`needs_container_of`].
pub fn build(
    mut manifest: Value,
    flags: &SpecFlags,
    files: &[SessionFile],
    copied: Option<String>,
) -> Result<Value> {
    let SpecFlags {
        program,
        place,
        copy,
        ncu,
        nsys,
        capture,
        session,
    } = flags;
    let name = match (&session.name, manifest["metadata"]["name"].as_str()) {
        (Some(name), _) => name.clone(),
        (None, Some(name)) => name.to_owned(),
        (None, None) => match manifest["metadata"]["generateName"].as_str() {
            Some(stem) => new_name(stem),
            None => new_name(&describe::subject(&manifest["spec"])),
        },
    };
    let tool = json!({"version": session.tool_version, "image": session.tool_image, "path": session.tool_path});
    let mut given = json!({
        "metadata": {"name": name},
        "spec": {
            "container": program.container.clone().or(copied),
            "appendArgs": program.append_args,
            "startAsRoot": program.start_as_root,
            "gpu": {"count": place.gpus, "uuids": place.gpu_uuid, "allowShared": place.allow_shared},
            "copyOf": copy,
            "ncu": ncu,
            "nsys": nsys,
            "capture": {"start": capture.start, "nvtxRange": capture.nvtx_range, "then": capture.then, "idleSeconds": capture.idle},
            "load": {"command": capture.load, "waitFor": capture.wait_for},
            "tool": tool,
            "timeoutSeconds": session.timeout,
            "startTimeoutSeconds": session.start_timeout,
            "ttlSecondsAfterFinished": session.ttl,
            "files": files,
        },
    });
    prune(&mut given);
    if let (Some(more), Some(own)) = (
        (given.pointer_mut("/spec/appendArgs")).and_then(Value::as_array_mut),
        manifest["spec"]["appendArgs"].as_array(),
    ) {
        more.splice(..0, own.iter().cloned());
    }
    if given["spec"]["tool"].is_object() {
        // With its nulls, so that it replaces the manifest's choice of version, image or path.
        given["spec"]["tool"] = tool;
    }
    if let Some(wait_for) = &capture.wait_for {
        // A null, so that a port alone does not keep the manifest's path.
        given["spec"]["load"]["waitFor"]["path"] = json!(wait_for.path);
    }
    if !session.labels.is_empty() {
        given["metadata"]["labels"] = map(&session.labels);
    }
    json_patch::merge(&mut manifest, &given);
    if nsys.nsys {
        json_patch::merge(&mut manifest["spec"], &json!({"ncu": null, "nsys": {}}));
    }
    change_pod(&mut manifest["spec"], flags)?;
    Ok(manifest)
}

/// Changes the template, or a copy's overrides.
fn change_pod(spec: &mut Value, SpecFlags { program, place, .. }: &SpecFlags) -> Result<()> {
    let (named, is_copy) = (spec["container"].clone(), spec["copyOf"].is_object());
    let mut pod = if is_copy {
        &spec["copyOf"]["overrides"]
    } else {
        &spec["template"]
    }
    .clone();
    check_shape(&pod)?;
    if let Some(overrides) = &program.overrides {
        let image = pod["spec"]["containers"][0]["image"].clone();
        pod = overrides.clone();
        check_shape(&pod)?;
        if !is_copy {
            json_patch::merge(container(&mut pod, &named)?, &json!({"image": image}));
        }
    }
    if let Some(node) = &place.node {
        json_patch::merge(&mut pod, &json!({"spec": {"nodeName": node}}));
    }
    if !place.node_selector.is_empty() {
        let selector = map(&place.node_selector);
        json_patch::merge(&mut pod, &json!({"spec": {"nodeSelector": selector}}));
    }
    let words: Vec<&str> = program.command.iter().map(String::as_str).collect();
    // With --args, a word that names a profiler may be any argument. The runner sees the whole command.
    if let Some(nested) = gpuprof_crds::options::nested_profiler(&words).filter(|_| !program.args) {
        bail!("{} {}", nested.summary, spelling::as_flags(&nested.fix));
    }
    if changes_container(program) {
        let all = pod["spec"]["containers"].as_array();
        ensure!(
            is_copy || named.is_null() || all.into_iter().flatten().any(|it| it["name"] == named),
            "the pod template has no container {named}"
        );
        change_container(container(&mut pod, &named)?, program, is_copy)?;
    }
    match (pod.is_null(), is_copy) {
        (true, _) => {}
        (false, true) => spec["copyOf"]["overrides"] = pod,
        (false, false) => spec["template"] = pod,
    }
    Ok(())
}

/// A merge would replace whatever is no map, and so hide the mistake.
fn check_shape(object: &Value) -> Result<()> {
    let is_map = |value: &Value| value.is_object() || value.is_null();
    ensure!(is_map(object), "the pod template must be a map");
    for field in ["metadata", "spec"] {
        ensure!(
            is_map(&object[field]),
            "{field} must be a map, not {}",
            object[field]
        );
    }
    Ok(())
}

fn change_container(container: &mut Value, program: &ProgramFlags, is_copy: bool) -> Result<()> {
    let words: Vec<String> = program.command.iter().map(|word| literal(word)).collect();
    if program.args {
        container["args"] = json!(words);
    } else if !words.is_empty() {
        json_patch::merge(container, &json!({"command": words, "args": null}));
        if is_copy {
            container["args"] = json!([]);
        }
    }
    if let Some(workdir) = &program.workdir {
        container["workingDir"] = json!(workdir);
    }
    for (name, value) in &program.env {
        let env = list(container, "env")?;
        env.retain(|old| old["name"] != **name);
        env.push(json!({"name": name, "value": literal(value)}));
    }
    Ok(())
}

/// The container with that name, or with none given the first. It is added if it is missing.
pub fn container<'a>(pod: &'a mut Value, name: &Value) -> Result<&'a mut Value> {
    json_patch::merge(pod, &json!({"spec": {}}));
    let all = list(&mut pod["spec"], "containers")?;
    ensure!(
        all.iter().all(Value::is_object),
        "in the pod template, each container must be a map"
    );
    let named = all
        .iter()
        .position(|c| name.is_null() || c["name"] == *name);
    let found = named.or_else(|| all.iter().position(|c| c["name"].is_null()));
    let index = found.unwrap_or_else(|| {
        all.push(json!({}));
        all.len() - 1
    });
    if all[index]["name"].is_null() {
        all[index]["name"] = json!(name.as_str().unwrap_or("main"));
    }
    Ok(&mut all[index])
}

fn list<'a>(map: &'a mut Value, field: &str) -> Result<&'a mut Vec<Value>> {
    if map[field].is_null() {
        map[field] = json!([]);
    }
    let list = map[field].as_array_mut();
    list.with_context(|| format!("in the pod template, {field} must be a list"))
}

fn map(pairs: &[(String, String)]) -> Value {
    json!(pairs.iter().cloned().collect::<BTreeMap<_, _>>())
}

/// Drops what stands for a flag that was not given.
fn prune(value: &mut Value) {
    if let Some(fields) = value.as_object_mut() {
        fields.values_mut().for_each(prune);
        fields
            .retain(|_, value| ![json!(null), json!(false), json!([]), json!({})].contains(value));
    }
}

/// The kubelet would expand `$(NAME)`, and turn `$$` into `$`.
fn literal(word: &str) -> String {
    let mut escaped = String::new();
    for (at, c) in word.char_indices() {
        escaped.push(c);
        if c == '$' && word[at + 1..].starts_with(['$', '(']) {
            escaped.push('$');
        }
    }
    escaped
}

pub const NAME_LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
pub const SUFFIX_LENGTH: usize = 5;

/// Like the API server's `generateName`, but known before the session exists: its folder needs it.
pub fn new_name(subject: &str) -> String {
    let last = subject.rsplit('/').next().unwrap_or_default();
    let stem = last
        .split([':', '@'])
        .next()
        .unwrap_or_default()
        .to_lowercase();
    let mut stem = stem.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    stem.truncate(40);
    let stem = Some(stem.trim_matches('-')).filter(|stem| !stem.is_empty());
    let letters = (0..SUFFIX_LENGTH).filter_map(|_| fastrand::choice(NAME_LETTERS).copied());
    let letters: String = letters.map(char::from).collect();
    format!("{}-{letters}", stem.unwrap_or("session"))
}
