//! The side of an armed pod, whose program outlives its captures.
//!
//! To each session it shows the stages of a new runner, so the agent follows it as it follows any other. No effect
//! here can reach the program. The caller does each [`Work`] in order, beside this machine.

#[cfg(test)]
mod tests;

use std::time::Duration;

use gpuprof_diagnosis::{Code, Finding};

use crate::secrets::SecretVariables;
use crate::wire::{
    File, FileKind, Launches, Order, Outcome, Report, Request, Stage, Stopped, Window,
};

/// How long nsys may take to begin recording. The agent waits a little longer.
pub const START_LIMIT: Duration = Duration::from_secs(50);
const STOP_LIMIT: Duration = Duration::from_secs(60);
/// How long it may keep the counters once they are wanted back. This is within a hold's allowance.
const RETURN_LIMIT: Duration = Duration::from_secs(9);
/// How long a capture's files wait for an agent that has gone.
const KEEP_UNCLAIMED: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Request(Request),
    AgentLeft,
    /// The outcome of some work, with the number that it was given.
    Did(u64, Result<Done, Finding>),
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    Check {
        window: Window,
        gpus: Vec<String>,
        secrets: SecretVariables,
    },
    Start,
    /// It is done once nsys records no more and has let go of the counters.
    Stop,
    Pack {
        outcome: Outcome,
        image: Option<String>,
    },
    /// Stop any recording, and delete all that a capture has left. It has no outcome.
    Clear,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Done {
    Checked { tool: String },
    Started { unix_ms: i64 },
    Stopped,
    Packed(Report, Vec<File>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Send the agent the stage.
    Tell,
    Do(u64, Work),
    Send(FileKind),
    /// Kill nsys's own processes, which ends a recording and frees the counters. No capture works after it.
    KillProfiler,
}

#[derive(Debug, Default)]
pub struct Standby {
    /// Counts the sessions, so that work for an earlier one is not taken for this one's.
    number: u64,
    window: Option<Window>,
    state: State,
    image: Option<String>,
    recording_since_ms: Option<i64>,
    unclaimed_since: Option<Duration>,
    /// When nsys must have let go of the counters, if it takes them.
    counters_until: Option<Duration>,
    /// When nsys is killed unless it has started, or stopped, by then.
    overdue: Option<(u64, Duration)>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Waiting,
    Checking,
    Ready {
        tool: String,
    },
    /// `limit` is when the agent's permission runs out.
    Starting {
        limit: Duration,
        asked_to_stop: bool,
    },
    Recording {
        until: Duration,
        is_cut: bool,
    },
    Stopping(Outcome),
    Ended(Outcome),
    Packing(Outcome),
    Packed(Outcome, Report, Vec<File>),
    Refused(Finding),
}

impl Standby {
    /// None while nsys starts: the agent would take `Ready` to mean that nothing has the counters.
    pub fn stage(&self) -> Option<Stage> {
        Some(match &self.state {
            State::Waiting | State::Checking => Stage::Waiting,
            State::Ready { tool } => Stage::Ready {
                tool: tool.clone(),
                order: Order::PauseFirst,
            },
            State::Starting { .. } => return None,
            State::Recording { .. } | State::Stopping(_) => Stage::Profiling {
                turn: 1,
                launches: Launches::default(),
            },
            State::Ended(outcome) | State::Packing(outcome) => Stage::Ended {
                outcome: outcome.clone(),
            },
            State::Packed(outcome, report, files) => Stage::Packed {
                outcome: outcome.clone(),
                report: report.clone(),
                files: files.clone(),
            },
            State::Refused(cause) => Stage::Refused {
                cause: cause.clone(),
            },
        })
    }

    pub fn recording_since_ms(&self) -> Option<i64> {
        self.recording_since_ms
    }

    /// Whether only a request can change anything, so that ticks are not needed.
    pub fn is_idle(&self) -> bool {
        self.window.is_none() && self.overdue.is_none()
    }

    pub fn step(&mut self, event: Event, now: Duration) -> Vec<Effect> {
        match event {
            Event::Request(request) => self.serve(request, now),
            Event::AgentLeft => {
                self.unclaimed_since = self.window.as_ref().map(|_| now);
                Vec::new()
            }
            Event::Did(number, result) => {
                // A start that its session did not wait for is followed by a stop, which is still watched.
                let has_started = matches!(result, Ok(Done::Started { .. }));
                let is_current = number == self.number;
                self.overdue
                    .take_if(|(of, _)| *of == number && (is_current || !has_started));
                if is_current {
                    self.did(result, now)
                } else {
                    Vec::new()
                }
            }
            Event::Tick => self.tick(now),
        }
    }

    fn serve(&mut self, request: Request, now: Duration) -> Vec<Effect> {
        let Some(window) = self.window.clone() else {
            let Request::Attach(window) = request else {
                return Vec::new();
            };
            self.window = Some(window);
            return vec![Effect::Tell];
        };
        match (request, &mut self.state) {
            (Request::Attach(new), _) => {
                let mut effects = Vec::new();
                if new.session != window.session {
                    effects = self.forget(now);
                }
                (self.window, self.unclaimed_since) = (Some(new), None);
                effects.push(Effect::Tell);
                effects
            }
            (
                Request::Prepare {
                    image,
                    gpus,
                    secrets,
                    ..
                },
                State::Waiting,
            ) => {
                self.image = image;
                self.begin(
                    State::Checking,
                    Work::Check {
                        window,
                        gpus,
                        secrets,
                    },
                )
            }
            (Request::Open { seconds, .. }, State::Ready { .. }) => {
                let limit = now.saturating_add(Duration::from_secs(seconds));
                self.counters_until = window
                    .gpu_metrics
                    .then_some(limit.saturating_add(RETURN_LIMIT));
                self.kill_at(now + START_LIMIT);
                self.begin(
                    State::Starting {
                        limit,
                        asked_to_stop: false,
                    },
                    Work::Start,
                )
            }
            (Request::Stop, State::Starting { asked_to_stop, .. }) => {
                *asked_to_stop = true;
                Vec::new()
            }
            (Request::Stop, State::Recording { .. }) => self.stop(Some(Stopped::Asked), now),
            (Request::Stop, State::Stopping(_)) => {
                self.hurry(now);
                Vec::new()
            }
            (Request::Pack, State::Ended(outcome)) => {
                let (outcome, image) = (outcome.clone(), self.image.clone());
                self.begin(
                    State::Packing(outcome.clone()),
                    Work::Pack { outcome, image },
                )
            }
            (Request::Send { kind }, State::Packed(..)) => vec![Effect::Send(kind)],
            (Request::Dismiss, _) => self.forget(now),
            _ => Vec::new(),
        }
    }

    fn did(&mut self, result: Result<Done, Finding>, now: Duration) -> Vec<Effect> {
        let mut effects = vec![Effect::Tell];
        self.state = match (result, &self.state) {
            (_, State::Refused(_)) => return Vec::new(),
            (Err(cause), _) => {
                effects.push(Effect::Do(self.number, Work::Clear));
                State::Refused(cause)
            }
            (Ok(Done::Checked { tool }), State::Checking) => State::Ready { tool },
            (
                Ok(Done::Started { unix_ms }),
                &State::Starting {
                    limit,
                    asked_to_stop,
                },
            ) => {
                self.recording_since_ms = Some(unix_ms);
                if asked_to_stop {
                    effects.extend(self.stop(Some(Stopped::Asked), now));
                    return effects;
                }
                let seconds = self.window.as_ref().map_or(0, |it| it.seconds);
                let end = now + Duration::from_secs(seconds.into());
                State::Recording {
                    until: end.min(limit),
                    is_cut: limit < end,
                }
            }
            (Ok(Done::Stopped), State::Stopping(outcome)) => State::Ended(outcome.clone()),
            (Ok(Done::Packed(report, files)), State::Packing(outcome)) => {
                State::Packed(outcome.clone(), report, files)
            }
            (Ok(_), _) => return Vec::new(),
        };
        effects
    }

    fn tick(&mut self, now: Duration) -> Vec<Effect> {
        if let Some((number, _)) = self.overdue.take_if(|(_, at)| now >= *at) {
            let mut effects = vec![Effect::KillProfiler];
            if number == self.number {
                effects.extend(self.did(Err(hung()), now));
            }
            return effects;
        }
        match self.state {
            State::Recording { until, is_cut } if now >= until => {
                self.stop(is_cut.then_some(Stopped::Deadline), now)
            }
            _ if self
                .unclaimed_since
                .is_some_and(|since| now >= since + KEEP_UNCLAIMED) =>
            {
                self.forget(now)
            }
            _ => Vec::new(),
        }
    }

    fn begin(&mut self, state: State, work: Work) -> Vec<Effect> {
        self.state = state;
        vec![Effect::Do(self.number, work)]
    }

    fn kill_at(&mut self, at: Duration) {
        let at = self.counters_until.map_or(at, |until| until.min(at));
        self.overdue = Some((self.number, at));
    }

    /// The counters are wanted back early. Otherwise a slow stop gets all of the session's time, since
    /// killing nsys takes the pod off standby.
    fn hurry(&mut self, now: Duration) {
        if let (Some(_), Some((_, at))) = (self.counters_until, &mut self.overdue) {
            *at = (now + RETURN_LIMIT).min(*at);
        }
    }

    fn stop(&mut self, stopped: Option<Stopped>, now: Duration) -> Vec<Effect> {
        // It may still be starting.
        self.kill_at(self.overdue.map_or(now + STOP_LIMIT, |(_, at)| at));
        if stopped.is_some() {
            self.hurry(now);
        }
        let outcome = Outcome {
            exit_code: Some(0),
            stopped,
            ..Outcome::default()
        };
        self.begin(State::Stopping(outcome), Work::Stop)
    }

    /// Goes back to standby, whatever the session was doing.
    fn forget(&mut self, now: Duration) -> Vec<Effect> {
        let mut effects = match self.state {
            State::Starting { .. } | State::Recording { .. } => self.stop(None, now),
            _ => Vec::new(),
        };
        self.hurry(now);
        effects.push(Effect::Do(self.number, Work::Clear));
        *self = Self {
            number: self.number + 1,
            overdue: self.overdue,
            ..Self::default()
        };
        effects
    }
}

/// The program runs, but cannot be captured until its container starts again.
pub fn off_standby(evidence: impl AsRef<str>) -> Finding {
    Finding::new(
        Code::NOT_ARMED,
        "The pod is armed, but its Nsight Systems has ended. The program runs on.",
    )
    .with_evidence(evidence)
    .with_fix("Restart the pod when that suits you. It is then on standby again.")
}

fn hung() -> Finding {
    off_standby("nsys did not answer in time, and was killed so that it records no more")
}

/// `room` is what the container's memory limit leaves, in bytes.
pub fn short_of_memory(room: u64) -> Finding {
    Finding::new(
        Code::OUT_OF_MEMORY,
        "The capture was given up, so that the program would not run out of memory.",
    )
    .with_evidence(format!("the container's limit left {} MiB", room >> 20))
    .with_fix("Capture a shorter window, or raise the container's memory limit.")
}

/// Puts a cause that any member can have into words that fit an armed pod.
pub fn reword(cause: Finding) -> Finding {
    let (summary, fix) = if cause == Code::POD_LOST.into() {
        (
            "The pod, its container or gpuprof's helper in it ended during the capture.",
            "Capture again once the pod runs. `kubectl describe pod` shows whether it restarted, and why.",
        )
    } else if cause.code == Code::NO_CUDA_EVENTS {
        (
            "The window holds no kernel.",
            "Capture while the program has work, or for longer. A program that clears its environment, or uses CUPTI itself, is not traced.",
        )
    } else if cause.code == Code::CAPABILITY_NOT_EFFECTIVE {
        return cause.with_fix(
            "Capture without GPU metrics, or give the container that capability and run it as root, outside a user namespace.",
        );
    } else {
        return cause;
    };
    Finding {
        summary: summary.into(),
        ..cause
    }
    .with_fix(fix)
}
