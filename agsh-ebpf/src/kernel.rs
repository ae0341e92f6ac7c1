//! Accessors for kernel objects, and the load and loop primitives that they are built on.
//!
//! There are two ways to read kernel memory. [`load`] is one instruction, and needs a pointer whose type the verifier
//! has tracked from a hook's argument. [`peek`] is a helper call, and accepts any address. Both return zero for memory
//! that cannot be read, and neither can fault.
//!
//! All supported verifiers treat an integer field as a scalar, and allow a plain pointer to a struct to be followed.
//! They differ on any other pointer. From Linux 6.17 a `char *` or `void *` is a memory pointer and not a scalar. A
//! pointer that a Clang build tags as `__rcu`, or that the verifier lists as possibly null, allows no arithmetic. So
//! [`load`] reads only integers and plain struct pointers, and a nullable pointer only if the next step is to compare
//! it with zero. Everything else is read by [`peek`], whose result is a scalar to every verifier.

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

/// Reads one field of [`LAYOUT`], which the loader fills in. The value is a constant to the verifier, but unknown to
/// the compiler.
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
    // SAFETY: the verifier rejects the program unless the address is that of a field of a type that it knows, and the
    // kernel turns a fault in this load into a result of zero.
    unsafe { read_volatile(address as *const T) }
}

#[inline(always)]
pub fn peek<T: Copy + Default>(address: u64) -> T {
    let mut value = T::default();
    // SAFETY: the helper writes exactly `size_of::<T>()` bytes, and every `T` that is used here consists of integers.
    unsafe { helper::bpf_probe_read_kernel((&raw mut value).cast(), size_of::<T>() as u32, address as *const c_void) };
    value
}

/// Hides what the compiler knows about `value`, so that it keeps a check that the verifier needs.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    // SAFETY: `value` is a live, aligned local variable.
    unsafe { read_volatile(&raw const value) }
}

/// Returns a zero whose value the verifier does not know. Linux 6.1 checks a loop's body once, with the values that the
/// loop state has on entry, and then removes the branches that it did not see taken. So every field that a loop changes
/// must be initialized from a value that is derived from this one.
#[inline(always)]
pub fn unknown_zero() -> u64 {
    let unknown = u64::from(load::<u32>(Task::current().0 + layout!(task_tgid)));
    let zero = opaque(unknown) ^ unknown;
    zero << 32 | zero
}

/// Makes the verifier forget what it knows about `result`. Linux 6.12 checks the code after a loop once for each
/// distinct set of bounds that the loop's result can have, and this reduces those sets to one.
#[inline(always)]
pub fn forget(result: u64) -> u64 {
    result ^ unknown_zero()
}

/// The state of a `bpf_loop` loop, whose body the verifier checks once regardless of the number of iterations.
pub trait Loop: Sized {
    /// Runs one iteration, and returns whether the loop continues.
    fn step(&mut self, index: u64) -> bool;

    #[inline(always)]
    fn run(&mut self, times: u32) {
        extern "C" fn callback<L: Loop>(index: u64, state: &mut L) -> u64 {
            // The verifier of Linux 6.1 requires proof that the callback returns 0 or 1.
            opaque(u64::from(!state.step(index))) & 1
        }
        // SAFETY: the helper passes `self` only to `callback`, and keeps neither after it returns.
        unsafe { helper::bpf_loop(times, callback::<Self> as *mut c_void, core::ptr::from_mut(self).cast(), 0) };
    }
}

/// Reads a hook's argument. The read is volatile because the compiler could otherwise merge two reads into one with a
/// computed offset, which the verifier rejects.
#[inline(always)]
pub fn argument(context: &LsmContext, index: u64) -> u64 {
    load(context.as_ptr() as u64 + 8 * index)
}

