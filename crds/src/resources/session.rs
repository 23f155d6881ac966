use kube_derive::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::status::ProfilingSessionStatus;
use super::workload::{CopyOf, Load, any_object};
use crate::options::{Capture, CaptureStart, NcuOptions, NsysOptions};

/// What to profile, and how. Only `cancel` can be changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpuprof.dev",
    version = "v1alpha1",
    kind = "ProfilingSession",
    namespaced,
    shortname = "psess",
    category = "gpuprof",
    status = "ProfilingSessionStatus",
    selectable = ".status.phase",
    selectable = ".status.node",
    doc = "One run of a program under Nsight Compute or Nsight Systems, with the collectors in its way paused meanwhile.",
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.node"),
    printcolumn(
        name = "Launches",
        type_ = "integer",
        json_path = ".status.summary.launches"
    ),
    printcolumn(
        name = "Released",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Released\")].status"
    ),
    printcolumn(name = "Cause", type_ = "string", json_path = ".status.cause.code"),
    printcolumn(
        name = "Age",
        type_ = "date",
        json_path = ".metadata.creationTimestamp"
    ),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.cause.summary",
        priority = 1
    )
)]
#[x_kube(
    validation = Rule::new("[has(self.template), has(self.copyOf), has(self.attach)].filter(set, set).size() == 1").message("set exactly one of template, copyOf and attach"),
    validation = Rule::new("!(has(self.ncu) && has(self.nsys))").message("set at most one of ncu and nsys"),
    validation = Rule::new("!has(self.attach) || !has(self.ncu) && has(self.nsys) != has(self.manual)").message("attach needs exactly one of nsys and manual, since ncu cannot attach"),
    validation = Rule::new("!has(self.manual) || self.?attach.?pod.hasValue()").message("manual needs attach.pod"),
    validation = Rule::new("!has(self.attach) || !has(self.nsys) || has(self.nsys.durationSeconds)").message("attach needs nsys.durationSeconds"),
    validation = Rule::new("!has(self.attach) || !has(self.nsys) || !(has(self.nsys.trace) || has(self.nsys.cudaGraphs) || has(self.nsys.delaySeconds) || has(self.nsys.extraArgs))").message("with attach, nsys takes only durationSeconds and gpuMetrics: the rest was fixed when the pod was armed"),
    validation = Rule::new("!has(self.attach) || !(has(self.files) || has(self.appendArgs) || has(self.load) || has(self.tool) || has(self.capture) || self.?startAsRoot.orValue(false) || self.?dryRun.orValue(false) || self.?gpu.?count.hasValue() || self.?gpu.?uuids.hasValue())").message("attach takes a pod as it is, with no files, appendArgs, load, tool, capture, startAsRoot, dryRun, gpu.count or gpu.uuids"),
    validation = Rule::new("!has(self.load) || !(self.?ncu.?replayMode.orValue('') in ['Application', 'AppRange'])").message("load cannot drive a program that application replay starts many times"),
    validation = Rule::new("has(self.load) || self.?capture.?start.orValue('') != 'Load'").message("capture.start: Load needs a load"),
    validation = Rule::new(unchanged()).message("the spec is immutable, but for cancel"),
    validation = Rule::new("self.?cancel.orValue(false) || !oldSelf.?cancel.orValue(false)").message("a cancelled session cannot be resumed")
)]
#[serde(rename_all = "camelCase")]
pub struct ProfilingSessionSpec {
    /// A pod template, as in a Job.
    // Untyped, so that a malformed one fails its own session and stalls no watch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub template: Option<Value>,
    /// The container to profile. By default the first; in a copy, the first that asks for a GPU; with attach, the armed one, or else as in a copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub container: Option<String>,
    /// More arguments for that container's program, taken literally. They follow its own, or its image's. A shell that would drop them fails the session.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 1024)))]
    pub append_args: Vec<String>,
    /// Small files for that container, read-only: at most 64, and 256 KiB together.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub files: Vec<crate::SessionFile>,
    /// Set to true to start nothing. The session ends at once as Cancelled, and status.preview says what it would have done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dry_run: Option<bool>,
    /// How many GPUs, and which. Choose a model with the template's nodeSelector.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuRequest>,
    /// What Nsight Compute collects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ncu: Option<NcuOptions>,
    /// The profiler to use. By default, the first release in the chart's catalogue that fits the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<Tool>,
    /// When collection starts, and what becomes of the program after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capture: Option<Capture>,
    /// How long the capture may last, from status.startedAt. The chart's policy.maxHoldSeconds can cut it shorter.
    #[serde(default = "ten_minutes")]
    #[schemars(range(min = 1, max = 86400))]
    pub timeout_seconds: u32,
    /// How long the session may wait for a node, its images, its program to load, and its turn.
    #[serde(default = "half_an_hour")]
    #[schemars(range(min = 1, max = 604800))]
    pub start_timeout_seconds: u32,
    /// Deletes the session and its files this long after it finishes. By default, the chart's storage.defaultTtlSeconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 2147483647))]
    pub ttl_seconds_after_finished: Option<u32>,
    /// Set to true to stop the run. The log and any readable report are kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cancel: Option<bool>,
    /// In place of a template: a workload whose pod is copied. The copy gets none of its traffic, and needs a spare GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy_of: Option<CopyOf>,
    /// In place of ncu: a timeline from Nsight Systems. It pauses nothing and needs no capability, unless gpuMetrics is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nsys: Option<NsysOptions>,
    /// Drives a server, from inside its container but outside the profiler.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load: Option<Load>,
    /// Where the counters need a capability, starts the container as root and becomes its own user before the program starts, keeping only that capability.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_as_root: Option<bool>,
    /// In place of a template: pods that are already running, and are left so. The session's creator must be allowed to create pods/exec.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attach: Option<crate::Attach>,
    /// In place of ncu and nsys: frees the counters of attach.pod's GPUs for a profiler that you run, until timeoutSeconds or cancel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manual: Option<crate::Manual>,
}

