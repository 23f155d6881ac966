//! Makes, restores and recovers this host's holds.

use std::time::Duration;

use anyhow::{Context, Result};
use gpuprof_diagnosis::Code;
use gpuprof_pause::hold::{Claim, Driver, HoldLimits, Step};
use gpuprof_pause::host::counters;
use gpuprof_pause::obstacles::Obstacles;
use gpuprof_probe::since_boot;
use gpuprof_session::claim::Answer;
use tokio::runtime::Runtime;

use super::backend::HostBackend;
use super::end::FAILED;
use super::running::request_to_stop;
use super::say::{report, say};

pub struct Hold {
    pub driver: Driver,
    pub backend: HostBackend,
    pub limits: HoldLimits,
    pub runtime: Runtime,
}

impl Hold {
    pub fn new(backend: HostBackend, limits: HoldLimits, runtime: Runtime) -> Self {
        Self {
            driver: Driver::new(limits, Vec::new(), &backend),
            backend,
            limits,
            runtime,
        }
    }

    /// Undoes what earlier execs have left behind. Returns whether their collectors are back.
    pub fn recover(&mut self) -> Result<bool> {
        let mut all_back = true;
        let records = self.backend.host.journal.read();
        for record in records.context("cannot read the journal")? {
            let Ok(record) = record.inspect_err(report) else {
                continue;
            };
            say("restoring what an earlier exec has left paused");
            self.driver = Driver::new(self.limits, vec![record], &self.backend);
            self.driver.machine.keep_only(&[]);
            all_back &= self.release()?;
        }
        self.runtime.block_on(self.driver.tidy(&mut self.backend));
        Ok(all_back && self.driver.not_restored(since_boot()).is_none())
    }

    pub fn is_all_readable(&self) -> bool {
        let records = self.backend.host.journal.read();
        records.is_ok_and(|records| records.iter().all(Result::is_ok))
    }

    /// What is in the way now. It pauses nothing.
    pub fn look(&mut self) -> Obstacles {
        let observer = &mut self.backend.observer;
        let uuids = observer.chosen.clone();
        (self.runtime).block_on(counters::look(observer, &uuids, true, None))
    }

    pub fn note_clocks(&mut self) -> Result<()> {
        self.runtime.block_on(self.backend.note_clocks())
    }

    /// The run lives on behind ncu's lock, and needs no hold for now.
    pub fn park(&mut self, run: &str) {
        let gpus = self.backend.observer.chosen.clone();
        self.driver.machine.park(run, gpus);
    }

    pub fn claim(&mut self, run: &str, limit: Duration) {
        let (run, gpus) = (run.to_owned(), self.backend.observer.chosen.clone());
        self.driver.machine.claim(Claim { run, gpus, limit });
    }

    /// Returns how long the command may run, or else the exit code.
    pub fn pause(&mut self, run: &str) -> Result<Duration, u8> {
        self.claim(run, self.limits.max_hold);
        let mut has_waited = false;
        loop {
            if let Some(signal) = request_to_stop(&self.backend.signals) {
                return Err(128 + signal as u8);
            }
            match self.driver.machine.answers().get(run) {
                Some(Answer::Admitted { limit, .. }) => return Ok(*limit),
                Some(Answer::Refused(cause)) => {
                    report(cause);
                    return Err(FAILED);
                }
                Some(Answer::Waiting(cause)) if !has_waited => {
                    has_waited = true;
                    say(&format!("waiting: {}", cause.summary));
                }
                _ => std::thread::sleep(self.step().unwrap_or_default()),
            }
        }
    }

    /// Restores and confirms. Returns whether every collector is back.
    pub fn release(&mut self) -> Result<bool> {
        let mut impatient = false;
        self.backend.signals.try_iter().for_each(drop);
        while let Some(wait) = self.step() {
            let Some(hold) = self.driver.machine.record().map(|record| record.id.clone()) else {
                continue;
            };
            if request_to_stop(&self.backend.signals).is_some() {
                impatient = true;
                self.driver.close(Code::CANCELLED.into(), since_boot());
            }
            if wait.is_zero() {
                continue;
            }
            if self.driver.machine.may_give_up(since_boot())
                && let Some(finding) = self.driver.machine.not_restored(since_boot())
            {
                report(&finding.with_fix(
                    "Get the collector running. An undo that failed is tried again every 5 s.",
                ));
            } else if impatient && self.backend.host.standing().is_empty() {
                say("every pause is undone, but the collectors have not been seen to collect yet");
            } else {
                std::thread::sleep(wait);
                continue;
            }
            self.backend.host.forget_if_undone(&hold)?;
            // Its input closes, and it retries whatever could not be undone.
            self.backend.watchdog = None;
            self.driver = Driver::new(self.limits, Vec::new(), &self.backend);
            return Ok(false);
        }
        Ok(true)
    }

    /// Performs the hold's next step. Returns how long until another is due, if one ever is.
    pub fn step(&mut self) -> Option<Duration> {
        let step = self.driver.next(&mut self.backend);
        if let Step::Sleep { until } = step {
            return Some(until?.saturating_sub(since_boot()));
        }
        (self.runtime).block_on(self.driver.perform(&step, &mut self.backend));
        Some(Duration::ZERO)
    }
}
