//! The variables and flags by which the ranks of a job find each other, also inside a shell's script.

use std::collections::BTreeMap;

use gpuprof_session::rendezvous::{host, is_local, is_own};
use itertools::Itertools;
use regex::Captures;
use serde_json::{Value, json};

use super::names::{GAP, HEADLESS, LOOPBACK, NAMES, REFERENCE, Role, SETTING, SHORT_FLAGS};
use crate::session::copy::downward;
use crate::session::json::{fields, items, items_mut, name, named, take_items, text, words};

/// What a job of one pod has room for.
#[derive(Clone, Copy)]
struct Room {
    gpus: u64,
    replicas: u64,
}

impl Room {
    /// The pod keeps as many of its own replicas as fit.
    fn of(gpus: u64, all: &[Setting]) -> Self {
        let last = |role| numbers(all, role).last();
        let each = last(Role::Gpus).map_or(1, |it| it.unwrap_or(gpus).max(1));
        let local = last(Role::LocalReplicas).flatten();
        let replicas = local.unwrap_or(1).min(gpus / each).max(1);
        Self { gpus, replicas }
    }
}

pub struct Setting {
    role: Role,
    /// Its value, as far as that can be worked out.
    value: String,
    /// For the evidence.
    pub shown: String,
    /// Whether the overrides set it, so that it is not ours to change.
    pub is_given: bool,
}

impl Setting {
    /// The upper end, if it is a range.
    fn number(&self) -> Option<u64> {
        self.value.rsplit(':').next()?.parse().ok()
    }

    pub fn says_one(&self) -> bool {
        [Role::Nodes, Role::World].contains(&self.role) && self.number() == Some(1)
    }

    /// A pod with several GPUs may start all of the world's processes itself, but not if it is given a later rank.
    pub fn says_several(&self, gpus: u64, all: &[Self]) -> bool {
        let own = |rank: Option<u64>| if rank > Some(0) { 1 } else { gpus };
        let exceeds = |limit| self.number() > Some(limit);
        match self.role {
            Role::Nodes => exceeds(1),
            Role::NodeRank => exceeds(0),
            Role::World => numbers(all, Role::Rank).map(own).any(exceeds),
            Role::Replicas => numbers(all, Role::LocalReplicas).flatten().any(exceeds),
            Role::Cluster => self.names_others(),
            _ => false,
        }
    }

    /// Whether it is a rank that the job is too small to have.
    pub fn is_beyond(&self, all: &[Self]) -> bool {
        let mut sizes = numbers(all, Role::World).flatten();
        self.role == Role::Rank && sizes.any(|size| self.number() >= Some(size))
    }

    pub fn suggests_several(&self) -> bool {
        self.remote_host().is_some() || self.role == Role::Nodes && self.number().is_none()
    }

    pub fn remote_host(&self) -> Option<&str> {
        // Other values of such a flag name no host: env://, a file, or a way to initialise weights.
        let is_url = self.shown.to_lowercase().replace('-', "_");
        let is_url = is_url.contains("init_method") || is_url.contains("dist_url");
        let is_address =
            self.role == Role::Address && (!is_url || self.value.starts_with("tcp://"));
        Some(host(&self.value)).filter(|host| is_address && !is_local(host))
    }

    fn names_others(&self) -> bool {
        match serde_json::from_str::<Value>(&self.value) {
            Ok(config) => {
                let hosts = fields(&config["cluster"]).flat_map(|it| items(it.1));
                hosts.count() > 1
            }
            Err(_) => !is_own(&self.value),
        }
    }

