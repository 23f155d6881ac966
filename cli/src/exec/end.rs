//! How the command ended, and the exit code that follows. No I/O.

use gpuprof_diagnosis::Code;

pub const FAILED: u8 = 1;
/// As `timeout` exits.
const TIMED_OUT: u8 = 124;

pub struct End {
    pub code: u8,
    /// Nobody told it to end.
    pub by_itself: bool,
    had_counters: bool,
}

impl End {
    pub const OUR_FAULT: Self = Self {
        code: FAILED,
        by_itself: false,
        had_counters: false,
    };

    /// `code` is the command's own, and none if it must be killed.
    pub fn new(
        code: Option<u8>,
        stopped_for: Option<&Code>,
        signalled: bool,
        had_counters: bool,
    ) -> Self {
        Self {
            code: match stopped_for {
                Some(cause) if *cause == Code::TIMED_OUT => TIMED_OUT,
                Some(_) => FAILED,
                None => code.unwrap_or(TIMED_OUT),
            },
            by_itself: code.is_some() && !signalled,
            had_counters,
        }
    }

    pub fn not_run(code: u8) -> Self {
        Self::new(Some(code), None, false, false)
    }

    /// Whether it came to its own end without the counters. Only then may it run again.
    pub fn never_profiled(&self) -> bool {
        self.by_itself && !self.had_counters
    }

    /// A success is none while a collector is away.
    pub fn after_restore(mut self, all_back: bool) -> Self {
        if self.code == 0 && !all_back {
            self.code = FAILED;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_reason_to_stop_goes_before_the_commands_code_and_that_before_a_missing_collector() {
        for (code, stopped_for, all_back, expected) in [
            (Some(0), None, true, 0),
            (Some(0), None, false, 1),
            (Some(7), None, false, 7),
            (Some(0), Some(Code::TIMED_OUT), true, 124),
            (Some(143), Some(Code::COUNTERS_BUSY), true, 1),
            (None, None, true, 124),
        ] {
            let end = End::new(code, stopped_for.as_ref(), false, true).after_restore(all_back);
            assert_eq!(end.code, expected, "{code:?} {stopped_for:?} {all_back}");
        }
    }

    #[test]
    fn a_command_that_was_stopped_or_had_the_counters_never_runs_again() {
        assert!(End::new(Some(1), None, false, false).never_profiled());
        for (code, signalled, had_counters) in [
            (Some(1), true, false),
            (Some(1), false, true),
            (None, false, false),
        ] {
            assert!(!End::new(code, None, signalled, had_counters).never_profiled());
        }
    }
}
