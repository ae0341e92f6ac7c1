//! The enforcer's one seam to BPF and cgroups.

mod btf;
pub mod cgroup;
pub mod host;
mod load;
mod names;
pub mod proof;
mod recent;
mod tables;

use std::os::fd::AsFd as _;
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;
use std::sync::Mutex;

use agsh_common::LAYOUT_VERSION;
use agsh_common::run::{RunState, Share};
use aya::maps::{HashMap, Map, MapData};
use nix::unistd::Pid;
use zerocopy::{FromZeros as _, transmute};

use self::cgroup::Cgroup;
use self::load::Pins;
use self::names::Names;
use self::recent::Recent;
use self::tables::Tables;
use super::messages::{Check, RunId};
use crate::error::{Doing as _, Error, Result, lock};
use crate::hash::sha256;
use crate::home::Home;
use crate::os::peer::PARENT_CGROUP_PREFIX;
use crate::policy::Compiled;
use crate::sys::ring::Ring;

type States = HashMap<MapData, u64, [u8; size_of::<RunState>()]>;

/// The loaded programs, seen to deny.
pub struct Kernel {
    pins: Pins,
    parent: Cgroup,
    pub(super) tables: Tables,
    recent: Recent,
    states: Mutex<States>,
    pub(super) names: Mutex<Names>,
    diagnostics: Mutex<Box<dyn FnMut() + Send>>,
}

/// The ring buffer, and a number that no other ring of this host has had.
pub struct Events {
    pub ring: Ring,
    pub identity: u64,
}

/// The name of an installation's parent cgroup and pin directory.
fn instance_name(home: &Home) -> String {
    match &home.moved_to {
        None => PARENT_CGROUP_PREFIX.into(),
        Some(dir) => {
            format!("{PARENT_CGROUP_PREFIX}-{}", hex::encode(&sha256(&[dir.as_os_str().as_bytes()])[..6]))
        }
    }
}

/// The checks that failed, each with its fix.
pub fn refusal(checks: &[Check]) -> Option<Error> {
    let failures: Vec<_> = checks
        .iter()
        .filter(|check| !check.ok)
        .map(|check| format!("\n  {}\n    fix: {}", check.detail, check.fix.as_deref().unwrap_or("none known")))
        .collect();
    let other_tier = "Where that cannot be done, `--enforcement landlock` gives a weaker cage.";
    (!failures.is_empty())
        .then(|| Error(format!("this host cannot enforce a manifest:{}\n{other_tier}", failures.concat())))
}

impl Kernel {
    /// Loads this build's programs and proves them, and only then detaches those of another build, so an
    /// upgrade leaves no gap.
    pub fn start(home: &Home) -> Result<(Self, Events)> {
        refusal(&host::checks()).map_or(Ok(()), Err)?;
        let name = instance_name(home);
        let root = crate::os::peer::cgroup_root().ok_or_else(|| Error("cgroup v2 is not mounted".into()))?;
        let parent = Cgroup::ensure(root.join(&name))?;
        let pins = Pins(Path::new(host::BPFFS).join(name).join(format!("v{LAYOUT_VERSION}")));
        let (mut object, links) = pins.load(&parent)?;

        let mut logger = aya_log::EbpfLogger::init(&mut object).doing("read the programs' diagnostics")?;
        let open = |name| MapData::from_pin(pins.0.join(name)).doing(format_args!("open the map {name}"));
        let states = States::try_from(Map::HashMap(open("RUNS")?)).doing("open the map RUNS")?;
        let events = Events::open(&open("EVENTS")?)?;
        let diagnostics = Mutex::new(Box::new(move || logger.flush()) as _);
        let names = Mutex::new(Names::open(open("GATEWAYS")?, open("ADMITTED")?, &object)?);
        // The pins hold the programs, and this has a copy of each.
        drop(object);
        let kernel = Self {
            tables: Tables(pins.0.join("TABLES")),
            recent: Recent::default(),
            pins,
            parent,
            states: Mutex::new(states),
            names,
            diagnostics,
        };

        // The newest program on a hook runs first, so these denials are the new set's.
        if let Err(error) = proof::prove(&kernel).and_then(|checks| refusal(&checks).map_or(Ok(()), Err)) {
            links.abandon();
            return Err(error);
        }
        kernel.pins.keep_only(&links)?;
        Ok((kernel, events))
    }

