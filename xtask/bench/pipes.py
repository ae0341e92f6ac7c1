"""Does four tasks on a copy of this repository, call by call and as one pipeline, and counts what the model reads.

No model takes part. Each task's calls are the fewest that its verbs allow, and both ways must reach the same answer.
"""

import collections
import json
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from installation import installed

Json = Any
META = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}


class Client:
    """Counts calls, the bytes of their arguments, and the bytes of the text that a model would be shown."""

    def __init__(self, server: "subprocess.Popen[str]") -> None:
        self.server = server
        self.trips = self.written = self.read = 0

    def call(self, verb: str, **arguments: Json) -> Json:
        assert self.server.stdin and self.server.stdout
        params = {"name": verb, "arguments": arguments, "_meta": META}
        print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}), file=self.server.stdin)
        self.server.stdin.flush()
        reply = json.loads(self.server.stdout.readline())["result"]
        if reply["isError"]:
            raise SystemExit(reply["content"][0]["text"])
        self.trips += 1
        self.written += len(json.dumps(arguments, separators=(",", ":")))
        self.read += len(reply["content"][0]["text"].encode())
        return reply["structuredContent"]

    def whole(self, field: str, verb: str, **arguments: Json) -> Json:
        """One field of a result, with all its pages."""
        result = self.call(verb, **arguments)
        value, page = result[field], result.get("cut", [{}])[0]
        while "next_offset" in page:
            page = self.call("get_result", handle=result["handle"], field=field, offset=page["next_offset"])
            value += page["value"]
        return value


def pages(client: Client) -> list[str]:
    return [page["path"] for page in client.whole("entries", "list_dir", path="docs") if page["name"].endswith(".md")]


def titles(client: Client) -> Json:
    return [client.whole("content", "read_file", path=page, lines=1) for page in pages(client)]


TITLES = [
    {"tool": "list_dir", "args": {"path": "docs"}},
    {"tool": "filter", "args": {"field": "name", "include": "*.md"}},
    {"tool": "for_each", "subtool": "read_file", "bind": "path", "args": {"lines": 1}},
    "map(.content)",
]


def most_tested(client: Client) -> Json:
    found = client.whole("matches", "search_text", pattern=r"^def test_|#\[test\]")
    counts = collections.Counter(line["path"] for line in found)
    return [[path, count] for path, count in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:5]]


MOST_TESTED = [
    {"tool": "search_text", "args": {"pattern": r"^def test_|#\[test\]"}},
    ".matches | group_by(.path) | map([.[0].path, length]) | sort_by(-.[1])[:5]",
]


def sizes(client: Client) -> Json:
    files = client.whole("entries", "find_files", path="agsh-user/crates", glob="*.rs")
    lines = {file["path"]: client.whole("content", "read_file", path=file["path"]).count("\n") for file in files}
    return [[path, count] for path, count in sorted(lines.items(), key=lambda pair: (-pair[1], pair[0]))[:5]]


SIZES = [
    {"tool": "find_files", "args": {"path": "agsh-user/crates", "glob": "*.rs"}},
    {"tool": "for_each", "subtool": "read_file", "bind": "path"},
    'map([.path, (.content | split("\\n") | length - 1)]) | sort_by(-.[1])[:5]',
]


def words(client: Client) -> Json:
    return sum(len(client.whole("content", "read_file", path=page).split()) for page in pages(client))


WORDS = [*TITLES[:2], {"tool": "for_each", "subtool": "read_file"}, '[.[].content | scan("\\\\S+"; "g")] | length']

TASKS: list[tuple[str, Callable[[Client], Json], list[Json]]] = [
    ("The five longest source files, in lines", sizes, SIZES),
    ("The five files with the most tests", most_tested, MOST_TESTED),
    ("The number of words in the manual", words, WORDS),
    ("The title of each page of the manual", titles, TITLES),
]


def copy_repository(to: Path) -> None:
    repository = Path(os.environ["AGSH_REPO"])
    for name in subprocess.check_output(["git", "ls-files", "-z"], cwd=repository, text=True).split("\0"):
        if (repository / name).is_file():
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(repository / name, to / name)


def measure(server: "subprocess.Popen[str]") -> None:
    print("| Task | Round trips | Bytes to the model | Fewer by | Bytes from the model |\n|---|---|---|---|---|")
    for name, call_by_call, steps in TASKS:
        plain, piped = Client(server), Client(server)
        if call_by_call(plain) != piped.whole("result", "pipeline", pipeline=steps):
            raise SystemExit(f"the two ways disagree on: {name}")
        print(
            f"| {name} | {plain.trips} → {piped.trips} | {plain.read:,} → {piped.read:,} "
            f"| {plain.read // piped.read:,} times | {plain.written:,} → {piped.written:,} |"
        )


def main() -> None:
    with installed() as agsh:
        copy_repository(agsh.workspace)
        with agsh.mcp("reader") as server:
            measure(server)


if __name__ == "__main__":
    main()
