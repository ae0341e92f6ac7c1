//! Loads the programs and pins them, so that they outlive the services.

use std::fs;
use std::os::fd::AsFd as _;
use std::path::{Path, PathBuf};

use agsh_common::layout::{ABSENT, Layout, Source};
use agsh_common::run::{MAX_RUNS, RunState, Share};
use aya::maps::{MapData, MapInfo};
use aya::programs::Lsm;
use aya::programs::links::FdLink;
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use zerocopy::IntoBytes as _;

use super::btf::Btf;
use super::{TableMap, host};
use crate::error::{Doing as _, Error, Result};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/agsh-ebpf"));

/// Hooks that only some kernels have. The others send those calls through a hook that all have.
const OPTIONAL_HOOKS: [&str; 4] = ["file_ioctl_compat", "inode_file_setattr", "inode_remove_acl", "inode_set_acl"];

/// The pinned maps, each with the size of its values and its number of entries.
const MAPS: [(&str, usize, usize); 3] =
    [("TABLES", 4, MAX_RUNS), ("RUNS", size_of::<RunState>(), MAX_RUNS), ("EVENTS", 0, Share::RING_BYTES)];

/// A directory in bpffs: the maps, and a numbered directory of links for each set of programs.
pub struct Pins(pub PathBuf);

impl Pins {
    /// Attaches a new set of programs beside any that are there. Until [`Self::keep_only`], both sets
    /// run, on the same maps, and either can deny.
    pub fn load(&self, parent_cgroup: u64) -> Result<(Ebpf, PathBuf)> {
        let generation = self.generations().iter().map(|(number, _)| number + 1).max().unwrap_or(1);
        let links = self.0.join(format!("links-{generation}"));
        fs::create_dir_all(&links).doing(format_args!("create {}", links.display()))?;
        let loaded = self.attach(&links, parent_cgroup);
        if loaded.is_err() {
            let _ = fs::remove_dir_all(&links);
        }
        Ok((loaded?, links))
    }

    /// Detaches every set of programs but one.
    pub fn keep_only(&self, links: &Path) -> Result<()> {
        for (_, old) in self.generations().iter().filter(|(_, path)| path != links) {
            fs::remove_dir_all(old).doing(format_args!("unpin {}", old.display()))?;
        }
        Ok(())
    }

    fn generations(&self) -> Vec<(u64, PathBuf)> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Some((entry.file_name().to_str()?.strip_prefix("links-")?.parse().ok()?, entry.path())))
            .collect()
    }

    fn attach(&self, links: &Path, parent_cgroup: u64) -> Result<Ebpf> {
        let bytes = fs::read(host::BTF).doing(format_args!("read {}", host::BTF))?;
        let btf = Btf::parse(&bytes).ok_or_else(|| Error(format!("{} is not BTF that agsh can read", host::BTF)))?;
        let layout = Layout::resolve(|source| resolve(&btf, source, parent_cgroup))?;
        let kernel_types = aya::Btf::parse(&bytes, aya::Endianness::default()).doing("parse the kernel's BTF")?;

        self.check_pinned_maps()?;
        let mut loader = EbpfLoader::new();
        loader.btf(Some(&kernel_types)).verifier_log_level(VerifierLogLevel::STATS | VerifierLogLevel::DEBUG);
        loader.override_global("LAYOUT", layout.as_bytes(), true);
        for (name, ..) in MAPS {
            loader.map_pin_path(name, self.0.join(name));
        }
        let mut object = loader.load(OBJECT).doing("load the BPF object")?;

        for (hook, program) in object.programs_mut() {
            if btf.hook_arguments(hook).is_none() {
                if OPTIONAL_HOOKS.contains(&hook) {
                    continue;
                }
                return Err(Error(format!("this kernel lacks the LSM hook {hook}")));
            }
            let program: &mut Lsm = program.try_into().doing(format_args!("use {hook} as an LSM program"))?;
            program.load(hook, &kernel_types).doing(format_args!("load the program for {hook}")).map_err(shorten)?;
            let link = program.attach().and_then(|id| program.take_link(id)).doing(format_args!("attach to {hook}"))?;
            FdLink::from(link).pin(links.join(hook)).doing(format_args!("pin the link for {hook}"))?;
            let verified = program.info().ok().and_then(|info| info.verified_instruction_count());
            tracing::debug!(hook, verified, "attached");
        }
        Ok(object)
    }

    /// aya reuses a pinned map without looking at it.
    fn check_pinned_maps(&self) -> Result<()> {
        let tables = self.0.join("TABLES");
        if !tables.exists() {
            let template = TableMap::create(1, 0).doing("create a table")?;
            let entries = u32::try_from(MAX_RUNS).doing("size the map of tables")?;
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
    const KEPT_LINES: usize = 40;
    let lines: Vec<_> = text.lines().collect();
    match lines.len().checked_sub(KEPT_LINES) {
        Some(cut @ 2..) => Error([&lines[..1], &["..."], &lines[cut..]].concat().join("\n")),
        _ => Error(text),
    }
}
