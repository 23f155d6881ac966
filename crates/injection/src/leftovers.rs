//! Ends the processes that a finished program has left behind, for which a profiler would wait forever.
//!
//! Once they are gone, the profiler completes its report and exits with the program's own code.

mod rule;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use procfs::process::Stat;
use rustix::process::{Pid, Signal, kill_process};

use self::rule::{Action, Rule, SAMPLE_INTERVAL, Sample};
use crate::family;

/// A short program's use of CUDA can fall between two samples.
const GLANCE_INTERVAL: Duration = Duration::from_millis(100);
const WAITING: &str =
    "the program has ended, and the profiler waits for the processes that it started";
const ENDING: &str =
    "the program has ended, and what it left behind does no GPU work, so that is ended too";
const TIME_IS_UP: &str =
    "the program has ended and the time is up, so what it left behind is ended too";

/// Watches every ncu and nsys among this process's descendants, until it is dropped.
pub struct Watch {
    shared: Leftovers,
    _stop: Sender<()>,
}

/// What a [`Watch`] has last seen, for whoever keeps a time limit.
#[derive(Clone, Default)]
pub struct Leftovers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    are_alone: AtomicBool,
    use_cuda: AtomicBool,
    must_end: AtomicBool,
}

impl Leftovers {
    /// Whether the program has ended, so that the profiler waits only for them.
    pub fn are_alone(&self) -> bool {
        self.0.are_alone.load(SeqCst)
    }

    pub fn use_cuda(&self) -> bool {
        self.0.use_cuda.load(SeqCst)
    }

    /// Has them killed. The profiler then ends by itself.
    pub fn end(&self) {
        self.0.must_end.store(true, SeqCst);
    }
}

impl Watch {
    /// `say` gets lines for the user.
    pub fn start(mut say: impl FnMut(&str) + Send + 'static) -> Self {
        let ((stop, stopped), shared) = (mpsc::channel(), Leftovers::default());
        let state = Arc::clone(&shared.0);
        thread::spawn(move || {
            let (mut rules, mut sampled) = (BTreeMap::<_, Rule>::new(), Instant::now());
            let mut interval = GLANCE_INTERVAL;
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let began = Instant::now();
                let helpers = family::helpers();
                rules.retain(|pid, _| helpers.iter().any(|helper| helper.pid == *pid));
                let is_due = sampled.elapsed() >= SAMPLE_INTERVAL;
                if is_due {
                    sampled = began;
                }
                let (mut are_alone, mut use_cuda) = (!helpers.is_empty(), false);
                for helper in &helpers {
                    let rule = rules.entry(helper.pid).or_default();
                    let sample = follow(helper, rule, is_due, &mut say);
                    are_alone &= sample.program_has_ended;
                    use_cuda |= sample.uses_cuda;
                }
                state.use_cuda.store(use_cuda, SeqCst);
                state.are_alone.store(are_alone, SeqCst);
                if are_alone && state.must_end.swap(false, SeqCst) {
                    say(TIME_IS_UP);
                    for helper in &helpers {
                        signal_all(&family::below(helper), Signal::KILL);
                        rules.insert(helper.pid, Rule::killing());
                    }
                }
                // However many threads there are to search, that takes at most a twentieth of a core.
                interval = (20 * began.elapsed()).clamp(GLANCE_INTERVAL, SAMPLE_INTERVAL);
            }
        });
        Self {
            shared,
            _stop: stop,
        }
    }

    pub fn leftovers(&self) -> &Leftovers {
        &self.shared
    }
}

/// Takes one sample below `helper`, and does what its rule says.
fn follow(helper: &Stat, rule: &mut Rule, is_due: bool, say: &mut impl FnMut(&str)) -> Sample {
    let processes = family::below(helper);
    // A process that has ended counts in its parent's figures.
    let ticks = |it: &Stat| (it.utime + it.stime).saturating_add_signed(it.cutime + it.cstime);
    let sample = Sample {
        program_has_ended: family::program_has_ended(helper),
        uses_cuda: processes.iter().any(family::uses_cuda),
        cpu_ticks: processes.iter().chain([helper]).map(ticks).sum(),
    };
    if !is_due || processes.is_empty() {
        rule.glance(sample);
        return sample;
    }
    match rule.step(sample) {
        Action::Wait => {}
        Action::Announce => say(WAITING),
        Action::Terminate => {
            say(ENDING);
            signal_all(&processes, Signal::TERM);
        }
        Action::Kill => signal_all(&processes, Signal::KILL),
    }
    sample
}

/// One at a time, and within a second: on a busy machine, ncu can crash when its last processes end together.
fn signal_all(processes: &[Stat], signal: Signal) {
    let gap = Duration::from_secs(1).div_f64(processes.len().max(10) as f64);
    // Each may have ended meanwhile.
    let left = (processes.iter()).filter(|it| family::is_our_descendant(it.pid));
    for pid in left.filter_map(|it| Pid::from_raw(it.pid)) {
        kill_process(pid, signal).ok();
        thread::sleep(gap);
    }
}
