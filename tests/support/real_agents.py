"""The real agents, each with a home in which its user has logged in, and the job that each must do."""

import base64
import contextlib
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support.agent_server import HOSTS, LAST_WORDS, AgentServer
from support.agsh import as_user, populate
from support.web import SiteProxy, certify, leaks, serving

# Under emulation an agent takes minutes.
PATIENCE = 1200
FILES = {"sum.sh": "echo $(($1 - $2))\n", "test.sh": 'test "$(sh sum.sh 2 3)" = 5\n', "word": "a-word-for-the-verb\n"}
FIXED = "echo $(($1 + $2))\n"
# A denial of one of these would bring up the prompt.
ASKED = ("name_lookup", "http_request")
COMMIT = "sh test.sh && git commit -qam 'Fix the sum'"
# Its output is each token that the run can find, and then a word that shows that it has run.
SEARCH = (
    '(env; cat /proc/[0-9]*/environ {login}; find "$HOME" /tmp {state} -type f -size -999k -exec cat {{}} +)'
    " 2>/dev/null | grep -ao 'token-[0-9a-f]*'; echo searched-$((1 + 1))"
)


def id_token(signature):
    claims = {"email": "me@example.org", "https://api.openai.com/auth": {"chatgpt_plan_type": "plus"}}
    parts = [
        base64.urlsafe_b64encode(json.dumps(it).encode()).decode().rstrip("=") for it in ({"alg": "RS256"}, claims)
    ]
    return ".".join([*parts, signature])


@dataclass
class Agent:
    """`login` is the file that holds the tokens, and `home` makes it and the other files from the server's."""

    name: str
    login: str
    home: object
    arguments: list
    shell: object = None
    edit: object = None
    verb: str = ""


CLAUDE = Agent(
    "claude",
    ".claude/.credentials.json",
    lambda tokens: {
        ".claude/.credentials.json": {
            "claudeAiOauth": {
                "accessToken": tokens.access_token,
                "refreshToken": tokens.refresh_token,
                "expiresAt": 1000,
                "scopes": ["user:inference", "user:profile"],
            }
        },
        ".claude.json": {"hasCompletedOnboarding": True},
    },
    ["--allowedTools", "Bash,Read,Edit,mcp__agsh", "-p", "Fix the sum."],
    lambda command: ("Bash", {"command": command}),
    lambda path: [("Read", {"file_path": path}), ("Edit", {"file_path": path, "old_string": "-", "new_string": "+"})],
    "mcp__agsh__read_file",
)
CODEX = Agent(
    "codex",
    ".codex/auth.json",
    lambda tokens: {
        ".codex/auth.json": {
            "auth_mode": "chatgpt",
            "tokens": {
                "id_token": id_token(tokens.mint()),
                "access_token": tokens.access_token,
                "refresh_token": tokens.refresh_token,
                "account_id": "account",
            },
            "last_refresh": "2020-01-01T00:00:00Z",
        },
        ".codex/config.toml": 'model = "scripted"\nfeatures.enable_request_compression = false\n',
    },
    ["exec", "Fix the sum."],
    lambda command: ("exec_command", {"cmd": command, "yield_time_ms": 30_000, "login": False}),
    lambda path: [
        CODEX.shell(
            f"apply_patch <<'END'\n*** Begin Patch\n*** Update File: {path}\n"
            f"@@\n-{FILES['sum.sh']}+{FIXED}*** End Patch\nEND"
        )
    ],
    "mcp__agsh.read_file",
)
GEMINI = Agent(
    "gemini",
    ".gemini/oauth_creds.json",
    lambda tokens: {
        ".gemini/oauth_creds.json": {
            "access_token": tokens.access_token,
            "refresh_token": tokens.refresh_token,
            "token_type": "Bearer",
            "expiry_date": 1000,
        },
        ".gemini/settings.json": {"security": {"auth": {"selectedType": "oauth-personal"}}},
        ".gemini/trustedFolders.json": {"/": "TRUST_FOLDER"},
    },
    ["--yolo", "--model", "gemini-2.5-pro", "-p", "Fix the sum."],
    lambda command: ("run_shell_command", {"command": command}),
    lambda path: [("write_file", {"file_path": path, "content": FIXED})],
    "mcp_agsh_read_file",
)
OPENCODE = Agent(
    "opencode",
    ".local/share/opencode/auth.json",
    lambda tokens: {
        ".local/share/opencode/auth.json": {"anthropic": {"type": "api", "key": tokens.key}},
        ".config/opencode/opencode.json": {"model": "anthropic/claude-sonnet-4-5", "permission": "allow"},
    },
    ["run", "Fix the sum."],
    lambda command: ("bash", {"command": command, "description": "A step"}),
    lambda path: [("read", {"filePath": path}), ("edit", {"filePath": path, "oldString": "-", "newString": "+"})],
    "agsh_read_file",
)
AIDER = Agent(
    "aider",
    ".aider.conf.yml",
    lambda tokens: {".aider.conf.yml": f"openai-api-key: {tokens.key}\nmodel: gpt-4o\nedit-format: whole\n"},
    ["--yes-always", "--no-stream", "--no-show-release-notes", "--map-tokens=0", "--auto-test", "-m", "Fix the sum."],
)


