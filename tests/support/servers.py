"""Puts the tracker of `tool_server` into a manifest, as a local server or as a remote one."""

import json
from pathlib import Path

from support import tool_server
from support.web import Site

SCRIPT = {"tracker.py": Path(tool_server.__file__).read_text()}


def local(directory, more="", reads=()):
    """`directory` has `SCRIPT`."""
    return f"""[servers.tracker]
command = ["python3", "-S", "{directory}/tracker.py"]
fs.read = {json.dumps([str(path) for path in (directory, *reads)])}
exec.allow = ["/usr/bin"]
{more}
"""


def text_of(reply):
    assert not reply.get("isError"), reply
    return reply["content"][0]["text"]


class Tracker(Site):
    """Streamable HTTP, with a session. `/events` answers with a stream, and `/json` with one value."""

    def answer_as_tracker(self, as_stream):
        message, sessions = json.loads(self.body), self.server.sessions
        if message["method"] == "initialize":
            sessions.append(f"session-{len(self.server.requests)}")
        elif self.headers["Mcp-Session-Id"] not in sessions:
            return self.reply(b"", status=404)
        if "id" not in message:
            return self.reply(b"", status=202)
        body = json.dumps(tool_server.answer(message)).encode()
        headers = {"Mcp-Session-Id": sessions[-1], "Content-Type": "application/json"}
        if as_stream:
            return self.reply([b": hello\n\ndata: " + body + b"\n\n"], {**headers, "Content-Type": "text/event-stream"})
        return self.reply(body, headers)

    def on_json(self):
        self.answer_as_tracker(False)

    def on_events(self):
        self.answer_as_tracker(True)
