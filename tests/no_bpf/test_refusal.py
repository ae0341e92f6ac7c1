"""Without bpf in `lsm=`, a kernel that may be preemptible can skip a hook. agsh must refuse, and say why."""

import os
import subprocess
from pathlib import Path

import pytest

from support.agsh import eventually
from support.guest import active_lsms, failures, separate_installation

PLAIN = 'extends = ["engineer"]'


@pytest.fixture(scope="module", autouse=True)
def preemptible(preempt):
    """Unless the guest was booted so."""
    booted = [word for word in Path("/proc/cmdline").read_text().split() if word.startswith("preempt=")][-1]
    if booted != "preempt=full":
        preempt("full")
    yield
    preempt(booted.removeprefix("preempt="))


@pytest.fixture
def agsh():
    agsh = separate_installation()
    yield agsh
    agsh.stop()


def assert_explains(done):
    assert done.returncode == 125
    assert "bpf is not in the active LSM list" in done.stderr
    assert "the preemption model is full, under which the kernel can skip a hook" in done.stderr
    assert f"add lsm={active_lsms()},bpf to GRUB_CMDLINE_LINUX" in done.stderr and "update-grub" in done.stderr
    assert "--enforcement landlock" in done.stderr


def test_root_is_refused_with_the_fix_and_gets_the_weaker_tier_only_by_asking(agsh, tree):
    workspace = tree()
    flags = agsh.flags(workspace, PLAIN)
    assert_explains(agsh.cli("run", *flags, "--", "touch", "ran"))
    assert_explains(agsh.cli("mcp", *flags))
    assert list(failures(agsh)) == ["lsm"]
    assert not (workspace / "ran").exists()
    assert agsh.cli("run", *flags, "--enforcement", "landlock", "--", "touch", "ran").returncode == 0
    assert agsh.events(agsh.last_run(), "run_started")[0]["attachment"] == ""


def test_the_services_start_no_run_and_attach_nothing(agsh, tree):
    workspace = tree()
    daemon = agsh.start("daemon", stderr=subprocess.PIPE)
    assert "refusing runs of the bpf tier" in daemon.stderr.readline()
    eventually((agsh.runtime / "launch.sock").exists, "the services listen")
    assert_explains(agsh.cli("run", "--role", "engineer", "--", "touch", "ran", cwd=workspace, user="alice"))
    assert not (workspace / "ran").exists()
    assert not [name for name in os.listdir("/sys/fs/bpf") + os.listdir("/sys/fs/cgroup") if "agsh" in name]
    daemon.terminate()
    assert daemon.wait() == 0


def test_a_model_that_cannot_be_read_is_not_taken_for_a_safe_one(agsh):
    setting = Path("/proc/sys/kernel/kptr_restrict")
    before = setting.read_text()
    setting.write_text("2")
    try:
        assert "the preemption model is not known: /proc/kallsyms hides" in failures(agsh)["lsm"]["detail"]
    finally:
        setting.write_text(before)
