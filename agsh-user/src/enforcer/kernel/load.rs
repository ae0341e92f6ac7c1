//! Loads the programs and pins them, so that they outlive the services.

use std::cell::LazyCell;
use std::fs;
use std::os::fd::AsFd as _;
use std::path::{Path, PathBuf};

use agsh_common::layout::{ABSENT, Layout, Source};
use agsh_common::names::{Admissions, MAX_ADMITTED_ON_A_HOST};
use agsh_common::run::{MAX_RUNS, MAX_TABLES, RunState, Share};
use aya::maps::{MapData, MapInfo};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSkbAttachType, Lsm, Program};
use aya::{Ebpf, EbpfLoader};
use zerocopy::IntoBytes as _;

use super::btf::Btf;
use super::cgroup::Cgroup;
use super::host;
use crate::error::{Doing as _, Error, Result};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/agsh-ebpf"));

/// Hooks that only some kernels have. The others send those calls through a hook that all have.
const OPTIONAL_HOOKS: [&str; 4] = ["file_ioctl_compat", "inode_file_setattr", "inode_remove_acl", "inode_set_acl"];

/// The pinned maps, each with the size of its values and its number of entries.
const MAPS: [(&str, usize, usize); 5] = [
    ("TABLES", 4, MAX_TABLES),
    ("RUNS", size_of::<RunState>(), MAX_RUNS),
    ("EVENTS", 0, Share::RING_BYTES),
    ("GATEWAYS", 8, MAX_RUNS),
    ("ADMITTED", size_of::<Admissions>(), MAX_ADMITTED_ON_A_HOST),
];

/// aya-log's ring buffer.
const DIAGNOSTICS: &str = "AYA_LOGS";
const LINKS_PREFIX: &str = "links-";

/// A directory in bpffs: the maps, and a directory of links for each set of programs.
pub struct Pins(pub PathBuf);

/// One set of programs. Its directory is named for the object and for what was frozen into it.
pub struct Links {
    directory: PathBuf,
    /// Whether this start made it. If not, live runs may depend on it.
    is_new: bool,
}

impl Links {
    /// Detaches programs that turned out not to work.
    pub fn abandon(self) {
        if self.is_new {
            let _ = fs::remove_dir_all(self.directory);
        }
    }
}

impl Pins {
    /// Attaches this build's programs, unless they are attached already. Until [`Self::keep_only`], those
    /// of another build run too, on the same maps, and either can deny.
    pub fn load(&self, parent: &Cgroup) -> Result<(Ebpf, Links)> {
        let bytes = fs::read(host::BTF).doing(format_args!("read {}", host::BTF))?;
        let btf = Btf::parse(&bytes).ok_or_else(|| Error(format!("{} is not BTF that agsh can read", host::BTF)))?;
        let layout = Layout::resolve(|source| resolve(&btf, source, parent.id))?;
        let fingerprint = crate::hash::sha256(&[OBJECT, layout.as_bytes()]);
        let directory = self.0.join(format!("{LINKS_PREFIX}{}", hex::encode(&fingerprint[..8])));
        let links = Links { is_new: !directory.exists(), directory };
        fs::create_dir_all(&links.directory).doing(format_args!("create {}", links.directory.display()))?;
        match self.open(&layout).and_then(|object| attach(object, &btf, &bytes, parent, &links.directory)) {
            Ok(object) => Ok((object, links)),
            Err(error) => {
                links.abandon();
                Err(error)
            }
        }
    }

    /// Detaches every set of programs but one.
    pub fn keep_only(&self, links: &Links) -> Result<()> {
        for entry in fs::read_dir(&self.0).doing(format_args!("list {}", self.0.display()))?.flatten() {
            let old = entry.path();
            if old != links.directory && entry.file_name().to_string_lossy().starts_with(LINKS_PREFIX) {
                fs::remove_dir_all(&old).doing(format_args!("unpin {}", old.display()))?;
            }
        }
        Ok(())
    }

    fn open(&self, layout: &Layout) -> Result<Ebpf> {
        self.check_pinned_maps()?;
        let mut loader = EbpfLoader::new();
        // The object has no relocations for the kernel's BTF to fill in.
        loader.btf(None).override_global("LAYOUT", layout.as_bytes(), true);
        for name in MAPS.map(|(name, ..)| name).into_iter().chain([DIAGNOSTICS]) {
            loader.map_pin_path(name, self.0.join(name));
        }
        loader.load(OBJECT).doing("load the BPF object")
    }

