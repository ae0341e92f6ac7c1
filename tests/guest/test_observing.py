"""A run that observes is let through where its manifest would deny it, and held by all else."""

import json
import socket

import pytest

from support.guest import doctor
from support.host_policy import host_policy
from support.probe import COMMAND, Probe

pytestmark = pytest.mark.one_kernel("oldest")

MANIFEST = """extends = ["engineer"]
fs.deny = ["private", "**/.env*"]
exec.deny = ["/usr/bin/id"]
"""


class Observing(Probe):
    def __init__(self, agsh, workspace, *flags):
        self.process = agsh.start("run", *agsh.flags(workspace, MANIFEST), "--observe", *flags, "--", *COMMAND)
        self.run_id = self.value("os.environ['AGSH_RUN_ID']")


def test_what_the_manifest_would_deny_is_let_through_logged_and_learned(agsh, tree):
    workspace, data, floor, report = (
        tree({"private": "", "a": "", ".env.production": "hunter2"}),
        tree({"a": ""}),
        tree({"a": ""}),
        tree() / "report",
    )
    server, forbidden = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    port, closed = server.getsockname()[1], forbidden.getsockname()[1]
    with server, forbidden, host_policy(agsh, f'[floor]\nfs.deny = ["{floor}"]\nnet.deny = ["127.0.0.1:{closed}"]'):
        beyond = [f"read('{data}/a')", f"write('{data}/b')", "read('private')", "spawn('/usr/bin/id')"]
        beyond.append(f"socket.create_connection(('127.0.0.1', {port})).close()")
        run = Observing(agsh, workspace, "--fail-on-denial", "--report", report)
        assert [run.attempt(step) for step in [*beyond, "read('a')", "write('b')"]] == ["ok"] * 7
        held = [f"read('{floor}/a')", "write('.envrc')", f"socket.socket().connect(('127.0.0.1', {closed}))"]
        assert [run.attempt(step) for step in held] == ["EACCES"] * 3
        assert "hunter2" not in run.value("read('.env.production')")
        assert [it["enforcement"] for it in agsh.runs() if it["run_id"] == run.run_id] == ["bpf-observe"]
        assert run.close() == 123

        denials = json.loads(report.read_text())["denials"]
        assert {(it["operation"], it["target"], it["source"]) for it in denials if it["observed"]} == {
            ("read", f"{data}/a", "no_grant"),
            ("write", f"{data}/b", "no_grant"),
            ("read", f"{workspace}/private", "manifest"),
            ("exec", "/usr/bin/id", "manifest"),
            ("connect", f"127.0.0.1:{port}", "no_grant"),
        }
        assert [it["source"] for it in denials if not it["observed"]] == ["floor", "guard", "floor"]
        events = agsh.json_lines("audit", "tail", "--format", "ocsf", "--run", run.run_id, "--target", data / "a")
        assert [(it["action"], it["disposition"], it["severity"]) for it in events] == [("Observed", "Logged", "Low")]

        with Observing(agsh, workspace, "--record") as recorded:
            assert [recorded.attempt(step) for step in beyond] == ["ok"] * 5
        lesson = agsh.cli("learn", recorded.run_id)
        assert lesson.returncode == 1 and "the manifest would deny it: exec /usr/bin/id" in lesson.stderr
        learned = lesson.stdout.replace("version = 1\n", "")
        with Probe(agsh, workspace, MANIFEST) as strict, Probe(agsh, workspace, learned) as taught:
            assert [strict.attempt(step) for step in beyond] == ["EACCES"] * 5
            assert [taught.attempt(step) for step in (*beyond[:2], beyond[4])] == ["ok"] * 3


def test_a_host_observes_or_enforces_every_run_and_its_ceiling_holds(agsh, tree):
    within, beyond, workspace = tree({"a": ""}), tree({"a": ""}), tree()
    script = f"echo >{within}/a; echo $?; echo >{beyond}/a; echo $?"
    ceiling = f'ceiling.fs.write = ["{within}", "{workspace}"]\n'
    manifest = 'extends = ["base"]\nexec.allow = ["/usr/bin"]'
    with host_policy(agsh, ceiling + 'rollout.mode = "observe"'):
        done = agsh.cli("run", *agsh.flags(workspace, manifest), "--scope", "step:1", "--", "sh", "-c", script)
        assert done.stdout.split() == ["0", "2"]
        assert "not enforced" in done.stderr and f"would deny write of {within}/a" in done.stderr
        assert "NOT enforced" in doctor(agsh)["policy"]["detail"]
    with host_policy(agsh, ceiling + 'rollout.mode = "enforce"') as file:
        assert agsh.run(workspace, manifest, "sh", "-c", script).stdout.split() == ["2", "2"]
        done = agsh.cli("run", *agsh.flags(workspace, manifest), "--observe", "--", "true")
        assert done.returncode == 125 and "enforces every run" in done.stderr
        impact = agsh.cli("impact", "--host", file, "--label", "step:1")
        assert impact.returncode == 1 and f"write {within}/a" in impact.stdout

        file.write_text("[flor]")
        assert "host.toml:1:" in doctor(agsh)["policy"]["detail"]
