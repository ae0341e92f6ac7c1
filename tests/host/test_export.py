"""Exporters: OTLP through a collector's faults, files that rotate, and checking the log against an export."""

import contextlib
import hashlib
import json
import sqlite3
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest

from support import ocsf
from support.agsh import eventually
from support.collector import Collector, retry_info
from support.fixtures import agsh_per_test  # noqa: F401
from support.session import Session, kill_broker
from support.web import certify, serving

CODE = grpc.StatusCode


@pytest.fixture
def collector(agsh):
    with Collector() as collector:
        agsh.configure(f'[export.siem]\notlp = "{collector.url}"\nheaders.x-key = "hunter2"')
        yield collector


def exporter(agsh):
    return agsh.status()["exporters"][0]


def drain(agsh):
    agsh.settle()
    eventually(lambda: exporter(agsh)["pending"] == 0, "all is exported")


def refused_batch(agsh, collector, answer):
    """Logs an event that the collector answers so. Returns the batch that it was in, and the next one."""
    before = len(collector.tries)
    collector.script.append(answer)
    agsh.cli("identity", "token")
    eventually(lambda: len(collector.tries) > before + 1, "the exporter has gone on")
    drain(agsh)
    return collector.tries[before : before + 2]


def links(agsh):
    return {(event["seq"], event["hash"]) for event in agsh.events()}


def test_a_collector_gets_every_event_in_ocsf_with_the_chains_head(agsh, collector, tree):
    with Session(agsh, tree()) as session:
        session.result("report", text="é\x1b")
    drain(agsh)
    assert collector.taken == agsh.json_lines("audit", "tail", "--format", "ocsf")
    last = collector.taken[-1]
    ocsf.validate(last)
    assert (collector.headers["x-key"], collector.resource["host.id"]) == ("hunter2", last["device"]["uid"])
    assert (collector.record.event_name, collector.record.time_unix_nano // 10**6) == ("agsh.head_signed", last["time"])
    seq, digest = last["metadata"]["sequence"], last["metadata"]["uid"]
    heads = [f"{seq}:{digest}", f"{seq - 1}:{digest}", f"{seq + 1}:{digest}", f"{seq}:12"]
    assert [agsh.cli("audit", "verify", "--head", head).returncode for head in heads] == [0, 1, 1, 2]
    agsh.stop()
    assert collector.taken[-1]["unmapped"]["kind"] == "service_stopped"
    # A restart sends only what is new.
    drain(agsh)
    assert [event["metadata"]["sequence"] for event in collector.taken] == list(range(1, agsh.settle() + 1))


def test_what_otlp_calls_retryable_is_sent_again(agsh, collector):
    codes = [CODE.UNAVAILABLE, CODE.DEADLINE_EXCEEDED, CODE.CANCELLED, CODE.ABORTED, CODE.OUT_OF_RANGE, CODE.DATA_LOSS]
    drain(agsh)
    for answer in [*((code, []) for code in codes), (CODE.RESOURCE_EXHAUSTED, retry_info())]:
        refused, following = refused_batch(agsh, collector, answer)
        assert following[: len(refused)] == refused, answer
    assert collector.links() == links(agsh)
    assert (exporter(agsh)["failures"], exporter(agsh)["error"]) == (7, "")


def test_what_the_collector_rejects_is_not_sent_again_and_is_logged(agsh, collector):
    drain(agsh)
    for answer in [(CODE.INVALID_ARGUMENT, []), (CODE.RESOURCE_EXHAUSTED, []), 1]:
        (seq,), following = refused_batch(agsh, collector, answer)
        told = [event["unmapped"] for event in collector.taken if event["unmapped"]["kind"] == "export_rejected"][-1]
        assert (told["first_seq"], told["last_seq"], told["events"], following[0]) == (seq, seq, 1, seq + 1)
        assert "as scripted" in told["error"]
    # The rejection of that news is not news again.
    collector.script += [(CODE.INVALID_ARGUMENT, [])] * 9
    agsh.cli("identity", "token")
    eventually(lambda: exporter(agsh)["rejected"] == 5 and not exporter(agsh)["pending"], "both are rejected")
    assert len(collector.script) == 7


def test_a_refused_password_costs_no_event(agsh, collector):
    collector.script.append((CODE.UNAUTHENTICATED, []))
    eventually(lambda: "Unauthenticated" in exporter(agsh)["error"], "the refusal shows")
    status = agsh.cli("audit", "status")
    assert status.returncode == 1 and "as scripted" in status.stdout and "hunter2" not in status.stdout
    agsh.stop()
    drain(agsh)
    assert collector.links() == links(agsh) and agsh.cli("audit", "status").returncode == 0


def test_a_server_that_is_no_collector_costs_no_event(agsh):
    with serving(HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler)) as server:
        agsh.configure(f'export.siem.otlp = "http://127.0.0.1:{server.server_port}"')
        eventually(lambda: exporter(agsh)["failures"] > 1, "it has been tried twice")
        assert (exporter(agsh)["exported_seq"], exporter(agsh)["rejected"]) == (0, 0)


