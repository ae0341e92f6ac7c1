"""These tests load BPF programs as root, so they run only in a guest: `cargo xtask test`."""

import gc
import os
import tempfile
from pathlib import Path

import pytest

from support.agsh import Agsh, populate

# What the tests import stays to the end, and searching it for garbage again and again is slow under emulation.
gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_collection_modifyitems(config, items):
    if os.environ.get("AGSH_SHARED_OUT"):
        marks = {item: item.get_closest_marker("one_kernel") for item in items}
        others = [item for item, mark in marks.items() if mark and mark.args != (os.environ["AGSH_KERNEL"],)]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


def new_directory():
    path = Path(tempfile.mkdtemp(dir="/scratch"))
    path.chmod(0o755)
    return path


@pytest.fixture(scope="session")
def agsh():
    """The default installation. Its runs are alice's, and the first one starts the services."""
    assert os.uname().release.startswith(os.environ["AGSH_KERNEL"] + "."), "this is not the guest that was asked for"
    return Agsh(new_directory(), run_flags=["--user", "alice"])


@pytest.fixture(scope="session")
def tree():
    """Makes a new directory of alice's on ext4, with the files given."""
    return lambda files=None: populate(new_directory(), files or {}, "alice")
