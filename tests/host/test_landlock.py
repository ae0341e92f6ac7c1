"""What the Landlock tier holds, on whichever ABI this machine has, and that it admits to the rest."""

import ctypes
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from support.agsh import PATIENCE, as_user, eventually, is_alive
from support.mcp_client import Mcp
from support.probe import Probe

LANDLOCK_CREATE_RULESET = 444
ABI = ctypes.CDLL(None).syscall(LANDLOCK_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
ENGINEER = 'extends = ["engineer"]\n'
PROGRAMS = 'extends = ["base"]\nexec.allow = ["/usr/bin"]\n'
PREFIX = "agsh: not enforced by landlock: "
SCRIPT = "#!/bin/sh\nexit 0\n"


def refused_from(abi, errno="EACCES"):
    return errno if abi <= ABI else "ok"


def gaps(agsh, workspace, manifest):
    done = agsh.run(workspace, manifest, "printenv", "AGSH_RUN_ID")
    assert done.returncode == 0, done.stderr
    return agsh.events(done.stdout.strip(), "run_started")[0]["not_enforced"]


def the_gap(found, words):
    (gap,) = [gap for gap in found if words in gap and not gap.startswith("policies/guards")]
    return gap


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def files(agsh, tree):
    names = ["rw/a", "rw/d/", "ro/a", "none/a", "glob/a.txt", "glob/a.key", "carved/a", "carved/out/a", "ro/denied"]
    workspace = tree({**dict.fromkeys(names, "text"), "bin/tool": SCRIPT, "ro/tool": SCRIPT, "hidden/in/a": "text"})
    (workspace / "link").symlink_to("none")
    manifest = """extends = ["base"]
        exec.allow = ["/usr/bin", "bin"]
        fs.write = ["rw"]
        fs.read = ["ro", "glob/*.txt", "carved", "!carved/out", "hidden/in", "link"]
        fs.deny = ["hidden"]"""
    with Probe(agsh, workspace, manifest) as probe:
        yield probe


@pytest.mark.parametrize(
    ("allowed", "denied", "errno"),
    [
        ("read('ro/a')", "read('none/a')", "EACCES"),
        ("os.listdir('ro')", "os.listdir('none')", "EACCES"),
        ("write('rw/a')", "write('ro/a')", "EROFS"),
        ("os.mkdir('rw/new')", "os.mkdir('ro/new')", "EROFS"),
        ("write('rw/gone'); os.unlink('rw/gone')", "os.unlink('ro/a')", "EROFS"),
        ("write('rw/b'); os.rename('rw/b', 'rw/d/b')", "os.rename('ro/a', 'rw/stolen')", "EXDEV"),
        ("os.open('rw/a', os.O_WRONLY | os.O_TRUNC)", "os.open('ro/a', os.O_RDONLY | os.O_TRUNC)", "EROFS"),
        ("os.ftruncate(os.open('rw/a', os.O_WRONLY), 0)", "os.truncate('ro/a', 0)", "EROFS"),
        ("spawn('bin/tool')", "spawn('ro/tool')", "EACCES"),
        ("read('glob/a.txt')", "read('glob/a.key')", "EACCES"),
        ("read('carved/a')", "read('carved/out/a')", "EACCES"),
        ("read('ro/a')", "read('hidden/in/a')", "EACCES"),
        ("read('ro/a')", "read('link/a')", "EACCES"),
        ("write(os.environ['TMPDIR'] + '/a')", "write('/tmp/agsh-test-stray')", "EROFS"),
        ("read('/proc/self/status')", "os.listdir('/etc')", "EACCES"),
    ],
)
def test_the_kernel_holds_grants_of_files(files, allowed, denied, errno):
    assert (files.attempt(allowed), files.attempt(denied)) == ("ok", errno)


def test_a_wildcard_grants_no_later_file(files):
    (files.workspace / "glob/later.txt").write_text("text")
    assert (files.attempt("read('glob/a.txt')"), files.attempt("read('glob/later.txt')")) == ("ok", "EACCES")


def test_a_wide_grant_to_read_goes_around_the_floor(agsh, tree, run_user):
    home = tree({".ssh/id": "key", "notes": "text"})
    flags = agsh.flags(home, PROGRAMS + 'fs.read = ["/"]')
    # The floor is about the home of the run's user, which this is only once HOME says so.
    assert agsh.cli("run", *flags, "--", "cat", ".ssh/id").stdout == "key"
    done = agsh.cli("run", *flags, "--", "cat", "notes", ".ssh/id", user=run_user, env={"HOME": str(home)})
    assert (done.stdout, done.returncode) == ("text", 1), done.stderr


@pytest.mark.parametrize(
    "arguments",
    ["AF_INET", "AF_INET6", "AF_INET, socket.SOCK_DGRAM", "AF_NETLINK, socket.SOCK_RAW, 4", "AF_ALG, 5", "AF_VSOCK"],
)
def test_without_a_rule_there_are_only_local_sockets(files, arguments):
    assert files.attempt("socket.socket(socket.AF_UNIX); socket.socketpair(); socket.if_nameindex()") == "ok"
    assert files.attempt(f"socket.socket(socket.{arguments})") == "EACCES"


def test_tcp_is_held_by_port(agsh, tree):
    with socket.create_server(("127.0.0.1", 0)) as granted, socket.create_server(("127.0.0.1", 0)) as other:
        port, other_port, own = granted.getsockname()[1], other.getsockname()[1], free_port()
        rules = f'net.connect = ["127.0.0.1:{port}"]\nnet.listen = ["127.0.0.1:{own}"]'
        with Probe(agsh, tree(), PROGRAMS + rules) as run:
            assert run.attempt(f"socket.socket().connect(('127.0.0.1', {port}))") == "ok"
            assert run.attempt(f"socket.socket().connect(('127.0.0.1', {other_port}))") == refused_from(4)
            assert run.attempt(f"server = socket.create_server(('127.0.0.1', {own}))") == "ok"
            assert run.attempt(f"socket.socket().connect(('127.0.0.1', {own}))") == "ok"
            assert run.attempt(f"socket.socket().bind(('127.0.0.1', {free_port()}))") == refused_from(4)
            fast_open = f"socket.MSG_FASTOPEN, ('127.0.0.1', {other_port})"
            assert run.attempt(f"socket.socket().sendto(b'x', {fast_open})") == "EACCES"
            assert run.attempt(f"socket.socket().sendmsg([b'x'], [], {fast_open})") == "EACCES"
            assert run.attempt("socket.socket(proto=socket.IPPROTO_TCP)") == "ok"
            assert run.attempt("socket.socket(proto=socket.IPPROTO_MPTCP)") == "EACCES"
            assert run.attempt("socket.socket(type=socket.SOCK_DGRAM)") == "EACCES"
            listed = agsh.events(run.run_id, "run_started")[0]["not_enforced"]
    assert f"127.0.0.1:{own}" in the_gap(listed, "also connect" if ABI >= 4 else "every address and port")
    assert "host.toml" in the_gap(listed, "addresses cannot be denied")


def test_a_listener_on_a_free_port_is_reached_by_its_run(agsh, tree):
    with Probe(agsh, tree(), PROGRAMS + 'net.listen = ["127.0.0.1:0"]') as run:
        assert run.attempt("server = socket.create_server(('127.0.0.1', 0))") == "ok"
        assert run.attempt("socket.socket().connect(server.getsockname())") == "ok"


def test_udp_needs_a_rule_of_its_own(agsh, tree):
    with socket.socket(type=socket.SOCK_DGRAM) as granted, socket.socket(type=socket.SOCK_DGRAM) as other:
        granted.bind(("127.0.0.1", 0))
        other.bind(("127.0.0.1", 0))
        with Probe(agsh, tree(), PROGRAMS + f'net.connect = ["udp://127.0.0.1:{granted.getsockname()[1]}"]') as run:
            send = "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {})".format
            assert run.attempt(send(granted.getsockname())) == "ok"
            assert run.attempt(send(other.getsockname())) == refused_from(10)
            assert run.attempt("socket.socket()") == "EACCES"
        assert granted.recv(1) == b"x"


def test_unix_sockets_are_held_where_the_abi_can(agsh, tree):
    workspace, connect = tree(), "socket.socket(socket.AF_UNIX).connect({!r})".format
    names = [str(workspace / "granted"), str(workspace / "other"), f"\0{workspace}"]
    servers = [socket.create_server(name, family=socket.AF_UNIX) for name in names]
    for name in names[:2]:
        os.chmod(name, 0o666)
    with Probe(agsh, workspace, ENGINEER + f'net.unix = ["./granted", "{agsh.runtime.parent}"]') as run:
        assert [run.attempt(connect(name)) for name in names] == ["ok", refused_from(9), refused_from(6, "EPERM")]
        for own in ["own", f"\0{workspace}/own"]:
            assert run.attempt(f"server = socket.create_server({own!r}, family=socket.AF_UNIX); {connect(own)}") == "ok"
        doors = [run.attempt(connect(str(agsh.runtime / name))) for name in ["launch.sock", "grpc.sock"]]
        assert doors == ["EACCES"] * 2
        assert run.attempt(connect(str(agsh.runtime / "door/agent.sock"))) == "ok"
    for server in servers:
        server.close()


def test_signals_stay_in_the_run_where_the_abi_can(files, run_user):
    assert files.attempt("in_child(lambda: os.kill(os.getppid(), 0))") == "ok"
    assert files.attempt("os.kill(os.getppid(), 0)") == refused_from(6, "EPERM")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **as_user(run_user)) as outsider:
        assert files.attempt(f"os.kill({outsider.pid}, 0)") == refused_from(6, "EPERM")
        limit = "import resource; resource.prlimit({}, resource.RLIMIT_CORE, (0, 0))".format
        assert (files.attempt(limit(0)), files.attempt(limit(outsider.pid))) == ("ok", "EPERM")


