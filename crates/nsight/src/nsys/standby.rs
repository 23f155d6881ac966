//! A recording that begins later than its program: `nsys launch`, then `start` and `stop`.
//!
//! `nsys profile --start-later` would do too, but it needs the counters for GPU metrics from the outset.

use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use gpuprof_crds::options::{Capture, NsysOptions};

use super::command::{SESSION_PREFIX, Verb, output_flags};
use super::resident::{Resident, sessions};
use crate::error::excerpt;
use crate::invoke::run;
use crate::{Error, Nsys};

const POLL: Duration = Duration::from_millis(200);
/// Each process turns its tracing on a moment after `start` has returned, and tells nobody. That took up
/// to 20 ms on the simulated driver.
const SETTLING: Duration = Duration::from_secs(1);

/// The session of a program that [`Nsys::profile`] has launched for a capture that starts with the load.
pub struct Standby(Resident);

impl Nsys {
    /// Waits for the program that another process launches with this `tmp`. Told to start a session that
    /// does not exist yet, nsys would make an empty one.
    pub fn standby(&self, tmp: &Path) -> Result<Standby, Error> {
        loop {
            let (_, list) = run(self.command("sessions", tmp).arg("list"))?;
            if let Some(name) = launched(&list) {
                let (nsys, tmp, name) = (self.clone(), tmp.into(), name.into());
                return Ok(Standby(Resident { nsys, tmp, name }));
            }
            sleep(POLL);
        }
    }
}

fn launched(list: &str) -> Option<&str> {
    sessions(list).find_map(|row| match row {
        [_, _, "Launched", "1", name] if name.starts_with(SESSION_PREFIX) => Some(name),
        _ => None,
    })
}

impl Standby {
    /// Returns once launches are recorded.
    pub fn start(
        &self,
        options: &NsysOptions,
        capture: &Capture,
        report: &Path,
    ) -> Result<(), Error> {
        let mut start = self.0.command("start");
        start.args(self.0.nsys.flags(Verb::Start, options, capture)?);
        self.tell(start.args(output_flags(report)))?;
        sleep(SETTLING);
        Ok(())
    }

    /// Writes the report. The program runs on.
    pub fn stop(&self) -> Result<(), Error> {
        self.tell(&mut self.0.stop())
    }

    /// Kills the program. nsys then exits with 0.
    pub fn end_program(&self) -> Result<(), Error> {
        self.tell(self.0.command("shutdown").arg("--kill=sigkill"))
    }

    fn tell(&self, command: &mut Command) -> Result<(), Error> {
        loop {
            match run(command)? {
                (true, _) => return Ok(()),
                // A command waits only 3 s for a busy nsys.
                (false, output) if output.contains("timed out") => sleep(POLL),
                (false, output) => {
                    return Err(Error::Refused {
                        tool: "nsys".into(),
                        output: excerpt(&output),
                    });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_session_of_ours_whose_program_runs_is_started() {
        let others = "  ID  TIME  STATE LAUNCH NAME\n\
            1061 00:01 Started 0 gpuprof-1\n\
            1062 00:01 Launched 1 mine\n";
        assert_eq!(launched(others), None);
        let all = format!("{others} 1063 00:01 Launched 1 gpuprof-2\n");
        assert_eq!(launched(&all), Some("gpuprof-2"));
    }
}
