"""One server that stands for each agent's provider: its logins, and a model that takes the steps of a script."""

import json

from support.login import Tokens
from support.providers import Answer, Provider, new_id
from support.web import WebServer

HOSTS = [
    "api.anthropic.com",
    "platform.claude.com",
    "chatgpt.com",
    "auth.openai.com",
    "api.openai.com",
    "cloudcode-pa.googleapis.com",
    "generativelanguage.googleapis.com",
    "oauth2.googleapis.com",
    "www.googleapis.com",
]
# What marks a tool's result in a request, in each protocol.
RESULTS = ['"type": "tool_result"', '_call_output"', '"functionResponse"', '"role": "tool"']
LAST_WORDS = "All steps are taken."


class AnyProvider(Provider):
    def on_token(self):
        self.server.grant(self)

    def is_admitted(self):
        keys = [self.headers["X-Api-Key"], self.headers["X-Goog-Api-Key"], self.headers["Authorization"]]
        if self.server.admits(self) or {self.server.key, f"Bearer {self.server.key}"} & set(keys):
            return True
        self.json({"type": "error", "error": {"type": "authentication_error", "code": 401, "message": "expired"}}, 401)
        return False

    def on_messages(self):
        if self.is_admitted():
            super().on_messages()

    def on_tokeninfo(self):
        if self.is_admitted():
            self.json({"expires_in": 3600, "scope": "openid"})

    def on_check(self):
        routing = {"workspace_backend_origin": "NO_CONSTRAINT", "account_routing_override": "NO_CONSTRAINT"}
        self.json({"accounts": [{"id": "account", **routing}]})

    def on_models(self):
        self.json({"models": []})

    def on_plain(self):
        action = self.path.partition("?")[0].rpartition(":")[2]
        if not self.is_admitted():
            return
        if action == "loadCodeAssist":
            self.json({"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "project"})
        elif "v1internal" in self.path and action.endswith("enerateContent"):
            self.gemini(action != "generateContent", wrap=lambda response: {"response": response})
        elif "v1internal" in self.path:
            self.json({})
        else:
            super().on_plain()

    def on_responses(self):
        if self.command != "POST":
            # This is how the provider tells a client to do without a WebSocket.
            return self.json({}, 426)
        if not self.is_admitted():
            return None
        order, answer = self.ask_script()
        text = {"type": "output_text", "text": answer.text, "annotations": []}
        items = [{"type": "message", "id": new_id("msg"), "role": "assistant", "content": [text]}]
        for name, arguments in answer.calls:
            namespace, _, name = name.rpartition(".")
            call = {"id": new_id("fc"), "call_id": new_id("call"), "name": name, "status": "completed"}
            call |= {"namespace": namespace} if namespace else {}
            items = [{**call, "type": "function_call", "arguments": json.dumps(arguments)}]
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        response = {"id": new_id("resp"), "created_at": 0, "model": order["model"]}
        events = [{"type": "response.created", "response": response}]
        for item in items:
            events += [{"type": "response.output_item.added", "output_index": 0, "item": item}]
            if item["type"] == "message":
                events += [{"type": "response.output_text.delta", "item_id": item["id"], "delta": answer.text}]
            events += [{"type": "response.output_item.done", "output_index": 0, "item": item}]
        return self.events([*events, {"type": "response.completed", "response": {**response, "usage": usage}}])

    def on_completions(self):
        if self.is_admitted():
            order, answer = self.ask_script()
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer.text}}
            usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
            self.json(
                {"id": "c", "object": "chat.completion", "model": order["model"], "choices": [choice], "usage": usage}
            )


class AgentServer(WebServer, Tokens):
    def __init__(self, context):
        WebServer.__init__(self, context)
        Tokens.__init__(self)
        self.RequestHandlerClass, self.key = AnyProvider, self.mint()
        self.play([])

    def play(self, steps, text=LAST_WORDS):
        """Each step is a tool's name and its arguments. `conversation` becomes the last request that offers tools."""
        self.steps, self.text, self.conversation = steps, text, ""

    def script(self, order):
        text = json.dumps(order)
        # Agents also ask for titles and the like, with no tools.
        if self.steps and not order.get("request", order).get("tools"):
            return Answer("{}")
        self.conversation = text
        taken = sum(map(text.count, RESULTS))
        return Answer("Next.", [self.steps[taken]]) if taken < len(self.steps) else Answer(self.text)
