//! The real runner and ncu on a real kernel, driven through the gate as an agent drives them.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use gpuprof_crds::options::{Capture, CaptureThen, NcuOptions};
use gpuprof_session::plan::Plan;
use gpuprof_session::profiler::Profiler;
use gpuprof_session::wire::{
    FileKind, Outcome, Report, Request, SOCKET, Stage, Status, decode, encode,
};
use tempfile::TempDir;

use crate::assumption::Assumption::*;
use crate::bench::{self, Bench, LONG, RELEASE_LIMIT, Started, judge, poll, tail};
use crate::workload;

const LAUNCHED: &str = "launched.pid";

struct Session {
    gate: BufReader<UnixStream>,
    runner: Started,
    folder: TempDir,
}

#[derive(Debug)]
struct Ending {
    outcome: Outcome,
    report: Report,
    log: String,
}

impl Session {
    /// The program makes `launches` and never exits, like a server.
    fn open(bench: &Bench, launches: u32) -> Result<Self> {
        let mut session = Self::ready(bench, Plan::default(), launches, &[])?;
        session.let_profile()?;
        Ok(session)
    }

    /// `launcher` goes before the program.
    fn ready(bench: &Bench, plan: Plan, launches: u32, launcher: &[String]) -> Result<Self> {
        bench.require_free()?;
        let folder = tempfile::tempdir()?;
        let plan = Plan {
            tool_path: Some(bench.ncu()?.path().into()),
            ..plan
        };
        let mut command = Command::new(bench::packed("gpuprof-runner")?);
        command.arg("--dir").arg(folder.path());
        command.args(["run", "--plan", &serde_json::to_string(&plan)?, "--"]);
        command.args(launcher);
        let steps = [
            &format!("fp32={launches}"),
            &format!("mark={LAUNCHED}"),
            "await=never",
        ];
        let mut runner = bench.start("runner", command.args(workload::program(&steps)?))?;
        let connect = || UnixStream::connect(folder.path().join(SOCKET)).ok();
        let gate = poll(LONG, || {
            connect()
                .map(Some)
                .or_else(|| runner.status().map(|_| None))
        });
        let gate = gate
            .flatten()
            .with_context(|| format!("the runner did not start: {}", tail(&runner.log)))?;

        let mut session = Self {
            gate: BufReader::new(gate),
            runner,
            folder,
        };
        session.send(&Request::Prepare {
            prefix: Vec::new(),
            image: None,
            gpus: Vec::new(),
            secrets: Default::default(),
        })?;
        session.until(|stage| matches!(stage, Stage::Ready { .. }).then_some(()))?;
        Ok(session)
    }

    fn let_profile(&mut self) -> Result<()> {
        self.send(&Request::Open {
            seconds: LONG.as_secs(),
        })
    }

    /// Whether a launch waits at the lock, once the runner has it after this turn. None if the profiler ends first.
    fn locked(&mut self, after: u32) -> Result<Option<bool>> {
        self.until(|stage| match stage {
            Stage::Parked { turn, wanted, .. } if turn == after && (wanted || turn > 0) => {
                Some(Some(wanted))
            }
            Stage::Ended { .. } | Stage::Ready { .. } => Some(None),
            _ => None,
        })
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        Ok(self.gate.get_mut().write_all(&encode(request)?)?)
    }

    fn until<T>(&mut self, wanted: impl Fn(Stage) -> Option<T>) -> Result<T> {
        loop {
            let mut line = Vec::new();
            self.gate.read_until(b'\n', &mut line)?;
            ensure!(
                !line.is_empty(),
                "the runner ended: {}",
                tail(&self.runner.log)
            );
            match decode::<Status>(&line)?.stage {
                Stage::Refused { cause } => {
                    bail!("the runner refused: {} {}", cause.summary, cause.evidence)
                }
                stage => {
                    if let Some(found) = wanted(stage) {
                        return Ok(found);
                    }
                }
            }
        }
    }

    fn finish(mut self) -> Result<Ending> {
        self.until(|stage| matches!(stage, Stage::Ended { .. }).then_some(()))?;
        self.send(&Request::Pack)?;
        let (outcome, report) = self.until(|stage| match stage {
            Stage::Packed {
                outcome, report, ..
            } => Some((outcome, report)),
            _ => None,
        })?;
        for name in FileKind::ALL.map(FileKind::file_name) {
            if self.file(name).exists() {
                fs::copy(self.file(name), name)?;
            }
        }
        let log = tail(&self.file(FileKind::Log.file_name()));
        self.send(&Request::Dismiss)?;
        Ok(Ending {
            outcome,
            report,
            log,
        })
    }
}

impl Ending {
    fn has(&self, launches: u32) -> bool {
        self.report
            == Report::Readable {
                launches: launches.into(),
            }
    }

    fn evidence(&self) -> String {
        format!("{:?}, {:?}\n{}", self.report, self.outcome, self.log)
    }
}

pub fn to_the_limit(bench: &Bench) -> Result<()> {
    let limit = NcuOptions::default().launch_limit();
    let ending = Session::open(bench, limit + 5)?.finish()?;
    let complete = ending.has(limit) && ending.outcome.stopped.is_none();
    judge(RunnerProfiles, complete, ending.evidence())
}

/// A launcher gives the program a temporary directory of its own, and so another lock.
pub fn one_pass(bench: &Bench) -> Result<()> {
    let plan = Plan {
        profiler: Profiler::Ncu(NcuOptions {
            metrics: vec!["gpu__time_duration.sum".into()],
            launch_count: Some(2),
            ..NcuOptions::default()
        }),
        capture: Capture {
            then: Some(CaptureThen::Continue),
            ..Capture::default()
        },
        ..Plan::default()
    };
    let tmp = tempfile::tempdir()?;
    let launcher = ["env".into(), format!("TMPDIR={}", tmp.path().display())];
    let mut session = Session::ready(bench, plan, 3, &launcher)?;
    let seconds = LONG.as_secs();
    session.send(&Request::Begin { seconds })?;
    ensure!(
        session.locked(0)?.is_some(),
        "no launch came to the lock: {}",
        tail(&session.runner.log)
    );
    session.let_profile()?;
    session.runner.reaches(LAUNCHED)?;
    let freed = bench.time_to_free("the program lives on", RELEASE_LIMIT)?;
    let is_locked = freed.is_some() && session.locked(1)? == Some(false);
    session.send(&Request::Stop)?;
    let ending = session.finish()?;
    let evidence = format!(
        "free after {freed:.2?}, locked: {is_locked}; {}",
        ending.evidence()
    );
    judge(LockReturnsCounters, is_locked && ending.has(2), evidence)
}

pub fn stopped_early(bench: &Bench) -> Result<()> {
    let mut session = Session::open(bench, 2)?;
    session.runner.reaches(LAUNCHED)?;
    session.send(&Request::Stop)?;
    let ending = session.finish()?;
    let readable = matches!(ending.report, Report::Readable { .. });
    judge(StopKeepsReport, readable, ending.evidence())
}
