//! Hooks for opening files, and for reading or changing their metadata.

use agsh_common::event::Action;
use agsh_common::rights::Rights;
use agsh_common::table::Table;
use aya_ebpf::EbpfContext as _;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;

use super::path::{
    Change, Log, check_found, check_path, refuse_in_place, require, set_attributes, set_found_attributes,
};
use crate::kernel::{Dentry, File, Task, argument, layout, load, peek};
use crate::sandbox::{Verdict, confined};
use crate::{exec_details, walk};

const FMODE_READ: u32 = 1;
const FMODE_WRITE: u32 = 2;
const FMODE_PATH: u32 = 0x4000;
const FMODE_CREATED: u32 = 0x10_0000;
const O_TRUNC: u32 = 0o1000;
/// Despite its name, the kernel stores this bit in a file's `f_flags` and not in its `f_mode`.
const FMODE_EXEC: u32 = 0x20;
const ATTR_MODE: u32 = 1;
const ATTR_UID: u32 = 2;
const ATTR_GID: u32 = 4;
const ATTR_SIZE: u32 = 8;
const OWNER_MAY_LIST: u16 = 0o500;

#[lsm(hook = "file_open")]
pub fn file_open(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let file = File(argument(&context, 0));
        let dentry = file.dentry();
        // Most opens are read-only and allowed, and need no report.
        let only_reads =
            file.mode() & (FMODE_READ | FMODE_WRITE) == FMODE_READ && file.flags() & (O_TRUNC | FMODE_EXEC) == 0;
        if only_reads && sandbox.table.records & Table::EVERY_READ == 0 && walk::is_readable(sandbox.table, dentry) {
            return Verdict::ALLOW;
        }
        let found = walk::find_quickly(sandbox, dentry);
        // An exec that is denied here never reaches `bprm_check_security`.
        if file.flags() & FMODE_EXEC != 0 && !found.rights().contains(Rights::MAP) {
            exec_details::send(sandbox);
        }
        let alters =
            (file.mode() & FMODE_WRITE != 0 || file.flags() & O_TRUNC != 0) && file.mode() & FMODE_CREATED == 0;
        refuse_in_place(sandbox, Action::Open, dentry, found, alters)
            .unwrap_or_else(|| check_found(sandbox, dentry, found, || what_opening_takes(file)))
    })
}

#[inline(always)]
fn what_opening_takes(file: File) -> (Action, Rights, Log) {
    let (mode, flags) = (file.mode(), file.flags());
    let mut need = rights_for_mode(mode);
    // `O_TRUNC` truncates the file even if it is opened read-only.
    if flags & O_TRUNC != 0 {
        need |= Rights::WRITE;
    }
    let mut action = Action::Open;
    // `execve` is opening the program or its dynamic loader. Only the program also passes `bprm_check_security`, so
    // this hook requires just the right to map.
    if flags & FMODE_EXEC != 0 {
        (action, need) = (Action::Exec, Rights::MAP);
    }
    let log = if !need.contains(Rights::WRITE) {
        Log::Never
    } else if mode & FMODE_CREATED != 0 {
        Log::AlreadyReported
    } else {
        Log::FirstChange
    };
    (action, need, log)
}

/// Checks an fd that arrives over a Unix socket, since the process that opened it may have had more rights.
#[lsm(hook = "file_receive")]
pub fn file_receive(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let file = File(argument(&context, 0));
        // An `O_PATH` fd gives no access until it is reopened. The worker may receive any fd, because that is how the
        // caller's stdin, stdout and stderr enter the run, and no other process can send fds to the worker.
        if file.mode() & FMODE_PATH != 0 || Task::current().tgid() == sandbox.worker() {
            return Verdict::ALLOW;
        }
        check_path(sandbox, file.dentry(), || {
            let need = rights_for_mode(file.mode());
            (Action::Receive, need, if need.contains(Rights::WRITE) { Log::FirstChange } else { Log::Never })
        })
    })
}

