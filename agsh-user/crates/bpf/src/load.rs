//! Loads the programs and pins them, so that they outlive the services.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsFd as _;
use std::path::{Path, PathBuf};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::hash;
use agsh_base::home::Home;
use agsh_common::LAYOUT_VERSION;
use agsh_common::event::Record;
use agsh_common::layers::{MAX_SWITCHES_ON_A_HOST, SwitchIds, SwitchState};
use agsh_common::layout::{ABSENT, Layout, Placement, Source};
use agsh_common::marks::MAX_COMMANDS_ON_A_HOST;
use agsh_common::names::{Admissions, MAX_ADMITTED_ON_A_HOST};
use agsh_common::outside::MAX_PROGRAMS;
use agsh_common::run::{MAX_RUNS, MAX_TABLES, RunState, Share};
use agsh_ipc::host_checks::BPFFS;
use agsh_ipc::refusal::Refusal;
use agsh_ipc::run::Attachment;
use agsh_sys::bpf::{self, LOG_WITHOUT_TRACE};
use aya::maps::{MapData, MapInfo};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSkbAttachType, Program, ProgramError};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use nix::errno::Errno;
use zerocopy::IntoBytes as _;

use crate::btf::Btf;
use crate::cgroup::Cgroup;
use crate::object::OBJECT;
use crate::{hooks, instance, tables};

/// The pinned maps, each with the size of its values and its number of entries.
const MAPS: [(&str, usize, usize); 11] = [
    ("TABLES", 4, MAX_TABLES),
    ("RUNS", size_of::<RunState>(), MAX_RUNS),
    ("EVENTS", 0, Share::RING_BYTES),
    ("GATEWAYS", 8, MAX_RUNS),
    ("ADMITTED", size_of::<Admissions>(), MAX_ADMITTED_ON_A_HOST),
    ("PROGRAMS", 1, MAX_PROGRAMS + 1),
    ("SWITCH_IDS", size_of::<SwitchIds>(), MAX_RUNS),
    ("SWITCHES", size_of::<SwitchState>(), MAX_SWITCHES_ON_A_HOST),
    ("COMMANDS", 16, MAX_COMMANDS_ON_A_HOST),
    ("COMMAND_SOCKETS", 4, MAX_COMMANDS_ON_A_HOST),
    // During an upgrade, the programs of both builds must see the same process here.
    ("VETTED_FOR", size_of::<Record>(), MAX_RUNS),
];

/// aya-log's ring buffer.
const DIAGNOSTICS: &str = "AYA_LOGS";
const LINKS_PREFIX: &str = "links-";

/// An installation's directory in bpffs. It holds the pinned maps, and a directory of pinned links for each set of
/// programs.
#[derive(Clone)]
pub(crate) struct Pins(pub PathBuf);

/// The pinned links of one set of programs. The directory is named by a hash of the object and of the kernel layout
/// that was frozen into it.
pub(crate) struct Links {
    directory: PathBuf,
    /// Whether this process created the directory. If it did not, live runs may depend on these programs.
    is_new: bool,
}

impl Links {
    /// Detaches programs that failed to load completely or failed the self-test, unless earlier services attached them.
    pub(crate) fn abandon(self) {
        if self.is_new {
            let _ = fs::remove_dir_all(self.directory);
        }
    }
}

/// A set of programs that is attached.
pub(crate) struct Loaded {
    pub object: Ebpf,
    pub links: Links,
    pub layout: Layout,
}

impl Pins {
    pub(crate) fn of(home: &Home) -> Self {
        Self(Path::new(BPFFS).join(instance::name_of_pins(home)).join(format!("v{LAYOUT_VERSION}")))
    }

