//! This host's GPUs and collectors.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use gpuprof_crds::collector::Confirm;
use gpuprof_diagnosis::{Code, GpuProcess, GpuReadiness, Observation, Readiness, Subject};
use gpuprof_injection::family::is_our_descendant;
use gpuprof_pause::host::counters::Observer;
use gpuprof_pause::host::scrape;
use gpuprof_pause::obstacles::{self, Obstacles};
use gpuprof_pause::record::{Change, Pause};
use gpuprof_probe::{Depth, Host, Prober};
use gpuprof_session::claim::blocker;
use itertools::Itertools;

use crate::collectors::HostCollectors;

pub struct HostObserver {
    collectors: HostCollectors,
    pub machine: Host,
    pub prober: Prober,
    /// UUIDs. With none, the command may use any GPU that is not blocked.
    pub chosen: Vec<String>,
}

impl HostObserver {
    pub fn new(collectors: HostCollectors, gpus: &[String]) -> Result<Self> {
        let mut observer = Self {
            collectors,
            machine: Host::live("/"),
            prober: Prober::new(Host::live("/")),
            chosen: Vec::new(),
        };
        let known = match gpus {
            [] => Vec::new(),
            _ => observer.prober.observe(Depth::Passive).gpus,
        };
        for name in gpus {
            let found = known.iter().find(|gpu| {
                gpu.id().eq_ignore_ascii_case(name)
                    || gpu
                        .information
                        .minor
                        .is_some_and(|minor| name.parse() == Ok(minor))
            });
            let found = found.with_context(|| format!("this machine has no GPU {name}"))?;
            observer.chosen.push(found.id());
        }
        Ok(observer)
    }

    /// Names one holder, the ways to pause it, and what is lost meanwhile.
    pub fn describe(&self, pauses: &[Pause]) -> String {
        let Some(first) = pauses.first() else {
            return String::new();
        };
        let way = |pause: &Pause| match &pause.change {
            Change::SystemdUnit { unit } => format!("stopping {unit}"),
            Change::Command(command) => format!("running {}", command.pause.join(" ")),
            other => format!("the {} method", other.method()),
        };
        let ways = pauses.iter().map(way).join(", or else by ");
        let (name, pid) = (&first.collector, first.process.0);
        let cost = self.collectors.get(name).map_or("", |it| &it.description);
        let text = format!("{name} (pid {pid}) by {ways}. {cost}");
        text.trim_end().to_owned()
    }
}

/// Whenever we look, our own ncu has ended or waits at its lock. So it is no rival, and no test disturbs it.
fn without_our_own(mut seen: Observation) -> Observation {
    let is_ours = |it: &GpuProcess| it.is_under_ncu() && is_our_descendant(it.pid.cast_signed());
    seen.processes.retain(|process| !is_ours(process));
    seen
}

impl Observer for HostObserver {
    async fn observe(&mut self) -> Observation {
        without_our_own(self.prober.observe(Depth::Passive))
    }

    async fn test(&mut self, uuids: &[String]) -> Observation {
        without_our_own(match uuids {
            [] => self.prober.observe(Depth::Active),
            some => self.prober.observe_gpus(Depth::Active, some),
        })
    }

    fn may_test(&self, seen: &Observation, uuids: &[String]) -> bool {
        !seen.test_could_disturb(uuids, |process| self.collectors.of(process).is_some())
    }

    async fn gpu_processes(&self) -> Vec<GpuProcess> {
        self.machine.gpu_processes()
    }

    async fn serves(&self, pid: u32, metric: &Confirm) -> bool {
        scrape::serves(Path::new("/proc"), pid, metric)
    }

    fn age(&self, process: &GpuProcess) -> Duration {
        self.machine.age(process)
    }

    fn knows(&self, collector: &str) -> bool {
        self.collectors.get(collector).is_some()
    }

    fn collector_of(&self, process: &GpuProcess) -> Option<&str> {
        Some(self.collectors.of(process)?.0)
    }

    fn pauses(&self, process: &GpuProcess) -> Option<Vec<Pause>> {
        self.collectors.pauses(process)
    }

    fn obstacles(&self, seen: &Observation, uuids: &[String]) -> Obstacles {
        let readiness = self.readiness(seen);
        let mut gpus: Vec<&GpuReadiness> = readiness.gpus.iter().collect();
        if !uuids.is_empty() {
            gpus.retain(|gpu| uuids.contains(&gpu.uuid));
        } else if gpus.iter().any(|gpu| blocker(gpu).is_none()) {
            gpus.retain(|gpu| blocker(gpu).is_none());
        }
        if gpus.is_empty() {
            let cause = readiness.findings.first().cloned();
            return Obstacles::Blocked(cause.unwrap_or_else(|| Code::NO_GPU.into()));
        }
        obstacles::on(&gpus, &seen.processes, |process| self.pauses(process))
    }

    fn readiness(&self, seen: &Observation) -> Readiness {
        let subject = Subject::Caller(gpuprof_probe::caller());
        self.collectors.assess(seen, subject)
    }
}
