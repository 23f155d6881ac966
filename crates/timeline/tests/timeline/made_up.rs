//! Programs whose figures are known. Times are in microseconds.

use gpuprof_timeline::trace::{Builder, Event, Kind, Stream};
use gpuprof_timeline::{Timeline, Trace};

pub fn is_nccl(name: &str) -> bool {
    name.contains("nccl")
}

#[derive(Default)]
pub struct Program {
    builder: Builder,
    correlation: u32,
}

impl Program {
    fn event(&mut self, name: &str, start: i64, length: i64) -> Event {
        let name = self.builder.name(name);
        Event::new(
            start * 1000,
            (start + length) * 1000,
            name,
            self.correlation,
        )
    }

    /// It starts the operations that are added before the next call.
    pub fn call(&mut self, name: &str, start: i64, length: i64) -> &mut Self {
        self.correlation += 1;
        let event = self.event(name, start, length);
        self.builder.thread(1, 1).calls.push(event);
        self
    }

    pub fn range(&mut self, name: &str, start: i64, length: i64) -> &mut Self {
        let event = self.event(name, start, length);
        self.builder.thread(1, 1).ranges.push(event);
        self
    }

    pub fn overhead(&mut self, name: &str, start: i64, length: i64) -> &mut Self {
        let event = self.event(name, start, length);
        self.builder.thread(1, 1).overhead.push(event);
        self
    }

    pub fn run(&mut self, name: &str, start: i64, length: i64) -> &mut Self {
        let kind = match name {
            "copy" => Kind::Copy,
            "memset" => Kind::Memset,
            "graph" => Kind::Graph,
            _ => Kind::Kernel,
        };
        let (event, stream) = (
            self.event(name, start, length),
            Stream { process: 1, id: 7 },
        );
        self.builder.operation(0, stream, kind, event, 10);
        self
    }

    pub fn launch(&mut self, name: &str, start: i64, length: i64) -> &mut Self {
        self.call("cudaLaunchKernel", start - 5, 4)
            .run(name, start, length)
    }

    pub fn trace(&mut self) -> Trace {
        std::mem::take(&mut self.builder).finish(is_nccl)
    }

    pub fn timeline(&mut self) -> Timeline {
        Timeline::of(&self.trace())
    }
}