def test_calls_go_on_while_the_collector_hangs_and_a_killed_broker_loses_nothing(agsh, collector, tree):
    collector.answering.clear()
    with Session(agsh, tree()) as session:
        eventually(lambda: collector.tries, "a request is hanging")
        for number in range(50):
            session.result("report", text=str(number))
        assert (collector.taken, exporter(agsh)["exported_seq"]) == ([], 0)
        kill_broker(agsh)
        collector.answering.set()
        session.result("report", text="after")
    drain(agsh)
    assert collector.links() == links(agsh)


def test_both_sides_of_tls_are_checked(agsh, new_directory):
    server, client = new_directory(), new_directory()
    (own_ca, _), (clients_ca, _) = certify(server, "127.0.0.1"), certify(client, "agent.test")
    pair = tuple((server / f"leaf.{part}").read_bytes() for part in ("key", "pem"))
    identity = f'tls_cert = "{client}/leaf.pem"\ntls_key = "{client}/leaf.key"\n'
    with Collector(grpc.ssl_server_credentials([pair], clients_ca.read_bytes(), True)) as collector:
        start = f'[export.siem]\notlp = "{collector.url}"\n'
        for settings in [f'{identity}ca_file = "{clients_ca}"', f'ca_file = "{own_ca}"']:
            agsh.configure(start + settings)
            eventually(lambda: exporter(agsh)["error"], "the handshake has failed")
            agsh.stop()
        assert collector.tries == []
        agsh.configure(f'{start}{identity}ca_file = "{own_ca}"')
        drain(agsh)
        assert collector.links() == links(agsh)


def rewrite(agsh, old, new):
    """Edits the log as its owner could, so that the chain is sound again. Returns the first event that changed."""
    agsh.stop()
    with contextlib.closing(sqlite3.connect(agsh.state / "log.sqlite")) as log, log:
        link, rows = bytes(32), log.execute("SELECT seq, body FROM events ORDER BY seq").fetchall()
        for seq, body in rows:
            link = hashlib.sha256(link + body.replace(old, new)).digest()
            log.execute("UPDATE events SET body = ?, hash = ? WHERE seq = ?", (body.replace(old, new), link, seq))
        log.execute("UPDATE head SET hash = ?", [link])
    return next(seq for seq, body in rows if old in body)


def test_files_rotate_and_show_a_log_that_was_rewritten(agsh, tree, new_directory):
    directory = new_directory() / "made"
    agsh.configure(f'[export.archive]\nfile = "{directory}/events.jsonl"\nmax_size = "1MiB"')
    with Session(agsh, tree()) as session:
        for number in range(60):
            session.result("report", text=f"step {number:02} " + "x" * 4000)
    drain(agsh)
    files = sorted(directory.iterdir(), reverse=True)
    assert len(files) > 1 and all(file.stat().st_size <= 1 << 20 and not file.stat().st_mode & 7 for file in files)
    exported = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert exported == agsh.json_lines("audit", "tail", "--format", "ocsf")

    def verify():
        return agsh.cli("audit", "verify", "--against", *directory.iterdir())

    assert (verify().returncode, f"export through event {len(exported)}." in verify().stdout) == (0, True)
    changed = rewrite(agsh, b"step 07", b"step 70")
    assert "does not have the hash that was signed" in agsh.cli("audit", "verify").stdout
    # By now the export has followed the new chain too.
    drain(agsh)
    assert (verify().returncode, f"event {changed} is the first" in verify().stdout) == (1, True)


def test_services_with_wrong_settings_do_not_start(agsh):
    assert agsh.cli("daemon", "--on-demand", "--check").returncode == 0
    for settings, complaint in [
        ("[retention]\nsize = 1", "daemon.toml: line 2: unknown field `size`"),
        ('export.siem = { otlp = "https://localhost:1", ca_file = "daemon.toml" }', "ca_file holds no certificate"),
    ]:
        agsh.configure(settings)
        for flags in [["--check"], []]:
            done = agsh.cli("daemon", "--on-demand", *flags)
            assert done.returncode == 1 and complaint in done.stderr
