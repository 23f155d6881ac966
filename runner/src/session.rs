//! The main loop. It feeds events to the runner's state machine, and carries out the effects.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, Write};
use std::net::Shutdown;
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gpuprof_crds::PauseFirst;
use gpuprof_diagnosis::{Code, Finding};
use gpuprof_injection::companion::Companion;
use gpuprof_injection::locks::Locks;
use gpuprof_injection::stranded;
use gpuprof_nsight::{Secrets, crash};
use gpuprof_session::outcome::gate_failed;
use gpuprof_session::plan::Plan;
use gpuprof_session::runner::{Effect, Event, Exit, Look, Runner};
use gpuprof_session::wire::{FileKind, GREETING, Order, Outcome, Stage, Status, VERSION, encode};
use rustix::process::{Signal, geteuid};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::input::Input;
use crate::process::ProfilerProcess;
use crate::tool::{self, Tool};
use crate::workspace::Workspace;
use crate::{check, gate, load, memory, pack, secrets};

const TICK: Duration = Duration::from_millis(100);
/// While monitoring waits for the runner to take the lock again.
const URGENT_TICK: Duration = Duration::from_millis(1);

struct Pod {
    workspace: Workspace,
    plan: Plan,
    arguments: Vec<OsString>,
    tool: Box<dyn Tool>,
    inputs: Sender<Input>,
    /// Events that the state machine has yet to see, such as the results of its effects.
    pending: VecDeque<Event>,
    agent: Option<UnixStream>,
    /// These three from the check on.
    command: Option<Command>,
    lock: Option<Locks>,
    companion: Option<Companion>,
    /// Whether the program has only ever run behind the lock.
    is_held_back: bool,
    /// From the start on.
    process: Option<ProfilerProcess>,
    stranded: stranded::Watch,
    oom_kills_at_start: u64,
    /// From the program's start and its end, since a Secret's file can be replaced meanwhile.
    secrets: Secrets,
}

pub fn run(workspace: Workspace, plan: Plan, arguments: Vec<OsString>) -> Result<()> {
    let (inputs, inbox) = mpsc::channel();
    forward_signals(inputs.clone())?;
    gate::listen(&workspace.socket(), inputs.clone())?;
    let mut tool = tool::of(&plan, &workspace)?;
    // The check proper reports a folder that cannot be made.
    if workspace.make_tmp().is_ok() {
        tool.check_early();
    }
    let (mut runner, started) = (Runner::new(&plan), Instant::now());
    let mut pod = Pod {
        workspace,
        plan,
        arguments,
        tool,
        inputs,
        pending: VecDeque::new(),
        agent: None,
        command: None,
        lock: None,
        companion: None,
        is_held_back: false,
        process: None,
        stranded: stranded::Watch::default(),
        oom_kills_at_start: memory::oom_kills(),
        secrets: Secrets::default(),
    };
    eprint!("{GREETING}");
    loop {
        let tick = if runner.is_urgent() {
            URGENT_TICK
        } else {
            TICK
        };
        if let Ok(input) = inbox.recv_timeout(tick) {
            pod.receive(input);
        }
        // A request goes first, since monitoring may wait for it and a look can take milliseconds.
        if pod.advance(&mut runner, started)?.is_break() {
            return Ok(());
        }
        pod.observe(runner.is_urgent());
        if pod.advance(&mut runner, started)?.is_break() {
            return Ok(());
        }
    }
}

fn forward_signals(inputs: Sender<Input>) -> Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT]).context("cannot handle signals")?;
    std::thread::spawn(move || {
        (signals.forever()).try_for_each(|_| inputs.send(Input::Event(Event::Terminated)).ok())
    });
    Ok(())
}