    /// Attaches this build's programs, unless they are attached already. Until [`Self::keep_only`] is called, the
    /// programs of another build also run, on the same maps, and either set can deny.
    pub(crate) fn load(
        &self,
        btf: &Btf<'_>,
        attachment: Attachment,
        parent: &Cgroup,
        placement: &Placement,
    ) -> Result<Loaded, Refusal> {
        let layout = Layout::resolve(|source| resolve(btf, attachment, source, placement))?;
        let fingerprint = hash::sha256(&[OBJECT, layout.as_bytes()]);
        let directory = self.0.join(format!("{LINKS_PREFIX}{}", hex::encode(&fingerprint[..8])));
        let links = Links { is_new: !directory.exists(), directory };
        fs::create_dir_all(&links.directory).context(format_args!("cannot create {}", links.directory.display()))?;
        let attach = || {
            let mut object = self.open(&layout)?;
            hooks::attach(&object, btf, attachment, &links.directory)?;
            attach_to_cgroup(&mut object, parent, &links.directory)?;
            Ok(object)
        };
        match attach() {
            Ok(object) => Ok(Loaded { object, links, layout }),
            Err(refusal) => {
                links.abandon();
                Err(refusal)
            }
        }
    }

    /// The directory of each set of programs.
    fn sets(&self) -> Result<Vec<PathBuf>> {
        let mut sets = entries(&self.0)?;
        sets.retain(|path| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(LINKS_PREFIX)));
        Ok(sets)
    }

    /// Returns the path of every pinned link, in all sets.
    pub(crate) fn links(&self) -> Result<Vec<PathBuf>> {
        let mut links = Vec::new();
        for set in self.sets()? {
            links.extend(entries(&set)?);
        }
        Ok(links)
    }

    /// Detaches every set of programs but one.
    pub(crate) fn keep_only(&self, links: &Links) -> Result<()> {
        for old in self.sets()?.into_iter().filter(|set| *set != links.directory) {
            fs::remove_dir_all(&old).context(format_args!("cannot unpin {}", old.display()))?;
        }
        Ok(())
    }

    /// Loads the object with `layout` frozen into it, and creates or reuses its pinned maps. No program is loaded yet.
    fn open(&self, layout: &Layout) -> Result<Ebpf> {
        self.prepare_pinned_maps()?;
        let mut loader = EbpfLoader::new();
        // The object has no CO-RE relocations, so aya need not parse the kernel's BTF.
        loader.btf(None).override_global("LAYOUT", layout.as_bytes(), true);
        loader.verifier_log_level(VerifierLogLevel::from_bits_retain(LOG_WITHOUT_TRACE));
        for name in MAPS.map(|(name, ..)| name).into_iter().chain([DIAGNOSTICS]) {
            loader.map_pin_path(name, self.0.join(name));
        }
        loader.load(OBJECT).context("cannot load the BPF object")
    }

    /// Creates the map of tables if it is missing, and checks the sizes of the maps that are already pinned. aya would
    /// reuse a pinned map without any check.
    fn prepare_pinned_maps(&self) -> Result<()> {
        let tables = self.0.join("TABLES");
        if !tables.exists() {
            let template = tables::create(|_| Ok(()))?;
            let entries = u32::try_from(MAX_TABLES).context("cannot size the map of tables")?;
            let template = aya::maps::IterableMap::map(&template).fd().as_fd();
            let outer = bpf::create_hash_of_maps(template, entries).context("cannot create the map of tables")?;
            MapData::from_fd(outer)
                .context("cannot open the map of tables")?
                .pin(&tables)
                .context("cannot pin the map of tables")?;
        }
        for (name, value_size, entries) in MAPS {
            let path = self.0.join(name);
            let Ok(info) = MapInfo::from_pin(&path) else { continue };
            if (info.value_size() as usize, info.max_entries() as usize) != (value_size, entries) {
                return Err(Error::new(format!(
                    "the map pinned at {} has another layout than this agsh uses",
                    path.display()
                )));
            }
        }
        Ok(())
    }
}

