"""Identities, their tokens, and what an agent identity leaves of a run."""

import contextlib
import hashlib
import json
import sqlite3
from datetime import datetime, timedelta

import pytest

from support.agsh import eventually
from support.human_door import issue
from support.mcp_client import Mcp
from support.mcp_http import begin, call, serving_mcp

ENGINEER = 'extends = ["engineer"]\n'
DELEGATING = {"spawn_agent", "wait_agent", "grant_child"}


@pytest.fixture(scope="module")
def agsh(install, run_user):
    """An installation whose run user has had genesis."""
    agsh = install()
    agsh.user = ["--user", run_user] if run_user else []
    [agsh.first] = agsh.json_lines("identity", "genesis", "--json", *agsh.user)
    return agsh


def identity(agsh, *args):
    return agsh.cli("identity", *args, *agsh.user)


def session(agsh, workspace, *flags, manifest=ENGINEER):
    return Mcp(agsh.start("mcp", *agsh.flags(workspace, manifest), *flags))


def verbs(client):
    return {tool["name"] for tool in client.request("tools/list", {})["tools"]}


def test_genesis_makes_the_owner_and_as_the_owner_a_bounded_worker(agsh):
    owner, chat = agsh.first
    assert [(made["name"], made["kind"], made["tier"], made["autonomy"]) for made in agsh.first] == [
        ("owner", "agent", "owner", 2),
        ("chat", "agent", "member", 1),
    ]
    assert chat["created_by"] == f"{owner['user']}/owner"
    assert [event["identity"] for event in agsh.events(kind="identity_added")[:2]] == agsh.first


def test_genesis_runs_once_even_after_a_restart(agsh):
    agsh.stop()
    again = identity(agsh, "genesis")
    assert (again.returncode, "genesis runs once" in again.stderr) == (1, True)
    assert identity(agsh, "remove", "owner").returncode == 1
    assert agsh.json_lines("identity", "list", "--json", *agsh.user)[0][:2] == agsh.first


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["add", "Big\x1b[2J"], 2, "`Big\\u{1b}[2J` cannot be a name"),
        (["add", "a" * 33], 2, "at most 32"),
        (["add", "owner"], 2, "genesis"),
        (["add", "second", "--tier", "owner"], 2, "only genesis makes an owner"),
        (["add", "second", "--autonomy", "3"], 2, "0, 1 or 2"),
        (["remove", "stranger"], 1, "no identity `stranger`"),
        (["token", "stranger"], 1, "no identity `stranger`"),
        (["token", "--scope", "runs:all"], 2, "choose from runs:read"),
        (["token", "--scope", "verbs:call"], 2, "no scope for this person"),
        (["token", "chat", "--scope", "requests:decide"], 2, "no scope for this agent"),
        (["token", "--for", "367d"], 2, "at most 366 days"),
        (["token", "--for", "0s"], 2, "such as 90s"),
        (["revoke", "0123456789ab"], 1, "no token"),
    ],
)
def test_a_bad_request_names_its_fault_and_changes_nothing(agsh, args, status, cause):
    before = agsh.settle()
    done = identity(agsh, *args)
    assert (done.returncode, done.stdout, agsh.events(start=before + 1)) == (status, "", [])
    assert cause in done.stderr


def test_a_token_is_printed_once_and_kept_only_as_a_hash(agsh):
    secret = identity(agsh, "token", "--scope", "events:read,runs:read", "--for", "2h").stdout.strip()
    token = agsh.json_lines("identity", "tokens", "--json", *agsh.user)[0][-1]
    assert (token["scopes"], token["status"]) == (["runs:read", "events:read"], "valid")
    assert datetime.fromisoformat(token["expires"]) - datetime.fromisoformat(token["issued"]) == timedelta(hours=2)
    assert agsh.events(kind="token_issued")[-1]["token"] == token

    stored = b"".join(path.read_bytes() for path in agsh.state.iterdir() if path.is_file())
    random = secret.rsplit("_", 1)[1]
    assert hashlib.sha256(secret.encode()).digest() in stored
    assert random.encode() not in stored and bytes.fromhex(random) not in stored


def test_a_token_ends_when_it_expires_or_is_revoked(agsh):
    brief, revoked, kept = (issue(agsh, "--for", length) for length in ["1s", "1d", "1d"])
    assert [agsh.cli("identity", "revoke", revoked.id).returncode for _ in range(2)] == [0, 0]

    def statuses():
        known = {token["id"]: token["status"] for token in agsh.json_lines("identity", "tokens", "--json")[0]}
        return [known[token.id] for token in (brief, revoked, kept)]

    eventually(lambda: statuses() == ["expired", "revoked", "valid"], "the brief one has expired")
    assert [event["token"]["id"] for event in agsh.events(kind="token_revoked")].count(revoked.id) == 1


