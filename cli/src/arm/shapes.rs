//! Finds the pod templates in an object of any kind, by their shape. No I/O.

use gpuprof_session::json::{items, name};
use serde_json::{Value, json};

/// Where an object describes a pod, as a JSON pointer.
pub struct Place {
    pub pointer: String,
    shape: Shape,
}

enum Shape {
    /// `metadata` and `spec`.
    Template,
    /// A pod's spec alone.
    Spec,
    /// One of KServe's: a pod's spec with its one container, which has no name, under this field.
    Inline(String),
}

const INLINE_NAME: &str = "kserve-container";

pub fn group(object: &Value) -> &str {
    let version = object["apiVersion"].as_str().unwrap_or_default();
    version.split_once('/').unwrap_or_default().0
}

pub fn places(object: &Value) -> Vec<Place> {
    let mut found = Vec::new();
    // A session's template is profiled already, and a CRD's are only defaults and examples.
    if !["gpuprof.dev", "apiextensions.k8s.io"].contains(&group(object)) {
        search(object, String::new(), &mut found);
    }
    if group(object) == "serving.kserve.io" && object["kind"] == "InferenceService" {
        for part in ["predictor", "transformer", "explainer"] {
            let pointer = format!("/spec/{part}");
            let mut fields = object["spec"][part].as_object().into_iter().flatten();
            let inline =
                fields.find(|(_, it)| it["resources"].is_object() || it["command"].is_array());
            if let Some((field, _)) = inline {
                // Any `containers` beside it are sidecars.
                found.retain(|place| place.pointer != pointer);
                let shape = Shape::Inline(field.clone());
                found.push(Place { pointer, shape });
            }
        }
    }
    found
}

fn search(value: &Value, pointer: String, found: &mut Vec<Place>) {
    let is_spec = |it: &Value| items(&it["containers"]).any(Value::is_object);
    let mut inside = |key: &str, child| {
        let key = key.replace('~', "~0").replace('/', "~1");
        search(child, format!("{pointer}/{key}"), found);
    };
    let shape = match value {
        _ if pointer == "/status" => return,
        _ if is_spec(&value["spec"]) => Shape::Template,
        Value::Object(fields) => {
            // KServe's workerSpec is a pod within a pod's spec.
            fields.iter().for_each(|(key, child)| inside(key, child));
            if !is_spec(value) {
                return;
            }
            Shape::Spec
        }
        _ => return (items(value).enumerate()).for_each(|(at, it)| inside(&at.to_string(), it)),
    };
    found.push(Place { pointer, shape });
}

impl Place {
    /// As a template, whatever its shape.
    pub fn read(&self, object: &Value) -> Value {
        let mut value = object.pointer(&self.pointer).cloned().unwrap_or_default();
        match &self.shape {
            Shape::Template => return value,
            Shape::Spec => {}
            Shape::Inline(field) => {
                let mut own = value[field].clone();
                if name(&own).is_empty() {
                    own["name"] = json!(INLINE_NAME);
                }
                let others = items(&value["containers"]).cloned();
                value["containers"] = [own].into_iter().chain(others).collect();
            }
        }
        json!({"spec": value})
    }

    /// Takes a changed template from [`Self::read`].
    pub fn write(&self, object: &mut Value, mut template: Value) {
        let Some(value) = object.pointer_mut(&self.pointer) else {
            return;
        };
        *value = match &self.shape {
            Shape::Template => template,
            Shape::Spec => template["spec"].take(),
            Shape::Inline(field) => {
                let mut spec = template["spec"].take();
                let mut containers = items(&spec["containers"]).cloned();
                let mut own = containers.next().unwrap_or_default();
                let others = Value::from_iter(containers);
                put_back(&mut own, "name", &value[field]);
                spec[field] = own;
                if others[0].is_null() {
                    put_back(&mut spec, "containers", value);
                } else {
                    spec["containers"] = others;
                }
                spec
            }
        };
    }
}

fn put_back(owner: &mut Value, field: &str, original: &Value) {
    if let Some(fields) = owner.as_object_mut() {
        fields.remove(field);
        fields.extend(original.get(field).map(|it| (field.to_owned(), it.clone())));
    }
}
