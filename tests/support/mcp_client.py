"""A minimal MCP client, for tests that are not about clients. It starts far quicker than an SDK."""

import itertools
import json

from support.agsh import PATIENCE


class Mcp:
    def __init__(self, process, name="tests"):
        """`process` is a started `agsh mcp`, with pipes."""
        self.process = process
        self.list_changes = 0
        self._ids = itertools.count(1)
        client = {"name": name, "version": "1"}
        self.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client})
        self.send({"method": "notifications/initialized"})

    def send(self, message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")
        self.process.stdin.flush()

    def begin(self, method, params):
        """Sends a request, and returns its id."""
        request_id = next(self._ids)
        self.send({"id": request_id, "method": method, "params": params})
        return request_id

    def receive(self):
        """The next message, apart from news that the list of verbs has changed, which is only counted."""
        while (message := json.loads(self.next_line())).get("method") == "notifications/tools/list_changed":
            self.list_changes += 1
        return message

    def next_line(self):
        line = self.process.stdout.readline()
        assert line, f"agsh mcp ended with {self.process.wait()}"
        return line

    def request(self, method, params):
        request_id = self.begin(method, params)
        reply = self.receive()
        assert reply["id"] == request_id and "result" in reply, reply
        return reply["result"]

    def call(self, verb, /, **arguments):
        return self.request("tools/call", {"name": verb, "arguments": arguments})

    def result(self, verb, /, **arguments):
        """The structured result of a call that must succeed."""
        reply = self.call(verb, **arguments)
        assert not reply.get("isError"), reply
        return reply["structuredContent"]

    def refusal(self, verb, /, **arguments):
        """The structured part of a call that must fail."""
        reply = self.call(verb, **arguments)
        assert reply.get("isError"), reply
        assert reply["content"][0]["text"] == reply["structuredContent"]["message"]
        return reply["structuredContent"]

    def close(self):
        self.process.stdin.close()
        status = self.process.wait(PATIENCE)
        self.process.stdout.close()
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
