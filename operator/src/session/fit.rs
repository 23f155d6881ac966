//! Which capability and which profiler a node needs. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuprof_crds::{ProfilingSessionSpec, SessionPod};
use gpuprof_diagnosis::{Access, Code, Finding};
use serde::Deserialize;

use crate::fleet::digest::{Candidate, Hardware};

/// The nodes that a pod could go to.
#[derive(Default)]
pub struct Eligible {
    pub any: bool,
    /// How many have each kind of hardware.
    pub kinds: Vec<(Arc<Hardware>, usize)>,
}

impl Eligible {
    pub fn of(nodes: &[Candidate]) -> Self {
        let mut kinds: Vec<(Arc<Hardware>, usize)> = Vec::new();
        for gpus in nodes.iter().flat_map(|node| &node.gpus) {
            match kinds
                .iter_mut()
                .find(|(it, _)| Arc::ptr_eq(it, &gpus.hardware))
            {
                Some((_, count)) => *count += 1,
                None => kinds.push((Arc::clone(&gpus.hardware), 1)),
            }
        }
        Self {
            any: !nodes.is_empty(),
            kinds,
        }
    }
}

/// The chart's `tools.ncu` or `tools.nsys`, most preferred first.
#[derive(Clone, Debug)]
pub struct Catalogue(Vec<Entry>);

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Entry {
    version: String,
    image: String,
    #[serde(default)]
    min_driver: u32,
    min_compute_capability: Option<String>,
    max_compute_capability: Option<String>,
}

impl Catalogue {
    pub fn parse(json: &str) -> Result<Self, serde_json::Error> {
        serde_json::from_str(json).map(Self)
    }

    /// With no node, the release that is preferred.
    fn image(&self, version: Option<&str>, node: Option<&Hardware>) -> Result<String, Finding> {
        let asked = |entry: &&Entry| {
            version.is_none_or(|version| numbers(&entry.version).starts_with(&numbers(version)))
        };
        if let Some(entry) = self
            .0
            .iter()
            .filter(asked)
            .find(|entry| node.is_none_or(|node| entry.fits(node)))
        {
            return Ok(entry.image.clone());
        }
        let mut finding = match version.filter(|_| !self.0.iter().any(|entry| asked(&entry))) {
            Some(version) => Finding::new(
                Code::NO_FITTING_TOOL,
                format!("The catalogue has no release {version} of the profiler."),
            ),
            None => Code::NO_FITTING_TOOL.into(),
        };
        if let Some(node) = node {
            let capability = node.compute_capabilities.first().map_or("unknown", |it| it);
            finding = finding.with_evidence(format!(
                "the node has driver {} and compute capability {capability}",
                node.driver.as_deref().unwrap_or("unknown")
            ));
        }
        let offers: Vec<String> = self
            .0
            .iter()
            .map(|entry| format!("{} (driver {} or later)", entry.version, entry.min_driver))
            .collect();
        Err(finding.with_evidence(format!("the catalogue has: {}", offers.join(", "))))
    }
}

impl Entry {
    /// What is unknown rules nothing out.
    fn fits(&self, node: &Hardware) -> bool {
        let mut capabilities = node.compute_capabilities.iter().map(|it| major_minor(it));
        node.driver
            .as_deref()
            .is_none_or(|driver| numbers(driver) >= vec![self.min_driver])
            && capabilities.all(|capability| {
                self.min_compute_capability
                    .as_deref()
                    .is_none_or(|min| capability >= major_minor(min))
                    && self
                        .max_compute_capability
                        .as_deref()
                        .is_none_or(|max| capability <= major_minor(max))
            })
    }
}

/// YAML reads an unquoted 9.0 as 9.
fn major_minor(capability: &str) -> Vec<u32> {
    let mut parts = numbers(capability);
    parts.resize(2, 0);
    parts
}

fn numbers(version: &str) -> Vec<u32> {
    version
        .split('.')
        .map(|part| part.parse().unwrap_or(u32::MAX))
        .collect()
}

pub fn tool_image(
    spec: &ProfilingSessionSpec,
    node: Option<&Hardware>,
    catalogue: &Catalogue,
) -> Result<Option<String>, Finding> {
    let tool = spec.tool.clone().unwrap_or_default();
    if tool.path.is_some() || tool.image.is_some() {
        return Ok(tool.image);
    }
    catalogue.image(tool.version.as_deref(), node).map(Some)
}

/// `pod`, changed as this node needs it.
pub fn for_node(
    spec: &ProfilingSessionSpec,
    node: &Hardware,
    catalogue: &Catalogue,
    pod: &SessionPod,
) -> Result<SessionPod, Finding> {
    let most = node.access.last().filter(|_| spec.needs_counters());
    let access = most.copied().unwrap_or(pod.access);
    Ok(SessionPod {
        access,
        tool_image: tool_image(spec, Some(node), catalogue)?,
        ..pod.clone()
    })
}

/// The first pod: what most of the eligible nodes need, so that it is seldom made again.
pub fn expected(
    spec: &ProfilingSessionSpec,
    eligible: &Eligible,
    catalogue: &Catalogue,
) -> Result<SessionPod, Finding> {
    let guess = SessionPod {
        name: None,
        uid: None,
        attempt: 1,
        access: Access::Open,
        tool_image: tool_image(spec, None, catalogue)?,
        stand_in_shell: false,
    };
    let mut votes: BTreeMap<(Access, Option<String>), usize> = BTreeMap::new();
    for (hardware, count) in &eligible.kinds {
        if let Ok(pod) = for_node(spec, hardware, catalogue, &guess) {
            *votes.entry((pod.access, pod.tool_image)).or_default() += count;
        }
    }
    // Of equals the last wins, so the order is reversed for the least privilege.
    let winner = votes.into_iter().rev().max_by_key(|(_, count)| *count);
    Ok(
        winner.map_or(guess.clone(), |((access, tool_image), _)| SessionPod {
            access,
            tool_image,
            ..guess
        }),
    )
}

/// The pod to try if the namespace refuses the first one's capability, which was only a guess:
/// the session's affinity or GPUs may lead it to a node that needs none.
pub fn without_capability(first: &SessionPod, eligible: &Eligible) -> Option<SessionPod> {
    let mut kinds = eligible.kinds.iter();
    let may_do_without = kinds.any(|(kind, _)| kind.access.contains(&Access::Open));
    (first.attempt == 1 && first.access != Access::Open && may_do_without).then(|| SessionPod {
        access: Access::Open,
        ..first.clone()
    })
}
