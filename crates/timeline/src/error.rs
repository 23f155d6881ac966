//! Why a file gives no timeline.

use std::io;

use serde_json::error::Category;

use crate::text::label;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the SQLite file is cut short or damaged: {0}")]
    Damaged(&'static str),
    #[error("this SQLite file is no export of nsys: {0}")]
    NotAnExport(String),
    #[error("a program has changes to this SQLite file in its -wal file: close that program first")]
    BeingWritten,
    #[error("the PyTorch trace is cut short")]
    CutShort,
    #[error("this is no PyTorch trace, or it is damaged: {0}")]
    NotATrace(String),
    #[error("the gzip file is cut short or damaged: {0}")]
    Gzip(io::Error),
    #[error("only a PyTorch trace is read gzipped, and this is none: unpack it first")]
    OtherGzip,
    /// With what the profiler recorded about that.
    #[error("the timeline holds no kernels{}", .0.iter().map(|it| format!("\n  {it}")).collect::<String>())]
    NoKernels(Vec<String>),
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        match error.classify() {
            Category::Io => Self::Io(error.into()),
            Category::Eof => Self::CutShort,
            Category::Syntax | Category::Data => {
                // Its column is one of the mended text, and it may quote the file.
                let text = error.to_string();
                let (text, _) = text.rsplit_once(" column ").unwrap_or((&text, ""));
                Self::NotATrace(label(text))
            }
        }
    }
}
