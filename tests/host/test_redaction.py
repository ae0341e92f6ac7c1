"""No credential reaches the log, nor anything that reads or exports it."""

import contextlib
import hashlib
import json
import re

import pytest

from support.children import Child, ask, decide
from support.fixtures import agsh_per_module  # noqa: F401
from support.session import Session, kill_broker
from support.triggers import Triggers
from support.web import WebServer, leaks, rule, serving
from support.web_site import set_secret

ENGINEER = 'extends = ["engineer"]\n'
MARK = "[redacted]"
# Nothing in their form gives these away. Each test's other credentials have "hush" in them.
STORED, SHORT = "hush/stored+value=here", "hushpin"


@pytest.fixture(scope="module", autouse=True)
def secrets(agsh):
    set_secret(agsh, "long", STORED, "--origin", "https://a.test")
    set_secret(agsh, "short", SHORT, "--origin", "https://a.test")


def everything(agsh):
    """The log's files, its export and the list of runs."""
    shown = [agsh.cli("audit", "tail", "--format", "ocsf").stdout, agsh.cli("ps", "--all", "--json").stdout]
    return "".join(shown).encode() + b"".join(path.read_bytes() for path in agsh.state.glob("log.sqlite*"))


def hushed(log):
    """Each credential in it, with what is around that."""
    return {log[max(found.start() - 60, 0) : found.end() + 20] for found in re.finditer(b"hush", log)}


def started(agsh):
    return agsh.events(agsh.last_run(), "run_started")[0]


def test_a_runs_start_has_its_command_and_manifest_without_credentials(agsh, tree):
    manifest = (
        'extends = ["python"]\nenv.set.A = "hush-1"\nengine.env.set.B = "hush-2"\nengine.exec.allow = ["/usr/bin"]\n'
    )
    words = ["-H", "Authorization: Bearer hush", "https://bob:hush@a.test/b?c=hush", f"x{STORED}x", SHORT, "plain"]
    flags = [*agsh.flags(tree(), manifest), "--scope", "token:hush", "--scope", "issue:42"]
    done = agsh.cli("run", *flags, "--", "sh", "-c", "echo $B $2", "sh", *words)
    assert done.stdout == "hush-2 Authorization: Bearer hush\n"
    assert not hushed(everything(agsh))
    [run] = [event for event in agsh.events(kind="run_started")[-2:] if not event["engine"]]
    logged = [f"Authorization: Bearer {MARK}", f"https://{MARK}@a.test/b?c={MARK}", f"x{MARK}x", MARK, "plain"]
    assert (run["command"][5:], run["scope"]) == (logged, {"token": MARK, "issue": "42"})
    variables = json.loads(run["manifest"])["env"]["set"]
    assert (variables["A"], variables["PIP_DISABLE_PIP_VERSION_CHECK"]) == (MARK, "1")
    assert run["manifest_sha256"] == hashlib.sha256(run["manifest"].encode()).hexdigest()


def test_calls_children_requests_and_live_runs_show_no_credential(agsh, tree):
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(serving(WebServer(None))).url
        manifest = ENGINEER + 'env.set.BOT_TOKEN = "hush-of-the-bot"\n' + rule(f"{url}/**")
        mcp = stack.enter_context(Session(agsh, tree(), manifest, "--record=arguments", "--scope", f"a:{STORED}"))
        assert mcp.result("exec_command", argv=["echo", "--password=hush"])["stdout"] == "--password=hush\n"
        mcp.refusal("exec_command", argv=["curl -H 'X-Key: hush' https://a.test/?k=hush"])
        mcp.result("write_file", path="a", content=f"user = bob\npassword = 'hush'\n{STORED.encode().hex()}")
        mcp.refusal("read_file", path=f"/etc/shadow/{STORED}")
        mcp.result("report", text="The password is hush.")
        mcp.result("http_get", url=f"{url}/bothush-of-the-bot/{STORED}")
        mcp.refusal("http_post", url="https://hooks.slack.com/services/T/B/hush")
        Child(mcp, manifest={"extends": ["engineer"], "env": {"set": {"PIN": "hush"}}})
        asked = ask(mcp, {"net": {"http": [{"url": "https://a.test/?token=hush"}]}}, f"I have {STORED}.")
        decide(agsh, "refuse", asked["id"], "--note", "Use API_KEY=hush instead.")
        kill_broker(agsh)
        mcp.result("exec_command", argv=["true", "hush-of-the-bot"])
        log = everything(agsh)
    assert not hushed(log) and leaks(STORED, log) == [] and b"user = bob" in log


