//! When a running command gets the counters, gives them up and is stopped. No I/O.

use std::time::Duration;

use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::claim::{Answer, END_ALLOWANCE};
use gpuprof_session::outcome::stalled;
use gpuprof_session::pace::{Pace, Seen, Verdict};

/// What is known at one moment.
#[derive(Default)]
pub struct Observed<'a> {
    /// The program has come to a launch to profile.
    pub is_wanted: bool,
    pub answer: Option<&'a Answer>,
    /// Whether there is a hold. Counters that have come free by themselves need none.
    pub is_paused: bool,
    pub seen: Seen,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Claim(Duration),
    Open,
    /// Shut ncu's lock if it is free, and report that with [`Capture::parked`].
    Park,
    /// The same. If that fails, the command must end.
    TimeIsUp,
    Stop(Finding),
    Kill,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The lock is ours, and monitoring runs or returns.
    Parked,
    Claiming,
    Capturing {
        until: Option<Duration>,
    },
    Ending {
        kill_at: Duration,
    },
}

pub struct Capture {
    phase: Phase,
    /// None if there is no lock, so that the hold lasts as long as the command.
    pace: Option<Pace>,
    /// What remains of `--max-pause`.
    left: Duration,
    has_opened: bool,
}

pub fn timed_out() -> Finding {
    Finding::from(Code::TIMED_OUT)
        .with_fix("Raise --max-pause, or profile fewer launches or metrics.")
}

impl Capture {
    pub fn behind_the_lock(pace: Pace, max_pause: Duration) -> Self {
        Self {
            phase: Phase::Parked,
            pace: Some(pace),
            left: max_pause,
            has_opened: false,
        }
    }

    pub fn paused_first(until: Duration) -> Self {
        Self {
            phase: Phase::Capturing { until: Some(until) },
            pace: None,
            left: Duration::ZERO,
            has_opened: true,
        }
    }

    pub fn is_parked(&self) -> bool {
        self.phase == Phase::Parked
    }

    pub fn has_opened(&self) -> bool {
        self.has_opened
    }

    pub fn is_complete(&self) -> bool {
        self.pace.is_some_and(|it| it.is_complete())
    }

    pub fn step(&mut self, observed: &Observed, now: Duration) -> Option<Effect> {
        match (self.phase, observed.answer) {
            (Phase::Ending { kill_at }, _) => (now >= kill_at).then_some(Effect::Kill),
            (_, Some(Answer::Evicted(cause))) if cause.code == Code::TIMED_OUT => {
                Some(Effect::Stop(timed_out()))
            }
            (_, Some(Answer::Refused(cause) | Answer::Evicted(cause))) => {
                Some(Effect::Stop(cause.clone()))
            }
            (_, Some(Answer::Waiting(cause))) if cause.code == Code::COLLECTOR_NOT_RESTORED => {
                Some(Effect::Stop(cause.clone()))
            }
            (Phase::Parked, _) if !observed.is_wanted => None,
            (Phase::Parked, _) if self.left.as_secs() == 0 => Some(Effect::Stop(timed_out())),
            (Phase::Parked, _) => {
                self.phase = Phase::Claiming;
                Some(Effect::Claim(self.left))
            }
            (Phase::Claiming, Some(Answer::Admitted { limit, .. })) => {
                let until = observed.is_paused.then(|| now + *limit);
                (self.phase, self.has_opened) = (Phase::Capturing { until }, true);
                self.pace.as_mut()?.opened(now);
                Some(Effect::Open)
            }
            (Phase::Claiming, _) => None,
            (Phase::Capturing { until: Some(until) }, _) if now >= until => Some(Effect::TimeIsUp),
            (Phase::Capturing { .. }, _) => {
                let pace = self.pace.as_mut()?;
                match pace.step(observed.seen, now) {
                    Verdict::AtWork => None,
                    Verdict::TakeLock => Some(Effect::Park),
                    Verdict::Stalled => Some(Effect::Stop(
                        stalled(pace.stall_limit()).with_fix(STALL_FIX),
                    )),
                }
            }
        }
    }

