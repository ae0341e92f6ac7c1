//! Turns path grants into Landlock rules. Each Landlock rule applies to one existing file, or to one directory tree.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::path::{Path, PathBuf};

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::rights::Rights;
use agsh_policy::{Access, Evaluator, Kind, PathRule};
use landlock::{
    ABI, Access as _, AccessFs, BitFlags, PathBeneath, RulesetCreated, RulesetCreatedAttr as _, make_bitflags,
};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};

/// The most directory entries that are read to expand one manifest's wildcards and carve-outs. That is about a second's
/// work.
pub(crate) const MAX_ENTRIES: usize = 100_000;
/// The dynamic loaders. The kernel executes a program's loader too, so each gets the execute right if the manifest lets
/// it be mapped.
const LOADERS: [&str; 5] = [
    "/lib64/ld-linux-x86-64.so.2",
    "/lib/ld-linux.so.2",
    "/lib/ld-linux-aarch64.so.1",
    "/lib/ld-musl-x86_64.so.1",
    "/lib/ld-musl-aarch64.so.1",
];
const CGROUPS: &str = "/sys/fs/cgroup";
pub const SHARED_MEMORY: &str = "/dev/shm";

/// What was granted through Landlock, and where that differs from the manifest.
#[derive(Default)]
pub struct Granted {
    /// The directories that are granted with everything beneath them.
    pub trees: Vec<Tree>,
    /// The writable directories and regular files. Other file types are left out, since a read-only mount does not
    /// block writes to them.
    pub writable: BTreeSet<PathBuf>,
    /// Rules for part of `/proc` that were widened to all of it.
    pub widened: Vec<PathRule>,
    /// Rules for a directory that contains an exception. Its other entries were granted one by one.
    pub split: Vec<PathRule>,
    /// `fs.list` rules, which Landlock also applies to subdirectories.
    pub listed: Vec<PathRule>,
    /// Rules that also match files which do not exist yet. Landlock cannot grant those.
    pub existing_only: Vec<PathRule>,
}

pub struct Tree {
    pub path: PathBuf,
    pub rights: Rights,
    /// Whether the directory substitutes for a private directory, such as `/tmp`.
    pub is_scratch: bool,
}

struct Builder<'a> {
    ruleset: &'a mut RulesetCreated,
    abi: ABI,
    evaluator: &'a Evaluator,
    temporary: &'a Path,
    rules: &'a [PathRule],
    has_own_shared_memory: bool,
    own_cgroups: String,
    entries_left: usize,
    granted: Granted,
}

/// Adds the manifest's path grants to `ruleset`. `rules` are its path rules, and `temporary` is the directory that
/// substitutes for `/tmp`.
pub fn grant(
    ruleset: &mut RulesetCreated,
    abi: ABI,
    evaluator: &Evaluator,
    rules: &[PathRule],
    temporary: &Path,
    has_own_shared_memory: bool,
) -> Result<Granted> {
    let own_cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut builder = Builder {
        ruleset,
        abi,
        evaluator,
        temporary,
        rules,
        has_own_shared_memory,
        own_cgroups,
        entries_left: MAX_ENTRIES,
        granted: Granted::default(),
    };
    for rule in rules.iter().filter(|rule| rule.kind.grants() && !rule.is_carve_out) {
        builder.apply(rule)?;
    }
    for path in LOADERS.iter().filter_map(|loader| fs::canonicalize(loader).ok()) {
        if evaluator.decide(&Access::Path { path: path.clone(), need: Rights::MAP }).allowed {
            builder.add(&path, AccessFs::Execute | AccessFs::ReadFile)?;
        }
    }
    Ok(builder.granted)
}

/// Returns the rights that a rule of this kind grants, among those that Landlock distinguishes.
pub(crate) fn rights_of(kind: Kind) -> Rights {
    match kind {
        Kind::Write | Kind::Private => Rights::READ | Rights::WRITE,
        Kind::Exec => Rights::READ | Rights::EXEC,
        Kind::Unix => Rights::UNIX,
        _ => Rights::READ,
    }
}

/// Returns the subset of `rights` for which `allows` is true. For a directory, `WRITE` is tested as `WRITE_DIR`.
fn filter_rights(rights: Rights, is_dir: bool, allows: impl Fn(Rights) -> bool) -> Rights {
    let mut allowed = Rights::NONE;
    for right in [Rights::READ, Rights::WRITE, Rights::EXEC, Rights::UNIX] {
        let need = if right == Rights::WRITE && is_dir { Rights::WRITE_DIR } else { right };
        if rights.contains(right) && allows(need) {
            allowed = allowed.with(right);
        }
    }
    allowed
}

