//! A member and its capture together. A script has one event to a line, with the effects that it must have.

mod armed;
mod events;
mod loan;
mod lock;

use gpuprof_diagnosis::RunFacts;

use super::*;
use crate::outcome::StoredFiles;
use events::event;

const MAX_REPORT_MIB: u64 = 2;
const NOW: Duration = Duration::from_secs(1000);

/// From a new member's first job to its stored report. Other scripts branch off from it.
const MAIN: &str = "
    started -> Connect
    done -> Listen 30s
    waiting -> leave ended, Inspect
    inspected -> FindProgram
    program -> Ask Prepare 120s
    ready -> claim 60s, Listen
    looking ->
    queued ->
    pausing ->
    admitted -> Ask Open 45 5s
    profiling -> Listen 55s
    ended -> leave ended, Ask Pack 1800s
    packed -> Fetch Log
    log -> Fetch Report
    report -> Read
    read -> leave ended, AwaitPublished 300s
    done -> AwaitPodDeleted 150s
    done -> Dismiss
    done -> exit";

fn grant() -> Grant {
    Grant {
        timeout_seconds: 60,
        ..Grant::default()
    }
}

fn describe(effects: Vec<Effect>) -> String {
    let name = |debug: String| debug.split([' ', '(']).next().unwrap().to_owned();
    let describe = |effect| match effect {
        Effect::Start { job, deadline } => {
            let job = match job {
                Job::Ask(Request::Open { seconds, .. }) => format!("Ask Open {seconds}"),
                Job::Ask(request) => format!("Ask {}", name(format!("{request:?}"))),
                Job::Fetch(file) => format!("Fetch {:?}", file.kind),
                Job::Connect { retry: false } => "Connect once".into(),
                job => name(format!("{job:?}")),
            };
            job + &deadline.map_or(String::new(), |at| format!(" {:?}", at - NOW))
        }
        Effect::Claim { gpus, limit } if gpus == ["GPU-a"] => format!("claim {limit:?}"),
        Effect::Resume { gpus } if gpus == ["GPU-a"] => "resume".into(),
        Effect::Park { gpus } if gpus == ["GPU-a"] => "park".into(),
        Effect::RememberPauseFirst(release) => format!("remember {release}"),
        Effect::Leave { ended: true } => "leave ended".into(),
        Effect::Leave { ended: false } => "leave running".into(),
        Effect::Exit => "exit".into(),
        other => format!("{other:?}"),
    };
    effects
        .into_iter()
        .map(describe)
        .collect::<Vec<_>>()
        .join(", ")
}

fn play(member: &mut Member, script: &str) {
    for line in script.split(['\n', ';']).filter(|it| !it.trim().is_empty()) {
        let (word, expected) = line.split_once("->").unwrap();
        // `+40` after an event says that it comes so many seconds after the others.
        let (word, later) = word.split_once('+').unwrap_or((word, "0"));
        let now = NOW + Duration::from_secs(later.trim().parse().unwrap());
        let effects = describe(member.step(event(word.trim()), now));
        assert_eq!(effects, expected.trim(), "at `{line}` in {script}");
    }
}

/// A new member that has followed [`MAIN`] until it has had this event.
fn after(grant: Grant, last: &str) -> Member {
    let (mut member, _) = Member::new(grant, MAX_REPORT_MIB, None);
    let line = MAIN.find(&format!(" {last} ->")).unwrap();
    play(
        &mut member,
        &MAIN[..line + MAIN[line..].find('\n').unwrap()],
    );
    member
}

/// `cause` is the code, and then words of the summary or the evidence.
fn assert_ends_with(member: &Member, cause: &str) {
    let (code, words) = cause.split_once(' ').unwrap_or((cause, ""));
    let status = member.status();
    let found = status.cause.as_ref();
    assert_eq!(
        (status.phase, found.map_or("", |it| it.code.as_str())),
        (RunPhase::Finished, code)
    );
    assert!(
        found.is_none_or(|it| it.summary.contains(words) || it.evidence.contains(words)),
        "{found:?} lacks {words}"
    );
}

