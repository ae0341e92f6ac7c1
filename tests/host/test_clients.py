"""The official SDKs drive every verb, and the pages about verbs and clients hold."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support import every_verb
from support.agsh import PATIENCE
from support.mcp_client import Mcp
from support.mcp_http import node, node_module, serving_mcp
from support.session import FILES, Session
from support.web import PNG, WebServer, serving
from support.web_site import open_web

CLIENTS = Path(__file__).parents[1] / "clients"
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def web(install, new_directory, account):
    with contextlib.ExitStack() as stack:
        web = open_web(stack, install(), new_directory())
        web.plain, web.user = stack.enter_context(serving(WebServer(None))), account.pw_name
        web.manifest = every_verb.manifest(web, web.user)
        yield web


def driver(name, directory):
    if name != "typescript":
        python = os.environ["AGSH_PYTHON_OLD_MCP"] if name == "python-1" else sys.executable
        return [python, CLIENTS / "drive.py", *(["--discover"] if name == "python-2026" else [])]
    (directory / "node_modules").symlink_to(node_module(""))
    return [node(), shutil.copy(CLIENTS / "drive.ts", directory / "drive.mts")]


@pytest.mark.parametrize(
    ("sdk", "transport"),
    [
        ("python-1", "stdio"),
        ("python-2", "http"),
        ("python-2026", "stdio"),
        ("python-2026", "http"),
        ("typescript", "stdio"),
        ("typescript", "http"),
    ],
)
def test_the_official_sdks_drive_every_verb(web, tree, tmp_path, sdk, transport):
    agsh, table = web.agsh, every_verb.calls(web, web.user)
    files, image = {**FILES, "image": PNG}, ("read_file", {"path": "image", "base64": True})
    with contextlib.ExitStack() as stack:
        if transport == "http":
            door = stack.enter_context(serving_mcp(agsh, tree(files), web.manifest))
            server = {"url": door.url, "token": door.token}
        else:
            server = {"command": agsh.binary, "args": ["mcp", *agsh.flags(tree(files), web.manifest)], "env": agsh.env}
        order = json.dumps({"server": server, "calls": [image, *(call[:2] for call in table)]})
        done = subprocess.run(
            driver(sdk, tmp_path), input=order, env=agsh.env, capture_output=True, text=True, timeout=PATIENCE
        )
    assert done.returncode == 0, done.stderr
    told = json.loads(done.stdout)
    shown = told["replies"].pop(0)
    assert [block["type"] for block in shown["content"]] == ["text", "image"] and not shown.get("structuredContent")
    assert set(told["tools"]) == {verb for verb, *_ in table}, "add the verb to tests/support/every_verb.py"
    for (verb, _, expected), reply in zip(table, told["replies"], strict=True):
        got = {**reply["structuredContent"], "isError": reply["isError"]}
        assert got.items() >= {"isError": False, **expected}.items(), (verb, reply)
    assert "working" in told["progress"]
    assert sdk == "typescript" or told["version"] == ("2026-07-28" if sdk == "python-2026" else "2025-11-25")


def test_the_reference_has_every_verb_as_its_schemas_do(web, tree):
    def fields(schema):
        for name, field in schema["properties"].items():
            if name not in ["handle", "suggested_next"]:
                yield name
            yield from field.get("items", {}).get("properties", [])

    rows = re.findall(r"^\| `(\w+)` \|(.*)\|(.*)\|$", (DOCS / "verbs.md").read_text(), re.MULTILINE)
    written = {
        verb: (sorted(re.findall(r"`(\w+)`(\??)", taken)), sorted(re.findall(r"`(\w+)`", given)))
        for verb, taken, given in rows
    }
    with Session(web.agsh, tree(), web.manifest) as mcp:
        actual = {}
        for verb, tool in mcp.tools.items():
            taken = tool["inputSchema"]
            marked = [(name, "" if name in taken.get("required", []) else "?") for name in taken["properties"]]
            given = sorted(fields(tool["outputSchema"])) if verb != "read_file" else written[verb][1]
            actual[verb] = (sorted(marked), given)
    assert written == actual


def test_the_pipelines_in_the_manual_run(agsh, tree):
    examples = re.findall(r'```json\n(\{"pipeline".*?)```', (DOCS / "pipes.md").read_text(), re.DOTALL)
    with Session(agsh, tree({"docs/a.md": "# A\nTODO", "docs/b.txt": ""})) as mcp:
        results = [mcp.result("pipeline", **json.loads(example))["result"] for example in examples]
    path = f"{mcp.workspace}/docs/a.md"
    assert results == [[{"path": path, "content": "# A\nTODO", "size": 8}], {path: 1}]


SET_UPS = re.findall(
    r"^## (.*)\n(?:(?!^## )[\s\S])*?```(json|toml|yaml)\n([\s\S]*?)```", (DOCS / "clients.md").read_text(), re.MULTILINE
)


@pytest.mark.parametrize(("client", "language", "text"), SET_UPS, ids=[client for client, *_ in SET_UPS])
def test_each_clients_set_up_starts_a_server(agsh, tree, client, language, text):
    if language == "yaml":
        parse = f"console.log(JSON.stringify(require({str(node_module('yaml'))!r}).parse(process.argv[1])))"
        text = subprocess.check_output([node(), "-e", parse, text], text=True)
    settings = tomllib.loads(text) if language == "toml" else json.loads(text)
    [server] = [settings[key]["agsh"] for key in ["mcpServers", "mcp_servers", "servers"] if key in settings]
    workspace = tree({"a": client})
    arguments = [word.replace("${workspaceFolder}", str(workspace)) for word in server["args"]]
    with Mcp(agsh.start(*arguments, *agsh.run_flags, cwd=workspace)) as mcp:
        assert server["command"] == "agsh" and mcp.result("read_file", path="a")["content"] == client
