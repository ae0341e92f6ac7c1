"""What the tests in a guest share, with and without bpf in the LSM list."""

import json
import os
import tempfile
from pathlib import Path

from support.agsh import Agsh

KERNEL = tuple(map(int, os.environ["AGSH_KERNEL"].split(".")))
# Gives a probe `call_32(number, first, second)`, which makes a system call as a 32-bit program does.
# push rbx; mov eax, edi; mov ebx, esi; mov ecx, edx; xor edx, edx; int 0x80; pop rbx; ret
CALL_32 = """
code = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, 7)
code.write(bytes.fromhex('53 89f8 89f3 89d1 31d2 cd80 5b c3'))
call_32 = ctypes.CFUNCTYPE(*[ctypes.c_int] * 4)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
"""


def new_directory():
    path = Path(tempfile.mkdtemp(dir="/scratch"))
    path.chmod(0o755)
    return path


def separate_installation():
    """One with services, programs and a cgroup of its own. Its runs are alice's."""
    return Agsh(new_directory(), new_directory(), ["--user", "alice"])


def active_lsms():
    return Path("/sys/kernel/security/lsm").read_text().strip()


def doctor(agsh):
    """The checks by name. The exit status must agree with them."""
    done = agsh.cli("doctor", "--json")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == (0 if all(check["ok"] for check in checks.values()) else 1)
    return checks


def failures(agsh):
    return {name: check for name, check in doctor(agsh).items() if not check["ok"]}
