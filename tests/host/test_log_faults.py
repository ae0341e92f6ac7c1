"""The log when the broker is killed, when it cannot be written, and under retention."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from support.agsh import PATIENCE, eventually, is_alive
from support.fixtures import agsh_per_test  # noqa: F401
from support.log import busy, is_intact, left_open, no_room
from support.session import Session, kill_broker

BUDGETED = 'extends = ["engineer"]\nbudget.calls = 1000'


def test_no_call_that_was_answered_is_lost_to_sigkill(agsh, tree):
    with Session(agsh, tree()) as session:
        with busy(session) as answered:
            for _ in range(5):
                eventually(lambda more=len(answered) + 20: len(answered) > more, "calls are being answered")  # noqa: B008
                kill_broker(agsh)
        session.result("get_session")
    started, ended = (agsh.events(kind=kind) for kind in ("call_started", "call_ended"))
    assert len(set(answered)) == len(answered)
    assert set(answered) <= {event["call_id"] for event in ended if event["outcome"] == "ok"}
    assert sorted(event["call_id"] for event in ended) == sorted(event["call_id"] for event in started)
    assert is_intact(agsh)


def test_a_log_that_cannot_be_written_refuses_calls_and_runs_and_then_recovers(agsh, tree):
    workspace = tree()
    with Session(agsh, workspace, BUDGETED) as session:
        left = session.result("get_session")["calls_left"]
        doomed = agsh.start(
            "run", *agsh.flags(workspace, BUDGETED), "--", "sh", "-c", "echo $AGSH_RUN_ID $$; sleep 600"
        )
        doomed_id, doomed_pid = doomed.stdout.readline().split()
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
            assert agsh.cli("kill", doomed_id).returncode == 0 and not is_alive(doomed_pid)
            assert doomed_id not in [run["run_id"] for run in agsh.runs()]
        assert not (workspace / "a").exists() and not (workspace / "b").exists()
        assert session.result("get_session")["calls_left"] == left - 2
        eventually(lambda: "exec_command" in [it["verb"] for it in agsh.events(kind="call_ended")], "its end is logged")
        eventually(lambda: agsh.events(doomed_id, "run_ended") and agsh.events(doomed_id, "run_killed"), "and the kill")
        assert doomed.wait() == 137
    assert agsh.run(workspace, BUDGETED, "touch", "b").returncode == 0
    assert is_intact(agsh) and agsh.cli("audit", "status").returncode == 0


def test_a_read_that_cannot_be_logged_gives_no_content(agsh, tree):
    with Session(agsh, tree({"notes": "hush"}), BUDGETED) as session:
        with no_room(agsh):
            # The first call finds the fault, and the second is refused because of it.
            for _ in range(2):
                error = session.error("read_file", path="notes")
                assert "cannot write the log" in error and "hush" not in error
        eventually(lambda: "hush" in json.dumps(session.call("read_file", path="notes")), "reads work again")
    eventually(lambda: not left_open(agsh.events()), "each call has both of its events")


def test_retention_by_size_keeps_a_live_runs_state_and_says_what_was_not_exported(agsh, tree, new_directory):
    # No exporter can write a file that is a directory.
    agsh.configure(f'retention.max_size = "1MiB"\nexport.stuck.file = "{new_directory()}"')
    with Session(agsh, tree({"sub/": ""}), BUDGETED) as session:
        for step in ["sub", "..", "sub"]:
            session.result("set_cwd", path=step)
            session.result("set_env", name="GONE", value="1")
            session.result("set_env", name="GONE")
        first = agsh.events()[0]
        for cuts in range(1, 10):
            pruned = agsh.status()["pruned_through_seq"]
            last = [session.result("report", text="x" * 4000)["call_id"] for _ in range(130)][-1]
            eventually(lambda pruned=pruned: agsh.status()["pruned_through_seq"] > pruned, "events are dropped")
            eventually(lambda: agsh.status()["bytes"] <= 1 << 20, "the log is small enough")
            # A call that was under way at a cut is part of the run's state, until the next cut.
            through = agsh.status()["pruned_through_seq"]
            if cuts > 1 and not any(it["seq"] <= through and it.get("verb") == "report" for it in agsh.events()):
                break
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


@pytest.mark.parametrize("of_one_run", [False, True])
def test_a_follower_that_retention_overtakes_is_told_what_it_missed(agsh, tree, of_one_run):
    agsh.configure('retention.max_size = "1MiB"')
    with Session(agsh, tree(), BUDGETED) as session:
        only = ["--run", session.result("get_session")["run_id"]] if of_one_run else []
        follower = agsh.start("audit", "tail", "--follow", "--json", *only, stderr=subprocess.PIPE)
        seen = [json.loads(follower.stdout.readline())]
        follower.send_signal(signal.SIGSTOP)
        kill_broker(agsh)
        for _ in range(300):
            session.result("report", text="x" * 4000)
        eventually(lambda: agsh.status()["pruned_through_seq"] >= 100, "retention has passed the follower")
        session.result("report", text="the last")
        follower.send_signal(signal.SIGCONT)
        while seen[-1].get("target") != "the last":
            seen.append(json.loads(follower.stdout.readline()))
    follower.terminate()
    gaps = [event for event in seen if event["kind"] == "events_missed"]
    missed = {seq for gap in gaps for seq in range(gap["from_seq"], gap["through_seq"] + 1)}
    kept = {event["seq"] for event in agsh.events() if of_one_run and not event["run_id"]}
    assert gaps and {event["seq"] for event in seen} | missed | kept >= set(range(seen[0]["seq"], seen[-1]["seq"]))
    assert f"retention dropped events {gaps[0]['from_seq']} to " in follower.communicate()[1]
    export = agsh.scratch / "followed.jsonl"
    export.write_text("".join(json.dumps(event) + "\n" for event in seen + agsh.events()))
    assert agsh.cli("audit", "verify", "--against", export).returncode == 0
    assert not agsh.events(kind="events_missed")
    assert agsh.events(kind="events_missed", start=50)[0]["from_seq"] == 50


def test_the_documented_backup_of_a_busy_log_is_a_whole_log(agsh, install, tree):
    docs = (Path(os.environ["AGSH_REPO"]) / "docs/audit.md").read_text()
    [command] = re.findall("^.*VACUUM INTO.*$", docs, re.MULTILINE)
    copy = install()
    copy.state.mkdir()
    for documented, here in [("sudo ", ""), ("/var/lib/agsh", agsh.state), ("/var/backups", copy.state)]:
        command = command.replace(documented, str(here))
    with Session(agsh, tree()) as session, busy(session) as answered:
        eventually(lambda: len(answered) > 100, "the log is busy")
        subprocess.run(["sh", "-c", command], check=True, timeout=PATIENCE)
    [made] = copy.state.iterdir()
    assert made.stat().st_mode & 0o777 == 0o600
    os.chown(made.rename(copy.state / "log.sqlite"), agsh.state.stat().st_uid, agsh.state.stat().st_gid)
    assert copy.events()[:200] == agsh.events()[:200] and is_intact(copy)
    copy.stop()
