"""What the loop makes of a model's replies: how they end, what goes back, and a context that is full."""

import json

import pytest

from support.model import SIGNATURE, Turn, calling
from support.session import FILES, MANIFEST

WRITE = [("write_file", '{"path": "out", "content": "made"}')]
TOO_LONG = {"message": "This model's maximum context length is 8192 tokens."}


def work(agsh, model, workspace, *flags, **options):
    done = agsh.cli("agent", *agsh.flags(workspace, MANIFEST + model.line), *flags, "--json", "The task.", **options)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("turn", "code"),
    [
        (Turn(finish="content_filter"), "answer_withheld"),
        (Turn("Half of", WRITE, finish="sensitive"), "answer_withheld"),
        (Turn(finish="network_error"), "model_unavailable"),
        (Turn("Half of", finish="insufficient_system_resource", then="not streamed"), "model_unavailable"),
        (Turn(finish="model_context_window_exceeded"), "context_full"),
        (Turn("Half of", finish="length"), "answer_cut"),
        (Turn("Half of", finish=None), "model_unavailable"),
        (Turn("Half of", WRITE, finish="never heard of"), "model_error"),
        (Turn(finish="tool_calls"), "model_error"),
    ],
    ids=lambda it: it if isinstance(it, str) else str(it.finish),
)
def test_an_ending_that_is_not_known_to_be_good_is_a_failure(agsh, model, tree, turn, code):
    model.play(turn)
    workspace = tree()
    status, steps = work(agsh, model, workspace)
    assert (status, steps[-1]["code"], len(model.orders)) == (1, code, 1) and not (workspace / "out").exists()


@pytest.mark.parametrize(("calling_ends", "answer_ends"), [("stop", "STOP"), ("tool_use", "end_turn"), (None, "eos")])
def test_other_servers_good_endings_are_success(agsh, model, tree, calling_ends, answer_ends):
    model.play(Turn(calls=WRITE, finish=calling_ends), Turn("Done.", finish=answer_ends))
    workspace = tree()
    status, steps = work(agsh, model, workspace)
    assert (status, steps[-1]["text"], (workspace / "out").read_text()) == (0, "Done.", "made")
    assert {step["step"] for step in steps} == {"call", "result", "text", "answer"}


def test_no_call_of_a_reply_that_was_cut_off_is_made(agsh, model, tree):
    model.play(Turn(calls=[*WRITE, ("list_dir", "")], finish="length"), Turn("Sorry."))
    workspace = tree()
    assert work(agsh, model, workspace)[0] == 0 and not (workspace / "out").exists()
    assert all("cut off" in result["content"] for result in model.orders[-1]["messages"][-2:])


@pytest.mark.parametrize("then", ["", "not streamed"])
def test_the_assistants_message_goes_back_as_it_came(agsh, model, tree, then):
    arguments = ['{"path":  "a", "lines": 1}', '{"path": "sub/b"}']
    calls = [("read_file", text) for text in arguments]
    model.play(Turn("Looking.", calls, then=then, reasoning="I should read both."), Turn("Done."))
    assert work(agsh, model, tree(FILES))[0] == 0
    first, second = (
        {"id": f"id{at}", "type": "function", "function": {"name": "read_file", "arguments": text}}
        for at, text in enumerate(arguments)
    )
    assert model.orders[-1]["messages"][2] == {
        "role": "assistant",
        "content": "Looking.",
        "reasoning_content": "I should read both.",
        "tool_calls": [{**first, "extra_content": SIGNATURE}, second],
    }


@pytest.mark.parametrize(
    ("full", "window", "reasoning"),
    [
        (Turn(status=400, error={"error": TOO_LONG}), 30_000, ""),
        (Turn(status=400, error=[{"error": {"message": "The input token count exceeds the maximum"}}]), 6000, ""),
        (Turn(status=400, error={"object": "error", **TOO_LONG}), 30_000, "r" * 9000),
        (Turn(status=413, error="too large"), 30_000, ""),
        (Turn(finish="model_context_window_exceeded"), 30_000, ""),
        (Turn("It b", finish="length", usage=(8190, 2)), 30_000, ""),
    ],
    ids=["an error", "one result is too much", "long reasoning", "413", "a finish reason", "no room to answer"],
)
def test_a_conversation_that_outgrows_the_context_is_shortened(agsh, model, tree, full, window, reasoning):
    taken = []

    def script(order):
        if len(json.dumps(order["messages"])) > window:
            return full
        taken.append(order["messages"])
        if len(taken) > 5:
            return Turn("Done.")
        return Turn(calls=[("read_file", '{"path": "big"}'), ("get_session", "{}")], reasoning=reasoning)

    model.play(script)
    status, steps = work(agsh, model, tree({"big": "line\n" * 1500}), "--max-turns", 6)
    assert (status, steps[-1]["text"]) == (0, "Done.")
    assert any(step["step"] == "shortened" and "left out" in step["message"] for step in steps)
    assert "[agsh left out" in json.dumps(taken[-1]) and "line\\nline" in taken[-1][-2]["content"]
    for messages in taken:
        assert messages[:2] == taken[0] and messages[1]["content"] == "The task."
        called = [call["id"] for message in messages for call in message.get("tool_calls", [])]
        assert called == [message["tool_call_id"] for message in messages if message["role"] == "tool"]


def test_it_says_what_it_left_out_and_fails_once_that_does_not_help(agsh, model, tree):
    model.play(calling("read_file", path="big"), Turn(status=400, error={"error": TOO_LONG}))
    done = agsh.cli("agent", *agsh.flags(tree({"big": "line\n" * 1500}), MANIFEST + model.line), "The task.")
    assert (done.returncode, done.stdout) == (1, "") and len(model.orders) < 10
    for words in ["left out the end of 1 new result", "nothing more can be left out", "8192 tokens"]:
        assert words in done.stderr
