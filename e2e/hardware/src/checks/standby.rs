//! nsys on standby, as in an armed pod.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use gpuprof_crds::options::CudaGraphs;
use gpuprof_nsight::Resident;

use crate::assumption::Assumption::StopSparesProgram;
use crate::bench::{Bench, judge, marked_pid, poll, tail};
use crate::{parts, workload};

const WINDOWS: u32 = 10;
const WINDOW: Duration = Duration::from_secs(1);
/// A `stop` takes a few seconds.
const HANG: Duration = Duration::from_secs(30);
const END: &str = "end";
const ENDED: &str = "ended.pid";

pub fn windows(bench: &Bench) -> Result<()> {
    let resident = Resident {
        nsys: bench.nsys()?,
        tmp: std::env::temp_dir(),
        name: format!("gpuprof-hardware-{}", std::process::id()),
    };
    let options = Resident::options(CudaGraphs::Whole);
    let report = resident.tmp.join("window.nsys-rep");
    let program = workload::program(&[
        "fp32=1",
        &format!("mark={}", parts::READY),
        &format!("trickle={END}"),
        &format!("mark={ENDED}"),
    ])?;
    let mut nsys = bench.start("launch", &mut resident.launch(&options, &program)?)?;
    let program = nsys.reaches(parts::READY)?;
    let refute = |why: String| judge(StopSparesProgram, false, why);
    for window in 1..=WINDOWS {
        let mut start = bench.start("start", &mut resident.start(&options, &report)?)?;
        ensure!(start.wait()?.success(), "nsys start: {}", tail(&start.log));
        sleep(WINDOW);
        let mut stop = bench.start("stop", &mut resident.stop())?;
        let stopped = poll(HANG, || stop.status());
        if program.has_ended()? {
            return refute(format!("it died in capture {window}: {}", tail(&nsys.log)));
        }
        if stopped.is_none() {
            return refute(format!("nsys stop hung in capture {window}"));
        }
    }
    fs::write(END, "")?;
    if poll(HANG, || marked_pid(ENDED)).is_none() {
        return refute("it did not run on after the last capture".into());
    }
    // This fails for a report with no kernel, where surviving would show nothing.
    resident.nsys.summarise(&report, &resident.tmp)?;
    judge(StopSparesProgram, true, format!("{WINDOWS} captures"))
}
