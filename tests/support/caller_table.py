"""Who may use each RPC and route of the human door. The run, request and secret in question are alice's, and the inbox
is bob's. A `world` is that of tests/guest/test_callers.py.
"""

from collections.abc import Callable
from dataclasses import dataclass

from support.callers import DENIED, HIDDEN, OK, PEOPLE

EVERYONE = set(PEOPLE)
OWNERS = {"user", "root"}
READERS = OWNERS | {"auditor"}
APPROVERS = {"approver", "root"}
LOCAL = "no scope will do"


@dataclass
class Row:
    """`who` may do it, and the other people are told `otherwise`."""

    scope: str | None
    who: set
    # Makes the request's fields, or a route's `id`.
    fields: Callable = lambda world: {}
    # Whether an answer holds what is alice's.
    shows: Callable = lambda world, answer: True
    otherwise: str = HIDDEN
    # Words of an error that only a caller who is let through gets.
    let_through: str | None = None

    def expect(self, caller):
        if caller.role not in PEOPLE:
            return caller.role
        if not caller.is_local and self.scope and self.scope not in caller.token.scopes:
            return DENIED
        return OK if caller.role in self.who else self.otherwise


def the_run(world):
    return {"run_id": world.run_id}


def for_alice(world):
    return {"user": "alice"}


def names_the_run(world, answer):
    return world.run_id in str(answer)


def alices(fields=for_alice, scope=LOCAL):
    return Row(scope, OWNERS, fields, otherwise=DENIED)


