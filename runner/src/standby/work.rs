//! Does an armed pod's slow work with nsys, one piece at a time.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, sleep};
use std::time::{Duration, UNIX_EPOCH};

use gpuprof_crds::options::{Capture, NsysOptions};
use gpuprof_diagnosis::{Finding, is_warning};
use gpuprof_nsight::{Error, Release, Resident, ResidentState, Secrets};
use gpuprof_session::plan::Plan;
use gpuprof_session::profiler::Profiler;
use gpuprof_session::standby::{Done, Work, off_standby, short_of_memory};
use gpuprof_session::wire::{FileKind, Outcome, Report, Window};
use procfs::process::Process;

use super::family;
use super::folder::Folder;
use super::launch::Verdict;
use super::refusals::{self, UVM_TOOLS, failed};
use crate::{gpu, log, memory, pack, secrets, tool};

const TITLE: &str = "Nsight Systems";
const COMMAND_LOG: &str = "command.log";
const POLL: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(200);
/// What the container's memory limit must leave while a report is written.
const ROOM_TO_GO_ON: u64 = 96 << 20;

pub struct Worker {
    folder: Folder,
    options: NsysOptions,
    /// With its daemon.
    resident: Result<(Resident, Process), Finding>,
    /// Known once nsys has passed its rehearsal.
    release: Option<Release>,
    /// Made ahead, so that the members start together.
    start: Option<Command>,
    /// The `stop` command, which goes on to write the report.
    writer: Option<Child>,
    /// What nsys has printed for this capture.
    log: String,
    /// From the program's start and each capture, since a Secret's file can be replaced meanwhile.
    secrets: Secrets,
}

impl Worker {
    /// Returns where to send work. `done` gets each outcome.
    pub fn start(
        folder: Folder,
        verdict: Verdict,
        done: impl Fn(u64, Result<Done, Finding>) + Send + 'static,
    ) -> Sender<(u64, Work)> {
        let resident = verdict.and_then(|launched| {
            let resident = folder.resident(launched.session).map_err(cause)?;
            let daemon = Process::new(launched.daemon).map_err(|_| no_daemon())?;
            Ok((resident, daemon))
        });
        let mut worker = Self {
            options: folder.options(),
            folder,
            resident,
            release: None,
            start: None,
            writer: None,
            log: String::new(),
            secrets: Secrets::default(),
        };
        secrets::gather(&mut worker.secrets, &worker.folder.volume);
        let (sender, queue) = channel();
        thread::spawn(move || {
            for (number, work) in queue {
                match work {
                    Work::Check {
                        window,
                        gpus,
                        secrets,
                    } => {
                        secrets::add_variables(&mut worker.secrets, &secrets);
                        done(number, worker.check(&window, &gpus));
                    }
                    Work::Start => done(number, worker.record()),
                    Work::Stop => done(number, worker.stop().map(|()| Done::Stopped)),
                    Work::Pack { outcome, image } => done(number, worker.pack(&outcome, image)),
                    Work::Clear => worker.clear(),
                }
            }
        });
        sender
    }

    /// While a dead daemon waits to be reaped, nsys takes it for alive, and its commands fail or hang.
    fn resident(&self) -> Result<Resident, Finding> {
        let (resident, daemon) = self.resident.as_ref().map_err(Finding::clone)?;
        (daemon.is_alive().then(|| resident.clone())).ok_or_else(no_daemon)
    }

    fn check(&mut self, window: &Window, gpus: &[String]) -> Result<Done, Finding> {
        let (resident, files) = (self.resident()?, self.folder.capture());
        refusals::before_rehearsal(resident.state().map_err(cause)?, memory::room())?;
        files.make_tmp().map_err(failed)?;
        let release = match self.release {
            Some(release) => release,
            None => {
                let nsys = &resident.nsys;
                let rehearsed = nsys.rehearse(&self.options, &Capture::default(), &files.tmp());
                rehearsed.and_then(|()| nsys.release()).map_err(cause)?
            }
        };
        self.release = Some(release);
        let uvm_tools = File::options().read(true).write(true).open(UVM_TOOLS);
        refusals::for_uvm_tools(release, uvm_tools.err())?;
        if window.gpu_metrics {
            refusals::for_gpu_metrics(gpu::gpu_devices(Path::new("/dev")).len(), gpus)?;
        }
        let options = NsysOptions {
            gpu_metrics: Some(window.gpu_metrics),
            ..self.options.clone()
        };
        let start = resident.start(&options, &files.file(FileKind::Timeline));
        self.start = Some(start.map_err(cause)?);
        Ok(Done::Checked {
            tool: release.to_string(),
        })
    }

