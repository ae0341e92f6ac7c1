"""These tests install the .deb under systemd, so they run only in a guest: `cargo xtask slow-test package`."""

import os
import subprocess
from pathlib import Path

import pytest

from guest.conftest import new_directory, tree
from support.agsh import Agsh

__all__ = ["tree"]


@pytest.fixture(scope="session")
def agsh():
    """The package, just installed."""
    assert "guest_init=systemd" in Path("/proc/cmdline").read_text(), "this is not the guest that was asked for"
    for other in (os.environ["AGSH_BIN"], "/usr/local/bin/agsh"):
        os.unlink(other)
    # man-db's trigger reads every page of the host's, which takes minutes here.
    subprocess.run(["dpkg", "--no-triggers", "--install", os.environ["AGSH_DEB"]], check=True)
    return Agsh(new_directory(), binary="/usr/bin/agsh")
