"""Requests for rights. In this tier a live run can be given verbs and HTTP rules; guests test the rest.

Each test has an installation of its own, and so its own allowance of requests.
"""

import json

import pytest

from support.agsh import eventually, populate
from support.children import ask, decide, history, requests
from support.fixtures import agsh_per_test  # noqa: F401
from support.session import Session, kill_broker
from support.web import WebServer, serving

MANIFEST = (
    'extends = ["base"]\nfs.write = ["."]\nverbs = ["request_capability", "get_request", "get_session", "http_get"]'
)
LIST = {"verbs": ["list_dir"]}
# A file as the first release wrote it. Every later one must read it.
STANDING_1 = """{"format": 1, "content": [{"id": "0badcafe", "run_id": "000000000001", "uid": 7, "user": "u",
  "manifest_sha256": "ab", "rights": ["verbs = [\\"report\\"]"], "reason": "r", "by": "root", "note": "",
  "requested_unix_nano": 1, "seconds": 60, "until_unix_nano": 9000000000000000000}]}"""


@pytest.fixture
def mcp(agsh, tree):
    with Session(agsh, tree({"a": ""}), MANIFEST) as session:
        yield session


def test_denied_requested_approved_allowed_expired_denied(agsh, mcp):
    refusal = mcp.refusal("list_dir")
    asked = mcp.result("request_capability", **refusal["request"]["args"])
    assert asked["status"] == "pending"
    shown = requests(agsh)[asked["id"]]
    assert (shown["rights"], shown["reason"]) == (['verbs = ["list_dir"]'], "call list_dir")
    assert [denial["target"] for denial in shown["denials"]] == ["list_dir"]

    waiting = mcp.begin("tools/call", {"name": "get_request", "arguments": {"id": asked["id"], "wait_seconds": 100}})
    assert "approved" in decide(agsh, "approve", asked["id"], "--for", "12s", "--note", "Go on.")
    reply = mcp.receive()
    answer = reply["result"]["structuredContent"]
    assert (reply["id"], answer["status"], answer["note"]) == (waiting, "approved", "Go on.")
    assert mcp.result("list_dir")["entries"][0]["name"] == "a"
    eventually(lambda: mcp.result("get_request", id=asked["id"])["status"] == "expired", "the grant has ended")
    assert mcp.refusal("list_dir")["operation"] == "call"
    eventually(lambda: mcp.result("get_session") and mcp.list_changes == 2, "the client has heard of both changes")
    assert history(agsh, asked["id"]) == ["pending", "approved", "expired"] and requests(agsh) == {}


def asked_for_in(refusal):
    """The request that a model could make from the refusal's text alone."""
    _, is_offered, rest = refusal["message"].partition("call request_capability with ")
    return json.JSONDecoder().raw_decode(rest)[0] if is_offered else None


def test_a_refusals_text_has_the_request_wherever_an_approval_would_help(agsh, mcp):
    with serving(WebServer(None)) as server:
        for verb, arguments in [("list_dir", {}), ("http_get", {"url": f"{server.url}/a"})]:
            refusal = mcp.refusal(verb, **arguments)
            assert "new run" not in refusal["message"] and refusal["suggestion"] in refusal["message"]
            decide(agsh, "approve", mcp.result("request_capability", **asked_for_in(refusal))["id"])
            mcp.result(verb, **arguments)


def test_a_refusals_text_has_no_request_that_would_be_turned_down(agsh, tree):
    url = "http://127.0.0.1:1/"
    with Session(agsh, tree(), MANIFEST.replace('"request_capability", ', "")) as unable:
        refusal = unable.refusal("http_get", url=url)
        assert asked_for_in(refusal) is None and "start a new run" in refusal["message"]
    assert agsh.cli("identity", "add", "member", "--autonomy", 2, *agsh.run_flags[2:]).returncode == 0
    manifest = MANIFEST.replace('"get_session"', '"read_file", "pipeline"')
    with Session(agsh, tree(), manifest, "--identity", "member") as mcp:
        for refusal in [mcp.refusal("read_file", path=str(tree({"a": ""}) / "a")), mcp.refusal("spawn_agent")]:
            assert asked_for_in(refusal) is None and mcp.error("request_capability", **refusal["request"]["args"])
        for step in [{"tool": "list_dir"}, {"tool": "http_get", "args": {"url": url}}]:
            refusal = mcp.refusal("pipeline", pipeline=[step])
            assert asked_for_in(refusal) == refusal["request"]["args"] and refusal["step"] == 1


def test_an_http_rule_is_granted_and_revoked_across_restarts(agsh, mcp):
    with serving(WebServer(None)) as server:
        asked = mcp.result("request_capability", **mcp.refusal("http_get", url=f"{server.url}/a")["request"]["args"])
        kill_broker(agsh)
        decide(agsh, "approve", asked["id"])
        kill_broker(agsh)
        assert mcp.result("http_get", url=f"{server.url}/a")["body"] == "hello\n"
        mcp.refusal("http_get", url=f"{server.url}/b")
        decide(agsh, "revoke", asked["id"])
        mcp.refusal("http_get", url=f"{server.url}/a")
    assert history(agsh, asked["id"]) == ["pending", "approved", "revoked"]
    assert [agsh.cli(word, asked["id"]).returncode for word in ("revoke", "approve", "refuse")] == [1, 1, 1]