#[inline(always)]
fn rights_for_mode(mode: u32) -> Rights {
    match mode & (FMODE_READ | FMODE_WRITE) {
        FMODE_READ => Rights::READ,
        FMODE_WRITE => Rights::WRITE,
        // A file opened with access mode 3 has neither bit, but its fd still accepts ioctls.
        _ => Rights::READ | Rights::WRITE,
    }
}

#[inline(always)]
fn change_attributes(dentry: impl FnOnce() -> u64) -> i32 {
    confined(|sandbox| set_attributes(sandbox, Dentry(dentry()), || Change::ALTERS))
}

/// The kernel calls this hook for every change of size, mode, owner or timestamps, whichever system call makes it.
#[lsm(hook = "inode_setattr")]
pub fn inode_setattr(context: LsmContext) -> i32 {
    confined(|sandbox| {
        // Newer kernels pass an id map before the dentry. Both arguments are loaded before one is chosen, because the
        // verifier of Linux 6.12 rejects a load at a chosen index.
        let (first, second) = (argument(&context, 0), argument(&context, 1));
        let dentry = Dentry(if layout!(setattr_arguments) == 2 { first } else { second });
        set_found_attributes(sandbox, dentry, walk::find_quickly(sandbox, dentry), || {
            let attributes: u64 = peek(context.as_ptr() as u64 + 8 * (layout!(setattr_arguments) - 1));
            let valid: u32 = peek(attributes + layout!(change_valid));
            let mode: u16 = peek(attributes + layout!(change_mode));
            let sets_mode = valid & ATTR_MODE != 0 && mode != dentry.inode().mode();
            Change {
                alters: sets_mode || valid & (ATTR_UID | ATTR_GID | ATTR_SIZE) != 0,
                sets_acl: false,
                locks_out: sets_mode && mode & OWNER_MAY_LIST != OWNER_MAY_LIST,
            }
        })
    })
}

#[lsm(hook = "inode_setxattr")]
pub fn inode_setxattr(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let is_acl = || peek::<u32>(argument(&context, 2)) == u32::from_ne_bytes(*b"syst");
        set_attributes(sandbox, Dentry(argument(&context, 1)), || Change { sets_acl: is_acl(), ..Change::ALTERS })
    })
}

#[lsm(hook = "inode_removexattr")]
pub fn inode_removexattr(context: LsmContext) -> i32 {
    change_attributes(|| argument(&context, 1))
}

/// On kernels without this hook, ACLs are set as extended attributes, which `inode_setxattr` checks.
#[lsm(hook = "inode_set_acl")]
pub fn inode_set_acl(context: LsmContext) -> i32 {
    confined(|sandbox| {
        set_attributes(sandbox, Dentry(argument(&context, 1)), || Change { sets_acl: true, ..Change::ALTERS })
    })
}

#[lsm(hook = "inode_remove_acl")]
pub fn inode_remove_acl(context: LsmContext) -> i32 {
    change_attributes(|| argument(&context, 1))
}

/// Checks `file_setattr(2)`, which exists only in kernels newer than 6.12.
#[lsm(hook = "inode_file_setattr")]
pub fn inode_file_setattr(context: LsmContext) -> i32 {
    change_attributes(|| argument(&context, 0))
}

/// Reading a `user.*` attribute counts as reading the file's content. The other attributes hold permissions, which `ls
/// -l` reads, so they are as freely readable as the result of `stat`.
#[lsm(hook = "inode_getxattr")]
pub fn inode_getxattr(context: LsmContext) -> i32 {
    confined(|sandbox| {
        if peek::<u32>(argument(&context, 1)) != u32::from_ne_bytes(*b"user") {
            return Verdict::ALLOW;
        }
        require(sandbox, Action::ReadAttributes, Dentry(argument(&context, 0)), Rights::READ, Log::Never)
    })
}

/// Watching a directory reveals the names in it, so it needs the right to read.
#[lsm(hook = "path_notify")]
pub fn path_notify(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let dentry = load(argument(&context, 0) + layout!(path_dentry));
        require(sandbox, Action::Watch, dentry, Rights::READ, Log::Never)
    })
}
