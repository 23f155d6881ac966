//! The profiler releases that the chart offers, and which of them fits a node. No I/O.

use std::collections::BTreeMap;

use gpuprof_diagnosis::{Code, Finding};
use itertools::Itertools;
use serde::Deserialize;

use crate::caches::digest::Hardware;

/// The chart's lists under `tools`, by `Needs::tool`. The most preferred release comes first.
#[derive(Clone, Debug)]
pub struct Catalogue(BTreeMap<String, Vec<Entry>>);

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Entry {
    version: String,
    image: String,
    /// Of the profiler in an image that has all it needs there, as those of `gpuprof tool-image` do.
    path: Option<String>,
    /// Of an image that has only one.
    architecture: Option<String>,
    #[serde(default)]
    min_driver: u32,
    min_compute_capability: Option<String>,
    max_compute_capability: Option<String>,
}

impl Catalogue {
    pub fn parse(json: &str) -> Result<Self, serde_json::Error> {
        serde_json::from_str(json).map(Self)
    }

    /// The release that the catalogue says this image has.
    pub fn version_in(&self, tool: &str, image: &str) -> Option<&str> {
        Some(&self.entry(tool, image)?.version)
    }

    /// Where the profiler is, if it can run from this image as it is.
    pub fn path_in(&self, tool: &str, image: &str) -> Option<&str> {
        self.entry(tool, image)?.path.as_deref()
    }

    fn entry(&self, tool: &str, image: &str) -> Option<&Entry> {
        self.0.get(tool)?.iter().find(|entry| entry.image == image)
    }

    /// The image of the first release that matches `version` and fits `node`, each where it is given.
    pub fn image(
        &self,
        tool: &str,
        version: Option<&str>,
        node: Option<&Hardware>,
    ) -> Result<String, Finding> {
        let entries = self.0.get(tool).into_iter().flatten();
        let mut asked = entries.clone().filter(|entry| {
            version.is_none_or(|version| numbers(&entry.version).starts_with(&numbers(version)))
        });
        if let Some(entry) = (asked.clone()).find(|entry| node.is_none_or(|it| entry.fits(it))) {
            return Ok(entry.image.clone());
        }
        let mut finding = match version.filter(|_| asked.next().is_none()) {
            Some(version) => Finding::new(
                Code::NO_FITTING_TOOL,
                format!("The catalogue has no release {version} of the profiler."),
            ),
            None => Code::NO_FITTING_TOOL.into(),
        };
        if let Some(node) = node {
            let capability = node.compute_capabilities.first().map_or("unknown", |it| it);
            finding = finding.with_evidence(format!(
                "the node ({}) has driver {} and compute capability {capability}",
                node.architecture.as_deref().unwrap_or("unknown"),
                node.driver.as_deref().unwrap_or("unknown")
            ));
        }
        let offers = entries.map(Entry::offer).join(", ");
        Err(finding.with_evidence(format!("the catalogue has: {offers}")))
    }
}

impl Entry {
    fn offer(&self) -> String {
        let gpus = match (&self.min_compute_capability, &self.max_compute_capability) {
            (Some(min), Some(max)) => format!(", compute capability {min} to {max}"),
            (Some(min), None) => format!(", compute capability from {min}"),
            (None, Some(max)) => format!(", compute capability up to {max}"),
            (None, None) => String::new(),
        };
        let (version, driver) = (&self.version, self.min_driver);
        let only = self.architecture.iter().map(|it| format!(", only {it}"));
        format!(
            "{version} (driver {driver} or later{gpus}{})",
            String::from_iter(only)
        )
    }

    /// What is unknown of the node rules no release out.
    fn fits(&self, node: &Hardware) -> bool {
        let min = self.min_compute_capability.as_deref().map(major_minor);
        let max = self.max_compute_capability.as_deref().map(major_minor);
        let mut capabilities = node.compute_capabilities.iter().map(|it| major_minor(it));
        let architectures = self.architecture.as_ref().zip(node.architecture.as_ref());
        architectures.is_none_or(|(ours, its)| ours == its)
            && (node.driver.iter()).all(|driver| numbers(driver) >= vec![self.min_driver])
            && capabilities
                .all(|it| min.iter().all(|min| it >= *min) && max.iter().all(|max| it <= *max))
    }
}

/// Fills in a missing minor, since YAML reads an unquoted 9.0 as 9.
fn major_minor(capability: &str) -> Vec<u32> {
    let mut parts = numbers(capability);
    parts.resize(2, 0);
    parts
}

fn numbers(version: &str) -> Vec<u32> {
    let parts = version.split('.');
    parts.map(|part| part.parse().unwrap_or(u32::MAX)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_gets_an_image_of_its_own_architecture() {
        let only = |it: &str| json!({"version": "2025.3", "image": it, "architecture": it});
        let image = |entries: &[_], architecture: &str| {
            let node = Hardware {
                architecture: Some(architecture.into()),
                ..Hardware::default()
            };
            let catalogue = Catalogue::parse(&json!({"ncu": entries}).to_string()).unwrap();
            catalogue.image("ncu", None, Some(&node))
        };
        let both = json!({"version": "2025.1", "image": "both"});
        for wanted in ["amd64", "arm64"] {
            assert_eq!(
                image(&[only("amd64"), only("arm64")], wanted).unwrap(),
                wanted
            );
        }
        assert_eq!(image(&[only("amd64"), both], "arm64").unwrap(), "both");
        let evidence = image(&[only("amd64")], "arm64").unwrap_err().evidence;
        assert!(
            evidence.contains("(arm64)") && evidence.contains("only amd64"),
            "{evidence}"
        );
    }
}
