//! What each stage that the runner announces means for the capture.

use std::time::Duration;

use gpuprof_crds::{CaptureStage, PauseFirst, RunStatus};

use super::{CaptureMachine, State, Transition, fail, first, park};
use crate::member::protocol::{Effect, Job};
use crate::outcome::{gate_failed, refusal};
use crate::wire::{Launches, Order, Request, Stage, Stopped};

/// Nothing is paused while the profiler starts behind its lock, so a busy node gets a while.
const BEGIN_TIMEOUT: Duration = Duration::from_secs(30);

impl CaptureMachine {
    /// Only after an agent's restart is the runner past its first `Ready`.
    pub(super) fn begin(
        &mut self,
        stage: &Stage,
        now: Duration,
        status: &mut RunStatus,
    ) -> Transition {
        match *stage {
            Stage::Ready {
                order: Order::Again,
                ..
            } => self.run_again(now, status),
            Stage::Ready {
                order: Order::PauseLate,
                ..
            } if self.pause_first.is_none() => {
                (self.may_be_running, status.trace_only) = (true, !self.needs.counters);
                let seconds = self.grant.timeout_seconds.into();
                (
                    State::Beginning,
                    vec![Job::Ask(Request::Begin { seconds }).until(now + BEGIN_TIMEOUT)],
                )
            }
            Stage::Ready { .. } => {
                self.pause_first.get_or_insert(PauseFirst::NoLock);
                self.claim(now, status)
            }
            Stage::Parked {
                turn,
                wanted,
                launches,
            } => {
                if turn > 0 {
                    self.mark_started(now, status);
                }
                self.lock(wanted, launches, now, status)
            }
            Stage::Profiling { launches, .. } => {
                let (state, mut effects) = self.profile(launches, now, status);
                let gpus = status.gpus.clone();
                effects.extend(self.needs.counters.then_some(Effect::Resume { gpus }));
                (state, effects)
            }
            _ => {
                if status
                    .progress
                    .is_none_or(|it| it.stage != CaptureStage::Loading)
                {
                    self.mark_started(now, status);
                }
                self.release(stage, now, status)
            }
        }
    }

    /// Follows the runner to its next stage, unless it was not let that far.
    pub(super) fn follow(
        &mut self,
        state: State,
        stage: &Stage,
        now: Duration,
        status: &mut RunStatus,
    ) -> Transition {
        use State::*;
        let (is_parked, is_first_turn) = (status.is_behind_lock(), self.began.is_none());
        let has_begun = status.progress.is_some() && self.pause_first.is_none();
        match (state, stage) {
            (
                Beginning | Parked | Profiling { .. },
                &Stage::Parked {
                    wanted, launches, ..
                },
            ) if self.pause_first.is_none() => self.lock(wanted, launches, now, status),
            (Opening { stop }, &Stage::Profiling { launches, .. }) => {
                let profiling = self.profile(launches, now, status);
                stop.map_or(profiling, |cause| self.stop(cause, now))
            }
            (Profiling { until }, &Stage::Profiling { launches, .. }) => {
                self.show(CaptureStage::Capturing, Some(launches), status);
                (Profiling { until }, vec![Job::Listen.until(until)])
            }
            (Opening { stop: Some(cause) }, Stage::Ready { .. }) => fail(cause),
            // It may have taken our `Open` as the start of its second run, so the claim stands.
            (
                Opening { .. },
                Stage::Ready {
                    order: Order::Again,
                    ..
                },
            ) if has_begun && is_first_turn => {
                self.pause_first = Some(PauseFirst::Rerun);
                self.open(now, status)
            }
            (
                Parked | Claiming,
                Stage::Ready {
                    order: Order::Again,
                    ..
                },
            ) if has_begun && is_first_turn => self.run_again(now, status),
            (Profiling { .. }, _) if !stage.is_running() => self.release(stage, now, status),
            (Opening { stop }, Stage::Ended { .. }) if has_begun => {
                self.ending.stopped_for = stop;
                self.release(stage, now, status)
            }
            (Parked | Claiming, Stage::Ended { outcome }) if is_parked && has_begun => {
                // Only a launch that waits for the counters has a cause.
                if outcome.stopped == Some(Stopped::Deadline) {
                    let late =
                        "the capture's time ran out while a later launch waited for a new pause";
                    self.ending.stopped_for = status.cause.take().map(|it| it.with_evidence(late));
                }
                self.release(stage, now, status)
            }
            (Parked | Claiming, _) => fail(gate_failed("the runner left the gate unasked")),
            _ => fail(refusal(stage)),
        }
    }

    /// The program is behind the lock, so the hold may end. A launch that waits there needs a new one.
    fn lock(
        &mut self,
        wanted: bool,
        launches: Launches,
        now: Duration,
        status: &mut RunStatus,
    ) -> Transition {
        // What a hold had cut short was its own turn, and not the capture.
        self.ending.limit = Duration::from_secs(self.grant.timeout_seconds.into());
        (self.ending.by_budget, status.cut_by_budget) = (false, false);
        if self.began.is_some() {
            self.mark_started(now, status);
        }
        let stage = match launches.of {
            _ if wanted => CaptureStage::WaitingForCounters,
            _ if self.began.is_none() => CaptureStage::Loading,
            Some(enough) if launches.done >= enough => CaptureStage::Over,
            _ => CaptureStage::Idle,
        };
        self.show(stage, Some(launches), status);
        let next = match wanted {
            true => self.claim(now, status),
            // The time limit is the capture's, and a program that is to run on has none.
            false if stage == CaptureStage::Over && !self.grant.stops_program => {
                (State::Parked, vec![Job::Listen.start()])
            }
            false => (State::Parked, vec![self.listen()]),
        };
        first(park(status), next)
    }

    fn run_again(&mut self, now: Duration, status: &mut RunStatus) -> Transition {
        self.pause_first = Some(PauseFirst::Rerun);
        self.show(CaptureStage::WaitingForCounters, None, status);
        first(Effect::Leave { ended: true }, self.claim(now, status))
    }
}
