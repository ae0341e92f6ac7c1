"""`agsh run`, `ps` and `kill`, as a caller sees them."""

import os
import signal
import subprocess

import pytest

from support.agsh import PATIENCE
from support.session import kill_broker

ENGINEER = 'extends = ["engineer"]\n'
SCRIPT = "#!/bin/sh\necho ran\n"


def shell(agsh, workspace, script, manifest=ENGINEER, **options):
    return agsh.start("run", *agsh.flags(workspace, manifest), "--", "sh", "-c", script, **options)


def environment(agsh, workspace, manifest, given):
    done = agsh.run(workspace, ENGINEER + manifest, "env", env=given)
    return dict(line.split("=", 1) for line in done.stdout.splitlines())


def test_stdio_and_the_status_pass_through(agsh, tree):
    workspace = tree()
    done = agsh.run(workspace, ENGINEER, "sh", "-c", "pwd; cat; echo oops >&2; exit 7", input="in\n")
    assert (done.stdout, done.returncode) == (f"{workspace}\nin\n", 7)
    assert done.stderr.endswith("\noops\n")


def test_arguments_and_large_streams_arrive_as_they_are(agsh, tree):
    words = ["", "a b", "$HOME", "--role", "é\n"]
    assert agsh.run(tree(), ENGINEER, "printf", "%s|", *words).stdout == "|".join(words) + "|"
    data = bytes(range(256)) * 16384
    assert agsh.run(tree(), ENGINEER, "cat", input=data, text=False).stdout == data


def test_a_signal_that_ends_the_command_gives_the_shells_status(agsh, tree):
    assert agsh.run(tree(), ENGINEER, "sh", "-c", "kill -KILL $$").returncode == 128 + signal.SIGKILL


@pytest.mark.parametrize(
    ("program", "status", "said"),
    [
        ("./allowed", 0, ""),
        ("./denied", 126, 'exec.deny "denied"'),
        ("./alias", 126, 'exec.deny "denied"'),
        ("./plain", 126, "Permission denied"),
        ("./missing", 127, "No such file"),
        ("no-such-program", 127, "not found in"),
    ],
)
def test_a_command_that_does_not_start_says_why(agsh, tree, program, status, said):
    workspace = tree({"allowed": SCRIPT, "denied": SCRIPT, "plain": "text"})
    (workspace / "alias").symlink_to("denied")
    done = agsh.run(workspace, ENGINEER + 'exec.deny = ["denied"]', program)
    assert (done.returncode, done.stdout) == (status, "" if status else "ran\n")
    assert said in done.stderr.splitlines()[-1]


def test_a_program_with_no_grant_gets_the_line_to_add(agsh, tree):
    done = agsh.run(tree(), 'extends = ["base"]', "/usr/bin/true")
    assert done.returncode == 126 and 'exec.allow = ["/usr/bin/true"]' in done.stderr


