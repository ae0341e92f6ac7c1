//! Why this host cannot enforce a manifest, and how to fix that.

use agsh_base::error::Error;
use nix::errno::Errno;

use crate::check::Check;
use crate::kernel;

/// The prefixes of lines in a verifier's log that report progress, or remark on a call that is then accepted.
const REMARKS: [&str; 3] = ["Validating ", "Func#", "reg type unsupported for arg#"];

pub const HOOKS_DID_NOT_ACT: &str =
    "agsh's hooks did not act on this run, so it was not started; run `sudo agsh doctor`";

/// The failed checks for which the bpf tier is refused.
#[derive(Debug)]
pub struct Refusal(pub Vec<Check>);

impl Refusal {
    pub fn unless_passed(mut checks: Vec<Check>) -> Result<(), Self> {
        checks.retain(|check| !check.ok);
        if checks.is_empty() { Ok(()) } else { Err(Self(checks)) }
    }

    /// Explains why the kernel did not load a program. `log` is the verifier's log, without the trace of instructions.
    pub fn of_program(name: &str, errno: Errno, log: &str) -> Self {
        // The log ends with statistics, which are not part of the reason.
        let lines = log.lines().take_while(|line| !line.starts_with("verification time"));
        let reason: Vec<_> = lines.filter(|line| !REMARKS.iter().any(|prefix| line.starts_with(prefix))).collect();
        let reason = reason.join("; ");
        if !reason.is_empty() {
            return Self::of_mismatch(format!("{reason}: so the kernel's verifier refused the program for {name}"));
        }
        let detail = format!("cannot load the program for {name}: {errno}");
        if !matches!(errno, Errno::EPERM | Errno::EACCES) {
            return Error::new(detail).into();
        }
        let fix = "let agsh's services load BPF programs, which a seccomp filter or an LSM's policy seems to forbid";
        Check::failed("programs", detail, fix).into()
    }

    /// Reports a kernel that differs from what the programs expect.
    pub fn of_mismatch(detail: String) -> Self {
        Check::failed("programs", detail, advice_on_mismatch(&kernel::release())).into()
    }
}

/// Says whether to update the kernel or agsh, after a probe has shown that they do not fit. The version number only
/// decides which of the two is more likely to be too old.
pub fn advice_on_mismatch(release: &str) -> String {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if [numbers.next(), numbers.next()] < [Some(6_u32), Some(1)] {
        format!("Linux {release} lacks what agsh needs; install a newer kernel, and reboot")
    } else {
        format!("this agsh does not fit Linux {release}; update agsh, and if it is the latest, report this message")
    }
}

impl From<Check> for Refusal {
    fn from(check: Check) -> Self {
        Self(vec![check])
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Check { name: "programs".into(), ok: false, detail: error.to_string(), fix: None }.into()
    }
}

impl From<Refusal> for Error {
    fn from(Refusal(checks): Refusal) -> Self {
        let mut lines = Vec::new();
        for check in checks {
            lines.push(check.detail);
            if let Some(fix) = check.fix {
                lines.push(format!("  fix: {fix}"));
            }
        }
        lines.push(
            "As it is, this host cannot enforce a manifest. `--enforcement landlock` gives a weaker sandbox.".into(),
        );
        Self::new(lines.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_starts_with_the_verifiers_reason_and_has_none_of_its_remarks() {
        let log = "reg type unsupported for arg#0 function fill#92\n\
                   Func#3 ('walk') is safe for any args that match its prototype\nValidating report() func#4...\n\
                   R5 is not a scalar\nCaller passes invalid args\nverification time 9 usec\nstack depth max 8\n";
        let message = Error::from(Refusal::of_program("file_open", Errno::EINVAL, log)).to_string();
        assert!(message.starts_with("R5 is not a scalar; Caller passes invalid args: so the"), "{message}");
        assert!(message.contains("file_open") && !message.contains("stack depth"), "{message}");
    }

    #[test]
    fn a_refusal_before_the_verifier_is_not_blamed_on_the_kernels_version() {
        let fix = |errno| Refusal::of_program("bpf", errno, "").0.remove(0).fix;
        assert!(fix(Errno::EPERM).unwrap().contains("seccomp filter"));
        assert_eq!(fix(Errno::ENOMEM), None);
    }

    #[test]
    fn a_kernel_upgrade_is_advised_only_for_an_old_kernel() {
        for (release, is_old) in [("5.15.0-91-generic", true), ("6.0.2", true), ("6.1.0-59", false), ("7.3.8+d", false)]
        {
            assert_eq!(advice_on_mismatch(release).contains("newer kernel"), is_old, "{release}");
            assert_eq!(advice_on_mismatch(release).contains("update agsh"), !is_old, "{release}");
        }
    }
}
