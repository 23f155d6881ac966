//! The pauses that are made on the host itself, behind one interface for the agent, `gpuprof exec`
//! and the last resort.

mod loans;
mod orphans;
mod timer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use gpuprof_probe::{Host, since_boot};

use super::journal::Journal;
use super::processes::RunProcesses;
use super::sockets::{EXCHANGE_LIMIT, Server};
use super::spared::Spared;
use super::systemd::Systemd;
use super::{command, dcgm, dynolog};
use crate::hold::Failure;
use crate::record::{Change, LAST_RESORT_DELAY, Moment, Record};

/// A run is stopped this long before a vendor's pause would run out.
const EXPIRY_MARGIN: Duration = Duration::from_secs(15);

/// Who uses the methods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Maker {
    /// The agent, in its container. If it can arm no last resort, it makes only pauses that expire by themselves.
    Agent {
        undo_program: PathBuf,
        state_dir_on_host: PathBuf,
    },
    /// `gpuprof exec`, whose watchdog undoes a pause even where no timer can be armed.
    Watched {
        undo_program: PathBuf,
    },
    LastResort,
}

/// One step of a pause's life. Its maker may die before or after any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostStep {
    WriteMarker,
    ArmTimer,
    Change,
    Revert,
    RemoveMarker,
    DisarmTimer,
}

impl HostStep {
    pub const MAKE: [Self; 3] = [Self::WriteMarker, Self::ArmTimer, Self::Change];
    pub const UNDO: [Self; 3] = [Self::Revert, Self::RemoveMarker, Self::DisarmTimer];
}

pub struct HostMethods {
    root: PathBuf,
    machine: Host,
    boot_id: String,
    state_dir: PathBuf,
    pub journal: Journal,
    pub spared: Spared,
    /// Which pauses stand. A pause's marker is a copy of its hold's record under the pause's id. It is
    /// written before the change and removed after the undo. Whoever undoes a pause checks for its
    /// marker first, so a late undo leaves a later pause alone.
    markers: Journal,
    maker: Maker,
    /// When dynolog's pauses are next renewed, in seconds since boot.
    renewal_due: AtomicU64,
    /// The collectors that the hold has spoken to, by PID and start.
    servers: Mutex<BTreeMap<(u32, u64), Server>>,
}

impl HostMethods {
    /// For the host whose root is at `root`.
    pub fn new(root: &Path, state_dir: &Path, maker: Maker) -> Result<Self> {
        let boot_id = std::fs::read_to_string(root.join("proc/sys/kernel/random/boot_id"))
            .context("cannot read the boot id")?;
        Ok(Self {
            root: root.to_owned(),
            machine: Host::live(root),
            boot_id: boot_id.trim().to_owned(),
            state_dir: state_dir.to_owned(),
            journal: Journal::new(state_dir.join("holds")),
            spared: Spared::new(state_dir),
            markers: Journal::new(state_dir.join("pauses")),
            maker,
            renewal_due: AtomicU64::new(0),
            servers: Mutex::default(),
        })
    }

    pub fn now(&self) -> Moment {
        Moment {
            boot_id: self.boot_id.clone(),
            since_boot: since_boot(),
            wall: jiff::Timestamp::now(),
        }
    }

    pub async fn write(&self, record: &Record) -> Result<(), String> {
        let (journal, record) = (self.journal.clone(), record.clone());
        let written = blocking(move || journal.write(&record)).await;
        written.map_err(|error| format!("cannot write the journal: {error}"))
    }

    /// Removes a hold's record. If an admin has given the hold up, its markers and timers go too.
    pub async fn forget(&self, record: &Record) -> Result<(), String> {
        for index in 0..record.pauses.len() {
            self.discard(&record.pause_id(index)).await;
        }
        self.servers().clear();
        let removed = self.journal.remove(&record.id);
        removed.map_err(|error| format!("cannot remove the hold's record: {error}"))
    }

    /// Makes one pause of a record that is in the journal.
    pub async fn apply(&self, record: &Record, index: usize) -> Result<(), Failure> {
        let change = &record.pauses[index].change;
        self.check(change).await.map_err(Failure::declined)?;
        for step in HostStep::MAKE {
            let done = self.perform(step, record, index).await;
            if matches!(done, Err(Failure::Declined(_))) {
                self.discard(&record.pause_id(index)).await;
            }
            done?;
        }
        // We stalled for so long that the last resort has already undone the pause.
        if !self.markers.has(&record.pause_id(index)) {
            let late = "the hold was over before the pause was made";
            self.perform(HostStep::Revert, record, index).await?;
            return Err(Failure::declined(late));
        }
        Ok(())
    }

