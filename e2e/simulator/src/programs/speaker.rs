//! Listens where the runner would, and says to the agent whatever a test writes to its input.

use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::Result;

pub fn run(socket: &Path) -> Result<u8> {
    let mut signals = super::stop_signals()?;
    let listener = UnixListener::bind(socket)?;
    println!("ready");
    std::thread::spawn(move || -> std::io::Result<()> {
        let (mut agent, _) = listener.accept()?;
        println!("connected");
        std::io::copy(&mut std::io::stdin(), &mut agent)?;
        std::io::copy(&mut agent, &mut std::io::sink()).map(drop)
    });
    signals.forever().next();
    Ok(0)
}
