//! A member whose program starts behind ncu's lock.

use gpuprof_crds::{CaptureStage, PauseFirst};

use super::*;

/// Two turns, the second 40 s after the first.
const TURNS: &str = "
    ready-with-lock -> Ask Begin 30s
    locked 0 -> park, Listen
    wanted 0 -> park, claim 60s, Listen
    pausing ->
    admitted -> Ask Open 45 5s
    profiling 1 0 -> Listen 55s
    profiling 1 6 +5 -> Listen 55s
    locked 1 7 +35 -> park, Listen 70s
    wanted 1 7 +40 -> park, claim 20s, Listen 70s
    queued +40 ->";
const COLLECT: &str = "packed +50 -> Fetch Log; log -> Fetch Report; report -> Read";
const END: &str = "leave ended, AwaitPublished 300s";

/// A member that has followed [`TURNS`] until it has had this event.
fn at(last: &str) -> Member {
    let mut member = after(grant(), "program");
    let line = TURNS.find(&format!(" {last} ")).unwrap();
    let end = TURNS[line..].find('\n').map_or(TURNS.len(), |it| line + it);
    play(&mut member, &TURNS[..end]);
    member
}

#[test]
fn the_status_shows_each_step_and_the_capture_begins_only_with_the_counters() {
    use RunPhase::*;
    for (last, phase, has_counters, text) in [
        ("locked 0", Checking, false, "Loading."),
        ("pausing", Pausing, false, "Waiting for the counters."),
        (
            "profiling 1 6",
            Profiling,
            true,
            "Capturing launch 7 of 20.",
        ),
        ("locked 1 7", Profiling, false, "Nothing to profile"),
        ("queued", Profiling, false, "Waiting for the counters."),
    ] {
        let member = at(last);
        let (status, shown) = (member.status(), member.status.progress.unwrap().to_string());
        assert!(shown.starts_with(text), "{last}: {shown}");
        assert_eq!(
            (
                status.phase,
                status.has_counters(),
                status.is_behind_lock(),
                member.has_captured()
            ),
            (phase, has_counters, !has_counters, phase == Profiling),
            "{last}"
        );
    }
    let mut member = at("profiling 1 6");
    play(&mut member, "locked 1 20 +9 -> park, Listen");
    assert_eq!(member.status.progress.unwrap().stage, CaptureStage::Over);
    play(
        &mut member,
        &format!("ended +50 -> leave ended, Ask Pack 1850s; {COLLECT}; read -> {END}"),
    );
    assert_ends_with(&member, "");
}

#[test]
fn a_program_that_is_to_end_at_the_count_keeps_its_deadline() {
    let mut member = after(
        Grant {
            stops_program: true,
            ..grant()
        },
        "program",
    );
    play(&mut member, &TURNS[..TURNS.find("locked 1 7").unwrap()]);
    play(&mut member, "locked 1 20 +9 -> park, Listen 70s");
}

#[test]
fn each_way_to_fail_behind_the_lock_ends_the_program_and_names_its_cause() {
    let table = "
        ready-with-lock | refused -> END | ToolNotFound
        ready-with-lock | timeout -> leave running, AwaitPublished 300s | GateFailed silent
        ready-with-lock | profiling 1 -> leave running, AwaitPublished 300s | GateFailed skipped a stage
        ready-with-lock | revoked ->; locked 0 -> park, Listen, park, Ask Stop 10s; STOPPED | Cancelled
        locked 0        | revoked -> park, Ask Stop 10s; wanted 0 -> park, Listen 10s; STOPPED | Cancelled
        locked 0        | start-timeout -> park, Ask Stop 10s; stopped -> leave ended, Ask Pack 1800s; COLLECT; read -> END | TimedOut
        locked 0        | start-timeout -> park, Ask Stop 10s; ended -> leave ended, Ask Pack 1800s; packed-before-load -> Fetch Report; report -> Read; read -> END | LoadFailed
        locked 0        | profiling 1 -> KILL | GateFailed left the gate unasked
        locked 0        | hang-up -> leave running, Salvage; log -> AskWhyItEnded 10s; out-of-memory -> AwaitPublished 300s | OutOfMemory
        wanted 0        | turned-away -> park, Ask Stop 10s; STOPPED | CountersBusy
        wanted 0        | no-budget -> KILL | HourlyBudgetSpent
        wanted 0        | profiling 1 -> KILL | GateFailed left the gate unasked
        wanted 0        | locked 1 -> KILL | GateFailed left the gate unasked
        admitted        | ended -> leave ended, Ask Pack 1800s; COLLECT; read -> END |
        profiling 1 6   | profiling 1 6 +5 -> KILL | GateFailed back a stage
        profiling 1 6   | revoked -> Ask Stop 10s; locked 1 6 +5 -> park, Listen 10s; timeout -> KILL | Cancelled
        locked 1 7      | denied -> park, Ask Stop 10s; hang-up -> KILL | PauseInterrupted
        locked 1 7      | timeout -> KILL | TimedOut 60 s
        locked 1 7      | profiling 2 7 +40 -> KILL | GateFailed left the gate unasked
        locked 1 7      | ready-again +40 -> KILL | GateFailed back a stage
        queued          | timeout -> KILL | TimedOut 60 s
        queued          | out-of-time -> leave ended, Ask Pack 1800s; COLLECT; read -> END | HourlyBudgetSpent waited for a new pause";
    for row in table.trim().lines() {
        let row = row
            .replace(
                "STOPPED",
                "ended -> leave ended, Ask Pack 1800s; COLLECT; read -> END",
            )
            .replace("COLLECT", COLLECT)
            .replace("END", END)
            .replace("KILL", "leave running, Salvage; log -> AwaitPublished 300s");
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        let mut member = at(cells[0]);
        play(&mut member, cells[1]);
        assert_ends_with(&member, cells[2]);
    }
}

