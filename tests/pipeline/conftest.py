"""These tests run on this machine, but take too long for `cargo xtask test`: `cargo xtask slow-test pipeline`."""

from host.conftest import install, new_directory, run_user, tree

__all__ = ["install", "new_directory", "run_user", "tree"]