    /// Its value in a job of one pod. With no `room`, only the address changes.
    fn alone(&self, room: Option<Room>) -> Option<String> {
        if let Some(host) = self.remote_host() {
            return Some(match host.contains(['$', '`']) {
                true => self
                    .value
                    .rsplit_once(':')
                    .filter(|(_, port)| port.is_empty() || port.parse::<u16>().is_ok())
                    .map_or(LOOPBACK.into(), |(_, port)| format!("{LOOPBACK}:{port}")),
                false => self.value.replacen(host, LOOPBACK, 1),
            });
        }
        let new = match (self.role, room?) {
            (Role::Nodes | Role::MaybeNodes | Role::World | Role::Stages, _) => "1".into(),
            (Role::NodeRank | Role::Rank, _) => "0".into(),
            (Role::Backend, _) if self.value.starts_with("etcd") => "c10d".into(),
            (Role::Replicas | Role::LocalReplicas, room) => room.replicas.to_string(),
            (Role::Gpus, Room { gpus, .. }) if self.number().is_none_or(|number| number > gpus) => {
                gpus.to_string()
            }
            _ => return None,
        };
        Some(new)
    }
}

/// The number that each setting with this role has, if it has one.
fn numbers(all: &[Setting], role: Role) -> impl Iterator<Item = Option<u64>> {
    let with_role = all.iter().filter(move |it| it.role == role);
    with_role.map(Setting::number)
}

/// A ConfigMap may hold any variable. A Secret is taken to hold none of ours.
pub fn has_unread_variables(container: &Value) -> bool {
    items(&container["envFrom"]).any(|source| source["configMapRef"].is_object())
}

/// What is known of a container's variables, as they are set one after another.
struct Scope<'a> {
    /// What the overrides say of the container.
    given: &'a Value,
    /// Where in `command` the arguments begin.
    args_at: usize,
    values: BTreeMap<String, String>,
    is_complete: bool,
    is_vllm: bool,
    command: String,
}

impl<'a> Scope<'a> {
    fn of(container: &Value, given: &'a Value) -> Self {
        let own = ["HOSTNAME", "hostname"].map(|name| (name.into(), "localhost".into()));
        Self {
            given,
            args_at: items(&container["command"])
                .map(|it| text(it).len() + GAP.len())
                .sum(),
            values: own.into(),
            is_vllm: words(container)
                .chain([text(&container["image"])])
                .any(|it| it.contains("vllm") || it.contains("-parallel-size")),
            is_complete: !has_unread_variables(container),
            command: words(container).join(GAP),
        }
    }

    fn expand(&self, text: &str) -> String {
        let expanded = REFERENCE.replace_all(text.trim_matches(['"', '\'']), |found: &Captures| {
            let name = [1, 2, 4].into_iter().find_map(|group| found.get(group));
            let value = name.and_then(|name| self.values.get(name.as_str()));
            let default = found
                .get(3)
                .filter(|_| self.is_complete)
                .map(|it| it.as_str());
            (value.map(String::as_str).or(default))
                .unwrap_or(&found[0])
                .to_owned()
        });
        expanded.into_owned()
    }

    fn variable(&mut self, variable: &Value, metadata: &Value) -> Option<Setting> {
        let (name, field) = (name(variable), &variable["valueFrom"]["fieldRef"]);
        let value = match text(&field["fieldPath"]) {
            _ if variable["valueFrom"].is_null() => self.expand(text(&variable["value"])),
            "status.podIP" | "metadata.name" => "localhost".into(),
            _ => downward::read(metadata, field).unwrap_or_else(|| format!("${name}")),
        };
        self.values.insert(name.to_owned(), value.clone());
        let role = self.role(name).filter(|_| name == name.to_uppercase())?;
        // An address may hold a password.
        let shown = match role == Role::Cluster || value.contains('@') {
            true => name.to_owned(),
            false => format!("{name}={value}"),
        };
        let is_given = named(&self.given["env"], name).is_object();
        Some(Setting {
            role,
            value,
            shown,
            is_given,
        })
    }

    fn word(&mut self, found: &Captures) -> Option<Setting> {
        let key = found["key"].trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        let value = self.expand(&found["value"]).replace(['"', '\''], "");
        if !key.starts_with('-') {
            self.values.insert(key.to_owned(), value.clone());
        }
        // A call is a line of some other language.
        let role = self
            .role(key)
            .filter(|it| *it != Role::Cluster && found.name("call").is_none())?;
        let shown = format!("{key}={value}");
        let in_args = found.name("key")?.start() >= self.args_at;
        let is_given = self.given[if in_args { "args" } else { "command" }].is_array();
        Some(Setting {
            role,
            value,
            shown,
            is_given,
        })
    }

