"""These tests start Podman's containers as root, so they run only in a guest: `cargo xtask slow-test containers`."""

import itertools
import os
import subprocess

import pytest

from guest.conftest import agsh, tree
from support.container import Container

__all__ = ["agsh", "tree"]
NUMBERS = itertools.count()


@pytest.fixture
def container():
    """Starts a container with these flags of `podman run`. It is removed after the test."""
    assert os.uname().release.startswith(os.environ["AGSH_KERNEL"] + "."), "this is not the guest that was asked for"
    started = []

    def start(*flags, **options):
        started.append(Container(f"box-{next(NUMBERS)}", flags, **options))
        return started[-1]

    yield start
    for each in started:
        subprocess.run(["tail", "-20", each.root / "run/agsh/daemon.log"])
        each.remove()
