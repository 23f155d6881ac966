//! A loan is a running pod's right to the counters, in a `manual` session. This decides which of the pod's
//! processes must end when the loan does. No I/O.
//!
//! The GPU driver may say only that the counters are held, and not by whom. The likeliest holder is then
//! ended, and the counters are tested again before any other is.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::time::Duration;

use gpuprof_diagnosis::{GpuObservation, GpuProcess, HolderQuery};
use serde::{Deserialize, Serialize};

/// Programs that end when their only child does.
const WRAPPERS: [&str; 15] = [
    "ash",
    "bash",
    "catatonit",
    "dash",
    "docker-init",
    "dumb-init",
    "ncu",
    "nsys",
    "sh",
    "su",
    "sudo",
    "timeout",
    "tini",
    "tini-static",
    "zsh",
];
/// ncu lets go between two launches, and another's test takes the counters for a moment.
const TESTS_TO_BE_SURE: usize = 3;
/// The driver may free the counters some time after their holder is gone.
const TESTS_AFTER_AN_END: usize = 10;

/// Times are since boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Loan {
    pub format: u32,
    pub boot_id: String,
    /// The GPUs to take the counters back on.
    pub gpus: Vec<String>,
    pub from: Duration,
    pub until: Duration,
    /// Whether an agent has taken them back, at `until`.
    pub is_over: bool,
}

/// Any process of the pod. Times are in clock ticks since boot, as in [`GpuProcess`].
#[derive(Clone, Debug, Default)]
pub struct PodProcess {
    pub pid: u32,
    pub parent: u32,
    pub start_ticks: u64,
    pub name: String,
    pub container: String,
    /// Whether it was forked and has started no program since, and so has its parent's open files.
    pub is_fork: bool,
}

/// The node at one moment.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub pod: Vec<PodProcess>,
    /// The processes, of anyone, that may have the loan's GPUs open.
    pub users: Vec<GpuProcess>,
    /// The holders that the driver names.
    pub named: Vec<u32>,
}

/// One attempt to free the counters.
#[derive(Clone, Debug, Default)]
pub struct Search {
    pub lent_at_ticks: u64,
    pub may_test: bool,
    /// A process under ncu that has started since then is ended with no test, since a collector is on its way.
    pub no_ncu_since_ticks: Option<u64>,
    /// Collectors' processes that cannot have the counters, and those that may have them back.
    pub paused: Vec<(u32, u64)>,
    pub resumed: Vec<(u32, u64)>,
    /// Whether the counters were held in each test since the last end. None if the test could not tell.
    pub tests: Vec<Option<bool>>,
    pub ended: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    Test,
    End(Vec<u32>),
    /// One of these holds the counters, and ending it could end the pod, or hit the wrong one.
    Kept(Vec<u32>),
    /// Nothing shows that the pod holds them.
    Done,
}

/// What speaks for a process being the holder. Likeliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Sign {
    UnderNcu,
    Profiler,
    StartedInLoan,
    OnlyHasGpuOpen,
}

impl Search {
    pub fn next(&self, snapshot: &Snapshot) -> Next {
        let (mut suspects, others): (Vec<_>, Vec<_>) =
            (snapshot.users.iter()).partition(|it| snapshot.process(it.pid).is_some());
        // One that is stuck in the driver is still there, and is no reason to go on to the next.
        if suspects.iter().any(|it| self.ended.contains(&it.pid)) {
            return Next::Kept(self.ended.clone());
        }
        let is_vital = |it: &GpuProcess| snapshot.is_vital(it.pid, self.lent_at_ticks);
        let inherits = |it: &GpuProcess| snapshot.forked_from(it.pid).is_some();
        suspects.sort_by_key(|it| {
            (
                self.sign(it),
                is_vital(it),
                inherits(it),
                Reverse(it.start_ticks),
            )
        });
        let end = |it: &GpuProcess| match is_vital(it) {
            true => Next::Kept(vec![it.pid]),
            false => Next::End(snapshot.with_forks(it.pid)),
        };

        let is_late = |it: &GpuProcess| {
            let since = self.no_ncu_since_ticks;
            it.is_under_ncu() && since.is_some_and(|at| it.start_ticks >= at) && !is_vital(it)
        };
        let is_known = |it: &&&GpuProcess| snapshot.named.contains(&it.pid) || is_late(it);
        if let Some(known) = suspects.iter().find(is_known) {
            return end(known);
        }

        let id = |it: &GpuProcess| (it.pid, it.start_ticks);
        let rivals = || others.iter().filter(|it| !self.paused.contains(&id(it)));
        // A test could make it fail, and would not say which of the two has the counters.
        let collector_is_back = rivals().any(|it| {
            self.is_new(it) && it.can_reserve()
                || self.resumed.contains(&id(it))
                || snapshot.named.contains(&it.pid)
        });
        let Some(first) = (suspects.first()).filter(|_| self.may_test && !collector_is_back) else {
            return Next::Done;
        };
        let sign = self.sign(first);
        let enough = match sign {
            _ if !self.ended.is_empty() => TESTS_AFTER_AN_END,
            Sign::UnderNcu => 1,
            _ => TESTS_TO_BE_SURE,
        };
        let count = self.tests.len();
        match (self.tests.last(), sign) {
            (None, _) => Next::Test,
            (Some(Some(false)), Sign::UnderNcu) if count < TESTS_TO_BE_SURE => Next::Test,
            (Some(None), Sign::UnderNcu) if !is_vital(first) => end(first),
            (Some(Some(false) | None), _) => Next::Done,
            _ if count < enough => Next::Test,
            (_, Sign::UnderNcu | Sign::Profiler) => end(first),
            _ if rivals().any(|it| self.is_new(it) || it.can_reserve()) => Next::Done,
            (_, Sign::OnlyHasGpuOpen) if snapshot.with_forks(first.pid).len() < suspects.len() => {
                Next::Kept(suspects.iter().map(|it| it.pid).collect())
            }
            _ => end(first),
        }
    }

