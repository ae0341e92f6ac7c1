"""Causes each incident that the Sigma rules are for, and leaves the log for tests/pipeline/test_detections.py."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from support.agsh import as_user, eventually, populate
from support.guest import new_directory
from support.host_policy import host_policy, until_logged
from support.log import sql

LOG = Path("/out/incidents.sqlite")


def test_each_incident_is_logged(agsh, tree):
    robot = shutil.copy("/usr/bin/true", new_directory() / "robot")
    key = populate(Path("~alice/.ssh").expanduser(), {"id_ed25519": ""}, "alice") / "id_ed25519"
    with socket.create_server(("127.0.0.1", 0)) as server, host_policy(agsh, 'require.log_outside = ["robot"]'):
        port = server.getsockname()[1]
        flags = agsh.flags(tree(), f'extends = ["engineer"]\nnet.connect = ["127.0.0.1:{port}"]')
        connect, unlisted = f"exec 3<>/dev/tcp/127.0.0.1/{port}", tree({"a": ""}) / "a"
        scripts = {
            "honest": f"cat {unlisted}; sleep 0.1; {connect}",
            "curious": f"{connect}; sleep 0.1; cat {key}; :",
            "thief": f"cat {key}; sleep 0.1; {connect}",
        }
        for name, script in scripts.items():
            assert agsh.cli("run", *flags, "--scope", f"is:{name}", "--", "bash", "-c", script).returncode == 0
        subprocess.run([robot], check=True, **as_user("alice"))
        eventually(lambda: agsh.events(kind="exec_outside"), "the program is logged")

        flood = f"echo $AGSH_RUN_ID; read _; for _ in {{1..6000}}; do : <{unlisted}; done 2>&-; echo"
        with agsh.start("run", *flags, "--scope", "is:noisy", "--", "bash", "-c", flood) as run:
            run_id, broker = run.stdout.readline().strip(), agsh.services()["broker"]
            os.kill(broker, signal.SIGSTOP)
            print(file=run.stdin, flush=True)
            run.stdout.readline()
            os.kill(broker, signal.SIGCONT)
        assert until_logged(agsh, run_id, "events_lost")
        copy = new_directory() / "log"
        sql(agsh, "VACUUM INTO ?", str(copy))
    shutil.copyfile(copy, LOG)
