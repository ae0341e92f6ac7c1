"""These tests load BPF programs as root, so they run only in a guest: `cargo xtask test`."""

import gc
import os

import pytest

from support.agsh import Agsh, populate
from support.guest import new_directory
from support.processor import MACHINE

# What the tests import stays to the end, and searching it for garbage again and again is slow under emulation.
gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_addoption(parser):
    parser.addoption("--share", choices=["oldest", "newest"], help="leave out what a marker gives to the other")


def pytest_collection_modifyitems(config, items):
    def is_for_another_guest(item):
        processor, share = item.get_closest_marker("only_on"), config.getoption("--share")
        kernel = item.get_closest_marker("one_kernel") or item.get_closest_marker("slow")
        return (processor and processor.args != (MACHINE,)) or (share and kernel and kernel.args != (share,))

    config.hook.pytest_deselected(items=list(filter(is_for_another_guest, items)))
    items[:] = [item for item in items if not is_for_another_guest(item)]


@pytest.fixture(scope="session")
def agsh():
    """The default installation. Its runs are alice's, and the first one starts the services."""
    assert os.uname().release.startswith(os.environ["AGSH_KERNEL"] + "."), "this is not the guest that was asked for"
    return Agsh(new_directory(), run_flags=["--user", "alice"])


@pytest.fixture(scope="session")
def tree():
    """Makes a new directory of alice's on ext4, with the files given."""
    return lambda files=None: populate(new_directory(), files or {}, "alice")
