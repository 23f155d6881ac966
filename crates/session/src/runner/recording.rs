//! A profiler at work: who has its lock, and when it is stopped.

use std::time::Duration;

use super::protocol::{Counts, Effect, Event, Exit, Look};
use crate::pace::{Pace, Verdict};
use crate::plan::Plan;
use crate::wire::{Launches, LoadEnd, Outcome, Request, Stage, Stopped};

/// Long enough for an agent to be upgraded, its image pull included.
const AGENT_AWAY_LIMIT: Duration = Duration::from_secs(120);
/// The wait between a capture's last work and its stop. After its load a server may still be in a
/// kernel, and ncu announces a launch before it has written it to the report.
pub(super) const LINGER: Duration = Duration::from_secs(3);
/// The same where the load had ended before its first launch was let through the lock.
const CATCH_UP: Duration = Duration::from_secs(30);
/// How long a profiler may take over its report when nothing is urgent about its stop.
const PLANNED_STOP_GRACE: Duration = Duration::from_secs(120);
/// Each count that the agent hears of is a write to the API server.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Recording {
    lock: Lock,
    /// How often it has been given the counters.
    turn: u32,
    /// How long the capture may last, from its first turn.
    length: Duration,
    stop_grace: Duration,
    deadline: Option<Duration>,
    /// When the current turn's hold has no more time for it.
    turn_deadline: Option<Duration>,
    counts: Counts,
    /// Whether the program is to run to its own end after the capture.
    continues: bool,
    /// Whether it can give the counters back between launches.
    takes_turns: bool,
    pace: Pace,
    /// The count that was last announced, and when. None if the agent takes no counts.
    told: Option<(u64, Duration)>,
    /// When to stop it because its load has ended or it has enough launches.
    done_at: Option<Duration>,
    has_load: bool,
    load: Option<LoadEnd>,
    /// Whether all that still runs was left behind by the program, and is not being profiled.
    awaits_daemons: bool,
    stopping: Option<Stopping>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lock {
    /// The profiler has the counters until its end.
    Unused,
    /// `wanted` says that a launch waits at it.
    Ours {
        wanted: bool,
    },
    Open,
}

#[derive(Clone, Copy, Debug)]
struct Stopping {
    /// None if the capture has all that was asked for.
    why: Option<Stopped>,
    kill_at: Duration,
}

impl Recording {
    /// The program loads, and gets the counters only once it has a launch to profile.
    pub fn behind_lock(seconds: u64, plan: &Plan, counts: Counts) -> Self {
        let needs = plan.profiler.needs(&plan.capture);
        Self {
            lock: Lock::Ours { wanted: false },
            turn: 0,
            length: Duration::from_secs(seconds),
            stop_grace: needs.stop_grace(),
            deadline: None,
            turn_deadline: None,
            counts,
            // Only its output shows when a profiler is between launches.
            takes_turns: needs.announces_launches,
            continues: !plan.capture.stops_program(),
            pace: Pace::new(plan.capture.idle(), counts.enough),
            told: None,
            done_at: None,
            has_load: plan.load.is_some(),
            load: None,
            awaits_daemons: false,
            stopping: None,
        }
    }

    /// The same, but with the counters from `now` to its end.
    pub fn without_lock(mut self, now: Duration) -> Self {
        self.open(self.length, now);
        self.lock = Lock::Unused;
        self
    }

    /// Whether the counters are about to be given up, so that every moment is one without monitoring.
    pub fn is_closing(&self) -> bool {
        // Any other stop is over within seconds, and may kill the program in the middle of a launch.
        let stops_as_planned = self.stopping.is_some_and(|it| it.why.is_none());
        self.lock == Lock::Open && (self.pace.is_complete() || stops_as_planned)
    }

    /// Whether it has run behind the lock all along, and nobody has stopped it.
    pub fn never_had_counters(&self) -> bool {
        self.turn == 0 && self.stopping.is_none()
    }

