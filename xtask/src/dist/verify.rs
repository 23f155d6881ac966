//! Installs a release as its users would, outside the checkout, and runs it on simulated GPUs.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use gpuprof_testbed::images::WORKLOAD;
use gpuprof_testbed::{Cluster, Host, Machine, Registry, Run, build};
use gpuprof_tools::Architecture::Amd64;
use gpuprof_tools::Purpose;
use serde_json::Value;

use super::{Release, VERSION, readme};
use crate::cross::build_for_old_glibc;

/// Runs its arguments with the loader and libraries in `$0` in place of this machine's. That loader does not know
/// Debian's folder, where the driver's libraries are.
const ON_OLD_GLIBC: &str = r#"mount --bind "$0/ld-linux-x86-64.so.2" /lib64/ld-linux-x86-64.so.2 &&
    LD_LIBRARY_PATH="$0:$LIBRARIES:/usr/lib/x86_64-linux-gnu" exec "$@""#;

/// The cluster cannot pull NVIDIA's images, so it needs these values' tools.
const DEMO_VALUES: &str = "e2e/demo/values.yaml";

pub fn run(cluster: &Cluster, release: &Release) -> Result<()> {
    gpuprof_tools::install(Purpose::Installing)?;
    let home = tempfile::tempdir()?;
    let home = home.path();
    Command::new("tar")
        .arg("-xf")
        .arg(&release.archive)
        .current_dir(home)
        .text()?;
    if release.has_arm64 {
        under_qemu(&release.image)?;
        eprintln!("ok: the image's arm64 programs start under qemu, with the image's libraries");
    }
    Cluster::build()?;
    cluster.up_released("")?;
    from_the_readme(cluster, home)?;
    eprintln!("ok: after the README's steps, the nodes pull the image and kubectl runs a session");

    for node in Cluster::NODES {
        let import = ["ctr", "-n", "k8s.io", "images", "import", "-"];
        cluster
            .node(node)
            .command(&import)
            .stdin(File::open(&release.image)?)
            .text()?;
    }
    let defaults = cluster
        .helm(&["show", "values"])
        .arg(&release.chart)
        .text()?;
    let repository = defaults
        .lines()
        .find_map(|it| it.strip_prefix("  repository: "));
    let image = format!(
        "--set=image.tag=,image.repository={}",
        repository.unwrap_or_default()
    );
    let mut install = cluster.helm(&[
        "install",
        "gpuprof",
        "-ngpuprof",
        "--wait",
        &image,
        "--values",
    ]);
    install
        .arg(build::root().join(DEMO_VALUES))
        .arg(&release.chart)
        .current_dir(home)
        .text()?;
    cluster.helm(&["test", "gpuprof", "-ngpuprof"]).text()?;
    eprintln!("ok: the packaged chart and the image pass helm test");

    let mut unpacked = cluster.command("unshare");
    unpacked.args(["--mount", "sh", "-c", ON_OLD_GLIBC]);
    unpacked
        .arg(Amd64.old_glibc()?.join("lib64"))
        .arg(home.join("gpuprof"));
    session(
        unpacked.env("LIBRARIES", old_compiler_libraries()?),
        home,
        "unpacked",
    )?;
    eprintln!("ok: the archive's CLI runs a session on glibc 2.28");
    canary(home)?;
    eprintln!("ok: its test kernel is profiled on glibc 2.28");

    build::cargo()
        .args([
            "install",
            "--locked",
            "--debug",
            "gpuprof",
            "--version",
            VERSION,
            "--git",
        ])
        .arg(format!("file://{}", build::root().display()))
        .arg("--root")
        .arg(home)
        .current_dir(home)
        .show()?;
    session(
        &mut cluster.command(home.join("bin/gpuprof")),
        home,
        "installed",
    )?;
    eprintln!("ok: the CLI from cargo install --git runs a session");
    Ok(())
}

