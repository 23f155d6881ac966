//! `run --dry-run`: the session's YAML, where it could run, and what it would pause.

use std::time::Duration;

use anyhow::{Context, Result};
use gpuprof_crds::{Preview, PreviewPause};
use gpuprof_diagnosis::State;
use gpuprof_results::figures::or_dash;
use gpuprof_results::table::Table;
use itertools::Itertools;
use kube::ResourceExt;
use kube::api::DeleteParams;
use serde_json::{Value, json};

use super::manifest;
use super::printer::Printer;
use crate::answer::Answer;
use crate::output;
use crate::screen::Screen;
use crate::session::watch::until_over;
use crate::session::{self, Session, Sessions, describe};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum DryRun {
    Server,
    Client,
    #[value(hide = true)]
    None,
}

pub async fn on_server(
    sessions: &Sessions,
    mut manifest: Value,
    printer: &mut Printer,
) -> Result<Answer> {
    sessions.create(&manifest, true).await?;
    let answer = ask(sessions, &manifest).await?;
    let status = session::status(&answer);
    let preview =
        (status.preview.as_ref()).context("the operator gave no preview: use --dry-run=client")?;
    let yaml = printer.document(&manifest)?;
    let limit = describe::pause_limit(&answer).unwrap_or_default();
    let stored = answer.status.unwrap_or_default();
    manifest["status"] = json!({"preview": stored.preview});
    if let Some(seconds) = stored.max_pause_seconds {
        manifest["status"]["maxPauseSeconds"] = json!(seconds);
    }
    // As comments, so that the whole output is still the manifest.
    printer.add(manifest, || {
        let text = limit + &describe::changes(&status) + &for_people(preview);
        let comment = |line| format!("# {line}").trim_end().to_owned();
        format!("{yaml}\n{}", text.lines().map(comment).join("\n"))
    })?;
    Ok(Answer::for_best_node(
        preview.nodes.first().map(|best| best.state),
    ))
}

/// A session for [`ask`], about a plain pod on the nodes with these labels.
pub fn plain_session(profiler: &str, node_selector: Value) -> Value {
    let container = json!({"name": "main", "image": "none", "command": ["none"]});
    let pod = json!({"containers": [container], "nodeSelector": node_selector});
    manifest::with_spec(json!({profiler: {}, "template": {"spec": pod}}))
}

/// Only the operator may read nodes, so it is asked through a session that starts nothing.
pub async fn ask(sessions: &Sessions, manifest: &Value) -> Result<Session> {
    let question = sessions.create(&preview_only(manifest), false).await?;
    let (name, screen) = (question.name_any(), Screen::new());
    let answer = until_over(sessions, question, &screen);
    let answer = tokio::time::timeout(TIMEOUT, answer).await;
    sessions
        .api
        .delete(&name, &DeleteParams::default())
        .await
        .ok();
    answer
        .ok()
        .context("gpuprof's operator does not answer: tell an admin, or use --dry-run=client")?
}

/// The time to live removes it if this command is interrupted.
fn preview_only(manifest: &Value) -> Value {
    let mut session = manifest.clone();
    session["metadata"] = json!({"name": manifest::new_name("dry-run")});
    let harmless = json!({"dryRun": true, "ttlSecondsAfterFinished": 60});
    json_patch::merge(&mut session["spec"], &harmless);
    session
}

fn for_people(preview: &Preview) -> String {
    if let Some(cause) = &preview.cause {
        return format!("It could not start now. {}", output::finding(cause));
    }
    let mut table = Table::of(&preview.nodes);
    table.column("NODE", |node| &node.name);
    table.column("STATE", |node| node.state.as_str());
    table.column("GPU", |node| or_dash(node.model.as_ref()));
    table.column("CAPABILITY", |node| or_dash(node.capability.as_ref()));
    table.column("WOULD PAUSE", |node| match &node.pauses[..] {
        [] if node.state == State::Unknown => "unknown".into(),
        [] => "nothing".into(),
        pauses => pauses.iter().map(collector).join("\n"),
    });
    let mut text = format!(
        "Nothing was started. The enabled nodes that fit, whether or not a GPU is free now:\n{}",
        table.text()
    );
    if let more @ 1.. = (preview.node_count as usize).saturating_sub(preview.nodes.len()) {
        text += &format!("and {more} more\n");
    }
    let explained = |cause| {
        let there = (preview.nodes.iter()).filter(|node| node.cause.as_ref() == Some(cause));
        let names = there.map(|node| &node.name).join(", ");
        format!("\nOn {names}: {}", output::finding(cause))
    };
    let causes = preview.nodes.iter().flat_map(|node| &node.cause);
    text + &causes.map(explained).unique().join("")
}

fn collector(pause: &PreviewPause) -> String {
    match (&pause.pod, &pause.unit) {
        (Some(pod), _) => format!("{} (pod {pod})", pause.collector),
        (None, Some(unit)) => format!("{} (unit {unit})", pause.collector),
        (None, None) => pause.collector.clone(),
    }
}
