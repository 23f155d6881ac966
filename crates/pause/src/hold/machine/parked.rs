//! Runs that live on behind their profiler's lock while the collectors return.
//!
//! The lock is in a tenant's hands, so a parked run is believed only while nothing speaks against it.

use std::time::Duration;

use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::claim::{Answer, END_ALLOWANCE};

use super::Machine;
use super::outcomes::EXIT_POLL;
use super::state::{Hold, HoldStage};

impl Machine {
    /// Notes that a run needs no counters for now. Its processes are left alone, and it may claim again.
    pub fn park(&mut self, run: &str, gpus: Vec<String>) {
        self.withdraw(run);
        self.running.remove(run);
        self.parked.insert(run.to_owned(), gpus);
    }

    /// The parked runs that the hold was for, with their GPUs.
    pub(in crate::hold) fn parked_in_hold(&self) -> Vec<(String, Vec<String>)> {
        let runs = self.record().into_iter().flat_map(|record| &record.runs);
        let with_gpus = |run: &String| Some((run.clone(), self.parked.get(run)?.clone()));
        runs.filter_map(with_gpus).collect()
    }

    /// Whether no collector can be back yet, so that held counters speak against a parked run.
    pub(in crate::hold) fn is_untouched(&self) -> bool {
        let is_restoring = |hold: &Hold| matches!(hold.stage, HoldStage::Restoring { .. });
        (self.hold.as_ref()).is_some_and(|hold| !hold.may_be_undone && !is_restoring(hold))
    }

    /// Reports a `Step::CheckParked`.
    pub(in crate::hold) fn checked_parked(&mut self, run: &str, is_held: bool, now: Duration) {
        // A program that ncu has just killed loses the lock at once, and the counters only as it is torn down.
        let lingers = self.restoring_for(now) < END_ALLOWANCE;
        let Some(hold) = &mut self.hold else { return };
        if !is_held {
            hold.unchecked.retain(|it| it != run);
        } else if lingers && now + EXIT_POLL < hold.record.deadline_since_boot {
            hold.due = now + EXIT_POLL;
        } else {
            self.end_holder(run);
        }
    }

    /// Ends a run that has the counters while a collector waits for them, whether it says that it is
    /// parked or that it has ended. Any other holder is none of ours to end.
    pub(in crate::hold) fn end_holder(&mut self, run: &str) {
        if self.record().is_some_and(|it| it.runs.contains(run)) {
            self.to_end.insert(run.to_owned(), false);
        }
        self.end_parked(
            run,
            "The program kept the counters when its capture had no right to them, so it was ended.",
        );
    }

    /// Ends the hold's parked runs, since a collector cannot get its counters back. One of them may take
    /// the counters only now and then, which no test would show.
    pub(in crate::hold) fn distrust_parked(&mut self) {
        for (run, _) in self.parked_in_hold() {
            self.end_parked(&run, "A collector could not get the counters back while the program ran on, so the program was ended.");
        }
    }

    fn end_parked(&mut self, run: &str, why: &str) {
        if self.parked.contains_key(run) {
            self.leave(run, false);
            let cause = Finding::new(Code::PAUSE_INTERRUPTED, why)
                .with_fix("Profile a program that does not use the counters itself, and leave capture.then at Stop.");
            self.answers.insert(run.to_owned(), Answer::Evicted(cause));
        }
    }
}
