//! Which GPUs a pod was given, and whether it may profile on them.

use std::collections::{BTreeMap, BTreeSet};

use gpuprof_crds::{Grant, accepts};
use gpuprof_diagnosis::{Code, Finding, GpuModes, GpuObservation, GpuReadiness, Owner};

use crate::claim::blocker;
use crate::profiler::Needs;

/// What the node knows of itself and of a pod's GPUs.
#[derive(Clone, Debug, Default)]
pub struct Allocation {
    /// The profiler's releases that need the pause first on this node.
    pub pause_first: Vec<String>,
    pub enabled: bool,
    /// Why the store takes no more from the pod's namespace.
    pub no_room: Option<Finding>,
    /// The driver upgrade or MIG change that is under way.
    pub maintenance: Option<Finding>,
    /// The last probe's findings on the whole node, root cause first.
    pub node_findings: Vec<Finding>,
    /// Why the pod's devices could not be listed.
    pub lookup_error: Option<String>,
    pub pod_uid: String,
    pub own_user_namespace: bool,
    /// The devices of the container's DRA claims.
    pub claimed: Vec<ClaimedDevice>,
    /// The ids of those that the device plugin gave it.
    pub from_plugin: Vec<String>,
    /// The node's GPUs, as last published.
    pub known: Vec<GpuReadiness>,
    /// The UUIDs of those on offer.
    pub offered: Vec<String>,
    /// A new probe of them, since the last may still show a GPU's previous pod.
    pub seen: Vec<GpuObservation>,
    /// That probe's assessment, which could explain why NVML lists no processes.
    pub assessed: Vec<GpuReadiness>,
    /// The owner of each process that computes on a GPU, by PID.
    pub owners: BTreeMap<u32, Owner>,
}

/// A device as its allocator names it.
#[derive(Clone, Debug, PartialEq)]
pub struct ClaimedDevice {
    pub id: String,
    /// The UUID of the MIG instance, if it is one. The GPU's, where that is not known.
    pub instance: Option<String>,
    /// How it is shared with others, if it is and the id does not show that.
    pub shared: Option<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct PodGpu<'a> {
    pub gpu: &'a GpuReadiness,
    /// The ids of the pod's MIG instances on it.
    instances: BTreeSet<String>,
    /// How others share what the pod has of it.
    shared: Option<String>,
}

impl PodGpu<'_> {
    /// What CUDA calls the pod's part of it. The GPU's own UUID stands for its first instance, whoever has that.
    pub fn device(&self) -> String {
        let only = self.instances.first().filter(|_| self.instances.len() == 1);
        let named = only.filter(|id| id.starts_with("MIG-"));
        named.unwrap_or(&self.gpu.uuid).clone()
    }
}

impl Allocation {
    /// Fails if the node cannot take the pod, whichever GPUs that has.
    pub(crate) fn check_node(&self) -> Result<(), Finding> {
        if !self.enabled {
            let summary = "The pod's node is not enabled for profiling.";
            return Err(Finding::new(Code::NO_ELIGIBLE_NODE, summary));
        }
        let no_gpus = self.node_findings.first().filter(|_| self.known.is_empty());
        if let Some(cause) = self.no_room.as_ref().or(no_gpus) {
            return Err(cause.clone());
        }
        if let Some(error) = &self.lookup_error {
            return Err(Finding::from(Code::GPU_NOT_ALLOCATED).with_evidence(error));
        }
        self.maintenance.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn resolve(&self) -> Result<Vec<PodGpu<'_>>, Finding> {
        let from_plugin = self.from_plugin.iter().map(|id| plugins_device(id));
        let mut given: Vec<PodGpu> = Vec::new();
        for device in self.claimed.iter().cloned().chain(from_plugin) {
            let (id, shared) = (device.id, device.shared);
            let Some(gpu) = physical(&id, &self.known, &self.seen) else {
                let evidence = format!("the device {id} belongs to none of the node's GPUs");
                return Err(Finding::from(Code::GPU_NOT_ALLOCATED).with_evidence(evidence));
            };
            match given.iter_mut().find(|earlier| earlier.gpu == gpu) {
                Some(earlier) => {
                    earlier.shared = earlier.shared.take().or(shared);
                    earlier.instances.extend(device.instance);
                }
                None => given.push(PodGpu {
                    gpu,
                    instances: device.instance.into_iter().collect(),
                    shared,
                }),
            }
        }
        if given.is_empty() {
            return Err(Code::GPU_NOT_ALLOCATED.into());
        }
        Ok(given)
    }

    /// Fails unless each GPU is allowed, is the pod's own, and lets a program with this user and these
    /// capabilities read its counters.
    pub(crate) fn check(
        &self,
        given: &[PodGpu],
        grant: &Grant,
        uid: u32,
        capabilities: u64,
    ) -> Result<(), Finding> {
        for PodGpu {
            gpu,
            instances,
            shared,
        } in given
        {
            self.check_choice(&gpu.uuid, grant)?;
            let how = match (shared, instances.first()) {
                _ if grant.allow_shared => None,
                // The pod is there already, and a trace shows and disturbs nothing but its own work.
                _ if grant.attach.is_some() && grant.trace_only => None,
                (Some(how), _) => Some(how.clone()),
                // The hardware keeps instances apart, and a trace takes nothing that they have in common.
                (None, Some(_)) if grant.trace_only => None,
                (None, Some(id)) => Some(format!(
                    "the pod has only a MIG instance ({id}), which allows only a plain trace"
                )),
                (None, None) => self.other_user(&gpu.uuid)?,
            };
            if let Some(how) = how {
                let evidence = format!("{}: {how}", gpu.uuid);
                return Err(Finding::from(Code::GPU_SHARED).with_evidence(evidence));
            }
        }
        if !Needs::granted(grant).counters {
            return Ok(());
        }
        let mut gpus = given.iter().map(|it| it.gpu);
        gpus.try_for_each(|gpu| check_capability(gpu, uid, capabilities, self.own_user_namespace))
    }