def test_autonomy_caps_the_verbs_whatever_the_manifest_lists(agsh, tree):
    assert identity(agsh, "add", "reader", "--autonomy", "0").returncode == 0
    manifest = ENGINEER + 'verbs = ["read_file", "write_file", "get_session"]'
    workspace = tree({"a": "1"})
    with session(agsh, workspace, "--identity", "reader", manifest=manifest) as reader:
        assert not verbs(reader) & {"write_file", "exec_command"}
        assert reader.result("read_file", path="a")["content"] == "1"
        assert reader.refusal("write_file", path="a", content="2")["operation"] == "call"
    with session(agsh, workspace, "--identity", "chat", manifest=manifest) as chat:
        chat.result("write_file", path="a", content="3")
        run_id = chat.result("get_session")["run_id"]
        assert [run["identity"] for run in agsh.runs() if run["run_id"] == run_id] == ["chat"]
    assert agsh.events(run_id)[0]["identity"] == "chat"
    assert (workspace / "a").read_text() == "3"


def test_a_member_never_holds_the_verbs_that_pass_authority_on(agsh, tree):
    held = {}
    for tier in ["member", "admin"]:
        assert identity(agsh, "add", f"free-{tier}", "--tier", tier, "--autonomy", "2").returncode == 0
        with session(agsh, tree(), "--identity", f"free-{tier}") as client:
            started = agsh.events(client.result("get_session")["run_id"])[0]
        held[tier] = set(json.loads(started["manifest"])["verbs"])
    assert held["admin"] - held["member"] == DELEGATING


def test_the_mcp_door_takes_the_token_of_the_runs_agent_and_no_other(agsh, tree):
    def attempt(door, token):
        reply = call(door, Authorization=f"Bearer {token.secret}")
        return door.run_id in reply.text or (reply.status, reply.text)

    own, others, persons = (issue(agsh, *name, *agsh.user) for name in (["chat"], ["owner"], []))
    not_this_agent = (401, "this run was not started as that token's agent")
    with (
        serving_mcp(agsh, tree(), ENGINEER, "--identity", "chat") as door,
        serving_mcp(agsh, tree(), ENGINEER) as plain,
    ):
        assert attempt(door, own) is True
        assert attempt(door, others) == attempt(plain, own) == not_this_agent
        assert attempt(door, persons) == (401, "this door is for agents, and that is a person's token")
        long_call = begin(door, "exec_command", {"argv": ["sleep", "600"]}, Authorization=f"Bearer {own.secret}")
        with contextlib.closing(long_call):
            eventually(lambda: agsh.events(door.run_id)[-1]["kind"] == "call_started", "the call has started")
            assert identity(agsh, "revoke", own.id).returncode == 0
            ended = eventually(lambda: agsh.events(door.run_id, "call_ended")[1:], "the call has ended")
        assert "cancelled" in ended[0]["error"]
        assert "revoked" in attempt(door, own)[1]


def test_a_run_is_never_a_person_or_an_unknown_agent(agsh, tree):
    assert identity(agsh, "add", "on-call", "--person").returncode == 0
    for name, cause in [("on-call", "is a person"), ("stranger", "no identity `stranger`")]:
        done = agsh.cli("run", *agsh.flags(tree(), ENGINEER), "--identity", name, "--", "true")
        assert (done.returncode, cause in done.stderr) == (125, True)


def test_removing_an_agent_ends_its_runs_and_its_tokens(agsh, tree):
    assert identity(agsh, "add", "leaver").returncode == 0
    # Root's agent of that name, which all may use, does not take the run over.
    if agsh.user:
        assert agsh.cli("identity", "add", "leaver").returncode == 0
    token = issue(agsh, "leaver", *agsh.user)
    flags = agsh.flags(tree(), ENGINEER)
    leaver, other = (
        agsh.start("run", *flags, "--identity", name, "--", "sh", "-c", "echo $AGSH_RUN_ID; cat")
        for name in ["leaver", "chat"]
    )
    with leaver, other:
        ids = [run.stdout.readline().strip() for run in (leaver, other)]
        assert identity(agsh, "remove", "leaver").returncode == 0
        assert [run["run_id"] for run in agsh.runs()] == ids[1:]
    assert [event["kind"] for event in agsh.events(ids[0])] == ["run_started", "run_killed", "run_ended"]
    assert agsh.events(kind="token_revoked")[-1]["token"]["id"] == token.id


def test_the_broker_ends_a_run_that_holds_more_than_its_agent_may(agsh, tree):
    assert identity(agsh, "add", "shrinking").returncode == 0
    flags = [*agsh.flags(tree(), ENGINEER), "--identity", "shrinking"]
    with agsh.start("run", *flags, "--", "sh", "-c", "echo $AGSH_RUN_ID; cat") as run:
        run_id = run.stdout.readline().strip()
        agsh.stop()
        assert [live["run_id"] for live in agsh.runs()] == [run_id]
        agsh.stop()
        with contextlib.closing(sqlite3.connect(agsh.state / "identities.sqlite")) as store, store:
            store.execute("UPDATE identities SET autonomy = 0 WHERE name = 'shrinking'")
        eventually(lambda: agsh.events(run_id, "run_ended"), "the run has been ended")
    assert "not within the bounds" in agsh.events(run_id, "run_killed")[0]["by"]


def test_a_store_of_a_later_format_is_left_alone(install):
    agsh = install()
    issue(agsh)
    agsh.stop()
    path = agsh.state / "identities.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as store:
        store.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    done = agsh.cli("daemon", "--on-demand")
    assert (done.returncode, "has format 2" in done.stderr, path.read_bytes()) == (1, True, before)
