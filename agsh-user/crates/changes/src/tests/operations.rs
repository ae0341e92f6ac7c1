//! Random file operations, and snapshots that are taken without this crate's code.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, Write as _};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::{FileExt as _, PermissionsExt as _, symlink};
use std::path::{Path, PathBuf};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

/// There are few names, so that operations often meet.
const NAMES: &[&[u8]] = &[b"a", b"b", b"c d", b"\xff\n\\"];
const PIECES: &[&[u8]] =
    &[b"one\n", b"two\n", b"three\r\n", b"\n", b"no end", b"\0\xfe", b"--- a\n", b"1\n2\n3\n4\n5\n6\n7\n8\n"];
/// Each leaves the owner able to take a snapshot.
const MODES: &[u32] = &[0o700, 0o755, 0o1777, 0o2750];

#[derive(Clone, Debug)]
pub(super) enum Operation {
    Write(PathBuf, Vec<u8>),
    Append(PathBuf, Vec<u8>),
    /// Changes the first byte, and keeps the size and the time of modification.
    Disguise(PathBuf),
    Remove(PathBuf),
    MakeDirectory(PathBuf),
    MakePipe(PathBuf),
    Rename(PathBuf, PathBuf),
    SetMode(PathBuf, u32),
    /// Replaces whatever is at the path by a symbolic link out of the workspace.
    PlantLink(PathBuf),
    HardLink(PathBuf, PathBuf),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Node {
    File(u32, Vec<u8>),
    Directory(u32),
    Pipe(u32),
    Link(PathBuf),
}

pub(super) type Snapshot = BTreeMap<PathBuf, Node>;

fn path() -> impl Strategy<Value = PathBuf> {
    let depth = select(&[1_usize, 1, 1, 2, 2, 3][..]);
    depth
        .prop_flat_map(|depth| vec(select(NAMES), depth))
        .prop_map(|names| names.into_iter().map(OsStr::from_bytes).collect())
}

fn content() -> impl Strategy<Value = Vec<u8>> {
    // The store copies a large file in another way.
    prop_oneof![20 => vec(select(PIECES), 0..6).prop_map(|pieces| pieces.concat()), 1 => Just(b"large\n".repeat(3000))]
}

impl Arbitrary for Operation {
    type Parameters = ();
    type Strategy = BoxedStrategy<Self>;

    fn arbitrary_with((): ()) -> Self::Strategy {
        prop_oneof![
            6 => (path(), content()).prop_map(|(path, bytes)| Self::Write(path, bytes)),
            3 => (path(), content()).prop_map(|(path, bytes)| Self::Append(path, bytes)),
            2 => path().prop_map(Self::Disguise),
            3 => path().prop_map(Self::Remove),
            2 => path().prop_map(Self::MakeDirectory),
            1 => path().prop_map(Self::MakePipe),
            5 => (path(), path()).prop_map(|(from, to)| Self::Rename(from, to)),
            2 => (path(), select(MODES)).prop_map(|(path, mode)| Self::SetMode(path, mode)),
            1 => path().prop_map(Self::PlantLink),
            2 => (path(), path()).prop_map(|(from, to)| Self::HardLink(from, to)),
        ]
        .boxed()
    }
}

/// The operations of one call. Hard links are made last, since a write through a link that is made and removed within
/// one call is found only at the run's end.
pub(super) fn call() -> impl Strategy<Value = Vec<Operation>> {
    vec(any::<Operation>(), 0..6).prop_map(|mut operations| {
        operations.sort_by_key(|operation| matches!(operation, Operation::HardLink(..)));
        operations
    })
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|_| fs::remove_dir_all(path))
}

impl Operation {
    /// Does nothing if the operation does not fit the tree as it is.
    pub(super) fn apply(&self, workspace: &Path, outside: &Path) {
        let place = |path: &Path| {
            let path = workspace.join(path);
            if path.ancestors().skip(1).any(Path::is_symlink) {
                return Err(io::Error::other("beneath a link"));
            }
            fs::create_dir_all(path.parent().unwrap()).map(|()| path)
        };
        let open = |path: &Path, options: &mut fs::OpenOptions| {
            let path = place(path)?;
            if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
                return Err(io::Error::other("not a file"));
            }
            options.open(path)
        };
        let apply = || match self {
            Self::Write(path, bytes) => {
                open(path, File::options().write(true).create(true).truncate(true))?.write_all(bytes)
            }
            Self::Append(path, bytes) => open(path, File::options().append(true).create(true))?.write_all(bytes),
            Self::Disguise(path) => {
                let file = open(path, File::options().read(true).write(true))?;
                let modified = file.metadata()?.modified()?;
                let mut byte = [0];
                file.read_exact_at(&mut byte, 0)?;
                file.write_all_at(&[byte[0] ^ 1], 0)?;
                file.set_times(FileTimes::new().set_modified(modified))
            }
            Self::Remove(path) => remove(&place(path)?),
            Self::MakeDirectory(path) => fs::create_dir(place(path)?),
            Self::MakePipe(path) => Ok(nix::unistd::mkfifo(&place(path)?, nix::sys::stat::Mode::S_IRWXU)?),
            Self::Rename(from, to) => fs::rename(place(from)?, place(to)?),
            Self::SetMode(path, _) if workspace.join(path).is_symlink() => Ok(()),
            Self::SetMode(path, mode) => fs::set_permissions(place(path)?, Permissions::from_mode(*mode)),
            Self::PlantLink(path) => {
                let _ = remove(&place(path)?);
                symlink(outside, place(path)?)
            }
            Self::HardLink(from, to) => fs::hard_link(place(from)?, place(to)?),
        };
        let _ = apply();
    }
}

pub(super) fn snapshot(top: &Path) -> Snapshot {
    let mut tree = Snapshot::new();
    let mut pending = vec![top.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            let status = path.symlink_metadata().unwrap();
            let mode = status.permissions().mode() & 0o7777;
            let node = if status.is_dir() {
                pending.push(path.clone());
                Node::Directory(mode)
            } else if status.is_file() {
                Node::File(mode, fs::read(&path).unwrap())
            } else if status.is_symlink() {
                Node::Link(fs::read_link(&path).unwrap())
            } else {
                Node::Pipe(mode)
            };
            tree.insert(path.strip_prefix(top).unwrap().into(), node);
        }
    }
    tree
}
