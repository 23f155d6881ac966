//! The agent's side of one pod in a session, from its grant to its runner's dismissal.
//!
//! The caller carries out the effects, and feeds each result back as an event. Times are on any
//! monotonic clock. The runner is in a tenant's pod, so every wait for it has a deadline.

pub mod gpus;
pub mod protocol;
#[cfg(test)]
mod tests;

use std::time::Duration;

use gpuprof_crds::{Grant, RunPhase, RunStatus};
use gpuprof_diagnosis::{Code, Finding};

use crate::capture::{CaptureMachine, PACK_TIMEOUT};
use crate::loan::LoanMachine;
use crate::outcome::{self, gate_failed, refusal, silent};
use crate::profiler::Needs;
use crate::standby;
use crate::wire::{Order, Request, Stage, Status, VERSION};
use protocol::{Effect, Event, Job};

const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// The runner's checks start the profiler twice, perhaps from a cold disk.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long the kubelet gets to say why a container ended.
const KUBELET_TIMEOUT: Duration = Duration::from_secs(10);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(300);
/// Longer than the operator waits for a second copy of the files.
const SECOND_COPY_TIMEOUT: Duration = Duration::from_secs(150);
/// A runner sends a few messages for each second at most. One that sends more than this is cut off.
const MESSAGES_AT_ONCE: u64 = 32;
const MESSAGES_A_SECOND: u64 = 8;

pub struct Member {
    grant: Grant,
    max_report_mib: u64,
    /// Whether an earlier agent had begun it.
    resumed: bool,
    state: State,
    status: RunStatus,
    /// The runner's last message.
    runner: Option<Status>,
    /// How many messages it has sent, and when the first came.
    messages: Option<(u64, Duration)>,
    /// The profiler's releases that need the pause first on this node.
    pause_first: Vec<String>,
    /// What CUDA calls each of the pod's GPUs, or its part of one.
    devices: Vec<String>,
    revoked: Option<Finding>,
}

enum State {
    /// The container has not started yet.
    Starting,
    /// Until the runner's first message.
    Connecting,
    /// The agent's own checks.
    Checking,
    /// The runner's checks.
    Preparing,
    Capturing(Box<CaptureMachine>),
    /// The profiler had started, and the runner has handed over no file.
    Salvaging(Finding),
    /// Until the result is published, a restarted agent needs the runner to learn it again.
    Publishing,
    /// While the pod runs, autoscalers leave its node alone. The operator deletes it once the files are safe.
    AwaitingCopy,
    Dismissing,
    /// A member with no runner goes through none of the others.
    Manual(Box<LoanMachine>),
}

impl Member {
    /// Also returns its first job. `earlier` is what the previous agent had published.
    pub fn new(grant: Grant, max_report_mib: u64, earlier: Option<RunStatus>) -> (Self, Job) {
        let mut member = Self {
            grant,
            max_report_mib,
            resumed: earlier.is_some(),
            state: State::Starting,
            status: earlier.unwrap_or_default(),
            runner: None,
            messages: None,
            pause_first: Vec::new(),
            devices: Vec::new(),
            revoked: None,
        };
        if member.is_attached() {
            member.status.attached.get_or_insert_default();
            member.status.trace_only = member.grant.trace_only;
            if Needs::granted(&member.grant).report.is_none() {
                let (manual, job) = LoanMachine::new(member.grant.clone(), &mut member.status);
                member.state = State::Manual(Box::new(manual));
                return (member, job);
            }
        } else if !member.has_reached_runner() {
            return (member, Job::AwaitStart);
        }
        member.state = State::Connecting;
        let retry = !member.has_reached_runner();
        (member, Job::Connect { retry })
    }

    /// Whether the pod is an armed one, which was there before its session and stays after it.
    fn is_attached(&self) -> bool {
        self.grant.attach.is_some()
    }

