//! The sockets that verbs open. The worker owns them, so the sandbox's rules apply to them and they survive a restart
//! of the broker.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::marks::Marks;
use agsh_common::rights::Rights;
use agsh_jobs::details::{Destination, SocketJob};
use agsh_jobs::job::{Done, Failure, Reply};
use agsh_sys::wire;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, Shutdown, SockFlag, SockType, SockaddrLike, SockaddrStorage, UnixAddr, sockopt,
};
use nix::unistd::gettid;
use serde::Serialize;

/// Each socket uses one of the worker's fds, and the worker has the same fd limit as the run's programs.
const MAX_SOCKETS: usize = 64;
/// The timeout for connecting to one address, after which the next is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Sockets(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The number of the most recently opened socket. Numbers are never reused.
    last_number: u64,
    open: BTreeMap<u64, Arc<OwnedFd>>,
}

impl Sockets {
    pub(crate) fn run_job(&self, broker: &UnixStream, job: SocketJob) -> io::Result<()> {
        match job {
            SocketJob::Open(destination) => send_result(broker, self.open(broker, &destination), None),
            SocketJob::Lend(addresses) => match connect(broker, &Destination::Tcp(addresses)) {
                Ok((socket, _)) => send_result(broker, Ok(()), Some(socket.as_fd())),
                Err(failure) => send_result::<()>(broker, Err(failure), None),
            },
            SocketJob::RealPath(path) => {
                let real = std::fs::canonicalize(&path).map(text::from_os);
                send_result(
                    broker,
                    real.map_err(|error| Failure::new(format!("cannot connect to {path}: {error}"))),
                    None,
                )
            }
            SocketJob::Send { socket, data, end } => {
                send_result(broker, self.get(socket).and_then(|socket| send(broker, &socket, &data, end)), None)
            }
            SocketJob::Receive { socket, max_bytes, wait_millis } => {
                let timeout = Duration::from_millis(wait_millis);
                send_result(
                    broker,
                    self.get(socket).and_then(|socket| receive(broker, &socket, max_bytes, timeout)),
                    None,
                )
            }
            SocketJob::Close { socket } => send_result(broker, self.close(socket), None),
        }
    }

    fn get(&self, socket: u64) -> Result<Arc<OwnedFd>, Failure> {
        lock(&self.0).open.get(&socket).cloned().ok_or_else(|| unknown_socket(socket))
    }

    fn close(&self, number: u64) -> Result<(), Failure> {
        let mut table = lock(&self.0);
        let socket = table.open.remove(&number).ok_or_else(|| unknown_socket(number))?;
        // The shutdown also wakes any call that is waiting on the socket.
        let _ = socket::shutdown(socket.as_raw_fd(), Shutdown::Both);
        Ok(())
    }

    fn open(&self, broker: &UnixStream, destination: &Destination) -> Result<(u64, String), Failure> {
        let check_room = |open: usize| {
            if open >= MAX_SOCKETS {
                return Err(Failure::new(format!("a run may have {MAX_SOCKETS} sockets open; close one first")));
            }
            Ok(())
        };
        check_room(lock(&self.0).open.len())?;
        let (socket, peer) = connect(broker, destination)?;
        // Another job may have opened a socket while this one was connecting.
        let mut table = lock(&self.0);
        check_room(table.open.len())?;
        table.last_number += 1;
        let number = table.last_number;
        table.open.insert(number, Arc::new(socket));
        Ok((number, peer))
    }
}

/// Does `work` under the rights of a process with these marks. The hooks read them from this thread's name.
pub(crate) fn with_marks(marks: Marks, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let set_name = |suffix: &[u8]| -> io::Result<()> {
        Ok(prctl::set_name(&CString::new([Marks::THREAD_PREFIX.as_bytes(), suffix].concat())?)?)
    };
    set_name(&marks.thread_suffix())?;
    // After an error the thread ends, so it never does another job with these marks.
    work().and(set_name(&[]))
}

fn send_result<T: Serialize>(
    broker: &UnixStream,
    result: Result<T, Failure>,
    fd: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let done = Done { origin: gettid().as_raw().cast_unsigned(), result };
    wire::send_with(broker, &Reply::Done(done), fd.as_slice())
}

fn unknown_socket(socket: u64) -> Failure {
    Failure::new(format!("no socket {socket} is open; open_socket gives a number"))
}

/// Waits for `event` on `socket`. Fails with `ETIMEDOUT` at the deadline, and with `ECANCELED` if the broker
/// disconnects.
fn wait(broker: &UnixStream, socket: &OwnedFd, event: PollFlags, deadline: Option<Instant>) -> nix::Result<()> {
    let mut fds = [PollFd::new(broker.as_fd(), PollFlags::POLLIN), PollFd::new(socket.as_fd(), event)];
    let left = |deadline: Instant| {
        PollTimeout::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or(PollTimeout::MAX)
    };
    match wire::retry(|| poll(&mut fds, deadline.map_or(PollTimeout::NONE, left)))? {
        0 => Err(Errno::ETIMEDOUT),
        _ if fds[0].any() != Some(false) => Err(Errno::ECANCELED),
        _ => Ok(()),
    }
}