fn access_for(rights: Rights) -> BitFlags<AccessFs> {
    let change = make_bitflags!(AccessFs::{
        WriteFile | Truncate | RemoveDir | RemoveFile | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym | Refer
    });
    let all = [
        (Rights::READ, make_bitflags!(AccessFs::{ReadFile | ReadDir | IoctlDev})),
        (Rights::WRITE, change),
        (Rights::EXEC, AccessFs::Execute.into()),
        (Rights::UNIX, AccessFs::ResolveUnix.into()),
    ];
    all.into_iter().filter(|(right, _)| rights.contains(*right)).fold(BitFlags::EMPTY, |sum, (_, access)| sum | access)
}

impl Builder<'_> {
    fn apply(&mut self, rule: &PathRule) -> Result<()> {
        let prefix = rule.prefix.as_path();
        let rights = rights_of(rule.kind);
        if rule.kind == Kind::Unix && self.abi < ABI::V9 || rule.is_abstract() {
            return Ok(());
        }
        if rule.kind == Kind::Listing {
            self.granted.listed.push(rule.clone());
            let access = access_for(self.allowed_rights(prefix, rights, true)) & AccessFs::ReadDir;
            self.add(prefix, access)?;
            return Ok(());
        }
        let sealed = self.evaluator.sealed();
        for private in sealed.private.iter().filter(|private| rule.covers(private)) {
            self.grant_substitute(private, rights)?;
        }
        if rule.is_literal && sealed.private.contains(&rule.prefix) {
            return Ok(());
        }
        if rule.kind == Kind::Unix && rule.is_from_host {
            // The agent door's socket is recreated when the services restart, so its directory is granted. The
            // directory holds nothing else.
            self.add(prefix.parent().unwrap_or(prefix), access_for(rights))?;
            return Ok(());
        }
        let exclusions: Vec<_> = self.rules.iter().filter(|other| is_excluded_from(other, rule, self.rules)).collect();
        let carved = exclusions.iter().any(|exclusion| exclusion.is_carve_out && exclusion.reaches_beneath(prefix));
        // `/proc/PID` does not exist until the process does, so such a rule is widened to all of `/proc`.
        if prefix.starts_with("/proc/self") || prefix == Path::new("/proc") && (carved || !rule.is_literal) {
            self.granted.widened.push(rule.clone());
            return self.add_allowed(Path::new("/proc"), rights);
        }
        if !rule.is_literal || !prefix.exists() {
            self.granted.existing_only.push(rule.clone());
        }
        // A private directory is not granted, so the walk from above would not reach the paths that are kept inside it.
        // Start from those too.
        let kept = sealed.kept.iter().filter(|kept| kept.starts_with(prefix) && *kept != prefix);
        let start = |path: &PathBuf| (path.clone(), path.symlink_metadata().is_ok_and(|found| found.is_dir()));
        let mut pending: Vec<_> = kept.chain([&rule.prefix]).map(start).collect();
        while let Some((path, is_dir)) = pending.pop() {
            let covered = rule.covers(&path);
            if exclusions.iter().any(|exclusion| exclusion.is_carve_out && exclusion.covers(&path)) {
                continue;
            }
            let has_exclusion = is_dir && exclusions.iter().any(|exclusion| exclusion.reaches_beneath(&path));
            if covered && !has_exclusion {
                self.add_allowed(&path, rights)?;
            } else if covered && self.allowed_rights(&path, rights, true) != Rights::NONE {
                self.granted.split.push(rule.clone());
                if rights.contains(Rights::WRITE) {
                    self.granted.writable.insert(path.clone());
                }
                self.add(&path, access_for(rights) & AccessFs::ReadDir)?;
                self.list(rule, &path, &mut pending)?;
            } else if is_dir && rule.reaches_beneath(&path) && !self.is_another_cgroup(&path) {
                self.list(rule, &path, &mut pending)?;
            }
        }
        Ok(())
    }

    /// Whether `path` is a cgroup that this process is not in. Those are skipped, since a host can have thousands and a
    /// program reads only its own.
    fn is_another_cgroup(&self, path: &Path) -> bool {
        let is_own = |name| self.own_cgroups.split(['/', ':', '\n']).any(|own| name == own);
        path.strip_prefix(CGROUPS).is_ok_and(|rest| !rest.iter().all(is_own))
    }

    fn list(&mut self, rule: &PathRule, directory: &Path, pending: &mut Vec<(PathBuf, bool)>) -> Result<()> {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            self.entries_left = self.entries_left.checked_sub(1).ok_or_else(|| {
                Error::new(format!(
                    "{}: {} makes the landlock tier look at over {MAX_ENTRIES} files; name directories instead",
                    rule.origin, rule.display
                ))
            })?;
            pending.push((entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir())));
        }
        Ok(())
    }

    /// Grants the substitute for a private directory. `/var/tmp` has none.
    fn grant_substitute(&mut self, private: &Path, rights: Rights) -> Result<()> {
        let (path, withheld) = match private.to_str() {
            Some("/tmp") => (self.temporary, BitFlags::EMPTY),
            Some(SHARED_MEMORY) if self.has_own_shared_memory => (private, BitFlags::EMPTY),
            // The C library creates named semaphores only in the host's /dev/shm, but never needs to list it.
            Some(SHARED_MEMORY) => (private, AccessFs::ReadDir.into()),
            _ => return Ok(()),
        };
        let rights = filter_rights(rights, true, |need| {
            self.evaluator.decide(&Access::Path { path: path.into(), need }).allowed
        });
        if self.add(path, access_for(rights) & !withheld)? {
            self.granted.trees.push(Tree { path: path.into(), rights, is_scratch: true });
        }
        Ok(())
    }

    /// Returns the subset of `rights` that no deny removes at `path` itself.
    fn allowed_rights(&self, path: &Path, rights: Rights, is_dir: bool) -> Rights {
        // A rule for part of `/proc` does not grant `/proc` itself, so only a deny counts there.
        if path.as_os_str() == "/proc" {
            return filter_rights(rights, is_dir, |need| {
                !self.evaluator.decide_unmounted(path, self.temporary, need).by_deny
            });
        }
        let held = self.evaluator.rights_unmounted(path, self.temporary);
        filter_rights(rights, is_dir, |need| held.contains(need))
    }

    fn add_allowed(&mut self, path: &Path, wanted: Rights) -> Result<()> {
        let Some((file, found)) = open(path)? else { return Ok(()) };
        let rights = self.allowed_rights(path, wanted, found.is_dir());
        if self.add_opened(path, file, &found, access_for(rights))? && found.is_dir() {
            self.granted.trees.push(Tree { path: path.into(), rights, is_scratch: false });
        }
        Ok(())
    }

    /// Adds one Landlock rule, and returns whether there was anything to grant.
    fn add(&mut self, path: &Path, access: BitFlags<AccessFs>) -> Result<bool> {
        open(path)?.map_or(Ok(false), |(file, found)| self.add_opened(path, file, &found, access))
    }

    fn add_opened(&mut self, path: &Path, file: File, found: &Metadata, access: BitFlags<AccessFs>) -> Result<bool> {
        let context = format_args!("cannot grant {} with Landlock", path.display());
        let is_dir = found.is_dir();
        let access = access & if is_dir { AccessFs::from_all(self.abi) } else { AccessFs::from_file(self.abi) };
        if access.contains(AccessFs::WriteFile) && (is_dir || found.is_file()) {
            self.granted.writable.insert(path.into());
        }
        if !access.is_empty() {
            (&mut *self.ruleset).add_rule(PathBeneath::new(file, access)).context(context)?;
        }
        Ok(!access.is_empty())
    }
}

