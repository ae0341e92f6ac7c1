"""The main job, end to end: an unmodified MCP client works on a real repository, a script that goes around the verbs
is stopped by the kernel, and a gRPC client sees both."""

import asyncio
import json
import os
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from mcp import Client, StdioServerParameters

from support.agsh import PATIENCE, as_user, populate
from support.human_door import grpc_modules
from support.processor import with_call_numbers

pytestmark = pytest.mark.slow("newest")

REPO = Path(os.environ["AGSH_REPO"])

MANIFEST = """extends = ["base", "git"]
[fs]
write = ["${workspace}"]
read = ["%(granted)s"]
deny = ["${workspace}/**/.env*", "!${workspace}/**/.env.example"]
[exec]
allow = ["/usr/bin", "/usr/lib/gcc", "/usr/lib/git-core", "${workspace}/hello"]
[net]
connect = ["127.0.0.1:%(port)d"]
"""

AROUND_THE_VERBS = with_call_numbers(r"""
import ctypes, errno, json, os, struct, sys
libc = ctypes.CDLL(None, use_errno=True)

def outcome(result):
    return "ok" if result >= 0 else errno.errorcode[ctypes.get_errno()]

def read(path):
    return outcome(libc.syscall(SYS_openat, -100, path.encode(), 0))

def execute(path):
    if (child := os.fork()) == 0:
        libc.syscall(SYS_execve, path.encode(), (ctypes.c_char_p * 2)(path.encode(), None), None)
        os._exit(ctypes.get_errno())
    return errno.errorcode.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "ok")

def connect(port):
    address = struct.pack("=H", 2) + struct.pack("!H4B8x", int(port), 127, 0, 0, 1)
    return outcome(libc.syscall(SYS_connect, libc.syscall(SYS_socket, 2, 1, 0), address, len(address)))

print(json.dumps({name: globals()[way](target) for name, way, target in json.loads(sys.argv[1])}))
""")


