"""Socket activation, metrics, manual pages and completions. tests/package has the rest, under systemd itself."""

import contextlib
import re
import socket
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.agsh import PATIENCE, eventually
from support.collector import Collector
from support.human_door import Daemon, bearer, issue, request
from support.session import Session

SOCKETS = ["launch.sock", "grpc.sock", "door/agent.sock", "door/spawn.sock"]
# Moves the descriptors that it is given to 3 and up.
ACTIVATE = """
import fcntl, os, sys
given = [fcntl.fcntl(int(fd), fcntl.F_DUPFD_CLOEXEC, 100) for fd in sys.argv[2:]]
for number, fd in enumerate(given, 3):
    os.dup2(fd, number)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(given)))
os.execv(sys.argv[1], ["agsh", "daemon", "--on-demand"])
"""


@pytest.fixture
def managed(installation):
    """An installation whose sockets are held as systemd holds them. `activate` starts its services."""
    agsh = installation
    (agsh.runtime / "door").mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        held = [
            stack.enter_context(socket.create_server(str(agsh.runtime / it), family=socket.AF_UNIX)) for it in SOCKETS
        ]
        for name in SOCKETS:
            (agsh.runtime / name).chmod(0o666)
        notices = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        notices.bind(str(agsh.scratch / "notify"))
        notices.settimeout(PATIENCE)

        def activate():
            fds, env = [it.fileno() for it in held], {**agsh.env, "NOTIFY_SOCKET": notices.getsockname()}
            command = ["/usr/bin/python3", "-Sc", ACTIVATE, agsh.binary, *map(str, fds)]
            services = subprocess.Popen(command, pass_fds=fds, env=env)
            assert notices.recv(99) == b"READY=1"
            return services

        agsh.activate = activate
        yield agsh
        agsh.stop()


def stays(services):
    """Whether they outlast their idle timeout twice over. On a slow machine this can only err toward passing."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        services.wait(2.5)
    return services.poll() is None


def test_activated_services_exit_when_idle_and_the_next_take_whoever_came(managed, tree):
    with Collector() as collector:
        managed.configure(f'idle_timeout = "1s"\nexport.siem.otlp = "{collector.url}"')
        # An export that hangs keeps the services until the caller has come, however slow that is.
        collector.answering.clear()
        waiting = managed.start("run", *managed.flags(tree(), 'extends = ["engineer"]'), "--", "cat")
        services = managed.activate()
        eventually(managed.runs, "the run is live")
        collector.answering.set()
        eventually(lambda: managed.status()["exporters"][0]["pending"] == 0, "all is exported")
        assert stays(services), "a run is live"
        collector.answering.clear()
        assert waiting.communicate("said", PATIENCE)[0] == "said"
        assert stays(services), "events wait to be exported"
        collector.answering.set()
        assert services.wait(PATIENCE) == 0
        last = [it["metadata"]["event_code"] for it in collector.taken[-3:]]
        assert last == ["run_ended", "head_signed", "service_stopped"]
    reader = managed.start("audit", "tail")
    managed.activate()
    assert reader.communicate(timeout=PATIENCE)[0].count("service_started") == 2
    assert "systemd" in managed.cli("daemon", "--on-demand").stderr


def test_metrics_count_runs_calls_and_exports(install, tree, new_directory):
    agsh = install()
    agsh.configure(f'listen.http = "127.0.0.1:0"\nexport.stuck.file = "{new_directory()}"')
    with Daemon(agsh) as daemon, Session(agsh, tree({".env": ""})) as session:
        session.refusal("read_file", path=".env")
        session.refusal('no"verb')
        session.result("report", text="a step")
        eventually(lambda: agsh.status()["exporters"][0]["failures"], "the export has failed")

        def scrape(*flags):
            return request(daemon.http, "GET", "/metrics", bearer(issue(agsh, *flags)))

        assert scrape().status == 403
        page = scrape("--scope", "metrics:read")
        samples = [sample for family in text_string_to_metric_families(page.body) for sample in family.samples]
        values = {(it.name.removeprefix("agsh_"), *sorted(it.labels.values())): it.value for it in samples}
        head = agsh.status()["head_seq"]
    expected = {
        ("runs", "landlock"): 1,
        ("calls_total", "ok", "report"): 1,
        ("calls_total", "denied", "unknown"): 1,
        ("call_duration_seconds_count",): 3,
        ("call_duration_seconds_bucket", "600"): 3,
        ("denials_total", "read"): 1,
        ("events_total", "call_ended"): 3,
        ("log_writable",): 1,
        ("log_head_seq",): head,
        ("export_pending", "stuck"): head,
    }
    assert {key: values.get(key) for key in expected} == expected
    assert values["export_failures_total", "stuck"] > 0


def test_each_command_has_a_manual_page_and_is_completed(agsh, tmp_path):
    commands = set(re.findall(r"^  ([a-z][a-z-]+) ", agsh.cli("--help").stdout, re.M)) - {"help", "agsh"}
    assert agsh.cli("man-pages", tmp_path).returncode == 0
    pages = {page.stem for page in tmp_path.iterdir()}
    assert {"agsh", "agsh-audit-verify", "agsh-learn", *(f"agsh-{name}" for name in commands)} <= pages
    assert not any("internal" in page for page in pages)
    assert r"\-\-against" in (tmp_path / "agsh-audit-verify.1").read_text()
    ask = 'COMP_WORDS=(agsh audit tail --format o); COMP_CWORD=4; _agsh agsh o --format; echo "${COMPREPLY[@]}"'
    script = agsh.cli("completions", "bash").stdout + ask
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == "ocsf\n"
    assert all("replay" in agsh.cli("completions", shell).stdout for shell in ("zsh", "fish"))
