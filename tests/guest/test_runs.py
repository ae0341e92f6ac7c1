"""The life of runs: who may start, see and end them, their limits, and what they leave."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from support.agsh import PATIENCE, eventually
from support.guest import KERNEL, active_lsms, doctor
from support.mcp_client import Mcp
from support.probe import Probe

pytestmark = pytest.mark.slow("oldest")

PLAIN = 'extends = ["base"]\nexec.allow = ["/usr/bin"]\nfs.write = ["${workspace}"]\n'


def status(pid):
    return dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines() if ":\t" in line)


def test_doctor_sees_a_denial_by_each_hook_and_the_log_says_where_they_are(agsh, tree):
    checks = doctor(agsh)
    families = [f"{family} hooks" for family in ("file", "exec", "socket", "process", "system")]
    names = ["kernel", "privileges", "lsm", "lockdown", "btf", "cgroup", "bpffs", "ftrace", "limits", "attachment"]
    names += families
    assert {name: check["ok"] for name, check in checks.items()} == dict.fromkeys(names, True)
    for family in families:
        denied, _, attached, *_ = checks[family]["detail"].split()
        assert denied == attached
    attachment = "lsm" if "bpf" in active_lsms().split(",") else "security_functions"
    assert checks["attachment"]["detail"].startswith(f"{attachment}: ")
    done = agsh.run(tree(), PLAIN, "printenv", "AGSH_RUN_ID")
    assert agsh.events(done.stdout.strip(), "run_started")[0]["attachment"] == attachment
    assert "This host enforces manifests." in agsh.cli("doctor", user="alice").stdout


@pytest.mark.one_kernel("oldest")
@pytest.mark.parametrize("directory", ["/sys/fs/bpf", "/sys/kernel/security"])
def test_doctor_mounts_nothing_itself(agsh, directory):
    script = f"umount {directory}; agsh doctor; echo status $?; grep -c ' {directory} ' /proc/self/mountinfo"
    lines = subprocess.run(["unshare", "-m", "sh", "-c", script], capture_output=True, text=True).stdout.splitlines()
    assert lines[-2:] == ["status 1", "0"]
    assert [line.split()[-1] for line in lines if "fix: sudo mount" in line] == [directory]


def test_no_run_starts_while_the_hooks_are_switched_off(agsh, tree):
    """They stay attached, and nothing fails. Only asking them to deny shows it. From 7.3 the kernel keeps them on."""
    workspace, switch = tree(), Path("/proc/sys/kernel/ftrace_enabled")
    assert agsh.run(workspace, PLAIN, "touch", "before", user="alice").returncode == 0
    if KERNEL >= (7, 3):
        with pytest.raises(OSError, match="not supported"):
            switch.write_text("0")
        assert switch.read_text() == "1\n"
        return
    switch.write_text("0")
    try:
        refused, report = agsh.run(workspace, PLAIN, "touch", "during", user="alice"), agsh.cli("doctor")
    finally:
        switch.write_text("1")
    assert (refused.returncode, "hooks did not act on this run" in refused.stderr) == (125, True)
    assert (report.returncode, "sudo sysctl kernel.ftrace_enabled=1" in report.stdout) == (1, True)
    assert agsh.run(workspace, PLAIN, "touch", "after", user="alice").returncode == 0
    assert sorted(os.listdir(workspace)) == ["after", "before"]


@pytest.mark.one_kernel("oldest")
def test_only_the_enforcer_is_root(agsh, tree):
    with Probe(agsh, tree(), PLAIN) as run:
        (listed,) = [entry for entry in agsh.runs() if entry["run_id"] == run.run_id]
        pids = agsh.services() | {"worker": listed["pid"], "caller": run.process.pid}
        found = {
            name: (int(status(pid)["Uid"].split()[1]), int(status(pid)["CapPrm"], 16) != 0)
            for name, pid in pids.items()
        }
    assert found == {"enforcer": (0, True), "broker": (60917, False), "worker": (2001, False), "caller": (2001, False)}
    assert (agsh.state.stat().st_uid, agsh.state.stat().st_mode & 0o777) == (60917, 0o700)


@pytest.mark.one_kernel("oldest")
def test_a_run_takes_its_callers_user_and_is_never_root(agsh, tree):
    command = ["run", "--role", "engineer", "--workspace", tree(), "--", "id", "-un"]
    assert agsh.cli(*command, user="bob").stdout == "bob\n"
    assert agsh.cli(*command, env={"SUDO_UID": "2002"}).stdout == "bob\n"
    as_root = agsh.cli(*command)
    assert (as_root.returncode, "a run is never root" in as_root.stderr) == (125, True)
    assert agsh.cli("run", "--user", "alice", *command[1:], user="bob").returncode == 125


def test_runs_at_once_each_have_their_own_manifest(agsh, tree):
    workspace = tree({f"{number}": "x" for number in range(6)})
    script = "read go; for name in 0 1 2 3 4 5; do true 2>/dev/null <$name && echo $name; done; true"
    manifests = [f'extends = ["base"]\nexec.allow = ["/usr/bin"]\nfs.read = ["{number}"]' for number in range(6)]
    runs = [agsh.start("run", *agsh.flags(workspace, manifest), "--", "sh", "-c", script) for manifest in manifests]
    eventually(lambda: sum(run["workspace"] == str(workspace) for run in agsh.runs()) == 6, "all six are live")
    assert [run.communicate("\n")[0] for run in runs] == [f"{number}\n" for number in range(6)]


@pytest.mark.one_kernel("oldest")
def test_editing_the_manifest_changes_nothing(agsh, tree):
    with Probe(agsh, tree({"a": "a", "b": "b"}), PLAIN + 'fs.deny = ["a"]') as run:
        Path(run.flags[1]).write_text(f'version = 1\n{PLAIN}fs.deny = ["b"]')
        assert (run.attempt("read('a')"), run.attempt("read('b')")) == ("EACCES", "ok")


@pytest.mark.one_kernel("oldest")
def test_users_see_and_end_only_their_own_runs(agsh, tree):
    with Probe(agsh, tree(), PLAIN) as run:

        def sees(user):
            listed = run.run_id in [entry["run_id"] for entry in agsh.runs(user=user)]
            return listed, bool(agsh.events(run.run_id, user=user))

        assert {user: sees(user) for user in ("alice", "bob", "carol")} == {
            "alice": (True, True),
            "bob": (False, False),
            "carol": (False, True),
        }
        assert agsh.cli("kill", run.run_id, user="bob").returncode == 1
        assert run.attempt("pass") == "ok"
        assert agsh.cli("kill", run.run_id, user="alice").returncode == 0
        assert run.process.wait() == 137
    assert agsh.events(run.run_id)[-1]["reason"] == "killed"


def test_the_floor_holds_whatever_the_manifest_grants(agsh, tree):
    home = Path("/home/alice")
    subprocess.run(
        "mkdir -p .ssh; echo k > .ssh/key; echo n > notes; chown -R alice .ssh notes", shell=True, cwd=home, check=True
    )
    with Probe(agsh, tree(), PLAIN.replace('"${workspace}"', '"/"') + 'net.unix = ["/"]') as run:
        outcomes = {
            f"read('{home}/.ssh/key')": "EACCES",
            f"read('/scratch{home}/.ssh/key')": "EACCES",
            f"read('{home}/notes')": "ok",
            f"write('{home}/.bashrc')": "EACCES",
            f"write('{home}/notes')": "ok",
            "write('.envrc')": "EACCES",
            "write('.mcp.json')": "EACCES",
            "socket.socket(1).connect('/run/agsh/launch.sock')": "EACCES",
            "socket.socket(1).connect('/run/agsh/grpc.sock')": "EACCES",
            "socket.socket(1).connect('/run/agsh/door/agent.sock')": "ok",
        }
        assert {statement: run.attempt(statement) for statement in outcomes} == outcomes
    assert all(not denial["suggestion"] for denial in agsh.denials(run.run_id))


@pytest.mark.one_kernel("oldest")
def test_the_enforcer_applies_the_hosts_file_to_a_caller_that_ignores_it(agsh, tree):
    """The caller's own AGSH_HOME has no host.toml, and leads to the real services."""
    workspace = tree({"floored": "f", "plain": "p"})
    elsewhere = tree()
    (elsewhere / "run").symlink_to(agsh.runtime)
    agsh.config.mkdir(exist_ok=True)
    host = agsh.config / "host.toml"
    host.write_text('version = 1\nfloor.fs.deny = ["/**/floored"]\nceiling.net.connect = ["127.0.0.1:1"]\n')
    try:
        ignoring = {"user": "alice", "env": {"AGSH_HOME": str(elsewhere)}}
        done = agsh.run(workspace, PLAIN + 'net.connect = ["127.0.0.1:1"]', "cat", "floored", "plain", **ignoring)
        assert (done.stdout, done.returncode) == ("p", 1)
        above = agsh.run(workspace, PLAIN + 'net.connect = ["127.0.0.1:2"]', "true", **ignoring)
        assert (above.returncode, "127.0.0.1:2" in above.stderr, "ceiling" in above.stderr) == (125, True, True)
    finally:
        host.unlink()