VICTIM = Row("runs:control", OWNERS, lambda world: {"run_id": world.victim()})
REQUESTS = Row(
    "requests:read",
    READERS | APPROVERS,
    lambda w: w.request("pending") and {},
    lambda w, answer: w.asker_id in str(answer),
)
DECIDING = Row("requests:decide", APPROVERS, lambda world: {"id": world.request("pending")}, otherwise=DENIED)
REVOKING = Row("requests:decide", APPROVERS | OWNERS, lambda world: {"id": world.request("approved")})
RPCS = {
    "agsh.v1.Audit/Tail": Row(
        "events:read", READERS, lambda w: {**the_run(w), "kinds": ["run_started"]}, names_the_run
    ),
    "agsh.v1.Audit/TailOcsf": Row(
        "events:read", READERS, lambda w: {**the_run(w), "kinds": ["run_started"]}, names_the_run
    ),
    "agsh.v1.Audit/Verify": Row("events:read", EVERYONE),
    "agsh.v1.Audit/Attest": Row("events:read", READERS, the_run, let_through="has not ended yet"),
    "agsh.v1.Audit/Status": Row("events:read", EVERYONE),
    "agsh.v1.Runs/List": Row("runs:read", OWNERS, shows=names_the_run),
    "agsh.v1.Runs/Pause": Row("runs:control", OWNERS, the_run),
    "agsh.v1.Runs/Resume": Row("runs:control", OWNERS, the_run),
    "agsh.v1.Runs/Kill": VICTIM,
    "agsh.v1.Identities/Genesis": Row(LOCAL, EVERYONE),
    "agsh.v1.Identities/Add": alices(lambda w: {"user": "alice", "name": w.name(), "kind": "person"}),
    "agsh.v1.Identities/List": alices(),
    "agsh.v1.Identities/Remove": alices(lambda w: {"user": "alice", "name": w.identity()}),
    "agsh.v1.Identities/IssueToken": alices(),
    "agsh.v1.Identities/ListTokens": alices(),
    "agsh.v1.Identities/RevokeToken": Row(LOCAL, OWNERS, lambda w: {"id": w.spare.id}),
    "agsh.v1.Inbox/Send": Row("messages:write", OWNERS, lambda w: {**the_run(w), "text": "hello"}),
    "agsh.v1.Inbox/Read": Row("messages:read", {"other"}, lambda w: w.letter() and {}, names_the_run),
    "agsh.v1.Inbox/Acknowledge": Row(
        "messages:read", {"other"}, lambda w: {"ids": [w.letter()]}, lambda w, _: not w.bobs_inbox()
    ),
    "agsh.v1.Inbox/ListSenders": Row("messages:read", {"other"}, shows=lambda _, answer: "alice" in answer.users),
    "agsh.v1.Inbox/ChangeSenders": Row(
        "messages:write", {"other"}, lambda _: {"allow": ["root"]}, lambda _, answer: "alice" in answer.users
    ),
    "agsh.v1.Secrets/Set": alices(lambda w: w.secret_fields(), "secrets:write"),
    "agsh.v1.Secrets/List": alices(scope="secrets:read"),
    "agsh.v1.Secrets/Remove": alices(lambda w: {"user": "alice", "name": w.secret()}, "secrets:write"),
    "agsh.v1.Secrets/Lend": Row(
        LOCAL, {"user"}, lambda w: {**the_run(w), "secrets": [{}]}, let_through="in the secret"
    ),
    "agsh.v1.Secrets/Supply": Row(LOCAL, {"user"}, lambda w: {**the_run(w), "name": "unlent"}, let_through="lent"),
    "agsh.v1.Requests/Attend": Row(LOCAL, {"user"}, lambda w: {**the_run(w), "first_only": True}),
    "agsh.v1.Requests/Answer": Row(LOCAL, {"user"}, lambda w: {"id": w.attended()}, let_through="the answer must be"),
    "agsh.v1.Requests/List": REQUESTS,
    "agsh.v1.Requests/Approve": DECIDING,
    "agsh.v1.Requests/Refuse": DECIDING,
    "agsh.v1.Requests/Revoke": REVOKING,
    "agsh.v1.Tools/List": alices(scope="requests:read"),
    "agsh.v1.Tools/Accept": Row("requests:decide", OWNERS, for_alice, otherwise=DENIED, let_through="no server offers"),
    "agsh.v1.Tools/Forget": Row("requests:decide", OWNERS, for_alice, otherwise=DENIED, let_through="has pins"),
    # Those who may ask are told that they have left no such warrant.
    "agsh.v1.Triggers/Add": Row(LOCAL, set()),
    "agsh.v1.Triggers/List": alices(scope="triggers:read"),
    "agsh.v1.Triggers/Fire": alices(lambda w: w.trigger(), "triggers:write"),
    "agsh.v1.Triggers/Remove": alices(lambda w: w.trigger(), "triggers:write"),
    "agsh.v1.Chat/Set": Row(LOCAL, set()),
    "agsh.v1.Chat/Get": alices(lambda w: w.chat(), "chat"),
    "agsh.v1.Chat/Remove": alices(lambda w: w.chat(), "triggers:write"),
    "grpc.health.v1.Health/Check": Row(None, EVERYONE),
    "grpc.health.v1.Health/Watch": Row(None, EVERYONE, lambda _: {"first_only": True}),
    "grpc.reflection.v1.ServerReflection/ServerReflectionInfo": Row(None, EVERYONE, lambda _: {"list_services": ""}),
    "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": Row(
        None, EVERYONE, lambda _: {"list_services": ""}
    ),
}
# These two hold nothing but the page.
OPEN = {"GET /": "/", "GET /assets/{name}": "/assets/main.js"}
# These have a test of their own.
APART = {"POST /", "POST /chat/stream", "POST /hooks/{uid}/{name}"}
ROUTES = {
    "POST /api/v1/login": Row(None, EVERYONE),
    "GET /api/v1/me": Row(None, EVERYONE),
    "GET /api/v1/routes": Row(None, EVERYONE),
    # Either of two scopes opens it. What it then tells each has a test of its own.
    "GET /api/v1/stream": Row(None, EVERYONE),
    "GET /api/v1/runs": Row("runs:read", READERS, shows=names_the_run),
    "GET /api/v1/runs/{id}": Row("runs:read", READERS, the_run, names_the_run),
    "GET /api/v1/runs/{id}/events": Row("events:read", READERS, the_run, names_the_run),
    "GET /api/v1/runs/{id}/diff/{other}": Row("events:read", READERS, the_run, names_the_run),
    "GET /api/v1/runs/{id}/changes": Row("changes:read", OWNERS, the_run, names_the_run),
    "GET /metrics": Row("metrics:read", {"auditor", "root"}, otherwise=DENIED),
    "POST /api/v1/runs/{id}/pause": Row("runs:control", OWNERS, the_run),
    "POST /api/v1/runs/{id}/resume": Row("runs:control", OWNERS, the_run),
    "POST /api/v1/runs/{id}/kill": VICTIM,
    "GET /api/v1/requests": REQUESTS,
    "POST /api/v1/requests/{id}/approve": DECIDING,
    "POST /api/v1/requests/{id}/refuse": DECIDING,
    "POST /api/v1/requests/{id}/revoke": REVOKING,
    "GET /api/v1/chat": Row("chat", {"user"}, lambda w: w.chat() and {}),
    # Last, since it ends the logins.
    "POST /api/v1/logout": Row(None, EVERYONE),
}
