"""The part of `cargo xtask slow-test faults` that runs on this machine, in the Landlock tier."""

from host.conftest import *  # noqa: F403
from support.faults import *  # noqa: F403