    pub fn stage(&self) -> Stage {
        let launches = Launches {
            done: self.pace.launches(),
            of: self.counts.enough,
        };
        let turn = self.turn;
        match self.lock {
            Lock::Ours { wanted } => Stage::Parked {
                turn,
                wanted,
                launches,
            },
            Lock::Unused | Lock::Open => Stage::Profiling { turn, launches },
        }
    }

    /// The agent takes no stage twice, so each notes the count that it tells.
    pub fn announce(&mut self, now: Duration) -> Effect {
        self.told = self.told.map(|_| (self.pace.launches(), now));
        Effect::Announce(self.stage())
    }

    pub fn step(&mut self, event: Event, now: Duration, agent_away: Duration) -> Vec<Effect> {
        let grace = self.stop_grace;
        let (was_stopping, mut effects) = (self.stopping.is_some(), Vec::new());
        match event {
            // Before the first turn, the only time limit is the one that the agent passes on.
            Event::Request(Request::Stop) if self.awaits_daemons && self.never_had_counters() => {
                return self.end_leftovers(now + grace);
            }
            Event::Request(Request::Stop) => self.stop(Some(Stopped::Asked), now + grace),
            Event::Request(Request::Open { seconds })
                if self.lock == (Lock::Ours { wanted: true }) =>
            {
                if self.owes_a_turn() {
                    self.done_at = Some(now + CATCH_UP);
                }
                self.open(Duration::from_secs(seconds), now);
                effects.extend([Effect::Unlock, self.announce(now)]);
            }
            Event::Locked if self.lock == Lock::Open => {
                (self.lock, self.turn_deadline) = (Lock::Ours { wanted: false }, None);
                effects.push(self.announce(now));
            }
            Event::Stranded => self.stop(Some(Stopped::Stranded), now + grace),
            Event::Terminated => {
                // The kubelet's own grace limits this stop. It outranks any earlier reason, since the runner must exit.
                self.stop(None, now + PLANNED_STOP_GRACE);
                self.stopping
                    .iter_mut()
                    .for_each(|it| it.why = Some(Stopped::Terminated));
            }
            Event::LoadEnded(code) => {
                self.load = Some(LoadEnd::EndedRun(code));
                self.done_at.get_or_insert(now + LINGER);
            }
            Event::Tick(look) => effects = self.look(look, now),
            _ => {}
        }
        let mut deadlines = [self.deadline, self.turn_deadline].into_iter().flatten();
        // A program that neither has the counters nor waits for them needs no agent.
        let needs_agent = self.lock != Lock::Ours { wanted: false };
        let runs_on = !needs_agent && self.continues && self.pace.is_complete();
        let is_over = deadlines.any(|at| now >= at);
        if is_over && self.awaits_daemons && self.stopping.is_none() {
            effects.extend(self.end_leftovers(now + grace));
            return effects;
        } else if is_over && !runs_on {
            self.stop(Some(Stopped::Deadline), now + grace);
        } else if needs_agent && agent_away >= AGENT_AWAY_LIMIT {
            self.stop(Some(Stopped::AgentAway), now + grace);
        } else if self.done_at.is_some_and(|at| now >= at) && !(needs_agent && self.owes_a_turn()) {
            self.stop(None, now + PLANNED_STOP_GRACE);
        }
        match self.stopping {
            Some(_) if !was_stopping => effects.push(Effect::Stop),
            Some(stopping) if now >= stopping.kill_at => effects.push(Effect::Kill),
            _ => {}
        }
        effects
    }

    /// Whether the load has ended well with nothing profiled yet. One that lasts a fixed time, or awaits
    /// no answer, can be over while its first launch still waits for the pause.
    fn owes_a_turn(&self) -> bool {
        self.takes_turns
            && self.never_had_counters()
            && self.load == Some(LoadEnd::EndedRun(Some(0)))
    }

