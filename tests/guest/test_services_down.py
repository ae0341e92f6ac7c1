"""Runs stay confined, and their events are kept, while the services are dead, restarting or being upgraded."""

import hashlib
import os
import shutil
import signal
import subprocess
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.agsh import Agsh, copy_binaries, eventually
from support.mcp_client import Mcp
from support.probe import Probe

pytestmark = pytest.mark.slow("oldest")

MANIFEST = 'extends = ["base"]\nexec.allow = ["/usr/bin"]\nfs.write = ["${workspace}"]\nfs.deny = ["secret*"]\n'
# tests/containers runs this file too, and there the name of the pins has the id of the container's cgroup.
TOP_CGROUP = Path("/sys/fs/cgroup").stat().st_ino
IN_CONTAINER = "" if TOP_CGROUP == 1 else f"-in-{TOP_CGROUP}"
PINS = Path(f"/sys/fs/bpf/agsh{IN_CONTAINER}/v1")
FLOOD = 12_000
# Denials of a path this long take the largest kind of record, so a few hundred fill the run's share of the ring.
LONG = "secret" + "x" * 200


def opened(name, times):
    return f"sum(libc.close(libc.open(b'{name}', 0)) == 0 for _ in range({times}))"


def by_kind(agsh, run_id):
    events = defaultdict(list)
    for event in agsh.events(run_id):
        events[event["kind"]].append(event)
    return events


@pytest.fixture(scope="module")
def outage(agsh, tree):
    """Kills the services once, for all that is to be seen of that."""
    workspace = tree({"secret": "s", "secret-too": "s", LONG: "s", "plain": "p", "sub/inner": "i"})
    with (
        Probe(agsh, workspace, MANIFEST) as quiet,
        Probe(agsh, workspace, MANIFEST) as noisy,
        Probe(agsh, workspace, MANIFEST) as ending,
        Mcp(agsh.start("mcp", *agsh.flags(workspace, MANIFEST))) as client,
    ):
        seen = SimpleNamespace(quiet=quiet, noisy=noisy, ending=ending, client=client, workspace=workspace)
        client.result("set_cwd", path="sub")
        seen.client_run = client.result("get_session")["run_id"]
        client.begin("tools/call", {"name": "exec_command", "arguments": {"argv": ["sh", "-c", "touch up; sleep 600"]}})
        eventually((workspace / "sub/up").exists, "the call has started")
        assert quiet.attempt("read('secret')") == "EACCES"
        timed = agsh.start(
            "run", *agsh.flags(workspace, MANIFEST + 'limits.wall_time = "6s"'), "--", "sh", "-c", "echo; sleep 600"
        )
        timed.stdout.readline()

        assert set(agsh.services()) == {"enforcer", "broker"}
        agsh.stop(signal.SIGKILL)
        seen.interrupted = client.receive()["result"]
        seen.flood = [noisy.value(opened(LONG, FLOOD)), noisy.value(opened("plain", 10))]
        seen.meanwhile = [quiet.attempt("read('secret-too')"), quiet.attempt("write('made')")]
        ending.begin("os._exit(7)")
        seen.statuses = [ending.process.wait(), timed.wait()]
        assert agsh.services() == {}

        seen.listed = {run["run_id"] for run in agsh.runs()}
        eventually(lambda: agsh.events(ending.run_id, "run_ended"), "the backlog is in the log")
        yield seen


def test_a_run_goes_on_and_stays_confined(outage):
    assert outage.meanwhile == ["EACCES", "ok"]


def test_a_run_ends_by_itself_and_on_time(agsh, outage):
    assert outage.statuses == [7, 124]
    assert [(event["reason"], event["exit_code"]) for event in agsh.events(outage.ending.run_id, "run_ended")] == [
        ("exited", 7)
    ]
    eventually(lambda: not Path(f"/sys/fs/cgroup/agsh/{outage.ending.run_id}").exists(), "its cgroup is gone")


def test_runs_are_listed_again(outage):
    assert outage.listed >= {outage.quiet.run_id, outage.noisy.run_id, outage.client_run}


def test_verbs_work_again_in_the_same_session(outage):
    assert outage.client.result("read_file", path="inner")["content"] == "i"
    assert outage.client.result("exec_command", argv=["cat", "../secret"])["denials"][0]["operation"] == "read"


def test_a_call_that_was_cut_short_says_so_and_is_closed_in_the_log(agsh, outage):
    assert outage.interrupted["isError"] and "may have taken effect" in outage.interrupted["content"][0]["text"]
    events = by_kind(agsh, outage.client_run)
    started, ended = events["call_started"], events["call_ended"]
    assert (
        [call["call_id"] for call in started] == [call["call_id"] for call in ended] == list(range(1, len(started) + 1))
    )
    assert ended[2]["error"] == "agsh's services stopped during the call"


