"""A repository that tracks guarded files, and a run in it. Both tiers test git with these."""

import subprocess

from support.agsh import PATIENCE, as_user, populate
from support.mcp_client import Mcp

MANIFEST = """
extends = ["engineer"]
[env.set]
GIT_AUTHOR_NAME = "Alice"
GIT_AUTHOR_EMAIL = "alice@example.org"
GIT_COMMITTER_NAME = "Alice"
GIT_COMMITTER_EMAIL = "alice@example.org"
"""
# `main` is checked out. `other` changes a guarded file and a plain one, and adds a hook. `topic` is behind both.
HISTORY = """
    git init -q -b main --template=
    mkdir .vscode; echo first >.vscode/tasks.json; echo first >code; echo MODE=test >.env.test
    git add -A; git commit -qm first; git branch topic
    git switch -qc other; mkdir .husky; echo 'exit 0' >.husky/pre-push; chmod +x .husky/pre-push
    echo other >.vscode/tasks.json; echo other >code; git add -A; git commit -qm other
    git switch -q main; echo main >.vscode/tasks.json; git commit -qam main
"""
# Makes the branch `authored`, whose guarded file has new content, without writing that file.
AUTHOR = """
    export GIT_INDEX_FILE=$TMPDIR/index; git read-tree HEAD; blob=$(echo authored | git hash-object -w --stdin)
    git update-index --add --cacheinfo 100644,$blob,.vscode/tasks.json --cacheinfo 100644,$blob,.a/new
    git update-index --force-remove code
    git branch authored $(git commit-tree -p HEAD -m authored $(git write-tree)); unset GIT_INDEX_FILE
"""


class Repository:
    """A directory of `user`'s, in which `outside` runs scripts with no sandbox."""

    def __init__(self, agsh, path, user, script=HISTORY):
        self.agsh, self.path, self.user = agsh, path, user
        self.outside(script)

    def outside(self, script):
        env = {"PATH": "/usr/bin:/bin", "HOME": "/nonexistent"}
        for who in ["AUTHOR", "COMMITTER"]:
            env |= {f"GIT_{who}_NAME": "Alice", f"GIT_{who}_EMAIL": "alice@example.org"}
        options = {"cwd": self.path, "env": env, "text": True, "timeout": PATIENCE, **as_user(self.user)}
        return subprocess.check_output(["sh", "-ec", script], **options)

    def add(self, files):
        populate(self.path, files, self.user)

    def run(self, script, beneath=".", manifest=MANIFEST):
        return self.agsh.run(self.path / beneath, manifest, "sh", "-ec", script)

    def works(self, script, **options):
        done = self.run(script, **options)
        assert done.returncode == 0 and "agsh: denied" not in done.stderr, done.stderr
        return done.stdout

    def session(self):
        return Mcp(self.agsh.start("mcp", *self.agsh.flags(self.path, MANIFEST)))

    def read(self, name):
        return (self.path / name).read_text()

    def state(self):
        """The branch, and all that differs from it."""
        return self.outside("git status --short --branch --untracked-files=all")
