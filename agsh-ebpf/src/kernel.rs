//! Kernel objects, and the loops and loads that reach them.
//!
//! There are two ways to read. [`load`] is one instruction, and needs a pointer whose type the verifier
//! has followed from a hook's argument. [`peek`] is a helper call, and takes any address. Both give
//! zero for memory that cannot be read, and neither can fault.
//!
//! Verifiers agree that an integer field is a number, and that a plain pointer to a struct can be followed. They
//! differ on any other pointer: from 6.17 a `char *` or `void *` is memory and no longer a number, and one that a
//! Clang build tags as `__rcu`, or that a verifier lists as possibly null, takes no arithmetic. So [`load`] reads
//! only the first two kinds, and a pointer that can be null only if the next step is to compare it with zero. All
//! else is read by [`peek`], whose result is a number to every verifier.

use core::ffi::c_void;
use core::ptr::read_volatile;

use agsh_common::layout::{ABSENT, Layout};
use agsh_common::net::Address;
use agsh_common::run::PARENT_LEVEL;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::programs::LsmContext;
use aya_ebpf::{EbpfContext as _, Global};

#[unsafe(no_mangle)]
pub static LAYOUT: Global<Layout> = Global::new(Layout::UNSET);

/// One value of [`LAYOUT`]: a constant to the verifier, and unknown to the compiler.
macro_rules! layout {
    ($field:ident) => {
        $crate::kernel::load::<u64>(
            &raw const $crate::kernel::LAYOUT as u64
                + core::mem::offset_of!(agsh_common::layout::Layout, $field) as u64,
        )
    };
}
pub(crate) use layout;

#[inline(always)]
pub fn load<T: Copy>(address: u64) -> T {
    // SAFETY: the verifier refuses the program unless this is a field of a type that it knows, and
    // the kernel turns a fault here into a zero.
    unsafe { read_volatile(address as *const T) }
}

#[inline(always)]
pub fn peek<T: Copy + Default>(address: u64) -> T {
    let mut value = T::default();
    // SAFETY: the helper writes exactly `size_of::<T>()` bytes, and `T` is only ever plain numbers.
    unsafe { helper::bpf_probe_read_kernel((&raw mut value).cast(), size_of::<T>() as u32, address as *const c_void) };
    value
}

/// Hides what the compiler knows about `value`, so that it keeps a check that the verifier needs.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    // SAFETY: a read of a local.
    unsafe { read_volatile(&raw const value) }
}

/// A zero that the verifier cannot predict. 6.1 checks a loop's body once, with the values that the
/// state has on entry, and then removes the branches that it did not see taken. So every field that
/// a loop changes must start from a value built on this one.
#[inline(always)]
pub fn unknown_zero() -> u64 {
    let unknown = u64::from(load::<u32>(Task::current().0 + layout!(task_tgid)));
    let zero = opaque(unknown) ^ unknown;
    zero << 32 | zero
}

/// Hides a result from the verifier. 6.12 checks all that follows a loop once for each different thing
/// that it can tell about the loop's result, and this leaves it only one.
#[inline(always)]
pub fn forget(result: u64) -> u64 {
    result ^ unknown_zero()
}

/// A loop that the verifier checks once, however often it runs.
pub trait Loop: Sized {
    /// Returns whether to go on.
    fn step(&mut self, index: u64) -> bool;

    #[inline(always)]
    fn run(&mut self, times: u32) {
        extern "C" fn callback<L: Loop>(index: u64, state: &mut L) -> u64 {
            // 6.1 wants to see 0 or 1 here.
            opaque(u64::from(!state.step(index))) & 1
        }
        // SAFETY: the helper calls `callback` with `self`, only until it returns.
        unsafe { helper::bpf_loop(times, callback::<Self> as *mut c_void, core::ptr::from_mut(self).cast(), 0) };
    }
}

/// A hook's argument. The read is volatile, because the verifier refuses one that the compiler has
/// merged with another into a computed offset.
#[inline(always)]
pub fn argument(context: &LsmContext, index: u64) -> u64 {
    load(context.as_ptr() as u64 + 8 * index)
}

