//! Conditions and Events. Both are output, derived from the status's other fields. No I/O.

use gpuprof_crds::condition::{COUNTERS_FREE, PROFILED, RELEASED, SCHEDULED, SUCCEEDED, reason};
use gpuprof_crds::{
    CaptureStage, CounterCheck, Paused, Phase, ProfilingSessionStatus, Release, whole_seconds,
};
use gpuprof_diagnosis::{Code, Finding};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::runtime::events::{Event, EventType};

/// The API server's limits for an Event's note and action.
const NOTE_BYTES: usize = 1024;
const ACTION_BYTES: usize = 128;

const TRUE: &str = "True";
const FALSE: &str = "False";
const UNKNOWN: &str = "Unknown";

/// A condition's status, reason and message.
type Statement = (&'static str, String, String);

fn state(status: &'static str, reason: &str, message: impl Into<String>) -> Statement {
    (status, reason.to_owned(), message.into())
}

fn failed(cause: &Finding) -> Statement {
    state(FALSE, cause.code.as_str(), &cause.summary)
}

/// A transition time changes only when its condition's status does.
pub fn with_conditions(
    mut status: ProfilingSessionStatus,
    generation: Option<i64>,
    now: Timestamp,
) -> ProfilingSessionStatus {
    let statements = [
        (SCHEDULED, Some(scheduled(&status))),
        (COUNTERS_FREE, counters_free(&status)),
        (PROFILED, Some(profiled(&status))),
        (RELEASED, Some(released(&status))),
        (SUCCEEDED, Some(succeeded(&status))),
    ];
    let condition = |(type_, statement): (&str, Option<Statement>)| {
        let old = status.condition(type_);
        let Some((value, reason, message)) = statement else {
            return old.cloned();
        };
        let since = old.filter(|old| old.status == value);
        Some(Condition {
            type_: type_.to_owned(),
            status: value.to_owned(),
            last_transition_time: since
                .map_or(whole_seconds(now), |it| it.last_transition_time.clone()),
            observed_generation: generation,
            reason,
            message,
        })
    };
    status.conditions = statements.into_iter().filter_map(condition).collect();
    status
}

fn scheduled(status: &ProfilingSessionStatus) -> Statement {
    let nodes = status.members.iter().filter_map(|it| it.node.as_ref());
    match (&status.node, &status.cause) {
        _ if status.members.len() > 1 => {
            let (pods, nodes) = (status.members.len(), nodes.unique().count());
            let plural = if nodes == 1 { "" } else { "s" };
            state(
                TRUE,
                SCHEDULED,
                format!("The {pods} pods are on {nodes} node{plural}."),
            )
        }
        (Some(node), _) => state(TRUE, SCHEDULED, format!("The pod is on {node}.")),
        (None, Some(cause)) => failed(cause),
        (None, None) => state(UNKNOWN, reason::PENDING, "Waiting for the scheduler."),
    }
}

/// None for a session that ran and was stored without `counters`. Its condition is left as it is.
fn counters_free(status: &ProfilingSessionStatus) -> Option<Statement> {
    const ABOUT_COUNTERS: [Code; 4] = [
        Code::COUNTERS_BUSY,
        Code::HOLDER_NOT_VISIBLE,
        Code::PAUSE_NOT_ALLOWED,
        Code::OBSERVE_ONLY,
    ];
    let (has_paused, names) = (!status.paused.is_empty(), names(&status.paused));
    Some(match (status.counters, &status.cause) {
        (Some(CounterCheck::NotNeeded), _) => {
            let message = "Tracing does not use the counters, so nothing was paused.";
            state(TRUE, reason::NOT_NEEDED, message)
        }
        (Some(CounterCheck::Free), _) if has_paused => {
            let message = format!("The counters were free after pausing {names}.");
            state(TRUE, reason::PAUSED, message)
        }
        (Some(CounterCheck::Free), _) => {
            let message = "The counters were free, so nothing was paused.";
            state(TRUE, reason::FREE, message)
        }
        (Some(CounterCheck::Untested), _) => {
            let message = "The counters could not be tested, and no collector was seen in the way.";
            state(UNKNOWN, reason::UNTESTED, message)
        }
        _ if status.started_at.is_some() => return None,
        (Some(CounterCheck::Waiting), Some(cause)) => failed(cause),
        (_, Some(cause)) if has_paused || ABOUT_COUNTERS.contains(&cause.code) => failed(cause),
        (Some(CounterCheck::Pausing), _) => {
            let message = format!("Waiting for {names} to release the counters.");
            state(FALSE, reason::PAUSING, message)
        }
        _ if never_came_to_a_launch(status) && status.phase >= Phase::Releasing => {
            let message = "The program came to no launch to profile, so nothing was paused.";
            state(UNKNOWN, reason::NOT_REACHED, message)
        }
        _ if status.phase.is_final() => {
            let message = "The session ended before the counters were tested.";
            state(UNKNOWN, reason::NOT_REACHED, message)
        }
        _ => match status.progress {
            Some(it) if it.stage == CaptureStage::Loading => {
                state(UNKNOWN, reason::LOADING, it.to_string())
            }
            Some(_) => state(UNKNOWN, reason::PENDING, "Waiting for the counters."),
            None if !status.members.is_empty() => {
                state(UNKNOWN, reason::PENDING, "Checking the pods.")
            }
            None => state(UNKNOWN, reason::PENDING, "Waiting for the pod to start."),
        },
    })
}

fn never_came_to_a_launch(status: &ProfilingSessionStatus) -> bool {
    (status.progress).is_some_and(|it| it.stage == CaptureStage::Loading)
}

fn profiled(status: &ProfilingSessionStatus) -> Statement {
    match (status.phase, &status.cause, &status.summary) {
        (Phase::Profiling, ..) if status.is_manual() => {
            let message = format!("The counters of {} are yours.", status.gpus.join(", "));
            state(UNKNOWN, reason::PROFILING, message)
        }
        (Phase::Profiling, ..) if status.members.len() > 1 => {
            let started = status
                .members
                .iter()
                .filter(|it| it.started_at.is_some())
                .count();
            let message = format!("Recording in {started} of {} pods.", status.members.len());
            state(UNKNOWN, reason::PROFILING, message)
        }
        (Phase::Profiling, ..) => {
            let running = || format!("The profiler is running on {}.", status.gpus.join(", "));
            let message = status.progress.map_or_else(running, |it| it.to_string());
            state(UNKNOWN, reason::PROFILING, message)
        }
        (Phase::Pending | Phase::Starting, ..) => {
            state(UNKNOWN, reason::PENDING, "The capture has not begun.")
        }
        (_, Some(cause), _) => failed(cause),
        (Phase::Releasing, None, _)
            if status.members.iter().any(|it| it.phase != Phase::Succeeded) =>
        {
            let message = match status.is_manual() {
                true => "The counters are being given back.",
                false => "The reports are being checked and stored.",
            };
            state(UNKNOWN, reason::COLLECTING, message)
        }
        _ if status.is_manual() => state(TRUE, PROFILED, "The counters were free throughout."),
        _ if status.members.len() > 1 => state(
            TRUE,
            PROFILED,
            format!("Each of the {} pods has a report.", status.members.len()),
        ),
        (_, None, Some(summary)) => {
            let message = format!("Kernel launches in the report: {}.", summary.launches);
            state(TRUE, PROFILED, message)
        }
        (_, None, None) => {
            let message = "The report is being checked and stored.";
            state(UNKNOWN, reason::COLLECTING, message)
        }
    }
}

fn released(status: &ProfilingSessionStatus) -> Statement {
    let away = names(status.paused.iter().filter(|it| !it.is_over()));
    let (no_agent, not_restored) = (Code::AGENT_UNAVAILABLE, Code::COLLECTOR_NOT_RESTORED);
    match (status.release, status.paused.is_empty()) {
        (None, _) => state(UNKNOWN, reason::PENDING, "The run has not ended."),
        (Some(Release::Complete), true) => {
            state(TRUE, reason::NOTHING_PAUSED, "Nothing was paused.")
        }
        (Some(Release::Complete), false) => {
            let message = format!("The pause of {} is over.", names(&status.paused));
            state(TRUE, reason::RESTORED, message)
        }
        (Some(Release::AgentUnavailable), true) => {
            let message = "No agent has confirmed that nothing is paused.";
            state(UNKNOWN, no_agent.as_str(), message)
        }
        (Some(Release::AgentUnavailable), false) => {
            let message = format!("No agent can confirm that {away} is back.");
            state(UNKNOWN, no_agent.as_str(), message)
        }
        (Some(Release::Unconfirmed), _) => state(
            UNKNOWN,
            reason::UNCONFIRMED,
            format!("The agent has no record of the pause, and has not yet seen {away} collect."),
        ),
        (Some(Release::NotRestored), _) => {
            let message = format!("{away} has not been seen to collect again.");
            state(FALSE, not_restored.as_str(), message)
        }
        (Some(Release::SharedPause), _) => state(
            FALSE,
            reason::SHARED_PAUSE,
            format!("Other sessions share the pause of {away}, which ends with the last of them."),
        ),
        (Some(Release::Restoring), _) => {
            let message = format!("Waiting for {away} to collect again.");
            state(FALSE, reason::RESTORING, message)
        }
        (Some(Release::Paused), _) => state(FALSE, reason::PAUSED, format!("{away} is paused.")),
    }
}

fn succeeded(status: &ProfilingSessionStatus) -> Statement {
    let phase = status.phase.to_string();
    match (status.phase.is_final(), &status.cause) {
        (false, _) => state(UNKNOWN, &phase, "The session has not finished."),
        (true, Some(cause)) => failed(cause),
        (true, None) => state(TRUE, SUCCEEDED, where_the_report_is(status)),
    }
}

fn where_the_report_is(status: &ProfilingSessionStatus) -> String {
    let place = match status.kept.as_ref().map(|it| (&it.nodes[..], &it.cause)) {
        None if status.is_manual() => return "A manual session keeps no report.".into(),
        None => "stored".to_owned(),
        Some((_, Some(cause))) if cause.code != Code::NO_SECOND_COPY => {
            return cause.summary.clone();
        }
        Some(([], _)) => "only on the members' own nodes, and goes with them".to_owned(),
        Some(([node], _)) => format!("only on {node}, and goes with that node"),
        Some((nodes, None)) => format!("on {}", nodes.join(" and ")),
        Some((nodes, Some(_))) => format!("on {}, but only one answers", nodes.join(" and ")),
    };
    format!("The report is {place}. Fetch it with `gpuprof download`.")
}

fn names<'a>(paused: impl IntoIterator<Item = &'a Paused>) -> String {
    let names = paused.into_iter().map(|it| &*it.collector);
    let names: Vec<&str> = names.unique().collect();
    if names.is_empty() {
        "the collector".to_owned()
    } else {
        names.join(" and ")
    }
}

