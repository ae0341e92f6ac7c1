"""Every way of starting a run, and the wait at a run's end, while a service is stopped by SIGSTOP."""

import os
import signal
import subprocess

import pytest

from support.agsh import PATIENCE, eventually
from support.plans import ENGINEER, task, words
from support.session import MANIFEST

HELD = "touch up$0; until test -e go; do sleep 0.05; done"


@pytest.mark.parametrize("service", ["broker", "enforcer"])
def test_each_launch_gives_up_and_nothing_starts_later(installation, tree, figure, service):
    agsh, workspace = installation, tree()
    flags = agsh.flags(workspace, MANIFEST)

    def start(*command):
        return agsh.start(*command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)

    ending = start("run", *flags, "--", "sh", "-c", f"{HELD}; exit 7", "1")
    parent = start("run", *flags, "--", "sh", "-c", f"{HELD}; agsh run --role engineer -- touch ran", "2")
    patient = start(*words(agsh, workspace, ENGINEER + task("a", HELD, for_each=[3]) + task("b", "true", after="a")))
    eventually(lambda: len(list(workspace.glob("up*"))) == 3, "the runs are under way")
    before, pid = len(agsh.events(kind="run_started")), agsh.services()[service]
    os.kill(pid, signal.SIGSTOP)
    try:
        (workspace / "go").touch()
        launches = [
            parent,
            start("run", *flags, "--", "touch", "ran"),
            start("mcp", *flags),
            start(*words(agsh, workspace, ENGINEER + task("a", "touch ran"))),
        ]
        for launch in launches:
            said = launch.communicate(timeout=PATIENCE)[1]
            assert launch.returncode == 125 and f"{service} has not answered for 10 s" in said
        assert "have not answered for 10 s" in ending.communicate(timeout=PATIENCE)[1] and ending.returncode == 7
    finally:
        os.kill(pid, signal.SIGCONT)
    assert patient.communicate(timeout=PATIENCE)[1].endswith("2 succeeded\n") and patient.returncode == 0
    eventually(lambda: agsh.runs() == [], "no run is left")
    figure(f"launches that gave up on a stopped {service}", len(launches))
    assert not (workspace / "ran").exists()
    later = [event["run_id"] for event in agsh.events(kind="run_started")[before:]]
    reasons = [agsh.events(run, "run_ended")[0]["reason"] for run in later]
    # The enforcer drops a request whose caller has gone. A start that the broker was already sent is logged.
    assert reasons.count("exited") == 1 and (service == "broker" or len(reasons) == 1)
    assert agsh.run(workspace, MANIFEST, "touch", "ran").returncode == 0 and (workspace / "ran").exists()


def test_a_launch_outwaits_work_that_takes_longer_than_the_silence(installation, tree):
    agsh, workspace = installation, tree()
    assert agsh.run(workspace, MANIFEST, "true").returncode == 0
    zygote = agsh.zygote()
    os.kill(zygote, signal.SIGSTOP)
    with agsh.start("run", *agsh.flags(workspace, MANIFEST), "--", "touch", "ran") as run:
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(13)
        os.kill(zygote, signal.SIGCONT)
        assert run.wait(PATIENCE) == 0 and (workspace / "ran").exists()
