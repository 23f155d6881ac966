//! The agent's side of one recording in a member, from the program's start to the verdict.
//!
//! Its member feeds it events, beginning with the runner's current stage. Behind ncu's lock the program
//! takes turns: it is parked, claims the counters, profiles, and is parked again.

mod files;
mod stages;

use std::collections::VecDeque;
use std::time::Duration;

use gpuprof_crds::{CaptureStage, Grant, PauseFirst, RunPhase, RunStatus};
use gpuprof_diagnosis::{Code, Finding};

use crate::claim::{Answer, END_ALLOWANCE};
use crate::member::protocol::{Effect, Event, Job};
use crate::outcome::{self, Ending, silent};
use crate::profiler::Needs;
use crate::standby::START_LIMIT;
use crate::wire::{File, Launches, Outcome, Report, Request, Stage};

const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
/// ncu reads about 25 launches a second.
pub(crate) const PACK_TIMEOUT: Duration = Duration::from_secs(1800);

pub(crate) struct CaptureMachine {
    grant: Grant,
    needs: Needs,
    max_report_mib: u64,
    state: State,
    may_be_running: bool,
    /// Why the counters must be free before the program starts, if that is known.
    pause_first: Option<PauseFirst>,
    /// When this agent first saw it with the counters.
    began: Option<Duration>,
    /// How long the current turn was to last, and then how long it may.
    turn_limit: Duration,
    ending: Ending,
}

enum State {
    New,
    /// The runner was asked to start the profiler behind its lock.
    Beginning,
    /// The program runs, and nothing of it waits for the counters.
    Parked,
    Claiming,
    NotingClocks,
    /// An armed pod waits for the other members, since then.
    AtBarrier(Duration),
    /// The runner was told that the counters are free. `stop` is why it must stop as soon as it has answered.
    Opening {
        stop: Option<Finding>,
    },
    /// The runner keeps the limit itself. These deadlines are for one that does not.
    Profiling {
        until: Duration,
    },
    Stopping {
        cause: Finding,
        until: Duration,
    },
    Packing,
    /// With the files that come after the current one.
    Fetching(VecDeque<File>),
    Reading,
    Over(Result<(), Finding>),
}

impl CaptureMachine {
    /// `needs_counters_early` is what the node remembers of the profiler's release.
    pub fn new(
        grant: Grant,
        max_report_mib: u64,
        needs_counters_early: bool,
        status: &RunStatus,
    ) -> Self {
        let seconds = status.limit_seconds.unwrap_or(grant.timeout_seconds);
        let limit = Duration::from_secs(seconds.into());
        let published = status.progress.and_then(|it| it.pause_first);
        Self {
            needs: Needs::granted(&grant),
            grant,
            max_report_mib,
            state: State::New,
            may_be_running: false,
            pause_first: published.or(needs_counters_early.then_some(PauseFirst::Remembered)),
            began: None,
            turn_limit: limit,
            ending: Ending {
                limit,
                by_budget: status.cut_by_budget,
                stopped_for: None,
                outcome: Outcome::default(),
                report: Ok(Report::Empty),
            },
        }
    }

    pub fn result(&self) -> Option<Result<(), Finding>> {
        match &self.state {
            State::Over(result) => Some(result.clone()),
            _ => None,
        }
    }

    /// Whether the profiler was asked to start, and has not been seen to end.
    pub fn may_be_running(&self) -> bool {
        self.may_be_running
    }

