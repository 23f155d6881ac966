//! An armed container on a bare host, and the agent's end of its gate.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpuprof_diagnosis::{Finding, GpuProcess};
use gpuprof_session::secrets::SecretVariables;
use gpuprof_session::wire::{self, Report, Request, STANDBY_SOCKET, Stage, Status, Window};
use tempfile::TempDir;

use crate::{Host, Run, build, wait_until};

/// A container as the `restricted` level has it: its own PIDs, a read-only root, and unless `$2` is 0, no root.
/// Its volume is at `/mnt`. The kernel's symbols are hidden, which nsys would read for each report.
const CONTAINER: &str = r#"
    mount --rbind "$1" /mnt || exit
    [ ! -e /proc/kallsyms ] || mount --bind /dev/null /proc/kallsyms
    [ -z "$3" ] || mount --bind "$3" /mnt/nsys-on-standby || exit
    mount --bind /mnt/root-tmp /tmp && mount -t tmpfs shm /dev/shm || exit
    user=$2; shift 3; mount -o remount,bind,ro / && cd /mnt &&
    exec setpriv --reuid="$user" --regid="$user" --clear-groups --no-new-privs env -i PATH=/mnt/bin:/usr/bin:/bin "$@""#;

/// A capture's launches and files, or why it was refused.
pub type Captured = Result<(u64, Vec<Vec<u8>>), Finding>;

/// A pod's volume, with the runner and the `workload` in it.
pub struct ArmedPod {
    volume: TempDir,
    /// The install that is mounted where the init container would have copied nsys.
    nsys: PathBuf,
    pub user: u32,
}

impl ArmedPod {
    /// With the nsys of this release of Nsight Compute, or with none.
    pub fn new(runner: &Path, release: Option<&str>) -> Result<Self> {
        let volume = tempfile::tempdir()?;
        let path = volume.path();
        for folder in ["", "root-tmp", "bin", GpuProcess::STANDBY_FOLDER] {
            fs::create_dir_all(path.join(folder))?;
            fs::set_permissions(path.join(folder), Permissions::from_mode(0o777))?;
        }
        Command::new(runner)
            .arg("--dir")
            .arg(path)
            .arg("install")
            .text()?;
        Command::new("cp")
            .arg(build::simulator()?)
            .arg(path)
            .text()?;
        symlink("../gpu-sim", path.join("bin/workload"))?;
        let nsys = release.map(gpuprof_tools::nsight_root).transpose()?;
        Ok(Self {
            volume,
            nsys: nsys.unwrap_or_default(),
            user: 1000,
        })
    }

    pub fn path(&self) -> &Path {
        self.volume.path()
    }

    /// Starts the container with these `NAME=VALUE`s and this command, armed or plain.
    pub fn start(
        &self,
        host: &Host,
        variables: &[&str],
        is_armed: bool,
        command: &[&str],
    ) -> Result<Container> {
        let mut unshare = host.command("unshare");
        unshare.args([
            "--pid",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-c",
            CONTAINER,
            "sh",
        ]);
        unshare
            .arg(self.path())
            .arg(self.user.to_string())
            .arg(&self.nsys)
            .args(variables);
        if is_armed {
            unshare.args(["/mnt/runner", "--dir", "/mnt", "standby", "--"]);
        }
        let piped = unshare
            .args(command)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        Ok(Container(piped.stderr(Stdio::piped()).spawn()?))
    }

    pub fn connect(&self) -> Result<Gate> {
        let stream = UnixStream::connect(self.path().join(STANDBY_SOCKET))?;
        stream.set_read_timeout(Some(Duration::from_secs(180)))?;
        Ok(Gate(BufReader::new(stream)))
    }

    /// Connects as the agent does, and returns the first stage that the pod tells.
    pub fn attach(&self, session: &str, seconds: u32, gpu_metrics: bool) -> Result<(Gate, Stage)> {
        wait_until("the armed pod answers", 60, || {
            let (mut gate, session) = (self.connect()?, session.into());
            let stage = gate.ask(&Request::Attach(Window {
                session,
                seconds,
                gpu_metrics,
            }))?;
            Ok((gate, stage))
        })
    }

    /// One whole capture. Its window ends by the program's launches, since a busy machine can stall it for seconds.
    pub fn capture(&self, session: &str, program: &Container) -> Result<Captured> {
        self.capture_of(500, session, program)
    }

    pub fn capture_of(
        &self,
        launches: u64,
        session: &str,
        program: &Container,
    ) -> Result<Captured> {
        let (mut gate, _) = self.attach(session, 3600, false)?;
        let mut stage = gate.record()?;
        if matches!(stage, Stage::Profiling { .. }) {
            program.await_launches(launches)?;
            stage = gate.ask(&Request::Stop)?;
        }
        gate.finish(stage)
    }
}

pub struct Gate(BufReader<UnixStream>);

