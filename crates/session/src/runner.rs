//! The pod's side of a session: which request is served when, and when the profiler is stopped.
//!
//! The runner keeps the time limit itself, so the profiler ends even if the agent is dead.

mod protocol;
mod recording;
#[cfg(test)]
mod tests;

use std::time::Duration;

use gpuprof_diagnosis::Finding;

use crate::plan::Plan;
use crate::wire::{File, Order, Outcome, Report, Request, Stage, Stopped};
pub use protocol::{Counts, Effect, Event, Exit, Look};
use recording::Recording;

#[derive(Debug)]
enum State {
    Waiting,
    Checking,
    Refused(Finding),
    Ready(Order),
    Starting(Order, Recording),
    /// From the program's start to the profiler's end, whoever has the counters.
    Profiling(Recording),
    Ended(Outcome),
    Packing(Outcome),
    Packed(Outcome, Report, Vec<File>),
}

/// Times count from the runner's start.
#[derive(Debug)]
pub struct Runner {
    plan: Plan,
    /// These two are known from the check on.
    release: String,
    counts: Counts,
    image: Option<String>,
    agent_away_since: Option<Duration>,
    state: State,
}

impl Runner {
    pub fn new(plan: &Plan) -> Self {
        Self {
            plan: plan.clone(),
            release: String::new(),
            counts: Counts::default(),
            image: None,
            agent_away_since: Some(Duration::ZERO),
            state: State::Waiting,
        }
    }

    /// Whether the next [`Event::Tick`] should come at once, since monitoring waits for it.
    pub fn is_urgent(&self) -> bool {
        matches!(&self.state, State::Profiling(recording) if recording.is_closing())
    }

    /// An event that does not fit the state is ignored, so the agent may repeat any request.
    pub fn step(&mut self, event: Event, now: Duration) -> Vec<Effect> {
        match (event, &mut self.state) {
            (Event::AgentConnected, state) => {
                self.agent_away_since = None;
                match state {
                    State::Profiling(recording) => vec![recording.announce(now)],
                    _ => vec![Effect::Announce(self.stage())],
                }
            }
            (Event::AgentDisconnected, _) => {
                self.agent_away_since.get_or_insert(now);
                Vec::new()
            }
            (Event::Exited(exit), State::Profiling(recording))
                if exit.met_busy_counters && recording.never_had_counters() =>
            {
                self.enter(State::Ready(Order::Again))
            }
            (Event::Exited(exit), State::Profiling(recording)) => {
                let outcome = recording.outcome(exit);
                let terminated = outcome.stopped == Some(Stopped::Terminated);
                let mut effects = self.enter(State::Ended(outcome));
                effects.extend(terminated.then_some(Effect::Abort));
                effects
            }
            (event, State::Profiling(recording)) => {
                let away = self.agent_away_since.map(|at| now.saturating_sub(at));
                recording.step(event, now, away.unwrap_or_default())
            }
            (Event::Request(request), _) => self.serve(request, now),
            (
                Event::Checked {
                    release,
                    counts,
                    has_lock,
                },
                State::Checking,
            ) => {
                (self.release, self.counts) = (release, counts);
                self.enter(State::Ready(match has_lock {
                    true => Order::PauseLate,
                    false => Order::PauseFirst,
                }))
            }
            (Event::Started, &mut State::Starting(_, recording)) => {
                self.enter(State::Profiling(recording))
            }
            (Event::Failed(cause), State::Checking | State::Starting(..)) => {
                self.enter(State::Refused(cause))
            }
            (Event::Packed(report, files), State::Packing(outcome)) => {
                let outcome = outcome.clone();
                self.enter(State::Packed(outcome, report, files))
            }
            (Event::Terminated, _) => vec![Effect::Abort],
            _ => Vec::new(),
        }
    }

    /// Serves a request while no profiler runs.
    fn serve(&mut self, request: Request, now: Duration) -> Vec<Effect> {
        let (state, effect) = match (request, &self.state) {
            (
                Request::Prepare {
                    prefix,
                    image,
                    gpus,
                    secrets,
                },
                State::Waiting,
            ) => {
                self.image = image;
                (
                    State::Checking,
                    Effect::Check {
                        prefix,
                        gpus,
                        secrets,
                    },
                )
            }
            (Request::Begin { seconds }, &State::Ready(order @ Order::PauseLate)) => {
                let recording = Recording::behind_lock(seconds, &self.plan, self.counts);
                (State::Starting(order, recording), Effect::Start { order })
            }
            (Request::Open { seconds }, &State::Ready(offered)) => {
                let recording =
                    Recording::behind_lock(seconds, &self.plan, self.counts).without_lock(now);
                let order = match offered {
                    Order::PauseLate => Order::PauseFirst,
                    other => other,
                };
                (State::Starting(offered, recording), Effect::Start { order })
            }
            (Request::Pack, State::Ended(outcome)) => {
                let (outcome, image) = (outcome.clone(), self.image.clone());
                (
                    State::Packing(outcome.clone()),
                    Effect::Pack { outcome, image },
                )
            }
            (Request::Send { kind }, State::Packed(..)) => return vec![Effect::Send(kind)],
            (Request::Dismiss, _) => return vec![Effect::Exit],
            _ => return Vec::new(),
        };
        self.state = state;
        vec![effect]
    }

    fn enter(&mut self, state: State) -> Vec<Effect> {
        self.state = state;
        vec![Effect::Announce(self.stage())]
    }

    /// The agent learns of a step only once it is done.
    fn stage(&self) -> Stage {
        match &self.state {
            State::Waiting | State::Checking => Stage::Waiting,
            State::Refused(cause) => Stage::Refused {
                cause: cause.clone(),
            },
            &State::Ready(order) | &State::Starting(order, _) => Stage::Ready {
                tool: self.release.clone(),
                order,
            },
            State::Profiling(recording) => recording.stage(),
            State::Ended(outcome) | State::Packing(outcome) => Stage::Ended {
                outcome: outcome.clone(),
            },
            State::Packed(outcome, report, files) => Stage::Packed {
                outcome: outcome.clone(),
                report: report.clone(),
                files: files.clone(),
            },
        }
    }
}
