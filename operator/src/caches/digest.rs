//! What the indexes keep of each node. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use gpuprof_crds::{ENABLED, GPUS_ANNOTATION, PROFILING_LABEL, ProfilingNodeStatus};
use gpuprof_diagnosis::Access;
use kube::ResourceExt;

use crate::objects::NodeMeta;

pub const HOSTNAME: &str = "kubernetes.io/hostname";

/// Labels as sorted hashes, since a GPU node has about a hundred. The scheduler checks the real ones.
#[derive(Debug, Default, PartialEq)]
pub struct LabelHashes(Box<[u64]>);

impl LabelHashes {
    pub fn of(labels: &BTreeMap<String, String>) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let mut hashes: Box<[u64]> = labels.iter().map(|it| HASHER.hash_one(it)).collect();
        hashes.sort_unstable();
        Self(hashes)
    }

    pub fn include(&self, wanted: &Self) -> bool {
        wanted.0.iter().all(|it| self.0.binary_search(it).is_ok())
    }
}

/// A Node that may be profiled on.
#[derive(Debug, Default, PartialEq)]
pub struct EnabledNode {
    pub name: String,
    pub hostname: Option<String>,
    pub labels: LabelHashes,
    /// Its `gpuprof.dev/gpus` annotation.
    pub offer: Option<String>,
}

impl EnabledNode {
    pub fn of(node: &NodeMeta) -> Option<Arc<Self>> {
        (node.labels().get(PROFILING_LABEL)? == ENABLED).then(|| {
            Arc::new(Self {
                name: node.name_any(),
                hostname: node.labels().get(HOSTNAME).cloned(),
                labels: LabelHashes::of(node.labels()),
                offer: node.annotations().get(GPUS_ANNOTATION).cloned(),
            })
        })
    }
}

/// What decides a pod's capability and profiler. A fleet has few kinds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hardware {
    pub driver: Option<String>,
    pub architecture: Option<String>,
    pub compute_capabilities: BTreeSet<String>,
    pub access: BTreeSet<Access>,
    pub image_volumes: bool,
}

impl Hardware {
    pub fn of(node: &ProfilingNodeStatus) -> Self {
        let gpus = || node.gpus.iter();
        Self {
            driver: node.driver.clone(),
            architecture: node.architecture.clone(),
            compute_capabilities: gpus()
                .filter_map(|it| it.compute_capability.clone())
                .collect(),
            access: gpus().filter_map(|gpu| gpu.access).collect(),
            image_volumes: node.image_volumes,
        }
    }
}

/// One copy of each kind of hardware, so that kinds can be compared with `Arc::ptr_eq`.
#[derive(Default)]
pub struct HardwareKinds(HashSet<Arc<Hardware>>);

/// The GPUs of a node that has some.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpus {
    pub hardware: Arc<Hardware>,
    /// Each one's UUID and device minor.
    pub ids: Arc<[(Box<str>, Option<u32>)]>,
}

impl Gpus {
    pub fn of(node: &ProfilingNodeStatus, kinds: &mut HardwareKinds) -> Option<Self> {
        if node.gpus.is_empty() {
            return None;
        }
        let hardware = Hardware::of(node);
        let hardware = (kinds.0.get(&hardware).cloned()).unwrap_or_else(|| hardware.into());
        kinds.0.insert(Arc::clone(&hardware));
        let ids = (node.gpus.iter()).map(|gpu| (gpu.uuid.as_str().into(), gpu.minor));
        Some(Self {
            hardware,
            ids: ids.collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_include_a_selector_only_with_each_of_its_values() {
        let of = |pairs: &[(&str, &str)]| {
            LabelHashes::of(&pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect())
        };
        let node = of(&[("pool", "a100"), ("zone", "b")]);
        assert!(node.include(&of(&[])) && node.include(&of(&[("zone", "b")])));
        assert!(!node.include(&of(&[("zone", "b"), ("pool", "l20")])));
        assert!(!node.include(&of(&[("poola", "100")])));
    }
}
