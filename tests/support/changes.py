"""Looks at a workspace, and at what `agsh changes` and `agsh undo` say and do there. Both tiers test with these."""

import json
import os
import re
import stat
from pathlib import Path

from support.agsh import populate

ENGINEER = 'extends = ["engineer"]\n'


def snapshot(top, without=(".git",)):
    """Each path's type, mode, and content or target."""
    found = {}
    for directory, directories, files in os.walk(top):
        directories[:] = [name for name in directories if name not in without]
        for path in (Path(directory, name) for name in directories + files):
            mode = path.lstat().st_mode
            content = path.readlink() if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None
            found[str(path.relative_to(top))] = (stat.filemode(mode), content)
    return found


class Workspace:
    """A directory of `user`'s, who types commands in it. `settings` is the text of their changes.toml."""

    def __init__(self, agsh, path, user, settings=None):
        self.agsh, self.path, self.user, self.env = agsh, path, user, {}
        if settings is not None:
            config = populate(f"{path}-config", {"agsh/changes.toml": settings}, user)
            self.env = {"XDG_CONFIG_HOME": str(config)}

    def types(self, *words, **options):
        return self.agsh.cli(*words, user=self.user, cwd=self.path, env=self.env, **options)

    def run(self, script, *flags, manifest=ENGINEER):
        """Runs a script that must succeed, and returns standard error without the Landlock tier's notice."""
        flags = [*self.agsh.flags(self.path, manifest), *flags]
        done = self.types("run", *flags, "--", "sh", "-ec", script)
        assert done.returncode == 0, done.stderr
        return re.sub(r"agsh: not enforced by landlock: .*\n", "", done.stderr)

    def listing(self, *words):
        done = self.types("changes", "--json", *words)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    def blame(self, *words):
        """For each path, how it changed and the text of each call that did it."""
        listing = self.listing(*words)
        text = {call: f"{it['verb']} {it['text']}".strip() for call, it in listing["calls"].items()}
        return {it["path"]: (it["change"], *(text[call] for call in it["calls"])) for it in listing["files"]}

    def undo(self, *words, status=0):
        done = self.types("undo", "--yes", *words)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def add(self, files):
        for name, content in files.items():
            (self.path / name).write_text(content)
            os.chown(self.path / name, self.path.stat().st_uid, -1)

    def read(self, name):
        return (self.path / name).read_text()

    def snapshot(self):
        return snapshot(self.path)