def test_a_trigger_and_a_prompt_are_logged_without_credentials(agsh, tree, model):
    triggers = Triggers(agsh, tree(), ENGINEER + 'env.set.A = "hush"\n')
    triggers.add("hook", "--webhook", script=f"TOKEN=hush true {SHORT}")
    triggers.do("remove", "hook")
    assert agsh.events(kind="trigger_changed")[0]["trigger"]["terms"]["command"][2] == f"TOKEN={MARK} true {MARK}"
    prompt = "Deploy with sk-hush0123456789abcdef and the password hush12."
    assert agsh.cli("agent", *agsh.flags(tree(), ENGINEER + model.line), prompt).stdout.strip() == prompt
    assert started(agsh)["command"][2].startswith(f"Deploy with {MARK} and the password ")
    assert not hushed(everything(agsh))


def test_no_hash_in_the_log_tests_a_guess_yet_equal_inputs_compare_equal(agsh, tree):
    workspace = tree({"pin": "1234"})

    def work(pin):
        with Session(agsh, workspace, ENGINEER + f'env.set.PIN = "{pin}"') as mcp:
            mcp.result("exec_command", argv=["cat"], stdin=pin)
            assert mcp.result("file_info", path="pin")["sha256"] == hashlib.sha256(b"1234").hexdigest()
        return started(agsh)

    first = work("1234")
    agsh.stop()
    same, other = work("1234"), work("4321")
    assert hashlib.sha256(b"1234").hexdigest().encode() not in everything(agsh)
    assert first["manifest_sha256"] == other["manifest_sha256"]
    assert agsh.cli("diff", first["run_id"], same["run_id"]).returncode == 0
    differences = agsh.cli("diff", first["run_id"], other["run_id"]).stdout
    assert "env.set values" in differences and "stdin" in differences
    assert (agsh.state / "digest-key.json").stat().st_mode & 0o777 == 0o600


def test_a_run_cannot_test_guesses_at_a_short_secret_that_it_was_not_given(installation, tree):
    set_secret(installation, "short", SHORT, "--origin", "https://a.test")
    for manifest, logged in [("", SHORT), (rule("https://a.test/**", secret="short"), MARK)]:
        with Session(installation, tree(), ENGINEER + manifest) as mcp:
            mcp.result("report", text=SHORT)
            assert mcp.result("get_history")["calls"][0]["target"] == logged


def test_a_standing_approval_holds_only_for_the_same_hidden_values(agsh, tree):
    workspace, statuses = tree(), []
    for value in "aba":
        manifest = f'extends = ["reader"]\nverbs = ["request_capability"]\nenv.set.A = "{value}"'
        with Session(agsh, workspace, manifest) as mcp:
            asked = ask(mcp, {"verbs": ["list_dir"]})
            if not statuses:
                decide(agsh, "approve", asked["id"], "--standing", "1d")
            statuses.append(asked["status"])
    assert statuses == ["pending", "pending", "approved"]


def test_replay_never_executes_with_a_mark_for_a_value(agsh, tree):
    workspace, python = tree(), 'extends = ["engineer", "python"]\n'

    def again(*flags):
        done = agsh.cli("replay", run_id, "--execute", *flags)
        return done.returncode, done.stderr.splitlines()[-1]

    agsh.run(workspace, python, "printenv", "PIP_DISABLE_PIP_VERSION_CHECK")
    run_id = agsh.last_run()
    assert again() == (0, "1")

    manifest = ENGINEER + 'env.set.A = "b"'
    agsh.run(workspace, manifest, "printenv", "A")
    run_id = agsh.last_run()
    assert agsh.cli("replay", run_id).returncode == 0 and "--manifest" in again()[1]
    assert again(*agsh.flags(workspace, manifest)[:2]) == (0, "b")

    agsh.run(workspace, ENGINEER, "true", "--token=hush")
    run_id = agsh.last_run()
    assert "credential" in again()[1]
    with Session(agsh, workspace, ENGINEER, "--record=arguments") as mcp:
        mcp.result("exec_command", argv=["true", "--token=hush"])
    run_id = agsh.last_run()
    assert "credential" in again()[1]
