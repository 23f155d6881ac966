//! gpuprof's custom resources, and the labels and annotations that go with them.

// The lint takes the repeated keys of `printcolumn` for mistakes.
#![allow(clippy::duplicated_attributes)]

mod attachment;
pub mod collector;
pub mod condition;
mod grant;
mod names;
pub mod options;
mod progress;
mod quantity;
mod result;

#[cfg(feature = "kubernetes")]
mod resources;

pub use attachment::{Attached, Attachment, MAX_MEMBERS};
pub use grant::{Grant, HoldState, Program, RunPhase, accepts};
pub use names::{
    AGENT_AUDIENCE, ARCH_LABEL, ARCHITECTURE, ENABLED, FORGET_HOLD_ANNOTATION, GPUS_ANNOTATION,
    PROFILING_LABEL, READINESS_LABEL, SESSION_LABEL, TOKEN_HEADER, USER_ANNOTATION, agent_audience,
    is_gpu_resource,
};
pub use progress::{CaptureStage, PauseFirst, Progress};
pub use quantity::quantity;
#[cfg(feature = "kubernetes")]
pub use resources::*;
pub use result::{Artifact, KernelSummary, RunSummary};