    fn record(&mut self) -> Result<Done, Finding> {
        let mut start = self
            .start
            .take()
            .ok_or_else(|| failed("nothing was checked"))?;
        self.tell(&mut start, |_| false)?;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(Done::Started {
            unix_ms: now.as_millis().try_into().unwrap_or_default(),
        })
    }

    fn stop(&mut self) -> Result<(), Finding> {
        let resident = self.resident()?;
        let told = self.tell(&mut resident.stop(), |output| {
            output.contains(Resident::COLLECTED)
        });
        self.writer = told.map_err(|cause| match self.resident().map(|it| it.state()) {
            Ok(Ok(ResidentState::Gone)) => off_standby(cause.evidence),
            _ => cause,
        })?;
        Ok(())
    }

    /// Runs one of nsys's commands. If its output is `enough` before it ends, returns its process.
    fn tell(
        &mut self,
        command: &mut Command,
        enough: fn(&str) -> bool,
    ) -> Result<Option<Child>, Finding> {
        loop {
            // Not a pipe, which a daemon that the command leaves behind would keep open.
            let file = File::create(self.folder.file(COMMAND_LOG)).map_err(failed)?;
            command
                .stdout(file.try_clone().map_err(failed)?)
                .stderr(file);
            let mut child = command.spawn().map_err(failed)?;
            let (status, output) = loop {
                let status = child.try_wait().map_err(failed)?;
                let output = self.command_output();
                match status {
                    Some(status) => break (status, output),
                    None if enough(&output) => return Ok(Some(child)),
                    None => sleep(POLL),
                }
            };
            if status.success() {
                self.log.push_str(&output);
                return Ok(None);
            }
            self.resident()?;
            // A command waits only 3 s for a busy nsys. One that stays busy is killed, which ends this.
            if !output.contains("timed out") {
                self.log.push_str(&output);
                return Err(explain(&format!("{output}{status}")));
            }
            sleep(RETRY);
        }
    }

    /// What the latest command has printed so far.
    fn command_output(&self) -> String {
        let output = fs::read(self.folder.file(COMMAND_LOG)).unwrap_or_default();
        String::from_utf8_lossy(&output).into_owned()
    }

    fn await_report(&mut self) {
        if let Some(mut writer) = self.writer.take() {
            writer.wait().ok();
            self.log.push_str(&self.command_output());
        }
    }

    fn pack(&mut self, outcome: &Outcome, image: Option<String>) -> Result<Done, Finding> {
        let plan = Plan {
            profiler: Profiler::Nsys(self.options.clone()),
            tool_path: Some(self.folder.tool()),
            ..Plan::default()
        };
        let files = self.folder.capture();
        let tool = tool::of(&plan, &files).map_err(failed)?;
        secrets::gather(&mut self.secrets, &self.folder.volume);
        let (report, files) = sparing_memory(|| {
            self.await_report();
            pack::pack(
                &*tool,
                &plan,
                &files,
                outcome,
                image,
                self.log.as_bytes(),
                &self.secrets,
            )
        })?;
        if report == Report::Empty && files.iter().all(|file| file.kind == FileKind::Log) {
            return Err(explain(&format!("nsys wrote no report: {}", self.log)));
        }
        Ok(Done::Packed(report, files))
    }

    fn clear(&mut self) {
        let finish = || {
            self.await_report();
            let state = self.resident().ok().and_then(|it| it.state().ok());
            if state == Some(ResidentState::Recording) {
                if self.stop().is_err() {
                    family::kill_profiler();
                }
                self.await_report();
            }
        };
        sparing_memory(finish).ok();
        self.folder.clear_capture();
        (self.start, self.log) = (None, String::new());
    }
}

/// Gives up `work` if it would bring the container to its memory limit, where the kernel kills the program too.
fn sparing_memory<T>(work: impl FnOnce() -> T) -> Result<T, Finding> {
    let (working, ended) = channel::<()>();
    let guard = thread::spawn(move || {
        let mut least = None;
        while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
            if let Some(room) = memory::room().filter(|room| *room < ROOM_TO_GO_ON) {
                family::kill_readers();
                least = Some(room);
            }
        }
        least
    });
    let result = work();
    drop(working);
    match guard.join() {
        Ok(Some(room)) => Err(short_of_memory(room)),
        _ => Ok(result),
    }
}

fn no_daemon() -> Finding {
    off_standby("nsys's daemon has ended")
}

fn cause(error: Error) -> Finding {
    error.cause(TITLE)
}

/// The cause that nsys's output names, if it is a known one.
fn explain(output: &str) -> Finding {
    let mut causes = log::causes(output.as_bytes()).into_iter();
    let known = causes.find(|it| !is_warning(&it.code));
    known.unwrap_or_else(|| failed(output))
}
