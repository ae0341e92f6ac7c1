"""Children whose verbs a test can call, and the command line for requests."""

import json

from support.mcp_client import Mcp


class Child(Mcp):
    """Its command is `agsh mcp`, whose input and output go through its parent's verbs."""

    def __init__(self, parent, **spawn):
        spawned = parent.result("spawn_agent", argv=["agsh", "mcp"], **spawn)
        self.parent, self.run_id, self.job_id = parent, spawned["run_id"], spawned["job_id"]
        self.offset, self.unread = 0, ""
        super().__init__(None)

    def send(self, message):
        self.parent.result("write_job", job_id=self.job_id, input=json.dumps({"jsonrpc": "2.0", **message}) + "\n")

    def next_line(self):
        while "\n" not in self.unread:
            job = self.parent.result("get_job", job_id=self.job_id, offset=self.offset, until="\n", wait_seconds=100)
            assert job["running"] or job["output"], "the child has ended"
            self.offset, self.unread = job["next_offset"], self.unread + job["output"]
        line, self.unread = self.unread.split("\n", 1)
        return line


def ask(mcp, manifest, reason="It is needed."):
    return mcp.result("request_capability", manifest=manifest, reason=reason)


def decide(agsh, *words, **options):
    done = agsh.cli(*words, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def requests(agsh, *flags, **options):
    return {request["id"]: request for request in agsh.json_lines("requests", "--json", *flags, **options)[0]}


def history(agsh, request_id, run_id=None):
    """Each status that the log gives a request. Naming its run spares reading all the rest."""
    changes = [event["request"] for event in agsh.events(run_id, "request_changed")]
    return [change["status"] for change in changes if change["id"] == request_id]
