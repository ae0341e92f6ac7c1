"""Upgrades a real build of the first release to this one, with dpkg: `cargo xtask slow-test package`."""

import contextlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from guest.conftest import tree
from host.test_formats import SHOWN, as_then
from support.agsh import BINARIES, PATIENCE, Agsh, eventually, is_alive, populate
from support.children import ask, decide, requests
from support.guest import new_directory
from support.session import FILES, MANIFEST, Session
from support.web import WebServer, certify, serving

__all__ = ["tree"]

TIERS = ["bpf", "landlock"]
LISTINGS = [*SHOWN, "secret list"]
# For each line of input, it reads a file that is granted and one that is not.
READER = "while read -r _; do cat a {outside}/other 2>&1 | tr '\\n' ' '; echo; done"
ALICE = {"user": "alice"}


def install(package):
    # man-db's trigger reads every page of the host's, which takes minutes here.
    subprocess.run(["dpkg", "--no-triggers", "--force-confold", "--install", os.environ[package]], check=True)


def read_both(shell):
    print(file=shell.stdin, flush=True)
    return shell.stdout.readline()


def listings(agsh):
    return {command: agsh.json_lines(*command.split(), "--json", **ALICE) for command in LISTINGS}


@pytest.fixture(scope="module")
def host(tree):
    """A host on which the first release stored something of every kind and started runs, and that was then upgraded."""
    assert "guest_init=systemd" in Path("/proc/cmdline").read_text(), "this is not the guest that was asked for"
    os.unlink("/usr/local/bin/agsh")
    install("AGSH_FIRST_DEB")
    assert not Path("/usr/bin/agshd").exists()
    agsh = Agsh(new_directory(), binary="/usr/bin/agsh")
    workspace, outside = tree(FILES), tree({"other": "private"})
    with contextlib.ExitStack() as stack:
        ca, context = certify(new_directory(), "localhost", "127.0.0.1")
        populate(agsh.config, {"host.toml": f'egress.ca_file = "{ca}"'})
        web = stack.enter_context(serving(WebServer(context)))
        decide(agsh, "secret", "set", "own", "--origin", web.url, input="alices-own-token-1234", **ALICE)
        manifest = f"""{MANIFEST}
messages.send = ["alice"]
net.http = [{{ url = "{web.url}", secret = "own" }}]
model = {{ url = "{web.url}/v1", name = "m" }}
"""
        flags = agsh.flags(workspace, manifest)
        decide(agsh, "identity", "genesis", **ALICE)
        decide(agsh, "identity", "token", "--for", "8h", **ALICE)
        decide(agsh, "inbox", "allow", "alice", **ALICE)
        decide(agsh, "chat", "set", *flags, **ALICE)
        decide(agsh, "trigger", "add", "yearly", "--cron", "0 0 1 1 *", *flags, "--", "cp", "a", "fired", **ALICE)

        shells, sessions = {}, {}
        for tier in TIERS:
            command = ["--enforcement", tier, "--", "sh", "-c", READER.format(outside=outside)]
            shells[tier] = stack.enter_context(agsh.start("run", *flags, *command, **ALICE))
            sessions[tier] = stack.enter_context(Session(agsh, workspace, manifest, "--enforcement", tier, **ALICE))
        session, granted = sessions["bpf"], tree({"note": "granted"})
        session.result("send_message", to="alice", text="Sent before the upgrade.")
        request = ask(session, {"fs": {"read": [str(granted)]}})["id"]
        decide(agsh, "approve", request, "--for", "1h", "--standing", "7d")
        jobs = {tier: it.job("read -r word; echo got $word") for tier, it in sessions.items()}
        before = SimpleNamespace(
            reads={tier: read_both(shell) for tier, shell in shells.items()},
            listings=listings(agsh),
            runs=agsh.runs(**ALICE),
            request=requests(agsh)[request],
            events=agsh.events(),
            enforcer=agsh.services()["enforcer"],
        )
        install("AGSH_DEB")
        yield SimpleNamespace(**locals())