def test_a_client_inside_a_run_joins_it_and_one_outside_cannot(agsh, tree):
    flags = agsh.flags(tree({"a": "a", "b": "b"}), PLAIN + 'fs.deny = ["b"]')
    with Mcp(agsh.start("run", *flags, "--", "agsh", "mcp")) as client:
        run_id = client.result("get_session")["run_id"]
        assert client.result("read_file", path="a")["content"] == "a"
        assert client.refusal("read_file", path="b")["operation"] == "read"
        outside = agsh.cli("mcp", user="alice", env={"AGSH_RUN_ID": run_id})
        assert (outside.returncode, "this door is for runs" in outside.stderr) == (125, True)


@pytest.mark.slow("newest")
def test_calls_at_once_each_get_their_own_denials(agsh, tree):
    workspace = tree({"one": "1", "two": "2", "script": "#!/usr/sbin/nologin\n"})
    with Mcp(
        agsh.start("mcp", *agsh.flags(workspace, PLAIN.replace('bin"', 'bin", "script"') + 'fs.deny = ["one", "two"]'))
    ) as client:
        waits = "touch {0}.up; until [ -e {1}.up ]; do sleep 0.1; done; setsid -w cat {0}; "
        waits += "touch {0}.done; until [ -e {1}.done ]; do sleep 0.1; done"
        for names in [("one", "two"), ("two", "one")]:
            client.begin(
                "tools/call", {"name": "exec_command", "arguments": {"argv": ["sh", "-c", waits.format(*names)]}}
            )
        replies = sorted((client.receive() for _ in range(2)), key=lambda reply: reply["id"])
        targets = [
            [denial["target"] for denial in reply["result"]["structuredContent"]["denials"]] for reply in replies
        ]
        assert targets == [[f"{workspace}/one"], [f"{workspace}/two"]]
        assert client.refusal("exec_command", argv=["./script"])["target"] == "/usr/sbin/nologin"


