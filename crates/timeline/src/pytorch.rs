//! The PyTorch profiler's trace: Chrome's JSON.

mod events;
mod mend;

use std::io::BufRead;

use serde_json::Value;

use crate::error::Error;
use crate::text::label;
use crate::trace::{Builder, Event, Kind, Stream, Trace};
use events::Entry;

/// A trace has one process.
const PROCESS: i64 = 0;
/// A time after 2001 is a Unix time. Later releases count from `baseTimeNanoseconds`.
const UNIX_FROM_NS: i64 = 1_000_000_000_000_000_000;

pub(crate) fn read(file: impl BufRead, is_communication: fn(&str) -> bool) -> Result<Trace, Error> {
    let mut builder = Builder::default();
    let head = events::each(file, |entry| {
        add(&mut builder, entry);
    })?;
    complete(&mut builder.trace, &head)?;
    Ok(builder.finish(is_communication))
}

/// Does nothing with an event of no use here.
fn add(builder: &mut Builder, entry: &Entry) -> Option<()> {
    (entry.ph == "X").then_some(())?;
    let (category, name) = (&*entry.cat, &*entry.name);
    // The names with capitals are those before PyTorch 1.13.
    let (kind, is_call) = match category {
        "kernel" | "Kernel" => (Some(Kind::Kernel), false),
        "gpu_memcpy" | "Memcpy" => (Some(Kind::Copy), false),
        "gpu_memset" | "Memset" => (Some(Kind::Memset), false),
        "cuda_runtime" | "cuda_driver" | "Runtime" => (None, true),
        "user_annotation" | "overhead" => (None, false),
        // Early releases file annotations, such as `ProfilerStep#5`, among the operators.
        "Operator" | "cpu_op" if name.contains('#') => (None, false),
        _ => return None,
    };
    let start = nanoseconds(&entry.ts)?;
    let end = start.saturating_add(nanoseconds(&entry.dur)?);
    let correlation = number(&entry.correlation).unwrap_or(0) as u32;
    let event = Event::new(start, end, builder.name(name), correlation);
    let tid = number(&entry.tid).unwrap_or(0);
    if let Some(kind) = kind {
        let device = number(&entry.device).or_else(|| number(&entry.pid));
        let stream = Stream {
            process: PROCESS,
            id: number(&entry.stream).unwrap_or(tid),
        };
        let bytes = number(&entry.bytes).unwrap_or(0).max(0) as u64;
        builder.operation(device.unwrap_or(0) as u32, stream, kind, event, bytes);
    } else {
        let thread = builder.thread(PROCESS, tid);
        match category {
            _ if is_call => thread.calls.push(event),
            "overhead" => thread.overhead.push(event),
            _ => thread.ranges.push(event),
        }
    }
    Some(())
}

/// Adds what stands beside the events, and refuses a trace with no kernels.
fn complete(trace: &mut Trace, head: &Value) -> Result<(), Error> {
    let whole = |value: &Value| value.as_str()?.parse::<i64>().ok();
    let list = |name: &str| head[name].as_array().into_iter().flatten();
    let is_unix = trace.window().1 > UNIX_FROM_NS;
    if is_unix {
        // CUPTI gives the time 0 to an operation that it could not time.
        for device in &mut trace.devices {
            device.operations.retain(|it| it.event.start != 0);
        }
        trace.devices.retain(|it| !it.operations.is_empty());
    }
    if !trace.operations().any(|it| it.kind.is_launch()) {
        let said = list("ERROR")
            .chain(list("WARNING"))
            .filter_map(Value::as_str);
        let said = said.map(|text| format!("PyTorch recorded: {}", label(text)));
        let advice = "PyTorch records them only with ProfilerActivity.CUDA among the activities.";
        return Err(Error::NoKernels(
            said.take(5).chain([advice.into()]).collect(),
        ));
    }
    trace.epoch_ns = (is_unix.then_some(0)).or(whole(&head["baseTimeNanoseconds"]));
    let rank = whole(&head["distributedInfo"]["rank"]).and_then(|it| it.try_into().ok());
    (trace.ranks).extend(rank.map(|rank| (PROCESS, rank)));
    trace.machine.tool = "PyTorch profiler";
    for gpu in list("deviceProperties").take(64) {
        let capability = whole(&gpu["computeMajor"]).zip(whole(&gpu["computeMinor"]));
        let capability = capability.map(|(major, minor)| format!("{major}.{minor}"));
        let model = (gpu["name"].as_str()).map(|name| (label(name), capability));
        let is_used = trace
            .devices
            .iter()
            .any(|it| whole(&gpu["id"]) == Some(it.id.into()));
        let is_new = |model: &_| is_used && !trace.machine.models.contains(model);
        let model = model.filter(is_new);
        trace.machine.models.extend(model);
    }
    Ok(())
}

/// Early releases write `"25738"` and `"stream 7"`.
fn number(text: &str) -> Option<i64> {
    text.rsplit(' ').next()?.parse().ok()
}

/// From microseconds. As a float, a Unix time would lose its nanoseconds.
fn nanoseconds(text: &str) -> Option<i64> {
    if text.contains(['e', 'E', '-']) {
        return Some((text.parse::<f64>().ok()? * 1e3).round() as i64);
    }
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let fraction = (fraction.bytes().chain([b'0'; 4]).take(4)).try_fold(0, |sum, digit| {
        Some(10 * sum + char::from(digit).to_digit(10)?)
    })?;
    let whole = whole.parse::<i64>().ok()?.saturating_mul(1000);
    Some(whole.saturating_add((i64::from(fraction) + 5) / 10))
}