    /// The caller adds `started_at`, since the machines know no time of day.
    pub fn status(&self) -> &RunStatus {
        &self.status
    }

    /// Whether its capture has begun. A program that only loads has none yet.
    pub fn has_captured(&self) -> bool {
        self.status.limit_seconds.is_some()
    }

    /// Whether the profiler has started, and the member has not finished yet.
    fn is_under_way(&self) -> bool {
        match self.status.phase {
            RunPhase::Profiling | RunPhase::Collecting => true,
            RunPhase::Finished => false,
            _ => self.status.progress.is_some(),
        }
    }

    /// Whether the profiler's daemon must be kept off the pod's network. The runner's checks start it too.
    pub fn guards_daemon(&self) -> bool {
        use State::*;
        // An armed pod closes the port itself.
        Needs::granted(&self.grant).listens
            && !self.is_attached()
            && matches!(self.state, Connecting | Checking | Preparing | Capturing(_))
    }

    pub fn step(&mut self, event: Event, now: Duration) -> Vec<Effect> {
        let event = self.record(event, now);
        let mut effects = self.advance(event, now);
        // A revocation that the last state had to ignore may apply to the new one.
        if let Some(cause) = self.revoked.clone() {
            effects.extend(self.advance(Event::Revoked(cause), now));
        }
        effects
    }

    /// Keeps what later states need of an event, and turns a message that breaks the protocol into a failure.
    fn record(&mut self, event: Event, now: Duration) -> Event {
        match &event {
            Event::Revoked(cause) => drop(self.revoked.get_or_insert_with(|| cause.clone())),
            Event::Runner(Status { version, .. }) if *version != VERSION => {
                let why =
                    format!("the runner speaks version {version}, and the agent version {VERSION}");
                return Event::Failed(gate_failed(why));
            }
            Event::Runner(status) if self.stage().map(rank) >= Some(rank(&status.stage)) => {
                return Event::Failed(gate_failed("the runner went back a stage"));
            }
            Event::Runner(status) => {
                let (count, since) = self.messages.get_or_insert((0, now));
                *count += 1;
                if *count
                    > MESSAGES_AT_ONCE + MESSAGES_A_SECOND * now.saturating_sub(*since).as_secs()
                {
                    return Event::Failed(gate_failed("the runner floods the gate"));
                }
                if let (Some(ours), Some(told)) = (&mut self.status.attached, &status.attached) {
                    // The API server's integers are signed.
                    ours.rank = told.rank.filter(|rank| i32::try_from(*rank).is_ok());
                    ours.recording_since_ms = told.recording_since_ms;
                }
                self.runner = Some(status.clone());
            }
            _ => {}
        }
        event
    }

