//! The work of the file verbs. Nothing here decides what is allowed: it tries, and the gate or the kernel answers.

pub(crate) mod copy;
pub(crate) mod diff;
pub(crate) mod edit;
pub(crate) mod escapes;
pub(crate) mod in_place;
pub(crate) mod lock;
pub(crate) mod names;
pub(crate) mod read;
pub(crate) mod replace;
pub(crate) mod search;
pub(crate) mod staged;
pub(crate) mod target;
pub(crate) mod walk;
pub(crate) mod write;

use std::fs::{self, File, FileType};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::time::Instant;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::details::{Kind, Listing};
use agsh_jobs::job::Failure;
use agsh_policy::links;
use nix::errno::Errno;

use crate::path_check::{PathCheck, Refused};

/// The largest file that is edited. The worker holds it several times over.
const MAX_FILE_BYTES: usize = 4 << 20;
/// Opening a FIFO or a terminal must neither wait nor adopt it.
const OPEN_FLAGS: i32 = libc::O_NONBLOCK | libc::O_NOCTTY;

/// For [`Failure::refused`].
pub(crate) fn refused_at(path: &Path, need: Rights) -> Option<(String, u8)> {
    Some((text::from_path(links::real_path(path).ok()?), need.0))
}

/// For [`Failure::missing`].
pub(crate) fn first_missing(path: &Path) -> Option<String> {
    let missing = path.ancestors().take_while(|above| above.symlink_metadata().is_err()).last()?;
    Some(text::from_path(missing.parent()?.canonicalize().ok()?.join(missing.file_name()?)))
}

fn failure(verb: &str, path: &Path, need: Rights) -> impl Fn(io::Error) -> Failure {
    move |error| {
        let errno = error.raw_os_error().map(Errno::from_raw);
        let cause =
            errno.map_or_else(|| error.to_string(), |errno| format!("{}.{}", errno.desc(), explain(errno, path)));
        Failure {
            message: format!("cannot {verb} {}: {cause}", text::from_path(path)),
            refused: match Refused::within(&error) {
                // A final slash tells the broker that a listing would do.
                Some(refused) if refused.path.is_dir() => {
                    Some((text::from_path(refused.path.join("")), refused.need.0))
                }
                Some(refused) => Some((text::from_path(&refused.path), refused.need.0)),
                None if error.kind() == ErrorKind::PermissionDenied => refused_at(path, need),
                None => None,
            },
            missing: errno.filter(|&errno| errno == Errno::ENOENT).and_then(|_| first_missing(path)),
        }
    }
}

/// What an error of the system means here, and what to do about it.
fn explain(errno: Errno, path: &Path) -> String {
    let found = |wanted: fn(&Path) -> bool| path.ancestors().find(|above| wanted(above)).map(text::from_path);
    match errno {
        Errno::ENOENT => match found(|above| above.is_symlink() && !above.exists()) {
            Some(link) => return format!(" {link} is a link to something that does not exist."),
            None => return first_missing(path).map(|name| format!(" There is nothing at {name}.")).unwrap_or_default(),
        },
        Errno::ENOTDIR => return found(Path::exists).map(|file| format!(" {file} is a file.")).unwrap_or_default(),
        Errno::EISDIR => " Name a file in it.",
        Errno::EACCES | Errno::EPERM => {
            " The manifest allows it, but the owner or mode of the file or its directory does not."
        }
        Errno::EEXIST => " Something else has that name; file_info says what.",
        Errno::ENOTEMPTY => " Only remove_path with `recursive` removes a directory with all that is in it.",
        Errno::ELOOP => " The path has links that lead in a circle.",
        Errno::ENAMETOOLONG => " A name can have 255 bytes, and a path 4,095.",
        Errno::ENOSPC | Errno::EDQUOT => " Remove something from that file system first.",
        Errno::EROFS => " Nothing on that mount can be changed; work on a copy elsewhere.",
        Errno::ETXTBSY => " It is a program that is running; end that first.",
        Errno::EBUSY => " It is a mount point, or the system is using it.",
        Errno::ENXIO => " It is a device, FIFO or socket, not a regular file.",
        Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM => " The run is short of resources; end some of its processes.",
        _ => "",
    }
    .into()
}

/// Opens a regular file, and returns its size too. Anything else is left unopened, since opening a device can
/// have an effect, and opening a FIFO releases whoever waits at its other end.
fn open_regular(path: &Path, options: &mut fs::OpenOptions, flags: i32) -> io::Result<(File, u64)> {
    let size = |metadata: fs::Metadata| match metadata {
        _ if metadata.is_file() => Ok(metadata.len()),
        _ if metadata.is_dir() => Err(io::Error::other("it is a directory; list_dir lists it")),
        _ => Err(io::Error::other("it is a device, FIFO or socket, not a regular file")),
    };
    path.metadata().ok().map(size).transpose()?;
    let deadline = Instant::now() + lock::MAX_LOCK_WAIT;
    let file = loop {
        match options.custom_flags(OPEN_FLAGS | flags).open(path) {
            // A writer has a lease on it.
            Err(error) if error.kind() == ErrorKind::WouldBlock && Instant::now() < deadline => {
                std::thread::sleep(lock::PAUSE);
            }
            opened => break opened?,
        }
    };
    let size = size(file.metadata()?)?;
    Ok((file, size))
}

fn open_to_read(gate: &PathCheck, path: &Path) -> io::Result<(File, u64)> {
    open_regular(&gate.existing(path, Rights::READ)?.path, File::options().read(true), 0)
}

/// `path` with every link followed, also one at its end that leads to nothing yet.
fn real_path(path: &Path) -> io::Result<PathBuf> {
    links::real_path(path).map_err(|_| Errno::ELOOP.into())
}

fn kind_of(kind: FileType) -> Kind {
    match kind {
        _ if kind.is_file() => Kind::File,
        _ if kind.is_dir() => Kind::Directory,
        _ if kind.is_symlink() => Kind::Symlink,
        _ => Kind::Other,
    }
}

/// Up to `most` of a directory's entries, sorted by name, and whether it has more.
fn entries(gate: &PathCheck, path: &Path, most: usize) -> io::Result<(Vec<(std::ffi::OsString, Kind)>, bool)> {
    let describe = |entry: fs::DirEntry| (entry.file_name(), entry.file_type().map_or(Kind::Other, kind_of));
    let listed = fs::read_dir(&gate.existing(path, Rights::READ)?.path)?;
    let mut entries = listed.take(most + 1).map(|entry| entry.map(describe)).collect::<io::Result<Vec<_>>>()?;
    let truncated = entries.len() > most;
    entries.truncate(most);
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    Ok((entries, truncated))
}

pub(crate) fn list(gate: &PathCheck, path: &Path, max_entries: usize) -> Result<Listing, Failure> {
    let (entries, truncated) = entries(gate, path, max_entries).map_err(failure("list", path, Rights::READ))?;
    Ok(Listing { entries: entries.into_iter().map(|(name, kind)| (text::from_path(name), kind)).collect(), truncated })
}

pub(crate) fn open_directory(gate: &PathCheck, path: &Path) -> Result<String, Failure> {
    let open = || {
        let directory = gate.existing(path, Rights::READ)?;
        fs::read_dir(&directory.path)?;
        directory.path.canonicalize().map(text::from_path)
    };
    open().map_err(failure("enter", path, Rights::READ))
}
