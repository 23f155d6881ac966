//! The hold's state machine. It does no I/O and reads no clock.
//!
//! Runs [`claim`](Machine::claim) the counters and [`leave`](Machine::leave). The driver asks for the
//! next step, performs it, and reports how it went before it asks again. Times are since boot.
//!
//! A pause is recorded before it is made, and made only while no profiler runs. Every run's
//! processes are ended before any pause is undone, unless it is [parked](Machine::park).

mod outcomes;
mod parked;
mod queue;
mod state;
mod view;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use gpuprof_crds::HoldState;
use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::claim::{Answer, END_ALLOWANCE};

use super::protocol::{Claim, HoldLimits, Step};
use crate::record::{Moment, Record};
use state::{Hold, HoldStage, Restart};

/// What a hold allows for pausing, beyond the run's own time.
const PAUSE_ALLOWANCE: Duration = Duration::from_secs(60);
const WATCH_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Machine {
    limits: HoldLimits,
    /// What remained of the hourly budget when the hold was asked for.
    pub(super) budget: Duration,
    /// In the order of their turns. Only the first is served.
    queue: VecDeque<Claim>,
    /// Whose each run is, from its claim until it leaves.
    tenants: BTreeMap<String, String>,
    /// The claim that needs a pause, which cannot be made until the admitted runs are over.
    needs_own_hold: Option<String>,
    /// The GPUs of each admitted run.
    running: BTreeMap<String, Vec<String>>,
    /// The GPUs of each run that lives on behind its profiler's lock.
    parked: BTreeMap<String, Vec<String>>,
    /// Runs that are over and whose processes are still to be killed, and whether their profiler was seen to end.
    to_end: BTreeMap<String, bool>,
    answers: BTreeMap<String, Answer>,
    hold: Option<Hold>,
    deferral: Option<Deferral>,
}

/// The first claim needs a pause that the policy does not allow yet.
#[derive(Clone, Debug)]
struct Deferral {
    cause: Option<Finding>,
    /// When to look again, since the counters may come free meanwhile.
    until: Duration,
}

impl Machine {
    pub(super) fn new(limits: HoldLimits) -> Self {
        Self {
            limits,
            budget: Duration::MAX,
            queue: VecDeque::new(),
            tenants: BTreeMap::new(),
            needs_own_hold: None,
            running: BTreeMap::new(),
            parked: BTreeMap::new(),
            to_end: BTreeMap::new(),
            answers: BTreeMap::new(),
            hold: None,
            deferral: None,
        }
    }

    /// Takes over a recorded hold. Its runs count as running until they leave or the deadline passes.
    pub(super) fn adopt(&mut self, mut record: Record, is_untouched: bool, at: &Moment) {
        let now = at.since_boot;
        if record.boot_id == at.boot_id {
            self.running
                .extend(record.runs.iter().map(|run| (run.clone(), Vec::new())));
        } else {
            record.deadline_since_boot = now;
        }
        self.deferral = None;
        self.hold = Some(Hold {
            // Past the deadline, the last resorts act.
            may_be_undone: !is_untouched || now >= record.deadline_since_boot,
            ..Hold::open(record, now)
        });
    }

    pub fn claim(&mut self, claim: Claim) {
        self.claim_for("", claim);
    }

    /// Notes a run that was profiling before a restart.
    pub fn resume(&mut self, run: &str, gpus: Vec<String>) {
        self.running.insert(run.to_owned(), gpus);
    }

    /// `ended` says that the run's profiler was seen to end, or never started.
    pub fn leave(&mut self, run: &str, ended: bool) {
        self.withdraw(run);
        if self
            .running
            .remove(run)
            .or(self.parked.remove(run))
            .is_some()
        {
            self.to_end.insert(run.to_owned(), ended);
        }
    }

    /// Takes back a run's claim.
    fn withdraw(&mut self, run: &str) {
        let was_served = self.queue.front().is_some_and(|claim| claim.run == run);
        self.queue.retain(|claim| claim.run != run);
        self.answers.remove(run);
        self.tenants.remove(run);
        self.needs_own_hold.take_if(|it| it == run);
        if was_served {
            self.deferral = None;
            self.stop_pausing();
        }
    }

    /// Kills every admitted run but these. An adopted hold's record may list runs that have gone since.
    pub fn keep_only(&mut self, runs: &[String]) {
        let gone = self.running.keys().filter(|run| !runs.contains(run));
        for run in gone.cloned().collect::<Vec<_>>() {
            self.leave(&run, false);
        }
    }

    /// Ends the hold early: its runs are told to stop, and are killed if they don't.
    pub fn interrupt(&mut self, cause: &Finding, now: Duration) {
        if matches!(
            self.state(now),
            Some(HoldState::Pausing | HoldState::Paused)
        ) {
            self.evict(cause, now + END_ALLOWANCE);
        }
    }

    /// Ends a [`defer`](Self::defer): the first claim is looked at again.
    pub(super) fn reconsider(&mut self) {
        self.deferral = None;
    }

    /// Stops waiting for a collector that an admin says will stay away.
    pub fn abandon(&mut self, id: &str, now: Duration) {
        if self.may_give_up(now)
            && let Some(Hold {
                record,
                stage: HoldStage::Restoring { left, .. },
                ..
            }) = &mut self.hold
            && record.id == id
        {
            left.clear();
        }
    }

