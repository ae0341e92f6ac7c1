"""One user's flood of denials, and another user's commands."""

import contextlib
import os
import signal

from support.agsh import Agsh, eventually, populate
from support.guest import new_directory
from support.probe import Probe
from support.session import Session, kill_broker

MANIFEST = 'extends = ["base"]\nexec.allow = ["/usr/bin"]\nfs.write = ["${workspace}"]\nfs.deny = ["secret*"]\n'
FLOOD = "n = 0\nwhile not os.path.exists('stop'): n += 1; libc.open(b'secret', 0); n % 500 or time.sleep(0.2)"


def test_another_users_floods_empty_no_commands_denials(agsh, tree, figure):
    bobs, theirs = Agsh(new_directory(), run_flags=["--user", "bob"]), populate(new_directory(), {"secret": ""}, "bob")
    commands, workspace = 24, tree({f"secret-{number}": "" for number in range(24)})
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(Session(agsh, workspace, MANIFEST))
        run_id = session.result("get_session")["run_id"]
        floods = [stack.enter_context(Probe(bobs, theirs, MANIFEST)) for _ in range(4)]
        stack.callback((theirs / "stop").touch)
        # The ring is as full as it gets before the first command.
        broker = agsh.services()["broker"]
        os.kill(broker, signal.SIGSTOP)
        for flood in floods:
            flood.value("[libc.open(b'secret', 0) for _ in range(2000)] and None")
            flood.begin(FLOOD, "n")
        os.kill(broker, signal.SIGCONT)

        for number in range(commands):
            done = session.result("exec_command", argv=["cat", f"secret-{number}"])
            assert [denial["target"] for denial in done["denials"]] == [f"{workspace}/secret-{number}"], done
            if number == commands // 2:
                kill_broker(agsh)
        assert f"{workspace}/secret-0" in agsh.run(workspace, MANIFEST, "cat", "secret-0").stderr.split("agsh:", 1)[1]
        (theirs / "stop").touch()
        tried = [flood.answer()["value"] + 2000 for flood in floods]

    assert [denial["target"] for denial in agsh.denials(run_id)] == [f"{workspace}/secret-{n}" for n in range(commands)]
    for flood, count in zip(floods, tried, strict=True):
        eventually(lambda flood=flood: flood.run_id not in [run["run_id"] for run in agsh.runs()], "it has ended")
        events = agsh.events(flood.run_id)
        logged = sum(event["kind"] == "kernel_denied" and "secret" in event["denial"]["target"] for event in events)
        assert logged + sum(event["denied"] for event in events if event["kind"] == "events_lost") == count
    figure("commands that each had their denial, and the denials of another user meanwhile", (commands, sum(tried)))
