//! The rights check and the reporting that all hooks on paths share.

use agsh_common::event::{Action, Cause};
use agsh_common::rights::Rights;
use agsh_common::table::Table;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_ktime_get_boot_ns;

use crate::found::Found;
use crate::kernel::{Dentry, Inode, Task, opaque};
use crate::report::Report;
use crate::sandbox::{self, Sandbox, Verdict};
use crate::{hard_links, walk};

/// Selects when an allowed operation is reported, in a run that was not started with `--record`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Log {
    Never,
    /// Report it, unless the file is on a file system that is private to the run.
    Change,
    /// Like `Change`, but only for regular files and directories, and only once a second for each file and process.
    FirstChange,
    /// Do not report it, but mark the file as reported, because its creation has just been reported.
    AlreadyReported,
    Always,
}

/// Returns the rights of the current thread on the file that was looked up. The worker's vetting thread may also write
/// and remove vetted files.
#[inline(always)]
pub fn held(sandbox: Sandbox, found: Found) -> Rights {
    let rights = found.rights();
    if rights.contains(Rights::VETTED) && is_vetting(sandbox) {
        return rights | Rights::WRITE | Rights::REMOVE;
    }
    rights
}

/// Returns whether the current thread is the worker's main thread, which vets changes to git's files and does nothing
/// else. Verbs run on the worker's other threads.
#[inline(always)]
pub fn is_vetting(sandbox: Sandbox) -> bool {
    bpf_get_current_pid_tgid() as u32 == sandbox.worker()
}

/// Returns the right that is needed to create or change a directory, or else any other kind of file.
#[inline(always)]
pub fn right_to_write(directory: bool) -> Rights {
    if directory { Rights::WRITE_DIR } else { Rights::WRITE }
}

/// Describes how a system call would change the metadata of an existing file.
#[derive(Clone, Copy)]
pub struct Change {
    /// The call changes more than the file's timestamps.
    pub alters: bool,
    /// The new mode would keep the owner from listing or entering a directory.
    pub locks_out: bool,
    pub sets_acl: bool,
}

impl Change {
    pub const ALTERS: Self = Self { alters: true, locks_out: false, sets_acl: false };
}

#[inline(always)]
pub fn set_attributes(sandbox: Sandbox, dentry: Dentry, change: impl FnOnce() -> Change) -> Verdict {
    set_found_attributes(sandbox, dentry, walk::find(sandbox, dentry), change)
}

#[inline(always)]
pub fn set_found_attributes(
    sandbox: Sandbox,
    dentry: Dentry,
    found: Found,
    change: impl FnOnce() -> Change,
) -> Verdict {
    let (change, directory) = (change(), dentry.inode().is_directory());
    if let Some(refusal) = refuse_in_place(sandbox, Action::SetAttributes, dentry, found, change.alters && !directory) {
        return refusal;
    }
    // A directory that leads to a protected file lacks `WRITE`, because making it inaccessible would disable that file.
    // Setting an ACL also sets the mode, so it is denied too. With `EOPNOTSUPP`, `cp` falls back to setting only the
    // mode.
    if directory && change.sets_acl && found.rights() & (Rights::WRITE | Rights::WRITE_DIR) == Rights::WRITE_DIR {
        return Report::path(sandbox, Action::SetAttributes, dentry, Rights::WRITE, Cause::Pinned as u8)
            .decide(Verdict::EOPNOTSUPP);
    }
    check_found(sandbox, dentry, found, || {
        (Action::SetAttributes, right_to_write(directory && !change.locks_out), Log::FirstChange)
    })
}

/// Denies an in-place change to an otherwise writable file, if it is one of git's write-once objects or has hard links
/// that the run did not make. Returns `None` if the usual check should decide.
#[inline(always)]
pub fn refuse_in_place(
    sandbox: Sandbox,
    action: Action,
    dentry: Dentry,
    found: Found,
    alters: bool,
) -> Option<Verdict> {
    if !alters || !found.rights().contains(Rights::WRITE) || found.is_private() {
        return None;
    }
    let (need, cause) = if found.rights().is_write_once() {
        (Rights::REMOVE, Cause::Rules)
    } else if hard_links::is_shared(sandbox, dentry) {
        (Rights::WRITE, Cause::HardLinked)
    } else {
        return None;
    };
    Some(Report::path(sandbox, action, dentry, need, cause as u8).decide(Verdict::EACCES))
}

