"""What the log says about each exec, and the statement that is made from the kernel's events."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

from support.children import decide
from support.probe import Probe
from support.repository import Repository

KEYS = Path("/var/lib/agsh-keys")


def test_an_exec_has_its_command_its_directory_and_its_ancestors(agsh, tree):
    workspace, long = tree({"sub/": ""}), "a word, " * 128
    script = "cd sub; sh -c '/usr/bin/touch \"a b\" --password=hunter2 2>&-; /usr/bin/touch made; /usr/bin/id -u'; :"
    with Probe(agsh, workspace, 'extends = ["engineer"]\nexec.deny = ["/usr/bin/id"]') as run:
        assert run.attempt(f"spawn('/usr/bin/bash', '-c', {script!r})") == "ok"
        assert run.attempt(f"spawn('/usr/bin/true', {long!r}, '', 'end'); spawn('/usr/bin/true', {long * 9!r})") == "ok"
    events = agsh.json_lines("audit", "tail", "--format", "ocsf", "--run", run.run_id)
    python, bash, sh, secret, touch, denied, whole, cut = (it for it in events if it["type_uid"] == 100701)

    assert secret["unmapped"]["exec"]["command"] == ["/usr/bin/touch", "a b", "--password=[redacted]"]
    assert "redacted" in secret["process"]["cmd_line"] and "hunter2" not in json.dumps(events)
    assert [it["process"]["working_directory"] for it in (bash, touch)] == [str(workspace), f"{workspace}/sub"]
    assert touch["process"]["parent_process"]["path"] == sh["process"]["path"]
    ancestors = [it["uid"] for it in touch["process"]["ancestry"]]
    assert ancestors[:-1] == [it["process"]["uid"] for it in (sh, bash, python)]
    [made] = (it for it in events if it["type_uid"] == 100101 and it["file"]["name"] == "made")
    assert made["actor"]["process"]["uid"] == touch["process"]["uid"]
    assert (denied["action"], denied["process"]["cmd_line"]) == ("Denied", "/usr/bin/id -u")

    assert whole["unmapped"]["exec"]["command"] == ["/usr/bin/true", long, "", "end"]
    assert [it["unmapped"]["exec"].get("truncated", False) for it in (whole, cut)] == [False, True]


@pytest.mark.one_kernel("newest")
def test_a_statement_has_the_runs_own_commits_and_the_broker_has_no_key(agsh, tree):
    repository = Repository(agsh, tree({"a": ""}), "alice", "git init -q")
    with repository.session() as session:
        run_id = session.result("get_session")["run_id"]
        repository.outside("git commit -q --allow-empty -m theirs")
        session.result("exec_command", argv=["sh", "-c", "echo new >a; git commit -q --allow-empty -m ours"])
    said = json.loads(base64.b64decode(json.loads(decide(agsh, "attest", run_id, user="alice"))["payload"]))[
        "predicate"
    ]
    assert said["commits"] == [repository.outside("git rev-parse HEAD").strip()]
    assert f"{repository.path}/a" in said["changed"] and "/usr/bin/git" in said["executed"]
    assert agsh.cli("attest", run_id, user="bob").returncode == 1

    broker = agsh.state.stat().st_uid
    reads = [subprocess.run(["cat", KEYS / name], user=broker, capture_output=True) for name in ("log.pub", "log.key")]
    assert [done.returncode for done in reads] == [0, 1]
