//! Takes the metrics that are needed out of a launch. A full report has a thousand others.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use prost::encoding::decode_varint;

use super::asked;
use super::fault::Fault;
use super::messages::{Id, Metric, Value, each, text};
use crate::MetricValue;
use crate::metrics::{DURATION, INSTRUCTION_COUNTS, LaunchMetrics};

const GPU_NAME: &str = "device__attribute_display_name";
const FUNCTION_ADDRESSES: &str = "launch__function_pcs";
const MOST_NAME_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Use {
    None,
    Figure,
    GpuName,
    InstructionCounts,
    FunctionAddresses,
}

/// The report's metrics, each with its use.
pub(super) struct Catalogue<'a> {
    names: &'a [String],
    uses: Vec<Use>,
    /// Whether any launch has had it.
    seen: Vec<bool>,
    asked: Vec<bool>,
}

/// One launch's metrics.
#[derive(Default)]
pub(super) struct Values<'a, 'm> {
    pub numbers: LaunchMetrics<'a>,
    /// A launch that failed has NaN for its time, and whatever else it has is no measurement.
    pub has_failed: bool,
    pub has_unnamed: bool,
    pub gpu: Option<String>,
    pub asked: BTreeMap<&'a str, MetricValue>,
    /// These two have a value for each instruction or function, and are still encoded.
    pub instruction_counts: &'m [u8],
    pub function_addresses: &'m [u8],
}

impl<'a> Catalogue<'a> {
    /// `is_read` picks the metrics whose numbers are kept.
    pub fn new(names: &'a [String], is_read: fn(&str) -> bool) -> Self {
        let use_of = |name: &String| match name.as_str() {
            GPU_NAME => Use::GpuName,
            INSTRUCTION_COUNTS => Use::InstructionCounts,
            FUNCTION_ADDRESSES => Use::FunctionAddresses,
            name if is_read(name) => Use::Figure,
            _ => Use::None,
        };
        Self {
            names,
            uses: names.iter().map(use_of).collect(),
            seen: vec![false; names.len()],
            asked: vec![false; names.len()],
        }
    }

    /// Marks the metrics that `items` stand for. ncu lists what a `regex:`, a `group:` or a `breakdown:`
    /// came to in a metric of that name, which `launch` has.
    pub fn ask(&mut self, items: &[String], launch: &[u8], field: u32) -> Result<(), Fault> {
        let items = BTreeSet::from_iter(items.iter().map(String::as_str));
        let is_in =
            |set: &BTreeSet<&str>, name: &str| asked::stems(name).any(|it| set.contains(it));
        let is_list = |name: &str| {
            ["regex:", "group:", "breakdown:"]
                .iter()
                .any(|it| name.starts_with(it))
        };
        let is_item = Vec::from_iter(self.names.iter().map(|name| is_in(&items, name)));
        let known = BTreeSet::from_iter(self.names.iter().map(String::as_str));
        let mut listed = BTreeSet::new();
        each(launch, field, |metric| {
            let place = name_of(metric)?;
            if is_item.get(place) == Some(&true) && is_list(&self.names[place]) {
                let list = Metric::decode(metric)?.value.and_then(|it| it.text);
                let list = text(&list.unwrap_or_default());
                listed.extend(
                    list.split(',')
                        .filter_map(|name| known.get(name.trim()).copied()),
                );
            }
            Ok(())
        })?;
        let names = self.names.iter().zip(is_item);
        let is_asked = |(name, is_item): (&String, bool)| {
            (is_item || listed.contains(name.as_str())) && !is_list(name)
        };
        self.asked = names.map(is_asked).collect();
        Ok(())
    }

    pub fn read<'m>(&mut self, launch: &'m [u8], field: u32) -> Result<Values<'a, 'm>, Fault> {
        let mut values = Values::default();
        each(launch, field, |metric| {
            let place = name_of(metric)?;
            // A report that was cut has lost the names that came last.
            let Some(name) = self.names.get(place) else {
                values.has_unnamed = true;
                return Ok(());
            };
            self.seen[place] = true;
            let value = || Metric::decode(metric).map(|metric| metric.value);
            if self.asked[place]
                && name.len() <= MOST_NAME_BYTES
                && let Some(value) = value()?.and_then(shown)
            {
                values.asked.insert(name, value);
            }
            match self.uses[place] {
                Use::None => {}
                Use::GpuName => values.gpu = value()?.and_then(|it| it.text).map(|it| text(&it)),
                Use::InstructionCounts => values.instruction_counts = metric,
                Use::FunctionAddresses => values.function_addresses = metric,
                Use::Figure => values.add(name, value()?.and_then(|it| it.number())),
            }
            Ok(())
        })?;
        Ok(values)
    }

    /// A name with no suffix stands for that metric with any suffix.
    pub fn has_had(&self, name: &str) -> bool {
        let mut seen = self.names.iter().zip(&self.seen).filter(|(_, seen)| **seen);
        seen.any(|(whole, _)| asked::stems(whole).any(|stem| stem == name))
    }
}

impl<'a> Values<'a, '_> {
    fn add(&mut self, name: &'a str, number: Option<f64>) {
        let Some(number) = number else {
            return;
        };
        self.has_failed |= name == DURATION && number.is_nan();
        // No counter is as wide, and sums of smaller values stay finite.
        if (0.0..1e30).contains(&number) {
            // As ncu shows a percentage. A pipe that is busy for less than this counts as idle.
            let is_percent = name.contains(".pct");
            let shown = (100.0 * number).round() / 100.0;
            (self.numbers.0).insert(name, if is_percent { shown } else { number });
        }
    }
}

/// ncu writes this field first, so the rest of most metrics is never looked at.
fn name_of(metric: &[u8]) -> Result<usize, Fault> {
    let id = match metric {
        [0x08, rest @ ..] => decode_varint(&mut &*rest)?,
        _ => Id::decode(metric)?.id,
    };
    Ok(usize::try_from(id).unwrap_or(usize::MAX))
}

fn shown(value: Value) -> Option<MetricValue> {
    let number = value.number().filter(|it| it.abs() < 1e30);
    let words = || Some(text(value.text.as_ref()?).chars().take(200).collect());
    (number.map(MetricValue::Number)).or_else(|| words().map(MetricValue::Text))
}
