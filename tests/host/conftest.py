"""The Landlock tier runs the real services with no guest. Under root the runs are nobody's."""

import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.agsh import Agsh, copy_binaries, populate
from support.human_door import grpc_modules
from support.model import ECHO, scripted_model
from support.policy_site import Site
from support.session import FILES, Session


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=[0, 1], help="run only every other file, starting at this one")


def pytest_collection_modifyitems(config, items):
    if (half := config.getoption("--half", default=None)) is not None:
        files = sorted({item.path for item in items})[half::2]
        config.hook.pytest_deselected(items=[item for item in items if item.path not in files])
        items[:] = [item for item in items if item.path in files]


@pytest.fixture(scope="session", autouse=True)
def surroundings():
    """No test depends on where or how pytest was started, nor on the caller's settings for git or a proxy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGSH_BIN", os.path.abspath(os.environ["AGSH_BIN"]))
        patch.chdir("/")
        for name in list(os.environ):
            if name.startswith("GIT_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        mask = os.umask(0o022)
        yield
        os.umask(mask)


@pytest.fixture(scope="session")
def run_user():
    """The user of the runs, unless that is the caller."""
    return "nobody" if os.geteuid() == 0 else None


@pytest.fixture(scope="session")
def account(run_user):
    """The name and the uid of the runs' user, whoever that is."""
    return pwd.getpwnam(run_user) if run_user else pwd.getpwuid(os.getuid())


@pytest.fixture(scope="session")
def new_directory():
    """Makes directories that every user can reach, with paths short enough for a socket."""
    top = Path(tempfile.mkdtemp(prefix="agsh-test-", dir="/tmp")).resolve()
    top.chmod(0o755)

    def make():
        path = Path(tempfile.mkdtemp(dir=top))
        path.chmod(0o755)
        return path

    yield make
    subprocess.run(["chmod", "-R", "u+rwX", top], check=True)
    shutil.rmtree(top)


@pytest.fixture(scope="session")
def install(new_directory, run_user):
    """Makes an installation. Its first run starts its services, and the session's end stops them."""
    # The checkout may lie where the run's user cannot go.
    binary = copy_binaries(new_directory())
    made = []

    def make(unprivileged=False):
        home = populate(new_directory(), {}, run_user if unprivileged else None)
        user = ["--user", run_user] if run_user else []
        made.append(Agsh(new_directory(), home, ["--enforcement", "landlock", *user], binary))
        return made[-1]

    yield make
    for installation in made:
        installation.stop()


@pytest.fixture(scope="session")
def agsh(install):
    return install()


@pytest.fixture
def installation(install):
    """One for this test alone, which stops with it."""
    agsh = install()
    yield agsh
    agsh.stop()


@pytest.fixture
def site(new_directory):
    return Site(new_directory())


@pytest.fixture(scope="session")
def schema(tmp_path_factory):
    return grpc_modules(tmp_path_factory.mktemp("generated"))


@pytest.fixture(scope="session")
def tree(new_directory, run_user):
    """Makes a new directory of the run's user's, with the files given."""
    return lambda files=None: populate(new_directory(), files or {}, run_user)


@pytest.fixture
def mcp(agsh, tree):
    with Session(agsh, tree(FILES)) as session:
        yield session


@pytest.fixture(scope="session")
def model_server():
    with scripted_model() as server:
        yield server


@pytest.fixture
def model(model_server):
    """It echoes the last message until it is told what to `play`."""
    model_server.play(ECHO)
    return model_server
