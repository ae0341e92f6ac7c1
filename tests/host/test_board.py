"""The board, in headless Chromium."""

from playwright.sync_api import expect

from support.agsh import PATIENCE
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
from support.children import requests
from support.fixtures import agsh_per_module  # noqa: F401
from support.human_door import issue
from support.model import Turn, calling
from support.servers import SCRIPT, local
from support.session import kill_broker

FEW_VERBS = 'verbs = ["get_session", "read_file", "report", "request_capability", "get_request"]'


def test_a_person_watches_a_run_live_and_approves_its_request(agsh, page, tree):
    log_in(page, issue(agsh).secret)
    expect(page.locator("#connection")).to_have_text("live")
    workspace, elsewhere = tree({"notes": "n"}), tree({HOSTILE: ""})
    with start(agsh, workspace, FEW_VERBS) as client:
        open_run(page, client.run_id)
        client.result("read_file", path="notes")
        client.result("report", text=HOSTILE)
        client.refusal("read_file", path=str(elsewhere / HOSTILE))
        expect(page.locator("#events .verb").first).to_contain_text("/notes")
        expect(page.locator("#events .report .text")).to_have_text(AS_TEXT)
        expect(page.locator("#events .denial .text")).to_have_text(f"{elsewhere}/{AS_TEXT}")
        expect(page.locator("#budget")).to_contain_text("4 of 500")

        asked = ask(client, "make_dir", reason=HOSTILE)
        expect(page.locator("#pending blockquote")).to_have_text(AS_TEXT)
        expect(page.locator("#pending .rights")).to_have_text('verbs = ["make_dir"]')
        expect(page.locator("#pending .denials")).to_have_text("call make_dir")
        assert page.locator("main img, aside img").count() == 0
        reason, name = (agsh.cli(*command).stdout for command in (["requests"], ["audit", "tail"]))
        assert f"reason   {AS_TEXT}" in reason and f"{elsewhere}/{AS_TEXT}" in name
        assert not {"\x1b", "\u202e"} & set(reason + name)

        page.get_by_label("Note for the agent").fill("Only for the build.")
        with page.expect_response("**/approve") as answer:
            press(page, "Approve")
        assert answer.value.ok, answer.value.text()
        expect(page.locator("#granted blockquote")).to_have_text(AS_TEXT)
        decided = client.result("get_request", id=asked)
        assert (decided["status"], decided["note"]) == ("approved", "Only for the build.")
        client.result("make_dir", path="out")
        assert (workspace / "out").is_dir()

        press(page, "Revoke")
        expect(page.locator("#granted .request")).to_have_count(0)
        asked = ask(client, "remove_path", reason="To tidy up.")
        press(page, "Refuse")
        assert client.result("get_request", id=asked, wait_seconds=PATIENCE)["status"] == "refused"
        assert [client.refusal(verb, path="out")["operation"] for verb in ["make_dir", "remove_path"]] == ["call"] * 2


def test_a_child_shows_beneath_its_parent_and_in_its_budget(agsh, page, tree):
    log_in(page, issue(agsh).secret)
    with start(agsh, tree(), "budget.children = 3") as client:
        child = client.result("spawn_agent", argv=["sleep", "600"], role="engineer")["run_id"]
        open_run(page, client.run_id)
        expect(page.locator(f"#tree a[href='#{client.run_id}'] + .child")).to_have_attribute("href", f"#{child}")
        expect(page.locator("#budget")).to_contain_text("1 of 3")
    expect(page.locator("#run-title .status")).to_have_text("ended")
    expect(page.locator("#budget")).to_contain_text("1 of 3")


def test_a_person_pauses_resumes_and_kills_a_run(agsh, page, tree):
    log_in(page, issue(agsh).secret)
    with agsh.start("run", *agsh.flags(tree(), ENGINEER), "--", "sh", "-c", "echo $AGSH_RUN_ID; cat", HOSTILE) as run:
        open_run(page, run.stdout.readline().strip())
        expect(page.locator("#run-title")).to_contain_text(AS_TEXT)
        for button, state in [("Pause", "paused"), ("Resume", "running")]:
            press(page, button)
            expect(page.locator("#run-title .status")).to_have_text(state)
            assert [live["state"] for live in agsh.runs()] == [state]
        for answer in ["Keep it", "Kill it"]:
            assert run.poll() is None
            press(page, "Kill")
            press(page, answer)
        expect(page.locator("#run-title .status")).to_have_text("killed")
    assert run.returncode == 137

    page.reload()
    expect(page.locator("#events .pill")).to_have_text(
        ["run ended", "run killed", "run resumed", "run paused", "run started"]
    )
    page.get_by_label("Manifest", exact=True).first.check()
    expect(page.locator("#manifest")).to_contain_text("budget.calls500")


def test_a_long_timeline_is_read_in_pages_and_goes_on_after_the_broker_is_replaced(agsh, page, tree):
    with start(agsh, tree()) as client:
        for number in range(120):
            client.result("report", text=f"step {number}")
        log_in(page, issue(agsh).secret)
        open_run(page, client.run_id)
        expect(page.locator("#events .report")).to_have_count(100)
        press(page, "Earlier events")
        expect(page.locator("#events .report .text")).to_have_text([f"step {n}" for n in reversed(range(120))])

        kill_broker(agsh)
        client.result("report", text="after")
        expect(page.locator("#events .report .text").first).to_have_text("after")
    expect(page.locator("#run-title .status")).to_have_text("ended")
    expect(page.locator("#budget")).to_contain_text("122 of 500")