    fn advance(&mut self, event: Event, now: Duration) -> Vec<Effect> {
        use State::*;
        let reached_runner = self.has_reached_runner();
        match (&mut self.state, event) {
            (Manual(manual), event) => manual.step(event, now, &mut self.status),
            (Connecting | Checking | Preparing | Capturing(_), Event::Exposed(cause)) => {
                self.end(Err(cause), now)
            }
            (Capturing(capture), event) => {
                let mut effects = capture.step(event, now, &mut self.status);
                if let Some(result) = capture.result() {
                    effects.extend(self.end(result, now));
                }
                effects
            }

            // A resumed runner may have results to hand over, even if its grant was revoked meanwhile.
            (Connecting, Event::Revoked(_)) if reached_runner => Vec::new(),
            (
                Starting | Connecting | Checking | Preparing,
                Event::Failed(cause) | Event::Revoked(cause),
            ) => self.end(Err(cause), now),
            (Connecting | Preparing, Event::Timeout) => self.end(Err(silent()), now),
            (Starting, Event::Done) => {
                self.state = Connecting;
                vec![Job::Connect { retry: true }.start()]
            }
            // A resumed runner that is summarising its report answers only afterwards.
            (Connecting, Event::Done) if self.resumed => {
                vec![Job::Listen.until(now + PACK_TIMEOUT)]
            }
            (Connecting, Event::Done) => vec![Job::Listen.until(now + GREETING_TIMEOUT)],
            (Connecting, Event::Runner(runner)) => self.greeted(runner, now),
            (Checking, Event::Inspected(allocation)) => self.check(&allocation, now),
            (
                Checking,
                Event::FoundProgram {
                    prefix,
                    image,
                    secrets,
                },
            ) => {
                self.state = Preparing;
                let gpus = self.devices.clone();
                let prepare = Request::Prepare {
                    prefix,
                    image,
                    gpus,
                    secrets,
                };
                vec![Job::Ask(prepare).until(now + PREPARE_TIMEOUT)]
            }
            (Preparing, Event::Runner(runner)) => self.prepared(runner, now),

            (Salvaging(cause), Event::Stored(artifacts)) => {
                self.status.artifacts = artifacts;
                if cause.code == Code::POD_LOST {
                    return vec![Job::AskWhyItEnded.until(now + KUBELET_TIMEOUT)];
                }
                self.advance(Event::Done, now)
            }
            (Salvaging(_), Event::OutOfMemory) => {
                let evidence = format!("the container {} was OOMKilled", self.grant.container);
                let cause = Finding::from(Code::OUT_OF_MEMORY).with_evidence(evidence);
                self.finish(Some(cause), now)
            }
            (Salvaging(cause), Event::Done | Event::Timeout) => {
                let cause = cause.clone();
                self.finish(Some(cause), now)
            }
            (Publishing, Event::Done | Event::Timeout)
                if !self.status.artifacts.is_empty() && self.grant.attach.is_none() =>
            {
                self.state = AwaitingCopy;
                vec![Job::AwaitPodDeleted.until(now + SECOND_COPY_TIMEOUT)]
            }
            (Publishing | AwaitingCopy, Event::Done | Event::Timeout) => {
                self.state = Dismissing;
                vec![Job::Dismiss.start()]
            }
            (Dismissing, Event::Done | Event::Failed(_)) => vec![Effect::Exit],
            _ => Vec::new(),
        }
    }

    fn stage(&self) -> Option<&Stage> {
        self.runner.as_ref().map(|runner| &runner.stage)
    }

    /// Whether the status shows that the runner has listened. A status is published as soon as the
    /// grant is seen, so the pod of a resumed member may still be starting.
    fn has_reached_runner(&self) -> bool {
        !self.status.gpus.is_empty() || self.status.phase != RunPhase::Checking
    }

    fn greeted(&mut self, runner: Status, now: Duration) -> Vec<Effect> {
        match runner.stage {
            // Its container or its helper has restarted. A new window would not be the other members'.
            Stage::Waiting if self.is_attached() && self.is_under_way() => {
                self.end(Err(Code::POD_LOST.into()), now)
            }
            Stage::Waiting | Stage::Ready { .. } | Stage::Refused { .. } => {
                self.state = State::Checking;
                // After a restart, an adopted hold may still count this member as running.
                vec![Effect::Leave { ended: true }, Job::Inspect.start()]
            }
            // Its later claims must name its GPUs, which the last agent may not have published.
            _ if self.resumed && runner.stage.is_running() && self.status.gpus.is_empty() => {
                self.state = State::Checking;
                vec![Job::Inspect.start()]
            }
            _ if self.resumed => self.capture(runner, now),
            _ => {
                let why = "the runner claims to have run without being let through";
                self.end(Err(gate_failed(why)), now)
            }
        }
    }

