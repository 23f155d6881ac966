//! `gpuprof explain` beside ripgrep, on a long training log that ends in a failure.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use gpuprof_diagnosis::Explainer;
use gpuprof_testbed::Run;
use gpuprof_testbed::build::Profile;

use super::{Figure, in_turns};

const LOG_BYTES: usize = 1_000_000_000;
const FAILURE: &str = "==ERROR== Profiling failed because a driver resource was unavailable.";

pub(super) fn measure() -> Result<Figure> {
    let folder = tempfile::tempdir_in(gpuprof_tools::cache()?)?;
    let (log, phrases) = (folder.path().join("log"), folder.path().join("phrases"));
    write_log(&log)?;
    let literals = Explainer::wordings().filter_map(|it| it.split('*').next());
    fs::write(&phrases, literals.collect::<Vec<_>>().join("\n"))?;

    let mut explain = Command::new(Profile::Release.program("gpuprof")?);
    explain.arg("explain").arg(&log);
    let mut ripgrep = Command::new(gpuprof_tools::helper("rg")?);
    ripgrep.args([
        "--no-config",
        "--count",
        "--fixed-strings",
        "--ignore-case",
        "--file",
    ]);
    ripgrep.arg(phrases).arg(&log);
    let timed = |command: &mut Command, wanted: &str| {
        let start = Instant::now();
        let output = command.text()?;
        ensure!(output.contains(wanted), "{command:?} printed {output}");
        Ok(start.elapsed().as_secs_f64() * 1000.0)
    };
    let (ours, theirs) = in_turns(
        5,
        || timed(&mut explain, "CountersBusy"),
        || timed(&mut ripgrep, "\n"),
    )?;
    Ok(Figure::ratio("explain_vs_rg", ours, theirs))
}

fn write_log(path: &Path) -> Result<()> {
    let (mut file, mut random) = (
        BufWriter::new(File::create(path)?),
        fastrand::Rng::with_seed(1),
    );
    let mut bytes = 0;
    while bytes < LOG_BYTES {
        let (n, x) = (random.u32(..100_000), random.f32());
        let line = match random.u8(..6) {
            0 => format!(
                "==PROF== Profiling \"ampere_sgemm_128x64_nn\" - {n}: 0%....50%....100% - 9 passes\n"
            ),
            1 => format!(
                "[rank{}] step {n} loss={x} learning_rate=3e-4 tokens per second {}\n",
                n % 8,
                n * 3
            ),
            2 => format!(
                "INFO engine.py:{n} Avg prompt throughput: {x} tokens/s, GPU KV cache usage: {x}%\n"
            ),
            3 => format!(
                "node:{n} [0] NCCL INFO Channel 02/0 : 0[0] -> 1[1] via P2P/CUMEM, connected all rings\n"
            ),
            4 => format!(
                "UserWarning: failed to load the image extension, so an error may follow in worker {n}\n"
            ),
            _ => format!(
                "Saving the checkpoint to /data/run-{n:x}/model.safetensors, which took {x} seconds\n"
            ),
        };
        file.write_all(line.as_bytes())?;
        bytes += line.len();
    }
    writeln!(file, "{FAILURE}")?;
    Ok(file.into_inner()?.sync_all()?)
}
