//! The custom resources, and those of their parts that use Kubernetes' own types.

mod attach;
mod budget;
mod counter_collector;
mod file;
mod hold;
mod node;
mod offer;
mod phase;
mod preview;
mod session;
mod status;
mod store;
mod workload;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube_core::CustomResourceExt;

pub use attach::{Attach, Manual, Member};
pub use budget::BudgetSpent;
pub use counter_collector::{CounterCollector, CounterCollectorSpec};
pub use file::SessionFile;
pub use hold::{HoldSession, ProfilingHold, ProfilingHoldSpec};
pub use node::{
    HoldStatus, PausePermit, PauseRequest, Paused, ProfilingNode, ProfilingNodeSpec,
    ProfilingNodeStatus, RunStatus, whole_seconds,
};
pub use offer::{is_offered, offers};
pub use phase::Phase;
pub use preview::{Preview, PreviewImages, PreviewNode, PreviewPause};
pub use session::{GpuRequest, ProfilingSession, ProfilingSessionSpec, Tool};
pub use status::{CounterCheck, Download, ProfilingSessionStatus, Release, SessionPod, Turn};
pub use store::{
    Folder, Kept, NAMESPACE_HEADER, OTHER_COPY_HEADER, RECORD_FILE, RESULT_ANNOTATION,
    SHA256_HEADER, StoreStatus, share_spent,
};
pub use workload::{Copied, CopyOf, Load, WaitFor, WorkloadKind, default_container};

pub fn definitions() -> [CustomResourceDefinition; 4] {
    [
        ProfilingSession::crd(),
        ProfilingNode::crd(),
        CounterCollector::crd(),
        ProfilingHold::crd(),
    ]
}
