//! How the outcome of each step moves the machine on.

use std::time::Duration;

use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::claim::{Answer, END_ALLOWANCE};

use super::state::{EXIT_LIMIT, Hold, HoldStage, Restart};
use super::{Deferral, Machine};
use crate::hold::protocol::{Claim, Failure};
use crate::obstacles::Obstacles;
use crate::record::{Change, Moment, Pause, Record};

/// The GPU driver may free the counters a little after their holder is gone.
const LINGER_LIMIT: Duration = Duration::from_secs(3);
pub(super) const EXIT_POLL: Duration = Duration::from_millis(20);
const LOOK_POLL: Duration = Duration::from_millis(250);
const DEFERRED_POLL: Duration = Duration::from_secs(60);
const SLOWEST_RESTORE_POLL: Duration = Duration::from_secs(10);

impl Machine {
    /// Reports a `Step::Look`.
    pub(in crate::hold) fn looked(&mut self, obstacles: Obstacles, at: &Moment) {
        let now = at.since_boot;
        let Some(claim) = self.queue.front().cloned() else {
            return;
        };
        let lingering = matches!(&self.hold, Some(Hold { stage: HoldStage::Checking { until }, .. }) if now < *until);
        match obstacles {
            Obstacles::Clear { tested } => self.admit(claim, tested, now),
            Obstacles::Pausable { .. } if !self.running.is_empty() => {
                self.needs_own_hold = Some(claim.run);
                self.stop_pausing();
            }
            Obstacles::Pausable { options, cause } => match self.untried(options) {
                pauses if lingering && self.is_escalation(&pauses) => {
                    self.poll_after(now + LOOK_POLL)
                }
                pauses if !pauses.is_empty() => self.pause(&claim, pauses, at),
                _ if lingering => self.poll_after(now + LOOK_POLL),
                _ => self.refuse(self.nothing_left(cause)),
            },
            Obstacles::Blocked(_) if lingering => self.poll_after(now + LOOK_POLL),
            Obstacles::Blocked(cause) => self.refuse(cause),
        }
    }

    /// Reports a `Step::Look` whose claim must wait. The claim keeps its place in the queue.
    /// Without a `cause`, the wait is too short to report.
    pub(in crate::hold) fn defer(&mut self, cause: Option<Finding>, now: Duration) {
        if self.hold.is_none() && !self.queue.is_empty() {
            // A cause that keeps changing must not put off the next look.
            let until = self
                .deferral
                .as_ref()
                .map_or(now + DEFERRED_POLL, |it| it.until);
            self.deferral = Some(Deferral { cause, until });
        }
    }

    fn failed(&self) -> &[(Change, String)] {
        self.hold.as_ref().map_or(&[], |hold| &hold.failed)
    }

    fn nothing_left(&self, cause: Finding) -> Finding {
        let reasons: Vec<&str> = self.failed().iter().map(|(_, why)| why.as_str()).collect();
        let summary = match reasons[..] {
            [] => "The counters are still held after every pause method was tried.".to_owned(),
            _ => format!("The pause could not be made: {}", reasons.join("; ")),
        };
        Finding::new(Code::PAUSE_FAILED, summary).with_evidence(cause.summary)
    }

    /// Whether one of these is for a process that is already paused in place, and may yet free the counters.
    fn is_escalation(&self, pauses: &[Pause]) -> bool {
        let made = self.record().into_iter().flat_map(|record| &record.pauses);
        made.filter(|old| old.change.is_in_place())
            .any(|old| pauses.iter().any(|new| new.process == old.process))
    }

    /// For each holder, the gentlest change that this hold has not tried yet.
    fn untried(&self, options: Vec<Vec<Pause>>) -> Vec<Pause> {
        let made = self.record().map_or(&[][..], |record| &record.pauses);
        let mut chosen: Vec<Pause> = Vec::new();
        for holder in options {
            let next = holder
                .into_iter()
                .filter(|pause| self.failed().iter().all(|(old, _)| *old != pause.change))
                .find(|pause| made.iter().all(|old| old.change != pause.change));
            let next = next.filter(|pause| chosen.iter().all(|other| other.change != pause.change));
            chosen.extend(next);
        }
        chosen
    }

    fn pause(&mut self, claim: &Claim, pauses: Vec<Pause>, at: &Moment) {
        let (length, now) = (self.hold_length(claim), at.since_boot);
        let new = || Hold::open(Record::new(at, length, &claim.run), now);
        let hold = self.hold.get_or_insert_with(new);
        let applied = hold.record.pauses.len();
        (hold.stage, hold.due) = (HoldStage::Recording { applied }, now);
        hold.record.pauses.extend(pauses);
        self.answers.insert(claim.run.clone(), Answer::Pausing);
    }

    fn admit(&mut self, claim: Claim, tested: bool, now: Duration) {
        let mut limit = claim.limit;
        let is_short_of_budget = self.budget <= self.limits.max_hold;
        if let Some(hold) = &mut self.hold {
            // A restarted agent must know of the run before its profiler starts.
            if hold.record.runs.insert(claim.run.clone()) {
                hold.stage = HoldStage::Recording {
                    applied: hold.record.pauses.len(),
                };
                self.answers.insert(claim.run, Answer::Pausing);
                return;
            }
            limit = limit.min(
                hold.record
                    .deadline_since_boot
                    .saturating_sub(now + END_ALLOWANCE),
            );
            if limit.as_secs() == 0 {
                return self.refuse(Finding::new(
                    if is_short_of_budget {
                        Code::HOURLY_BUDGET_SPENT
                    } else {
                        Code::PAUSE_FAILED
                    },
                    "Pausing used up all the time that a hold may last.",
                ));
            }
            // The way is clear, so no restore has begun.
            (hold.stage, hold.may_be_undone) = (HoldStage::Open, false);
        }
        self.queue.pop_front();
        self.parked.remove(&claim.run);
        self.running.insert(claim.run.clone(), claim.gpus);
        let by_budget = limit < claim.limit && is_short_of_budget;
        let admitted = Answer::Admitted {
            limit,
            tested,
            by_budget,
        };
        self.answers.insert(claim.run, admitted);
    }

