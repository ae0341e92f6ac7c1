//! Chooses where to attach the hook programs, based on what this kernel supports.

use agsh_ipc::check::Check;
use agsh_ipc::run::Attachment;
use agsh_ipc::{host_checks, kernel};

use crate::btf::{Btf, RECURSION_FIX_MARKER};
use crate::hooks;
use crate::preemption::Preemption;

/// Chooses LSM hooks if `bpf` is an active LSM, and otherwise the `security_*` functions. Either is refused on a kernel
/// that could skip a program there.
pub(crate) fn choose(btf: &Btf<'_>) -> Result<Attachment, Check> {
    let list = kernel::lsm_list().unwrap_or_default();
    if kernel::has_bpf(&list) {
        if btf.function(RECURSION_FIX_MARKER).is_some() {
            return Ok(Attachment::Lsm);
        }
        let detail = format!(
            "Linux {} can skip an LSM program without an error: it lacks a fix that came with 6.1.54",
            kernel::release()
        );
        return Err(Check::failed("kernel", detail, "install a newer kernel, and reboot"));
    }
    let Err(obstacle) = check_security_functions() else { return Ok(Attachment::SecurityFunctions) };
    let detail = format!(
        "bpf is not in the active LSM list ({list}), and agsh cannot use the kernel's security_* functions in its \
         place: {obstacle}"
    );
    let fix = match btf.function(&hooks::function(Attachment::Lsm, "file_open")) {
        Some(_) => host_checks::how_to_activate_bpf(),
        None => "boot a kernel that was built with CONFIG_BPF_LSM=y".into(),
    };
    Err(Check::failed("lsm", detail, fix))
}

/// Says why programs on the `security_*` functions cannot be relied on here, if they cannot.
fn check_security_functions() -> Result<(), String> {
    // The self-test reaches each function from one call site, so it could not detect that another had inlined it.
    if std::fs::read_to_string("/proc/version").is_ok_and(|banner| banner.contains("clang version")) {
        return Err("the kernel was built with Clang, whose link-time optimization can inline them".into());
    }
    Preemption::safe_model()?;
    Ok(())
}

/// Returns the line of `agsh doctor` that says where the programs are attached.
pub fn describe(attachment: Attachment) -> Check {
    let detail = match attachment {
        Attachment::Lsm => "the programs are on the kernel's LSM hooks".into(),
        Attachment::SecurityFunctions => format!(
            "bpf is not an active LSM, so the programs are on the kernel's security_* functions; \
             the preemption model is {}",
            Preemption::safe_model().unwrap_or("no longer safe")
        ),
    };
    Check::passed("attachment", format!("{}: {detail}", attachment.name()))
}
