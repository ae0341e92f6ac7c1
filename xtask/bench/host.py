"""The figures that need more than one processor, or more work than a guest can do. Keep the machine otherwise idle."""

import contextlib
import functools
import http.server
import json
import os
import random
import re
import ssl
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from pipes import Client

import latency
import undo
from effort import amount
from figures import Figure, Sheet
from installation import Installation, installed

MIB = 1 << 20
DOWNLOAD_MIB = amount(1024)
PIECE = random.Random(1).randbytes(MIB)
FAN_OUT = [
    {"tool": "get_session"},
    f"[range({amount(1000)}) | {{text: tostring}}]",
    {"tool": "for_each", "subtool": "report", "bind": "text"},
    "length",
]


class Download(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(DOWNLOAD_MIB * MIB))
        self.end_headers()
        for _ in range(DOWNLOAD_MIB):
            self.wfile.write(PIECE)

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextlib.contextmanager
def https_server(agsh: Installation) -> Iterator[tuple[str, str]]:
    """Gives its URL, and the certificate to trust."""
    key, certificate = f"{agsh.top}/key.pem", f"{agsh.top}/certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    agsh.output([*request, "-subj", "/CN=bench", *extensions])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.HTTPServer(("127.0.0.1", 0), Download) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


def proxy(agsh: Installation, sheet: Sheet) -> None:
    with https_server(agsh) as (url, certificate):
        (agsh.top / "home/etc").mkdir(parents=True)
        (agsh.top / "home/etc/host.toml").write_text(f'version = 1\negress.ca_file = "{certificate}"')
        agsh.cli("secret", "set", "key", "--origin", url, *agsh.user, stdin="ghp_0123456789abcdefghijABCDEFGHIJ012345")
        curl = ["curl", "--fail", "--silent", "--show-error", "-o", "/dev/null", "-w", "%{time_total}", f"{url}/file"]
        ways = [[*curl, "--cacert", certificate]]
        for name, secret in [("plain", ""), ("secret", 'secret = "key"')]:
            manifest = agsh.top / f"{name}.toml"
            manifest.write_text(f'version = 1\nextends = ["engineer"]\n[[net.http]]\nurl = "{url}/**"\n{secret}')
            ways.append(agsh.command("run", "--manifest", str(manifest), "--", *curl))
        rounds = [[1000 * float(agsh.output(way)) for way in ways] for _ in range(amount(7))]
    direct, plain, scrubbed = map(statistics.median, zip(*rounds, strict=True))
    sheet.add(Figure("1 GiB through the proxy", plain, "direct", direct, "ms", 2))
    sheet.add(Figure("1 GiB through the proxy, scrubbed", scrubbed, "direct", direct, "ms", 2))


def milliseconds(times: int, work: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - began)

    return statistics.median(once() for _ in range(amount(times)))


def log(agsh: Installation, sheet: Sheet) -> None:
    true = agsh.command("run", "--role", "engineer", "--", "true")
    with agsh.mcp("engineer") as server:
        client = Client(server)

        def measure(events: int) -> list[float]:
            while json.loads(agsh.cli("audit", "status", "--json"))["head_seq"] < amount(events, 10):
                client.call("pipeline", pipeline=FAN_OUT)
            start = milliseconds(41, lambda: agsh.output(true))
            run_id = json.loads(agsh.cli("ps", "--all", "--json"))[-1]["run_id"]
            return [
                1000 * milliseconds(2001, lambda: client.call("report", text="a step")),
                start,
                milliseconds(41, lambda: agsh.cli("audit", "tail", "--run", run_id)),
                milliseconds(5, lambda: agsh.cli("audit", "verify")),
            ]

        small, large = measure(100_000), measure(1_000_000)
    works = [
        ("A call", "µs", 1.25),
        ("A start", "ms", 1.25),
        ("`audit tail --run`", "ms", 1.25),
        ("`audit verify`", "ms", 12.5),
    ]
    for (what, unit, bound), ours, theirs in zip(works, large, small, strict=True):
        sheet.add(Figure(f"{what}, with a million events", ours, "with 100,000", theirs, unit, bound))
    searches(agsh, sheet)


def searches(agsh: Installation, sheet: Sheet) -> None:
    """Each filter picks a few events out of the whole log."""
    with agsh.mcp("engineer", "--scope", "team:red") as server:
        Client(server).call("file_info", path="/usr/bin/env")
    first_end = agsh.cli("audit", "tail", "--json", "--kind", "run_ended").splitlines()[0]
    moment = datetime.fromisoformat(json.loads(first_end)["time"])
    filters = {
        "time": ["--since", moment.isoformat(), "--until", (moment + timedelta(milliseconds=100)).isoformat()],
        "kind": ["--kind", "run_started"],
        "user": ["--user", "0"],
        "label": ["--label", "team:red"],
        "target": ["--target", "/usr/bin/env"],
    }
    for name, flags in filters.items():
        took = milliseconds(11, functools.partial(agsh.cli, "audit", "tail", *flags))
        sheet.add(Figure(f"`audit tail` by {name}, in a million events", took, "the budget", 1000, "ms", 1))


def churn(agsh: Installation, sheet: Sheet) -> None:
    def use_after(runs: int) -> tuple[float, int]:
        for _ in range(amount(runs)):
            agsh.output(agsh.command("run", "--role", "engineer", "--", "true"))
        time.sleep(amount(1, 0))
        enforcer = agsh.enforcer()
        children = Path(f"/proc/{enforcer}/task/{enforcer}/children").read_text().split()
        statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in (enforcer, *children))
        # The size of a table of descriptors never shrinks, and anyone may read it.
        memory, descriptors = (sum(map(int, re.findall(rf"{key}:\s+(\d+)", statuses))) for key in ("RssAnon", "FDSize"))
        return memory / 1024, descriptors

    before, after = use_after(1000), use_after(9000)
    sheet.add(Figure("The services' heap after 10,000 runs", after[0], "after 1,000", before[0], "MiB", 1.1))
    sheet.add(Figure("Their room for descriptors after 10,000 runs", after[1], "after 1,000", before[1], "", 1))


def main() -> None:
    sheet = Sheet(Path(os.environ["AGSH_FIGURES"]))
    benchmarks = {
        "host-start": latency.start,
        "mcp": latency.read_file,
        "proxy": proxy,
        "log": log,
        "churn": churn,
        "undo": undo.measure,
    }
    for name in sys.argv[1:]:
        with installed() as agsh:
            benchmarks[name](agsh, sheet)


if __name__ == "__main__":
    main()