    fn check(&mut self, allocation: &gpus::Allocation, now: Duration) -> Vec<Effect> {
        let Some(runner) = self.runner.clone() else {
            return self.end(Err(silent()), now);
        };
        self.pause_first.clone_from(&allocation.pause_first);
        let checked = allocation.check_node().and_then(|()| {
            let given = allocation.resolve()?;
            self.status.gpus = given.iter().map(|it| it.gpu.uuid.clone()).collect();
            self.devices = given.iter().map(gpus::PodGpu::device).collect();
            allocation.check(&given, &self.grant, runner.uid, runner.capabilities)
        });
        match checked {
            Ok(()) if runner.stage == Stage::Waiting => vec![Job::FindProgram.start()],
            Ok(()) if runner.stage.is_running() => self.capture(runner, now),
            Ok(()) => self.prepared(runner, now),
            failed => self.end(failed, now),
        }
    }

    fn prepared(&mut self, runner: Status, now: Duration) -> Vec<Effect> {
        let Stage::Ready { tool, .. } = &runner.stage else {
            return self.end(Err(refusal(&runner.stage)), now);
        };
        self.status.tool = Some(outcome::cut(tool, 32));
        self.capture(runner, now)
    }

    fn capture(&mut self, runner: Status, now: Duration) -> Vec<Effect> {
        let is_early = !runner.stage.is_running()
            && (self.status.tool.iter()).any(|release| self.pause_first.contains(release));
        let capture = CaptureMachine::new(
            self.grant.clone(),
            self.max_report_mib,
            is_early,
            &self.status,
        );
        self.state = State::Capturing(Box::new(capture));
        self.advance(Event::Runner(runner), now)
    }

    /// Gives the counters back first, whatever else is left to do.
    fn end(&mut self, result: Result<(), Finding>, now: Duration) -> Vec<Effect> {
        let ended = match &self.state {
            State::Capturing(capture) => !capture.may_be_running(),
            _ => self.stage().is_some_and(|stage| !stage.is_running()),
        };
        let mut effects = vec![Effect::Leave { ended }];
        match result {
            Err(cause)
                if self.is_under_way()
                    && self.status.artifacts.is_empty()
                    && !self.is_attached() =>
            {
                self.state = State::Salvaging(cause);
                effects.push(Job::Salvage.start());
            }
            result => effects.extend(self.finish(result.err(), now)),
        }
        effects
    }

    fn finish(&mut self, cause: Option<Finding>, now: Duration) -> Vec<Effect> {
        // A revoked member's pod is often deleted too, and the revocation is the better cause.
        let is_judged = matches!(self.stage(), Some(Stage::Packed { .. }));
        let best = |cause: Finding| match self.revoked.clone() {
            // The verdict has already weighed the time limit against what the program did.
            Some(revoked) if revoked.code == Code::TIMED_OUT && is_judged => cause,
            Some(revoked) if revoked.code != cause.code => revoked,
            _ => cause,
        };
        let mut cause = cause.map(best).map(outcome::bounded);
        if self.is_attached() {
            cause = cause.map(standby::reword);
        }
        (self.status.phase, self.status.cause) = (RunPhase::Finished, cause);
        self.state = State::Publishing;
        match self.runner {
            Some(_) => vec![Job::AwaitPublished.until(now + PUBLISH_TIMEOUT)],
            None => vec![Effect::Exit],
        }
    }
}

/// Orders the stages. While the profiler runs, they go by turn and then by what happens in a turn.
fn rank(stage: &Stage) -> (u8, u32, u8, u64) {
    match *stage {
        Stage::Waiting => (0, 0, 0, 0),
        Stage::Ready {
            order: Order::Again,
            ..
        } => (2, 0, 3, 0),
        Stage::Ready { .. } => (1, 0, 0, 0),
        Stage::Profiling { turn, launches } => (2, turn, 0, launches.done),
        Stage::Parked {
            turn,
            wanted,
            launches,
        } => (2, turn, 1 + u8::from(wanted), launches.done),
        Stage::Ended { .. } => (3, 0, 0, 0),
        Stage::Packed { .. } => (4, 0, 0, 0),
        Stage::Refused { .. } => (5, 0, 0, 0),
    }
}
