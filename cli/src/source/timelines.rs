//! Timelines on disk: a file, or a folder with one for each member of a job.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpuprof_nsight::{
    Fold, MemberSummary, Nsys, Summary, is_communication, is_timeline, written_by,
};
use gpuprof_results::recording::Recording;
use gpuprof_session::wire::FileKind;
use gpuprof_timeline::{Error, Timeline, Trace, is_trace};
use itertools::Itertools;

use crate::output;

const START_BYTES: u64 = 1 << 16;

/// None if `path` is something else, such as a download with its summary.
/// Only with `kept` are the events kept, since a job's can fill the memory.
pub fn load(
    path: &Path,
    nsys: Option<&Path>,
    mut kept: Option<&mut Vec<Recording>>,
) -> Result<Option<Summary>> {
    if path.join(FileKind::Summary.file_name()).exists() {
        return Ok(None);
    }
    let mut members = Vec::new();
    each(path, nsys, lacks_kernels, |recording| {
        let pod = recording.member.clone().unwrap_or_default();
        let summary = Summary::of_trace(&recording.trace);
        members.push((pod, summary));
        if let Some(kept) = &mut kept {
            kept.push(recording);
        }
    })?;
    if members.len() < 2 {
        return Ok(members.pop().map(|(_, summary)| summary));
    }
    let timelines = members.iter().filter_map(|(_, it)| it.timeline.as_ref());
    ensure!(
        Timeline::ran_together(&timelines.collect_vec()),
        "its {} timelines are not of one job, since they ran at different times or repeat a rank: name the files, as with {}",
        members.len(),
        path.join("*").display()
    );
    let mut fold = Fold::default();
    for (pod, summary) in members {
        let member = MemberSummary {
            pod,
            ..MemberSummary::default()
        };
        fold.add(member, Some(summary));
    }
    // Files are no pods, and the timeline names them.
    Ok(Some(Summary {
        members: Vec::new(),
        ..fold.finish()
    }))
}

/// The events of a file, or of each timeline in a folder. A failed member's report may be damaged.
pub fn events(path: &Path, nsys: Option<&Path>) -> Result<Vec<Recording>> {
    let mut recordings = Vec::new();
    each(path, nsys, is_unsound, |recording| {
        recordings.push(recording)
    })?;
    Ok(recordings)
}

fn each(
    path: &Path,
    nsys: Option<&Path>,
    may_be_left_out: fn(&anyhow::Error) -> bool,
    mut visit: impl FnMut(Recording),
) -> Result<()> {
    if !path.is_dir() {
        if holds_events(path) {
            let (member, trace) = (None, read(path, nsys)?);
            visit(Recording { member, trace });
        }
        return Ok(());
    }
    let (files, mut found) = (in_folder(path)?, false);
    for file in &files {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        match read(file, nsys) {
            Ok(trace) => {
                let member = pod_of(&name).or((files.len() > 1).then_some(&name));
                let member = member.map(Into::into);
                visit(Recording { member, trace });
                found = true;
            }
            Err(error) if files.len() > 1 && may_be_left_out(&error) => {
                output::warn(&format!("Left out {name}: {error:#}"));
            }
            Err(error) => return Err(error.context(name.into_owned())),
        }
    }
    if !found && !files.is_empty() {
        bail!("no timeline in it holds a kernel");
    }
    Ok(())
}

/// A launcher may have been recorded beside its ranks.
fn lacks_kernels(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(gpuprof_nsight::Error::Timeline(Error::NoKernels(_)))
    )
}

fn is_unsound(error: &anyhow::Error) -> bool {
    use gpuprof_nsight::Error::{Damaged, Timeline};
    matches!(error.downcast_ref(), Some(Damaged { .. } | Timeline(_)))
}

/// A session's reports start with their pods' names.
fn pod_of(file: &str) -> Option<&str> {
    let pod = file.strip_suffix(FileKind::Timeline.file_name());
    let pod = pod.map(|pod| pod.trim_end_matches(['.', '-', '_']));
    pod.filter(|pod| !pod.is_empty())
}

/// With `rank2` before `rank10`. `nsys stats` leaves an export beside a report, and only one of them counts.
fn in_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.map_ok(|entry| entry.path());
    let mut files: Vec<_> = entries.try_collect()?;
    let is_other_gzip = |file: &Path| {
        let name = file.to_string_lossy();
        name.ends_with("gz") && !name.ends_with(".json.gz")
    };
    files.retain(|file| !is_other_gzip(file) && holds_events(file));
    let written = |file: &Path| file.metadata().and_then(|it| it.modified()).ok();
    let repeats = files.iter().filter_map(|report| {
        let export = report.with_extension("sqlite");
        let has_both = report.extension()? == "nsys-rep" && files.contains(&export);
        let is_stale = written(&export) < written(report);
        has_both.then(|| if is_stale { export } else { report.clone() })
    });
    let repeats = repeats.collect_vec();
    files.retain(|file| !repeats.contains(file));
    files.sort_by_key(|file| (file.as_os_str().len(), file.clone()));
    Ok(files)
}

/// Nothing is taken from a pipe, which another reader may need whole.
fn start_of(file: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    if let Some(Ok(file)) = file.is_file().then(|| File::open(file)) {
        // Whoever reads it in earnest says what is wrong.
        file.take(START_BYTES).read_to_end(&mut start).ok();
    }
    start
}

fn holds_events(file: &Path) -> bool {
    let start = start_of(file);
    is_timeline(&start) || is_trace(&start)
}

fn read(file: &Path, nsys: Option<&Path>) -> Result<Trace> {
    if !is_timeline(&start_of(file)) {
        let trace = gpuprof_timeline::read(file, is_communication);
        return Ok(trace.map_err(gpuprof_nsight::Error::from)?);
    }
    let nsys = Nsys::find(nsys).with_context(|| {
        let release = written_by(file).map(|release| format!(" {release} or later"));
        format!(
            "reading a timeline needs Nsight Systems{} (see --nsys), unless you give its SQLite export",
            release.unwrap_or_default()
        )
    })?;
    let tmp = tempfile::tempdir().context("cannot make a temporary folder")?;
    Ok(nsys.read(file, tmp.path())?)
}
