"""A plan through kills and restarts of the services at seeded moments."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time

import pytest

from support.agsh import PATIENCE, eventually
from support.plans import noted, task, words

TASKS = 200
NOTE = "echo $0 >> ran"


def disturb(agsh, fault):
    if fault == "kill the broker":
        with contextlib.suppress(KeyError, ProcessLookupError):
            os.kill(agsh.services()["broker"], signal.SIGKILL)
        return
    if fault == "kill the enforcer":
        os.kill(agsh.services()["enforcer"], signal.SIGKILL)
    agsh.stop(signal.SIGTERM if fault == "stop both" else signal.SIGKILL)
    eventually(lambda: agsh.cli("ps").returncode == 0, "the services are back")


@pytest.mark.parametrize("engines", [False, True])
def test_each_task_runs_once_through_restarts(installation, tree, seed, figure, engines):
    agsh, workspace, chance = installation, tree(), random.Random(seed + engines)
    engine = f'engine = {{ exec.allow = ["/usr/bin"], fs.write = ["{workspace}"] }}' if engines else ""
    (workspace / "m.toml").write_text(f'version = 1\nextends = ["engineer"]\n{engine}')
    # The budget has no room for a start that was broken off and still counted.
    plan = f'manifest = "m.toml"\nparallel = 8\nbudget.children = {TASKS}\n'
    plan += task("note", NOTE, role=[], manifest="m.toml", for_each=list(range(TASKS)))
    kinds = ["kill the broker", "kill the enforcer", "kill both", "stop both"] * 3
    chance.shuffle(kinds)
    faults = 0
    with (
        (agsh.scratch / "results").open("w+") as results,
        agsh.start(*words(agsh, workspace, plan), "--json", stdout=results, stderr=subprocess.DEVNULL) as running,
    ):
        for moment, fault in zip(sorted(chance.sample(range(1, TASKS - 20), len(kinds))), kinds, strict=True):
            eventually(lambda at=moment: len(noted(workspace)) >= at or running.poll() is not None, "it gets on")
            time.sleep(chance.random() / 20)
            if running.poll() is None:
                disturb(agsh, fault)
                faults += 1
        running.wait(PATIENCE)
        results.seek(0)
        failed = [run for run in json.load(results) if run["state"] != "succeeded"]
    ran, name = noted(workspace), "plan with engines" if engines else "plan"
    figure(f"{name}: faults", faults)
    figure(f"{name}: tasks that failed, of {TASKS}", len(failed))
    figure(f"{name}: tasks that ran twice", len(ran) - len(set(ran)))
    assert failed == [] and ran == list(range(TASKS)) and running.returncode == 0 and faults > 0
    eventually(lambda: agsh.runs() == [], "no run is left")
    ended = agsh.events(kind="run_ended")
    figure(f"{name}: starts that were tried again", sum(event["reason"] == "failed" for event in ended))
    assert sum(event["exit_code"] == 0 for event in ended) == TASKS + 1
    assert len(ended) == len(agsh.events(kind="run_started")) and agsh.cli("audit", "verify").returncode == 0
