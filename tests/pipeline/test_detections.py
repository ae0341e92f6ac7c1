"""The shipped Sigma rules on a guest's real events, and the dashboard's queries on a real Prometheus."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import urllib.parse
from datetime import UTC, datetime
from pathlib import Path

import pytest
from sigma.backends.sqlite import sqliteBackend
from sigma.collection import SigmaCollection

from support.agsh import eventually, populate
from support.human_door import Daemon, issue, request
from support.session import Session
from support.tenzir import Tenzir

DETECTIONS = Path(os.environ["AGSH_REPO"]) / "detections"


@pytest.fixture
def exported(install, run_user, tmp_path):
    """Sends the guest's log to Tenzir, and returns what comes out of these further operators."""

    def export(then):
        agsh, tenzir = install(unprivileged=True), Tenzir(tmp_path)
        agsh.state.mkdir(mode=0o700)
        shutil.copyfile(os.environ["AGSH_INCIDENTS"], agsh.state / "log.sqlite")
        (agsh.state / "log.sqlite").chmod(0o600)
        agsh.configure(f'export.tenzir.otlp = "http://{tenzir.address}"')
        populate(agsh.state.parent, {}, run_user)

        def is_sent():
            return (
                json.loads(agsh.cli("audit", "status", "--json", user=run_user).stdout)["exporters"][0]["pending"] == 0
            )

        tenzir.start(then)
        try:
            eventually(is_sent, "all is exported")
        finally:
            agsh.stop()
            tenzir.stop()
        return list(tenzir.events())

    return export


def actor(event):
    return next((tag["value"] for tag in event["metadata"].get("tags", [])), event["metadata"]["event_code"])


def test_tenzir_fires_each_rule_on_its_incident_alone(exported, tmp_path):
    rules = shutil.copytree(DETECTIONS / "sigma", tmp_path / "rules", ignore=shutil.ignore_patterns("correlations"))
    sightings = exported(f'sigma path="{rules}", format="plain"')
    # The copy of the log was made while its services ran.
    assert {(it["rule"]["name"], actor(it["event"])) for it in sightings} == {
        ("agsh_credentials", "curious"),
        ("agsh_credentials", "thief"),
        ("agsh_agent_outside_a_run", "exec_outside"),
        ("agsh_lost_events", "noisy"),
        ("agsh_lost_events", "unclean_stop"),
        ("agsh_policy_changed", "policy_changed"),
    }


def flatten(value, prefix=""):
    for name, inner in value.items():
        if isinstance(inner, dict):
            yield from flatten(inner, f"{prefix}{name}.")
        elif not isinstance(inner, list):
            yield prefix + name, inner


def test_the_correlation_fires_only_on_egress_after_a_forbidden_access(exported):
    """Tenzir has no correlations, so pySigma's SQLite backend runs this on what Tenzir has received."""
    events = exported("")
    rows = [
        {**dict(flatten(it)), "timestamp": datetime.fromtimestamp(it["time"] / 1000, UTC).isoformat()} for it in events
    ]
    columns = sorted({name for row in rows for name in row})
    db = sqlite3.connect(":memory:")
    db.execute(f"CREATE TABLE logs ({', '.join(f'`{name}`' for name in columns)})")
    db.executemany(
        f"INSERT INTO logs VALUES ({', '.join('?' * len(columns))})", [[*map(row.get, columns)] for row in rows]
    )
    [query] = sqliteBackend().convert(SigmaCollection.load_ruleset([DETECTIONS / "sigma/correlations"]))
    runs = {json.loads(group)["metadata.correlation_uid"] for _, group, *_ in db.execute(query)}
    assert {actor(it) for it in events if it["metadata"].get("correlation_uid") in runs} == {"thief"}


def test_prometheus_answers_each_query_of_the_dashboard(install, tree, tmp_path):
    agsh = install()
    agsh.configure(f'listen.http = "127.0.0.1:0"\nexport.archive.file = "{tree()}/events.jsonl"')
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with Daemon(agsh) as daemon, Session(agsh, tree({".env": ""})) as session:
        job = {
            "job_name": "agsh",
            "scrape_interval": "1s",
            "authorization": {"credentials": issue(agsh, "--scope", "metrics:read").secret},
            "static_configs": [{"targets": [urllib.parse.urlsplit(daemon.http).netloc]}],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        session.refusal("read_file", path=".env")

        def ask(expression):
            for name, value in {"$host": ".*", "$__rate_interval": "1m", "$__range": "1h"}.items():
                expression = expression.replace(name, value)
            try:
                reply = request(
                    f"http://{address}", "GET", "/api/v1/query?" + urllib.parse.urlencode({"query": expression})
                )
            except ConnectionError:
                return []
            assert reply.status in (200, 503), reply.body
            return reply.body["data"]["result"] if reply.status == 200 else []

        command = [os.environ["AGSH_PROMETHEUS"], f"--web.listen-address={address}"]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
            try:
                eventually(lambda: ask("rate(agsh_denials_total[1m])"), "there are two samples")
                panels = json.loads((DETECTIONS / "grafana/agsh.json").read_text())["panels"]
                empty = [it["title"] for it in panels if not all(ask(target["expr"]) for target in it["targets"])]
            finally:
                prometheus.terminate()
        page = request(
            daemon.http, "GET", "/metrics", {"Authorization": f"Bearer {job['authorization']['credentials']}"}
        )
    # No run of this tier observes.
    assert empty == ["Would be denied, by operation"] and "# TYPE agsh_would_deny_total" in page.body