    fn open(&mut self, turn_length: Duration, now: Duration) {
        let lock = if self.takes_turns {
            Lock::Open
        } else {
            Lock::Unused
        };
        (self.lock, self.turn) = (lock, self.turn.saturating_add(1));
        self.deadline.get_or_insert(now.saturating_add(self.length));
        self.turn_deadline = Some(now.saturating_add(turn_length));
        self.told = Some((self.pace.launches(), now));
        self.pace.opened(now);
    }

    fn look(&mut self, look: Look, now: Duration) -> Vec<Effect> {
        let verdict = match self.pace.step(look.seen, now) {
            // A lock can also be out of reach, or be kept between launches, while all is well.
            Verdict::Stalled if !look.in_launch => Verdict::TakeLock,
            verdict => verdict,
        };
        let launches = look.seen.launches;
        if self.counts.stop_after.is_some_and(|it| launches >= it) {
            self.done_at.get_or_insert(now + LINGER);
        }
        let is_idle = matches!(self.lock, Lock::Ours { .. }) && !look.has_waiter;
        // A start script may have left the server itself behind, and that waits for its load.
        let may_work = !is_idle || self.has_load && self.load.is_none();
        self.awaits_daemons = look.only_leftovers && !(look.uses_cuda && may_work);
        let is_ending = self.done_at.is_some() || self.stopping.is_some();
        // With no lock, only output that counts launches tells a replay from the program's own work.
        let replays = self.counts.enough.is_some() && self.told.is_some();
        match (self.lock, verdict) {
            (Lock::Ours { wanted: false }, _)
                if look.has_waiter && (!is_ending || self.owes_a_turn()) =>
            {
                self.lock = Lock::Ours { wanted: true };
                return vec![self.announce(now)];
            }
            // The agent now expects only the next turn, which brings the count along.
            (Lock::Ours { wanted: true }, _) => return Vec::new(),
            // ncu's word of a launch can come after the lock is ours again, and is still passed on.
            (Lock::Ours { wanted: false }, _) => {}
            (lock, Verdict::Stalled) if !is_ending && (lock == Lock::Open || replays) => {
                let seconds = self.pace.stall_limit().as_secs();
                self.stop(Some(Stopped::Stalled { seconds }), now + self.stop_grace);
            }
            _ => {}
        }
        let mut effects = Vec::new();
        if let Some((told, at)) = self.told
            && told < launches
            && now >= at + PROGRESS_INTERVAL
        {
            effects.push(self.announce(now));
        }
        let insist = self.is_closing();
        if insist || self.lock == Lock::Open && verdict == Verdict::TakeLock {
            effects.push(Effect::Lock { insist });
        }
        effects
    }

    /// The profiler then ends by itself, with the program's own result.
    fn end_leftovers(&mut self, kill_at: Duration) -> Vec<Effect> {
        (self.deadline, self.turn_deadline) = (None, None);
        self.stop(None, kill_at);
        vec![Effect::EndLeftovers]
    }

    /// A second stop keeps the first reason, and can only bring the kill forward.
    fn stop(&mut self, why: Option<Stopped>, kill_at: Duration) {
        let stopping = self.stopping.get_or_insert(Stopping { why, kill_at });
        stopping.why = stopping.why.or(why);
        stopping.kill_at = stopping.kill_at.min(kill_at);
    }

    pub fn outcome(&self, exit: Exit) -> Outcome {
        let stopped_as_planned = self.stopping.is_some_and(|it| it.why.is_none());
        let not_started = (self.has_load && !exit.load_started).then_some(LoadEnd::NotStarted);
        Outcome {
            exit_code: exit.code,
            crash: exit.crash,
            stopped: self.stopping.and_then(|it| it.why),
            load: self.load.filter(|_| stopped_as_planned).or(not_started),
            out_of_memory: exit.out_of_memory,
        }
    }
}
