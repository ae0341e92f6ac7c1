"""Fixtures that a module of tests/host imports. The first two replace the `agsh` that all share."""

import contextlib

import pytest

from support.servers import Tracker
from support.web_site import open_web


@pytest.fixture(name="agsh")
def agsh_per_test(installation):
    return installation


@pytest.fixture(name="agsh", scope="module")
def agsh_per_module(install):
    return install()


@pytest.fixture(name="web", scope="module")
def tracker_site(agsh, new_directory):
    with contextlib.ExitStack() as stack:
        web = open_web(stack, agsh, new_directory())
        web.server.RequestHandlerClass, web.server.sessions = Tracker, []
        yield web
