//! The `bpf(2)` commands that aya does not offer, or offers only while it keeps every program in memory.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_insn, bpf_prog_info, bpf_prog_type};
use nix::errno::Errno;

use crate::{fd, usage};

/// How often a load is attempted. The verifier aborts with `EAGAIN` when a signal is pending.
const MAX_LOAD_TRIES: usize = 5;
/// The size of the log buffer, which must hold the verifier's error message and its statistics.
const LOG_BYTES: usize = 64 << 10;
/// The log level at which the verifier writes its error and statistics, but no trace of each instruction.
pub const LOG_WITHOUT_TRACE: u32 = 4;

/// # Safety
///
/// `attributes` must be a prefix of the member of `union bpf_attr` that `command` takes, with no padding, and each
/// address in it must be valid for what the command does there.
unsafe fn call<T>(command: bpf_cmd, attributes: &mut T) -> libc::c_long {
    // SAFETY: the kernel accesses only the `size_of::<T>()` bytes of `attributes`, which is exclusively borrowed, and
    // the addresses in it, which this function's contract requires to be valid for `command`.
    unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_int, std::ptr::from_mut(attributes), size_of::<T>()) }
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

/// Creates a hash of maps with `u64` keys, whose inner maps have the same type and sizes as `template`.
///
/// aya would derive the template from the object's BTF, and Linux 6.1 then rejects every inner map that was created
/// without that BTF.
pub fn create_hash_of_maps(template: BorrowedFd<'_>, max_entries: u32) -> nix::Result<OwnedFd> {
    const BPF_MAP_TYPE_HASH_OF_MAPS: u32 = 13;
    const BPF_F_NO_PREALLOC: u32 = 1;
    let key_size = 8;
    let value_size = 4;
    let mut attributes =
        [BPF_MAP_TYPE_HASH_OF_MAPS, key_size, value_size, max_entries, BPF_F_NO_PREALLOC, number(template)];
    // SAFETY: the attributes are the first six fields of `BPF_MAP_CREATE` and hold no address. On success the command
    // returns a new fd.
    unsafe { fd::owned(call(bpf_cmd::BPF_MAP_CREATE, &mut attributes)) }
}

/// Attaches a socket filter program, which then decides on each packet that arrives for `socket`.
pub fn attach_filter(socket: BorrowedFd<'_>, program: BorrowedFd<'_>) -> nix::Result<()> {
    let program = program.as_raw_fd();
    // SAFETY: the kernel reads four bytes, and `program` is a live four-byte integer.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_BPF, (&raw const program).cast(), 4)
    };
    Errno::result(result).map(drop)
}

/// Loads an object's BTF type information, which its programs then refer to.
pub fn load_btf(bytes: &[u8]) -> nix::Result<OwnedFd> {
    // The words are the address of the data, the address of a log (none), and the two 32-bit sizes.
    let mut attributes = [bytes.as_ptr() as u64, 0, bytes.len() as u64];
    // SAFETY: the only address is that of `bytes`, which is passed with its length and only read. On success the
    // command returns a new fd.
    unsafe { fd::owned(call(bpf_cmd::BPF_BTF_LOAD, &mut attributes)) }
}

/// A BPF program whose relocations have all been applied.
pub struct Program<'a> {
    pub name: &'a str,
    pub kind: bpf_prog_type,
    pub license: &'a CStr,
    pub instructions: &'a [bpf_insn],
    pub target: Option<Target<'a>>,
}

/// The kernel function that a program attaches to, and the BTF that the kernel requires for such a program.
pub struct Target<'a> {
    pub attach_type: bpf_attach_type,
    /// The function's type id in the kernel's BTF.
    pub function_id: u32,
    pub btf: BorrowedFd<'a>,
    /// A `struct bpf_func_info` for each function of the program.
    pub functions: &'a [u8],
}

/// The error from loading a program.
pub struct NotLoaded {
    pub errno: Errno,
    /// The verifier's log. It is empty if the load failed before verification.
    pub log: String,
}

#[derive(Default)]
#[repr(C)]
struct LoadAttributes {
    prog_type: u32,
    insn_cnt: u32,
    insns: u64,
    license: u64,
    log_level: u32,
    log_size: u32,
    log_buf: u64,
    kern_version: u32,
    prog_flags: u32,
    prog_name: [u8; 16],
    prog_ifindex: u32,
    expected_attach_type: u32,
    prog_btf_fd: u32,
    func_info_rec_size: u32,
    func_info: u64,
    func_info_cnt: u32,
    line_info_rec_size: u32,
    line_info: u64,
    line_info_cnt: u32,
    attach_btf_id: u32,
}

