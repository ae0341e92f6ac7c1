//! The run's view of the file system: the host's, with its own temporary directories, `/proc`, terminals
//! and names.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd as _, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use agsh_base::error::{Context as _, Result};
use agsh_ipc::capacity;
use agsh_ipc::setup::Setup;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{Mode, SFlag, fstat};
use nix::unistd::{Gid, Uid, setegid, seteuid, setgroups};

use crate::handles::Covered;
use crate::stand_ins;

const NONE: Option<&str> = None;

/// Returns the private directories, and those of git's settings that have a stand-in.
pub(crate) fn arrange(setup: &Setup) -> Result<(Vec<OwnedFd>, Vec<Covered>)> {
    // Nothing leaks out, and nothing comes in: the table is compiled for the mounts as they are now, and
    // holding them keeps their device numbers from being reused.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)
        .context("cannot make the run's mounts private")?;
    let hardened = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    setup.gateway.map(|gateway| give_names(*gateway.ip())).transpose()?;
    mount(Some("proc"), "/proc", Some("proc"), hardened | MsFlags::MS_NOEXEC, NONE)
        .context("cannot mount the run's /proc")?;
    mount_terminals()?;

    let kept = &setup.kept;
    let sources = as_user(setup, || kept.iter().map(|path| open_real(path)).collect::<Result<Vec<_>>>())?;
    let present = setup.private.iter().filter(|directory| directory.is_dir());
    let private = present.map(|directory| mount_private(setup, directory)).collect::<Result<_>>()?;
    for (path, source) in kept.iter().zip(&sources) {
        let target = as_user(setup, || make_mount_point(path, source))?;
        // By descriptor, so that root never looks up a name that the user chose.
        let [from, to] = [source, &target].map(|fd| format!("/proc/self/fd/{}", fd.as_raw_fd()));
        mount(Some(from.as_str()), to.as_str(), NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
            .context(format_args!("cannot keep {} visible in the run", path.display()))?;
    }
    let covered = stand_ins::cover(as_user(setup, || stand_ins::open(&setup.rules.stand_ins))?)?;
    Ok((private, covered))
}

/// This process's mountinfo.
pub(crate) fn list() -> Result<Vec<u8>> {
    fs::read("/proc/self/mountinfo").context("cannot read the run's mounts")
}

/// Otherwise a grant of `/dev/pts` would reach the user's other terminals.
pub(crate) fn mount_terminals() -> Result<()> {
    let options = Some("newinstance,ptmxmode=0666,mode=0600,max=256");
    mount(Some("devpts"), "/dev/pts", Some("devpts"), MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, options)
        .context("cannot mount the run's /dev/pts")
}

/// Mounts an empty tmpfs of limited size on `directory`, and opens it.
pub(crate) fn mount_private(setup: &Setup, directory: &Path) -> Result<OwnedFd> {
    let mounting = format_args!("cannot mount the run's {}", directory.display());
    let options = capacity::tmpfs_options(setup.capacity.private_bytes(&setup.rules.limits));
    mount(Some("agsh"), directory, Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(options.as_str()))
        .context(mounting)?;
    nix::fcntl::open(directory, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).context(mounting)
}

/// Sends every lookup but that of this machine to the run's resolver. A name in the host's `/etc/hosts`
/// would otherwise resolve without its address being admitted.
fn give_names(resolver: Ipv4Addr) -> Result<()> {
    let hostname = fs::read_to_string("/proc/sys/kernel/hostname").context("cannot read the host's name")?;
    let hosts = format!("127.0.0.1 localhost {}\n::1 localhost ip6-localhost ip6-loopback\n", hostname.trim());
    // The timeout leaves the broker the time that the host's own resolver may take.
    let settings = format!("nameserver {resolver}\noptions timeout:15 attempts:2\n");
    // The files need a file system of their own. /proc, which is about to be covered anyway, lends it a place.
    mount(Some("agsh"), "/proc", Some("tmpfs"), MsFlags::MS_NOEXEC, Some("size=16k"))
        .context("cannot mount the run's names")?;
    for (source, target, text) in
        [(c"/proc/hosts", c"/etc/hosts", hosts), (c"/proc/resolv.conf", c"/etc/resolv.conf", settings)]
    {
        let [from, to] = [source, target].map(|name| Path::new(OsStr::from_bytes(name.to_bytes())));
        // A mount needs something to cover, and to the host an empty file means what none did.
        if to.symlink_metadata().is_err() {
            fs::File::options()
                .append(true)
                .create(true)
                .open(to)
                .context(format_args!("cannot create {}", to.display()))?;
        }
        fs::write(from, text).context(format_args!("cannot write the run's {}", to.display()))?;
        agsh_sys::mount::cover(source, target).context(format_args!("cannot mount the run's {}", to.display()))?;
    }
    umount2("/proc", MntFlags::MNT_DETACH).context("cannot put the run's names in place")
}

fn as_user<T>(setup: &Setup, work: impl FnOnce() -> Result<T>) -> Result<T> {
    setgroups(&setup.account.groups())
        .and_then(|()| setegid(setup.account.gid.into()))
        .and_then(|()| seteuid(setup.account.uid.into()))
        .context("cannot act as the run's user")?;
    let result = work();
    seteuid(Uid::from_raw(0)).and_then(|()| setegid(Gid::from_raw(0))).context("cannot return to root")?;
    result
}

/// Sealed paths have no links in them, so a link here was put there since.
pub(crate) fn open_real(path: &Path) -> Result<OwnedFd> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    openat2(AT_FDCWD, path, how).context(format_args!("cannot open {} as the run's user", path.display()))
}

fn make_mount_point(path: &Path, source: &OwnedFd) -> Result<OwnedFd> {
    let mode = fstat(source).context(format_args!("cannot look at {}", path.display()))?.st_mode;
    let created = if mode & SFlag::S_IFMT.bits() == SFlag::S_IFDIR.bits() {
        fs::create_dir_all(path)
    } else {
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path).map(drop))
    };
    created.context(format_args!("cannot make room for {} in the run", path.display()))?;
    open_real(path)
}