    fn check_choice(&self, uuid: &String, grant: &Grant) -> Result<(), Finding> {
        let rule = if !self.offered.contains(uuid) {
            "the node's gpuprof.dev/gpus annotation"
        } else if !accepts(&grant.uuids, uuid) {
            "spec.gpu.uuids"
        } else {
            return Ok(());
        };
        let allocator = match self.claimed[..] {
            [] => "The device plugin",
            _ => "Its own claim",
        };
        let summary = format!("{allocator} gave the pod {uuid}, which {rule} rules out.");
        Err(Finding::new(Code::GPU_NOT_SELECTABLE, summary))
    }

    /// Who else computes on the GPU. Management containers and host programs bypass the allocator, so only the driver knows.
    fn other_user(&self, uuid: &str) -> Result<Option<String>, Finding> {
        let seen = self.seen.iter().find(|seen| seen.id() == uuid);
        let Some(GpuModes {
            compute_pids: Some(pids),
            mps,
            ..
        }) = seen.and_then(|it| it.modes.as_ref())
        else {
            let assessed = self.assessed.iter().find(|gpu| gpu.uuid == uuid);
            return Err(users_unknown(uuid, assessed));
        };
        if *mps {
            return Ok(Some("MPS serves it".into()));
        }
        Ok(pids.iter().find_map(|pid| {
            let owner = match self.owners.get(pid)? {
                Owner::Pod { uid } if *uid == self.pod_uid => return None,
                // It may be another tenant's, so it goes unnamed.
                Owner::Pod { .. } => "another pod",
                Owner::Unit { name } => name,
                Owner::Other => "the node",
            };
            Some(format!("process {pid} of {owner} computes on it"))
        }))
    }
}

/// Which part of a GPU a device plugin's id stands for.
///
/// NVIDIA's plugin gives `GPU-…`, `MIG-…` or on old drivers `MIG-GPU-…/1/0`, with `::N` added for a
/// replica. GKE's gives `nvidia0`, with `/gi0` added for MIG and `/vgpu0` for a replica.
fn plugins_device(id: &str) -> ClaimedDevice {
    let replica = id.split_once("::").or(id.split_once("/vgpu"));
    let part = replica.map_or(id, |(part, _)| part);
    ClaimedDevice {
        id: id.to_owned(),
        instance: (part.starts_with("MIG-") || part.contains('/')).then(|| part.to_owned()),
        shared: replica
            .map(|_| format!("the pod has only a replica under time-slicing or MPS ({id})")),
    }
}

/// The GPU behind a device id.
fn physical<'a>(
    id: &str,
    known: &'a [GpuReadiness],
    seen: &[GpuObservation],
) -> Option<&'a GpuReadiness> {
    let base = id.split([':', '/']).next().unwrap_or_default();
    let has_instance = |gpu: &&GpuObservation| {
        let mut instances = gpu.modes.iter().flat_map(|modes| &modes.mig_devices);
        instances.any(|instance| instance == base)
    };
    let parent = seen.iter().find(has_instance).map(GpuObservation::id);
    let uuid = parent.as_deref().unwrap_or(base.trim_start_matches("MIG-"));
    let minor = base
        .strip_prefix("nvidia")
        .and_then(|minor| minor.parse().ok());
    known
        .iter()
        .find(|gpu| gpu.uuid.eq_ignore_ascii_case(uuid) || (minor.is_some() && gpu.minor == minor))
}

/// Why a GPU whose users are not known is refused. A fault of its own says more than NVML's silence.
fn users_unknown(uuid: &str, gpu: Option<&GpuReadiness>) -> Finding {
    let mut findings = gpu.iter().flat_map(|gpu| &gpu.findings);
    let of_nvml = findings.find(|it| it.code == Code::NVML_UNAVAILABLE);
    let fault = gpu.and_then(blocker).or(of_nvml.cloned());
    match fault.unwrap_or(Code::NVML_UNAVAILABLE.into()) {
        nvml if nvml.code == Code::NVML_UNAVAILABLE => Finding {
            summary: format!("NVML does not say whether other work uses {uuid}."),
            fix: format!(
                "{}\nTo profile anyway, set gpu.allowShared, and have an admin set the chart's policy.allowSharedGpus.",
                nvml.fix
            ),
            ..nvml
        },
        fault => fault,
    }
}

fn check_capability(
    gpu: &GpuReadiness,
    uid: u32,
    capabilities: u64,
    own_user_namespace: bool,
) -> Result<(), Finding> {
    // The driver counts only capabilities in the initial user namespace.
    let (effective, place) = match own_user_namespace {
        true => (0, " in a user namespace"),
        false => (capabilities, ""),
    };
    let Some(needed) = gpu
        .access
        .filter(|access| !access.admits(effective))
        .and_then(|access| access.capability())
    else {
        return Ok(());
    };
    let summary =
        format!("The GPU's counters need CAP_{needed}, and the program would not have it.");
    let evidence = format!("it runs as uid {uid}{place}, with CapEff {capabilities:016x}");
    Err(Finding::new(Code::CAPABILITY_NOT_EFFECTIVE, summary).with_evidence(evidence))
}

#[cfg(test)]
mod tests;
