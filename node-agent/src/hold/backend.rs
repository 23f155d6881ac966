//! The hold's backend for a Kubernetes node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gpuprof_crds::collector::Collectors;
use gpuprof_diagnosis::{Code, Finding, GpuObservation, HolderQuery, Owner};
use gpuprof_pause::hold::{Backend, Claim, Failure, Leftover, Permit};
use gpuprof_pause::host::{HostMethods, counters};
use gpuprof_pause::obstacles::Obstacles;
use gpuprof_pause::record::{Change, Moment, Pause, Record};
use gpuprof_probe::{Depth, Prober};

use super::objects::Objects;
use super::observer::NodeObserver;
use super::policy::Policy;
use crate::clocks::Clocks;

pub struct NodeBackend {
    pub objects: Objects,
    pub host: Arc<HostMethods>,
    pub policy: Policy,
    clocks: Clocks,
    /// The namespace of each claim.
    pub tenants: BTreeMap<String, String>,
    pub locked_clocks: Vec<Finding>,
    pub proven: BTreeSet<String>,
    /// The pauses whose records the last sweep could not read.
    unreadable_pauses: Vec<Finding>,
    /// The collectors as they were when the hold began. One that has been deleted or edited since
    /// must still be recognised when it returns.
    collectors: Option<Collectors>,
}

impl NodeBackend {
    pub fn new(objects: Objects, host: Arc<HostMethods>, clocks: Clocks) -> Self {
        let config = &objects.config;
        let [max_hold, budget] =
            [config.max_hold_seconds, config.max_paused_seconds_per_hour].map(Duration::from_secs);
        Self {
            policy: Policy::recover(&config.state_dir, max_hold, budget, config.needs_permit),
            objects,
            host,
            clocks,
            tenants: BTreeMap::new(),
            locked_clocks: Vec::new(),
            proven: BTreeSet::new(),
            unreadable_pauses: Vec::new(),
            collectors: None,
        }
    }

    pub fn unreadable_records(&mut self) -> Vec<Finding> {
        let holds = self.host.journal.read().into_iter().flatten();
        let mut unreadable = self.unreadable_pauses.clone();
        unreadable.extend(self.policy.unreadable());
        unreadable.extend(holds.filter_map(Result::err));
        unreadable
    }

    fn observer<'a>(&'a self, collectors: Option<&'a Collectors>) -> NodeObserver<'a> {
        NodeObserver::new(&self.clocks.probe, collectors)
    }

    /// None unless the driver names the holder.
    fn owner_of_holder(&self, gpu: &GpuObservation) -> Option<Owner> {
        match gpu.holder {
            HolderQuery::Held { pid } => self.clocks.probe.host.owner_of(pid),
            _ => None,
        }
    }
}

impl Backend for NodeBackend {
    fn now(&self) -> Moment {
        self.host.now()
    }

    fn log(&self, line: &str, is_warning: bool) {
        if is_warning {
            tracing::warn!("{line}")
        } else {
            tracing::info!("{line}")
        }
    }

    async fn undo_leftovers(&mut self) -> Vec<Leftover> {
        let (in_cluster, unreadable) = self.objects.undo_leftovers().await;
        let (on_host, unreadable_on_host) = self.host.undo_leftovers().await;
        self.unreadable_pauses = [unreadable, unreadable_on_host].concat();
        [in_cluster, on_host].concat()
    }

    async fn look(&mut self, claim: &Claim, may_test: bool, hold: Option<&Record>) -> Obstacles {
        // An admin may have taken the label off while the claim was queued.
        if !self.objects.view.is_enabled() {
            return Obstacles::Blocked(Code::NO_ELIGIBLE_NODE.into());
        }
        // All else was looked at before the pause, and monitoring now waits.
        let is_paused_for = hold.is_some_and(|hold| hold.runs.contains(&claim.run));
        if is_paused_for && may_test && self.clocks.probe.finds_free(&claim.gpus).await {
            return Obstacles::Clear { tested: true };
        }
        let mut observer = self.observer(None);
        observer.tenant = self.tenants.get(&claim.run).map_or("", String::as_str);
        counters::look(&mut observer, &claim.gpus, may_test, hold).await
    }

    async fn write(&mut self, record: &Record) -> Result<(), String> {
        self.host.write(record).await
    }

    async fn apply(&mut self, record: &Record, index: usize) -> Result<(), Failure> {
        let (pause, id) = (&record.pauses[index], record.pause_id(index));
        let (collector, method) = (&pause.collector, pause.change.method());
        tracing::info!(hold = record.id, collector, method, "pausing");
        let objects = &self.objects;
        (self.collectors).get_or_insert_with(|| objects.view.snapshot().collectors);
        match objects.target(&pause.change) {
            Some(target) => objects.pause(record, &id, &target).await,
            None => self.host.apply(record, index).await,
        }
    }