fn under_qemu(image: &Path) -> Result<()> {
    let (blobs, root) = (tempfile::tempdir()?, tempfile::tempdir()?);
    Command::new("skopeo")
        .args(["--override-arch=arm64", "copy"])
        .arg(format!("oci-archive:{}", image.display()))
        .arg(format!("dir:{}", blobs.path().display()))
        .text()?;
    let manifest: Value = serde_json::from_slice(&fs::read(blobs.path().join("manifest.json"))?)?;
    for layer in manifest["layers"].as_array().into_iter().flatten() {
        let digest = layer["digest"].as_str().unwrap_or_default();
        let blob = blobs.path().join(digest.trim_start_matches("sha256:"));
        let mut tar = Command::new("tar");
        tar.arg("-xf").arg(blob).current_dir(&root).text()?;
    }
    for program in fs::read_dir(root.path().join("usr/local/bin"))? {
        let mut qemu = Command::new("qemu-aarch64");
        qemu.arg("-L").arg(root.path()).arg(program?.path());
        let help = qemu.arg("--help").text()?;
        ensure!(help.contains("Usage:"), "{qemu:?} said {help}");
    }
    Ok(())
}

fn uninstall(cluster: &Cluster) -> Result<()> {
    let mut uninstall = cluster.helm(&["uninstall", "gpuprof", "-ngpuprof", "--wait"]);
    uninstall.text().map(drop)
}

fn from_the_readme(cluster: &Cluster, home: &Path) -> Result<()> {
    uninstall(cluster)?;
    for undo in [
        &["delete", "namespace", "gpuprof"][..],
        &["delete", "--filename=charts/gpuprof/crds"],
        &["label", "node", "node1", "gpuprof.dev/profiling-"],
    ] {
        cluster.kubectl(undo).text()?;
    }
    let registry = Registry::public(cluster)?;
    readme::install(cluster, &registry, home)?;
    let image = format!(
        "--set=image.tag=,image.repository={}/gpuprof",
        registry.address
    );
    let mut upgrade = cluster.helm(&["upgrade", "gpuprof", "charts/gpuprof", "-ngpuprof"]);
    upgrade
        .args(["--wait", &image, "--values", DEMO_VALUES])
        .text()?;
    cluster.helm(&["test", "gpuprof", "-ngpuprof"]).text()?;

    let mut plugin = cluster.command(gpuprof_tools::kubernetes("kubectl")?);
    plugin.env("PATH", home.join(".cargo/bin")).arg("gpuprof");
    session(&mut plugin, home, "plugin")?;
    // Its hook runs the image, so it needs the registry too.
    uninstall(cluster)
}

/// This machine's libgcc_s may need a later glibc.
fn old_compiler_libraries() -> Result<String> {
    Ok(gpuprof_tools::cache()?
        .join("glibc-2.28/lib")
        .display()
        .to_string())
}

fn session(cli: &mut Command, home: &Path, name: &str) -> Result<()> {
    cli.args([
        "run",
        "-ndefault",
        "--name",
        name,
        "--image",
        WORKLOAD,
        "--",
        "workload",
    ]);
    cli.current_dir(home).text()?;
    let report = fs::read(home.join(name).join("report.ncu-rep"))?;
    ensure!(report.starts_with(b"NVR"), "{name} has no report");
    Ok(())
}

/// The real ncu and libcuda need no newer glibc, but the simulated GPU's library is built for it.
fn canary(home: &Path) -> Result<()> {
    let library = "libsimulated_gpu.so";
    let built = build_for_old_glibc("gpuprof-simulator-gpu")?.join(library);
    let host = Host::start(&Machine::two_l20s())?;
    let mut mount = host.command("mount");
    mount.arg("--bind").arg(built);
    mount
        .arg(Path::new("/usr/lib/x86_64-linux-gnu").join(library))
        .text()?;
    let mut doctor = host.command("unshare");
    doctor
        .args(["--mount", "sh", "-c", ON_OLD_GLIBC])
        .arg(Amd64.old_glibc()?.join("lib64"));
    doctor
        .arg(home.join("gpuprof"))
        .args(["doctor", "--prove", "--ncu"])
        .arg(host.ncu()?);
    doctor.env("LIBRARIES", old_compiler_libraries()?);
    let output = doctor.output()?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(said.contains("profiled a test kernel"), "{said}");
    Ok(())
}
