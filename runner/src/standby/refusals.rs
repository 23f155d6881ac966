//! Why an armed pod may not be captured. No I/O.

use std::collections::BTreeSet;

use gpuprof_diagnosis::{Code, Finding};
use gpuprof_nsight::{Release, ResidentState};
use gpuprof_session::outcome::cut;
use gpuprof_session::standby::{off_standby, short_of_memory};

/// What the container's memory limit must leave before a capture.
const ROOM_TO_BEGIN: u64 = 256 << 20;
/// From this release on, a program dies of SIGSEGV at its second capture unless it can open this device.
const NEEDS_UVM_TOOLS: Release = Release::new(2025, 2, 0);
pub const UVM_TOOLS: &str = "/dev/nvidia-uvm-tools";

/// `room` is what the container's memory limit leaves, if it has one.
pub fn before_rehearsal(state: ResidentState, room: Option<u64>) -> Result<(), Finding> {
    match (state, room) {
        (ResidentState::OnStandby, Some(room @ ..ROOM_TO_BEGIN)) => Err(short_of_memory(room)),
        (ResidentState::OnStandby, _) => Ok(()),
        (ResidentState::Gone, _) => Err(off_standby("nsys's session has ended")),
        _ => Err(failed("nsys is still busy with an earlier capture")),
    }
}

/// `error` is from opening [`UVM_TOOLS`].
pub fn for_uvm_tools(release: Release, error: Option<impl ToString>) -> Result<(), Finding> {
    let Some(error) = error.filter(|_| release >= NEEDS_UVM_TOOLS) else {
        return Ok(());
    };
    let summary = format!("nsys {release} can crash a program that cannot open {UVM_TOOLS}.");
    Err(Finding::new(Code::GPU_DEVICES_MISSING, summary).with_evidence(error.to_string()))
}

/// nsys samples every GPU that the container sees.
pub fn for_gpu_metrics(visible: usize, given: &[String]) -> Result<(), Finding> {
    let given = BTreeSet::from_iter(given).len();
    if visible <= given {
        return Ok(());
    }
    let summary = "GPU metrics would take the counters of GPUs that the pod was not given.";
    Err(Finding::new(Code::GPU_NOT_SELECTABLE, summary)
        .with_evidence(format!(
            "the container sees {visible} GPUs, and was given {given}"
        ))
        .with_fix("Capture without GPU metrics, or run the container unprivileged."))
}

pub fn failed(why: impl ToString) -> Finding {
    Finding::new(
        Code::UNKNOWN_PROFILER_ERROR,
        "Nsight Systems could not record the window. The program runs on.",
    )
    .with_evidence(cut(why.to_string().trim(), 1000))
    .with_fix("Capture again. If that fails too, restart the pod when that suits you.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_is_refused_only_where_it_could_harm_the_program_or_a_neighbour() {
        use ResidentState::{Gone, OnStandby};
        let (old, new) = (Release::new(2025, 1, 1), Release::new(2025, 3, 1));
        let gpus = |uuids: &[&str]| Vec::from_iter(uuids.iter().map(|it| it.to_string()));
        let cases = [
            (before_rehearsal(OnStandby, None), None),
            (before_rehearsal(OnStandby, Some(256 << 20)), None),
            (
                before_rehearsal(OnStandby, Some(255 << 20)),
                Some(Code::OUT_OF_MEMORY),
            ),
            (before_rehearsal(Gone, Some(0)), Some(Code::NOT_ARMED)),
            (for_uvm_tools(old, Some("missing")), None),
            (for_uvm_tools(new, None::<&str>), None),
            (
                for_uvm_tools(new, Some("missing")),
                Some(Code::GPU_DEVICES_MISSING),
            ),
            (for_gpu_metrics(2, &gpus(&["a", "b"])), None),
            (
                for_gpu_metrics(2, &gpus(&["a"])),
                Some(Code::GPU_NOT_SELECTABLE),
            ),
            (
                for_gpu_metrics(2, &gpus(&["a", "a"])),
                Some(Code::GPU_NOT_SELECTABLE),
            ),
        ];
        for (row, (outcome, expected)) in cases.into_iter().enumerate() {
            assert_eq!(outcome.err().map(|it| it.code), expected, "row {row}");
        }
    }
}
