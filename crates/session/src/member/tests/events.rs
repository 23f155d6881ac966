//! The events that the scripts name.

use std::time::Duration;

use gpuprof_crds::{Artifact, RunSummary};
use gpuprof_diagnosis::{Access, Code, GpuModes, GpuObservation, GpuReadiness, RunFacts};

use crate::claim::Answer;
use crate::container::Container;
use crate::member::gpus;
use crate::member::protocol::Event;
use crate::outcome::{StoredFiles, gate_failed};
use crate::wire::{
    File, FileKind, Launches, LoadEnd, Order, Outcome, Report, Stage, Status, Stopped, VERSION,
};

fn allocation() -> gpus::Allocation {
    let modes = GpuModes {
        compute_pids: Some(Default::default()),
        ..GpuModes::default()
    };
    let mut seen = GpuObservation {
        modes: Some(modes),
        ..GpuObservation::default()
    };
    seen.information.uuid = Some("GPU-a".into());
    gpus::Allocation {
        enabled: true,
        node_findings: vec![Code::NVML_UNAVAILABLE.into()],
        from_plugin: vec!["GPU-a".into()],
        known: vec![GpuReadiness {
            uuid: "GPU-a".into(),
            access: Some(Access::Perfmon),
            ..GpuReadiness::default()
        }],
        offered: vec!["GPU-a".into()],
        seen: vec![seen],
        ..gpus::Allocation::default()
    }
}

