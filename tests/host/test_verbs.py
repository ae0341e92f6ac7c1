"""What all verbs share, and the plain ones on files and commands, through the real broker and worker."""

import json
import os
import signal
from pathlib import Path

import jsonschema
import pytest

from support.agsh import eventually, is_alive
from support.session import FILES, MANIFEST, MIB, Session, pid_in

NO_RULE = "no rule grants this"
READING = ("read_", "list_", "get_", "find_", "search_", "file_info", "wait_", "http_get")


def test_the_verbs_have_schemas_and_honest_annotations(mcp):
    assert {"read_file", "exec_command", "pipeline"} < mcp.tools.keys()
    for name, tool in mcp.tools.items():
        # A schema would promise a structured part, which an image must come without.
        assert ("outputSchema" in tool) == (name != "read_file")
        for schema in (tool["inputSchema"], tool.get("outputSchema", {})):
            jsonschema.Draft202012Validator.check_schema(schema)
        assert tool["annotations"]["readOnlyHint"] == name.startswith(READING), name
        assert "unknown field `extra`" in mcp.error(name, extra=1)
    assert all(mcp.tools[name]["annotations"]["destructiveHint"] for name in ["remove_path", "edit_file", "pipeline"])


def test_the_list_of_an_engineers_tools_is_small(mcp):
    assert len(json.dumps(list(mcp.tools.values()), separators=(",", ":"))) < 20_000


def test_null_stands_for_an_argument_that_is_left_out(mcp):
    assert mcp.result("read_file", path="a", line=None, base64=None)["content"] == "text"


@pytest.mark.parametrize(
    ("verb", "arguments", "said"),
    [
        ("read_file", {}, "missing field `path`"),
        ("read_file", {"path": 1}, "in `path`: invalid type: integer `1`, expected a string"),
        ("read_file", {"path": "missing"}, "No such file"),
        ("read_file", {"path": "sub"}, "list_dir"),
        ("read_file", {"path": "/dev/zero"}, "not a regular file"),
        ("read_file", {"path": "a\0b"}, "NUL"),
        ("read_file", {"path": "x" * 100_000}, "too long"),
        ("write_file", {"path": "a"}, "missing field `content`"),
        ("write_file", {"path": "sub", "content": ""}, "directory"),
        ("write_file", {"path": "a/b", "content": ""}, "Not a directory"),
        ("write_file", {"path": "/dev/null", "content": ""}, "not a regular file"),
        ("list_dir", {"path": "a"}, "Not a directory"),
        ("list_dir", {"path": "missing"}, "No such file"),
        ("set_cwd", {}, "missing field `path`"),
        ("set_cwd", {"path": "a"}, "Not a directory"),
        ("exec_command", {"argv": []}, "argv is empty"),
        ("exec_command", {"argv": "ls -l"}, "expected a sequence"),
        ("exec_command", {"argv": ["no-such-program"]}, "not found in"),
        ("exec_command", {"argv": ["echo", "a\0b"]}, "NUL"),
        ("exec_command", {"argv": ["./a"]}, "Permission denied"),
        ("exec_command", {"argv": ["true"], "cwd": "missing"}, "cannot enter"),
        ("exec_command", {"argv": ["true"], "timeout_seconds": 0}, "from 1 to 3600"),
        ("exec_command", {"argv": ["true"], "timeout_seconds": 3601}, "from 1 to 3600"),
    ],
)
def test_bad_arguments_get_an_error_that_names_the_cause(mcp, verb, arguments, said):
    assert said in mcp.error(verb, **arguments)
    assert mcp.result("read_file", path="a")["content"] == "text"


def test_write_file_creates_and_replaces(mcp):
    path = mcp.workspace / "new/deep/é"
    assert mcp.result("write_file", path="new/deep/é", content="é\n") == {"path": str(path), "size": 3, "created": True}
    path.chmod(0o750)
    assert not mcp.result("write_file", path=str(path), content="x")["created"]
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("x", 0o750)