impl Gate {
    pub fn send(&mut self, request: &Request) -> Result<()> {
        Ok(self.0.get_mut().write_all(&wire::encode(request)?)?)
    }

    pub fn listen(&mut self) -> Result<Stage> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line)?;
        Ok(wire::decode::<Status>(&line)?.stage)
    }

    pub fn ask(&mut self, request: &Request) -> Result<Stage> {
        self.send(request)?;
        self.listen()
    }

    /// From `Waiting` to `Profiling`, or to `Refused`.
    pub fn record(&mut self) -> Result<Stage> {
        self.record_without(SecretVariables::default())
    }

    pub fn record_without(&mut self, secrets: SecretVariables) -> Result<Stage> {
        let (prefix, gpus) = (Vec::new(), vec!["a".into(), "b".into()]);
        match self.ask(&Request::Prepare {
            prefix,
            image: None,
            gpus,
            secrets,
        })? {
            Stage::Ready { .. } => self.ask(&Request::Open { seconds: 3600 }),
            other => Ok(other),
        }
    }

    /// From `stage` to the dismissal.
    pub fn finish(&mut self, mut stage: Stage) -> Result<Captured> {
        let result = loop {
            stage = match stage {
                Stage::Profiling { .. } => self.listen()?,
                Stage::Ended { .. } => self.ask(&Request::Pack)?,
                Stage::Refused { cause } => break Err(cause),
                Stage::Packed {
                    report: Report::Readable { launches },
                    files,
                    ..
                } => {
                    let fetch = |file: &wire::File| {
                        self.send(&Request::Send { kind: file.kind })?;
                        let mut bytes = vec![0; file.bytes as usize];
                        self.0.read_exact(&mut bytes)?;
                        Ok(bytes)
                    };
                    break Ok((launches, files.iter().map(fetch).collect::<Result<_>>()?));
                }
                other => bail!("the pod is at {other:?}"),
            }
        };
        self.send(&Request::Dismiss)?;
        Ok(result)
    }
}

/// It ends with its host.
pub struct Container(pub Child);

impl Container {
    /// Its processes, by our PIDs, with their command lines. The first is its PID 1.
    pub fn processes(&self) -> Vec<(u32, String)> {
        let children = |pid: u32| -> Vec<u32> {
            let tasks = fs::read_dir(format!("/proc/{pid}/task"))
                .into_iter()
                .flatten()
                .flatten();
            let lists: Vec<_> = tasks
                .flat_map(|task| fs::read_to_string(task.path().join("children")))
                .collect();
            lists
                .iter()
                .flat_map(|it| it.split_whitespace())
                .flat_map(str::parse)
                .collect()
        };
        let (mut all, mut next) = (vec![self.0.id()], 0);
        while let Some(&pid) = all.get(next) {
            all.extend(children(pid));
            next += 1;
        }
        let line = |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let all = all
            .into_iter()
            .map(|pid| (pid, line(pid).replace('\0', " ")));
        all.filter(|(_, line)| !line.is_empty() && !line.contains("--kill-child"))
            .collect()
    }

    /// Signals its first process, or the first of the others whose command line has these words.
    pub fn signal(&self, words: Option<&str>, name: &str) -> Result<bool> {
        let mut processes = self.processes().into_iter();
        let first = processes.next();
        let target = words.map_or(first, |words| {
            processes.find(|(_, line)| line.contains(words))
        });
        let kill = |(pid, _)| {
            Command::new("sh")
                .args(["-c", &format!("kill -s {name} {pid}")])
                .status()
        };
        Ok(target.map(kill).transpose()?.is_some())
    }

    /// A number from its first process's `/proc/PID/status`.
    pub fn status(&self, field: &str) -> Result<u64> {
        let (pid, _) = self
            .processes()
            .into_iter()
            .next()
            .context("it has ended")?;
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
        Ok(value.context("no such field")?.parse()?)
    }

    /// Waits until the `workload`, which sleeps between launches, has made this many more.
    pub fn await_launches(&self, count: u64) -> Result<()> {
        let sleeps = || self.status("voluntary_ctxt_switches");
        let before = sleeps()?;
        wait_until("the program launches on", 60, || {
            ensure!(sleeps()? >= before + count, "it stands still");
            Ok(())
        })
    }

    /// Reads its output up to a line that begins so, and returns what came before.
    pub fn await_line(&mut self, start: &str) -> Result<Vec<String>> {
        // Byte by byte, so that nothing after the line is lost.
        let output = BufReader::with_capacity(1, self.0.stdout.as_mut().context("no output")?);
        let mut before = Vec::new();
        for line in output.lines() {
            match line? {
                line if line.starts_with(start) => return Ok(before),
                line => before.push(line),
            }
        }
        let errors = io::read_to_string(self.0.stderr.as_mut().context("no output")?)?;
        bail!("it ended before {start:?}: {before:?} {errors}")
    }
}
