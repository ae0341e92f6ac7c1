"""`agsh diff` and `agsh replay` on verb calls. What programs do is in tests/guest/test_learn.py."""

import json
import os

import pytest

from support.session import Session
from support.web import WebServer, serving

FILES = {"a": "text", "docs/b": "more", "private": "hunter2"}
MANIFEST = 'extends = ["engineer"]\nfs.deny = ["private"]\n'


def work(agsh, workspace, *flags, manifest=MANIFEST, extra=lambda session: None):
    with Session(agsh, workspace, manifest, *flags) as session:
        run_id = session.result("get_session")["run_id"]
        session.result("find_files")
        session.result("file_info", path="a")
        session.pipe(
            {"tool": "find_files", "args": {"glob": "[ab]"}},
            {"tool": "for_each", "subtool": "read_file", "bind": "path"},
        )
        extra(session)
        session.refusal("read_file", path="private")
        session.result("write_file", path="out", content=f"made in {workspace}")
        session.result("get_job", job_id=session.job("pwd; cat a"), wait_seconds=100)
        session.result("get_history")
    return run_id


@pytest.fixture(scope="module")
def first(agsh, tree):
    workspace = tree(FILES)
    return work(agsh, workspace), workspace


def report(agsh, *args):
    done = agsh.cli(*args, "--json")
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def texts(difference):
    return difference["part"], *(side and side["text"] for side in (difference["a"], difference["b"]))


def test_the_same_work_elsewhere_and_later_is_the_same(agsh, tree, first):
    elsewhere = tree({f"deeper [1]/{name}": text for name, text in FILES.items()}) / "deeper [1]"
    status, diff = report(agsh, "diff", first[0], work(agsh, elsewhere))
    assert (status, diff["differences"], diff["calls_alike"]) == (0, [], 12)


def test_the_first_divergence_is_the_first_call_whose_result_differs(agsh, tree, first):
    other = work(agsh, tree({**FILES, "docs/b": "less"}), manifest=MANIFEST + "limits.wall_time = '1h'")
    status, diff = report(agsh, "diff", first[0], other)
    assert (status, texts(diff["differences"][0])) == (1, ("manifest", None, "limits.wall_time_seconds 3600"))
    calls = [texts(it)[1].split(":")[0] for it in diff["differences"][1:]]
    assert (calls[0].startswith("pipeline"), calls[1:]) == (True, ["read_file ${workspace}/docs/b"])
    assert diff["first"] == diff["differences"][1]
    [event] = [it for it in agsh.events(other) if it["seq"] == diff["first"]["b"]["seq"]]
    assert event["verb"] == "pipeline"


def test_a_call_that_only_one_run_made_leaves_the_rest_aligned(agsh, tree, first):
    other = work(agsh, tree(FILES), extra=lambda session: session.result("report", text="a\x1b[2J"))
    done = agsh.cli("diff", first[0], other)
    lines = done.stdout.splitlines()
    assert (done.returncode, lines[2]) == (1, "First divergence, in the calls:")
    assert lines[3].startswith("+ report a\\u{1b}[2J: ") and "(12 more are alike)" in done.stdout


def test_an_unknown_run_is_an_error(agsh, first):
    for command in [["diff", first[0], "0" * 12], ["replay", "nope"], ["learn", "nope"]]:
        done = agsh.cli(*command)
        assert done.returncode == 2 and "you have no run" in done.stderr
    assert "landlock tier" in agsh.cli("learn", first[0]).stderr


def test_replay_says_what_another_manifest_would_break_and_does_nothing(agsh, first):
    run_id, workspace = first
    (workspace / "out").unlink()
    head = agsh.settle()
    status, own = report(agsh, "replay", run_id)
    assert (status, own["broken"], own["opened"]) == (0, [], []) and own["checked"] > 10

    def under(manifest):
        status, found = report(agsh, "replay", run_id, *agsh.flags(workspace, manifest)[:2])
        return status, *([it["what"].replace(str(workspace), ".") for it in found[key]] for key in ("broken", "opened"))

    assert under('extends = ["engineer"]') == (0, [], ["read ./private"])
    stricter = 'extends = ["engineer"]\nfs = { deny = ["private", "docs"], deny_write = ["out"] }\nbudget.calls = 11'
    assert under(stricter) == (1, ["read ./docs/b", "write ./out", "every call after the first 11"], [])
    reader = agsh.cli("replay", run_id, "--role", "reader")
    assert reader.returncode == 1 and "call start_job: no rule grants this" in reader.stdout
    assert not (workspace / "out").exists() and agsh.status()["head_seq"] == head