@pytest.mark.one_kernel("oldest")
def test_a_failed_command_gets_a_footer_whose_line_mends_it(agsh, tree):
    workspace, outside = tree(), tree({"a": "a", "b\x1b": "b"})
    command = ["cat", outside / "a", outside / "b\x1b"]
    failed = agsh.run(workspace, PLAIN, *command)
    footer = [line for line in failed.stderr.splitlines() if line.startswith("agsh: ")]
    assert footer[0] == f"agsh: denied read of {outside}/a: no rule grants this"
    assert len(footer) == 3 and "\x1b" not in "".join(footer)
    mended = agsh.run(workspace, PLAIN + footer[2].split("add to the manifest: ")[1], *command)
    assert (mended.returncode, mended.stdout, mended.stderr) == (0, "ab", "")
    _, summary = agsh.run(workspace, PLAIN, "sh", "-c", f"cat {outside}/a; true").stderr.splitlines()
    assert summary == f"agsh: denied read of {outside}/a; see `agsh audit tail --run {agsh.last_run()}`"


def test_a_program_that_may_not_run_gives_126(agsh, tree):
    done = agsh.run(tree(), PLAIN, "nologin")
    assert done.returncode == 126 and 'exec.allow = ["/usr/sbin/nologin"]' in done.stderr


