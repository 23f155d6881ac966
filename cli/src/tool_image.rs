//! `gpuprof tool-image`: packs this machine's Nsight into a small image.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use gpuprof_crds::ARCHITECTURE;
use gpuprof_nsight::{Ncu, Nsys, Release};
use gpuprof_oci::{Image, files_below, write_compressed};
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::output;

const CHART_VALUES: &str = include_str!("../../charts/gpuprof/values.yaml");

#[derive(clap::Args)]
#[command(
    after_help = "The image has only the files that a session copies, for this machine's architecture. They are NVIDIA's, \
under NVIDIA's licence, so keep it in a registry of your own. The chart values that use it go to standard output.

Examples:
  gpuprof tool-image ncu registry.example.com/ncu > ncu.yaml
  skopeo copy oci-archive:ncu.tar docker://registry.example.com/ncu:2025.3.1
  helm upgrade gpuprof CHART -n gpuprof --reuse-values -f ncu.yaml"
)]
pub struct Args {
    /// The profiler to pack
    tool: Tool,
    /// The image's name in your registry. Its tag is the profiler's release, unless you give one
    #[arg(value_parser = full_name)]
    image: String,
    /// Its install root or its program [default: the newest in PATH and NVIDIA's usual places]
    #[arg(long, value_name = "PATH")]
    from: Option<PathBuf>,
    /// The OCI archive to write [default: ncu.tar or nsys.tar]
    #[arg(long, value_name = "FILE")]
    archive: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Tool {
    Ncu,
    Nsys,
}

pub fn run(args: &Args) -> Result<Answer> {
    let (from, copy) = (args.from.as_deref(), tempfile::tempdir()?);
    let (tool, folder, release) = match args.tool {
        Tool::Ncu => {
            let ncu = Ncu::find(from)?;
            ncu.copy_to(copy.path())?;
            ("ncu", "nsight-compute", ncu.release()?)
        }
        Tool::Nsys => {
            let nsys = Nsys::find(from)?;
            nsys.require_importer()?;
            nsys.copy_to(copy.path())?;
            ("nsys", "nsight-systems", nsys.release()?)
        }
    };
    let name = tagged(&args.image, release);
    // Where NVIDIA's packages put it, and so where the runner looks. That is static, and needs nothing else here.
    let root = format!("opt/nvidia/{folder}/{release}");
    let image = Image {
        names: vec![name.clone()],
        architecture: ARCHITECTURE,
        layers: vec![files_below(copy.path(), Path::new(&root))?],
        config: json!({}),
    };
    let archive = (args.archive.clone()).unwrap_or_else(|| format!("{tool}.tar").into());
    write_compressed(&[image], &archive)?;

    let (path, megabytes) = (archive.display(), archive.metadata()?.len() as f64 / 1e6);
    output::warn(&format!(
        "Wrote {tool} {release} to {path} ({megabytes:.0} MB). Push it:\n  skopeo copy oci-archive:{path} docker://{name}"
    ));
    let values = serde_saphyr::to_string(&values(tool, release, &name, &root)?)?;
    write!(
        io::stdout(),
        "# This replaces the chart's list. Add an entry for nodes that it does not fit.\n{values}"
    )?;
    Ok(Answer::Fine)
}

/// Some runtimes refuse a name with no registry, and others would look for it on Docker Hub.
fn full_name(name: &str) -> Result<String> {
    let (host, rest) = name.split_once('/').unwrap_or_default();
    ensure!(
        host.contains(['.', ':']) || host == "localhost",
        "start it with your registry, as in registry.example.com/ncu"
    );
    let (path, tag) = rest.split_once(':').unwrap_or((rest, "none"));
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && (word.chars()).all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let mut words = host.split(':').chain(path.split('/')).chain([tag]);
    ensure!(
        words.all(is_word) && path == path.to_lowercase(),
        "give REGISTRY/NAME or REGISTRY/NAME:TAG, with NAME in lower case and no digest"
    );
    Ok(name.into())
}

fn tagged(name: &str, release: Release) -> String {
    match name.rsplit_once('/') {
        Some((_, last)) if last.contains(':') => name.into(),
        _ => format!("{name}:{release}"),
    }
}

/// A catalogue of one entry, which fits the same nodes as the chart's nearest release that is no later.
fn values(tool: &str, release: Release, image: &str, root: &str) -> Result<Value> {
    let chart: Value = serde_saphyr::from_str(CHART_VALUES)?;
    let entries = (chart["tools"][tool].as_array()).context("the chart has no catalogue")?;
    let is_no_later = |entry: &&Value| {
        let known = entry["version"].as_str().and_then(|it| it.parse().ok());
        known.is_some_and(|known: Release| known.series() <= release.series())
    };
    let nearest = entries.iter().find(is_no_later).or(entries.last());
    let mut entry = nearest.cloned().unwrap_or_default();
    (entry["version"], entry["image"]) = (json!(release.to_string()), json!(image));
    (entry["path"], entry["architecture"]) = (json!(format!("/{root}")), json!(ARCHITECTURE));
    Ok(json!({"tools": {tool: [entry]}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_needs_a_registry_and_gets_the_release_as_its_tag() {
        let named = |name| full_name(name).map(|it| tagged(&it, Release::new(2025, 3, 1)));
        assert_eq!(named("r.io:5000/a/b").unwrap(), "r.io:5000/a/b:2025.3.1");
        assert_eq!(named("localhost/ncu:V1").unwrap(), "localhost/ncu:V1");
        for (name, complaint) in [
            ("ncu", "your registry"),
            ("team/ncu", "your registry"),
            ("docker://r.io/ncu", "REGISTRY/NAME"),
            ("r.io/", "REGISTRY/NAME"),
            ("r.io/Ncu", "lower case"),
            ("r.io/ncu:", "NAME:TAG"),
            ("r.io/ncu@sha256:0", "no digest"),
        ] {
            let error = named(name).unwrap_err().to_string();
            assert!(error.contains(complaint), "{name}: {error}");
        }
    }

    #[test]
    fn the_entry_asks_for_the_driver_that_its_release_needs() {
        for (release, driver) in [
            ("2026.1.0", 580),
            ("2025.3.0", 580),
            ("2025.2.1", 570),
            ("2023.2.2", 535),
        ] {
            let values = values("ncu", release.parse().unwrap(), "r.io/ncu:1", "opt").unwrap();
            let entry = &values["tools"]["ncu"][0];
            assert_eq!(
                json!([entry["version"], entry["image"], entry["minDriver"]]),
                json!([release, "r.io/ncu:1", driver])
            );
        }
    }
}
