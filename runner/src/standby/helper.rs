//! The loop at an armed pod's gate. It carries out the effects of [`Standby`], and decides nothing.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use gpuprof_crds::Attached;
use gpuprof_session::runner;
use gpuprof_session::standby::{Effect, Event, Standby, Work};
use gpuprof_session::wire::{Status, VERSION, encode};

use super::folder::Folder;
use super::work::Worker;
use super::{family, launch};
use crate::gate;
use crate::input::Input;

const TICK: Duration = Duration::from_millis(20);
const IDLE_TICK: Duration = Duration::from_secs(10);

pub fn serve(volume: &Path) -> Result<()> {
    let folder = Folder::new(volume);
    if launch::verdict(&folder).is_none() {
        let folder = folder.clone();
        // On a thread, since an nsys that hangs must not keep us from saying so.
        thread::spawn(move || launch::settle(&folder, launch::launch(&folder)));
    }
    let verdict = launch::await_verdict(&folder);
    if verdict.is_err() {
        family::kill_profiler();
    }

    let (sender, inputs) = channel();
    let done = sender.clone();
    let worker = Worker::start(folder.clone(), verdict, move |number, result| {
        done.send(Input::Standby(Event::Did(number, result))).ok();
    });
    // A helper before this one may have died while nsys recorded.
    worker.send((0, Work::Clear))?;
    fs::remove_file(folder.socket()).ok();
    gate::listen(&folder.socket(), sender)?;

    let (start, mut machine) = (Instant::now(), Standby::default());
    // A connection is told nothing before it attaches, or it would hear a stage twice.
    let (mut newcomer, mut agent): (Option<UnixStream>, Option<UnixStream>) = (None, None);
    loop {
        let wait = if machine.is_idle() { IDLE_TICK } else { TICK };
        let event = match inputs.recv_timeout(wait) {
            Ok(Input::Connected(stream)) => {
                newcomer = Some(stream);
                continue;
            }
            Ok(Input::Disconnected) => {
                (newcomer, agent) = (None, None);
                Event::AgentLeft
            }
            Ok(Input::Event(runner::Event::Request(request))) => {
                agent = newcomer.take().or(agent);
                Event::Request(request)
            }
            Ok(Input::Standby(event)) => event,
            _ => Event::Tick,
        };
        if machine.is_idle() {
            folder.forget_ended_processes();
        }
        for effect in machine.step(event, start.elapsed()) {
            match effect {
                Effect::Do(number, work) => worker.send((number, work))?,
                Effect::KillProfiler => family::kill_profiler(),
                Effect::Tell => write(&mut agent, |stream| tell(&machine, stream)),
                Effect::Send(kind) => write(&mut agent, |stream| {
                    io::copy(&mut fs::File::open(folder.capture().file(kind))?, stream).map(drop)
                }),
            }
        }
    }
}

/// A failed write may have sent half a message, so the connection is closed. Its reader then reports that.
fn write(agent: &mut Option<UnixStream>, write: impl FnOnce(&mut UnixStream) -> io::Result<()>) {
    if let Some(stream) = agent
        && write(stream).is_err()
    {
        stream.shutdown(Shutdown::Both).ok();
    }
}

fn tell(machine: &Standby, stream: &mut UnixStream) -> io::Result<()> {
    let Some(stage) = machine.stage() else {
        return Ok(());
    };
    let own = procfs::process::Process::myself().and_then(|it| it.status());
    let status = Status {
        version: VERSION,
        uid: rustix::process::geteuid().as_raw(),
        capabilities: own.map_or(0, |it| it.capeff),
        stage,
        attached: Some(Attached {
            ready: false,
            rank: std::env::var("RANK")
                .ok()
                .and_then(|rank| rank.parse().ok()),
            recording_since_ms: machine.recording_since_ms(),
        }),
    };
    stream.write_all(&encode(&status).map_err(io::Error::other)?)
}