    fn role(&self, key: &str) -> Option<Role> {
        if let Some((_, role)) = SHORT_FLAGS.iter().find(|(flag, _)| *flag == key) {
            return self.is_vllm.then_some(*role);
        }
        let plain = key.trim_start_matches('-').replace('-', "_").to_lowercase();
        let plain = plain.strip_prefix("pet_").unwrap_or(&plain);
        let (role, _) = NAMES
            .iter()
            .find(|(_, names)| names.split_whitespace().any(|it| it == plain))?;
        let says = |words: &[&str]| words.iter().any(|word| self.command.contains(word));
        match role {
            Role::MaybeNodes if says(&["deepspeed", "fabric", "lightning"]) => Some(Role::Nodes),
            Role::Rank if key == "--rank" && !says(&["--world_size", "--world-size"]) => None,
            // Kubeflow's name for JAX's processes, of which a pod has one.
            Role::Gpus if key == "NUM_PROCESSES" && !says(&["accelerate"]) => Some(Role::World),
            role => Some(*role),
        }
    }
}

/// `given` is the container in the overrides, or null. `metadata` is the pod's.
pub fn read(container: &Value, given: &Value, metadata: &Value) -> Vec<Setting> {
    let mut scope = Scope::of(container, given);
    let variables = items(&container["env"]).filter_map(|it| scope.variable(it, metadata));
    let mut found: Vec<Setting> = variables.collect();
    let command = scope.command.clone();
    found.extend((SETTING.captures_iter(&command)).filter_map(|it| scope.word(&it)));
    found
}

/// Gives the container its own address, and with `gpus` makes it a whole job on that many. Returns the changes.
pub fn rewrite(
    container: &mut Value,
    given: &Value,
    metadata: &Value,
    gpus: Option<u64>,
) -> Vec<String> {
    let room = gpus.map(|gpus| Room::of(gpus, &read(container, given, metadata)));
    let (mut scope, mut changes) = (Scope::of(container, given), Vec::new());
    let mut change = |setting: &Setting| {
        let new = setting
            .alone(room)
            .filter(|new| !setting.is_given && *new != setting.value)?;
        changes.push(format!("changed {} to {new}", setting.shown));
        Some(new)
    };
    let mut removed = Vec::new();
    for variable in items_mut(container, "env") {
        let Some(setting) = scope.variable(variable, metadata) else {
            continue;
        };
        if setting.role == Role::Cluster && gpus.is_some() && !setting.is_given {
            removed.push(name(variable).to_owned());
        } else if let Some(new) = change(&setting) {
            *variable = json!({"name": variable["name"], "value": new});
        }
    }
    take_items(container, "/env", |it| removed.contains(&name(it).into()));

    let before = scope.command.clone();
    let after = SETTING.replace_all(&before, |found: &Captures| {
        match scope.word(found).and_then(|setting| change(&setting)) {
            Some(new) => format!("{}{}{new}", &found["head"], &found["key"]),
            None => found[0].to_owned(),
        }
    });
    let mut words = after.split(GAP);
    for field in ["command", "args"] {
        if let Some(list) = container.get_mut(field).and_then(Value::as_array_mut) {
            let pairs = list.iter_mut().zip(&mut words);
            pairs
                .filter(|(word, _)| word.is_string())
                .for_each(|(word, new)| *word = json!(new));
            if gpus.is_some() && scope.is_vllm && !given[field].is_array() && drop_headless(list) {
                removed.push("--headless".into());
            }
        }
    }
    changes.extend(removed.iter().map(|it| format!("removed {it}")));
    changes
}

/// Returns whether it was there, as a word or in a script.
fn drop_headless(words: &mut Vec<Value>) -> bool {
    let was_there = words.iter().any(|word| HEADLESS.is_match(text(word)));
    words.retain(|word| word != "--headless");
    for word in words {
        if let Value::String(script) = word {
            *script = HEADLESS.replace_all(script, "$1").into_owned();
        }
    }
    was_there
}
