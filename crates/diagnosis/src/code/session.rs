//! Why a session waits or failed.

codes! {
    INVALID_SESSION = "InvalidSession",
        "The session's spec cannot be turned into a run.",
        "Correct the field that the summary names, and create the session again.";
    NAMESPACE_NOT_ALLOWED = "NamespaceNotAllowed",
        "Sessions may not run in this namespace.",
        "Use another namespace, or ask an admin to add this one to the chart's \
         policy.allowedNamespaces.";
    OBSERVE_ONLY = "ObserveOnly",
        "gpuprof is installed to observe only, so it pauses nothing.",
        "Profile on a node whose counters are free, or ask an admin to turn off the chart's \
         policy.observeOnly.";
    NO_ELIGIBLE_NODE = "NoEligibleNode",
        "No node that fits the pod is enabled for profiling.",
        "Check the template's nodeSelector, or ask an admin to run `kubectl label node NODE \
         gpuprof.dev/profiling=enabled`. A pool that is scaled to zero is waited for, and needs \
         that label in its node template. A node must also have the chart's image.architecture.";
    UNSCHEDULABLE = "Unschedulable",
        "The scheduler has no node for the session's pod.",
        "Wait for a GPU to come free, or loosen what the pod asks for. startTimeoutSeconds sets \
         how long the session waits.";
    POD_QUEUED = "PodQueued",
        "The session's pod waits in a queue, or behind a scheduling gate.",
        "Wait, or look at the queue or gate that the evidence names. startTimeoutSeconds sets how \
         long the session waits.";
    WAITING_FOR_TURN = "WaitingForTurn",
        "No GPU is free, and other sessions are ahead of this one.",
        "Wait. Namespaces take turns, and the sessions of each go in order of arrival. \
         startTimeoutSeconds sets how long the session waits.";
    WAITING_FOR_QUOTA = "WaitingForQuota",
        "The namespace's ResourceQuota has no room for the session's pod just now.",
        "Wait for other pods to end, or ask an admin to raise the quota. startTimeoutSeconds sets \
         how long the session waits.";
    WORKLOAD_NOT_FOUND = "WorkloadNotFound",
        "The workload that copyOf names does not exist.",
        "Correct copyOf's kind and name, and create the session in the workload's namespace.";
    NO_RUNNING_POD = "NoRunningPod",
        "There is no running pod to attach to.",
        "Correct attach.pod or attach.selector, create the session in the pods' namespace, or wait \
         until they run.";
    TOO_MANY_MEMBERS = "TooManyMembers",
        "The selector matches more pods than one session can have.",
        "Narrow the selector, and capture the pods in groups.";
    NOT_ARMED = "NotArmed",
        "The pod's program is not running under Nsight Systems on standby.",
        "Run `gpuprof arm` on its workload, which costs one rollout.";
    NODE_NOT_ENABLED = "NodeNotEnabled",
        "The pod is on a node that is not enabled for profiling.",
        "Ask an admin to run `kubectl label node NODE gpuprof.dev/profiling=enabled`.";
    POD_BUSY = "PodBusy",
        "Another session has the pod.",
        "Wait. The sessions of one pod take turns, in order of arrival.";
    ONE_RANK_OF_MANY = "OneRankOfMany",
        "The workload is one rank of a job with several pods, which its copy would join or wait \
         for.",
        "To trace the job as it runs, use `gpuprof arm` and then `gpuprof capture`. Add --alone \
         (copyOf.alone) to run it as a job of one pod.";
    QUEUE_WORKER = "QueueWorker",
        "The workload takes its work from a queue, so its copy would take some and be ended \
         halfway.",
        "Give the copy another queue or another command, with -e or after -- (the container's env, \
         command or args in copyOf.overrides).";
    REMOTE_DATA = "RemoteData",
        "The copy would have its original's address or credentials for a bucket, database or \
         queue, so it could overwrite data there or take real work.",
        "If the program only reads there, or may write, add --remote-data (copyOf.remoteData). \
         Otherwise point it elsewhere, with -e, after -- or with --overrides (copyOf.overrides).";
    COPY_NOT_ISOLATED = "CopyNotIsolated",
        "The copy cannot be both bound by its original's network policies and kept apart from its \
         original.",
        "Create a NetworkPolicy with the same rules for this workload's copies alone: have it \
         select by gpuprof.dev/session (operator: Exists) and by another label that only this \
         workload has, or that the overrides give its copy. The copy can then do without the first \
         label.";
    VOLUME_READ_ONLY = "VolumeReadOnly",
        "The copy needs to write to a volume that was made read-only to protect the original's \
         data.",
        "--scratch VOLUME|PATH (copyOf.scratch) gives the copy an empty folder there, and \
         --writable VOLUME|PATH (copyOf.writable) lets it write the original's data.";
    VOLUME_NOT_PROTECTED = "VolumeNotProtected",
        "A volume of the copy cannot be made read-only, so the copy could write the original's \
         data.",
        "--scratch VOLUME (copyOf.scratch) gives the copy an empty folder in its place, and \
         --writable VOLUME (copyOf.writable) lets it write the original's data.";
    CLAIM_IN_USE = "ClaimInUse",
        "Another pod has a claim that the session's pod needs and cannot share.",
        "Use a clone of the volume, or an emptyDir; for a copy, --scratch VOLUME (copyOf.scratch) \
         gives one. A ReadWriteOnce volume can also be shared on the node that has it: set \
         nodeName.";
    POD_REFUSED = "PodRefused",
        "The API server refused the session's pod.",
        "Change the template, or the quota or admission rule that the evidence names.";
    POD_SECURITY_REFUSED = "PodSecurityRefused",
        "The namespace's Pod Security level refuses the session's pod.",
        "If it refuses the added capability: profile on a pool whose driver has \
         NVreg_RestrictProfilingToAdminUsers=0, or in a namespace that admits the capability. \
         Otherwise change the template.";
    IMAGE_PULL_FAILED = "ImagePullFailed",
        "An image of the session's pod cannot be pulled.",
        "Check the image's name and the pod's imagePullSecrets. For the profiler's image, see the \
         chart's tools values.";
    POD_NOT_STARTED = "PodNotStarted",
        "The session's pod has a node, but its container has not started.",
        "Read the pod's events with `kubectl describe pod`.";
    POD_LOST = "PodLost",
        "The session's pod ended or was removed before it handed over a result.",
        "If it ran out of memory, raise its limit: profiling needs more than the program alone. \
         Otherwise find what removed it, and create the session again.";
    NO_FITTING_TOOL = "NoFittingTool",
        "No profiler release in the catalogue fits the node's driver and GPU.",
        "Set spec.tool, or ask an admin to add a release to the chart's tools.ncu or tools.nsys.";
    TOOL_NOT_FOUND = "ToolNotFound",
        "The profiler is missing from the image that should hold it, or cannot start.",
        "Use an image with Nsight Compute or Nsight Systems, such as a CUDA devel image. The \
         workload's image needs glibc 2.28 or later and libgcc_s.so.1.";
    PROGRAM_NOT_FOUND = "ProgramNotFound",
        "The container's program does not exist or is not executable.",
        "Correct the container's command.";
    COMMAND_REQUIRED = "CommandRequired",
        "The container has no command, and its image's entrypoint could not be read.",
        "Set the container's command.";
    CAPABILITY_NOT_EFFECTIVE = "CapabilityNotEffective",
        "The program would lack the capability that this GPU's counters need.",
        "Set startAsRoot, since Kubernetes gives only root an effective capability, and stay out \
         of a user namespace. Or profile on a pool with open counters.";
    GPU_NOT_ALLOCATED = "GpuNotAllocated",
        "The session's container was given no known GPU.",
        "Check that NVIDIA's device plugin or DRA driver runs on the node, and the chart's \
         agent.kubeletDir.";
    GPU_DEVICES_MISSING = "GpuDevicesMissing",
        "The container was given a GPU, but cannot open its device files.",
        "Run the pod under NVIDIA's container runtime. Where that is not the node's default, as on \
         k3s, set runtimeClassName: nvidia in the template. An admin can do that for all sessions, \
         with the chart's sessions.runtimeClassName.";
    CUDA_LIBRARY_MISSING = "CudaLibraryMissing",
        "The driver's libcuda.so.1 does not load where the profiler starts.",
        "Put its folder in LD_LIBRARY_PATH, ahead of any stubs folder, and not from a start \
         script, which comes too late. A container that lacks it needs NVIDIA's runtime, with \
         compute in NVIDIA_DRIVER_CAPABILITIES.";
    GPU_NOT_SELECTABLE = "GpuNotSelectable",
        "The pod cannot be given a GPU that both the session and the node allow.",
        "Only a DRA claim can ask for one GPU. With a device plugin, try again while only the \
         wanted GPU is free, or widen gpu.uuids or the node's gpuprof.dev/gpus annotation.";
    GPU_SHARED = "GpuShared",
        "The pod's GPU is shared with other work, which a profiler would slow down and could \
         observe.",
        "Profile on a node that gives out whole GPUs, with no time-slicing, MPS or MIG, or stop \
         the other process. To accept the sharing, set gpu.allowShared, and have an admin set the \
         chart's policy.allowSharedGpus. A plain nsys trace on a MIG instance needs neither.";
    AGENT_UNAVAILABLE = "AgentUnavailable",
        "The node's gpuprof agent is not running or does not answer.",
        "Ask an admin to look at the gpuprof-agent pod on that node.";
    GATE_FAILED = "GateFailed",
        "The agent could not talk to the runner in the session's pod.",
        "Read the pod's log. An admin should check the chart's agent.kubeletDir; sandboxed \
         runtimes hide the pod's socket from the node.";
    NODE_BUSY = "NodeBusy",
        "Another session has the node, or its collectors are still coming back.",
        "Wait. Namespaces take turns, and the sessions of each go in order of arrival.";
    HOURLY_BUDGET_SPENT = "HourlyBudgetSpent",
        "The node has been without monitoring for as long as its hourly budget allows.",
        "Wait: a session that needs a pause starts by itself, on any node that it may use, and \
         holds no GPU until then. An admin can raise the chart's policy.maxPausedSecondsPerHour.";
    TOO_MANY_NODES_PAUSED = "TooManyNodesPaused",
        "As many nodes as the policy allows have their collectors paused.",
        "Wait. Namespaces take turns, and `kubectl get profilingnodes` shows which nodes have a \
         hold. An admin can raise the chart's policy.maxPausedNodes.";
    CLOCKS_NOT_RESET = "ClocksNotReset",
        "A session's profiler may have left a GPU's clocks locked, and the agent could not reset \
         them.",
        "The agent keeps trying. To do it by hand, run `ncu --clock-control reset` on the node as \
         root.";
    PAUSE_NOT_ALLOWED = "PauseNotAllowed",
        "A known collector is in the way, and none of its pause methods can be used here.",
        "Make the change that the finding names.";
    PAUSE_FAILED = "PauseFailed",
        "A collector could not be paused, or pausing it freed nothing.",
        "Check the collector's CounterCollector against how it really runs, and `gpuprof nodes \
         NODE` for other holders.";
    PAUSE_INTERRUPTED = "PauseInterrupted",
        "Something else ended the pause during the run.",
        "Find what changed the label, replaced the pod, started the unit or restarted the \
         collector, such as a GitOps tool, a rollout or a driver upgrade, and create the session \
         again.";
    COUNTERS_KEPT = "CountersKept",
        "A running pod keeps the counters after its hold, in a process that gpuprof will not end.",
        "Stop the profiler in that process, or restart its container. Monitoring comes back then.";
    COLLECTOR_NOT_RESTORED = "CollectorNotRestored",
        "A collector has not been seen to collect since its pause ended. The node takes no \
         sessions until it has.",
        "Get the collector running. If it is meant to stay away, annotate the ProfilingNode with \
         gpuprof.dev/forget-hold=HOLD_ID.";
    RECORD_UNREADABLE = "RecordUnreadable",
        "A record of a pause is corrupt or comes from a later release. It is kept.",
        "Check by hand that the node's collectors run, then delete the record. After a downgrade, \
         upgrade again instead.";
    TIMED_OUT = "TimedOut",
        "The run reached its time limit.",
        "Raise timeoutSeconds, or profile fewer launches or metrics.";
    LOAD_FAILED = "LoadFailed",
        "The command that drives the server failed.",
        "Read its output at the end of the log. If it started before the server was ready, set \
         load.waitFor.";
    OUT_OF_MEMORY = "OutOfMemory",
        "The kernel killed a process of the run for lack of memory.",
        "Raise the container's memory limit: profiling needs more than the program alone, since \
         replay can save GPU memory to the host.";
    CANCELLED = "Cancelled",
        "The session was cancelled.",
        "Create another session to run it again.";
    REPORT_UNREADABLE = "ReportUnreadable",
        "The profiler wrote a report that cannot be summarised.",
        "Look in the log for a crash or a full disk, and run the session again.";
    REPORT_NOT_STORED = "ReportNotStored",
        "The node could not keep the report.",
        "Profile fewer launches or metrics, or delete finished sessions. An admin can raise the \
         chart's storage limits.";
    STORAGE_QUOTA_EXCEEDED = "StorageQuotaExceeded",
        "The namespace's sessions already keep as much as they may.",
        "Download and delete finished sessions, then create this one again. An admin can raise the \
         chart's storage.maxNamespaceMiB.";
    REPORT_LOST = "ReportLost",
        "The session's files are no longer where they were kept.",
        "Run the session again. An admin can set the chart's storage.url, so that reports outlive \
         all of their nodes.";
    NO_SECOND_COPY = "NoSecondCopy",
        "Reports are on one node only, and would be lost with it.",
        "Download them. An admin can set the chart's storage.url, or let the agent run on a \
         lasting node with room: see agent.nodeSelector.";
    STORE_FULL = "StoreFull",
        "The node has no room for more reports.",
        "Delete finished sessions, or free the disk under the chart's agent.stateDir. Or set \
         storage.url or storage.defaultTtlSeconds, or raise storage.maxNodeMiB.";
    ALREADY_RAN = "AlreadyRan",
        "The session was made from a saved one that has already run, so it does not run again.",
        "To run it again, create it under another name, or with `gpuprof run -f`.";
}
