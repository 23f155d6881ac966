mod lock;

use gpuprof_diagnosis::Code;
use serde_json::{Value, from_value, json};

use super::recording::LINGER;
use super::*;
use crate::pace::Seen;
use crate::wire::{FileKind, Launches, LoadEnd};

const LIMIT: u64 = 600;
const STOP: Event = Event::Request(Request::Stop);

fn plan(profiler: Value, has_load: bool) -> Plan {
    let load = has_load.then(|| json!({"command": ["client"]}));
    from_value(json!({"profiler": profiler, "load": load})).unwrap()
}

fn ncu() -> Plan {
    plan(json!({"ncu": {}}), false)
}

fn with_load() -> Plan {
    plan(json!({"ncu": {}}), true)
}

fn prepare() -> Event {
    Event::Request(Request::Prepare {
        prefix: vec!["env".into()],
        image: Some("app:1".into()),
        gpus: vec!["GPU-1".into()],
        secrets: Default::default(),
    })
}

fn checked() -> Event {
    Event::Checked {
        release: "2025.3.1".into(),
        counts: Counts {
            enough: Some(40),
            stop_after: Some(40),
        },
        has_lock: true,
    }
}

fn open(seconds: u64) -> Event {
    Event::Request(Request::Open { seconds })
}

fn look(launches: u64) -> Look {
    Look {
        seen: Seen {
            launches,
            signs: launches,
        },
        ..Look::default()
    }
}

fn launched(launches: u64) -> Event {
    Event::Tick(look(launches))
}

fn exited(load_started: bool) -> Event {
    Event::Exited(Exit {
        code: Some(9),
        load_started,
        ..Exit::default()
    })
}

/// Every event of a session that goes well, in order.
fn whole_session() -> Vec<Event> {
    vec![
        Event::AgentConnected,
        prepare(),
        checked(),
        open(LIMIT),
        Event::Started,
        exited(true),
        Event::Request(Request::Pack),
        Event::Packed(Report::Empty, Vec::new()),
        Event::Request(Request::Send {
            kind: FileKind::Log,
        }),
        Event::Request(Request::Dismiss),
    ]
}
/// How many of those events lead to each state.
const CHECKING: usize = 2;
const READY: usize = 3;
const STARTING: usize = 4;
const PROFILING: usize = 5;
const PACKED: usize = 8;

fn after(plan: &Plan, events: usize) -> Runner {
    let mut runner = Runner::new(plan);
    for event in whole_session().into_iter().take(events) {
        runner.step(event, Duration::ZERO);
    }
    runner
}

/// Plays `events` at their seconds against a profiler that ignores the stop, with a tick each second.
/// Returns the seconds of the stop and the kill, and the outcome.
fn play(plan: &Plan, events: &[(u64, Event)]) -> (u64, u64, Outcome) {
    let (mut runner, mut stops) = (after(plan, PROFILING), Vec::new());
    for second in 0..2 * LIMIT {
        let now = Duration::from_secs(second);
        let due = events.iter().filter(|(at, _)| *at == second);
        for event in due.map(|(_, it)| it.clone()).chain([launched(0)]) {
            let effects = runner.step(event, now);
            stops.extend(effects.contains(&Effect::Stop).then_some(second));
            if effects.contains(&Effect::Kill) {
                assert_eq!(stops.len(), 1, "{events:?}");
                return (stops[0], second, outcome(&runner.step(exited(true), now)));
            }
        }
    }
    panic!("never killed: {events:?}");
}

fn outcome(effects: &[Effect]) -> Outcome {
    match effects {
        [Effect::Announce(Stage::Ended { outcome }), ..] => outcome.clone(),
        _ => panic!("{effects:?}"),
    }
}

#[test]
fn a_session_goes_through_each_stage_and_announces_it_once_it_is_reached() {
    let mut runner = Runner::new(&ncu());
    let steps = whole_session().into_iter();
    let effects: Vec<_> = steps
        .flat_map(|event| runner.step(event, Duration::ZERO))
        .collect();
    let outcome = Outcome {
        exit_code: Some(9),
        ..Outcome::default()
    };
    let expected = [
        Effect::Announce(Stage::Waiting),
        Effect::Check {
            prefix: vec!["env".into()],
            gpus: vec!["GPU-1".into()],
            secrets: Default::default(),
        },
        Effect::Announce(Stage::Ready {
            tool: "2025.3.1".into(),
            order: Order::PauseLate,
        }),
        Effect::Start {
            order: Order::PauseFirst,
        },
        Effect::Announce(Stage::Profiling {
            turn: 1,
            launches: Launches {
                done: 0,
                of: Some(40),
            },
        }),
        Effect::Announce(Stage::Ended {
            outcome: outcome.clone(),
        }),
        Effect::Pack {
            outcome: outcome.clone(),
            image: Some("app:1".into()),
        },
        Effect::Announce(Stage::Packed {
            outcome,
            report: Report::Empty,
            files: Vec::new(),
        }),
        Effect::Send(FileKind::Log),
        Effect::Exit,
    ];
    assert_eq!(effects, expected);
}

#[test]
fn an_agent_that_restarts_learns_the_stage_and_may_repeat_any_request() {
    let session = whole_session();
    let (mut reference, mut announced) = (Runner::new(&ncu()), Vec::new());
    for done in 1..=PACKED {
        let effects = reference.step(session[done - 1].clone(), Duration::ZERO);
        if matches!(effects[..], [Effect::Announce(_)]) {
            announced = effects;
        }
        let mut runner = after(&ncu(), done);
        for event in &session[1..done] {
            assert_eq!(
                runner.step(event.clone(), Duration::ZERO),
                [],
                "{done}: {event:?}"
            );
        }
        assert_eq!(
            runner.step(Event::AgentConnected, Duration::ZERO),
            announced
        );
    }
}