def test_a_run_is_told_of_the_memory_limit(agsh, tree):
    with Mcp(agsh.start("mcp", *agsh.flags(tree(), PLAIN + 'limits.memory = "48MiB"'))) as client:
        fill = ["dd", "if=/dev/zero", "of=/dev/null", "count=1"]
        within, beyond = (client.result("exec_command", argv=[*fill, size]) for size in ("bs=8M", "bs=100M"))
        run_id = client.result("get_session")["run_id"]
    assert (within["exit_code"], "limits_hit" in within) == (0, False)
    assert (beyond["exit_code"], beyond["limits_hit"]) == (
        137,
        ["the run hit limits.memory (48 MiB), so a process was killed"],
    )
    assert [event["limit"] for event in agsh.events(run_id, "limit_hit")] == ["memory"]


@pytest.mark.slow("newest")
def test_a_run_is_told_of_the_process_limit(agsh, tree):
    manifest, workspace = PLAIN + "limits.processes = 4", tree()
    within, beyond = (agsh.run(workspace, manifest, "sh", "-c", "sleep 600 & " * count) for count in (3, 4))
    assert (within.returncode, within.stderr) == (0, "")
    assert beyond.returncode != 0 and "agsh: the run hit limits.processes (4)" in beyond.stderr


@pytest.mark.one_kernel("newest")
def test_a_run_without_limits_gets_the_hosts_defaults_and_is_told_of_them(agsh, tree):
    """Filling the guest would be slow, so the test lowers each limit once it has seen it."""
    memory = int(Path("/proc/meminfo").read_text().split()[1]) << 10
    tasks = min(int(Path(f"/proc/sys/kernel/{name}").read_text()) for name in ("pid_max", "threads-max"))
    with Probe(agsh, tree(), PLAIN) as run:
        cgroup = Path(f"/sys/fs/cgroup/agsh/{run.run_id}")
        for file, host in [("memory.max", memory), ("pids.max", tasks)]:
            assert host / 5 < int((cgroup / file).read_text()) < int((cgroup.parent / file).read_text()) < host
        assert run.value("read('/proc/self/oom_score_adj')") == "1000\n"
        for directory in ["/tmp", "/dev/shm"]:
            size, files = run.value("room.f_blocks * room.f_frsize, room.f_files", f"room = os.statvfs('{directory}')")
            assert memory / 4 < size < memory * 0.4 and files == size // 4096
        fill = "spawn('/bin/dd', 'if=/dev/zero', 'of=/dev/null', 'count=1', 'bs=40M')"
        assert run.value(fill) == 0 and not agsh.events(run.run_id, "limit_hit")
        (cgroup / "memory.max").write_text("32M")
        assert run.value(fill) == -signal.SIGKILL
        (cgroup / "pids.max").write_text("1")
        assert run.attempt("os.fork()") == "EAGAIN"
    hits = {event["limit"]: event["message"] for event in agsh.events(run.run_id, "limit_hit")}
    assert sorted(hits) == ["memory", "processes"]
    assert all(f"default; to change it, set limits.{limit}" in message for limit, message in hits.items())


@pytest.mark.one_kernel("newest")
def test_only_a_caller_that_sees_the_hosts_files_gets_a_run(agsh, tree):
    workspace, hidden = tree(), tree()
    assert agsh.run(workspace, PLAIN, "true").returncode == 0
    flags = " ".join(agsh.flags(workspace, PLAIN))
    script = f"""mount -t tmpfs private /var/tmp; agsh run {flags} -- touch service
        mount -t tmpfs cover {hidden}; agsh run {flags} -- touch sandbox
        agsh trigger add later --webhook {flags} -- true"""
    done = subprocess.run(["unshare", "-m", "sh", "-c", script], capture_output=True, text=True, env=agsh.env)
    assert os.listdir(workspace) == ["service"]
    assert done.stderr.count("another mount namespace") == 2, done.stderr


