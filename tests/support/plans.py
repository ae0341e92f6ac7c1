"""Writes plans, and reads their results."""

import json

ENGINEER = 'role = "engineer"\n'


def task(name, script=None, role="engineer", **more):
    keys = {"name": name, "role": role, **({"command": ["sh", "-c", script, "${item}"]} if script else {}), **more}
    if script and "for_each" not in more:
        keys["command"].pop()
    lines = (f"{key} = {json.dumps(value, separators=(',', '='))}\n" for key, value in keys.items())
    return "[[task]]\n" + "".join(lines)


def words(agsh, workspace, plan):
    (workspace / "plan.toml").write_text(f"version = 1\n{plan}")
    return ["plan", workspace / "plan.toml", "--workspace", workspace, *agsh.run_flags]


def conduct(agsh, workspace, plan):
    done = agsh.cli(*words(agsh, workspace, plan), "--json")
    assert done.stdout, done.stderr
    done.runs = {(run["task"], run["item"]): run for run in json.loads(done.stdout)}
    return done


def noted(workspace):
    """The numbers that tasks have added to the file `ran`."""
    path = workspace / "ran"
    return sorted(map(int, path.read_text().split())) if path.exists() else []
