//! nsys's SQLite export, whose schema NVIDIA documents. Tables and columns come and go between releases.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::error::Error;
use crate::sqlite::{Database, Value};
use crate::text::label;
use crate::trace::{Builder, Event, Kind, Map, Series, Stream, Trace};

const OPERATIONS: [(&str, Kind, &str); 4] = [
    (
        "CUPTI_ACTIVITY_KIND_KERNEL",
        Kind::Kernel,
        "demangledName|shortName|name",
    ),
    ("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", Kind::Graph, "?"),
    ("CUPTI_ACTIVITY_KIND_MEMCPY", Kind::Copy, "copyKind?"),
    ("CUPTI_ACTIVITY_KIND_MEMSET", Kind::Memset, "?"),
];
/// The event types of NVTX ranges, pushed or started, from a program or a text file.
const RANGES: [i64; 4] = [59, 60, 70, 71];
/// Where launchers put a process's rank, the most telling first.
const RANK_VARIABLES: [&str; 4] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];
const WARNING: i64 = 2;
const ERROR: i64 = 3;
const MOST_REASONS: usize = 5;
const MOST_SERIES: usize = 4096;

/// A global ID has a thread's number in its low 24 bits, and its process's in the next 24.
const NUMBER: i64 = 0xff_ffff;

fn process(global_id: Value) -> i64 {
    global_id.or_zero() >> 24 & NUMBER
}

pub(crate) fn read(path: &Path, is_communication: fn(&str) -> bool) -> Result<Trace, Error> {
    let mut database = Database::open(path)?;
    if !database.has("StringIds") {
        return Err(Error::NotAnExport("it has no table StringIds".into()));
    }
    let mut strings = Strings::default();
    database.scan("StringIds", ["id", "value"], |[id, text]| {
        strings.texts.insert(id.or_zero(), text.text().into());
    })?;
    let mut export = Export {
        database,
        strings,
        builder: Builder::default(),
        gpus: Map::default(),
    };
    export.operations()?;
    export.calls()?;
    if !(export.builder.trace.operations()).any(|it| it.kind.is_launch()) {
        return Err(Error::NoKernels(export.reasons()?));
    }
    export.ranges()?;
    export.metrics()?;
    export.machine()?;
    export.ranks()?;
    Ok(export.builder.finish(is_communication))
}

#[derive(Default)]
struct Strings {
    texts: Map<i64, String>,
    /// Those that have become a trace's names.
    names: Map<i64, u32>,
}

impl Strings {
    fn name(&mut self, id: Value, builder: &mut Builder, shorten: fn(&str) -> &str) -> u32 {
        let id = id.int().unwrap_or(-1);
        *(self.names.entry(id)).or_insert_with(|| {
            builder.name(self.texts.get(&id).map_or("(unnamed)", |it| shorten(it)))
        })
    }
}

struct Export {
    database: Database,
    strings: Strings,
    builder: Builder,
    /// Each process numbers the GPUs that it sees from 0. Older releases do not say which those are.
    gpus: Map<(i64, i64), i64>,
}

impl Export {
    fn operations(&mut self) -> Result<(), Error> {
        let columns = ["pid?", "cudaId?", "gpuId?"];
        (self.database).scan("TARGET_INFO_CUDA_DEVICE", columns, |[pid, seen, gpu]| {
            (self.gpus).extend(gpu.int().map(|gpu| ((pid.or_zero(), seen.or_zero()), gpu)));
        })?;
        for (table, kind, name) in OPERATIONS {
            #[rustfmt::skip]
            let columns = ["start", "end", "deviceId", "streamId?", "correlationId?", "globalPid?", "bytes?", name, "mangledName?"];
            self.database.scan(table, columns, |row| {
                let [
                    start,
                    end,
                    device,
                    stream,
                    correlation,
                    pid,
                    bytes,
                    name,
                    symbol,
                ] = row;
                let Some((start, end)) = start.int().zip(end.int()) else {
                    return;
                };
                let name = match kind {
                    Kind::Copy => self.builder.name(copy_name(name.or_zero())),
                    Kind::Memset => self.builder.name("Memset"),
                    Kind::Graph => self.builder.name(Trace::WHOLE_GRAPHS),
                    _ => self.strings.name(name, &mut self.builder, |whole| whole),
                };
                if let Some(symbol) = symbol.int().and_then(|id| self.strings.texts.get(&id)) {
                    let symbols = &mut self.builder.trace.mangled_names;
                    symbols.entry(name).or_insert_with(|| symbol.clone());
                }
                let (process, id, seen) = (process(pid), stream.or_zero(), device.or_zero());
                let gpu = *self.gpus.get(&(process, seen)).unwrap_or(&seen) as u32;
                let event = Event::new(start, end, name, correlation.or_zero() as u32);
                let bytes = bytes.or_zero().max(0) as u64;
                (self.builder).operation(gpu, Stream { process, id }, kind, event, bytes);
            })?;
        }
        Ok(())
    }

