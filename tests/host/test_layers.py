"""[[programs]] and [[after]], as far as they need no kernel hooks: in the verbs, the broker and the commands."""

import json

import pytest

from support.agsh import eventually, populate
from support.children import Child, ask, decide, requests
from support.fixtures import agsh_per_module, tracker_site  # noqa: F401
from support.servers import SCRIPT, local
from support.session import Session
from support.web import rule

ENGINEER = 'extends = ["engineer"]\n'
FILES = {"customers/list": "names", "notes": "text"}
GATES = """
[[programs]]
match = ["git push **"]
ask = true
[[programs]]
match = ["rm ** -*r* **"]
refuse = true
reason = "move it to the attic"
"""
SWITCH = '\n[[after]]\nread = ["customers"]\ndrop = ["net"]\n'


def test_a_command_is_refused_by_its_arguments(agsh, tree):
    with Session(agsh, workspace := tree(FILES), ENGINEER + GATES) as mcp:
        for script in ["rm -rf customers", "env rm customers -r", "echo customers | xargs /bin/rm -fr"]:
            done = mcp.shell(script)
            assert done["exit_code"] != 0 and "move it to the attic" in done["denials"][0]["message"]
        assert "programs.refuse" in mcp.refusal("exec_command", argv=["rm", "-r", "customers"])["message"]
        assert mcp.shell("rm notes")["exit_code"] == 0
    assert [path.name for path in workspace.iterdir()] == ["customers"]


@pytest.mark.parametrize(("answer", "starts"), [("approve", True), ("refuse", False)])
def test_a_command_waits_for_a_person_each_time(agsh, tree, answer, starts):
    with Session(agsh, tree(), ENGINEER + GATES) as mcp:
        assert mcp.shell("git --version")["exit_code"] == 0
        for _ in range(1 + starts):
            mcp.begin_shell("git -C . push origin")
            [asked] = eventually(lambda: [it for it in requests(agsh).values() if it["status"] == "pending"], "it asks")
            assert asked["command"] == ["git", "-C", ".", "push", "origin"]
            decide(agsh, answer, asked["id"])
            done = mcp.receive()["result"]["structuredContent"]
            assert ("not a git repository" in done["stderr"]) == starts


def test_a_read_takes_requests_servers_and_messages_from_the_whole_family(agsh, tree, web, account, run_user):
    manifest = f"""{ENGINEER}messages.send = ["{account.pw_name}"]
budget.children = 2
{rule(f"{web.url}/plain")}
[servers.far]
url = "{web.url}/json"
{SWITCH}"""
    childs = {"extends": ["base"], "exec": {"allow": ["/usr/bin"]}, "fs": {"read": ["customers"]}}
    attempts = [
        ("http_get", {"url": f"{web.url}/plain"}),
        ("far__get_issue", {"number": 1}),
        ("send_message", {"to": account.pw_name, "text": "names"}),
    ]
    decide(agsh, "inbox", "allow", account.pw_name, user=run_user)
    with Session(agsh, tree(FILES), manifest) as mcp:
        assert mcp.result("read_file", path="notes") and mcp.result("list_dir", path="customers")
        assert all(mcp.result(verb, **arguments) for verb, arguments in attempts)
        count = len(web.server.requests)
        child = Child(mcp, manifest=childs)
        child.send(
            {"id": 9, "method": "tools/call", "params": {"name": "read_file", "arguments": {"path": "customers/list"}}}
        )
        [thrown] = eventually(lambda: mcp.events(agsh, "switch_thrown"), "the child has read it")
        assert thrown["by_run_id"] == child.run_id
        for verb, arguments in attempts:
            assert f"customers/list, event {thrown['seq']}" in mcp.refusal(verb, **arguments)["message"]
        assert len(web.server.requests) == count and mcp.result("read_file", path="customers/list")

        asked = ask(mcp, {"net": {"http": [{"url": f"{web.url}/plain", "methods": ["GET"]}]}})
        assert "gives back" in requests(agsh)[asked["id"]]["rights"][-1]
        decide(agsh, "approve", asked["id"])
        assert mcp.result(attempts[0][0], **attempts[0][1]) and mcp.refusal(attempts[1][0], **attempts[1][1])


