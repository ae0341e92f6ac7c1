//! Chooses where the programs of the hooks are attached, by what this kernel can do.

use agsh_ipc::check::Check;
use agsh_ipc::host_checks;
use agsh_ipc::run::Attachment;

use crate::btf::Btf;
use crate::hooks;
use crate::preemption::Preemption;

/// It came with the fix that stopped the kernel from skipping an LSM program that is already running on the
/// processor: in 6.1.54 and 6.2, and in later updates of RHEL 9's 5.14.
pub(crate) const SIGN_OF_NO_SKIPPING: &str = "bpf_trampoline_enter";

/// LSM hooks if they are active. Otherwise the `security_*` functions, if the kernel can never skip a program there.
pub(crate) fn choose(btf: &Btf<'_>) -> Result<Attachment, Check> {
    let list = host_checks::lsm_list().unwrap_or_default();
    if host_checks::has_bpf(&list) {
        if btf.function(SIGN_OF_NO_SKIPPING).is_some() {
            return Ok(Attachment::Lsm);
        }
        let detail = format!(
            "Linux {} can skip an LSM program without an error: it lacks a fix that came with 6.1.54",
            host_checks::release()
        );
        return Err(Check::failed("kernel", detail, "install a newer kernel, and reboot"));
    }
    let Err(obstacle) = check_functions() else { return Ok(Attachment::SecurityFunctions) };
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

fn check_functions() -> Result<(), String> {
    // The probe reaches each function from one place, and could not show that it was inlined at another.
    if std::fs::read_to_string("/proc/version").is_ok_and(|banner| banner.contains("clang version")) {
        return Err("the kernel was built with Clang, whose link-time optimization can inline them".into());
    }
    Preemption::safe_model().map(drop)
}

/// For `agsh doctor`.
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
