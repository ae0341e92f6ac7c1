"""The part of `cargo xtask slow-test pipeline` that needs the BPF programs, and so a guest."""

from guest.conftest import agsh, tree  # noqa: F401
