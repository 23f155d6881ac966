//! Nsight Systems.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;
use std::{fs, io};

use anyhow::Result;
use gpuprof_crds::options::NsysOptions;
use gpuprof_diagnosis::{Code, Finding};
use gpuprof_injection::lock::Lock;
use gpuprof_nsight::crash::Launch;
use gpuprof_nsight::{Error, Nsys, Release, Secrets, Summary};
use gpuprof_session::runner::Counts;
use gpuprof_session::wire::{Outcome, SHELL};
use gpuprof_timeline::Error::NoKernels;

use super::interface::{Checked, Contents, Setting, Tool};
use crate::process::ProfilerProcess;
use crate::program::Target;

const STOP_RETRY: Duration = Duration::from_millis(200);

pub(super) struct NsysTool {
    pub options: NsysOptions,
    pub setting: Setting,
}

impl NsysTool {
    /// Exists once a capture of the load has lasted its duration, and so ends the program.
    fn duration_mark(&self) -> PathBuf {
        self.setting.tmp.join("duration-is-over")
    }

    fn has_ended_the_program(&self, outcome: &Outcome) -> bool {
        if self.setting.capture.starts_with_load() {
            return self.duration_mark().exists();
        }
        // A kill for lack of memory gives the same exit code.
        outcome.exit_code == Some(Nsys::ENDED_THE_PROGRAM)
            && !outcome.out_of_memory
            && self.options.stops_program(&self.setting.capture)
    }
}

impl Tool for NsysTool {
    fn stage(&self) -> Result<()> {
        Ok(Nsys::find(None)?.copy_to(&self.setting.location)?)
    }

    fn installed(&self) -> Result<Release> {
        let nsys = Nsys::find(None)?;
        nsys.require_importer()?;
        Ok(nsys.release()?)
    }

    fn check(&mut self, target: Target, _gpus: usize) -> Result<Checked, Finding> {
        if !Path::new(SHELL).exists() {
            let summary = "Nsight Systems cannot start without /bin/sh, and a volume hides it.";
            return Err(Finding::new(Code::TOOL_NOT_FOUND, summary).with_fix(
                "Mount no volume over /bin, or profile with ncu, which needs no shell.",
            ));
        }
        let setting = &self.setting;
        let check = || {
            let nsys = Nsys::find(Some(&setting.location))?;
            let command = nsys.profile(
                &self.options,
                &setting.capture,
                &setting.report,
                &setting.tmp,
                target.words,
            )?;
            nsys.rehearse(&self.options, &setting.capture, &setting.tmp)?;
            Ok(Checked {
                release: nsys.release()?,
                command,
                counts: Counts::default(),
                // nsys has no lock of its own, so the load's process waits at ncu's in its place.
                lock: (setting.capture.starts_with_load())
                    .then(|| setting.take_lock(None))
                    .flatten(),
                companion: None,
            })
        };
        check().map_err(|error: Error| error.cause(setting.title))
    }

    fn start(&self, command: Command) -> io::Result<Launch> {
        Launch::once(command)
    }

    /// `nsys start` takes no delay and no duration, so they are kept here.
    fn capture_load(&self, start_load: &dyn Fn() -> Result<()>) -> Result<()> {
        let (options, setting) = (&self.options, &self.setting);
        let nsys = Nsys::find(Some(&setting.location))?;
        let standby = nsys.standby(&setting.tmp)?;
        let record = || -> Result<()> {
            // Where there can be no lock, the runner has none either.
            Lock::new(&setting.tmp).iter().try_for_each(Lock::wait)?;
            Ok(standby.start(options, &setting.capture, &setting.report)?)
        };
        if options.delay() == 0 {
            record()?;
            start_load()?;
        } else {
            start_load()?;
            sleep(Duration::from_secs(options.delay().into()));
            record()?;
        }
        if let Some(seconds) = options.duration_seconds {
            sleep(Duration::from_secs(seconds.into()));
            standby.stop()?;
            fs::write(self.duration_mark(), "")?;
            standby.end_program()?;
        }
        Ok(())
    }

    /// `nsys stop` writes the report and leaves the program running, so nsys is killed after it.
    fn stop(&self, process: &ProfilerProcess) {
        let setting = self.setting.clone();
        process.kill_after(move || {
            let Ok(nsys) = Nsys::find(Some(&setting.location)) else {
                return;
            };
            // The command waits only 3 s for a busy nsys.
            while stderr_of(nsys.stop(&setting.report, &setting.tmp))
                .is_ok_and(|text| text.contains("timed out"))
            {
                sleep(STOP_RETRY);
            }
        });
    }

    fn read(&self, outcome: &Outcome, secrets: &Secrets) -> Result<Contents> {
        let setting = &self.setting;
        let nsys = Nsys::find(Some(&setting.location))?;
        nsys.salvage(&setting.report, &setting.tmp)?;
        if !setting.report.exists() {
            return Ok(Contents::Nothing);
        }
        nsys.redact(&setting.report, std::env::vars_os(), secrets)?;
        let trace = match nsys.read(&setting.report, &setting.tmp) {
            Err(Error::Timeline(NoKernels(_))) => return Ok(Contents::NoKernels),
            Err(error) => return Ok(Contents::Unreadable(error)),
            Ok(read) => read,
        };
        let mut summary = Summary::of_trace(&trace);
        if let Ok(release) = nsys.release() {
            summary.environment.tool = Some(format!("nsys {release}"));
        }
        summary.truncated = Some(self.has_ended_the_program(outcome));
        Ok(Contents::Kernels {
            summary: summary.into(),
            missing: Vec::new(),
        })
    }
}

fn stderr_of(mut command: Command) -> io::Result<String> {
    let mut child = command
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let text = child.stderr.take().map(io::read_to_string).transpose();
    // The thread that reaps the profiler may take its status first. Either way it has ended.
    child.wait().ok();
    Ok(text?.unwrap_or_default())
}
