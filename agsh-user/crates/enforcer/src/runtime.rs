//! The services' directories and sockets, and the records of live runs.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::Read as _;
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

const RECORD_FILE: &str = "record";
const ENDING_FILE: &str = "ending.json";
/// The size limit of a run's record. Several records and the most events of a batch must fit in one message to the
/// broker.
const MAX_RECORD_BYTES: usize = 4 << 20;

/// The lock that makes this process the installation's only enforcer, and the services' listeners. The enforcer holds
/// the broker's listeners too, so a client waits through a restart of the broker instead of failing.
pub(crate) struct Runtime {
    pub launch: UnixListener,
    pub spawn: UnixListener,
    pub human_door: UnixListener,
    pub agent_door: UnixListener,
    pub network: Listeners,
    /// The socket files to remove on exit. It is empty if the sockets are systemd's.
    sockets: Vec<PathBuf>,
    _lock: File,
}

impl Runtime {
    /// Takes the lock, and creates the directories and the listeners. `inherited` are the sockets that systemd passed.
    pub(crate) fn claim(home: &Home, broker: BrokerAccount, network: Network, inherited: Vec<OwnedFd>) -> Result<Self> {
        let running = format!("agsh's services are already running at {}", home.runtime.display());
        if inherited.is_empty() && UnixStream::connect(home.launch_socket()).is_ok() {
            return Err(Error::new(format!("{running}; if systemd has them, give them settings in daemon.toml")));
        }
        // Root's services are open to every user, and identify each by the socket's credentials. Services without root
        // are open only to their own user.
        let is_root = geteuid().is_root();
        let (directory_mode, socket_mode) = if is_root { (0o755, 0o666) } else { (0o700, 0o600) };
        ensure_directory(&home.runtime, directory_mode, None)?;
        if is_root && let Some(top) = &home.moved_to {
            // Every user must be able to pass through `AGSH_HOME` to reach the sockets.
            let mode = fs::metadata(top).context(format_args!("cannot look at {}", top.display()))?.mode();
            set_mode(top, mode | 0o011)?;
        }
        let path = home.runtime.join("lock");
        let lock = File::create(&path).context(format_args!("cannot create {}", path.display()))?;
        set_mode(&path, 0o600)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::new(running)),
            Err(TryLockError::Error(error)) => {
                return Err(error).context(format_args!("cannot lock {}", path.display()));
            }
        }

        let network = Listeners::bind(network, home)?;
        ensure_directory(&home.state, 0o700, Some((broker.uid, broker.gid)))?;
        ensure_directory(&home.runs(), 0o750, Some((geteuid().as_raw(), broker.gid)))?;
        if let Some(changes) = home.all_changes() {
            // Each user makes their own directory in it.
            ensure_directory(&changes, if is_root { 0o1777 } else { 0o700 }, None)?;
        }
        if let Some(agent_directory) = home.agent_socket().parent() {
            ensure_directory(agent_directory, directory_mode, None)?;
        }
        ensure_directory(&home.trust(), directory_mode & 0o711, Some((broker.uid, broker.gid)))?;

        let is_socket_activated = !inherited.is_empty();
        let mut inherited: Vec<UnixListener> = inherited.into_iter().map(Into::into).collect();
        let mut created = Vec::new();
        let mut open = |path: PathBuf| {
            if !is_socket_activated {
                let listener = listen(&path, socket_mode)?;
                created.push(path);
                return Ok(listener);
            }
            let is_bound_there =
                |socket: &UnixListener| socket.local_addr().is_ok_and(|name| name.as_pathname() == Some(&*path));
            match inherited.iter().position(is_bound_there) {
                Some(index) => Ok(inherited.swap_remove(index)),
                None => Err(Error::new(format!("the socket unit must listen at {}", path.display()))),
            }
        };
        let human_door = open(home.grpc_socket())?;
        let agent_door = open(home.agent_socket())?;
        let spawn = open(home.spawn_socket())?;
        // The launch socket is created last and removed first, since callers take it as the sign that the others exist.
        let launch = open(home.launch_socket())?;
        created.reverse();
        Ok(Self { launch, spawn, human_door, agent_door, network, sockets: created, _lock: lock })
    }
}

