//! The lists of a pod's JSON. One that is missing counts as empty.

use serde_json::Value;

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn name(entry: &Value) -> &str {
    entry["name"].as_str().unwrap_or_default()
}

pub fn words(list: &Value) -> impl Iterator<Item = &str> {
    items(list).map(|word| word.as_str().unwrap_or_default())
}

pub(crate) fn append(list: &mut Value, added: impl IntoIterator<Item = Value>) {
    *list = items(list).cloned().chain(added).collect();
}
