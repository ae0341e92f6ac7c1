"""An ordinary user gets the Landlock tier on a kernel booted without bpf, with the right list for its ABI."""

import os
import socket
import tempfile
from pathlib import Path

import pytest

from support.agsh import Agsh, populate
from support.probe import Probe

ABI = {"6.1": 2, "6.12": 6}[os.environ["AGSH_KERNEL"]]
# push rbx; mov eax, edi; mov ebx, esi; mov ecx, edx; xor edx, edx; int 0x80; pop rbx; ret
CALL_32 = """
code = mmap.mmap(-1, 4096, prot=7)
code.write(bytes.fromhex('53 89f8 89f3 89d1 31d2 cd80 5b c3'))
call_32 = ctypes.CFUNCTYPE(*[ctypes.c_int] * 4)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
"""
SOCKETCALL_32, SOCKET_32 = 102, 359


class Alices(Agsh):
    def start(self, *args, **options):
        return super().start(*args, user="alice", **options)


@pytest.fixture(scope="module")
def servers():
    with socket.create_server(("127.0.0.1", 0)) as granted, socket.create_server(("127.0.0.1", 0)) as other:
        yield granted.getsockname(), other.getsockname()


@pytest.fixture(scope="module")
def run(servers):
    assert "bpf" not in Path("/sys/kernel/security/lsm").read_text()
    top = Path(tempfile.mkdtemp(dir="/scratch"))
    populate(top, {"home/": "", "work/a": "text", "work/d/": "", "docs/a": "text", "other/a": "text"}, "alice")
    agsh = Alices(top, top / "home", ["--enforcement", "landlock"])
    manifest = f'extends = ["engineer"]\nfs.read = ["../docs"]\nnet.connect = ["127.0.0.1:{servers[0][1]}"]'
    with Probe(agsh, top / "work", manifest) as probe:
        yield probe
        daemon = probe.value("pid", after="pid = os.posix_spawn('/bin/sleep', ['sleep', '999'], {}, setsid=True)")
    assert not Path(f"/proc/{daemon}").exists() and not Path(f"/tmp/agsh-{probe.run_id}").exists()
    agsh.stop()


def test_files_are_held(run):
    assert run.attempt("write('a'); read('../docs/a'); os.rename('a', 'd/a')") == "ok"
    denied = ["read('../other/a')", "write('../docs/a')", "os.truncate('../docs/a', 0)"]
    for attempt in [*denied, "os.open('../docs/a', os.O_RDONLY | os.O_TRUNC)"]:
        assert run.attempt(attempt) == "EACCES", attempt


def test_the_list_says_what_this_abi_lets_through(run, servers):
    listed = "\n".join(run.agsh.events(run.run_id, "run_started", user="alice")[0]["not_enforced"])
    granted, other = (run.attempt(f"socket.socket().connect({server})") for server in servers)
    old = ABI < 6
    assert (granted, other) == ("ok", "ok" if old else "EACCES")
    assert run.attempt("os.kill(os.getppid(), 0)") == ("ok" if old else "EPERM")
    assert [words in listed for words in ["every address and port", "signals:", "abstract"]] == [old] * 3
    assert ("the port is held" in listed) != old and "any Unix socket by path" in listed


def test_32_bit_calls_meet_the_same_filter(run):
    assert run.value(f"call_32({SOCKET_32}, socket.AF_INET, socket.SOCK_STREAM)", after=CALL_32) >= 0
    for call in [f"{SOCKET_32}, socket.AF_INET, socket.SOCK_DGRAM", f"{SOCKETCALL_32}, 1, 0"]:
        assert run.value(f"errno.errorcode[-call_32({call})]") == "EACCES"


def test_the_services_know_the_run_though_it_can_reach_their_sockets(run):
    def said(*words):
        return run.value(f"subprocess.run({['agsh', *words]}, input='', capture_output=True, text=True).stderr")

    assert run.attempt("import subprocess") == "ok"
    assert said("mcp") == ""
    assert "a run" in said("ps")
    outright = ["env", "-u", "AGSH_RUN_ID", "agsh", "run", "--enforcement=landlock", "--role=base", "--", "true"]
    assert run.value(f"subprocess.run({outright}, capture_output=True).returncode") == 125
    assert "goes beyond the parent" in said("run", "--role=coder", "--", "true")
