//! Keeps the start and the end of the profiler's output: causes show at one or the other.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;

use gpuprof_diagnosis::{Explainer, Finding, RunFacts};

pub struct Log {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    half: usize,
    dropped: usize,
    /// A copy for the agent to find if the runner is killed, and its length.
    mirror: Option<(File, usize)>,
    pub launches: gpuprof_nsight::Launches,
}

/// Room for the line that marks the cut, and for a remark of the runner's at the end.
const MARK_BYTES: usize = 256;

impl Log {
    pub fn with_limit(bytes: usize) -> Self {
        Self {
            head: Vec::new(),
            tail: VecDeque::new(),
            half: (bytes - MARK_BYTES) / 2,
            dropped: 0,
            mirror: None,
            launches: Default::default(),
        }
    }

    pub fn mirrored_to(self, file: File) -> Self {
        Self {
            mirror: Some((file, 0)),
            ..self
        }
    }

    /// Returns whether these bytes end a launch.
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        let before = self.launches.done();
        self.launches.read(bytes);
        let (first, rest) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(self.half);
        self.tail.drain(..excess);
        self.dropped += excess;
        self.mirror = self
            .mirror
            .take()
            .and_then(|it| self.extend_mirror(it, bytes));
        self.launches.done() > before
    }

    /// The file grows to twice the limit before it is cut back, so that it is seldom rewritten.
    fn extend_mirror(&self, (file, length): (File, usize), bytes: &[u8]) -> Option<(File, usize)> {
        if length + bytes.len() <= 4 * self.half {
            file.write_all_at(bytes, length as u64).ok()?;
            return Some((file, length + bytes.len()));
        }
        let contents = self.contents();
        file.write_all_at(&contents, 0).ok()?;
        file.set_len(contents.len() as u64).ok()?;
        Some((file, contents.len()))
    }

    pub fn contents(&self) -> Vec<u8> {
        let mut contents = self.head.clone();
        if self.dropped > 0 {
            contents.extend(format!("\n[gpuprof left out {} bytes]\n", self.dropped).bytes());
        }
        contents.extend(&self.tail);
        contents
    }
}

/// The causes that a profiler's output names, root cause first.
pub fn causes(output: &[u8]) -> Vec<Finding> {
    let mut explainer = Explainer::default();
    explainer.feed(output);
    explainer.finish_with(&RunFacts {
        access_granted: true,
        ..RunFacts::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_log_is_kept_whole() {
        let mut log = Log::with_limit(MARK_BYTES + 8);
        log.push(b"abc");
        log.push(b"defgh");
        assert_eq!(log.contents(), b"abcdefgh");
    }

    #[test]
    fn the_mirror_always_has_both_ends_and_stays_bounded() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut log = Log::with_limit(MARK_BYTES + 200).mirrored_to(file.reopen().unwrap());
        for number in 0..500 {
            let line = format!("line {number}\n");
            log.push(line.as_bytes());
            let kept = std::fs::read_to_string(file.path()).unwrap();
            assert!(kept.starts_with("line 0\n") && kept.ends_with(&line) && kept.len() <= 400);
        }
    }

    #[test]
    fn a_long_log_keeps_both_ends_and_says_what_it_lost() {
        let mut log = Log::with_limit(MARK_BYTES + 8);
        log.push(b"head-----");
        log.push(b"-----tail");
        assert_eq!(log.contents(), b"head\n[gpuprof left out 10 bytes]\ntail");
    }
}