def test_the_new_services_have_taken_over(host):
    assert all(Path("/usr/bin", name).exists() for name in BINARIES) and not is_alive(host.before.enforcer)
    assert host.agsh.cli("doctor").returncode == 0
    programs = {role: os.readlink(f"/proc/{pid}/exe") for role, pid in host.agsh.services().items()}
    assert programs == {"enforcer": "/usr/bin/agshd", "broker": "/usr/bin/agsh-broker"}


def test_what_was_stored_is_shown_as_it_was(host):
    assert all(listing not in ([], [[]]) for listing in host.before.listings.values())
    assert as_then(listings(host.agsh), host.before.listings) == host.before.listings
    assert as_then(requests(host.agsh)[host.request], host.before.request) == host.before.request
    events = host.agsh.events()[: len(host.before.events)]
    assert as_then(events, host.before.events) == host.before.events


def test_the_live_runs_are_still_listed(host):
    def ids(runs):
        return {run["run_id"] for run in runs}

    assert ids(host.agsh.runs(**ALICE)) == ids(host.before.runs) and len(host.before.runs) == 4


@pytest.mark.parametrize("tier", TIERS)
def test_a_live_command_keeps_its_grants_and_its_denials(host, tier):
    expected = f"textcat: {host.outside}/other: Permission denied \n"
    assert read_both(host.shells[tier]) == host.before.reads[tier] == expected


@pytest.mark.parametrize("tier", TIERS)
def test_a_live_session_keeps_its_verbs_its_job_and_its_secret(host, tier):
    session = host.sessions[tier]
    assert session.result("read_file", path="a")["content"] == "text"
    assert "fs.deny" in session.refusal("read_file", path=".env")["rule"]
    session.result("write_file", path=f"written-{tier}", content="new")
    assert session.shell(f"cat written-{tier}")["stdout"] == "new"
    session.result("write_job", job_id=host.jobs[tier], input="it\n")
    assert session.result("get_job", job_id=host.jobs[tier], until="\n", wait_seconds=100)["output"] == "got it\n"
    assert session.result("http_get", url=f"{host.web.url}/{tier}")["status"] == 200
    assert host.web.requests[-1].headers["authorization"] == "Bearer alices-own-token-1234"


def test_a_live_run_keeps_its_approved_grant_until_it_is_revoked(host):
    session, note = host.sessions["bpf"], f"{host.granted}/note"
    assert session.result("read_file", path=note)["content"] == "granted"
    decide(host.agsh, "revoke", host.request)
    assert [denial["target"] for denial in session.shell(f"cat {note}")["denials"]] == [note]


def test_a_live_run_starts_a_child_that_fits_its_old_manifest(host):
    session = host.sessions["bpf"]
    # Today's roles grant more than the parent got from those of its release.
    assert "goes beyond the parent" in session.refusal("spawn_agent", argv=["true"], role="engineer")["message"]
    manifest = {"fs": {"read": ["${workspace}"]}, "exec": {"allow": ["/usr/bin/cat"], "libraries": ["/usr/lib"]}}
    child = session.result("spawn_agent", argv=["cat", "a"], manifest=manifest)
    assert session.result("wait_agent", run_id=child["run_id"], wait_seconds=100)["output"] == "text"


def test_a_stored_trigger_fires(host):
    decide(host.agsh, "trigger", "fire", "yearly", **ALICE)
    eventually((host.workspace / "fired").exists, "the trigger's run has written its file")


def test_the_old_runs_end_in_the_log_whose_chain_is_whole(host):
    for shell in host.shells.values():
        shell.stdin.close()
        assert shell.wait(PATIENCE) == 0
    for session in host.sessions.values():
        decide(host.agsh, "kill", session.result("get_session")["run_id"])
    eventually(lambda: host.agsh.runs() == [], "every run has ended")
    ended = {event["run_id"] for event in host.agsh.events(kind="run_ended")}
    assert {run["run_id"] for run in host.before.runs} <= ended
    assert host.agsh.cli("audit", "verify").returncode == 0