    fn set_state(&self, run: u64, state: &RunState) -> Result<()> {
        let bytes: [u8; size_of::<RunState>()] = transmute!(*state);
        lock(&self.states).insert(run, bytes, 0).doing("record the run in the kernel")
    }

    pub fn state(&self, run: u64) -> Option<RunState> {
        lock(&self.states).get(&run, 0).ok().map(|bytes| transmute!(bytes))
    }

    /// A cgroup whose processes are not confined until [`Self::confine`].
    pub fn create_cgroup(&self, run: RunId) -> Result<Cgroup> {
        // The programs know the parent by its id. One that was removed and made again would cage nothing.
        if Cgroup::open(self.parent.path.clone()).ok().is_none_or(|now| now.id != self.parent.id) {
            return Err(Error(format!(
                "the cgroup {} was removed; restart agsh's services",
                self.parent.path.display()
            )));
        }
        let cgroup = Cgroup::ensure(self.parent.path.join(run.to_string()))?;
        if let Err(error) = self.set_state(cgroup.id, &RunState { preparing: 1, ..RunState::new_zeroed() }) {
            cgroup.destroy()?;
            return Err(error);
        }
        Ok(cgroup)
    }

    pub fn cgroup(&self, run: RunId) -> Result<Cgroup> {
        Cgroup::open(self.parent.path.join(run.to_string()))
    }

    /// With no `rules`, nothing is granted.
    pub fn confine(&self, run: u64, worker: Pid, rules: Option<&Compiled>) -> Result<()> {
        let table = match rules {
            Some(compiled) => self.recent.table_for(compiled)?,
            None => tables::create(|_| Ok(()))?.into(),
        };
        self.set_state(run, &RunState { worker: worker.as_raw().cast_unsigned(), ..RunState::new_zeroed() })?;
        self.tables.add(run, table)
    }

    /// Ends and forgets a run. Its table stays for as long as any of its processes does.
    pub fn remove(&self, cgroup: &Cgroup) -> Result<()> {
        cgroup.destroy()?;
        self.forget(cgroup.id)
    }

    fn forget(&self, run: u64) -> Result<()> {
        self.tables.forget(run)?;
        lock(&self.names).forget(run);
        let _ = lock(&self.states).remove(&run);
        Ok(())
    }

    /// Removes what launches that were cut short left behind.
    pub fn sweep(&self, live: &[u64]) -> Result<()> {
        self.parent.children().iter().filter(|cgroup| !live.contains(&cgroup.id)).try_for_each(Cgroup::destroy)?;
        let mut known: Vec<_> = lock(&self.states).keys().flatten().collect();
        known.extend(self.tables.runs()?);
        known.into_iter().filter(|run| !live.contains(run)).try_for_each(|run| self.forget(run))
    }

    /// Passes what the programs said through aya-log on to this process's own log, and frees spare tables.
    pub fn tidy(&self) {
        lock(&self.diagnostics)();
        self.recent.drop_unused();
    }

    /// Takes agsh out of the kernel, unless a cgroup still needs it there.
    pub fn retire(&self) {
        if std::fs::remove_dir(&self.parent.path).is_ok() {
            let _ = std::fs::remove_dir_all(&self.pins.0);
            let _ = self.pins.0.parent().map(std::fs::remove_dir);
        }
    }
}

impl Events {
    fn open(map: &MapData) -> Result<Self> {
        let fd = map.fd().as_fd().try_clone_to_owned().doing("open the ring buffer")?;
        let ring = Ring::new(fd, Share::RING_BYTES).doing("map the ring buffer")?;
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").doing("read the boot id")?;
        let id = map.info().doing("look at the ring buffer")?.id();
        let digest = sha256(&[&boot, &id.to_le_bytes()]);
        let identity = digest.iter().take(7).fold(0, |number, &byte| number << 8 | u64::from(byte));
        Ok(Self { ring, identity })
    }
}
