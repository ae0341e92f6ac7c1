//! Hooks for ioctls, some of which can change a file through a read-only fd.

use agsh_common::event::Action;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;

use super::path::{Change, forbid, set_attributes};
use crate::kernel::{File, Task, argument};
use crate::report::Report;
use crate::sandbox::{Verdict, confined};

const TIOCSTI: u32 = 0x5412;
const TIOCLINUX: u32 = 0x541c;
/// This ioctl changes a terminal's line discipline, which lets any user make the kernel load a module.
const TIOCSETD: u32 = 0x5423;

/// Returns an ioctl's type and number. The argument size is left out, because it differs for 32-bit callers.
const fn code(kind: u8, number: u8) -> u16 {
    (kind as u16) << 8 | number as u16
}

const FIGETBSZ: u16 = code(0, 2);
const FS_IOC_SETFLAGS: u16 = code(b'f', 2);
const FS_IOC_FIEMAP: u16 = code(b'f', 11);
/// This ioctl changes the file, although its number is declared with the direction [`IOC_READ`].
const FS_IOC_SET_ENCRYPTION_POLICY: u16 = code(b'f', 19);
const FS_IOC_FSSETXATTR: u16 = code(b'X', 32);
const FICLONE: u16 = code(0x94, 9);
const FICLONERANGE: u16 = code(0x94, 13);
/// The direction bits of an ioctl that only returns data.
const IOC_READ: u32 = 2;

#[lsm(hook = "file_ioctl")]
pub fn file_ioctl(context: LsmContext) -> i32 {
    ioctl(&context)
}

/// On kernels that have this hook, `file_ioctl` is not called for 32-bit callers.
#[lsm(hook = "file_ioctl_compat")]
pub fn file_ioctl_compat(context: LsmContext) -> i32 {
    ioctl(&context)
}

#[inline(always)]
fn ioctl(context: &LsmContext) -> i32 {
    // The closure is inlined, since one more frame would exceed the 512-byte stack limit as Linux 6.1 counts it.
    confined(
        #[inline(always)]
        |sandbox| {
            let command = argument(context, 1) as u32;
            if command == TIOCSTI || command == TIOCLINUX {
                return Report::new(sandbox, Action::TerminalInput, command).decide(Verdict::EPERM);
            }
            if command == TIOCSETD {
                return Report::new(sandbox, Action::Ioctl, command).decide(Verdict::EPERM);
            }
            let dentry = File(argument(context, 0)).dentry();
            let inode = dentry.inode();
            // The right to open a device includes its ioctls.
            if !inode.is_regular_or_directory() || dentry.super_block().is_internal() {
                return Verdict::ALLOW;
            }
            match command as u16 {
                FS_IOC_SETFLAGS | FS_IOC_FSSETXATTR | FS_IOC_SET_ENCRYPTION_POLICY => {
                    set_attributes(sandbox, dentry, || Change::ALTERS)
                }
                // For a clone, the kernel itself requires a readable source fd and a writable destination fd.
                FIGETBSZ | FS_IOC_FIEMAP | FICLONE | FICLONERANGE => Verdict::ALLOW,
                // Type `T` covers the ioctls that probe for a terminal, and also FIONREAD and FIOCLEX.
                other if other >> 8 == u16::from(b'T') || command >> 30 == IOC_READ => Verdict::ALLOW,
                _ if Task::current().acts_for_a_mounter() => Verdict::ALLOW,
                // The remaining ioctls are specific to a file system, and some create names or copies that no other
                // hook sees. For example, a btrfs snapshot would expose a denied file under a new path.
                _ => forbid(sandbox, Action::Ioctl, dentry, Verdict::ENOTTY),
            }
        },
    )
}
