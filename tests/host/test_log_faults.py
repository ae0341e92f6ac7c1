"""The log when the broker is killed, when it cannot be written, and under retention."""

import contextlib
import resource
import subprocess
import threading

from support.agsh import eventually
from support.fixtures import agsh_per_test  # noqa: F401
from support.session import Session, kill_broker

BUDGETED = 'extends = ["engineer"]\nbudget.calls = 1000'


def is_intact(agsh):
    return agsh.cli("audit", "verify").returncode == 0


def test_no_call_that_was_answered_is_lost_to_sigkill(agsh, tree):
    answered, done = [], threading.Event()
    with Session(agsh, tree()) as session:

        def call():
            while not done.is_set():
                reply = session.call("report", text="a step")
                answered.extend([] if reply.get("isError") else [reply["structuredContent"]["call_id"]])

        caller = threading.Thread(target=call)
        caller.start()
        try:
            for _ in range(5):
                eventually(lambda more=len(answered) + 20: len(answered) > more, "calls are being answered")  # noqa: B008
                kill_broker(agsh)
        finally:
            done.set()
            caller.join()
        session.result("get_session")
    started, ended = (agsh.events(kind=kind) for kind in ("call_started", "call_ended"))
    assert len(set(answered)) == len(answered)
    assert set(answered) <= {event["call_id"] for event in ended if event["outcome"] == "ok"}
    assert sorted(event["call_id"] for event in ended) == sorted(event["call_id"] for event in started)
    assert is_intact(agsh)


@contextlib.contextmanager
def no_room(agsh):
    """The broker can write no byte of any file. Its own user may see to that, with no capability."""
    owner, script = (
        agsh.state.stat(),
        "import resource as r, sys; r.prlimit(int(sys.argv[1]), 1, (int(sys.argv[2]), -1))",
    )
    as_owner = {"user": owner.st_uid, "group": owner.st_gid}
    command = ["/usr/bin/python3", "-Sc", script, str(agsh.services()["broker"])]
    subprocess.run([*command, "0"], check=True, **as_owner)
    try:
        yield
    finally:
        subprocess.run([*command, str(resource.RLIM_INFINITY)], check=True, **as_owner)


def test_a_log_that_cannot_be_written_refuses_calls_and_runs_and_then_recovers(agsh, tree):
    workspace = tree()
    with Session(agsh, workspace, BUDGETED) as session:
        left = session.result("get_session")["calls_left"]
        session.begin_shell("touch begun; until [ -e go ]; do sleep 0.02; done")
        eventually((workspace / "begun").exists, "a call is under way")
        with no_room(agsh):
            (workspace / "go").touch()
            assert "result is withheld" in session.receive()["result"]["content"][0]["text"]
            assert "nothing was done: cannot write the log" in session.error("write_file", path="a", content="")
            refused = agsh.run(workspace, BUDGETED, "touch", "b")
            assert refused.returncode == 125 and "not started: cannot write the log" in refused.stderr
            assert agsh.status()["write_error"] and agsh.cli("audit", "status").returncode == 1
            assert agsh.events(kind="call_started")[-1]["verb"] == "exec_command"
        assert not (workspace / "a").exists() and not (workspace / "b").exists()
        assert session.result("get_session")["calls_left"] == left - 2
        eventually(lambda: "exec_command" in [it["verb"] for it in agsh.events(kind="call_ended")], "its end is logged")
    assert agsh.run(workspace, BUDGETED, "touch", "b").returncode == 0
    assert is_intact(agsh) and agsh.cli("audit", "status").returncode == 0


def test_retention_by_size_keeps_a_live_runs_state_and_says_what_was_not_exported(agsh, tree, new_directory):
    # No exporter can write a file that is a directory.
    agsh.configure(f'retention.max_size = "1MiB"\nexport.stuck.file = "{new_directory()}"')
    with Session(agsh, tree({"sub/": ""}), BUDGETED) as session:
        for step in ["sub", "..", "sub"]:
            session.result("set_cwd", path=step)
            session.result("set_env", name="GONE", value="1")
            session.result("set_env", name="GONE")
        first = agsh.events()[0]
        for _ in range(2):
            pruned = agsh.status()["pruned_through_seq"]
            last = [session.result("report", text="x" * 4000)["call_id"] for _ in range(130)][-1]
            eventually(lambda pruned=pruned: agsh.status()["pruned_through_seq"] > pruned, "events are dropped")
        eventually(lambda: agsh.status()["bytes"] <= 1 << 20, "the log is small enough")
        before = session.result("get_session")
        kill_broker(agsh)
        assert session.result("get_session") == {**before, "calls_left": before["calls_left"] - 1}
        assert session.result("report", text="next")["call_id"] == last + 3
    events, step = agsh.events(), agsh.events(kind="log_pruned")[-1]
    assert [event["verb"] for event in events if event["seq"] <= step["through_seq"] and "verb" in event] == ["set_cwd"]
    assert len(agsh.events(kind="run_started")) == 1
    assert (step["reason"], [it["exporter"] for it in step["unexported"]]) == ("size", ["stuck"])
    assert "stuck had not exported those from 1" in (agsh.runtime / "daemon.log").read_text()
    assert f"dropped events up to {step['through_seq']}." in agsh.cli("audit", "verify").stdout
    too_old = agsh.cli("audit", "verify", "--head", f"{first['seq']}:{first['hash']}")
    assert too_old.returncode == 2 and "has cut the log since event 1" in too_old.stderr
    assert "retention has dropped some events" in agsh.cli("replay", before["run_id"]).stdout


def test_retention_by_age_drops_a_run_that_has_ended(agsh, tree):
    agsh.configure('retention.max_age = "1s"')
    assert agsh.run(tree(), BUDGETED, "true").returncode == 0
    eventually(lambda: [event["kind"] for event in agsh.events()] == ["log_pruned"], "all else is gone")
    [step] = agsh.events()
    assert (step["reason"], step["unexported"], step["problem"]) == ("age", [], "")
    assert is_intact(agsh)
