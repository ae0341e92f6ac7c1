"""Drives the board in headless Chromium. A module imports the fixtures that it needs."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.agsh import PATIENCE
from support.human_door import Daemon
from support.mcp_client import Mcp

ENGINEER = 'extends = ["engineer"]\nbudget.calls = 500\n'
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J\u202e&amp;"
AS_TEXT = "<img src=x onerror=alert(1)>\\u{1b}[2J\\u{202e}&amp;"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(name="daemon", scope="module")
def daemon_with_board(agsh):
    with Daemon(agsh, "--http", "127.0.0.1:0") as daemon:
        yield daemon


@pytest.fixture(name="browser", scope="module")
def headless_browser():
    expect.set_options(timeout=PATIENCE * 1000)
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH; `cargo xtask setup` installs it"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        yield browser


@pytest.fixture(name="page")
def board_page(browser, daemon):
    """A test fails if this throws, breaks its policy, opens an alert or asks anything of another site."""
    faults = []
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: ("Policy" in line.text or "Trusted" in line.text) and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(f"{daemon.http}/") or faults.append(request.url))
        page.goto(daemon.http)
        yield page
    assert faults == []


def log_in(page, secret):
    page.get_by_label("Token").fill(secret)
    page.get_by_role("button", name="Log in").click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def start(agsh, workspace, more="", *flags):
    client = Mcp(agsh.start("mcp", *agsh.flags(workspace, ENGINEER + more), *flags))
    client.run_id = client.result("get_session")["run_id"]
    return client


def ask(client, verb, reason):
    """Has the run be refused a verb, and ask for it as the refusal says."""
    wanted = client.refusal(verb, path="out")["request"]["args"]["manifest"]
    return client.result("request_capability", manifest=wanted, reason=reason)["id"]


def open_run(page, run_id):
    page.locator(f"#tree a[href='#{run_id}']").click()
    expect(page.locator("#run-facts")).to_contain_text(run_id)
