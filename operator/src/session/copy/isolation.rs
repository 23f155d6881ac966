//! Whether a pod with other labels is bound by the same policies as the original.

use std::collections::BTreeSet;

use gpuprof_crds::SESSION_LABEL;
use gpuprof_crds::collector::Labels;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde_json::Value;

use super::draft::Original;
use crate::session::json::{items, name, take, text};

/// How other kinds of policy test a label without naming its whole value.
const VALUELESS_TESTS: [&str; 6] = [
    "Exists",
    "DoesNotExist",
    "has",
    "contains",
    "starts",
    "ends",
];

const NEGATIONS: [&str; 4] = ["!", "NotIn", "not in", "DoesNotExist"];

/// None for a null selector, which selects nothing.
pub fn selector(value: &Value) -> Option<Selector> {
    let parsed: LabelSelector = serde_json::from_value(value.clone()).ok()?;
    parsed.try_into().ok()
}

pub fn title(object: &Value) -> String {
    format!("{} {}", text(&object["kind"]), name(&object["metadata"]))
}

struct Policy {
    title: String,
    pods: Selector,
    /// Its spec but for `podSelector`. Two policies with equal rules stand in for each other.
    rules: Value,
    peers: Vec<Selector>,
}

/// A policy's type, the field that has its rules, and the one that has a rule's peers.
const DIRECTIONS: [(&str, &str, &str); 2] =
    [("Ingress", "ingress", "from"), ("Egress", "egress", "to")];

impl Policy {
    /// What it allows in a direction. None if it does not isolate its pods in that one.
    fn allows(&self, kind: &str, field: &str) -> Option<impl Iterator<Item = &Value>> {
        let isolates = match self.rules["policyTypes"].as_array() {
            Some(kinds) => kinds.iter().any(|it| it == kind),
            None => kind == "Ingress" || self.rules[field].is_array(),
        };
        isolates.then_some(items(&self.rules[field]))
    }
}

/// A plugin's or a mesh's policy. Each has its own language, so we only look for the labels among its words.
struct Other {
    title: String,
    words: BTreeSet<String>,
    /// It may bind pods whose labels it does not name.
    is_broad: bool,
}

impl Other {
    fn of(object: &Value) -> Self {
        // Cilium's may have several specs.
        let specs = items(&object["specs"]).chain(object.get("spec"));
        let (mut words, mut is_broad) = (BTreeSet::new(), false);
        for spec in specs {
            collect_words(spec, &mut words);
            let mut subjects = ["endpointSelector", "selector", "appliedTo", "subject"].iter();
            is_broad |= !subjects.any(|field| needs_label(&spec[field]));
        }
        Self {
            title: title(object),
            words,
            is_broad,
        }
    }

    fn names(&self, key: &str, value: &str) -> bool {
        let has = |word: &str| self.words.contains(word);
        has(key) && (has(value) || VALUELESS_TESTS.into_iter().any(has))
    }
}

/// Whether a selector, in any policy's language, takes only pods that have some label.
fn needs_label(selector: &Value) -> bool {
    let has_any = |text: &str, words: &[&str]| words.iter().any(|word| text.contains(word));
    let is_of_pod = |key: &str| !has_any(&key.to_lowercase(), &["namespace", "serviceaccount"]);
    !has_any(&selector.to_string(), &NEGATIONS)
        && match selector {
            Value::String(text) => !text.is_empty() && !text.contains("all()") && is_of_pod(text),
            Value::Array(list) => !list.is_empty() && list.iter().all(needs_label),
            Value::Object(map) => match map.get("key") {
                Some(key) => is_of_pod(text(key)),
                None => map
                    .iter()
                    .any(|(key, it)| is_of_pod(key) && needs_label(it)),
            },
            _ => false,
        }
}

pub struct Isolation<'a> {
    original: &'a Labels,
    policies: Vec<Policy>,
    others: Vec<Other>,
}

impl<'a> Isolation<'a> {
    pub fn of(labels: &'a Labels, original: &Original) -> Self {
        let policy = |object: &Value| {
            let mut rules = object["spec"].clone();
            take(&mut rules, |field| field == "podSelector");
            let all = items(&rules["ingress"]).chain(items(&rules["egress"]));
            let peers = all.flat_map(|rule| items(&rule["from"]).chain(items(&rule["to"])));
            let peers = peers.filter_map(|peer| selector(&peer["podSelector"]));
            Policy {
                title: title(object),
                pods: selector(&object["spec"]["podSelector"]).unwrap_or_default(),
                peers: peers.collect(),
                rules,
            }
        };
        Self {
            original: labels,
            policies: original.network_policies.iter().map(policy).collect(),
            others: original.other_policies.iter().map(Other::of).collect(),
        }
    }

