//! A job as one Chrome trace, which ui.perfetto.dev opens.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};

use gpuprof_timeline::trace::{Event, Kind};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::recording::{Clock, Recording};

/// A track's events must nest. Those that cannot go to up to this many more tracks.
const MOST_SPARE_TRACKS: usize = 64;

/// Each GPU is a process with a track for each stream, and so is each host process with its threads.
pub fn write(recordings: &[Recording], out: impl Write) -> io::Result<()> {
    let mut writer = Writer {
        out: io::BufWriter::with_capacity(1 << 16, out),
        separator: "",
        last_id: 0,
    };
    write!(writer.out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
    for (recording, clock) in recordings.iter().zip(Clock::of_each(recordings)) {
        writer.member(recording, clock)?;
    }
    writeln!(writer.out, "\n]}}")?;
    writer.out.flush()
}

struct Writer<W> {
    out: W,
    separator: &'static str,
    /// Members may use the same process and thread numbers, so all are made up.
    last_id: u32,
}

impl<W: Write> Writer<W> {
    fn member(&mut self, recording: &Recording, clock: Clock) -> io::Result<()> {
        let trace = &recording.trace;
        let names = recording.short_names().into_iter();
        let names = names
            .map(|name| Value::from(name).to_string())
            .collect_vec();
        for device in &trace.devices {
            let pid = self.process(&recording.gpu_title(device))?;
            let mut streams = BTreeMap::<_, Vec<_>>::new();
            for it in &device.operations {
                streams.entry(it.stream).or_default().push(it);
            }
            for (stream, operations) in streams {
                let title = format!("stream {}", trace.streams[stream as usize].id);
                let events = operations.iter().map(|it| (&it.event, category(it.kind)));
                self.track(pid, &title, events, &names, clock)?;
            }
            for series in trace.series.iter().filter(|it| it.device == device.id) {
                let name = Value::from(crate::names::one_line(&series.name));
                for (time, value) in series.points() {
                    let ts = Micros(clock.at(time));
                    self.event(format_args!(
                        r#"{{"ph":"C","pid":{pid},"name":{name},"ts":{ts},"args":{{"mean":{value}}}}}"#
                    ))?;
                }
            }
        }
        for threads in trace.threads.chunk_by(|a, b| a.process == b.process) {
            if threads
                .iter()
                .all(|it| it.calls.is_empty() && it.ranges.is_empty())
            {
                continue;
            }
            let pid = self.process(&recording.host_title(&threads[0]))?;
            for thread in threads {
                for (what, events) in [("range", &thread.ranges), ("call", &thread.calls)] {
                    let title = format!("thread {}, {what}s", thread.id);
                    self.track(
                        pid,
                        &title,
                        events.iter().map(|it| (it, what)),
                        &names,
                        clock,
                    )?;
                }
            }
        }
        Ok(())
    }

    fn process(&mut self, title: &str) -> io::Result<u32> {
        self.last_id += 1;
        // Perfetto writes the made-up number behind each name, where it would read as a part of a rank's.
        let (pid, title) = (self.last_id, format!("{title}, group"));
        self.event(
            json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}),
        )?;
        Ok(pid)
    }

    fn track<'a>(
        &mut self,
        pid: u32,
        title: &str,
        events: impl Iterator<Item = (&'a Event, &'static str)>,
        names: &[String],
        clock: Clock,
    ) -> io::Result<()> {
        // Each track's number, and the ends of the events that are open on it.
        let mut tracks: Vec<(u32, Vec<i64>)> = Vec::new();
        for (event, category) in events {
            let fitting = tracks.iter_mut().position(|(_, open)| {
                while open.pop_if(|end| *end <= event.start).is_some() {}
                open.last().is_none_or(|end| event.end <= *end)
            });
            let place = fitting.unwrap_or(tracks.len().min(MOST_SPARE_TRACKS));
            if place == tracks.len() {
                self.last_id += 1;
                let (tid, title) = (self.last_id, format!("{title}, track"));
                tracks.push((tid, Vec::new()));
                self.event(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": title}}))?;
            }
            let (tid, open) = &mut tracks[place];
            open.push(event.end);
            let (name, ts) = (&names[event.name as usize], Micros(clock.at(event.start)));
            let dur = Micros(event.duration());
            self.event(format_args!(
                r#"{{"ph":"X","cat":"{category}","name":{name},"pid":{pid},"tid":{tid},"ts":{ts},"dur":{dur}}}"#
            ))?;
        }
        Ok(())
    }

    fn event(&mut self, json: impl fmt::Display) -> io::Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",");
        write!(self.out, "{separator}\n{json}")
    }
}

/// PyTorch's words, which tools for its traces know.
fn category(kind: Kind) -> &'static str {
    match kind {
        Kind::Kernel | Kind::Communication | Kind::Graph => "kernel",
        Kind::Copy => "gpu_memcpy",
        Kind::Memset => "gpu_memset",
    }
}

/// Nanoseconds, written as microseconds.
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