@pytest.mark.parametrize("trigger", ["verb", "http"])
def test_a_call_or_a_request_throws_a_switch_that_outlasts_the_broker(agsh, tree, web, trigger):
    what = {"verb": "tracker__get_*", "http": f"{web.url}/plain"}[trigger]
    manifest = f"""{ENGINEER}{rule(f"{web.url}/**")}{local(tree(SCRIPT))}
[[after]]
{trigger} = ["{what}"]
drop = [{{ verbs = ["tracker__close_issue"] }}]"""
    with Session(agsh, tree(), manifest) as mcp:
        assert mcp.result("tracker__list_issues") and mcp.result("http_get", url=f"{web.url}/image")
        assert mcp.result("tracker__close_issue", number=1)
        assert mcp.result("tracker__get_issue", number=1) and mcp.result("http_get", url=f"{web.url}/plain")
        assert ": after.drop" in mcp.refusal("tracker__close_issue", number=1)["rule"]
        agsh.stop()
        agsh.status()
        assert ": after.drop" in mcp.refusal("tracker__close_issue", number=1)["rule"]
        assert mcp.result("tracker__list_issues")


def test_replay_throws_a_switch_where_the_run_would_have(agsh, tree, web):
    manifest = ENGINEER + rule(f"{web.url}/**")
    with Session(agsh, workspace := tree(FILES), manifest) as mcp:
        run_id = mcp.result("get_session")["run_id"]
        mcp.result("http_get", url=f"{web.url}/image")
        mcp.result("read_file", path="customers/list")
        mcp.result("http_get", url=f"{web.url}/plain")

    def broken(more):
        done = agsh.cli("replay", run_id, "--json", *agsh.flags(workspace, manifest + more)[:2])
        return [change["what"] for change in json.loads(done.stdout)["broken"]]

    assert broken(SWITCH) == [f"GET {web.url}/plain"] and broken(SWITCH.replace("customers", "other")) == []


def test_why_answers_under_a_command_after_a_switch_and_for_a_server(site):
    site.write(f"""extends = ["engineer", "node"]
net.connect = ["10.0.0.1:5"]
[servers.tracker]
command = ["true"]
tools = ["get"]
fs.read = ["/opt"]
{GATES}{SWITCH}""")

    def why(*words):
        done = site.agsh("why", "--manifest", site.manifest, *words)
        assert done.returncode in (0, 1), done.stderr
        return done.returncode == 0, done.stdout

    script = ["--command", "npm_lifecycle_event=postinstall sh", "--cwd", "node_modules/a"]
    for allowed, denied, words in [
        (["connect", "10.0.0.1:5"], ["--after", "connect", "10.0.0.1:5"], "after.drop"),
        ([*script, "write", "node_modules/a/b"], [*script, "write", "src"], "only the dependencies"),
        (["--command", "npm test", "connect", "10.0.0.1:5"], [*script, "connect", "10.0.0.1:5"], "a stranger's code"),
        (["exec", "git", "status"], ["exec", "git", "--", "-C", ".", "push"], "asks a person"),
        (["call", "tracker__get"], ["call", "tracker__put"], "servers.tracker.tools"),
        (["--server", "tracker", "read", "/opt"], ["--server", "tracker", "read", "notes"], "no rule"),
    ]:
        assert why(*allowed)[0] and not (answer := why(*denied))[0] and words in answer[1], answer
    assert "throws the switch" in why("read", "customers/list")[1] and "throws" not in why("read", "notes")[1]


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ('[programs]\nmatch = ["a"]', "two pairs of brackets"),
        ('[[programs]]\nmatch = ["a"]', "does nothing"),
        ("[[programs]]\nask = true", "for no command"),
        ('[[programs]]\nmatch = ["/usr/bin/a"]\nask = true', "leave its directory out"),
        ('[[programs]]\nmatch = ["a"]\nfs.write = ["/"]', "only take rights away"),
        ('[[programs]]\nmatch = ["a"]\ndrop = ["net"]\n' * 9, "merge some"),
        ('[[after]]\ndrop = ["net"]', "nothing throws"),
        ('[[after]]\nread = ["a"]\ndrop = ["network"]', "cannot be dropped"),
        ('[[after]]\nverb = ["http_gte"]\ndrop = ["net"]', "http_get"),
        ('[[after]]\nverb = ["mail__*"]\ndrop = ["net"]', "no server"),
        ('[servers.a]\ntools = ["b"]', "no command and no url"),
        ('[servers.a]\ncommand = "python3 a.py"', "a list of words"),
        ('[servers.a]\nurl = "https://a.test"\nfs.read = ["/"]', "runs elsewhere"),
        ('[servers.a__b]\ncommand = ["a"]', "not a server's name"),
        ('[servers.a]\ncommand = ["a"]\narguments.b = { at_most = 1 }', "not a bound"),
    ],
)
def test_check_names_what_is_wrong(site, rules, cause):
    done = site.check(rules)
    assert done.returncode == 1 and cause in done.stderr


