"""`agsh codex`, with the real Codex. `cargo xtask slow-test agents` has the other agents."""

import pytest

from support.guest import new_directory, separate_installation
from support.real_agents import CODEX, check_the_job, logged_in

pytestmark = pytest.mark.one_kernel("newest")


def test_codex_edits_tests_and_commits_with_a_subscription_that_it_never_holds():
    with logged_in(separate_installation(), CODEX, new_directory(), "alice") as user:
        check_the_job(user)