/// Creates the directory of each file exporter and gives it to the broker, which lacks the right to create it. A
/// directory that already exists is left as the operator set it up.
pub(crate) fn make_export_directories(settings: &Settings, broker: BrokerAccount) -> Result<()> {
    for destination in settings.exporters.values() {
        let Destination::File(rotation) = destination else { continue };
        let (missing, present): (Vec<_>, Vec<_>) =
            rotation.path.ancestors().skip(1).partition(|path| path.symlink_metadata().is_err());
        // Nobody else may be able to rename entries in the existing ancestors. They could swap in a symlink, and make
        // this process give any directory to the broker.
        let is_safe = |path: &&Path| {
            let is_closed = |mode| mode & 0o022 == 0 || mode & libc::S_ISVTX != 0;
            path.symlink_metadata().is_ok_and(|it| it.uid() == geteuid().as_raw() && is_closed(it.mode()))
        };
        if let Some(last) = missing.first()
            && present.iter().all(is_safe)
        {
            for path in missing.iter().rev() {
                fs::create_dir(path).context(format_args!("cannot create {}", path.display()))?;
            }
            ensure_directory(last, 0o750, Some((broker.uid, broker.gid)))?;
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

fn ensure_directory(path: &Path, mode: u32, owner: Option<(u32, u32)>) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("cannot create {}", path.display()))?;
    set_mode(path, mode)?;
    let Some((uid, gid)) = owner else { return Ok(()) };
    chown(path, Some(uid), Some(gid)).context(format_args!("cannot set the owner of {}", path.display()))
}

/// Creates a listening socket. It accepts no connection until its mode is set, since a client that runs as root takes a
/// successful connect as the sign that the run's user can connect too.
pub(crate) fn listen(path: &Path, mode: u32) -> Result<UnixListener> {
    let _ = fs::remove_file(path);
    let failure = format_args!("cannot listen at {}", path.display());
    let listener =
        socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).context(failure)?;
    UnixAddr::new(path).and_then(|address| socket::bind(listener.as_raw_fd(), &address)).context(failure)?;
    set_mode(path, mode)?;
    socket::listen(&listener, Backlog::MAXALLOWABLE).context(failure)?;
    Ok(listener.into())
}

/// Creates a run's directory, which only the enforcer and the broker can reach. Returns the worker's listener, and the
/// file in which the worker records how the run ended, even while the services are down.
pub(crate) fn create_run(home: &Home, run: RunId) -> Result<(UnixListener, File)> {
    let directory = run.directory(home);
    fs::create_dir(&directory).context(format_args!("cannot create {}", directory.display()))?;
    let ending = File::options().append(true).create(true).open(ending_file(home, run));
    let ending = ending.context(format_args!("cannot create a file in {}", directory.display()))?;
    Ok((listen(&run.worker_socket(home), 0o666)?, ending))
}

pub(crate) fn write_record(home: &Home, record: &RunRecord) -> Result<()> {
    let path = record.id.directory(home).join(RECORD_FILE);
    let bytes = wire::pack(record).context("cannot encode the run's record")?;
    if bytes.len() > MAX_RECORD_BYTES {
        return Err(Error::new(format!("the run's manifest and mounts take over {MAX_RECORD_BYTES} bytes to record")));
    }
    atomic_file::store_unsynced(&path, &bytes, 0o644)
}

/// Reads the records of the runs that earlier services left. A directory without a valid record belongs to an
/// interrupted launch, and is removed.
pub(crate) fn read_records(home: &Home) -> Vec<Arc<RunRecord>> {
    let mut records = Vec::new();
    let Ok(entries) = fs::read_dir(home.runs()) else { return records };
    for entry in entries.flatten() {
        let bytes = fs::read(entry.path().join(RECORD_FILE)).unwrap_or_default();
        match wire::unpack::<RunRecord>(&bytes) {
            Ok(record) if record.version == RunRecord::VERSION => records.push(Arc::new(record)),
            _ => {
                tracing::warn!("removing {}, which has no record of a run", entry.path().display());
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
    records
}

pub(crate) fn ending_file(home: &Home, run: RunId) -> PathBuf {
    run.directory(home).join(ENDING_FILE)
}

/// Reads how a run ended. If both the worker and the enforcer recorded an ending, the first counts.
pub(crate) fn read_ending(home: &Home, run: RunId) -> Option<Ending> {
    const MAX_BYTES: u64 = 1024;
    let file = File::open(ending_file(home, run)).ok()?.take(MAX_BYTES);
    serde_json::Deserializer::from_reader(file).into_iter().next()?.ok()
}

pub(crate) fn remove_run(home: &Home, run: RunId) {
    // The worker has emptied the temporary directory. Root does not remove it recursively, since the user controls what
    // is in it.
    let _ = fs::remove_dir(run.temporary_directory());
    let _ = fs::remove_dir_all(run.directory(home));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_has_its_mode_before_it_accepts_connections() {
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
