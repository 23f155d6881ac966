//! The messages between the runner and the node agent.
//!
//! The runner listens on a Unix socket in its pod's own volume, and the agent connects. Each message
//! is one line of JSON. The runner sends a [`Status`] on every connection and on every change, so an
//! agent that restarts learns all that it needs by connecting again. The agent sends [`Request`]s.
//!
//! The runner lives in a tenant's pod: the agent takes nothing from it on trust.

use gpuprof_crds::Attached;
use gpuprof_diagnosis::Finding;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::secrets::SecretVariables;

/// Rises with a change that the other side could not ignore.
pub const VERSION: u32 = 1;

/// The pod's emptyDir volume, and the socket at its top.
pub const VOLUME: &str = "gpuprof";
pub const SOCKET: &str = "gate.sock";
/// The socket of an armed pod, which says nothing until it gets [`Request::Attach`].
pub const STANDBY_SOCKET: &str = "standby.sock";

/// The runner's first line in its pod's log, and the only one there that is not from the run.
pub const GREETING: &str = "gpuprof-runner: waiting at the gate\n";

/// The longest message, with its newline.
pub const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// The runner keeps this much of the profiler's output.
pub const MAX_LOG_BYTES: u64 = 8 << 20;
/// How the runner's `check-shell` exits in an image that has no [`SHELL`].
pub const NO_SHELL_EXIT_CODE: u8 = 3;
/// How its `check-own` exits in an image that has the profiler's release.
pub const OWN_TOOL_EXIT_CODE: u8 = 4;
/// How its `check-remote` exits, having printed what leads to remote data.
pub const REMOTE_DATA_EXIT_CODE: u8 = 5;
/// nsys runs checks of its own through this shell. They may fail, but the shell must exist.
pub const SHELL: &str = "/bin/sh";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: u32,
    pub uid: u32,
    /// `CapEff` of the runner, which the program inherits.
    pub capabilities: u64,
    pub stage: Stage,
    /// What only an armed pod tells.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attached: Option<Attached>,
}

/// How far the runner has come. It only moves forward.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all_fields = "camelCase")]
pub enum Stage {
    /// At the gate, with nothing checked yet.
    Waiting,
    /// The run cannot work, and nothing was started.
    Refused { cause: Finding },
    /// The tool, its flags and the program passed their checks.
    Ready {
        tool: String,
        #[serde(default)]
        order: Order,
    },
    /// The program runs behind the profiler's lock, which the runner holds. It takes turns with `Profiling`.
    Parked {
        /// How often it has had the counters so far.
        turn: u32,
        /// Whether a launch waits at the lock.
        wanted: bool,
        launches: Launches,
    },
    /// The profiler may take the counters.
    Profiling {
        #[serde(default)]
        turn: u32,
        #[serde(default)]
        launches: Launches,
    },
    /// The profiler is gone.
    Ended { outcome: Outcome },
    /// The report is checked, and the files are ready to send.
    Packed {
        outcome: Outcome,
        report: Report,
        files: Vec<File>,
    },
}

impl Stage {
    /// Whether the profiler and its program are alive.
    pub fn is_running(&self) -> bool {
        matches!(self, Self::Parked { .. } | Self::Profiling { .. })
    }
}

