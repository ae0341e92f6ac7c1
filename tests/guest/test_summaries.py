"""Floods of changes in a directory that the run has made are summed up in the log, and nothing else is."""

import base64
import json

import pytest

from support.changes import ENGINEER, Workspace
from support.children import decide

FILES = 200
OLD = {f"old/{number}": "mine\n" for number in range(FILES)}


def fill(directory):
    return f"sh -c 'i=0; while [ $i -lt {FILES} ]; do echo $$ >{directory}/$i; i=$((i + 1)); done'"


@pytest.fixture
def here(agsh, tree):
    workspace = tree(OLD)
    # Only root can start the services.
    assert agsh.run(workspace, ENGINEER, "true").returncode == 0
    return Workspace(agsh, workspace, "alice")


def changes(agsh, here, directory):
    """The last run's events about what is beneath the directory: the summaries, and the paths of the others."""
    events = agsh.events(here.listing()["run_id"], "kernel_allowed")
    summaries = [
        it["summary"] for it in events if it["action"] == "summary" and it["target"] == f"{here.path}/{directory}"
    ]
    # `>` opens a file and then truncates it. That is a second event only if the hooks' next second starts in between.
    others = [it["target"] for it in events if it["action"] != "set_attributes"]
    return summaries, [path for path in others if path.startswith(f"{here.path}/{directory}/")]


def test_a_flood_is_counted_exactly_and_what_was_there_before_keeps_its_events(agsh, here):
    before = here.snapshot()
    here.run(f"mkdir new moved; {fill('new')}; {fill('old')}; mv old/* moved; {fill('moved')}")
    summaries, exact = changes(agsh, here, "new")
    assert summaries and len(exact) + sum(it["created"] for it in summaries) == FILES
    for directory in ["old", "moved"]:
        summaries, exact = changes(agsh, here, directory)
        assert (summaries, len(exact)) == ([], 2 * FILES)
    here.undo()
    assert here.snapshot() == before


@pytest.mark.one_kernel("oldest")
def test_blame_and_undo_tell_the_summed_up_files_from_the_users(agsh, here):
    script = f"mkdir new; sh -c \"read x\"; {fill('new')}; echo ready; sh -c 'read x; echo again >new/{FILES - 1}'"
    with agsh.start("run", *agsh.flags(here.path, ENGINEER), "--", "sh", "-c", script) as run:
        print(file=run.stdin, flush=True)
        assert run.stdout.readline() == "ready\n"
        here.add({"new/mine": "edited"})
    blame = here.blame()
    assert changes(agsh, here, "new")[0] and here.listing()["changed_by_others"] == ["new/mine"]
    assert all("while" in blame[f"new/{number}"][1] for number in range(FILES))
    assert "echo again" in blame[f"new/{FILES - 1}"][2]
    here.types("undo", "--yes")
    assert [path.name for path in (here.path / "new").iterdir()] == ["mine"]


@pytest.mark.one_kernel("newest")
def test_a_recorded_run_has_every_name_and_the_others_compare_as_the_same(agsh, here):
    script, runs = f"mkdir new; {fill('new')}; rm -r new", []
    for flags in [[], [], ["--record"]]:
        here.run(script, *flags)
        runs.append(agsh.events(kind="run_ended")[-1]["run_id"])
    actions = [[it["action"] for it in agsh.events(run, "kernel_allowed")] for run in runs]
    assert "summary" in actions[0] and "summary" not in actions[2] and actions[2].count("remove") == FILES + 1
    for other in runs[1:]:
        compared = here.types("diff", runs[0], other)
        assert "new/" not in compared.stdout and "only sums up some changes" in compared.stdout + compared.stderr

        statement = json.loads(base64.b64decode(json.loads(decide(agsh, "attest", runs[0], user="alice"))["payload"]))
    assert any("`changed` lacks some files" in gap for gap in statement["predicate"]["gaps"])
    assert f"{here.path}/new (" in (text := agsh.cli("audit", "tail", "--run", runs[0]).stdout) and " created, " in text
    lines = agsh.cli("audit", "tail", "--run", runs[0], "--format", "ocsf").stdout.splitlines()
    [summary, *_] = (it for it in map(json.loads, lines) if it["activity_name"] == "Summary")
    assert (summary["class_uid"], summary["file"]["path"]) == (1001, f"{here.path}/new")
