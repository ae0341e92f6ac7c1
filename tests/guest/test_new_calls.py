"""What Linux has added since 6.12. On a kernel that lacks a call, the test expects the answer of one that does."""

import os
import socket
import threading
from pathlib import Path

import pytest

from support.guest import CALL_32, KERNEL
from support.probe import Probe
from support.processor import MACHINE

MANIFEST = """extends = ["base"]
exec.allow = ["/usr/bin"]
fs.write = ["${workspace}"]
fs.deny = ["closed"]
"""
OPEN_TREE_ATTR, LISTNS, FCHROOT = 467, 470, 472
VALUE = "b = ctypes.create_string_buffer(b'v'); value = struct.pack('QII', ctypes.addressof(b), 1, 0)"


@pytest.fixture(scope="module")
def run(agsh, tree):
    workspace = tree({"open": "o", "closed": "c"})
    for name in ("open", "closed"):
        os.setxattr(workspace / name, "user.note", b"n")
    with Probe(agsh, workspace, MANIFEST) as probe:
        yield probe


@pytest.fixture(scope="module")
def outside():
    with Probe.outside("alice") as probe:
        yield probe


@pytest.mark.parametrize(
    ("since", "call"),
    [
        pytest.param((6, 13), "syscall(463, -100, b'{}', 0, b'user.new', value, 16)", id="setxattrat"),
        pytest.param((6, 13), "syscall(464, -100, b'{}', 0, b'user.note', value, 16)", id="getxattrat"),
        pytest.param((6, 13), "syscall(466, -100, b'{}', 0, b'user.note')", id="removexattrat"),
        pytest.param((6, 17), "syscall(469, -100, b'{}', struct.pack('Q16x', 0x80), 24, 0)", id="file_setattr"),
    ],
)
def test_a_new_call_on_a_file_meets_the_rules(run, since, call):
    outcomes = [run.attempt(f"{VALUE}; {call.format(name)}") for name in ("closed", "open")]
    assert outcomes == (["EACCES", "ok"] if since <= KERNEL else ["ENOSYS", "ENOSYS"])


@pytest.mark.parametrize(("since", "number"), [((6, 15), OPEN_TREE_ATTR), ((6, 19), LISTNS), ((7, 3), FCHROOT)])
def test_a_call_that_no_hook_judges_is_missing_for_a_run_alone(run, outside, since, number):
    """With these arguments a kernel that has the call gives another error."""
    for probe, is_missing in [(run, True), (outside, since > KERNEL)]:
        assert (probe.attempt(f"syscall({number}, -1, 0, 0, 0, 0)") == "ENOSYS") == is_missing
        if MACHINE == "x86_64":
            errno = probe.value(f"errno.errorcode[-call_32({number}, -1, 0)]", after=CALL_32)
            assert (errno == "ENOSYS") == is_missing


def test_a_run_takes_no_delegation_on_a_directory(run, outside):
    """It would stall whoever else makes a name there. Its twin is the same call outside, and another fcntl inside."""
    delegate = f"f = os.open('{run.workspace}', 0); fcntl.fcntl(f, 1040, bytes(8)); os.close(f)"
    assert (run.attempt(delegate), outside.attempt(delegate)) == ("EINVAL", "ok" if KERNEL >= (6, 19) else "EINVAL")
    assert run.attempt("fcntl.fcntl(os.open('.', 0), fcntl.F_GETFL)") == "ok"


def test_a_crash_reaches_the_hosts_collector_though_the_run_cannot(run, tree):
    """From 6.16 the kernel connects to that socket itself, in the name of the task that crashed."""
    pattern, path, dumps = Path("/proc/sys/kernel/core_pattern"), tree() / "collector", []
    before = pattern.read_text()

    def collect():
        with server.accept()[0] as connection, connection.makefile("rb") as dump:
            dumps.append(dump.read()[:4])

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        path.chmod(0o777)
        server.listen()
        collector = threading.Thread(target=collect)
        collector.start()
        pattern.write_text(f"@{path}")
        try:
            assert run.value("spawn('/usr/bin/sh', '-c', 'kill -SEGV $$')") == -11
        finally:
            pattern.write_text(before)
        assert run.attempt(f"socket.socket(1).connect('{path}')") == "EACCES"
        # This ends the wait on a kernel that sends no dump.
        with socket.socket(socket.AF_UNIX) as other:
            other.connect(str(path))
        collector.join()
    assert dumps == [b"\x7fELF" if KERNEL >= (6, 16) else b""]
    assert [denial["target"] for denial in run.agsh.denials(run.run_id)].count(str(path)) == 1
