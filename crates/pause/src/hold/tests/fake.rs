//! A small node as the driver's backend. It checks the invariants in every call.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::FutureExt;
use gpuprof_crds::collector::NodeLabel;
use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::claim::Answer;
use jiff::Timestamp;

use crate::hold::{Backend, Claim, Driver, Failure, HoldLimits, Leftover, Permit, Step};
use crate::obstacles::Obstacles;
use crate::record::{Change, Moment, Pause, Record};

pub const LIMITS: HoldLimits = HoldLimits {
    max_hold: Duration::from_secs(300),
    restore: Duration::from_secs(30),
};

/// A pause is known by its collector and its method's position, as in "x0".
#[derive(Default)]
pub struct Node {
    pub now: Duration,
    pub boot_id: &'static str,
    /// Each collector's methods, and whether each frees the counters.
    pub collectors: BTreeMap<String, Vec<bool>>,
    /// The method of a pause, where that is not `systemdUnit`.
    pub methods: BTreeMap<&'static str, &'static str>,
    pub made: BTreeSet<String>,
    pub ever_made: Vec<String>,
    pub journal: Option<Record>,
    pub is_untouched: bool,
    /// Runs whose processes may hold the counters.
    pub profilers: BTreeSet<String>,
    /// The holders that the GPU driver names.
    pub named: Vec<String>,
    pub admitted: BTreeMap<String, Duration>,
    /// Every call that can fail does.
    pub failing: bool,
    pub failing_pause: Option<(&'static str, Failure)>,
    /// A pause that no hold owns keeps every collector away.
    pub has_leftover: bool,
    pub switched_off: bool,
    /// Whether a pause still stands cannot be checked.
    pub hides_interruptions: bool,
    /// The collectors are not seen to collect.
    pub impaired: bool,
    /// A pod keeps the counters after its loan.
    pub is_kept: bool,
    /// How often each of the two searches of pods with a loan was asked for.
    pub searches: (usize, usize),
    pub budget: Option<Duration>,
    pub withheld: Option<Option<Finding>>,
    pub has_request: bool,
    pub disabled: bool,
    /// The calls that change nothing here.
    pub calls: Vec<String>,
}

fn name(pause: &Pause) -> String {
    format!("{}{}", pause.collector, pause.process.0)
}

impl Node {
    fn result(&self) -> Result<(), String> {
        (!self.failing).then_some(()).ok_or("it failed".into())
    }

    fn pause(&self, collector: &str, method: u32) -> Pause {
        let (name, process) = (
            format!("{collector}{method}"),
            (method, collector.as_bytes()[0].into()),
        );
        let change = match self.methods.get(&*name) {
            Some(&"dcgm") => Change::Dcgm { process },
            Some(_) => Change::NodeLabel(NodeLabel {
                key: name,
                value: None,
            }),
            None => Change::SystemdUnit { unit: name },
        };
        Pause {
            collector: collector.into(),
            change,
            process,
            served: None,
        }
    }

    /// For each collector that has the counters, its pauses.
    fn holders(&self) -> Vec<Vec<Pause>> {
        let mut holders = Vec::new();
        for (collector, methods) in self.collectors.iter().filter(|_| !self.has_leftover) {
            let pauses: Vec<Pause> = (0..methods.len() as u32)
                .map(|it| self.pause(collector, it))
                .collect();
            let has_freed = |(pause, works): (_, &bool)| *works && self.made.contains(&name(pause));
            if !pauses.iter().zip(methods).any(has_freed) {
                holders.push(pauses);
            }
        }
        holders
    }
}

impl Backend for Node {
    fn now(&self) -> Moment {
        Moment {
            boot_id: self.boot_id.into(),
            since_boot: self.now,
            wall: Timestamp::UNIX_EPOCH + self.now,
        }
    }

    fn log(&self, _: &str, _: bool) {}

    async fn undo_leftovers(&mut self) -> Vec<Leftover> {
        assert!(self.made.is_empty(), "a sweep during a hold");
        let found = self
            .has_leftover
            .then(|| Leftover::new(true, self.result()));
        self.has_leftover &= self.failing;
        found.into_iter().collect()
    }

