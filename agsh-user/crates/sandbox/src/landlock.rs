//! The Landlock tier: a sandbox that needs no root. It enforces only part of a manifest, and lists what it leaves out.

use std::fs::DirBuilder;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt as _;
use std::path::Path;

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::rights::Rights;
use agsh_ipc::setup::Setup;
use agsh_landlock::abi::abi;
use agsh_landlock::gaps::{self, Mounted};
use agsh_landlock::mounts::RestrictingMounts;
use agsh_landlock::paths::{self, Granted};
use agsh_landlock::ports::Ports;
use agsh_policy::{Evaluator, Kind, PathRule};
use agsh_sys::process;
use landlock::{
    ABI, Access as _, AccessFs, CompatLevel, Compatible as _, PathBeneath, PathFd, Ruleset, RulesetAttr as _,
    RulesetCreated, RulesetCreatedAttr as _, RulesetStatus, Scope,
};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::handles::{Covered, LandlockHandles};
use crate::landlock_mounts;
use crate::seccomp::LandlockSeccomp;

/// Added to a run's `RLIMIT_NPROC`. The worker's threads count against that limit, and it needs a thread for each call,
/// including the call that ends a job.
const SPARE_THREADS: u64 = 16;
/// The guard that names the credential stores.
const CREDENTIALS_GUARD: &str = "policies/guards/credentials.toml";

/// A Landlock ruleset that has been built but not yet applied, and what goes with it.
pub(crate) struct PreparedLandlock {
    ruleset: RulesetCreated,
    landlock_handles: LandlockHandles,
    pub seccomp: LandlockSeccomp,
    pub not_enforced: Vec<String>,
    /// The run's own `/dev/shm`, if it has one.
    pub shared_memory: Option<OwnedFd>,
    /// The git configuration files that a stand-in hides.
    pub covered: Vec<Covered>,
}

impl PreparedLandlock {
    /// Builds the ruleset. It must be called as the run's user, since it opens the paths that the manifest names.
    ///
    /// `namespace` says whether this process has its own user and mount namespace, or why not. If it has, this function
    /// also makes the run's mounts, and then drops the capabilities that it has in the namespace.
    pub(crate) fn new(setup: &Setup, namespace: nix::Result<()>) -> Result<Self> {
        let abi = abi()?;
        let evaluator = setup.rules.evaluator()?.clone();
        let temporary = setup.run.temporary_directory();
        if setup.private.iter().any(|directory| directory == Path::new("/tmp")) {
            DirBuilder::new()
                .mode(0o700)
                .create(&temporary)
                .context(format_args!("cannot create {}", temporary.display()))?;
        }

        let shared_memory = if namespace.is_ok() { landlock_mounts::make_private(setup)? } else { None };

        let ports = Ports::new(evaluator.sealed(), setup.gateway)?;
        let mut ruleset =
            strict_ruleset().handle_access(AccessFs::from_all(abi)).context("cannot restrict files with Landlock")?;
        if !ports.handled(abi).is_empty() {
            ruleset = ruleset.handle_access(ports.handled(abi)).context("cannot restrict ports with Landlock")?;
        }
        if abi >= ABI::V6 {
            ruleset = ruleset.scope(Scope::from_all(abi)).context("cannot scope signals and sockets with Landlock")?;
        }
        let mut ruleset = ruleset.create().context("cannot create a Landlock ruleset")?;
        ports.grant(&mut ruleset, abi)?;
        let rules: Vec<_> = evaluator.sealed().path_rules().collect();
        let granted = paths::grant(&mut ruleset, abi, &evaluator, &rules, &temporary, shared_memory.is_some())?;
        refuse_writes_around_secrets(&evaluator, &rules, &granted)?;

        let mut covered = Vec::new();
        let mounted = match namespace {
            Ok(()) => {
                let covers = RestrictingMounts::find(&evaluator, &rules)?;
                let stand_ins = &evaluator.sealed().survey.stand_ins;
                covered = landlock_mounts::arrange(&granted.writable, &covers, stand_ins)?;
                landlock_mounts::grant_stand_ins(&mut ruleset, stand_ins)?;
                process::drop_capabilities().context("cannot give up the namespace's capabilities")?;
                Ok(Mounted { covers, has_shared_memory: shared_memory.is_some() })
            }
            Err(errno) => Err(errno),
        };
        limit_processes(setup, mounted.is_ok())?;

        // As a subreaper, the worker stays an ancestor of every process of the run. The services identify the run's
        // processes by that.
        prctl::set_child_subreaper(true).context("cannot adopt the run's orphans")?;
        Ok(Self {
            ruleset,
            seccomp: LandlockSeccomp {
                tcp: ports.has_tcp(),
                udp: ports.has_udp(),
                landlock_handles_truncation: abi >= ABI::V3,
            },
            not_enforced: gaps::list(abi, evaluator.sealed(), &rules, &granted, &ports, &mounted),
            shared_memory,
            covered,
            landlock_handles: LandlockHandles { evaluator, temporary, child_domain: child_domain(abi)? },
        })
    }

