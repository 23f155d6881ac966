//! Puts one observation together, and remembers what the next must not repeat.

mod clocks;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::process::Child;
use std::time::{Duration, Instant};

use gpuprof_diagnosis::{
    Counter, Driver, DriverParams, GpuInformation, GpuObservation, HolderQuery, NvmlFault,
    Observation, PciAddress, ProbeFault, Version,
};

use crate::child::{self, End, Job, Report, Running};
use crate::driver::{self, Selection};
use crate::install::{self, Installation};
use crate::{Host, kernel_log, module_options, nvml};

/// Without persistence mode, opening a GPU starts it, which takes seconds.
const DEADLINE: Duration = Duration::from_secs(10);
/// How long a hung call is left alone, so that one bad GPU does not slow every probe.
const REST_AFTER_HANG: Duration = Duration::from_secs(60);
/// How long an active probe, which runs while monitoring is paused, reuses NVML's answers.
const NVML_FRESH: Duration = Duration::from_secs(30);
/// The processes are listed again after a longer wait for NVML, as a profiler may have started.
const SCAN_FRESH: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Reserves nothing, and so disturbs nobody.
    Passive,
    /// Also takes and releases the counters. A profiler that starts in that instant can fail.
    Active,
}

/// Observes one machine, again and again. It never fails and never hangs: what it cannot find
/// out is part of the observation.
#[derive(Debug)]
pub struct Prober {
    host: Host,
    deadline: Duration,
    kernel_log: kernel_log::Reader,
    hangs: BTreeMap<Target, Hang>,
    known: Known,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Nvml,
    Gpu(PciAddress),
}

#[derive(Debug)]
struct Hang {
    at: Instant,
    stuck: Option<Child>,
}

/// What holds until the driver or its GPUs change.
#[derive(Debug, Default)]
struct Known {
    of: (Driver, Vec<String>),
    information: BTreeMap<PciAddress, GpuInformation>,
    nvml: Option<(Instant, Vec<Report>)>,
}

/// Whether to try again what hung before.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Retry {
    Now,
    AfterRest,
    NotThisTime,
}

/// A child, or why there is none.
type Started = Result<Running, End>;

impl Prober {
    pub fn new(host: Host) -> Self {
        Self {
            host,
            deadline: DEADLINE,
            kernel_log: kernel_log::Reader::default(),
            hangs: BTreeMap::new(),
            known: Known::default(),
        }
    }

