"""Every kind of caller at every RPC, route and group of verbs, and what else takes several Unix users."""

import contextlib
import itertools
import json
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from support.agsh import Agsh, eventually, populate
from support.caller_table import APART, OPEN, ROUTES, RPCS, Row
from support.callers import CODES, DENIED, HIDDEN, OK, PEOPLE, SCOPES, STATUSES, UNKNOWN, Caller, acting_as, relayed
from support.human_door import Daemon, bearer, begin, grpc_modules, log_in, request, server_events
from support.mcp_client import Mcp
from support.mcp_http import call, serving_mcp
from support.probe import Probe

pytestmark = pytest.mark.one_kernel("oldest")

PLAIN = 'extends = ["base"]\nexec.allow = ["/usr/bin"]\nfs.write = ["${workspace}"]\n'
NETWORKED = PLAIN + 'net = { connect = ["127.0.0.0/8:*"], listen = ["127.0.0.1:0"] }\n'
TALKATIVE = NETWORKED + 'messages = { send = ["bob"], receive = ["alice", "root"] }\n'
# For runs that are only there to be killed or to ask: this tier compiles no table, which is slow in a guest.
QUICK = ["--enforcement", "landlock"]
WISHES = ["read_file", "write_file", "edit_file", "list_dir", "file_info", "find_files", "make_dir", "move_path"]
# A call from each group, and a field of its result. Every verb is behind the same check.
VERB_GROUPS = {
    "files": ("list_dir", {"path": "."}, "entries"),
    "processes": ("exec_command", {"argv": ["true"]}, "exit_code"),
    "network": ("open_socket", None, "socket"),
    "session": ("report", {"text": "a step"}, "call_id"),
    "composition": ("pipeline", {"pipeline": [{"tool": "list_dir", "args": {"path": "."}}]}, "result"),
    "authority": ("read_messages", {}, "messages"),
}


