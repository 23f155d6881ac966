//! The labels, annotations and other names that go with the resources.

/// On a Node, with the value [`ENABLED`]: it may be paused and profiled on.
pub const PROFILING_LABEL: &str = "gpuprof.dev/profiling";
pub const ENABLED: &str = "enabled";
/// On a Node: the best state of its GPUs.
pub const READINESS_LABEL: &str = "gpuprof.dev/readiness";
/// On a Node: the GPUs on offer, as UUIDs or device minors with commas between.
pub const GPUS_ANNOTATION: &str = "gpuprof.dev/gpus";
/// On a ProfilingNode: the id of a hold whose collectors are meant to stay away.
pub const FORGET_HOLD_ANNOTATION: &str = "gpuprof.dev/forget-hold";
/// On a session, as NAME/USER: who created the session of that name. The chart's admission policy keeps it true.
pub const USER_ANNOTATION: &str = "gpuprof.dev/user";
/// On a Node, from its kubelet.
pub const ARCH_LABEL: &str = "kubernetes.io/arch";
/// That label's value where this program runs.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    "amd64"
};
/// On a session's pod: the session's UID.
pub const SESSION_LABEL: &str = "gpuprof.dev/session";
/// Carries a download's token. The API server's proxy strips `Authorization`.
pub const TOKEN_HEADER: &str = "x-gpuprof-token";
/// Begins the audience of each token that the operator shows to an agent.
pub const AGENT_AUDIENCE: &str = "gpuprof-agent";

/// A token for this audience is worthless to the API server, and to every other node's agent.
pub fn agent_audience(node: &str) -> String {
    format!("{AGENT_AUDIENCE}/{node}")
}

/// Whether an extended resource stands for a GPU or a part of one. Each DRA class has such a name too.
pub fn is_gpu_resource(name: &str) -> bool {
    let class = name.strip_prefix("deviceclass.resource.kubernetes.io/");
    name.starts_with("nvidia.com/gpu")
        || name.starts_with("nvidia.com/mig-")
        || matches!(class, Some("gpu.nvidia.com" | "mig.nvidia.com"))
}
