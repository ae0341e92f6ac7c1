//! The seccomp rules that intercept git's writes with a user notification, so that the worker can check those to
//! guarded files. The same listener hears of each program's start, for `[[programs]]` and the recorder of changes.

use agsh_base::error::{Context as _, Result};
use agsh_sys::command::unwatched_exec;
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};

/// The descriptor number that the worker gives git for a file that it checks out. Few programs have that many files
/// open, so intercepting the calls on this number costs other programs nothing.
pub const CHECKOUT_FD: i32 = 1021;

const CREATE: i32 = libc::O_WRONLY | libc::O_CREAT;

/// The `openat` flags with which uv and `touch` create an empty file.
const TOUCH_FLAGS: [i32; 2] = [CREATE | libc::O_CLOEXEC, CREATE | libc::O_NOCTTY | libc::O_NONBLOCK];

/// The `openat` flags with which GNU tar creates each file.
pub const TAR_CREATE_FLAGS: i32 = CREATE | libc::O_EXCL | libc::O_NOCTTY | libc::O_NONBLOCK | libc::O_CLOEXEC;

/// Adds the rules that send a call to the worker.
///
/// Each notification costs two context switches, so the conditions are as narrow as git allows. The thread that answers
/// is under the same filter, and would deadlock if it made one of these calls. It uses the `at` variants instead, with
/// the descriptor of a directory.
pub(crate) fn add_notify_rules(filter: &mut ScmpFilterContext) -> Result<()> {
    let failure = "cannot build the filter for git's writes";
    let masked = |index, mask: u32, value: u32| {
        ScmpArgCompare::new(index, ScmpCompareOp::MaskedEqual(mask.into()), value.into())
    };
    let int = |index, value: i32| masked(index, u32::MAX, value.cast_unsigned());
    // git passes the file type bits from `stat` on to `chmod`, which few other programs do.
    let has_file_type = |index| masked(index, libc::S_IFMT, libc::S_IFREG);
    let from_cwd = |index| int(index, libc::AT_FDCWD);
    // arm64 has only the `at` variants, which its C library calls with the working directory.
    let on_names: &[(&str, &[ScmpArgCompare])] = if cfg!(target_arch = "aarch64") {
        &[
            ("renameat", &[from_cwd(0), from_cwd(2)]),
            ("unlinkat", &[from_cwd(0)]),
            ("symlinkat", &[from_cwd(1)]),
            ("mkdirat", &[from_cwd(0), int(2, 0o777)]),
            ("fchmodat", &[from_cwd(0), has_file_type(2)]),
        ]
    } else {
        &[
            ("rename", &[]),
            ("unlink", &[]),
            ("rmdir", &[]),
            ("symlink", &[]),
            ("mkdir", &[int(1, 0o777)]),
            ("chmod", &[has_file_type(1)]),
        ]
    };
    let others: &[(&str, &[ScmpArgCompare])] = &[
        ("execve", &[]),
        ("execveat", &[ScmpArgCompare::new(5, ScmpCompareOp::NotEqual, unwatched_exec().context(failure)?)]),
        ("openat", &[int(2, CREATE | libc::O_TRUNC), int(3, 0o666)]),
        ("openat", &[int(2, CREATE | libc::O_EXCL), int(3, 0o666)]),
        ("openat", &[int(2, CREATE | libc::O_EXCL), int(3, 0o777)]),
        ("openat", &[int(2, TOUCH_FLAGS[0])]),
        ("openat", &[int(2, TOUCH_FLAGS[1])]),
        ("openat", &[int(2, TAR_CREATE_FLAGS)]),
        ("fstat", &[int(0, CHECKOUT_FD)]),
        ("newfstatat", &[int(0, CHECKOUT_FD)]),
        ("close", &[int(0, CHECKOUT_FD)]),
    ];
    for (name, conditions) in on_names.iter().chain(others) {
        let call = ScmpSyscall::from_name(name).context(failure)?;
        filter.add_rule_conditional(ScmpAction::Notify, call, conditions).context(failure)?;
    }
    Ok(())
}
