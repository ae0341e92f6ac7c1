"""On a kernel booted without bpf in `lsm=`, the programs would load and never run. agsh must notice."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.agsh import Agsh, eventually, populate


@pytest.fixture
def agsh():
    scratch = Path(tempfile.mkdtemp(dir="/scratch"))
    scratch.chmod(0o755)
    agsh = Agsh(scratch, home=scratch / "home")
    yield agsh
    agsh.stop()


def assert_explains(done):
    active = Path("/sys/kernel/security/lsm").read_text().strip()
    assert "bpf" not in active.split(",")
    assert done.returncode == 125
    assert "bpf is not in the active LSM list" in done.stderr
    assert f"add lsm={active},bpf to GRUB_CMDLINE_LINUX" in done.stderr and "update-grub" in done.stderr
    assert "--enforcement landlock" in done.stderr


@pytest.mark.parametrize("command", [["run", "--", "touch", "ran"], ["mcp"]])
def test_root_is_refused_with_the_fix(agsh, command):
    workspace = populate(agsh.scratch / "workspace", {}, "alice")
    assert_explains(agsh.cli(command[0], "--role", "engineer", "--user", "alice", *command[1:], cwd=workspace))
    assert not (workspace / "ran").exists()


def test_the_services_start_no_run_and_load_nothing(agsh):
    workspace = populate(agsh.scratch / "workspace", {}, "alice")
    daemon = agsh.start("daemon", stderr=subprocess.PIPE)
    assert "refusing runs of the bpf tier" in daemon.stderr.readline()
    eventually((agsh.runtime / "launch.sock").exists, "the services listen")
    assert_explains(agsh.cli("run", "--role", "engineer", "--", "touch", "ran", cwd=workspace, user="alice"))
    assert not (workspace / "ran").exists()
    assert not [name for name in os.listdir("/sys/fs/bpf") + os.listdir("/sys/fs/cgroup") if "agsh" in name]
    daemon.terminate()
    assert daemon.wait() == 0


def test_doctor_names_the_one_failure(agsh):
    done = agsh.cli("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (1, False)
    assert [check["name"] for check in report["checks"] if not check["ok"]] == ["lsm"]