    /// Undoes one pause if it still stands, and fails until a unit that it stopped is active again.
    /// False if an admin has masked or removed that unit.
    pub async fn restore(&self, record: &Record, index: usize) -> Result<bool> {
        self.undo(record, index).await?;
        if let Change::SystemdUnit { unit } = &record.pauses[index].change {
            let systemd = self.systemd().await?;
            if !systemd.is_startable(unit).await? {
                return Ok(false);
            }
            let state = systemd.state(unit).await?;
            ensure!(state == "active", "{unit} is {state}");
        }
        Ok(true)
    }

    /// Needs no free space.
    async fn undo(&self, record: &Record, index: usize) -> Result<()> {
        let (id, markers) = (record.pause_id(index), self.markers.clone());
        let Some(_lock) = blocking(move || markers.lock(&id)).await? else {
            // A crash after the marker's removal leaves the timer armed.
            return self.disarm(&record.pause_id(index)).await;
        };
        for step in HostStep::UNDO {
            self.perform(step, record, index).await?;
        }
        Ok(())
    }

    /// Drops a pause's marker and timer, and undoes nothing.
    async fn discard(&self, id: &str) {
        if self.markers.has(id) && self.markers.remove(id).is_ok() {
            self.disarm(id).await.ok();
        }
    }

    /// One step alone. [`Self::apply`] and [`Self::restore`] put them in order.
    pub async fn perform(
        &self,
        step: HostStep,
        record: &Record,
        index: usize,
    ) -> Result<(), Failure> {
        let id = record.pause_id(index);
        let done = match step {
            HostStep::WriteMarker => {
                let (markers, record) = (self.markers.clone(), record.clone());
                let written = blocking(move || markers.write_as(&id, &record)).await;
                written.context("cannot write the journal")
            }
            HostStep::ArmTimer => self.arm(record, index).await,
            HostStep::Change => return self.change(record, index).await,
            HostStep::Revert => {
                return self
                    .revert(record, index)
                    .await
                    .map_err(Failure::may_be_made);
            }
            HostStep::RemoveMarker => self.markers.remove(&id).map_err(Into::into),
            HostStep::DisarmTimer => self.disarm(&id).await,
        };
        done.map_err(Failure::declined)
    }

    /// Renews a pause that would expire, and says how it has ended if it has. None if that cannot be checked.
    pub async fn interruption(&self, record: &Record, index: usize) -> Option<String> {
        let pause = &record.pauses[index];
        let collector = &pause.collector;
        if record.is_superseded(index) {
            return None;
        }
        match &pause.change {
            Change::SystemdUnit { unit } => {
                let state = self.systemd().await.ok()?.state(unit).await.ok()?;
                matches!(state.as_str(), "active" | "activating")
                    .then(|| format!("Something else started {unit} while {collector} was paused."))
            }
            _ if !self.markers.has(&record.pause_id(index)) => {
                Some(format!("Something else resumed {collector}."))
            }
            Change::Dcgm { process } | Change::Dynolog { process }
                if self.server(record, *process).is_none() =>
            {
                Some(format!(
                    "{collector} restarted or ended, and lost its pause."
                ))
            }
            Change::Command(command) => {
                let lasts = Duration::from_secs(command.lasts_seconds?.into());
                (since_boot() + EXPIRY_MARGIN >= record.start_since_boot + lasts)
                    .then(|| format!("The pause of {collector} is about to run out."))
            }
            _ => self.renew(record).await,
        }
    }

    /// Kills a run's processes that have a GPU open, or with `all` every one. Returns how many of
    /// the former outlived a bounded wait. A spared pod loses only what holds counters that it was lent.
    pub async fn end_processes(&self, run: &str, all: bool) -> usize {
        if self.spared.has(run) {
            self.end_loan(run).await;
            return 0;
        }
        let run = self.processes_of(run);
        blocking(move || run.end(all)).await
    }

    fn processes_of(&self, run: &str) -> RunProcesses {
        RunProcesses {
            machine: self.machine.clone(),
            proc: self.root.join("proc"),
            name: run.to_owned(),
        }
    }

