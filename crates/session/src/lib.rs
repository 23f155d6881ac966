//! A session's decisions. Nothing here does I/O or reads a clock.

pub mod armed;
pub mod arming;
#[cfg(feature = "agent")]
mod capture;
pub mod claim;
pub mod container;
pub mod json;
#[cfg(feature = "agent")]
mod loan;
#[cfg(feature = "agent")]
pub mod member;
#[cfg_attr(not(feature = "agent"), allow(dead_code))]
pub mod outcome;
pub mod pace;
pub mod plan;
pub mod profiler;
pub mod remote;
pub mod rendezvous;
pub mod runner;
pub mod secrets;
pub mod standby;
pub mod wire;