@pytest.mark.parametrize(
    ("manifest", "program", "status"),
    [
        ('exec.allow = ["/usr/bin"]', "true", 126),
        (PROGRAMS, "true", 0),
        ('extends = ["base"]\nexec.allow = ["tool"]', "./tool", 126),
        ('extends = ["base"]\nexec.allow = ["tool", "/bin/sh"]', "./tool", 0),
    ],
)
def test_a_program_whose_loader_or_interpreter_is_denied_says_so(agsh, tree, manifest, program, status):
    done = agsh.run(tree({"tool": SCRIPT}), manifest, program)
    assert (done.returncode, "need a grant too" in done.stderr) == (status, status != 0)


def test_engineer_has_a_list_that_is_logged_and_shown_and_takes_one_line(agsh, tree):
    flags = agsh.flags(tree(), ENGINEER)
    process = agsh.start("mcp", *flags, stderr=subprocess.PIPE)
    with Mcp(process) as mcp:
        shown = mcp.result("get_capabilities")["not_enforced"]
        run_id = mcp.result("get_session")["run_id"]
    with process.stderr:
        (line,) = [line for line in process.stderr if line.startswith(PREFIX)]
    assert f"`agsh audit tail --run {run_id} --format json`" in line
    assert agsh.events(run_id, "run_started")[0]["not_enforced"] == shown
    for words in ["found at the start", "hard links", "all of /proc", "loader", "limits.memory", "denial events"]:
        assert words in "".join(shown)
    for words in ["user namespace", "metadata", "/dev/shm", "terminals", "limits.processes"]:
        assert words not in "".join(shown)


