//! Lends a running pod the counters, and takes them back. [`Search`] decides which process that ends.

use std::time::{Duration, Instant};

use anyhow::Result;
use gpuprof_diagnosis::{Code, Finding, GpuObservation};
use gpuprof_probe::{Depth, Prober, since_boot};
use gpuprof_session::claim::END_ALLOWANCE;
use gpuprof_session::container::Container;

use super::{HostMethods, Maker, blocking, until_last_resort};
use crate::host::pod;
use crate::host::processes::{self, RunProcesses};
use crate::loan::{Loan, Next, Search, Snapshot};
use crate::record::{FORMAT, Pause, Record};

const TEST_GAP: Duration = Duration::from_millis(200);
/// Monitoring must come back, however many suspects a pod has.
const SEARCH_LIMIT: Duration = Duration::from_secs(20);
const PROBE_LIMIT: Duration = Duration::from_secs(5);
const OVERDUE_POLL: Duration = Duration::from_secs(3);

impl HostMethods {
    /// What a profiler would find in the container with this id of the runtime's. None if that has ended.
    pub async fn container(&self, pod: &str, id: &str) -> Option<Container> {
        let (pod, id) = (self.processes_of(pod), id.to_owned());
        blocking(move || pod::container(&pod, &id)).await
    }

    /// Records a spared pod's loan. The inner result says whether a last resort would end it in the agent's place.
    pub async fn lend(&self, pod: &str, gpus: Vec<String>, limit: Duration) -> Result<Result<()>> {
        let mut loan = Loan {
            format: FORMAT,
            boot_id: self.boot_id.clone(),
            gpus,
            from: since_boot(),
            until: since_boot() + limit,
            is_over: false,
        };
        // First of all, so that whoever ends the loan knows the timer's name.
        self.spared.write(pod, &loan)?;
        let flag = format!("--end-loan={pod}");
        let arm = async {
            let systemd = self.systemd().await?;
            let command = self.undo_command(&systemd, flag.clone());
            let (id, command) = (timer_id(&loan), command.await?);
            systemd.arm(&id, &command, limit + END_ALLOWANCE).await
        };
        let armed = match arm.await {
            Err(why) => self.detach(flag, why).await,
            armed => armed,
        };
        loan.until = since_boot() + limit;
        self.spared.write(pod, &loan)?;
        Ok(armed)
    }

    /// None if the pod has had no loan since the node booted.
    pub fn time_left(&self, pod: &str) -> Option<Duration> {
        Some(self.loan(pod)?.until.saturating_sub(since_boot()))
    }

    fn loan(&self, pod: &str) -> Option<Loan> {
        (self.spared.loan(pod)).filter(|it| it.boot_id == self.boot_id)
    }

    /// Ends the pod's processes that still hold the counters. Returns the cause if one keeps them.
    pub async fn end_loan(&self, pod: &str) -> Option<Finding> {
        self.loan(pod)?;
        // Two searches at once would each take the other's test for a holder.
        let spared = self.spared.clone();
        let _lock = blocking(move || spared.lock()).await;
        let (mut loan, is_last_resort) = (self.loan(pod)?, self.maker == Maker::LastResort);
        // After the agent's first search, the collectors may be starting.
        let search = self.search(&loan, is_last_resort || !loan.is_over);
        let kept = self.carry_out(search, pod, &loan.gpus).await;
        if !loan.is_over && !is_last_resort {
            (loan.until, loan.is_over) = (since_boot(), true);
            // On a full disk, the next search merely tests again.
            self.spared.write(pod, &loan).ok();
            self.disarm(&timer_id(&loan)).await.ok();
        }
        kept
    }

    /// For the loan's timer. It keeps the counters free until the last resorts undo the pause, since the
    /// operator, which undoes labels and images, cannot end a process.
    pub(in crate::host) async fn end_overdue_loan(&self, pod: &str) {
        while let Some(loan) = self.loan(pod).filter(|it| !it.is_over) {
            // A clock that jumps ahead sets the timer off early.
            if since_boot() >= loan.until + END_ALLOWANCE / 2 {
                self.end_loan(pod).await;
                let stands =
                    |it: &Record| it.runs.contains(pod) && !until_last_resort(it).is_zero();
                if !self.holds().iter().any(stands) {
                    return;
                }
            }
            tokio::time::sleep(OVERDUE_POLL).await;
        }
    }

    /// Ends what the hold's pods have started under ncu since their loans ended. It does not enter the driver.
    pub async fn end_latecomers(&self, record: &Record) {
        for (pod, loan) in self.loans_of(record) {
            let mut search = self.search(&loan, false);
            search.no_ncu_since_ticks = Some(ticks(loan.until));
            self.carry_out(search, pod, &[]).await;
        }
    }

