"""Schedules through seeded steps of the wall clock, with and without a broker to see them."""

import random
import time
from datetime import datetime

from support.agsh import eventually
from support.clock import DAY, HOUR, MINUTE, YEAR, Clock
from support.session import MANIFEST, kill_broker
from support.triggers import Triggers

STEPS = 16
SCHEDULES = {"second": ("* * * * * *", 1), "hour": ("0 * * * *", HOUR), "day": ("30 2 * * *", DAY)}


def test_no_step_silences_a_schedule_or_fires_it_in_a_burst(installation, tree, seed, figure):
    agsh, chance = installation, random.Random(seed)
    triggers = Triggers(agsh, tree(), MANIFEST)
    # Each is far enough from the others to count as a correction.
    offsets = [sign * size for sign in (1, -1) for size in (5 * HOUR, 3 * DAY, 40 * DAY, YEAR, 20 * YEAR)] + [0]

    def is_due_soon(name):
        ahead = datetime.fromisoformat(triggers.get(name)["next"]).timestamp() - (time.time() + offset)
        return -MINUTE < ahead <= SCHEDULES[name][1] + 1

    with Clock(agsh) as clock:
        for name, (cron, _) in SCHEDULES.items():
            triggers.add(name, "--cron", cron, "--time-zone", "UTC", "--max-per-hour", 3600, script=f"echo >> {name}")
        offset, unseen = 0, 0
        for _ in range(STEPS):
            offset = chance.choice([other for other in offsets if other != offset])
            fault = chance.choice(["none", "kill the broker", "restart"])
            before = {name: len(triggers.firings(name)) for name in SCHEDULES}
            if fault == "restart":
                clock.stop()
            clock.set(offset)
            if fault == "restart":
                clock.start()
            elif fault == "kill the broker":
                kill_broker(agsh)
            unseen += fault != "none"
            eventually(lambda: all(map(is_due_soon, SCHEDULES)), "each schedule goes by the new time")
            triggers.lines("second", len(triggers.lines("second", 0)) + 2)
            # One for all the times that the step passed over, and one if a time came meanwhile.
            assert all(len(triggers.firings(name)) - before[name] <= 2 for name in ["hour", "day"])
        figure("clock steps", STEPS)
        figure("clock steps with a restart", unseen)
        figure("schedules that go on after them, of 3", sum(map(is_due_soon, SCHEDULES)))
        assert agsh.cli("audit", "verify").returncode == 0
