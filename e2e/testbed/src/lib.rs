//! Machines with simulated GPUs, for tests and the demo: a bare [`Host`], and a Kubernetes
//! [`Cluster`]. See `e2e/README.md`.

mod api;
mod armed;
pub mod build;
mod cgroup;
mod cluster;
mod collectors;
mod command;
mod demo;
mod driver;
mod faults;
mod host;
pub mod images;
mod node;
mod nsight;
mod pod_image;
mod registry;
pub mod standby;
mod tenant;
mod traces;
mod wait;

use gpuprof_oci as oci;

pub use api::GPUPROF as GPUPROF_API;
pub use cgroup::MemoryCgroup;
pub use cluster::Cluster;
pub use collectors::HostCollector;
pub use command::Run;
pub use driver::SimulatedDriver;
pub use gpuprof_simulator_model::{
    Action, Call, ConfidentialCompute, Containers, Counter, Driver, Entry, Gpu, Machine,
    Virtualization,
};
pub use host::{Host, Process};
pub use node::Node;
pub use nsight::export_timeline;
pub use registry::Registry;
pub use tenant::Tenant;
pub use wait::{side_by_side, wait_until};
