//! Holds the verbs to the whole manifest where the kernel cannot. In the bpf tier it lets everything by.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd as _;
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_policy::{Evaluator, links};

#[derive(Default)]
pub(crate) struct PathCheck {
    /// The manifest, and the run's temporary directory.
    rules: Option<(Evaluator, PathBuf)>,
}

/// What the manifest refuses. It travels inside an [`io::Error`].
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Refused {
    pub path: PathBuf,
    pub need: Rights,
    message: String,
}

impl Refused {
    pub(crate) fn from_io_error(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

/// A name for the very file that was judged, whatever has become of the name that it was asked for by.
pub(crate) struct PinnedPath {
    pub path: PathBuf,
    /// Flags that `path` must be opened with.
    pub flags: i32,
    _handle: Option<File>,
}

impl PinnedPath {
    fn unchecked(path: &Path) -> Self {
        Self { path: path.into(), flags: 0, _handle: None }
    }

    /// `O_PATH` neither needs a right nor has an effect, even on a device.
    fn open(path: &Path, flags: i32) -> io::Result<Self> {
        let handle = File::options().read(true).custom_flags(libc::O_PATH | flags).open(path)?;
        Ok(Self { path: format!("/proc/self/fd/{}", handle.as_raw_fd()).into(), flags: 0, _handle: Some(handle) })
    }
}

impl PathCheck {
    pub(crate) fn new(evaluator: Evaluator, temporary: PathBuf) -> Self {
        Self { rules: Some((evaluator, temporary)) }
    }

    pub(crate) fn is_disabled(&self) -> bool {
        self.rules.is_none()
    }

    fn evaluate(&self, real: &Path, need: Rights) -> io::Result<()> {
        let Some((evaluator, temporary)) = &self.rules else { return Ok(()) };
        // The kernel marks a name that was removed after it was opened.
        let unmarked = real.as_os_str().as_bytes().strip_suffix(b" (deleted)").map(std::ffi::OsStr::from_bytes);
        for path in unmarked.map(Path::new).into_iter().chain([real]) {
            let decision = evaluator.decide_unmounted(path, temporary, need);
            if !decision.allowed {
                let refused = Refused { path: path.into(), need, message: decision.message };
                return Err(io::Error::new(ErrorKind::PermissionDenied, refused));
            }
        }
        Ok(())
    }

    /// Admits a file or directory that exists.
    pub(crate) fn check_existing(&self, path: &Path, need: Rights) -> io::Result<PinnedPath> {
        if self.is_disabled() {
            return Ok(PinnedPath::unchecked(path));
        }
        let pinned = PinnedPath::open(path, 0)?;
        self.evaluate(&fs::read_link(&pinned.path)?, need)?;
        Ok(pinned)
    }

    /// Admits a name in its directory, whatever is or is not there. A link of that name is not followed.
    pub(crate) fn check_entry(&self, path: &Path, need: Rights) -> io::Result<PinnedPath> {
        let Some((parent, name)) = path.parent().zip(path.file_name()).filter(|_| !self.is_disabled()) else {
            return self.check_existing(path, need);
        };
        let mut pinned = PinnedPath::open(parent, libc::O_DIRECTORY)?;
        self.evaluate(&fs::read_link(&pinned.path)?.join(name), need)?;
        pinned.path.push(name);
        pinned.flags = libc::O_NOFOLLOW;
        Ok(pinned)
    }

    /// Whether a file would be just as readable and changeable at the real path `to` as it is at `from`.
    pub(crate) fn keeps_rights(&self, from: &Path, to: &Path) -> bool {
        let rights = |path| [Rights::READ, Rights::WRITE, Rights::REMOVE].map(|need| self.evaluate(path, need).is_ok());
        rights(from) == rights(to)
    }

    /// Admits a file to be written, and makes the directories above it once all of them are admitted too.
    pub(crate) fn check_writable_path(&self, path: &Path) -> io::Result<PinnedPath> {
        match self.check_existing(path, Rights::WRITE) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => return found,
        }
        // The name may be a link to a file that does not exist yet.
        let target = links::real_path(path).map_err(io::Error::other)?;
        let base = target.ancestors().skip(1).find(|above| above.exists()).ok_or(ErrorKind::NotFound)?;
        let mut directories: Vec<_> = target.iter().skip(base.iter().count()).collect();
        let name = directories.pop().ok_or(ErrorKind::NotFound)?;

        let mut parent = PinnedPath::open(base, libc::O_DIRECTORY)?;
        let mut real = fs::read_link(&parent.path)?;
        for directory in &directories {
            real.push(directory);
            self.evaluate(&real, Rights::WRITE_DIR)?;
        }
        self.evaluate(&real.join(name), Rights::WRITE)?;
        for directory in directories {
            let path = parent.path.join(directory);
            fs::create_dir(&path).or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })?;
            parent = PinnedPath::open(&path, libc::O_DIRECTORY | libc::O_NOFOLLOW)?;
        }
        parent.path.push(name);
        parent.flags = libc::O_NOFOLLOW;
        Ok(parent)
    }
}
