"""Asking the log: the filters of `audit tail` and of gRPC, and what a CI job gets."""

import json
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import grpc
import pytest

from support.agsh import PATIENCE, eventually
from support.children import Child
from support.session import FILES, MANIFEST, Session

FAN_OUT = [
    {"tool": "get_session"},
    "[range(1000) | {text: tostring}]",
    {"tool": "for_each", "subtool": "report", "bind": "text"},
]


@pytest.fixture(scope="module")
def log(install, tree):
    """Two runs, with enough events between them that the first is in the index and the second is not."""
    agsh = install()
    with Session(agsh, tree(FILES), MANIFEST, "--scope", "team:red", "--scope", "repo:app") as red:
        red_id = red.result("get_session")["run_id"]
        red.refusal("read_file", path=".env")
        red.result("read_file", path="sub/b")
    with Session(agsh, tree()) as filler:
        for _ in range(3):
            filler.pipe(*FAN_OUT)
    between = datetime.now(UTC)
    with Session(agsh, tree(FILES), MANIFEST, "--scope", "team:blue", "--scope", "repo:app") as blue:
        blue_id = blue.result("get_session")["run_id"]
        blue.refusal("read_file", path=".env")
    eventually((agsh.state / "search-index.sqlite").exists, "the log has an index")

    def found(*flags, **options):
        return agsh.json_lines("audit", "tail", "--json", *flags, **options)

    yield SimpleNamespace(agsh=agsh, found=found, red=red_id, blue=blue_id, workspace=red.workspace, between=between)
    agsh.stop()


def runs(events):
    return [event["run_id"] for event in events]


def test_by_label_and_kind(log):
    assert log.found("--label", "team:red") == log.agsh.events(log.red)
    assert runs(log.found("--label", "repo:app", "--kind", "run_ended")) == [log.red, log.blue]
    both = log.found("--label", "repo:app", "--label", "team:blue", "--kind", "run_started,run_ended")
    assert runs(both) == [log.blue] * 2
    assert log.found("--label", "team:green") == []


def test_by_target(log):
    assert runs(log.found("--target", ".env", "--denied")) == [log.red, log.blue]
    assert {it["target"] for it in log.found("--target", log.workspace / "sub")} == {f"{log.workspace}/sub/b"}
    assert log.found("--target", "./sub/", cwd=log.workspace) == log.found("--target", log.workspace / "sub")
    assert log.found("--target", log.workspace / "su") == []


def test_by_time(log):
    assert runs(log.found("--denied", "--until", log.between.isoformat())) == [log.red]
    assert runs(log.found("--denied", "--since", log.between.isoformat())) == [log.blue]
    local = log.between.replace(tzinfo=None).isoformat(sep=" ")
    assert runs(log.found("--denied", "--since", local, env={"TZ": "UTC0"})) == [log.blue]
    assert runs(log.found("--denied", "--since", local, env={"TZ": "JST-9"})) == [log.red, log.blue]
    assert (len(log.found("--denied", "--since", "1d")), log.found("--until", "1d")) == (2, [])


def test_by_user(log, account, run_user):
    for name in (account.pw_name, account.pw_uid):
        assert runs(log.found("--user", name, "--denied")) == [log.red, log.blue]
    assert log.found("--user", "0", "--denied") == []
    if run_user:
        assert "only root and auditors" in log.agsh.cli("audit", "tail", "--user", "root", user=run_user).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--since", "yesterday"], "write a time such as"),
        (["--kind", "denied"], "kernel_denied"),
        (["--user", "no-such-user"], "no-such-user"),
        (["--label", "a:b", "--label", "a:c"], "one key twice"),
        (["--target", "x" * 20_000], "16384 bytes"),
    ],
)
def test_a_wrong_filter_is_named(log, flags, cause):
    done = log.agsh.cli("audit", "tail", *flags)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


def test_grpc_follows_with_a_filter(log, schema, tree):
    messages, stubs = schema
    request = messages.TailRequest(follow=True, denied=True, labels={"repo": "app"}, until_unix_nano=time.time_ns() * 2)
    with grpc.insecure_channel(f"unix://{log.agsh.runtime}/grpc.sock", [("grpc.default_authority", "agsh")]) as channel:
        stream = stubs.AuditStub(channel).Tail(request, PATIENCE)
        assert [next(stream).run_id for _ in range(2)] == [log.red, log.blue]
        for label in ("repo:other", "repo:app"):
            with Session(log.agsh, tree(FILES), MANIFEST, "--scope", label) as later:
                later.refusal("read_file", path="vault/key")
        assert next(stream).run_id == log.agsh.last_run()


def test_ci_fails_on_a_denial_and_gets_a_report(agsh, tree):
    report = tree() / "report.json"
    flags = [MANIFEST, "--fail-on-denial", "--report", report]
    with Session(agsh, tree(FILES), *flags) as clean:
        clean.result("read_file", path="a")
    assert (clean.process.returncode, json.loads(report.read_text())["denials"]) == (0, [])

    with Session(agsh, tree(FILES), *flags) as parent:
        child = Child(parent, role="engineer")
        for _ in range(2):
            child.refusal("read_file", path=".env")
    [denial] = json.loads(report.read_text())["denials"]
    assert parent.process.returncode == 123
    assert (denial["run_id"], denial["target"], denial["times"]) == (child.run_id, f"{parent.workspace}/.env", 2)


def test_a_failed_command_keeps_its_status_and_cannot_redirect_the_report(agsh, tree):
    workspace, victim = tree(), tree({"notes": "mine"}) / "notes"
    flags = [*agsh.flags(workspace, MANIFEST), "--fail-on-denial", "--report", workspace / "report.json"]
    done = agsh.cli("run", *flags, "--", "sh", "-c", f"ln -sf {victim} report.json; exit 3")
    assert (done.returncode, victim.read_text()) == (3, "mine")
    assert json.loads((workspace / "report.json").read_text())["exit_code"] == 3

    done = agsh.cli("run", *flags[:-1], "/nonexistent/report.json", "--", "touch", "ran")
    assert (done.returncode, (workspace / "ran").exists()) == (125, False) and "/nonexistent" in done.stderr
    assert "no command waits" in agsh.cli("chat", "set", *flags).stderr
