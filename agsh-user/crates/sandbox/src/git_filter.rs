//! The seccomp rules that stop git's writes to guarded files, so that the worker can check them.

use agsh_base::error::{Context as _, Result};
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};

/// The number of the descriptor through which git writes a file that it checks out. Few programs have that many open, so
/// stopping the calls that use it costs the others nothing.
pub const CHECKOUT_FD: i32 = 1021;

const CREATE: i32 = libc::O_WRONLY | libc::O_CREAT;

/// The flags with which uv and `touch` make a file that they write nothing to.
const TOUCH: [i32; 2] = [CREATE | libc::O_CLOEXEC, CREATE | libc::O_NOCTTY | libc::O_NONBLOCK];

/// Those with which GNU tar makes each file.
pub const UNPACK: i32 = CREATE | libc::O_EXCL | libc::O_NOCTTY | libc::O_NONBLOCK | libc::O_CLOEXEC;

/// Each stop costs two task switches, so the conditions are as narrow as git allows. The thread that answers is under
/// the same filter, and would wait for itself if it made one of these calls. It uses their `at` forms.
pub(crate) fn add_stops(filter: &mut ScmpFilterContext) -> Result<()> {
    let building = "cannot build the filter for git's writes";
    let masked = |index, mask: u32, value: u32| {
        ScmpArgCompare::new(index, ScmpCompareOp::MaskedEqual(mask.into()), value.into())
    };
    let int = |index, value: i32| masked(index, u32::MAX, value.cast_unsigned());
    let rules: [(&str, &[ScmpArgCompare]); 15] = [
        ("rename", &[]),
        ("unlink", &[]),
        ("rmdir", &[]),
        ("symlink", &[]),
        ("mkdir", &[int(1, 0o777)]),
        // git passes on the file's type from `stat`, which few other programs do.
        ("chmod", &[masked(1, libc::S_IFMT, libc::S_IFREG)]),
        ("openat", &[int(2, CREATE | libc::O_TRUNC), int(3, 0o666)]),
        ("openat", &[int(2, CREATE | libc::O_EXCL), int(3, 0o666)]),
        ("openat", &[int(2, CREATE | libc::O_EXCL), int(3, 0o777)]),
        ("openat", &[int(2, TOUCH[0])]),
        ("openat", &[int(2, TOUCH[1])]),
        ("openat", &[int(2, UNPACK)]),
        ("fstat", &[int(0, CHECKOUT_FD)]),
        ("newfstatat", &[int(0, CHECKOUT_FD)]),
        ("close", &[int(0, CHECKOUT_FD)]),
    ];
    for (name, when) in rules {
        let call = ScmpSyscall::from_name(name).context(building)?;
        filter.add_rule_conditional(ScmpAction::Notify, call, when).context(building)?;
    }
    Ok(())
}