    /// Sets how long the driver may take to answer.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    pub fn observe(&mut self, depth: Depth) -> Observation {
        self.observe_selection(depth, Selection::All)
    }

    /// Observes every GPU, but gives only these the active test.
    pub fn observe_gpus(&mut self, depth: Depth, uuids: &[String]) -> Observation {
        self.observe_selection(depth, Selection::Only(uuids.to_vec()))
    }

    fn observe_selection(&mut self, depth: Depth, selection: Selection) -> Observation {
        let host = self.host.clone();
        let driver = read_driver(&host);
        let version = match &driver {
            Driver::Loaded(version) => Some(version),
            _ => None,
        };
        let installation = install::find(&host, version);
        let directories = host.list("proc/driver/nvidia/gpus");
        let paranoid = host.read("proc/sys/kernel/perf_event_paranoid");
        let mut seen = Observation {
            files_only: !host.live,
            params: DriverParams::parse(
                &host.read("proc/driver/nvidia/params").unwrap_or_default(),
            ),
            module_options: module_options::observe(&host.root),
            install: installation.kind,
            libraries: installation.libraries.clone(),
            kernel_log: self.kernel_log.read(&host),
            perf_event_paranoid: paranoid.ok().and_then(|level| level.trim().parse().ok()),
            driver,
            ..Observation::default()
        };
        let of = (seen.driver.clone(), directories.clone());
        if self.known.of != of {
            self.known = Known {
                of,
                ..Known::default()
            };
        }

        // Archives made on Windows cannot have colons in their names.
        let gpus = directories.into_iter().filter_map(|directory| {
            Some((
                PciAddress::parse(&directory.replace(['_', '-'], ":"))?,
                directory,
            ))
        });
        let gpus: Vec<(PciAddress, String)> = gpus.collect();
        let deadline = Instant::now() + self.deadline;
        let mut nvml = None;
        if !host.live {
            seen.gpus
                .extend(gpus.iter().map(|(address, directory)| GpuObservation {
                    address: *address,
                    information: driver::read_information(&host, directory),
                    ..GpuObservation::default()
                }));
        } else if !gpus.is_empty() {
            nvml = self.ask_driver(&mut seen, &installation, gpus, depth, selection, deadline);
        }
        self.add_processes(&mut seen);
        if let Some(started) = nvml {
            let scanned = Instant::now();
            self.finish_nvml(started, deadline);
            if scanned.elapsed() > SCAN_FRESH {
                self.add_processes(&mut seen);
            }
        }
        self.add_modes(&mut seen);
        seen
    }

    /// Runs all the children side by side. NVML's, which asks each GPU in turn, is left running.
    fn ask_driver(
        &mut self,
        seen: &mut Observation,
        installation: &Installation,
        gpus: Vec<(PciAddress, String)>,
        depth: Depth,
        selection: Selection,
        deadline: Instant,
    ) -> Option<Started> {
        // Whoever names GPUs has monitoring paused, and cannot wait for the others.
        let others = match (depth, &selection) {
            (Depth::Active, Selection::Only(_)) => Retry::NotThisTime,
            _ => Retry::AfterRest,
        };
        let test = match depth {
            Depth::Active => selection,
            Depth::Passive => Selection::Only(Vec::new()),
        };
        let fresh = self
            .known
            .nvml
            .as_ref()
            .is_some_and(|(at, _)| at.elapsed() < NVML_FRESH);
        let nvml =
            (depth == Depth::Passive || !fresh).then(|| self.start_nvml(installation, others));
        let mut children = Vec::new();
        for (address, directory) in gpus {
            let information = self.known.information.get(&address).cloned();
            let uuid = information.as_ref().and_then(|known| known.uuid.as_deref());
            let asked_for = matches!(test, Selection::Only(_)) && test.has(uuid, address);
            let retry = if asked_for { Retry::Now } else { others };
            let job = Job::Gpu(driver::Job {
                root: self.host.root.clone(),
                device_root: installation.device_root.clone(),
                directory,
                address,
                information,
                ask_driver: matches!(&seen.driver, Driver::Loaded(v) if v.can_be_probed()),
                test: test.clone(),
                clocks: None,
            });
            children.push((address, self.start(Target::Gpu(address), &job, retry)));
        }
        for (address, started) in children {
            let gpu = self.finish_gpu(address, started, deadline);
            seen.gpus.push(gpu);
        }

        let tests = seen.gpus.iter().filter_map(|gpu| gpu.test.as_ref());
        let refused = tests
            .filter(|test| test.counters.pma == Counter::Held)
            .count();
        self.kernel_log.disclaim(&self.host, refused);
        nvml
    }

    fn finish_nvml(&mut self, started: Started, deadline: Instant) {
        let (mut reports, fault) = self.finish(Target::Nvml, started, deadline);
        reports.extend(fault.map(|fault| {
            Report::NvmlFault(NvmlFault::Failed(match fault {
                ProbeFault::Other(reason) => reason,
                _ => "NVML did not answer in time".into(),
            }))
        }));
        self.known.nvml = Some((Instant::now(), reports));
    }

    fn start_nvml(&mut self, installation: &Installation, retry: Retry) -> Started {
        let library = match &installation.nvml {
            Some(library) => library.clone(),
            // The loader may know of further directories.
            None if self.host.root == Path::new("/") => install::NVML.into(),
            None => return Err(End::Failed(format!("no driver root has {}", install::NVML))),
        };
        let root = installation.device_root.clone();
        self.start(Target::Nvml, &Job::Nvml(nvml::Job { library, root }), retry)
    }

    /// A target whose child is still stuck never gets a second.
    fn start(&mut self, target: Target, job: &Job, retry: Retry) -> Started {
        if let Some(hang) = self.hangs.get_mut(&target) {
            let resting = match retry {
                Retry::Now => false,
                Retry::AfterRest => hang.at.elapsed() < REST_AFTER_HANG,
                Retry::NotThisTime => true,
            };
            if hang.stuck.as_mut().is_some_and(child::is_alive) || resting {
                return Err(End::Hung(None));
            }
        }
        self.hangs.remove(&target);
        child::start(job)
            .map_err(|error| End::Failed(format!("starting the probe's process: {error}")))
    }

    fn finish(
        &mut self,
        target: Target,
        started: Started,
        deadline: Instant,
    ) -> (Vec<Report>, Option<ProbeFault>) {
        let (reports, end) =
            started.map_or_else(|end| (Vec::new(), end), |child| child.finish(deadline));
        let fault = match end {
            End::Finished => None,
            End::Failed(reason) => Some(ProbeFault::Other(reason)),
            End::Hung(stuck) => {
                let at = Instant::now();
                self.hangs.entry(target).or_insert(Hang { at, stuck });
                Some(ProbeFault::Hung)
            }
        };
        (reports, fault)
    }

    fn finish_gpu(
        &mut self,
        address: PciAddress,
        started: Started,
        deadline: Instant,
    ) -> GpuObservation {
        let (reports, fault) = self.finish(Target::Gpu(address), started, deadline);
        let mut gpu = GpuObservation {
            address,
            information: self.known.information.remove(&address).unwrap_or_default(),
            fault,
            ..GpuObservation::default()
        };
        let mut replaced = false;
        for report in reports {
            match report {
                Report::Information(information) => gpu.information = information,
                Report::Attached { minor, uuid } => {
                    replaced = gpu.information.uuid != uuid;
                    gpu.information.minor = Some(minor);
                    gpu.information.uuid = uuid;
                }
                Report::Holder(holder) => gpu.holder = holder,
                Report::Test(test) => gpu.test = Some(test),
                Report::Fault(fault) => gpu.fault = Some(fault),
                Report::Modes { .. }
                | Report::NvmlFault(_)
                | Report::ClocksLocked(_)
                | Report::Done => {}
            }
        }
        if gpu.information.uuid.is_some() && !gpu.information.excluded && !replaced {
            self.known
                .information
                .insert(address, gpu.information.clone());
        }
        gpu
    }

    fn add_modes(&self, seen: &mut Observation) {
        for report in self.known.nvml.iter().flat_map(|(_, reports)| reports) {
            match report {
                Report::Modes { uuid, modes } => {
                    let same = seen.gpus.iter_mut().filter(|gpu| gpu.id() == *uuid);
                    same.for_each(|gpu| gpu.modes = Some(modes.clone()));
                }
                Report::NvmlFault(fault) => seen.nvml_fault = Some(fault.clone()),
                _ => {}
            }
        }
    }

    /// Comes after the GPUs' answers, so that a holder that the driver has just named is in the list.
    fn add_processes(&self, seen: &mut Observation) {
        if seen.driver == Driver::Absent {
            return;
        }
        let mut scan = self.host.scan();
        // Anyone may read the name and cgroup of a process whose files are hidden.
        for gpu in &seen.gpus {
            if let HolderQuery::Held { pid } = gpu.holder
                && scan.hidden.contains(&pid)
                && let Err(index) = scan
                    .processes
                    .binary_search_by_key(&pid, |process| process.pid)
                && let Some(process) = self
                    .host
                    .describe(pid, gpu.information.minor.into_iter().collect())
            {
                scan.processes.insert(index, process);
            }
        }
        seen.processes = scan.processes;
        seen.processes_hidden = !scan.hidden.is_empty();
    }
}

