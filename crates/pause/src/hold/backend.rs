//! What the driver needs from the machine that it runs on.

use std::time::Duration;

use gpuprof_diagnosis::Finding;

use super::leftovers::Leftover;
use super::protocol::{Claim, Failure};
use crate::obstacles::Obstacles;
use crate::record::{Moment, Pause, Record};

/// Whether the policy lets a hold start now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Permit {
    Given,
    /// Without a cause, the wait is too short to report.
    Withheld(Option<Finding>),
}

/// The driver makes one call at a time, so each needs a timeout: a call that hangs would keep the
/// hold past its deadline. `index` names one of the record's pauses.
///
/// The methods with a default are those that only a Kubernetes node needs.
#[allow(async_fn_in_trait, reason = "no caller is generic over a spawned task")]
pub trait Backend {
    fn now(&self) -> Moment;
    /// Tells the user or the admin what is happening.
    fn log(&self, line: &str, is_warning: bool);

    /// Tries to undo every pause of ours that stands. It is called only while there is no hold.
    async fn undo_leftovers(&mut self) -> Vec<Leftover>;
    /// What is in the claim's way. Only with `may_test` may the counters be reserved to find out.
    async fn look(&mut self, claim: &Claim, may_test: bool, hold: Option<&Record>) -> Obstacles;
    /// Writes the record to the journal, durably.
    async fn write(&mut self, record: &Record) -> Result<(), String>;
    async fn apply(&mut self, record: &Record, index: usize) -> Result<(), Failure>;
    /// Whether the process with this PID and start time still runs.
    fn is_running(&self, process: (u32, u64)) -> bool;
    /// How someone else has ended the pause, if they have. None if that cannot be checked.
    async fn interruption(&mut self, record: &Record, index: usize) -> Option<Finding>;
    /// Kills the run's processes that have a GPU open, or with `all` every one. Reports any survivors.
    async fn end_processes(&mut self, run: &str, all: bool);
    /// Resets the clocks that this run, or with none any run, has left locked.
    async fn reset_clocks(&mut self, run: Option<&str>);
    /// Undoes the pause if it still stands. False if someone else has switched the collector off.
    async fn undo(&mut self, record: &Record, index: usize) -> Result<bool, String>;
    /// Fails, with the reason, until the collector is seen to collect. `waited` is the restore's age.
    async fn confirm(
        &mut self,
        record: &Record,
        index: usize,
        waited: Duration,
    ) -> Result<(), String>;
    /// The pause that would end the collector's new process, if that is older than `warm_up` and
    /// still lacks its metrics.
    async fn restart_for(&mut self, pause: &Pause, warm_up: Duration) -> Option<Pause>;
    /// Removes the record from the journal.
    async fn forget(&mut self, record: &Record) -> Result<(), String>;

    /// Whether [`look`](Self::look) refuses every claim now, so that none need wait for a permit.
    fn refuses_claims(&self) -> bool {
        false
    }
    /// The longest hold that the hourly budget allows now, or why that is too little for this claim.
    fn budget_for(&self, _claim: &Claim) -> Result<Duration, Finding> {
        Ok(Duration::MAX)
    }
    /// Asks to start a hold for this claim. The request stands until it is withdrawn.
    fn request_permit(&mut self, _claim: &Claim) -> Permit {
        Permit::Given
    }
    fn withdraw_request(&mut self) {}
    /// Tells a later agent whether the hold's restore has yet to begin. It need not survive a reboot.
    fn set_untouched(&mut self, _record: &Record, _is_untouched: bool) {}
    fn is_untouched(&self, _record: &Record) -> bool {
        false
    }
    /// Whether these GPUs' counters are held, and not by a process that is known to be another's.
    async fn may_hold_counters(&mut self, _run: &str, _gpus: &[String]) -> bool {
        false
    }
    /// The runs, or other pods, that the GPU driver names as holding counters. It reserves nothing.
    async fn named_holders(&mut self) -> Vec<String> {
        Vec::new()
    }
    /// Ends the profilers that the hold's pods have started since their [loans](crate::loan) ended.
    async fn end_latecomers(&mut self, _record: &Record) {}
    /// Ends what keeps this pause's collector from the counters in those pods. False if one keeps them all the same.
    async fn clear_way(&mut self, _record: &Record, _starved: &Pause) -> bool {
        true
    }
    /// Pausing this collector alone has freed the counters.
    fn note_proven_holder(&mut self, _collector: &str) {}
    /// Speeds up a collector that is slow to return.
    async fn hurry(&mut self, _pause: &Pause) {}
}
