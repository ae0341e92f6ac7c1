"""A workspace, a home and an agsh installation for the commands that need no service."""

import json
import os
import subprocess

from support.agsh import PATIENCE


class Site:
    def __init__(self, root):
        self.root = root.resolve()
        self.workspace = self.root / "my wörk[1]"
        self.home = self.root / "home"
        self.config = self.root / "agsh/etc"
        self.manifest = self.root / "manifest.toml"
        for directory in (self.workspace, self.home, self.config / "roles"):
            directory.mkdir(parents=True)
        self.env = {"PATH": "/usr/bin:/bin", "HOME": str(self.home), "AGSH_HOME": str(self.config.parent)}

    def agsh(self, *args):
        command = [os.environ["AGSH_BIN"], *map(str, args)]
        return subprocess.run(
            command, cwd=self.workspace, env=self.env, capture_output=True, text=True, timeout=PATIENCE
        )

    def write(self, rules):
        self.manifest.write_text(f"version = 1\n{rules}\n")

    def check(self, rules):
        self.write(rules)
        return self.agsh("check", self.manifest)

    def sealed(self, rules):
        self.write(rules)
        result = self.agsh("check", "--json", self.manifest)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["sealed"]

    def why(self, operation, target):
        result = self.agsh("why", "--json", "--manifest", self.manifest, operation, target)
        assert result.returncode in (0, 1), result.stderr
        decision = json.loads(result.stdout)
        assert decision["allowed"] == (result.returncode == 0)
        return decision

    def allows(self, operation, target):
        return self.why(operation, target)["allowed"]
