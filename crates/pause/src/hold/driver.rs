//! Carries out the machine's steps through a backend.
//!
//! Its owner calls [`Driver::next`] and [`Driver::perform`] in turn, sleeps when told to, and
//! between two steps passes claims and departures on to the machine.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuprof_diagnosis::Finding;
use jiff::Timestamp;

use super::backend::{Backend, Permit};
use super::leftovers::Sweeps;
use super::machine::Machine;
use super::protocol::{Claim, Failure, HoldLimits, Step};
use crate::obstacles::{Obstacles, SETTLE};
use crate::record::{Pause, Record};

/// How often the policy is asked again about a deferred claim.
const POLICY_POLL: Duration = Duration::from_secs(1);
/// A collector that is not back after this long is hurried.
const SLOW_RETURN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Driver {
    pub machine: Machine,
    sweeps: Sweeps,
    /// Records that wait to be adopted. A journal has several only if someone has tampered with it.
    recovered: Vec<Record>,
    /// For each pause that may have been made, by its index in the record.
    times: BTreeMap<usize, PauseTimes>,
    /// How long a collector's new process gets to serve its metrics.
    warm_up: Duration,
    /// Why every claim is refused from now on.
    closed: Option<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PauseTimes {
    pub made: Timestamp,
    /// The first attempt to undo it.
    pub undone: Option<Timestamp>,
    /// When the wait for its collector ended.
    pub over: Option<Timestamp>,
}

impl Driver {
    /// Takes over the holds that an earlier process has left in the journal.
    pub fn new(limits: HoldLimits, recovered: Vec<Record>, backend: &impl Backend) -> Self {
        let mut driver = Self {
            machine: Machine::new(limits),
            sweeps: Sweeps::default(),
            recovered,
            times: BTreeMap::new(),
            // This leaves time for a second start.
            warm_up: (limits.restore / 4).max(SETTLE),
            closed: None,
        };
        driver.adopt_next(backend);
        driver
    }

    /// Ends any hold, and pauses nothing more.
    pub fn close(&mut self, cause: Finding, now: Duration) {
        self.machine.interrupt(&cause, now);
        self.closed = Some(cause);
    }

    /// The hold's pauses so far.
    pub fn pauses(&self) -> impl Iterator<Item = (&Pause, &PauseTimes)> {
        let pause = |index| self.machine.record()?.pauses.get(index);
        (self.times.iter()).filter_map(move |(index, times)| Some((pause(*index)?, times)))
    }

    /// Why a collector is still away: its restore has timed out, or a leftover cannot be undone.
    pub fn not_restored(&self, now: Duration) -> Option<Finding> {
        (self.machine.not_restored(now)).or_else(|| self.sweeps.failure())
    }

    pub fn next(&mut self, backend: &mut impl Backend) -> Step {
        self.review_deferral(backend);
        let step = self.machine.next(now(backend));
        for (index, times) in &mut self.times {
            if self.machine.is_restored(*index) {
                times.over.get_or_insert_with(|| backend.now().wall);
            }
        }
        match step {
            Step::Sleep { until } if self.machine.deferred().is_some() => Step::Sleep {
                until: until.map(|until| until.min(now(backend) + POLICY_POLL)),
            },
            Step::Sleep { .. } if self.machine.record().is_none() => {
                backend.withdraw_request();
                step
            }
            _ => step,
        }
    }

    /// Carries out the step that [`next`](Self::next) has just returned. Sleeping is the caller's job.
    pub async fn perform(&mut self, step: &Step, backend: &mut impl Backend) {
        match (step, self.machine.record()) {
            (Step::Look { claim, may_test }, _) => self.look(claim, *may_test, backend).await,
            (Step::EndProcesses { run, all }, _) => {
                backend.end_processes(run, *all).await;
                backend.reset_clocks(Some(run)).await;
            }
            (Step::Record, Some(record)) => {
                let written = backend.write(record).await;
                backend.set_untouched(record, self.machine.is_untouched());
                self.machine.recorded(written, now(backend));
            }
            (Step::Apply { index }, Some(record)) => {
                let made = backend.now().wall;
                let applied = backend.apply(record, *index).await;
                if let Err(why) = &applied {
                    let collector = &record.pauses[*index].collector;
                    backend.log(&format!("cannot pause {collector}: {why}"), true);
                }
                if !matches!(applied, Err(Failure::Declined(_))) {
                    self.times.insert(*index, made.into());
                }
                self.machine.applied(applied, now(backend));
            }
            (Step::CheckExit, Some(record)) => {
                let all_gone = !record.ending().any(|process| backend.is_running(process));
                self.machine.exited(all_gone, now(backend));
            }
            (Step::Watch, Some(record)) => {
                for index in 0..record.pauses.len() {
                    if let Some(cause) = backend.interruption(record, index).await {
                        return self.machine.interrupt(&cause, now(backend));
                    }
                }
            }
            (Step::CheckParked { run, gpus }, Some(record)) => {
                let mut is_held = backend.may_hold_counters(run, gpus).await;
                // If someone has undone a pause, its collector may be the holder.
                for index in 0..record.pauses.len() {
                    is_held = is_held && backend.interruption(record, index).await.is_none();
                }
                self.machine.checked_parked(run, is_held, now(backend));
            }
            (Step::Restore { index }, Some(record)) => {
                self.restore(&record.clone(), *index, backend).await;
            }
            (Step::Forget, Some(record)) => {
                if let Err(why) = backend.forget(record).await {
                    backend.log(&why, true);
                }
                // The next hold queues behind the other nodes again.
                backend.withdraw_request();
                self.machine.forgot();
                self.times.clear();
                self.adopt_next(backend);
            }
            // The machine asks for the other steps only while it has a hold.
            (Step::Sleep { .. }, _) | (_, None) => {}
        }
    }

    /// Undoes leftovers and resets clocks, unless there is a hold or a profiler. Returns whether it did.
    pub async fn tidy(&mut self, backend: &mut impl Backend) -> bool {
        let is_idle = self.machine.is_idle();
        if is_idle {
            self.sweep(backend).await;
            backend.reset_clocks(None).await;
        }
        is_idle
    }

    async fn sweep(&mut self, backend: &mut impl Backend) {
        let leftovers = backend.undo_leftovers().await;
        for why in leftovers.iter().flat_map(|leftover| &leftover.failure) {
            backend.log(&format!("cannot undo a leftover pause: {why}"), true);
        }
        self.sweeps.note(&leftovers, now(backend));
    }

    fn adopt_next(&mut self, backend: &impl Backend) {
        if let Some(mut record) = self.recovered.pop() {
            // Only the last record keeps its runs, so that the others are restored at once.
            if !self.recovered.is_empty() {
                record.runs.clear();
            }
            let times = |index| (index, record.started_at.into());
            self.times = (0..record.pauses.len()).map(times).collect();
            let is_untouched = backend.is_untouched(&record);
            self.machine.adopt(record, is_untouched, &backend.now());
        }
    }

    async fn look(&mut self, claim: &Claim, may_test: bool, backend: &mut impl Backend) {
        let is_idle = self.machine.is_idle();
        if is_idle {
            self.sweep(backend).await;
            let reason = self.sweeps.reason_to_wait(now(backend));
            if reason.is_some() && !self.refuses_claims(backend) {
                return self.machine.defer(reason, now(backend));
            }
        }
        let hold = self.machine.record();
        let obstacles = match &self.closed {
            Some(cause) => Obstacles::Blocked(cause.clone()),
            None => backend.look(claim, may_test, hold).await,
        };
        match (&obstacles, hold.map(|record| &record.pauses[..])) {
            (Obstacles::Clear { tested: true }, Some([only])) => {
                backend.note_proven_holder(&only.collector);
            }
            (Obstacles::Pausable { .. }, _) if is_idle => {
                match backend.budget_for(claim) {
                    Ok(remaining) => self.machine.budget = remaining,
                    // The wait could take an hour, and the claim's pod would keep its GPU all that time.
                    Err(cause) => return self.machine.refuse(cause),
                }
                if let Permit::Withheld(cause) = self.permit(claim, backend) {
                    return self.machine.defer(cause, now(backend));
                }
            }
            _ => {}
        }
        self.machine.looked(obstacles, &backend.now());
    }

    /// Lets a deferred claim go on once it may, and until then keeps its cause up to date.
    fn review_deferral(&mut self, backend: &mut impl Backend) {
        let Some(claim) = self.machine.deferred() else {
            return;
        };
        match self.permit(claim, backend) {
            Permit::Withheld(cause) if !self.refuses_claims(backend) => {
                self.machine.defer(cause, now(backend));
            }
            // The next look admits the claim, or refuses it with the cause.
            _ => self.machine.reconsider(),
        }
    }

    fn permit(&self, claim: &Claim, backend: &mut impl Backend) -> Permit {
        match self.sweeps.reason_to_wait(now(backend)) {
            None => backend.request_permit(claim),
            reason => Permit::Withheld(reason),
        }
    }

    fn refuses_claims(&self, backend: &impl Backend) -> bool {
        self.closed.is_some() || backend.refuses_claims()
    }

    async fn restore(&mut self, record: &Record, index: usize, backend: &mut impl Backend) {
        backend.set_untouched(record, false);
        if let Some(times) = self.times.get_mut(&index) {
            times.undone.get_or_insert_with(|| backend.now().wall);
        }
        let confirmed = self.undo_and_confirm(record, index, backend).await;
        let is_over = confirmed.is_ok();
        self.machine.restored(confirmed, now(backend));
        if !is_over {
            self.help_return(record, index, backend).await;
        }
    }

    async fn undo_and_confirm(
        &self,
        record: &Record,
        index: usize,
        backend: &mut impl Backend,
    ) -> Result<(), String> {
        let Pause {
            collector, process, ..
        } = &record.pauses[index];
        let waited = self.machine.restoring_for(now(backend));
        if !backend.undo(record, index).await? {
            backend.log(
                &format!("someone has switched {collector} off since; that stays"),
                false,
            );
            return Ok(());
        }
        let has_resumed = record.resume_is_proof(index)
            && record.boot_id == backend.now().boot_id
            && backend.is_running(*process);
        if !has_resumed {
            backend.confirm(record, index, waited).await?;
        }
        backend.log(&format!("{collector} collects again"), false);
        Ok(())
    }

    /// Hurries a collector that is slow to return, and restarts one that is back without its metrics.
    async fn help_return(&mut self, record: &Record, index: usize, backend: &mut impl Backend) {
        let pause = &record.pauses[index];
        let waited = self.machine.restoring_for(now(backend));
        // A user's loop of ncu runs goes on after its pod's loan, and would be quicker than the collector.
        let is_in_time = !self.machine.may_give_up(now(backend));
        if is_in_time {
            backend.end_latecomers(record).await;
        }
        if waited >= SLOW_RETURN {
            backend.hurry(pause).await;
        }
        if waited >= SLOW_RETURN.min(self.warm_up) {
            for run in backend.named_holders().await {
                self.machine.end_holder(&run);
            }
        }
        // One that was paused in place resumes at once, so a delay means that something holds the counters.
        if waited >= self.warm_up && pause.change.is_in_place() {
            self.machine.distrust_parked();
            if is_in_time {
                backend.clear_way(record, pause).await;
            }
        }
        // One that never starts may have another obstacle, which is no reason to end a program.
        if self.machine.may_give_up(now(backend)) {
            for (run, gpus) in self.machine.parked_in_hold() {
                let is_held = backend.may_hold_counters(&run, &gpus).await;
                self.machine.checked_parked(&run, is_held, now(backend));
            }
        }
        // A process that is shutting down may not live to undo another pause.
        if waited >= self.warm_up
            && self.closed.is_none()
            && self.machine.may_restart(&pause.collector)
            && let Some(again) = backend.restart_for(pause, self.warm_up).await
            // There is only one restart, so it waits until it can help.
            && backend.clear_way(record, &again).await
        {
            let collector = &pause.collector;
            backend.log(
                &format!("restarting {collector}, which is back without its metrics"),
                true,
            );
            self.machine.distrust_parked();
            self.machine.restart(again, now(backend));
        }
    }
}

fn now(backend: &impl Backend) -> Duration {
    backend.now().since_boot
}

impl From<Timestamp> for PauseTimes {
    fn from(made: Timestamp) -> Self {
        Self {
            made,
            undone: None,
            over: None,
        }
    }
}
