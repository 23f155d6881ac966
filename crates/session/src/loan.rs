//! The agent's side of a `manual` session: it lends a running pod the counters, for a profiler of the user's own.
//!
//! There is no runner to talk to. Its member feeds it events, and it ends with its time or its grant.

use std::time::Duration;

use gpuprof_crds::{Grant, ProfilingSessionStatus, RunPhase, RunStatus};
use gpuprof_diagnosis::{Code, Finding};

use crate::claim::Answer;
use crate::container::Container;
use crate::member::gpus::Allocation;
use crate::member::protocol::{Effect, Event, Job};
use crate::outcome;

pub(crate) struct LoanMachine {
    grant: Grant,
    state: State,
}

enum State {
    /// The previous agent had lent the counters.
    Recalling,
    Inspecting,
    Checking(Box<Allocation>),
    Claiming,
    /// These two have the time that the hold allows.
    NotingClocks(Duration),
    Lending(Duration),
    Lent,
    /// With the reason, unless the time was up.
    TakingBack(Option<Finding>),
    Over,
}

type Transition = (State, Vec<Effect>);

impl LoanMachine {
    /// Also returns its first job. `status` is what the previous agent had published, if anything.
    pub fn new(grant: Grant, status: &mut RunStatus) -> (Self, Job) {
        status.tool = Some(ProfilingSessionStatus::MANUAL.into());
        let (state, job) = match status.phase {
            RunPhase::Profiling => (State::Recalling, Job::RecallLoan),
            _ => (State::Inspecting, Job::Inspect),
        };
        (Self { grant, state }, job)
    }

    pub fn step(&mut self, event: Event, now: Duration, status: &mut RunStatus) -> Vec<Effect> {
        use State::*;
        let event = match event {
            // The hold's deadline may come a moment before the loan's, and takes nothing from the user.
            Event::Answer(Answer::Evicted(cause))
                if cause.code == Code::TIMED_OUT && matches!(self.state, Lent) =>
            {
                Event::Timeout
            }
            Event::Answer(Answer::Refused(cause) | Answer::Evicted(cause)) => Event::Revoked(cause),
            other => other,
        };
        let (state, effects) = match (std::mem::replace(&mut self.state, Over), event) {
            (Inspecting, Event::Inspected(allocation)) => {
                (Checking(allocation), vec![Job::InspectContainer.start()])
            }
            (Checking(allocation), Event::Container(container)) => {
                match self.check(*allocation, &container, status) {
                    Ok(()) => {
                        let limit = Duration::from_secs(self.grant.timeout_seconds.into());
                        let gpus = status.gpus.clone();
                        let claim = Effect::Claim { gpus, limit };
                        (Claiming, vec![claim, Job::AwaitPodDeleted.start()])
                    }
                    Err(cause) => finish(Some(cause), status),
                }
            }
            (Claiming, Event::Answer(answer)) => hear(answer, status),
            (Claiming, Event::Done) => finish(Some(Code::POD_LOST.into()), status),
            (NotingClocks(limit), Event::Done) => {
                let gpus = status.gpus.clone();
                (Lending(limit), vec![Job::Lend { gpus, limit }.start()])
            }
            (
                Inspecting | Checking(_) | Claiming | NotingClocks(_),
                Event::Failed(cause) | Event::Revoked(cause),
            ) => finish(Some(cause), status),

            (Lending(limit), Event::Done) => {
                (status.phase, status.cause) = (RunPhase::Profiling, None);
                status.limit_seconds = limit.as_secs().try_into().ok();
                (Lent, vec![Job::AwaitPodDeleted.until(now + limit)])
            }
            (Recalling, Event::TimeLeft(left)) if left.is_zero() => take_back(None),
            (Recalling, Event::TimeLeft(left)) => {
                let gpus = status.gpus.clone();
                let wait = Job::AwaitPodDeleted.until(now + left);
                (Lent, vec![Effect::Resume { gpus }, wait])
            }
            (Lent, Event::Timeout) => take_back(None),
            (Lent, Event::Done) => take_back(Some(Code::POD_LOST.into())),
            // The member repeats a revocation, so one that comes during the recall is heard afterwards.
            (Lending(_) | Lent, Event::Revoked(cause))
            | (Recalling | Lending(_) | Lent, Event::Failed(cause)) => take_back(Some(cause)),

            (TakingBack(cause), Event::Done) => finish(cause, status),
            (TakingBack(_), Event::Failed(kept)) => finish(Some(kept), status),
            (state, _) => (state, Vec::new()),
        };
        self.state = state;
        effects
    }

