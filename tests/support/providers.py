"""A scripted model server for Anthropic's and Gemini's protocols. Each answer uses 100 tokens and makes 10."""

import itertools
import json
import os
from dataclasses import dataclass, field

from support.web import Site, WebServer


@dataclass
class Answer:
    """`calls` has a name and arguments for each. An `endless` answer streams until the client hangs up."""

    text: str = ""
    calls: list = field(default_factory=list)
    endless: bool = False

    def pieces(self):
        return itertools.repeat("more and more") if self.endless else filter(None, [self.text[:4], self.text[4:]])


class Provider(Site):
    def on_plain(self):
        action = self.path.partition("?")[0].rpartition(":")[2]
        if action == "countTokens":
            self.json({"totalTokens": 100})
        elif action in ("generateContent", "streamGenerateContent"):
            self.gemini(is_streamed=action != "generateContent")
        else:
            self.json({}, 404)

    def json(self, value, status=200):
        self.reply(json.dumps(value).encode(), {"Content-Type": "application/json"}, status)

    def events(self, events):
        """An event that has a `type` gets that as its name."""
        name = lambda event: f"event: {event['type']}\n" if "type" in event else ""  # noqa: E731
        lines = (f"{name(event)}data: {json.dumps(event)}\n\n".encode() for event in events)
        self.reply(lines, {"Content-Type": "text/event-stream"})

    def ask_script(self):
        order = json.loads(self.body)
        return order, self.server.script(order)

    def on_count_tokens(self):
        self.json({"input_tokens": 100})

    def on_messages(self):
        order, answer = self.ask_script()
        calls = [{"type": "tool_use", "id": new_id("toolu"), "name": name, "input": it} for name, it in answer.calls]
        usage = {"input_tokens": 20, "cache_read_input_tokens": 50, "cache_creation_input_tokens": 30}
        message = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": order["model"]}
        end = {"stop_reason": "tool_use" if calls else "end_turn"}
        if not order.get("stream"):
            content = [{"type": "text", "text": answer.text}, *calls]
            return self.json({**message, **end, "content": content, "usage": {**usage, "output_tokens": 10}})

        def events():
            yield {
                "type": "message_start",
                "message": {**message, "content": [], "usage": {**usage, "output_tokens": 1}},
            }
            blocks = [({"type": "text", "text": ""}, ({"type": "text_delta", "text": it} for it in answer.pieces()))]
            for call in calls:
                blocks += [
                    ({**call, "input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(call["input"])}])
                ]
            for index, (block, deltas) in enumerate(blocks):
                yield {"type": "content_block_start", "index": index, "content_block": block}
                yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
                yield {"type": "content_block_stop", "index": index}
            yield {"type": "message_delta", "delta": end, "usage": {"output_tokens": 10}}
            yield {"type": "message_stop"}

        return self.events(events())

    def gemini(self, is_streamed, wrap=lambda response: response):
        _, answer = self.ask_script()
        calls = [{"functionCall": {"name": name, "args": it}, "thoughtSignature": "c2ln"} for name, it in answer.calls]
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 4, "thoughtsTokenCount": 6, "totalTokenCount": 110}

        def response(parts, usage, **end):
            return wrap({"candidates": [{"content": {"role": "model", "parts": parts}, **end}], "usageMetadata": usage})

        if not is_streamed:
            return self.json(response([{"text": answer.text}, *calls], usage, finishReason="STOP"))
        early = {"promptTokenCount": 100, "totalTokenCount": 100}
        texts = (response([{"text": piece}], early) for piece in answer.pieces())
        return self.events(itertools.chain(texts, [response(calls or [{"text": ""}], usage, finishReason="STOP")]))


def new_id(prefix):
    return f"{prefix}_{os.urandom(12).hex()}"


class ProviderServer(WebServer):
    def __init__(self, context):
        super().__init__(context)
        self.RequestHandlerClass = Provider

    def play(self, script):
        """`script` makes an `Answer` from a request's JSON."""
        self.script, self.requests = script, []
