//! `gpuprof history`: who paused which node's monitoring, and when.

use anyhow::{Result, anyhow};
use futures::TryStreamExt;
use gpuprof_crds::{HoldSession, ProfilingHold, ProfilingHoldSpec};
use gpuprof_results::table::Table;
use itertools::Itertools;
use jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::json;

use crate::answer::Answer;
use crate::cluster::{self, ClusterFlags};
use crate::output::{self, OutputFormat};
use crate::session::describe;
use crate::values;

const UNKNOWN: &str = "unknown";

#[derive(clap::Args)]
#[command(
    after_help = "Holds are kept for 90 days: at most 1,000 of a node, and 10,000 in all. Times are in UTC.
The user is unknown for a session that was not created by this command, unless it has the
annotation gpuprof.dev/user: SESSION/USER.

Examples:
  gpuprof history
  gpuprof history gpu-7 --since 7d -o wide"
)]
pub struct Args {
    /// Only this node, which need not exist any more
    #[arg(value_parser = values::object_name)]
    node: Option<String>,
    /// Only the holds that lasted into this much of the past, such as 12h or 7d
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    since: Option<u32>,
    /// Output format; wide adds the pause methods and the hold's id
    #[arg(long, short, value_enum, default_value_t)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ClusterFlags,
}

#[derive(Serialize)]
struct Hold {
    id: String,
    #[serde(flatten)]
    spec: ProfilingHoldSpec,
}

/// It needs no operator, so it also works once gpuprof is uninstalled.
pub async fn run(args: &Args) -> Result<Answer> {
    let api = Api::<ProfilingHold>::all(args.connection.client().await?);
    let params = ListParams {
        field_selector: (args.node.as_ref()).map(|name| format!("spec.node={name}")),
        ..ListParams::default()
    };
    let records = gpuprof_cluster::pages(api, params).try_concat().await;
    let now = Timestamp::now();
    let holds = chosen(records.map_err(explain)?, args.since, now);
    if holds.is_empty() && args.output.is_for_people() {
        let place = args.node.as_deref().unwrap_or("any node");
        let time = args.since.map_or("", |_| " in that time");
        output::warn(&format!("No hold is recorded for {place}{time}."));
        return Ok(Answer::Fine);
    }
    output::print(args.output, &json!({"holds": holds}), || {
        table(&holds, args.output == OutputFormat::Wide, now)
    })?;
    Ok(Answer::Fine)
}

fn explain(error: kube::Error) -> anyhow::Error {
    match &error {
        kube::Error::Api(status) if status.is_forbidden() => anyhow!(
            "{}\nThe history names every tenant, so it is for admins. `gpuprof list` shows what your own sessions paused.",
            status.message
        ),
        kube::Error::Api(status) if status.code == 404 => anyhow!(
            "this cluster keeps no history of holds: install or upgrade the gpuprof chart and its CRDs"
        ),
        _ => cluster::explain(error),
    }
}

/// Oldest first.
fn chosen(records: Vec<ProfilingHold>, since: Option<u32>, now: Timestamp) -> Vec<Hold> {
    let is_recent = |record: &ProfilingHold| {
        let spec = &record.spec;
        let end = match &spec.ended_at {
            None if spec.overdue => now,
            end => end.as_ref().unwrap_or(&spec.deadline).0,
        };
        since.is_none_or(|since| now.as_second() - end.as_second() <= since.into())
    };
    let holds = records.into_iter().filter(is_recent).map(|record| Hold {
        id: record.name_any(),
        spec: record.spec,
    });
    holds.sorted_by_key(|it| it.spec.started_at.0).collect()
}

/// A hold has a row for each of its sessions.
fn table(holds: &[Hold], wide: bool, now: Timestamp) -> String {
    let mut rows: Vec<(&Hold, Option<&HoldSession>)> = Vec::new();
    for hold in holds {
        let sessions = &hold.spec.sessions;
        rows.extend((0..sessions.len().max(1)).map(|index| (hold, sessions.get(index))));
    }
    let mut table = Table::of(rows);
    table.column("STARTED", |(hold, _)| {
        hold.spec.started_at.0.strftime("%a %F %TZ").to_string()
    });
    table.column("NODE", |(hold, _)| &hold.spec.node);
    table.column("PAUSED", |(hold, _)| length(&hold.spec, now));
    table.column("COLLECTORS", |(hold, _)| {
        let names = hold.spec.paused.iter().map(|it| &it.collector);
        names.unique().join(",")
    });
    table.column("SESSION", |(_, session)| {
        session.map_or(UNKNOWN.into(), |it| format!("{}/{}", it.namespace, it.name))
    });
    table.column("USER", |(_, session)| {
        session.and_then(|it| it.user.as_deref()).unwrap_or(UNKNOWN)
    });
    if wide {
        table.column("METHODS", |(hold, _)| {
            let methods = hold.spec.paused.iter().map(|it| &it.method);
            methods.unique().join(",")
        });
        table.column("HOLD", |(hold, _)| &hold.id);
    }
    table.text()
}

fn length(hold: &ProfilingHoldSpec, now: Timestamp) -> String {
    let until = |end: Timestamp| describe::span(end.as_second() - hold.started_at.0.as_second());
    match (&hold.ended_at, hold.overdue) {
        (Some(end), false) => until(end.0),
        (Some(end), true) => until(end.0) + " (overdue)",
        (None, true) => "not restored".into(),
        (None, false) if now <= hold.deadline.0 => until(now) + " so far",
        // Its agent has not reported the end, and may have gone with the node.
        (None, false) => UNKNOWN.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record() -> ProfilingHold {
        serde_json::from_str(include_str!("../../crds/tests/format-1/hold.json")).unwrap()
    }

    fn at(time: &str) -> Timestamp {
        format!("2026-01-06T{time}Z").parse().unwrap()
    }

    #[test]
    fn each_session_has_a_row_and_what_is_not_known_says_so() {
        let (now, mut bare) = (at("12:00:00"), record());
        bare.spec.sessions.clear();
        bare.spec.started_at.0 = at("09:00:00");
        (bare.spec.ended_at, bare.spec.overdue) = (None, false);
        let text = table(&chosen(vec![record(), bare], None, now), false, now);
        let words = |row: &str| row.split_whitespace().join(" ");
        let shared = "Tue 2026-01-06 10:00:00Z gpu-7 4m30s (overdue) gpu-operator-dcgm-exporter";
        assert_eq!(
            text.lines().skip(1).map(words).collect_vec(),
            [
                "Tue 2026-01-06 09:00:00Z gpu-7 unknown gpu-operator-dcgm-exporter unknown unknown"
                    .into(),
                format!("{shared} ml/train ada@example.com"),
                format!("{shared} serving/vllm unknown"),
            ]
        );
    }

    #[test]
    fn a_hold_without_an_end_runs_only_until_its_deadline() {
        for (overdue, now, expected) in [
            (false, "10:02:00", "2m so far"),
            (false, "10:20:00", "unknown"),
            (true, "10:20:00", "not restored"),
        ] {
            let mut hold = record().spec;
            (hold.ended_at, hold.overdue) = (None, overdue);
            assert_eq!(length(&hold, at(now)), expected);
        }
    }

    #[test]
    fn since_goes_by_a_holds_end() {
        let count = |since| chosen(vec![record()], Some(since), at("10:05:30")).len();
        assert_eq!([59, 60].map(count), [0, 1]);
    }
}
