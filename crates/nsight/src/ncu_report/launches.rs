//! Adds a report's launches up, as they stream by.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use super::blocks::Blocks;
use super::code::Modules;
use super::detail::{self, Detail, Slowest};
use super::fault::{Fault, Room};
use super::headers::{Headers, TOO_MANY_NAMES};
use super::messages::{ResultKind, text};
use super::values::{Catalogue, Values};
use super::{advice, asked};
use crate::metrics::{self, LaunchFigures};
use crate::summary::tally::Tally;
use crate::{Environment, Summary};

/// About what is kept for each kernel, besides its name.
const KERNEL_BYTES: usize = 16 << 10;
/// And for each metric that was asked for, in each kernel.
const METRIC_BYTES: usize = 512;
/// A session's summary may have 16 MiB. Beyond this, the shortest kernels go without their lists.
const MOST_DETAIL_BYTES: usize = 8 << 20;

pub(super) struct Launches<'a> {
    headers: &'a Headers,
    /// The session's own metrics. Without a session, the report says what was asked for.
    asked: Option<&'a [String]>,
    knows_asked: bool,
    catalogue: Catalogue<'a>,
    modules: Modules,
    room: Room,
    tally: Tally,
    details: BTreeMap<String, Detail<'a>>,
    gpus: BTreeSet<String>,
    capabilities: BTreeSet<String>,
    by_device: BTreeMap<Option<u64>, u64>,
}

impl<'a> Launches<'a> {
    pub fn new(headers: &'a Headers, asked: Option<&'a [String]>) -> Self {
        Self {
            headers,
            asked,
            knows_asked: false,
            catalogue: Catalogue::new(&headers.names, |it| {
                metrics::is_read(it) || detail::is_read(it)
            }),
            modules: Modules::new(),
            room: Room::new(1 << 30, "its kernels would take over 1 GiB of memory"),
            tally: Tally::default(),
            details: BTreeMap::new(),
            gpus: BTreeSet::new(),
            capabilities: BTreeSet::new(),
            by_device: BTreeMap::new(),
        }
    }

    /// After a fault, it has the launches that came before.
    pub fn read(&mut self, file: &File) -> Result<(), Fault> {
        let mut blocks = Blocks::open(file)?;
        while let Some((block, _)) = blocks.next_block()? {
            let process = block.process.map_or(0, |process| process.id);
            for _ in 0..block.sources {
                // Without its code, a kernel loses only the figures that are then in doubt.
                if let Some(source) = blocks.next_message()? {
                    self.modules.add(process, source)?;
                }
            }
            for (kind, count) in block.results() {
                for _ in 0..count {
                    self.add(process, kind, blocks.next_launch()?)?;
                }
            }
        }
        Ok(())
    }

    /// Nothing is counted until all of the launch has been read.
    fn add(&mut self, process: u64, kind: ResultKind, bytes: &[u8]) -> Result<(), Fault> {
        let (launch, lists) = (kind.decode(bytes)?, kind.lists());
        let name = match launch.demangled.as_deref() {
            None => return Err(Fault::damaged("a launch has no kernel name")),
            Some([]) => text(&launch.mangled),
            Some(name) => text(name),
        };
        if !self.knows_asked {
            let items = match self.asked {
                Some(items) => Some(items.to_vec()),
                None => asked::items(bytes, lists.sections)?,
            };
            if let Some(items) = items {
                self.catalogue.ask(&items, bytes, lists.metrics)?;
                self.knows_asked = true;
            }
        }
        let values = self.catalogue.read(bytes, lists.metrics)?;
        if values.has_unnamed && self.headers.has_more_names {
            return Err(Fault::TooLarge(TOO_MANY_NAMES));
        }
        let figures = match values.has_failed {
            true => LaunchFigures::default(),
            false => {
                let listing = self.modules.listing(process, &launch, &values)?;
                LaunchFigures {
                    has_own_metrics: !values.asked.is_empty(),
                    ..LaunchFigures::from_metrics(&values.numbers, listing.as_ref())
                }
            }
        };
        let known = self.details.get(&name);
        let duration_ns = (!values.has_failed).then(|| figures.duration_ns.unwrap_or(0.0));
        let longest = known.and_then(|it| Some(it.slowest.as_ref()?.duration_ns));
        let slowest = match duration_ns.filter(|_| duration_ns > longest) {
            None => None,
            Some(duration_ns) => {
                let findings = advice::findings(bytes, lists.rules, self.headers.release)?;
                Some(Slowest::of(&launch, duration_ns, &values.numbers, findings))
            }
        };
        let texts = name.len() + values.gpu.as_ref().map_or(0, String::len);
        let metrics = known.map_or(values.asked.len(), |it| it.growth(&values));
        (self.room).take(texts + METRIC_BYTES * metrics + known.map_or(KERNEL_BYTES, |_| 0))?;

        self.tally.add(&name, &figures);
        let stream = format!("{process}/{}/{}", launch.context, launch.stream);
        self.tally.order.add(&stream, &name);
        let detail = self.details.entry(name).or_default();
        if let Some(duration_ns) = duration_ns {
            detail.add(&values, duration_ns);
        }
        detail.slowest = slowest.or(detail.slowest.take());
        self.add_gpu(values);
        Ok(())
    }

    fn add_gpu(&mut self, values: Values) {
        self.gpus.extend(values.gpu.filter(|it| !it.is_empty()));
        let capability = values.numbers.capability();
        (self.capabilities).extend(capability.map(|(major, minor)| format!("{major}.{minor}")));
        *self.by_device.entry(values.numbers.device()).or_default() += 1;
    }

    pub fn most_on_a_gpu(&self) -> u64 {
        self.by_device.values().copied().max().unwrap_or(0)
    }

    pub fn missing_metrics(&self) -> Vec<String> {
        // A `regex:` that matches nothing fails the run by itself.
        let is_missing = |name: &&String| {
            let sampled = name.strip_prefix("pmsampling:");
            let mut spellings = [name.as_str()].into_iter().chain(sampled);
            !name.starts_with("regex:") && !spellings.any(|it| self.catalogue.has_had(it))
        };
        self.asked
            .into_iter()
            .flatten()
            .filter(is_missing)
            .cloned()
            .collect()
    }

    /// None if there was no launch.
    pub fn finish(mut self) -> Option<Summary> {
        if self.tally.is_empty() {
            return None;
        }
        let join =
            |all: BTreeSet<String>| (!all.is_empty()).then(|| Vec::from_iter(all).join(", "));
        let mut summary = self.tally.finish(Environment {
            gpu: join(self.gpus),
            gpu_count: Some(self.by_device.len() as u64),
            compute_capability: join(self.capabilities),
            driver: self.headers.driver.clone(),
            cuda: self.headers.cuda.clone(),
            tool: self.headers.release.map(|release| format!("ncu {release}")),
            ..Environment::default()
        });
        let mut room = Room::new(MOST_DETAIL_BYTES, "");
        for kernel in &mut summary.kernels {
            self.details
                .remove(&kernel.name)
                .unwrap_or_default()
                .fill(kernel);
            let findings = kernel
                .findings
                .iter()
                .flatten()
                .map(|it| it.text.len() + 256);
            let metrics = kernel
                .metrics
                .iter()
                .flatten()
                .map(|(name, _)| name.len() + 32);
            let stalls = kernel.stalls.iter().flatten().map(|_| 96);
            if room
                .take(findings.chain(metrics).chain(stalls).sum())
                .is_err()
            {
                (kernel.findings, kernel.metrics, kernel.stalls) = (None, None, None);
            }
        }
        Some(summary)
    }
}
