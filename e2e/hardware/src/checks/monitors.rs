//! Other tools beside ncu: those that the machine happens to have.

use std::process::Command;

use anyhow::{Result, ensure};

use super::holders::second_ncu;
use super::reports::python;
use crate::assumption::Assumption::{self, *};
use crate::bench::{self, Bench, is_mapped, judge, skip};
use crate::{parts, workload};

const CUPTI_TRACING: &str = "
import os, time, torch
from torch.profiler import ProfilerActivity, profile
with profile(activities=[ProfilerActivity.CUDA]):
    torch.ones(8, device='cuda').sum().item()
    with open('ready.pid', 'w') as file:
        print(os.getpid(), file=file)
    time.sleep(600)
";

pub fn gpm(bench: &Bench) -> Result<()> {
    let mut command = bench::part(&["sample-gpm", &bench.gpu()?.uuid])?;
    leaves_free(bench, GpmIsFree, &mut command)
}

pub fn cupti(bench: &Bench) -> Result<()> {
    let [program, arguments @ ..] = python(CUPTI_TRACING)?;
    leaves_free(
        bench,
        CuptiTracingIsFree,
        Command::new(program).args(arguments),
    )
}

fn leaves_free(bench: &Bench, assumption: Assumption, command: &mut Command) -> Result<()> {
    bench.require_free()?;
    bench
        .start("monitor", command)?
        .reaches(parts::READY)?
        .save_files("monitor")?;
    let (look, ncu) = (bench.look("it runs")?, second_ncu(bench, "ncu")?);
    judge(
        assumption,
        look.is_free() && ncu.profiled(),
        format!("{look:x?}; {}", ncu.evidence()),
    )
}

pub fn nsys(bench: &Bench) -> Result<()> {
    bench.require_free()?;
    let mut command = Command::new(bench.nsys()?.path());
    command.args([
        "profile",
        "--gpu-metrics-devices=cuda-visible",
        "--trace=none",
        "--sample=none",
    ]);
    command
        .args(["--cpuctxsw=none", "--output"])
        .arg(std::env::temp_dir().join("nsys"));
    command.args(workload::program(&[
        "fp32=1",
        "mark=ready.pid",
        "await=never",
    ])?);
    bench.start("nsys", &mut command)?.reaches(parts::READY)?;
    let (look, ncu) = (
        bench.look("nsys samples GPU metrics")?,
        second_ncu(bench, "ncu")?,
    );
    judge(
        NsysMetricsHold,
        look.is_taken() && !ncu.profiled(),
        format!("{look:x?}; {}", ncu.evidence()),
    )
}

/// Only a DCGM that happens to run here can be observed.
pub fn dcgm(bench: &Bench) -> Result<()> {
    ensure!(is_mapped(&["libdcgm"]), "it needs DCGM running");
    let has_gpm = parts::nvml()?
        .device_by_uuid(&*bench.gpu()?.uuid)?
        .gpm_support()
        .unwrap_or(false);
    let look = bench.look("DCGM runs")?;
    ensure!(
        look.profiler_class == 0,
        "the counters are not to be had: {look:x?}"
    );
    if has_gpm {
        judge(DcgmWithGpmIsFree, look.is_free(), format!("{look:x?}"))?;
    } else if is_mapped(&["libdcgmmoduleprofiling"]) {
        judge(DcgmHolds, look.is_taken(), format!("{look:x?}"))?;
    }
    skip(
        DcgmHolds,
        "it needs DCGM's profiling module on a GPU without GPM",
    )?;
    skip(DcgmWithGpmIsFree, "it needs a GPU with GPM")
}