/// One Event for each new cause, and for each step that a user would want to see.
pub fn events(before: &ProfilingSessionStatus, after: &ProfilingSessionStatus) -> Vec<Event> {
    use EventType::{Normal, Warning};
    let event = |type_: EventType, reason: &str, note: &str| Event {
        type_,
        reason: reason.to_owned(),
        note: Some(note[..note.floor_char_boundary(NOTE_BYTES)].to_owned()),
        action: after.phase.to_string(),
        secondary: None,
    };
    let mut events = Vec::new();
    if let Some(pod) = (after.pod.as_ref()).filter(|it| it.uid.is_none() && before.pod != after.pod)
    {
        let had_shell = before.pod.as_ref().is_some_and(|pod| pod.stand_in_shell);
        let why = if pod.stand_in_shell && !had_shell {
            "The profiler needs a /bin/sh that the image lacks"
        } else if pod.tool_image.is_none() && before.pod.iter().any(|it| it.tool_image.is_some()) {
            "The image has the profiler itself"
        } else {
            "The node needs another capability or profiler"
        };
        let note = format!("{why}, so the pod is made again (attempt {}).", pod.attempt);
        events.push(event(Normal, "PodReplaced", &note));
    }
    for paused in after.paused.iter().skip(before.paused.len()) {
        let note = format!("Pausing {} by {}.", paused.collector, paused.method);
        // Events that differ only in their note are counted as repeats of the first.
        let mut action = format!("Pause {} {}", paused.method, paused.collector);
        action.truncate(action.floor_char_boundary(ACTION_BYTES));
        events.push(Event {
            action,
            ..event(Normal, reason::PAUSING, &note)
        });
    }

    let pause_first = |it: &ProfilingSessionStatus| it.progress?.pause_first;
    if let Some(why) = pause_first(after).filter(|_| pause_first(before).is_none()) {
        events.push(event(Normal, "PauseFirst", &why.to_string()));
    }

    let became = |is: fn(&ProfilingSessionStatus) -> bool| is(after) && !is(before);
    let step = |type_, (_, reason, message): Statement| event(type_, &reason, &message);
    if became(|it| it.node.is_some()) {
        events.push(step(Normal, scheduled(after)));
    }
    if became(|it| it.started_at.is_some()) && after.counters != Some(CounterCheck::Untested) {
        events.extend(counters_free(after).map(|(.., note)| event(Normal, COUNTERS_FREE, &note)));
    }
    if became(|it| it.phase == Phase::Profiling)
        || became(|it| it.phase >= Phase::Releasing && it.cause.is_none() && it.summary.is_some())
    {
        events.push(step(Normal, profiled(after)));
    }
    if became(|it| it.stored_release() == Some(Release::NotRestored)) {
        events.push(step(Warning, released(after)));
    }
    if became(|it| it.stored_release() == Some(Release::Restoring)) || became(|it| it.is_released())
    {
        events.push(step(Normal, released(after)));
    }
    if became(|it| it.phase == Phase::Succeeded) {
        events.push(step(Normal, succeeded(after)));
    }
    let is_new = |cause: &&Finding| before.cause.iter().all(|old| old.code != cause.code);
    if let Some(cause) = after.cause.as_ref().filter(is_new) {
        let note = format!("{} {}", cause.summary, cause.fix);
        events.push(event(Warning, cause.code.as_str(), &note));
    }
    events
}

#[cfg(test)]
mod tests;
