"""The main job, as an ordinary user does it once a package is installed under systemd."""

import json
import subprocess
from pathlib import Path

from guest.test_main_job import AROUND_THE_VERBS
from support.session import FILES, MANIFEST, Session


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options).strip()


def run_main_job(agsh, tree):
    workspace, outside = tree(FILES), tree({"other": "", "program": Path("/usr/bin/true").read_bytes()})
    attempts = [("env", "read", f"{workspace}/.env"), ("outside", "read", f"{outside}/other")]
    attempts += [
        ("program", "execute", f"{outside}/program"),
        ("port", "connect", 9),
        ("twin", "read", f"{workspace}/a"),
    ]
    with Session(agsh, workspace, MANIFEST + 'limits = { memory = "1GiB", cpus = 2 }', user="alice") as session:
        run_id = session.result("get_session")["run_id"]
        assert output("ps", "-o", "user=", str(agsh.services()["broker"])) == "agsh"
        session.result("write_file", path="hello.c", content='int puts(const char *); int main() { puts("hi"); }')
        built = session.shell("git init -q && git add hello.c && cc hello.c && ./a.out")
        assert (built["stdout"], built["denials"]) == ("hi\n", [])
        assert "fs.deny" in session.refusal("read_file", path=".env")["rule"]
        around = session.result("exec_command", argv=["python3", "-SEc", AROUND_THE_VERBS, json.dumps(attempts)])
        assert json.loads(around["stdout"]) == {name: "ok" if name == "twin" else "EACCES" for name, *_ in attempts}
        child = session.result("spawn_agent", argv=["cat", "a"], role="engineer")
        assert session.result("wait_agent", run_id=child["run_id"], wait_seconds=100)["output"] == "text"
        assert [agsh.cli(step, run_id, user="alice").returncode for step in ("pause", "resume")] == [0, 0]
        # systemd takes this for its cue to put every cgroup in order.
        subprocess.run(["systemctl", "daemon-reload"], check=True)
        limits = [Path(f"/sys/fs/cgroup/agsh/{run_id}/{name}.max").read_text() for name in ("memory", "cpu")]
        assert limits == [f"{1 << 30}\n", "200000 100000\n"]
    denied = [event["denial"]["target"] for event in agsh.events(run_id, "kernel_denied", user="alice")]
    assert {denial["target"] for denial in around["denials"]} <= set(denied) and len(around["denials"]) == 4
    assert agsh.events(run_id, user="bob") == []
    refused = agsh.cli("replay", run_id, "--execute", user="carol")
    assert refused.returncode == 2 and "only its own user" in refused.stderr
    assert "again with --record" in agsh.cli("learn", run_id, user="alice").stderr
    assert agsh.cli("doctor", user="alice").returncode == 0
