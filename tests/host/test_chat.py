"""Chat on the human door, in one piece and through the official AG-UI client."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.agsh import eventually, is_alive
from support.children import decide, requests
from support.human_door import Daemon, bearer, issue, request
from support.mcp_http import node, node_module
from support.model import ECHO, SIGNATURE, Turn, calling
from support.session import FILES, MANIFEST, pid_in

VERBS = 'verbs = ["read_file", "request_capability"]\n'
ASKING = calling("request_capability", manifest={"verbs": ["make_dir"]}, reason="It needs a place.")
SLEEPER = calling("exec_command", argv=["sh", "-c", "echo $$ > pid; exec sleep 999"])


@pytest.fixture(scope="module")
def site(install, run_user):
    """The services are the user's own, so that user is an approver too."""
    agsh = install(unprivileged=True)
    with Daemon(agsh, "--http", "127.0.0.1:0", user=run_user) as daemon:
        for words in [["genesis"], ["add", "asker", "--autonomy", 2], ["add", "guest", "--person"]]:
            decide(agsh, "identity", *words, user=run_user)
        token = lambda *words: issue(agsh, *words, user=run_user)  # noqa: E731
        yield SimpleNamespace(agsh=agsh, url=daemon.http, issue=token, token=token(), user=run_user)


@pytest.fixture
def chat(site, model, tree):
    """Sets chat up in a new workspace."""

    def set_up(more="", *flags):
        workspace = tree(FILES)
        decide(site.agsh, "chat", "set", *site.agsh.flags(workspace, MANIFEST + model.line + more), *flags)
        return workspace

    return set_up


def say(site, token=None, **body):
    return request(site.url, "POST", "/", bearer(token or site.token), body)


@contextlib.contextmanager
def official_client(site, directory, token=None):
    shutil.copy(Path(os.environ["AGSH_REPO"]) / "tests/clients/chat.ts", directory / "chat.mts")
    (directory / "node_modules").symlink_to(node_module(""))
    argv = [node(), directory / "chat.mts", f"{site.url}/chat/stream", (token or site.token).secret]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:

        def turn(**order):
            print(json.dumps(order), file=client.stdin, flush=True)
            done = SimpleNamespace(**json.loads(client.stdout.readline()))
            assert done.refusal is None
            return done

        yield turn


def test_the_person_talks_and_the_bounded_worker_works(site, chat, model):
    workspace = chat()
    model.play(calling("write_file", path="out", content="made"), calling("spawn_agent"), Turn("Line one\n\x1btwo"))
    reply = say(site, site.issue("guest", "--scope", "chat"), message="Write.")
    assert (reply.status, reply.body["answer"], reply.body["tokens"]) == (200, "Line one\n\x1btwo", 330)
    assert [tuple(call.values()) for call in reply.body["tool_calls"]] == [(False, "write_file"), (True, "spawn_agent")]
    started, *_, ended = site.agsh.events(reply.body["run_id"])
    assert (started["identity"], started["scope"]["chat"].split("/")[1]) == ("chat", "guest")
    assert ended["kind"] == "run_ended"
    assert json.loads(started["manifest"])["limits"]["autonomy"] == 1 and (workspace / "out").read_text() == "made"


@pytest.mark.parametrize("path", ["/", "/chat/stream"])
def test_only_a_persons_token_for_chat_may_talk(site, chat, model, path):
    chat()
    tokens = {401: SimpleNamespace(secret="agsh_person_00"), 403: site.issue("--scope", "runs:read")}
    for status, token in [*tokens.items(), (403, site.issue("chat"))]:
        assert request(site.url, "POST", path, bearer(token), {"message": "Hello."}).status == status
    picture = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    for body, said in [({}, "send a `message`"), ({"messages": picture}, "only text")]:
        refused = request(site.url, "POST", path, bearer(site.token), body)
        assert refused.status == 400 and said in refused.body["error"]
    assert model.orders == [] and request(site.url, "POST", path, bearer(site.token), {"message": "Hi."}).status == 200


def test_the_owner_may_not_back_a_chat(site, chat, model, tree):
    agsh, workspace = site.agsh, chat()
    done = agsh.cli("chat", "set", *agsh.flags(tree(), MANIFEST + model.line), "--identity", "owner")
    assert done.returncode == 2 and "the owner may not back a chat" in done.stderr
    [kept] = agsh.json_lines("chat", "show", "--json", user=site.user)
    assert (kept["identity"], kept["workspace"]) == ("chat", str(workspace))
    decide(agsh, "chat", "remove", user=site.user)
    refused = say(site, message="Hello.")
    assert refused.status == 404 and "agsh chat set" in refused.body["error"]
    assert list(agsh.state.glob("warrants/*/*")) == []


