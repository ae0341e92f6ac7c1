"""The owned loop, and `[engine]`, with a scripted model."""

import json
import os
import pty
import signal
import subprocess

import pytest

from support.agsh import PATIENCE, eventually, is_alive
from support.model import ECHO, Turn, calling
from support.session import FILES, MANIFEST, Session, pid_in

SLEEPER = calling("start_job", argv=["sh", "-c", "echo $$ > pid; exec sleep 999"])
AWAKE = calling("exec_command", argv=["sh", "-c", "until test -s pid; do sleep 0.05; done"])
ENGINE = 'engine.exec.allow = ["/usr/bin"]\n'


def ask(agsh, workspace, manifest, *words, **options):
    return agsh.cli("agent", *agsh.flags(workspace, manifest), *words, **options)


def test_the_loop_calls_what_the_model_picks_until_it_answers(agsh, model, tree):
    both = Turn("Looking.", [("read_file", '{"path": "a"}'), ("read_file", '{"path": ".env"}')])
    model.play(both, calling("write_file", path="out", content="made"), Turn("It is done."))
    workspace = tree(FILES)
    done = ask(agsh, workspace, MANIFEST + model.line, "--stdin", "Copy it.", input="More words.")
    assert (done.returncode, done.stdout, (workspace / "out").read_text()) == (0, "It is done.\n", "made")
    assert '→ read_file {"path": "a"}' in done.stderr and "✗ agsh denied read" in done.stderr
    _, asked, called, read, refused, again, _ = model.orders[-1]["messages"]
    assert (asked["content"], called["content"]) == ("Copy it.\n\nMore words.", "Looking.")
    assert json.loads(read["content"])["content"] == "text" and "fs.deny" in refused["content"]
    assert len({call["id"] for call in called["tool_calls"] + again["tool_calls"]}) == 3
    outcomes = [(end["verb"], end["outcome"]) for end in agsh.events(agsh.last_run(), "call_ended")]
    assert outcomes == [("read_file", "ok"), ("read_file", "denied"), ("write_file", "ok")]


def test_it_offers_the_verbs_of_its_identity_and_filters_nothing(install, model, tree):
    agsh, workspace = install(), tree()
    assert agsh.cli("identity", "add", "looker", "--autonomy", 0, *agsh.run_flags[2:]).returncode == 0
    model.play(calling("write_file", path="out", content=""), ECHO)
    done = ask(agsh, workspace, MANIFEST + model.line, "--identity", "looker", "Write.")
    assert "agsh denied call of write_file" in done.stdout and not (workspace / "out").exists()
    assert agsh.events(agsh.last_run(), "call_ended")[0]["outcome"] == "denied"
    with Session(agsh, workspace, MANIFEST, "--identity", "looker") as same:
        offered = {tool["function"]["name"]: tool["function"]["parameters"] for tool in model.orders[0]["tools"]}
        assert offered == {name: tool["inputSchema"] for name, tool in same.tools.items()}


def test_a_malformed_call_goes_back_to_the_model_as_an_error(agsh, model, tree):
    calls = [("read_file", '{"path": '), ("read_file", '["a"]'), ("", "{}"), ("read_file", '{"file": "a"}')]
    model.play(Turn(calls=[*calls, ("no such", ""), ("get_session", "")]), Turn("Sorry."))
    done = ask(agsh, tree(FILES), MANIFEST + model.line, "--json", "Read.")
    steps = [json.loads(line) for line in done.stdout.splitlines()]
    assert [step["is_error"] for step in steps if step["step"] == "result"] == [True] * 5 + [False]
    assert (done.returncode, steps[-1]) == (0, {"step": "answer", "text": "Sorry.", "tokens": 220})
    _, _, called, *results = model.orders[-1]["messages"]
    said = ["not a JSON object", "not a JSON object", "names no tool", "unknown field", "no such verb", "run_id"]
    assert all(words in result["content"] for words, result in zip(said, results, strict=True))
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in called["tool_calls"])


@pytest.mark.parametrize(
    ("more", "last", "said", "kind"),
    [
        ("budget.tokens = 250", calling("get_session"), "budget.tokens = 250", "model_call"),
        ("budget.calls = 3", calling("get_session"), "budget.calls = 3", "call_ended"),
        ("", Turn("half an answer", then="die"), "broke off its answer", "model_call"),
        ("", Turn(status=400), "scripted 400", "model_call"),
        ("", calling("get_session"), "not answered in 5 turns", None),
    ],
    ids=["tokens", "calls", "a dead server", "an error", "turns"],
)
def test_it_ends_cleanly_with_an_event_and_no_process_left(agsh, model, tree, more, last, said, kind):
    model.play(SLEEPER, AWAKE, last)
    workspace = tree()
    done = ask(agsh, workspace, MANIFEST + model.line + more, "--max-turns", 5, "Work.")
    assert (done.returncode, done.stdout) == (1, "") and said in done.stderr
    assert not is_alive(pid_in(workspace / "pid")) and agsh.runs() == []
    events = agsh.events(agsh.last_run())
    assert (events[-1]["kind"], events[-1]["exit_code"]) == ("run_ended", 1)
    assert kind is None or any(event["denial"] or event["error"] for event in events if event["kind"] == kind)