    fn calls(&mut self) -> Result<(), Error> {
        let columns = ["start", "end", "globalTid?", "correlationId?", "nameId?"];
        for table in ["CUPTI_ACTIVITY_KIND_RUNTIME", "PROFILER_OVERHEAD"] {
            let is_overhead = table == "PROFILER_OVERHEAD";
            self.database.scan(table, columns, |row| {
                let [start, end, tid, correlation, name] = row;
                let name = self.strings.name(name, &mut self.builder, without_version);
                let correlation = correlation.or_zero() as u32;
                let event = Event::new(start.or_zero(), end.or_zero(), name, correlation);
                let thread = self.builder.thread(process(tid), tid.or_zero() & NUMBER);
                match is_overhead {
                    true => thread.overhead.push(event),
                    false => thread.calls.push(event),
                }
            })?;
        }
        Ok(())
    }

    fn ranges(&mut self) -> Result<(), Error> {
        let (_, last) = self.builder.trace.extent();
        let columns = [
            "start",
            "end",
            "eventType?",
            "text?",
            "textId?",
            "globalTid?",
        ];
        self.database.scan("NVTX_EVENTS", columns, |row| {
            let [start, end, kind, text, text_id, tid] = row;
            if !(kind.int()).map_or(end.int().is_some(), |kind| RANGES.contains(&kind)) {
                return;
            }
            let name = match (text_id, text) {
                (Value::Null, Value::Text(_)) => self.builder.name(without_serials(&text.text())),
                _ => self
                    .strings
                    .name(text_id, &mut self.builder, without_serials),
            };
            // A range that was open when the recording ended has no end.
            let event = Event::new(start.or_zero(), end.int().unwrap_or(last), name, 0);
            let thread = self.builder.thread(process(tid), tid.or_zero() & NUMBER);
            thread.ranges.push(event);
        })
    }

    fn used_gpus(&self) -> BTreeSet<u32> {
        self.builder.trace.devices.iter().map(|it| it.id).collect()
    }

    fn metrics(&mut self) -> Result<(), Error> {
        let (used, window) = (self.used_gpus(), self.builder.trace.window());
        let (mut places, mut all) = (Map::default(), Vec::new());
        let columns = ["typeId", "metricId", "metricName"];
        (self.database).scan("TARGET_INFO_GPU_METRICS", columns, |[kind, id, name]| {
            // The type's low half is the GPU.
            let gpu = kind.or_zero() as u32;
            if (self.gpus.is_empty() || used.contains(&gpu)) && all.len() < MOST_SERIES {
                let mut name = label(&name.text());
                let is_clock = name.contains("Clock Frequency");
                if is_clock && !name.ends_with(']') {
                    name += " [MHz]";
                }
                let key = (kind.or_zero(), id.or_zero());
                places.insert(key, (all.len(), is_clock));
                all.push(Series::new(gpu, name, window));
            }
        })?;
        if !all.is_empty() {
            let columns = ["timestamp", "typeId", "metricId", "value"];
            (self.database).scan("GPU_METRICS", columns, |[time, kind, id, value]| {
                if let Some(&(place, is_clock)) = places.get(&(kind.or_zero(), id.or_zero())) {
                    let value = match value.or_zero() {
                        // Whatever its name says, a clock is stored in hertz, in 32 signed bits.
                        hertz @ (..0 | 100_000..) if is_clock => f64::from(hertz as u32) / 1e6,
                        value => value as f64,
                    };
                    all[place].add(time.or_zero(), value);
                }
            })?;
        }
        all.retain(|series| series.mean().is_some());
        all.sort_by_key(|series| series.device);
        self.builder.trace.series = all;
        Ok(())
    }

