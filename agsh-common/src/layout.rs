//! The offsets of the kernel struct fields that the BPF programs read.
//!
//! rustc cannot emit CO-RE relocations, so the loader looks each field up in the kernel's BTF and stores the results in
//! read-only data. The verifier then treats them as constants and accepts direct loads, which cost a fraction of
//! `bpf_probe_read_kernel`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The value of an [`Source::Optional`] field that the kernel lacks.
pub const ABSENT: u64 = u64::MAX;

/// The offsets of a dentry's fields in every common kernel build. The fast path of the path walk has them as constants,
/// which saves three instructions per load.
pub mod usual_dentry {
    pub const SEQ: u64 = 4;
    pub const PARENT: u64 = 24;
    pub const NAME_LEN: u64 = 36;
    pub const INLINE_NAME: u64 = 56;
}

/// How the loader finds one value of [`Layout`]. A member is `struct.member`, or
/// `struct.member.member` for one inside an embedded struct.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The byte offset of the first of these members that exists.
    Offset(&'static [&'static str]),
    /// A byte offset, or [`ABSENT`].
    Optional(&'static str),
    /// The bit offset of a member that is a bit field in some kernels.
    Bit(&'static str),
    /// The number of arguments that a hook's program receives. The hook's `security_*` function may take different
    /// ones.
    Arguments(&'static str),
    /// The byte offset of an element in an array of 64-bit words.
    Element(&'static str, u64),
    Constant(u64),
    /// A fact about where the services run.
    Placed(fn(&Placement) -> u64),
}

/// Where the services are among the host's cgroups and PID namespaces. Outside a container both levels are zero.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// The id of the cgroup that holds all runs.
    pub parent_cgroup: u64,
    /// The id of its parent, which is the root cgroup or the container's.
    pub top_cgroup: u64,
    /// The depth of `top_cgroup` beneath the host's root cgroup.
    pub top_level: u64,
    /// The depth of the services' PID namespace.
    pub pid_level: u64,
}

/// Returns the source for the processor that agsh is built for.
const fn by_processor(x86_64: Source, arm64: Source) -> Source {
    if cfg!(target_arch = "aarch64") { arm64 } else { x86_64 }
}

macro_rules! layout {
    ($($field:ident: $source:expr,)*) => {
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct Layout {
            $(pub $field: u64,)*
        }

        impl Layout {
            pub const UNSET: Self = Self { $($field: 0,)* };

            pub fn resolve<E>(mut find: impl FnMut(Source) -> Result<u64, E>) -> Result<Self, E> {
                use Source::{Arguments, Bit, Constant, Element, Offset, Optional, Placed};
                Ok(Self { $($field: find($source)?,)* })
            }
        }
    };
}

layout! {
    parent_cgroup: Placed(|place| place.parent_cgroup),
    parent_level: Placed(|place| place.top_level + 1),
    run_level: Placed(|place| place.top_level + 2),
    top_cgroup: Placed(|place| place.top_cgroup),
    top_level: Placed(|place| place.top_level),
    services_pid_level: Placed(|place| place.pid_level),
    execveat_number: by_processor(Constant(322), Constant(281)),
    setattr_arguments: Arguments("inode_setattr"),
    rename_arguments: Arguments("path_rename"),
    mmap_arguments: Arguments("mmap_file"),

    dentry_seq: Offset(&["dentry.d_seq"]),
    dentry_parent: Offset(&["dentry.d_parent"]),
    dentry_name: Offset(&["dentry.d_name.name"]),
    dentry_name_len: Offset(&["dentry.d_name.len"]),
    dentry_inline_name: Offset(&["dentry.d_iname", "dentry.d_shortname"]),
    dentry_inode: Offset(&["dentry.d_inode"]),
    dentry_sb: Offset(&["dentry.d_sb"]),
    inode_mode: Offset(&["inode.i_mode"]),
    inode_flags: Offset(&["inode.i_flags"]),
    inode_links: Offset(&["inode.i_nlink"]),
    inode_number: Offset(&["inode.i_ino"]),
    inode_generation: Offset(&["inode.i_generation"]),
    change_valid: Offset(&["iattr.ia_valid"]),
    change_mode: Offset(&["iattr.ia_mode"]),

    sb_device: Offset(&["super_block.s_dev"]),
    sb_root: Offset(&["super_block.s_root"]),
    sb_flags: Offset(&["super_block.s_flags"]),
    sb_magic: Offset(&["super_block.s_magic"]),
    sb_encoding: Optional("super_block.s_encoding"),
    path_dentry: Offset(&["path.dentry"]),
    file_dentry: Offset(&["file.f_path.dentry"]),
    file_mode: Offset(&["file.f_mode"]),
    file_flags: Offset(&["file.f_flags"]),
    binprm_file: Offset(&["linux_binprm.file"]),
    binprm_interpreter: Offset(&["linux_binprm.interp"]),
    registers_call: by_processor(Offset(&["pt_regs.orig_ax"]), Offset(&["pt_regs.syscallno"])),
    registers_second: by_processor(Offset(&["pt_regs.si"]), Element("pt_regs.regs", 1)),
    registers_third: by_processor(Offset(&["pt_regs.dx"]), Element("pt_regs.regs", 2)),
    fs_directory: Offset(&["fs_struct.pwd.dentry"]),
    task_fs: Offset(&["task_struct.fs"]),
    task_leader: Offset(&["task_struct.group_leader"]),
    task_started: Offset(&["task_struct.start_boottime"]),
    vma_file: Offset(&["vm_area_struct.vm_file"]),
    vma_flags: Offset(&["vm_area_struct.vm_flags"]),

    task_cred: Offset(&["task_struct.cred"]),
    task_real_cred: Offset(&["task_struct.real_cred"]),
    task_personality: Offset(&["task_struct.personality"]),
    task_tgid: Offset(&["task_struct.tgid"]),
    task_id: Offset(&["task_struct.pid"]),
    task_name: Offset(&["task_struct.comm"]),
    task_parent: Offset(&["task_struct.real_parent"]),
    task_signal: Offset(&["task_struct.signal"]),
    task_thread_pid: Offset(&["task_struct.thread_pid"]),
    task_cgroups: Offset(&["task_struct.cgroups"]),
    cred_effective: Offset(&["cred.cap_effective"]),
    signal_pids: Offset(&["signal_struct.pids"]),
    signal_limits: Offset(&["signal_struct.rlim"]),
    signal_threads: Offset(&["signal_struct.live"]),
    task_pid_links: Offset(&["task_struct.pid_links"]),
    pid_tasks: Offset(&["pid.tasks"]),
    pid_level: Offset(&["pid.level"]),
    pid_numbers: Offset(&["pid.numbers"]),
    css_set_cgroup: Offset(&["css_set.dfl_cgrp"]),
    cgroup_level: Offset(&["cgroup.level"]),
    cgroup_ancestors: Offset(&["cgroup.ancestors"]),
    cgroup_node: Offset(&["cgroup.kn"]),
    kernfs_node_id: Offset(&["kernfs_node.id"]),

    socket_sock: Offset(&["socket.sk"]),
    sock_family: Offset(&["sock.__sk_common.skc_family"]),
    sock_state: Offset(&["sock.__sk_common.skc_state"]),
    sock_port: Offset(&["sock.__sk_common.skc_num"]),
    sock_address_v4: Offset(&["sock.__sk_common.skc_rcv_saddr"]),
    sock_address_v6: Optional("sock.__sk_common.skc_v6_rcv_saddr"),
    sock_v6_only: Bit("sock.__sk_common.skc_ipv6only"),
    sock_protocol: Offset(&["sock.sk_protocol"]),
    sock_locks: Bit("sock.sk_userlocks"),
    sock_of_kernel: Bit("sock.sk_kern_sock"),
    sock_cgroup: Offset(&["sock.sk_cgrp_data.cgroup"]),
    sock_peer_port: Offset(&["sock.__sk_common.skc_dport"]),
    sock_peer_v4: Offset(&["sock.__sk_common.skc_daddr"]),
    sock_peer_v6: Optional("sock.__sk_common.skc_v6_daddr"),
    sock_peer_process: Offset(&["sock.sk_peer_pid"]),
    unix_peer: Offset(&["unix_sock.peer"]),
    unix_dentry: Offset(&["unix_sock.path.dentry"]),
    unix_address: Offset(&["unix_sock.addr"]),
    unix_address_len: Offset(&["unix_address.len"]),
    unix_address_name: Offset(&["unix_address.name"]),
    message_name: Offset(&["msghdr.msg_name"]),
    message_name_len: Offset(&["msghdr.msg_namelen"]),
    message_control: Offset(&["msghdr.msg_control"]),
    message_control_len: Offset(&["msghdr.msg_controllen"]),
}

impl Layout {
    /// Whether this kernel's dentries have the offsets in [`usual_dentry`].
    pub fn has_usual_dentry(&self) -> bool {
        use usual_dentry::{INLINE_NAME, NAME_LEN, PARENT, SEQ};
        [self.dentry_seq, self.dentry_parent, self.dentry_name_len, self.dentry_inline_name]
            == [SEQ, PARENT, NAME_LEN, INLINE_NAME]
    }
}
