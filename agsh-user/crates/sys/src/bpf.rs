//! The calls of `bpf` that aya cannot make, or makes only while it keeps every program in memory.

use std::ffi::CStr;
use std::os::fd::{AsRawFd as _, BorrowedFd, OwnedFd};

use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_insn, bpf_prog_info, bpf_prog_type};
use nix::errno::Errno;

use crate::fd;

/// The verifier gives up with `EAGAIN` when a signal is pending.
const MAX_LOAD_TRIES: usize = 5;
/// Room for the verifier's reason and its statistics.
const LOG_BYTES: usize = 64 << 10;
/// Has the verifier write why it refuses a program, and not each instruction on the way there.
pub const LOG_WITHOUT_TRACE: u32 = 4;

/// # Safety
///
/// `attributes` must be a prefix of the member of `union bpf_attr` that `command` takes, with no padding, and each
/// address in it must be valid for what the command does there.
unsafe fn call<T>(command: bpf_cmd, attributes: &mut T) -> libc::c_long {
    // SAFETY: the caller's promise.
    unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_int, std::ptr::from_mut(attributes), size_of::<T>()) }
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

/// Creates a hash of maps, keyed by a `u64`, whose values are shaped like `template`.
///
/// aya would derive the template from the object's BTF, and 6.1 then refuses every inner map made
/// without that BTF.
pub fn create_hash_of_maps(template: BorrowedFd<'_>, max_entries: u32) -> nix::Result<OwnedFd> {
    const BPF_MAP_TYPE_HASH_OF_MAPS: u32 = 13;
    const BPF_F_NO_PREALLOC: u32 = 1;
    let (key_size, value_size) = (8, 4);
    let mut attributes =
        [BPF_MAP_TYPE_HASH_OF_MAPS, key_size, value_size, max_entries, BPF_F_NO_PREALLOC, number(template)];
    // SAFETY: the attributes are numbers, and the call returns a new descriptor.
    unsafe { fd::owned(call(bpf_cmd::BPF_MAP_CREATE, &mut attributes)) }
}

/// Has a socket filter program judge each packet for `socket`.
pub fn attach_filter(socket: BorrowedFd<'_>, program: BorrowedFd<'_>) -> nix::Result<()> {
    let program = program.as_raw_fd();
    // SAFETY: the option's value is one descriptor, of four bytes.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_BPF, (&raw const program).cast(), 4)
    };
    Errno::result(result).map(drop)
}

/// Gives the kernel the types of an object, which its programs then refer to.
pub fn load_btf(bytes: &[u8]) -> nix::Result<OwnedFd> {
    // The data, a log, and the sizes of both in one word.
    let mut attributes = [bytes.as_ptr() as u64, 0, bytes.len() as u64];
    // SAFETY: the call only reads `bytes`, and returns a new descriptor.
    unsafe { fd::owned(call(bpf_cmd::BPF_BTF_LOAD, &mut attributes)) }
}

/// A program with all its relocations done.
pub struct Program<'a> {
    pub name: &'a str,
    pub kind: bpf_prog_type,
    pub license: &'a CStr,
    pub instructions: &'a [bpf_insn],
    pub target: Option<Target<'a>>,
}

/// The kernel function that a program is for, and the program's own types, which such a program needs.
pub struct Target<'a> {
    pub attach_type: bpf_attach_type,
    /// In the kernel's BTF.
    pub function_id: u32,
    pub btf: BorrowedFd<'a>,
    /// A `struct bpf_func_info` for each function of the program.
    pub functions: &'a [u8],
}

/// Why the kernel did not load a program.
pub struct NotLoaded {
    pub errno: Errno,
    /// Empty if the verifier never saw it.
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
        // The last byte stays zero.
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
        // SAFETY: each address comes with the size of what lies there, and the call returns a new descriptor.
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
    // No name, and then the program.
    let mut attributes = [0, u64::from(number(program))];
    // SAFETY: the attributes hold no address, and the call returns a new descriptor.
    unsafe { fd::owned(call(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes)) }
}

pub fn pin(object: BorrowedFd<'_>, path: &CStr) -> nix::Result<()> {
    let mut attributes = [path.as_ptr() as u64, u64::from(number(object))];
    // SAFETY: the one address is that of a C string.
    Errno::result(unsafe { call(bpf_cmd::BPF_OBJ_PIN, &mut attributes) }).map(drop)
}

/// Runs a program that takes no input, and gives its result.
pub fn run_once(program: BorrowedFd<'_>) -> nix::Result<u32> {
    let mut attributes = [number(program), 0];
    // SAFETY: the attributes are the program and a place for its result.
    Errno::result(unsafe { call(bpf_cmd::BPF_PROG_TEST_RUN, &mut attributes) }).map(|_| attributes[1])
}

pub fn open_program(id: u32) -> nix::Result<OwnedFd> {
    // SAFETY: the attributes are one number, and the call returns a new descriptor.
    unsafe { fd::owned(call(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut [id])) }
}

/// How often the kernel has skipped a program because it was already running on that processor.
pub fn recursion_misses(program: BorrowedFd<'_>) -> nix::Result<u64> {
    // SAFETY: zero is valid for every field, and asks for none of the lists.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    // The program and the size in one word, and then the address.
    let mut attributes = [u64::from(number(program)) | (size_of_val(&info) as u64) << 32, &raw mut info as u64];
    // SAFETY: the call is given the size of `info`.
    Errno::result(unsafe { call(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes) }).map(|_| info.recursion_misses)
}