def test_an_interrupt_ends_it_and_hangs_up_on_the_model(agsh, model, tree):
    model.play(SLEEPER, AWAKE, Turn("slow", then="hang"))
    workspace = tree()
    with agsh.start("agent", *agsh.flags(workspace, MANIFEST + model.line), "Work.") as agent:
        eventually(lambda: len(model.orders) == 3, "the model is thinking")
        agent.send_signal(signal.SIGINT)
        assert agent.wait(PATIENCE) == 128 + signal.SIGINT
    eventually(lambda: model.hung_up, "the server is hung up on")
    assert not is_alive(pid_in(workspace / "pid"))
    assert "abandoned" in agsh.events(agsh.last_run(), "model_call")[-1]["error"]


def test_a_terminal_shows_its_progress_as_text(agsh, model, tree):
    model.play(Turn("First\x1b[2J\nsecond.", [("read_file", '{"path": "\u202e"}')]), Turn("Done."))
    ours, theirs = pty.openpty()
    flags = agsh.flags(tree(), MANIFEST + model.line)
    with agsh.start("agent", *flags, "Go.", stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs):
        shown = b""
        while b"Done." not in shown:
            shown += os.read(ours, 4096)
    for fd in (ours, theirs):
        os.close(fd)
    assert 'First\\u{1b}[2J\nsecond.\n→ read_file {"path": "\\u{202e}"}\n' in shown.decode().replace("\r", "")


def test_it_needs_a_model_and_a_prompt_before_anything_starts(agsh, model, tree):
    before = agsh.events(kind="run_started")
    for manifest, prompt, said in [(MANIFEST, "Go.", "add [model]"), (MANIFEST + model.line, " ", "is empty")]:
        done = ask(agsh, tree(), manifest, prompt)
        assert done.returncode == 125 and said in done.stderr
    assert agsh.events(kind="run_started") == before


def test_an_engine_reaches_the_workspace_only_by_the_runs_verbs(agsh, model, tree):
    workspace, own = tree(FILES), tree({"own": "the engine's "})
    manifest = MANIFEST + model.line + ENGINE + f'engine.fs.read = ["{own}"]\nbudget.children = 0\n'
    both = [("read_file", json.dumps({"path": path})) for path in [f"{own}/own", "a"]]
    model.play(Turn(calls=both), Turn(lambda order: " ".join(it["content"] for it in order["messages"][-2:])))
    script = f"cat {own}/own; cat a; touch new; agsh run --role reader -- true; agsh agent Read."
    done = agsh.run(workspace, manifest, "sh", "-c", script)
    assert done.stdout.startswith("the engine's agsh denied read") and '"content":"text"' in done.stdout
    for words in ["cat: a: Permission denied", "'new': Read-only file system", "cannot start another"]:
        assert words in done.stderr
    run, engine = agsh.events(kind="run_started")[-2:]
    assert (run["engine"], engine["engine"], engine["parent_run_id"]) == (False, True, run["run_id"])
    assert len(agsh.events(run["run_id"], "call_ended")) == 2 and agsh.runs() == []
    assert agsh.run(workspace, MANIFEST, "cat", "a").stdout == "text"


def test_an_engine_shares_its_runs_budget_and_end(agsh, model, tree):
    model.play(calling("get_session"))
    done = ask(agsh, tree(), MANIFEST + model.line + ENGINE + "budget.tokens = 200", "Go.")
    assert "budget.tokens = 200" in done.stderr and len(model.orders) == 2
    done = agsh.run(tree(), MANIFEST + ENGINE + 'limits.wall_time = "5s"', "sleep", "999")
    assert (done.returncode, done.stderr.count("limits.wall_time"), agsh.runs()) == (124, 1, [])
    with agsh.start("run", *agsh.flags(tree(), MANIFEST + ENGINE), "--", "sh", "-c", "echo $$; read x") as run:
        pid = int(run.stdout.readline())
        assert agsh.cli("kill", agsh.runs()[0]["run_id"]).returncode == 0
        assert run.wait(PATIENCE) == 137 and not is_alive(pid)


def test_a_runs_verbs_cannot_gain_its_engines_rights_through_a_child(agsh, tree):
    own, workspace = tree({"a": "the engine's"}), tree({"a": "the run's"})
    with Session(agsh, workspace, MANIFEST + ENGINE + f'engine.fs.read = ["{own}"]') as parent:

        def child(path):
            engine = {"exec": {"allow": ["/usr/bin/cat"]}, "fs": {"read": [str(path)]}}
            return {"argv": ["cat", f"{path}/a"], "role": "reader", "manifest": {"engine": engine}}

        assert f"{own}, which the parent does not have" in parent.refusal("spawn_agent", **child(own))["message"]
        spawned = parent.result("spawn_agent", **child(workspace))
        assert parent.result("wait_agent", run_id=spawned["run_id"])["output"] == "the run's"
