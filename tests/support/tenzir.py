"""A real Tenzir on loopback, which receives events over OTLP."""

import json
import os
import signal
import socket
import subprocess

from support.agsh import PATIENCE


class Tenzir:
    """Its engine alone, which starts no node and has no token for its makers' platform."""

    def __init__(self, directory):
        self.directory, self.outputs = directory, []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"

    def command(self, pipeline, **options):
        env = {"HOME": str(self.directory), "TMPDIR": str(self.directory), "PATH": "/usr/bin"}
        return subprocess.Popen([os.environ["AGSH_TENZIR"], pipeline], cwd=self.directory, env=env, **options)

    def start(self, then=""):
        self.outputs.append(self.directory / f"{len(self.outputs)}.jsonl")
        source = f'accept_otlp "{self.address}", transport="grpc", schema="record"'
        with self.outputs[-1].open("w") as output:
            sink = "to_stdout { write_ndjson strip_null_fields=true }"
            pipeline = f"{source}\nthis = body.string_value.parse_json(raw=true)\n{then}\n{sink}"
            self.process = self.command(pipeline, stdin=subprocess.DEVNULL, stdout=output)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(PATIENCE)

    def events(self):
        for path in self.outputs:
            with path.open() as lines:
                yield from map(json.loads, lines)
