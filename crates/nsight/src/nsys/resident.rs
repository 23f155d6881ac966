//! An nsys that stays beside a program for its whole life, and records a window whenever it is told to.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuprof_crds::options::{Capture, CudaGraphs, NsysOptions};

use super::command::{Verb, output_flags};
use crate::invoke::run;
use crate::{Error, Nsys};

/// Its commands. They find the session only from the same PID namespace.
#[derive(Clone, Debug)]
pub struct Resident {
    pub nsys: Nsys,
    pub tmp: PathBuf,
    /// No other session may have it, even in another pod on the host's network.
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResidentState {
    /// Told to start now, nsys would make an empty session, and succeed.
    Gone,
    OnStandby,
    Recording,
    /// Between those, as when it writes a report.
    Busy,
}

impl Resident {
    /// What `stop` prints once it has collected all, and only has the report left to write.
    pub const COLLECTED: &str = "Generating '";

    /// Any other API needs nsys's library preloaded, and then no process could start once nsys has died.
    pub fn options(graphs: CudaGraphs) -> NsysOptions {
        NsysOptions {
            trace: vec!["cuda".into(), "nvtx".into()],
            cuda_graphs: Some(graphs),
            ..NsysOptions::default()
        }
    }

    pub fn launch(&self, options: &NsysOptions, program: &[OsString]) -> Result<Command, Error> {
        let flags = (self.nsys).flags(Verb::Launch, options, &Capture::default())?;
        let mut launch = self.nsys.command("launch", &self.tmp);
        let session = format!("--session-new={}", self.name);
        launch.args(flags).arg(session).args(program);
        Ok(launch)
    }

    pub fn start(&self, options: &NsysOptions, report: &Path) -> Result<Command, Error> {
        let mut start = self.command("start");
        start.args(self.nsys.flags(Verb::Start, options, &Capture::default())?);
        start.args(output_flags(report));
        Ok(start)
    }

    pub fn stop(&self) -> Command {
        self.command("stop")
    }

    pub fn state(&self) -> Result<ResidentState, Error> {
        match run(self.nsys.command("sessions", &self.tmp).arg("list"))? {
            (true, list) => Ok(state_in(&list, &self.name)),
            (false, output) => Err(Error::broken(self.nsys.path(), &output)),
        }
    }

    /// A command about its session.
    pub(super) fn command(&self, verb: &str) -> Command {
        let mut command = self.nsys.command(verb, &self.tmp);
        command.arg(format!("--session={}", self.name));
        command
    }
}

/// The rows of `nsys sessions list`: each session's ID, time, state, launches and name.
pub(super) fn sessions(list: &str) -> impl Iterator<Item = [&str; 5]> {
    let rows = list.lines().map(|it| Vec::from_iter(it.split_whitespace()));
    rows.filter_map(|cells| cells.try_into().ok())
}

fn state_in(list: &str, session: &str) -> ResidentState {
    let state =
        sessions(list).find_map(|[_, _, state, _, name]| (name == session).then_some(state));
    match state {
        None => ResidentState::Gone,
        Some("Launched") => ResidentState::OnStandby,
        Some("Collection") => ResidentState::Recording,
        Some(_) => ResidentState::Busy,
    }
}