def test_write_file_has_a_limit(mcp):
    assert "over the limit" in mcp.error("write_file", path="a", content="x" * (4 * MIB + 1))
    assert (mcp.workspace / "a").read_text() == "text"
    assert mcp.result("write_file", path="a", content="x" * 4 * MIB)["size"] == 4 * MIB


def test_list_dir_sorts_and_names_kinds(mcp):
    sub = mcp.workspace / "sub"
    (sub / "a").mkdir()
    (sub / "c").symlink_to("b")
    os.mkfifo(sub / "d")
    kinds = zip("abcd", ["directory", "file", "symlink", "other"], strict=True)
    entries = [{"name": name, "path": f"{sub}/{name}", "kind": kind} for name, kind in kinds]
    listing = mcp.result("list_dir", path="sub")
    assert (listing["path"], listing["entries"], "truncated" in listing) == (str(sub), entries, False)


def test_list_dir_has_a_limit(mcp):
    for number in range(10_000):
        os.link(mcp.workspace / "a", mcp.workspace / f"sub/{number}")
    listing = mcp.result("list_dir", path="sub")
    assert (len(mcp.whole(listing, "entries")), listing["truncated"]) == (10_000, True)


def test_set_cwd_moves_later_calls_and_a_failure_does_not(mcp):
    (mcp.workspace / "link").symlink_to("sub")
    sub = str(mcp.workspace / "sub")
    assert mcp.result("set_cwd", path="link") == {"cwd": sub}
    mcp.refusal("set_cwd", path="../vault")
    assert mcp.result("read_file", path="b")["content"] == "inner"
    assert mcp.result("list_dir")["path"] == mcp.result("get_session")["cwd"] == sub
    assert (mcp.shell("pwd")["stdout"], mcp.shell("pwd", cwd="..")["stdout"]) == (f"{sub}\n", f"{mcp.workspace}\n")


def test_get_capabilities_gives_the_sealed_manifest(agsh, tree):
    with Session(agsh, tree(), MANIFEST + 'limits.wall_time = "1h"') as mcp:
        held = mcp.result("get_capabilities")
        assert held["manifest_sha256"] == mcp.events(agsh, "run_started")[0]["manifest_sha256"]
    assert (held["enforcement"], held["limits"]) == ("landlock", {"wall_time_seconds": 3600})
    assert held["verbs"] == list(mcp.tools) and f"{mcp.workspace}/vault" in held["rules"]["fs.deny"]


def test_get_capabilities_leaves_out_what_every_run_has_unless_asked(agsh, tree):
    with Session(agsh, tree(), 'extends = ["engineer"]\nfs.read = ["/srv/docs"]') as mcp:
        short, whole = (mcp.result("get_capabilities", all=everything)["rules"] for everything in (False, True))
    assert "/srv/docs" in short["fs.read"] and str(mcp.workspace) in short["fs.write"]
    assert "/etc/passwd" in whole["fs.read"] and "/etc/passwd" not in short["fs.read"]
    assert all(set(rules) <= set(whole[key]) for key, rules in short.items()) and len(json.dumps(short)) < 2000


