"""The board on the default tier, where it has the kernel's events and a helper of another user's."""

import pytest
from playwright.sync_api import expect

from support.board import headless_browser, open_run, press, start  # noqa: F401
from support.children import decide
from support.guest import separate_installation

pytestmark = [pytest.mark.long, pytest.mark.one_kernel("newest")]


@pytest.mark.only_on("x86_64")
def test_a_person_sees_denials_and_changes_and_kills_the_run(browser, tree):
    agsh = separate_installation()
    try:
        with start(agsh, tree({"notes": "mine\n"})) as client, browser.new_page() as page:
            client.result("exec_command", argv=["sh", "-c", "rm notes; cat /etc/hostname"])
            page.set_default_timeout(600_000)
            page.goto(decide(agsh, "board", "--user", "alice").strip())
            open_run(page, client.run_id)
            page.get_by_label("Events to show").select_option("denial")
            expect(page.locator("#events .denial .text")).to_have_text("/etc/hostname")
            page.get_by_label("Changes", exact=True).check()
            page.locator("#changed summary").click()
            expect(page.locator("#changed .call")).to_contain_text("rm notes")
            expect(page.locator("#changed .deleted")).to_have_text("-mine")
            press(page, "Kill")
            press(page, "Kill it")
            expect(page.locator("#run-title .status")).to_have_text("killed")
    finally:
        agsh.stop()


@pytest.mark.only_on("x86_64")
def test_a_run_that_observes_is_marked_and_shows_what_it_would_be_denied(browser, tree):
    agsh, beyond = separate_installation(), tree({"a": ""}) / "a"
    try:
        with start(agsh, tree(), "", "--observe") as client, browser.new_page() as page:
            page.set_default_timeout(600_000)
            page.goto(decide(agsh, "board", "--user", "alice").strip())
            open_run(page, client.run_id)
            expect(page.locator("#run-facts")).to_contain_text("only observed")
            client.result("read_file", path=str(beyond))
            expect(page.locator("#events .denial .pill")).to_have_text("would deny read")
            expect(page.locator("#events .denial .text")).to_have_text(str(beyond))
    finally:
        agsh.stop()
