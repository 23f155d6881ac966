//! Finds a quantity among a launch's metrics, whose names differ by chip, release and section.

use std::collections::BTreeMap;

pub(crate) const DURATION: &str = "gpu__time_duration.sum";
pub(super) const OF_PEAK: &str = "avg.pct_of_peak_sustained_elapsed";
const SECTOR_BYTES: f64 = 32.0;

/// A launch's metrics by name. One that was not measured is absent.
#[derive(Default)]
pub(crate) struct LaunchMetrics<'a>(pub BTreeMap<&'a str, f64>);

impl LaunchMetrics<'_> {
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).copied()
    }

    /// The GPU's compute capability, as its major and minor number.
    pub fn capability(&self) -> Option<(u8, u8)> {
        let part = |which| self.get(&format!("device__attribute_compute_capability_{which}"));
        Some((part("major")? as u8, part("minor")? as u8))
    }

    pub fn device(&self) -> Option<u64> {
        Some(self.get("device__attribute_device_index")? as u64)
    }

    pub(super) fn percent(&self, counter: &str) -> Option<f64> {
        self.get(&format!("{counter}.{OF_PEAK}"))
    }

    pub(super) fn seconds(&self) -> Option<f64> {
        Some(self.get(DURATION)? / 1e9)
    }

    /// An SM, its partitions and the cluster around it share a clock, and each section names another.
    pub(super) fn clock(&self, unit: &str) -> Option<f64> {
        let units: &[&str] = match unit {
            "dram" => &["dram"],
            _ => &["sm", "smsp", "gpc"],
        };
        let cycles = |suffix: &str| {
            (units.iter()).find_map(|unit| self.get(&format!("{unit}__cycles_elapsed.{suffix}")))
        };
        let counted = || Some(cycles("avg").or_else(|| cycles("max"))? / self.seconds()?);
        (cycles("avg.per_second").or_else(counted)).filter(|hz| hz.is_finite())
    }

    pub(super) fn peak(&self, counter: &str) -> Option<f64> {
        self.get(&format!("{counter}.sum.peak_sustained"))
    }

    /// The stock sections collect only rates, which may come from another pass than the time. So
    /// the exact sum is preferred.
    pub(super) fn count(&self, counter: &str) -> Option<f64> {
        let sum = |suffix: &str| self.get(&format!("{counter}.sum{suffix}"));
        let (unit, _) = counter.split_once("__")?;
        let rate =
            || sum(".per_second").or_else(|| Some(sum(".per_cycle_elapsed")? * self.clock(unit)?));
        sum("").or_else(|| Some((rate()? * self.seconds()?).round()))
    }

    pub(super) fn dram_bytes(&self) -> Option<f64> {
        let both_ways = |counter: &str| {
            let parts = |op| {
                let part = |way| self.count(&format!("{counter}{op}_{way}"));
                Some(part("read")? + part("write")?)
            };
            (self.count(counter).or_else(|| parts(""))).or_else(|| parts("_op"))
        };
        both_ways("dram__bytes").or_else(|| Some(SECTOR_BYTES * both_ways("dram__sectors")?))
    }

    /// Adds, multiplies and fused multiply-adds.
    pub(super) fn instructions(&self, precision: char, packing: &str) -> Option<[f64; 3]> {
        let count = |op| {
            self.count(&format!(
                "smsp__sass_thread_inst_executed_op_{precision}{op}{packing}_pred_on"
            ))
        };
        Some([count("add")?, count("mul")?, count("fma")?])
    }

    pub(super) fn ran_fp16(&self) -> bool {
        ["fp16", "fma_type_fp16"].iter().any(|pipe| {
            let name = format!("sm__inst_executed_pipe_{pipe}.avg.pct_of_peak_sustained_active");
            self.get(&name) > Some(0.0)
        })
    }

    /// ncu's own sections take the second version on Ada. On Hopper the pipe also does plain FP16,
    /// and two more counters tell whether that was all.
    pub(super) fn tensor_pipe_percent(&self) -> Option<f64> {
        let busy = |kind: &str| self.percent(&format!("sm__pipe_tensor_{kind}"));
        let matrices = [
            "type_hmma_hgmma_qgmma_imma_igmma_bmma_bgmma_cycles_active",
            "op_dmma_cycles_active",
        ];
        if matrices.map(busy) == [Some(0.0); 2] {
            return Some(0.0);
        }
        busy("cycles_active_v2").or_else(|| busy("cycles_active"))
    }
}