#[inline(always)]
pub fn require(sandbox: Sandbox, action: Action, dentry: Dentry, need: Rights, log: Log) -> Verdict {
    check_path(sandbox, dentry, || (action, need, log))
}

/// Looks up the rights of `dentry`, checks them against what `ask` returns, and reports the result if needed. `ask` is
/// called after the walk, because the verifier would otherwise check the walk once for each result of `ask`.
#[inline(always)]
pub fn check_path(sandbox: Sandbox, dentry: Dentry, ask: impl FnOnce() -> (Action, Rights, Log)) -> Verdict {
    check_found(sandbox, dentry, walk::find(sandbox, dentry), ask)
}

#[inline(always)]
pub fn check_found(
    sandbox: Sandbox,
    dentry: Dentry,
    found: Found,
    ask: impl FnOnce() -> (Action, Rights, Log),
) -> Verdict {
    let (action, need, log) = ask();
    let missing = need.without(held(sandbox, found));
    let denied = missing != Rights::NONE;
    let throws = agsh_throws(found.0, (action as u64) << 8 | u64::from(need.0), dentry.inode().0) as u8;
    let is_due = denied || is_news(sandbox, dentry, found, log) || throws != 0;
    let records = sandbox.table.records & (Table::EVERY_READ | Table::OBSERVES) != 0;
    if !is_due && (!records || found.cause() == Cause::Anonymous as u8) {
        return Verdict::ALLOW;
    }
    if Task::current().acts_for_a_mounter() {
        return Verdict::ALLOW;
    }
    let report = Report::path(sandbox, action, dentry, if denied { missing } else { need }, found.cause());
    if !is_due && !report.is_unseen() {
        return Verdict::ALLOW;
    }
    report.throwing(throws).decide(if denied { Verdict::EACCES } else { Verdict::ALLOW })
}

/// Returns the switches that an operation throws if it is allowed. `attempt` is its action, above the rights that it
/// needs. This is a global BPF function, so the verifier does not follow each outcome through the rest of a hook.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_throws(found: u64, attempt: u64, inode: u64) -> u64 {
    let throws = Found(found).throws();
    let reads = Rights(attempt as u8).intersects(Rights::READ | Rights::MAP | Rights::EXEC);
    // Tools list and watch whole trees, and learn only names from that.
    let sees_content = throws != 0 && reads && attempt >> 8 != Action::Watch as u64 && !Inode(inode).is_directory();
    opaque(if sees_content { throws.into() } else { 0 })
}

#[inline(always)]
fn is_news(sandbox: Sandbox, dentry: Dentry, found: Found, log: Log) -> bool {
    match log {
        Log::Never => false,
        Log::Always => true,
        _ if found.is_private() => false,
        Log::Change => true,
        Log::FirstChange | Log::AlreadyReported => {
            let inode = dentry.inode();
            let key = inode.identity()
                ^ u64::from(dentry.super_block().device()).rotate_right(20)
                ^ agsh_writer_key(sandbox.run);
            inode.is_regular_or_directory() && sandbox.is_first(key) && log == Log::FirstChange
        }
    }
}

/// Returns a number that differs between processes, and from one second to the next. For the worker it differs each
/// time, since each of its writes may be for another call. This is a global BPF function, so the verifier does not
/// follow both outcomes through the rest of a hook.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_writer_key(run: u64) -> u64 {
    const ABOUT_A_SECOND: u32 = 30;
    let process = bpf_get_current_pid_tgid() >> 32;
    // SAFETY: the helper has no preconditions.
    let now = unsafe { bpf_ktime_get_boot_ns() };
    let is_worker = sandbox::state(run).is_some_and(|state| u64::from(state.worker) == process);
    let time = if is_worker { now } else { now >> ABOUT_A_SECOND };
    (process << 32 ^ time).wrapping_mul(0xff51_afd7_ed55_8ccd)
}

/// Denies and reports an operation that is always forbidden, whatever the table says.
#[inline(always)]
pub fn forbid(sandbox: Sandbox, action: Action, dentry: Dentry, verdict: Verdict) -> Verdict {
    Report::path(sandbox, action, dentry, Rights::NONE, Cause::Forbidden as u8).decide(verdict)
}
