"""Writers race on one file, and are killed while they write. Nothing that was answered ok may be lost."""

import contextlib
import ctypes
import os
import random
import select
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
IN_MODIFY, IN_CREATE = 0x2, 0x100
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


@contextlib.contextmanager
def watching(directory, event):
    """Gives a descriptor that is readable once that has happened in the directory."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_CLOEXEC), "rb") as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(directory), event) > 0
        yield events


@contextlib.contextmanager
def ahead_of(worker):
    """Shares one processor with the worker, so that it takes no further step once this thread wakes."""
    processors = os.sched_getaffinity(0)
    for thread in [0, *map(int, os.listdir(f"/proc/{worker}/task"))]:
        os.sched_setaffinity(thread, {max(processors)})
    # Without this, the thread is still ahead most of the time.
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        os.sched_setaffinity(0, processors)


@EITHER_WAY
@pytest.mark.parametrize("victim", ["worker", "caller"])
def test_a_kill_leaves_a_whole_file_and_no_other(agsh, tree, seed, figure, way, manifest, victim):
    kills, choose, with_a_temporary_name = 15, random.Random(seed), 0
    contents = [letter * choose.randrange(1 << 20, 2 << 20) for letter in "abcd"]
    root = tree({"a": contents[0]})
    for number in range(kills):
        mcp = start(agsh, root, manifest)
        run_id = mcp.result("get_session")["run_id"]
        (worker,) = [run["pid"] for run in agsh.runs() if run["run_id"] == run_id]
        old = (root / "a").read_text()
        new = choose.choice([content for content in contents if content != old])
        with watching(root, IN_CREATE if way == "replaced" else IN_MODIFY) as events, ahead_of(worker):
            begin(mcp, "write_file", path="a", content=new)
            # Two kills in three come as the first change shows, which is when most is at stake.
            if number % 3:
                assert select.select([events], [], [], PATIENCE)[0]
            else:
                time.sleep(choose.uniform(0, 0.05))
            os.kill(worker, signal.SIGSTOP)
            with_a_temporary_name += os.listdir(root) != ["a"]
        if victim == "caller":
            mcp.process.kill()
            mcp.process.wait(PATIENCE)
        # The worker can have ended with its caller.
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL if victim == "worker" else signal.SIGCONT)
        eventually(lambda worker=worker: not is_alive(worker), "the worker is gone")
        mcp.process.communicate(timeout=PATIENCE)
        is_whole = (root / "a").read_text() in (old, new)
        assert (is_whole, os.listdir(root)) == (True, ["a"]), number
    figure(f"kills of the {victim} during a write ({way})", kills)
    figure(f"kills of the {victim} while a temporary name existed ({way})", with_a_temporary_name)
