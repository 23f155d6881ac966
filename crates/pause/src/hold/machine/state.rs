//! Where a hold stands.

use std::collections::VecDeque;
use std::time::Duration;

use crate::record::{Change, Record};

/// An exporter has 30 s to exit before the kubelet kills it.
pub const EXIT_LIMIT: Duration = Duration::from_secs(45);

#[derive(Clone, Debug)]
pub struct Hold {
    pub record: Record,
    pub stage: HoldStage,
    /// When the stage's next poll is due.
    pub due: Duration,
    /// The changes that failed, and why.
    pub failed: Vec<(Change, String)>,
    /// Set only while the hold is restoring. The restore waits for it.
    pub restart: Option<Restart>,
    /// Its parked runs that have yet to show that their counters are free. The restore waits for them.
    pub unchecked: Vec<String>,
    /// Whether an earlier process may have begun its restore.
    pub may_be_undone: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HoldStage {
    // These four serve the first claim in the queue.
    Recording {
        applied: usize,
    },
    Applying {
        index: usize,
    },
    AwaitingExit {
        until: Duration,
    },
    Checking {
        until: Duration,
    },
    Open,
    Evicting {
        until: Duration,
    },
    /// `left` has each unconfirmed pause, with the latest reason. They are retried in turn.
    Restoring {
        since: Duration,
        left: VecDeque<(usize, String)>,
    },
}

/// How far the restart of a collector has come. Its pause is the record's last.
#[derive(Clone, Copy, Debug)]
pub enum Restart {
    Recording,
    Applying,
    AwaitingExit { until: Duration },
}

impl Hold {
    pub fn open(record: Record, now: Duration) -> Self {
        Self {
            record,
            stage: HoldStage::Open,
            due: now,
            failed: Vec::new(),
            restart: None,
            unchecked: Vec::new(),
            may_be_undone: false,
        }
    }

    pub fn is_pausing(&self) -> bool {
        !matches!(
            self.stage,
            HoldStage::Open | HoldStage::Evicting { .. } | HoldStage::Restoring { .. }
        )
    }

    /// Goes on to make this pause, or after the last one to wait for the paused processes to exit.
    pub fn apply_from(&mut self, index: usize, now: Duration) {
        if index < self.record.pauses.len() {
            self.stage = HoldStage::Applying { index };
        } else {
            let until = now + EXIT_LIMIT;
            (self.stage, self.due) = (HoldStage::AwaitingExit { until }, now);
        }
    }

    /// Takes back a restart that changed nothing. It may be tried again.
    pub fn withdraw_restart(&mut self) {
        self.restart = None;
        if let HoldStage::Restoring { left, .. } = &mut self.stage
            && let Some(pause) = self.record.pauses.pop()
        {
            left.pop_front();
            self.record.restarted.remove(&pause.collector);
        }
    }
}
