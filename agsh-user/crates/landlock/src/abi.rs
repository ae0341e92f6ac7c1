//! Probes the kernel's Landlock ABI version.

use agsh_base::error::{Error, Result};
use agsh_sys::process;
use landlock::ABI;

/// Returns this kernel's Landlock ABI, or an error that explains why the Landlock tier cannot run on it.
pub fn abi() -> Result<ABI> {
    supported(process::landlock_abi())
}

/// ABI 1 is too old, because it forbids moving a file to another directory.
const OLDEST_ABI: i32 = 2;

fn supported(probed: nix::Result<i32>) -> Result<ABI> {
    let lack = match probed {
        Ok(version @ OLDEST_ABI..) => return Ok(ABI::from(version)),
        Ok(version) => format!("has Landlock ABI {version}; the landlock tier needs {OLDEST_ABI} (Linux 5.19)"),
        Err(nix::errno::Errno::EOPNOTSUPP) => "has Landlock switched off; add `landlock` to lsm= at boot".into(),
        Err(errno) => format!(
            "offers no Landlock ({}); it needs CONFIG_SECURITY_LANDLOCK, and a container's seccomp profile must allow it",
            errno.desc()
        ),
    };
    Err(Error::new(format!("the run was not started, because this kernel {lack}")))
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;

    #[test]
    fn a_kernel_without_enough_landlock_is_refused_with_the_remedy() {
        for (probed, remedy) in [(Err(Errno::ENOSYS), "CONFIG_"), (Err(Errno::EOPNOTSUPP), "lsm="), (Ok(1), "5.19")] {
            assert!(supported(probed).unwrap_err().to_string().contains(remedy));
        }
        assert_eq!(supported(Ok(2)).unwrap(), ABI::V2);
        assert!(supported(Ok(99)).unwrap() >= ABI::V10);
    }
}