pub fn event(word: &str) -> Event {
    let status = |stage| Status {
        version: VERSION,
        attached: None,
        uid: 0,
        capabilities: 1 << 38,
        stage,
    };
    let runner = |stage| Event::Runner(status(stage));
    let outcome = Outcome {
        exit_code: Some(0),
        ..Outcome::default()
    };
    let packed = |bytes| Stage::Packed {
        outcome: outcome.clone(),
        report: Report::Readable { launches: 2 },
        files: vec![
            File {
                kind: FileKind::Report,
                bytes,
            },
            File {
                kind: FileKind::Log,
                bytes: 1,
            },
        ],
    };
    let stored = |kind: FileKind| {
        Event::Stored(vec![Artifact {
            name: kind.file_name().into(),
            bytes: 1,
            sha256: String::new(),
            location: String::new(),
        }])
    };
    let refused = |code: &str| {
        let cause = serde_json::from_value(serde_json::json!({"code": code, "summary": ""}));
        runner(Stage::Refused {
            cause: cause.unwrap(),
        })
    };
    let summary = RunSummary {
        launches: 2,
        ..RunSummary::default()
    };
    let inspected = |allocation| Event::Inspected(Box::new(allocation));
    let ready = |order| {
        runner(Stage::Ready {
            tool: "2025.3".into(),
            order,
        })
    };
    // A running stage may be followed by its turn and its launches.
    let words: Vec<&str> = word.split(' ').collect();
    let (name, number) = (words[0], |at| {
        words
            .get(at)
            .map_or(0, |it: &&str| it.parse::<u64>().unwrap())
    });
    match name {
        "done" | "started" => Event::Done,
        "timeout" => Event::Timeout,
        "hang-up" => Event::Failed(Code::POD_LOST.into()),
        "disk-full" => Event::Failed(Code::REPORT_NOT_STORED.into()),
        "waiting" => runner(Stage::Waiting),
        "version-2" => Event::Runner(Status {
            version: 2,
            ..status(Stage::Waiting)
        }),
        "ready" => ready(Order::PauseFirst),
        "ready-with-lock" => ready(Order::PauseLate),
        "ready-again" => ready(Order::Again),
        "profiling" | "locked" | "wanted" => {
            let (turn, wanted) = (number(1) as u32, name == "wanted");
            let launches = Launches {
                done: number(2),
                of: Some(20),
            };
            runner(match name {
                "profiling" => Stage::Profiling { turn, launches },
                _ => Stage::Parked {
                    turn,
                    wanted,
                    launches,
                },
            })
        }
        "ended" => runner(Stage::Ended {
            outcome: outcome.clone(),
        }),
        "stopped" | "out-of-time" => runner(Stage::Ended {
            outcome: Outcome {
                stopped: Some(if name == "stopped" {
                    Stopped::Asked
                } else {
                    Stopped::Deadline
                }),
                ..outcome
            },
        }),
        "packed" => runner(packed(1)),
        "packed-large" => runner(packed(3 << 20)),
        "packed-before-load" => runner(Stage::Packed {
            outcome: Outcome {
                load: Some(LoadEnd::NotStarted),
                ..outcome
            },
            report: Report::Readable { launches: 2 },
            files: vec![File {
                kind: FileKind::Report,
                bytes: 1,
            }],
        }),
        "packed-unreadable" => runner(Stage::Packed {
            outcome,
            report: Report::Unreadable {
                error: "version 99".into(),
            },
            files: vec![File {
                kind: FileKind::Report,
                bytes: 1,
            }],
        }),
        "packed-empty" => runner(Stage::Packed {
            outcome,
            report: Report::Empty,
            files: vec![File {
                kind: FileKind::Timeline,
                bytes: 1,
            }],
        }),
        "refused" => refused("ToolNotFound"),
        "made-up-code" => refused("MadeUp"),
        "inspected" => inspected(allocation()),
        "remembers" => inspected(gpus::Allocation {
            pause_first: vec!["2025.3".into()],
            ..allocation()
        }),
        "not-enabled" => inspected(gpus::Allocation {
            enabled: false,
            no_room: Some(Code::STORE_FULL.into()),
            ..allocation()
        }),
        "no-room" => inspected(gpus::Allocation {
            no_room: Some(Code::STORE_FULL.into()),
            ..allocation()
        }),
        "no-gpus" => inspected(gpus::Allocation {
            known: Vec::new(),
            lookup_error: Some("no kubelet".into()),
            ..allocation()
        }),
        "no-kubelet" => inspected(gpus::Allocation {
            lookup_error: Some("no kubelet".into()),
            ..allocation()
        }),
        "maintenance" => inspected(gpus::Allocation {
            maintenance: Some(Code::NODE_BUSY.into()),
            ..allocation()
        }),
        "not-offered" => inspected(gpus::Allocation {
            offered: Vec::new(),
            ..allocation()
        }),
        "no-capability" => inspected(gpus::Allocation {
            own_user_namespace: true,
            ..allocation()
        }),
        "not-allocated" => inspected(gpus::Allocation {
            from_plugin: Vec::new(),
            ..allocation()
        }),
        "mig" => inspected(gpus::Allocation {
            from_plugin: vec!["MIG-GPU-a/1/0".into()],
            ..allocation()
        }),
        "container" | "powerless" | "with-profiler-device" | "without-devices" => {
            Event::Container(Container {
                uid: 0,
                capabilities: u64::from(["container", "without-devices"].contains(&name)) << 38,
                has_gpu_devices: name != "without-devices",
                has_profiler_device: name == "with-profiler-device",
            })
        }
        "left" => Event::TimeLeft(Duration::from_secs(number(1))),
        "kept" => Event::Failed(Code::COUNTERS_KEPT.into()),
        "hold-expired" => Event::Answer(Answer::Evicted(Code::TIMED_OUT.into())),
        "program" => Event::FoundProgram {
            prefix: Vec::new(),
            image: None,
            secrets: Default::default(),
        },
        "looking" => Event::Answer(Answer::Looking),
        "queued" => Event::Answer(Answer::Queued(Code::HOURLY_BUDGET_SPENT.into())),
        "pausing" => Event::Answer(Answer::Pausing),
        "admitted" => Event::Answer(Answer::Admitted {
            limit: Duration::from_secs(45),
            tested: true,
            by_budget: false,
        }),
        "turned-away" => Event::Answer(Answer::Refused(Code::COUNTERS_BUSY.into())),
        "no-budget" => Event::Answer(Answer::Refused(Code::HOURLY_BUDGET_SPENT.into())),
        "denied" => Event::Answer(Answer::Evicted(Code::PAUSE_INTERRUPTED.into())),
        "revoked" => Event::Revoked(Code::CANCELLED.into()),
        "start-timeout" => Event::Revoked(Code::TIMED_OUT.into()),
        "exposed" => Event::Exposed(gate_failed("its port is open")),
        "log" => stored(FileKind::Log),
        "report" => stored(FileKind::Report),
        "timeline" => stored(FileKind::Timeline),
        "no-files" => Event::Stored(Vec::new()),
        "read" => Event::Read(StoredFiles::new(
            b"",
            &RunFacts::default(),
            2,
            Some(summary),
        )),
        "out-of-memory" => Event::OutOfMemory,
        _ => panic!("no event is called {word}"),
    }
}
