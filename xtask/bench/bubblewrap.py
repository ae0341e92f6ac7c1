"""bubblewrap, as the sandboxes of other agents use it."""

import struct

LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, EPERM = 0x7FFF0000, 0x50001
SOCKET, AF_UNIX = 41, 1
# ptrace, and the three calls of io_uring.
REFUSED = [101, 425, 426, 427]


def command(workspace: str) -> list[str]:
    """It makes the same kinds of namespaces and mounts as a run has."""
    words = ["bwrap", "--unshare-all", "--share-net", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    return [*words, "--tmpfs", "/tmp", "--bind", workspace, workspace]


def seccomp_filter() -> bytes:
    """Refuses Unix sockets and a few other calls. The kernel caches the rest, since no argument of theirs counts."""
    program = [(LOAD, 0, 0, 0)]
    program += [(JUMP_IF_EQUAL, len(REFUSED) - index + 3, 0, call) for index, call in enumerate(REFUSED)]
    program += [(JUMP_IF_EQUAL, 0, 2, SOCKET), (LOAD, 0, 0, 16), (JUMP_IF_EQUAL, 1, 0, AF_UNIX)]
    program += [(RETURN, 0, 0, ALLOW), (RETURN, 0, 0, EPERM)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