/// Returns whether a pointer argument is null. From Linux 6.2, the verifier assumes that most arguments are non-null
/// and removes a plain comparison, so this reads the argument as a scalar.
#[inline(always)]
pub fn argument_is_null(context: &LsmContext, index: u64) -> bool {
    peek::<u64>(context.as_ptr() as u64 + 8 * index) == 0
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Dentry(pub u64);

impl Dentry {
    /// On every 64-bit kernel, a name shorter than this is stored inline in the dentry.
    pub const INLINE_NAME: u64 = 32;

    /// Returns the dentry's sequence count. It is odd while a rename is changing the parent or the name, and has a new
    /// value afterwards.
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

#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helper::bpf_get_current_task_btf() } as u64)
    }

    /// Like [`Self::current`], but the result is a scalar to the verifier, which a loop's state can hold.
    #[inline(always)]
    pub fn current_address() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helper::bpf_get_current_task() })
    }

    /// Returns the first thread of the task's process.
    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(peek(self.0 + layout!(task_leader)))
    }

    /// Returns when the task began, on `CLOCK_BOOTTIME`.
    #[inline(always)]
    pub fn started(self) -> u64 {
        peek(self.0 + layout!(task_started))
    }

    /// Returns whether a stacked file system, such as overlayfs, is accessing its layers with its mounter's
    /// credentials. The system call that caused this access has been checked already. A run cannot fake this state: it
    /// has no capability, no user namespace to gain one in, and no `io_uring` to borrow credentials with.
    #[inline(always)]
    pub fn acts_for_a_mounter(self) -> bool {
        const CAP_SYS_ADMIN: u32 = 1 << 21;
        let cred: u64 = peek(self.0 + layout!(task_cred));
        cred != peek::<u64>(self.0 + layout!(task_real_cred))
            && peek::<u32>(cred + layout!(cred_effective)) & CAP_SYS_ADMIN != 0
    }

    /// Returns whether the task has the personality `READ_IMPLIES_EXEC`, which makes its readable mappings executable.
    #[inline(always)]
    pub fn reading_implies_exec(self) -> bool {
        const READ_IMPLIES_EXEC: u32 = 0x40_0000;
        load::<u32>(self.0 + layout!(task_personality)) & READ_IMPLIES_EXEC != 0
    }

    /// Returns the process id in the host's PID namespace.
    #[inline(always)]
    pub fn tgid(self) -> u32 {
        peek(self.0 + layout!(task_tgid))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(peek(self.0 + layout!(task_parent)))
    }

    /// Returns the thread id in the run's PID namespace.
    #[inline(always)]
    pub fn local_thread(self) -> u32 {
        local_number(peek(self.0 + layout!(task_thread_pid)))
    }

    /// Returns the thread id in the host's PID namespace.
    #[inline(always)]
    pub fn thread(self) -> u32 {
        peek(self.0 + layout!(task_id))
    }

    /// Returns the address of the task's name, which has 16 bytes.
    #[inline(always)]
    pub fn name(self) -> u64 {
        self.0 + layout!(task_name)
    }

    /// Returns the session id in the run's PID namespace.
    #[inline(always)]
    pub fn local_session(self) -> u32 {
        const PIDTYPE_SID: u64 = 3;
        local_number(self.pid_of_type(PIDTYPE_SID))
    }

    /// Returns the id of the process group in the host's PID namespace.
    #[inline(always)]
    pub fn group(self) -> u32 {
        const PIDTYPE_PGID: u64 = 2;
        peek(self.pid_of_type(PIDTYPE_PGID) + layout!(pid_numbers))
    }

    #[inline(always)]
    pub fn process(self) -> Process {
        Process(peek(self.0 + layout!(task_signal)))
    }

    /// Returns the address of a `struct pid`.
    #[inline(always)]
    fn pid_of_type(self, kind: u64) -> u64 {
        self.process().pid_of_type(kind)
    }

    #[inline(always)]
    pub fn run(self) -> u64 {
        run_of_cgroup(peek(peek::<u64>(self.0 + layout!(task_cgroups)) + layout!(css_set_cgroup)))
    }
}