    fn is_running(&self, (pid, start_ticks): (u32, u64)) -> bool {
        self.clocks.probe.host.is_running(pid, start_ticks)
    }

    async fn interruption(&mut self, record: &Record, index: usize) -> Option<Finding> {
        let (pause, id) = (&record.pauses[index], record.pause_id(index));
        let summary = match self.objects.target(&pause.change) {
            Some(target) => {
                let what = self.objects.interference(&id, &target).await?;
                format!(
                    "Something else {what} while {} was paused.",
                    pause.collector
                )
            }
            None => self.host.interruption(record, index).await?,
        };
        tracing::warn!(hold = record.id, summary, "the pause was interrupted");
        Some(Finding::new(Code::PAUSE_INTERRUPTED, summary))
    }

    async fn end_processes(&mut self, run: &str, all: bool) {
        if self.host.end_processes(run, all).await > 0 {
            tracing::warn!(run, "some processes outlived SIGKILL");
        }
    }

    async fn reset_clocks(&mut self, run: Option<&str>) {
        self.locked_clocks = self.clocks.reset(run).await;
    }

    async fn undo(&mut self, record: &Record, index: usize) -> Result<bool, String> {
        let undone = match self.objects.target(&record.pauses[index].change) {
            Some(target) => self.objects.undo(&record.pause_id(index), &target).await,
            None => self.host.restore(record, index).await,
        };
        tracing::debug!(hold = record.id, ?undone, "restoring");
        undone.map_err(|error| format!("{error:#}"))
    }

    async fn confirm(
        &mut self,
        record: &Record,
        index: usize,
        waited: Duration,
    ) -> Result<(), String> {
        let mut observer = self.observer(self.collectors.as_ref());
        counters::confirm(&mut observer, record, index, waited).await
    }

    async fn restart_for(&mut self, pause: &Pause, warm_up: Duration) -> Option<Pause> {
        counters::restart_for(&self.observer(self.collectors.as_ref()), pause, warm_up).await
    }

    async fn forget(&mut self, record: &Record) -> Result<(), String> {
        tracing::info!(hold = record.id, "released");
        self.policy.charge(record, &self.now());
        self.collectors = None;
        self.host.forget(record).await
    }

    fn refuses_claims(&self) -> bool {
        self.clocks.probe.deepest() == Depth::Files
    }

    fn budget_for(&self, claim: &Claim) -> Result<Duration, Finding> {
        self.policy.budget_for(claim.limit, &self.now())
    }

    fn request_permit(&mut self, claim: &Claim) -> Permit {
        let node = self.objects.view.profiling_node();
        let answer = node.as_ref().and_then(|it| it.spec.pause_permit.as_ref());
        self.policy.permit(&claim.run, answer, &self.now())
    }

    fn withdraw_request(&mut self) {
        self.policy.withdraw();
    }

    fn set_untouched(&mut self, record: &Record, is_untouched: bool) {
        if let Err(error) = self.host.journal.set_untouched(&record.id, is_untouched) {
            tracing::warn!(hold = record.id, %error, "cannot note whether the restore has begun");
        }
    }

    fn is_untouched(&self, record: &Record) -> bool {
        self.host.journal.is_untouched(&record.id)
    }

    /// The run could reserve these counters a moment ago, so a test of them disturbs nobody else.
    async fn may_hold_counters(&mut self, run: &str, gpus: &[String]) -> bool {
        let tested = self.clocks.probe.test_counters(gpus).await;
        let own = Owner::Pod { uid: run.into() };
        let may_be_own = |gpu| self.owner_of_holder(gpu).is_none_or(|owner| owner == own);
        (tested.iter()).any(|gpu| gpu.counters().any_held() && may_be_own(gpu))
    }

    async fn named_holders(&mut self) -> Vec<String> {
        let ask = |prober: &mut Prober, depth| prober.observe_counters(depth, &[]);
        let seen = self.clocks.probe.run(Depth::Passive, ask).await;
        let pod = |gpu| match self.owner_of_holder(gpu)? {
            Owner::Pod { uid } => Some(uid),
            _ => None,
        };
        seen.gpus.iter().filter_map(pod).collect()
    }

    async fn end_latecomers(&mut self, record: &Record) {
        self.host.end_latecomers(record).await;
    }

    async fn clear_way(&mut self, record: &Record, starved: &Pause) -> bool {
        self.host.clear_way(record, starved).await
    }

    fn note_proven_holder(&mut self, collector: &str) {
        self.proven.insert(collector.to_owned());
    }

    async fn hurry(&mut self, pause: &Pause) {
        if let Change::PodImage(target) = &pause.change
            && let Err(error) = self.objects.end_back_off(target).await
        {
            tracing::warn!(pod = target.pod, "cannot end the pod's back-off: {error:#}");
        }
    }
}