/// Connects a new socket to one address. If a Unix socket is not a stream socket, retries with a datagram socket.
fn connect_to(broker: &UnixStream, kind: SockType, address: &impl SockaddrLike) -> nix::Result<OwnedFd> {
    let family = address.family().unwrap_or(AddressFamily::Unix);
    let socket = socket::socket(family, kind, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    match socket::connect(socket.as_raw_fd(), address) {
        Err(Errno::EINPROGRESS) => {
            wait(broker, &socket, PollFlags::POLLOUT, Some(Instant::now() + CONNECT_TIMEOUT))?;
            match socket::getsockopt(&socket, sockopt::SocketError)? {
                0 => Ok(socket),
                errno => Err(Errno::from_raw(errno)),
            }
        }
        Err(Errno::EPROTOTYPE) if kind == SockType::Stream => connect_to(broker, SockType::Datagram, address),
        connected => connected.map(|()| socket),
    }
}

/// Connects to `destination`, trying its addresses in order. Returns the socket and the peer's address as text.
fn connect(broker: &UnixStream, destination: &Destination) -> Result<(OwnedFd, String), Failure> {
    let unix = |peer: String, address: nix::Result<UnixAddr>| {
        (peer, address.and_then(|address| connect_to(broker, SockType::Stream, &address)))
    };
    let ip = |kind, addresses: &[SocketAddr]| {
        let mut attempts = addresses
            .iter()
            .map(|&address| (address.to_string(), connect_to(broker, kind, &SockaddrStorage::from(address))));
        // If every address fails, the first error is reported, since that address was the most likely to work.
        let first = attempts.next().unwrap_or_else(|| ("no address".into(), Err(Errno::EDESTADDRREQ)));
        if first.1.is_ok() { first } else { attempts.find(|(_, result)| result.is_ok()).unwrap_or(first) }
    };
    let (peer, result) = match destination {
        Destination::Tcp(addresses) => ip(SockType::Stream, addresses),
        Destination::Udp(addresses) => ip(SockType::Datagram, addresses),
        Destination::Path(path) => unix(path.clone(), UnixAddr::new(path.as_str())),
        Destination::Abstract(name) => unix(format!("@{name}"), UnixAddr::new_abstract(name.as_bytes())),
    };
    let need = if matches!(destination, Destination::Path(_)) { Rights::UNIX } else { Rights::NONE };
    match result {
        Ok(socket) => Ok((socket, peer)),
        Err(errno) => {
            let message = format!("cannot connect to {peer}: {}", errno.desc());
            Err(Failure {
                refused: matches!(errno, Errno::EACCES | Errno::EPERM).then_some((peer, need.0)),
                ..Failure::new(message)
            })
        }
    }
}

fn send(broker: &UnixStream, socket: &OwnedFd, data: &str, end: bool) -> Result<usize, Failure> {
    let data = STANDARD.decode(data).map_err(|_| Failure::new("the data is not base64"))?;
    let mut sent = 0;
    let mut send_all = || {
        while sent < data.len() {
            match socket::send(socket.as_raw_fd(), &data[sent..], MsgFlags::MSG_NOSIGNAL) {
                Err(Errno::EAGAIN | Errno::EINTR) => wait(broker, socket, PollFlags::POLLOUT, None)?,
                result => sent += result?,
            }
        }
        if end { socket::shutdown(socket.as_raw_fd(), Shutdown::Write) } else { Ok(()) }
    };
    send_all().map_err(|errno| Failure::new(format!("cannot send, after {sent} bytes: {}", errno.desc())))?;
    Ok(sent)
}

/// Returns the received data in base64, an empty string on a timeout, or `None` at the end of a stream.
fn receive(
    broker: &UnixStream,
    socket: &OwnedFd,
    max_bytes: usize,
    timeout: Duration,
) -> Result<Option<String>, Failure> {
    let mut buffer = vec![0; max_bytes];
    let deadline = Instant::now() + timeout;
    let is_stream = socket::getsockopt(socket, sockopt::SockType) == Ok(SockType::Stream);
    loop {
        let received = wait(broker, socket, PollFlags::POLLIN, Some(deadline))
            .and_then(|()| socket::recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty()));
        return match received {
            Err(Errno::EAGAIN | Errno::EINTR) if Instant::now() < deadline => continue,
            Err(Errno::ETIMEDOUT | Errno::EAGAIN) => Ok(Some(String::new())),
            Ok(0) if is_stream => Ok(None),
            Ok(len) => Ok(Some(STANDARD.encode(&buffer[..len]))),
            Err(errno) => Err(Failure::new(format!("cannot receive: {}", errno.desc()))),
        };
    }
}
