"""What differs between x86-64 and arm64."""

import ctypes
import os
import re

MACHINE = os.uname().machine
LOADER = {"x86_64": "/lib64/ld-linux-x86-64.so.2", "aarch64": "/lib/ld-linux-aarch64.so.1"}[MACHINE]
LIBRARIES = f"/lib/{MACHINE}-linux-gnu"
_libseccomp = ctypes.CDLL("libseccomp.so.2")


def with_call_numbers(code):
    """Replaces each `SYS_name` by the number of that system call."""

    def number(match):
        found = _libseccomp.seccomp_syscall_resolve_name(match[1].encode())
        assert found >= 0, f"{MACHINE} has no system call {match[1]}"
        return str(found)

    return re.sub(r"\bSYS_([a-z0-9_]+)", number, code)