    /// A policy that binds the original, or may.
    pub fn any_binding(&self) -> Option<&str> {
        let is_named = |by: &Other| self.original.iter().any(|(key, it)| by.names(key, it));
        let plain = self.binding(self.original).map(|it| it.title.as_str());
        let others = self.others.iter().filter(|it| it.is_broad || is_named(it));
        plain.chain(others.map(|it| it.title.as_str())).next()
    }

    /// How a copy with these labels would be less isolated, if it would.
    pub fn loss(&self, labels: &Labels) -> Option<String> {
        let (copy, baseline) = (in_session(labels), in_session(self.original));
        let has_rules =
            |labels: &Labels, of: &Policy| self.binding(labels).any(|it| it.rules == of.rules);
        if let Some(lost) = self.binding(self.original).find(|it| !has_rules(&copy, it)) {
            return Some(format!(
                "{} (selecting {}) would not bind it",
                lost.title, lost.pods
            ));
        }
        if let Some(wider) = self.widening(&copy) {
            return Some(wider);
        }
        // Otherwise, a policy that selects every session's pod is meant to apply to copies too.
        let is_new = |it: &&Policy| !has_rules(&baseline, it) && !has_rules(self.original, it);
        let admits = |policy: &&Policy| {
            let mut peers = policy.peers.iter();
            peers.any(|peer| peer.matches(&copy) && !peer.matches(&baseline))
        };
        let gained = self.binding(&copy).find(is_new);
        if let Some(policy) = gained.or_else(|| self.policies.iter().find(admits)) {
            return Some(format!(
                "{} would apply to it, and not to the original",
                policy.title
            ));
        }
        let pairs = self.original.iter().chain(labels);
        let mut changed = pairs.filter(|(key, _)| self.original.get(*key) != labels.get(*key));
        changed.find_map(|(key, value)| {
            let other = self.others.iter().find(|it| it.names(key, value))?;
            Some(format!("{} names the label {key}", other.title))
        })
    }

    /// Policies add up, so one more can allow traffic that the original's deny.
    fn widening(&self, copy: &Labels) -> Option<String> {
        DIRECTIONS.into_iter().find_map(|(kind, field, peers)| {
            let own = self
                .binding(self.original)
                .filter_map(|it| it.allows(kind, field));
            let own: Vec<Vec<&Value>> = own.map(Iterator::collect).collect();
            let is_allowed = |rule: &Value| {
                let covers = |own: &&Value| {
                    includes(&own[peers], &rule[peers]) && includes(&own["ports"], &rule["ports"])
                };
                own.is_empty() || own.iter().flatten().any(covers)
            };
            let wider = self
                .binding(copy)
                .find(|it| !it.allows(kind, field).into_iter().flatten().all(is_allowed))?;
            Some(format!(
                "{} (selecting {}) would allow it {field} that the original is denied",
                wider.title, wider.pods
            ))
        })
    }

    /// Whether other pods' policies still let the copy reach what the original reaches.
    pub fn keeps_access(&self, labels: &Labels) -> bool {
        let copy = in_session(labels);
        let mut peers = self.policies.iter().flat_map(|policy| &policy.peers);
        peers.all(|peer| peer.matches(&copy) || !peer.matches(self.original))
    }

    fn binding(&self, labels: &Labels) -> impl Iterator<Item = &Policy> {
        self.policies.iter().filter(|it| it.pods.matches(labels))
    }
}

/// Of a rule's peers or ports, where an empty list stands for all.
fn includes(outer: &Value, inner: &Value) -> bool {
    let is_all = |list| items(list).next().is_none();
    is_all(outer) || !is_all(inner) && items(inner).all(|it| items(outer).any(|other| other == it))
}

pub fn in_session(labels: &Labels) -> Labels {
    let mut labels = labels.clone();
    labels.insert(SESSION_LABEL.into(), String::new());
    labels
}

fn collect_words(value: &Value, words: &mut BTreeSet<String>) {
    let is_gap = |c: char| !c.is_ascii_alphanumeric() && !"-_./".contains(c);
    match value {
        Value::String(text) => words.extend(text.split(is_gap).map(str::to_owned)),
        Value::Array(list) => list.iter().for_each(|it| collect_words(it, words)),
        Value::Object(map) => map.iter().for_each(|(key, it)| {
            words.extend(key.split(is_gap).map(str::to_owned));
            collect_words(it, words);
        }),
        _ => {}
    }
}