class World:
    """Services with TCP listeners, the callers, and whatever of alice's they try to reach."""

    def __init__(self, agsh, tree, stack):
        self.agsh, self.workspace, self.stack = agsh, tree(), stack
        self._numbers, self._victim = itertools.count(), None
        self.streams = []

        # It is older than the listeners, so its floor does not have them. It is paused while they are opened.
        self.earlier = stack.enter_context(Probe(agsh, self.workspace, NETWORKED))
        assert agsh.cli("pause", self.earlier.run_id, user="alice").returncode == 0
        self.earlier.begin("write('thawed')")
        agsh.stop(signal.SIGKILL)
        self.daemon = stack.enter_context(Daemon(agsh, "--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0"))
        self.local = {role: Caller(role, f"unix:{agsh.runtime}/grpc.sock") for role in PEOPLE}
        self.root = self.local["root"]
        [listed] = self.root.rpc("agsh.v1.Runs/List").runs
        [cgroup] = Path("/sys/fs/cgroup").glob(f"agsh*/{listed.run_id}")
        self.paused = listed.state, (cgroup / "cgroup.events").read_text(), (self.workspace / "thawed").exists()
        self.root.rpc("agsh.v1.Runs/Resume", run_id=listed.run_id)
        self.earlier.answer()

        self.root.rpc("agsh.v1.Identities/Add", user="alice", name="worker", kind="agent", tier="admin", autonomy=2)
        self.agent, self.expired = self.token(user="alice", identity="worker"), self.token(seconds=1)
        self.revoked, self.spare = self.token(), self.token(user="alice")
        self.root.rpc("agsh.v1.Identities/RevokeToken", id=self.revoked.id)
        self.tokens = {role: self.token(user=name, scopes=SCOPES) for role, name in PEOPLE.items()}
        self.local["other"].rpc("agsh.v1.Inbox/ChangeSenders", allow=["alice"])
        self.door = stack.enter_context(serving_mcp(agsh, self.workspace, TALKATIVE, "--identity", "worker"))
        self.run_id = self.door.run_id
        flags = agsh.flags(self.workspace, PLAIN + 'verbs = ["get_session", "request_capability"]')
        self.asker = stack.enter_context(Mcp(agsh.start("mcp", *flags, *QUICK, stderr=subprocess.DEVNULL)))
        self.asker_id, self._wishes = self.asker.result("get_session")["run_id"], itertools.combinations(WISHES, 2)
        eventually(lambda: request(self.daemon.http, "GET", "/api/v1/me", bearer(self.expired)).status == 401, "expiry")

        self.remote = {f"{role}'s token": self.visitor(role, self.tokens[role]) for role in PEOPLE if role != "root"}
        self.remote |= {
            "an expired token": self.visitor(UNKNOWN, self.expired),
            "a revoked token": self.visitor(UNKNOWN, self.revoked),
            "no token": self.visitor(UNKNOWN, None),
            "an agent's token": self.visitor(DENIED, self.agent),
            "a run with root's token": Caller(DENIED, *relayed(self.earlier, self.daemon), self.tokens["root"]),
        }
        self.lacking = {
            lacked: self.visitor("root", self.token(scopes=[scope for scope in SCOPES if scope != lacked]))
            for lacked in SCOPES
        }
        self.logins = {
            f"{role}'s login": self.visitor(role, self.tokens[role]) for role in ["user", "other", "approver"]
        }
        for caller in self.logins.values():
            caller.headers = log_in(self.daemon.http, caller.token)

    def token(self, **fields):
        issued = self.root.rpc("agsh.v1.Identities/IssueToken", **fields)
        return SimpleNamespace(secret=issued.secret, id=issued.token.id, scopes=list(issued.token.scopes))

    def call(self, verb, token=None, **arguments):
        """Calls a verb of alice's run. Gives the structured part of the result, or else the HTTP status."""
        reply = call(self.door, verb, arguments, Authorization=f"Bearer {self.door.token if token is None else token}")
        if reply.status != 200:
            return reply.status
        return json.loads(reply.text.rpartition("data: ")[2].splitlines()[0])["result"]["structuredContent"]

    def visitor(self, role, token):
        return Caller(role, self.daemon.grpc, self.daemon.http, token)

    def name(self):
        return f"name-{next(self._numbers)}"

    def victim(self):
        """A live run."""
        if self._victim not in [run.run_id for run in self.root.rpc("agsh.v1.Runs/List").runs]:
            flags = [*self.agsh.flags(self.workspace, PLAIN), *QUICK]
            run = self.stack.enter_context(
                self.agsh.start("run", *flags, "--", "sh", "-c", "echo $AGSH_RUN_ID; read x")
            )
            self._victim = run.stdout.readline().strip()
        return self._victim

    def identity(self):
        return self.root.rpc("agsh.v1.Identities/Add", user="alice", name=self.name(), kind="person").name

    def secret_fields(self):
        return {
            "user": "alice",
            "secret": {"name": self.name(), "origins": ["https://a.test"]},
            "value": b"7f3a9c51e2d8",
        }

    def secret(self):
        return self.root.rpc("agsh.v1.Secrets/Set", **self.secret_fields()).name

    def trigger(self):
        """One of alice's."""
        if not self.root.rpc("agsh.v1.Triggers/List", user="alice").triggers:
            self.leave("trigger", "add", "job", "--webhook", "--max-per-hour", 1000, "--", "true")
        return {"user": "alice", "name": "job"}

    def chat(self):
        if not Path("/var/lib/agsh/chats/2001.json").exists():
            self.leave("chat", "set", "--identity", "worker")
        return {"user": "alice"}

    def leave(self, command, action, *words):
        flags = self.agsh.flags(self.workspace, PLAIN + 'model = { url = "http://127.0.0.1:1", name = "none" }')
        done = self.agsh.cli(command, action, *flags, *QUICK, *words)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def bobs_inbox(self):
        return self.local["other"].rpc("agsh.v1.Inbox/Read")

    def letter(self):
        """The id of the one message that waits for bob."""
        waiting = self.bobs_inbox()
        return waiting[0].receipt.id if waiting else self.call("send_message", to="bob", text="hello")["id"]

    def ask(self):
        return self.asker.result("request_capability", manifest={"verbs": next(self._wishes)}, reason="r")

    def attended(self):
        """The id of a pending request, of a run at whose terminal alice is."""
        self.streams.append(self.local["user"].open("agsh.v1.Requests/Attend", run_id=self.asker_id))
        next(self.streams[-1])
        return self.request("pending")

    def request(self, status):
        """The id of a request that is pending or approved."""
        found = [asked.id for asked in self.root.rpc("agsh.v1.Requests/List").requests if asked.status == status]
        if not found and status == "approved":
            return self.root.rpc("agsh.v1.Requests/Approve", id=self.request("pending")).id
        return found[0] if found else self.ask()["id"]


@pytest.fixture(scope="module")
def world(agsh, tree, tmp_path_factory):
    grpc_modules(tmp_path_factory.mktemp("generated"))
    with contextlib.ExitStack() as stack:
        yield World(agsh, tree, stack)


def check(world, row, callers, attempt):
    """Has each caller try, and so does root with a token that has every scope but the one needed."""
    callers = callers | ({"a token without the scope": world.lacking[row.scope]} if row.scope in SCOPES else {})
    verdicts, fields = {}, None
    for name, caller in callers.items():
        fields = row.fields(world) if fields is None else fields
        verdict, answer = attempt(caller, fields)
        verdicts[name] = HIDDEN if verdict == OK and not row.shows(world, answer) else verdict
        # What was let through may have used the thing up.
        fields = None if verdicts[name] == OK else fields
    assert verdicts == {name: row.expect(caller) for name, caller in callers.items()}


