"""What the benchmarks find: each figure is one measurement over another of the same run."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from effort import IS_BRIEF


@dataclass
class Figure:
    what: str
    ours: float
    # What it is set against.
    against: str
    theirs: float
    unit: str
    # The highest ratio that is good enough. Every figure is a cost, so less is better.
    bound: float | None
    aim: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.theirs else math.inf

    def row(self) -> str:
        ours, theirs = (
            f"{value:,.{0 if value >= 100 or not self.unit else 1}f} {self.unit}".strip()
            for value in (self.ours, self.theirs)
        )
        goals = [
            "" if goal is None else f"{goal:g}, {'met' if self.ratio <= goal else missed}"
            for goal, missed in [(self.bound, "**missed**"), (self.aim, "missed")]
        ]
        return f"| {self.what} | {ours} | {self.against}: {theirs} | {self.ratio:.3g} | {' | '.join(goals)} |"


class Sheet:
    """Prints figures as they come, and keeps them in a file. Those of an earlier run stay until they are replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.figures = {figure.what: figure for figure in load(path)}
        if not IS_BRIEF:
            print("| Work | agsh | Against | Ratio | Bound | Aim |\n|---|---|---|---|---|---|", flush=True)

    def add(self, figure: Figure) -> None:
        row = figure.row()
        print(f"ran: {figure.what}" if IS_BRIEF else row, flush=True)
        if IS_BRIEF:
            return
        self.figures[figure.what] = figure
        self.path.write_text(json.dumps([asdict(figure) for figure in self.figures.values()]))


def load(path: Path) -> list[Figure]:
    return [Figure(**fields) for fields in json.loads(path.read_text())] if path.exists() else []