def test_a_rule_is_listed_only_if_the_kernel_will_not_hold_it(agsh, tree):
    rules = """fs.read = ["src", "docs"]
        fs.write = ["out"]
        fs.deny = ["src/**/.env", "elsewhere", "docs"]
        fs.deny_write = ["src/locked"]
        exec.deny = ["/usr/bin/absent", "/usr/bin/tac"]
        limits = { memory = "1GiB", wall_time = "1h" }"""
    found = gaps(agsh, tree({"src/": "", "docs/": ""}), PROGRAMS + rules)
    overlap = the_gap(found, "found at the start")
    assert re.search(r'manifest-\d+\.toml:6,8 exec.deny "/usr/bin/absent", fs.deny "src/\*\*/.env": ', overlap)
    assert 'fs.write "out"' in the_gap(found, "exist now")
    assert the_gap(found, "limits.").startswith("limits.memory:")
    assert not [gap for gap in found if "address" in gap]


@pytest.mark.parametrize("ending", ["exit", "kill", "wall_time", "client_gone"])
def test_nothing_outlives_a_run(agsh, tree, run_user, ending):
    # No rule grants /proc, and the daemon has a session of its own, ignores SIGTERM, and has a child.
    manifest = 'exec.allow = ["/usr/bin"]\nexec.libraries = ["/usr/lib", "/usr/lib64"]\nfs.private = ["/tmp"]\n'
    manifest += 'fs.write = ["/dev/null"]\n' + ('limits.wall_time = "10s"' if ending == "wall_time" else "")
    script = """mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a; echo $AGSH_RUN_ID $TMPDIR
        setsid -f sh -c 'trap "" TERM; sleep 999 & echo $$ $!; wait'; read line"""
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, **as_user(run_user)) as outsider,
        agsh.start("run", *agsh.flags(tree(), manifest), "--", "sh", "-c", script) as run,
    ):
        run_id, temporary = run.stdout.readline().split()
        daemons = [int(pid) for pid in run.stdout.readline().split()]
        assert len(daemons) == 2
        if ending != "wall_time":
            assert all(map(is_alive, daemons)) and Path(temporary).stat().st_mode & 0o777 == 0o700
        if ending == "exit":
            run.stdin.close()
        elif ending == "kill":
            assert agsh.cli("kill", run_id).returncode == 0
        elif ending == "client_gone":
            run.kill()
        run.wait(PATIENCE)
        (ended,) = eventually(lambda: agsh.events(run_id, "run_ended"), "the end is logged")
        assert ended["reason"] == {"exit": "exited", "kill": "killed"}.get(ending, ending)
        assert not any(map(is_alive, daemons)) and outsider.poll() is None
        eventually(lambda: not os.path.exists(temporary), "the temporary directory is gone")


