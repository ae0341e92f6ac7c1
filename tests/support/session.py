"""A session with a run's verbs, which checks each reply against the verb's output schema."""

import os
import signal

import jsonschema

from support.agsh import eventually, is_alive
from support.mcp_client import Mcp

MANIFEST = """extends = ["engineer"]
fs.deny = ["**/.env*", "!**/.env.example", "vault"]
fs.deny_write = ["locked"]
exec.deny = ["/usr/bin/id"]
"""
FILES = {"a": "text", ".env": "hunter2", ".env.example": "sample", "vault/key": "", "locked/a": "", "sub/b": "inner"}
MIB = 1 << 20


class Session(Mcp):
    def __init__(self, agsh, workspace, manifest=MANIFEST, *flags, client="tests", **options):
        super().__init__(agsh.start("mcp", *agsh.flags(workspace, manifest), *flags, **options), client)
        self.workspace = workspace
        self.tools = {tool["name"]: tool for tool in self.request("tools/list", {})["tools"]}

    def call(self, verb, /, **arguments):
        reply = super().call(verb, **arguments)
        if "outputSchema" in self.tools.get(verb, {}):
            jsonschema.Draft202012Validator(self.tools[verb]["outputSchema"]).validate(reply["structuredContent"])
        return reply

    def error(self, verb, /, **arguments):
        """The message of a call that fails, though no rule refuses it."""
        failure = self.refusal(verb, **arguments)
        assert failure.keys() == {"message"}
        return failure["message"]

    def shell(self, script, **arguments):
        return self.result("exec_command", argv=["sh", "-c", script], **arguments)

    def begin_shell(self, script):
        return self.begin("tools/call", {"name": "exec_command", "arguments": {"argv": ["sh", "-c", script]}})

    def job(self, script):
        return self.result("start_job", argv=["sh", "-c", script])["job_id"]

    def pipe(self, *steps):
        return self.result("pipeline", pipeline=steps)

    def follow(self, hint):
        return self.result(hint["tool"], **hint["args"])

    def whole(self, result, field):
        """All of a field that may have been cut."""
        if not any(cut["field"] == field for cut in result.get("cut", [])):
            return result[field]
        page = self.result("get_result", handle=result["handle"], field=field)
        value = page["value"]
        while "next_offset" in page:
            page = self.result("get_result", handle=result["handle"], field=field, offset=page["next_offset"])
            value += page["value"]
        return value

    def events(self, agsh, kind=None):
        return agsh.events(self.result("get_session")["run_id"], kind)


def pid_in(path):
    return int(eventually(lambda: path.exists() and path.read_text(), "the command has started"))


def kill_broker(agsh):
    """The enforcer then starts another."""
    broker = agsh.services()["broker"]
    os.kill(broker, signal.SIGKILL)
    eventually(lambda: not is_alive(broker), "the broker is gone")