def test_the_official_client_takes_an_answer_tool_calls_and_an_error(site, chat, model, tmp_path):
    chat()
    with official_client(site, tmp_path) as turn:
        both = Turn("Looking.", [("read_file", '{"path": "a"}'), ("read_file", "{")])
        model.play(both, Turn("It says text."))
        done = turn(say="Read a.")
        assert [message["role"] for message in done.messages] == ["user", "assistant", "tool", "tool", "assistant"]
        assert json.loads(done.messages[2]["content"])["content"] == "text"
        assert done.messages[-1]["content"] == done.events[-1]["result"]["answer"] == "It says text."

        model.play(calling("read_file", path="sub/b"), Turn("Half an answer", then="die"))
        failed = turn(say="And b?")
        assert (failed.events[-1]["type"], failed.events[-1]["code"]) == ("RUN_ERROR", "model_unavailable")
        history = model.orders[-1]["messages"][1:]
        assert [message["role"] for message in history[:6]] == [message["role"] for message in done.messages] + ["user"]
        assert len({message["tool_call_id"] for message in history if message["role"] == "tool"}) == 3
    assert site.agsh.runs() == []


def test_an_approval_is_an_interrupt_and_the_same_run_goes_on(site, chat, model, tmp_path):
    workspace = chat(VERBS, "--identity", "asker")
    model.play(ASKING, calling("make_dir", path="made"), Turn("Made."))
    with official_client(site, tmp_path) as turn:
        finished = turn(say="Make a directory.").events[-1]
        [interrupt] = finished["outcome"]["interrupts"]
        assert 'verbs = ["make_dir"]' in interrupt["message"] and len(model.orders) == 1
        assert requests(site.agsh)[interrupt["id"]]["status"] == "pending"
        resumed = turn(resume=[{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}])
    assert resumed.events[-1]["result"] == {"answer": "Made.", "tokens": 330, "run_id": finished["result"]["run_id"]}
    assert (workspace / "made").is_dir() and "now approved" in model.orders[1]["messages"][-1]["content"]


def test_talking_is_not_approving(site, chat, model):
    workspace, talker = chat(VERBS, "--identity", "asker"), site.issue("guest", "--scope", "chat")
    model.play(ASKING, calling("make_dir", path="made"), ECHO)
    [interrupt] = say(site, talker, message="Make a directory.").body["interrupts"]
    approval = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
    assert (say(site, talker, resume=[approval]).status, say(site, resume=[approval]).status) == (403, 404)
    reply = say(site, talker, resume=[{**approval, "status": "cancelled"}])
    assert "agsh denied call of make_dir" in reply.body["answer"] and not (workspace / "made").exists()


@pytest.mark.parametrize(
    ("who", "elsewhere", "answer", "status"),
    [
        ((), "approve", {"payload": {"approved": False}}, "revoked"),
        (("guest", "--scope", "chat"), "approve", {"payload": {"approved": False}}, "revoked"),
        ((), "approve", {"status": "cancelled"}, "revoked"),
        ((), "approve", {}, "approved"),
        ((), "approve", {"payload": {"approved": True}}, "approved"),
        ((), "refuse", {"payload": {"approved": True}}, "refused"),
        ((), None, {"payload": {"approved": False}}, "refused"),
    ],
)
def test_a_no_holds_whatever_was_decided_elsewhere(site, chat, model, who, elsewhere, answer, status):
    workspace, token = chat(VERBS, "--identity", "asker"), site.issue(*who)
    model.play(ASKING, calling("make_dir", path="made"), ECHO)
    [interrupt] = say(site, token, message="Make a directory.").body["interrupts"]
    if elsewhere:
        decide(site.agsh, elsewhere, interrupt["id"], user=site.user)
    assert say(site, token, resume=[{"interruptId": interrupt["id"], "status": "resolved", **answer}]).status == 200
    assert f"now {status}" in model.orders[1]["messages"][-1]["content"]
    assert (workspace / "made").exists() == (status == "approved")


def test_a_standing_approval_does_not_undo_a_no(site, chat, model):
    workspace = chat(VERBS, "--identity", "asker")
    model.play(ASKING, ASKING, calling("make_dir", path="made"), ECHO)
    [first] = say(site, message="Make a directory.").body["interrupts"]
    decide(site.agsh, "approve", first["id"], "--standing", "1h", user=site.user)
    [second] = say(site, resume=[{"interruptId": first["id"], "status": "cancelled"}]).body["interrupts"]
    assert "denied" in say(site, resume=[{"interruptId": second["id"], "status": "cancelled"}]).body["answer"]
    model.play(ASKING, calling("make_dir", path="later"), ECHO)
    assert say(site, message="Make another.").status == 200
    assert not (workspace / "made").exists() and (workspace / "later").exists()


