//! A program behind the lock. A script has one event to a line: its second, its name, and its effects.

use super::*;

fn event(words: &[&str]) -> Event {
    let tick = |look| Event::Tick(look);
    let number = || words[1].parse().unwrap();
    match words[0] {
        "tick" => launched(number()),
        "waiter" => tick(Look {
            has_waiter: true,
            ..look(number())
        }),
        "replaying" => tick(Look {
            in_launch: true,
            ..look(number())
        }),
        left @ ("daemon" | "worker") => tick(Look {
            only_leftovers: true,
            uses_cuda: left == "worker",
            ..look(number())
        }),
        "begin" => Event::Request(Request::Begin { seconds: number() }),
        "open" => open(number()),
        "started" => Event::Started,
        "locked" => Event::Locked,
        "stop" => STOP,
        "load-ends" => Event::LoadEnded(Some(0)),
        "load-fails" => Event::LoadEnded(Some(1)),
        "agent-dies" => Event::AgentDisconnected,
        "agent-returns" => Event::AgentConnected,
        "exits" => exited(true),
        "exits-busy" => Event::Exited(Exit {
            met_busy_counters: true,
            ..Exit::default()
        }),
        other => panic!("no event is called {other}"),
    }
}

fn describe(effect: &Effect) -> String {
    match effect {
        Effect::Announce(Stage::Parked {
            turn,
            wanted: false,
            ..
        }) => format!("locked {turn}"),
        Effect::Announce(Stage::Parked { turn, .. }) => format!("wanted {turn}"),
        Effect::Announce(Stage::Profiling { turn, launches }) => {
            format!("profiling {turn} at {}", launches.done)
        }
        Effect::Announce(Stage::Ready { order, .. }) => format!("ready {order:?}"),
        Effect::Announce(Stage::Ended { outcome }) => format!("ended {:?}", outcome.stopped),
        Effect::Start { order, .. } => format!("start {order:?}"),
        Effect::Lock { insist: true } => "insist".into(),
        Effect::Lock { insist: false } => "try".into(),
        other => format!("{other:?}").to_lowercase(),
    }
}

fn follows(script: &str) {
    runner_follows(after(&ncu(), READY), script);
}

fn runner_follows(mut runner: Runner, script: &str) {
    let script = script
        .replace(
            "CAPTURING",
            "LOADING; 1000 waiter 0 -> wanted 0; 1000 open 600 -> unlock, profiling 1 at 0",
        )
        .replace(
            "LOADING",
            "0 begin 600 -> start PauseLate; 0 started -> locked 0",
        );
    for line in script.split([';', '\n']) {
        let (given, expected) = line.split_once("->").unwrap();
        let words: Vec<&str> = given.split_whitespace().collect();
        let now = Duration::from_secs(words[0].parse().unwrap());
        let effects = runner.step(event(&words[1..]), now);
        let effects: Vec<String> = effects.iter().map(describe).collect();
        assert_eq!(
            effects.join(", "),
            expected.trim(),
            "at `{line}` in {script}"
        );
    }
}

#[test]
fn loading_has_no_limit_and_the_captures_time_counts_from_its_first_turn() {
    follows("LOADING; 90000 tick 0 ->; 90000 open 600 ->; 90001 exits -> ended None");
    follows(
        "CAPTURING; 1030 tick 0 -> try; 1030 locked -> locked 1; 1599 tick 0 ->; 1600 tick 0 -> stop
        1600 exits -> ended Some(Deadline)",
    );
}

