//! Accessors for dentries, inodes, file systems and open files.

use agsh_common::layout::ABSENT;

use super::ordering::Barrier;
use super::primitives::{layout, load, peek};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Dentry(pub u64);

impl Dentry {
    /// On every 64-bit kernel, a name shorter than this is stored inline in the dentry.
    pub const INLINE_NAME: u64 = 32;

    /// Returns the dentry's sequence count. It is odd while a rename is changing the parent or the name, and has a new
    /// value afterwards. Later loads of the parent and the name see at least the renames that the result includes.
    #[inline(always)]
    pub fn seq_before(self, barrier: &mut Barrier) -> u64 {
        barrier.load_first::<0>(self.0 + layout!(dentry_seq))
    }

    /// Like [`Self::seq_before`], but the result includes each rename of which an earlier load has seen a part.
    #[inline(always)]
    pub fn seq_after(self, barrier: &mut Barrier) -> u64 {
        barrier.load_last::<0>(self.0 + layout!(dentry_seq))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        load(self.0 + layout!(dentry_parent))
    }

    #[inline(always)]
    pub fn name_len(self) -> u64 {
        load::<u32>(self.0 + layout!(dentry_name_len)).into()
    }

    /// Returns eight bytes of the name, starting at `offset`. Names are word-aligned, so a word that starts inside a
    /// name can be read in full.
    #[inline(always)]
    pub fn name_word(self, offset: u64, name_len: u64) -> u64 {
        if offset == 0 && name_len < Self::INLINE_NAME { self.inline_word() } else { peek(self.name() + offset) }
    }

    /// Returns the first eight bytes of the inline name buffer. They are meaningless if the name is too long to be
    /// stored inline.
    #[inline(always)]
    pub fn inline_word(self) -> u64 {
        load(self.0 + layout!(dentry_inline_name))
    }

    /// Returns the address of the name's bytes.
    #[inline(always)]
    pub fn name(self) -> u64 {
        peek(self.0 + layout!(dentry_name))
    }

    /// Returns the addresses of the parent and of the name, and the name's length, for a dentry that the verifier knows
    /// only as a number. In the usual layout they lie together, and take one helper call.
    #[inline(always)]
    pub fn peek_link(self) -> (u64, u64, u64) {
        let (parent, len, name) = (layout!(dentry_parent), layout!(dentry_name_len), layout!(dentry_name));
        if len == parent + 12 && name == parent + 16 {
            let [parent, hash_and_len, name] = peek::<[u64; 3]>(self.0 + parent);
            return (parent, name, hash_and_len >> 32);
        }
        (peek(self.0 + parent), peek(self.0 + name), peek::<u32>(self.0 + len).into())
    }

    #[inline(always)]
    pub fn inode(self) -> Inode {
        Inode(peek(self.0 + layout!(dentry_inode)))
    }

    #[inline(always)]
    pub fn super_block(self) -> SuperBlock {
        load(self.0 + layout!(dentry_sb))
    }
}

/// A `struct inode`. It is read only with [`peek`], because the pointer may be null and kernels differ on whether the
/// verifier knows that.
#[derive(Clone, Copy)]
pub struct Inode(pub u64);

impl Inode {
    /// Returns the file type and permission bits, or zero if the dentry is negative (the name does not exist yet).
    #[inline(always)]
    pub fn mode(self) -> u16 {
        peek(self.0 + layout!(inode_mode))
    }

    #[inline(always)]
    fn kind(self) -> u16 {
        self.mode() & 0o170_000
    }

    /// Returns the file's number of hard links.
    #[inline(always)]
    pub fn links(self) -> u32 {
        peek(self.0 + layout!(inode_links))
    }

    #[inline(always)]
    pub fn is_directory(self) -> bool {
        self.kind() == 0o040_000
    }

    #[inline(always)]
    pub fn is_regular(self) -> bool {
        self.kind() == 0o100_000
    }

    #[inline(always)]
    pub fn is_regular_or_directory(self) -> bool {
        matches!(self.kind(), 0o100_000 | 0o040_000)
    }

    #[inline(always)]
    pub fn folds_case(self) -> bool {
        const S_CASEFOLD: u32 = 1 << 15;
        peek::<u32>(self.0 + layout!(inode_flags)) & S_CASEFOLD != 0
    }

    /// Returns a number that identifies this file on its device, made from the inode number and the generation.
    #[inline(always)]
    pub fn identity(self) -> u64 {
        let generation = u64::from(peek::<u32>(self.0 + layout!(inode_generation)));
        peek::<u64>(self.0 + layout!(inode_number)) ^ generation << 32
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct SuperBlock(u64);

impl SuperBlock {
    #[inline(always)]
    pub fn device(self) -> u32 {
        load(self.0 + layout!(sb_device))
    }

    #[inline(always)]
    pub fn root(self) -> Dentry {
        load(self.0 + layout!(sb_root))
    }

    /// Returns whether this is a kernel-internal file system, such as those for pipes, memfds and pidfds.
    #[inline(always)]
    pub fn is_internal(self) -> bool {
        const SB_KERNMOUNT: u64 = 1 << 22;
        const SB_NOUSER: u64 = 1 << 31;
        load::<u64>(self.0 + layout!(sb_flags)) & (SB_KERNMOUNT | SB_NOUSER) != 0
    }

    #[inline(always)]
    pub fn is_proc(self) -> bool {
        load::<u64>(self.0 + layout!(sb_magic)) == 0x9fa0
    }

    /// Returns a non-zero value if the file system can have case-insensitive directories.
    #[inline(always)]
    pub fn encoding(self) -> u64 {
        let offset = layout!(sb_encoding);
        if offset == ABSENT { 0 } else { u64::from(load::<u64>(self.0 + offset) != 0) }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct File(pub u64);

impl File {
    #[inline(always)]
    pub fn dentry(self) -> Dentry {
        load(self.0 + layout!(file_dentry))
    }

    #[inline(always)]
    pub fn mode(self) -> u32 {
        load(self.0 + layout!(file_mode))
    }

    #[inline(always)]
    pub fn flags(self) -> u32 {
        load(self.0 + layout!(file_flags))
    }
}
