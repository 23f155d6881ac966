//! Starts ncu again when it crashes, as it can on a busy machine.
//!
//! The crash that this helps against needs a program that ends before ncu has taken note of its start, as that of the
//! flag check can. A program that reaches CUDA cannot, since it waits for ncu there.
//!
//! [`retry`] is for a command that does no harm by running twice. [`Launch`] is for one that runs a user's program.

#[cfg(target_os = "linux")]
mod launch;
mod retry;

#[cfg(target_os = "linux")]
pub use launch::{Launch, Progress, children};
pub use retry::{retry, signal};
