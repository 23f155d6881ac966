//! `gpuprof nodes` for a user who may not read nodes. The operator answers two dry runs, which go
//! by the rules of the user's namespace and say nothing of other tenants.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use gpuprof_crds::Preview;
use gpuprof_diagnosis::{Finding, State};
use gpuprof_results::figures::or_dash;
use gpuprof_results::table::Table;
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::cluster::ClusterFlags;
use crate::output::{self, OutputFormat};
use crate::run::dry_run;
use crate::session::{self, Sessions};
use crate::values;

const PROFILERS: [&str; 2] = ["ncu", "nsys"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Overview {
    namespace: String,
    /// A preview lists only the best of these.
    node_count: u32,
    nodes: Vec<NodeView>,
    /// By profiler: why it can run on no node.
    causes: BTreeMap<&'static str, Finding>,
}

#[derive(Default, Serialize)]
struct NodeView {
    name: String,
    model: Option<String>,
    #[serde(flatten)]
    profilers: BTreeMap<&'static str, Chance>,
}

/// What a session with one profiler would meet on one node.
#[derive(Serialize)]
struct Chance {
    state: State,
    capability: Option<String>,
    pauses: Vec<String>,
    cause: Option<Finding>,
}

pub async fn show(
    connection: &ClusterFlags,
    node: Option<&str>,
    selector: Option<&str>,
    format: OutputFormat,
) -> Result<Answer> {
    let labels = node_selector(selector)?;
    let mut sessions = Sessions::unchecked(connection).await?;
    sessions.from_flags = true;
    let mut previews = Vec::new();
    for profiler in PROFILERS {
        let mut question = dry_run::plain_session(profiler, labels.clone());
        if let Some(node) = node {
            question["spec"]["template"]["spec"]["nodeName"] = json!(node);
        }
        let answer = (dry_run::ask(&sessions, &question).await)
            .context("you may not list profilingnodes, and a dry run in their place failed")?;
        let preview = session::status(&answer).preview;
        previews.push((profiler, preview.context("the operator gave no preview")?));
    }
    let overview = join(sessions.namespace(), previews);
    output::print(format, &overview, || for_people(&overview))?;
    let chances = overview.nodes.iter().flat_map(|it| it.profilers.values());
    Ok(Answer::for_best_node(chances.map(|it| it.state).min()))
}

fn node_selector(selector: Option<&str>) -> Result<Value> {
    let term = |term: &str| {
        let pair = values::key_value(&term.replace("==", "=")).ok();
        let pair = pair.filter(|(key, _)| !key.ends_with('!'));
        let (key, value) = pair.ok_or_else(|| {
            anyhow!("without the right to list nodes, -l takes only KEY=VALUE, and not {term}")
        })?;
        Ok((key, json!(value.trim())))
    };
    let terms = selector.into_iter().flat_map(|it| it.split_terminator(','));
    terms.map(term).collect::<Result<_>>().map(Value::Object)
}

fn join(namespace: &str, previews: Vec<(&'static str, Preview)>) -> Overview {
    let (mut nodes, mut causes) = (BTreeMap::<String, NodeView>::new(), BTreeMap::new());
    let node_count = previews.iter().map(|(_, it)| it.node_count).max();
    for (profiler, preview) in previews {
        causes.extend(preview.cause.map(|cause| (profiler, cause)));
        for node in preview.nodes {
            let pauses = node.pauses.into_iter().map(|it| it.collector);
            let chance = Chance {
                state: node.state,
                capability: node.capability,
                pauses: pauses.unique().collect(),
                cause: node.cause,
            };
            let view = nodes.entry(node.name.clone()).or_default();
            (view.name, view.model) = (node.name, node.model.or(view.model.take()));
            view.profilers.insert(profiler, chance);
        }
    }
    Overview {
        namespace: namespace.to_owned(),
        node_count: node_count.unwrap_or_default(),
        nodes: nodes.into_values().collect(),
        causes,
    }
}

fn for_people(overview: &Overview) -> String {
    let (nodes, causes) = (&overview.nodes, &overview.causes);
    let mut table = Table::of(nodes);
    table.column("NODE", |node| &node.name);
    table.column("GPU", |node| or_dash(node.model.as_ref()));
    for profiler in PROFILERS {
        table.column(&profiler.to_uppercase(), |node| {
            let state = node.profilers.get(profiler).map(|it| it.state);
            let state = state.or(causes.get(profiler).map(|_| State::Blocked));
            or_dash(state.map(|it| it.as_str()))
        });
    }
    table.column("NCU NEEDS", |node| {
        let ncu = node.profilers.get("ncu");
        or_dash(ncu.and_then(|it| it.capability.as_ref()))
    });
    table.column("NCU PAUSES", |node| {
        let pauses = node.profilers.get("ncu").map(|it| it.pauses.join(","));
        or_dash(pauses.filter(|it| !it.is_empty()))
    });
    let mut text = table.text();
    if let more @ 1.. = (overview.node_count as usize).saturating_sub(nodes.len()) {
        text += &format!("and {more} more: name one, or choose with -l\n");
    }
    let general = causes.iter().map(|(it, cause)| (it.to_string(), cause));
    let on_nodes = nodes.iter().flat_map(|node| {
        (node.profilers.iter())
            .filter_map(|(it, on)| Some((format!("{it} on {}", node.name), on.cause.as_ref()?)))
    });
    for (place, cause) in general
        .chain(on_nodes)
        .unique_by(|it| it.1.code.to_string())
    {
        text += &format!("\n{place}: {}", output::finding(cause));
    }
    text + &format!(
        "\nThis is for a plain pod with one GPU in namespace {}. For your own, add --dry-run to `run`.",
        overview.namespace
    )
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn a_node_shows_each_profiler_and_no_pod() {
        let pauses = json!([{"collector": "dcgm", "pod": "monitoring/exporter"}]);
        let pausable =
            json!({"name": "a", "state": "Pausable", "capability": "SYS_ADMIN", "pauses": pauses});
        let ready = json!({"name": "a", "state": "Ready", "model": "L20"});
        let refused = json!({"code": "PodSecurityRefused", "summary": "No."});
        for (ncu, row, rest) in [
            (
                json!({"nodeCount": 3, "nodes": [pausable]}),
                "a L20 Pausable Ready SYS_ADMIN dcgm",
                "and 2 more",
            ),
            (
                json!({"nodeCount": 0, "cause": refused}),
                "a L20 Blocked Ready - -",
                "ncu: PodSecurityRefused",
            ),
        ] {
            let nsys = json!({"nodeCount": 1, "nodes": [ready]});
            let previews = [("ncu", ncu), ("nsys", nsys)];
            let previews = previews.map(|(name, it)| (name, from_value(it).unwrap()));
            let overview = join("team", previews.into());
            let text = for_people(&overview);
            let words = text.lines().nth(1).unwrap().split_whitespace().join(" ");
            assert!(words == row && text.contains(rest), "{text}");
            assert!(!json!(overview).to_string().contains("monitoring"));
        }
    }

    #[test]
    fn a_selector_is_taken_only_if_a_pod_can_have_it() {
        let selector = |text| node_selector(Some(text)).ok();
        assert_eq!(selector("a=b, c==d"), Some(json!({"a": "b", "c": "d"})));
        assert_eq!(["a!=b", "a", "a in (b)"].map(selector), [None, None, None]);
    }
}
