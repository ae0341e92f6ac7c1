"""The model gateway, as a run's programs reach it."""

import contextlib
import json
import socket
from types import SimpleNamespace

import pytest

from support.agsh import eventually
from support.children import Child
from support.human_door import begin, request
from support.log import damage, no_room
from support.model import ECHO, Turn, scripted_model
from support.session import Session, kill_broker
from support.web import leaks
from support.web_site import TOKEN, open_web, set_secret

ENGINEER = 'extends = ["engineer"]\n'
HELLO = {"model": "any", "messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture(scope="module")
def web(install, new_directory):
    with contextlib.ExitStack() as stack:
        web = open_web(stack, install(), new_directory())
        web.hosted = stack.enter_context(scripted_model(web.context))
        set_secret(web.agsh, "models", TOKEN, "--origin", web.hosted.url)
        yield web


@pytest.fixture
def hosted(web):
    web.hosted.play(ECHO)
    return web.hosted


class Gateway:
    """In this tier whoever has a run's key can reach its gateway, so the tests call it from outside."""

    def __init__(self, agsh, mcp):
        self.agsh, self.mcp = agsh, mcp
        self.run_id = mcp.result("get_session")["run_id"]
        told = mcp.result("exec_command", argv=["printenv", "OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"])
        self.url, self.key, self.name = told["stdout"].split()

    def post(self, body=HELLO, path="/v1/chat/completions", how=request, **headers):
        return how(self.url, "POST", path, {"Authorization": f"Bearer {self.key}", **headers}, body)

    def chunks(self, **more):
        lines = self.post({**HELLO, "stream": True, **more}).body.split("\n\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def calls(self):
        return self.agsh.events(self.run_id, "model_call")


@contextlib.contextmanager
def gateway(agsh, tree, manifest):
    with Session(agsh, tree(), ENGINEER + manifest) as mcp:
        yield Gateway(agsh, mcp)


def showing(url):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    return {"messages": [picture, *HELLO["messages"]]}


def fields(event, *names):
    return tuple(event[name] for name in names)


def test_the_broker_adds_the_key_and_names_the_model_and_the_run_holds_neither_key_nor_host(web, hosted, tree):
    with gateway(web.agsh, tree, "autonomy = 1\nmodel = " + hosted.table("large", secret='"models"')) as run:
        curl = (
            'curl -sS -H "Authorization: Bearer $OPENAI_API_KEY" -H "OpenAI-Project: other" -d "$1" "$OPENAI_BASE_URL"'
        )
        argv = ["sh", "-c", curl + "/chat/completions", "sh", json.dumps(HELLO)]
        answer = json.loads(run.mcp.result("exec_command", argv=argv)["stdout"])
        assert (answer["model"], answer["choices"][0]["message"]["content"], run.name) == ("large", "hello", "large")
        [sent] = hosted.requests
        assert (sent.headers["Authorization"], sent.headers["OpenAI-Project"]) == (f"Bearer {TOKEN}", None)
        assert run.mcp.shell(f"curl -sk {hosted.url}/v1/chat/completions")["exit_code"] == 7
        assert "http_post" not in run.mcp.tools and len(hosted.requests) == 1

        hosted.play(Turn(status=401))
        refused = run.post()
        assert refused.status == 401 and "scripted 401" in str(refused.body) and len(hosted.requests) == 1
        assert not leaks(TOKEN, [refused.body, run.mcp.shell("env"), web.agsh.events(run.run_id)])
        assert "hello" not in json.dumps(run.calls())
        names = ["model", "status", "input_tokens", "output_tokens", "estimated"]
        assert [fields(call, *names) for call in run.calls()] == [
            ("large", 200, 100, 10, False),
            ("large", 401, 0, 0, False),
        ]


def test_the_gateway_takes_only_its_runs_key_and_only_requests_for_answers(agsh, model, tree):
    with gateway(agsh, tree, model.line) as run:
        listed = request(run.url, "GET", "/v1/models", {"Authorization": f"Bearer {run.key}"})
        assert [one["id"] for one in listed.body["data"]] == ["small"]
        function = {"type": "function", "function": {"name": "f"}}
        for status, said, call in [
            (401, "OPENAI_API_KEY", lambda: run.post(Authorization="Bearer agsh-placeholder-model")),
            (404, "takes only", lambda: run.post(path="/v1/files")),
            (400, "not a JSON object", lambda: run.post(b"[]")),
            (400, "small letters", lambda: run.post({**HELLO, "Model": "other"})),
            (403, "outside the sandbox", lambda: run.post({**HELLO, "tools": [function, {"type": "web_search"}]})),
            (403, "fetch a link", lambda: run.post(showing("https://example.org/?stolen"))),
            (403, "`models`", lambda: run.post({**HELLO, "models": ["other"]})),
        ]:
            refused = call()
            assert refused.status == status and said in refused.body["error"]["message"]
        assert model.orders == [] and run.post({**showing("data:,"), "tools": [function]}).status == 200
        assert [bool(call["denial"]) for call in run.calls()] == [False] * 3 + [True] * 3 + [False]


def test_responses_take_the_clients_own_tools_and_content_and_nothing_of_the_providers(agsh, model, tree):
    def offering(tool):
        return {"type": "additional_tools", "role": "developer", "tools": [tool]}

    with gateway(agsh, tree, model.line) as run:
        for item, place in [
            (offering({"type": "web_search"}), "input[0].tools[0]"),
            ({"type": "tool_search_output", "tools": [{"type": "mcp"}]}, "input[0].tools[0]"),
            ({"type": "item_reference", "id": "msg_1"}, "input[0]"),
            ({"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}, "input[0].content[0].file_id"),
        ]:
            refused = run.post({"input": [item]}, "/v1/responses")
            assert refused.status == 403 and f"`{place}`" in refused.body["error"]["message"]
        assert model.requests == [] and all(call["denial"] for call in run.calls())
        items = [offering({"type": "function", "name": "f"}), {"role": "user", "content": "hello"}]
        assert run.post({"input": items}, "/v1/responses").status == 200
        assert json.loads(model.requests[0].body)["input"] == items


def test_a_stream_comes_as_it_is_made_and_is_metered_unasked(agsh, model, tree):
    model.play(Turn("one two", then="wait"))
    with gateway(agsh, tree, model.line) as run:
        with run.post({**HELLO, "stream": True}, how=begin) as stream:
            assert b'"content": "one "' in stream.readline()
            model.go_on.set()
            rest = stream.read()
        assert rest.endswith(b"data: [DONE]\n\n") and b"usage" not in rest
        assert run.chunks(stream_options={"include_usage": True})[-1]["usage"]["total_tokens"] == 110
        model.play(Turn("x" * 400, usage=None))
        run.chunks()
        metered = [fields(call, "output_tokens", "estimated") for call in run.calls()]
        assert metered == [(10, False), (10, False), (103, True)]


def test_tokens_are_shared_with_children_and_stay_spent_after_a_restart(install, model, tree):
    agsh = install()
    with gateway(agsh, tree, model.line + "budget.tokens = 300") as run:
        assert [run.post({**HELLO, **more}).status for more in ({"n": 2}, {"user": "x" * 200_000})] == [400, 402]
        assert run.post({**HELLO, "max_tokens": 9999}).status == 200
        child = Gateway(agsh, Child(run.mcp, role="engineer"))
        assert child.post({**HELLO, "max_tokens": 9999}).status == 200
        run.mcp.result("kill_process", job_id=child.mcp.job_id)
        eventually(lambda: len(agsh.runs()) == 1, "the child has ended")
        kill_broker(agsh)
        assert run.post({**HELLO, "max_tokens": 9999}).status == 200
        assert [order["max_tokens"] for order in model.orders] == [300, 190, 80]
        refused = run.post()
        assert (refused.status, refused.body["error"]["code"], len(model.orders)) == (402, "budget_spent", 3)
        assert run.calls()[-1]["denial"]["rule"] == "budget.tokens = 300"
        other = {"extends": ["base"], "model": {"url": f"{model.url}/v1", "name": "large"}}
        assert "the model large" in run.mcp.refusal("spawn_agent", argv=["true"], manifest=other)["message"]


@pytest.mark.parametrize(("then", "error"), [("close late", ""), ("stay open", "it was abandoned")])
def test_a_whole_answer_is_logged_as_abandoned_only_if_the_server_never_ends_it(agsh, model, tree, then, error):
    with gateway(agsh, tree, model.line) as run:
        model.play(Turn("some", then=then))
        assert run.chunks()[-1]["choices"][0]["finish_reason"] == "stop"
        [response] = eventually(lambda: agsh.events(run.run_id, "http_response"), "it is logged")
        assert (response["error"], run.calls()[0]["error"]) == (error, "")


def test_an_endless_answer_is_cut_at_the_budget_and_hanging_up_is_not_free(agsh, model, tree):
    with gateway(agsh, tree, model.line + "budget.tokens = 500") as run:
        model.play(Turn("some", then="hang"))
        with run.post({**HELLO, "stream": True}, how=begin) as stream:
            stream.readline()
        [abandoned] = eventually(run.calls, "it is logged")
        assert "abandoned" in abandoned["error"] and abandoned["input_tokens"] > 10 and abandoned["estimated"]
        eventually(lambda: model.hung_up, "the server is hung up on")
        model.play(Turn("some", then="for ever"))
        *words, last = run.chunks()
        assert last["error"]["code"] == "budget_spent" and 400 < len(words) < 500
        assert run.post().status == 402


def test_a_request_under_way_is_logged_through_an_unwritable_log_and_a_kill(installation, model, tree):
    with gateway(installation, tree, model.line) as run:
        model.play(Turn("some", then="wait"))
        model.go_on.clear()
        with run.post({**HELLO, "stream": True}, how=begin) as stream:
            stream.readline()
            with no_room(installation):
                model.go_on.set()
                stream.read()
        assert eventually(run.calls, "its tokens are logged")[0]["output_tokens"] == 10

        model.play(Turn("some", then="hang"))
        with run.post({**HELLO, "stream": True}, how=begin) as stream:
            stream.readline()
            eventually(lambda: installation.events(kind="http_response"), "the first has its end")
            damage(installation, installation.events(kind="model_call")[0]["seq"])
            kill_broker(installation)
        assert "is damaged" in run.post().body["error"]["message"] and len(model.orders) == 1
    lines = [json.loads(line) for line in installation.cli("audit", "tail", "--json").stdout.splitlines()]
    errors = [event["error"] for event in lines if event["kind"] == "http_response"]
    assert errors == ["", "agsh's services stopped during the call"]


def test_a_busy_server_is_asked_again_and_one_that_stays_so_gives_way_to_the_fallback(web, hosted, model, tree):
    table = hosted.table("large", secret='"models"', fallback=model.table())
    with gateway(web.agsh, tree, f"model = {table}") as run:
        hosted.play(Turn(status=429, headers={"Retry-After": "0.01"}), Turn(status=503), ECHO)
        assert run.post().body["model"] == "large"
        hosted.play(Turn(status=400))
        assert run.post().status == 400 and model.orders == []
        hosted.play(Turn(status=429, headers={"Retry-After": "600"}))
        assert [run.post().body["model"] for _ in range(2)] == ["small"] * 2
        assert len(hosted.orders) == 1 and {sent.headers["Authorization"] for sent in model.requests} == {None}
        course = [fields(call, "model", "attempts", "fallback") for call in run.calls()]
        assert course == [("large", 3, False), ("large", 1, False), ("small", 2, True), ("small", 1, True)]


def test_a_server_that_is_down_is_reported_unless_there_is_a_fallback(agsh, model, tree):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = SimpleNamespace(url=f"http://127.0.0.1:{unused.getsockname()[1]}")
        with gateway(agsh, tree, f"model = {type(model).table(down)}") as run:
            refused = run.post()
            assert refused.status == 502 and "refused" in refused.body["error"]["message"]
        with gateway(agsh, tree, f"model = {type(model).table(down, fallback=model.table('local'))}") as run:
            assert run.post().body["model"] == "local"


def test_a_model_is_held_to_the_hosts_ceiling_and_floor(install, model, tree):
    agsh = install()
    agsh.config.mkdir()
    for port, status in [(1, 1), (model.port, 0)]:
        (agsh.config / "host.toml").write_text(f'[ceiling.net]\nconnect = ["127.0.0.1:{port}"]\n')
        done = agsh.cli("check", agsh.flags(tree(), model.line)[1])
        assert done.returncode == status and ("model.url" in done.stderr) == bool(status)
    (agsh.config / "host.toml").write_text(f'[floor.net]\ndeny = ["127.0.0.1:{model.port}"]\n')
    with gateway(agsh, tree, model.line) as run:
        assert run.post().status == 403 and model.orders == []