@pytest.mark.slow("newest")
def test_a_run_is_told_of_the_cpu_limit(agsh, tree):
    script = "cat /sys/fs/cgroup/agsh/$AGSH_RUN_ID/cpu.max; cd /sys/fs/cgroup/agsh/$AGSH_RUN_ID; "
    throttled = agsh.run(
        tree(), PLAIN + "limits.cpus = 0.2", "sh", "-c", script + "while grep -q 'nr_throttled 0' cpu.stat; do :; done"
    )
    assert throttled.stdout == "20000 100000\n" and "the run hit limits.cpus (0.200)" in throttled.stderr
    assert agsh.run(tree(), PLAIN + "limits.cpus = 4", "true").stderr == ""


@pytest.mark.one_kernel("oldest")
def test_a_run_is_told_of_the_time_limit(agsh, tree):
    ended = agsh.run(tree(), PLAIN + 'limits.wall_time = "1s"', "sh", "-c", "trap '' TERM; sleep 600")
    assert (ended.returncode, ended.stderr) == (124, "agsh: the run hit limits.wall_time (1 s), so it was ended\n")
    assert agsh.run(tree(), PLAIN + 'limits.wall_time = "1h"', "true").returncode == 0


@pytest.mark.one_kernel("oldest")
def test_the_time_limit_holds_even_if_the_user_stops_the_worker(agsh, tree):
    with Probe(agsh, tree(), PLAIN + 'limits.wall_time = "8s"') as run:
        (worker,) = Path(f"/sys/fs/cgroup/agsh/{run.run_id}/cgroup.procs").read_text().split()[:1]
        os.kill(int(worker), signal.SIGSTOP)
        run.process.wait(PATIENCE)
    assert agsh.events(run.run_id)[-1]["reason"] == "wall_time"


def test_a_request_past_its_limit_is_refused_at_once(agsh):
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(str(agsh.runtime / "launch.sock"))
        caller.sendall((5 << 20).to_bytes(4, "little"))
        assert b"over the limit" in caller.recv(1000)


def remains(agsh):
    """What runs hold: cgroups, entries of the two maps, and directories."""

    def keys(name):
        return len(
            json.loads(
                subprocess.check_output(["bpftool", "-j", "map", "dump", "pinned", f"/sys/fs/bpf/agsh/v1/{name}"])
            )
        )

    cgroups = [path for path in Path("/sys/fs/cgroup/agsh").iterdir() if path.is_dir()]
    return len(cgroups), keys("TABLES"), keys("RUNS"), len(os.listdir(agsh.runtime / "runs"))


@pytest.mark.slow("newest")
def test_nothing_is_left_however_a_run_ends(agsh, tree):
    workspace = tree()
    assert agsh.run(workspace, PLAIN, "sh", "-c", "echo > /tmp/stray").returncode == 0
    eventually(lambda: remains(agsh) == (0, 0, 0, 0), "nothing is left")
    descriptors = Path(f"/proc/{agsh.services()['enforcer']}/fd")
    before = len(os.listdir(descriptors))
    with Probe(agsh, workspace, PLAIN) as run:
        assert remains(agsh) == (1, 1, 1, 1)
        run.process.kill()
    assert agsh.run(workspace, PLAIN + 'limits.memory = "1KiB"', "true").returncode == 125
    assert agsh.run(workspace, PLAIN, "no-such-program").returncode == 127
    eventually(lambda: remains(agsh) == (0, 0, 0, 0), "nothing is left")
    eventually(lambda: len(os.listdir(descriptors)) <= before, "the enforcer has closed its descriptors")
    assert agsh.events(run.run_id)[-1]["reason"] == "client_gone"
    assert (os.listdir(workspace), os.path.exists("/tmp/stray")) == ([], False)
