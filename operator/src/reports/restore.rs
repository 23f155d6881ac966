//! Finds the earlier result of a session that is restored from a backup, so that it does not run again.

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{StreamExt, stream};
use gpuprof_crds::{
    Folder, Phase, ProfilingSession, ProfilingSessionStatus, RECORD_FILE, RESULT_ANNOTATION,
};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::contents::{Contents, in_time, is_object_name, read_whole};
use super::context::Reports;
use super::plan::ReportFiles;
use super::search::{Answer, first_found};
use crate::objects::{last_applied, locate_on_node};

const MAX_RECORD_BYTES: usize = 4 << 20;

/// The session as it is kept beside its files.
pub fn record(session: &ProfilingSession, status: &ProfilingSessionStatus, folder: &str) -> Bytes {
    let mut record = ProfilingSession::new(&session.name_any(), session.spec.clone());
    record.metadata.namespace = session.namespace();
    record.metadata.labels = session.metadata.labels.clone();
    let result = format!("{}/{folder}", session.name_any());
    (record.annotations_mut()).insert(RESULT_ANNOTATION.into(), result);
    record.status = Some(ProfilingSessionStatus {
        download: None,
        kept: None,
        ..status.clone()
    });
    json!(record).to_string().into()
}

/// Annotates a session that has run, since a restore drops the status and keeps the annotations.
pub async fn note_result(client: &Client, session: &ProfilingSession) {
    let status = session.status.as_ref();
    let has_run = status.is_some_and(|it| it.started_at.is_some() || it.phase.is_final());
    if !has_run || session.spec.is_dry_run() || noted(session).is_some() {
        return;
    }
    let (namespace, name) = (session.namespace().unwrap_or_default(), session.name_any());
    let folder = applied(session).unwrap_or(ReportFiles::of(&session.metadata, status).folder);
    let annotations = json!({RESULT_ANNOTATION: format!("{name}/{folder}")});
    let patch = json!({"metadata": {"uid": session.uid(), "annotations": annotations}});
    let api = Api::<ProfilingSession>::namespaced(client.clone(), &namespace);
    let params = PatchParams::default();
    // An admission rule that refuses this must not stop the session.
    if let Err(error) = (api.patch_metadata(&name, &params, &Patch::Merge(patch))).await {
        let error = gpuprof_cluster::describe(&error);
        tracing::warn!(namespace, name, error, "cannot annotate the session");
    }
}

/// The UID in the annotation. A saved session that is created under another name is meant to run.
fn noted(session: &ProfilingSession) -> Option<String> {
    session.own_annotation(RESULT_ANNOTATION).map(str::to_owned)
}

/// The UID in a manifest that was saved with `kubectl get` after the session ran, and then applied.
fn applied(session: &ProfilingSession) -> Option<String> {
    let manifest = last_applied(session);
    let (metadata, status) = (&manifest["metadata"], &manifest["status"]);
    let had_run = status["startedAt"].is_string() || status["finishedAt"].is_string();
    let uid = metadata["uid"].as_str()?;
    (had_run && metadata["name"] == session.name_any()).then(|| uid.to_owned())
}

/// The UID that this session had when it ran, if it has not begun under its present one.
pub fn earlier_uid(session: &ProfilingSession) -> Option<String> {
    let untouched = |it: &ProfilingSessionStatus| {
        it.phase == Phase::Pending && it.pod.is_none() && it.members.is_empty()
    };
    if session.spec.is_dry_run() || !session.status.as_ref().is_none_or(untouched) {
        return None;
    }
    let earlier = noted(session).or_else(|| applied(session));
    earlier.filter(|earlier| Some(earlier) != session.metadata.uid.as_ref())
}

/// The status that is recorded in `folder`. None only if every place that could have it has answered.
pub async fn find_result(
    reports: &Reports,
    session: &ProfilingSession,
    folder: &str,
) -> Answer<ProfilingSessionStatus> {
    if !is_object_name(folder) {
        return Ok(None);
    }
    let bucket = reports.reader.bucket.as_ref();
    let in_bucket = match bucket {
        Some(bucket) => in_time(bucket.read(folder, RECORD_FILE, 0)).await,
        None => Ok(None),
    };
    let moved_to = bucket.filter(|_| matches!(in_bucket, Ok(Some(_))));
    let answers = stream::iter([in_bucket.context("cannot reach the bucket")])
        .chain(stream::once(record_on_nodes(reports, session, folder)));
    let Some(record) = first_found(answers).await? else {
        return Ok(None);
    };
    let record = in_time(read_whole(record, MAX_RECORD_BYTES)).await?;
    let mut status = result_in(&record, session, folder);
    if let Some((status, bucket)) = status.as_mut().zip(moved_to) {
        for file in &mut status.artifacts {
            file.location = bucket.location(folder, file);
        }
    }
    Ok(status)
}

