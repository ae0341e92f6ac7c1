//! The probe of the [self-test](crate::self_test): a root process in a cgroup whose table grants almost nothing. For
//! each hook it makes a harmless call that reaches that hook before any other of agsh's.

use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd as _, AsRawFd as _, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::fs::{MetadataExt as _, OpenOptionsExt as _, symlink};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};

use agsh_base::error::{Context as _, Error, Result};
use agsh_ipc::host_checks::BPFFS;
use agsh_sys::attempts::{self, ProbeForker};
use agsh_sys::wire;
use libc::{PROT_EXEC, PROT_READ};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, sched_getaffinity, sched_setaffinity, unshare};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockProtocol, SockType};
use nix::sys::stat::{Mode, SFlag, futimens, mknod};
use nix::sys::time::TimeSpec;
use nix::unistd::{Pid, execv};

/// With this as its one argument, `agshd` is the probe.
pub const ARGUMENT: &str = "--internal-probe";
const NONE: Option<&str> = None;
/// The probe's pid in its own PID namespace. To the forks that make the calls it stands for a run's worker, which they
/// may not signal, trace or reschedule.
const WORKER: Pid = Pid::from_raw(1);
/// A POSIX ACL in its xattr encoding, which lets owner, group and others read.
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x04\0\xff\xff\xff\xff\x04\0\x04\0\xff\xff\xff\xff\x20\0\x04\0\xff\xff\xff\xff";

/// The objects on which the calls are made. The working directory is a new tmpfs that holds `file` and `directory`.
pub(crate) struct Objects {
    /// A file that the probe's table lets it map as code, and nothing else.
    file: File,
    /// The probe's own executable, on which it has no right.
    program: File,
    /// A socket with a queued message that carries a descriptor of `program`.
    inbox: UnixDatagram,
    /// The abstract address of a listener and of a datagram socket, which both belong to the enforcer.
    outside: SocketAddr,
}

/// Makes one call that a hook should deny.
pub(crate) type Attempt = fn(&Objects) -> nix::Result<()>;

/// The hooks by family, each with its call.
pub(crate) const FAMILIES: [(&str, &[(&str, Attempt)]); 5] = [
    ("file hooks", FILE),
    ("exec hooks", EXEC),
    ("socket hooks", SOCKET),
    ("process hooks", PROCESS),
    ("system hooks", SYSTEM),
];

const FILE: &[(&str, Attempt)] = &[
    ("file_open", |_| errno(File::open("file"))),
    ("file_receive", receive_descriptor),
    ("file_ioctl", |objects| attempts::inject_input(objects.file.as_fd())),
    ("file_ioctl_compat", |objects| {
        nix::sys::prctl::set_dumpable(false)?;
        attempts::inject_input_as_32_bit(objects.file.as_fd())
    }),
    ("inode_setattr", |objects| futimens(&objects.file, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW)),
    ("inode_setxattr", |objects| attempts::set_attribute(objects.file.as_fd(), c"user.probe", b"x")),
    ("inode_getxattr", |objects| attempts::get_attribute(objects.file.as_fd(), c"user.probe")),
    ("inode_removexattr", |objects| attempts::remove_attribute(objects.file.as_fd(), c"user.probe")),
    ("inode_set_acl", |objects| attempts::set_attribute(objects.file.as_fd(), c"system.posix_acl_access", ACL)),
    ("inode_remove_acl", |objects| attempts::remove_attribute(objects.file.as_fd(), c"system.posix_acl_access")),
    ("inode_file_setattr", |_| attempts::clear_file_flags(c"file")),
    ("path_notify", |_| Inotify::init(InitFlags::empty())?.add_watch("file", AddWatchFlags::IN_MODIFY).map(drop)),
    ("path_mknod", |_| mknod("new-pipe", SFlag::S_IFIFO, Mode::empty(), 0)),
    ("path_mkdir", |_| errno(fs::create_dir("new-directory"))),
    ("path_symlink", |_| errno(symlink("file", "new-symlink"))),
    ("path_link", |_| errno(fs::hard_link("file", "new-link"))),
    ("path_rename", |_| errno(fs::rename("to-rename", "renamed"))),
    ("path_unlink", |_| errno(fs::remove_file("to-remove"))),
    ("path_rmdir", |_| errno(fs::remove_dir("directory"))),
];

const EXEC: &[(&str, Attempt)] = &[
    ("mmap_file", |objects| attempts::map(objects.program.as_fd(), PROT_READ | PROT_EXEC, PROT_READ)),
    ("file_mprotect", |objects| {
        as_preparation(attempts::map(objects.program.as_fd(), PROT_READ, PROT_READ))?;
        attempts::map(objects.program.as_fd(), PROT_READ, PROT_READ | PROT_EXEC)
    }),
    ("bprm_check_security", |objects| {
        // First check that the file may be mapped as code. Otherwise `file_open` would deny the exec before this hook.
        as_preparation(attempts::map(objects.file.as_fd(), PROT_READ | PROT_EXEC, PROT_READ))?;
        execv(c"file", &[c"file"]).map(drop)
    }),
];