    /// In place of [`Search::next`], once there is no time for another test or end.
    pub fn give_up(&self, snapshot: &Snapshot) -> Next {
        match self.next(snapshot) {
            Next::Test if self.tests.last() == Some(&Some(false)) => Next::Done,
            Next::Test | Next::End(_) => Next::Kept(snapshot.suspects().collect()),
            verdict => verdict,
        }
    }

    /// Takes in a test of the loan's GPUs.
    pub fn tested(&mut self, gpus: &[GpuObservation]) {
        let is_held = gpus.iter().any(|gpu| gpu.counters().any_held());
        let is_free = !gpus.is_empty() && gpus.iter().all(|gpu| gpu.counters().all_free());
        self.tests.push((is_held || is_free).then_some(is_held));
    }

    fn is_new(&self, process: &GpuProcess) -> bool {
        process.start_ticks >= self.lent_at_ticks
    }

    fn sign(&self, process: &GpuProcess) -> Sign {
        match self.is_new(process) {
            _ if process.is_under_ncu() => Sign::UnderNcu,
            _ if process.can_reserve() => Sign::Profiler,
            // Its daemon samples the GPU's metrics, and the program that it traces does not.
            true if process.name == "nsys" => Sign::Profiler,
            true => Sign::StartedInLoan,
            false => Sign::OnlyHasGpuOpen,
        }
    }
}

impl Snapshot {
    /// Leaves out the users of other GPUs, and notes the holders that the driver names.
    pub fn narrow_to(&mut self, gpus: &[GpuObservation]) {
        let is_near = |it: &GpuProcess| {
            gpus.iter()
                .any(|gpu| it.may_have_open(gpu.information.minor))
        };
        self.users.retain(|it| gpus.is_empty() || is_near(it));
        self.named
            .extend(gpus.iter().filter_map(|gpu| match gpu.holder {
                HolderQuery::Held { pid } => Some(pid),
                _ => None,
            }));
    }

    /// The pod's own among the users.
    pub fn suspects(&self) -> impl Iterator<Item = u32> {
        let users = self.users.iter().map(|it| it.pid);
        users.filter(|pid| self.process(*pid).is_some())
    }

    pub fn process(&self, pid: u32) -> Option<&PodProcess> {
        self.pod.iter().find(|it| it.pid == pid)
    }

    /// Whether its container would end with it: it is the container's first process, or what that one wraps.
    /// PID 1 would not tell, since a pod may share its PIDs among its containers or with the node.
    fn is_vital(&self, pid: u32, lent_at_ticks: u64) -> bool {
        let Some(process) = self.process(pid) else {
            return false;
        };
        let beside = || (self.pod.iter()).filter(|it| it.container == process.container);
        let is_root = |it: &&PodProcess| beside().all(|other| other.pid != it.parent);
        let first = (beside().filter(is_root)).min_by_key(|it| (it.start_ticks, it.pid));
        let wrapped = |wrapper: &&PodProcess| {
            let mut children = beside().filter(|it| it.parent == wrapper.pid);
            let only = children.next().filter(|_| children.next().is_none())?;
            (WRAPPERS.contains(&&*wrapper.name) && only.start_ticks < lent_at_ticks).then_some(only)
        };
        std::iter::successors(first, wrapped).any(|it| it.pid == pid)
    }

    /// The user of the GPU whose open files, and with them whose counters, this process has inherited.
    fn forked_from(&self, pid: u32) -> Option<u32> {
        let parent = self.process(pid).filter(|it| it.is_fork)?.parent;
        (self.users.iter().any(|it| it.pid == parent)).then_some(parent)
    }

    /// Its forks, such as a data loader's workers, would keep its reservation alive.
    fn with_forks(&self, pid: u32) -> Vec<u32> {
        let descends = |user: &u32| {
            let line = std::iter::successors(Some(*user), |it| self.forked_from(*it));
            line.take(self.users.len()).any(|it| it == pid)
        };
        self.users
            .iter()
            .map(|it| it.pid)
            .filter(descends)
            .collect()
    }
}
