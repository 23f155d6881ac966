//! The runner's end of the gate.

use std::io::{BufRead, BufReader, Read};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use gpuprof_session::runner::Event;
use gpuprof_session::wire::{MAX_MESSAGE_BYTES, decode};

use crate::input::Input;

/// An agent that stops reading must not keep the runner from its deadline for long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// Passes connections and their requests to the main loop. A new connection ends the last one, whose requests come
/// first: one session's dismissal must not meet the next session.
pub fn listen(path: &Path, inputs: Sender<Input>) -> Result<()> {
    let listener =
        UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))?;
    thread::spawn(move || {
        let mut last: Option<(Weak<UnixStream>, JoinHandle<Option<()>>)> = None;
        for stream in listener.incoming().flatten().map(Arc::new) {
            if let Some((earlier, reader)) = last.take() {
                // What it has sent can still be read.
                earlier.upgrade().map(|it| it.shutdown(Shutdown::Read));
                reader.join().ok();
            }
            let (handle, inputs) = (Arc::downgrade(&stream), inputs.clone());
            last = Some((
                handle,
                thread::spawn(move || read_requests(&stream, &inputs)),
            ));
        }
    });
    Ok(())
}

fn read_requests(stream: &UnixStream, inputs: &Sender<Input>) -> Option<()> {
    stream.set_write_timeout(Some(WRITE_TIMEOUT)).ok()?;
    inputs
        .send(Input::Connected(stream.try_clone().ok()?))
        .ok()?;
    let mut reader = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        match (&mut reader)
            .take(MAX_MESSAGE_BYTES as u64)
            .read_until(b'\n', &mut line)
        {
            Ok(0) | Err(_) => return inputs.send(Input::Disconnected).ok(),
            Ok(_) => match decode(&line) {
                Ok(request) => inputs.send(Input::Event(Event::Request(request))).ok()?,
                Err(error) => eprintln!("gpuprof-runner: ignoring a request: {error}"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::mpsc::channel;

    use gpuprof_session::wire::{Request, encode};

    use super::*;

    #[test]
    fn all_that_a_connection_has_sent_comes_before_the_next_connection() {
        let folder = tempfile::tempdir().unwrap();
        let (path, (sender, inputs)) = (folder.path().join("gate"), channel());
        listen(&path, sender).unwrap();
        let connect = |request: Request, times: usize| {
            let mut stream = UnixStream::connect(&path).unwrap();
            stream
                .write_all(&encode(&request).unwrap().repeat(times))
                .unwrap();
            stream
        };
        let _open = [connect(Request::Dismiss, 2000), connect(Request::Pack, 1)];
        let letters = inputs.iter().take(2004).map(|input| match input {
            Input::Connected(_) => '(',
            Input::Disconnected => ')',
            Input::Event(Event::Request(Request::Dismiss)) => 'd',
            _ => 'p',
        });
        assert_eq!(
            String::from_iter(letters),
            format!("({})(p", "d".repeat(2000))
        );
    }
}
