//! `arm -f` and `disarm -f`: manifests in, manifests out.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gpuprof_session::armed::own_command;
use gpuprof_session::arming;
use gpuprof_session::json::{items, name, words};
use serde_json::Value;

use super::change::{Change, asks_for_gpu};
use super::flags::How;
use super::images::Finder;
use super::shapes::{Place, group, places};
use crate::answer::Answer;
use crate::cluster::ClusterFlags;
use crate::{output, yaml};

const TRAINER: &str = "trainer.kubeflow.org";
const TRAINERS_COMMAND: &str = "/spec/trainer/command";

pub async fn arm(file: Option<&Path>, how: &How, connection: &ClusterFlags) -> Result<Answer> {
    let mut objects = read(file)?;
    let mut finder = Finder::new(connection);
    let mut notes = Vec::new();
    for object in &mut objects {
        for place in places(object) {
            let (template, title) = (place.read(object), title(object, Some(&place)));
            if arming::is_armed(&template) && !how.is_given() {
                notes.push(format!("{title} is armed already."));
            } else if is_wanted(&template, how) {
                let change = change(object, &template, how);
                let change = change.with_context(|| format!("cannot arm {title}"))?;
                let images = finder.find(&template, &change.choices, false).await?;
                place.write(object, change.armed(&images, None)?);
                notes.push(format!("Armed container {} of {title}.", change.container));
            }
        }
    }
    for index in 0..objects.len() {
        let (job, title) = (&objects[index], title(&objects[index], None));
        let command = trainers_command(job, &objects);
        if let Some(command) = command.with_context(|| format!("cannot arm {title}"))? {
            objects[index]["spec"]["trainer"]["command"] = command;
            notes.push(format!("Armed the command of {title}."));
        }
    }
    let none = match &how.container {
        Some(name) if notes.is_empty() => bail!("no pod template has a container {name}"),
        _ => {
            "Nothing was armed: no pod template asks for a GPU. --container names one that has it otherwise."
        }
    };
    print(&objects, &notes, none)
}

pub fn disarm(file: Option<&Path>) -> Result<Answer> {
    let mut objects = read(file)?;
    let mut notes = Vec::new();
    for object in &mut objects {
        for place in places(object) {
            let mut template = place.read(object);
            if arming::disarm(&mut template).is_some() {
                place.write(object, template);
                notes.push(format!("Disarmed {}.", title(object, Some(&place))));
            }
        }
        let title = title(object, None);
        if is_train_job(object)
            && let Some(command) = object.pointer_mut(TRAINERS_COMMAND)
            && let (prefix, own) = split(command)
            && !prefix.is_empty()
        {
            *command = own.into();
            notes.push(format!("Disarmed {title}."));
        }
    }
    print(&objects, &notes, "Nothing was armed.")
}

fn is_wanted(template: &Value, how: &How) -> bool {
    let mut containers = items(&template["spec"]["containers"]);
    match &how.container {
        Some(wanted) => containers.any(|it| name(it) == wanted),
        None => arming::is_armed(template) || containers.any(|it| asks_for_gpu(&it["resources"])),
    }
}

/// Minds what the object's controller does to a template.
fn change(object: &Value, template: &Value, how: &How) -> Result<Change> {
    let kind = object["kind"].as_str().unwrap_or_default();
    ensure!(
        group(object) != "serving.kserve.io" || !kind.ends_with("ServingRuntime"),
        "a runtime cannot have init containers: leave it out, and arm the InferenceService that uses it"
    );
    let keeps_command = [object, template].iter().any(|it| {
        let note = it["metadata"]["annotations"]["ray.io/overwrite-container-cmd"].as_str();
        note.is_some_and(|it| it.eq_ignore_ascii_case("true"))
    });
    Change::of(template, how, group(object) == "ray.io" && !keeps_command)
}

fn is_train_job(object: &Value) -> bool {
    group(object) == TRAINER && object["kind"] == "TrainJob"
}

/// A TrainJob's pods come from its runtime, but its own command takes the place of the runtime's. Returns that
/// command armed as the runtime's is, if it has one.
fn trainers_command(job: &Value, objects: &[Value]) -> Result<Option<Value>> {
    if !is_train_job(job) {
        return Ok(None);
    }
    let (trainer, reference) = (&job["spec"]["trainer"], &job["spec"]["runtimeRef"]);
    let kind = reference["kind"]
        .as_str()
        .unwrap_or("ClusterTrainingRuntime");
    let runtimes = objects
        .iter()
        .filter(|it| it["kind"] == kind && name(&it["metadata"]) == name(reference));
    let templates =
        runtimes.flat_map(|runtime| places(runtime).into_iter().map(|it| it.read(runtime)));
    let mut prefixes = templates.filter_map(|template| {
        let node = items(&template["spec"]["containers"]).find(|it| name(it) == "node")?;
        Some(split(&node["command"]).0)
    });
    let Some(prefix) = prefixes.find(|it| !it.is_empty()) else {
        ensure!(
            !asks_for_gpu(&trainer["resourcesPerNode"]),
            "its pods come from {kind} {}: put that in the same input, and pass --container node",
            name(reference)
        );
        return Ok(None);
    };
    let own = split(&trainer["command"]).1;
    ensure!(
        own != ["tune", "run"],
        "Trainer completes the command `tune run` only as it stands: give the whole command"
    );
    Ok((!own.is_empty()).then(|| [prefix, own].concat().into()))
}

/// The words of a command that start the runner, and its own.
fn split(command: &Value) -> (Vec<Value>, Vec<Value>) {
    let all = Vec::from_iter(words(command));
    let ours = own_command(&all).map_or(0, |own| all.len() - own.len());
    let mut prefix = Vec::from_iter(items(command).cloned());
    let own = prefix.split_off(ours);
    (prefix, own)
}

fn title(object: &Value, place: Option<&Place>) -> String {
    let kind = object["kind"].as_str().unwrap_or("an object");
    let title = format!("{kind} {}", name(&object["metadata"]));
    match place.map_or("", |it| &it.pointer) {
        "" | "/spec/template" => title,
        pointer => format!("{title} at {}", pointer.replace('/', ".")),
    }
}

fn read(file: Option<&Path>) -> Result<Vec<Value>> {
    let read = || -> Result<_> {
        let objects = match file.filter(|path| *path != "-") {
            Some(path) => yaml::read(std::fs::File::open(path)?),
            None => yaml::read(io::stdin()),
        }?;
        let is_manifest = !objects.is_empty() && objects.iter().all(Value::is_object);
        ensure!(
            is_manifest,
            "it must hold Kubernetes objects, in YAML or JSON"
        );
        Ok(objects)
    };
    read().with_context(|| file.unwrap_or(Path::new("-")).display().to_string())
}

/// Only once all is well, so that a pipe into kubectl applies all or nothing.
fn print(objects: &[Value], notes: &[String], none: &str) -> Result<Answer> {
    let documents: Result<Vec<_>, _> = objects.iter().map(serde_saphyr::to_string).collect();
    io::stdout().write_all(documents?.join("---\n").as_bytes())?;
    match notes {
        [] => output::warn(none),
        _ => output::warn(&notes.join("\n")),
    }
    Ok(Answer::Fine)
}
