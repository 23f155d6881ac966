//! What the runner's other threads tell its main loop.

use std::os::unix::net::UnixStream;
use std::process::ExitStatus;

use gpuprof_session::runner::Event;

pub enum Input {
    Connected(UnixStream),
    Disconnected,
    /// The profiler and every descendant are gone. It has no status if waiting for it failed.
    Exited(Option<ExitStatus>),
    /// A launch is done, and may have been the last.
    Launched,
    Event(Event),
    /// In an armed pod.
    Standby(gpuprof_session::standby::Event),
}
