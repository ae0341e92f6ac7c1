"""A run's start and a verb call in real time, against their peers. The rounds take turns, so that drift hits both."""

import os
import statistics

import bubblewrap
from effort import amount
from figures import Figure, Sheet
from installation import Installation
from undo import fill


def medians(agsh: Installation, ours: list[str], theirs: list[str]) -> tuple[float, float]:
    """Each of the two is the arguments of a loop of `meter`."""
    meter = os.environ["AGSH_METER"]
    rounds = [[int(agsh.output([meter, *loop])) for loop in (ours, theirs)] for _ in range(amount(9))]
    first, second = map(statistics.median, zip(*rounds, strict=True))
    return first, second


def start(agsh: Installation, sheet: Sheet) -> None:
    fill(agsh, 20)
    repeat = ["repeat", str(amount(50)), "--"]
    run = agsh.command("run", "--role", "engineer", "--", "true")
    ours, theirs = medians(agsh, [*repeat, *run], [*repeat, *bubblewrap.command(str(agsh.workspace)), "true"])
    sheet.add(Figure("`agsh run -- true`, on the host", ours / 1e6, "bubblewrap", theirs / 1e6, "ms", 2, 1))


def read_file(agsh: Installation, sheet: Sheet) -> None:
    file = agsh.workspace / "src/broker/mod.rs"
    file.parent.mkdir(parents=True)
    file.write_text('pub fn name(tier: Tier) -> String { format!("{tier:?}") } // 64\n' * 64)
    calls = ["mcp", str(amount(2000))]
    server = [os.environ["AGSH_NODE"], os.environ["AGSH_SERVER_FILESYSTEM"], str(agsh.workspace)]
    ours, theirs = medians(
        agsh,
        [*calls, "read_file", str(file), "--", *agsh.command("mcp", "--role", "engineer")],
        [*calls, "read_text_file", str(file), "--", *server],
    )
    sheet.add(
        Figure("`read_file` of 4 KiB, on the host", ours / 1e3, "server-filesystem", theirs / 1e3, "µs", 0.8, 0.4)
    )
