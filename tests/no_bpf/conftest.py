"""These tests need a guest that was booted without bpf in `lsm=`: `cargo xtask test`."""

import os
import subprocess
from pathlib import Path

import pytest

from support.agsh import populate
from support.guest import active_lsms, new_directory


@pytest.fixture(scope="session", autouse=True)
def without_bpf():
    assert os.uname().release.startswith(os.environ["AGSH_KERNEL"] + "."), "this is not the guest that was asked for"
    assert "bpf" not in active_lsms().split(",")


@pytest.fixture(scope="session")
def tree():
    return lambda files=None: populate(new_directory(), files or {}, "alice")


@pytest.fixture(scope="session")
def preempt():
    """Sets the kernel's preemption model. debugfs is not where agsh could look for it."""
    debugfs = new_directory()
    subprocess.run(["mount", "-t", "debugfs", "debugfs", debugfs], check=True)
    return Path(debugfs, "sched/preempt").write_text
