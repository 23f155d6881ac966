//! Tells the runner which variables come from Secrets.
//!
//! gpuprof may not read a Secret, so only the kubelet knows the names that `envFrom` brings. The init container
//! that installs the runner is given the same references under a prefix, and writes down the names that it got.
//! The agent names the rest, from the pod as it runs: admission or a later edit may have added to it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::{append, items, name};

pub const PREFIX: &str = "GPUPROF_SECRET_";

/// A container's variables that come from Secrets, and that its init container cannot write down.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SecretVariables {
    pub names: Vec<String>,
    /// Of each `envFrom` that is not mirrored. Its keys are unknown, so any name that fits may be one.
    pub prefixes: Vec<String>,
}

impl SecretVariables {
    pub fn of(spec: &Value, container: &str) -> Self {
        let own = items(&spec["containers"]).find(|it| name(it) == container);
        let own = own.unwrap_or(&Value::Null);
        let is_mirrored = |(prefix, secret): &(&str, &str)| {
            let mut mirrored = items(&spec["initContainers"]).flat_map(sources);
            mirrored.any(|it| it.0.strip_prefix(PREFIX) == Some(prefix) && it.1 == *secret)
        };
        let named = items(&own["env"]).filter(|it| it["valueFrom"]["secretKeyRef"].is_object());
        let unknown = sources(own).filter(|it| !is_mirrored(it));
        Self {
            names: named.map(|it| name(it).into()).collect(),
            prefixes: unknown.map(|(prefix, _)| prefix.into()).collect(),
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.names.iter().any(|it| it == name)
            || self.prefixes.iter().any(|it| name.starts_with(it))
    }
}

/// Gives `init` the Secrets that `container` has in its `envFrom`. None of them can keep `init` from starting.
pub fn mirror(container: &Value, init: &mut Value) {
    for (prefix, secret) in sources(container) {
        let prefix = PREFIX.to_owned() + prefix;
        let secret = json!({"name": secret, "optional": true});
        let source = json!({"prefix": prefix, "secretRef": secret});
        append(&mut init["envFrom"], [source]);
    }
}

/// The prefix and the name of each Secret in a container's `envFrom`.
fn sources(container: &Value) -> impl Iterator<Item = (&str, &str)> {
    items(&container["envFrom"]).filter_map(|source| {
        let prefix = source["prefix"].as_str().unwrap_or_default();
        Some((prefix, source["secretRef"]["name"].as_str()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_secrets_are_mirrored_and_none_is_required() {
        let container = json!({
            "envFrom": [{"configMapRef": {"name": "b"}}, {"prefix": "DB_", "secretRef": {"name": "c"}}],
        });
        let mut init = json!({});
        mirror(&json!({}), &mut init);
        assert_eq!(init, json!({}));
        mirror(&container, &mut init);
        let secret = json!({"name": "c", "optional": true});
        let expected = json!({"envFrom": [{"prefix": "GPUPROF_SECRET_DB_", "secretRef": secret}]});
        assert_eq!(init, expected);
    }

    #[test]
    fn the_agent_names_what_was_added_after_the_mirror() {
        let mut main = json!({"name": "main", "envFrom": [{"secretRef": {"name": "a"}}]});
        let mut init = json!({});
        mirror(&main, &mut init);
        let added = [
            json!({"configMapRef": {"name": "b"}}),
            json!({"prefix": "DB_", "secretRef": {"name": "a"}}),
        ];
        // Some webhooks add to every container.
        append(&mut init["envFrom"], added.clone());
        append(&mut main["envFrom"], added);
        main["env"] = json!([
            {"name": "PLAIN", "value": "1"},
            {"name": "PIN", "valueFrom": {"secretKeyRef": {"name": "a", "key": "pin"}}},
        ]);
        let spec = json!({"initContainers": [init], "containers": [{"name": "other"}, main]});
        let told = SecretVariables::of(&spec, "main");
        let names = ["PIN", "DB_PIN", "PLAIN", "PINK"];
        assert_eq!(
            names.map(|it| told.contains(it)),
            [true, true, false, false]
        );
    }
}
