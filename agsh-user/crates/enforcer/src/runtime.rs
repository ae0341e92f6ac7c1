//! The services' directories and sockets, and the records of live runs.

use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd as _, OwnedFd};
use std::os::unix::fs::{MetadataExt as _, PermissionsExt as _, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agsh_base::atomic_file;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_ipc::ending::Ending;
use agsh_ipc::run::{RunId, RunRecord};
use agsh_ipc::settings::{Destination, Network, Settings};
use agsh_sys::wire;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::unistd::geteuid;

use crate::broker_account::BrokerAccount;
use crate::listeners::Listeners;

const RECORD: &str = "record";
const ENDING: &str = "ending.json";
/// Several records and the largest batch of events must fit one message to the broker.
const MAX_RECORD_BYTES: usize = 4 << 20;

/// The right to be this installation's services. The enforcer holds the listeners, so a caller waits
/// through a restart of the broker instead of failing.
pub(crate) struct Runtime {
    pub launch: UnixListener,
    pub spawn: UnixListener,
    pub human_door: UnixListener,
    pub agent_door: UnixListener,
    pub network: Listeners,
    /// Those that go with these services, and are not systemd's.
    sockets: Vec<PathBuf>,
    _lock: File,
}

impl Runtime {
    pub(crate) fn claim(home: &Home, broker: BrokerAccount, network: Network, inherited: Vec<OwnedFd>) -> Result<Self> {
        let running = format!("agsh's services are already running at {}", home.runtime.display());
        if inherited.is_empty() && UnixStream::connect(home.launch_socket()).is_ok() {
            return Err(Error::new(format!("{running}; if systemd has them, give them settings in daemon.toml")));
        }
        // Root serves every user, and tells them apart by the socket's credentials. Others serve themselves.
        let root = geteuid().is_root();
        let (open_dir, open_socket) = if root { (0o755, 0o666) } else { (0o700, 0o600) };
        directory(&home.runtime, open_dir, None)?;
        if root && let Some(top) = &home.moved_to {
            let mode = fs::metadata(top).context(format_args!("cannot look at {}", top.display()))?.mode();
            set_mode(top, mode | 0o011)?;
        }
        let path = home.runtime.join("lock");
        let lock = File::create(&path).context(format_args!("cannot create {}", path.display()))?;
        set_mode(&path, 0o600)?;
        lock.try_lock().map_err(|_| Error::new(running))?;

        let network = Listeners::bind(network, home)?;
        directory(&home.state, 0o700, Some((broker.uid, broker.gid)))?;
        directory(&home.runs(), 0o750, Some((geteuid().as_raw(), broker.gid)))?;
        let sockets = [home.launch_socket(), home.grpc_socket(), home.agent_socket(), home.spawn_socket()];
        if let Some(door) = sockets[2].parent() {
            directory(door, open_dir, None)?;
        }
        directory(&home.trust(), open_dir & 0o711, Some((broker.uid, broker.gid)))?;
        let own = if inherited.is_empty() { sockets.to_vec() } else { Vec::new() };
        let mut inherited: Vec<UnixListener> = inherited.into_iter().map(Into::into).collect();
        let mut open = |path: &Path| {
            let is_there =
                |socket: &UnixListener| socket.local_addr().is_ok_and(|name| name.as_pathname() == Some(path));
            match inherited.iter().position(is_there) {
                Some(index) => Ok(inherited.swap_remove(index)),
                None if own.is_empty() => Err(Error::new(format!("the socket unit must listen at {}", path.display()))),
                None => listen(path, open_socket),
            }
        };
        // The launch socket comes last, since callers take it as the sign that the others are there.
        let (human_door, agent_door, spawn) = (open(&sockets[1])?, open(&sockets[2])?, open(&sockets[3])?);
        Ok(Self { spawn, launch: open(&sockets[0])?, human_door, agent_door, network, sockets: own, _lock: lock })
    }
}

/// The broker could not make them. One that exists is left as the operator has it.
pub(crate) fn make_export_directories(settings: &Settings, broker: BrokerAccount) -> Result<()> {
    for destination in settings.exporters.values() {
        let Destination::File(rotation) = destination else { continue };
        let (missing, present): (Vec<_>, Vec<_>) =
            rotation.path.ancestors().skip(1).partition(|path| path.symlink_metadata().is_err());
        // Anyone else who could rename one of those could have this process give away any directory.
        let is_safe = |path: &&Path| {
            let is_closed = |mode| mode & 0o022 == 0 || mode & libc::S_ISVTX != 0;
            path.symlink_metadata().is_ok_and(|it| it.uid() == geteuid().as_raw() && is_closed(it.mode()))
        };
        if let Some(last) = missing.first().filter(|_| present.iter().all(is_safe)) {
            for path in missing.iter().rev() {
                fs::create_dir(path).context(format_args!("cannot create {}", path.display()))?;
            }
            directory(last, 0o750, Some((broker.uid, broker.gid)))?;
        }
    }
    Ok(())
}

impl Drop for Runtime {
    fn drop(&mut self) {
        for socket in &self.sockets {
            let _ = fs::remove_file(socket);
        }
    }
}

fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
        .context(format_args!("cannot set the mode of {}", path.display()))
}

