"""A run with descendants of each kind, to see how they are logged when it ends."""

from support.agsh import PATIENCE, eventually
from support.plans import ENGINEER, task, words

MANIFEST = 'extends = ["engineer"]\n'
NESTED = "agsh run --role engineer -- "
KINDS = ["grandchild", "reader", "engine", "plan"]


def start(agsh, workspace, kind):
    """Returns the caller, and the ids of the runs once all are under way. The first is the parent's."""
    wait = "touch up$$; exec sleep 999"
    if kind == "plan":
        command, count = words(agsh, workspace, ENGINEER + task("a", wait) + task("b", wait)), 3
    else:
        more, script, count = {
            "grandchild": ("", f"{NESTED * 2} sh -c '{wait}' & wait", 3),
            # It would exit by itself when its parent's end closes the pipe.
            "reader": ("", f"sleep 999 | {NESTED} sh -c 'touch up; exec cat'", 2),
            "engine": (f'engine = {{ exec.allow = ["/usr/bin"], fs.write = ["{workspace}"] }}', wait, 2),
        }[kind]
        command = ["run", *agsh.flags(workspace, MANIFEST + more), "--", "sh", "-c", script]
    caller = agsh.start(*command)
    eventually(lambda: any(workspace.glob("up*")) and len(agsh.runs()) == count, "all have started")
    return caller, [run["run_id"] for run in agsh.runs()]


def endings(agsh, caller, runs):
    caller.communicate(timeout=PATIENCE)
    eventually(lambda: agsh.runs() == [], "no run is left")
    return [(ended["reason"], ended["exit_code"]) for run in runs for ended in agsh.events(run, "run_ended")]
