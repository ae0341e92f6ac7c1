//! Hooks for creating, removing, linking and renaming directory entries.

use agsh_common::event::{Action, Cause};
use agsh_common::rights::Rights;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;

use super::path::{Log, check_found, held, is_vetting, require, right_to_write};
use crate::kernel::{Dentry, argument, layout};
use crate::report::Report;
use crate::sandbox::{Sandbox, Verdict, confined};
use crate::{hard_links, walk};

const RENAME_EXCHANGE: u64 = 2;

/// `O_CREAT` creates the file before the hook `file_open` is called, so creation must be denied here.
#[lsm(hook = "path_mknod")]
pub fn path_mknod(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let dentry = Dentry(argument(&context, 1));
        // `O_CREAT` also reaches this hook for a name that exists but is not in the dentry cache, which is always true
        // of the target of `/dev/stdout`. The kernel then opens the existing file despite the denial. No file can be
        // created in /proc, so the denial is not reported.
        if dentry.super_block().is_proc() {
            return Verdict::EACCES;
        }
        check_found(sandbox, dentry, walk::find_quickly(sandbox, dentry), || {
            (Action::Create, Rights::WRITE, Log::Change)
        })
    })
}

#[lsm(hook = "path_mkdir")]
pub fn path_mkdir(context: LsmContext) -> i32 {
    confined(|sandbox| require(sandbox, Action::Create, Dentry(argument(&context, 1)), Rights::WRITE_DIR, Log::Change))
}

#[lsm(hook = "path_symlink")]
pub fn path_symlink(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let dentry = Dentry(argument(&context, 1));
        let found = walk::find(sandbox, dentry);
        if found.rights().contains(Rights::WRITE) && !found.rights().allows_symbolic_links() && !is_vetting(sandbox) {
            return Report::path(sandbox, Action::Create, dentry, Rights::WRITE, Cause::NoLinks as u8)
                .decide(Verdict::EACCES);
        }
        check_found(sandbox, dentry, found, || (Action::Create, Rights::WRITE, Log::Change))
    })
}

#[lsm(hook = "path_unlink")]
pub fn path_unlink(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let dentry = Dentry(argument(&context, 1));
        check_found(sandbox, dentry, walk::find_quickly(sandbox, dentry), || {
            (Action::Remove, Rights::REMOVE, Log::Change)
        })
    })
}

#[lsm(hook = "path_rmdir")]
pub fn path_rmdir(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let dentry = Dentry(argument(&context, 1));
        let found = walk::find(sandbox, dentry);
        // A directory of vetted files can be empty only after the worker has approved removing each file, so the right
        // to write directories is enough.
        let is_vetted = found.rights() & (Rights::VETTED | Rights::WRITE) == Rights::VETTED;
        check_found(sandbox, dentry, found, || {
            (Action::Remove, if is_vetted { Rights::WRITE_DIR } else { Rights::REMOVE }, Log::Change)
        })
    })
}

#[lsm(hook = "path_link")]
pub fn path_link(context: LsmContext) -> i32 {
    confined(|sandbox| relocate(sandbox, Dentry(argument(&context, 0)), Dentry(argument(&context, 2)), Way::Link))
}

#[lsm(hook = "path_rename")]
pub fn path_rename(context: LsmContext) -> i32 {
    confined(|sandbox| {
        // A kernel that passes no flags to this hook calls it once in each direction for `RENAME_EXCHANGE`.
        let exchange = layout!(rename_arguments) > 4 && argument(&context, 4) & RENAME_EXCHANGE != 0;
        let way = if exchange { Way::Exchange } else { Way::Rename };
        relocate(sandbox, Dentry(argument(&context, 1)), Dentry(argument(&context, 3)), way)
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Link,
    Rename,
    Exchange,
}

/// Decides whether the file at `old` may be linked or renamed to `new`.
///
/// A file may lose rights by moving, but never gain one. A directory must keep exactly the same rights, for itself and
/// for everything beneath it. This also makes the path walk race-free: no rename by a run changes the result for a path
/// that another CPU is in the middle of walking.
#[inline(always)]
fn relocate(sandbox: Sandbox, old: Dentry, new: Dentry, way: Way) -> Verdict {
    let (from, to) = (walk::find(sandbox, old), walk::find(sandbox, new));
    let directory = old.inode().is_directory();
    let (mut need_from, mut need_to) = (Rights::REMOVE, right_to_write(directory));
    let mut keeps_rights = if directory { from.same_subtree(to) } else { from.rights().contains(to.rights()) };
    // A directory that leads to a protected file lacks `WRITE` and cannot be renamed. Otherwise the run could replace
    // the protected file by replacing its directory.
    let mut is_pinned = directory && !from.rights().contains(Rights::WRITE);
    let mut lost_switches = from.throws() & !to.throws();
    match way {
        Way::Link => need_from = Rights::NONE,
        Way::Rename if to.rights().is_write_once() && new.inode().mode() != 0 => need_to |= Rights::REMOVE,
        Way::Rename => {}
        Way::Exchange => {
            let directory = new.inode().is_directory();
            need_from |= right_to_write(directory);
            need_to |= Rights::REMOVE;
            is_pinned |= directory && !to.rights().contains(Rights::WRITE);
            lost_switches = from.throws() ^ to.throws();
            keeps_rights &= if directory { from.same_subtree(to) } else { to.rights().contains(from.rights()) };
        }
    }
    let (leave, arrive) =
        if way == Way::Link { (Action::Link, Action::Link) } else { (Action::RenameFrom, Action::RenameTo) };
    let (lacks_from, lacks_to) = (need_from.without(held(sandbox, from)), need_to.without(held(sandbox, to)));
    let (action, dentry, need, cause, verdict) = if lacks_from != Rights::NONE {
        (leave, old, lacks_from, from.cause(), Verdict::EACCES)
    } else if lacks_to != Rights::NONE {
        (arrive, new, lacks_to, to.cause(), Verdict::EACCES)
    } else if lost_switches != 0 {
        (leave, old, Rights::READ, Cause::LeavesSwitch as u8, Verdict::EXDEV)
    } else if !keeps_rights {
        (leave, old, to.rights().without(from.rights()), Cause::ChangesRights as u8, Verdict::EXDEV)
    } else if is_pinned {
        (leave, old, Rights::WRITE, Cause::Pinned as u8, Verdict::EXDEV)
    } else if to.is_private() {
        return Verdict::ALLOW;
    } else {
        if way == Way::Link {
            hard_links::note_link(sandbox, old);
        }
        // A change through the new link will not name the old one.
        if way != Way::Link || !to.rights().is_write_once() {
            let (action, need) = if way == Way::Link { (Action::LinkFrom, need_to) } else { (leave, need_from) };
            Report::path(sandbox, action, old, need, from.cause()).decide(Verdict::ALLOW);
        }
        (arrive, new, need_to, to.cause(), Verdict::ALLOW)
    };
    Report::path(sandbox, action, dentry, need, cause).decide(verdict)
}