    async fn look(&mut self, _: &Claim, may_test: bool, _: Option<&Record>) -> Obstacles {
        assert!(
            !may_test || self.profilers.is_empty(),
            "the counters were tested under a profiler"
        );
        match self.holders() {
            _ if self.disabled => Obstacles::Blocked(Code::NO_ELIGIBLE_NODE.into()),
            options if options.is_empty() => Obstacles::Clear { tested: true },
            options => Obstacles::Pausable {
                options,
                cause: Code::COUNTERS_BUSY.into(),
            },
        }
    }

    async fn write(&mut self, record: &Record) -> Result<(), String> {
        self.result().map(|()| self.journal = Some(record.clone()))
    }

    async fn apply(&mut self, _: &Record, index: usize) -> Result<(), Failure> {
        assert!(self.profilers.is_empty(), "a pause began under a profiler");
        // From the journal, so that an unrecorded pause panics.
        let pause = name(&self.journal.as_ref().unwrap().pauses[index]);
        let result = match &self.failing_pause {
            Some((which, failure)) if *which == pause => Err(failure.clone()),
            _ => self.result().map_err(Failure::MayBeMade),
        };
        if !matches!(result, Err(Failure::Declined(_))) {
            self.made.insert(pause.clone());
            self.ever_made.push(pause);
        }
        result
    }

    fn is_running(&self, (method, collector): (u32, u64)) -> bool {
        let name = format!("{}{method}", char::from(collector as u8));
        self.failing || self.methods.get(&*name) == Some(&"dcgm")
    }

    async fn interruption(&mut self, record: &Record, index: usize) -> Option<Finding> {
        let has_ended = self.switched_off || !self.made.contains(&name(&record.pauses[index]));
        (has_ended && !self.hides_interruptions).then(|| Code::PAUSE_INTERRUPTED.into())
    }

    async fn end_processes(&mut self, run: &str, all: bool) {
        self.profilers.remove(run);
        self.calls.push(format!("end {run} {all}"));
    }

    async fn reset_clocks(&mut self, run: Option<&str>) {
        self.calls.push(format!("reset {}", run.unwrap_or("all")));
    }

    async fn undo(&mut self, record: &Record, index: usize) -> Result<bool, String> {
        self.result()?;
        assert!(
            self.profilers.is_empty(),
            "a collector returned under a profiler"
        );
        self.made.remove(&name(&record.pauses[index]));
        Ok(!self.switched_off)
    }

    async fn confirm(&mut self, _: &Record, _: usize, _: Duration) -> Result<(), String> {
        (!self.impaired).then_some(()).ok_or("it is away".into())
    }

    async fn restart_for(&mut self, pause: &Pause, _: Duration) -> Option<Pause> {
        self.impaired.then(|| pause.clone())
    }

    async fn forget(&mut self, _: &Record) -> Result<(), String> {
        assert!(
            self.made.is_empty() || self.failing,
            "a pause outlived its record"
        );
        self.journal = None;
        Ok(())
    }

    fn refuses_claims(&self) -> bool {
        self.disabled
    }

    fn budget_for(&self, claim: &Claim) -> Result<Duration, Finding> {
        let remaining = self.budget.unwrap_or(Duration::MAX);
        let spent = Finding::from(Code::HOURLY_BUDGET_SPENT).with_evidence(&claim.run);
        let is_enough = remaining >= claim.limit.min(Duration::from_secs(60));
        is_enough.then_some(remaining).ok_or(spent)
    }

    fn request_permit(&mut self, _: &Claim) -> Permit {
        self.has_request = true;
        (self.withheld.clone()).map_or(Permit::Given, Permit::Withheld)
    }

    fn withdraw_request(&mut self) {
        self.has_request = false;
    }

    fn set_untouched(&mut self, _: &Record, is_untouched: bool) {
        self.is_untouched = is_untouched;
    }

    fn is_untouched(&self, _: &Record) -> bool {
        self.is_untouched
    }

    async fn may_hold_counters(&mut self, run: &str, _: &[String]) -> bool {
        // The GPU driver names no holder, so a collector that is back looks the same.
        self.profilers.contains(run) || self.made.is_empty()
    }

    async fn named_holders(&mut self) -> Vec<String> {
        self.named.clone()
    }