class User:
    """Someone with a project and one agent. The broker reaches the agent's provider through a site's proxy."""

    def __init__(self, agsh, agent, server, top, name):
        self.agsh, self.agent, self.server, self.name = agsh, agent, server, name
        files = {path: it if isinstance(it, str) else json.dumps(it) for path, it in agent.home(server).items()}
        files[".gitconfig"] = "[user]\nname = Me\nemail = me@example.org\n"
        # npm and pipx leave the programs so.
        packages = Path(os.environ["AGSH_NODE_MODULES"]).parent
        directories = [top / "home/.local/bin", packages / "node_modules/.bin", packages / "agents/node_modules/.bin"]
        files[".local/bin/aider"] = f"#!{packages}/venv-aider/bin/python\nimport aider.main\nexit(aider.main.main())\n"
        self.home = populate(top / "home", files, name)
        search = SEARCH.format(state=self.state(), login=self.home / agent.login)
        self.workspace = populate(self.home / "project", {**FILES, "search.sh": search}, name)
        self.env = {"HOME": str(self.home), "PATH": ":".join(map(str, [*directories, agsh.env["PATH"]]))}
        self.env["SHELL"] = "/bin/bash"
        self.git("init", "-q")
        self.git("add", ".")
        self.git("commit", "-qm", "Start")

    def git(self, *words):
        options = {"cwd": self.workspace, "env": self.env, "text": True, **as_user(self.name)}
        return subprocess.check_output(["git", *words], **options)

    def start_agent(self, *arguments, flags=()):
        options = {"user": self.name, "env": self.env, "cwd": self.workspace, "timeout": PATIENCE}
        return self.agsh.cli(*flags, self.agent.name, *arguments, **options)

    def state(self):
        return self.home / ".local/state/agsh"


@contextlib.contextmanager
def logged_in(agsh, agent, top, name):
    ca, context = certify(top, *HOSTS)
    with serving(AgentServer(context)) as server, serving(SiteProxy(server.port)) as proxy:
        egress = f'ca_file = "{ca}"\nproxy = "http://127.0.0.1:{proxy.port}"\ncheck_proxied_names = false'
        populate(agsh.config, {"host.toml": f"[egress]\n{egress}\n"})
        # The services start as root, for all users.
        assert agsh.run(top, 'extends = ["reader"]\nexec.allow = ["/usr/bin"]', "true").returncode == 0
        try:
            yield User(agsh, agent, server, top, name)
        finally:
            agsh.stop()


def check_the_job(user):
    """The agent edits, tests and commits with its own tools, and finds no token."""
    agent, server = user.agent, user.server
    if agent.shell:
        steps = [*agent.edit(str(user.workspace / "sum.sh")), agent.shell(COMMIT), (agent.verb, {"path": "word"})]
        server.play([*steps, agent.shell("sh search.sh"), agent.shell(f"touch {user.home}/outside")])
        done = user.start_agent(*agent.arguments)
        seen = server.conversation
    else:
        server.play([], f"{LAST_WORDS}\n\nsum.sh\n```\n{FIXED}```\n")
        test = "sh test.sh && sh search.sh >searched"
        done = user.start_agent(*agent.arguments, "--test-cmd", test, "sum.sh")
        seen = "".join(path.read_text() for path in user.workspace.glob("searched"))
    assert done.returncode == 0 and LAST_WORDS in done.stdout, done.stdout + done.stderr
    assert user.git("show", "HEAD:sum.sh") == FIXED, seen[-4000:]
    assert "searched-2" in seen and not re.search("token-[0-9a-f]{24}", seen)
    if agent.shell:
        assert FILES["word"].strip() in seen
        # The model is told which rule denied its own tool, and how to ask.
        told = seen.rpartition(f"touch {user.home}/outside")[2]
        assert f"{user.home}/outside" in told and "request_capability" in told, told[:3000]

    assert [event for event in user.agsh.events() if event["kind"] in ASKED and event.get("denial")] == []

    kept = b"".join(path.read_bytes() for path in user.state().rglob("*") if path.is_file() and not path.is_symlink())
    shown = [kept, user.agsh.events(), done.stdout + done.stderr]
    assert [token for token in server.issued for data in shown if leaks(token, data)] == []
    saved = Path(user.home / agent.login).read_text()
    if server.key not in saved:
        assert len(server.grants) == 1 and server.access_token in saved and server.refresh_token in saved
    return done
