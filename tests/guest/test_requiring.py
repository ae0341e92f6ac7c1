"""A host requires agsh, and tightens its floor under live runs."""

import shutil
import socket
import subprocess

import pytest

from support.agsh import Agsh, as_user, eventually, populate
from support.guest import new_directory
from support.host_policy import host_policy, until_logged
from support.probe import Probe
from support.terminal import Terminal

ENGINEER = 'extends = ["engineer"]\n'


def starts(path, user="alice"):
    try:
        return subprocess.run([path, "--key=hunter2"], **as_user(user)).returncode == 0
    except PermissionError:
        return False


def test_a_named_program_is_logged_or_refused_outside_a_run(agsh, tree):
    tools = populate(new_directory(), {"cli.js": "#!/bin/sh\n", "helper": "#!/bin/sh\n"})
    (tools / "robot").symlink_to("cli.js")
    (tools / "alias").symlink_to(shutil.copy("/usr/bin/true", tools / "droid"))
    programs = [tools / name for name in ("robot", "droid", "alias", "helper", "cli.js")]
    start = agsh.status()["head_seq"]
    with host_policy(agsh, '[require]\nrefuse_outside = ["robot", "droid"]\nlog_outside = ["helper"]'):
        eventually(lambda: not starts(tools / "droid"), "the kernel has the names")
        assert [starts(program) for program in programs] == [False, False, False, True, True]
        assert starts(tools / "robot", None)
        assert (
            agsh.run(tree(), ENGINEER + f'exec.allow = ["{tools}"]', "sh", "-ec", "$0; $1", *programs[:2]).returncode
            == 0
        )

        terminal = Terminal(tree())
        terminal.enter("chown alice $(tty); exec setpriv --reuid alice env PS1='inner$ ' bash --norc")
        terminal.expect(r"inner\$$")
        terminal.enter(str(tools / "robot"))
        terminal.expect("runs robot only in a sandbox; use `agsh robot`")
        terminal.tmux("kill-server")

        events = agsh.json_lines("audit", "tail", "--json", "--kind", "exec_outside", "--from", start)
        seen = {(it["target"].rsplit("/", 1)[1], it["uid"] == 0, it["refused"]) for it in events}
        refused = {(name, False, True) for name in ("robot", "droid", "alias")}
        assert seen == refused | {("helper", False, False), ("robot", True, False)}
        assert events[0]["exec"]["command"] == [str(tools / "droid"), "--key=[redacted]"]
    eventually(lambda: starts(tools / "robot"), "the kernel has dropped the names")


@pytest.mark.one_kernel("oldest")
def test_neither_the_weaker_tier_nor_a_private_home_escapes_the_hosts_policy(agsh, tree):
    payroll, workspace = tree({"a": ""}), tree()
    private = Agsh(new_directory(), tree(), ["--enforcement", "landlock"])
    weaker = Agsh(new_directory(), run_flags=["--enforcement", "landlock"])
    manifest, start = ENGINEER + f'fs.read = ["{payroll}"]', agsh.status()["head_seq"]

    def status(installation):
        return installation.run(workspace, manifest, "cat", payroll / "a", user="alice").returncode

    try:
        assert status(private) == 0
        with host_policy(agsh, f'floor.fs.deny = ["{payroll}"]'):
            assert status(private) == 1
        with host_policy(agsh, 'require.enforcement = "bpf"'):
            assert [status(private), status(weaker), status(Agsh(new_directory()))] == [125, 125, 0]
    finally:
        private.stop()
    refusals = agsh.json_lines("audit", "tail", "--json", "--kind", "run_refused", "--user", "alice", "--from", start)
    assert ["requires the bpf tier" in it["reason"] for it in refusals] == [True, True]


@pytest.mark.one_kernel("newest")
def test_a_tightened_floor_reaches_a_live_run_and_stays(agsh, tree):
    data = tree({"payroll": "", "public": ""})
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        steps = [f"read('{data}/payroll')", f"socket.create_connection(('127.0.0.1', {port})).close()"]
        steps += ["spawn('/usr/bin/true')", f"read('{data}/public')"]
        with Probe(agsh, tree(), ENGINEER + f'fs.read = ["{data}"]\nnet.connect = ["127.0.0.1:{port}"]') as run:
            assert [run.attempt(step) for step in steps] == ["ok"] * 4
            floor = f'[floor]\nfs.deny = ["{data}/payroll"]\nnet.deny = ["127.0.0.1:{port}"]\nexec.deny = ["/bin/true"]'
            with host_policy(agsh, floor):
                assert len(until_logged(agsh, run.run_id, "floor_tightened")[0]["rules"]) == 3
            assert [run.attempt(step) for step in steps] == ["EACCES"] * 3 + ["ok"]
    assert [(it["source"], "host.toml" in it["rule"]) for it in agsh.denials(run.run_id)] == [("floor", True)] * 3
