"""Writers race on one file, and are killed while they write. Nothing that was answered ok may be lost."""

import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.agsh import PATIENCE, eventually, is_alive
from support.mcp_client import Mcp

MANIFEST = 'extends = ["engineer"]'
# No new file can be made, so `a` is written in place.
ONE_FILE = 'extends = ["reader"]\nfs.write = ["a"]'
EITHER_WAY = pytest.mark.parametrize(
    ("way", "manifest"), [("replaced", MANIFEST), ("in place", ONE_FILE)], ids=["replaced", "in_place"]
)


def start(agsh, root, manifest=MANIFEST):
    return Mcp(agsh.start("mcp", *agsh.flags(root, manifest)))


def slots(count):
    return "".join(f"slot {number} empty\n" for number in range(count))


def filling(number):
    return {"path": "a", "edits": [{"old": f"slot {number} empty\n", "new": f"slot {number} filled\n"}]}


def fill(mcp, numbers):
    """Returns the slots whose edit answered ok. Any other must say that the file changed."""
    filled = set()
    for number in numbers:
        reply = mcp.call("edit_file", **filling(number))
        if reply.get("isError"):
            assert "the file changed" in reply["structuredContent"]["message"], reply
        else:
            filled.add(number)
    return filled


def filled_in(path):
    return {int(line.split()[1]) for line in path.read_text().splitlines() if line.endswith(" filled")}


def begin(mcp, verb, **arguments):
    return mcp.begin("tools/call", {"name": verb, "arguments": arguments})


@EITHER_WAY
def test_runs_that_edit_one_file_lose_no_edit(agsh, tree, seed, figure, way, manifest):
    runs, count = 4, 600
    root = tree({"a": slots(count)})
    numbers = random.Random(seed).sample(range(count), count)

    def work(share):
        with start(agsh, root, manifest) as mcp:
            return fill(mcp, numbers[share::runs])

    with ThreadPoolExecutor(runs) as pool:
        answered = set().union(*pool.map(work, range(runs)))
    figure(f"edits by {runs} runs that answered ok ({way})", len(answered))
    figure(f"edits by {runs} runs that were lost ({way})", len(answered - filled_in(root / "a")))
    assert filled_in(root / "a") == answered == set(numbers)
    assert os.listdir(root) == ["a"]


@EITHER_WAY
def test_edits_and_writes_at_once_end_as_if_they_took_turns(agsh, tree, seed, figure, way, manifest):
    rounds, choose, root = 100, random.Random(seed), tree({"a": slots(1)})
    with start(agsh, root, manifest) as mcp:
        for number in range(rounds):
            contents = [slots(1) + f"{letter}{number}\n" * choose.randrange(1, 20_000) for letter in "xy"]
            calls = [("write_file", {"path": "a", "content": content}) for content in contents]
            calls.append(("edit_file", {"path": "a", "edits": [{"old": "slot 0", "new": "slot 0 edited"}]}))
            for verb, arguments in choose.sample(calls, len(calls)):
                begin(mcp, verb, **arguments)
            assert not any(mcp.receive()["result"]["isError"] for _ in calls)
            assert (root / "a").read_text().replace(" edited", "", 1) in contents, number
    figure(f"rounds of two writes and an edit at once ({way})", rounds)


@contextlib.contextmanager
def appender(path, seed, lines_for_each_open):
    """A person's program, which takes no lock. Gives the list of the lines that it wrote."""
    choose, lines, stop = random.Random(seed), [], threading.Event()

    def append():
        while not stop.is_set():
            with open(path, "ab", buffering=0) as file:
                for _ in range(lines_for_each_open):
                    lines.append(f"person {len(lines)}")
                    file.write(f"{lines[-1]}\n".encode())
                    if lines_for_each_open > 1:
                        time.sleep(choose.uniform(0, 0.002))
            time.sleep(choose.uniform(0, 0.003))

    with ThreadPoolExecutor(1) as pool:
        appending = pool.submit(append)
        try:
            yield lines
        finally:
            stop.set()
        appending.result()


@EITHER_WAY
@pytest.mark.parametrize("lines_for_each_open", [1, 5])
def test_edits_beside_an_appender_lose_neither(agsh, tree, seed, figure, way, manifest, lines_for_each_open):
    count = 200
    root = tree({"a": slots(count)})
    with start(agsh, root, manifest) as mcp, appender(root / "a", seed, lines_for_each_open) as lines:
        answered = fill(mcp, range(count))
    kept = [line for line in (root / "a").read_text().splitlines() if not line.startswith("slot ")]
    case = f"({way}, {lines_for_each_open} for each open)"
    figure(f"edits beside an appender that answered ok {case}", len(answered))
    figure(f"lines appended beside edits {case}", len(lines))
    figure(f"appended lines that were lost {case}", len(set(lines) - set(kept)))
    assert sorted(kept) == sorted(lines)
    assert filled_in(root / "a") == answered and len(answered) > count / 2


def temporary_names(root):
    return [name for name in os.listdir(root) if name.startswith(".agsh-")]


def is_being_written(root):
    with open(root / "a", "rb") as file:
        first = os.pread(file.fileno(), 1, 0)
        return first != os.pread(file.fileno(), 1, os.fstat(file.fileno()).st_size - 1)


@EITHER_WAY
@pytest.mark.parametrize("victim", ["worker", "caller"])
def test_a_kill_leaves_a_whole_file_and_no_other(agsh, tree, seed, figure, way, manifest, victim):
    kills, choose, caught = 16, random.Random(seed), 0
    contents = [letter * choose.randrange(2 << 20, 3 << 20) for letter in "abcd"]
    root = tree({"a": contents[0]})
    # An open reader keeps a write in place from taking a lease, so that this test can look at the file meanwhile.
    with open(root / "a", "rb") if way == "in place" else contextlib.nullcontext():
        for number in range(kills):
            mcp = start(agsh, root, manifest)
            run_id = mcp.result("get_session")["run_id"]
            (worker,) = [run["pid"] for run in agsh.runs() if run["run_id"] == run_id]
            for content in choose.sample(contents, 3):
                begin(mcp, "write_file", path="a", content=content)
            if number % 2:
                time.sleep(choose.uniform(0, 0.05))
            else:
                # Half of the kills aim at the moment that matters.
                deadline = time.monotonic() + 0.8
                while time.monotonic() < deadline:
                    if temporary_names(root) or is_being_written(root):
                        caught += 1
                        break
            os.kill(worker if victim == "worker" else mcp.process.pid, signal.SIGKILL)
            eventually(lambda worker=worker: not is_alive(worker), "the worker is gone")
            mcp.process.stdin.close()
            mcp.process.stdout.read()
            mcp.process.wait(PATIENCE)
            mcp.process.stdout.close()
            is_whole = (root / "a").read_text() in contents
            assert (is_whole, os.listdir(root)) == (True, ["a"]), number
    figure(f"kills of the {victim} during writes ({way})", kills)
    figure(f"kills of the {victim} sent on seeing a step under way ({way})", caught)