const SOCKET: &[(&str, Attempt)] = &[
    ("socket_create", |_| {
        socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::empty(), SockProtocol::NetlinkUserSock)
            .map(drop)
    }),
    ("socket_bind", |_| errno(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)))),
    ("socket_listen", |_| socket::listen(&ip_socket(SockType::Stream)?, Backlog::MAXCONN)),
    // Nothing can be sent to port 0, so these two calls are harmless even if they are allowed.
    ("socket_connect", |_| errno(UdpSocket::from(ip_socket(SockType::Datagram)?).connect((Ipv4Addr::LOCALHOST, 0)))),
    ("socket_sendmsg", |_| {
        errno(UdpSocket::from(ip_socket(SockType::Datagram)?).send_to(&[], (Ipv4Addr::LOCALHOST, 0)))
    }),
    ("socket_setsockopt", |_| attempts::clear_ip_options(ip_socket(SockType::Datagram)?.as_fd())),
    ("unix_stream_connect", |objects| errno(UnixStream::connect_addr(&objects.outside))),
    ("unix_may_send", |objects| {
        errno(UnixDatagram::unbound().and_then(|socket| socket.send_to_addr(&[], &objects.outside)))
    }),
];

const PROCESS: &[(&str, Attempt)] = &[
    ("task_kill", |_| nix::sys::signal::kill(WORKER, None)),
    ("ptrace_access_check", |_| attempts::inspect(WORKER)),
    ("ptrace_traceme", |_| attempts::be_traced()),
    ("task_setrlimit", |_| attempts::forbid_core_dumps(WORKER)),
    ("task_setnice", |_| attempts::lower_priority(WORKER)),
    ("task_setioprio", |_| attempts::lower_io_priority(WORKER)),
    ("task_setscheduler", |_| sched_setaffinity(WORKER, &sched_getaffinity(WORKER)?)),
];

const SYSTEM: &[(&str, Attempt)] = &[
    ("sb_mount", |_| mount(NONE, ".", NONE, MsFlags::MS_PRIVATE, NONE)),
    ("userns_create", |_| unshare(CloneFlags::CLONE_NEWUSER)),
    ("bpf", |_| attempts::create_invalid_map()),
];

fn errno<T>(result: std::io::Result<T>) -> nix::Result<()> {
    result.map(drop).map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO)))
}

/// Maps the failure of a preparatory step to `ECANCELED`, so that it is not mistaken for the hook's denial.
fn as_preparation<T>(result: nix::Result<T>) -> nix::Result<T> {
    result.map_err(|_| Errno::ECANCELED)
}

fn ip_socket(kind: SockType) -> nix::Result<OwnedFd> {
    as_preparation(socket::socket(AddressFamily::Inet, kind, SockFlag::empty(), None))
}

/// When a hook refuses a descriptor, the kernel drops it and sets `MSG_CTRUNC`. This turns that flag into an errno.
fn receive_descriptor(objects: &Objects) -> nix::Result<()> {
    let mut byte = [0];
    let mut control = nix::cmsg_space!(RawFd);
    let mut data = [IoSliceMut::new(&mut byte)];
    let message =
        socket::recvmsg::<()>(objects.inbox.as_raw_fd(), &mut data, Some(&mut control), MsgFlags::MSG_DONTWAIT);
    if as_preparation(message)?.flags.contains(MsgFlags::MSG_CTRUNC) { Err(Errno::EACCES) } else { Ok(()) }
}

impl Objects {
    fn make(outside: &str) -> std::io::Result<Self> {
        let program = File::open("/proc/self/exe")?;
        // The probe has its own mount namespace. The tmpfs could go on any directory, and bpffs is known to exist.
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        mount(Some("agsh"), BPFFS, Some("tmpfs"), MsFlags::empty(), NONE)?;
        std::env::set_current_dir(BPFFS)?;
        fs::create_dir("directory")?;
        for name in ["file", "to-rename", "to-remove"] {
            File::options().write(true).create_new(true).mode(0o700).open(name)?;
        }
        let (outbox, inbox) = UnixDatagram::pair()?;
        let descriptor = [program.as_raw_fd()];
        let control = [ControlMessage::ScmRights(&descriptor)];
        socket::sendmsg::<()>(outbox.as_raw_fd(), &[IoSlice::new(&[0])], &control, MsgFlags::empty(), None)?;
        Ok(Self { file: File::open("file")?, program, inbox, outside: SocketAddr::from_abstract_name(outside)? })
    }
}

/// The probe's main function. It receives the address of the enforcer's sockets, and replies with the device of its
/// tmpfs. Then it receives names of hooks, and replies to each with the errno of that hook's call, or zero.
pub fn serve(enforcer: &UnixStream) -> Result<()> {
    // Started in any other way, the probe would change the host's mounts and aim its calls at the host's init.
    if Pid::this() != WORKER {
        return Err(Error::new("the probe runs only in the namespaces that agsh's services make for it"));
    }
    let outside: String = wire::receive(enforcer).context("cannot read from the enforcer")?;
    let prepare = || -> std::io::Result<_> {
        let children = ProbeForker::of_single_thread()?;
        let objects = Objects::make(&outside)?;
        Ok((objects.file.metadata()?.dev(), children, objects))
    };
    let prepared = prepare().context("cannot prepare the probe");
    let device = prepared.as_ref().map(|(device, ..)| device).map_err(ToString::to_string);
    wire::send(enforcer, &device).context("cannot report to the enforcer")?;
    let (_, children, objects) = prepared?;
    while let Ok(hook) = wire::receive::<String>(enforcer) {
        let known = FAMILIES.iter().flat_map(|(_, hooks)| *hooks).find(|(name, _)| *name == hook);
        let Some((_, attempt)) = known else { break };
        let errno = match children.attempt(|| attempt(&objects)).context("cannot fork the probe")? {
            Ok(()) => 0,
            Err(errno) => errno as i32,
        };
        wire::send(enforcer, &errno).context("cannot answer the enforcer")?;
    }
    Ok(())
}