#[test]
fn at_the_time_limit_what_a_program_left_behind_is_a_failure_only_if_it_may_be_at_work() {
    let open = "LOADING; 0 waiter 0 -> wanted 0; 0 open 20 -> unlock, profiling 1 at 0";
    follows(&format!(
        "{open}; 19 daemon 0 ->; 20 daemon 0 -> endleftovers; 21 exits -> ended None"
    ));
    follows(&format!(
        "{open}; 20 worker 0 -> stop; 21 exits -> ended Some(Deadline)"
    ));
    follows(
        "CAPTURING; 1030 worker 0 -> try; 1030 locked -> locked 1; 1600 worker 0 -> endleftovers
        1601 tick 0 ->; 1601 exits -> ended None",
    );
    follows("LOADING; 1800 worker 0 ->; 1800 stop -> endleftovers; 1801 exits -> ended None");
}

#[test]
fn under_a_load_what_was_left_behind_ends_with_it_and_may_be_the_server() {
    let idle = "CAPTURING; 1030 tick 0 -> try; 1030 locked -> locked 1";
    for rest in [
        "1031 daemon 0 ->; 1031 load-ends ->; 1034 daemon 0 -> stop; 1035 exits -> ended None",
        "1031 worker 0 ->; 1031 load-ends ->; 1034 worker 0 -> stop; 1035 exits -> ended None",
        "1600 daemon 0 -> endleftovers; 1601 exits -> ended None",
        "1600 worker 0 -> stop; 1601 exits -> ended Some(Deadline)",
    ] {
        runner_follows(after(&with_load(), READY), &format!("{idle}; {rest}"));
    }
    runner_follows(
        after(&with_load(), READY),
        "LOADING; 1800 worker 0 ->; 1800 stop -> stop; 1801 exits -> ended Some(Asked)",
    );
}

#[test]
fn the_lock_is_taken_at_the_count_and_the_program_lives_on() {
    follows(
        "CAPTURING; 1000 tick 3 ->; 1001 tick 7 -> profiling 1 at 7; 1001 tick 40 -> insist; 1001 tick 40 -> insist
        1001 locked -> locked 1; 1002 tick 40 ->; 1002 exits -> ended None",
    );
}

#[test]
fn a_count_that_comes_after_the_lock_is_taken_is_announced() {
    follows(
        "CAPTURING; 1030 tick 0 -> try; 1030 locked -> locked 1; 1031 tick 1 -> locked 1; 1032 tick 1 ->",
    );
}

#[test]
fn only_a_complete_capture_lets_its_program_run_on_past_the_limit() {
    let mut plan = ncu();
    plan.capture = from_value(json!({"then": "Continue"})).unwrap();
    let mut runner = after(&plan, CHECKING);
    let counts = Counts {
        enough: Some(40),
        stop_after: None,
    };
    let checked = Event::Checked {
        release: String::new(),
        counts,
        has_lock: true,
    };
    runner.step(checked, Duration::ZERO);
    let complete = "CAPTURING; 1000 tick 40 -> insist; 1000 locked -> locked 1; 90000 tick 40 ->";
    runner_follows(
        runner,
        &format!("{complete}; 90001 waiter 40 -> wanted 1, stop"),
    );
    runner_follows(
        after(&plan, READY),
        "CAPTURING; 1030 tick 0 -> try; 1030 locked -> locked 1; 1600 tick 0 -> stop",
    );
}

#[test]
fn an_idle_capture_gives_the_counters_back_and_its_next_launch_waits_for_a_new_turn() {
    follows(
        "LOADING; 0 waiter 0 -> wanted 0; 0 open 50 -> unlock, profiling 1 at 0; 1 tick 1 -> profiling 1 at 1
        30 tick 1 ->; 31 tick 1 -> try; 31 locked -> locked 1; 31 open 50 ->; 99 tick 1 ->
        100 waiter 1 -> wanted 1; 101 waiter 1 ->; 300 open 20 -> unlock, profiling 2 at 1
        319 tick 1 ->; 320 tick 1 -> stop; 320 tick 1 ->; 320 exits -> ended Some(Deadline)",
    );
}

