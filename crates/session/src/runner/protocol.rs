//! What goes into the runner's state machine, and what comes out.

use gpuprof_diagnosis::Finding;

use crate::pace::Seen;
use crate::secrets::SecretVariables;
use crate::wire::{File, FileKind, Order, Outcome, Report, Request, Stage};

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    AgentConnected,
    AgentDisconnected,
    Request(Request),
    /// [`Effect::Check`] passed. `has_lock` says that the runner holds the profiler's lock.
    Checked {
        release: String,
        counts: Counts,
        has_lock: bool,
    },
    /// [`Effect::Start`] worked.
    Started,
    /// [`Effect::Check`] or [`Effect::Start`] failed.
    Failed(Finding),
    /// Time has passed.
    Tick(Look),
    /// [`Effect::Lock`] worked: no launch is being profiled, and none can begin.
    Locked,
    /// The program waits for an ncu that does not know of it.
    Stranded,
    /// With the load's exit code, or none if a signal ended it.
    LoadEnded(Option<i32>),
    /// The profiler and all its descendants are gone.
    Exited(Exit),
    /// [`Effect::Pack`] is done.
    Packed(Report, Vec<File>),
    /// The runner got SIGTERM or SIGINT.
    Terminated,
}

/// Numbers of launches that mean something for a capture.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// After these the profiler takes no more.
    pub enough: Option<u64>,
    /// After these the runner must stop it, since it will not stop by itself.
    pub stop_after: Option<u64>,
}

/// What the profiler's output and its lock show.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Look {
    pub seen: Seen,
    /// Whether a launch has begun and not ended.
    pub in_launch: bool,
    pub has_waiter: bool,
    /// The program has ended, and the profiler waits only for what it left behind.
    pub only_leftovers: bool,
    /// Whether any of the program's processes has begun to use CUDA.
    pub uses_cuda: bool,
}

/// How the profiler ended. The first three are as in [`Outcome`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Exit {
    pub code: Option<i32>,
    pub crash: Option<i32>,
    pub out_of_memory: bool,
    pub load_started: bool,
    /// Whether its output says that the counters were busy.
    pub met_busy_counters: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Tell the agent, if one is connected.
    Announce(Stage),
    /// Check the program, the tool and the GPUs. `prefix` goes before the pod's arguments.
    Check {
        prefix: Vec<String>,
        gpus: Vec<String>,
        secrets: SecretVariables,
    },
    /// Start the profiler and the load.
    Start {
        order: Order,
    },
    /// Take the profiler's lock if it is free. With `insist`, keep what was won of it, which holds back the next launch.
    Lock {
        insist: bool,
    },
    Unlock,
    /// Tell the profiler to write its report and exit.
    Stop,
    Kill,
    /// Kill what the program has left behind, so that the profiler ends with the program's own result.
    EndLeftovers,
    /// Check and summarise the report.
    Pack {
        outcome: Outcome,
        image: Option<String>,
    },
    Send(FileKind),
    /// Exit with success.
    Exit,
    /// Exit with an error, since the pod is being deleted.
    Abort,
}