@pytest.mark.parametrize(
    ("verb", "path", "operation", "target", "rule"),
    [
        ("read_file", ".env", "read", ".env", 'fs.deny "**/.env*"'),
        ("read_file", "sub/../.env", "read", ".env", 'fs.deny "**/.env*"'),
        ("read_file", "to_env", "read", ".env", 'fs.deny "**/.env*"'),
        ("list_dir", "vault", "read", "vault", 'fs.deny "vault"'),
        ("set_cwd", "vault", "read", "vault", 'fs.deny "vault"'),
        ("write_file", "to_env", "write", ".env", 'fs.deny "**/.env*"'),
        ("write_file", "dangling", "write", "locked/new", 'fs.deny_write "locked"'),
        ("write_file", "locked/a", "write", "locked/a", 'fs.deny_write "locked"'),
        ("write_file", "locked/x/y", "write", "locked/x", 'fs.deny_write "locked"'),
        ("write_file", "new/deep/.env", "write", "new/deep/.env", 'fs.deny "**/.env*"'),
        ("write_file", "new/../.env.local", "write", ".env.local", 'fs.deny "**/.env*"'),
        ("write_file", ".git/config", "write", ".git/config", "fs.vetted"),
        ("write_file", "agsh.toml", "write", "agsh.toml", "guards/project.toml"),
    ],
)
def test_the_verbs_hold_a_deny_inside_a_grant(mcp, verb, path, operation, target, rule):
    (mcp.workspace / "to_env").symlink_to(".env")
    (mcp.workspace / "dangling").symlink_to("locked/new")
    before = sorted(mcp.workspace.rglob("*"))
    refusal = mcp.refusal(verb, path=path, **({"content": "x"} if verb == "write_file" else {}))
    assert (refusal["operation"], refusal["target"]) == (operation, str(mcp.workspace / target))
    assert rule in refusal["rule"] and refusal["rule"] in refusal["message"] and "suggestion" not in refusal
    assert "request" in refusal
    assert sorted(mcp.workspace.rglob("*")) == before and (mcp.workspace / ".env").read_text() == "hunter2"


def test_what_lies_beside_a_deny_is_allowed(mcp):
    (mcp.workspace / "dangling").symlink_to("sub/new")
    assert mcp.result("read_file", path=".env.example")["content"] == "sample"
    assert mcp.result("read_file", path="locked/a")["size"] == 0
    assert mcp.result("write_file", path="dangling", content="x")["created"]
    assert (mcp.workspace / "sub/new").read_text() == "x"


def test_a_refusal_with_no_rule_says_what_to_ask_for(mcp):
    refusal = mcp.refusal("list_dir", path="/var")
    assert (refusal["rule"], refusal["suggestion"]) == (NO_RULE, 'fs.list = ["/var"]')
    assert refusal["request"]["tool"] == "request_capability"
    assert refusal["request"]["args"]["manifest"] == {"fs": {"list": ["/var"]}}


def test_the_verbs_do_not_take_the_hosts_tmp_for_the_runs(mcp, tree):
    temporary, outside = mcp.shell("printf %s $TMPDIR")["stdout"], tree({"a": "text"})
    assert mcp.result("write_file", path=f"{temporary}/x/a", content="x")["created"]
    assert mcp.refusal("read_file", path=f"{outside}/a")["rule"] == NO_RULE
    for path in [outside / "new", Path(f"/dev/shm/{outside.name}")]:
        assert temporary in mcp.refusal("write_file", path=str(path), content="x")["message"]
        assert not path.exists()


def test_the_verbs_hold_what_was_widened(mcp):
    assert mcp.result("read_file", path="/proc/meminfo")["content"].startswith("MemTotal")
    assert mcp.refusal("read_file", path="/proc/cmdline")["rule"] == NO_RULE


def test_exec_command_judges_the_real_program(mcp):
    (mcp.workspace / "alias").symlink_to("/usr/bin/id")
    for program in ["id", "./alias"]:
        refusal = mcp.refusal("exec_command", argv=[program])
        assert (refusal["operation"], refusal["target"]) == ("exec", "/usr/bin/id") and "exec.deny" in refusal["rule"]
    assert mcp.result("exec_command", argv=["true"])["exit_code"] == 0


def test_a_verb_that_is_not_held_is_refused_and_logged(agsh, tree):
    with Session(agsh, tree(FILES), 'verbs = ["read_file", "get_session"]\n' + MANIFEST) as mcp:
        assert sorted(mcp.tools) == ["get_session", "read_file"]
        assert mcp.refusal("write_file", path="a", content="x")["suggestion"] == 'verbs = ["write_file"]'
        assert "request" not in mcp.refusal("fly")
        assert mcp.result("read_file", path="a")["content"] == "text"
        ended = [(event["verb"], event["outcome"]) for event in mcp.events(agsh, "call_ended")]
    assert ended[:3] == [("write_file", "denied"), ("fly", "denied"), ("read_file", "ok")]


