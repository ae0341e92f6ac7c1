"""The part of `cargo xtask slow-test faults` that needs mounts or the BPF programs, and so a guest."""

from guest.conftest import agsh, tree  # noqa: F401
from support.faults import *  # noqa: F403