def test_replay_knows_requests_by_their_method_path_and_query(agsh, tree):
    with serving(WebServer(None)) as server:
        rule = f'[[net.http]]\nurl = "{server.url}/%s"\nmethods = ["GET"]'
        with Session(agsh, workspace := tree(), rule % "a/**?kind=x") as session:
            session.result("http_get", url=f"{server.url}/a/b?key=1&kind=x")
    run_id = agsh.last_run()
    assert agsh.cli("replay", run_id).returncode == 0
    _, found = report(agsh, "replay", run_id, *agsh.flags(workspace, rule % "c")[:2])
    assert [it["what"] for it in found["broken"]] == [f"GET {server.url}/a/b?key=*&kind=x"]


def test_replay_executes_only_when_asked_and_only_what_the_log_has_whole(agsh, tree, first):
    copy = tree(FILES)
    refused = agsh.cli("replay", first[0], "--execute", "--workspace", copy)
    assert refused.returncode == 2 and "--record=arguments" in refused.stderr and not (copy / "out").exists()

    run_id = work(agsh, tree(FILES), "--record=arguments")
    status, diff = report(agsh, "replay", run_id, "--execute", "--workspace", copy)
    assert (status, diff["differences"], (copy / "out").read_text()) == (0, [], f"made in {copy}")
    status, diff = report(agsh, "replay", run_id, "--execute", "--workspace", tree(FILES), "--role", "engineer")
    assert status == 1 and "outcome = denied read ${workspace}/private" in str(diff["differences"])


def test_replay_starts_a_command_again(agsh, tree):
    workspace = tree()
    assert agsh.run(workspace, MANIFEST, "sh", "-c", "echo said; echo x >>log; [ $(wc -l <log) -lt 3 ]").returncode == 0
    run_id = agsh.last_run()
    again = agsh.cli("replay", run_id, "--execute")
    assert (again.returncode, "did the same" in again.stdout, "said" in again.stdout) == (0, True, False)
    status, diff = report(agsh, "replay", run_id, "--execute")
    assert (status, texts(diff["first"])) == (1, ("ending", "exited, status 0", "exited, status 1"))


def test_replay_keeps_a_commands_output_as_text_and_roots_variables_to_itself(agsh, tree):
    workspace, script = tree(), r'printf "\033[2J"; echo "$KEY" >key'
    assert agsh.run(workspace, f'{MANIFEST}\nenv.pass = ["*"]', "sh", "-c", script, env={"KEY": "1"}).returncode == 0
    assert (workspace / "key").read_text() == "1\n"
    again = agsh.cli("replay", agsh.last_run(), "--execute", env={"KEY": "2"})
    assert "[2J" in again.stderr and "\x1b" not in again.stderr
    assert (workspace / "key").read_text() == ("\n" if os.getuid() == 0 else "2\n")


def test_a_listing_gives_a_directorys_names_and_nothing_in_it(agsh, tree):
    workspace = tree(FILES)
    manifest = 'extends = ["base"]\nexec.allow = ["/usr/bin"]\nfs = { list = ["."], read = ["a"] }'
    done = agsh.run(workspace, manifest, "sh", "-c", "ls; cat a docs/b private")
    assert (done.stdout, done.stderr.count("Permission denied")) == ("a\ndocs\nprivate\ntext", 2)
    (started,) = agsh.events(agsh.last_run(), "run_started")
    assert "the directories beneath it can be listed too" in "".join(started["not_enforced"])
    why = ["why", *agsh.flags(workspace, manifest), "read"]
    assert [agsh.cli(*why, target).returncode for target in (".", "a", "docs", "new")] == [0, 0, 1, 1]
    assert "no wildcard" in agsh.run(workspace, 'fs.list = ["*"]', "true").stderr
