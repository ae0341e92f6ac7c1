//! The mounts of the bpf tier. A run sees the host's files, with its own temporary directories, `/proc`, `/dev/pts` and
//! resolver configuration.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd as _, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use agsh_base::error::{Context as _, Result};
use agsh_ipc::capacity;
use agsh_ipc::setup::Setup;
use agsh_sys::mount::cover;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{Mode, SFlag, fstat};
use nix::unistd::{Gid, Uid, setegid, seteuid, setgroups};

use crate::handles::Covered;
use crate::stand_ins;

const NONE: Option<&str> = None;
/// Where Debian, Fedora, Arch and SUSE keep the certificates that the system trusts.
const CA_BUNDLES: [&CStr; 5] = [
    c"/etc/ssl/certs/ca-certificates.crt",
    c"/etc/pki/tls/certs/ca-bundle.crt",
    c"/etc/pki/tls/cert.pem",
    c"/etc/ssl/cert.pem",
    c"/etc/ssl/ca-bundle.pem",
];

/// Makes the run's mounts, as root. Returns a descriptor of each private directory, and the git configuration files
/// that a stand-in hides.
pub(crate) fn arrange(setup: &Setup) -> Result<(Vec<OwnedFd>, Vec<Covered>)> {
    // No mount may propagate in or out. The run's table is compiled for the mounts as they are now, and holding on to
    // them keeps their device numbers from being reused.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)
        .context("cannot make the run's mounts private")?;
    let hardened = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    if let Some(gateway) = setup.gateway {
        mount_network_files(*gateway.ip(), setup.trust_file.as_deref())?;
    }
    mount(Some("proc"), "/proc", Some("proc"), hardened | MsFlags::MS_NOEXEC, NONE)
        .context("cannot mount the run's /proc")?;
    mount_terminals()?;

    // The kept paths are opened before the private directories hide them, and are then mounted back in.
    let kept = &setup.kept;
    let sources = as_user(setup, || kept.iter().map(|path| open_no_symlinks(path)).collect::<Result<Vec<_>>>())?;
    let present = setup.private.iter().filter(|directory| directory.is_dir());
    let private = present.map(|directory| mount_private(setup, directory)).collect::<Result<_>>()?;
    for (path, source) in kept.iter().zip(&sources) {
        let target = as_user(setup, || make_mount_point(path, source))?;
        // The mount goes by descriptor, so that root never resolves a path that the user chose.
        let [from, to] = [source, &target].map(|fd| format!("/proc/self/fd/{}", fd.as_raw_fd()));
        mount(Some(from.as_str()), to.as_str(), NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
            .context(format_args!("cannot keep {} visible in the run", path.display()))?;
    }
    let covered = stand_ins::cover(as_user(setup, || stand_ins::open(&setup.rules.stand_ins))?)?;
    Ok((private, covered))
}

pub(crate) fn read_mountinfo() -> Result<Vec<u8>> {
    fs::read("/proc/self/mountinfo").context("cannot read the run's mounts")
}

/// Mounts a new devpts instance. Without one, a grant of `/dev/pts` would include the user's other terminals.
pub(crate) fn mount_terminals() -> Result<()> {
    let options = Some("newinstance,ptmxmode=0666,mode=0600,max=256");
    mount(Some("devpts"), "/dev/pts", Some("devpts"), MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, options)
        .context("cannot mount the run's /dev/pts")
}

/// Mounts an empty tmpfs of limited size on `directory`, and opens it.
pub(crate) fn mount_private(setup: &Setup, directory: &Path) -> Result<OwnedFd> {
    let failure = format_args!("cannot mount the run's {}", directory.display());
    let options = capacity::tmpfs_options(setup.capacity.private_bytes(&setup.rules.limits));
    mount(Some("agsh"), directory, Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(options.as_str()))
        .context(failure)?;
    nix::fcntl::open(directory, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).context(failure)
}

/// Replaces `/etc/resolv.conf` and `/etc/hosts`, so that every name but this machine's is looked up through the run's
/// resolver. A name in the host's `/etc/hosts` would otherwise resolve without the run being allowed to reach its
/// address.
///
/// With a `trust_file`, the system's CA bundle becomes a link to it, for programs that obey no variable.
fn mount_network_files(resolver: Ipv4Addr, trust_file: Option<&Path>) -> Result<()> {
    let hostname = fs::read_to_string("/proc/sys/kernel/hostname").context("cannot read the host's name")?;
    let hosts = format!("127.0.0.1 localhost {}\n::1 localhost ip6-localhost ip6-loopback\n", hostname.trim());
    // The timeout gives the broker as long as the host's own resolver may take, and the attempts let a person answer.
    let settings = format!("nameserver {resolver}\noptions timeout:15 attempts:5\n");
    // The two files need a file system of their own. It is mounted for a moment on /proc, which is replaced next
    // anyway.
    mount(Some("agsh"), "/proc", Some("tmpfs"), MsFlags::MS_NOEXEC, Some("nr_blocks=4"))
        .context("cannot mount the run's names")?;
    for (source, target, text) in
        [(c"/proc/hosts", c"/etc/hosts", hosts), (c"/proc/resolv.conf", c"/etc/resolv.conf", settings)]
    {
        let [from, to] = [source, target].map(|name| Path::new(OsStr::from_bytes(name.to_bytes())));
        // A bind mount needs an existing target. Creating one on the host is harmless, since an empty file means the
        // same there as a missing one.
        if to.symlink_metadata().is_err() {
            File::options()
                .append(true)
                .create(true)
                .open(to)
                .context(format_args!("cannot create {}", to.display()))?;
        }
        fs::write(from, text).context(format_args!("cannot write the run's {}", to.display()))?;
        cover(source, target).context(format_args!("cannot mount the run's {}", to.display()))?;
    }
    if let Some(trust_file) = trust_file {
        std::os::unix::fs::symlink(trust_file, "/proc/trust").context("cannot link to the run's certificates")?;
        for bundle in CA_BUNDLES {
            match cover(c"/proc/trust", bundle) {
                Ok(()) | Err(Errno::ENOENT) => {}
                Err(errno) => return Err(errno).context("cannot mount the run's certificates"),
            }
        }
    }
    umount2("/proc", MntFlags::MNT_DETACH).context("cannot put the run's names in place")
}

/// Runs `work` with the user's effective ids and groups, so that the kernel checks its file accesses as the user's.
fn as_user<T>(setup: &Setup, work: impl FnOnce() -> Result<T>) -> Result<T> {
    setgroups(&setup.account.groups())
        .and_then(|()| setegid(setup.account.gid.into()))
        .and_then(|()| seteuid(setup.account.uid.into()))
        .context("cannot act as the run's user")?;
    let result = work();
    seteuid(Uid::from_raw(0)).and_then(|()| setegid(Gid::from_raw(0))).context("cannot return to root")?;
    result
}

/// Opens `path` with `O_PATH`, and refuses symlinks. A sealed path contains none, so a symlink was put there after
/// sealing.
pub(crate) fn open_no_symlinks(path: &Path) -> Result<OwnedFd> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    openat2(AT_FDCWD, path, how).context(format_args!("cannot open {} as the run's user", path.display()))
}

/// Creates a directory or an empty file at `path`, whichever `source` is, and opens it.
fn make_mount_point(path: &Path, source: &OwnedFd) -> Result<OwnedFd> {
    let mode = fstat(source).context(format_args!("cannot look at {}", path.display()))?.st_mode;
    let created = if mode & SFlag::S_IFMT.bits() == SFlag::S_IFDIR.bits() {
        fs::create_dir_all(path)
    } else {
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path).map(drop))
    };
    created.context(format_args!("cannot make room for {} in the run", path.display()))?;
    open_no_symlinks(path)
}