/// Opens `path` with `O_PATH`. A symlink counts as missing, since sealing has resolved all that a grant may follow.
fn open(path: &Path) -> Result<Option<(File, Metadata)>> {
    let context = format_args!("cannot grant {} with Landlock", path.display());
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    let file = match openat2(AT_FDCWD, path, how) {
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::EACCES) => return Ok(None),
        opened => File::from(opened.context(context)?),
    };
    let found = file.metadata().context(context)?;
    Ok(Some((file, found)))
}

/// Whether `grant` must leave out the paths of `other`, by granting their siblings one by one.
///
/// No new entry can be created in a directory that is split this way. So where the run writes, only the grant's own
/// carve-outs justify a split. Elsewhere, the denies of the floor and the guards do too.
pub(crate) fn is_excluded_from(other: &PathRule, grant: &PathRule, rules: &[PathRule]) -> bool {
    if other.is_carve_out {
        return other.list == grant.list;
    }
    let hides = other.kind == Kind::Deny || (other.kind, grant.kind) == (Kind::NetDeny, Kind::Unix);
    let is_related = || other.prefix.starts_with(&grant.prefix) || grant.prefix.starts_with(&other.prefix);
    if !hides
        || !other.is_from_host
        || grant.kind == Kind::Write
        || !other.may_overlap(&grant.prefix)
        || !is_related()
        || other.has_any_depth()
    {
        return false;
    }
    // If a write grant covers the path, it is readable anyway, and splitting an exec grant there would keep newly built
    // programs from running.
    let mut writes = rules.iter().filter(|rule| rule.kind == Kind::Write && !rule.is_carve_out);
    grant.kind == Kind::Unix || !writes.any(|rule| rule.covers(&other.prefix))
}
