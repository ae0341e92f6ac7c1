"""Gives the machine a host.toml for a while."""

import contextlib

from support.agsh import eventually, populate


@contextlib.contextmanager
def host_policy(agsh, text):
    try:
        yield populate(agsh.config, {"host.toml": text}) / "host.toml"
    finally:
        (agsh.config / "host.toml").unlink()


def until_logged(agsh, run_id, kind, count=1):
    def found():
        events = agsh.json_lines("audit", "tail", "--json", "--run", run_id, "--kind", kind)
        return len(events) >= count and events

    return eventually(found, f"the run has {count} {kind}")
