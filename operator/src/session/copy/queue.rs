//! Refuses a copy that would plainly take work from its original's queue.

use gpuprof_crds::CopyOf;
use gpuprof_diagnosis::{Code, Finding};
use serde_json::Value;

use super::draft::{Original, is_overridden};
use crate::session::json::{named, words};

/// Programs that consume a queue when they are given the word `worker`.
const WORKERS: [&str; 4] = ["celery", "rq", "taskiq", "prefect"];

pub fn check(
    of: &CopyOf,
    original: &Original,
    live: &Value,
    profiled: &str,
) -> Result<(), Finding> {
    // Whoever changes these has chosen what the copy works on.
    if is_overridden(of, profiled, &["command", "args", "env", "envFrom"]) {
        return Ok(());
    }
    let job = original.job(of.kind);
    let container = named(&live["spec"]["containers"], profiled);
    let words: Vec<&str> = words(container).flat_map(str::split_whitespace).collect();
    let runs = |program: &&&str| {
        let mut rest = words
            .iter()
            .skip_while(|word| word.rsplit('/').next() != Some(**program));
        rest.any(|word| *word == "worker")
    };
    let evidence = if job["metadata"]["labels"]["scaledjob.keda.sh/name"].is_string() {
        "KEDA starts its Job when there is work waiting".into()
    } else if job["spec"]["completions"].is_null() && job["spec"]["parallelism"].as_u64() > Some(1)
    {
        "its Job has several pods and no number of completions, as for a work queue".into()
    } else if let Some(program) = WORKERS.iter().find(runs) {
        format!("it runs {program}'s worker")
    } else {
        return Ok(());
    };
    Err(Finding::from(Code::QUEUE_WORKER).with_evidence(evidence))
}
