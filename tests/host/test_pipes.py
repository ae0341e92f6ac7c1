"""Handles, hints and pipelines."""

import json

import pytest

from support.agsh import eventually, is_alive
from support.session import FILES, MANIFEST, MIB, Session, pid_in

LIST = {"tool": "list_dir"}
READ_EACH = {"tool": "for_each", "subtool": "read_file", "bind": "path"}
SESSION = {"tool": "get_session"}
MARK = {"tool": "write_file", "args": {"path": "ran", "content": ""}}


def keep(field, **patterns):
    return {"tool": "filter", "args": {"field": field, **patterns}}


def shell_each(**more):
    return {"tool": "for_each", "subtool": "exec_command", **more}


def test_one_call_replaces_a_hundred_and_each_is_logged(agsh, tree):
    files = {f"{number:03}.{kind}": f"{kind} {number}" for number in range(100) for kind in ["txt", "log"]}
    with Session(agsh, tree(files)) as mcp:
        done = mcp.pipe(LIST, keep("name", include="*.txt"), READ_EACH)
        assert ([read["content"] for read in done["result"]], done["calls"]) == ([f"txt {n}" for n in range(100)], 102)
        *steps, whole = [end for end in mcp.events(agsh, "call_ended") if end["verb"] != "get_session"]
    assert (whole["target"], whole["parent_call_id"]) == ("list_dir | filter | for_each read_file", 0)
    assert [(step["parent_call_id"], step["outcome"]) for step in steps] == [(whole["call_id"], "ok")] * 102
    assert [step["verb"] for step in steps[:3]] == ["list_dir", "filter", "read_file"]


def test_filter_takes_whole_values_globs_expressions_and_lists(agsh, tree):
    with Session(agsh, tree({"a.rs": "", "a.rs.bak": "12", "b.py": "", "test_b.py": "", "src/": ""})) as mcp:
        for step, expected in [
            (keep("name", include="*.rs*"), ["a.rs", "a.rs.bak"]),
            (keep("name", include="a.rs"), ["a.rs"]),
            (keep("name", include=["b.py", ".rs"]), ["b.py"]),
            (keep("name", include="*.py", exclude="b.py"), ["test_b.py"]),
            (keep("name", include=""), []),
            (keep("name", include=["*.rs", "*.py"], exclude="*test*"), ["a.rs", "b.py"]),
            (keep("name", include=r"^\w\.\w+$", exclude=""), ["a.rs", "b.py"]),
            (keep("kind", exclude="file"), ["src"]),
            (keep("size", include=2), ["a.rs.bak"]),
            ({"tool": "filter", "field": "path", "include": "nothing"}, []),
        ]:
            assert mcp.pipe({"tool": "find_files"}, step, "map(.name)")["result"] == expected, step


def test_filter_matches_an_item_of_a_list_and_a_name_that_looks_like_a_glob(mcp):
    items = '[{id: 1, tags: ["a", "bc"]}, {id: 2, tags: ["b"]}, {id: 3, tags: "[id].tsx"}]'
    for include, expected in [("b", [2]), ("b*", [1, 2]), ("[id].tsx", [3])]:
        assert mcp.pipe(LIST, items, keep("tags", include=include), "map(.id)")["result"] == expected


def test_for_each_runs_eight_at_once_and_keeps_the_order(mcp):
    # None ends before eight have begun, and then the later ones end first.
    script = "touch on$0; until test -e all || test $(ls on* | wc -l) = 8; do sleep 0.05; done;"
    script += "ls on* | wc -l; touch all; sleep 0.$((9-$0)); rm on$0; echo $0 >&2"
    done = mcp.pipe(SESSION, f'range(10) | {{argv: ["sh", "-c", {json.dumps(script)}, tostring]}}', shell_each())
    assert [int(one["stderr"].split()[-1]) for one in done["result"]] == list(range(10))
    assert max(int(one["stdout"]) for one in done["result"]) == 8


def test_a_failed_item_keeps_its_place_through_later_steps(mcp):
    done = mcp.pipe(LIST, READ_EACH, {"tool": "for_each", "subtool": "file_info"})
    assert [item.get("size") for item in done["result"]] == [None, 6, 4, None, None, None] and done["failed"] == 4
    assert done["result"][0]["path"].endswith("/.env") and "fs.deny" in done["result"][0]["error"]["rule"]
    assert mcp.pipe(LIST, READ_EACH, "map(.size // 0) | add") == {"result": 10, "calls": 8, "failed": 4}