/// A `struct signal_struct`, which the threads of a process share and which lasts through an exec. It is read only with
/// [`peek`], so using the address of a freed one is safe.
#[derive(Clone, Copy)]
pub struct Process(pub u64);

impl Process {
    #[inline(always)]
    fn pid_of_type(self, kind: u64) -> u64 {
        peek(self.0 + layout!(signal_pids) + 8 * kind)
    }

    #[inline(always)]
    pub fn hard_limit(self, resource: u32) -> u64 {
        peek(self.0 + layout!(signal_limits) + 16 * u64::from(resource) + 8)
    }

    /// Returns whether this is still the process with the id `tgid`, and it has not exited.
    #[inline(always)]
    pub fn lives_as(self, tgid: u64) -> bool {
        const PIDTYPE_TGID: u64 = 1;
        u64::from(peek::<u32>(self.pid_of_type(PIDTYPE_TGID) + layout!(pid_numbers))) == tgid
            && peek::<u32>(self.0 + layout!(signal_threads)) != 0
    }
}

/// Returns the number that a `struct pid` has in its innermost PID namespace.
#[inline(always)]
fn local_number(pid: u64) -> u32 {
    const SIZE_OF_UPID: u64 = 16;
    peek(pid + layout!(pid_numbers) + SIZE_OF_UPID * u64::from(peek::<u32>(pid + layout!(pid_level))))
}

/// Returns the id of the ancestor of `cgroup` at the depth of the runs' cgroups, or zero if `cgroup` is not that deep.
#[inline(always)]
fn run_of_cgroup(cgroup: u64) -> u64 {
    const RUN_LEVEL: u64 = PARENT_LEVEL as u64 + 1;
    if u64::from(peek::<u32>(cgroup + layout!(cgroup_level))) < RUN_LEVEL {
        return 0;
    }
    let ancestor: u64 = peek(cgroup + layout!(cgroup_ancestors) + 8 * RUN_LEVEL);
    peek(peek::<u64>(ancestor + layout!(cgroup_node)) + layout!(kernfs_node_id))
}

/// A `struct sock`. It is read only with [`peek`], so using the address of a freed socket is safe.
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

    /// Returns the local port, which is zero before the socket is bound and after it is closed.
    #[inline(always)]
    pub fn port(self) -> u16 {
        peek(self.0 + layout!(sock_port))
    }

    /// Returns the local address that the socket is bound to.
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

    /// Returns whether the local address was given to `bind` and not chosen by the kernel.
    #[inline(always)]
    pub fn chose_address(self) -> bool {
        self.bits(layout!(sock_locks)) & 4 != 0
    }

    #[inline(always)]
    pub fn chose_port(self) -> bool {
        self.bits(layout!(sock_locks)) & 8 != 0
    }

    /// Returns whether this is a kernel socket, such as one that a network file system uses.
    #[inline(always)]
    pub fn belongs_to_the_kernel(self) -> bool {
        self.bits(layout!(sock_of_kernel)) & 1 != 0
    }

    /// Returns the address and the port that the socket is connected to.
    #[inline(always)]
    pub fn peer(self) -> (Address, u16) {
        let address = if self.family() == Self::AF_INET6 {
            peek_v6(self.0.wrapping_add(layout!(sock_peer_v6)))
        } else {
            peek_v4(self.0 + layout!(sock_peer_v4))
        };
        (address, u16::from_be(peek(self.0 + layout!(sock_peer_port))))
    }

    /// Returns the process that listens on a Unix socket, or that is at its other end. If that process has exited, the
    /// result belongs to no run.
    #[inline(always)]
    pub fn peer_process(self) -> Task {
        let link: u64 = peek(peek::<u64>(self.0 + layout!(sock_peer_process)) + layout!(pid_tasks));
        Task(link.wrapping_sub(layout!(task_pid_links)))
    }

    /// Returns the cgroup id of the run that created the socket.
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
