"""What `agsh mcp` does at its limits: the size of a result for each client, and many calls at once."""

import contextlib
import json

import pytest

from support.agsh import PATIENCE, eventually
from support.mcp_client import Mcp
from support.mcp_http import META, begin, serving_mcp
from support.session import FILES, MANIFEST, Session
from support.web import PNG

AT_ONCE = 64
CODEX = "codex-mcp-client"
TEXT = "".join(f'line {number}: "é"\t\x01\n' for number in range(4000))
GATE = "until test -e go; do sleep 0.05; done"


@pytest.mark.parametrize(
    ("client", "flags", "limit"),
    [
        (CODEX, [], 10_000),
        ("gemini-cli-mcp-client", [], 39_000),
        ("other", [], 49_152),
        (CODEX, ["--max-result-bytes", 20_000], 20_000),
    ],
)
def test_each_result_fits_the_client_and_paging_skips_nothing(agsh, tree, client, flags, limit):
    sizes = []

    def call(verb, **arguments):
        reply = mcp.call(verb, **arguments)
        sizes.append(len(reply["content"][0]["text"].encode()))
        return reply["structuredContent"]

    def rest(result, seen):
        while hints := [hint for hint in result.get("suggested_next", []) if hint["tool"] == "get_result"]:
            result = call("get_result", **hints[0]["args"])
            assert "cut" not in result
            seen += result["value"]
        return seen

    files = {"long": TEXT, **{f"many/{number:0100}": "" for number in range(300)}}
    with Session(agsh, tree(files), MANIFEST, *flags, client=client) as mcp:
        read, listed = call("read_file", path="long"), call("list_dir", path="many")
        assert rest(read, read["content"]) == TEXT and len(rest(listed, listed["entries"])) == 300
        ran = call("exec_command", argv=["cat", "long"])
        assert rest(ran, ran["stdout"].split("\n[agsh cut")[0]) == TEXT
        job = call("get_job", job_id=mcp.job("seq 20000"), wait_seconds=60)
        assert job["more"] and "cut" not in job
    assert 0.9 * limit < max(sizes) <= limit


@pytest.mark.parametrize("size", [8191, 49_153, "many"])
def test_a_limit_out_of_range_is_refused(agsh, size):
    assert "from 8192 to 49152" in agsh.cli("mcp", "--max-result-bytes", size).stderr


def test_media_comes_without_a_structured_part(agsh, tree):
    with Session(agsh, tree({"image": PNG, "sound": b"RIFF\x24\0\0\0WAVEfmt " + bytes(28)})) as mcp:
        for path, kind in [("image", "image"), ("sound", "audio")]:
            reply = mcp.call("read_file", path=path, base64=True)
            text, media = reply["content"]
            assert "structuredContent" not in reply and media["type"] == kind
            assert json.loads(text["text"])["type"] == media["mimeType"] == mcp.result("read_file", path=path)["type"]


def held_call(job_id):
    """It is under way until the test makes the file `go`, which ends the job."""
    return {"name": "get_job", "arguments": {"job_id": job_id, "wait_seconds": 600}}


def under_way(agsh, run_id):
    return sum(event["verb"] == "get_job" for event in agsh.events(run_id, "call_started"))


def test_calls_beyond_those_at_once_wait_and_can_be_cancelled(agsh, mcp):
    run_id, job = mcp.result("get_session")["run_id"], mcp.job(GATE)
    held = [mcp.begin("tools/call", held_call(job)) for _ in range(150)]
    cancelled = mcp.begin("tools/call", {"name": "make_dir", "arguments": {"path": "never"}})
    mcp.send({"method": "notifications/cancelled", "params": {"requestId": cancelled}})
    assert mcp.request("tools/list", {})["tools"]
    eventually(lambda: under_way(agsh, run_id) >= AT_ONCE, "the calls have begun")
    assert under_way(agsh, run_id) == AT_ONCE
    (mcp.workspace / "go").touch()
    replies = {reply["id"]: reply["result"]["isError"] for reply in (mcp.receive() for _ in held)}
    assert replies == dict.fromkeys(held, False) and not (mcp.workspace / "never").exists()


def test_so_do_those_of_many_http_connections(agsh, tree):
    workspace = tree()
    with serving_mcp(agsh, workspace, MANIFEST) as door, contextlib.ExitStack() as stack:
        argv = ["sh", "-c", GATE]
        started = stack.enter_context(contextlib.closing(begin(door, "start_job", {"argv": argv})))
        reply = json.loads(started.getresponse().read().decode().split("data: ")[-1])
        arguments = held_call(reply["result"]["structuredContent"]["job_id"])["arguments"]
        held = [stack.enter_context(contextlib.closing(begin(door, "get_job", arguments))) for _ in range(300)]
        eventually(lambda: under_way(agsh, door.run_id) == AT_ONCE, "the calls have begun")
        (workspace / "go").touch()
        assert all(b'"isError":false' in connection.getresponse().read() for connection in held)


def test_and_those_of_another_client_of_the_run_which_hears_why(agsh, tree):
    workspace = tree(FILES)
    # The second client reads the file `orders`, and writes the file `second`.
    script = "tail -n +1 -f orders | agsh mcp > second & exec agsh mcp"
    (workspace / "orders").touch()
    with Mcp(agsh.start("run", *agsh.flags(workspace, MANIFEST), "--", "sh", "-c", script)) as mcp:
        run_id = mcp.result("get_session")["run_id"]
        job = mcp.result("start_job", argv=["sh", "-c", GATE])["job_id"]
        held = [mcp.begin("tools/call", held_call(job)) for _ in range(AT_ONCE)]
        eventually(lambda: under_way(agsh, run_id) == AT_ONCE, "the calls have begun")
        with (workspace / "orders").open("a") as orders:
            for number, content in enumerate(["small", "large" * 200_000]):
                arguments = {"path": content[:5], "content": content}
                params = {"name": "write_file", "arguments": arguments, "_meta": {**META, "progressToken": number}}
                print(
                    json.dumps({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}), file=orders
                )
        heard = (workspace / "second").read_text
        eventually(
            lambda: all(f'"progressToken":{number}' in heard() for number in range(2)), "both hear that they wait"
        )
        assert "Waiting for" in heard() and '"result"' not in heard()
        (workspace / "go").touch()
        assert not any(mcp.receive()["result"]["isError"] for _ in held)
        eventually(lambda: heard().count('"isError":false') == 2, "both are made")


def test_standard_input_and_output_can_be_files(agsh, tree, tmp_path):
    about = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "script", "version": "1"}}
    requests = [
        {"id": 1, "method": "initialize", "params": about},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "read_file", "arguments": {"path": "a"}}},
    ]
    (tmp_path / "in").write_text("".join(json.dumps({"jsonrpc": "2.0", **it}) + "\n" for it in requests))
    with (tmp_path / "in").open() as stdin, (tmp_path / "out").open("w") as stdout:
        flags = agsh.flags(tree({"a": "content"}), 'extends = ["reader"]')
        assert agsh.start("mcp", *flags, stdin=stdin, stdout=stdout).wait(PATIENCE) == 0
    replies = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [it["id"] for it in replies] == [1, 2] and "content" in replies[1]["result"]["content"][0]["text"]