def test_the_tables_have_every_rpc_and_route(world):
    assert health_pb2 and reflection_pb2, "importing them makes their messages known"

    def reflect(**question):
        return world.root.rpc("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", **question)[0]

    served = set()
    for service in reflect(list_services="").list_services_response.service:
        [encoded] = reflect(file_containing_symbol=service.name).file_descriptor_response.file_descriptor_proto
        file = FileDescriptorProto.FromString(encoded)
        served |= {f"{file.package}.{each.name}/{method.name}" for each in file.service for method in each.method}
    # The older version of reflection is served too, but this one does not list it.
    assert served | {"grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"} == set(RPCS)
    assert set(world.remote["user's token"].route("GET", "/api/v1/routes").body) == {*ROUTES, *OPEN, *APART}


@pytest.mark.parametrize("name", RPCS)
def test_each_caller_at_each_rpc(world, name):
    def attempt(caller, fields, is_first=True):
        try:
            return OK, caller.rpc(name, **fields)
        except grpc.RpcError as error:
            # A connection that has never been let in is closed after a time, whatever it is doing.
            if is_first and caller.role not in PEOPLE and error.code() == grpc.StatusCode.UNAVAILABLE:
                return attempt(caller, fields, is_first=False)
            if RPCS[name].let_through and RPCS[name].let_through in error.details():
                return OK, None
            return CODES.get(error.code(), error), None

    check(world, RPCS[name], world.local | world.remote, attempt)
    # gRPC's threads must be idle when a later test forks.
    while world.streams:
        world.streams.pop().cancel()


@pytest.mark.parametrize("route", ROUTES)
def test_each_caller_at_each_route(world, route):
    method, path = route.split()

    def attempt(caller, fields):
        body = {"token": caller.token.secret if caller.token else ""} if path.endswith("login") else {}
        reply = caller.route(
            method, path.format(id="".join(fields.values()), other=world.run_id), body if method == "POST" else None
        )
        return STATUSES.get(reply.status, reply), reply.body

    check(world, ROUTES[route], world.remote | world.logins, attempt)


def test_each_caller_at_the_routes_for_chat_and_webhooks(world):
    # A turn with no message is refused only after its caller has been let in.
    chatting = Row("chat", set(PEOPLE))
    for path in ["/", "/chat/stream"]:
        attempt = lambda caller, _, path=path: ({**STATUSES, 400: OK}[caller.route("POST", path, {}).status], None)  # noqa: E731
        check(world, chatting, world.remote, attempt)
    secret = SimpleNamespace(secret=world.leave("trigger", "add", "hook", "--webhook", "--", "true"))
    callers = world.remote | {"its secret": world.visitor(OK, secret)}
    callers["a run with its secret"] = Caller(DENIED, *relayed(world.earlier, world.daemon), secret)
    statuses = {name: caller.route("POST", "/hooks/2001/hook", {}).status for name, caller in callers.items()}
    runs = {name: 403 for name in callers if name.startswith("a run")}
    assert statuses == dict.fromkeys(callers, 401) | runs | {"its secret": 202}
    world.root.rpc("agsh.v1.Triggers/Remove", user="alice", name="hook")


@pytest.mark.parametrize("group", VERB_GROUPS)
def test_each_caller_at_each_group_of_verbs(world, group):
    verb, arguments, field = VERB_GROUPS[group]
    let_in = {"the run": world.door.token, "its agent": world.agent.secret}
    refused = {role: token.secret for role, token in world.tokens.items()}
    refused |= {"expired": world.expired.secret, "revoked": world.revoked.secret, "none": ""}
    with socket.create_server(("127.0.0.1", 0)) as server:
        arguments = {"address": f"127.0.0.1:{server.getsockname()[1]}"} if arguments is None else arguments
        answers = {name: world.call(verb, token, **arguments) for name, token in (let_in | refused).items()}
    verdicts = {name: answer if isinstance(answer, int) else field in answer for name, answer in answers.items()}
    assert verdicts == dict.fromkeys(let_in, True) | dict.fromkeys(refused, 401)


def test_the_agent_doors_socket_greets_a_run_and_no_person(world):
    path = str(world.agsh.runtime / "door/agent.sock")
    greeting = world.earlier.value("s.recv(999)[4:].hex()", after=f"s = socket.socket(1); s.connect({path!r})")
    # MessagePack for {"Ok": null}.
    assert bytes.fromhex(greeting) == b"\x81\xa2Ok\xc0"
    for name in PEOPLE.values():
        with socket.socket(socket.AF_UNIX) as door:
            with acting_as(name):
                door.connect(path)
            assert b"this door is for runs" in door.recv(999)