    /// Reports a `Step::Record`.
    pub(in crate::hold) fn recorded(&mut self, result: Result<(), String>, now: Duration) {
        let Some(hold) = &mut self.hold else { return };
        match (&hold.stage, hold.restart, result) {
            (_, Some(_), Ok(())) => hold.restart = Some(Restart::Applying),
            (_, Some(_), Err(_)) => hold.withdraw_restart(),
            (&HoldStage::Recording { applied }, None, Ok(())) => hold.apply_from(applied, now),
            (&HoldStage::Recording { applied }, None, Err(why)) => self.give_up(applied, &why),
            _ => {}
        }
    }

    /// Reports a `Step::Apply`. A pause that may have been made stays in the record, to be undone.
    pub(in crate::hold) fn applied(&mut self, result: Result<(), Failure>, now: Duration) {
        let Some(hold) = &mut self.hold else { return };
        match (&hold.stage, hold.restart, result) {
            (_, Some(_), Err(Failure::Declined(_))) => hold.withdraw_restart(),
            (_, Some(_), made) => {
                let until = now + EXIT_LIMIT;
                hold.restart = made.is_ok().then_some(Restart::AwaitingExit { until });
                hold.due = now;
            }
            (&HoldStage::Applying { index }, None, Ok(())) => hold.apply_from(index + 1, now),
            (&HoldStage::Applying { index }, None, Err(failure)) => {
                let may_be_made = matches!(failure, Failure::MayBeMade(_));
                let made = index + usize::from(may_be_made);
                let change = hold.record.pauses[index].change.clone();
                // After a stop that may have failed, nothing says whether the process will exit.
                if !change.is_on_host() || may_be_made && !change.is_in_place() {
                    return self.give_up(made, &failure.to_string());
                }
                // The next look tries this holder's next method, and the other unmade pauses again.
                hold.failed.push((change, failure.to_string()));
                hold.record.pauses.truncate(made);
                hold.apply_from(made, now);
            }
            _ => {}
        }
    }

    fn give_up(&mut self, pauses_made: usize, why: &str) {
        if let Some(hold) = &mut self.hold {
            hold.record.pauses.truncate(pauses_made);
        }
        self.refuse(Finding::new(
            Code::PAUSE_FAILED,
            format!("The pause could not be made: {why}"),
        ));
    }

    /// Reports a `Step::CheckExit`.
    pub(in crate::hold) fn exited(&mut self, all_gone: bool, now: Duration) {
        let Some(hold) = &mut self.hold else { return };
        match (&hold.stage, hold.restart) {
            (_, Some(Restart::AwaitingExit { until }))
            | (&HoldStage::AwaitingExit { until }, None)
                if !all_gone && now < until =>
            {
                hold.due = now + EXIT_POLL;
            }
            (HoldStage::AwaitingExit { .. }, None) => {
                let until = now + LINGER_LIMIT;
                hold.stage = HoldStage::Checking { until };
            }
            _ => hold.restart = None,
        }
    }

    /// Reports a `Step::Restore`. The error says why the collector is not back yet, and is never empty.
    pub(in crate::hold) fn restored(&mut self, result: Result<(), String>, now: Duration) {
        let Some(Hold {
            stage: HoldStage::Restoring { since, left },
            due,
            ..
        }) = &mut self.hold
        else {
            return;
        };
        if let (Some((index, _)), Err(why)) = (left.pop_front(), result) {
            left.push_back((index, why));
            // Back off only after every pause has been tried, so that a stuck one delays no other.
            if left
                .iter()
                .all(|(other, why)| *other >= index && !why.is_empty())
            {
                *due =
                    now + (now.saturating_sub(*since) / 10).clamp(LOOK_POLL, SLOWEST_RESTORE_POLL);
            }
        }
    }

    /// Restarts a collector that has come back without its metrics. `pause` names its new process.
    ///
    /// The restart is one more pause of the hold, undone as soon as the process is gone. So it is
    /// recorded first, has the same last resorts, and needs no more rights than the first pause.
    pub(in crate::hold) fn restart(&mut self, pause: Pause, now: Duration) {
        if self.may_restart(&pause.collector)
            && let Some(hold) = &mut self.hold
            && let HoldStage::Restoring { left, .. } = &mut hold.stage
        {
            let record = &mut hold.record;
            left.push_front((record.pauses.len(), String::new()));
            record.restarted.insert(pause.collector.clone());
            record.pauses.push(pause);
            // Past the deadline, a last resort would undo it before the process is gone.
            record.deadline_since_boot = record.deadline_since_boot.max(now + EXIT_LIMIT);
            hold.restart = Some(Restart::Recording);
        }
    }

    /// Reports a `Step::Forget`.
    pub(in crate::hold) fn forgot(&mut self) {
        self.hold = None;
    }

    fn poll_after(&mut self, due: Duration) {
        if let Some(hold) = &mut self.hold {
            hold.due = due;
        }
    }
}