    /// Searches the hold's pods again, since this pause's process lacks the counters. False if one keeps them.
    pub async fn clear_way(&self, record: &Record, starved: &Pause) -> bool {
        let mut is_clear = true;
        for (pod, loan) in self.loans_of(record) {
            let spared = self.spared.clone();
            let _lock = blocking(move || spared.lock()).await;
            let mut search = self.search(&loan, true);
            search.no_ncu_since_ticks = Some(0);
            // One that was resumed in place may hold the counters without serving its metrics.
            if !starved.change.is_in_place() {
                search.paused.push(starved.process);
            }
            is_clear &= self.carry_out(search, pod, &loan.gpus).await.is_none();
        }
        is_clear
    }

    fn loans_of<'a>(&self, record: &'a Record) -> Vec<(&'a str, Loan)> {
        let with_loan = |pod: &'a String| Some((pod.as_str(), self.loan(pod)?));
        record.runs.iter().filter_map(with_loan).collect()
    }

    fn holds(&self) -> Vec<Record> {
        let records = self.journal.read().into_iter().flatten().flatten();
        records.filter(|it| self.is_this_boot(it)).collect()
    }

    fn search(&self, loan: &Loan, may_test: bool) -> Search {
        let mut search = Search {
            lent_at_ticks: ticks(loan.from),
            may_test: may_test && !loan.gpus.is_empty(),
            ..Search::default()
        };
        for record in self.holds() {
            for (index, pause) in record.pauses.iter().enumerate() {
                match self.markers.has(&record.pause_id(index)) {
                    _ if !pause.change.is_in_place() => {}
                    true => search.paused.push(pause.process),
                    false => search.resumed.push(pause.process),
                }
            }
        }
        search
    }

    async fn carry_out(&self, search: Search, pod: &str, gpus: &[String]) -> Option<Finding> {
        let (pod, gpus) = (self.processes_of(pod), gpus.to_vec());
        blocking(move || carry_out(search, &pod, &gpus)).await
    }
}

fn carry_out(mut search: Search, pod: &RunProcesses, uuids: &[String]) -> Option<Finding> {
    let machine = &pod.machine;
    let mut prober = Prober::new(machine.clone()).with_deadline(PROBE_LIMIT);
    let mut ask = |depth| -> Vec<GpuObservation> {
        let seen = (!uuids.is_empty()).then(|| prober.observe_counters(depth, uuids).gpus);
        let all = seen.into_iter().flatten();
        all.filter(|gpu| uuids.contains(&gpu.id())).collect()
    };
    let (limit, mut gpus) = (Instant::now() + SEARCH_LIMIT, None);
    loop {
        let mut snapshot = Snapshot {
            users: machine.gpu_processes(),
            pod: pod::processes(pod),
            named: Vec::new(),
        };
        // With none, the driver is left alone.
        snapshot.suspects().next()?;
        snapshot.narrow_to(gpus.get_or_insert_with(|| ask(Depth::Passive)));
        let next = match Instant::now() < limit {
            true => search.next(&snapshot),
            false => search.give_up(&snapshot),
        };
        match next {
            Next::Done => return None,
            Next::Kept(pids) => return Some(kept(&snapshot, &pids)),
            Next::Test => {
                if !search.tests.is_empty() {
                    std::thread::sleep(TEST_GAP);
                }
                search.tested(gpus.insert(ask(Depth::Active)));
            }
            Next::End(pids) => {
                let is_same = |pid| {
                    let seen = snapshot.process(pid);
                    seen.is_some_and(|it| machine.is_running(pid, it.start_ticks))
                };
                let wait = Instant::now() + processes::LIMIT;
                processes::kill(pids.iter().copied(), is_same, wait);
                search.ended.extend(pids);
                search.tests.clear();
                gpus = None;
            }
        }
    }
}

fn kept(snapshot: &Snapshot, pids: &[u32]) -> Finding {
    let mut cause = Finding::from(Code::COUNTERS_KEPT);
    for process in snapshot.users.iter().filter(|it| pids.contains(&it.pid)) {
        let (name, pid) = (&process.name, process.pid);
        cause.add_evidence(format!("{name} (pid {pid} on the node) has the GPU open"));
    }
    cause
}

/// A unit's name cannot be used again until its last use has stopped.
fn timer_id(loan: &Loan) -> String {
    format!("loan-{:x}", loan.from.as_nanos())
}

fn ticks(since_boot: Duration) -> u64 {
    let ticks = since_boot.as_millis() * u128::from(procfs::ticks_per_second()) / 1000;
    ticks.try_into().unwrap_or(u64::MAX)
}
