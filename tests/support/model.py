"""An OpenAI-compatible server that follows a script, and records what it was asked."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field

from support.agsh import PATIENCE
from support.web import Site, WebServer, serving


@dataclass
class Turn:
    """One answer. `calls` has a name and arguments for each, and `text` may be made from the request."""

    text: object = ""
    calls: list = field(default_factory=list)
    usage: tuple | None = (100, 10)
    status: int = 200
    headers: dict = field(default_factory=dict)
    # After the first chunk of a stream: "die", "hang", "wait" for the server's `go_on`, or go on "for ever".
    # After the last: "close late" or "stay open". With "not streamed", it comes whole even if a stream was asked for.
    then: str = ""
    # The finish reason, where it is not the usual one. None sends none.
    finish: str | None = ""
    # The body of an error.
    error: object = None
    # The model's `reasoning_content`. With it, its first call has a `SIGNATURE`.
    reasoning: str | None = None


SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}


def calling(name, /, **arguments):
    return Turn(calls=[(name, json.dumps(arguments))])


def last_message(order):
    return order["messages"][-1]["content"]


ECHO = Turn(last_message)


class Scripted(Site):
    def on_responses(self):
        self.reply(b'{"output": []}', {"Content-Type": "application/json"})

    def on_completions(self):
        order = json.loads(self.body)
        self.server.orders.append(order)
        script = self.server.script
        turn = script(order) if callable(script) else script.pop(0) if len(script) > 1 else script[0]
        if turn.status != 200:
            error = turn.error or {"error": {"message": f"scripted {turn.status} for {self.echo.decode()}"}}
            return self.reply(json.dumps(error).encode(), turn.headers, turn.status)
        text = turn.text(order) if callable(turn.text) else turn.text
        calls = [
            {"index": index, "id": f"id{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(turn.calls)
        ]
        thought = {} if turn.reasoning is None else {"reasoning_content": turn.reasoning}
        if thought and calls:
            calls[0]["extra_content"] = SIGNATURE
        usage = turn.usage and dict(zip(["prompt_tokens", "completion_tokens"], turn.usage, strict=True))
        usage = usage and {**usage, "total_tokens": sum(turn.usage)}
        frame = {"id": "c", "created": 0, "model": order["model"]}
        usual = "tool_calls" if calls else "stop"
        end = {"index": 0, "finish_reason": usual if turn.finish == "" else turn.finish}
        if not order.get("stream") or turn.then == "not streamed":
            choice = {**end, "message": {"role": "assistant", "content": text, "tool_calls": calls or None, **thought}}
            whole = {**frame, "object": "chat.completion", "choices": [choice], "usage": usage}
            return self.reply(json.dumps(whole).encode(), {"Content-Type": "application/json"})

        def chunk(delta, **more):
            choices = [] if delta is None else [{"index": 0, "delta": delta, **more.pop("choice", {})}]
            data = {**frame, "object": "chat.completion.chunk", "choices": choices, **more}
            return f"data: {json.dumps(data)}\n\n".encode()

        def chunks():
            if thought:
                yield chunk({"reasoning_content": turn.reasoning[:4], "content": None})
                yield chunk({"reasoning_content": turn.reasoning[4:], "content": None})
            yield chunk({"role": "assistant", "content": text[:4]})
            if turn.then == "die":
                raise OSError("the script says so")
            if turn.then == "hang":
                self.rfile.read()
                raise OSError("the gateway has hung up")
            assert turn.then != "wait" or self.server.go_on.wait(PATIENCE)
            while turn.then == "for ever":
                yield chunk({"content": "more"})
            yield chunk({"content": text[4:]})
            for call in calls:
                name, arguments = call["function"].values()
                yield chunk({"tool_calls": [{**call, "function": {"name": name, "arguments": arguments[:3]}}]})
                yield chunk({"tool_calls": [{"index": call["index"], "function": {"arguments": arguments[3:]}}]})
            yield chunk({}, choice=end)
            if usage and order.get("stream_options", {}).get("include_usage"):
                yield chunk(None, usage=usage)
            yield b"data: [DONE]\n\n"
            if turn.then == "close late":
                time.sleep(0.1)
            if turn.then == "stay open":
                self.rfile.read()
                raise OSError("the gateway has hung up")

        write = lambda: self.reply(chunks(), {"Content-Type": "text/event-stream"})  # noqa: E731
        return self.until_hung_up(write) if turn.then in ("die", "hang", "for ever", "stay open") else write()


class ModelServer(WebServer):
    """`script` is a list of turns, whose last is repeated, or a function of the request."""

    def __init__(self, context=None):
        super().__init__(context)
        self.RequestHandlerClass = Scripted
        self.play(ECHO)

    def play(self, *script):
        self.script = script[0] if callable(script[0]) else list(script)
        self.orders, self.requests, self.hung_up, self.go_on = [], [], [], threading.Event()

    def table(self, name="small", **more):
        """For `model =` or `fallback =`. Each of `more` is TOML."""
        keys = {"url": f'"{self.url}/v1"', "name": f'"{name}"', **more}
        return "{ " + ", ".join(f"{key} = {value}" for key, value in keys.items()) + " }"

    @property
    def line(self):
        return f"model = {self.table()}\n"


@contextlib.contextmanager
def scripted_model(context=None):
    with serving(ModelServer(context)) as server:
        yield server
