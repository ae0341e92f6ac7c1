"""Hermes as an engine, in a guest. It takes minutes to start there, so `cargo xtask slow-test agents` runs this."""

import json
import os
import re
from pathlib import Path

import pytest

from support.agsh import Agsh, populate
from support.guest import new_directory
from support.model import Turn, scripted_model


@pytest.fixture
def model():
    with scripted_model() as server:
        yield server


def test_hermes_calls_a_verb_and_its_own_terminal_is_denied_the_workspace(model):
    agsh = Agsh(new_directory(), run_flags=["--user", "alice"])
    page = (Path(os.environ["AGSH_REPO"]) / "docs/engines.md").read_text()
    populate(
        "/home/alice", {".hermes/profiles/agsh/config.yaml": re.search(r"```yaml\n(.*?)```", page, re.S)[1]}, "alice"
    )
    word, python = os.urandom(8).hex(), Path(os.environ["AGSH_PYTHON_OLD_MCP"])
    workspace = populate(new_directory(), {"word": word}, "alice")

    def script(order):
        results = [message["content"] for message in order["messages"] if message["role"] == "tool"]
        calls = [("mcp__agsh__read_file", {"path": "word"}), ("terminal", {"command": f"cat {workspace}/word"})]
        return (
            Turn("\n=====\n".join(results)) if results else Turn(calls=[(it, json.dumps(args)) for it, args in calls])
        )

    model.play(script)
    manifest = f'extends = ["engineer", "hermes"]\n{model.line}engine.exec.allow = ["{python.parent.parent}"]'
    done = agsh.run(
        workspace, manifest, python, python.with_name("hermes"), "-p", "agsh", "-z", "Read it.", timeout=900
    )
    assert done.returncode == 0, done.stderr
    by_verb, by_terminal = done.stdout.split("=====")
    assert word in by_verb and word not in by_terminal and "Permission denied" in by_terminal
    run, engine = [event["run_id"] for event in agsh.events(kind="run_started")]
    assert [(end["verb"], end["outcome"]) for end in agsh.events(run, "call_ended")] == [("read_file", "ok")]
    assert ("read", f"{workspace}/word") in [(it["operation"], it["target"]) for it in agsh.denials(engine)]
