"""What recording a run's changes adds to its start, to its end and to a call."""

import statistics
import subprocess
import time
from pipes import Client

from effort import amount
from figures import Figure, Sheet
from installation import Installation, installed

WAYS: tuple[list[str], ...] = ([], ["--no-undo"])


def git(agsh: Installation, *words: str) -> None:
    owner = "nobody" if agsh.user else None
    command = ["git", "-C", str(agsh.workspace), "-c", "user.name=a", "-c", "user.email=a", "-c", "gc.auto=0", *words]
    subprocess.run(command, env=agsh.env, user=owner, capture_output=True, check=True)


def fill(agsh: Installation, files: int) -> None:
    for number in range(amount(files, 20)):
        path = agsh.workspace / f"part{number // 2000}/module{number // 20}/file{number}.rs"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"// {number}\n" * (1 + number % 200))
    if agsh.user:
        agsh.output(["chown", "-R", "nobody", str(agsh.workspace)])
    # git reads again each file that is as young as its index.
    time.sleep(amount(2, 0))
    for words in (["init"], ["add", "."], ["commit", "-m", "a"], ["gc"]):
        git(agsh, *words)


def start_and_end(agsh: Installation, flags: list[str]) -> tuple[float, float]:
    """The milliseconds before a run's command, and after it."""
    began = time.time()
    middle = float(agsh.output(agsh.command("run", "--role", "engineer", *flags, "--", "date", "+%s.%N")))
    return 1000 * (middle - began), 1000 * (time.time() - middle)


def git_status(agsh: Installation) -> float:
    began = time.perf_counter()
    git(agsh, "status")
    return 1000 * (time.perf_counter() - began)


def write_time(agsh: Installation, flags: list[str], number: int) -> float:
    """The microseconds of a call that changes one file."""
    with agsh.mcp("engineer", *flags) as server:
        client = Client(server)
        times = []
        for call in range(amount(101)):
            began = time.perf_counter()
            client.call("write_file", path="part0/module0/new", content=f"{number} {call}")
            times.append(1e6 * (time.perf_counter() - began))
    return statistics.median(times)


def measure(large: Installation, sheet: Sheet) -> None:
    fill(large, 100_000)
    rounds = [
        (*(part for way in WAYS for part in start_and_end(large, way)), git_status(large)) for _ in range(amount(15))
    ]
    start, end, plain_start, plain_end, status = map(statistics.median, zip(*rounds, strict=True))
    for part, added in (("start", start - plain_start), ("end", end - plain_end)):
        sheet.add(Figure(f"Added to a run's {part}, in 100,000 files", added, "`git status`", status, "ms", 1.5))

    with installed() as small:
        fill(small, 1000)
        writes = [
            [write_time(agsh, way, number) for agsh in (large, small) for way in WAYS] for number in range(amount(15))
        ]
    in_large, plain_large, in_small, plain_small = map(statistics.median, zip(*writes, strict=True))
    work = "Added to a `write_file`, in 100,000 files"
    sheet.add(Figure(work, in_large - plain_large, "in 1,000", in_small - plain_small, "µs", 1.25))
