"""`agsh codex`, with the real Codex. `cargo xtask slow-test agents` has the other agents."""

import subprocess

import pytest

from support.guest import new_directory, separate_installation
from support.real_agents import CODEX, check_the_job, logged_in

pytestmark = pytest.mark.one_kernel("newest")


@pytest.mark.only_on("x86_64")
def test_codex_edits_tests_and_commits_with_a_subscription_that_it_never_holds():
    with logged_in(separate_installation(), CODEX, new_directory(), "alice") as user:
        check_the_job(user)


def test_without_the_services_the_first_command_says_how_to_start_them(tree):
    # An empty /run hides the services of the other tests.
    script = "mount -t tmpfs none /run; setpriv --reuid alice --regid alice --init-groups agsh codex"
    env = {"PATH": f"/scratch/bin:{tree({'codex': '#!/bin/sh'})}:/usr/bin", "OPENAI_API_KEY": "a-key-of-alices"}
    done = subprocess.run(["unshare", "-m", "sh", "-ec", script], env=env, cwd=tree(), capture_output=True, text=True)
    assert done.returncode == 125 and done.stderr.count("\n") == 1 and "`sudo agsh daemon`" in done.stderr
