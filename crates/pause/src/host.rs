//! A hold's I/O on the machine itself, shared by the agent, `gpuprof exec` and the last resort.

pub mod clocks;
mod command;
pub mod counters;
mod dcgm;
mod detach;
mod dynolog;
pub mod journal;
pub mod last_resort;
mod methods;
mod pod;
mod processes;
pub mod scrape;
mod sockets;
mod spared;
mod systemd;

pub use methods::{HostMethods, HostStep, Maker, blocking};
pub use processes::{RUN_VARIABLE, UNDO_PROGRAM, own_run};