/// Whether the program can start before the counters are free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    #[default]
    PauseFirst,
    /// The runner takes [`Request::Begin`].
    PauseLate,
    /// It has tried that, and the profiler met busy counters without having come to its lock.
    Again,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launches {
    pub done: u64,
    /// How many are to be profiled, where they can be counted.
    pub of: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    /// None if a signal ended the profiler.
    pub exit_code: Option<i32>,
    /// The signal, if the profiler died of a fault of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crash: Option<i32>,
    /// Why the runner stopped the profiler, if it did.
    pub stopped: Option<Stopped>,
    /// What became of the plan's load, if it ended the capture or never started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load: Option<LoadEnd>,
    /// Whether the kernel killed a process of the container for lack of memory.
    #[serde(default)]
    pub out_of_memory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LoadEnd {
    /// What it waited for never answered.
    NotStarted,
    /// It ended with this code, or by a signal, and the runner then stopped the profiler.
    EndedRun(Option<i32>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stopped {
    Deadline,
    Asked,
    AgentAway,
    /// The program waits for an ncu that does not know of it.
    Stranded,
    /// A replay showed no progress for this long.
    Stalled {
        seconds: u64,
    },
    /// The pod is being deleted.
    Terminated,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state")]
pub enum Report {
    Readable {
        launches: u64,
    },
    /// Readable, but with no value for these of the metrics that the session names.
    Lacks {
        metrics: Vec<String>,
    },
    /// There is no report, or it has no kernel.
    Empty,
    Unreadable {
        error: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub kind: FileKind,
    pub bytes: u64,
}

/// Files travel by kind, so that no name from the pod is ever a path on the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    Log,
    Report,
    Summary,
    Timeline,
}

impl FileKind {
    pub const ALL: [Self; 4] = [Self::Log, Self::Report, Self::Timeline, Self::Summary];

    pub fn file_name(self) -> &'static str {
        match self {
            Self::Log => "profiler.log",
            Self::Report => "report.ncu-rep",
            Self::Summary => "summary.json",
            Self::Timeline => "report.nsys-rep",
        }
    }
}

/// A request that does not fit the runner's stage is ignored, so each is safe to repeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all_fields = "camelCase")]
pub enum Request {
    /// To an armed pod. For a session that is new to it, it drops the last one and begins at `Waiting`.
    Attach(Window),
    /// Check all that can fail early. `prefix` is what the image would put before the pod's arguments.
    Prepare {
        prefix: Vec<String>,
        image: Option<String>,
        /// A UUID for each GPU that the pod was given: its own, or that of the pod's one MIG instance on it.
        #[serde(default)]
        gpus: Vec<String>,
        #[serde(default)]
        secrets: SecretVariables,
    },
    /// Start the profiler behind its lock. Its capture may last this long, from the first `Open`.
    Begin {
        seconds: u64,
    },
    /// The counters are free for this long: let go of the lock, or start the profiler without it.
    Open {
        seconds: u64,
    },
    Stop,
    /// Check and summarise the report.
    Pack,
    /// Send one file's bytes, unframed.
    Send {
        kind: FileKind,
    },
    /// The agent has all that it wants: exit, or go back to standby.
    Dismiss,
}

/// What a session records in an armed pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The session's UID.
    pub session: String,
    pub seconds: u32,
    pub gpu_metrics: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a message is cut short, or longer than {MAX_MESSAGE_BYTES} bytes")]
    Framing,
    #[error("a message is malformed: {0}")]
    Malformed(#[from] serde_json::Error),
}

pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, Error> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    if line.len() > MAX_MESSAGE_BYTES {
        return Err(Error::Framing);
    }
    Ok(line)
}

/// Reads a line that was taken with a limit of [`MAX_MESSAGE_BYTES`].
pub fn decode<T: DeserializeOwned>(line: &[u8]) -> Result<T, Error> {
    let json = line.strip_suffix(b"\n").ok_or(Error::Framing)?;
    Ok(serde_json::from_slice(json)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_status_is_read_even_with_fields_from_a_later_release() {
        let line = br#"{"version":1,"uid":0,"capabilities":7,"later":true,"stage":{"name":"Ended","outcome":{"exitCode":9,"stopped":"Deadline"}}}
"#;
        let outcome = Outcome {
            exit_code: Some(9),
            stopped: Some(Stopped::Deadline),
            ..Outcome::default()
        };
        assert_eq!(
            decode::<Status>(line).unwrap().stage,
            Stage::Ended { outcome }
        );
    }

    /// A session that runs during an upgrade keeps its runner.
    #[test]
    fn the_first_releases_runner_has_its_pause_first() {
        let ready = decode(b"{\"name\":\"Ready\",\"tool\":\"1\"}\n").unwrap();
        assert!(matches!(
            ready,
            Stage::Ready {
                order: Order::PauseFirst,
                ..
            }
        ));
        let profiling: Stage = decode(b"{\"name\":\"Profiling\"}\n").unwrap();
        assert!(profiling.is_running());
    }

    #[test]
    fn arguments_with_newlines_stay_one_message() {
        let request = Request::Prepare {
            prefix: vec!["a\nb".into()],
            image: None,
            gpus: Vec::new(),
            secrets: Default::default(),
        };
        let line = encode(&request).unwrap();
        assert_eq!(line.iter().filter(|byte| **byte == b'\n').count(), 1);
        assert_eq!(decode::<Request>(&line).unwrap(), request);
    }

    #[test]
    fn cut_and_oversized_messages_are_refused() {
        assert!(matches!(
            decode::<Request>(br#"{"name":"Stop"}"#),
            Err(Error::Framing)
        ));
        let huge = Request::Prepare {
            prefix: vec!["x".repeat(MAX_MESSAGE_BYTES)],
            image: None,
            gpus: Vec::new(),
            secrets: Default::default(),
        };
        assert!(matches!(encode(&huge), Err(Error::Framing)));
    }
}
