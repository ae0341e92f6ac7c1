"""Each real agent through its one command, in a guest. `tests/guest/test_codex.py` has Codex's."""

import pytest

from support.agsh import populate
from support.guest import new_directory, separate_installation
from support.real_agents import AIDER, CLAUDE, CODEX, GEMINI, OPENCODE, check_the_job, logged_in


def by_name(agent):
    return agent.name


@pytest.mark.parametrize("agent", [CLAUDE, GEMINI, OPENCODE, AIDER], ids=by_name)
def test_an_agent_edits_tests_and_commits_with_a_login_that_it_never_holds(agent):
    with logged_in(separate_installation(), agent, new_directory(), "alice") as user:
        check_the_job(user)


def test_claude_goes_on_with_the_last_runs_conversation():
    with logged_in(separate_installation(), CLAUDE, new_directory(), "alice") as user:
        assert user.start_agent("-p", "The word is plum.").returncode == 0
        assert user.start_agent("--continue", "-p", "Which word?").returncode == 0
        assert "The word is plum." in user.server.conversation and "Which word?" in user.server.conversation
        assert sorted(path.name for path in (user.home / ".claude").iterdir()) == [".credentials.json"]


@pytest.mark.parametrize(
    ("agent", "instructions"), [(CLAUDE, "CLAUDE.md"), (CODEX, "AGENTS.md")], ids=["claude", "codex"]
)
def test_an_engine_has_the_instructions_and_the_verbs_and_no_other_file(agent, instructions):
    with logged_in(separate_installation(), agent, new_directory(), "alice") as user:
        manifest = 'version = 1\nextends = ["engineer"]\n\n[engine]\nexec.allow = ["/usr/bin"]\n'
        populate(user.workspace, {instructions: "Always add plums.\n", "engine.toml": manifest}, "alice")
        user.server.play([(agent.verb, {"path": "word"}), agent.shell("cat test.sh")])
        own = ["--skip-git-repo-check"] if agent is CODEX else []
        done = user.start_agent(*agent.arguments, *own, flags=["--manifest", "engine.toml"])
        assert done.returncode == 0, done.stdout + done.stderr
        seen = user.server.conversation
        assert "Always add plums." in seen and "a-word-for-the-verb" in seen
        assert "test.sh: Permission denied" in seen