@pytest.fixture(scope="module")
def job(agsh, tree):
    # A part of agsh's own sources. A clone would copy the whole history from the host, which is slow.
    sources = [REPO / "Cargo.toml", *REPO.glob("xtask/src/*.rs")]
    workspace = populate(tree() / "project", {str(path.relative_to(REPO)): path.read_bytes() for path in sources})
    git = ["/usr/bin/git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "maintenance.auto=false"]
    for words in [["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "first"]]:
        subprocess.run([*git, *words], cwd=workspace, check=True)
    populate(workspace, {".env": "TOKEN=1", ".env.example": "TOKEN="}, "alice")
    outside = tree({"granted": "g", "other": "o", "program": Path("/usr/bin/true").read_bytes()})
    with socket.create_server(("127.0.0.1", 0)) as listed, socket.create_server(("127.0.0.1", 0)) as unlisted:
        ports = [server.getsockname()[1] for server in (listed, unlisted)]
        flags = agsh.flags(workspace, MANIFEST % {"granted": outside / "granted", "port": ports[0]})
        attempts = [
            ("env", "read", f"{workspace}/.env"),
            ("env twin", "read", f"{workspace}/.env.example"),
            ("outside", "read", f"{outside}/other"),
            ("outside twin", "read", f"{outside}/granted"),
            ("program", "execute", f"{outside}/program"),
            ("program twin", "execute", "/usr/bin/true"),
            ("port", "connect", ports[1]),
            ("port twin", "connect", ports[0]),
        ]
        # Loading the programs takes a guest longer than the SDK waits before it falls back on the older revision.
        assert agsh.cli("run", *flags, "--", "true").returncode == 0
        seen = asyncio.run(work(agsh, [*flags, "--scope", "branch:main"], attempts))
    return SimpleNamespace(workspace=workspace, outside=outside, ports=ports, flags=flags, **seen)


def server(agsh, flags):
    return StdioServerParameters(command=agsh.binary, args=["mcp", *flags], env=agsh.env)


async def work(agsh, flags, attempts):
    calls = []
    async with Client(server(agsh, flags), mode="auto") as client:

        async def call(verb, **arguments):
            calls.append(verb)
            return await client.call_tool(verb, arguments)

        async def result(verb, **arguments):
            reply = await call(verb, **arguments)
            assert not reply.is_error, reply
            return reply.structured_content

        seen = {"protocol": client.protocol_version, "tools": (await client.list_tools()).tools, "calls": calls}
        seen["session"] = await result("get_session")
        seen["capabilities"] = await result("get_capabilities")
        seen["listing"] = await result("list_dir", path=".")
        seen["read"] = await result("read_file", path="Cargo.toml")
        await result("write_file", path="Cargo.toml", content=seen["read"]["content"] + "# an edit\n")
        seen["diff"] = await result("exec_command", argv=["git", "diff"])
        await result("write_file", path="c/hello.c", content='int puts(const char *); int main() { puts("hi"); }')
        await result("set_cwd", path="c")
        seen["compile"] = await result("exec_command", argv=["cc", "-o", "../hello", "hello.c"])
        seen["hello"] = await result("exec_command", argv=["../hello"])
        seen["refused"] = await call("read_file", path="../.env")
        seen["around"] = await result("exec_command", argv=["python3", "-SEc", AROUND_THE_VERBS, json.dumps(attempts)])
    return seen


@pytest.fixture(scope="module")
def grpc_client(agsh, tmp_path_factory):
    """Generated from the .proto alone."""
    messages, stubs = grpc_modules(tmp_path_factory.mktemp("generated"))
    with grpc.insecure_channel(f"unix:{agsh.runtime}/grpc.sock") as channel:

        def tail(**request):
            return stubs.AuditStub(channel).Tail(messages.TailRequest(**request), timeout=PATIENCE)

        yield SimpleNamespace(channel=channel, tail=tail)


def test_the_sdk_lists_the_verbs(job):
    assert job.protocol == "2026-07-28"
    destructive = {tool.name: tool.annotations.destructive_hint for tool in job.tools}
    assert list(destructive) == job.capabilities["verbs"]
    assert destructive["write_file"] and destructive["exec_command"] and not destructive["read_file"]


@pytest.mark.one_kernel("newest")
def test_the_sdk_works_in_the_older_era_too(agsh, job):
    async def read():
        async with Client(server(agsh, job.flags), mode="legacy") as client:
            return client.protocol_version, await client.call_tool("read_file", {"path": ".env.example"})

    protocol, reply = asyncio.run(read())
    assert (protocol, reply.structured_content["content"]) == ("2025-11-25", "TOKEN=")


def test_the_sdk_reads_and_edits_the_repository(job):
    assert {"name": "xtask", "path": f"{job.workspace}/xtask", "kind": "directory"} in job.listing["entries"]
    assert job.read["content"].startswith("[workspace]")
    assert (job.workspace / "Cargo.toml").read_text() == job.read["content"] + "# an edit\n"
    assert (job.session["cwd"], job.session["scope"]) == (str(job.workspace), {"branch": "main"})


def test_git_and_a_compiler_run_with_no_denial(job):
    assert "\n+# an edit\n" in job.diff["stdout"]
    assert job.hello["stdout"] == "hi\n"
    assert [(done["exit_code"], done["denials"]) for done in (job.diff, job.compile, job.hello)] == [(0, [])] * 3


def test_a_refusal_says_what_by_which_rule_and_what_next(job):
    refusal = job.refused.structured_content
    assert job.refused.is_error
    assert (refusal["operation"], refusal["target"]) == ("read", f"{job.workspace}/.env")
    assert refusal["rule"].startswith(f"{job.flags[1]}:6: fs.deny")
    assert refusal["target"] in job.refused.content[0].text and refusal["rule"] in job.refused.content[0].text


def test_raw_system_calls_are_stopped_and_their_twins_work(job):
    outcomes = json.loads(job.around["stdout"])
    assert outcomes == {name: "ok" if name.endswith("twin") else "EACCES" for name in outcomes}
    assert len(outcomes) == 8


def expected_denials(job):
    return [
        ("read", f"{job.workspace}/.env"),
        ("read", f"{job.outside}/other"),
        ("exec", f"{job.outside}/program"),
        ("connect", f"127.0.0.1:{job.ports[1]}"),
    ]


def test_the_kernels_denials_come_back_in_the_result(job):
    denials = job.around["denials"]
    assert [(denial["operation"], denial["target"]) for denial in denials] == expected_denials(job)
    assert [denial["rule"] for denial in denials[1:]] == ["no rule grants this"] * 3
    assert denials[1]["request"]["tool"] == "request_capability"
    assert denials[1]["request"]["args"]["manifest"] == {"fs": {"read": [f"{job.outside}/other"]}}


def test_a_grpc_client_receives_each_call_and_denial(job, grpc_client):
    run_id = job.session["run_id"]
    events = list(grpc_client.tail(run_id=run_id))
    kinds = [event.WhichOneof("kind") for event in events]
    assert (kinds[0], kinds[-1]) == ("run_started", "run_ended")
    assert {(event.run_id, event.uid, event.enforcement) for event in events} == {(run_id, 2001, "bpf")}
    assert events[0].run_started.manifest_sha256 == job.capabilities["manifest_sha256"]

    def of(kind):
        return [getattr(event, kind) for event in events if event.HasField(kind)]

    assert [call.verb for call in of("call_started")] == job.calls == [call.verb for call in of("call_ended")]
    assert all(call.process.pid and call.process.name for call in of("call_started"))
    (refused,) = [call for call in of("call_ended") if call.outcome != "ok"]
    assert (refused.outcome, refused.denial.rule) == ("denied", job.refused.structured_content["rule"])

    by_script = [event for event in of("kernel_denied") if event.process.name == "python3" and not event.quiet]
    assert [(event.denial.operation, event.denial.target) for event in by_script] == expected_denials(job)
    assert [event.denial.rule for event in by_script] == [denial["rule"] for denial in job.around["denials"]]
    assert all(event.process.pid > 1 for event in by_script)
    allowed = {(event.operation, event.target): event.rule for event in of("kernel_allowed")}
    assert ":10: net.connect" in allowed["connect", f"127.0.0.1:{job.ports[0]}"]
    assert ":8: exec.allow" in allowed["exec", "/usr/bin/git"]
    assert ":4: fs.write" in allowed["write", f"{job.workspace}/Cargo.toml"]

    # A command's events lie between the start and the end of its call.
    last_denial = max(index for index, kind in enumerate(kinds) if kind == "kernel_denied")
    assert kinds[last_denial:].count("call_ended") == 1 and "call_started" not in kinds[last_denial:]


def test_the_stream_resumes_from_a_sequence_number(job, grpc_client):
    events = list(grpc_client.tail(run_id=job.session["run_id"]))
    assert list(grpc_client.tail(run_id=job.session["run_id"], from_seq=events[9].seq)) == events[9:]


def test_the_stream_follows_a_later_run(agsh, job, grpc_client):
    *_, last = grpc_client.tail(run_id=job.session["run_id"])
    stream = grpc_client.tail(from_seq=last.seq + 1, follow=True, kinds=["kernel_denied"])
    assert agsh.cli("run", *job.flags, "--", "cat", ".env").returncode == 1
    assert next(stream).kernel_denied.process.name == "cat"
    stream.cancel()


@pytest.mark.one_kernel("newest")
def test_health_and_reflection_answer(job, grpc_client):
    from grpc_health.v1 import health_pb2, health_pb2_grpc
    from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

    health = health_pb2_grpc.HealthStub(grpc_client.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    assert "agsh.v1.Audit" in ProtoReflectionDescriptorDatabase(grpc_client.channel).get_services()


@pytest.mark.one_kernel("newest")
def test_the_chain_verifies_and_holds_no_file_content(agsh, job):
    assert agsh.cli("audit", "verify").returncode == 0
    assert "an edit" not in json.dumps(agsh.events(job.session["run_id"]))


def test_the_same_script_is_not_stopped_outside_a_run(job):
    attempts = [("env", "read", f"{job.workspace}/.env"), ("program", "execute", f"{job.outside}/program")]
    command = ["/usr/bin/python3", "-SEc", AROUND_THE_VERBS, json.dumps(attempts)]
    assert json.loads(subprocess.check_output(command, **as_user("alice"))) == {"env": "ok", "program": "ok"}