def test_a_later_turn_sends_each_reply_back_as_it_came(site, chat, model, tmp_path):
    chat(VERBS, "--identity", "asker")
    both = Turn("Asking.", [*ASKING.calls, ("read_file", '{"path": "a"}')], reasoning="First I ask.")
    model.play(both, Turn("It says text.", reasoning="Now I know."), Turn("Welcome."))
    with official_client(site, tmp_path) as turn:
        [interrupt] = turn(say="Read a.").events[-1]["outcome"]["interrupts"]
        turn(resume=[{"interruptId": interrupt["id"], "status": "cancelled"}])
        turn(say="Thanks.")
    _, _, called, _, read, answered, _ = model.orders[-1]["messages"]
    assert called == model.orders[1]["messages"][2] and '"content":"text"' in read["content"]
    assert (called["reasoning_content"], called["tool_calls"][0]["extra_content"]) == ("First I ask.", SIGNATURE)
    assert answered == {"role": "assistant", "content": "It says text.", "reasoning_content": "Now I know."}


def test_an_answer_in_one_piece_can_be_sent_back_and_says_what_was_left_out(site, chat, model):
    chat()
    full = Turn(status=400, error={"error": {"code": "context_length_exceeded"}})
    model.play(Turn("Hi.", reasoning="A greeting."), full, Turn("Fine."))
    value = say(site, message="Hello.").body["encrypted_value"]
    user, said = {"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}
    reply = say(site, messages=[user, {**said, "encryptedValue": value}], message="And now?").body
    assert model.orders[1]["messages"][2] == {**said, "reasoning_content": "A greeting."}
    assert reply["answer"] == "Fine." and "left out 1 message" in reply["shortened"][0]
    damaged = say(site, messages=[user, {**said, "encryptedValue": value[:-1]}], message="And now?")
    assert damaged.status == 400 and "damaged" in damaged.body["error"]
    many = {**said, "encryptedValue": "agsh-1:" + json.dumps({"reasoning_details": [0] * 40_000})}
    assert "over the limit" in say(site, messages=[user, many, many], message="And now?").body["error"]


def test_a_bad_ending_is_an_error_and_a_reply_that_was_given_up_is_not_sent_back(site, chat, model, tmp_path):
    chat()
    full = Turn("Given up", finish="model_context_window_exceeded")
    model.play(Turn("One."), full, Turn("Two."), Turn(finish="content_filter"))
    with official_client(site, tmp_path) as turn:
        turn(say="First.")
        assert "agsh.shortened" in [event.get("name") for event in turn(say="Second.").events]
        failed = turn(say="Third.").events[-1]
    assert (failed["type"], failed["code"]) == ("RUN_ERROR", "answer_withheld")
    assert [it["content"] for it in model.orders[-1]["messages"][1:]] == ["First.", "One.", "Second.", "Two.", "Third."]


def test_chats_left_at_an_interrupt_make_room_and_end_with_their_token(site, chat, model):
    chat(VERBS, "--identity", "asker")
    model.play(ASKING)
    token = site.issue()
    assert [say(site, token, message="Ask.").status for _ in range(9)] == [200] * 9
    eventually(lambda: len(site.agsh.runs()) == 8, "the oldest has ended")
    decide(site.agsh, "identity", "revoke", token.id, user=site.user)
    eventually(lambda: site.agsh.runs() == [], "all have ended")


def test_a_spent_budget_is_an_error_with_its_run(site, chat, model):
    chat("budget.tokens = 150")
    model.play(calling("get_session"))
    reply = say(site, message="Go on.")
    assert (reply.status, reply.body["code"], site.agsh.runs()) == (402, "budget_spent", [])
    assert site.agsh.events(reply.body["run_id"], "model_call")[-1]["denial"]["rule"] == "budget.tokens = 150"


@pytest.mark.parametrize(("path", "how"), [("/", "hang up"), ("/chat/stream", "hang up"), ("/chat/stream", "revoke")])
def test_the_run_ends_with_its_client_or_their_token(site, chat, model, path, how):
    workspace, token = chat(), site.issue()
    model.play(SLEEPER)
    curl = ["curl", "-sN", "-H", f"Authorization: Bearer {token.secret}", "--json", '{"message": "Sleep."}']
    with subprocess.Popen([*curl, site.url + path], stdout=subprocess.PIPE, text=True) as client:
        pid, [run] = pid_in(workspace / "pid"), site.agsh.runs()
        if how == "revoke":
            decide(site.agsh, "identity", "revoke", token.id, user=site.user)
            assert "RUN_ERROR" in client.stdout.read()
        client.kill()
    [ended] = eventually(lambda: site.agsh.events(run["run_id"], "run_ended"), "the run has ended")
    assert ended["reason"] == "client_gone" and not is_alive(pid)
