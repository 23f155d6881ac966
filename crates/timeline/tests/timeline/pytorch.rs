//! PyTorch's traces, as its releases spell them.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use gpuprof_timeline::{Timeline, is_trace};

use crate::exports::read;

const NEW: &str = r#"{"schemaVersion": 1, "distributedInfo": {"rank": 3},
"deviceProperties": [{"id": 0, "name": "T4"}, {"id": 1, "name": "H100", "computeMajor": 9, "computeMinor": 0}],
"traceEvents": [
 {"ph": "X", "cat": "kernel", "name": "gemm<\"é\", [1]>", "pid": 1, "tid": 7, "ts": 7654321098765.001, "dur": 2.5,
  "args": {"device": 1, "stream": 7, "correlation": 5, "occupancy": nan, "waves": -inf, "stream": 7, "grid": [1, {"bytes": 9}]}},
 {"ph": "X", "cat": "gpu_user_annotation", "name": "ProfilerStep#1", "pid": 1, "tid": 7, "ts": 7654321098765, "dur": 900},
 {"ph": "X", "cat": "user_annotation", "name": "ProfilerStep#1", "pid": 40, "tid": 40, "ts": 7654321098760, "dur": 900},
 {"ph": "X", "cat": "python_function", "name": "C:\users\a	b.py", "pid": 40, "tid": 40, "ts": 1, "dur": 1, "args": null},
 {"ph": "X", "cat": "cuda_runtime", "name": "cudaMemcpyAsync", "pid": 40, "tid": 40, "ts": 7654321098770, "dur": 20, "args": {"correlation": 6}},
 {"args": {"device": 1, "bytes": 64, "correlation": 6}, "ph": "X", "cat": "gpu_memcpy", "name": "Memcpy", "ts": 7654321098800.001, "dur": 1},
 {"ph": "M", "name": "process_name", "pid": "Spans"}
], "baseTimeNanoseconds": 1700000000000000000}"#;

const OLD: &str = r#"[
 {"ph": "X", "cat": "Kernel", "name": "gemm<\"\u00e9\", [1]>", "pid": 1, "tid": "stream 7", "ts": 1707654321098765.001, "dur": 2.5},
 {"ph": "X", "cat": "Kernel", "name": "untimed", "pid": 1, "tid": "stream 7", "ts": 0, "dur": 0},
 {"ph": "X", "cat": "Operator", "name": "ProfilerStep#1", "pid": 40, "tid": "40", "ts": 1707654321098760, "dur": 900},
 {"ph": "X", "cat": "Operator", "name": "aten::mm", "pid": 40, "tid": "40", "ts": 1707654321098761, "dur": 90},
 {"ph": "X", "cat": "Runtime", "name": "cudaMemcpyAsync", "pid": 40, "tid": "40", "ts": 1707654321098770, "dur": 20},
 {"ph": "X", "cat": "Memcpy", "name": "Memcpy", "pid": 1, "ts": 1707654321098800.001, "dur": 1, "args": {"bytes": 64}},
]"#;

fn gzipped(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn old_and_new_spellings_give_the_same_figures_to_the_nanosecond() {
    for bytes in [NEW.into(), OLD.into(), gzipped(NEW)] {
        assert!(is_trace(&bytes));
        let trace = read(&bytes).unwrap();
        assert_eq!(trace.kernels()[0].name, r#"gemm<"é", [1]>"#);
        let timeline = Timeline::of(&trace);
        let (gpu, gap) = (&timeline.gpus[0], &timeline.gaps[0]);
        assert_eq!(
            (
                timeline.window_ns,
                gpu.place.device,
                gpu.busy_ns,
                gpu.copy_bytes
            ),
            (36_000, 1, 3500, 64)
        );
        assert_eq!(
            (gap.range.as_deref(), gap.call_ns),
            (Some("ProfilerStep#1"), Some(20_000))
        );
        let start = timeline.window_start.unwrap();
        assert_eq!((start.seconds, start.nanos), (1_707_654_321, 98_765_001));
    }
    let trace = read(NEW.as_bytes()).unwrap();
    assert_eq!(trace.machine.models, [("H100".into(), Some("9.0".into()))]);
    assert_eq!(trace.rank_on(&trace.devices[0]), Some(3));
}

#[test]
fn names_with_any_bytes_are_read_wherever_a_long_trace_has_them() {
    let event = b"{\"ph\":\"X\",\"cat\":\"kernel\",\"name\":\"a::\xff\xc3\xa9\n\\d\\\\\",\"ts\":1e0,\"dur\":12.5} ,\n";
    let trace = read(&[b"[", &event.repeat(10_000)[..], b"]"].concat()).unwrap();
    let [kernel] = &trace.kernels()[..] else {
        panic!("{:?}", trace.names)
    };
    assert_eq!(kernel.name, "a::\u{fffd}é \\d\\");
    assert!(kernel.durations == [12_500.0; 10_000]);
}

#[test]
fn a_trace_that_is_cut_anywhere_is_refused_and_other_files_are_told_apart() {
    for whole in [NEW.into(), gzipped(NEW)] {
        for length in 0..whole.len() {
            let error = read(&whole[..length]).unwrap_err().to_string();
            assert!(
                error.contains("cut short") || length == 1,
                "{length}: {error}"
            );
        }
    }
    for (bytes, words) in [
        (
            NEW.replace("\"kernel\"", "\"cpu_op\"").into(),
            "ProfilerActivity.CUDA",
        ),
        (gzipped("{}"), "has no traceEvents"),
        (gzipped("a log"), "unpack it first"),
        (b"[1]".into(), "expected an event"),
    ] {
        let error = read(&bytes).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert!(!is_trace(
        br#"{"format": 1, "name": "ph", "range": "\"ph\": "}"#
    ));
}