    pub(super) fn next(&mut self, now: Duration) -> Step {
        self.advance(now);
        if let Some((run, ended)) = self.to_end.pop_first() {
            return Step::EndProcesses { run, all: !ended };
        }
        self.deferral.take_if(|deferral| now >= deferral.until);
        if let Some(Deferral { cause, until }) = self.deferral.clone() {
            cause.iter().for_each(|cause| self.tell_all(cause));
            return Step::Sleep { until: Some(until) };
        }
        // Someone may have undone the pauses, so a check that is due comes first.
        let may_join = |hold: &Hold| hold.stage == HoldStage::Open && now < hold.due;
        if let Some(claim) = self.serve(now)
            && self.hold.as_ref().is_none_or(may_join)
        {
            return Step::Look {
                claim,
                may_test: self.running.is_empty(),
            };
        }
        let Some(hold) = &mut self.hold else {
            return Step::Sleep { until: None };
        };
        hold.unchecked.retain(|run| self.parked.contains_key(run));
        if let Some(run) = hold.unchecked.first().filter(|_| now >= hold.due) {
            let (run, gpus) = (run.clone(), self.parked[run].clone());
            return Step::CheckParked { run, gpus };
        }
        match hold.restart {
            Some(Restart::Recording) => return Step::Record,
            Some(Restart::Applying) => {
                let index = hold.record.pauses.len() - 1;
                return Step::Apply { index };
            }
            Some(Restart::AwaitingExit { .. }) if now >= hold.due => return Step::CheckExit,
            // The restore's own sleep, below, lasts until the next poll.
            Some(Restart::AwaitingExit { .. }) | None => {}
        }
        match (&hold.stage, self.queue.front()) {
            (HoldStage::Recording { .. }, _) => Step::Record,
            (HoldStage::Applying { index }, _) => Step::Apply { index: *index },
            (HoldStage::Restoring { left, .. }, _) if left.is_empty() => Step::Forget,
            (HoldStage::Evicting { until }, _) => Step::Sleep {
                until: Some(*until),
            },
            (HoldStage::Restoring { .. }, _) if now < hold.due => Step::Sleep {
                until: Some(hold.due),
            },
            _ if now < hold.due => Step::Sleep {
                until: Some(hold.due.min(hold.record.deadline_since_boot)),
            },
            (HoldStage::AwaitingExit { .. }, _) => Step::CheckExit,
            (HoldStage::Checking { .. }, Some(claim)) => Step::Look {
                claim: claim.clone(),
                may_test: self.running.is_empty(),
            },
            (HoldStage::Restoring { left, .. }, _) => Step::Restore { index: left[0].0 },
            (HoldStage::Open | HoldStage::Checking { .. }, _) => {
                hold.due = now + WATCH_POLL;
                Step::Watch
            }
        }
    }

    /// Evicts the runs at the deadline, and begins the restore once no run is left.
    fn advance(&mut self, now: Duration) {
        let Some(hold) = &self.hold else { return };
        if matches!(hold.stage, HoldStage::Restoring { .. }) {
            return;
        }
        if now >= hold.record.deadline_since_boot {
            self.evict(
                &Finding::new(Code::TIMED_OUT, "The pause reached its deadline."),
                now,
            );
        }
        let Some(hold) = &mut self.hold else { return };
        if matches!(hold.stage, HoldStage::Evicting { until } if now >= until) {
            self.to_end.extend(
                std::mem::take(&mut self.running)
                    .into_keys()
                    .map(|run| (run, false)),
            );
        }
        if matches!(hold.stage, HoldStage::Open | HoldStage::Evicting { .. })
            && self.running.is_empty()
        {
            let left = (0..hold.record.pauses.len())
                .map(|index| (index, String::new()))
                .collect();
            (hold.stage, hold.due) = (HoldStage::Restoring { since: now, left }, now);
            // Otherwise it may be the collector that has the counters.
            if !hold.may_be_undone {
                hold.unchecked = hold.record.runs.iter().cloned().collect();
            }
        }
    }

    /// Turns the first claim away.
    pub(super) fn refuse(&mut self, cause: Finding) {
        if let Some(claim) = self.queue.pop_front() {
            self.answers.insert(claim.run, Answer::Refused(cause));
        }
        self.stop_pausing();
    }

    fn evict(&mut self, cause: &Finding, until: Duration) {
        if self.hold.as_ref().is_some_and(Hold::is_pausing) {
            self.refuse(cause.clone());
        }
        for run in self.running.keys() {
            if !matches!(self.answers.get(run), Some(Answer::Evicted(_))) {
                self.answers
                    .insert(run.clone(), Answer::Evicted(cause.clone()));
            }
        }
        if let Some(hold) = &mut self.hold {
            hold.stage = HoldStage::Evicting {
                until: until.min(hold.record.deadline_since_boot),
            };
        }
    }

    fn stop_pausing(&mut self) {
        if let Some(hold) = self.hold.as_mut().filter(|hold| hold.is_pausing()) {
            hold.stage = HoldStage::Open;
        }
    }
}
