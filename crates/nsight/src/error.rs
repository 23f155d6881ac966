//! What can go wrong with either tool, and which cause a user is shown for it.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use gpuprof_crds::options::InvalidOptions;
use gpuprof_diagnosis::{Code, Finding};

use crate::Summary;
use crate::ncu_report::fault::Fault;
use crate::release::Release;

/// Why a tool cannot be found, cannot start as asked, or cannot read a report.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{title} is not in {places}")]
    NotInstalled {
        title: &'static str,
        places: &'static str,
    },
    #[error("{} is no {title} for {}: give its install root or its {program}", path.display(), std::env::consts::ARCH)]
    NotFoundAt {
        path: PathBuf,
        title: &'static str,
        program: &'static str,
    },
    #[error("cannot use {}: {error}", path.display())]
    Unusable { path: PathBuf, error: io::Error },
    #[error("{} does not work here: {output}", path.display())]
    Broken { path: PathBuf, output: String },
    #[error("ncu cannot inject itself from {}, which holds a space or a colon: move it", .0.display())]
    AwkwardPath(PathBuf),
    #[error("nsys could record but not write a report, since its importer does not start: {0}")]
    NoImporter(String),
    #[error(
        "the environment, and any secret in it, cannot be taken out of this nsys's reports: {0}"
    )]
    NotRedacted(String),

    #[error(transparent)]
    Options(#[from] InvalidOptions),
    #[error("{tool} refuses these options: {output}")]
    Refused { tool: String, output: String },
    #[error("ncu knows no {0}, on any GPU")]
    UnknownMetrics(String),
    #[error("there is no program to profile")]
    NoProgram,
    #[error("the profiler would take the program {0:?} for a flag: start its path with ./")]
    ProgramLikeFlag(OsString),
    #[error("the report's name must end in .ncu-rep: {}", .0.display())]
    ReportName(PathBuf),

    #[error("the report holds no kernels")]
    NoKernels,
    /// Includes a missing file, which is what ncu leaves when it profiled nothing.
    #[error("cannot read {}: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("the file is empty, or is no Nsight Compute report")]
    NotAReport,
    /// `whole` has the launches before the fault, if there are any.
    #[error("{fault}")]
    Faulty {
        fault: Fault,
        whole: Option<Box<Summary>>,
    },
    #[error(
        "the report is cut short, damaged, or of a format that this nsys cannot read; it said: {0}"
    )]
    Damaged(String),
    #[error(
        "nsys {wrote} wrote this report, and nsys {installed} cannot read it: install {wrote} or later, or give that release's SQLite export"
    )]
    Newer { wrote: Release, installed: Release },
    #[error(transparent)]
    Timeline(#[from] gpuprof_timeline::Error),
}

impl Error {
    /// Why a session is refused, if the checks of the tool named `title` end in this error.
    pub fn cause(&self, title: &str) -> Finding {
        let finding = match self {
            Self::Options(_) | Self::Refused { .. } | Self::ProgramLikeFlag(_) => {
                let culprit = match self {
                    Self::Options(invalid) => invalid.field,
                    _ => "what the evidence names",
                };
                Finding::new(Code::INVALID_SESSION, format!("{title} cannot run as the session asks."))
                    .with_fix(format!("Correct {culprit}, and create the session again."))
            }
            Self::UnknownMetrics(_) => Finding::from(Code::METRIC_UNAVAILABLE).with_fix(
                "Look a name up with `ncu --query-metrics`, and its suffixes with `--query-metrics-mode suffix --metrics NAME`. `breakdown:` takes a throughput with all of its suffixes, such as sm__throughput.avg.pct_of_peak_sustained_elapsed. The groups are in the Metrics Reference of ncu's Profiling Guide.",
            ),
            Self::NoImporter(_) => Finding::from(Code::TOOL_NOT_FOUND).with_fix(
                "Leave out spec.tool, so that a whole nsys is copied with its libraries, or add what the evidence names to your own image.",
            ),
            Self::NotRedacted(_) => Finding::new(Code::TOOL_NOT_FOUND, format!("This {title} would leave the pod's Secrets in its report."))
                .with_fix("Use a release from the chart's default catalogue, or a later gpuprof that knows this one."),
            _ => Code::TOOL_NOT_FOUND.into(),
        };
        finding.with_evidence(self.to_string())
    }

    pub(crate) fn unusable(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        let path = path.into();
        |error| Self::Unusable { path, error }
    }

    pub(crate) fn broken(path: impl Into<PathBuf>, output: &str) -> Self {
        Self::Broken {
            path: path.into(),
            output: excerpt(output),
        }
    }
}

/// The start of what a tool printed, on one line.
pub(crate) fn excerpt(output: &str) -> String {
    let words: Vec<_> = output.split_whitespace().collect();
    words
        .join(" ")
        .chars()
        .filter(|c| !c.is_control())
        .take(1000)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_session_is_blamed_only_for_what_it_asked() {
        let refused = Error::Refused {
            tool: "nsys".into(),
            output: "no such API".into(),
        };
        let too_old = InvalidOptions::new("ncu.clockControl", "Boost needs a later release");
        let fix = Error::from(too_old.clone()).cause("The tool").fix;
        assert!(fix.starts_with("Correct ncu.clockControl,"), "{fix}");
        for (error, code) in [
            (refused, Code::INVALID_SESSION),
            (too_old.into(), Code::INVALID_SESSION),
            (Error::ProgramLikeFlag("-x".into()), Code::INVALID_SESSION),
            (Error::broken("/ncu", "no libgcc"), Code::TOOL_NOT_FOUND),
            (Error::NoImporter("no libdw".into()), Code::TOOL_NOT_FOUND),
            (Error::NotRedacted("no end".into()), Code::TOOL_NOT_FOUND),
        ] {
            let cause = error.cause("The tool");
            assert_eq!((cause.code, cause.evidence), (code, error.to_string()));
        }
    }
}
