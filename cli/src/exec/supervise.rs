//! Carries out a [`Capture`]'s effects while the command runs.

use std::time::Duration;

use anyhow::Result;
use gpuprof_diagnosis::Finding;
use gpuprof_injection::stranded;
use gpuprof_probe::since_boot;
use signal_hook::consts::SIGTERM;

use super::capture::{Capture, Effect, Observed, timed_out};
use super::end::End;
use super::hold::Hold;
use super::late::Late;
use super::running::Running;
use super::say::{report, say};

/// How often the lock and ncu's output are looked at.
const POLL: Duration = Duration::from_millis(20);

pub struct Supervisor<'a> {
    pub hold: &'a mut Hold,
    pub run: &'a str,
    pub running: Running,
    pub capture: Capture,
    pub late: Option<&'a mut Late>,
}

impl Supervisor<'_> {
    pub fn wait(mut self) -> Result<End> {
        let (mut stopped_for, mut watch) = (None, stranded::Watch::default());
        let code = loop {
            if let Some(code) = self.running.poll()? {
                break Some(code);
            }
            self.late.iter_mut().for_each(|late| late.relay());
            let cause = match self.next_effect()? {
                Some(Effect::Kill) => break None,
                Some(effect) => self.carry_out(effect)?,
                None => (stopped_for.is_none() && watch.has_found_one())
                    .then(gpuprof_diagnosis::injection::stranded),
            };
            if let Some(cause) = cause {
                report(&cause);
                stopped_for = Some(cause.code);
                self.capture.ending(since_boot());
                self.running.signal(SIGTERM);
            }
            let wait = self.hold.step().map_or(POLL, |wait| wait.min(POLL));
            self.running.wait(&self.hold.backend.signals, wait);
        };
        self.late.iter_mut().for_each(|late| late.relay_the_rest());
        let (signalled, had_counters) = (self.running.signalled, self.capture.has_opened());
        Ok(End::new(
            code,
            stopped_for.as_ref(),
            signalled,
            had_counters,
        ))
    }

    fn next_effect(&mut self) -> Result<Option<Effect>> {
        let machine = &self.hold.driver.machine;
        let mut observed = Observed {
            answer: machine.answers().get(self.run),
            is_paused: machine.record().is_some(),
            ..Observed::default()
        };
        match &mut self.late {
            Some(late) if self.capture.is_parked() => {
                observed.is_wanted = late.locks.is_wanted()?
            }
            Some(late) => observed.seen = late.progress()?,
            None => {}
        }
        Ok(self.capture.step(&observed, since_boot()))
    }

    /// Returns why the command must stop, if it must.
    fn carry_out(&mut self, effect: Effect) -> Result<Option<Finding>> {
        match effect {
            Effect::Claim(limit) => {
                say("waiting for the counters: ncu has come to a launch to profile");
                self.hold.claim(self.run, limit);
            }
            Effect::Open => {
                self.hold.note_clocks()?;
                say("capturing");
                self.late
                    .iter_mut()
                    .try_for_each(|late| late.locks.open())?;
            }
            Effect::Park if self.capture.is_complete() => {
                self.park("the launch count is reached")?;
            }
            Effect::Park => drop(self.park("there is nothing to profile for now")?),
            Effect::TimeIsUp if self.park("--max-pause is used up")? => {}
            Effect::TimeIsUp => {
                let leftovers = self.running.watch.leftovers();
                if !leftovers.are_alone() || leftovers.use_cuda() {
                    return Ok(Some(timed_out()));
                }
                leftovers.end();
                self.capture.ending(since_boot());
            }
            Effect::Stop(cause) => return Ok(Some(cause)),
            Effect::Kill => {}
        }
        Ok(None)
    }

    /// Ends the hold, if ncu's lock can be had.
    fn park(&mut self, why: &str) -> Result<bool> {
        let Some(late) = &mut self.late else {
            return Ok(false);
        };
        if !late.locks.shut()? {
            late.locks.open()?;
            return Ok(false);
        }
        say(&format!(
            "{why}, so monitoring returns while the program runs on"
        ));
        self.capture.parked(since_boot());
        self.hold.park(self.run);
        Ok(true)
    }
}
