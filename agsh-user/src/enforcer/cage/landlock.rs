//! The Landlock tier: a cage that needs no root, and holds less. It says what it does not hold.

use std::fs::DirBuilder;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt as _;
use std::path::Path;

use landlock::{
    ABI, Access as _, AccessFs, CompatLevel, Compatible as _, PathBeneath, PathFd, Ruleset, RulesetAttr as _,
    RulesetCreated, RulesetCreatedAttr as _, RulesetStatus, Scope,
};

use super::landlock_net::Ports;
use super::seccomp::Unhooked;
use super::{Setup, landlock_gaps, landlock_paths};
use crate::error::{Doing as _, Error, Result};
use crate::sys;
use crate::worker::Duties;

/// Under the first ABI, no file can move to another directory.
const OLDEST_ABI: i32 = 2;

/// A cage that is built, and not yet entered.
pub struct Plan {
    ruleset: RulesetCreated,
    duties: Duties,
    pub unhooked: Unhooked,
    pub not_enforced: Vec<String>,
}

impl Plan {
    /// Must be called as the run's user, since it opens what the manifest names.
    pub fn new(setup: &Setup) -> Result<Self> {
        let abi = supported(sys::process::landlock_abi())?;
        let judge = setup.rules.judge()?.clone();
        let temporary = setup.run.temporary_directory();
        if setup.private.iter().any(|directory| directory == Path::new("/tmp")) {
            DirBuilder::new().mode(0o700).create(&temporary).doing(format_args!("create {}", temporary.display()))?;
        }

        let ports = Ports::new(judge.sealed(), setup.gateway)?;
        let mut ruleset = strict().handle_access(AccessFs::from_all(abi)).doing("restrict files with Landlock")?;
        if !ports.handled(abi).is_empty() {
            ruleset = ruleset.handle_access(ports.handled(abi)).doing("restrict ports with Landlock")?;
        }
        if abi >= ABI::V6 {
            ruleset = ruleset.scope(Scope::from_all(abi)).doing("scope signals and sockets with Landlock")?;
        }
        let mut ruleset = ruleset.create().doing("create a Landlock ruleset")?;
        ports.grant(&mut ruleset, abi)?;
        let granted = landlock_paths::grant(&mut ruleset, abi, &judge, &temporary)?;

        // Nothing of the run can then stop being the worker's descendant, which is how the doors know it.
        nix::sys::prctl::set_child_subreaper(true).doing("adopt the run's orphans")?;
        Ok(Self {
            ruleset,
            unhooked: Unhooked { tcp: ports.has_tcp(), udp: ports.has_udp(), holds_truncation: abi >= ABI::V3 },
            not_enforced: landlock_gaps::list(abi, judge.sealed(), &granted, &ports),
            duties: Duties { judge, temporary, child_domain: child_domain(abi)? },
        })
    }

    /// Confines this thread, and all that comes from it.
    pub fn enter(self) -> Result<Duties> {
        match self.ruleset.restrict_self().doing("enter the Landlock domain")?.ruleset {
            RulesetStatus::FullyEnforced => Ok(self.duties),
            _ => Err(Error("the kernel did not take the whole Landlock ruleset, so the run was not started".into())),
        }
    }
}

fn supported(probed: nix::Result<i32>) -> Result<ABI> {
    let lack = match probed {
        Ok(version @ OLDEST_ABI..) => return Ok(ABI::from(version)),
        Ok(version) => format!("has Landlock ABI {version}; the landlock tier needs {OLDEST_ABI} (Linux 5.19)"),
        Err(nix::errno::Errno::EOPNOTSUPP) => "has Landlock switched off; add `landlock` to lsm= at boot".into(),
        Err(errno) => format!("offers no Landlock ({}); it needs CONFIG_SECURITY_LANDLOCK", errno.desc()),
    };
    Err(Error(format!("the run was not started, because this kernel {lack}")))
}

/// By default the crate drops whatever the kernel lacks, and says nothing.
fn strict() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

/// A further layer for each program that the worker starts, which puts the worker beyond its signals.
fn child_domain(abi: ABI) -> Result<Option<OwnedFd>> {
    if abi < ABI::V6 {
        return Ok(None);
    }
    // Every layer refuses to move a file between directories unless it has a rule that allows it.
    let moves = PathBeneath::new(PathFd::new("/").doing("open /")?, AccessFs::Refer);
    let ruleset = strict().scope(Scope::Signal).and_then(|ruleset| ruleset.handle_access(AccessFs::Refer));
    let ruleset = ruleset.and_then(Ruleset::create).and_then(|ruleset| ruleset.add_rule(moves));
    let domain: Option<OwnedFd> = ruleset.doing("create a Landlock ruleset for the run's programs")?.into();
    domain.map(Some).ok_or_else(|| Error("the kernel made no Landlock ruleset for the run's programs".into()))
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;

    #[test]
    fn a_kernel_without_enough_landlock_is_refused_with_the_remedy() {
        for (probed, remedy) in [(Err(Errno::ENOSYS), "CONFIG_"), (Err(Errno::EOPNOTSUPP), "lsm="), (Ok(1), "5.19")] {
            assert!(supported(probed).unwrap_err().0.contains(remedy));
        }
        assert_eq!(supported(Ok(2)).unwrap(), ABI::V2);
        assert!(supported(Ok(99)).unwrap() >= ABI::V10);
    }
}