    /// aya reuses a pinned map without looking at it.
    fn check_pinned_maps(&self) -> Result<()> {
        let tables = self.0.join("TABLES");
        if !tables.exists() {
            let template = super::tables::create(|_| Ok(()))?;
            let entries = u32::try_from(MAX_TABLES).doing("size the map of tables")?;
            let template = aya::maps::IterableMap::map(&template).fd().as_fd();
            let outer = crate::sys::bpf::create_hash_of_maps(template, entries).doing("create the map of tables")?;
            MapData::from_fd(outer).doing("open the map of tables")?.pin(&tables).doing("pin the map of tables")?;
        }
        for (name, value_size, entries) in MAPS {
            let path = self.0.join(name);
            let Ok(info) = MapInfo::from_pin(&path) else { continue };
            if (info.value_size() as usize, info.max_entries() as usize) != (value_size, entries) {
                return Err(Error(format!(
                    "the map pinned at {} has another layout than this agsh uses",
                    path.display()
                )));
            }
        }
        Ok(())
    }
}

fn attach(mut object: Ebpf, btf: &Btf<'_>, btf_bytes: &[u8], parent: &Cgroup, links: &Path) -> Result<Ebpf> {
    let kernel_types = LazyCell::new(|| aya::Btf::parse(btf_bytes, aya::Endianness::default()));
    for (hook, program) in object.programs_mut().filter(|(hook, _)| !links.join(hook).exists()) {
        if let Program::CgroupSkb(program) = program {
            program.load().doing("load the check on packets").map_err(shorten)?;
            let attached = program.attach(parent.directory()?, CgroupSkbAttachType::Egress, CgroupAttachMode::Single);
            let link = attached.and_then(|id| program.take_link(id)).doing("attach the check on packets")?;
            let link = FdLink::try_from(link).doing("take the link for packets")?;
            link.pin(links.join(hook)).doing("pin the link for packets")?;
            continue;
        }
        if let Program::SocketFilter(program) = program {
            program.load().doing(format_args!("load {hook}")).map_err(shorten)?;
            continue;
        }
        if let Program::CgroupSockAddr(program) = program {
            program.load().doing(format_args!("load {hook}")).map_err(shorten)?;
            let attached = program.attach(parent.directory()?, CgroupAttachMode::Single);
            let link = attached.and_then(|id| program.take_link(id)).doing(format_args!("attach {hook}"))?;
            let link = FdLink::try_from(link).doing(format_args!("take the link for {hook}"))?;
            link.pin(links.join(hook)).doing(format_args!("pin the link for {hook}"))?;
            continue;
        }
        if btf.hook_arguments(hook).is_none() {
            if OPTIONAL_HOOKS.contains(&hook) {
                continue;
            }
            return Err(Error(format!("this kernel lacks the LSM hook {hook}")));
        }
        let program: &mut Lsm = program.try_into().doing(format_args!("use {hook} as an LSM program"))?;
        let kernel_types = kernel_types.as_ref().doing("parse the kernel's BTF")?;
        program.load(hook, kernel_types).doing(format_args!("load the program for {hook}")).map_err(shorten)?;
        let link = program.attach().and_then(|id| program.take_link(id)).doing(format_args!("attach to {hook}"))?;
        FdLink::from(link).pin(links.join(hook)).doing(format_args!("pin the link for {hook}"))?;
        let verified = program.info().ok().and_then(|info| info.verified_instruction_count());
        tracing::debug!(hook, verified, "attached");
    }
    Ok(object)
}

fn resolve(btf: &Btf<'_>, source: Source, parent_cgroup: u64) -> Result<u64> {
    let bytes = |member: &str| btf.bit_offset(member).map(|bits| bits / 8);
    let found = match source {
        Source::Offset(members) => members.iter().find_map(|member| bytes(member)),
        Source::Optional(member) => Some(bytes(member).unwrap_or(ABSENT)),
        Source::Bit(member) => btf.bit_offset(member),
        Source::Arguments(hook) => btf.hook_arguments(hook),
        Source::ParentCgroup => Some(parent_cgroup),
    };
    found.ok_or_else(|| Error(format!("this kernel's BTF lacks what agsh needs: {source:?}")))
}

/// The verifier's log can run to megabytes, and has its verdict at the end.
fn shorten(Error(text): Error) -> Error {
    const KEPT_LINES: usize = 16;
    let lines: Vec<_> = text.lines().collect();
    match lines.len().checked_sub(KEPT_LINES) {
        Some(cut @ 2..) => Error([&lines[..1], &["..."], &lines[cut..]].concat().join("\n")),
        _ => Error(text),
    }
}