fn directory(path: &Path, mode: u32, owner: Option<(u32, u32)>) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("cannot create {}", path.display()))?;
    set_mode(path, mode)?;
    let Some((uid, gid)) = owner else { return Ok(()) };
    chown(path, Some(uid), Some(gid)).context(format_args!("cannot set the owner of {}", path.display()))
}

/// Answers nobody until it has its mode, since root takes an answer as the sign that a run's user can connect.
pub(crate) fn listen(path: &Path, mode: u32) -> Result<UnixListener> {
    let _ = fs::remove_file(path);
    let doing = format_args!("cannot listen at {}", path.display());
    let listener =
        socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).context(doing)?;
    UnixAddr::new(path).and_then(|address| socket::bind(listener.as_raw_fd(), &address)).context(doing)?;
    set_mode(path, mode)?;
    socket::listen(&listener, Backlog::MAXALLOWABLE).context(doing)?;
    Ok(listener.into())
}

/// Makes a run's directory. Returns its worker's listener, which only the broker can reach, and the
/// file in which the worker tells how the run ended, whether or not a service is there to hear it.
pub(crate) fn create_run(home: &Home, run: RunId) -> Result<(UnixListener, File)> {
    let directory = run.directory(home);
    fs::create_dir(&directory).context(format_args!("cannot create {}", directory.display()))?;
    let ending = File::options().append(true).create(true).open(ending_file(home, run));
    let ending = ending.context(format_args!("cannot create a file in {}", directory.display()))?;
    Ok((listen(&run.worker_socket(home), 0o666)?, ending))
}

pub(crate) fn write_record(home: &Home, record: &RunRecord) -> Result<()> {
    let path = record.id.directory(home).join(RECORD);
    let bytes = wire::pack(record).context("cannot encode the run's record")?;
    if bytes.len() > MAX_RECORD_BYTES {
        return Err(Error::new(format!("the run's manifest and mounts take over {MAX_RECORD_BYTES} bytes to record")));
    }
    atomic_file::store_unsynced(&path, &bytes, 0o644)
}

/// The runs that earlier services left. A launch that was cut short has no whole record, and is removed.
pub(crate) fn read_records(home: &Home) -> Vec<Arc<RunRecord>> {
    let read = |entry: fs::DirEntry| {
        let bytes = fs::read(entry.path().join(RECORD)).unwrap_or_default();
        let record = wire::unpack::<RunRecord>(&bytes).ok().filter(|record| record.version == RunRecord::VERSION);
        if record.is_none() {
            tracing::warn!("removing {}, which has no record of a run", entry.path().display());
            let _ = fs::remove_dir_all(entry.path());
        }
        record.map(Arc::new)
    };
    fs::read_dir(home.runs()).into_iter().flatten().flatten().filter_map(read).collect()
}

pub(crate) fn ending_file(home: &Home, run: RunId) -> PathBuf {
    run.directory(home).join(ENDING)
}

/// The first that was recorded.
pub(crate) fn read_ending(home: &Home, run: RunId) -> Option<Ending> {
    const MAX_BYTES: u64 = 1024;
    let file = std::io::Read::take(File::open(ending_file(home, run)).ok()?, MAX_BYTES);
    serde_json::Deserializer::from_reader(file).into_iter().next()?.ok()
}

pub(crate) fn remove_run(home: &Home, run: RunId) {
    // The worker has emptied it. Root does not walk a tree that a user made.
    let _ = fs::remove_dir(run.temporary_directory());
    let _ = fs::remove_dir_all(run.directory(home));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_has_its_mode_by_the_time_that_it_answers() {
        let directory = tempfile::tempdir().unwrap();
        for number in 0..2000 {
            let path = directory.path().join(number.to_string());
            std::thread::scope(|scope| {
                let listener = scope.spawn(|| listen(&path, 0o666).unwrap());
                while !listener.is_finished() && UnixStream::connect(&path).is_err() {}
                assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o666);
                let _open = listener.join().unwrap();
                UnixStream::connect(&path).unwrap();
            });
        }
    }
}
