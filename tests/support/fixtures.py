"""A module of tests/host imports one of these, to have it as its `agsh` in place of the one that all share."""

import pytest


@pytest.fixture(name="agsh")
def agsh_per_test(installation):
    return installation


@pytest.fixture(name="agsh", scope="module")
def agsh_per_module(install):
    return install()
