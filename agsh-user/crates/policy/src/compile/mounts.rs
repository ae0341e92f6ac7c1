//! Parses `mountinfo`, and maps between a process's paths and paths within file systems.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt as _, OsStringExt as _};
use std::path::{Path, PathBuf};

use agsh_base::text;

use crate::error::Error;

/// The default of the kernel's `fs.mount-max`.
const MAX_MOUNTS: usize = 100_000;
/// File systems that are case-insensitive, or otherwise accept several spellings of one name.
const FOLDING: [&str; 9] = ["vfat", "msdos", "exfat", "ntfs", "ntfs3", "hfs", "hfsplus", "cifs", "smb3"];
/// File systems that look a name up before they make it. NFS leaves that to its server, after the hooks have run.
const LOCAL: [&str; 9] = ["ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs", "overlay", "f2fs", "zfs"];
/// The name of the tmpfs that holds a run's stand-ins, each under the path of the file that it covers.
pub const STAND_IN_SOURCE: &str = "agsh-stand-ins";
/// The nonexistent directory in which stand-ins are treated as mounted. A stand-in thus has rights of its own, and the
/// file that it covers keeps its rules. Those matter if the mount disappears, as it does when the file is replaced from
/// outside the run.
pub(crate) const STAND_INS: &str = "/agsh-stand-ins";
const MINOR_BITS: u32 = 20;

/// A visible mount. Its paths have the form `/a/b`, and a root directory is the empty path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own about the mount")]
pub(crate) struct Mount {
    pub device: u32,
    /// The mounted directory or file, as a path within its file system.
    pub root: Vec<u8>,
    /// The mount point.
    pub point: Vec<u8>,
    /// The paths within this file system that other mounts cover.
    pub covered: Vec<Vec<u8>>,
    pub is_tmpfs: bool,
    pub folds_names: bool,
    pub is_read_only: bool,
    is_stand_in: bool,
    is_local: bool,
}

impl Mount {
    fn shows(&self, path: &[u8]) -> bool {
        beneath(path, &self.root).is_some() && !self.covered.iter().any(|covered| beneath(path, covered).is_some())
    }
}

/// The visible mounts of one process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mounts {
    pub(crate) visible: Vec<Mount>,
}

struct MountinfoLine<'a> {
    id: &'a [u8],
    parent: &'a [u8],
    mount: Mount,
}

impl Mounts {
    /// Parses the text of `/proc/PID/mountinfo`.
    pub fn parse(mountinfo: &[u8]) -> Result<Self, Error> {
        let texts = mountinfo.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        let malformed =
            |line| Error::Invalid(format!("cannot read this line of mountinfo: {}", text::from_bytes(line)));
        let mut lines: Vec<MountinfoLine> = (texts.take(MAX_MOUNTS + 1))
            .map(|line| parse_line(line).ok_or_else(|| malformed(line)))
            .collect::<Result<_, _>>()?;
        if lines.len() > MAX_MOUNTS {
            return Err(Error::Invalid(format!("there are more than {MAX_MOUNTS} mounts")));
        }
        for (number, line) in lines.iter_mut().filter(|line| line.mount.is_stand_in).enumerate() {
            line.mount.point = format!("{STAND_INS}/{number}").into();
        }
        let index_of: HashMap<&[u8], usize> = lines.iter().enumerate().map(|(index, line)| (line.id, index)).collect();
        // The extra last slot holds the mounts whose parent is not listed.
        let mut children = vec![Vec::new(); lines.len() + 1];
        for (index, line) in lines.iter().enumerate() {
            let parent = index_of.get(line.parent).filter(|&&parent| parent != index);
            children[parent.copied().unwrap_or(lines.len())].push(index);
        }
        let mut visible = Vec::new();
        let mut pending = visible_siblings(&lines, &children[lines.len()]);
        while let Some(index) = pending.pop() {
            let over = visible_siblings(&lines, &children[index]);
            let mut mount = lines[index].mount.clone();
            let places = over.iter().filter_map(|&child| beneath(&lines[child].mount.point, &mount.point));
            mount.covered = places.map(|place| [&mount.root, place].concat()).collect();
            // Skip fully covered mounts, and those of namespace files, whose root is not a path but like
            // `net:[4026531840]`.
            if !mount.covered.contains(&mount.root) && mount.root.first().is_none_or(|&byte| byte == b'/') {
                visible.push(mount);
            }
            pending.extend(over);
        }
        Ok(Self { visible })
    }

    /// Returns a copy in which each device number is replaced by the index of that device's first mount.
    pub(crate) fn renumbered(&self) -> Self {
        let mut numbers = HashMap::new();
        let renumber = |(mount, index): (&Mount, u32)| Mount {
            device: *numbers.entry(mount.device).or_insert(index),
            ..mount.clone()
        };
        Self { visible: self.visible.iter().zip(0..).map(renumber).collect() }
    }

