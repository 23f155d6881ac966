//! The three ways to run the command: with the pause late, with the pause first, and with none.

use std::time::Duration;

use anyhow::Result;
use gpuprof_injection::stranded;
use gpuprof_pause::host::own_run;
use gpuprof_probe::since_boot;
use gpuprof_session::pace::Pace;
use rustix::process::{getpid, set_child_subreaper};

use super::capture::Capture;
use super::command::UserCommand;
use super::end::{End, FAILED};
use super::flags::NcuFlags;
use super::hold::Hold;
use super::late::Late;
use super::say::{report, say};
use super::supervise::Supervisor;

/// Returns the exit code, or none if the command must run with the pause first.
pub fn pausing_late(hold: &mut Hold, command: &UserCommand, idle: Duration) -> Result<Option<u8>> {
    let flags = command.ncu_flags();
    let mut late = match Late::begin(flags) {
        Ok(late) => late,
        Err(error) => {
            say(&format!("the pause comes first: {error}"));
            return Ok(None);
        }
    };
    let run = own_run()?;
    hold.backend.catch_signals()?;
    adopt_orphans()?;
    let profiles = flags.is_none_or(|it| it.has_program);
    if profiles {
        say("loading: monitoring runs until ncu comes to a launch to profile");
    }
    let running = match command.spawn_tied(&run, Some(&late)) {
        Ok(running) => running,
        Err(code) => return Ok(Some(code)),
    };
    hold.park(&run);
    let pace = Pace::new(idle, flags.and_then(NcuFlags::launch_count));
    let end = Supervisor {
        capture: Capture::behind_the_lock(pace, hold.limits.max_hold),
        late: Some(&mut late),
        run: &run,
        running,
        hold,
    }
    .wait();
    // The lock stays as it is until the command's processes are gone.
    let end = finish(hold, &run, end)?;
    if !end.never_profiled() {
        return Ok(Some(end.code));
    }
    if late.met_busy_counters() {
        let why = "ncu met busy counters before it came to its lock";
        if late.rewind_input() {
            say(&format!(
                "{why}, so the command runs once more, with the pause first"
            ));
            return Ok(None);
        }
        say(&format!(
            "{why}, and its input cannot be read twice. Run it again with --pause-first"
        ));
    } else if end.code == 0 && profiles {
        say("0 launches matched, so nothing was paused");
    }
    Ok(Some(end.code))
}

/// Returns the exit code, or none if nothing needs a pause. Then the command has not run.
pub fn pausing_first(hold: &mut Hold, command: &UserCommand) -> Result<Option<u8>> {
    let run = own_run()?;
    let end = match hold.pause(&run) {
        Ok(_) if hold.driver.machine.record().is_none() => return Ok(None),
        Ok(limit) => (|| {
            let capture = Capture::paused_first(since_boot() + limit);
            adopt_orphans()?;
            hold.note_clocks()?;
            match command.spawn(&run) {
                Ok(running) => Supervisor {
                    running,
                    late: None,
                    run: &run,
                    capture,
                    hold,
                }
                .wait(),
                Err(code) => Ok(End::not_run(code)),
            }
        })(),
        Err(code) => Ok(End::not_run(code)),
    };
    Ok(Some(finish(hold, &run, end)?.code))
}

/// It is still watched, since ncu can crash or lose its program, and a profiler can wait for a daemon.
pub fn unpaused(hold: &mut Hold, command: &UserCommand) -> Result<u8> {
    let run = own_run()?;
    hold.backend.catch_signals()?;
    let mut running = match command.spawn_tied(&run, None) {
        Ok(running) => running,
        Err(code) => return Ok(code),
    };
    let mut watch = stranded::Watch::default();
    while !watch.has_found_one() {
        if let Some(code) = running.poll()? {
            return Ok(code);
        }
        running.wait(&hold.backend.signals, Duration::from_secs(1));
    }
    report(&gpuprof_diagnosis::injection::stranded());
    (hold.runtime).block_on(hold.backend.host.end_processes(&run, true));
    Ok(FAILED)
}

/// The command's orphans become our children, and so can still be found and killed.
fn adopt_orphans() -> Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// Ends the run's processes and restores, also after an error of ours.
fn finish(hold: &mut Hold, run: &str, end: Result<End>) -> Result<End> {
    let end = end.unwrap_or_else(|error| {
        say(&format!("{error:#}"));
        End::OUR_FAULT
    });
    hold.driver.machine.leave(run, end.by_itself);
    Ok(end.after_restore(hold.release()?))
}
