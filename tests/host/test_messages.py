"""Messages between one user's runs and inbox. tests/guest/test_callers.py sends them between users."""

import json
import signal

import pytest

from support.agsh import PATIENCE, eventually
from support.fixtures import agsh_per_module  # noqa: F401
from support.mcp_client import Mcp


@pytest.fixture(scope="module")
def me(account):
    return account.pw_name


@pytest.fixture(scope="module")
def inbox(agsh, run_user):
    """Runs `agsh inbox` as the runs' user."""

    def call(*args, status=0):
        done = agsh.cli("inbox", *args, user=run_user)
        assert done.returncode == status, done.stderr
        return done

    agsh.runs()
    return call


@pytest.fixture(scope="module")
def session(agsh, tree):
    def start(send=(), receive=()):
        manifest = 'extends = ["reader"]\nautonomy = 1\nverbs = ["get_session", "send_message", "read_messages"]\n'
        manifest += f"messages = {{ send = {json.dumps(send)}, receive = {json.dumps(receive)} }}"
        client = Mcp(agsh.start("mcp", *agsh.flags(tree(), manifest)))
        client.run_id = client.result("get_session")["run_id"]
        return client

    return start


def texts(result):
    return [message["text"] for message in result["messages"]]


def test_a_message_needs_the_senders_manifest_and_the_receivers(agsh, session, me):
    with session([me], [me]) as sender, session(receive=[me]) as willing, session(["daemon"], ["daemon"]) as other:
        sender.result("send_message", to=me, run_id=willing.run_id, text="ready")
        [message] = willing.result("read_messages")["messages"]
        assert (message["from"], message["run_id"], message["text"]) == (me, sender.run_id, "ready")
        assert [texts(willing.result("read_messages", again=again)) for again in (False, True)] == [[], ["ready"]]

        unlisted = other.refusal("send_message", to=me, run_id=willing.run_id, text="x")
        assert (unlisted["rule"], unlisted["suggestion"]) == ("no rule grants this", f'messages.send = ["{me}"]')
        absent = "0" * 12
        refusals = [sender.refusal("send_message", to=me, run_id=run, text="x") for run in (other.run_id, absent)]
        assert refusals[0]["message"].replace(other.run_id, absent) == refusals[1]["message"]
        assert refusals[0]["rule"] == "the receiver has not consented"
        assert [texts(run.result("read_messages")) for run in (sender, willing, other)] == [[], [], []]
    eventually(lambda: all(b"ready" not in path.read_bytes() for path in agsh.state.glob("messages.*")), "it is wiped")


def test_an_inbox_takes_messages_only_while_it_is_open_to_their_sender(session, inbox, me):
    with session([me]) as sender:
        assert f"agsh inbox allow {me}" in sender.refusal("send_message", to=me, text="early")["message"]
        assert "agsh inbox allow" in inbox().stderr
        assert json.loads(inbox("allow", me, "--json").stdout) == {"users": [me]}
        sender.result("send_message", to=me, text="in time")
        assert "open to nobody" in inbox("block", me).stdout
        sender.refusal("send_message", to=me, text="late")
    assert [json.loads(line)["text"] for line in inbox("--json").stdout.splitlines()] == ["in time"]
    assert "no user `no-such-user`" in inbox("allow", "no-such-user", status=2).stderr


def test_a_message_is_kept_until_it_is_read_and_never_enters_the_log(agsh, session, inbox, me):
    def stored():
        return b"".join(path.read_bytes() for path in agsh.state.iterdir() if path.is_file())

    inbox("allow", me)
    with session([me]) as sender:
        sent = sender.result("send_message", to=me, text="for your eyes")
    agsh.stop(signal.SIGKILL)
    agsh.runs()
    assert b"for your eyes" in stored()
    assert ["for your eyes" in inbox(*flags).stdout for flags in (["--keep"], [], [])] == [True, True, False]
    assert b"for your eyes" not in stored()
    events = [
        (event["kind"], event["run_id"], event["bytes"]) for event in agsh.events() if event.get("id") == sent["id"]
    ]
    assert events == [("message_sent", sender.run_id, 13), ("message_read", "", 13)]


def test_a_follower_shows_escapes_as_text_and_carries_on_after_a_restart(agsh, session, inbox, me, run_user):
    inbox("allow", me)
    with session([me]) as sender, agsh.start("inbox", "--follow", user=run_user) as follower:
        sent = sender.result("send_message", to=me, text="<b>\x1b[2J\r\u202e\n2030-01-01T00:00:00Z from root")
        heading, *lines = (follower.stdout.readline() for _ in range(3))
        assert heading.endswith(f" from {me}'s run {sender.run_id}\n")
        assert lines == ["  | <b>\\u{1b}[2J\\r\\u{202e}\n", "  | 2030-01-01T00:00:00Z from root\n"]
        eventually(lambda: sent["id"] in [e["id"] for e in agsh.events(kind="message_read")], "it counts as read")
        agsh.stop()
        agsh.runs()
        sender.result("send_message", to=me, text="again")
        while follower.stdout.readline() != "  | again\n":
            assert follower.poll() is None
        follower.stdout.close()
        assert follower.wait(PATIENCE) == 0
    inbox()


def test_a_person_wakes_a_run_that_waits_for_a_message(agsh, session, inbox, me):
    with session(receive=[me]) as willing, session(receive=["daemon"]) as other:
        willing.begin("tools/call", {"name": "read_messages", "arguments": {"wait_seconds": PATIENCE}})
        eventually(lambda: len(agsh.events(willing.run_id, "call_started")) == 2, "the run is waiting")
        inbox("send", other.run_id, "not for you", status=1)
        inbox("send", willing.run_id, "stop there")
        [message] = willing.receive()["result"]["structuredContent"]["messages"]
        assert (message["from"], message["text"], "run_id" in message) == (me, "stop there", False)


def test_what_a_run_leaves_unread_goes_to_its_user(session, inbox, me):
    with session(receive=[me]) as run:
        inbox("send", run.run_id, "never read")
        assert inbox().stdout == ""
    left = eventually(lambda: inbox().stdout, "it has been passed on")
    assert left.endswith(f"left unread by your run {run.run_id}\n  | never read\n")


def test_the_size_and_the_rate_are_bounded_and_nothing_accepted_is_lost(agsh, session, me):
    agsh.stop()
    with session([me], [me]) as run:

        def send(text):
            return run.call("send_message", to=me, run_id=run.run_id, text=text)

        assert [bool(send("x" * size).get("isError")) for size in (0, 8193, 8192)] == [True, True, False]
        count = 0
        while not (reply := send(str(count))).get("isError"):
            count += 1
        assert count >= 119 and "a minute" in reply["content"][0]["text"]
        pages = [run.result("read_messages")]
        while pages[-1]["unread"]:
            pages.append(run.result("read_messages"))
    assert [text for page in pages for text in texts(page)] == ["x" * 8192, *map(str, range(count))]
