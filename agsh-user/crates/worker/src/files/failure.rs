//! Turns an I/O error into the [`Failure`] that a file verb reports, with advice on what to do next.

use std::io::{self, ErrorKind};
use std::path::Path;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::job::Failure;
use agsh_policy::links;
use nix::errno::Errno;

use crate::path_check::Refused;

/// Builds the value of [`Failure::refused`]: the real path of `path`, and the rights that were needed.
pub(crate) fn refused_at(path: &Path, need: Rights) -> Option<(String, u8)> {
    Some((text::from_path(links::real_path(path).ok()?), need.0))
}

/// Builds the value of [`Failure::missing`]: the real path up to the first component of `path` that does not exist.
pub(crate) fn first_missing(path: &Path) -> Option<String> {
    let missing = path.ancestors().take_while(|above| above.symlink_metadata().is_err()).last()?;
    Some(text::from_path(missing.parent()?.canonicalize().ok()?.join(missing.file_name()?)))
}

/// Returns a function that turns an error into the failure "cannot VERB PATH: CAUSE".
pub(crate) fn failure(verb: &str, path: &Path, need: Rights) -> impl Fn(io::Error) -> Failure {
    move |error| {
        let errno = error.raw_os_error().map(Errno::from_raw);
        let cause =
            errno.map_or_else(|| error.to_string(), |errno| format!("{}.{}", errno.desc(), hint_for(errno, path)));
        Failure {
            message: format!("cannot {verb} {}: {cause}", text::from_path(path)),
            refused: match Refused::from_io_error(&error) {
                // A trailing slash tells the broker that the right to list the directory would be enough.
                Some(refused) if refused.path.is_dir() => {
                    Some((text::from_path(refused.path.join("")), refused.need.0))
                }
                Some(refused) => Some((text::from_path(&refused.path), refused.need.0)),
                None if error.kind() == ErrorKind::PermissionDenied => refused_at(path, need),
                None => None,
            },
            missing: if errno == Some(Errno::ENOENT) { first_missing(path) } else { None },
        }
    }
}

/// Returns a sentence that explains `errno` for `path` or suggests a remedy. It starts with a space, or is empty.
fn hint_for(errno: Errno, path: &Path) -> String {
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