#[test]
fn a_member_goes_through_each_phase_to_a_stored_report() {
    use RunPhase::*;
    for (last, phase, cause) in [
        ("ready", Checking, None),
        ("queued", Waiting, Some(Code::HOURLY_BUDGET_SPENT)),
        ("admitted", Pausing, None),
        ("profiling", Profiling, None),
        ("ended", Collecting, None),
        ("read", Finished, None),
    ] {
        let status = after(grant(), last).status;
        assert_eq!(
            (status.phase, status.cause.map(|it| it.code)),
            (phase, cause),
            "{last}"
        );
    }
    let (mut member, first) = Member::new(grant(), MAX_REPORT_MIB, None);
    assert_eq!(first, Job::AwaitStart);
    play(&mut member, MAIN);
    let status = member.status;
    assert!(status.counters_tested && !status.trace_only);
    assert_eq!(
        (status.tool.as_deref(), status.limit_seconds),
        (Some("2025.3"), Some(45))
    );
    assert_eq!(
        (status.artifacts.len(), status.summary.unwrap().launches),
        (2, 2)
    );
}

#[test]
fn each_way_to_fail_gives_the_counters_back_and_names_its_cause() {
    let table = "
        done      | timeout -> leave running, exit | GateFailed silent
        done      | version-2 -> leave running, exit | GateFailed version 2
        done      | revoked -> leave running, exit | Cancelled
        done      | packed -> END | GateFailed without being let through
        done      | profiling -> KILL, AwaitPublished 300s | GateFailed without being let through
        done      | made-up-code -> leave ended, Inspect; inspected -> END | GateFailed skipped a stage
        started   | hang-up -> leave running, exit | PodLost
        waiting   | not-enabled -> END | NoEligibleNode not enabled
        waiting   | no-room -> END | StoreFull
        waiting   | no-gpus -> END | NvmlUnavailable
        waiting   | no-kubelet -> END | GpuNotAllocated no kubelet
        waiting   | maintenance -> END | NodeBusy
        waiting   | not-offered -> END | GpuNotSelectable annotation
        waiting   | no-capability -> END | CapabilityNotEffective user namespace
        waiting   | revoked -> END; done -> Dismiss; hang-up -> exit | Cancelled
        program   | waiting -> END | GateFailed back a stage
        program   | refused -> END | ToolNotFound
        program   | ended -> END | GateFailed skipped a stage
        program   | timeout -> END | GateFailed silent
        program   | exposed -> END | GateFailed its port is open
        queued    | revoked -> END | Cancelled
        queued    | turned-away -> END | CountersBusy
        queued    | hang-up -> END | PodLost
        pausing   | denied -> END | PauseInterrupted
        pausing   | profiling -> KILL, AwaitPublished 300s | GateFailed left the gate unasked
        admitted  | timeout -> KILL, AwaitPublished 300s | GateFailed silent
        admitted  | hang-up -> KILL, AwaitPublished 300s | PodLost
        admitted  | refused -> END | ToolNotFound
        admitted  | denied ->; profiling -> Ask Stop 10s; timeout -> KILL, Salvage; log -> AwaitPublished 300s | PauseInterrupted
        profiling | waiting -> KILL, Salvage; no-files -> AwaitPublished 300s | GateFailed back a stage
        profiling | exposed -> KILL, Salvage; log -> AwaitPublished 300s | GateFailed its port is open
        profiling | timeout -> KILL, Salvage; log -> AwaitPublished 300s; timeout -> AwaitPodDeleted 150s | TimedOut 45 s
        profiling | hang-up -> KILL, Salvage; log -> AskWhyItEnded 10s; done -> AwaitPublished 300s | PodLost
        profiling | hang-up -> KILL, Salvage; log -> AskWhyItEnded 10s; timeout -> AwaitPublished 300s | PodLost
        profiling | hang-up -> KILL, Salvage; log -> AskWhyItEnded 10s; out-of-memory -> AwaitPublished 300s | OutOfMemory OOMKilled
        profiling | revoked -> Ask Stop 10s; hang-up -> KILL, Salvage; log -> AwaitPublished 300s | Cancelled
        profiling | revoked -> Ask Stop 10s; ended -> leave ended, Ask Pack 1800s; COLLECT | Cancelled
        profiling | denied -> Ask Stop 10s; ended -> leave ended, Ask Pack 1800s; COLLECT | PauseInterrupted
        ended     | timeout -> Read; read -> leave ended, Salvage; log -> AwaitPublished 300s | GateFailed silent
        ended     | packed-large -> Fetch Log; log -> Read; read -> END | ReportNotStored 3 MiB, and storage.maxReportMiB is 2
        log       | disk-full -> Read; read -> END | ReportNotStored
        ended     | revoked ->; COLLECT |";
    for row in table.trim().lines() {
        let row = row
            .replace(
                "COLLECT",
                "packed -> Fetch Log; log -> Fetch Report; report -> Read; read -> END",
            )
            .replace("END", "leave ended, AwaitPublished 300s")
            .replace("KILL", "leave running");
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        let mut member = after(grant(), cells[0]);
        play(&mut member, cells[1]);
        assert_ends_with(&member, cells[2]);
    }
}