/// The program may have to run twice, and a `Command` is spent by its start.
fn copy(original: &Command, first_flag: Option<OsString>) -> Command {
    let mut command = Command::new(original.get_program());
    command.args(first_flag).args(original.get_args());
    for (name, value) in original.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

impl Pod {
    /// Feeds the pending events to the state machine. Breaks if the runner is to exit.
    fn advance(&mut self, runner: &mut Runner, started: Instant) -> Result<ControlFlow<()>> {
        while let Some(event) = self.pending.pop_front() {
            for effect in runner.step(event, started.elapsed()) {
                match effect {
                    Effect::Announce(stage) => self.announce(stage)?,
                    Effect::Check {
                        prefix,
                        gpus,
                        secrets,
                    } => {
                        secrets::add_variables(&mut self.secrets, &secrets);
                        self.check(prefix, &gpus);
                    }
                    Effect::Start { order } => self.start(order),
                    Effect::EndLeftovers => self.process.iter().for_each(|it| it.leftovers.end()),
                    Effect::Lock { insist } => self.take_lock(insist),
                    Effect::Unlock => self.unlock()?,
                    Effect::Stop => self.process.iter().for_each(|it| self.tool.stop(it)),
                    Effect::Kill => self.process.iter().for_each(|it| it.signal(Signal::KILL)),
                    Effect::Pack { outcome, image } => self.pack(&outcome, image),
                    Effect::Send(kind) => self.send(kind),
                    Effect::Exit => return Ok(ControlFlow::Break(())),
                    Effect::Abort => bail!("terminated"),
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn receive(&mut self, input: Input) {
        let event = match input {
            Input::Connected(stream) => {
                self.agent = Some(stream);
                Some(Event::AgentConnected)
            }
            Input::Disconnected => self.agent.take().map(|_| Event::AgentDisconnected),
            Input::Exited(status) => Some(Event::Exited(Exit {
                code: status.and_then(|status| status.code()),
                crash: status.and_then(crash::signal),
                out_of_memory: memory::oom_kills() > self.oom_kills_at_start,
                load_started: load::has_started(&self.workspace),
                // Reading the log takes time, which must not be time without monitoring.
                met_busy_counters: self.is_held_back
                    && self
                        .process
                        .as_ref()
                        .is_some_and(ProfilerProcess::met_busy_counters),
            })),
            Input::Launched | Input::Standby(_) => None,
            Input::Event(event) => Some(event),
        };
        self.pending.extend(event);
    }

    /// While the lock is being taken back no waiter counts, and to list them would hold up ncu's own unlocking.
    fn observe(&mut self, is_urgent: bool) {
        if let Some(process) = &self.process {
            let lock = self.lock.as_mut().filter(|_| !is_urgent);
            let has_waiter = lock.is_some_and(|it| it.is_wanted().unwrap_or(false));
            self.pending.push_back(Event::Tick(Look {
                has_waiter,
                ..process.look()
            }));
            self.pending
                .extend(self.stranded.has_found_one().then_some(Event::Stranded));
        }
    }

    fn check(&mut self, prefix: Vec<String>, gpus: &[String]) {
        let prefix = prefix.into_iter().map(OsString::from);
        let command: Vec<_> = prefix.chain(self.arguments.clone()).collect();
        match check::check(&mut *self.tool, &self.plan, &self.workspace, &command, gpus) {
            Ok(checked) => {
                (self.command, self.lock) = (Some(checked.command), checked.lock);
                self.companion = checked.companion;
                self.pending.push_back(Event::Checked {
                    release: checked.release.to_string(),
                    counts: checked.counts,
                    has_lock: self.lock.is_some(),
                });
            }
            Err(cause) => self.fail(cause),
        }
    }

    /// A lock that cannot be had, whatever the reason, leaves the counters with the profiler until it ends.
    fn take_lock(&mut self, insist: bool) {
        let Some(lock) = &mut self.lock else { return };
        if lock.shut().is_ok_and(|is_ours| is_ours) {
            self.pending.push_back(Event::Locked);
        } else if !insist {
            lock.open().ok();
        }
    }

    fn unlock(&mut self) -> Result<()> {
        self.is_held_back = false;
        let opened = self.lock.iter_mut().try_for_each(Locks::open);
        opened.context("cannot let go of the profiler's lock")
    }

    fn start(&mut self, order: Order) {
        self.is_held_back = order == Order::PauseLate;
        self.lock.take_if(|_| !self.is_held_back);
        self.companion.take_if(|_| !self.is_held_back);
        let flag = self.companion.as_ref().map(Companion::ncu_flag);
        let Some(command) = self.command.as_ref().map(|it| copy(it, flag)) else {
            return;
        };
        load::forget_start(&self.workspace);
        secrets::gather(&mut self.secrets, self.workspace.dir());
        if let Err(error) = self.tool.prepare() {
            return self.fail(gate_failed(error));
        }
        let started = ProfilerProcess::start(
            command,
            |command| self.tool.start(command),
            load::driver(&self.workspace, &self.plan),
            self.companion.clone(),
            &self.workspace.file(FileKind::Log),
            (order == Order::Again).then(|| PauseFirst::Rerun.to_string()),
            self.inputs.clone(),
        );
        match started {
            Ok(process) => {
                self.process = Some(process);
                self.pending.push_back(Event::Started);
            }
            Err(error) => {
                self.fail(Finding::from(Code::TOOL_NOT_FOUND).with_evidence(error.to_string()))
            }
        }
    }

    fn fail(&mut self, cause: Finding) {
        eprintln!(
            "gpuprof-runner: {}: {} {}",
            cause.code, cause.summary, cause.evidence
        );
        self.pending.push_back(Event::Failed(cause));
    }

    fn pack(&mut self, outcome: &Outcome, image: Option<String>) {
        let log = self
            .process
            .as_ref()
            .map(ProfilerProcess::log)
            .unwrap_or_default();
        secrets::gather(&mut self.secrets, self.workspace.dir());
        let (report, files) = pack::pack(
            &*self.tool,
            &self.plan,
            &self.workspace,
            outcome,
            image,
            &log,
            &self.secrets,
        );
        self.pending.push_back(Event::Packed(report, files));
    }

    fn announce(&mut self, stage: Stage) -> Result<()> {
        let line = encode(&Status {
            version: VERSION,
            attached: None,
            uid: geteuid().as_raw(),
            capabilities: rustix::thread::capabilities(None)?.effective.bits(),
            stage,
        });
        self.write(|stream| stream.write_all(&line.map_err(io::Error::other)?));
        Ok(())
    }

    fn send(&mut self, kind: FileKind) {
        let path = self.workspace.file(kind);
        self.write(|stream| io::copy(&mut std::fs::File::open(path)?, stream).map(drop));
    }

    /// A failed write may have sent half a message, so the connection is closed. The agent makes a new one.
    fn write(&mut self, write: impl FnOnce(&mut UnixStream) -> io::Result<()>) {
        if let Some(stream) = &mut self.agent
            && let Err(error) = write(stream)
        {
            eprintln!("gpuprof-runner: cannot write to the agent: {error}");
            stream.shutdown(Shutdown::Both).ok();
            self.agent = None;
            self.pending.push_back(Event::AgentDisconnected);
        }
    }
}
