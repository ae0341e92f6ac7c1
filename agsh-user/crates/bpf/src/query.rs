//! Tiny BPF programs that answer one question about the kernel, and are run by hand.

use std::os::fd::{AsFd as _, OwnedFd};

use agsh_sys::bpf::{self, Program};
use aya_obj::generated::{bpf_func_id, bpf_insn, bpf_prog_type};

const FRAME: u8 = 10;

/// A program that is being assembled. Each step replaces its result, which is in r0.
#[derive(Default)]
pub(crate) struct Query(Vec<bpf_insn>);

impl Query {
    fn add(mut self, code: u8, to: u8, from: u8, off: i16, imm: i32) -> Self {
        let registers = bpf_insn::new_bitfield_1(to, from);
        self.0.push(bpf_insn { code, _bitfield_align_1: [], _bitfield_1: registers, off, imm });
        self
    }

    #[expect(clippy::cast_possible_truncation, reason = "a number is loaded in two halves")]
    fn set(self, register: u8, value: u64) -> Self {
        self.add(0x18, register, 0, 0, value as i32).add(0, 0, 0, 0, (value >> 32) as i32)
    }

    fn call(self, helper: bpf_func_id) -> Self {
        self.add(0x85, 0, 0, 0, helper as i32)
    }

    fn exit(self) -> Self {
        self.add(0x95, 0, 0, 0, 0)
    }

    pub(crate) fn constant(value: u64) -> Self {
        Self::default().set(0, value)
    }

    /// The address of the task that runs the program.
    pub(crate) fn current_task() -> Self {
        Self::default().call(bpf_func_id::BPF_FUNC_get_current_task)
    }

    /// The depth of the cgroup with this id, if it is within `max` and holds the task that runs the program. Otherwise
    /// a negative number.
    pub(crate) fn level_of_cgroup(id: u64, max: u64) -> Self {
        let mut query = Self::default().set(6, id);
        for level in 0..=max {
            query = query.set(1, level).call(bpf_func_id::BPF_FUNC_get_current_ancestor_cgroup_id);
            query = query.add(0x5d, 0, 6, 3, 0).set(0, level).exit(); // if r0 != r6, skip the return
        }
        query.set(0, u64::MAX)
    }

    /// The `bytes` at `offset` from the address so far. If they cannot be read, the program ends with a negative errno.
    pub(crate) fn read(self, offset: u64, bytes: u64) -> Self {
        self.set(3, offset)
            .add(0x0f, 3, 0, 0, 0) // r3 += r0
            .add(0x7a, FRAME, 0, -8, 0) // the stack's top word = 0
            .add(0xbf, 1, FRAME, 0, 0)
            .add(0x07, 1, 0, 0, -8) // r1 = its address
            .set(2, bytes)
            .call(bpf_func_id::BPF_FUNC_probe_read_kernel)
            .add(0x15, 0, 0, 1, 0) // if r0 == 0, skip the return
            .exit()
            .add(0x79, 0, FRAME, -8, 0) // r0 = that word
    }

    pub(crate) fn load(self) -> nix::Result<LoadedQuery> {
        let kind = bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT;
        let instructions = &self.exit().0;
        let program = Program { name: "agsh_query", kind, license: c"Dual MIT/GPL", instructions, target: None };
        program.load().map(LoadedQuery).map_err(|failure| failure.errno)
    }
}

pub(crate) struct LoadedQuery(OwnedFd);

impl LoadedQuery {
    /// Runs the program in this thread, and returns the low 32 bits of its result.
    pub(crate) fn ask(&self) -> nix::Result<u32> {
        bpf::run_once(self.0.as_fd())
    }
}
