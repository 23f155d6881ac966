//! Images with NVIDIA's real profilers in them, where NVIDIA's own images have them.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use gpuprof_nsight::Nsys;
use serde_json::json;

use crate::oci::{self, Content, Image, Layer};
use crate::{Cluster, Run, images};

/// The release that every node has.
pub const RELEASE: &str = "2025.3";
const VERSION: &str = "2025.3.1";
const TARGET: &str = "target/linux-desktop-glibc_2_11_3-x64";

/// Parts of nsys that are large, and serve other CUDA releases or graphics.
const UNUSED: [&str; 4] = [
    "libcupti.so.10",
    "libcupti.so.11",
    "libsqlite3",
    "libToolsInjectionOpen",
];

/// Adds the files below a folder.
fn add(layer: &mut Layer, from: &Path, to: &Path) -> Result<()> {
    let is_unused = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        UNUSED.iter().any(|it| name.starts_with(it))
    };
    let files = oci::files_below(from, to)?.into_iter();
    layer.extend(files.filter(|(path, _)| !is_unused(path)));
    Ok(())
}

/// Nsight Compute's command line, of a version such as `2025.3.1`, with `ncu` on the PATH.
fn compute_of(version: &str) -> Result<Layer> {
    let real = gpuprof_tools::nsight_root(release_of(version))?;
    let root = Path::new("opt/nvidia/nsight-compute").join(version);
    let ncu = Content::Symlink(Path::new("/").join(&root).join(TARGET).join("ncu"));
    let mut layer = Layer::from([("usr/local/bin/ncu".into(), ncu)]);
    for folder in ["sections", TARGET] {
        add(&mut layer, &real.join(folder), &root.join(folder))?;
    }
    Ok(layer)
}

/// The usual release, and in `/samples` two of NVIDIA's reports from a real GPU.
pub fn compute() -> Result<Layer> {
    let mut layer = compute_of(VERSION)?;
    let samples = gpuprof_tools::nsight_root(RELEASE)?.join("extras/samples");
    for (folder, name) in [
        ("instructionMix", "sobelFloat.ncu-rep"),
        ("sharedBankConflicts", "transposeCoalesced.ncu-rep"),
    ] {
        let sample = Content::Copy(samples.join(folder).join(name));
        layer.insert(Path::new("samples").join(name), sample);
    }
    Ok(layer)
}

fn release_of(version: &str) -> &str {
    version
        .rsplit_once('.')
        .map_or(version, |(release, _)| release)
}

/// These images are large and few tests need them, so a node gets them on demand.
impl Cluster {
    /// Loads [`images::NSIGHT_SYSTEMS`], which is laid out as NVIDIA's `nsight-systems-cli`.
    pub fn load_nsight_systems(&self, node: &str) -> Result<()> {
        let root = format!("opt/nvidia/nsight-systems-cli/{VERSION}");
        self.load_with_nsys(
            node,
            images::NSIGHT_SYSTEMS,
            VERSION,
            &root,
            images::programs()?,
        )
    }

    /// Loads an image with both profilers, laid out as a CUDA image, and returns its name.
    pub fn load_cuda_image(&self, node: &str, version: &str) -> Result<String> {
        let name = format!("localhost/cuda:{version}");
        let root = format!("opt/nvidia/nsight-compute/{version}/host");
        self.load_with_nsys(node, &name, version, &root, compute_of(version)?)?;
        Ok(name)
    }

    fn load_with_nsys(
        &self,
        node: &str,
        name: &str,
        version: &str,
        root: &str,
        more: Layer,
    ) -> Result<()> {
        let note = format!("{}.{node}.loaded", name.replace('/', "-"));
        if self.note(&note).is_some() {
            return Ok(());
        }
        let scratch = tempfile::tempdir_in(&self.state)?;
        let (copy, archive) = (
            scratch.path().join("nsys"),
            scratch.path().join("image.tar"),
        );
        Nsys::find(Some(&gpuprof_tools::nsight_root(release_of(version))?))?.copy_to(&copy)?;
        let mut nsys = Layer::new();
        add(&mut nsys, &copy, root.as_ref())?;
        let image = Image {
            names: vec![name.into()],
            architecture: "amd64",
            layers: vec![images::busybox()?, images::glibc()?, more, nsys],
            config: json!({"Entrypoint": ["/usr/local/bin/workload"]}),
        };
        oci::write(&[image], &archive)?;
        let import = ["ctr", "-n", "k8s.io", "images", "import", "-"];
        self.node(node)
            .command(&import)
            .stdin(File::open(archive)?)
            .text()?;
        self.set_note(&note, "")
    }
}

/// The SQLite export of a report of this release's nsys, as text to search.
pub fn export_timeline(report: &[u8], release: &str) -> Result<String> {
    let dir = tempfile::tempdir()?;
    std::fs::write(dir.path().join("a.nsys-rep"), report)?;
    let nsys = gpuprof_tools::nsight_root(release)?.join("host/target-linux-x64/nsys");
    let mut export = std::process::Command::new(nsys);
    export.args(["export", "--type=sqlite", "a.nsys-rep"]);
    export.current_dir(dir.path()).text()?;
    let bytes = std::fs::read(dir.path().join("a.sqlite"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
