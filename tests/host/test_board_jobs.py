"""Everyday jobs on the board: finding things, reading a run, chatting, and stepping in."""

import os
import signal

import pytest
from playwright.sync_api import expect

from support.board import (  # noqa: F401
    AS_TEXT,
    ENGINEER,
    HOSTILE,
    ask,
    board_page,
    daemon_with_board,
    headless_browser,
    log_in,
    open_run,
    press,
    start,
)
from support.children import decide
from support.fixtures import agsh_per_module  # noqa: F401
from support.human_door import Daemon, issue, request
from support.model import Turn

pytestmark = pytest.mark.long

FEW_VERBS = 'verbs = ["get_session", "request_capability", "get_request"]'
MARKDOWN = "# Plan\n- **one** `two`\n\n```\n<b>code</b>\n```\n![x](http://a.test/x.png) [y](javascript:alert(1))\n"


def test_the_changes_tab_has_each_files_diff_and_call(agsh, page, tree):
    with start(agsh, tree({"notes": "mine\n", "a": "one\n"})) as client:
        log_in(page, issue(agsh).secret)
        open_run(page, client.run_id)
        page.get_by_label("Changes", exact=True).check()
        expect(page.locator("#changes-summary")).to_have_text("The run has changed nothing.")
        client.result("exec_command", argv=["rm", "notes"])
        client.result("write_file", path=HOSTILE, content=HOSTILE)
        rows = page.locator("#changed > li")
        expect(rows).to_have_count(2)
    expect(rows.last).to_contain_text("removednotes2 exec_command rm notes")
    for row, line in [(rows.first, f"+{AS_TEXT}"), (rows.last, "-mine")]:
        row.locator("summary").click()
        expect(row.locator(".added, .deleted")).to_have_text(line)
    assert page.locator("main img").count() == 0


def test_an_old_run_and_its_early_denial_are_found(agsh, page, tree):
    workspace = tree()
    with start(agsh, workspace, "", "--scope", "ticket:needle") as client:
        client.refusal("read_file", path="/etc/shadow")
        for number in range(250):
            client.result("report", text=f"step-{number}")
    later = agsh.flags(tree(), ENGINEER)
    for _ in range(201):
        assert agsh.cli("run", *later, "--", "true").returncode == 0
    log_in(page, issue(agsh).secret)
    expect(page.locator("#tree a")).to_have_count(200)
    page.get_by_label("Search runs").fill("Ticket:needle")
    expect(page.locator("#tree a")).to_have_count(1)
    expect(page.locator("#tree .labels")).to_have_text("ticket:needle")
    expect(page.locator("#tree a")).to_contain_text(workspace.name)
    open_run(page, client.run_id)
    page.get_by_label("Events to show").select_option("denial")
    expect(page.locator("#events .denial .text")).to_have_text("/etc/shadow")
    page.get_by_label("Events to show").select_option("main")
    page.get_by_label("Search events").fill("STEP-17")
    expect(page.locator("#events .report")).to_have_count(11)


def test_a_row_says_what_was_done_and_how_it_ended(agsh, page, tree):
    with start(agsh, tree({"src/fix.rs": ""})) as client:
        client.result("exec_command", argv=["rm", "-rf", "src/fix.rs"])
        client.result("exec_command", argv=["false"])
        client.call("exec_command", argv=["sleep", "600"], timeout_seconds=1)
    log_in(page, issue(agsh).secret)
    open_run(page, client.run_id)
    rows = page.locator("#events .verb .what")
    expect(rows).to_contain_text(["sleep 600timed out", "falseexited 1", "rm -rf src/fix.rs"])
    expect(rows.nth(2)).to_have_text("rm -rf src/fix.rs")


@pytest.fixture
def chat(agsh, page, model, tree, run_user):
    agsh.cli("identity", "genesis", user=run_user)
    assert agsh.cli("chat", "set", *agsh.flags(tree(), ENGINEER + model.line)).returncode == 0
    log_in(page, issue(agsh, user=run_user).secret)
    press(page, "Chat")
    page.get_by_label("Message").fill("Go.")
    return page.locator("#chat-log")


def test_the_chat_survives_a_double_click_and_a_reload_and_shows_markdown(page, model, chat):
    model.play(Turn(MARKDOWN, then="wait"), Turn("Again."))
    page.get_by_role("button", name="Send").dblclick()
    expect(chat.locator("h4")).to_have_text("Pl")
    model.go_on.set()
    for _ in range(2):
        expect(chat.locator("h4, strong, code, pre")).to_have_text(["Plan", "one", "two", "<b>code</b>"])
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        assert chat.locator("img, [href^=javascript]").count() == 0
        page.reload()
    page.get_by_label("Message").fill("More.")
    press(page, "Send")
    expect(chat.locator(".said").last).to_have_text("Again.")
    assert [message["content"] for message in model.orders[-1]["messages"][1:]] == ["Go.", MARKDOWN, "More."]