#[test]
fn nothing_starts_after_a_refusal() {
    for state in [CHECKING, STARTING] {
        let (mut runner, cause) = (after(&ncu(), state), Finding::from(Code::TOOL_NOT_FOUND));
        let effects = runner.step(Event::Failed(cause.clone()), Duration::ZERO);
        assert_eq!(effects, [Effect::Announce(Stage::Refused { cause })]);
        for request in [prepare(), open(LIMIT), Event::Request(Request::Pack)] {
            assert_eq!(runner.step(request, Duration::ZERO), []);
        }
    }
}

#[test]
fn the_runner_never_exits_while_its_profiler_runs() {
    for done in 0..=PACKED {
        let step = |event| after(&ncu(), done).step(event, Duration::ZERO);
        let effects = [Event::Request(Request::Dismiss), Event::Terminated].map(step);
        if done == PROFILING {
            assert_eq!(effects, [vec![], vec![Effect::Stop]]);
        } else {
            assert_eq!(effects, [[Effect::Exit], [Effect::Abort]]);
        }
    }
    let mut runner = after(&ncu(), PROFILING);
    runner.step(Event::Terminated, Duration::ZERO);
    let effects = runner.step(exited(true), Duration::ZERO);
    assert_eq!(effects[1..], [Effect::Abort]);
}

#[test]
fn each_reason_to_stop_fires_on_time_and_the_kill_follows_its_grace() {
    use Event::{AgentConnected, AgentDisconnected, LoadEnded, Stranded, Terminated};
    use Stopped::{AgentAway, Asked, Deadline};
    let done = LoadEnded(Some(0));
    for (events, stop, kill, why) in [
        (vec![], 600, 605, Some(Deadline)),
        (vec![(10, STOP)], 10, 15, Some(Asked)),
        (vec![(10, Stranded)], 10, 15, Some(Stopped::Stranded)),
        (vec![(10, Terminated)], 10, 130, Some(Stopped::Terminated)),
        (vec![(10, AgentDisconnected)], 130, 135, Some(AgentAway)),
        (
            vec![(10, AgentDisconnected), (50, AgentDisconnected)],
            130,
            135,
            Some(AgentAway),
        ),
        (
            vec![(10, AgentDisconnected), (129, AgentConnected)],
            600,
            605,
            Some(Deadline),
        ),
        (vec![(590, AgentDisconnected)], 600, 605, Some(Deadline)),
        (vec![(10, done.clone())], 13, 133, None),
        (vec![(10, launched(39))], 600, 605, Some(Deadline)),
        (vec![(10, launched(40)), (12, launched(41))], 13, 133, None),
        // A second reason never delays the kill.
        (vec![(10, STOP), (14, STOP)], 10, 15, Some(Asked)),
        (vec![(598, STOP)], 598, 603, Some(Asked)),
        (
            vec![(10, STOP), (12, Terminated)],
            10,
            15,
            Some(Stopped::Terminated),
        ),
        (
            vec![(10, Terminated), (12, STOP)],
            10,
            17,
            Some(Stopped::Terminated),
        ),
        (vec![(10, done.clone()), (20, STOP)], 13, 25, Some(Asked)),
        (vec![(590, done.clone())], 593, 605, Some(Deadline)),
    ] {
        let (stopped_at, killed_at, outcome) = play(&with_load(), &events);
        assert_eq!(
            (stopped_at, killed_at, outcome.stopped),
            (stop, kill, why),
            "{events:?}"
        );
    }
}

#[test]
fn only_a_profiler_that_keeps_no_collector_paused_gets_the_long_grace() {
    for (nsys, kill) in [(json!({}), 660), (json!({"gpuMetrics": true}), 605)] {
        assert_eq!(play(&plan(json!({"nsys": nsys}), false), &[]).1, kill);
    }
}

#[test]
fn no_time_limit_is_too_long() {
    let (mut runner, now) = (after(&ncu(), READY), Duration::from_secs(5));
    runner.step(open(u64::MAX), now);
    runner.step(Event::Started, now);
    assert_eq!(runner.step(launched(0), now * 1000), []);
}

#[test]
fn the_load_is_in_the_outcome_if_it_ended_the_capture_or_never_started() {
    let (failed, tick) = (Event::LoadEnded(Some(2)), launched(0));
    let ended_run = Some(LoadEnd::EndedRun(Some(2)));
    for (plan, events, started, expected) in [
        (
            with_load(),
            vec![failed.clone(), tick.clone()],
            true,
            ended_run,
        ),
        (
            with_load(),
            vec![failed.clone(), tick.clone()],
            false,
            ended_run,
        ),
        (with_load(), vec![failed.clone(), tick, STOP], true, None),
        // The profiler ended by itself before it was stopped.
        (with_load(), vec![failed], true, None),
        (with_load(), vec![], true, None),
        (with_load(), vec![], false, Some(LoadEnd::NotStarted)),
        (with_load(), vec![STOP], false, Some(LoadEnd::NotStarted)),
        (ncu(), vec![], false, None),
    ] {
        let mut runner = after(&plan, PROFILING);
        for (number, event) in (0..).zip(&events) {
            runner.step(event.clone(), LINGER * number);
        }
        let effects = runner.step(exited(started), LINGER * 3);
        assert_eq!(outcome(&effects).load, expected, "{events:?}");
    }
}