#[test]
fn a_restarted_agent_goes_on_from_the_runners_stage() {
    let earlier = after(grant(), "profiling").status;
    let resume = || {
        let (member, first) = Member::new(grant(), MAX_REPORT_MIB, Some(earlier.clone()));
        assert_eq!(first, Job::Connect { retry: false });
        member
    };
    for script in [
        "done -> Listen 1800s; ready -> leave ended, Inspect; inspected -> claim 45s, Listen",
        "done -> Listen 1800s; profiling -> Listen 55s, resume; denied -> Ask Stop 10s",
        "done -> Listen 1800s; ended -> leave ended, Ask Pack 1800s",
        "revoked ->; done -> Listen 1800s; profiling -> Listen 55s, resume, Ask Stop 10s",
        "revoked ->; done -> Listen 1800s; packed -> leave ended, Fetch Log",
        "hang-up -> leave running, Salvage; log -> AskWhyItEnded 10s; done -> exit",
    ] {
        play(&mut resume(), script);
    }
    let mut overdue = resume();
    play(
        &mut overdue,
        "done -> Listen 1800s; profiling -> Listen 55s, resume; timeout -> leave running, Salvage; log -> AwaitPublished 300s",
    );
    assert_ends_with(&overdue, "TimedOut 45 s");
    assert!(overdue.status.cause.unwrap().fix.contains("maxHoldSeconds"));
}

#[test]
fn a_restarted_agent_gives_a_runner_time_to_listen_unless_it_has_listened_before() {
    for (last, first_job, script) in [
        (
            "started",
            Job::AwaitStart,
            "started -> Connect; done -> Listen 1800s; waiting -> leave ended, Inspect",
        ),
        (
            "started",
            Job::AwaitStart,
            "started -> Connect; revoked -> leave running, exit",
        ),
        // The runner may be further than the last status that was published.
        (
            "waiting",
            Job::AwaitStart,
            "started -> Connect; done -> Listen 1800s; ended -> leave ended, Ask Pack 1800s",
        ),
        (
            "inspected",
            Job::Connect { retry: false },
            "hang-up -> leave running, exit",
        ),
        (
            "queued",
            Job::Connect { retry: false },
            "revoked ->; done -> Listen 1800s",
        ),
    ] {
        let earlier = after(grant(), last).status;
        let (mut member, first) = Member::new(grant(), MAX_REPORT_MIB, Some(earlier));
        assert_eq!(first, first_job, "{last}");
        play(&mut member, script);
    }
}

#[test]
fn a_status_with_no_limit_resumes_with_the_grants_timeout_and_is_salvaged() {
    let earlier = serde_json::json!({
        "phase": "Profiling", "gpus": ["GPU-a"], "startedAt": "2026-01-01T00:00:00Z", "countersTested": true,
    });
    let earlier = serde_json::from_value(earlier).unwrap();
    let (mut member, _) = Member::new(grant(), MAX_REPORT_MIB, Some(earlier));
    play(
        &mut member,
        "done -> Listen 1800s; profiling -> Listen 70s, resume; hang-up -> leave running, Salvage",
    );
}

