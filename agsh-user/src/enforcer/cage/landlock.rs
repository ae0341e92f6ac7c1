//! The Landlock tier: a cage that needs no root, and holds less. It says what it does not hold.

use std::fs::DirBuilder;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt as _;
use std::path::Path;

use agsh_common::rights::Rights;
use landlock::{
    ABI, Access as _, AccessFs, CompatLevel, Compatible as _, PathBeneath, PathFd, Ruleset, RulesetAttr as _,
    RulesetCreated, RulesetCreatedAttr as _, RulesetStatus, Scope,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::landlock_covers::Covers;
use super::landlock_gaps::Mounted;
use super::landlock_net::Ports;
use super::landlock_paths::Granted;
use super::seccomp::Unhooked;
use super::{Setup, landlock_gaps, landlock_mounts, landlock_paths};
use crate::error::{Doing as _, Error, Result};
use crate::policy::{Judge, Kind};
use crate::sys;
use crate::worker::{Covered, Duties};

/// Under the first ABI, no file can move to another directory.
const OLDEST_ABI: i32 = 2;
/// The worker's threads count against `RLIMIT_NPROC`, and it needs one for each call, such as the one that ends a job.
const SPARE_THREADS: u64 = 16;
/// The guard that names the credential stores.
const CREDENTIALS: &str = "policies/guards/credentials.toml";

/// A cage that is built, and not yet entered.
pub struct Plan {
    ruleset: RulesetCreated,
    duties: Duties,
    pub unhooked: Unhooked,
    pub not_enforced: Vec<String>,
    /// The run's own `/dev/shm`, if it has one.
    pub shared_memory: Option<OwnedFd>,
    /// Those of git's settings that have a stand-in.
    pub covered: Vec<Covered>,
}

impl Plan {
    /// Must be called as the run's user, since it opens what the manifest names. `namespace` says whether this process is
    /// in namespaces of its own, or why not. If it is, it makes the run's mounts, and then gives up its capabilities.
    pub fn new(setup: &Setup, namespace: nix::Result<()>) -> Result<Self> {
        let abi = abi()?;
        let judge = setup.rules.judge()?.clone();
        let temporary = setup.run.temporary_directory();
        if setup.private.iter().any(|directory| directory == Path::new("/tmp")) {
            DirBuilder::new().mode(0o700).create(&temporary).doing(format_args!("create {}", temporary.display()))?;
        }

        let shared_memory = if namespace.is_ok() { landlock_mounts::make_private(setup)? } else { None };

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
        let granted = landlock_paths::grant(&mut ruleset, abi, &judge, &temporary, shared_memory.is_some())?;
        refuse_writes_around_secrets(&judge, &granted)?;

        let mut covered = Vec::new();
        let mounted = match namespace {
            Ok(()) => {
                let covers = Covers::find(&judge)?;
                let stand_ins = &judge.sealed().survey.stand_ins;
                covered = landlock_mounts::arrange(&granted.writable, &covers, stand_ins)?;
                landlock_mounts::grant_stand_ins(&mut ruleset, stand_ins)?;
                sys::process::drop_capabilities().doing("give up the namespace's capabilities")?;
                Ok(Mounted { covers, has_shared_memory: shared_memory.is_some() })
            }
            Err(errno) => Err(errno),
        };
        limit_processes(setup, mounted.is_ok())?;

        // Nothing of the run can then stop being the worker's descendant, which is how the doors know it.
        nix::sys::prctl::set_child_subreaper(true).doing("adopt the run's orphans")?;
        Ok(Self {
            ruleset,
            unhooked: Unhooked { tcp: ports.has_tcp(), udp: ports.has_udp(), holds_truncation: abi >= ABI::V3 },
            not_enforced: landlock_gaps::list(abi, judge.sealed(), &granted, &ports, &mounted),
            shared_memory,
            covered,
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

/// A mount hides only what exists, and only until it is replaced from outside. That is too little for agsh's own state
/// and for the user's credentials.
fn refuse_writes_around_secrets(judge: &Judge, granted: &Granted) -> Result<()> {
    let sealed = judge.sealed();
    for store in sealed.path_rules().filter(|rule| rule.kind == Kind::Deny && rule.is_literal && !rule.is_carve_out) {
        let is_store = store.origin == "built-in" || store.origin.starts_with(CREDENTIALS);
        let mut trees = granted.trees.iter().filter(|tree| !tree.is_scratch && tree.rights.contains(Rights::WRITE));
        if let Some(tree) = trees.find(|tree| store.prefix.starts_with(&tree.path))
            && store.is_from_host
            && is_store
            && judge.decide_on_host(&store.prefix, Rights::READ).by_deny
        {
            return Err(Error(format!(
                "the run could write {}, which holds {} ({}: {}), and the landlock tier cannot protect that there. \
                 Work in a directory that holds neither agsh's own files nor credentials",
                tree.path.display(),
                store.prefix.display(),
                store.origin,
                store.display
            )));
        }
    }
    Ok(())
}

/// `RLIMIT_NPROC` counts a user's processes in each user namespace apart. Without one it counts all of the user's, so
/// it can only be the bound for all runs together.
fn limit_processes(setup: &Setup, has_namespace: bool) -> Result<()> {
    let wanted = if has_namespace {
        setup.rules.limits.processes.unwrap_or(setup.capacity.for_one_run().tasks) + SPARE_THREADS
    } else {
        setup.capacity.for_all_runs().tasks
    };
    let (soft, hard) = getrlimit(Resource::RLIMIT_NPROC).doing("read the limit on processes")?;
    setrlimit(Resource::RLIMIT_NPROC, soft.min(wanted), hard.min(wanted)).doing("limit the run's processes")
}

/// This kernel's, if the tier can use it.
pub fn abi() -> Result<ABI> {
    supported(sys::process::landlock_abi())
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
