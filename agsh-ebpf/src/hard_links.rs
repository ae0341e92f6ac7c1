//! Tells the files whose other names a run made from those whose other names could be anywhere.
//!
//! uv, pnpm and `git clone` link files from outside the workspace, and the kernel keeps no list of a file's names.

use aya_ebpf::btf_maps::LruHashMap;
use aya_ebpf::macros::btf_map;

use crate::cage::Cage;
use crate::kernel::{Dentry, Inode, opaque};

/// By run, device and file: the number of links that the file had when the run last added one. A file that is forgotten
/// can no longer be changed in place.
#[btf_map]
static OWN_LINKS: LruHashMap<[u64; 3], u32, { 1 << 14 }> = LruHashMap::new();

/// Whether a change to this file would show under a name that the run did not make.
#[inline(always)]
pub fn is_shared(cage: Cage, dentry: Dentry) -> bool {
    agsh_is_shared(cage.run, dentry.super_block().device().into(), dentry.inode().0) != 0
}

/// For when the run is about to give this file one more name.
#[inline(always)]
pub fn note_link(cage: Cage, dentry: Dentry) {
    agsh_note_link(cage.run, dentry.super_block().device().into(), dentry.inode().0);
}

/// Exported, so that the verifier checks it once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_is_shared(run: u64, device: u64, inode: u64) -> u64 {
    let inode = Inode(inode);
    let links = inode.links();
    if links < 2 || !inode.is_regular() {
        return opaque(0);
    }
    // SAFETY: map values live until the program ends, and every value is a valid number.
    let own = OWN_LINKS.get_ptr([run, device, inode.identity()]).map_or(1, |own| unsafe { *own });
    opaque(u64::from(links > own))
}

/// Exported for the same reason.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_note_link(run: u64, device: u64, inode: u64) -> u64 {
    if agsh_is_shared(run, device, inode) == 0 {
        let inode = Inode(inode);
        let _ = OWN_LINKS.insert([run, device, inode.identity()], inode.links() + 1, 0);
    }
    opaque(0)
}