@pytest.mark.parametrize(
    ("workspace", "manifest", "said"),
    [(".", "fs.raed = []", "read"), (".", 'extends = ["nothing"]', "nothing"), ("missing", ENGINEER, "workspace")],
)
def test_a_failure_of_agsh_is_125(agsh, tree, workspace, manifest, said):
    done = agsh.run(tree() / workspace, manifest, "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "") and said in done.stderr


def test_the_environment_is_only_what_the_manifest_names(agsh, tree):
    workspace = tree()
    given = {"TOKEN": "secret", "KEEP": "1", "APP_A": "2", "LD_PRELOAD": "", "TERM": "dumb", "TMPDIR": "/var/tmp"}
    found = environment(agsh, workspace, 'env = { pass = ["KEEP", "APP_*"], set = { CI = "yes" } }', given)
    own = {"PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "AGSH_HOME", "AGSH_RUN_ID", "AGSH_WORKSPACE"}
    assert found.keys() == own | {"KEEP", "APP_A", "CI", "LANG", "TERM"}
    assert (found["APP_A"], found["CI"], found["AGSH_WORKSPACE"]) == ("2", "yes", str(workspace))
    assert found["TMPDIR"] == f"/tmp/agsh-{found['AGSH_RUN_ID']}"


def test_a_wildcard_does_not_pass_what_agsh_sets(agsh, tree):
    found = environment(agsh, tree(), 'env.pass = ["T*", "AG*"]', {"TOKEN": "1", "TMPDIR": "/x", "AGSH_OTHER": "1"})
    assert found["TOKEN"] == "1" and found["TMPDIR"] != "/x" and "AGSH_OTHER" not in found


def test_the_command_inherits_no_descriptor_or_privilege(agsh, tree):
    with open(os.devnull) as extra:
        script = "ls /proc/$$/fd; grep -E '^(NoNewPrivs|CapEff|SigBlk|SigIgn)' /proc/self/status; id -u; umask"
        done = agsh.run(tree(), ENGINEER, "sh", "-c", script, pass_fds=[extra.fileno()], umask=0o027)
    *words, uid, mask = done.stdout.split()
    none = "0" * 16
    assert words == ["0", "1", "2", "SigBlk:", none, "SigIgn:", none, "CapEff:", none, "NoNewPrivs:", "1"]
    assert uid != "0" and mask == "0027"


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2"])
def test_a_signal_to_agsh_goes_to_the_command(agsh, tree, name):
    with shell(agsh, tree(), f"trap 'exit 42' {name}; echo ready; while :; do sleep 0.05; done") as run:
        assert run.stdout.readline() == "ready\n"
        run.send_signal(signal.Signals[f"SIG{name}"])
        assert run.wait(PATIENCE) == 42


def test_ps_lists_a_run_until_kill_ends_it(agsh, tree):
    workspace = tree()
    with shell(agsh, workspace, "echo $AGSH_RUN_ID; exec cat", stderr=subprocess.PIPE) as run:
        run_id = run.stdout.readline().strip()
        (listed,) = [listed for listed in agsh.runs() if listed["run_id"] == run_id]
        assert (listed["workspace"], listed["enforcement"], listed["command"][0]) == (str(workspace), "landlock", "sh")
        assert run_id in agsh.cli("ps").stdout
        assert agsh.cli("kill", run_id).returncode == 0
        assert run.wait(PATIENCE) == 137 and "ended by `agsh kill`" in run.stderr.read()
    assert run_id not in agsh.cli("ps").stdout
    assert agsh.cli("kill", run_id).returncode == 1


def test_wall_time_ends_a_run_and_is_named(agsh, tree):
    done = agsh.run(tree(), ENGINEER + 'limits.wall_time = "1s"', "sleep", "999")
    assert done.returncode == 124 and "hit limits.wall_time" in done.stderr
    assert agsh.run(tree(), ENGINEER + 'limits.wall_time = "1h"', "true").returncode == 0


def test_a_run_goes_on_confined_with_the_services_dead(install, tree):
    agsh, outside = install(), tree({"b": "hidden"})
    with shell(agsh, tree({"a": "text"}), f"echo ready; read line; cat a {outside}/b") as run:
        assert run.stdout.readline() == "ready\n"
        agsh.stop(signal.SIGKILL)
        assert (run.communicate("\n", PATIENCE)[0], run.returncode) == ("text", 1)
    assert agsh.run(tree(), ENGINEER, "true").returncode == 0
    assert sorted(event["exit_code"] for event in agsh.events(kind="run_ended")) == [0, 1]


def test_runs_go_on_and_start_after_the_zygote_dies(agsh, tree):
    with shell(agsh, tree(), "echo ready; read line; echo $line") as run:
        assert run.stdout.readline() == "ready\n"
        os.kill(dead := agsh.zygote(), signal.SIGKILL)
        assert agsh.run(tree(), ENGINEER, "true").returncode == 0 and agsh.zygote() != dead
        assert (run.communicate("on\n", PATIENCE)[0], run.returncode) == ("on\n", 0)


def test_services_go_on_when_their_standard_error_closes(install, tree):
    agsh = install()
    with agsh.start("daemon", "--on-demand", stderr=subprocess.PIPE) as daemon:
        assert "ready at" in daemon.stderr.readline()
        daemon.stderr.close()
        kill_broker(agsh)
        assert agsh.run(tree(), 'extends = ["reviewer"]', "true").returncode == 0
        assert agsh.services()["enforcer"] == daemon.pid
        daemon.terminate()
