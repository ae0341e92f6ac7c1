"""Adds triggers, and reads how they have fired."""

from support.agsh import eventually


class Triggers:
    """Those of one installation's user, whose runs have `workspace` and `manifest`."""

    def __init__(self, agsh, workspace, manifest):
        self.agsh, self.workspace, self.manifest = agsh, workspace, manifest
        self.user = agsh.run_flags[-2:] if "--user" in agsh.run_flags else []

    def attempt(self, name, *words, **options):
        flags = self.agsh.flags(self.workspace, self.manifest)
        return self.agsh.cli("trigger", "add", name, *flags, *words, **options)

    def add(self, name, *words, script=None, **options):
        done = self.attempt(name, *words, *(["--", "sh", "-c", script] if script else []), **options)
        assert done.returncode == 0, done.stderr
        eventually(lambda: not self.get(name)["problem"], "it is ready")
        return done.stdout.strip()

    def do(self, action, *words):
        [answer] = self.agsh.json_lines("trigger", action, "--json", *self.user, *words)
        return answer

    def get(self, name):
        return {trigger["name"]: trigger for trigger in self.do("list")}[name]

    def last(self, name):
        """The last firing, once there is one that is over."""

        def over():
            last = self.get(name)["last"]
            return last if last and (last["exit_code"] is not None or last["error"]) else None

        return eventually(over, f"{name} has run")

    def firings(self, name, outcome="fired"):
        events = self.agsh.events(kind="trigger_fired")
        return [event for event in events if (event["name"], event["outcome"]) == (name, outcome)]

    def lines(self, file, count):
        """Once the workspace's `file` has at least that many."""
        path = self.workspace / file
        read = lambda: path.read_text().splitlines() if path.exists() else []  # noqa: E731
        eventually(lambda: len(read()) >= count, f"{file} has {count} lines")
        return read()