impl Program<'_> {
    #[expect(clippy::cast_possible_truncation, reason = "a program and its log are far smaller than 4 GiB")]
    pub fn load(&self) -> Result<OwnedFd, NotLoaded> {
        const FUNCTION_BYTES: usize = 8;
        let mut log = vec![0_u8; LOG_BYTES];
        let mut attributes = LoadAttributes {
            prog_type: self.kind as u32,
            insn_cnt: self.instructions.len() as u32,
            insns: self.instructions.as_ptr() as u64,
            license: self.license.as_ptr() as u64,
            log_level: LOG_WITHOUT_TRACE,
            log_size: LOG_BYTES as u32,
            log_buf: log.as_mut_ptr() as u64,
            ..LoadAttributes::default()
        };
        // The name is truncated so that it stays NUL-terminated.
        let name_len = self.name.len().min(attributes.prog_name.len() - 1);
        attributes.prog_name[..name_len].copy_from_slice(&self.name.as_bytes()[..name_len]);
        if let Some(target) = &self.target {
            attributes.expected_attach_type = target.attach_type as u32;
            attributes.attach_btf_id = target.function_id;
            attributes.prog_btf_fd = number(target.btf);
            attributes.func_info_rec_size = FUNCTION_BYTES as u32;
            attributes.func_info = target.functions.as_ptr() as u64;
            attributes.func_info_cnt = (target.functions.len() / FUNCTION_BYTES) as u32;
        }
        // SAFETY: `license` is NUL-terminated, and every other address is passed with the size of its buffer. All the
        // buffers outlive the call. On success the command returns a new fd.
        let load = || unsafe { fd::owned(call(bpf_cmd::BPF_PROG_LOAD, &mut attributes)) };
        let mut tries = std::iter::repeat_with(load).take(MAX_LOAD_TRIES);
        let loaded = tries.find(|result| !matches!(result, Err(Errno::EAGAIN))).unwrap_or(Err(Errno::EAGAIN));
        loaded.map_err(|errno| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
            NotLoaded { errno, log }
        })
    }
}

/// Attaches a program to the function that it was loaded for, and returns the link.
pub fn attach_to_target(program: BorrowedFd<'_>) -> nix::Result<OwnedFd> {
    // The words are the address of a tracepoint's name (none) and the program's fd.
    let mut attributes = [0, u64::from(number(program))];
    // SAFETY: the only address in the attributes is null. On success the command returns a new fd.
    unsafe { fd::owned(call(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes)) }
}

/// Makes the kernel drop every packet that a socket of the cgroup sends. That lasts until the last of them is freed,
/// even if the cgroup is removed before.
pub fn drop_all_packets(cgroup: BorrowedFd<'_>) -> nix::Result<()> {
    const SET_REGISTER: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    let instruction =
        |code| bpf_insn { code, _bitfield_align_1: [], _bitfield_1: bpf_insn::new_bitfield_1(0, 0), off: 0, imm: 0 };
    let returns_zero = Program {
        name: "agsh_drop_all",
        kind: bpf_prog_type::BPF_PROG_TYPE_CGROUP_SKB,
        license: c"",
        instructions: &[SET_REGISTER, EXIT].map(instruction),
        target: None,
    };
    let program = returns_zero.load().map_err(|failure| failure.errno)?;
    let mut attributes = [number(cgroup), number(program.as_fd()), bpf_attach_type::BPF_CGROUP_INET_EGRESS as u32];
    // SAFETY: the attributes hold no address.
    Errno::result(unsafe { call(bpf_cmd::BPF_PROG_ATTACH, &mut attributes) }).map(drop)
}

pub fn pin(object: BorrowedFd<'_>, path: &CStr) -> nix::Result<()> {
    let mut attributes = [path.as_ptr() as u64, u64::from(number(object))];
    // SAFETY: the only address is that of `path`, which is NUL-terminated and only read.
    Errno::result(unsafe { call(bpf_cmd::BPF_OBJ_PIN, &mut attributes) }).map(drop)
}

/// Returns the id of the cgroup that a pinned link attaches to, which is zero once that is gone. Returns `None` for any
/// other pin.
pub fn cgroup_of_link(pin: &Path) -> Option<u64> {
    let path = CString::new(pin.as_os_str().as_bytes()).ok()?;
    // SAFETY: the only address is that of `path`, which is NUL-terminated and only read. On success the command returns
    // a new fd.
    let link = unsafe { fd::owned(call(bpf_cmd::BPF_OBJ_GET, &mut [path.as_ptr() as u64])) }.ok()?;
    usage::counter(&std::fs::read_to_string(format!("/proc/self/fdinfo/{}", link.as_raw_fd())).ok()?, "cgroup_id:")
}

/// Runs a program that takes no input, and returns its return value.
pub fn run_once(program: BorrowedFd<'_>) -> nix::Result<u32> {
    let mut attributes = [number(program), 0];
    // SAFETY: the attributes hold no address. The kernel writes the return value into the second word.
    Errno::result(unsafe { call(bpf_cmd::BPF_PROG_TEST_RUN, &mut attributes) }).map(|_| attributes[1])
}

pub fn open_program(id: u32) -> nix::Result<OwnedFd> {
    // SAFETY: the attributes are only the program's id. On success the command returns a new fd.
    unsafe { fd::owned(call(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut [id])) }
}

/// Returns how often the kernel skipped a program because it was already running on the same CPU.
pub fn recursion_misses(program: BorrowedFd<'_>) -> nix::Result<u64> {
    // SAFETY: `bpf_prog_info` holds only integers, so zero is valid. Zero lengths also request none of its arrays.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    // The first word holds the program's fd and the size of `info`, and the second holds its address.
    let mut attributes = [u64::from(number(program)) | (size_of_val(&info) as u64) << 32, &raw mut info as u64];
    // SAFETY: the only address is that of `info`, which is passed with its size and holds no further address.
    Errno::result(unsafe { call(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes) }).map(|_| info.recursion_misses)
}