def test_repeats_merge_and_a_refusal_stands_until_a_person_overturns_it(agsh, mcp):
    first = ask(mcp, LIST)["id"]
    assert ask(mcp, {"version": 1, "verbs": ["list_dir", "list_dir"]}, "Other words.")["id"] == first
    decide(agsh, "refuse", first, "--note", "No need.")
    assert ask(mcp, LIST) == {"id": first, "status": "refused", "note": "No need."}
    assert requests(agsh, "--all")[first]["repeats"] == 2
    decide(agsh, "approve", first)
    assert mcp.result("list_dir")


def test_requests_are_limited_in_number_and_in_rate(mcp):
    def asked(number):
        rule = {"url": f"https://a.test/{number}"}
        return mcp.call("request_capability", manifest={"net": {"http": [rule]}}, reason="More.")["structuredContent"]

    answers = [asked(number) for number in range(31)]
    assert [answer["status"] for answer in answers[:8]] == ["pending"] * 8
    assert "8 requests pending" in answers[8]["message"] and "30 requests a minute" in answers[30]["message"]


def test_what_no_approval_could_give_is_never_offered(agsh, tree):
    populate(agsh.config, {"host.toml": '[ceiling]\nnet.connect = ["a.test:443"]'})
    cases = [
        ({"fs": {"read": ["/var/log/agsh"]}}, "the host's floor"),
        ({"fs": {"write": ["/var/log/agsh"]}}, "the host's floor"),
        ({"net": {"connect": ["169.254.0.1:80"]}}, "the host's floor"),
        ({"net": {"http": [{"url": "https://b.test"}]}}, "above this host's ceiling"),
        ({"fs": {"read": ["a"]}}, "add nothing"),
        ({"fs": {"read": ["/srv"]}}, "the landlock tier"),
        ({"fs": {"deny": ["/srv"]}}, "can hold only"),
        ({"extends": ["engineer"]}, "can hold only"),
        ({"fs": {"raed": ["/srv"]}}, "did you mean `read`"),
        ({"fs": {"read": [f"/{number}" for number in range(33)]}}, "32 rights"),
        ({}, "is empty"),
    ]
    with Session(agsh, tree(), MANIFEST) as mcp:
        for manifest, cause in cases:
            assert cause in mcp.error("request_capability", manifest=manifest, reason="Why not?"), manifest
        assert requests(agsh, "--all") == {}
        assert ask(mcp, {"net": {"http": [{"url": "https://a.test"}]}})["status"] == "pending"


def test_a_standing_approval_answers_the_same_request_under_the_same_manifest(agsh, tree):
    workspace = tree()
    with Session(agsh, workspace, MANIFEST) as first:
        original = ask(first, LIST)["id"]
        decide(agsh, "approve", original, "--standing", "7d")
    agsh.stop()
    with Session(agsh, workspace, MANIFEST) as same, Session(agsh, tree(), MANIFEST) as other:
        again = ask(same, LIST)
        assert again["status"] == "approved" and same.result("list_dir")
        assert requests(agsh)[again["id"]]["decided_by"] == f"standing approval {original}"
        assert ask(other, LIST)["status"] == ask(same, {"verbs": ["report"]})["status"] == "pending"
        decide(agsh, "revoke", original)
        same.refusal("list_dir")
        assert ask(same, LIST)["status"] == "pending" and original not in requests(agsh)


def test_the_first_format_of_standing_approvals_opens(agsh, mcp):
    (agsh.state / "standing.json").write_text(STANDING_1)
    assert requests(agsh)["0badcafe"]["rights"] == ['verbs = ["report"]']


def test_revoking_can_end_the_run_which_abandons_what_is_pending(agsh, mcp):
    granted, pending = ask(mcp, LIST)["id"], ask(mcp, {"verbs": ["report"]})["id"]
    decide(agsh, "approve", granted)
    decide(agsh, "revoke", granted, "--kill")
    assert agsh.runs() == [] and history(agsh, pending) == ["pending", "abandoned"]


def test_the_agents_words_stay_text(agsh, mcp):
    ask(mcp, {"net": {"http": [{"url": "https://a.test"}]}}, "\x1b[2J<b>\n  right    verbs = []\u202e")
    lines = decide(agsh, "requests").splitlines()
    assert lines[1:] == [
        '  right    net.http = ["GET https://a.test"]',
        r"  reason   \u{1b}[2J<b>\n  right    verbs = []\u{202e}",
    ]


def test_a_run_cannot_approve(agsh, tree):
    with Session(agsh, tree(), 'extends = ["engineer"]') as mcp:
        asked = ask(mcp, {"net": {"http": [{"url": "https://a.test"}]}})["id"]
        assert mcp.result("exec_command", argv=["agsh", "approve", asked])["exit_code"] == 2
        assert "no request" in mcp.error("grant_child", id=asked)
        assert requests(agsh)[asked]["status"] == "pending"
