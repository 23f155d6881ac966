//! What a user may ask of a profiler. Field comments become the CRD's descriptions.
//! Variants have no doc comments: with them the schema is a `oneOf`, which a CRD cannot hold.

mod append;
mod capture;
pub mod extra;
mod ncu;
mod nested;
mod nsys;
mod validate;

pub use append::swallows_arguments;
pub use capture::{Capture, CaptureStart, CaptureThen};
pub use ncu::{ClockControl, MAX_KERNELS, NcuOptions, Preset, ReplayMode};
pub use nested::{field_for_ncu_flag, field_for_nsys_flag, nested_profiler};
pub use nsys::{CudaGraphs, NsysOptions};
pub use validate::InvalidOptions;