    async fn end_latecomers(&mut self, _: &Record) {
        self.searches.0 += 1;
    }

    async fn clear_way(&mut self, _: &Record, _: &Pause) -> bool {
        self.searches.1 += 1;
        !self.is_kept
    }

    fn note_proven_holder(&mut self, collector: &str) {
        self.calls.push(format!("proven {collector}"));
    }

    async fn hurry(&mut self, pause: &Pause) {
        self.calls.push(format!("hurry {}", pause.collector));
    }
}

pub struct World {
    pub driver: Driver,
    pub node: Node,
}

impl World {
    pub fn with(collectors: &[(&str, &[bool])]) -> Self {
        let collector = |(name, methods): &(&str, &[bool])| (name.to_string(), methods.to_vec());
        let node = Node {
            collectors: collectors.iter().map(collector).collect(),
            boot_id: "boot",
            ..Node::default()
        };
        let driver = Driver::new(LIMITS, Vec::new(), &node);
        Self { driver, node }
    }

    /// The run "a" profiles, and the one collector "x" is paused for it.
    pub fn profiling() -> Self {
        let mut world = Self::with(&[("x", &[true])]);
        world.claim("a", "gpu0", 60);
        world.wait(0);
        assert!(world.node.profilers.contains("a"));
        world
    }

    /// The run "a/1" is the tenant "a"'s.
    pub fn claim(&mut self, run: &str, gpu: &str, seconds: u64) {
        let (tenant, _) = run.split_once('/').unwrap_or_default();
        self.driver.machine.claim_for(
            tenant,
            Claim {
                run: run.into(),
                gpus: vec![gpu.into()],
                limit: Duration::from_secs(seconds),
            },
        );
    }

    pub fn leave(&mut self, run: &str) {
        self.driver.machine.leave(run, true);
    }

    /// Performs one step. Returns false if the driver sleeps.
    pub fn step(&mut self) -> bool {
        let Self { driver, node } = self;
        let step = driver.next(node);
        if let Step::Sleep { until } = step {
            assert!(until.is_none_or(|until| until > node.now), "a busy loop");
            assert!(
                until.is_some() || node.made.is_empty() || node.failing,
                "a pause with no deadline"
            );
            return false;
        }
        driver.perform(&step, node).now_or_never().unwrap();
        if let Step::Look { claim, .. } = step
            && let Some(Answer::Admitted { limit, .. }) = driver.machine.answers().get(&claim.run)
        {
            assert!(node.holders().is_empty() && !node.has_leftover);
            if !node.made.is_empty() {
                let record = node.journal.as_ref().unwrap();
                assert!(record.runs.contains(&claim.run));
                assert!(node.now + *limit < record.deadline_since_boot);
            }
            node.admitted.insert(claim.run.clone(), *limit);
            node.profilers.insert(claim.run);
        }
        true
    }

    pub fn wait(&mut self, seconds: u64) {
        for _ in 0..=seconds {
            assert!((0..100).any(|_| !self.step()), "the driver never sleeps");
            self.node.now += Duration::from_secs(1);
        }
    }

    /// A new driver takes over from the journal.
    pub fn restart(&mut self, boot_id: &'static str) {
        if boot_id != self.node.boot_id {
            self.node.profilers.clear();
        }
        self.node.boot_id = boot_id;
        let recorded = self.node.journal.iter().cloned().collect();
        self.driver = Driver::new(LIMITS, recorded, &self.node);
        for run in self
            .node
            .profilers
            .iter()
            .filter(|_| self.node.journal.is_none())
        {
            self.driver.machine.resume(run, Vec::new());
        }
    }

    /// Why the run waits, or was refused or evicted.
    pub fn cause(&self, run: &str) -> Option<Code> {
        match self.driver.machine.answers().get(run)? {
            Answer::Refused(cause) | Answer::Evicted(cause) | Answer::Waiting(cause) => {
                Some(cause.code.clone())
            }
            _ => None,
        }
    }

    /// Whether nothing is paused or recorded.
    pub fn is_whole(&self) -> bool {
        self.node.made.is_empty()
            && self.node.journal.is_none()
            && self.driver.machine.record().is_none()
    }
}
