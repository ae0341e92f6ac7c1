"""The seed of a run of the fault suite, and the figures that it prints at its end. A conftest.py imports all of it."""

import pytest

__all__ = ["figure", "pytest_addoption", "pytest_terminal_summary", "seed"]

FIGURES = {}


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=1, help="chooses the moments and places of the faults")


@pytest.fixture(scope="session")
def seed(request):
    return request.config.getoption("--seed")


@pytest.fixture(scope="session")
def figure():
    """Takes a name and a value."""
    return FIGURES.__setitem__


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(f"figures, with seed {config.getoption('--seed')}")
    for name, value in FIGURES.items():
        terminalreporter.line(f"{name}: {value}")
