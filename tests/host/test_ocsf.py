"""Events in OCSF, from the command line and over gRPC, against the published schema."""

import contextlib
import json
import sqlite3
import subprocess

import grpc
import jsonschema
import pytest

from support import ocsf
from support.agsh import PATIENCE
from support.human_door import Daemon, issue
from support.session import FILES, Session
from support.web import certify


def in_ocsf(agsh, *flags):
    events = agsh.json_lines("audit", "tail", "--format", "ocsf", *flags)
    for event in events:
        ocsf.validate(event)
    return events


def test_a_run_is_told_in_ocsf(agsh, tree, account):
    with Session(agsh, tree(FILES), 'extends = ["engineer"]\nfs.deny = [".env"]', "--scope", "repo:app") as session:
        run_id = session.result("get_session")["run_id"]
        session.refusal("read_file", path=".env")
    events, native = in_ocsf(agsh, "--run", run_id), agsh.events(run_id)
    assert [(it["metadata"]["sequence"], it["metadata"]["uid"]) for it in events] == [
        (it["seq"], it["hash"]) for it in native
    ]
    assert [event["type_uid"] for event in events] == [600203, *[600302] * 4, 600204]
    refused = events[4]
    assert (refused["action"], refused["disposition"], refused["api"]["operation"]) == (
        "Denied",
        "Blocked",
        "read_file",
    )
    assert refused["policy"]["name"] == native[4]["denial"]["rule"]
    assert refused["resources"] == [{"name": f"{session.workspace}/.env"}]
    assert refused["metadata"]["tags"] == [{"name": "repo", "value": "app"}]
    assert refused["actor"]["session"]["uid"] == run_id
    assert (refused["actor"]["user"]["name"], native[0]["uid"]) == (account.pw_name, account.pw_uid)
    assert events[0]["unmapped"]["manifest"] == native[0]["manifest"]
    for broken in [{**refused, "api": {}}, {**refused, "verb": "read_file"}]:
        with pytest.raises(jsonschema.ValidationError):
            ocsf.validate(broken)


def fill(message, text):
    """Sets every field, however deep."""
    message.SetInParent()
    for field in message.DESCRIPTOR.fields:
        value = {field.TYPE_STRING: text, field.TYPE_BYTES: b"", field.TYPE_BOOL: True}.get(field.type, 7)
        if field.message_type and field.message_type.GetOptions().map_entry:
            continue
        if field.message_type:
            fill(getattr(message, field.name).add() if field.is_repeated else getattr(message, field.name), text)
        elif field.is_repeated:
            getattr(message, field.name).append(value)
        else:
            setattr(message, field.name, value)


DECISIONS = [
    ("read", "open", "/", 100102),
    ("write", "create", "/a/b", 100101),
    ("write", "rename", "/a/b", 100105),
    ("exec", "exec", "/usr/bin/id", 100701),
    ("exec", "map_executable", "/lib/a.so", 100199),
    ("connect", "send", "udp://[::1]:53", 400101),
    ("connect", "connect", "example.org:443", 400101),
    ("listen", "listen", "0.0.0.0:0", 400107),
    ("unix", "connect", "@a:1", 400101),
    ("process", "signal", "process 12 of the host", 100703),
    ("system", "mount", "the system", 100304),
]


def test_every_kind_of_event_is_valid_whatever_its_fields_hold(install, schema):
    """This tier has no kernel events, so they and the rest are put straight into the log."""
    messages, _ = schema
    events = []
    for kind in messages.Event.DESCRIPTOR.oneofs_by_name["kind"].fields:
        for text in [None, "GET", "https://[::1]:8/a?b=*", "\x1b /:x"]:
            events.append(messages.Event(**{kind.name: {}}))
            if text:
                fill(getattr(events[-1], kind.name), text)
    for operation, action, target, _ in DECISIONS:
        fields = {"operation": operation, "action": action, "target": target}
        events += [messages.Event(kernel_allowed=fields), messages.Event(kernel_denied={"denial": fields})]
    agsh = install()
    agsh.status()
    agsh.stop()
    with contextlib.closing(sqlite3.connect(agsh.state / "log.sqlite")) as log, log:
        [(start,)] = log.execute("SELECT seq + 1 FROM head")
        for seq, event in enumerate(events, start):
            event.seq = seq
            row = (seq, event.WhichOneof("kind"), event.SerializeToString())
            log.execute("INSERT INTO events VALUES (?, '', 0, ?, ?, zeroblob(32))", row)
        log.execute("UPDATE head SET seq = ?", [seq])
    mapped = in_ocsf(agsh)[start - 1 : -1]
    assert [it["metadata"]["event_code"] for it in mapped] == [event.WhichOneof("kind") for event in events]
    decisions = [(it["type_uid"], it["action"]) for it in mapped[-2 * len(DECISIONS) :]]
    assert decisions == [(row[-1], action) for row in DECISIONS for action in ("Allowed", "Denied")]


def test_ocsf_streams_over_tls_to_a_token_or_a_known_certificate(install, new_directory, run_user, schema):
    messages, stubs = schema
    server, client, stranger = places = [new_directory() for _ in range(3)]
    ca, *_ = (certify(place, "127.0.0.1")[0] for place in places)
    tls = f'tls_cert = "{server}/leaf.pem"\ntls_key = "{server}/leaf.key"'
    agsh = install()
    agsh.configure(f'[listen]\ngrpc = "127.0.0.1:0"\n{tls}')
    with Daemon(agsh) as daemon:

        def first(holder=None, token=None):
            pair = [(holder / f"leaf.{part}").read_bytes() for part in ("key", "pem")] if holder else []
            metadata = [("authorization", f"Bearer {token}")] if token else []
            with grpc.secure_channel(daemon.grpc, grpc.ssl_channel_credentials(ca.read_bytes(), *pair)) as channel:
                try:
                    event = next(stubs.AuditStub(channel).TailOcsf(messages.TailRequest(), PATIENCE, metadata))
                except grpc.RpcError as error:
                    return error.code()
            return event.seq, json.loads(event.json)

        expected, unknown = (1, in_ocsf(agsh)[0]), grpc.StatusCode.UNAUTHENTICATED
        assert [first(token=issue(agsh).secret), first(), first(client)] == [expected, unknown, unknown]
        binding = ["identity", "token", "--certificate", client / "leaf.pem"]
        token = issue(agsh, *binding[2:], "--scope", "events:read")
        assert (token.secret, first(client), first(stranger)) == ("", expected, unknown)
        assert "revoke it first" in agsh.cli(*binding).stderr
        if run_user:
            assert "only root" in agsh.cli(*binding, user=run_user).stderr
        digest = subprocess.check_output(["openssl", "x509", "-in", binding[-1], "-noout", "-fingerprint", "-sha256"])
        assert first(token=digest.decode().strip().split("=")[1].replace(":", "").lower()) == unknown
        assert agsh.cli("identity", "revoke", token.id).returncode == 0
        assert first(client) == unknown
        issue(agsh, *binding[2:], "--scope", "runs:read")
        assert first(client) == grpc.StatusCode.PERMISSION_DENIED
