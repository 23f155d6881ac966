//! Puts nsys on standby, once in a container's life, and finds the variables that lead a program to it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gpuprof_diagnosis::{Code, Finding};
use gpuprof_session::outcome::cut;
use gpuprof_session::wire::SHELL;
use serde::{Deserialize, Serialize};

use super::family;
use super::folder::Folder;

/// The longest that the program waits. Its probes are already counting.
const LIMIT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(10);
const VERDICT: &str = "verdict.json";
const PLACEHOLDER: &str = "placeholder.pid";
/// CUDA and NVTX load the library that these name.
const INJECTIONS: [&str; 2] = ["CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launched {
    pub session: String,
    /// The PID of nsys's daemon.
    pub daemon: i32,
    /// What the program gets on top of its own environment.
    pub variables: BTreeMap<String, String>,
}

/// Whether the program runs under nsys, and if not, why.
pub type Verdict = Result<Launched, Finding>;

pub fn verdict(folder: &Folder) -> Option<Verdict> {
    serde_json::from_slice(&fs::read(folder.file(VERDICT)).ok()?).ok()
}

/// The first verdict stands, so the program and the helper agree even if nsys answers at the last moment.
pub fn settle(folder: &Folder, own: Verdict) -> Verdict {
    let draft = folder.file(&format!("{VERDICT}.{}", std::process::id()));
    let write = || {
        fs::write(&draft, serde_json::to_vec(&own)?)?;
        fs::hard_link(&draft, folder.file(VERDICT))
    };
    let error = write().err().map(|it| it.to_string());
    fs::remove_file(&draft).ok();
    verdict(folder).unwrap_or_else(|| Err(unfit(error.unwrap_or_default())))
}

pub fn await_verdict(folder: &Folder) -> Verdict {
    let until = Instant::now() + LIMIT;
    while Instant::now() < until {
        if let Some(verdict) = verdict(folder) {
            return verdict;
        }
        sleep(POLL);
    }
    let late = format!("nsys had not started after {} s", LIMIT.as_secs());
    settle(folder, Err(unfit(late)))
}

fn unfit(why: impl AsRef<str>) -> Finding {
    Finding::new(Code::TOOL_NOT_FOUND, "The pod is armed, but Nsight Systems could not start, so the program runs without it.")
        .with_evidence(cut(why.as_ref(), 1000))
        .with_fix("Arm the workload with an image that has Nsight Systems. Its own image needs /bin/sh, glibc 2.28 or later and libgcc_s.so.1.")
}

pub fn launch(folder: &Folder) -> Verdict {
    if let Some(library) = std::env::var_os(INJECTIONS[0]).filter(|it| !it.is_empty()) {
        let summary = "The pod is armed, but its program already has another tool, so it runs without Nsight Systems.";
        return Err(Finding::new(Code::INJECTION_FAILED, summary)
            .with_evidence(format!("CUDA_INJECTION64_PATH is {}", library.display()))
            .with_fix("Take that variable out of the container's environment."));
    }
    try_launch(folder).map_err(|error| unfit(format!("{error:#}")))
}

fn try_launch(folder: &Folder) -> Result<Launched> {
    if let Ok(error) = fs::read_to_string(folder.staging_error()) {
        bail!("in the tool's image: {error}");
    }
    if !Path::new(SHELL).exists() {
        bail!("the image has no {SHELL}");
    }
    let name = format!("gpuprof-{:x}", RandomState::new().hash_one(&folder.volume));
    let resident = folder.resident(name)?;
    let runner = std::env::current_exe()?.into();
    let volume = folder.volume.clone().into();
    let hold_place = [runner, "--dir".into(), volume, "hold-place".into()];
    let mut command = resident.launch(&folder.options(), &hold_place)?;
    let log = File::create(folder.file("launch.log"))?;
    let mut nsys = command.stdout(log.try_clone()?).stderr(log).spawn()?;
    let placeholder = loop {
        if let Some(pid) = fs::read_to_string(folder.file(PLACEHOLDER))
            .ok()
            .and_then(|it| it.parse().ok())
        {
            break procfs::process::Process::new(pid)?;
        }
        if let Some(status) = nsys.try_wait()? {
            bail!(
                "nsys ended with {status}: {}",
                fs::read_to_string(folder.file("launch.log"))?.trim()
            );
        }
        sleep(POLL);
    };
    std::thread::spawn(move || nsys.wait());
    let (daemon, port) = match family::listeners()?[..] {
        [(pid, address)] if address.ip().is_loopback() => (pid, address.port()),
        ref other => bail!("it must listen on the loopback address alone, and has {other:?}"),
    };
    let changed = placeholder.environ()?.into_iter();
    let changed = changed.filter(|(name, value)| std::env::var_os(name).as_ref() != Some(value));
    let text =
        |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
    let mut variables: BTreeMap<String, String> = changed.filter_map(text).collect();
    // The second would change how an OpenGL program paces its frames.
    variables.retain(|name, _| !["LD_PRELOAD", "__GL_CONSTANT_FRAME_RATE_HINT"].contains(&&**name));
    let library = variables
        .remove(INJECTIONS[0])
        .context("it gave CUDA no library")?;
    let guard = folder.guard_library().display().to_string();
    let ours = [
        (INJECTIONS[0], guard.clone()),
        (INJECTIONS[1], guard),
        ("NSYS_GUARD_LIBRARY", library),
        ("NSYS_GUARD_DAEMON", format!("/proc/{daemon}/cmdline")),
        ("NSYS_GUARD_PORT", port.to_string()),
    ];
    variables.extend(ours.map(|(name, value)| (name.into(), value)));
    Ok(Launched {
        session: resident.name,
        daemon,
        variables,
    })
}

/// The placeholder that nsys launches. Its session lasts as long as this does.
pub fn hold_place(volume: &Path) -> Result<()> {
    let folder = Folder::new(volume);
    let draft = folder.file("placeholder.draft");
    fs::write(&draft, std::process::id().to_string())?;
    fs::rename(draft, folder.file(PLACEHOLDER))?;
    loop {
        std::thread::park();
    }
}
