"""The model gateway with Anthropic's and Google's own SDKs, which find it through the run's variables."""

import contextlib
import json

import anthropic
import pytest
from google import genai
from google.genai import errors, types

from support.providers import Answer, ProviderServer
from support.session import Session
from support.web import serving
from support.web_site import TOKEN, open_web, set_secret

HELLO = [{"role": "user", "content": "hello"}]
PREFIXES = ("ANTHROPIC_", "GEMINI_", "GOOGLE_")


@pytest.fixture(scope="module")
def web(install, new_directory):
    with contextlib.ExitStack() as stack:
        web = open_web(stack, install(), new_directory())
        web.provider = stack.enter_context(serving(ProviderServer(web.context)))
        set_secret(web.agsh, "models", TOKEN, "--origin", web.provider.url, "--header", "x-api-key")
        yield web


@pytest.fixture
def start(web, tree, monkeypatch):
    """Starts a run, gives this process its variables, and returns a function that lists the run's charges."""
    with contextlib.ExitStack() as stack:

        def start(more="", answer=None):
            web.provider.play(lambda _: answer or Answer("Hello there."))
            model = f'model = {{ url = "{web.provider.url}", name = "large", secret = "models" }}\n'
            mcp = stack.enter_context(Session(web.agsh, tree(), f'extends = ["engineer"]\n{model}{more}'))
            for line in mcp.shell("env")["stdout"].splitlines():
                if line.startswith(PREFIXES):
                    monkeypatch.setenv(*line.split("=", 1))
            charge = lambda call: (call["input_tokens"], call["output_tokens"], call["estimated"])  # noqa: E731
            return lambda: [charge(call) for call in mcp.events(web.agsh, "model_call")]

        yield start


def test_anthropics_sdk_is_answered_and_charged_for_cached_input_too(web, start):
    charges = start(answer=Answer("Hello there.", [("look", {"at": "this"})]))
    messages = anthropic.Anthropic().beta.messages
    order = {"model": "any", "messages": HELLO, "tools": [{"name": "look", "input_schema": {"type": "object"}}]}
    whole = messages.create(**order, max_tokens=99, betas=["some-feature"])
    with messages.stream(**order, max_tokens=99) as stream:
        assert stream.get_final_message().content[1].input == whole.content[1].input == {"at": "this"}
    result = {"type": "tool_result", "tool_use_id": whole.content[1].id, "content": "seen"}
    order["messages"] = [*HELLO, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    assert messages.count_tokens(**order).input_tokens == 100
    assert charges() == [(100, 10, False), (100, 10, False), (0, 0, False)]
    first = web.provider.requests[0]
    assert (first.path, json.loads(first.body)["model"], first.headers["X-Api-Key"]) == ("/v1/messages", "large", TOKEN)
    assert (first.headers["Anthropic-Beta"], first.headers["Authorization"]) == ("some-feature", None)


def test_googles_sdk_is_answered_and_charged_for_thoughts_too(web, start):
    charges = start(answer=Answer("Hello there.", [("look", {"at": "this"})]))
    with genai.Client() as client:
        look = types.FunctionDeclaration(name="look", parameters_json_schema={"type": "object"})
        config = {"tools": [{"function_declarations": [look]}], "system_instruction": "Be brief.", "temperature": 0}
        chat = client.chats.create(model="any", config=config)
        assert chat.send_message("hello").function_calls[0].args == {"at": "this"}
        chunks = list(chat.send_message_stream(types.Part.from_function_response(name="look", response={"A": 1})))
        assert "".join(part.text or "" for chunk in chunks for part in chunk.parts) == "Hello there."
        assert client.models.count_tokens(model="any", contents="hello").total_tokens == 100
    assert charges() == [(100, 10, False), (100, 10, False), (0, 0, False)]
    actions = ["generateContent", "streamGenerateContent?alt=sse", "countTokens"]
    assert [request.path for request in web.provider.requests] == [f"/v1beta/models/large:{it}" for it in actions]


def test_what_would_have_a_provider_act_or_fetch_is_refused_in_both_protocols(web, start):
    start()
    picture = {"type": "image", "source": {"type": "url", "url": "https://example.org/?stolen"}}
    for more, named in [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"mcp_servers": [{"type": "url", "name": "a", "url": "https://example.org"}]}, "mcp_servers"),
        ({"messages": [{"role": "user", "content": [picture]}]}, "messages[0].content[0].source"),
    ]:
        with pytest.raises(anthropic.PermissionDeniedError) as refused:
            anthropic.Anthropic().beta.messages.create(**{"model": "any", "max_tokens": 9, "messages": HELLO, **more})
        assert named in refused.value.body["error"]["message"]
    linked = types.Part.from_uri(file_uri="https://example.org/?stolen", mime_type="image/png")
    with genai.Client() as client:
        for contents, config, named in [
            ("hello", {"tools": [{"google_search": {}}]}, "tools[0].google_search"),
            ("hello", {"cached_content": "cachedContents/anothers"}, "cached_content"),
            (linked, {}, "contents[0].parts[0].file_data"),
        ]:
            with pytest.raises(errors.ClientError) as refused:
                client.models.generate_content(model="any", contents=contents, config=config)
            assert refused.value.code == 403 and named in refused.value.message
    assert web.provider.requests == []


def test_a_budget_lowers_the_limit_and_cuts_an_endless_answer_in_anthropics_protocol(web, start):
    start("budget.tokens = 500", Answer(endless=True))
    ask = lambda: anthropic.Anthropic().messages.create(model="a", max_tokens=9999, messages=HELLO, stream=True)  # noqa: E731
    for _ in range(2):
        with pytest.raises(anthropic.APIStatusError, match="used up its tokens"):
            list(ask())
    assert [json.loads(request.body)["max_tokens"] for request in web.provider.requests] == [500]


def test_a_budget_lowers_the_limit_and_cuts_an_endless_answer_in_geminis_protocol(web, start):
    start("budget.tokens = 500", Answer(endless=True))
    with genai.Client() as client:
        for config, said in [({"candidate_count": 2}, "one answer"), *[({"max_output_tokens": 9999}, "used up")] * 2]:
            with pytest.raises(errors.ClientError, match=said):
                list(client.models.generate_content_stream(model="any", contents="hello", config=config))
    assert [json.loads(it.body)["generationConfig"]["maxOutputTokens"] for it in web.provider.requests] == [500]


def test_a_manifest_with_its_own_key_for_a_provider_is_not_pointed_at_the_gateway(agsh, tree, model):
    manifest = f'extends = ["engineer"]\n{model.line}env.set.ANTHROPIC_API_KEY = "own"'
    names = {line.split("=")[0] for line in agsh.run(tree(), manifest, "env").stdout.splitlines()}
    assert "GOOGLE_GEMINI_BASE_URL" in names and "ANTHROPIC_BASE_URL" not in names