def test_an_answer_can_be_scrolled_while_it_streams(page, model, chat):
    model.play(Turn("line\n\n" * 200), Turn("more" + "\n\nlast" * 50, then="wait"))
    press(page, "Send")
    expect(chat.locator("p")).to_have_count(200)
    expect(chat.locator("p").last).to_be_in_viewport()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill("More.")
    press(page, "Send")
    expect(chat.locator("p").last).to_have_text("more")
    chat.evaluate("log => log.scrollTop = 0")
    model.go_on.set()
    expect(chat.locator("p")).to_have_count(251)
    assert chat.evaluate("log => log.scrollTop") == 0


def test_eight_tabs_all_work_and_notice_a_hung_broker(agsh, daemon, page, tree):
    log_in(page, issue(agsh).secret)
    expect(page.locator("#connection")).to_have_text("live")
    tabs = [page, *(page.context.new_page() for _ in range(7))]
    for tab in tabs[1:]:
        tab.goto(daemon.http)
        expect(tab.locator("#connection")).to_have_text("live")
    broker = agsh.services()["broker"]
    os.kill(broker, signal.SIGSTOP)
    try:
        for tab in tabs:
            expect(tab.locator("#connection")).not_to_have_text("live")
    finally:
        os.kill(broker, signal.SIGCONT)
    # The tab that reads the stream leaves it to another.
    tabs.pop(0).close()
    with start(agsh, tree(), FEW_VERBS) as client:
        ask(client, "make_dir", reason="For every tab.")
        for tab in tabs:
            expect(tab.locator("#pending blockquote")).to_have_text("For every tab.")
        open_run(tabs[-1], client.run_id)
        press(tabs[-1], "Kill")
        press(tabs[-1], "Kill it")
        expect(tabs[-1].locator("#run-title .status")).to_have_text("killed")


def test_revoke_and_kill_asks_and_names_each_run(agsh, page, tree):
    workspace = tree()
    with start(agsh, workspace, FEW_VERBS) as first, start(agsh, workspace, FEW_VERBS) as second:
        decide(agsh, "approve", ask(first, "make_dir", "First."), "--standing", "1h")
        ask(second, "make_dir", "Second.")
        log_in(page, issue(agsh).secret)
        expect(page.locator("#granted .request")).to_have_count(2)
        for answer in ["Keep them", "Kill them"]:
            assert len(agsh.runs()) == 2
            page.get_by_role("button", name="Revoke and kill").first.click()
            expect(page.locator("#confirm-runs li")).to_have_count(2)
            assert set(page.locator("#confirm-runs li").all_inner_texts()) == {first.run_id, second.run_id}
            if answer == "Keep them":
                press(page, answer)
        with start(agsh, workspace, FEW_VERBS) as unseen:
            ask(unseen, "make_dir", "Third.")
            with page.expect_response("**/revoke"):
                press(page, "Kill them")
            assert [run["run_id"] for run in agsh.runs()] == [unseen.run_id]
            unseen.refusal("make_dir", path="out")


@pytest.mark.parametrize("width", [1440, 1000, 400])
def test_the_chosen_run_is_in_view_and_approve_is_a_few_keys_away(agsh, page, tree, width):
    page.set_viewport_size({"width": width, "height": 800})
    with start(agsh, tree(), FEW_VERBS) as client:
        ask(client, "make_dir", "By keyboard.")
        log_in(page, issue(agsh).secret)
        open_run(page, client.run_id)
        expect(page.locator("#run-title")).to_be_in_viewport()
        page.reload()
        approve = page.get_by_role("button", name="Approve", exact=True)
        expect(approve).to_be_visible()
        focused = []
        for _ in range(12):
            page.keyboard.press("Tab")
            focused.append(page.evaluate("document.activeElement.textContent"))
        assert "Approve" in focused


def test_after_a_first_run_the_board_can_be_opened_and_the_services_stopped(installation, browser, tree):
    agsh = installation
    with agsh.start("run", *agsh.flags(tree(), ENGINEER), "--", "sh", "-c", "echo $AGSH_RUN_ID; cat") as run:
        run_id = run.stdout.readline().strip()
        link = decide(agsh, "board").strip()
        with browser.new_page() as page:
            page.goto(link)
            open_run(page, run_id)
            assert "token" not in page.url
        assert decide(agsh, "board").split("#")[0] == link.split("#")[0]
        assert decide(agsh, "daemon", "stop") == "" and agsh.services() == {}
        assert "not running" in agsh.cli("daemon", "stop").stderr
    assert run.returncode == 0 and agsh.run(tree(), ENGINEER, "true").returncode == 0
    with Daemon(agsh, "--http", "127.0.0.1:0") as daemon:
        assert request(daemon.http, "GET", "/").status == 200