def test_the_page_itself_is_open_to_all(world):
    assert {world.remote["no token"].route("GET", path).status for path in OPEN.values()} == {200}


def test_the_stream_tells_each_only_what_is_theirs_to_know(world):
    last = world.root.rpc("agsh.v1.Audit/Tail", run_id=world.asker_id)[-1].seq
    world.ask()
    told = {}
    for role in ["user", "other", "auditor", "approver"]:
        headers = {**bearer(world.tokens[role]), "Last-Event-ID": str(last)}
        with begin(world.daemon.http, "GET", "/api/v1/stream", headers) as stream:
            # An event of their own marks the end.
            mark, told[role] = world.token(user=PEOPLE[role]), set()
            for name, data in server_events(stream):
                told[role] |= {name} if name == "requests" or data.get("run_id") == world.asker_id else set()
                if data.get("token", {}).get("id") == mark.id:
                    break
    both = {"event", "requests"}
    assert told == {"user": both, "other": set(), "auditor": both, "approver": {"requests"}}


def test_a_frozen_run_stays_so_while_the_services_are_replaced(world):
    state, cgroup_events, has_gone_on = world.paused
    assert (state, "frozen 1" in cgroup_events, has_gone_on) == ("paused", True, False)
    assert (world.workspace / "thawed").exists()
    steps = [(event["kind"], event["by"]) for event in world.agsh.events(world.earlier.run_id) if "by" in event]
    assert steps == [("run_paused", "alice"), ("run_resumed", "root")]


def test_the_floor_keeps_a_new_run_from_the_listeners_that_its_manifest_grants(world):
    with socket.create_server(("127.0.0.1", 0)) as server:
        other = f"127.0.0.1:{server.getsockname()[1]}"
        assert "socket" in world.call("open_socket", address=other)
    for address in [world.daemon.grpc, urlsplit(world.daemon.http).netloc]:
        refusal = world.call("open_socket", address=address)
        assert "are for people" in refusal["message"] and "request" not in refusal
    assert world.earlier.attempt("socket.socket(1).connect('/run/agsh/grpc.sock')") == "EACCES"


def test_a_listener_on_every_address_is_denied_at_this_hosts_addresses_only(agsh, tree):
    home = tree()
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -out cert -keyout key"
    subprocess.run(["openssl", *make.split()], cwd=home, check=True, capture_output=True)
    subprocess.run(["busybox", "ip", "address", "add", "192.0.2.7/32", "dev", "lo"], check=True)
    moved = Agsh(home, home)
    with Daemon(moved, "--http", "0.0.0.0:7878", "--tls-cert", home / "cert", "--tls-key", home / "key"):
        flags = moved.flags(tree(), 'net.connect = ["0.0.0.0/0:*"]')
        verdicts = {"192.0.2.7:7878": 1, "192.0.2.8:7878": 0}
        assert {to: moved.cli("why", *flags, "connect", to).returncode for to in verdicts} == verdicts
    subprocess.run(["busybox", "ip", "address", "del", "192.0.2.7/32", "dev", "lo"], check=True)


def test_a_token_has_the_groups_that_its_user_has_now(world):
    groups, dave = Path("/etc/group"), world.remote["approver's token"]
    before = groups.read_text()
    assert dave.route("GET", "/api/v1/me").body["approves"]
    groups.write_text(before.replace("2101:dave", "2101:"))
    approves = dave.route("GET", "/api/v1/me").body["approves"]
    groups.write_text(before)
    assert not approves


def test_runs_of_two_users_talk_with_roots_shared_agent_and_gain_nothing(world):
    agsh, home = world.agsh, Path("/home/bob")
    world.root.rpc("agsh.v1.Identities/Add", name="courier", kind="agent")
    manifest = PLAIN + 'messages = { send = ["alice"], receive = ["alice"] }'
    home.chmod(0o700)
    workspace = populate(home / "project", {}, "bob")
    with Mcp(
        agsh.start("mcp", *agsh.flags(workspace, manifest)[:4], *QUICK, "--identity", "courier", user="bob")
    ) as bobs:
        run_id = bobs.result("get_session")["run_id"]
        assert "id" in world.call("send_message", to="bob", run_id=run_id, text="ping")
        [message] = bobs.result("read_messages")["messages"]
        assert (message["from"], message["run_id"], message["text"]) == ("alice", world.run_id, "ping")
        # Alice's run does not list bob as a sender, nor is her inbox open to him.
        for run in [world.run_id, None]:
            assert bobs.refusal("send_message", to="alice", run_id=run, text="pong")["operation"] == "message"
    home.chmod(0o755)
    assert [event["kind"] for event in agsh.events(run_id, user="bob") if "message" in event["kind"]] == [
        "message_read"
    ]
    assert agsh.events(run_id, user="alice") == []
    assert agsh.events(run_id)[0]["identity"] == "courier"
