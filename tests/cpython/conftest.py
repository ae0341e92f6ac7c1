"""These tests need a guest too, but take too long for `cargo xtask test`."""

from guest.conftest import agsh, tree

__all__ = ["agsh", "tree"]
