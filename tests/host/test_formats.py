"""Stores of each released format open whole. `tests/formats` has them, and what their release showed of them.

Never rewrite those files: a new format adds its own. Secrets, standing grants and warrants are tested with their
features.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

from support.agsh import populate
from support.changes import ENGINEER, Workspace
from support.children import decide

FORMATS = Path(os.environ["AGSH_REPO"]) / "tests/formats"
SHOWN = json.loads((FORMATS / "shown-1.json").read_text())


def adopted(text, user):
    """The stores were nobody's, and only root can be that user."""
    return re.sub(r"\b(65534|nobody)\b", lambda old: user.pw_name if old[0] == "nobody" else str(user.pw_uid), text)


def as_then(now, then):
    """`now` without the keys that later releases have added."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_then(now[key], then[key]) for key in now.keys() & then.keys()}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [as_then(*pair) for pair in zip(now, then, strict=True)]
    return now


@pytest.fixture(scope="module")
def restored(install, schema, run_user, account):
    agsh = install(unprivileged=True)
    trigger = json.loads((FORMATS / "trigger-1.json").read_text())
    message = schema[0].Trigger.FromString(bytes.fromhex(trigger["content"]["trigger"]))
    message.uid, message.user = account.pw_uid, account.pw_name
    # Once it was due, it would fire at the start and add to the log.
    message.next_unix_nano = 2**63 - 1
    trigger["content"]["trigger"] = message.SerializeToString().hex()
    agsh.state.mkdir(mode=0o700)
    for name in ["log", "identities", "messages", "token-ends"]:
        script = (FORMATS / f"{name}-1.sql").read_text()
        with contextlib.closing(sqlite3.connect(agsh.state / f"{name}.sqlite")) as db:
            # The log's rows are hashed, and an installation's owner reads those of every user.
            db.executescript(script if name == "log" else adopted(script, account))
    files = {
        f"triggers/{account.pw_uid}-leap.json": json.dumps(trigger),
        f"chats/{account.pw_uid}.json": (FORMATS / "chat-1.json").read_text(),
    }
    for path in populate(agsh.state, files, run_user).rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    yield agsh
    agsh.stop()


@pytest.mark.parametrize("command", SHOWN)
def test_a_command_shows_all_that_it_showed(restored, run_user, account, command):
    then = json.loads(adopted(json.dumps(SHOWN[command]), account))
    assert as_then(restored.json_lines(*command.split(), "--json", user=run_user), then) == then


def test_the_log_keeps_its_events_and_its_chain_goes_on(restored, run_user):
    then = [json.loads(line) for line in (FORMATS / "events-1.jsonl").read_text().splitlines()]
    decide(restored, "chat", "show", user=run_user)
    now = restored.events(user=run_user)
    assert as_then(now[: len(then)], then) == then and now[len(then)]["kind"] == "service_started"
    assert f"signed through event {len(now)}," in decide(restored, "audit", "verify", user=run_user)


def test_a_store_of_changes_can_still_be_undone(installation, run_user, account):
    """It has a run, an undo of one of its calls, and a run whose caller was killed."""
    sample = json.loads((FORMATS / "changes-1.json").read_text())
    assert (
        installation.run(populate(installation.state.parent / "first", {}, run_user), ENGINEER, "true").returncode == 0
    )
    with tempfile.TemporaryDirectory(prefix="agsh-sample-", dir="/tmp") as top:
        # The store has the workspace's path, which keeps its length here, and the hash of that path.
        then, now = sample["workspace"].encode(), top.encode()
        names = [hashlib.sha256(path).hexdigest()[:32] for path in (then, now)]
        store = installation.state.parent / "changes" / str(account.pw_uid)
        shutil.rmtree(store, ignore_errors=True)
        for name, content in sample["store"].items():
            path = store / name.replace(*names)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(bytes.fromhex(content).replace(then, now))
        populate(store, {}, run_user)
        here = Workspace(installation, populate(top, sample["after"], run_user), run_user)
        for run_id, listed in sample["listed"].items():
            assert as_then(json.loads(here.types("changes", "--json", run_id).stdout)["files"], listed) == listed
            here.undo(run_id)
        assert {name: here.read(name) for name in os.listdir(top)} == sample["before"]


def test_a_signed_log_goes_on_under_its_key(install, run_user):
    sample, agsh = json.loads((FORMATS / "signed-1.json").read_text()), install(unprivileged=True)
    agsh.state.mkdir(mode=0o700)
    with contextlib.closing(sqlite3.connect(agsh.state / "log.sqlite")) as db:
        db.executescript(sample["log"])
    home = populate(agsh.state.parent, {**sample["files"], "copy.pub": sample["files"]["keys/log.pub"]}, run_user)
    for path in (agsh.state / "log.sqlite", home / "keys/log.key"):
        path.chmod(0o600)
    report = json.loads(decide(agsh, "audit", "verify", "--json", "--key", home / "copy.pub", user=run_user))
    assert report["signed_since"] == sample["signed_since"] and report["signed_through_seq"] > sample["head_seq"]
    agsh.stop()
