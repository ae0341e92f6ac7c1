"""Real toolchains in a guest. They take minutes there, so `cargo xtask slow-test projects` runs these."""

import os
import subprocess

import pytest

from support.agsh import Agsh, as_user, populate
from support.guest import new_directory

PATIENCE = 1800


class Person:
    """alice, with a new home and a project in it, on an installation that has been started."""

    def __init__(self, agsh):
        self.agsh, self.name = agsh, "alice"
        self.home = populate(new_directory(), {".gitconfig": "[user]\nname = Me\nemail = me@example.org\n"}, self.name)
        self.workspace = populate(self.home / "project", {}, self.name)
        self.env = {**agsh.env, "HOME": str(self.home), "PATH": os.environ["PATH"]}

    def has(self, home=(), project=()):
        populate(self.workspace, dict(project))
        populate(self.home, dict(home), self.name)

    def types(self, script):
        """Runs a script outside any sandbox. It must succeed."""
        options = {"cwd": self.workspace, "env": self.env, "timeout": PATIENCE, **as_user(self.name)}
        done = subprocess.run(
            ["bash", "-ec", script], stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def runs(self, script, *flags):
        options = {"user": self.name, "env": self.env, "cwd": self.workspace, "timeout": PATIENCE}
        return self.agsh.cli("run", "--manifest", "agsh.toml", *flags, "--", "sh", "-ec", script, **options)

    def runs_unnoticed(self, script, *flags):
        """The script succeeds in a run, and agsh says nothing."""
        done = self.runs(script, *flags)
        if done.returncode != 0 or "agsh:" in done.stderr:
            denials = {f"{it['operation']} {it['target']}" for it in self.agsh.denials(self.agsh.last_run())}
            pytest.fail("\n".join([done.stdout, done.stderr, *sorted(denials)]))
        return done.stdout


@pytest.fixture
def person():
    agsh = Agsh(new_directory(), run_flags=["--user", "alice"])
    assert agsh.run(new_directory(), 'extends = ["engineer"]', "true").returncode == 0
    return Person(agsh)
