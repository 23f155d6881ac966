//! The tests. The scenarios and then a short soak spend half their time waiting, so the tests that
//! need no cluster run beside them.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuprof_testbed::build::{self, ALREADY_BUILT};
use gpuprof_testbed::{Cluster, Run, side_by_side};
use gpuprof_tools::Purpose;
use serde_json::Value;

use crate::soak;

type Stage<'a> = &'a (dyn Fn() -> Result<()> + Sync);

pub fn run(pool: &[Cluster], filter: Option<&str>, all: bool) -> Result<()> {
    gpuprof_tools::install(Purpose::Tests)?;
    let mut programs = build_everything()?;
    for program in &mut programs {
        program.runs_slow_tests = all || filter.is_some();
    }
    let scenarios = programs.iter().position(|it| it.name == "scenarios");
    let scenarios = programs.remove(scenarios.context("the scenarios were not built")?);

    let on_clusters = || {
        test_on_clusters(&scenarios, pool, filter)?;
        // The soak's armed pods would take most of a core from the tests that remain.
        side_by_side(pool, Cluster::down).map(drop)
    };
    let stages: [Stage; 2] = [&|| test_without_cluster(&programs, filter), &on_clusters];
    side_by_side(&stages, |stage| stage()).map(drop)
}

fn test_on_clusters(scenarios: &TestProgram, pool: &[Cluster], filter: Option<&str>) -> Result<()> {
    Cluster::up_as_built(pool)?;
    if filter.is_some() {
        return run_scenarios(scenarios, pool, filter);
    }
    let ended = AtomicBool::new(false);
    let scenarios = || {
        let outcome = run_scenarios(scenarios, pool, None);
        ended.store(true, Ordering::Relaxed);
        outcome
    };
    let wait_until_spare = |cluster: &Cluster| {
        while !cluster.is_spare() && !ended.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_secs(1));
        }
    };
    let stages: [Stage; 2] = [&scenarios, &|| soak::short(pool, wait_until_spare)];
    side_by_side(&stages, |stage| stage()).map(drop)
}

/// A test program that cargo has built. It is run without cargo, since `cargo test -p` would choose
/// other features and compile the dependencies again.
struct TestProgram {
    name: String,
    path: PathBuf,
    package: PathBuf,
    runs_slow_tests: bool,
}

impl TestProgram {
    fn from_message(message: &Value) -> Option<Self> {
        (message["profile"]["test"] == true).then_some(())?;
        Some(Self {
            name: message["target"]["name"].as_str()?.into(),
            path: message["executable"].as_str()?.into(),
            package: Path::new(message["manifest_path"].as_str()?)
                .parent()?
                .into(),
            runs_slow_tests: false,
        })
    }

    fn command(&self, filter: Option<&str>) -> Command {
        let mut command = Command::new(&self.path);
        command
            .current_dir(&self.package)
            .env("CARGO_MANIFEST_DIR", &self.package)
            .env(ALREADY_BUILT, "1")
            .args(self.runs_slow_tests.then_some("--include-ignored"))
            .args(filter);
        command
    }

    /// Prints all its output at the end, so that it does not mix with another's, and returns it if it fails.
    fn failure(&self, filter: Option<&str>) -> Result<Option<String>> {
        // Most tests on simulated hosts wait more than they work.
        let threads = std::thread::available_parallelism()?.get() + 2;
        let threads = format!("--test-threads={threads}");
        let output = self.command(filter).arg(threads).output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        println!(
            "Ran {} of {}{text}{}",
            self.name,
            self.package.display(),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok((!output.status.success()).then(|| text.into_owned()))
    }
}

/// Those on simulated hosts come last, since they take longest to show a failure.
fn build_everything() -> Result<Vec<TestProgram>> {
    let messages = build::dev_cargo()
        .args(["build", "--workspace", "--all-targets"])
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(messages.status.success(), "the build failed");
    let mut programs: Vec<TestProgram> = String::from_utf8_lossy(&messages.stdout)
        .lines()
        .filter_map(|line| TestProgram::from_message(&serde_json::from_str(line).ok()?))
        .collect();
    programs.sort_by_key(|it| (it.name == "host", it.package.clone(), it.name.clone()));
    Ok(programs)
}

fn test_without_cluster(programs: &[TestProgram], filter: Option<&str>) -> Result<()> {
    let mut failed = Vec::new();
    for program in programs {
        if let Some(output) = program.failure(filter)? {
            let (name, package) = (&program.name, program.package.display());
            failed.push(format!("{name} of {package}\n{}", panics(&output)));
        }
    }
    ensure!(failed.is_empty(), "tests failed:\n{}", failed.concat());
    let examples = ["test", "--quiet", "--workspace", "--doc"];
    build::dev_cargo().args(examples).args(filter).show()
}

/// All scenarios start at once and queue for a cluster, so that the pool can choose their order.
fn run_scenarios(program: &TestProgram, pool: &[Cluster], filter: Option<&str>) -> Result<()> {
    let folders = std::env::join_paths(pool.iter().map(Cluster::folder))?;
    let mut child = program
        .command(filter)
        .env(Cluster::POOL_VARIABLE, folders)
        .arg("--test-threads=1000")
        .stdout(Stdio::piped())
        .spawn()?;
    let output = BufReader::new(child.stdout.take().context("no output")?);
    let mut all = String::new();
    for line in output.split(b'\n').map_while(Result::ok) {
        // Time in the queue counts towards that warning.
        if !line.ends_with(b"has been running for over 60 seconds") {
            let line = String::from_utf8_lossy(&line) + "\n";
            print!("{line}");
            all += &line;
        }
    }
    let passed = child.wait()?.success();
    ensure!(passed, "scenarios failed:\n{}", panics(&all));
    Ok(())
}

/// The start of each panic's message, for a reader who has only the end of a long log.
fn panics(output: &str) -> String {
    let starts = output.split("\nthread '").skip(1);
    let start = |it: &str| format!("'{}\n", it.chars().take(1200).collect::<String>());
    starts.map(start).collect()
}