    fn machine(&mut self) -> Result<(), Error> {
        let (used, trace) = (self.used_gpus(), &mut self.builder.trace);
        let machine = &mut trace.machine;
        machine.tool = "nsys";
        let columns = ["id?", "name?", "computeMajor?", "computeMinor?"];
        for table in ["TARGET_INFO_GPU", "TARGET_INFO_CUDA_GPU"] {
            (self.database).scan(table, columns, |[id, name, major, minor]| {
                let capability = (major.int()).map(|major| format!("{major}.{}", minor.or_zero()));
                let model = (label(&name.text()), capability);
                let is_used = self.gpus.is_empty() || used.contains(&(id.or_zero() as u32));
                let is_new = !machine.models.iter().any(|known| known.0 == model.0);
                if is_used && is_new && !model.0.is_empty() && machine.models.len() < 16 {
                    machine.models.push(model);
                }
            })?;
        }
        (self.database).scan(
            "TARGET_INFO_SYSTEM_ENV",
            ["name?", "value?"],
            |[name, value]| {
                if name.text() == "NvDriverVersion" && value.text().contains('.') {
                    machine.driver = Some(label(&value.text()));
                }
            },
        )?;
        (self.database).scan("ANALYSIS_DETAILS", ["duration?"], |[duration]| {
            trace.end = trace.end.max(duration.int().filter(|ns| *ns > 0));
        })?;
        (self.database).scan(
            "TARGET_INFO_SESSION_START_TIME",
            ["utcEpochNs?"],
            |[epoch]| {
                trace.epoch_ns = epoch.int().filter(|ns| *ns > 0);
            },
        )
    }

    fn ranks(&mut self) -> Result<(), Error> {
        let trace = &mut self.builder.trace;
        (self.database).scan("MPI_RANKS", ["globalTid?", "rank?"], |[tid, rank]| {
            (trace.ranks).extend(rank.int().map(|rank| (process(tid), rank as u32)));
        })?;
        let mut found = BTreeMap::new();
        (self.database).scan("META_DATA_CAPTURE", ["name?", "value?"], |[name, value]| {
            if name.text().contains("ENVIRONMENT_VARIABLE")
                && let Some((variable, rank)) = value.text().split_once('=')
                && let Some(order) = RANK_VARIABLES.iter().position(|it| *it == variable)
                && let Ok(rank) = rank.trim_matches('"').parse::<u32>()
            {
                found.insert(order, rank);
            }
        })?;
        // That is the environment which nsys started with. If several processes came of it, it was their launcher's.
        let processes = BTreeSet::from_iter(trace.streams.iter().map(|it| it.process));
        if let (&[process], Some(rank)) = (&Vec::from_iter(processes)[..], found.values().next()) {
            trace.ranks.entry(process).or_insert(*rank);
        }
        Ok(())
    }

    /// What nsys recorded that bears on CUDA, its errors first.
    fn reasons(&mut self) -> Result<Vec<String>, Error> {
        let mut found = Vec::new();
        let columns = ["severity?", "text?"];
        (self.database).scan("DIAGNOSTIC_EVENT", columns, |[severity, text]| {
            let (severity, text) = (severity.or_zero(), text.text());
            let of_cuda = ["CUDA", "CUPTI", "GPU"].iter().any(|it| text.contains(it));
            if severity == ERROR || severity == WARNING && of_cuda {
                let words = Vec::from_iter(text.split_whitespace()).join(" ");
                found.push(((!of_cuda, -severity), label(&words)));
            }
        })?;
        found.sort_by_key(|(order, _)| *order);
        let mut seen = BTreeSet::new();
        let texts = found.iter().filter(|(_, text)| seen.insert(text));
        let texts = texts.map(|(_, text)| format!("nsys recorded: {text}"));
        let mut reasons = Vec::from_iter(texts.take(MOST_REASONS));
        let trace = &self.builder.trace;
        let calls: usize = trace.threads.iter().map(|it| it.calls.len()).sum();
        if calls > 0 || reasons.is_empty() {
            let copies = trace.operations().count();
            reasons.push(format!(
                "CUDA calls in it: {calls}. Copies and memsets: {copies}."
            ));
        }
        Ok(reasons)
    }
}

/// `cudaMalloc_v3020` is what a program calls as `cudaMalloc`.
fn without_version(call: &str) -> &str {
    match call.rsplit_once("_v") {
        Some((name, digits)) if digits.len() > 3 && digits.parse::<u32>().is_ok() => name,
        _ => call,
    }
}

/// PyTorch's `emit_nvtx` numbers each range, as in `aten::mm, seq = 7, op_id = 90`, so that no two would add up.
fn without_serials(range: &str) -> &str {
    let mut commas = range.match_indices(',').map(|(at, _)| range.split_at(at));
    let cut =
        commas.find(|(_, rest)| rest.starts_with(", seq = ") || rest.starts_with(", op_id = "));
    cut.map_or(range, |(name, _)| name)
}

fn copy_name(kind: i64) -> &'static str {
    match kind {
        1 | 3 | 11 => "Memcpy HtoD",
        2 | 4 | 12 => "Memcpy DtoH",
        5..=8 | 13 => "Memcpy DtoD",
        10 => "Memcpy PtoP",
        _ => "Memcpy",
    }
}