    /// Returns every absolute path at which the process sees `path` of the file system `device`.
    pub fn aliases(&self, device: u32, path: &[u8]) -> Vec<PathBuf> {
        let path = trim_root(path);
        let showing = self.visible.iter().filter(|mount| mount.device == device && mount.shows(path));
        let absolute = showing.map(|mount| {
            if mount.is_stand_in { path.into() } else { [&mount.point, &path[mount.root.len()..]].concat() }
        });
        let mut aliases: Vec<PathBuf> =
            absolute.map(|path| if path.is_empty() { "/".into() } else { OsString::from_vec(path).into() }).collect();
        aliases.sort();
        aliases
    }

    /// Returns the device and the path within that file system, for an absolute path without symlinks.
    pub fn locate(&self, path: &Path) -> Option<(u32, Vec<u8>)> {
        let (mount, rest) = self.mount_of(path)?;
        Some((mount.device, [&mount.root, rest].concat()))
    }

    pub fn is_read_only(&self, path: &Path) -> bool {
        self.mount_of(path).is_some_and(|(mount, _)| mount.is_read_only)
    }

    /// Whether a hook sees the making of a directory on `device` only if there is nothing of that name.
    pub fn is_local(&self, device: u32) -> bool {
        self.visible.iter().any(|mount| mount.device == device && mount.is_local)
    }

    /// Returns the mount points.
    pub fn points(&self) -> impl Iterator<Item = PathBuf> {
        self.visible.iter().map(|mount| Path::new("/").join(OsString::from_vec(mount.point.clone())))
    }

    /// Returns the mount that `path` is on, and the part of `path` after the mount point.
    fn mount_of<'a>(&self, path: &'a Path) -> Option<(&Mount, &'a [u8])> {
        let path = trim_root(path.as_os_str().as_bytes());
        let holding = self.visible.iter().filter_map(|mount| Some((mount, beneath(path, &mount.point)?)));
        holding.min_by_key(|(_, rest)| rest.len())
    }
}

/// Returns those children of one mount that no sibling hides.
fn visible_siblings(lines: &[MountinfoLine], siblings: &[usize]) -> Vec<usize> {
    let latest: HashMap<&[u8], usize> = siblings.iter().map(|&index| (&*lines[index].mount.point, index)).collect();
    let is_visible = |&index: &usize| {
        let point = &*lines[index].mount.point;
        let mut above = (0..point.len()).filter(|&end| point[end] == b'/');
        latest[point] == index && !above.any(|end| latest.contains_key(&point[..end]))
    };
    siblings.iter().copied().filter(is_visible).collect()
}

fn parse_line(line: &[u8]) -> Option<MountinfoLine<'_>> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let [id, parent, device, root, point, flags, rest @ ..] = fields.as_slice() else { return None };
    let [_, kind, source, options @ ..] = &rest[rest.iter().position(|field| field == b"-")?..] else { return None };
    let (major, minor) = str::from_utf8(device).ok()?.split_once(':')?;
    let major: u32 = major.parse().ok()?;
    let minor: u32 = minor.parse().ok()?;
    if minor >> MINOR_BITS != 0 {
        return None;
    }
    let from_windows = || options.iter().any(|options| text::from_bytes(options).contains("aname=drvfs"));
    let path = |field: &[u8]| unescape(trim_root(field.strip_suffix(b"//deleted").unwrap_or(field)));
    let mount = Mount {
        device: major.checked_mul(1 << MINOR_BITS)? | minor,
        root: path(root),
        point: path(point),
        covered: Vec::new(),
        is_read_only: flags.starts_with(b"ro"),
        is_tmpfs: kind == b"tmpfs",
        is_local: LOCAL.iter().any(|name| name.as_bytes() == *kind),
        is_stand_in: kind == b"tmpfs" && *source == STAND_IN_SOURCE.as_bytes(),
        folds_names: FOLDING.iter().any(|name| name.as_bytes() == *kind) || (kind == b"9p" && from_windows()),
    };
    Some(MountinfoLine { id, parent, mount })
}

fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        let byte;
        (byte, field) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return bytes,
        };
        bytes.push(byte);
    }
}

fn trim_root(path: &[u8]) -> &[u8] {
    if path == b"/" { b"" } else { path }
}

/// Returns the part of `path` after `dir`, if `path` is `dir` or lies beneath it.
fn beneath<'a>(path: &'a [u8], dir: &[u8]) -> Option<&'a [u8]> {
    path.strip_prefix(dir).filter(|rest| rest.first().is_none_or(|&byte| byte == b'/'))
}
