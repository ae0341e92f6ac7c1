"""Tries a limit from both sides, with each of agsh's processes under a cap on memory and time."""

import contextlib

import grpc

from support.agsh import PATIENCE, populate
from support.human_door import grpc_modules

KIB, MIB = 1 << 10, 1 << 20
DATA_BYTES = 512 * MIB
CPU_SECONDS = 30


def capped(agsh):
    """The services and the runs inherit the caps from the command that starts them."""
    script = f'#!/bin/sh\nexec prlimit --data={DATA_BYTES} --cpu={CPU_SECONDS} --core=0 {agsh.binary} "$@"\n'
    agsh.binary = str(populate(agsh.scratch, {"capped": script}) / "capped")
    return agsh


def both_sides(limit, attempt, said):
    """`attempt(size)` gives the text of a refusal, or None."""
    assert (said_at_it := attempt(limit)) is None, said_at_it
    assert said in (attempt(limit + 1) or "it was taken")


def fill(limit, add, said):
    """`add(number)` adds one more of something, and gives the text of a refusal, or None."""
    assert [refusal for number in range(limit) if (refusal := add(number))] == []
    assert said in (add(limit) or "it was taken")


def complaint(done):
    """Of a command. One that met a cap has died by a signal."""
    assert done.returncode in (0, 1, 2, 125), done.stderr
    return done.stderr if done.returncode else None


def refusal(reply):
    """Of a verb."""
    return reply["structuredContent"]["message"] if reply.get("isError") else None


class Door:
    """The local gRPC socket, which takes hundreds of calls far sooner than the command line would."""

    def __init__(self, agsh):
        agsh.runs()
        self.messages, self.stubs = grpc_modules(agsh.scratch)
        self.address = f"unix:{agsh.runtime}/grpc.sock"

    @contextlib.contextmanager
    def method(self, service, name, request):
        """A function that takes the request's fields, and gives the text of a refusal, or None."""

        def call(**fields):
            try:
                getattr(stub, name)(getattr(self.messages, request)(**fields), PATIENCE)
            except grpc.RpcError as error:
                return f"{error.code().name}: {error.details()}"
            return None

        with grpc.insecure_channel(self.address) as channel:
            stub = getattr(self.stubs, f"{service}Stub")(channel)
            yield call