/// Detaches the programs of containers that have ended. Their pins are left if they shared this bpffs, and the kernel
/// takes only 38 programs for each hook.
pub(crate) fn remove_pins_of_ended_containers() {
    let children = |directory: &Path| entries(directory).unwrap_or_default();
    for installation in children(BPFFS.as_ref()).into_iter().filter(|path| instance::is_of_a_container(path)) {
        let links = children(&installation).into_iter().flat_map(|version| Pins(version).links().unwrap_or_default());
        // A cgroup outlives its processes and their sockets, and its links then name no cgroup.
        let cgroups: Vec<_> = links.filter_map(|link| bpf::cgroup_of_link(&link)).collect();
        if !cgroups.is_empty() && cgroups.iter().all(|&id| id == 0) {
            let _ = fs::remove_dir_all(installation);
        }
    }
}

/// Lists a directory. A missing one counts as empty. Any other failure is an error, since it could hide attached
/// programs.
fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let failure = format_args!("cannot list {}", directory.display());
    match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        opened => opened.context(failure)?.map(|entry| entry.map(|entry| entry.path()).context(failure)).collect(),
    }
}

/// Loads the network programs. All are attached to the parent cgroup, except the socket filter for gateways.
fn attach_to_cgroup(object: &mut Ebpf, parent: &Cgroup, links: &Path) -> Result<(), Refusal> {
    for (name, program) in object.programs_mut().filter(|(name, _)| !links.join(name).exists()) {
        let refused = |error| match error {
            ProgramError::LoadError { io_error, verifier_log } => {
                let errno = Errno::from_raw(io_error.raw_os_error().unwrap_or_default());
                Refusal::of_program(name, errno, &verifier_log.to_string())
            }
            other => Error::with_cause(format_args!("cannot load the program for {name}"), other).into(),
        };
        let link = match program {
            Program::CgroupSkb(program) => {
                program.load().map_err(refused)?;
                let id = program.attach(parent.directory()?, CgroupSkbAttachType::Egress, CgroupAttachMode::Single);
                FdLink::try_from(id.and_then(|id| program.take_link(id)).context(format_args!("cannot attach {name}"))?)
            }
            Program::CgroupSockAddr(program) => {
                program.load().map_err(refused)?;
                let id = program.attach(parent.directory()?, CgroupAttachMode::Single);
                FdLink::try_from(id.and_then(|id| program.take_link(id)).context(format_args!("cannot attach {name}"))?)
            }
            Program::SocketFilter(program) => {
                program.load().map_err(refused)?;
                continue;
            }
            _ => continue,
        };
        let link = link.context(format_args!("cannot take the link for {name}"))?;
        link.pin(links.join(name)).context(format_args!("cannot pin the link for {name}"))?;
    }
    Ok(())
}

/// Looks up one value of the [`Layout`] for this kernel.
fn resolve(btf: &Btf<'_>, attachment: Attachment, source: Source, placement: &Placement) -> Result<u64, Refusal> {
    let found = match source {
        Source::Offset(members) => {
            members.iter().find_map(|member| btf.byte_offset(member)).ok_or_else(|| format!("the field {}", members[0]))
        }
        Source::Optional(member) => Ok(btf.byte_offset(member).unwrap_or(ABSENT)),
        Source::Bit(member) => btf.bit_offset(member).ok_or_else(|| format!("the field {member}")),
        Source::Arguments(hook) => return hooks::argument_count(btf, attachment, hook),
        Source::Element(array, index) => {
            btf.byte_offset(array).map(|start| start + 8 * index).ok_or_else(|| format!("the field {array}"))
        }
        Source::Constant(value) => Ok(value),
        Source::Placed(fact) => Ok(fact(placement)),
    };
    found.map_err(|what| Refusal::of_mismatch(format!("this kernel's BTF lacks {what}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_directory_counts_as_empty() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("file");
        fs::write(&file, "").unwrap();
        assert!(entries(&directory.path().join("missing")).unwrap().is_empty());
        assert!(entries(&file).unwrap_err().to_string().starts_with("cannot list"));
        assert_eq!(entries(directory.path()).unwrap(), [file]);
    }
}