def test_the_board_is_shut_to_a_wrong_token_and_shuts_when_a_login_ends(agsh, page):
    agsh.cli("identity", "add", "helper")
    for secret, why in [("agsh_person_0_0", "does not know"), (issue(agsh, "helper").secret, "an agent's token")]:
        log_in(page, secret)
        expect(page.locator("#login-error")).to_contain_text(why)
    token = issue(agsh)
    for end in [lambda: press(page, "Log out"), lambda: agsh.cli("identity", "revoke", token.id)]:
        log_in(page, token.secret)
        expect(page.locator("#connection")).to_have_text("live")
        assert token.secret not in str(page.context.storage_state())
        end()
        expect(page.get_by_label("Token")).to_be_visible()
        expect(page.locator("#board")).to_be_hidden()


def test_a_person_chats_and_approves_in_the_chat_pane(agsh, page, model, tree, run_user):
    workspace = tree()
    assert agsh.cli("identity", "add", "asker", "--autonomy", 2, user=run_user).returncode == 0
    flags = agsh.flags(workspace, ENGINEER + model.line + FEW_VERBS)
    assert agsh.cli("chat", "set", *flags, "--identity", "asker").returncode == 0
    asking = calling("request_capability", manifest={"verbs": ["make_dir"]}, reason=HOSTILE)
    model.play(asking, calling("make_dir", path="made"), Turn(HOSTILE, reasoning="Done."), Turn("Again."))
    log_in(page, issue(agsh, user=run_user).secret)
    press(page, "Chat")
    expect(page.locator("#chat-terms")).to_contain_text(f"asker in {workspace}")
    page.get_by_label("Message").fill("Make a directory.")
    page.keyboard.press("Enter")
    expect(page.locator("#chat blockquote")).to_have_text(AS_TEXT)
    if run_user:
        assert agsh.cli("approve", *requests(agsh)).returncode == 0
        expect(page.locator("#chat .request")).to_contain_text("Approved by")
    page.locator("#chat .request button").last.click()
    expect(page.locator("#chat .said").last).to_have_text(AS_TEXT)
    expect(page.locator("#chat .called").last).to_contain_text('make_dir {"path": "made"}')
    assert (workspace / "made").is_dir() and page.locator("#chat img").count() == 0
    page.get_by_label("Message").fill("Thanks.")
    press(page, "Send")
    expect(page.locator("#chat .said").last).to_have_text("Again.")
    roles = [message["role"] for message in model.orders[-1]["messages"]]
    assert roles == ["system", "user", *["assistant", "tool"] * 2, "assistant", "user"]
    assert model.orders[-1]["messages"][-2]["reasoning_content"] == "Done."

    model.play(
        calling("request_capability", manifest={"verbs": ["make_dir"]}, reason="Again."),
        calling("make_dir", path="no"),
        Turn("No."),
    )
    page.get_by_label("Message").fill("Make another.")
    press(page, "Send")
    buttons = page.locator("#chat .request button")
    expect(buttons).to_have_text(["Go on"] if run_user else ["Refuse", "Approve"])
    assert agsh.cli("approve", *requests(agsh)).returncode == 0
    expect(buttons).to_have_text(["Revoke", "Go on"])
    buttons.first.click()
    expect(page.locator("#chat .said").last).to_have_text("No.")
    assert not (workspace / "no").exists()


def test_the_board_shows_how_two_runs_differ(agsh, page, tree):
    runs = []
    for name in ["notes", "notes", HOSTILE]:
        with start(agsh, tree({name: "n"})) as client:
            client.result("read_file", path=name)
        runs.append(client.run_id)
    log_in(page, issue(agsh).secret)
    open_run(page, runs[0])
    page.get_by_label("Compare", exact=True).check()
    page.get_by_label("Run to compare with").select_option(runs[1])
    expect(page.locator("#differences")).to_contain_text("The two runs did the same, in 2 calls.")
    page.get_by_label("Run to compare with").select_option(runs[2])
    first = page.locator("#differences section").first
    expect(first).to_contain_text("First divergence: Calls")
    expect(first.locator(".ours")).to_contain_text("read_file ${workspace}/notes")
    expect(first.locator(".theirs")).to_contain_text(f"read_file ${{workspace}}/{AS_TEXT}")


def test_the_board_shows_servers_rules_for_programs_and_a_thrown_switch(agsh, page, tree):
    tables = '[[programs]]\nmatch = ["git push **"]\nask = true\n[[after]]\nread = ["notes"]\ndrop = ["net"]\n'
    log_in(page, issue(agsh).secret)
    with start(agsh, tree({"notes": "n"}), tables + local(tree(SCRIPT))) as client:
        open_run(page, client.run_id)
        client.result("read_file", path="notes")
        expect(page.locator("#events .warn").first).to_contain_text("switch thrown")
        page.get_by_label("Manifest", exact=True).first.check()
        for text in ["Server tracker", "tracker.py", "matchgit push **", "Switch 1", "dropnet"]:
            expect(page.locator("#manifest")).to_contain_text(text)
