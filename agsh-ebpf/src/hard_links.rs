//! Distinguishes files whose extra hard links were all made by the run from files that may have links anywhere.
//!
//! uv, pnpm and `git clone` hard-link files from outside the workspace, and the kernel keeps no list of a file's names.

use aya_ebpf::btf_maps::LruHashMap;
use aya_ebpf::macros::btf_map;

use crate::kernel::{Dentry, Inode, opaque};
use crate::sandbox::Sandbox;

/// Maps a run, a device and an inode to the link count that the file had after the run last linked it. Once its entry
/// is evicted, a file counts as shared, and the run cannot modify it in place.
#[btf_map]
static OWN_LINKS: LruHashMap<[u64; 3], u32, { 1 << 14 }> = LruHashMap::new();

/// Returns whether a change to this file would be visible through a hard link that the run did not make.
#[inline(always)]
pub fn is_shared(sandbox: Sandbox, dentry: Dentry) -> bool {
    agsh_is_shared(sandbox.run, dentry.super_block().device().into(), dentry.inode().0) != 0
}

/// Records that the run is about to add a hard link to this file.
#[inline(always)]
pub fn note_link(sandbox: Sandbox, dentry: Dentry) {
    agsh_note_link(sandbox.run, dentry.super_block().device().into(), dentry.inode().0);
}

/// Implements [`is_shared`]. This is a global BPF function, so the verifier checks it once and not at each call.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_is_shared(run: u64, device: u64, inode: u64) -> u64 {
    let inode = Inode(inode);
    let links = inode.links();
    if links < 2 || !inode.is_regular() {
        return opaque(0);
    }
    // SAFETY: a map value stays allocated until this program returns, and every bit pattern is a valid `u32`.
    let own = OWN_LINKS.get_ptr([run, device, inode.identity()]).map_or(1, |own| unsafe { *own });
    opaque(u64::from(links > own))
}

/// Implements [`note_link`]. This is a global BPF function, so the verifier checks it once and not at each call.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_note_link(run: u64, device: u64, inode: u64) -> u64 {
    if agsh_is_shared(run, device, inode) == 0 {
        let inode = Inode(inode);
        let _ = OWN_LINKS.insert([run, device, inode.identity()], inode.links() + 1, 0);
    }
    opaque(0)
}
