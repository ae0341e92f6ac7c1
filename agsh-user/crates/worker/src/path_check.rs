//! Checks the verbs' file accesses against the whole manifest in the Landlock tier, whose kernel rules are coarser than
//! the manifest. In the bpf tier the kernel enforces everything, so the check is disabled.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd as _;
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::job::Failure;
use agsh_policy::{Causes, Evaluator, Subject, links};

#[derive(Default)]
pub(crate) struct PathCheck {
    /// The manifest's evaluator and the run's temporary directory. `None` disables the check.
    rules: Option<(Evaluator, PathBuf)>,
    switches: Mutex<Switches>,
}

#[derive(Default)]
struct Switches {
    causes: Causes,
    /// The evaluator under those causes, once there is one.
    narrowed: Option<Arc<Evaluator>>,
    /// The index of each switch that a read has thrown here, with the path.
    thrown: Vec<(usize, String)>,
}

/// An access that the manifest denies. It is carried as the payload of an [`io::Error`].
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

/// A path to the file that was checked. It goes through `/proc/self/fd`, so that replacing the original name after the
/// check (TOCTOU) cannot redirect the access. If the check is disabled, it is the original path.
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

    /// Pins `path` with `O_PATH`, which needs no access right and has no side effect, even on a device.
    fn open(path: &Path, flags: i32) -> io::Result<Self> {
        let handle = File::options().read(true).custom_flags(libc::O_PATH | flags).open(path)?;
        Ok(Self { path: format!("/proc/self/fd/{}", handle.as_raw_fd()).into(), flags: 0, _handle: Some(handle) })
    }
}

impl PathCheck {
    pub(crate) fn new(evaluator: Evaluator, temporary: PathBuf) -> Self {
        Self { rules: Some((evaluator, temporary)), switches: Mutex::default() }
    }

    /// Answers [`agsh_jobs::job::Job::SyncSwitches`].
    pub(crate) fn sync_switches(&self, causes: Causes) -> Result<Vec<(usize, String)>, Failure> {
        let mut switches = lock(&self.switches);
        if let Some((evaluator, _)) = &self.rules
            && switches.causes != causes
        {
            let narrowed = evaluator.narrowed(0, &causes).map_err(|error| Failure::new(error.to_string()))?;
            switches.narrowed = Some(narrowed.into());
            switches.causes = causes;
        }
        Ok(switches.thrown.clone())
    }

    /// Notes the switches that reading the file at the real path `path` throws.
    fn note_read(&self, path: &Path) {
        let Some((evaluator, _)) = &self.rules else { return };
        for (index, switch) in evaluator.sealed().switches.iter().enumerate() {
            if switch.is_thrown_by_reading(&Subject::path(path)) && !path.is_dir() {
                let thrown = &mut lock(&self.switches).thrown;
                if thrown.iter().all(|(known, _)| *known != index) {
                    thrown.push((index, text::from_os(path)));
                }
            }
        }
    }

    /// Whether the same switches are thrown by reading each of two real paths.
    fn throws_alike(&self, from: &Path, to: &Path) -> bool {
        let mut switches = self.rules.iter().flat_map(|(evaluator, _)| &evaluator.sealed().switches);
        switches.all(|it| it.is_thrown_by_reading(&Subject::path(from)) == it.is_thrown_by_reading(&Subject::path(to)))
    }

    pub(crate) fn is_disabled(&self) -> bool {
        self.rules.is_none()
    }

    fn evaluate(&self, real: &Path, need: Rights) -> io::Result<()> {
        let Some((evaluator, temporary)) = &self.rules else { return Ok(()) };
        let narrowed = lock(&self.switches).narrowed.clone();
        let evaluator = narrowed.as_deref().unwrap_or(evaluator);
        // The kernel appends " (deleted)" to the path of an fd whose file was unlinked. A real name can end that way
        // too, so both readings must be allowed.
        let unmarked = real.as_os_str().as_bytes().strip_suffix(b" (deleted)").map(std::ffi::OsStr::from_bytes);
        for path in unmarked.map(Path::new).into_iter().chain([real]) {
            if evaluator.rights_unmounted(path, temporary).contains(need) {
                continue;
            }
            let decision = evaluator.decide_unmounted(path, temporary, need);
            if !decision.allowed {
                let refused = Refused { path: path.into(), need, message: decision.message };
                return Err(io::Error::new(ErrorKind::PermissionDenied, refused));
            }
        }
        Ok(())
    }

    /// Checks that the run has `need` on an existing file or directory. Symlinks are followed.
    pub(crate) fn check_existing(&self, path: &Path, need: Rights) -> io::Result<PinnedPath> {
        if self.is_disabled() {
            return Ok(PinnedPath::unchecked(path));
        }
        let pinned = PinnedPath::open(path, 0)?;
        let real = fs::read_link(&pinned.path)?;
        self.evaluate(&real, need)?;
        if need.contains(Rights::READ) {
            self.note_read(&real);
        }
        Ok(pinned)
    }

    /// Checks that the run has `need` on a directory entry, which need not exist. A final symlink is not followed.
    pub(crate) fn check_entry(&self, path: &Path, need: Rights) -> io::Result<PinnedPath> {
        if self.is_disabled() {
            return Ok(PinnedPath::unchecked(path));
        }
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return self.check_existing(path, need);
        };
        let mut pinned = PinnedPath::open(parent, libc::O_DIRECTORY)?;
        let real = fs::read_link(&pinned.path)?.join(name);
        self.evaluate(&real, need)?;
        if need.contains(Rights::READ) {
            self.note_read(&real);
        }
        pinned.path.push(name);
        pinned.flags = libc::O_NOFOLLOW;
        Ok(pinned)
    }

    /// Whether the real paths `from` and `to` have the same rights to read, write and remove.
    pub(crate) fn keeps_rights(&self, from: &Path, to: &Path) -> bool {
        let rights = |path| [Rights::READ, Rights::WRITE, Rights::REMOVE].map(|need| self.evaluate(path, need).is_ok());
        rights(from) == rights(to) && self.throws_alike(from, to)
    }

    /// Checks that the run may write `path`. Missing parent directories are created, but only after all of them and the
    /// file have passed the check.
    pub(crate) fn check_writable_path(&self, path: &Path) -> io::Result<PinnedPath> {
        match self.check_existing(path, Rights::WRITE) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => return found,
        }
        // `path` may be a symlink to a file that does not exist yet.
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
            if let Err(error) = fs::create_dir(&path)
                && !path.is_dir()
            {
                return Err(error);
            }
            parent = PinnedPath::open(&path, libc::O_DIRECTORY | libc::O_NOFOLLOW)?;
        }
        parent.path.push(name);
        parent.flags = libc::O_NOFOLLOW;
        Ok(parent)
    }
}
