"""The .deb, from its installation to its removal. Each test goes on from the one before, and no run needs root."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from guest.test_ordinary_work import rustup
from support import ocsf
from support.agsh import PATIENCE, as_user, eventually, is_alive
from support.installed import output, run_main_job
from support.session import FILES, MANIFEST, Session

__all__ = ["rustup"]

EXPORT = Path("/var/log/agsh/events.jsonl")
SETTINGS = f'idle_timeout = "3s"\nexport.archive.file = "{EXPORT}"\n'


def unit(name, key="ActiveState"):
    return output("systemctl", "show", "--value", "--property", key, name)


def dpkg(*args):
    subprocess.run(["dpkg", "--no-triggers", *args], check=True)


def wait_until_idle(agsh):
    eventually(lambda: unit("agsh.service") == "inactive", "the services have exited")
    assert (unit("agsh.service", "Result"), agsh.services()) == ("success", {})


@pytest.fixture(autouse=True)
def journal():
    yield
    subprocess.run(["journalctl", "--no-pager", "--lines=30", "--unit=agsh"])


def test_the_package_installs_and_its_services_start(agsh):
    depends = output("dpkg-deb", "--field", os.environ["AGSH_DEB"], "Depends").split(", ")
    assert [entry.split()[0] for entry in depends[:3]] == ["libc6", "libgcc-s1", "libseccomp2"]
    assert depends[3:] == [f"systemd-standalone-{name} | systemd" for name in ("sysusers", "tmpfiles")]
    assert (unit("agsh.socket"), unit("agsh.service")) == ("active", "active")
    assert output("systemctl", "is-enabled", "agsh.socket", "agsh.service").split() == ["enabled"] * 2
    assert output("stat", "-c", "%U %a", agsh.state, agsh.config / "daemon.toml").split() == [
        "agsh",
        "700",
        "root",
        "600",
    ]
    assert "Compare two runs" in output("man", "agsh-diff")
    assert output("systemd-analyze", "verify", "--man=no", "agsh.service", stderr=subprocess.STDOUT) == ""
    with (agsh.config / "daemon.toml").open("a") as settings:
        settings.write(SETTINGS)
    subprocess.run(["systemctl", "restart", "agsh"], check=True)
    wait_until_idle(agsh)


def test_an_ordinary_user_runs_the_main_job_through_socket_activation(agsh, tree):
    run_main_job(agsh, tree)


def test_the_services_exit_when_idle_with_all_exported_and_leave_the_kernel(agsh):
    wait_until_idle(agsh)
    assert not Path("/sys/fs/bpf/agsh").exists() and unit("agsh.socket") == "active"
    exported = [json.loads(line) for line in output("cat", EXPORT, **as_user("carol")).splitlines()]
    for event in exported:
        ocsf.validate(event)
    assert {1001, 1007, 4001, 6002, 6003} <= {event["class_uid"] for event in exported}
    assert subprocess.run(["cat", EXPORT], capture_output=True, **as_user("alice")).returncode == 1
    assert agsh.cli("audit", "verify", "--against", EXPORT, user="carol").returncode == 0
    assert agsh.events()[len(exported)]["kind"] == "service_started"


def test_reinstalling_keeps_the_log_the_settings_and_live_sandboxes(agsh, tree):
    workspace = tree(FILES)
    script = "while read -r _; do cat a .env 2>&1 | tr '\\n' ' '; echo; done"
    shell = agsh.start("run", *agsh.flags(workspace, MANIFEST), "--", "sh", "-c", script, user="alice")

    def is_sandboxed():
        print(file=shell.stdin, flush=True)
        return shell.stdout.readline() == "textcat: .env: Permission denied \n"

    with shell, Session(agsh, workspace, MANIFEST, "--enforcement", "landlock", user="alice") as session:
        assert is_sandboxed()
        trigger = ["--cron", "0 0 1 1 *", *agsh.flags(workspace, MANIFEST), "--", "true"]
        assert agsh.cli("trigger", "add", "yearly", *trigger, user="alice").returncode == 0
        before, enforcer = agsh.events(), agsh.services()["enforcer"]
        dpkg("--install", os.environ["AGSH_DEB"])
        assert is_sandboxed() and not is_alive(enforcer) and len(agsh.runs(user="alice")) == 2
        dpkg("--remove", "agsh")
        assert is_sandboxed() and agsh.services() == {}
        dpkg("--install", os.environ["AGSH_DEB"])
        assert session.result("read_file", path="a")["content"] == "text"
        after = agsh.events()
        assert output("find", agsh.state / "warrants", "-printf", "%u\n").split() == ["root"] * 3
        assert agsh.cli("trigger", "remove", "yearly", user="alice").returncode == 0
        shell.stdin.close()
        assert shell.wait(PATIENCE) == 0
    assert after[: len(before)] == before and agsh.cli("audit", "verify").returncode == 0
    denials = [it for it in after if it["kind"] == "kernel_denied" and it["denial"]["target"] == f"{workspace}/.env"]
    assert len(denials) == 3
    assert SETTINGS in (agsh.config / "daemon.toml").read_text()


def test_a_manifest_learned_from_cargo_builds_a_fresh_copy_with_no_denial(agsh, tree, rustup):
    files = {
        "Cargo.toml": '[package]\nname = "hello"\nedition = "2021"\n[profile.dev]\ndebug = false\n',
        "src/main.rs": 'fn main() { println!("built"); }\n',
        "notes": "private\n",
    }

    def build(*flags):
        command = ["--workspace", tree(files), "--", "cargo", "run", "-q", "--offline"]
        done = agsh.cli("run", *flags, *command, user="alice", env={"PATH": f"{rustup}/bin:/usr/bin"})
        assert (done.returncode, done.stdout, agsh.denials(agsh.last_run())) == (0, "built\n", []), done.stderr
        return agsh.last_run()

    learned = tree() / "learned.toml"
    lesson = agsh.cli("learn", build("--role", "engineer", "--role", "rust", "--record"), "-o", learned, user="alice")
    print(learned.read_text(), lesson.stderr)
    assert lesson.returncode == 0 and "warning" not in lesson.stderr
    build("--manifest", learned)
    assert (
        agsh.cli("why", "--manifest", learned, "--workspace", tree(files), "read", "notes", user="alice").returncode
        == 1
    )


def test_a_full_disk_refuses_calls_and_loses_no_denial(agsh, tree):
    wait_until_idle(agsh)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", agsh.state], check=True)
    (agsh.config / "daemon.toml").write_text('idle_timeout = "3s"')
    filler, workspace = agsh.state / "filler", tree(FILES)
    with Session(agsh, workspace, user="alice") as session:
        job = session.job("until [ -e go ]; do sleep 0.2; done; cat .env; touch tried")
        subprocess.run(["cp", "/dev/zero", filler], capture_output=True)
        assert "database or disk is full" in session.error("write_file", path="b", content="")
        (workspace / "go").touch()
        eventually((workspace / "tried").exists, "the job has met a denial")
        refused = agsh.run(workspace, MANIFEST, "true", user="alice")
        assert refused.returncode == 125 and "database or disk is full" in refused.stderr
        filler.unlink()
        assert [it["target"] for it in session.result("get_job", job_id=job)["denials"]] == [f"{workspace}/.env"]
    assert not (workspace / "b").exists() and agsh.cli("audit", "verify").returncode == 0
    wait_until_idle(agsh)
    subprocess.run(["umount", agsh.state], check=True)


def test_a_purge_leaves_the_log(agsh):
    dpkg("--purge", "agsh")
    assert (unit("agsh.socket"), agsh.config.exists(), Path(agsh.binary).exists()) == ("inactive", False, False)
    assert (agsh.state / "log.sqlite").exists()