def test_a_failed_command_is_a_result(mcp):
    done = mcp.shell(r"printf 'a\377'; echo oops >&2; exit 3")
    assert (done["exit_code"], done["stdout"][0], done["stderr"], done["denials"]) == (3, "a", "oops\n", [])
    assert mcp.shell("kill -TERM $$")["exit_code"] == 128 + signal.SIGTERM


def test_stdin_is_fed_whether_or_not_it_is_read(mcp):
    assert mcp.shell("wc -c", stdin="x" * MIB)["stdout"] == f"{MIB}\n"
    assert mcp.shell("true", stdin="x" * MIB)["exit_code"] == 0
    assert mcp.shell("cat")["stdout"] == ""


def test_big_output_keeps_its_start_and_end(mcp):
    done = mcp.shell("seq 1000000; seq 1000000 >&2")
    kept = mcp.whole(done, "stdout")
    assert done["truncated"] and kept == mcp.whole(done, "stderr") and MIB < len(kept) < MIB + 100
    for text, mark in [(done["stdout"], "[agsh cut"), (done["stderr"], "[agsh cut"), (kept, "[agsh left out")]:
        assert text.startswith("1\n2\n") and text.endswith("\n1000000\n") and mark in text
    assert mcp.shell("seq 1000").keys() == {"exit_code", "stdout", "stderr", "denials"}


def test_a_timeout_ends_the_command_with_its_children(mcp):
    done = mcp.shell("(setsid sleep 999 & echo $!); sleep 999", timeout_seconds=8)
    assert (done["timed_out"], done["exit_code"]) == (True, 137)
    eventually(lambda: not is_alive(int(done["stdout"])), "the child is gone")


def test_cancelling_ends_the_command_and_is_logged(agsh, mcp):
    request = mcp.begin_shell("echo $$ > pid; exec sleep 999")
    pid = pid_in(mcp.workspace / "pid")
    mcp.send({"method": "notifications/cancelled", "params": {"requestId": request}})
    eventually(lambda: not is_alive(pid), "the command is gone")
    eventually(lambda: any("cancelled" in end["error"] for end in mcp.events(agsh, "call_ended")), "it is logged")


def test_a_slow_call_does_not_hold_up_another(mcp):
    slow = mcp.begin_shell("until test -e go; do sleep 0.05; done")
    assert mcp.result("read_file", path="a")["content"] == "text"
    (mcp.workspace / "go").touch()
    assert mcp.receive()["id"] == slow


def test_a_background_process_outlasts_its_call_but_not_the_run(agsh, tree):
    with Session(agsh, tree()) as mcp:
        pid = int(
            mcp.shell("(until test -e go; do sleep 0.05; done; seq 99999 && touch done; sleep 999) & echo $!")["stdout"]
        )
        mcp.result("write_file", path="go", content="")
        eventually((mcp.workspace / "done").exists, "it has written to its output")
        assert is_alive(pid)
    assert not is_alive(pid)


def test_every_event_names_the_tier_and_none_holds_content(agsh, tree):
    secret = "content-that-stays-out-of-the-log"
    with Session(agsh, tree(), MANIFEST, "--scope", "branch:main") as mcp:
        mcp.result("write_file", path="a", content=secret)
        mcp.error("write_file", path="a", contents=secret)
        mcp.error("write_file", path="a", content=[secret])
        assert mcp.result("read_file", path="a")["content"] == secret
        assert mcp.shell("cat; cat a >&2", stdin=secret)["stderr"] == secret
        session = mcp.result("get_session")
    events = agsh.events(session["run_id"])
    assert [event["kind"] for event in events] == ["run_started", *["call_started", "call_ended"] * 6, "run_ended"]
    assert all((event["enforcement"], event["scope"]) == ("landlock", session["scope"]) for event in events)
    assert session["scope"] == {"branch": "main"} and secret not in json.dumps(events)
    assert not any(secret.encode() in path.read_bytes() for path in agsh.state.rglob("*") if path.is_file())
    assert agsh.cli("audit", "verify").returncode == 0
