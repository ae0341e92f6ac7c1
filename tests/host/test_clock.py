"""Steps of the wall clock silence no trigger, lengthen no right, and destroy nothing that is stored."""

from datetime import UTC, datetime, timedelta

import pytest

from support.agsh import eventually
from support.children import ask, decide, requests
from support.clock import DAY, YEAR, Clock
from support.human_door import bearer, issue, log_in, request
from support.session import MANIFEST, Session, kill_broker
from support.triggers import Triggers


@pytest.fixture
def clock(installation):
    with Clock(installation, "--http", "0") as clock:
        yield clock


@pytest.mark.parametrize("restarts", [False, True])
def test_a_schedule_goes_on_after_the_clock_was_a_year_ahead(installation, clock, tree, restarts):
    triggers = Triggers(installation, tree(), MANIFEST)
    triggers.add("daily", "--cron", f"0 {(datetime.now(UTC).hour + 12) % 24} * * *", "--time-zone", "UTC", script=":")
    due = triggers.get("daily")["next"]
    clock.set(YEAR)
    assert triggers.last("daily")["cause"].endswith("was missed") and triggers.get("daily")["next"] > due
    if restarts:
        clock.stop()
    clock.set(0)
    if restarts:
        clock.start()
    eventually(lambda: triggers.get("daily")["next"] == due, "it is due as before")
    clock.set(DAY)
    eventually(lambda: len(triggers.firings("daily")) == 2, "it fires on the next day")


def status(clock, headers):
    return request(clock.daemon.http, "GET", "/api/v1/runs", headers).status


def test_a_step_back_lengthens_no_token_or_login(installation, clock):
    user = installation.run_flags[2:]
    lasting = issue(installation, *user)
    brief = issue(installation, "--for", "2s", *user)
    clock.set(-DAY)
    login = log_in(clock.daemon.http, brief)
    kill_broker(installation)
    eventually(lambda: status(clock, bearer(brief)) == 401, "the token has ended")
    assert (status(clock, login), status(clock, bearer(lasting))) == (401, 200)


def test_a_step_ahead_destroys_no_token_or_login(installation, clock):
    user, url = installation.run_flags[2:], clock.daemon.http
    token = issue(installation, *user)
    login = log_in(url, token)
    clock.set(YEAR)
    assert (status(clock, bearer(token)), status(clock, login)) == (401, 401)
    log_in(url, issue(installation, *user))
    clock.set(0)
    assert (status(clock, bearer(token)), status(clock, login)) == (200, 200)


def test_steps_neither_lengthen_nor_destroy_a_standing_approval_or_a_grant(installation, clock, tree):
    agsh, workspace = installation, tree()
    lasting, brief = ({"net": {"http": [{"url": f"https://{name}.test"}]}} for name in "ab")
    with Session(agsh, workspace) as first:
        decide(agsh, "approve", ask(first, lasting)["id"], "--standing", "7d")
        clock.set(YEAR)
        briefly = ask(first, brief)["id"]
        decide(agsh, "approve", briefly, "--for", "1s", "--standing", "1s")
        assert datetime.fromisoformat(requests(agsh, "--all")[briefly]["until"]) > datetime.now(UTC) + timedelta(300)
        clock.set(0)
        eventually(lambda: briefly not in requests(agsh), "the grant and the approval have ended")
    with Session(agsh, workspace) as second:
        assert [ask(second, rights)["status"] for rights in (lasting, brief)] == ["approved", "pending"]