fn read_driver(host: &Host) -> Driver {
    const FILE: &str = "/proc/driver/nvidia/version";
    match host.read(FILE) {
        Ok(file) if file.is_empty() => Driver::Unreadable(format!(
            "{FILE} is empty; tar copies /proc that way, and `cp -r` does not"
        )),
        Ok(file) => Version::of_module(&file).map_or_else(
            || Driver::Unreadable(format!("{FILE} names no release")),
            Driver::Loaded,
        ),
        Err(error)
            if error.kind() != io::ErrorKind::NotFound
                || !host.list("proc/driver/nvidia").is_empty() =>
        {
            Driver::Unreadable(format!("reading {FILE}: {error}"))
        }
        Err(_) if host.exists("dev/dxg") => Driver::Wsl,
        Err(_) => Driver::Absent,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_that_is_still_stuck_gets_no_second_even_on_request() {
        let stuck = std::process::Command::new("cat")
            .stdin(std::process::Stdio::piped())
            .spawn()
            .ok();
        let mut prober = Prober::new(Host::live("/"));
        prober.hangs.insert(
            Target::Nvml,
            Hang {
                at: Instant::now(),
                stuck,
            },
        );
        let job = Job::Nvml(nvml::Job {
            library: "absent".into(),
            root: "/".into(),
        });
        let started = prober.start(Target::Nvml, &job, Retry::Now);
        assert!(matches!(started, Err(End::Hung(None))));

        let hang = prober.hangs.remove(&Target::Nvml).unwrap();
        hang.stuck.unwrap().wait().unwrap();
    }
}
