"""What only arm64 has: barriers in the programs, and no 32-bit system calls. `cargo xtask slow-test arm64` runs it."""

import ctypes
import itertools
import json
import os
import struct
import subprocess

import pytest

from support.agsh import as_user
from support.probe import Probe
from support.processor import with_call_numbers

pytestmark = pytest.mark.only_on("aarch64")

MANIFEST = 'extends = ["base"]\nexec.allow = ["/usr/bin", "${workspace}"]'
LOAD_32, ATOMIC_32, FETCH_ADD, FRAME = 0x61, 0xC3, 1, 10
LOADS = (0x61, 0x69, 0x71, 0x79)
SEQ, SHALLOW_LEVELS = 4, 12
# The hooks that have the fast path of the walk, and how many copies of it.
FAST_PATHS = {"file_open": 2, "path_mknod": 1, "path_unlink": 1, "inode_setattr": 1}


def loaded_program(number):
    """Its BPF instructions as (code, source, offset, immediate), and the words that the kernel's JIT made of them."""
    libc, bpf = ctypes.CDLL(None), int(with_call_numbers("SYS_bpf"))
    descriptor = libc.syscall(bpf, 13, struct.pack("I", number), 4)
    machine, portable = (ctypes.create_string_buffer(1 << 20) for _ in range(2))
    info = struct.pack("16xIIQQ", 1 << 20, 1 << 20, ctypes.addressof(machine), ctypes.addressof(portable))
    info = ctypes.create_string_buffer(info)
    request = ctypes.create_string_buffer(struct.pack("IIQ", descriptor, 40, ctypes.addressof(info)))
    assert libc.syscall(bpf, 15, request, 16) == 0
    os.close(descriptor)
    machine_len, portable_len = struct.unpack_from("II", info, 16)
    instructions = [
        (code, pair >> 4, *rest) for code, pair, *rest in struct.iter_unpack("BBhi", portable[:portable_len])
    ]
    return instructions, memoryview(machine[:machine_len]).cast("I")


def is_barrier(instruction):
    return (instruction[0], instruction[3]) == (ATOMIC_32, FETCH_ADD)


def is_load_of_seq(instruction):
    """The fast path has the offset in the instruction, and the other walk has added it before."""
    return instruction[0] == LOAD_32 and instruction[1] != FRAME and instruction[2] in (0, SEQ)


def is_fully_ordered(word):
    is_ldaddal, is_dmb_ish = word & 0xFFE0FC00 == 0xB8E00000, word == 0xD5033BBF
    return is_ldaddal or is_dmb_ish


def test_each_load_of_a_sequence_count_has_its_barrier_and_the_kernel_compiled_them_all(agsh, tree):
    with Probe(agsh, tree(), MANIFEST):
        listed = json.loads(subprocess.check_output(["bpftool", "--json", "prog", "show"]))
        programs = {it["name"]: loaded_program(it["id"]) for it in listed if it["type"] in ("lsm", "cgroup_skb")}
    for name, (instructions, words) in programs.items():
        assert sum(map(is_fully_ordered, words)) == sum(map(is_barrier, instructions)), name
    for name, copies in {**FAST_PATHS, "path_rename": 0, "mmap_file": 0, "path_mkdir": 0}.items():
        # The verifier has put a check of the address around each load.
        pairs = list(itertools.pairwise(it for it in programs[name][0] if is_barrier(it) or it[0] in LOADS))
        first = [load[2] for load, barrier in pairs if is_load_of_seq(load) and is_barrier(barrier)]
        last = [load[2] for barrier, load in pairs if is_barrier(barrier) and is_load_of_seq(load)]
        # One level's barrier can also happen to lie before another's first load.
        assert first.count(SEQ) == copies * SHALLOW_LEVELS <= last.count(SEQ), name
        assert first.count(0) >= 1 and last.count(0) >= 1, name
    assert any(map(is_barrier, programs["egress"][0])), "a packet is checked against the switches after a barrier"


def test_a_32_bit_program_makes_no_system_call_in_a_run(agsh, tree):
    # mov r0, #7; mov r7, #1 (exit); svc 0; and an undefined instruction.
    code = struct.pack("<4I", 0xE3A00007, 0xE3A07001, 0xEF000000, 0xE7F000F0)
    header = (
        b"\x7fELF\1\1\1"
        + bytes(9)
        + struct.pack("<HHIIIIIHHHHHH", 2, 40, 1, 0x10054, 52, 0, 0x5000000, 52, 32, 1, 0, 0, 0)
    )
    segment = struct.pack("<8I", 1, 0, 0x10000, 0x10000, 100, 100, 5, 0x10000)
    workspace = tree({"old": header + segment + code})
    assert subprocess.run([workspace / "old"], **as_user("alice")).returncode == 7
    for tier in ("bpf", "landlock"):
        done = agsh.cli("run", *agsh.flags(workspace, MANIFEST), "--enforcement", tier, "--", "./old")
        assert done.returncode == 128 + 4, done.stderr