    pub fn step(&mut self, event: Event, now: Duration, status: &mut RunStatus) -> Vec<Effect> {
        use State::*;
        if let Event::Runner(runner) = &event {
            self.may_be_running = runner.stage.is_running();
        }
        // A capture ends in the same way whether it loses its grant or its place in the hold.
        let event = match event {
            Event::Answer(Answer::Refused(cause) | Answer::Evicted(cause)) => Event::Revoked(cause),
            other => other,
        };
        let (state, effects) = match (std::mem::replace(&mut self.state, New), event) {
            (New, Event::Runner(runner)) => self.begin(&runner.stage, now, status),
            (
                state @ (Beginning | Parked | Claiming | Opening { .. } | Profiling { .. }),
                Event::Runner(runner),
            ) => self.follow(state, &runner.stage, now, status),

            (Claiming, Event::Answer(Answer::Queued(cause) | Answer::Waiting(cause))) => {
                self.wait(RunPhase::Waiting, Some(cause), status)
            }
            (Claiming, Event::Answer(Answer::Pausing)) => {
                self.wait(RunPhase::Pausing, None, status)
            }
            (
                Claiming,
                Event::Answer(Answer::Admitted {
                    limit,
                    tested,
                    by_budget,
                }),
            ) => {
                if limit < self.turn_limit {
                    (self.ending.by_budget, status.cut_by_budget) = (by_budget, by_budget);
                    self.ending.limit = self
                        .began
                        .map_or(limit, |at| now.saturating_sub(at) + limit);
                }
                (self.turn_limit, status.counters_tested) = (limit, tested);
                self.note_clocks(now, status)
            }
            (NotingClocks, Event::Done) => self.open(now, status),
            (AtBarrier(since), Event::Done) => {
                // A hold runs out whether or not the others were ready.
                if self.needs.counters {
                    self.turn_limit = self.turn_limit.saturating_sub(now.saturating_sub(since));
                }
                self.open(now, status)
            }
            (AtBarrier(_), Event::Revoked(cause) | Event::Failed(cause)) => fail(cause),
            // There is no report to wait for, and the session will start again where it can.
            (Claiming, Event::Revoked(cause))
                if cause.code == Code::HOURLY_BUDGET_SPENT && self.began.is_none() =>
            {
                fail(cause)
            }
            (Parked | Claiming | NotingClocks, Event::Revoked(cause)) if self.may_be_running => {
                first(park(status), self.stop(cause, now))
            }
            (Claiming | NotingClocks, Event::Revoked(cause)) => fail(cause),
            (Opening { stop }, Event::Revoked(cause)) => (
                Opening {
                    stop: stop.or(Some(cause)),
                },
                Vec::new(),
            ),
            (Profiling { .. }, Event::Revoked(cause)) => self.stop(cause, now),

            (Beginning | Opening { .. }, Event::Timeout) => fail(silent()),
            (Parked | Claiming | Profiling { .. }, Event::Timeout) => {
                let cause = outcome::timed_out(self.ending.limit, &self.grant);
                fail(self.ending.blame_budget(cause))
            }
            (
                Beginning | Parked | Claiming | NotingClocks | Opening { .. } | Profiling { .. },
                Event::Failed(cause),
            ) => fail(cause),

            (Stopping { cause, until }, Event::Runner(runner)) => match runner.stage {
                // A stop is not over until the profiler is gone, but its hold can be.
                Stage::Parked { .. } => (
                    Stopping { cause, until },
                    vec![park(status), Job::Listen.until(until)],
                ),
                Stage::Profiling { .. } => {
                    (Stopping { cause, until }, vec![Job::Listen.until(until)])
                }
                Stage::Ready { .. } => fail(cause),
                // The program had ended in time, so the verdict is its own.
                Stage::Ended { ref outcome }
                    if cause.code == Code::TIMED_OUT && outcome.stopped.is_none() =>
                {
                    self.release(&runner.stage, now, status)
                }
                _ => {
                    self.ending.stopped_for = Some(cause);
                    self.release(&runner.stage, now, status)
                }
            },
            (Stopping { cause, .. }, Event::Failed(_) | Event::Timeout) => fail(cause),

            (Packing, Event::Runner(runner)) => self.collect(&runner.stage, now, status),
            (Packing, Event::Timeout) => self.lose_files(silent(), status),
            (Packing | Fetching(_), Event::Failed(cause)) => self.lose_files(cause, status),
            (Fetching(left), Event::Stored(artifacts)) => {
                status.artifacts.extend(artifacts);
                self.fetch(left, status)
            }
            (Reading, Event::Read(files)) => {
                let result = self.judge(files, status);
                // A second run that profiled nothing has not shown that the order was at fault.
                let has_helped =
                    self.pause_first == Some(PauseFirst::Rerun) && status.summary.is_some();
                let release = status.tool.clone().filter(|_| has_helped);
                let remember = release.map(Effect::RememberPauseFirst);
                (Over(result), Vec::from_iter(remember))
            }
            (state, _) => (state, Vec::new()),
        };
        self.state = state;
        effects
    }