impl ProfilingSession {
    /// Who created it, if it says. A saved session that is created under another name does not.
    pub fn user(&self) -> Option<&str> {
        self.own_annotation(crate::USER_ANNOTATION)
    }

    /// The VALUE of an annotation that is written as NAME/VALUE, if NAME is the session's.
    pub fn own_annotation(&self, key: &str) -> Option<&str> {
        let notes = self.metadata.annotations.as_ref()?;
        let (name, value) = notes.get(key)?.split_once('/')?;
        (self.metadata.name.as_deref() == Some(name)).then_some(value)
    }
}

impl ProfilingSessionSpec {
    pub fn is_dry_run(&self) -> bool {
        self.dry_run == Some(true)
    }

    /// `capture`, with the default that `load` brings. That is left out where only the program's own
    /// marks can start the capture.
    pub fn effective_capture(&self) -> Capture {
        let mut capture = self.capture.clone().unwrap_or_default();
        let needs_marks = self
            .ncu
            .as_ref()
            .is_some_and(|it| it.needs_marks().is_some())
            || self.nsys.is_some() && capture.nvtx_range.is_some();
        if self.load.is_some() && !needs_marks {
            capture.start.get_or_insert(CaptureStart::Load);
        }
        capture
    }
}

/// Spelt out with `has`: the API server puts no bound on the cost of comparing optionals.
fn unchanged() -> String {
    let fields = [
        "template",
        "copyOf",
        "attach",
        "manual",
        "load",
        "startAsRoot",
        "container",
        "appendArgs",
        "files",
        "dryRun",
        "gpu",
        "ncu",
        "nsys",
        "tool",
        "capture",
        "timeoutSeconds",
        "startTimeoutSeconds",
        "ttlSecondsAfterFinished",
    ];
    fields
        .map(|f| {
            format!(
                "(has(self.{f}) ? has(oldSelf.{f}) && self.{f} == oldSelf.{f} : !has(oldSelf.{f}))"
            )
        })
        .join(" && ")
}

fn ten_minutes() -> u32 {
    600
}

fn half_an_hour() -> u32 {
    1800
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[x_kube(validation = Rule::new("size(self.?uuids.orValue([])) == 0 || size(self.uuids) >= self.?count.orValue(1)")
    .message("uuids must list at least count GPUs"))]
pub struct GpuRequest {
    /// How many GPUs the container gets. By default what the template asks for, or 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub count: Option<u32>,
    /// The GPUs that may be used. NVIDIA's DRA driver is asked for them. A device plugin cannot be, so the session fails if it gives another.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 64),
        inner(length(max = 64), pattern(r"^GPU-[0-9a-fA-F-]+$"))
    )]
    pub uuids: Vec<String>,
    /// Accepts a GPU that others use too, if the chart's policy.allowSharedGpus does. Their work slows down, and shows in the figures.
    #[serde(
        default,
        rename = "allowShared",
        skip_serializing_if = "Option::is_none"
    )]
    pub allow_shared: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[x_kube(validation = Rule::new("[has(self.version), has(self.image), has(self.path)].filter(set, set).size() <= 1")
    .message("set at most one of version, image and path"))]
pub struct Tool {
    /// A release from the chart's catalogue, such as "2025.3".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 32))]
    pub version: Option<String>,
    /// An image that holds the profiler in one of NVIDIA's usual places.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// The absolute path of the profiler in the workload's own image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), pattern(r"^/"))]
    pub path: Option<String>,
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_user_counts_only_on_the_session_that_it_names() {
        for (note, user) in [
            ("s/ada", Some("ada")),
            ("s/https://idp/ada", Some("https://idp/ada")),
            ("other/ada", None),
            ("ada", None),
        ] {
            let metadata = json!({"name": "s", "annotations": {crate::USER_ANNOTATION: note}});
            let session: ProfilingSession =
                from_value(json!({"metadata": metadata, "spec": {}})).unwrap();
            assert_eq!(session.user(), user);
        }
    }

    #[test]
    fn a_capture_starts_with_the_load_unless_something_else_is_chosen() {
        use CaptureStart::*;
        for (mut spec, without_load, with_load) in [
            (json!({}), Launch, Load),
            (json!({"nsys": {}}), Launch, Load),
            (json!({"capture": {"nvtxRange": "step"}}), Nvtx, Load),
            (
                json!({"nsys": {}, "capture": {"nvtxRange": "step"}}),
                Nvtx,
                Nvtx,
            ),
            (json!({"capture": {"start": "Launch"}}), Launch, Launch),
            (json!({"ncu": {"replayMode": "Range"}}), Launch, Launch),
        ] {
            let start = |spec: &Value| {
                let spec: ProfilingSessionSpec = from_value(spec.clone()).unwrap();
                spec.effective_capture().effective_start()
            };
            assert_eq!(start(&spec), without_load, "{spec}");
            spec["load"] = json!({"command": ["bench"]});
            assert_eq!(start(&spec), with_load, "{spec}");
        }
    }
}
