//! `gpuprof rerun`: a new session with an earlier one's spec, which flags may change.

use anyhow::{Result, ensure};
use gpuprof_crds::SessionFile;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::manifest::{NAME_LETTERS, SUFFIX_LENGTH, container, with_spec};
use crate::session::Session;

/// The labels stay, so that it belongs to the same sweep. An owner or a GitOps tool's notes must not.
pub fn base(earlier: &Session, image: Option<&str>) -> Result<Value> {
    let (name, mut spec) = (earlier.name_any(), earlier.spec.clone());
    ensure!(
        spec["manual"].is_null(),
        "{name} only held the counters for a profiler of yours: use `hold` again"
    );
    json_patch::merge(&mut spec, &json!({"cancel": null, "dryRun": null}));
    if let Some(image) = image {
        ensure!(
            spec["template"].is_object(),
            "{name} takes its image from a workload, so --image cannot change it"
        );
        let named = spec["container"].clone();
        container(&mut spec["template"], &named)?["image"] = json!(image);
    }
    let mut new = with_spec(spec);
    new["metadata"] =
        json!({"generateName": format!("{}-", stem(&name)), "labels": earlier.labels()});
    Ok(new)
}

/// Without the letters that were added to it, so that names do not grow with each run.
fn stem(name: &str) -> &str {
    let is_added =
        |end: &str| end.len() == SUFFIX_LENGTH && end.bytes().all(|it| NAME_LETTERS.contains(&it));
    let parts = name.rsplit_once('-').filter(|(_, end)| is_added(end));
    parts.map_or(name, |(stem, _)| stem)
}

/// The earlier session's files, with those that `--file` names in their place or beside them.
pub fn files(earlier: &Session, given: Vec<SessionFile>) -> Result<Vec<SessionFile>> {
    let files: Option<Vec<SessionFile>> = serde_json::from_value(earlier.spec["files"].clone())?;
    let mut files = files.unwrap_or_default();
    files.retain(|old| given.iter().all(|new| new.path != old.path));
    files.extend(given);
    Ok(files)
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    fn session(spec: Value) -> Session {
        let metadata = json!({"name": "app-b2c4d", "uid": "1", "labels": {"a": "b"}, "annotations": {"c": "d"}});
        from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    #[test]
    fn only_the_spec_and_the_labels_are_carried_over() {
        let pod =
            |image| json!({"spec": {"containers": [{"name": "a"}, {"name": "b", "image": image}]}});
        let earlier = session(json!({"cancel": true, "container": "b", "template": pod("old")}));
        let new = base(&earlier, Some("new")).unwrap();
        assert_eq!(
            new["metadata"],
            json!({"generateName": "app-", "labels": {"a": "b"}})
        );
        assert_eq!(
            new["spec"],
            json!({"container": "b", "template": pod("new")})
        );
        assert_eq!(stem("my-train"), "my-train");
        for (field, words) in [("manual", "`hold`"), ("copyOf", "--image")] {
            let refusal = base(&session(json!({field: {}})), Some("new")).unwrap_err();
            assert!(refusal.to_string().contains(words), "{refusal}");
        }
    }

    #[test]
    fn a_file_replaces_only_the_one_at_its_path() {
        let file = |path, text| json!({"path": path, "text": text});
        let earlier = session(json!({"files": [file("a", "1"), file("b", "2")]}));
        let all = files(&earlier, vec![from_value(file("a", "3")).unwrap()]).unwrap();
        let texts: Vec<_> = all.iter().flat_map(|it| it.text.as_deref()).collect();
        assert_eq!(texts, ["2", "3"]);
    }
}
