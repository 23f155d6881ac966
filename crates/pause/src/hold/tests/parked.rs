//! Runs that live on behind their lock. The fake node fails any test whose collector returns too early.

use std::collections::BTreeSet;

use gpuprof_diagnosis::Code;

use super::fake::World;

impl World {
    /// An honest run has given the counters back by then.
    fn park(&mut self, run: &str, is_honest: bool) {
        self.driver.machine.park(run, vec!["gpu0".into()]);
        self.node.profilers.retain(|it| !is_honest || it != run);
    }

    fn has_ended(&self, run: &str) -> bool {
        let call = format!("end {run} ");
        self.node.calls.iter().any(|it| it.starts_with(&call))
    }
}

#[test]
fn a_parked_run_outlives_its_hold_gets_another_and_is_swept_only_when_it_leaves() {
    let mut world = World::profiling();
    for holds in 1..=2 {
        world.park("a", true);
        world.wait(0);
        assert!(world.is_whole() && world.node.ever_made.len() == holds);
        world.wait(500);
        world.claim("a", "gpu0", 60);
        world.wait(0);
        assert!(world.node.profilers.contains("a") && !world.has_ended("a"));
    }
    world.park("a", true);
    world.leave("a");
    world.wait(0);
    assert!(world.is_whole() && world.has_ended("a"));
}

#[test]
fn a_run_that_parks_and_keeps_the_counters_is_ended_before_the_collector_returns() {
    for claims_again in [false, true] {
        let mut world = World::profiling();
        world.park("a", false);
        if claims_again {
            world.claim("a", "gpu0", 60);
        }
        world.wait(9);
        assert!(!world.is_whole() && !world.has_ended("a"));
        world.wait(0);
        assert!(world.is_whole() && world.node.calls.contains(&"end a true".into()));
        assert_eq!(world.cause("a"), Some(Code::PAUSE_INTERRUPTED));
    }
}

#[test]
fn counters_that_come_free_a_moment_late_cost_a_parked_run_nothing() {
    let mut world = World::profiling();
    world.park("a", false);
    world.wait(1);
    world.node.profilers.clear();
    world.wait(0);
    assert!(world.is_whole() && !world.has_ended("a"));
}

#[test]
fn a_collector_that_is_back_without_its_counters_ends_only_its_holds_parked_runs() {
    for method in ["nodeLabel", "dcgm"] {
        let mut world = World::with(&[("x", &[true])]);
        world.node.methods.insert("x0", method);
        world.park("loading", true);
        world.claim("a", "gpu0", 60);
        world.wait(0);
        world.park("a", true);
        world.node.impaired = true;
        world.wait(6);
        assert!(!world.has_ended("a"), "{method}");
        world.wait(3);
        assert!(
            world.has_ended("a") && !world.has_ended("loading"),
            "{method}"
        );
    }
}

#[test]
fn a_run_that_takes_the_counters_from_a_returning_collector_is_ended_whatever_it_has_said() {
    for (holder, is_ours) in [("a", true), ("loading", true), ("stranger", false)] {
        let mut world = World::profiling();
        world.park("loading", true);
        world.leave("a");
        (world.node.impaired, world.node.named) = (true, vec![holder.into()]);
        world.wait(9);
        let killed = world.node.calls.iter().filter(|it| it.ends_with(" true"));
        let expected = is_ours.then(|| format!("end {holder} true"));
        assert_eq!(BTreeSet::from_iter(killed), expected.iter().collect());
    }
}

#[test]
fn a_shared_hold_lasts_until_its_last_run_has_parked() {
    let mut world = World::profiling();
    world.claim("b", "gpu1", 30);
    world.wait(0);
    world.park("a", true);
    world.wait(5);
    assert!(!world.is_whole());
    world.park("b", true);
    world.wait(0);
    assert!(world.is_whole() && !world.has_ended("a") && !world.has_ended("b"));
}

#[test]
fn a_restart_at_any_step_of_the_return_spares_a_parked_run() {
    for steps in 0..5 {
        let mut world = World::profiling();
        world.park("a", true);
        (0..steps).for_each(|_| _ = world.step());
        world.restart("boot");
        world.node.hides_interruptions = true;
        // The new agent hears from the runner only after a moment.
        world.wait(2);
        world.park("a", true);
        world.wait(0);
        assert!(world.is_whole() && !world.has_ended("a"), "{steps}");
    }
}

#[test]
fn an_adopted_hold_whose_restore_has_not_begun_checks_its_parked_runs() {
    let mut world = World::profiling();
    for _ in 0..2 {
        world.restart("boot");
        world.wait(1);
    }
    world.park("a", false);
    world.wait(9);
    assert!(!world.is_whole());
    world.wait(1);
    assert!(world.is_whole() && world.has_ended("a"));
}

#[test]
fn any_adopted_hold_that_has_admitted_a_run_checks_its_parked_runs() {
    let mut world = World::profiling();
    world.node.is_untouched = false;
    world.restart("boot");
    world.driver.machine.resume("a", vec!["gpu0".into()]);
    world.claim("b", "gpu1", 30);
    world.wait(1);
    world.park("a", false);
    world.park("b", true);
    world.wait(9);
    assert!(!world.is_whole());
    world.wait(1);
    assert!(world.is_whole() && world.has_ended("a") && !world.has_ended("b"));
}
