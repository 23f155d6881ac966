//! What goes into a member's and a capture's state machines, and what comes out.

use std::time::Duration;

use gpuprof_crds::Artifact;
use gpuprof_diagnosis::{Finding, RunFacts};

use super::gpus::Allocation;
use crate::claim::Answer;
use crate::container::Container;
use crate::outcome::StoredFiles;
use crate::secrets::SecretVariables;
use crate::wire::{File, Request, Status};

#[derive(Clone, Debug)]
pub enum Event {
    /// The job has ended, and has no result but that.
    Done,
    Failed(Finding),
    /// The job was cancelled at its deadline.
    Timeout,
    /// The runner's next message.
    Runner(Status),
    Inspected(Box<Allocation>),
    /// `prefix` is what the image puts before the pod's arguments.
    FoundProgram {
        prefix: Vec<String>,
        image: Option<String>,
        secrets: SecretVariables,
    },
    Container(Container),
    /// What remains of the loan that the previous agent made.
    TimeLeft(Duration),
    Stored(Vec<Artifact>),
    Read(StoredFiles),
    OutOfMemory,
    /// The grant was revoked or deleted, or the agent is being removed.
    Revoked(Finding),
    /// The profiler's daemon listens on the pod's network, and its port cannot be closed.
    Exposed(Finding),
    /// The hold's latest answer to the claim.
    Answer(Answer),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Cancels the member's current job, and starts this one. Its end is an [`Event`].
    Start {
        job: Job,
        deadline: Option<Duration>,
    },
    /// Asks for the counters of these GPUs.
    Claim {
        gpus: Vec<String>,
        limit: Duration,
    },
    /// Tells the hold of a profiler that the previous agent had started.
    Resume {
        gpus: Vec<String>,
    },
    /// Gives up the claim, if there is one, while the program lives on behind the profiler's lock.
    Park {
        gpus: Vec<String>,
    },
    /// Notes on the node that this release of the profiler needs the counters before it comes to its lock.
    RememberPauseFirst(String),
    /// Gives up the claim, if there is one. `ended` says that no profiler can be running.
    Leave {
        ended: bool,
    },
    Exit,
}

/// Work that takes time. A member has one job at a time.
#[derive(Clone, Debug, PartialEq)]
pub enum Job {
    /// Wait until the container has started, however long its image is pulled.
    AwaitStart,
    /// Connect to the gate. With `retry`, give the runner time to start listening.
    Connect {
        retry: bool,
    },
    /// Read the runner's next message.
    Listen,
    /// Send a request, and read the runner's next message.
    Ask(Request),
    /// Find out which GPUs the pod has, and who else uses them.
    Inspect,
    FindProgram,
    /// Record that the profiler will lock these GPUs' clocks.
    NoteClocks(Vec<String>),
    /// Look at the container of a `manual` session, and keep its pod from being ended.
    InspectContainer,
    /// Record that the pod may use these GPUs' counters, and for how long.
    Lend {
        gpus: Vec<String>,
        limit: Duration,
    },
    /// Read that record.
    RecallLoan,
    /// End the pod's processes that still hold the counters. Fails if one keeps them.
    EndLoan,
    /// Wait until the time at which all of the session's members start.
    AwaitBarrier,
    /// Take one of the runner's files into the store.
    Fetch(File),
    /// Read the stored log and summary.
    Read(RunFacts),
    /// Store what a lost runner has left in its volume.
    Salvage,
    /// Wait until the kubelet says whether the container ran out of memory.
    AskWhyItEnded,
    /// Wait until the API server has the member's result.
    AwaitPublished,
    AwaitPodDeleted,
    Dismiss,
}

impl Job {
    pub(crate) fn start(self) -> Effect {
        Effect::Start {
            job: self,
            deadline: None,
        }
    }

    pub(crate) fn until(self, deadline: Duration) -> Effect {
        Effect::Start {
            job: self,
            deadline: Some(deadline),
        }
    }
}
