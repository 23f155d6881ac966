//! Waiting for something to become true, and for threads.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

/// The tests share a few cores, which can make any step this many times slower.
const SLOWDOWN: u64 = 2;

/// Calls `attempt` until it succeeds. Well after `seconds`, fails with `what` and the last error, so an
/// attempt's error should say what it saw instead.
pub fn wait_until<T>(
    what: &str,
    seconds: u64,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let seconds = seconds * SLOWDOWN;
    let deadline = Instant::now() + Duration::from_secs(seconds);
    let mut pause = Duration::from_millis(10);
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if Instant::now() >= deadline => {
                return Err(error.context(format!("waited {seconds} s in vain until {what}")));
            }
            Err(_) => std::thread::sleep(pause),
        }
        pause = (pause * 2).min(Duration::from_millis(500));
    }
}

/// Does `work` on each item in a thread of its own, and waits for all.
pub fn side_by_side<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items
            .iter()
            .map(|item| scope.spawn(|| work(item)))
            .collect();
        let ended: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        let results = ended.into_iter();
        results
            .map(|result| result.map_err(|_| anyhow!("a thread panicked"))?)
            .collect()
    })
}
