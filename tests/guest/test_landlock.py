"""An ordinary user gets the Landlock tier, with the right list for the kernel's ABI."""

import ctypes
import socket
import subprocess
from pathlib import Path

import pytest

from support.agsh import Agsh, as_user, populate
from support.guest import CALL_32, new_directory
from support.probe import Probe

ABI = ctypes.CDLL(None).syscall(444, None, 0, 1)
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
    """It starts while the host allows no user namespace, so that Landlock alone holds it."""
    top = new_directory()
    populate(top, {"home/": "", "work/a": "text", "work/d/": "", "docs/a": "text", "other/a": "text"}, "alice")
    populate(top / "work", {"in/secret": "text"}, "alice")
    agsh = Alices(top, top / "home", ["--enforcement", "landlock"])
    manifest = f'extends = ["engineer"]\nfs.read = ["../docs"]\nnet.connect = ["127.0.0.1:{servers[0][1]}"]'
    limit = Path("/proc/sys/user/max_user_namespaces")
    usual = limit.read_text()
    limit.write_text("0")
    try:
        probe = Probe(agsh, top / "work", manifest + '\nfs.deny = ["in/secret"]')
    finally:
        limit.write_text(usual)
    with probe:
        yield probe
        daemon = probe.value("pid", after="pid = os.posix_spawn('/bin/sleep', ['sleep', '999'], {}, setsid=True)")
    assert not Path(f"/proc/{daemon}").exists() and not Path(f"/tmp/agsh-{probe.run_id}").exists()
    agsh.stop()


def test_files_are_held(run):
    assert run.attempt("write('a'); read('../docs/a'); os.rename('a', 'd/a')") == "ok"
    denied = ["read('../other/a')", "write('../docs/a')", "os.truncate('../docs/a', 0)"]
    for attempt in [*denied, "os.open('../docs/a', os.O_RDONLY | os.O_TRUNC)"]:
        assert run.attempt(attempt) == "EACCES", attempt


def test_openat2_is_missing_where_it_could_truncate(run):
    assert run.attempt("syscall(437, -100, b'.', bytes(24), 24)") == ("ENOSYS" if ABI < 3 else "ok")


def test_without_a_user_namespace_the_run_says_that_denies_are_not_held(run):
    listed = run.agsh.events(run.run_id, "run_started", user="alice")[0]["not_enforced"]
    assert listed[0].startswith("this host allows no user namespace")
    assert "only the verbs hold it" in "".join(listed) and run.attempt("read('in/secret')") == "ok"


def test_with_one_mounts_hold_them_under_every_name(run):
    """A guest has each home a second time, under /scratch."""
    workspace = populate("/home/alice/mounted", {"a": "a", "in/secret": "secret", ".env": "KEY=secret"}, "alice")
    subprocess.run(["git", "init", "-q", "--template="], cwd=workspace, check=True, **as_user("alice"))
    script = f"""cat a in/secret .env /scratch{workspace}/in/secret /scratch{workspace}/.env; mv in out
        chmod 600 a {run.workspace}/in/secret; git config user.name Dev"""
    done = run.agsh.run(workspace, 'extends = ["engineer"]\nfs.deny = ["**/secret"]', "sh", "-c", script, user="alice")
    assert done.stdout.startswith("a# agsh hides") and "secret" not in done.stdout, done.stderr
    assert [done.stderr.count(words) for words in ["Permission denied", "busy", "Read-only"]] == [3, 1, 1]
    assert "name = Dev" in (workspace / ".git/config").read_text()


def test_the_list_says_what_this_abi_lets_through(run, servers):
    listed = "\n".join(run.agsh.events(run.run_id, "run_started", user="alice")[0]["not_enforced"])
    granted, other = (run.attempt(f"socket.socket().connect({server})") for server in servers)
    old = ABI < 6
    assert (granted, other) == ("ok", "ok" if old else "EACCES")
    assert run.attempt("os.kill(os.getppid(), 0)") == ("ok" if old else "EPERM")
    assert [words in listed for words in ["every address and port", "signals:", "abstract"]] == [old] * 3
    assert ("the port is held" in listed) != old
    assert ("any Unix socket by path" in listed) == (ABI < 9)


@pytest.mark.only_on("x86_64")
def test_32_bit_calls_meet_the_same_filter(run):
    assert run.value(f"call_32({SOCKET_32}, socket.AF_INET, socket.SOCK_STREAM)", after=CALL_32) >= 0
    for call in [f"{SOCKET_32}, socket.AF_INET, socket.SOCK_DGRAM", f"{SOCKETCALL_32}, 1, 0"]:
        assert run.value(f"errno.errorcode[-call_32({call})]") == "EACCES"


def test_the_services_know_the_run_even_where_it_can_reach_their_sockets(run):
    def said(*words):
        return run.value(f"subprocess.run({['agsh', *words]}, input='', capture_output=True, text=True).stderr")

    assert run.attempt("import subprocess") == "ok"
    assert said("mcp") == ""
    assert ("a run" if ABI < 9 else "Permission denied") in said("ps")
    outright = ["env", "-u", "AGSH_RUN_ID", "agsh", "run", "--enforcement=landlock", "--role=base", "--", "true"]
    assert run.value(f"subprocess.run({outright}, capture_output=True).returncode") == 125
    assert "goes beyond the parent" in said("run", "--role=coder", "--", "true")