/// Whether a pointer argument is null. From 6.2 on, the verifier takes most for valid and removes a plain
/// comparison, so this reads the argument as a number.
#[inline(always)]
pub fn argument_is_null(context: &LsmContext, index: u64) -> bool {
    peek::<u64>(context.as_ptr() as u64 + 8 * index) == 0
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Dentry(pub u64);

impl Dentry {
    /// Names shorter than this lie within the dentry on every 64-bit kernel.
    pub const INLINE_NAME: u64 = 32;

    /// Odd while a rename is changing the parent or the name, and different afterwards.
    #[inline(always)]
    pub fn seq(self) -> u64 {
        load::<u32>(self.0 + layout!(dentry_seq)).into()
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        load(self.0 + layout!(dentry_parent))
    }

    #[inline(always)]
    pub fn name_len(self) -> u64 {
        load::<u32>(self.0 + layout!(dentry_name_len)).into()
    }

    /// Eight bytes of the name. Names are aligned, so a word that starts within one can be read whole.
    #[inline(always)]
    pub fn name_word(self, offset: u64, name_len: u64) -> u64 {
        if offset == 0 && name_len < Self::INLINE_NAME { self.inline_word() } else { peek(self.name() + offset) }
    }

    /// The start of the name, unless that is too long to lie within the dentry.
    #[inline(always)]
    pub fn inline_word(self) -> u64 {
        load(self.0 + layout!(dentry_inline_name))
    }

    /// The name's address.
    #[inline(always)]
    pub fn name(self) -> u64 {
        peek(self.0 + layout!(dentry_name))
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

/// It is only peeked at: it may be null, and kernels differ on whether the verifier knows that.
#[derive(Clone, Copy)]
pub struct Inode(pub u64);

impl Inode {
    /// Zero for a name that does not exist yet.
    #[inline(always)]
    pub fn mode(self) -> u16 {
        peek(self.0 + layout!(inode_mode))
    }

    #[inline(always)]
    fn kind(self) -> u16 {
        self.mode() & 0o170_000
    }

    /// How many hard links it has.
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
    pub fn folds_case(self) -> bool {
        const S_CASEFOLD: u32 = 1 << 15;
        peek::<u32>(self.0 + layout!(inode_flags)) & S_CASEFOLD != 0
    }

    /// Tells this file from the others on its device.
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

    /// Whether the kernel mounted it for itself: pipes, memory files, process descriptors.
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

    /// Non-zero if some of its directories may fold case.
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

#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helper::bpf_get_current_task_btf() } as u64)
    }

    /// Whether a stacked file system, such as overlayfs, is reaching its layers with its mounter's
    /// credentials. The call that it serves has been checked already. A run cannot fake this: it has
    /// no capability, no user namespace to gain one in, and no `io_uring` to borrow credentials with.
    #[inline(always)]
    pub fn acts_for_a_mounter(self) -> bool {
        const CAP_SYS_ADMIN: u32 = 1 << 21;
        let cred: u64 = peek(self.0 + layout!(task_cred));
        cred != peek::<u64>(self.0 + layout!(task_real_cred))
            && peek::<u32>(cred + layout!(cred_effective)) & CAP_SYS_ADMIN != 0
    }

    /// Whether the kernel makes each of its readable mappings executable too.
    #[inline(always)]
    pub fn reading_implies_exec(self) -> bool {
        const READ_IMPLIES_EXEC: u32 = 0x40_0000;
        load::<u32>(self.0 + layout!(task_personality)) & READ_IMPLIES_EXEC != 0
    }

    /// The process id on the host.
    #[inline(always)]
    pub fn tgid(self) -> u32 {
        peek(self.0 + layout!(task_tgid))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(peek(self.0 + layout!(task_parent)))
    }

    /// The thread's id, as the run sees it.
    #[inline(always)]
    pub fn local_thread(self) -> u32 {
        local_number(peek(self.0 + layout!(task_thread_pid)))
    }

    /// The session's id, as the run sees it.
    #[inline(always)]
    pub fn local_session(self) -> u32 {
        const PIDTYPE_SID: u64 = 3;
        local_number(peek(peek::<u64>(self.0 + layout!(task_signal)) + layout!(signal_pids) + 8 * PIDTYPE_SID))
    }

    #[inline(always)]
    pub fn run(self) -> u64 {
        run_of_cgroup(peek(peek::<u64>(self.0 + layout!(task_cgroups)) + layout!(css_set_cgroup)))
    }
}

/// The number of a `struct pid` in its innermost namespace.
#[inline(always)]
fn local_number(pid: u64) -> u32 {
    const SIZE_OF_UPID: u64 = 16;
    peek(pid + layout!(pid_numbers) + SIZE_OF_UPID * u64::from(peek::<u32>(pid + layout!(pid_level))))
}

/// The id of the ancestor of `cgroup` at the level of runs, or zero.
#[inline(always)]
fn run_of_cgroup(cgroup: u64) -> u64 {
    const RUN_LEVEL: u64 = PARENT_LEVEL as u64 + 1;
    if u64::from(peek::<u32>(cgroup + layout!(cgroup_level))) < RUN_LEVEL {
        return 0;
    }
    let ancestor: u64 = peek(cgroup + layout!(cgroup_ancestors) + 8 * RUN_LEVEL);
    peek(peek::<u64>(ancestor + layout!(cgroup_node)) + layout!(kernfs_node_id))
}

/// A `struct sock`. It is only peeked at, so a stale address is safe to ask about.
#[derive(Clone, Copy)]
pub struct Sock(pub u64);

impl Sock {
    pub const AF_UNIX: u16 = 1;
    pub const AF_INET: u16 = 2;
    pub const AF_INET6: u16 = 10;
    pub const IPPROTO_TCP: u16 = 6;
    pub const IPPROTO_UDP: u16 = 17;

    #[inline(always)]
    pub fn of_socket(socket: u64) -> Self {
        Self(peek(socket + layout!(socket_sock)))
    }

    #[inline(always)]
    pub fn family(self) -> u16 {
        peek(self.0 + layout!(sock_family))
    }

    #[inline(always)]
    pub fn is_ip(self) -> bool {
        matches!(self.family(), Self::AF_INET | Self::AF_INET6)
    }

    #[inline(always)]
    pub fn protocol(self) -> u16 {
        peek(self.0 + layout!(sock_protocol))
    }

    #[inline(always)]
    pub fn is_listening(self) -> bool {
        const TCP_LISTEN: u8 = 10;
        peek::<u8>(self.0 + layout!(sock_state)) == TCP_LISTEN
    }

    #[inline(always)]
    pub fn is_connected(self) -> bool {
        const TCP_ESTABLISHED: u8 = 1;
        peek::<u8>(self.0 + layout!(sock_state)) == TCP_ESTABLISHED
    }

    /// Zero before it is bound and after it is closed.
    #[inline(always)]
    pub fn port(self) -> u16 {
        peek(self.0 + layout!(sock_port))
    }

    /// The address that it is bound to.
    #[inline(always)]
    pub fn address(self) -> Address {
        if self.family() == Self::AF_INET6 {
            peek_v6(self.0.wrapping_add(layout!(sock_address_v6)))
        } else {
            peek_v4(self.0 + layout!(sock_address_v4))
        }
    }

    #[inline(always)]
    fn bits(self, bit_offset: u64) -> u8 {
        peek::<u8>(self.0 + bit_offset / 8) >> (bit_offset % 8)
    }

    #[inline(always)]
    pub fn is_v6_only(self) -> bool {
        self.bits(layout!(sock_v6_only)) & 1 != 0
    }

    /// Whether `bind` named its address, as opposed to the kernel choosing one.
    #[inline(always)]
    pub fn chose_address(self) -> bool {
        self.bits(layout!(sock_locks)) & 4 != 0
    }

    #[inline(always)]
    pub fn chose_port(self) -> bool {
        self.bits(layout!(sock_locks)) & 8 != 0
    }

    /// Whether the kernel uses it for itself, as a network file system does.
    #[inline(always)]
    pub fn belongs_to_the_kernel(self) -> bool {
        self.bits(layout!(sock_of_kernel)) & 1 != 0
    }

    /// The run that made it.
    #[inline(always)]
    pub fn run(self) -> u64 {
        run_of_cgroup(peek(self.0 + layout!(sock_cgroup)))
    }
}

#[inline(always)]
pub fn peek_v4(address: u64) -> Address {
    Address::v4(u32::from_be(peek(address)))
}

#[inline(always)]
pub fn peek_v6(address: u64) -> Address {
    let [high, low] = peek::<[u64; 2]>(address);
    Address { high: u64::from_be(high), low: u64::from_be(low) }
}
