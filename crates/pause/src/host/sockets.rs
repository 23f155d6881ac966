//! Connects to the sockets that a process listens on, from inside its own namespaces: no Service
//! or NetworkPolicy is in the way there.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use procfs::net::{TcpState, UnixState};
use procfs::process::{FDTarget, Process};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::files::Pinned;

pub const EXCHANGE_LIMIT: Duration = Duration::from_secs(5);
const MOST_ADDRESSES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// One process as a server.
#[derive(Clone)]
pub struct Server {
    pid: u32,
    dir: PathBuf,
    /// Where it first answered. Listing its sockets takes the kernel longer than a pause takes.
    answered: Arc<OnceLock<Address>>,
}

impl Server {
    /// `proc` is the host's /proc.
    pub fn new(proc: &Path, pid: u32) -> Self {
        let dir = proc.join(pid.to_string());
        let answered = Arc::default();
        Self { pid, dir, answered }
    }

    /// Sends a harmless request to each of the process's sockets, until one answers it.
    pub fn first_to_answer<T>(
        &self,
        ask: impl Fn(Connection) -> Result<T>,
    ) -> Result<(Address, T)> {
        let ask_at = |address: &Address| -> Result<(Address, T)> {
            let answer = ask(self.connect(address, Instant::now() + EXCHANGE_LIMIT)?)?;
            self.answered.get_or_init(|| address.clone());
            Ok((address.clone(), answer))
        };
        if let Some(Ok(answer)) = self.answered.get().map(ask_at) {
            return Ok(answer);
        }
        let mut reasons = Vec::new();
        for address in self.addresses()?.iter().take(MOST_ADDRESSES) {
            match ask_at(address) {
                Ok(answer) => return Ok(answer),
                Err(error) => reasons.push(format!("{error:#}")),
            }
        }
        ensure!(!reasons.is_empty(), "it listens on no socket");
        bail!("{}", reasons.join("; "))
    }

    pub fn addresses(&self) -> procfs::ProcResult<Vec<Address>> {
        let process = Process::new_with_root(self.dir.clone())?;
        let inode = |fd: procfs::process::FDInfo| match fd.target {
            FDTarget::Socket(inode) => Some(inode),
            _ => None,
        };
        let own: BTreeSet<u64> = process.fd()?.flatten().filter_map(inode).collect();
        let tcp = (process.tcp()?.into_iter())
            .chain(process.tcp6().unwrap_or_default())
            .filter(|socket| socket.state == TcpState::Listen && own.contains(&socket.inode))
            .flat_map(|socket| reachable_at(socket.local_address));
        let unix = (process.unix().unwrap_or_default().into_iter())
            .filter(|socket| socket.state == UnixState::UNCONNECTED && own.contains(&socket.inode))
            .filter_map(|socket| socket.path);
        Ok((tcp.map(Address::Tcp))
            .chain(unix.map(Address::Unix))
            .collect())
    }

    /// Every call on the connection times out at `until`.
    pub fn connect(&self, address: &Address, until: Instant) -> io::Result<Connection> {
        let socket = match address {
            Address::Tcp(address) => self.connect_tcp(address, until)?,
            Address::Unix(path) => self.connect_unix(path)?,
        };
        Ok(Connection { socket, until })
    }

    fn connect_tcp(&self, address: &SocketAddr, until: Instant) -> io::Result<OwnedFd> {
        let connect = || {
            let namespace = File::open(self.dir.join("ns/net"))?;
            let ours = std::fs::metadata("/proc/thread-self/ns/net")?;
            if namespace.metadata()?.ino() != ours.ino() {
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            }
            let left = until.saturating_duration_since(Instant::now());
            TcpStream::connect_timeout(address, left).map(OwnedFd::from)
        };
        // The thread ends with the call, so its namespace leaks nowhere.
        std::thread::scope(|scope| scope.spawn(connect).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn connect_unix(&self, path: &Path) -> io::Result<OwnedFd> {
        let path = match path.strip_prefix("/") {
            Ok(inside) => self.dir.join("root").join(inside),
            Err(_) => self.dir.join("cwd").join(path),
        };
        let file = Pinned::open(&path)?;
        let address = SocketAddrUnix::new(file.path())?;
        // A blocking call would wait for ever on a full backlog.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &address)?;
        rustix::io::ioctl_fionbio(&socket, false)?;
        // The path is in the process's own files, where it could be made to lead anywhere.
        let listener = sockopt::socket_peercred(&socket)?.pid.as_raw_pid();
        if u32::try_from(listener) != Ok(self.pid) {
            return Err(io::Error::other("another process listens there"));
        }
        Ok(socket)
    }
}

/// A wildcard IPv6 socket usually takes IPv4 too, and a pod may have no IPv6 loopback.
fn reachable_at(bound: SocketAddr) -> Vec<SocketAddr> {
    let v4 = (Ipv4Addr::LOCALHOST, bound.port()).into();
    let v6 = (Ipv6Addr::LOCALHOST, bound.port()).into();
    match (bound.ip().is_unspecified(), bound.is_ipv6()) {
        (false, _) => vec![bound],
        (true, false) => vec![v4],
        (true, true) => vec![v6, v4],
    }
}

/// A stream with one deadline for the whole exchange, which a peer that sends slowly cannot extend.
pub struct Connection {
    socket: OwnedFd,
    until: Instant,
}

impl Connection {
    fn timed(
        &self,
        direction: Timeout,
        call: impl FnOnce(&OwnedFd) -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        let left = self.until.saturating_duration_since(Instant::now());
        let late = || io::Error::new(io::ErrorKind::TimedOut, "no answer in time");
        if left.is_zero() {
            return Err(late());
        }
        sockopt::set_socket_timeout(&self.socket, direction, Some(left))?;
        call(&self.socket).map_err(|error| match error {
            rustix::io::Errno::AGAIN => late(),
            other => other.into(),
        })
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.timed(Timeout::Recv, |socket| rustix::io::read(socket, buffer))
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.timed(Timeout::Send, |socket| rustix::io::write(socket, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_unix_socket_is_found_and_used_only_if_that_process_listens_on_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("engine");
        let _listener = UnixListener::bind(&path).unwrap();
        let (address, until) = (
            Address::Unix(path),
            Instant::now() + Duration::from_secs(60),
        );
        let mut server = Server::new(Path::new("/proc"), std::process::id());
        assert!(server.addresses().unwrap().contains(&address));

        let mut connection = server.connect(&address, until).unwrap();
        connection.until = Instant::now() + Duration::from_millis(5);
        let silence = connection.read(&mut [0]).unwrap_err();
        assert_eq!(silence.kind(), io::ErrorKind::TimedOut);

        server.pid += 1;
        let refusal = server.connect(&address, until).err().unwrap();
        assert_eq!(refusal.to_string(), "another process listens there");
    }
}
