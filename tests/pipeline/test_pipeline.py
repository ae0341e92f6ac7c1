"""Real consumers: Tenzir over OTLP, and grpcurl by reflection. Both stay on loopback."""

import json
import os
import subprocess
import time

import jsonschema_rs

from support import ocsf
from support.agsh import PATIENCE, eventually
from support.human_door import Daemon, issue
from support.session import Session, kill_broker
from support.tenzir import Tenzir
from support.web import certify

EVENTS = 100_000
FAN_OUT = [
    {"tool": "get_session"},
    "[range(1000) | {text: tostring}]",
    {"tool": "for_each", "subtool": "report", "bind": "text"},
]


def test_tenzir_gets_every_event_though_it_is_stopped_and_the_broker_is_killed(install, tree, tmp_path):
    agsh, tenzir, began = install(), Tenzir(tmp_path), time.monotonic()
    agsh.configure(f'export.tenzir.otlp = "http://{tenzir.address}"')

    def exporter():
        return agsh.status()["exporters"][0]

    tenzir.start()
    try:
        with Session(agsh, tree({".env": ""})) as session:

            def work_until(share):
                while agsh.status()["head_seq"] < share * EVENTS:
                    session.pipe(*FAN_OUT)
                    session.refusal("read_file", path=".env")

            def kill_amid_calls():
                head = agsh.status()["head_seq"]
                session.begin("tools/call", {"name": "pipeline", "arguments": {"pipeline": FAN_OUT}})
                eventually(lambda: agsh.status()["head_seq"] > head, "calls are being made")
                kill_broker(agsh)
                session.receive()

            work_until(0.2)
            eventually(lambda: exporter()["exported_seq"], "Tenzir is receiving")
            kill_amid_calls()
            work_until(0.4)
            tenzir.stop()
            work_until(0.6)
            kill_amid_calls()
            assert exporter()["pending"] > 0.15 * EVENTS
            tenzir.start()
            work_until(0.8)
            kill_amid_calls()
            work_until(1)
        agsh.settle()
        eventually(lambda: exporter()["pending"] == 0, "all is exported")
        took = time.monotonic() - began
    finally:
        tenzir.stop()

    received, copies = {}, 0
    for event in tenzir.events():
        ocsf.validate(event, jsonschema_rs.validator_for)
        seq, uid = event["metadata"]["sequence"], event["metadata"]["uid"]
        copies += seq in received
        assert received.setdefault(seq, uid) == uid
    head = agsh.status()["head_seq"]
    print(f"{head} events in {took:.0f} s; Tenzir got {len(received)}, and {copies} copies")
    assert sorted(set(range(1, head + 1)) - received.keys())[:9] == [] and head >= EVENTS
    assert agsh.cli("audit", "verify", "--head", f"{head}:{received[head]}").returncode == 0


def test_tenzir_casts_the_events_to_its_own_ocsf_types_without_a_warning(install, tree, tmp_path):
    agsh = install()
    with Session(agsh, tree({".env": ""})) as session:
        session.refusal("read_file", path=".env")
        session.result("request_capability", manifest={"verbs": ["http_get"]}, reason="a test")
    issue(agsh)
    lines = agsh.cli("audit", "tail", "--format", "ocsf").stdout
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    pipeline = (
        "from_stdin { read_ndjson raw=true }\ntime = from_epoch(time * 1ms)\nocsf_cast\nto_stdout { write_ndjson }"
    )
    cast, complaints = Tenzir(tmp_path).command(pipeline, text=True, **pipes).communicate(lines, PATIENCE)
    assert (len(cast.splitlines()), complaints) == (len(lines.splitlines()), "")


def test_grpcurl_streams_the_events_by_reflection_alone(install, tree, new_directory):
    agsh, server, client = install(), new_directory(), new_directory()
    (ca, _), _ = certify(server, "127.0.0.1"), certify(client, "siem.test")
    with Daemon(
        agsh, "--grpc", "127.0.0.1:0", "--tls-cert", server / "leaf.pem", "--tls-key", server / "leaf.key"
    ) as daemon:
        token = issue(agsh, "--scope", "events:read").secret
        issue(agsh, "--scope", "events:read", "--certificate", client / "leaf.pem")
        for way in [
            ["-plaintext", f"unix://{agsh.runtime}/grpc.sock"],
            ["-cacert", ca, "-H", f"authorization: Bearer {token}", daemon.grpc],
            ["-cacert", ca, "-cert", client / "leaf.pem", "-key", client / "leaf.key", daemon.grpc],
        ]:
            asked = json.dumps({"from_seq": agsh.status()["head_seq"] + 1, "follow": True, "kinds": ["run_ended"]})
            command = [os.environ["AGSH_GRPCURL"], "-d", asked, *way, "agsh.v1.Audit/TailOcsf"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as grpcurl:
                assert agsh.run(tree(), 'extends = ["engineer"]', "true").returncode == 0
                message = json.loads("".join(grpcurl.stdout.readline() for _ in range(4)))
                grpcurl.terminate()
            ocsf.validate(event := json.loads(message["json"]))
            assert event["metadata"]["correlation_uid"] == agsh.last_run()
        refused = subprocess.run([command[0], "-cacert", ca, daemon.grpc, "list"], capture_output=True, text=True)
        assert "Unauthenticated" in refused.stderr