#[test]
fn a_daemon_is_guarded_from_the_connection_to_the_verdict() {
    let timeline = Grant {
        timeline: true,
        ..grant()
    };
    let (new, _) = Member::new(timeline.clone(), MAX_REPORT_MIB, None);
    assert!(!new.guards_daemon());
    for (last, guards) in [
        ("started", true),
        ("waiting", true),
        ("program", true),
        ("ended", true),
        ("read", false),
    ] {
        assert_eq!(
            after(timeline.clone(), last).guards_daemon(),
            guards,
            "{last}"
        );
        assert!(!after(grant(), last).guards_daemon());
    }
}

#[test]
fn a_trace_claims_nothing_needs_no_capability_and_has_longer_to_stop() {
    let trace = Grant {
        timeline: true,
        trace_only: true,
        ..grant()
    };
    let (mut member, _) = Member::new(trace.clone(), MAX_REPORT_MIB, None);
    play(
        &mut member,
        "started -> Connect; done -> Listen 30s; waiting -> leave ended, Inspect; no-capability -> FindProgram
        program -> Ask Prepare 120s; ready -> Ask Open 60 5s; profiling -> Listen 130s",
    );
    assert!(member.status.trace_only);
    let (mut resumed, _) = Member::new(trace, MAX_REPORT_MIB, Some(member.status));
    play(
        &mut resumed,
        "done -> Listen 1800s; profiling -> Listen 130s; revoked -> Ask Stop 70s",
    );
}

#[test]
fn locked_clocks_are_recorded_before_the_profiler_starts() {
    let end = "leave ended, AwaitPublished 300s";
    for (word, effects) in [
        ("done", "Ask Open 45 5s"),
        ("disk-full", end),
        ("denied", end),
    ] {
        let mut member = after(
            Grant {
                locks_clocks: true,
                ..grant()
            },
            "pausing",
        );
        play(
            &mut member,
            &format!("admitted -> NoteClocks; {word} -> {effects}"),
        );
    }
}

#[test]
fn only_a_report_of_the_sessions_own_tool_gives_a_summary() {
    let mut member = after(grant(), "log");
    play(
        &mut member,
        "timeline -> Read; read -> leave ended, AwaitPublished 300s",
    );
    assert_ends_with(&member, "ReportNotStored handed over no report");
    assert_eq!(member.status.summary, None);
}

#[test]
fn the_log_is_read_knowing_whether_the_counters_were_free() {
    let effects = after(grant(), "log").step(event("report"), NOW);
    let facts = RunFacts {
        counters_were_free: true,
        access_granted: true,
        kernel_filter: false,
    };
    assert_eq!(effects, [Job::Read(facts).start()]);
}

#[test]
fn a_failed_capture_keeps_its_files_and_its_summary() {
    let mut early = after(grant(), "ended");
    play(
        &mut early,
        "packed-before-load -> Fetch Report; report -> Read",
    );
    early.step(event("read"), NOW);
    assert_ends_with(&early, "LoadFailed");
    assert_eq!(early.status.summary.unwrap().launches, 2);

    let mut empty = after(
        Grant {
            timeline: true,
            ..grant()
        },
        "ended",
    );
    play(
        &mut empty,
        "packed-empty -> Fetch Timeline; timeline -> Read",
    );
    empty.step(Event::Read(StoredFiles::default()), NOW);
    assert_ends_with(&empty, "NoCudaEvents");
    assert_eq!(empty.status.artifacts[0].name, "report.nsys-rep");

    let mut unreadable = after(grant(), "ended");
    play(
        &mut unreadable,
        "packed-unreadable -> Fetch Report; report -> Read",
    );
    unreadable.step(Event::Read(StoredFiles::default()), NOW);
    assert_ends_with(&unreadable, "ReportUnreadable version 99");
    assert_eq!(unreadable.status.artifacts[0].name, "report.ncu-rep");
}
