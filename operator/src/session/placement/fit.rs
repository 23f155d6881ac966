//! What a session requires of a node, and which capability and profiler its pod needs there.

use std::collections::BTreeMap;

use gpuprof_crds::{ProfilingSession, ProfilingSessionSpec, SessionPod, accepts, offers};
use gpuprof_diagnosis::{Access, Code, Finding};
use gpuprof_session::profiler::{Needs, Profiler};
use k8s_openapi::api::core::v1::Pod;

use super::candidates::Eligible;
use super::scheduler::requested;
use crate::caches::digest::Hardware;
use crate::catalogue::Catalogue;
use crate::session::pod::draft::GPU_RESOURCE;

/// What the session's profiler needs.
pub fn needs_of(spec: &ProfilingSessionSpec) -> Needs {
    let profiler = Profiler::chosen(spec.ncu.as_ref(), spec.nsys.as_ref(), spec.manual.is_some());
    profiler.needs(&spec.effective_capture())
}

pub struct Requirements<'a> {
    pub session: &'a ProfilingSession,
    /// Those of its profiler.
    pub needs: Needs,
    catalogue: &'a Catalogue,
}

impl<'a> Requirements<'a> {
    pub fn of(session: &'a ProfilingSession, catalogue: &'a Catalogue) -> Self {
        Self {
            needs: needs_of(&session.spec),
            session,
            catalogue,
        }
    }

    pub fn uuids(&self) -> &[String] {
        self.session.spec.gpu.as_ref().map_or(&[], |gpu| &gpu.uuids)
    }

    /// Whether the session may get this GPU, on a node whose `gpuprof.dev/gpus` annotation is `offer`.
    pub fn accepts_gpu(&self, offer: Option<&str>, uuid: &str, minor: Option<u32>) -> bool {
        accepts(self.uuids(), uuid) && offers(offer, uuid, minor)
    }

    pub fn accepts_sharing(&self) -> bool {
        (self.session.spec.gpu.iter()).any(|gpu| gpu.allow_shared == Some(true))
    }

    /// None if the profiler is in the workload's own image.
    pub fn tool_image(&self, node: Option<&Hardware>) -> Result<Option<String>, Finding> {
        let tool = self.session.spec.tool.clone().unwrap_or_default();
        if tool.path.is_some() || tool.image.is_some() {
            return Ok(tool.image);
        }
        (self
            .catalogue
            .image(self.needs.tool, tool.version.as_deref(), node))
        .map(Some)
    }

    /// `pod`, changed as this node needs it.
    pub fn on_node(&self, node: &Hardware, pod: &SessionPod) -> Result<SessionPod, Finding> {
        let most = node.access.last().filter(|_| self.needs.counters);
        let tool_image = self.tool_image(Some(node))?;
        Ok(SessionPod {
            access: most.copied().unwrap_or(pod.access),
            // A copy works everywhere, so no pod is made again to save one.
            tool_mounted: pod.tool_mounted && node.image_volumes && self.can_mount(&tool_image),
            tool_image,
            ..pod.clone()
        })
    }

    fn can_mount(&self, image: &Option<String>) -> bool {
        let has_own_path = (self.session.spec.tool.iter()).any(|it| it.path.is_some());
        let path = |image| self.catalogue.path_in(self.needs.tool, image);
        !has_own_path && image.as_deref().and_then(path).is_some()
    }

    /// What most of the eligible nodes need, so that the pod seldom has to be made again.
    pub fn first_pod(&self, eligible: &Eligible) -> Result<SessionPod, Finding> {
        let mut first = SessionPod {
            name: None,
            uid: None,
            attempt: 1,
            access: Access::Open,
            tool_image: self.tool_image(None)?,
            tool_mounted: false,
            stand_in_shell: false,
        };
        let mut votes: BTreeMap<(Access, Option<String>), usize> = BTreeMap::new();
        for (hardware, count) in &eligible.kinds {
            if let Ok(pod) = self.on_node(hardware, &first) {
                *votes.entry((pod.access, pod.tool_image)).or_default() += count;
            }
        }
        // `max_by_key` takes the last of equals, which in reverse is the least privilege.
        if let Some((winner, _)) = votes.into_iter().rev().max_by_key(|(_, count)| *count) {
            (first.access, first.tool_image) = winner;
            first.tool_mounted = self.can_mount(&first.tool_image)
                && eligible.kinds.iter().all(|(kind, _)| kind.image_volumes);
        }
        Ok(first)
    }