    /// Whether a change can be made and undone with no other effect. It changes nothing.
    async fn check(&self, change: &Change) -> Result<()> {
        match change {
            Change::SystemdUnit { unit } => self.systemd().await?.check(unit).await,
            Change::Command(command) => {
                for words in [&command.pause, &command.resume] {
                    let program = words.first().map_or("", String::as_str);
                    ensure!(
                        program.starts_with('/') && self.machine.exists(program),
                        "the host has no program {program:?}"
                    );
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    async fn change(&self, record: &Record, index: usize) -> Result<(), Failure> {
        let server = |process| {
            let server = self.server(record, process);
            server.ok_or_else(|| Failure::declined("its process has ended"))
        };
        match &record.pauses[index].change {
            Change::Dcgm { process } => {
                let server = server(*process)?;
                blocking(move || dcgm::pause(&server)).await
            }
            Change::Dynolog { process } => {
                // The pause must outlast the timer, which kills the profiler before it resumes dynolog.
                let left = until_last_resort(record) + dynolog::RENEW_AFTER;
                let server = server(*process)?;
                blocking(move || dynolog::pause(&server, left.min(dynolog::LEASE))).await
            }
            Change::SystemdUnit { unit } => {
                let systemd = self.systemd().await.map_err(Failure::declined)?;
                systemd.stop(unit).await.map_err(Failure::may_be_made)
            }
            Change::Command(command) => {
                self.run(&command.pause).await.map_err(Failure::may_be_made)
            }
            other => Err(Failure::declined(not_on_host(other))),
        }
    }

    async fn revert(&self, record: &Record, index: usize) -> Result<()> {
        let (process, resume): (_, fn(&Server) -> Result<()>) = match &record.pauses[index].change {
            Change::Dcgm { process } => (process, dcgm::resume),
            Change::Dynolog { process } => (process, dynolog::resume),
            Change::SystemdUnit { unit } => return self.systemd().await?.start(unit).await,
            Change::Command(command) => return self.run(&command.resume).await,
            other => return Err(not_on_host(other)),
        };
        // The pause ended with its process. If a successor is paused, that is not our doing.
        match self.server(record, *process) {
            Some(server) => blocking(move || resume(&server)).await,
            None => Ok(()),
        }
    }

    /// Renews every dynolog pause of the hold when that is due. A few renewals may fail before one expires.
    async fn renew(&self, record: &Record) -> Option<String> {
        let now = since_boot();
        if now.as_secs() < self.renewal_due.load(Ordering::Relaxed) {
            return None;
        }
        let next = now + dynolog::RENEW_AFTER;
        self.renewal_due.store(next.as_secs(), Ordering::Relaxed);
        for (index, pause) in record.pauses.iter().enumerate() {
            if matches!(pause.change, Change::Dynolog { .. })
                && self.markers.has(&record.pause_id(index))
            {
                self.change(record, index).await.ok();
            }
        }
        None
    }

    async fn run(&self, words: &[String]) -> Result<()> {
        if matches!(self.maker, Maker::Agent { .. }) {
            return self.systemd().await?.run(words, command::LIMIT).await;
        }
        let words = words.to_vec();
        blocking(move || command::run(&words, command::LIMIT)).await
    }

    async fn systemd(&self) -> Result<Systemd> {
        let connected = tokio::time::timeout(EXCHANGE_LIMIT, Systemd::connect(self.root.clone()));
        connected.await.context("the host's D-Bus is silent")?
    }

    /// None once the process is gone, even if another has its PID.
    fn server(&self, record: &Record, (pid, start_ticks): (u32, u64)) -> Option<Server> {
        let new = || Server::new(&self.root.join("proc"), pid);
        (self.is_this_boot(record) && self.machine.is_running(pid, start_ticks))
            .then(|| (self.servers().entry((pid, start_ticks)).or_insert_with(new)).clone())
    }

    fn servers(&self) -> MutexGuard<'_, BTreeMap<(u32, u64), Server>> {
        self.servers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_this_boot(&self, record: &Record) -> bool {
        record.boot_id == self.boot_id
    }
}

fn not_on_host(change: &Change) -> anyhow::Error {
    anyhow!("the {} method needs Kubernetes", change.method())
}

fn until_last_resort(record: &Record) -> Duration {
    (record.deadline_since_boot + LAST_RESORT_DELAY).saturating_sub(since_boot())
}

/// Runs blocking work off the runtime's thread. If it panics, so does the caller.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}
