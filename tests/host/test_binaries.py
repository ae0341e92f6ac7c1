"""Each trust zone has a binary. They work only together, and each has no more than its zone needs."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from support.agsh import BINARIES, PATIENCE, Agsh, copy_binaries, eventually, is_alive
from support.session import FILES, Session, kill_broker

ENGINEER = 'extends = ["engineer"]'
OTHERS = BINARIES[1:]


@pytest.fixture
def copied(agsh, new_directory):
    """An installation with binaries of its own, which a test may damage. Its services have not started."""
    installation = Agsh(new_directory(), new_directory(), agsh.run_flags, copy_binaries(new_directory()))
    yield installation
    installation.stop()


def path_of(installation, name):
    return Path(installation.binary).with_name(name)


def binaries_check(installation):
    checks = json.loads(installation.cli("doctor", "--json").stdout)["checks"]
    return next(check for check in checks if check["name"] == "binaries")


def assert_named(installation, workspace, problem):
    """Every way to start the services refuses, and says what is wrong and how to mend it."""
    run, daemon = installation.run(workspace, ENGINEER, "true"), installation.cli("daemon", "--on-demand")
    assert (run.returncode, daemon.returncode) == (125, 1)
    for done in (run, daemon):
        assert problem in done.stderr and "from one build into one directory" in done.stderr
    check = binaries_check(installation)
    assert not check["ok"] and problem in check["detail"] and installation.services() == {}


def test_binaries_that_are_copied_together_work_through_a_link_to_agsh(copied, tree, new_directory):
    (link := new_directory() / "agsh").symlink_to(copied.binary)
    copied.binary = str(link)
    assert copied.run(tree(), ENGINEER, "true").returncode == 0


@pytest.mark.parametrize("name", OTHERS)
def test_a_missing_binary_is_named(copied, tree, name):
    path_of(copied, name).unlink()
    assert_named(copied, tree(), f"{path_of(copied, name)} is missing")


@pytest.mark.parametrize("name", OTHERS)
def test_a_binary_of_another_build_is_named(copied, tree, name):
    path, section = path_of(copied, name), copied.scratch / "id"
    section.write_text("0123456789abcdef")
    subprocess.run(["objcopy", f"--update-section=.agsh.build_id={section}", path], check=True)
    assert_named(copied, tree(), f"{path} is of build 0123456789abcdef")


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda path: path.write_text("#!/bin/sh\n"), "is not of this build"),
        (lambda path: path.chmod(0o644), "is not an executable file"),
        (lambda path: path.chmod(0o757), "can be written by every user"),
    ],
)
def test_a_file_that_root_should_not_execute_is_named(copied, tree, damage, problem):
    damage(path := path_of(copied, "agsh-worker"))
    assert_named(copied, tree(), f"{path} {problem}")


def test_agshd_makes_the_same_check_when_it_is_started_directly(copied):
    daemon = [path_of(copied, "agshd"), "--check"]
    assert subprocess.run(daemon, env=copied.env, timeout=PATIENCE).returncode == 0
    os.unlink(copied.binary)
    done = subprocess.run(daemon, env=copied.env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and f"{copied.binary} is missing" in done.stderr


def test_running_services_keep_their_binaries_when_the_files_are_replaced(copied, tree):
    assert copied.run(tree(), ENGINEER, "true").returncode == 0
    for name in OTHERS:
        path_of(copied, name).unlink()
        path_of(copied, name).symlink_to("/bin/false")
    os.kill(zygote := copied.zygote(), signal.SIGKILL)
    eventually(lambda: not is_alive(zygote), "the zygote is gone")
    kill_broker(copied)
    with Session(copied, tree(FILES)) as session:
        assert session.pipe({"tool": "read_file", "args": {"path": "a"}}, ".content")["result"] == "text"


@pytest.mark.parametrize("name", ["agsh-broker", "agsh-worker"])
def test_a_service_that_a_person_starts_says_what_to_start_instead(agsh, name):
    done = subprocess.run([path_of(agsh, name)], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 1 and "agsh daemon" in done.stderr


@pytest.mark.parametrize(
    ("library", "holder"),
    [*((name, "agsh-broker") for name in ["hyper", "jaq-core", "rusqlite", "rustls", "tokio"]), ("rmcp", "agsh")],
)
def test_the_binaries_that_start_as_root_have_no_code_of_the_brokers_libraries(agsh, library, holder):
    # Each library's code names its source files, for its panics.
    has_it = {name for name in BINARIES if f"/{library}-".encode() in path_of(agsh, name).read_bytes()}
    assert holder in has_it and not has_it & {"agshd", "agsh-worker"}


def test_every_thread_of_the_broker_has_a_seccomp_filter_that_the_enforcer_lacks(agsh, tree):
    def filters(task):
        status = dict(line.split(":\t", 1) for line in (task / "status").read_text().splitlines() if ":\t" in line)
        return int(status["Seccomp_filters"])

    assert agsh.run(tree(), ENGINEER, "true").returncode == 0
    enforcer, broker = (Path(f"/proc/{agsh.services()[role]}") for role in ("enforcer", "broker"))
    threads = list((broker / "task").iterdir())
    assert len(threads) > 1 and {filters(thread) for thread in threads} == {filters(enforcer) + 1}