@pytest.mark.parametrize("code", ['["tools/a"]\nexec.allow = ["tools"]', '["node", "tools/a.js"]\nfs.read = ["."]'])
def test_a_server_with_more_rights_may_load_no_code_that_the_run_can_change(site, code):
    populate(site.workspace, {"tools/a.js": ""})
    server, more = f"[servers.a]\ncommand = {code}\n", 'net.connect = ["10.0.0.1:5"]'
    assert "would so get" in site.check(ENGINEER + server + more).stderr
    for rules in [ENGINEER + server, f'{ENGINEER}fs.deny_write = ["tools"]\n{server}{more}']:
        assert (done := site.check(rules)).returncode == 0, done.stderr


def test_no_way_to_start_a_program_gets_past_a_refusal(agsh, tree):
    attempts = [
        "os.execve(os.open('/usr/bin/rm', os.O_RDONLY), ['other', '-r', 'customers'], {})",
        "os.execv('/usr/bin/rm', ['other', '-r', 'customers'])",
    ]
    with Session(agsh, tree(FILES), ENGINEER + GATES) as mcp:
        for attempt in attempts:
            assert (
                "PermissionError"
                in mcp.result("exec_command", argv=["python3", "-c", f"import os; {attempt}"])["stderr"]
            )
        allowed = attempts[0].replace("'-r', 'customers'", "'notes'")
        assert mcp.result("exec_command", argv=["python3", "-c", f"import os; {allowed}"])["exit_code"] == 0


@pytest.mark.parametrize(("path", "throws"), [("a%2Fplain", True), ("a;x/plain", True), ("b/plain", False)])
def test_each_spelling_of_a_url_throws_its_switch(agsh, tree, web, path, throws):
    manifest = f'{ENGINEER}{rule(f"{web.url}/**")}[[after]]\nhttp = ["{web.url}/a/**"]\ndrop = ["write"]'
    with Session(agsh, tree(), manifest) as mcp:
        assert mcp.result("http_get", url=f"{web.url}/{path}")
        assert bool(mcp.call("write_file", path="a", content="").get("isError")) == throws


def test_a_call_that_is_cancelled_still_throws_its_switch(agsh, tree):
    manifest = f'{ENGINEER}[[after]]\nverb = ["exec_command"]\ndrop = [{{ verbs = ["list_dir"] }}]'
    with Session(agsh, workspace := tree(), manifest) as mcp:
        assert mcp.result("list_dir", path=".")
        request_id = mcp.begin_shell("touch begun; sleep 999")
        eventually((workspace / "begun").exists, "the command has started")
        mcp.send({"method": "notifications/cancelled", "params": {"requestId": request_id}})
        eventually(lambda: mcp.call("list_dir", path=".").get("isError"), "the switch is thrown")