def test_a_run_has_only_the_agent_door(agsh, tree):
    workspace = tree()
    orphan = "setsid -f sh -c '{} 2>&1; echo status $?' | cat".format
    nested = "env -u AGSH_RUN_ID agsh run --enforcement landlock --role engineer -- true"
    for command, status in [("agsh ps", 2), ("agsh audit tail", 2), (nested, 125)]:
        said = agsh.run(workspace, ENGINEER, "sh", "-c", orphan(command)).stdout
        assert said.endswith(f"status {status}\n"), said
        assert re.search("[Pp]ermission denied", said), said
    assert agsh.cli("ps").returncode == 0


def test_mcp_inside_a_run_joins_it_even_after_a_restart(install, tree):
    agsh, workspace = install(), tree({"a": "text"})
    script = "echo $AGSH_RUN_ID; read line; exec agsh mcp"
    process = agsh.start("run", *agsh.flags(workspace, ENGINEER), "--", "sh", "-c", script)
    run_id = process.stdout.readline().strip()
    agsh.stop(signal.SIGKILL)
    assert agsh.run(workspace, ENGINEER, "true").returncode == 0
    process.stdin.write("\n")
    with Mcp(process) as mcp:
        assert mcp.result("get_session")["run_id"] == run_id
        assert mcp.result("read_file", path="a")["content"] == "text"


def test_an_ordinary_user_starts_services_of_their_own(install, tree, run_user):
    agsh = install(unprivileged=True)
    done = agsh.run(tree({"a": "text"}), ENGINEER, "cat", "a", tree({"b": "hidden"}) / "b", user=run_user)
    assert (done.stdout, done.returncode) == ("text", 1)
    assert Path(f"/proc/{agsh.services()['enforcer']}").stat().st_uid != 0
    assert json.loads(agsh.cli("ps", "--json", user=run_user).stdout) == []


def test_ordinary_work_runs(agsh, tree):
    script = """set -e; git init -q; git add .; git -c user.name=a -c user.email=a@example.org commit -qm first
        gcc -o $TMPDIR/hello hello.c; $TMPDIR/hello; mv $TMPDIR/hello .; ./hello
        python3 -c 'import multiprocessing; print(multiprocessing.Pool(2).map(abs, [-1]))'
        test $PIP_CACHE_DIR = $TMPDIR/pip-cache"""
    workspace = tree({"hello.c": '#include <stdio.h>\nint main(void) { puts("hello"); }\n'})
    done = agsh.run(workspace, 'extends = ["engineer", "python"]', "sh", "-c", script)
    assert (done.stdout, done.returncode) == ("hello\nhello\n[1]\n", 0), done.stderr