    pub fn parked(&mut self, now: Duration) {
        if let Phase::Capturing { until: Some(until) } = self.phase {
            self.left = until.saturating_sub(now);
        }
        self.phase = Phase::Parked;
    }

    /// The command has been given cause to end.
    pub fn ending(&mut self, now: Duration) {
        if !matches!(self.phase, Phase::Ending { .. }) {
            let kill_at = now + END_ALLOWANCE;
            self.phase = Phase::Ending { kill_at };
        }
    }
}

const STALL_FIX: &str = "Leave out kernels that wait for another process, as NCCL's do. If the kernel is only slow, raise --idle.";

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    /// A launch count of 2, an idle time of 30 s and a longest pause of 200 s. It has loaded for an hour.
    fn capturing(is_paused: bool) -> Capture {
        let mut capture = Capture::behind_the_lock(Pace::new(at(30), Some(2)), at(200));
        assert_eq!(capture.step(&Observed::default(), at(3600)), None);
        assert_eq!(wanted(&mut capture, 3600), Some(Effect::Claim(at(200))));
        assert_eq!(wanted(&mut capture, 3601), None);
        let admitted = Answer::Admitted {
            limit: at(190),
            tested: true,
            by_budget: false,
        };
        let observed = Observed {
            answer: Some(&admitted),
            is_paused,
            ..Observed::default()
        };
        assert_eq!(capture.step(&observed, at(4000)), Some(Effect::Open));
        capture
    }

    fn wanted(capture: &mut Capture, second: u64) -> Option<Effect> {
        let observed = Observed {
            is_wanted: true,
            ..Observed::default()
        };
        capture.step(&observed, at(second))
    }

    #[test]
    fn a_capture_ends_at_its_count_when_idle_when_stalled_and_when_its_pause_is_used_up() {
        let stall = stalled(at(120)).with_fix(STALL_FIX);
        for (is_paused, second, launches, signs, effect) in [
            (true, 4001, 1, 1, None),
            (true, 4001, 2, 2, Some(Effect::Park)),
            (true, 4030, 0, 0, Some(Effect::Park)),
            (true, 4120, 0, 0, Some(Effect::Stop(stall))),
            (true, 4189, 1, 9, None),
            (true, 4190, 1, 9, Some(Effect::TimeIsUp)),
            (false, 9000, 1, 9, None),
        ] {
            let observed = Observed {
                seen: Seen { launches, signs },
                ..Observed::default()
            };
            assert_eq!(capturing(is_paused).step(&observed, at(second)), effect);
        }
    }

    #[test]
    fn a_later_launch_gets_what_is_left_of_the_longest_pause() {
        for (parked_at, effect) in [
            (4040, Effect::Claim(at(150))),
            (4190, Effect::Stop(timed_out())),
        ] {
            let mut capture = capturing(true);
            capture.parked(at(parked_at));
            assert_eq!(capture.step(&Observed::default(), at(9000)), None);
            assert_eq!(wanted(&mut capture, 9000), Some(effect));
        }
    }

    #[test]
    fn a_command_that_cannot_have_the_counters_is_stopped_and_then_killed() {
        for (answer, code) in [
            (Answer::Refused as fn(_) -> _, Code::PAUSE_FAILED),
            (Answer::Evicted, Code::PAUSE_INTERRUPTED),
            (Answer::Waiting, Code::COLLECTOR_NOT_RESTORED),
        ] {
            let (mut capture, answer) = (capturing(true), answer(code.clone().into()));
            let observed = Observed {
                answer: Some(&answer),
                ..Observed::default()
            };
            let stop = Effect::Stop(code.into());
            assert_eq!(capture.step(&observed, at(4001)), Some(stop));
            capture.ending(at(4001));
            assert_eq!(capture.step(&observed, at(4010)), None);
            assert_eq!(capture.step(&observed, at(4011)), Some(Effect::Kill));
        }
    }
}
