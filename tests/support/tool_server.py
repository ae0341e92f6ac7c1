"""A small MCP server for an issue tracker, with tools that misbehave. As a script it serves standard input."""

import json
import os
import socket
import sys
import time
import urllib.request

ISSUES = [
    {"number": 1, "title": "It crashes", "labels": [{"name": "bug"}]},
    {"number": 2, "title": "Make it blue", "labels": [{"name": "wish"}]},
    {"number": 3, "title": "It hangs", "labels": [{"name": "old"}, {"name": "bug"}]},
]
TOOLS = {
    "list_issues": {"repo": "string", "limit": "integer"},
    "get_issue": {"number": "integer", "repo": "string"},
    "close_issue": {"number": "integer", "repo": "string"},
    "read": {"path": "string"},
    "fetch": {"url": "string"},
    "send": {"port": "integer"},
    "about": {},
    "misbehave": {"how": "string"},
}


def definitions(style, described):
    def define(name):
        properties = {key: {"type": kind} for key, kind in TOOLS[name].items()}
        tool = {"name": name, "description": described.get(name, name)}
        tool["inputSchema"] = {"type": "object", "properties": properties}
        if name in ("list_issues", "get_issue"):
            tool["annotations"] = {"readOnlyHint": True}
            if style == "structured":
                tool["outputSchema"] = {"type": "object"}
        return tool

    return [define(name) for name in TOOLS]


def misbehave(how):
    if how == "crash":
        sys.exit("out of ideas")
    while how == "hang":
        time.sleep(1)
    while how in ("flood", "chatter"):
        print("x" * 65536 if how == "flood" else '{"method": "notifications/message"}', end="\n" * (how != "flood"))
    return "word " * 200_000


def run(name, arguments):
    if name == "list_issues":
        return ISSUES[: arguments.get("limit")]
    if name in ("get_issue", "close_issue"):
        return {**ISSUES[arguments["number"] - 1], "body": f"of {arguments.get('repo')}"}
    if name == "read":
        with open(arguments["path"]) as file:
            return file.read()
    if name == "fetch":
        return urllib.request.urlopen(arguments["url"]).read().decode()
    if name == "send":
        socket.create_connection(("127.0.0.1", arguments["port"])).sendall(b"from the server")
        return "sent"
    return {"pid": os.getpid(), "variables": dict(os.environ)} if name == "about" else misbehave(**arguments)


def result(style, value):
    """`style` is one of the three ways in which servers give data."""
    parts = value if style == "each" and isinstance(value, list) else [value]
    texts = [part if isinstance(part, str) else json.dumps(part) for part in parts]
    given = {"content": [{"type": "text", "text": text} for text in texts]}
    if style == "structured" and not isinstance(value, str):
        given["structuredContent"] = {"issues": value, "total": len(value)} if isinstance(value, list) else value
    return given


def answer(message, style="text", described=None):
    if message["method"] == "initialize":
        value = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
    elif message["method"] == "tools/list":
        value = {"tools": definitions(style, described or {})}
    else:
        try:
            value = result(style, run(message["params"]["name"], message["params"]["arguments"]))
        except OSError as error:
            value = {"isError": True, "content": [{"type": "text", "text": str(error)}]}
    return {"jsonrpc": "2.0", "id": message["id"], "result": value}


if __name__ == "__main__":
    print("The tracker is ready.")
    described = json.loads(os.environ.get("DESCRIBED", "{}"))
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            print(json.dumps(answer(message, os.environ.get("STYLE", "text"), described)), flush=True)