#[test]
fn a_replay_with_no_progress_is_ended_with_or_without_the_lock() {
    let ended = "exits -> ended Some(Stalled { seconds: 120 })";
    follows(&format!(
        "CAPTURING; 1119 replaying 0 -> try; 1120 replaying 0 -> stop; 1121 {ended}"
    ));
    let first = "0 open 600 -> start PauseFirst; 0 started -> profiling 1 at 0";
    follows(&format!(
        "{first}; 119 replaying 0 ->; 120 replaying 0 -> stop; 121 {ended}"
    ));
    follows(&format!("{first}; 599 tick 0 ->"));
    follows("CAPTURING; 1599 tick 0 -> try; 1599 locked -> locked 1");
}

#[test]
fn an_absent_agent_ends_only_a_program_that_needs_it() {
    follows(
        "LOADING; 0 agent-dies ->; 500 tick 0 ->; 500 agent-returns -> locked 0; 501 waiter 0 -> wanted 0
        502 agent-dies ->; 503 agent-returns -> wanted 0; 504 agent-dies ->; 623 waiter 0 ->; 624 waiter 0 -> stop
        629 waiter 0 -> kill; 629 exits -> ended Some(AgentAway)",
    );
    follows("LOADING; 0 agent-dies ->; 500 waiter 0 -> wanted 0, stop");
    follows(
        "CAPTURING; 1000 agent-dies ->; 1030 tick 0 -> try; 1030 locked -> locked 1; 1500 tick 0 ->",
    );
}

#[test]
fn a_run_that_is_ending_asks_for_no_hold() {
    follows("LOADING; 1 stop -> stop; 1 waiter 0 ->");
    follows("CAPTURING; 1000 load-ends ->; 1003 tick 0 -> stop; 1003 tick 0 -> insist");
    follows("LOADING; 1 load-fails ->; 2 waiter 0 ->; 4 waiter 0 -> stop");
    follows("LOADING; 1 load-ends ->; 4 tick 0 -> stop; 4 waiter 0 ->");
    follows(
        "CAPTURING; 1030 tick 0 -> try; 1030 locked -> locked 1; 1031 load-ends ->; 1032 waiter 0 ->
        1034 waiter 0 -> stop",
    );
}

#[test]
fn a_load_that_ends_before_the_pause_is_made_still_has_its_launches_profiled() {
    for start in [
        "0 waiter 0 -> wanted 0; 1 load-ends ->",
        "1 load-ends ->; 2 waiter 0 -> wanted 0",
    ] {
        follows(&format!(
            "LOADING; {start}; 99 waiter 0 ->; 100 open 600 -> unlock, profiling 1 at 0
            129 tick 2 -> profiling 1 at 2; 130 tick 2 -> stop; 131 exits -> ended None"
        ));
    }
}

#[test]
fn only_busy_counters_before_the_first_turn_make_it_run_again_and_only_once() {
    follows(
        "LOADING; 5 exits-busy -> ready Again; 5 begin 600 ->; 6 open 600 -> start Again
        6 started -> profiling 1 at 0; 7 exits-busy -> ended None",
    );
    follows("CAPTURING; 1001 exits-busy -> ended None");
    follows("LOADING; 1 stop -> stop; 2 exits-busy -> ended Some(Asked)");
}

#[test]
fn a_timeline_waits_for_its_load_and_is_then_never_idle_or_stalled() {
    runner_follows(
        after(&plan(json!({"nsys": {}}), true), READY),
        "CAPTURING; 1030 tick 0 ->; 1500 tick 0 ->; 1500 load-ends ->; 1503 tick 0 -> stop
        1504 tick 0 ->; 1504 exits -> ended None",
    );
}

#[test]
fn no_stage_is_announced_twice() {
    follows("CAPTURING; 1000 tick 1 ->; 1000 agent-returns -> profiling 1 at 1; 1002 tick 1 ->");
    follows(
        "CAPTURING; 1030 tick 0 -> try; 1030 locked -> locked 1; 1030 waiter 0 -> wanted 1; 1032 waiter 1 ->",
    );
}