async fn record_on_nodes(
    reports: &Reports,
    session: &ProfilingSession,
    folder: &str,
) -> Answer<Contents> {
    let agents = reports.caches.agents.state();
    let (nodes, all_answered) = reports.with_view(|view| {
        let nodes = nodes_with_record(view.listings.copies(folder), session.namespace());
        (nodes, agents.iter().all(|pod| view.knows_all_of(&pod.node)))
    });
    let found = (reports.reader.ask_nodes(&nodes, folder, RECORD_FILE, 0)).await?;
    let is_sure = found.is_some() || all_answered && !agents.is_empty();
    ensure!(is_sure, "some nodes' agents have not answered");
    Ok(found)
}

/// Every copy must be this namespace's, so that one node cannot hand over another's files.
fn nodes_with_record(copies: &[(String, Folder)], namespace: Option<String>) -> Vec<String> {
    let is_theirs = |it: &Folder| it.namespace.is_none() || it.namespace == namespace;
    let agreed = copies.iter().all(|(_, it)| is_theirs(it));
    let recorded = copies.iter().filter(|(_, it)| agreed && it.has_record());
    recorded.map(|(node, _)| node.clone()).collect()
}

/// Anyone can name any folder in an annotation, so the record must be this session's own.
fn result_in(
    record: &[u8],
    session: &ProfilingSession,
    folder: &str,
) -> Option<ProfilingSessionStatus> {
    let record: ProfilingSession = serde_json::from_slice(record).ok()?;
    let is_own =
        record.namespace() == session.namespace() && record.name_any() == session.name_any();
    let mut status = record.status.filter(|it| is_own && it.phase.is_final())?;
    locate_on_node(&mut status, folder);
    Some(status)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;
    use crate::objects::LAST_APPLIED;

    fn session(namespace: &str, annotations: Value, status: Value) -> ProfilingSession {
        let metadata =
            json!({"name": "s", "namespace": namespace, "uid": "new", "annotations": annotations});
        from_value(json!({"metadata": metadata, "spec": {}, "status": status})).unwrap()
    }

    #[test]
    fn only_a_namesake_of_a_session_that_ran_is_taken_for_a_restored_one() {
        let noted = |value| json!({RESULT_ANNOTATION: value});
        let applied = |name, status: Value| {
            let manifest = json!({"metadata": {"name": name, "uid": "old"}, "status": status});
            json!({LAST_APPLIED: manifest.to_string()})
        };
        let (none, ended) = (Value::Null, json!({"finishedAt": "2026-01-01T00:00:00Z"}));
        for (annotations, status, expected) in [
            (noted("s/old"), &none, Some("old")),
            (noted("s/old"), &json!({"phase": "Pending"}), Some("old")),
            (noted("s/old"), &json!({"phase": "Succeeded"}), None),
            (noted("s/new"), &none, None),
            (noted("other/old"), &none, None),
            (applied("s", ended.clone()), &none, Some("old")),
            (applied("s", json!({"phase": "Pending"})), &none, None),
            (applied("other", ended), &none, None),
            (json!({}), &none, None),
        ] {
            let session = session("n", annotations.clone(), status.clone());
            assert_eq!(
                earlier_uid(&session).as_deref(),
                expected,
                "{annotations} {status}"
            );
        }
    }

    #[test]
    fn no_node_is_asked_for_a_record_if_one_says_that_the_folder_is_another_namespaces() {
        let (ours, unknown, other) = (Some("n"), None, Some("other"));
        for (copies, expected) in [
            ([("a", ours, true), ("b", unknown, true)], "a b"),
            ([("a", ours, false), ("b", ours, true)], "b"),
            ([("a", ours, true), ("b", other, false)], ""),
        ] {
            let copies = copies.map(|(node, namespace, has_record)| {
                let folder = Folder {
                    namespace: namespace.map(Into::into),
                    files: Vec::from_iter(has_record.then(|| (RECORD_FILE.into(), 1))),
                    ..Folder::default()
                };
                (node.to_owned(), folder)
            });
            let nodes = nodes_with_record(&copies, Some("n".into()));
            assert_eq!(nodes.join(" "), expected, "{copies:?}");
        }
    }

    #[test]
    fn a_record_gives_its_result_back_without_the_token_and_to_no_other_namespace() {
        let stored = include_str!("../../../crds/tests/format-1/session.json");
        let mut original: ProfilingSession = serde_json::from_str(stored).unwrap();
        (original.metadata.name, original.metadata.namespace) =
            (Some("s".into()), Some("n".into()));
        let status = original.status.clone().unwrap();
        let record = String::from_utf8(record(&original, &status, "old").into()).unwrap();
        assert!(!record.contains(&status.download.unwrap().token));
        let created = serde_json::from_str(&record).unwrap();
        assert_eq!(noted(&created).as_deref(), Some("old"));

        let result = |namespace| {
            result_in(
                record.as_bytes(),
                &session(namespace, json!({}), Value::Null),
                "old",
            )
        };
        let back = result("n").unwrap();
        assert_eq!((back.phase, back.summary), (status.phase, status.summary));
        assert_eq!(
            back.artifacts[1].location,
            "node://node1/old/report.ncu-rep"
        );
        assert_eq!(result("other"), None);
    }
}