def test_data_goes_from_step_to_step_whole_and_not_through_the_model(agsh, mcp):
    text = "unheard " * 100_000
    (mcp.workspace / "a").write_text(text)
    read, count = {"tool": "read_file", "args": {"path": "a"}}, {"argv": ["wc", "-c"]}
    mcp.pipe(read, {"tool": "write_file", "args": {"path": "copy"}})
    assert (mcp.workspace / "copy").read_text() == text
    done = mcp.pipe(read, {"tool": "exec_command", "args": count, "bind": {"stdin": "content"}}, {"jq": ".stdout"})
    assert done["result"] == "800000\n"
    mcp.pipe(read, ".content[:7] | ascii_upcase", {"tool": "write_file", "args": {"path": "copy"}})
    assert (mcp.workspace / "copy").read_text() == "UNHEARD"
    assert "unheard" in mcp.error("pipeline", pipeline=[read, ".content[:20] | error"])
    assert "unheard" not in json.dumps(mcp.events(agsh))


def test_a_pipeline_says_when_a_step_gave_only_part(mcp):
    (mcp.workspace / "a").write_text("x" * 2 * MIB)
    done = mcp.pipe({"tool": "read_file", "args": {"path": "a"}}, ".content | length")
    assert (done["result"], done["truncated"]) == (MIB, True)


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ([LIST, keep("nmae", include="a")], "no field `nmae`; its fields are kind, name, path"),
        ([LIST, {**READ_EACH, "bind": {"path": "file"}}], "no field `file`; its fields are kind, name, path"),
        ([LIST, {**READ_EACH, "bind": "name"}], "read_file has no argument `name`"),
        ([LIST, shell_each(bind={"argv": "name"})], 'takes `argv` as "array", and would get "string"'),
        ([LIST, {**READ_EACH, "args": {"line": "x"}}], 'takes `line` as "integer"'),
        ([LIST, READ_EACH, keep("name")], "its fields are binary, content"),
        ([LIST, {"tool": "kill_process"}], "its fields are entries, path, truncated. To call it for each item"),
        ([SESSION, READ_EACH], "gives one object, with the fields calls_left, cwd"),
        ([LIST, ".entires[]"], "its fields are entries, path, truncated"),
        ([LIST, READ_EACH, ".results[]"], "gives an array"),
        ([{"tool": "read_file", "args": {"path": "a", "extra": 1}}], "unknown field `extra`"),
        ([LIST, ".entries | map("], "expected closing parenthesis"),
        ([LIST, "nosuch(1)"], "there is no filter `nosuch`"),
        ([LIST, keep("name", include="[")], "a pattern is not valid"),
        ([LIST, {**READ_EACH, "parallel": 9}], "from 1 to 8"),
        ([{"tool": "pipeline", "args": {"pipeline": [LIST]}}], "cannot hold another"),
        ([7], "a step is an object"),
        ([LIST] * 16, "17 steps, over the limit of 16"),
        ([{"tool": "write_file", "args": {"path": "b", "content": "x" * MIB}}], "over the limit of 262144"),
        *(
            ([LIST, name], "not available")
            for name in ["env", "$ENV", "halt", "halt_error", "debug", "stderr", "input"]
        ),
        ([LIST, 'import "a" as a; .'], "cannot load modules"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_pipeline_is_refused_before_anything_runs(mcp, steps, said):
    message = mcp.error("pipeline", pipeline=[MARK, *steps])
    assert said in message and "nothing was run" in message
    assert not (mcp.workspace / "ran").exists()


def test_a_pipeline_at_its_limit_of_steps_runs(mcp):
    assert mcp.pipe(MARK, *[LIST] * 15)["calls"] == 16 and (mcp.workspace / "ran").exists()
    assert "begin with a tool" in mcp.error("pipeline", pipeline=[READ_EACH])


def test_fan_out_and_size_are_limited(mcp):
    make_each = {"tool": "for_each", "subtool": "make_dir"}
    assert "1001 items" in mcp.error("pipeline", pipeline=[SESSION, 'range(1001) | "many/\\(.)"', make_each])
    assert not (mcp.workspace / "many").exists()
    assert mcp.pipe(SESSION, 'range(1000) | "many/\\(.)"', make_each, "length")["result"] == 1000
    (mcp.workspace / "a").write_text("x" * MIB)
    assert "limit of 16 MiB" in mcp.error("pipeline", pipeline=[SESSION, 'range(999) | "a"', READ_EACH])
    assert len(mcp.result("get_history", steps=True, limit=40)["calls"][0]["args"]) == 1
    assert sum(call["verb"] == "read_file" for call in mcp.result("get_history", steps=True, limit=200)["calls"]) < 30
    for jq, said in [
        ('"x" * 17000000', "limit of 16 MiB"),
        ("[range(30000) | {a: 1}]", "limit of 16 MiB"),
        ("repeat(1)", "limit of 250000 values"),
        ("reduce range(99) as $n (1; [.])", "limit of 64 levels"),
        ("def f: 1 + f; f", "nested too deeply"),
        ("{(1): 2}", "not JSON"),
    ]:
        assert said in mcp.error("pipeline", pipeline=[SESSION, jq])
    assert "has the fields x" in mcp.error("pipeline", pipeline=[SESSION, "[{x: 1}]", READ_EACH])


def test_a_denied_step_is_all_that_is_reported(agsh, tree):
    with Session(
        agsh, tree(FILES), 'verbs = ["pipeline", "read_file", "write_file", "get_session"]\n' + MANIFEST
    ) as mcp:
        refusal = mcp.refusal("pipeline", pipeline=[MARK, LIST])
        assert (refusal["step"], refusal["target"], refusal["suggestion"]) == (2, "list_dir", 'verbs = ["list_dir"]')
        reads = [{"tool": "read_file", "args": {"path": path}} for path in ["sub/b", ".env"]]
        refusal = mcp.refusal("pipeline", pipeline=[*reads, MARK])
        direct = mcp.refusal("read_file", path=".env")
        assert refusal["message"].startswith("step 2 (read_file) failed") and refusal["message"].endswith(
            direct["message"]
        )
        assert refusal == {**direct, "step": 2, "message": refusal["message"]} and not (mcp.workspace / "ran").exists()


def test_cancelling_a_pipeline_ends_and_logs_its_steps(agsh, mcp):
    steps = [SESSION, 'range(3) | {argv: ["sh", "-c", "echo $$ > pid\\(.); sleep 999"]}', shell_each(), MARK]
    request = mcp.begin("tools/call", {"name": "pipeline", "arguments": {"pipeline": steps}})
    started = [pid_in(mcp.workspace / f"pid{number}") for number in range(3)]
    mcp.send({"method": "notifications/cancelled", "params": {"requestId": request}})
    eventually(lambda: sum("cancelled" in end["error"] for end in mcp.events(agsh, "call_ended")) == 4, "it is logged")
    eventually(lambda: not any(map(is_alive, started)), "the commands are gone")
    assert not (mcp.workspace / "ran").exists()


def test_a_long_result_is_cut_and_its_hints_lead_through_the_rest(mcp):
    text = "".join(f'é "{number}"\n' for number in range(30_000))
    (mcp.workspace / "a").write_text(text)
    reply = mcp.call("read_file", path="a")
    page = reply["structuredContent"]
    got, handle = page["content"], page["handle"]
    assert page["cut"] == [{"field": "content", "next_offset": len(got.encode()), "total": len(text.encode())}]
    assert 40_000 < len(reply["content"][0]["text"].encode()) < 50_000 and got.endswith("\n")
    (mcp.workspace / "a").unlink()
    while "suggested_next" in page:
        page = mcp.follow(page["suggested_next"][0])
        got += page["value"]
    assert got == text
    assert "has the fields content, path, size" in mcp.error("get_result", handle=handle, field="body")
    assert "past the end" in mcp.error("get_result", handle=handle, offset=MIB)
    assert mcp.pipe({"tool": "get_result", "args": {"handle": handle}}, "length")["result"] == len(text)


def test_an_old_handle_expires(mcp):
    old, used = (mcp.result("list_dir")["handle"] for _ in range(2))
    for _ in range(64):
        mcp.result("list_dir")
        assert mcp.result("get_result", handle=used)["total"] == 6
    assert "repeat the call" in mcp.error("get_result", handle=old)


def test_hints_work_and_name_only_verbs_that_the_run_holds(agsh, mcp, tree):
    [hint] = mcp.result("list_dir")["suggested_next"]
    assert [item.get("content") for item in mcp.follow(hint)["result"]] == [None, "sample", "text"]
    for verbs, path, expected in [
        (["list_dir", "read_file"], "sub", ["read_file"]),
        (["list_dir", "read_file"], "", []),
        (["list_dir", "pipeline", "get_result"], "", []),
    ]:
        with Session(agsh, tree(FILES), f"verbs = {verbs}\n{MANIFEST}") as narrow:
            assert [hint["tool"] for hint in narrow.result("list_dir", path=path).get("suggested_next", [])] == expected


def test_a_read_only_verb_fans_out_over_a_handle_and_no_other_does(agsh, mcp):
    handle = mcp.result("find_files", glob="{a,b,.env}")["handle"]
    done = mcp.result("read_file", path=handle, offset=0)
    assert [item.get("content") for item in done["results"]] == [None, "text", "", "inner"] and done["failed"] == 1
    assert [item.get("size") for item in mcp.result("file_info", path=done["handle"])["results"]] == [None, 4, 0, 5]
    assert sum(end["parent_call_id"] > 0 for end in mcp.events(agsh, "call_ended")) == 8
    assert "unknown field `extra`" in mcp.error("read_file", path=handle, extra=1)
    assert "it has the fields kind, name, path, size" in mcp.error("get_job", job_id=handle)
    assert "use a pipeline" in mcp.error("remove_path", path=handle) and (mcp.workspace / "a").exists()
    assert "for_each" in mcp.error("pipeline", pipeline=[{"tool": "read_file", "args": {"path": handle}}])
    assert mcp.result("write_file", path=f"./{handle}", content="")["created"]
