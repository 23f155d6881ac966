//! A member whose user runs the profiler.

use super::*;

const CLAIMED: &str = "inspected -> InspectContainer; container -> claim 60s, AwaitPodDeleted";
const LENT: &str = "pausing -> ; admitted -> NoteClocks; done -> Lend; done -> AwaitPodDeleted 45s";
const END: &str = "leave ended, exit";

fn manual(earlier: Option<RunStatus>) -> (Member, Job) {
    let grant = Grant {
        attach: Some(Default::default()),
        ..grant()
    };
    Member::new(grant, MAX_REPORT_MIB, earlier)
}

fn played(script: &str) -> Member {
    let (mut member, first) = manual(None);
    assert_eq!(first, Job::Inspect);
    play(&mut member, script);
    member
}

#[test]
fn a_pod_that_could_not_profile_is_refused_before_any_claim() {
    for (node, container, cause) in [
        (
            "inspected",
            "powerless",
            "CapabilityNotEffective no process of the container has it",
        ),
        (
            "no-capability",
            "container",
            "CapabilityNotEffective user namespace",
        ),
        ("inspected", "without-devices", "GpuDevicesMissing"),
        (
            "not-allocated",
            "without-devices",
            "GpuNotAllocated has no GPU",
        ),
        ("mig", "with-profiler-device", "GpuShared MIG"),
        ("not-offered", "container", "GpuNotSelectable"),
        ("not-enabled", "container", "NoEligibleNode"),
        ("maintenance", "container", "NodeBusy"),
        ("inspected", "hang-up", "PodLost its container has ended"),
    ] {
        let script = format!("{node} -> InspectContainer; {container} -> {END}");
        assert_ends_with(&played(&script), cause);
    }
    for (node, container) in [
        ("no-room", "container"),
        ("inspected", "with-profiler-device"),
    ] {
        played(&format!(
            "{node} -> InspectContainer; {container} -> claim 60s, AwaitPodDeleted"
        ));
    }
}

#[test]
fn the_counters_count_as_the_pods_only_once_the_loan_is_recorded() {
    let waiting = played(&format!("{CLAIMED}; queued ->")).status;
    assert!(waiting.phase == RunPhase::Waiting && waiting.cause.is_some());
    let lending = played(&format!("{CLAIMED}; admitted -> NoteClocks; done -> Lend"));
    assert!(!lending.has_captured() && !lending.status.has_counters());
    let lent = played(&format!("{CLAIMED}; queued -> ; {LENT}")).status;
    assert!(lent.has_counters() && lent.counters_tested && lent.cause.is_none());
    assert_eq!(lent.limit_seconds, Some(45));
}

#[test]
fn nothing_is_taken_back_that_was_never_lent() {
    for (script, cause) in [
        ("turned-away", "CountersBusy"),
        ("pausing -> ; revoked", "Cancelled"),
        ("done", "PodLost"),
        ("admitted -> NoteClocks; hold-expired", "TimedOut"),
    ] {
        assert_ends_with(&played(&format!("{CLAIMED}; {script} -> {END}")), cause);
    }
}

#[test]
fn however_a_loan_ends_its_claim_stands_until_the_counters_are_taken_back() {
    for (reason, result, cause) in [
        ("timeout", "done", ""),
        ("hold-expired", "done", ""),
        ("revoked", "done", "Cancelled"),
        ("start-timeout", "done", "TimedOut"),
        ("denied", "done", "PauseInterrupted"),
        ("done", "done", "PodLost"),
        ("timeout", "kept", "CountersKept"),
        ("revoked", "kept", "CountersKept"),
    ] {
        let mut member = played(&format!(
            "{CLAIMED}; {LENT}; {reason} -> EndLoan; denied ->"
        ));
        assert!(member.status.has_counters());
        play(&mut member, &format!("{result} -> {END}"));
        assert_ends_with(&member, cause);
    }
    played(&format!(
        "{CLAIMED}; admitted -> NoteClocks; done -> Lend; revoked -> EndLoan"
    ));
}

#[test]
fn a_new_agent_keeps_the_loans_deadline() {
    let published = played(&format!("{CLAIMED}; {LENT}")).status;
    for (script, cause) in [
        (
            "left 7 -> resume, AwaitPodDeleted 7s; timeout -> EndLoan",
            "",
        ),
        ("left 0 -> EndLoan", ""),
        (
            "revoked -> ; left 7 -> resume, AwaitPodDeleted 7s, EndLoan",
            "Cancelled",
        ),
        ("hang-up -> EndLoan", "PodLost"),
    ] {
        let (mut member, first) = manual(Some(published.clone()));
        assert_eq!(first, Job::RecallLoan);
        play(&mut member, &format!("{script}; done -> {END}"));
        assert_ends_with(&member, cause);
    }
    let pausing = played(&format!("{CLAIMED}; pausing ->")).status;
    assert_eq!(manual(Some(pausing)).1, Job::Inspect);
}
