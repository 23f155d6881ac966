//! Reads Nsight Compute's reports, in the format that its Customization Guide documents. It needs no ncu.
//!
//! A file may be anyone's, so no length in it is trusted, and only one launch is in memory at a time.

mod advice;
mod asked;
mod blocks;
mod code;
mod detail;
pub(crate) mod fault;
mod headers;
mod input;
mod launches;
mod messages;
mod redact;
mod sass;
mod values;

use std::fs::File;
use std::io;
use std::path::Path;

use gpuprof_crds::options::NcuOptions;

use crate::{Error, Summary};
pub use blocks::{intact_length, is_report};
pub use fault::Fault;
use headers::Headers;
use launches::Launches;
pub use redact::{copy_without_names, redact};

/// What a session's report holds.
pub struct Collected {
    pub summary: Summary,
    /// The metrics that the user named and no launch has. ncu passes over them in silence.
    pub missing_metrics: Vec<String>,
}

/// Summarises a `.ncu-rep` or a `.ncu-repz`.
pub fn summarise(report: &Path) -> Result<Summary, Error> {
    Ok(read(report, None)?.summary)
}

/// The same for a report that was collected with `options`, which tell whether a limit cut the run.
pub fn summarise_run(report: &Path, options: &NcuOptions) -> Result<Collected, Error> {
    read(report, Some(options))
}

fn read(path: &Path, options: Option<&NcuOptions>) -> Result<Collected, Error> {
    let file = open(path).map_err(|error| Error::Unreadable {
        path: path.into(),
        error,
    })?;
    // A metric's name can come after the launches that use it, so the headers are read first.
    let mut headers = Headers::default();
    let header_fault = headers.read(&file).err();
    let asked = options.map(|options| &options.metrics[..]);
    let mut launches = Launches::new(&headers, asked);
    let fault = launches.read(&file).err().or(header_fault);

    let (missing_metrics, most_on_a_gpu) = (launches.missing_metrics(), launches.most_on_a_gpu());
    match (launches.finish(), fault) {
        (_, Some(Fault::Foreign)) => Err(Error::NotAReport),
        (mut whole, Some(fault)) => {
            if let Some(whole) = &mut whole {
                whole.failure = Some(fault.to_string());
            }
            let whole = whole.map(Box::new);
            Err(Error::Faulty { fault, whole })
        }
        (None, None) => Err(Error::NoKernels),
        (Some(mut summary), None) => {
            let launches = summary.totals.launches;
            summary.truncated = options.and_then(|it| it.reached_limit(launches, most_on_a_gpu));
            Ok(Collected {
                summary,
                missing_metrics,
            })
        }
    }
}

fn open(path: &Path) -> io::Result<File> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    File::open(path)
}

#[cfg(test)]
mod tests;