#[test]
fn a_program_that_ends_with_no_launch_to_profile_never_claims_the_counters() {
    let mut member = at("locked 0");
    play(&mut member, "ended -> leave ended, Ask Pack 1800s");
    assert!(!member.has_captured());
    assert_eq!(member.status.progress.unwrap().stage, CaptureStage::Loading);
}

#[test]
fn a_runner_that_sends_ever_higher_counts_is_cut_off() {
    let mut member = at("profiling 1 0");
    let mut count = |done| member.step(event(&format!("profiling 1 {done}")), NOW);
    let last = (1..1000).find(|done| count(*done).contains(&Effect::Leave { ended: false }));
    assert!(last.is_some_and(|it| it < MESSAGES_AT_ONCE));
}

#[test]
fn busy_counters_before_the_lock_give_a_second_run_that_the_node_remembers() {
    let claims = "ready-again -> leave ended, claim 60s, Listen; admitted -> Ask Open 45 5s";
    for (last, script) in [
        ("locked 0", claims),
        ("pausing", claims),
        ("admitted", "ready-again -> Ask Open 45 5s"),
    ] {
        let mut member = at(last);
        play(&mut member, script);
        play(
            &mut member,
            &format!(
                "profiling 1 -> Listen 55s; ended -> leave ended, Ask Pack 1800s; {COLLECT}; read -> remember 2025.3, {END}"
            ),
        );
        assert_eq!(
            member.status.progress.unwrap().pause_first,
            Some(PauseFirst::Rerun)
        );
    }

    let mut next = after(grant(), "waiting");
    play(
        &mut next,
        "remembers -> FindProgram; program -> Ask Prepare 120s; ready-with-lock -> claim 60s, Listen
        admitted -> Ask Open 45 5s; profiling 1 -> Listen 55s",
    );
    assert_eq!(
        next.status.progress.unwrap().pause_first,
        Some(PauseFirst::Remembered)
    );
    play(&mut next, "locked 1 -> leave running, Salvage");
}

#[test]
fn a_restarted_agent_goes_on_from_any_stage_whatever_it_had_published() {
    for published in ["locked 0", "pausing", "profiling 1 6", "locked 1 7"] {
        for (stage, effects) in [
            ("locked 2 8", "park, Listen 70s"),
            ("wanted 2 8", "park, claim 60s, Listen 70s"),
            ("ended", "leave ended, Ask Pack 1800s"),
            (
                "profiling 2 8 -> Listen 70s, resume; locked 2 8",
                "park, Listen 70s",
            ),
        ] {
            let mut earlier = at(published).status;
            earlier.limit_seconds = earlier.limit_seconds.map(|_| 60);
            let (mut member, _) = Member::new(grant(), MAX_REPORT_MIB, Some(earlier));
            play(
                &mut member,
                &format!("done -> Listen 1800s; {stage} -> {effects}"),
            );
        }
    }
    for (published, script) in [
        (at("locked 0"), "locked 0 -> park, Listen"),
        (at("locked 0"), "wanted 0 -> park, claim 60s, Listen"),
        (
            at("locked 0"),
            "ready-again -> leave ended, Inspect; inspected -> leave ended, claim 60s, Listen",
        ),
        (
            after(grant(), "program"),
            "ready-with-lock -> leave ended, Inspect; inspected -> Ask Begin 30s",
        ),
    ] {
        let (mut member, _) = Member::new(grant(), MAX_REPORT_MIB, Some(published.status));
        play(&mut member, &format!("done -> Listen 1800s; {script}"));
    }
    let (mut unpublished, _) = Member::new(grant(), MAX_REPORT_MIB, Some(RunStatus::default()));
    play(
        &mut unpublished,
        "started -> Connect; done -> Listen 1800s; wanted 0 -> Inspect; inspected -> park, claim 60s, Listen",
    );
}

#[test]
fn a_trace_of_a_load_claims_nothing_and_its_time_counts_from_the_load() {
    let trace = Grant {
        timeline: true,
        trace_only: true,
        ..grant()
    };
    let mut member = after(trace, "program");
    play(
        &mut member,
        "ready-with-lock -> Ask Begin 30s; locked 0 -> park, Listen",
    );
    assert!(member.status.trace_only && member.status.is_behind_lock() && !member.has_captured());
    play(
        &mut member,
        "wanted 0 +900 -> park, Ask Open 60 905s; profiling 1 +900 -> Listen 1030s",
    );
    assert!(member.has_captured());
}

#[test]
fn a_count_may_rise_behind_the_lock() {
    let mut member = at("locked 1 7");
    play(&mut member, "locked 1 8 +36 -> park, Listen 70s");
    assert_eq!(member.status.progress.unwrap().launches, 8);
    play(&mut member, "wanted 1 8 +40 -> park, claim 20s, Listen 70s");
}