def test_each_event_reaches_the_log_once_despite_a_noisy_neighbour(agsh, outage):
    events = by_kind(agsh, outage.quiet.run_id)
    targets = [Path(event["denial"]["target"]).name for event in events["kernel_denied"] if not event["quiet"]]
    assert targets == ["secret", "secret-too"]
    assert (len(events["run_started"]), events["events_lost"]) == (1, [])
    assert events["kernel_allowed"][-1]["target"] == f"{outage.workspace}/made"
    assert agsh.cli("audit", "verify").returncode == 0


def test_a_full_ring_changes_no_decision_and_its_losses_are_counted(agsh, outage):
    assert outage.flood == [0, 10]

    def once_told():
        events = by_kind(agsh, outage.noisy.run_id)
        return events if events["events_lost"] else None

    events = eventually(once_told, "the loss is in the log")
    lost, logged = sum(event["denied"] for event in events["events_lost"]), len(events["kernel_denied"])
    assert lost > 0 and logged > 0 and lost + logged == FLOOD


def test_bulk_changes_crowd_out_no_exec_connection_or_denial(agsh, outage):
    # Long names take the largest kind of record, so a few hundred fill the run's share of the ring.
    changes = f"for _ in range(400): os.mkdir('{'d' * 200}'); os.rmdir('{'d' * 200}')"
    with Probe(agsh, outage.workspace, MANIFEST + 'net.connect = ["127.0.0.1:9"]') as run:
        broker = eventually(lambda: agsh.services().get("broker"), "there is a broker")
        os.kill(broker, signal.SIGSTOP)
        try:
            steps = [changes, "spawn('/usr/bin/true')", "socket.socket().connect(('127.0.0.1', 9))", "read('secret')"]
            assert [run.attempt(step) for step in steps] == ["ok", "ok", "ECONNREFUSED", "EACCES"]
        finally:
            os.kill(broker, signal.SIGCONT)
    events = by_kind(agsh, run.run_id)
    assert {("exec", "/usr/bin/true"), ("connect", "127.0.0.1:9")} <= {
        (event["action"], event["target"]) for event in events["kernel_allowed"]
    }
    assert events["kernel_denied"][-1]["denial"]["target"] == f"{outage.workspace}/secret"
    assert [(event["denied"], event["allowed"] > 0) for event in events["events_lost"]] == [(0, True)]


def test_a_killed_broker_is_replaced_and_no_event_is_lost_or_repeated(agsh, outage):
    with Probe(agsh, outage.workspace, MANIFEST) as run:
        for _ in range(3):
            broker = eventually(lambda: agsh.services().get("broker"), "there is a broker")
            assert run.value(opened("secret", 200)) == 0
            os.kill(broker, signal.SIGKILL)
            eventually(lambda killed=broker: agsh.services().get("broker", killed) != killed, "it is replaced")
    assert len(agsh.denials(run.run_id)) == 600
    assert outage.client.result("get_session")["cwd"] == f"{outage.workspace}/sub"


def test_an_upgrade_swaps_the_programs_with_no_gap(agsh, outage, tree):
    # Another licence string that the kernel accepts makes this another build of the programs.
    upgraded = Agsh(tree(), binary=copy_binaries(tree()))
    enforcer = Path(upgraded.binary).with_name("agshd")
    program = enforcer.read_bytes()
    assert b"Dual MIT/GPL\0" in program
    enforcer.write_bytes(program.replace(b"Dual MIT/GPL\0", b"Dual BSD/GPL\0"))
    (old,) = PINS.glob("links-*")
    hooks = sorted(os.listdir(old))

    # Asks again and again until the file `stop` appears, slowly enough not to flood the log.
    watch = "leaks = tries = 0\nwhile not os.path.exists('stop'):\n"
    watch += f" leaks += {opened('secret', 1)} + 1 - {opened('plain', 1)}; tries += 1; time.sleep(0.01)"
    with Probe(agsh, outage.workspace, MANIFEST) as run:
        run.begin(watch, "[leaks, tries > 0]")
        agsh.stop()
        daemon = upgraded.start("daemon", stderr=subprocess.PIPE)
        assert "ready at" in daemon.stderr.readline()
        (outage.workspace / "stop").touch()
        assert run.answer() == {"value": [0, True]}
    (new,) = PINS.glob("links-*")
    assert new != old and sorted(os.listdir(new)) == hooks
    assert outage.client.result("read_file", path="inner")["content"] == "i"


@pytest.mark.one_kernel("oldest")
def test_a_pinned_map_of_another_layout_is_not_reused(tree):
    other = Agsh(tree(), home=(home := tree()))
    name = f"agsh-{hashlib.sha256(bytes(home)).hexdigest()[:12]}"
    pins = Path(f"/sys/fs/bpf/{name}{IN_CONTAINER}/v1")
    pins.mkdir(parents=True)
    shape = ["type", "hash", "key", "8", "value", "8", "entries", "1", "name", "RUNS"]
    subprocess.run(["bpftool", "map", "create", pins / "RUNS", *shape], check=True)
    done = other.run(tree(), MANIFEST, "true", env={"SUDO_UID": "2001"})
    other.stop()
    shutil.rmtree(pins.parent)
    assert (done.returncode, "has another layout" in done.stderr) == (125, True), done.stderr
    Path("/sys/fs/cgroup", name).rmdir()