    /// Asks for the counters for as long as the capture may yet last.
    fn claim(&mut self, now: Duration, status: &mut RunStatus) -> Transition {
        if !self.needs.counters {
            return self.note_clocks(now, status);
        }
        let used = self.began.map_or(0, |at| now.saturating_sub(at).as_secs());
        let left = self.ending.limit.as_secs().saturating_sub(used).max(1);
        self.turn_limit = Duration::from_secs(left);
        let (gpus, limit) = (status.gpus.clone(), self.turn_limit);
        (
            State::Claiming,
            vec![Effect::Claim { gpus, limit }, self.listen()],
        )
    }

    /// Until the capture begins, only the operator's start timeout ends a wait.
    fn listen(&self) -> Effect {
        Effect::Start {
            job: Job::Listen,
            deadline: (self.began).map(|at| at + self.ending.limit + self.time_to_end()),
        }
    }

    fn wait(&self, phase: RunPhase, cause: Option<Finding>, status: &mut RunStatus) -> Transition {
        (status.phase, status.cause) = (self.began.map_or(phase, |_| RunPhase::Profiling), cause);
        (State::Claiming, Vec::new())
    }

    fn note_clocks(&mut self, now: Duration, status: &mut RunStatus) -> Transition {
        if let Some(attached) = &mut status.attached {
            (attached.ready, status.cause) = (true, None);
            return (State::AtBarrier(now), vec![Job::AwaitBarrier.start()]);
        }
        if !self.needs.locks_clocks {
            return self.open(now, status);
        }
        (
            State::NotingClocks,
            vec![Job::NoteClocks(status.gpus.clone()).start()],
        )
    }

    fn open(&mut self, now: Duration, status: &mut RunStatus) -> Transition {
        self.may_be_running = true;
        // From here on the program is no longer behind the lock.
        if status.progress.is_some() {
            self.show(CaptureStage::Capturing, None, status);
        }
        let open = Request::Open {
            seconds: self.turn_limit.as_secs(),
        };
        // An armed pod answers once nsys records.
        let starting = status
            .attached
            .as_ref()
            .map_or(Duration::ZERO, |_| START_LIMIT);
        (
            State::Opening { stop: None },
            vec![Job::Ask(open).until(now + starting + OPEN_TIMEOUT)],
        )
    }

    /// The API server's integers are signed, and the runner's figures are a tenant's.
    fn show(&self, stage: CaptureStage, launches: Option<Launches>, status: &mut RunStatus) {
        // A timeline has progress to show only if it began behind the lock.
        let began_open = stage == CaptureStage::Capturing && status.progress.is_none();
        if began_open && !self.needs.announces_launches {
            return;
        }
        let progress = status.progress.get_or_insert_default();
        (progress.stage, progress.pause_first) = (stage, self.pause_first);
        if let Some(Launches { done, of }) = launches {
            let bounded = |count: u64| count.min(i32::MAX.unsigned_abs().into()) as u32;
            (progress.launches, progress.launch_limit) = (bounded(done), of.map(bounded));
        }
    }

    fn mark_started(&mut self, now: Duration, status: &mut RunStatus) {
        self.began.get_or_insert(now);
        (status.phase, status.cause) = (RunPhase::Profiling, None);
        status.trace_only = !self.needs.counters;
        status.limit_seconds = self.ending.limit.as_secs().try_into().ok();
    }

    fn profile(&mut self, launches: Launches, now: Duration, status: &mut RunStatus) -> Transition {
        self.mark_started(now, status);
        self.show(CaptureStage::Capturing, Some(launches), status);
        let until = now + self.turn_limit + self.time_to_end();
        (State::Profiling { until }, vec![Job::Listen.until(until)])
    }

    fn stop(&self, cause: Finding, now: Duration) -> Transition {
        let until = now + self.time_to_end();
        (
            State::Stopping { cause, until },
            vec![Job::Ask(Request::Stop).until(until)],
        )
    }

    /// A hold's allowance includes the stop grace. A capture with no hold gets its grace on top.
    fn time_to_end(&self) -> Duration {
        let grace = (!self.needs.counters).then(|| self.needs.stop_grace());
        END_ALLOWANCE + grace.unwrap_or_default()
    }
}

type Transition = (State, Vec<Effect>);

/// The transition, with one more effect before its own.
fn first(effect: Effect, (state, mut effects): Transition) -> Transition {
    effects.insert(0, effect);
    (state, effects)
}

fn park(status: &RunStatus) -> Effect {
    Effect::Park {
        gpus: status.gpus.clone(),
    }
}

fn fail(cause: Finding) -> Transition {
    (State::Over(Err(cause)), Vec::new())
}