    /// Applies the ruleset to this thread, and to every thread and process that it creates.
    pub(crate) fn enter(self) -> Result<LandlockHandles> {
        match self.ruleset.restrict_self().context("cannot enter the Landlock domain")?.ruleset {
            RulesetStatus::FullyEnforced => Ok(self.landlock_handles),
            _ => Err(Error::new("the kernel did not take the whole Landlock ruleset, so the run was not started")),
        }
    }
}

/// Refuses a run that could write a directory that contains agsh's own state or the user's credentials. A mount hides
/// only a file that exists, and only until the file is replaced from outside, which is too weak for those.
fn refuse_writes_around_secrets(evaluator: &Evaluator, rules: &[PathRule], granted: &Granted) -> Result<()> {
    let writable: Vec<_> =
        granted.trees.iter().filter(|tree| !tree.is_scratch && tree.rights.contains(Rights::WRITE)).collect();
    for store in rules.iter().filter(|rule| rule.kind == Kind::Deny && rule.is_literal && !rule.is_carve_out) {
        let is_store = &*store.origin == "built-in" || store.origin.starts_with(CREDENTIALS_GUARD);
        if store.is_from_host
            && is_store
            && let Some(tree) = writable.iter().find(|tree| store.prefix.starts_with(&tree.path))
            && evaluator.decide_on_host(&store.prefix, Rights::READ).by_deny
        {
            return Err(Error::new(format!(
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

/// Sets `RLIMIT_NPROC`. The kernel counts a user's processes separately in each user namespace. Without a namespace it
/// counts all of the user's, so the limit can only be the one for all runs together.
fn limit_processes(setup: &Setup, has_namespace: bool) -> Result<()> {
    let wanted = if has_namespace {
        setup.rules.limits.processes.unwrap_or(setup.capacity.for_one_run().tasks) + SPARE_THREADS
    } else {
        setup.capacity.for_all_runs().tasks
    };
    let (soft, hard) = getrlimit(Resource::RLIMIT_NPROC).context("cannot read the limit on processes")?;
    setrlimit(Resource::RLIMIT_NPROC, soft.min(wanted), hard.min(wanted)).context("cannot limit the run's processes")
}

/// Returns a ruleset that fails if the kernel lacks a feature. By default the `landlock` crate would silently leave the
/// feature out.
fn strict_ruleset() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

/// Creates a further Landlock layer for the programs that the worker starts, which keeps them from signalling the
/// worker. Returns `None` on a kernel that cannot scope signals.
fn child_domain(abi: ABI) -> Result<Option<OwnedFd>> {
    if abi < ABI::V6 {
        return Ok(None);
    }
    // Every Landlock layer refuses to move a file between directories unless it has a rule that allows that.
    let moves = PathBeneath::new(PathFd::new("/").context("cannot open /")?, AccessFs::Refer);
    let ruleset = strict_ruleset().scope(Scope::Signal).and_then(|ruleset| ruleset.handle_access(AccessFs::Refer));
    let ruleset = ruleset.and_then(Ruleset::create).and_then(|ruleset| ruleset.add_rule(moves));
    let domain: Option<OwnedFd> = ruleset.context("cannot create a Landlock ruleset for the run's programs")?.into();
    domain.map(Some).ok_or_else(|| Error::new("the kernel made no Landlock ruleset for the run's programs"))
}
