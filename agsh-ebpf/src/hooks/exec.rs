//! Hooks for executing programs, and for mapping files as executable memory.

use agsh_common::event::Action;
use agsh_common::rights::Rights;
use aya_ebpf::EbpfContext as _;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;

use super::path::{Log, require};
use crate::kernel::{File, Task, argument, argument_is_null, layout, load, peek};
use crate::sandbox::{Sandbox, Verdict, confined, confined_or, errno};
use crate::{exec_details, outside};

/// `VM_EXEC` has the same value, so this constant also applies to the flags of a memory area.
const PROT_EXEC: u64 = 4;

/// The kernel calls this hook for a script and again for its interpreter, but not for the dynamic loader.
#[lsm(hook = "bprm_check_security")]
pub fn bprm_check_security(context: LsmContext) -> i32 {
    // Read like this, the argument is a scalar, which a global function can take.
    let outside = || errno(outside::check(peek(context.as_ptr() as u64)));
    confined_or(outside, |sandbox| {
        exec_details::send(sandbox);
        let file: File = load(argument(&context, 0) + layout!(binprm_file));
        require(sandbox, Action::Exec, file.dentry(), Rights::EXEC, Log::Always)
    })
}

#[lsm(hook = "mmap_file")]
pub fn mmap_file(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let protection = applied_protection(&context);
        if protection & PROT_EXEC == 0 || argument_is_null(&context, 0) {
            return Verdict::ALLOW;
        }
        map(sandbox, File(argument(&context, 0)), protection)
    })
}

/// Returns the protection that the kernel will apply to a new mapping. The LSM hook gets it as its third argument. The
/// `security_*` function has one argument fewer, and gets only the protection that the caller requested.
#[inline(always)]
fn applied_protection(context: &LsmContext) -> u64 {
    const PROT_READ: u64 = 1;
    let (asked, third) = (argument(context, 1), argument(context, 2));
    if layout!(mmap_arguments) > 3 {
        third
    } else if asked & PROT_READ != 0 && Task::current().reading_implies_exec() {
        asked | PROT_EXEC
    } else {
        asked
    }
}

#[lsm(hook = "file_mprotect")]
pub fn file_mprotect(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let area = argument(&context, 0);
        let added = argument(&context, 2) & !load::<u64>(area + layout!(vma_flags));
        map(sandbox, load(area + layout!(vma_file)), added)
    })
}

/// Checks an executable mapping of a file. Anonymous memory may always be executable, because JIT compilers need it.
#[inline(always)]
fn map(sandbox: Sandbox, file: File, protection: u64) -> Verdict {
    if protection & PROT_EXEC == 0 || file.0 == 0 {
        return Verdict::ALLOW;
    }
    require(sandbox, Action::MapExecutable, file.dentry(), Rights::MAP, Log::Never)
}
