//! Tells the runner which variables come from Secrets.
//!
//! gpuprof may not read a Secret, so only the kubelet knows the names that `envFrom` brings. The init container
//! that installs the runner is given the same references under a prefix, and writes down the names that it got.

use serde_json::{Value, json};

use crate::arming::{append, items, name};

pub const PREFIX: &str = "GPUPROF_SECRET_";

/// Gives `init` the Secrets that `container` takes variables from. None of them can keep `init` from starting.
pub fn mirror(container: &Value, init: &mut Value) {
    let mut add = |list: &str, entry: Value| append(&mut init[list], [entry]);
    for source in items(&container["envFrom"]) {
        if let Some(secret) = source["secretRef"].get("name") {
            let prefix = PREFIX.to_owned() + source["prefix"].as_str().unwrap_or_default();
            let secret = json!({"name": secret, "optional": true});
            add("envFrom", json!({"prefix": prefix, "secretRef": secret}));
        }
    }
    for variable in items(&container["env"]) {
        if variable["valueFrom"]["secretKeyRef"].is_object() {
            add("env", json!({"name": PREFIX.to_owned() + name(variable)}));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_secrets_are_mirrored_and_none_is_required() {
        let container = json!({
            "env": [
                {"name": "PLAIN", "value": "1"},
                {"name": "PIN", "valueFrom": {"secretKeyRef": {"name": "a", "key": "pin"}}},
            ],
            "envFrom": [{"configMapRef": {"name": "b"}}, {"prefix": "DB_", "secretRef": {"name": "c"}}],
        });
        let mut init = json!({"env": [{"name": "OWN"}]});
        mirror(&container, &mut init);
        let secret = json!({"name": "c", "optional": true});
        let expected = json!({
            "env": [{"name": "OWN"}, {"name": "GPUPROF_SECRET_PIN"}],
            "envFrom": [{"prefix": "GPUPROF_SECRET_DB_", "secretRef": secret}],
        });
        assert_eq!(init, expected);
        let mut init = json!({});
        mirror(&json!({}), &mut init);
        assert_eq!(init, json!({}));
    }
}