    /// Replaces a cause that advises waiting, if no node would fit the pod even with all its GPUs free.
    pub fn explain_size(&self, cause: Finding, pod: &Pod, eligible: &Eligible) -> Finding {
        let is_vague = [Code::UNSCHEDULABLE, Code::NO_ELIGIBLE_NODE].contains(&cause.code);
        let wanted = requested(pod, GPU_RESOURCE);
        match eligible.most_gpus {
            // Under time-slicing a node gives out more GPUs than it has.
            Some(most) if is_vague && (most as u64) < wanted && !self.accepts_sharing() => {
                let summary = format!(
                    "The pod asks for {wanted} GPUs, but the largest enabled node that it may use has {most}."
                );
                // The session still waits, since an autoscaler may add a node from a pool that has none now.
                Finding::new(Code::NO_ELIGIBLE_NODE, summary).with_fix(format!(
                    "Set gpu.count to at most {most}: a session runs on one node. Or ask an admin to enable a larger node, or a pool that an autoscaler can grow."
                ))
            }
            _ => cause,
        }
    }
}

/// The pod to retry with if the namespace refuses the first one's capability, which was only a guess:
/// the session's affinity or GPUs may lead it to a node that needs none.
pub fn without_capability(first: &SessionPod, eligible: &Eligible) -> Option<SessionPod> {
    let mut kinds = eligible.kinds.iter();
    let may_do_without = kinds.any(|(kind, _)| kind.access.contains(&Access::Open));
    (first.attempt == 1 && first.access != Access::Open && may_do_without).then(|| SessionPod {
        access: Access::Open,
        ..first.clone()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::session::tests::{config, eligible, first_pod, hardware, plain};

    #[test]
    fn the_profiler_fits_the_driver_and_the_gpu_or_the_session_says_that_none_does() {
        let (session, config) = (plain(Value::Null), config());
        let image = |driver, capability| {
            Requirements::of(&session, &config.catalogue)
                .on_node(&hardware(driver, capability, "Open"), &first_pod())
                .map(|pod| pod.tool_image.unwrap())
        };
        assert_eq!(image("580.82.07", "10.0").unwrap(), "new");
        assert_eq!(image("580.82.07", "7.0").unwrap(), "old");
        assert_eq!(image("550.127.08", "8.9").unwrap(), "old");
        let none = image("570.86.15", "10.0").unwrap_err();
        assert_eq!(none.code, Code::NO_FITTING_TOOL);
        assert!(
            none.evidence
                .contains("driver 570.86.15 and compute capability 10.0"),
            "{none:?}"
        );
        let offer = "2024.3.2 (driver 535 or later, compute capability up to 9.0)";
        assert!(none.evidence.contains(offer), "{none:?}");
    }

    #[test]
    fn a_refused_capability_is_left_out_only_on_a_guess_and_if_some_node_needs_none() {
        let [strict, open] = ["Perfmon", "Open"].map(|access| hardware("580.1", "8.9", access));
        let mixed = [(strict, 2), (open, 1)];
        let second = |pod, nodes| without_capability(&pod, &eligible(nodes)).map(|pod| pod.access);
        assert_eq!(second(first_pod(), &mixed), Some(Access::Open));
        assert_eq!(second(first_pod(), &mixed[..1]), None);
        let remade = SessionPod {
            attempt: 2,
            ..first_pod()
        };
        assert_eq!(second(remade, &mixed), None);
    }

    #[test]
    fn only_a_pod_that_is_larger_than_every_node_is_told_so() {
        let (session, config) = (plain(Value::Null), config());
        let said = |code: Code, wanted: u32, most_gpus| {
            let main = json!({"name": "main", "resources": {"limits": {GPU_RESOURCE: wanted.to_string()}}});
            let pod = from_value(json!({"spec": {"containers": [main]}})).unwrap();
            let nodes = Eligible {
                most_gpus,
                ..Eligible::default()
            };
            let cause = Requirements::of(&session, &config.catalogue).explain_size(
                code.clone().into(),
                &pod,
                &nodes,
            );
            (cause != code.into()).then_some(cause.summary)
        };
        let summary = said(Code::UNSCHEDULABLE, 8, Some(4)).unwrap();
        assert!(summary.contains("for 8 GPUs") && summary.ends_with("has 4."));
        assert_eq!(said(Code::UNSCHEDULABLE, 4, Some(4)), None);
        assert_eq!(said(Code::UNSCHEDULABLE, 8, None), None);
        assert_eq!(said(Code::POD_QUEUED, 8, Some(4)), None);
    }
}
