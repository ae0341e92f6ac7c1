"""An OAuth server whose refresh tokens work once, and an API that takes only its latest access token."""

import json
import os
import urllib.parse

from support.web import Site, WebServer


class Tokens:
    """One login's state."""

    def __init__(self):
        self.issued, self.grants = [], []
        self.client_secret, self.access_token, self.refresh_token = self.mint(), self.mint(), self.mint()

    def mint(self):
        self.issued.append(f"token-{os.urandom(12).hex()}")
        return self.issued[-1]

    def revoke(self):
        self.access_token = None

    def grant(self, request):
        """Answers a request to the token URL."""
        is_json = "json" in request.headers["Content-Type"]
        asked = json.loads(request.body) if is_json else dict(urllib.parse.parse_qsl(request.body.decode()))
        proof = "refresh_token" if asked["grant_type"] == "refresh_token" else "client_secret"
        headers = {"Content-Type": "application/json"}
        if asked.get(proof) != getattr(self, proof):
            error = {"error": "invalid_grant", "error_description": str(asked)}
            return request.reply(json.dumps(error).encode(), headers, 400)
        self.grants.append(asked)
        self.access_token, self.refresh_token = self.mint(), self.mint()
        granted = {"access_token": self.access_token, "refresh_token": self.refresh_token, "expires_in": 3600}
        return request.reply(json.dumps({**granted, "token_type": "Bearer"}).encode(), headers)

    def admits(self, request):
        return request.headers["Authorization"] == f"Bearer {self.access_token}"


class Login(Site):
    def on_token(self):
        self.server.grant(self)

    def on_private(self):
        self.reply(b"welcome\n", status=200 if self.server.admits(self) else 401)


class LoginServer(WebServer, Tokens):
    def __init__(self, context):
        WebServer.__init__(self, context)
        Tokens.__init__(self)
        self.RequestHandlerClass = Login