    /// Fails if no pause would let the container profile, or if it may not.
    fn check(
        &self,
        mut allocation: Allocation,
        container: &Container,
        status: &mut RunStatus,
    ) -> Result<(), Finding> {
        // It stores nothing.
        allocation.no_room = None;
        allocation.check_node()?;
        if allocation.claimed.is_empty() && allocation.from_plugin.is_empty() {
            let summary = format!("The pod's container {} has no GPU.", self.grant.container);
            return Err(Finding::new(Code::GPU_NOT_ALLOCATED, summary).with_fix(
                "Name the container that has one, or give it nvidia.com/gpu or a DRA claim. A GPU that only NVIDIA_VISIBLE_DEVICES lets it see is not its own.",
            ));
        }
        let given = allocation.resolve()?;
        status.gpus = given.iter().map(|it| it.gpu.uuid.clone()).collect();
        match allocation.check(&given, &self.grant, container.uid, container.capabilities) {
            Err(cause) if cause.code != Code::CAPABILITY_NOT_EFFECTIVE => Err(cause),
            Err(cause) if !container.has_profiler_device => Err(Finding {
                summary: (cause.summary).replace("the program would not have it", "no process of the container has it"),
                ..cause
            }
            .with_fix(
                "Add it to the container's securityContext.capabilities, with runAsUser: 0 and no user namespace; that makes a new pod. If you get it through sudo, keep a root shell open. Or use a pool with open counters.",
            )),
            _ if !container.has_gpu_devices => Err(Finding::from(Code::GPU_DEVICES_MISSING)
                .with_evidence("it has no /dev/nvidiactl")
                .with_fix("Run the pod under NVIDIA's container runtime, as with runtimeClassName: nvidia.")),
            _ => Ok(()),
        }
    }
}

fn hear(answer: Answer, status: &mut RunStatus) -> Transition {
    match answer {
        Answer::Queued(cause) | Answer::Waiting(cause) => {
            (status.phase, status.cause) = (RunPhase::Waiting, Some(cause));
        }
        Answer::Pausing => (status.phase, status.cause) = (RunPhase::Pausing, None),
        Answer::Admitted {
            limit,
            tested,
            by_budget,
        } => {
            (status.counters_tested, status.cut_by_budget) = (tested, by_budget);
            let note = Job::NoteClocks(status.gpus.clone());
            return (State::NotingClocks(limit), vec![note.start()]);
        }
        Answer::Looking | Answer::Refused(_) | Answer::Evicted(_) => {}
    }
    (State::Claiming, Vec::new())
}

/// The claim stands meanwhile, so that no collector returns before the counters are free.
fn take_back(cause: Option<Finding>) -> Transition {
    (State::TakingBack(cause), vec![Job::EndLoan.start()])
}

fn finish(cause: Option<Finding>, status: &mut RunStatus) -> Transition {
    let reword = |cause: Finding| match cause == Code::POD_LOST.into() {
        true => Finding::new(Code::POD_LOST, "The pod or its container has ended.")
            .with_fix("Try again once it runs."),
        false => outcome::bounded(cause),
    };
    (status.phase, status.cause) = (RunPhase::Finished, cause.map(reword));
    (
        State::Over,
        vec![Effect::Leave { ended: true }, Effect::Exit],
    )
}
